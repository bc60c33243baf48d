"""Brings the parts up to date with the runs, for only the tables that are wanted.

The live views and the DuckDB file are both made from a snapshot, so they cannot disagree.
"""

import fcntl
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import duckdb
import msgspec

from pbench.config import shown
from pbench.errors import Refusal
from pbench.index import schema
from pbench.index.database import Connection, connect_to_write, interruptible, literal, select_parts, without_surrogates
from pbench.index.load import RunLoader
from pbench.index.load_reference import ReferenceLoader
from pbench.index.parts import Parts
from pbench.index.paths import IndexPaths
from pbench.store.find import find_runs, furthest_copy, name_runs
from pbench.store.folder import file_name
from pbench.store.provenance import code_hash
from pbench.text import counted

_IN_PARTS = [table for table in schema.TABLES if table not in ("runs", "about")]
# The index may not import these packages, so no change to them can change a row.
_ABOVE_THE_INDEX = ("runner", "launch", "render", "audit", "cli")
_TABLES_AT_ONCE = 3

_Loader = RunLoader | ReferenceLoader


@dataclass
class Snapshot:
    runs: list[schema.Run] = field(default_factory=list)
    parts: dict[str, dict[str, list[Path]]] = field(default_factory=dict)  # by table and run
    scored_below: dict[str, int] = field(default_factory=dict)  # by run of ours: the sequence where its score ends
    names: dict[str, str] = field(default_factory=dict)  # by run; a name can change with the run's neighbours
    problems: list[str] = field(default_factory=list)

    def select(self, table: str) -> str:
        """Returns the query that gives the table's rows."""
        if table == "runs":
            return _select_rows(table, self.runs)
        if table == "about":
            now = schema.Time(datetime.now(UTC).isoformat())
            about = schema.About(schema_version=schema.SCHEMA_VERSION, refreshed=now, problems=tuple(self.problems))
            return _select_rows(table, [about])
        rows = select_parts(table, [part for parts in self.parts[table].values() for part in parts])
        if table == "episodes" and self.scored_below:  # the end moves as a run goes on, and parts never change
            ends = " ".join(f"WHEN {literal(run)} THEN sequence < {end}" for run, end in self.scored_below.items())
            return f"SELECT * REPLACE (CASE run_id {ends} ELSE in_score END AS in_score) FROM ({rows})"
        if table == "scores" and self.names:
            names = " ".join(f"WHEN {literal(run)} THEN {literal(name)}" for run, name in self.names.items())
            return f"SELECT * REPLACE (CASE run_id {names} END AS name) FROM ({rows})"
        return rows


@contextmanager
def take_snapshot(paths: IndexPaths, tables: Collection[str], run_id: str | None = None) -> Iterator[Snapshot]:
    """Gives a snapshot of all runs, or of one. Its parts stay on disk while it is held, whatever others do."""
    if not paths.has_output and not paths.parts.exists():  # the wrong folder, most likely, so leave nothing in it
        yield Snapshot(parts={table: {} for table in _IN_PARTS})
        return
    with hold_parts(paths) as lock:
        with explaining_faults(paths), ExitStack() as opened:
            updater = _Updater(paths, opened)
            snapshot = updater.snapshot(tables, run_id)
        yield snapshot
        updater.delete_unused(lock)


def hold_parts(paths: IndexPaths) -> BinaryIO:
    """Returns a file that keeps every process from deleting parts until it is closed."""
    with explaining_faults(paths):
        paths.parts.mkdir(parents=True, exist_ok=True)
        lock = (paths.parts / "in-use.lock").open("a+b")
    fcntl.flock(lock, fcntl.LOCK_SH)
    return lock


@contextmanager
def explaining_faults(paths: IndexPaths) -> Iterator[None]:
    """Turns a failure to write the index into a refusal that says what to do."""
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


