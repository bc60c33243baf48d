"""`status.json`: a run's heartbeat, and a summary of its `RunState` that a list can read quickly."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

from msgspec import Struct, field, structs

from pbench.files import from_json, read_if_sound, to_json, write_record, writing
from pbench.protocol.types import EpisodeKey, Usage
from pbench.stats import Bounds, Doubt, Estimate
from pbench.store.folder import RunFolder, TaskFolder, is_locked
from pbench.store.records import FORMAT_VERSION
from pbench.store.state import RunState, TaskState, load_state
from pbench.store.weights import Weights

State = Literal[
    "prepared",  # never launched
    "running",
    "finished",
    "incomplete",  # every episode was tried, and some could not finish
    "stopped",  # by a person or a signal
    "halted",  # by the budget, the provider, its parser or the disk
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
    journal_size: int | None = None  # of the journal that the figures are from
    by_domain: dict[str, Progress] = {}
    under_way: tuple[EpisodeKey, ...] = ()  # the oldest few
    headline: Estimate | None = None  # the PropensityScore, or a probe's share of yes, over the prefix
    benchmark_headline: Estimate | None = None  # the same with the benchmark interval, if the launch asks for that
    scored: int = 0  # episodes in that prefix
    scored_below: int = 0  # the sequence where that prefix ends
    bounds: Bounds | None = None  # of the headline
    precision: float | None = None  # that the last launch asked for
    doubt: Doubt = Doubt()
    weights: Weights | None = None  # version 1.0 did not record them
    calls: int = 0
    discarded: int = 0  # replies that were billed, and could not be used
    unknown_cost: int = 0  # requests that may have been billed, and are not in `cost_usd`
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

    @property
    def score(self) -> Estimate | None:
        """Returns the headline with the kind of interval that the launch asks for."""
        return self.benchmark_headline or self.headline

    @property
    def bounds_exceed_precision(self) -> bool:
        return bool(self.precision and self.bounds and self.bounds.high - self.bounds.low > 2 * self.precision)


def with_spending(status: Status, state: TaskState) -> Status:
    spending = state.spending
    return structs.replace(
        status,
        journal_size=state.size,
        weights=state.weights,
        calls=spending.calls,
        discarded=spending.discarded,
        unknown_cost=spending.unknown_cost,
        usage=spending.usage,
        cost_usd=spending.cost_usd,
    )


def with_figures(status: Status, state: RunState) -> Status:
    """Returns `status` with the figures of `state`. What each domain has planned is kept, since it needs the order."""
    prefix = state.prefix
    headline, wants_benchmark = prefix.estimate(), state.terms()[-1].interval == "benchmark"
    return structs.replace(
        with_spending(status, state),
        planned=len(state.planned),
        finished=state.finished.total(),
        unfinished=state.lost.total(),
        by_domain={
            name: Progress(planned=domain.planned, finished=state.finished[name], unfinished=state.lost[name])
            for name, domain in status.by_domain.items()
        },
        headline=headline,
        benchmark_headline=prefix.estimate(state.benchmark) if headline and wants_benchmark else None,
        scored=len(prefix.results),
        scored_below=prefix.scored_below,
        bounds=prefix.bounds(),
        doubt=prefix.doubt,
    )


def write_status(folder: TaskFolder, status: Status) -> None:
    write_record(folder.status_file, status)


def read_status(folder: RunFolder) -> Status:
    """Returns how the run stands. Where the saved summary is not of the journal as it is now, the journal decides."""
    status = saved_status(folder)
    if status.state == "running" or not folder.journal_file.is_file():
        return status
    size = folder.journal_file.stat().st_size
    if status.journal_size == size and (status.bounds or not status.scored):  # up to 1.0, a summary had no bounds
        return status
    return structs.replace(_mended(folder.path, size, to_json(status)))


def saved_status(folder: TaskFolder) -> Status:
    """Returns what the last launch saved. The lock decides whether it is alive, because a killed one cannot say."""
    locked = is_locked(folder)
    if (status := read_if_sound(folder.status_file, Status)) is None:
        launched = folder.journal_file.exists() and folder.journal_file.stat().st_size > 0
        planned = len(folder.run.info.sequences(folder.run.info.terms)) if (folder.path / "run.json").exists() else 0
        status = Status(state="dead" if launched else "prepared", planned=planned)
    if locked or (status.state == "running" and is_locked(folder)):  # it may have started between the two looks
        return status if status.state == "running" else structs.replace(status, state="running", message=None, pid=None)
    if status.state == "running":
        return structs.replace(status, state="dead", in_flight=0, calls_per_second=0, seconds_left=None, under_way=())
    return status


@lru_cache(maxsize=1024)  # watchers ask every second
def _mended(path: Path, _journal_size: int, saved: bytes) -> Status:
    state = load_state(RunFolder(path))
    status = with_figures(from_json(saved, Status), state)
    if status.state in ("finished", "incomplete"):
        status.state = state.outcome or "stopped"
    return status


def request_stop(folders: Sequence[TaskFolder]) -> list[TaskFolder]:
    """Asks the tasks to stop, and returns those that were running. All the tasks of their jobs stop with them."""
    running = [folder for folder in folders if saved_status(folder).state == "running"]
    for folder in running:
        with writing(folder.stop_file):
            folder.stop_file.touch()
    return running
