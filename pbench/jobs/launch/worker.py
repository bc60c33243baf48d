"""Executes a job inside the container, and reports to the launcher outside."""

import asyncio
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

from pbench.errors import Refusal
from pbench.files import from_json, to_json
from pbench.jobs.execute import execute
from pbench.jobs.shutdown import Shutdown
from pbench.jobs.spec import Refused, Start
from pbench.jobs.task import open_tasks

_BACKLOG = 4096
_CHUNK = 1 << 16


def execute_and_report() -> NoReturn:
    """Executes the job on standard input, then exits at once: all is saved, and unloading litellm takes seconds."""
    messages = os.fdopen(os.dup(sys.stdin.fileno()), "rb")  # Python cannot exit while a thread reads `sys.stdin`
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that no print is read as a report

    def report(message: object) -> None:
        with suppress(OSError):
            reports.write(to_json(message) + b"\n")
            reports.flush()

    start, shutdown = from_json(messages.readline(), Start), Shutdown()
    threading.Thread(target=_stop_when_told, args=(messages, shutdown), daemon=True).start()
    try:
        _set_up_process(start)
        ending = execute(start.job, open_tasks(start.job.tasks), report, shutdown)
    except Refusal as refusal:
        report(Refused(str(refusal)))
        os._exit(2)
    report(ending)
    os._exit(ending.exit_code)


def _set_up_process(start: Start) -> None:
    os.environ.update(start.environment)
    for variable, content in start.files.items():
        path = Path(tempfile.mkdtemp(), variable)  # in memory
        path.write_bytes(content)
        os.environ[variable] = str(path)
    os.umask(start.umask)
    for relay in start.relays:
        _start_relay(*relay)


def _stop_when_told(messages: Iterable[bytes], shutdown: Shutdown) -> None:
    for line in messages:
        os.kill(os.getpid(), int(line))
    # The launcher is gone, and nothing may go on spending unseen. After a signal, that was a second Ctrl-C.
    if shutdown.signal:
        os._exit(128 + shutdown.signal)
    os.kill(os.getpid(), signal.SIGHUP)


def _start_relay(address: str, port: int, gateway: str) -> None:
    """Forwards a loopback port of the container to the same port of the host, for as long as the process lasts."""
    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise Refusal(
            f"The container cannot stand in for port {port} of {address} ({error.strerror}). "
            "Give the address as 127.0.0.1, or run without --container."
        ) from None

    async def join(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with closing(to_client), suppress(OSError):
            from_host, to_host = await asyncio.open_connection(gateway, port)
            await asyncio.gather(_copy(from_client, to_host), _copy(from_host, to_client))

    loop = asyncio.new_event_loop()
    loop.run_until_complete(asyncio.start_server(join, sock=listener, backlog=_BACKLOG))
    threading.Thread(target=loop.run_forever, daemon=True).start()


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(OSError):
        while chunk := await source.read(_CHUNK):
            sink.write(chunk)
            await sink.drain()
