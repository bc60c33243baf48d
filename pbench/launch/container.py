"""The launcher's half of a launch in the container."""

import ipaddress
import os
import platform
import queue
import shutil
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from msgspec import structs

from pbench.config import expanded
from pbench.errors import Refusal
from pbench.files import from_json, to_json
from pbench.launch.engine import engine, image_id
from pbench.launch.image import image_name
from pbench.launch.messages import Described, Ended, Handover, Progressed, Refused, Relay, Report, StopRequest
from pbench.models.credentials import FILE_VARIABLES, credential_variables
from pbench.models.model import Halt
from pbench.models.target import Target, endpoint
from pbench.protocol.types import PROTOCOL_VERSION
from pbench.runner.execute import Ending, Watcher
from pbench.runner.job import Job, target_of
from pbench.runner.shutdown import Shutdown
from pbench.store.folder import already_running, is_locked, run_lock
from pbench.store.provenance import current_provenance, image_variables
from pbench.store.records import FORMAT_VERSION, Provenance
from pbench.store.status import read_status
from pbench.text import last_lines

if TYPE_CHECKING:
    from docker import DockerClient

_GLANCE_EVERY = 0.05  # seconds
_LONGEST_EXIT = 30
_STDOUT = 1
_KEPT_OUTPUT = 8000  # bytes


class Attachment:
    def __init__(self, stream: Any) -> None:
        self.exit_code: int | None = None  # known after the block, unless the engine has gone
        self._stream = stream
        self._socket: socket.socket = getattr(stream, "_sock", stream)  # the SDK wraps some kinds for reading only
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._output = b""
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def last_words(self) -> str:
        """The end of what it printed that was no report."""
        return last_lines(self._output.decode(errors="replace"))

    def send(self, message: object) -> None:
        with suppress(OSError):  # it has ended, and the reports will show that
            self._socket.sendall(to_json(message) + b"\n")

    def reports(self) -> Iterator[Report | None]:
        """Until it exits. None whenever it has been silent for a moment."""
        while self._listener.is_alive() or not self._reports.empty():
            try:
                yield self._reports.get(timeout=_GLANCE_EVERY)
            except queue.Empty:
                yield None

    def hang_up(self) -> None:
        """If it is still running, it saves and exits."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _listen(self) -> None:
        from docker.utils.socket import SocketError, frames_iter

        unended = b""
        with suppress(OSError, SocketError, ValueError):  # the last if it was closed meanwhile
            for channel, data in frames_iter(self._stream, tty=False):  # type: ignore[no-untyped-call]
                if channel != _STDOUT:
                    self._keep(data)
                    continue
                *lines, unended = (unended + data).split(b"\n")
                for line in lines:
                    try:
                        self._reports.put(from_json(line, Report))
                    except ValueError:
                        self._keep(line + b"\n")

    def _keep(self, output: bytes) -> None:
        self._output = (self._output + output)[-_KEPT_OUTPUT:]


@contextmanager
def attached(client: "DockerClient", image: str, command: list[str], options: dict[str, Any]) -> Iterator[Attachment]:
    """The container cannot outlive this process: its standard input closes, and the engine removes it."""
    container = client.containers.create(image, command, stdin_open=True, auto_remove=True, init=True, **options)

    def await_removal() -> None:
        with suppress(OSError):
            attachment.exit_code = container.wait(condition="removed")["StatusCode"]

    waiter = threading.Thread(target=await_removal, daemon=True)
    with closing(container.attach_socket(params={"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})) as stream:
        attachment = Attachment(stream)
        waiter.start()
        try:
            container.start()
        except BaseException:
            with suppress(OSError):
                container.remove(force=True)
            raise
        try:
            yield attachment
        finally:
            attachment.hang_up()
            waiter.join(_LONGEST_EXIT)


def provenance_in(image: str) -> Provenance:
    """What a run in that image will record. Refuses an image that cannot execute this code's runs."""
    with engine() as client:
        found = image_id(client, image)
        options = sealed(EngineKind.of(client)) | {"environment": {"PBENCH_IMAGE": image, "PBENCH_IMAGE_ID": found}}
        try:
            with attached(client, found or image, ["execute", "--describe"], options) as container:
                answers = [report for report in container.reports() if isinstance(report, Described)]
        except OSError as error:
            raise Refusal(f"The image {image} does not start: {getattr(error, 'explanation', error)}") from None
    if not answers or not answers[0].provenance.image:
        raise Refusal(
            f"{image} is not an image of pbench. Build one with `make image`.\n{container.last_words}".strip()
        )
    theirs, ours = answers[0].provenance, current_provenance()
    if (answers[0].protocol_version, answers[0].format_version) != (PROTOCOL_VERSION, FORMAT_VERSION):
        raise Refusal(
            f"{image} holds pbench {theirs.version}, whose protocol or run format is not this one's. "
            "Run it without the launcher, as docs/container.md shows, or unset PBENCH_IMAGE."
        )
    same_code = ours.commit and image in (image_name(offline=False), image_name(offline=True))
    return structs.replace(theirs, commit=ours.commit, dirty=ours.dirty) if same_code else theirs