class _Updater:
    def __init__(self, paths: IndexPaths, opened: ExitStack) -> None:
        self._paths, self._opened = paths, opened
        self._top = paths.parts / "runs"
        self._problems: list[str] = []
        self._updated: dict[tuple[str, str], Parts] = {}
        self._connection: Connection | None = None
        self._connecting, self._cancelled = threading.Lock(), threading.Event()
        self._named = {run.folder.path: run for run in name_runs(find_runs(paths.output_dir), paths.output_dir)}
        self._runs = self._find()

    def snapshot(self, tables: Collection[str], only: str | None) -> Snapshot:
        runs = [run for run in self._runs if only in (None, run.run_id)]
        snapshot = Snapshot(names={run.run_id: self._named[run.folder.path].name for run in runs})
        wanted = [table for table in _IN_PARTS if table in tables]
        self._update_together(runs, wanted)
        for table in wanted:
            snapshot.parts[table] = {run.run_id: self._parts(run, table).files for run in runs}
        if "runs" in tables:
            snapshot.runs = [self._row(run) for run in runs]
        if "episodes" in tables:
            snapshot.scored_below = {run.run_id: self._scored_below(run) for run in runs if isinstance(run, RunLoader)}
        snapshot.problems = list(dict.fromkeys(self._problems))
        return snapshot

    def delete_unused(self, lock: BinaryIO) -> None:
        """Deletes the parts that nothing refers to any more. If another process is at work, a later call will."""
        with suppress(OSError):
            present = {file_name(run.run_id) for run in self._runs}
            gone = [folder for folder in self._top.iterdir() if folder.name not in present]
            untidy = [parts for parts in self._updated.values() if parts.unused_files(parts.checkpoint)]
            gone += self._paths.parts.glob(".spill-*")  # a killed query leaves one
            if gone or untidy:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for folder in gone:
                    shutil.rmtree(folder)
                for parts in untidy:
                    parts.delete_unused()

    def _find(self) -> list[_Loader]:
        """Returns a loader for each run. Of the copies of a run, it is the one that a resume would continue."""
        copies: dict[str, list[_Loader]] = {}
        for folder in (named.folder for named in self._named.values()):
            try:
                run = RunLoader(folder, self._paths) if folder.is_ours else ReferenceLoader(folder, self._paths)
            except (Refusal, OSError) as error:
                self._problems.append(str(error))
                continue
            copies.setdefault(run.run_id, []).append(run)
        runs = []
        for alike in copies.values():
            furthest = furthest_copy([run.folder for run in alike])
            for run in alike:
                if run.folder is furthest:
                    runs.append(run)
                else:
                    self._report(run, f"it is left out, because it has the id of {shown(furthest.path)}")
        merged = {shard for run in runs if isinstance(run, RunLoader) for shard in run.folder.info.merged_from}
        return [run for run in runs if run.run_id not in merged]

    def _row(self, run: _Loader) -> schema.Run:
        row = run.row() if isinstance(run, RunLoader) else run.row(self._parts(run, "episodes").checkpoint)
        named = self._named[run.folder.path]
        return msgspec.structs.replace(row, name=named.name, study=named.study, arm=named.arm)

    def _update_together(self, runs: list[_Loader], tables: list[str]) -> None:
        """Gives each table a thread, so that Python prepares the rows of one while DuckDB writes those of another."""

        def update(table: str) -> None:
            for run in runs:
                self._update(run, table)

        with ThreadPoolExecutor(_TABLES_AT_ONCE) as pool:
            try:
                list(pool.map(update, sorted(tables, key=lambda table: table not in schema.LARGE_TABLES)))
            except BaseException:
                self._cancelled.set()
                raise

    def _parts(self, run: _Loader, table: str) -> Parts:
        parts = self._updated.get((run.run_id, table)) or self._update(run, table)
        for problem in parts.checkpoint.problems:
            self._report(run, problem)
        return parts

    def _update(self, run: _Loader, table: str) -> Parts:
        if self._cancelled.is_set():
            raise CancelledError
        parts = Parts(self._top / file_name(run.run_id) / table, table, code_hash(*_ABOVE_THE_INDEX))
        self._updated[run.run_id, table] = parts
        try:
            parts.update(getattr(run, table), self._writer)
        except (Refusal, OSError, ValueError, OverflowError, duckdb.DataError, duckdb.InvalidInputException) as error:
            if isinstance(error, OSError) and Path(error.filename or self._top).is_relative_to(self._top):
                raise  # the fault is the index's, not the run's
            parts.reset()
            parts.checkpoint.report(f"its {table} are left out ({error})")
        return parts

    def _scored_below(self, run: RunLoader) -> int:
        """Returns the sequence where the score ends. Scoring reads the whole journal, so a live run's status serves."""
        if run.is_live and run.status.scored_below is not None:
            return run.status.scored_below
        notes, rows = self._parts(run, "scores").checkpoint.notes, self._parts(run, "episodes").checkpoint.notes
        if not run.is_live and (lacking := notes.get("finished", 0) - len(rows.get("sequences", ()))) > 0:
            self._report(run, f"results.jsonl lacks {counted(lacking, 'episode')}, which resuming the run restores")
        return int(notes.get("scored_below", 0))

    def _report(self, run: _Loader, problem: str) -> None:
        self._problems.append(f"{shown(run.folder.path)}: {problem}")

    def _writer(self) -> Connection:
        """Returns a connection for one statement, which is where a thread learns that it was cancelled."""
        if self._cancelled.is_set():
            raise CancelledError
        with self._connecting:
            if self._connection is None:
                self._connection = self._opened.enter_context(interruptible(connect_to_write(self._paths.parts)))
            return self._connection.cursor()


def _select_rows(table: str, rows: Iterable[msgspec.Struct]) -> str:
    text = msgspec.json.encode([without_surrogates(msgspec.structs.asdict(row)) for row in rows]).decode()
    structure = msgspec.json.encode([{column.name: column.type for column in schema.columns(table)}]).decode()
    return f"SELECT unnest(row) FROM (SELECT unnest(from_json({literal(text)}, {literal(structure)})) AS row)"
