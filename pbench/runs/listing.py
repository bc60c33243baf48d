"""Lists runs for a watcher that asks every second: a workspace's, or only some that were opened from anywhere."""

import atexit
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from pbench.config import shown
from pbench.files import scratch_folder
from pbench.runs.lookup import without_copies
from pbench.runs.run import Run
from pbench.runs.status import RunStatus, total_cost
from pbench.runs.studies import StudyRecord
from pbench.runs.workspace import Workspace
from pbench.store.folder import is_run, walk_output

_RUNS_KEPT = 4
_TRUSTED_FOR = 60.0  # seconds after which all is read again, since a network file system may show a change late
_CLOCK_TICK = 1.0  # seconds within which two changes may leave a folder with one time
_RESUMABLE = ("dead", "halted", "stopped", "prepared", "incomplete")
_STATES_BY_URGENCY = ("running", "damaged", *_RESUMABLE, "finished")


@dataclass
class Group:
    """Is a study, a zip's runs that are in no study, or one run that is acted on as they are."""

    name: str
    study: StudyRecord | None = None
    runs: list[RunStatus] = field(default_factory=list)
    cost_usd: float | None = None

    @classmethod
    def of(cls, entry: "RunStatus | Group") -> "Group":
        return entry if isinstance(entry, Group) else cls(entry.name, None, [entry])

    @property
    def is_running(self) -> bool:
        return any(run.state == "running" and not run.archive for run in self.runs)

    @property
    def is_resumable(self) -> bool:
        lacks_runs = self.study is not None and len(self.runs) < len(self.study.runs)
        is_unfinished = lacks_runs or any(run.state in _RESUMABLE for run in self.runs)
        return is_unfinished and not any(run.archive or run.state == "running" for run in self.runs)

    @property
    def path(self) -> str:
        """Returns what tells it from every other row, as a run's path does."""
        return f"group:{self.name}"

    @property
    def total(self) -> RunStatus:
        """Returns the sum of its runs. It has no score, since one over different models would mean nothing."""
        runs, states = self.runs, {run.state for run in self.runs}
        return RunStatus(
            run_id=None,
            name=self.name,
            path=self.path,
            model="",
            state=next((state for state in _STATES_BY_URGENCY if state in states), "reference"),
            created=max((run.created or "" for run in runs), default=None),
            planned=sum(run.planned or 0 for run in runs),
            finished=sum(run.finished or 0 for run in runs),
            cost_usd=self.cost_usd,
            seconds_left=max((run.seconds_left for run in runs if run.seconds_left is not None), default=None),
        )