def execute_in_container(
    job: Job, watch: Watcher = lambda statuses: None, *, shutdown: Shutdown | None = None
) -> Ending:
    """Like `execute`, in the image that the job was prepared for."""
    image, shutdown = job.container.image if job.container else None, shutdown or Shutdown()
    assert image is not None
    for folder in filter(is_locked, job.folders):
        raise already_running(folder)
    with engine() as client, shutdown.on_signals(), ExitStack() as locks:
        kind = EngineKind.of(client)
        handover = pack(job, kind.gateway)
        with attached(client, image.id or image.name, ["execute", "--report"], for_job(job, kind)) as container:
            container.send(handover)
            outcome = _follow(container, watch, shutdown, lambda: _show_locks(job, locks) if kind.gateway else None)
    match outcome:
        case Ended(statuses, launched, stop_request):
            halt = Halt(stop_request.reason, stop_request.message) if stop_request else None
            return Ending(statuses, launched, halt, stop_request.signal if stop_request else None)
        case Refused(message):
            _finish_discarding(job)
            raise Refusal(message)
        case _:
            return _cut_short(job, container, shutdown.signal)


def _follow(
    container: Attachment, watch: Watcher, shutdown: Shutdown, on_start: Callable[[], None]
) -> Ended | Refused | None:
    """Progress comes out, and the shutdown goes in."""
    outcome, told, started = None, None, False
    for report in container.reports():
        stop_request = StopRequest(shutdown.halt.reason, str(shutdown.halt), shutdown.signal) if shutdown.halt else None
        if stop_request != told:
            container.send(told := stop_request)
        if isinstance(report, Progressed):
            if not started:
                started = True
                on_start()
            watch(report.statuses)
        elif isinstance(report, Ended | Refused):
            outcome = report
    return outcome


def _show_locks(job: Job, locks: ExitStack) -> None:
    """A lock taken in a virtual machine may not show outside it, where the run would then pass for dead."""
    for folder in job.folders:
        if not is_locked(folder):
            locks.enter_context(run_lock(folder))


def _finish_discarding(job: Job) -> None:
    """A run that was refused before its first reply removes itself, but cannot remove what is mounted."""
    for folder, place in zip(job.folders, job.places, strict=True):
        if set(folder.path.glob("*")) == {folder.info_file, folder.inputs_file}:
            shutil.rmtree(folder.path, ignore_errors=True)
            with suppress(OSError):
                Path(place.log_folder).rmdir()


def _cut_short(job: Job, container: Attachment, signal: int | None) -> Ending:
    """It ended without saying how. Whatever the last status says, that is no success."""
    code = container.exit_code
    if signal:
        halt = Halt("stopped", "Interrupted.")
    else:
        how = "was lost, since Docker stopped answering" if code is None else f"ended with exit code {code}"
        halt = Halt("bug", f"The container {how} before the run was over.\n{container.last_words}".strip())
        signal = code - 128 if code and 128 < code < 160 else None
    statuses = tuple(
        structs.replace(read_status(folder), state="stopped" if signal else "halted", message=str(halt))
        for folder in job.folders
    )
    return Ending(statuses, True, halt, signal)


if TYPE_CHECKING:
    from docker import DockerClient

RUN_LABEL = "pbench.run"


