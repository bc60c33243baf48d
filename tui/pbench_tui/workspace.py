"""The folders that the TUI works in, the runs that it lists, and those that it has open."""

import atexit
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pbench.config import DEFAULT_DATA_DIR, LOG_DIR, OUTPUT_DIR, absolute, probe_twin, shown
from pbench.files import scratch_folder
from pbench.index.paths import IndexPaths
from pbench.store.find import Listed, find_runs, is_run, list_named, model_folder_name, name_runs, walk_output
from pbench.store.folder import RunFolder
from pbench.store.names import NamedRun
from pbench.store.study import StudyRecord, list_studies, write_study

if TYPE_CHECKING:
    from pbench.scoring.load import ScoredRun
    from pbench.scoring.score import Score
    from pbench.store.reader import RunReader

_READERS_KEPT = 4
_TRUSTED_FOR = 60.0  # seconds after which all is read again, since a network file system may show a change late
_CLOCK_TICK = 1.0  # seconds within which two changes may leave a folder with one time


@dataclass
class Workspace:
    output_dir: Path = OUTPUT_DIR
    log_dir: Path = LOG_DIR
    db: Path | None = None
    data_dir: Path = DEFAULT_DATA_DIR

    only_opened: bool = False  # the list has only the runs that were last given to `open_runs`
    sql: str = ""  # what the SQL pane's editor holds, kept while the user is elsewhere
    tag: str = "interesting"  # the one that a single key gives

    _opened: list[RunFolder] = field(default_factory=list)
    _outside: dict[Path, RunFolder] = field(default_factory=dict)  # all that were opened from elsewhere, zips included
    _opened_studies: list[StudyRecord] = field(default_factory=list)
    _own_index: IndexPaths | None = None
    _listing: "_Listing | None" = None
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _readers: "OrderedDict[tuple[str, str | None], RunReader]" = field(default_factory=OrderedDict)

    @property
    def settings(self) -> dict[str, str]:
        """Returns the folders that are not the usual ones, as settings of `pbench run`."""
        usual = {"output_dir": OUTPUT_DIR, "log_dir": LOG_DIR, "db": None, "data_dir": DEFAULT_DATA_DIR}
        return {name: str(getattr(self, name)) for name, value in usual.items() if getattr(self, name) != value}

    @property
    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.settings.items()]

    @property
    def usual_index(self) -> IndexPaths:
        return IndexPaths(self.output_dir, self.log_dir, self.db)

    @property
    def index(self) -> IndexPaths:
        """Returns the output folder's index or, while runs from elsewhere are all that is listed, one of those."""
        return self._own_index if self.only_opened and self._own_index else self.usual_index

    @property
    def indexed(self) -> str:
        """Says which runs `index` covers."""
        return "the runs that you opened" if self.index is self._own_index else f"the runs in {shown(self.output_dir)}"

    def open_runs(self, texts: Sequence[str]) -> None:
        """Lists only the runs that `texts` mean, in any form of RUN, until `only_opened` is cleared."""
        from pbench.store.resolve import named_studies, resolve_runs

        opened = list({run.folder.path: run.folder for run in resolve_runs(texts, self.output_dir)}.values())
        studies, inside = named_studies(texts, self.output_dir), {one.path for one in find_runs(self.output_dir)}
        outside = {folder.path: folder for folder in opened if folder.path not in inside}
        with self._lock:
            self._opened, self._opened_studies = opened, studies + self._opened_studies
            self._outside |= outside
            self._own_index = _index_of(opened, studies, self.log_dir) if outside else None
            self.only_opened, self._listing = True, None

    def list_runs(self) -> list[Listed]:
        """Returns how each run stands, the newest first. It reads only what has changed, so it may be polled."""
        with self._lock:
            only = self._opened if self.only_opened else None
            if self._listing is None or self._listing.only != only or self._listing.is_outdated():
                self._listing = _Listing(self.output_dir, only, self._outside.values(), self._opened_studies)
            return self._listing.runs()

    def studies(self) -> list[StudyRecord]:
        """Returns the studies as of the last `list_runs`, those of the output folder first."""
        return self._listing.studies if self._listing else []

    def study_of(self, run: Listed) -> StudyRecord | None:
        """Returns the last study to be started that has the run."""
        studies = list_studies(self.output_dir)[0]
        return next((study for study in studies if any(one.run_id == run.run_id for one in study.runs)), None)

    def scored_run(self, run: Listed) -> "ScoredRun":
        """Reads a run for scoring, under the name that it has in the list."""
        from pbench.scoring.load import from_reader

        return replace(from_reader(self.reader(run)), name=run.name)

    def score(self, run: Listed) -> "Score":
        from pbench.scoring.score import score

        return score(self.scored_run(run))

    def reader(self, run: Listed) -> "RunReader":
        from pbench.store.reader import RunReader

        key = run.path, run.run_id
        reader = self._readers.pop(key, None) or RunReader(RunFolder(Path(run.path)), self.output_dir, self.log_dir)
        self._readers[key] = reader
        while len(self._readers) > _READERS_KEPT:
            self._readers.popitem(last=False)
        return reader


