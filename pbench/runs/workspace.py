"""`Workspace` holds the folders that a command works in, and finds the runs that a RUN means."""

import atexit
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from pbench.config import DEFAULT_DATA_DIR, LOG_DIR, OUTPUT_DIR, absolute, expanded, index_file, probe_twin, shown
from pbench.errors import Refusal
from pbench.files import read_toml, scratch_folder
from pbench.runs.lookup import UnknownRun, ambiguous, runs_called, time_created, without_copies, without_merged_shards
from pbench.runs.names import give_names
from pbench.runs.run import Run
from pbench.runs.studies import STUDIES_FOLDER, StudyRecord, find_study, list_studies, write_study
from pbench.runs.study_file import is_study_file, study_name
from pbench.store.archive import Unpacked, is_archive, unpack
from pbench.store.folder import RunFolder, file_name, is_within_tasks, runs_under
from pbench.store.inputs import InputsCache
from pbench.store.records import RunInfo
from pbench.store.state import Spending, load_state

if TYPE_CHECKING:
    from pbench.settings import RunSettings

_EPISODE = re.compile(r"(.+):([0-9]{1,18})", re.DOTALL)
_WITHIN_FILE = re.compile(r"(.+?\.(?:zip|toml))/(.+)", re.IGNORECASE | re.DOTALL)


