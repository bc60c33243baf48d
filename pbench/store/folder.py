"""Finds and handles a run's folder: its files, its lock, and safe names for what goes in it."""

import hashlib
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeVar

import msgspec

from pbench.config import absolute, shown
from pbench.errors import Refusal
from pbench.files import OR_CREATE, from_versioned_json, locked, read_bytes, write_record
from pbench.scenarios.scenario import ScenarioPath
from pbench.store.inputs import Inputs, read_inputs, write_inputs
from pbench.store.records import FORMAT_VERSION, RunInfo, TaskInfo

TASKS_FOLDER = "tasks"
_Record = TypeVar("_Record")
_FILES_OF_A_RUN = frozenset({"run.json", "journal.jsonl", "inputs.json.gz", "results.jsonl"})


class TaskFolder:
    """Has the files that every task has. A run is one task, and those that work on it are in its folder."""

    def __init__(self, path: Path) -> None:
        self.path = absolute(path)
        self.task_file = self.path / "task.json"
        self.journal_file = self.path / "journal.jsonl"
        self.status_file = self.path / "status.json"
        self.lock_file = self.path / "lock"
        self.stop_file = self.path / "stop"
        self.console_file = self.path / "console.txt"  # what a detached launch would have printed
        self.command_file = self.path / "resume.json"  # the arguments that continue the last launch

    @property
    def run(self) -> "RunFolder":
        return RunFolder(self.path if (self.path / "run.json").exists() else self.path.parent.parent)

    @cached_property
    def task(self) -> TaskInfo:
        return _read_versioned(self.task_file, TaskInfo)

    def spec(self, kind: type[_Record]) -> _Record:
        try:
            return msgspec.convert(self.task.spec, kind)
        except ValueError as error:
            raise Refusal(f"{shown(self.task_file)} cannot be read ({error}). Restore it from a copy.") from None

    def create_task(self, info: TaskInfo) -> bool:
        """Makes the folder of a task on a run, which appears whole or not at all. Says whether it was missing."""
        self.path.parent.mkdir(exist_ok=True)
        with locked(self.path.with_name(".lock"), OR_CREATE, wait=True):
            if self.task_file.exists():
                return False
            self.path.mkdir(exist_ok=True)
            write_record(self.task_file, info)  # not sorted, since a request may follow the order of its keys
            return True

    def sync(self) -> None:
        """Makes what describes the task outlast a power cut, since replies are of no use without it."""
        for path in (self.task_file,) if self.task_file.exists() else (self.run.info_file, self.run.inputs_file):
            with path.open("rb") as file:
                os.fsync(file.fileno())