class Listing:
    """Reads only what has changed. Files are replaced whole, so a folder's time shows that."""

    def __init__(self, workspace: Workspace | None = None) -> None:
        self.workspace = workspace or Workspace()
        self.studies: list[StudyRecord] = []  # as of the last `runs`, those of the output folder first
        self.opened: list[Path] = []  # if there are any, only these are listed
        self._outside: dict[Path, None] = {}  # all that were opened from elsewhere, zips included
        self._opened_studies: list[StudyRecord] = []
        self._own_index: Workspace | None = None
        self._lock = threading.Lock()
        self._open = lru_cache(_RUNS_KEPT)(lambda path, _run_id, name: self.workspace.open(Path(path), name))
        self._named: list[Run] = []
        self._stamps: dict[Path, float | None] = {}  # of the folders where a run or a study may appear or vanish
        self._statuses: dict[Path, tuple[float | None, RunStatus]] = {}
        self._trusted_until = 0.0

    @property
    def index(self) -> Workspace:
        """Returns what queries cover: the output folder or, while only runs from elsewhere are listed, those."""
        return self._own_index or self.workspace

    @property
    def indexed(self) -> str:
        """Says which runs `index` covers."""
        return "the runs that you opened" if self._own_index else f"the runs in {self.place}"

    @property
    def place(self) -> str:
        return shown(self.workspace.output_dir)

    def open(self, run: RunStatus) -> Run:
        """Returns a run under the name that it has in a list. The last few stay in memory."""
        return self._open(run.path, run.run_id, run.name)

    def open_once(self, run: RunStatus) -> Run:
        """Returns a run that is not kept, for a pass through all of them."""
        return self.workspace.open(Path(run.path))

    def with_its_study(self, group: Group) -> Group:
        """Returns the study that has the group's first run, if any has."""
        if not (study := group.study or next(iter(self.workspace.studies_of(str(group.runs[0].run_id))), None)):
            return group
        members = {member.run_id for member in study.runs}
        return Group(study.title, study, [run for run in self.runs() if run.run_id in members and not run.archive])

    def list_only(self, texts: Sequence[str]) -> list[StudyRecord]:
        """Lists only the runs that `texts` mean, and returns the studies that they name."""
        opened = {run.path: run for run in self.workspace.find_all(texts)}
        studies = self.workspace.named_studies(texts, as_they_stand=True)
        outside = opened.keys() - {run.path for run in self.workspace.runs()}
        own_index = None
        if outside:  # they must be queried without joining the user's index
            atexit.register((kept := ExitStack()).close)
            own_index = self.workspace.linked([*opened.values()], studies, kept.enter_context(scratch_folder()))
        with self._lock:
            self._opened_studies = studies + self._opened_studies
            self._outside |= dict.fromkeys(path for path in opened if path in outside)
            self.opened, self._own_index, self._trusted_until = list(opened), own_index, 0
        return studies

    def list_all(self) -> None:
        with self._lock:
            self.opened, self._own_index, self._trusted_until = [], None, 0

    def runs(self) -> list[RunStatus]:
        """Returns how each run stands, the newest first."""
        with self._lock:
            is_changed = any(stamp is None or stamp != _stamp(path) for path, stamp in self._stamps.items())
            if is_changed or time.monotonic() > self._trusted_until:
                self._find_runs()
            return sorted(map(self._status, self._named), key=lambda run: run.created or "", reverse=True)

    def halted_budget(self, group: Group) -> tuple[float, str] | None:
        """Returns the group's budget and why it was halted, if it has a budget and was."""
        halted = next((run for run in group.runs if run.state == "halted"), None)
        budget = halted and (group.study.max_cost if group.study else self.open(halted).progress().max_cost)
        return (budget, halted.message or "") if halted and budget else None

    def grouped(self, runs: Sequence[RunStatus], everything: Sequence[RunStatus]) -> list[RunStatus | Group]:
        """Puts each run under every study that has it, or else its zip. A group stands where its first run would."""
        studies_of = defaultdict(list)
        for study in self.studies:
            for member in study.runs:
                studies_of[member.run_id].append(study)
        entries: list[RunStatus | Group] = []
        groups: dict[str, Group] = {}
        for run in runs:
            archive = Path(run.archive).name if run.archive else None
            within = f" in {archive}" if archive else ""
            own: dict[str, StudyRecord | None] = {one.title + within: one for one in studies_of[run.run_id or ""]}
            for name, record in (own or ({archive: None} if archive else {})).items():
                if name not in groups:
                    entries.append(groups.setdefault(name, Group(name, record, [], _cost(record, run, everything))))
                groups[name].runs.append(run)
            if not (own or archive):
                entries.append(run)
        return entries

    def _find_runs(self) -> None:
        workspace = self.workspace
        walked = [(path, files) for top in workspace.tops for path, files in walk_output(top)]
        stamps = {path: _stamp(path) for path in [*workspace.tops, *(one for one, has in walked if not is_run(has))]}
        found = without_copies(workspace.open(path) for path, files in walked if is_run(files))
        paths = self.opened or [*(run.path for run in found), *self._outside]
        self._named, studies = workspace.named(paths, self._opened_studies), workspace.studies()
        self.studies = studies + [study for study in self._opened_studies if study not in studies]
        self._stamps, self._statuses, self._trusted_until = stamps, {}, time.monotonic() + _TRUSTED_FOR

    def _status(self, run: Run) -> RunStatus:
        stamp, (before, status) = _stamp(run.path), self._statuses.get(run.path, (None, None))
        if status is None or stamp is None or stamp != before or status.state == "running":  # which may have died
            status = run.status()
            self._statuses[run.path] = stamp, status
        return status


def _cost(study: StudyRecord | None, member: RunStatus, runs: Sequence[RunStatus]) -> float | None:
    """Returns what a study has cost, or else the zip that `member` is in, if that is known."""
    beside = {str(run.run_id): run for run in runs if run.archive == member.archive}
    spent, is_known = study.cost(beside) if study else total_cost(beside.values())
    return spent if is_known else None


def _stamp(folder: Path) -> float | None:
    """Returns when a folder last changed, 0 if it does not exist, and None if that is too recent to be final."""
    try:
        changed = folder.stat().st_ctime
    except OSError:
        return 0.0
    return None if abs(time.time() - changed) < _CLOCK_TICK else changed