class Workspace:
    """Keeps the zips that it has unpacked and the inputs that it has read, but looks for runs afresh at each call."""

    def __init__(
        self,
        output_dir: Path = OUTPUT_DIR,
        log_dir: Path = LOG_DIR,
        db: Path | None = None,
        data_dir: Path = DEFAULT_DATA_DIR,
        input_dir: Path | None = None,
        warn: Callable[[str], None] = lambda _warning: None,
    ) -> None:
        """The scenarios in `input_dir` tell the naming of the reference's runs. `warn` hears of what is left out."""
        self.output_dir, self.log_dir, self.data_dir = absolute(output_dir), absolute(log_dir), absolute(data_dir)
        self.db = absolute(db) if db else index_file(output_dir)
        self.index_parts = Path(f"{self.db}.parts")
        self.input_dir, self.warn = input_dir, warn
        self.tops = self.output_dir, probe_twin(output_dir)  # where runs are looked for
        self.inputs = InputsCache()
        self._archives: dict[tuple[Path, int, int], Unpacked] = {}

    @classmethod
    def of(cls, settings: "RunSettings", warn: Callable[[str], None] = lambda _warning: None) -> "Workspace":
        return cls(settings.output_dir, settings.log_dir, settings.db, settings.data_dir, warn=warn)

    @property
    def has_output(self) -> bool:
        return any(top.is_dir() for top in self.tops)

    def holds(self, run: Run) -> bool:
        return any(map(run.path.is_relative_to, self.tops))

    def model_folder(self, path: Path) -> str:
        """Returns the name of the folder that stands for the model of the run at `path`."""
        for top in self.tops:
            if top in path.parents:
                return path.relative_to(top).parts[0]
        # Elsewhere, go by the reference's: <model>/<timestamp> and <model>/<job>/task_<i>_total_<n>_<timestamp>.
        return (path.parent.parent if path.name.startswith("task_") else path.parent).name

    # Runs by their place

    def open(self, path: Path, name: str | None = None) -> Run:
        """Returns the run in that folder. It reads nothing, so unless it is given a `name` it has its own."""
        archive = next((one for one in [*self._archives.values()] if one.top in path.parents), None)
        return Run(RunFolder(path), self, archive, words={"name": name} if name else {})

    def folders(self) -> list[Run]:
        """Returns what each run's folder in the output folder holds, with every copy, and unnamed."""
        return [Run(folder, self) for top in self.tops for folder in runs_under(top)]

    def runs(self, warn: Callable[[str], None] | None = None) -> list[Run]:
        """Returns the runs in the output folder, damaged ones and shards too. Of copies, it has the furthest."""
        runs = without_copies(folders := self.folders())
        furthest = {run.run_id: run for run in runs}
        for copy in (run for run in folders if run.info and run is not furthest[run.run_id]):
            kept = shown(furthest[copy.run_id].path)
            (warn or self.warn)(f"{shown(copy.path)} is left out, because it has the id of {kept}.")
        return self._with_names(runs, others=[])

    def readable_runs(self) -> list[Run]:
        """Returns the runs in the output folder, the oldest first, and warns of each that is damaged."""
        runs = without_merged_shards(self.runs())
        for run in (run for run in runs if not run.run_id):
            self.warn(str(run.status().message))
        return sorted((run for run in runs if run.run_id), key=time_created)

    def named(self, paths: Iterable[Path], studies: Sequence[StudyRecord] = ()) -> list[Run]:
        """Returns the runs in these folders, named together, and each for the first of `studies` that has it."""
        return self._with_names([self.open(path) for path in paths], studies)

    def linked(self, runs: Sequence[Run], studies: Sequence[StudyRecord], top: Path) -> "Workspace":
        """Returns a workspace in the empty folder `top` with links to these runs, to index them apart from the rest."""
        linked = Workspace(top / "results", self.log_dir, None, self.data_dir, self.input_dir)
        for number, run in enumerate(runs):
            link = linked.output_dir / file_name(run.model) / str(number)  # the reference's model is that folder
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(run.path)
        for number, study in enumerate(studies, 1):
            write_study(linked.output_dir, structs.replace(study, number=number, place=None))
        return linked

    # Runs by what a user calls them

    def find(self, text: str | os.PathLike[str], *, to_change: bool = False) -> Run:
        """Returns the one run that `text` means. If it means several, the refusal lists them."""
        run, *others = self.find_all([text])
        if others:
            raise ambiguous(os.fspath(text), [run, *others])
        if to_change:
            run.require_changeable()
        return run

    def find_all(
        self, texts: Iterable[str | os.PathLike[str]], *, checked: bool = True, with_shards: bool = False
    ) -> list[Run]:
        """Returns all the runs that any of `texts` means.

        A zip that was altered is refused if `checked`. A merged run takes its shards' place, unless `with_shards`.
        """
        matches, studies = [], []
        for text in (os.fspath(text) for text in texts):
            named = self.named_studies([text], as_they_stand=True)
            matched = self._matches(text, named)
            matches.append(matched if with_shards else without_merged_shards(matched))
            studies += named
        runs = [run for matched in matches for run in matched]
        if any(len(matched) > 1 for matched in matches):
            runs = list({run.path: run for run in runs}.values())
        for problem in (problem for run in runs if checked and run.archive for problem in run.archive.problems):
            raise Refusal(f"{problem} `pbench verify` says what was changed.")
        for study in studies:
            if study.missing:
                self.warn(f"The study '{study.title}' has no run yet of {study.missing}.")
        return self.named((run.path for run in runs), studies)

    def split_episode(self, text: str) -> tuple[str, int | None]:
        """Splits RUN[:SEQUENCE]. A RUN that itself ends in a number, as the model `qwen:7` does, stays whole."""
        if parts := _EPISODE.fullmatch(text):
            try:
                self._matches(text, ())
            except UnknownRun:
                return parts[1], int(parts[2])
        return text, None

    def find_episode(self, text: str, *, to_change: bool = False) -> tuple[Run, int]:
        """Returns the run and the sequence of RUN:SEQUENCE. The run may lack that episode."""
        run, sequence = self.split_episode(text)
        if sequence is None:
            raise Refusal(f"'{text}' names no episode. Write RUN:SEQUENCE, such as {shlex.quote(f'{text}:0')}.")
        return self.find(run, to_change=to_change), sequence

    # Studies

    def studies(self) -> list[StudyRecord]:
        """Returns the studies as they were last started, the last one first."""
        return list_studies(self.output_dir)

    def studies_of(self, run_id: str) -> list[StudyRecord]:
        return [study for study in self.studies() if any(member.run_id == run_id for member in study.runs)]

    def named_studies(self, texts: Iterable[str], *, as_they_stand: bool = False) -> list[StudyRecord]:
        """Returns the studies that `texts` name whole: by their file, their name, or the zip that holds them.

        They are as they were last started. With `as_they_stand`, a file has only the runs that it still describes.
        """
        studies = []
        for text in texts:
            if is_archive(text):
                studies += list_studies(self._unpacked(text).top)
            elif not _exists(text):
                if len(called := [study for study in self.studies() if study.name == text]) > 1:
                    files = "".join(f"\n  {shlex.quote(shown(Path(study.file)))}" for study in called)
                    raise Refusal(f"'{text}' is the name of {len(called)} studies. Name one by its file:{files}")
                studies += called
            elif is_study_file(text):
                path = expanded(text)
                if not (study := find_study(self.output_dir, path, name := study_name(path, read_toml(path)[1]))):
                    start = f"Start it with `pbench study {text}`."
                    raise Refusal(f"The study '{name}' of {text} has no runs in {shown(self.output_dir)}. {start}")
                if as_they_stand:
                    from pbench.runs.edits import as_it_stands  # only a study file needs the readers of scenarios

                    study = as_it_stands(study, path, {run.run_id: run.info for run in self.folders() if run.info})
                studies.append(study)
        return studies

    def runs_of(self, study: StudyRecord) -> list[Run]:
        """Returns a study's runs in the order of its file, wherever in the output folder they are now."""
        by_id = {run.run_id: run for run in without_copies(self.folders())}
        for member in (member for member in study.runs if member.run_id not in by_id):
            raise Refusal(
                f"The study '{study.title}' has the run {member.run_id}, which is missing or damaged: "
                f"{shown(self.output_dir / member.path)}. Restore it, or let `pbench study` make it again."
            )
        return self._with_names([by_id.pop(member.run_id) for member in study.runs], [study], [*by_id.values()])

    def spent_by(self, study: StudyRecord, apart_from: Collection[str]) -> list[Spending]:
        """Returns what each run of a study has spent, former ones included, apart from those with these ids."""
        ids = {run.run_id for run in (*study.runs, *study.former_runs)} - set(apart_from)
        runs = without_copies(run for run in self.folders() if run.run_id in ids) if ids else []
        return [load_state(run.folder).spending for run in runs]

    def _matches(self, text: str, studies: Sequence[StudyRecord]) -> list[Run]:
        """Returns the runs that one RUN means, given the studies that it names whole."""
        within = _WITHIN_FILE.fullmatch(text)
        if is_archive(text):
            return [self.open(folder.path) for folder in self._unpacked(text).runs]
        if is_study_file(text):
            return self.runs_of(studies[0])
        if _exists(text):
            return self._at_path(text)
        if within and _exists(within[1]):
            studies = self.named_studies([within[1]], as_they_stand=True)
            runs = self._with_names(self._matches(within[1], studies), studies)
            return runs_called(within[2], runs, studies, within[1])
        runs = self._with_names(without_copies(self.folders()), others=[])
        return runs_called(text, runs, self.studies(), shown(self.output_dir))

    def _at_path(self, text: str) -> list[Run]:
        path = absolute(Path(text))
        folder = RunFolder(path.parent if path.is_file() else path)
        if is_within_tasks(folder.path):
            raise Refusal(f"{text} is not a run, but work on one. Name the run that it is in.")
        if path.is_file() and path not in (folder.info_file, folder.journal_file, folder.results_file):
            raise Refusal(f"{text} is not a run's own file. To score it, put it in a folder as results.jsonl.")
        found = [folder] if folder.is_ours or folder.results_file.is_file() else runs_under(path)
        if not found:
            raise Refusal(f"{text} is not a run: it has no run.json and no results.jsonl, and no run is under it.")
        return without_copies(self.open(one.path) for one in found)

    def _unpacked(self, text: str) -> Unpacked:
        """Unpacks an export into a temporary folder, once. It stays there until the process ends."""
        stat = expanded(text).stat()
        key = absolute(Path(text)), stat.st_mtime_ns, stat.st_size
        if key not in self._archives:
            with ExitStack() as kept:
                self._archives[key] = unpack(Path(text), kept.enter_context(scratch_folder()))
                atexit.register(kept.pop_all().close)
        return self._archives[key]

    def _with_names(
        self, runs: list[Run], studies: Sequence[StudyRecord] = (), others: list[Run] | None = None
    ) -> list[Run]:
        """Names runs that are shown together. One in the output folder is also told from all the `others` there."""
        if others is None:
            others = self.folders() if any(map(self.holds, runs)) else []
        ids = {run.run_id or run.path for run in runs}
        others = [run for key, run in {run.run_id or run.path: run for run in others}.items() if key not in ids]
        homes = dict.fromkeys(filter(None, map(self._home, runs)))
        studies = [*studies, *(study for home in homes for study in list_studies(home))]
        arms = {member.run_id: (study, member.arm) for study in reversed(studies) for member in study.runs}
        for run in (*runs, *others):
            run.study, run.arm = arms.get(run.run_id, (None, None))
        distinct = {run.path: run for run in (*runs, *others)}
        give_names(list(distinct.values()))
        for run in runs:  # a run that was given twice has one name
            run.words = distinct[run.path].words
        return runs

    def _home(self, run: Run) -> Path | None:
        """Returns the folder that has the records of the run's studies: the output folder, or its like elsewhere."""
        if self.holds(run):
            return self.output_dir
        return next((top for top in run.path.parents if os.path.isdir(top / STUDIES_FOLDER)), None)  # noqa: PTH112


def planned_names(runs: Sequence[tuple[RunInfo, str | None]]) -> list[str]:
    """Returns the names of a study's runs, each given with its arm, before they have folders."""
    workspace = Workspace()
    planned = [Run(RunFolder(Path()), workspace, arm=arm) for _, arm in runs]
    for run, (info, _) in zip(planned, runs, strict=True):
        run.reference, run.info = None, info
    give_names(planned)
    return [run.name for run in planned]


def _exists(text: str) -> bool:
    return bool(text) and os.path.exists(expanded(text))  # noqa: PTH110 (Path.exists raises on a long name)