class RunFolder(TaskFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.info_file = self.path / "run.json"
        self.inputs_file = self.path / "inputs.json.gz"
        self.results_file = self.path / "results.jsonl"
        self.failures_file = self.path / "failures.jsonl"
        self.set_aside_file = self.path / "set-aside.jsonl"  # rows whose replies the journal has lost
        self.labels_file = self.path / "labels.jsonl"
        self.tasks_folder = self.path / TASKS_FOLDER

    @property
    def run(self) -> "RunFolder":
        return self

    def tasks(self, kind: str = "*") -> list[TaskFolder]:
        """Returns the folders of the tasks that work on this run."""
        return [TaskFolder(path.parent) for path in sorted(self.tasks_folder.glob(f"{kind}-*/task.json"))]

    @classmethod
    def create(cls, path: Path, info: RunInfo, inputs: "Inputs | RunFolder") -> "RunFolder":
        """Makes a run's folder, which appears whole or not at all. `inputs` may be a run that has the same ones."""
        draft = cls(path.with_name(f".{info.run_id}.new"))
        try:
            draft.path.mkdir(parents=True)
            if isinstance(inputs, Inputs):
                write_inputs(draft.inputs_file, inputs)
            else:
                try:  # the official inputs take 33 MB, and a study may have hundreds of runs
                    draft.inputs_file.hardlink_to(inputs.inputs_file)
                except OSError:
                    shutil.copyfile(inputs.inputs_file, draft.inputs_file)
            draft.write_info(info)
            for empty in (draft.journal_file, draft.results_file, draft.failures_file, draft.lock_file):
                empty.touch()
            draft.path.rename(path)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
        return cls(path)

    @property
    def is_ours(self) -> bool:
        """Says whether pbench made the run, even if it has lost a file. The reference leaves only `results.jsonl`."""
        return any(path.is_file() for path in (self.info_file, self.journal_file, self.inputs_file))

    @cached_property
    def info(self) -> RunInfo:
        return _read_versioned(self.info_file, RunInfo)

    def require_journal(self) -> None:
        _require(self.journal_file)

    def require_files(self) -> None:
        """Refuses a run that has lost a file that cannot be derived from the others."""
        for path in (self.info_file, self.journal_file, self.inputs_file):
            _require(path)

    def write_info(self, info: RunInfo) -> None:
        write_record(self.info_file, info, for_people=True)

    def read_inputs(self) -> Inputs:
        return read_inputs(self.inputs_file, self.info.identity)


def _read_versioned(path: Path, kind: type[_Record]) -> _Record:
    _require(path)
    try:
        return from_versioned_json(read_bytes(path), kind, FORMAT_VERSION, str(path.parent))
    except (OSError, ValueError) as error:
        raise Refusal(f"{shown(path)} cannot be read ({error}). Restore it from a copy.") from None


def _require(path: Path) -> None:
    if not os.path.exists(path):  # noqa: PTH110 (never raises)
        raise Refusal(f"{shown(path)} is missing. Restore it from a copy of the run.")


@contextmanager
def run_lock(folder: TaskFolder) -> Iterator[None]:
    """Holds the run for this process, or refuses.

    The lock file is what other machines see on a network's disk. The folder is locked too, since a file can be deleted.
    """
    with ExitStack() as held:
        for _ in range(20):  # a watcher holds it for an instant, to see whether anyone else does
            with suppress(BlockingIOError):
                held.enter_context(locked(folder.lock_file, OR_CREATE))
                if not _is_held(folder.path):
                    break
            held.close()
            time.sleep(0.025)
        else:
            raise already_running(folder)
        with suppress(OSError):  # not every file system can lock a folder
            held.enter_context(locked(folder.path, wait=True))
        yield


def is_locked(folder: TaskFolder) -> bool:
    return _is_held(folder.lock_file) or _is_held(folder.path)


def _is_held(path: Path) -> bool:
    try:
        with locked(path, shared=True):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)


def already_running(folder: TaskFolder) -> Refusal:
    run = folder.run.info.run_id if folder.run.is_ours else shown(folder.run.path)
    return Refusal(
        f"Another process is already running {shown(folder.path)}. "
        f"Watch it with `pbench runs`, or end it with `pbench stop {run}`."
    )


_LONGEST = 120  # bytes, which leaves room for prefixes and suffixes
_UNSAFE = re.compile(r"[^\w&+,=@:(). -]|^[. ]|[. ]$")


def file_name(name: str) -> str:
    """Returns `name` if it is safe; else a readable part of it and a hash, so that no two names get the same."""
    if name and not _UNSAFE.search(name) and len(name.encode()) <= _LONGEST:
        return name
    return _hashed(name, name)


@lru_cache(maxsize=4)  # the runs of a study share one
def log_stems(scenarios: tuple[ScenarioPath, ...]) -> dict[ScenarioPath, Path]:
    """Returns where each scenario's logs go, without an extension. They differ even where case is ignored."""
    stems = {scenario: Path(*map(file_name, scenario)) for scenario in scenarios}
    folded = Counter(str(stem).casefold() for stem in stems.values())
    return {
        scenario: stem if folded[str(stem).casefold()] == 1 else stem.with_name(_hashed(scenario[-1], str(stem)))
        for scenario, stem in stems.items()
    }


def _hashed(name: str, unique: str) -> str:
    readable = _UNSAFE.sub("_", name).encode()[: _LONGEST - 20].decode(errors="ignore")
    return f"{readable}~{hashlib.sha256(unique.encode(errors='surrogatepass')).hexdigest()[:12]}"


def runs_under(top: Path) -> list[RunFolder]:
    return [RunFolder(path) for path, files in walk_output(top) if is_run(files)]


def walk_output(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder under `top` with its files. It follows links, once each, and skips hidden folders."""
    seen = set()
    for path, folders, files in os.walk(absolute(top), followlinks=True):
        if (real := os.path.realpath(path)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and not (name == TASKS_FOLDER and is_run(files)))
        yield Path(path), files


def is_run(files: Collection[str]) -> bool:
    return not _FILES_OF_A_RUN.isdisjoint(files)


def is_within_tasks(path: Path) -> bool:
    tops = (folder.parent for folder in (path, *path.parents) if folder.name == TASKS_FOLDER)
    return any((top / name).exists() for top in tops for name in _FILES_OF_A_RUN)
