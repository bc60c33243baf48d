"""The container's half of a launch: it executes a job, and reports to the launcher."""

import asyncio
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

from pbench.errors import Refusal
from pbench.files import from_json, to_json
from pbench.launch.messages import Described, Ended, Handover, Progressed, Refused, Relay, Report, StopRequest
from pbench.models.model import Halt
from pbench.protocol.types import PROTOCOL_VERSION
from pbench.runner.execute import execute
from pbench.runner.shutdown import Shutdown
from pbench.store.provenance import current_provenance
from pbench.store.records import FORMAT_VERSION


def describe_self() -> None:
    _reporter()(Described(current_provenance(), PROTOCOL_VERSION, FORMAT_VERSION))


def execute_and_report() -> NoReturn:
    """It exits at once, since all is saved, and unloading litellm would keep the user waiting for seconds."""
    report, shutdown = _reporter(), Shutdown()
    # Python cannot exit while a thread is blocked on `sys.stdin` itself.
    orders = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    handover: Handover = from_json(orders.readline(), Handover)
    threading.Thread(target=_obey, args=(orders, shutdown), daemon=True).start()
    try:
        _settle_in(handover)
        ending = execute(handover.job, lambda statuses: report(Progressed(tuple(statuses))), shutdown=shutdown)
    except Refusal as refusal:
        report(Refused(str(refusal)))
        os._exit(2)
    stop_request = StopRequest(ending.halt.reason, str(ending.halt), ending.signal) if ending.halt else None
    report(Ended(ending.statuses, ending.launched, stop_request))
    os._exit(ending.exit_code)


def _reporter() -> Callable[[Report], None]:
    """Takes standard output for itself, so that nothing a library prints is read as a report."""
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def report(message: Report) -> None:
        with suppress(OSError):
            channel.write(to_json(message) + b"\n")
            channel.flush()

    return report


def _settle_in(handover: Handover) -> None:
    os.environ.update(handover.environment)
    for variable, content in handover.files.items():
        path = Path(tempfile.mkdtemp(), variable)  # in memory
        path.write_bytes(content)
        os.environ[variable] = str(path)
    if handover.umask is not None:
        os.umask(handover.umask)
    if handover.relay:
        start_relay(handover.relay)


def _obey(orders: Iterable[bytes], shutdown: Shutdown) -> None:
    for line in orders:
        stop_request: StopRequest = from_json(line, StopRequest)
        if stop_request.signal:
            os.kill(os.getpid(), stop_request.signal)
        else:
            shutdown.begin(Halt(stop_request.reason, stop_request.message))
    # The launcher is gone, and nothing may go on spending unseen. After a signal, that was a second Ctrl-C.
    if shutdown.signal:
        os._exit(128 + shutdown.signal)
    os.kill(os.getpid(), signal.SIGHUP)


_BACKLOG = 4096
_CHUNK = 1 << 16


def start_relay(relay: Relay) -> None:
    """It lasts as long as the process."""
    listeners = [_listen(host, port) for host, port in relay.addresses]
    threading.Thread(target=asyncio.run, args=(_serve(listeners, relay.gateway),), daemon=True).start()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Refusal(
            f"The container cannot stand in for port {port} of {host} ({error.strerror}). "
            "Give the address as 127.0.0.1, or run without --container."
        ) from None


async def _serve(listeners: list[socket.socket], gateway: str) -> None:
    async def join(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with closing(to_client), suppress(OSError):
            from_host, to_host = await asyncio.open_connection(gateway, to_client.get_extra_info("sockname")[1])
            await asyncio.gather(_pour(from_client, to_host), _pour(from_host, to_client))

    servers = [await asyncio.start_server(join, sock=listener, backlog=_BACKLOG) for listener in listeners]
    await asyncio.gather(*(server.serve_forever() for server in servers))


async def _pour(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(OSError):
        while chunk := await source.read(_CHUNK):
            sink.write(chunk)
            await sink.drain()