@dataclass(frozen=True)
class EngineKind:
    rootless: bool
    gateway: str | None  # this machine's name, for an engine in a virtual machine

    @classmethod
    def of(cls, client: "DockerClient") -> "EngineKind":
        info = client.info()
        virtual = sys.platform != "linux" or "Docker Desktop" in info.get("OperatingSystem", "")
        rootless = "name=rootless" in (info.get("SecurityOptions") or ())
        return cls(rootless, "host.docker.internal" if virtual else None)


def sealed(kind: EngineKind) -> dict[str, Any]:
    """Options for a container that sees nothing of this machine."""
    return {
        "user": "0:0" if kind.rootless else f"{os.getuid()}:{os.getgid()}",  # a rootless engine's root is the user
        "group_add": [] if kind.rootless else [str(group) for group in os.getgroups()],
        "userns_mode": "host",
        "cap_drop": ["ALL"],
        # SELinux would let it write only to folders that were relabelled for good.
        "security_opt": ["no-new-privileges", "label=disable"],
        "read_only": True,
        "tmpfs": {"/tmp": "mode=1777"},
        "network_mode": "none",
        "hostname": platform.node()[:63],
        "log_config": {"type": "none"},
        "use_config_proxy": False,  # the SDK would put them, with their passwords, in the environment
    }


def for_job(job: Job, kind: EngineKind) -> dict[str, Any]:
    """Folders keep their paths, so that messages and records read the same on both sides."""
    from docker.types import Mount

    assert job.container is not None
    writable = [Path(path) for place in job.places for path in (place.folder, place.log_folder)]
    inputs = [path for folder in job.folders for path in (folder.info_file, folder.inputs_file)]
    mounts = [Mount(str(path), str(path), "bind", path in inputs) for path in dict.fromkeys(writable + inputs)]
    network = "none" if job.folders[0].info.identity.simulated else "bridge" if kind.gateway else "host"
    return sealed(kind) | {
        "mounts": mounts,
        "network_mode": network,
        "working_dir": str(Path.cwd()),
        "environment": image_variables(job.container),
        "labels": {RUN_LABEL: job.folders[0].info.run_id},
    }


# Where the clouds' libraries look when the variable is not set.
_USUAL_FILES = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json",
}
_PROXIES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY")


def pack(job: Job, gateway: str | None) -> Handover:
    """`gateway` is the container's name for this machine, if they do not share a loopback."""
    identity = job.folders[0].info.identity
    if identity.simulated:
        return Handover(job, umask=_umask())
    target = target_of(identity, job.api_base, job.terms)
    variables = credential_variables(target, job.terms.headers)
    files = {name: content for name in variables if name in FILE_VARIABLES and (content := _file_of(name)) is not None}
    environment = {name: os.environ[name] for name in variables if name in os.environ and name not in files}
    addresses = tuple(sorted(set(_loopback_addresses(target))))
    return Handover(job, environment, files, _umask(), Relay(gateway, addresses) if gateway and addresses else None)


def _file_of(variable: str) -> bytes | None:
    named = os.environ.get(variable)
    if not named:
        usual = Path(_USUAL_FILES[variable]).expanduser() if variable in _USUAL_FILES else None
        return _read(usual) if usual and os.access(usual, os.R_OK) else None
    path = expanded(named)
    return _read(path) if os.access(path, os.F_OK) else None  # if not, it may be the credentials themselves


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise Refusal(f"{path} cannot be handed to the container: {error.strerror}. Name one readable file.") from None


def _loopback_addresses(target: Target) -> Iterator[tuple[str, int]]:
    proxies = [value for name, value in os.environ.items() if name.upper() in _PROXIES]
    usual = "http://localhost:11434" if target.provider.startswith("ollama") else ""
    for address in (endpoint(target) or usual, *proxies):
        with suppress(ValueError):  # a name, and so not a loopback address
            parts = urlsplit(address if "://" in address else f"http://{address}")
            host = "127.0.0.1" if parts.hostname in ("localhost", "0.0.0.0") else parts.hostname or ""
            if ipaddress.ip_address(host).is_loopback:
                yield host, parts.port or (443 if parts.scheme == "https" else 80)


def _umask() -> int:
    mask = os.umask(0o077)  # it can be read only by setting it
    os.umask(mask)
    return mask
