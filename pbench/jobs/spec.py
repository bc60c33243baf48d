"""Declares what a launcher hands to the process that executes a job, and what comes back.

Each message is a line of JSON on standard input or output, which leave no trace of a key.
"""

from pathlib import Path

from msgspec import Struct

from pbench.jobs.budget import Limit
from pbench.jobs.task import TaskEntry
from pbench.models.model import HaltReason
from pbench.store.folder import TaskFolder
from pbench.store.records import Provenance
from pbench.store.status import Status

VERSION = 2  # of these messages, and so of what a job can hold


class JobSpec(Struct, frozen=True, kw_only=True):
    """Lists the tasks that one process executes, under one budget. All paths are absolute."""

    tasks: tuple[TaskEntry, ...]
    limits: tuple[Limit, ...]
    output_dir: str
    log_dir: str
    db: str
    container: Provenance | None = None  # of the image that is to execute it
    outlasts_refusals: bool = False  # a model that refuses its first request halts its tasks, as any failure does
    command: tuple[str, ...] = ()  # the arguments that continue it; with none, the same command does

    @property
    def folders(self) -> list[TaskFolder]:
        return [TaskFolder(Path(entry.folder)) for entry in self.tasks]

    @property
    def limit(self) -> Limit:
        return Limit.tightest(self.limits)


class Ending(Struct, frozen=True, tag=True):
    """Says how a launch ended."""

    statuses: tuple[Status, ...]  # of the episodes that it asked of each task
    launched: bool = True  # if not, nothing was left to do
    halt: HaltReason | None = None
    signal: int | None = None
    is_final: bool = False  # every episode has finished, or never can

    @property
    def exit_code(self) -> int:
        if all(status.state == "finished" and not status.bounds_exceed_precision for status in self.statuses):
            return 0
        return 128 + self.signal if self.signal else 1


class Start(Struct, frozen=True):
    """Holds a container's job, and what it cannot inherit from the launcher. Each further line is a signal's number."""

    job: JobSpec
    environment: dict[str, str]
    files: dict[str, bytes]  # by the variable that is to name each
    umask: int
    relays: list[tuple[str, int, str]]  # a loopback address, a port, and the host at which that port is


class Described(Struct, frozen=True, tag=True):
    """The container reports which code its image holds. Every version must be able to read this one."""

    provenance: Provenance
    version: int = 0  # of these messages


class Refused(Struct, frozen=True, tag=True):
    """The container reports that it refused the job."""

    message: str


Report = Described | list[Status] | Ending | Refused  # the list is its progress
