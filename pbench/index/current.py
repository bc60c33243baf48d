"""Bring the parts up to date with the runs, for only the tables that are wanted."""

import fcntl
import shutil
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import BinaryIO

import duckdb

import pbench
from pbench.config import BUNDLED_MANIFEST, shown
from pbench.errors import Refusal
from pbench.index import schema
from pbench.index.columns import columns
from pbench.index.engine import Connection, connect_to_write, interruptible
from pbench.index.loaders.ours import OurRun
from pbench.index.loaders.reference import TheirRun
from pbench.index.paths import IndexPaths
from pbench.index.shelf import Shelf
from pbench.store.find import find_runs
from pbench.store.folder import file_name
from pbench.text import counted

SHELVED = ("episodes", "messages", "calls", "failures", "logs", "scores")

IndexedRun = OurRun | TheirRun


@dataclass
class Snapshot:
    runs: list[schema.Run] = field(default_factory=list)
    parts: dict[str, dict[str, list[Path]]] = field(default_factory=dict)  # by table and run
    scored_below: dict[str, int] = field(default_factory=dict)  # by run of ours: the sequence where its score ends
    problems: list[str] = field(default_factory=list)


@contextmanager
def current(paths: IndexPaths, tables: Collection[str], run_id: str | None = None) -> Iterator[Snapshot]:
    """Of all runs, or of one. Its parts stay on disk for as long as it is held, whatever other processes do."""
    if not paths.has_output and not paths.parts.exists():  # the wrong folder, most likely, so leave nothing in it
        yield Snapshot(parts={table: {} for table in SHELVED})
        return
    with explaining_faults(paths):
        paths.parts.mkdir(parents=True, exist_ok=True)
        lock = (paths.parts / "in-use.lock").open("a+b")
    with lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        with explaining_faults(paths), ExitStack() as opened:
            gathering = _Gathering(paths, opened)
            snapshot = gathering.snapshot(tables, run_id)
        yield snapshot
        gathering.sweep(lock)


@contextmanager
def explaining_faults(paths: IndexPaths) -> Iterator[None]:
    try:
        yield
    except (OSError, duckdb.IOException) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Refusal(
            f"Cannot write the index at {shown(paths.db)}: {cause}. Make room or allow it, or choose another --db."
        ) from None
    except duckdb.Error as error:
        raise Refusal(
            f"The index could not be made: {error}. If its parts are damaged, delete {shown(paths.parts)}."
        ) from None


class _Gathering:
    def __init__(self, paths: IndexPaths, opened: ExitStack) -> None:
        self._paths, self._opened = paths, opened
        self._top = paths.parts / "runs"
        self._problems: list[str] = []
        self._shelves: dict[tuple[str, str], Shelf] = {}
        self._runs = self._find()

    def snapshot(self, tables: Collection[str], only: str | None) -> Snapshot:
        runs = [run for run in self._runs if only in (None, run.run_id)]
        snapshot = Snapshot()
        for table in (table for table in SHELVED if table in tables):
            snapshot.parts[table] = {run.run_id: self._shelf(run, table).files for run in runs}
        if "runs" in tables:
            snapshot.runs = [
                run.row() if isinstance(run, OurRun) else run.row(self._shelf(run, "episodes").state) for run in runs
            ]
        if "episodes" in tables:
            snapshot.scored_below = {run.run_id: self._scored_below(run) for run in runs if isinstance(run, OurRun)}
        snapshot.problems = list(dict.fromkeys(self._problems))
        return snapshot

    def sweep(self, lock: BinaryIO) -> None:
        """Delete the parts that nothing refers to any more. If someone else is at work, a later sweep will."""
        with suppress(OSError):
            present = {file_name(run.run_id) for run in self._runs}
            gone = [folder for folder in self._top.iterdir() if folder.name not in present]
            untidy = [shelf for shelf in self._shelves.values() if shelf.strays(shelf.state)]
            if gone or untidy:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for folder in gone:
                    shutil.rmtree(folder)
                for shelf in untidy:
                    shelf.sweep()

    def _find(self) -> list[IndexedRun]:
        runs: dict[str, IndexedRun] = {}
        for folder in find_runs(self._paths.output_dir):
            try:
                run = OurRun(folder, self._paths) if folder.is_ours else TheirRun(folder, self._paths)
            except (Refusal, OSError) as error:
                self._problems.append(str(error))
                continue
            if (first := runs.setdefault(run.run_id, run)) is not run:
                self._report(run, f"it is left out, because it has the id of {shown(first.folder.path)}")
        merged = {shard for run in runs.values() if isinstance(run, OurRun) for shard in run.folder.info.merged_from}
        return [run for run in runs.values() if run.run_id not in merged]

    def _shelf(self, run: IndexedRun, table: str) -> Shelf:
        if shelf := self._shelves.get((run.run_id, table)):
            return shelf
        shelf = self._shelves[run.run_id, table] = Shelf(
            self._top / file_name(run.run_id) / table, table, _recipe(table)
        )
        try:
            shelf.update(getattr(run, table), lambda: self._writer)
        except (Refusal, OSError, ValueError, OverflowError, duckdb.DataError, duckdb.InvalidInputException) as error:
            if isinstance(error, OSError) and Path(error.filename or self._top).is_relative_to(self._top):
                raise  # the fault is the index's, not the run's
            shelf.empty()
            self._report(run, f"its {table} are left out ({error})")
        for problem in shelf.state.problems:
            self._report(run, problem)
        return shelf

    def _scored_below(self, run: OurRun) -> int:
        """Scoring reads the whole journal, so while that grows the run's own count of its scored episodes serves."""
        sequences: list[int] = sorted(self._shelf(run, "episodes").state.notes.get("sequences", ()))
        if run.is_live:
            return max(sequences[: run.status.scored], default=-1) + 1
        notes = self._shelf(run, "scores").state.notes
        if (lacking := notes.get("finished", 0) - len(sequences)) > 0:
            self._report(run, f"results.jsonl lacks {counted(lacking, 'episode')}, which resuming the run restores")
        return int(notes.get("scored_below", 0))

    def _report(self, run: IndexedRun, problem: str) -> None:
        self._problems.append(f"{shown(run.folder.path)}: {problem}")

    @cached_property
    def _writer(self) -> Connection:
        return self._opened.enter_context(interruptible(connect_to_write(self._paths.parts)))


@cache
def _recipe(table: str) -> str:
    """Changes with whatever would give other rows for the same files, so that no stale row outlives an upgrade."""
    package = Path(pbench.__file__).parent
    sources = [*package.glob("index/loaders/*.py"), package / "store/reference.py"]
    if table == "scores":
        sources += [
            *package.glob("scoring/*.py"),
            package / "store/state.py",
            package / "stats.py",
            *BUNDLED_MANIFEST.parent.glob("*.json"),
        ]
    layout = repr([(column.name, column.type) for column in columns(table)]).encode()
    return f"{schema.SCHEMA_VERSION}-{zlib.crc32(layout + b''.join(map(_content, sorted(sources))))}"


_content = cache(Path.read_bytes)
