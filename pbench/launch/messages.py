"""What a launcher and `pbench execute` say to each other, a line at a time. Standard input leaves no trace."""

from msgspec import Struct

from pbench.models.model import HaltReason
from pbench.runner.job import Job
from pbench.store.records import Provenance
from pbench.store.status import Status


class Relay(Struct, frozen=True):
    """Loopback addresses that are to lead to the same port of `gateway`."""

    gateway: str
    addresses: tuple[tuple[str, int], ...]


class Handover(Struct, frozen=True):
    """The launcher's first line. All but the job is what a container cannot inherit."""

    job: Job
    environment: dict[str, str] = {}
    files: dict[str, bytes] = {}  # by the variable that is to name each
    umask: int | None = None
    relay: Relay | None = None


class StopRequest(Struct, frozen=True):
    """Why a launch ends early. Each further line from the launcher is one."""

    reason: HaltReason
    message: str
    signal: int | None = None


class Described(Struct, frozen=True, tag=True):
    """What an image says of itself."""

    provenance: Provenance
    protocol_version: int
    format_version: int


class Progressed(Struct, frozen=True, tag=True):
    statuses: tuple[Status, ...]


class Ended(Struct, frozen=True, tag=True):
    statuses: tuple[Status, ...]
    launched: bool
    stop_request: StopRequest | None


class Refused(Struct, frozen=True, tag=True):
    message: str


Report = Described | Progressed | Ended | Refused  # a line from the container