class _Listing:
    """Holds the names and states of the runs. Files are replaced whole, so a folder's time shows what has changed."""

    def __init__(
        self, output_dir: Path, only: list[RunFolder] | None, others: Iterable[RunFolder], studies: list[StudyRecord]
    ) -> None:
        """Lists `only` those runs or, with None, all in the output folder and the `others`."""
        self.only, self._output_dir, self._made = only, output_dir, time.monotonic()
        tops = [absolute(output_dir), probe_twin(output_dir)]
        walked = [(path, files) for top in tops for path, files in walk_output(top)]
        # These are where a run or a study may appear or vanish.
        self._stamps = {path: _stamp(path) for path in [*tops, *(path for path, files in walked if not is_run(files))]}
        found = [RunFolder(path) for path, files in walked if is_run(files)]
        self._named = name_runs(only or [*found, *others], output_dir, studies)
        self.studies = list_studies(output_dir)[0]
        self.studies += [study for study in studies if study not in self.studies]
        self._listed: dict[Path, tuple[float | None, Listed]] = {}

    def is_outdated(self) -> bool:
        is_old = time.monotonic() - self._made > _TRUSTED_FOR
        return is_old or any(stamp is None or stamp != _stamp(path) for path, stamp in self._stamps.items())

    def runs(self) -> list[Listed]:
        return sorted(map(self._list, self._named), key=lambda run: run.created or "", reverse=True)

    def _list(self, run: NamedRun) -> Listed:
        stamp, (before, listed) = _stamp(run.folder.path), self._listed.get(run.folder.path, (None, None))
        if listed is None or stamp is None or stamp != before or listed.state == "running":  # which may have died
            listed = list_named(run, self._output_dir)
            self._listed[run.folder.path] = stamp, listed
        return listed


def _stamp(folder: Path) -> float | None:
    """Returns when a folder last changed, 0 if it does not exist, and None if that is too recent to be final."""
    try:
        changed = folder.stat().st_ctime
    except OSError:
        return 0.0
    return None if abs(time.time() - changed) < _CLOCK_TICK else changed


def _index_of(folders: Sequence[RunFolder], studies: Sequence[StudyRecord], log_dir: Path) -> IndexPaths:
    """Links the runs into a temporary output folder, so that they can be queried without joining the user's index."""
    kept = ExitStack()
    top = kept.enter_context(scratch_folder())
    atexit.register(kept.close)
    for number, folder in enumerate(folders):
        # The reference's runs are named by the folder above them.
        link = top / "results" / model_folder_name(folder, top) / str(number)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder.path)
    for study in studies:
        write_study(top / "results", study)
    return IndexPaths(top / "results", log_dir)
