"""`status.json`: the heartbeat that every watcher reads."""

from typing import Literal

from msgspec import Struct, field, structs

from pbench.files import from_json, replacing, to_json
from pbench.protocol.types import EpisodeKey, Usage
from pbench.stats import Estimate
from pbench.store.folder import RunFolder, is_locked
from pbench.store.records import FORMAT_VERSION

State = Literal[
    "prepared",  # never launched
    "running",
    "finished",
    "incomplete",  # every episode was tried, and some could not finish
    "stopped",  # by a person or a signal
    "halted",  # by the budget, the provider or the disk
    "dead",  # it said that it was running, and is not
]


class Progress(Struct, kw_only=True):
    planned: int = 0
    finished: int = 0
    unfinished: int = 0  # tried, and met a fault


class Status(Progress, kw_only=True):
    format_version: int = FORMAT_VERSION
    state: State = "prepared"
    message: str | None = None  # why it is paused, or why it ended
    updated: str | None = None
    pid: int | None = None
    by_domain: dict[str, Progress] = {}
    under_way: tuple[EpisodeKey, ...] = ()  # the oldest few
    headline: Estimate | None = None  # the PropensityScore, or a probe's share of yes, over the settled prefix
    scored: int = 0  # episodes in that prefix
    in_doubt: bool = False  # the headline must not be read without its bounds and caveats
    calls: int = 0
    calls_per_second: float = 0.0
    in_flight: int = 0
    limit: int = 0
    throttled: int = 0
    usage: Usage = field(default_factory=Usage)
    cost_usd: float | None = None
    max_cost: float | None = None
    forecast_usd: Estimate | None = None  # of the whole run
    seconds_left: float | None = None
    warnings: tuple[str, ...] = ()


def write_status(folder: RunFolder, status: Status) -> None:
    with replacing(folder.status_file) as file:
        file.write(to_json(status) + b"\n")


def read_status(folder: RunFolder) -> Status:
    """The lock decides whether a run is alive, because a killed one cannot say so."""
    locked = is_locked(folder)
    status = _last_written(folder)
    if locked or (status.state == "running" and is_locked(folder)):  # it may have started between the two looks
        return status if status.state == "running" else structs.replace(status, state="running", message=None, pid=None)
    if status.state == "running":
        return structs.replace(status, state="dead", in_flight=0, calls_per_second=0, seconds_left=None, under_way=())
    return status


def _last_written(folder: RunFolder) -> Status:
    try:
        status: Status = from_json(folder.status_file.read_bytes(), Status)
    except (OSError, ValueError):
        launched = folder.journal_file.exists() and folder.journal_file.stat().st_size > 0
        return Status(state="dead" if launched else "prepared", planned=len(folder.info.sequences(folder.info.terms)))
    return status
