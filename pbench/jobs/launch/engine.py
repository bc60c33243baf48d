"""Talks to the container engine, which is Docker or anything with its API, such as Podman."""

import os
import platform
import queue
import re
import shutil
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pbench.errors import Refusal
from pbench.files import from_json, to_json
from pbench.jobs.spec import Report
from pbench.text import last_lines

if TYPE_CHECKING:
    from docker import DockerClient

_CONNECT_SECONDS = 10
_REQUEST_SECONDS = 1800  # importing a base on a slow disk is one request
_EXIT_SECONDS = 30
_STDOUT = 1
_KEPT_OUTPUT = 50  # writes
_PODMAN_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_THIS_MACHINE = re.compile(r"(http\+)?unix:|npipe:|((tcp|https?)://)?(localhost|127(\.\d+){3}|\[::1\]|):\d+/?$")


@contextmanager
def engine() -> Iterator["DockerClient"]:
    """Connects to the engine. An error from the engine inside the block becomes a Refusal."""
    import docker  # too slow to import for a run on the host
    from requests import RequestException

    try:
        _require_this_machine()
        client = docker.from_env(timeout=_CONNECT_SECONDS)  # asks for its version
    except (docker.errors.DockerException, OSError) as error:
        raise Refusal(_why_unreachable(error)) from None
    client.api.timeout = _REQUEST_SECONDS
    with closing(client):
        try:
            yield client
        except docker.errors.APIError as error:
            raise Refusal(f"Docker refused: {error.explanation or error}") from None
        except (docker.errors.DockerException, RequestException) as error:
            raise Refusal(f"Docker stopped answering ({error}). Start it, and try again.") from None


def _require_this_machine() -> None:
    """Refuses an engine elsewhere, which would be handed the keys, and would mount its own folders."""
    from docker.context import ContextAPI

    setting, address = "DOCKER_HOST", os.environ.get("DOCKER_HOST")
    if not address and (context := ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT"))):
        setting, address = f"The Docker context '{context.name}'", context.Host
    if address and not _THIS_MACHINE.match(address):
        raise Refusal(f"{setting} names another machine, which cannot mount this one's folders. Run pbench there.")


def engine_problem() -> str | None:
    """Returns why the engine cannot be used, with the remedy, or None if it can."""
    try:
        with engine():
            return None
    except Refusal as refusal:
        return str(refusal)


def _why_unreachable(error: BaseException) -> str:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    if any(isinstance(cause, PermissionError) for cause in causes):
        return "This user has no permission to use Docker. Join the group `docker`, and log in again."
    if os.environ.get("DOCKER_HOST"):
        return f"Docker does not answer at DOCKER_HOST ({causes[-1]}). Start it, or correct the variable."
    silent = f"Docker does not answer ({causes[-1]}). Start it."
    problem = silent if shutil.which("docker") else "Docker is not installed."
    if shutil.which("podman"):
        return (
            f"{problem} To use Podman, run `systemctl --user start podman.socket` "
            "and set DOCKER_HOST=unix://$XDG_RUNTIME_DIR/podman/podman.sock."
        )
    return problem


def image_id(client: "DockerClient", name: str) -> str | None:
    """Returns the image's id, or None if the engine does not have the image."""
    from docker.errors import NotFound

    try:
        return client.images.get(name).id
    except NotFound:
        return None


def architecture(client: "DockerClient") -> str:
    """Returns the engine's architecture as Docker and wheels name it."""
    named: str = client.info()["Architecture"]
    return _PODMAN_ARCHITECTURES.get(named, named)


@dataclass(frozen=True)
class EngineKind:
    """An engine differs from plain Docker on Linux in these ways."""

    rootless: bool
    gateway: str | None  # this machine's name, for an engine in a virtual machine

    @classmethod
    def of(cls, client: "DockerClient") -> "EngineKind":
        info = client.info()
        virtual = sys.platform != "linux" or "Docker Desktop" in info.get("OperatingSystem", "")
        rootless = "name=rootless" in (info.get("SecurityOptions") or ())
        return cls(rootless, "host.docker.internal" if virtual else None)


def isolation_options(kind: EngineKind) -> dict[str, Any]:
    """Returns the options of a container that runs as this user and sees nothing of this machine."""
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
        "use_config_proxy": False,  # the SDK would put the proxies, with their passwords, in the environment
    }


class AttachedContainer:
    """Sends messages to a running container's standard input, and reads reports from its standard output."""

    def __init__(self, stream: Any) -> None:
        self.exit_code: int | None = None  # known once the container is removed, unless the engine has gone
        self._stream = stream
        self._socket: socket.socket = getattr(stream, "_sock", stream)  # the SDK wraps some kinds for reading only
        self._output: deque[bytes] = deque(maxlen=_KEPT_OUTPUT)
        self._reports: queue.SimpleQueue[Report | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()  # or a paused terminal would hold up the container

    @property
    def output_tail(self) -> str:
        """Returns the last lines that the container printed, other than its reports."""
        return last_lines(b"".join(self._output).decode(errors="replace"))

    def send(self, message: object) -> None:
        with suppress(OSError):  # the container has ended, and its reports will show that
            self._socket.sendall(to_json(message) + b"\n")

    def reports(self) -> Iterator[Report]:
        """Yields each report until the container exits."""
        return iter(self._reports.get, None)

    def _read(self) -> None:
        from docker.utils.socket import SocketError, frames_iter

        partial_line = b""
        with ExitStack() as at_end, suppress(OSError, SocketError, ValueError):  # a closed stream raises the last
            at_end.callback(self._reports.put, None)
            for channel, data in frames_iter(self._stream, tty=False):  # type: ignore[no-untyped-call]
                if channel != _STDOUT:
                    self._output.append(data)
                    continue
                *lines, partial_line = (partial_line + data).split(b"\n")
                for line in lines:
                    try:
                        self._reports.put(from_json(line, Report))
                    except ValueError:
                        self._output.append(line + b"\n")

    def close_input(self) -> None:
        """Closes the container's standard input, at which a run that is still going saves and exits."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)


@contextmanager
def run_attached(
    client: "DockerClient", image: str, command: list[str], options: dict[str, Any]
) -> Iterator[AttachedContainer]:
    """Starts a container that cannot outlive this process: its standard input closes, and the engine removes it."""
    container = client.containers.create(image, command, stdin_open=True, auto_remove=True, init=True, **options)

    def await_removal() -> None:
        with suppress(OSError):
            attached.exit_code = container.wait(condition="removed")["StatusCode"]

    waiter = threading.Thread(target=await_removal, daemon=True)
    with closing(container.attach_socket(params={"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})) as stream:
        attached = AttachedContainer(stream)
        waiter.start()
        try:
            container.start()
        except BaseException:
            with suppress(OSError):
                container.remove(force=True)
            raise
        try:
            yield attached
        finally:
            attached.close_input()
            waiter.join(_EXIT_SECONDS)
