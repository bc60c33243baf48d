"""Follows a study while it runs: its leaderboard, each arm against the first, and its spending under one budget."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from pbench.config import absolute, shown
from pbench.errors import Refusal
from pbench.runs.run import Run
from pbench.runs.status import RunStatus
from pbench.runs.studies import StudyRecord
from pbench.runs.workspace import Workspace
from pbench.scoring.compare import Comparison, compare_if_paired
from pbench.scoring.leaderboard import LeaderboardRow, leaderboard, ranked
from pbench.scoring.trend import Trend, evident_series, evident_trends

_Figure = LeaderboardRow | Comparison | Trend
_Task = tuple[Callable[[list[Run]], Sequence[_Figure]], tuple[str, ...]]  # a function, and the ids of its runs


@dataclass(frozen=True)
class StudyState:
    """Says how a study stands. Its figures may be a few seconds behind its counts."""

    record: StudyRecord
    runs: dict[str, RunStatus]  # by id, in the order of the study's file, and named for this study
    rows: list[LeaderboardRow]
    comparisons: list[Comparison]  # of each arm with the first
    trends: list[Trend]  # of each series of checkpoints
    unread: int  # the runs that are still to be scored for the first time
    spent_usd: float  # of what is known, with the runs that the study's file no longer has
    is_cost_known: bool
    problems: list[str]  # a sentence for each run that is missing or cannot be read

    @property
    def unranked(self) -> list[RunStatus]:
        """Returns the runs that are in no row: probes, and those that are unread or damaged."""
        in_rows = {score.run_id for row in self.rows for score in row.runs}
        return [run for run_id, run in self.runs.items() if run_id not in in_rows]


class _Worked(NamedTuple):
    progress: object = None  # of its runs, when it was last worked out
    when: float = 0.0
    figures: Sequence[_Figure] = ()
    problem: str | None = None


class StudyWatcher:
    """Works out again only the figures whose runs have moved on, and keeps only live runs in memory."""

    def __init__(self, workspace: Workspace, copies: Sequence[RunStatus] = ()) -> None:
        """Makes a watcher that takes `copies` for the study's runs, where a run is in several places."""
        self._workspace, self._copies = workspace, {run.path for run in copies}
        self._named: dict[str, Run] = {}
        self._named_for: object = None
        self._worked: defaultdict[_Task, _Worked] = defaultdict(_Worked)

    def catch_up(self, record: StudyRecord, listed: Sequence[RunStatus], seconds: float = 0.4) -> StudyState:
        """Returns the study's state after about `seconds` of work, on the figures that have waited longest."""
        runs, problems = self._members(record, listed)
        tasks, deadline = self._tasks(record, runs), time.monotonic() + seconds
        load = cache(lambda run_id: self._load(run_id, runs[run_id].state == "running"))
        for task in sorted(tasks, key=lambda task: self._worked[task].when):
            progress = [
                (one.state, one.planned, one.finished, one.unfinished) for one in map(runs.__getitem__, task[1])
            ]
            if progress != self._worked[task].progress:
                self._worked[task] = _work_out(task, load, progress)
                if time.monotonic() > deadline:
                    break
        worked = [self._worked[task] for task in tasks]
        figures = [figure for one in worked for figure in one.figures]
        archives = {run.archive for run in runs.values()}  # the output folder's former runs are none of an export's
        spent, is_known = record.cost({str(run.run_id): run for run in listed if run.archive in archives} | runs)
        return StudyState(
            record=record,
            runs=runs,
            rows=ranked([one for one in figures if isinstance(one, LeaderboardRow)]),
            comparisons=[one for one in figures if isinstance(one, Comparison)],
            trends=[one for one in figures if isinstance(one, Trend)],
            unread=len({run_id for task in tasks if self._worked[task].progress is None for run_id in task[1]}),
            spent_usd=spent,
            is_cost_known=is_known,
            problems=list(dict.fromkeys([*problems, *filter(None, (one.problem for one in worked))])),
        )

    def _members(self, record: StudyRecord, listed: Sequence[RunStatus]) -> tuple[dict[str, RunStatus], list[str]]:
        """Returns the listing of each of the study's runs by its id, and a sentence for each that is unusable."""
        damaged = {run.path: run for run in listed if not run.run_id}  # with no id, only its place finds it
        by_id = {run.run_id: run for run in sorted(listed, key=lambda run: run.path in self._copies)}
        runs, problems = {}, []
        for member in record.runs:
            place = absolute(self._workspace.output_dir / member.path)
            run = by_id.get(member.run_id) or damaged.get(str(place))
            if run is None:
                problems.append(f"The run {member.run_id} is missing from {shown(place)}. Resuming makes it again.")
                continue
            runs[member.run_id] = run
            if run.state == "damaged":
                problems.append(str(run.message))
        if self._named_for != (wanted := (record, [(run.path, run.run_id) for run in runs.values()])):
            named = self._workspace.named([Path(run.path) for run in runs.values()], [record])
            self._named, self._named_for = dict(zip(runs, named, strict=True)), wanted
            self._worked.clear()
        return {key: structs.replace(run, name=self._named[key].name) for key, run in runs.items()}, problems

    def _tasks(self, record: StudyRecord, runs: dict[str, RunStatus]) -> list[_Task]:
        sound = {run_id: self._named[run_id] for run_id, run in runs.items() if run.state != "damaged"}
        rows = defaultdict(list)
        for run_id, run in sound.items():
            rows[run.name_without_naming].append(run_id)
        pairs = [(base.run_id, run.run_id) for base, run in record.pairs() if {base.run_id, run.run_id} <= sound.keys()]
        series = evident_series([sound[run_id] for ids in rows.values() for run_id in ids])
        tasks: list[_Task] = [(leaderboard, tuple(ids)) for ids in rows.values()]
        tasks += [(_compared, pair) for pair in pairs]
        return tasks + [(evident_trends, tuple(point.run.run_id for point in one.points)) for one in series]

    def _load(self, run_id: str, is_live: bool) -> Run:
        run = self._named[run_id]
        run.refresh()
        if not is_live:
            self._named[run_id] = replace(run)
        return run


def _work_out(task: _Task, load: Callable[[str], Run], progress: object) -> _Worked:
    (figures_of, ids), started = task, time.monotonic()
    try:
        runs = list(map(load, ids))
    except (Refusal, OSError) as error:
        return _Worked(progress, started, problem=str(error))
    return _Worked(progress, started, figures_of(runs))


def _compared(runs: list[Run]) -> list[Comparison]:
    return [found] if (found := compare_if_paired(runs[0], runs[1], "scenarios")) else []
