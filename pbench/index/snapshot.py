"""Brings the parts up to date with the runs, for only the tables that are wanted.

The live views and the DuckDB file are both made from a snapshot, so they cannot disagree.
"""

import shutil
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import msgspec

from pbench.config import shown
from pbench.errors import Refusal
from pbench.files import OR_CREATE, locked
from pbench.index import schema
from pbench.index.database import Connection, cancellably, literal, open_to_write, select_parts, without_surrogates
from pbench.index.load import ReferenceLoader, RunLoader, pair_id
from pbench.index.parts import Parts
from pbench.runs.lookup import without_merged_shards
from pbench.runs.workspace import Workspace
from pbench.store.folder import file_name
from pbench.store.records import now
from pbench.store.weights import by_weights
from pbench.text import counted

_IN_PARTS = [table for table in schema.TABLES if table not in ("runs", "about")]
_IN_USE = "in-use.lock"

_Loader = RunLoader | ReferenceLoader


@contextmanager
def take_snapshot(workspace: Workspace, tables: Collection[str], run_id: str | None = None) -> Iterator["Snapshot"]:
    """Gives a snapshot of all runs, or of one. Its parts stay on disk while it is held, whatever others do."""
    with hold_parts(workspace):
        with explaining_faults(workspace), _Writer(workspace.index_parts) as writer:
            snapshot = Snapshot(workspace, writer, tables, run_id)
        yield snapshot
    with suppress(OSError), locked(workspace.index_parts / _IN_USE, OR_CREATE):  # if they are in use, a later call will
        snapshot.delete_unused()


def hold_parts(workspace: Workspace) -> ExitStack:
    """Keeps every process from deleting parts until the result is closed."""
    held = ExitStack()
    if workspace.has_output:  # else it is the wrong folder, most likely, so leave nothing in it
        with explaining_faults(workspace):
            workspace.index_parts.mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(workspace.index_parts / _IN_USE, OR_CREATE, shared=True, wait=True))
    return held


@contextmanager
def explaining_faults(workspace: Workspace) -> Iterator[None]:
    """Turns a failure to write the index into a refusal that says what to do."""
    try:
        yield
    except (OSError, duckdb.IOException) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Refusal(
            f"Cannot write the index at {shown(workspace.db)}: {cause}. Make room or allow it, or choose another --db."
        ) from None
    except duckdb.Error as error:
        raise Refusal(
            f"The index could not be made: {error}. If its parts are damaged, delete {shown(workspace.index_parts)}."
        ) from None


class _Writer(ExitStack):
    """Runs the statements that write parts, for any thread. It opens DuckDB for the first, since most need none."""

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self._scratch, self._opening, self.cancelled = scratch, threading.Lock(), threading.Event()
        self._connection: Connection | None = None

    def execute(self, statement: str) -> None:
        if self.cancelled.is_set():
            raise CancelledError
        with self._opening:
            self._connection = self._connection or self.enter_context(open_to_write(self._scratch))
            cursor = self._connection.cursor()
        cursor.execute(statement)


class Snapshot:
    """Holds, for each table that was wanted, the query that gives its rows as they were when it was taken."""

    def __init__(self, workspace: Workspace, writer: _Writer, tables: Collection[str], only: str | None) -> None:
        self._top, self._writer = workspace.index_parts / "runs", writer
        self._parts: dict[tuple[str, str], Parts] = {}  # by run and table
        self.problems: list[str] = []
        self._all: list[_Loader] = []
        for run in without_merged_shards(workspace.runs(warn=self.problems.append)):
            try:
                self._all.append(ReferenceLoader(run, run.reference) if run.reference else RunLoader(run))
            except (Refusal, OSError) as error:
                self.problems.append(str(error))
        self.loaders = [loader for loader in self._all if only in (None, loader.run_id)]
        # Each table has a thread, so that Python prepares the rows of one while DuckDB writes those of another.
        large_first = sorted(_IN_PARTS, key=lambda table: table not in schema.LARGE_TABLES)
        cancellably([partial(self._update_all, one) for one in large_first if one in tables], writer.cancelled.set)
        self.queries = {table: self._select(table) for table in schema.TABLES if table in tables}

    def files(self, table: str) -> dict[str, list[Path]]:
        """Returns the table's parts, by run."""
        return {loader.run_id: self._parts[loader.run_id, table].files for loader in self.loaders}

    def delete_unused(self) -> None:
        """Deletes the parts that nothing refers to any more. Nobody else may be reading or writing any."""
        present = {file_name(loader.run_id) for loader in self._all}
        gone = [folder for folder in self._top.iterdir() if folder.name not in present]
        for folder in (*gone, *self._top.parent.glob(".spill-*")):  # a killed query leaves one
            shutil.rmtree(folder)
        for parts in self._parts.values():
            parts.delete_unused()

    def _update_all(self, table: str) -> None:
        for loader in self.loaders:
            self._update(loader, table)

    def _update(self, loader: _Loader, table: str) -> Parts:
        if self._writer.cancelled.is_set():
            raise CancelledError
        parts = Parts(self._top / file_name(loader.run_id) / table, table, loader.run_id, self._writer.execute)
        self._parts[loader.run_id, table] = parts
        try:
            parts.update(getattr(loader, table))
        except (Refusal, OSError, ValueError, OverflowError, duckdb.DataError, duckdb.InvalidInputException) as error:
            if isinstance(error, OSError) and Path(error.filename or self._top).is_relative_to(self._top):
                raise  # the fault is the index's, not the run's
            parts.reset()
            parts.state.report(f"its {table} are left out ({error})")
        return parts

    def _use(self, loader: _Loader, table: str) -> Parts:
        """Returns the parts of a run's table, up to date, and takes on their problems."""
        parts = self._parts.get((loader.run_id, table)) or self._update(loader, table)
        self._report(loader, *parts.state.problems)
        return parts

    def _notes(self, loader: _Loader, table: str) -> dict[str, Any]:
        return self._use(loader, table).state.notes

    def _report(self, loader: _Loader, *problems: str) -> None:
        sentences = (f"{shown(loader.run.path)}: {problem}" for problem in problems)
        self.problems += [sentence for sentence in sentences if sentence not in self.problems]

    def _select(self, table: str) -> str:
        """Returns the query that gives the table's rows. Parts never change, so what does is put in here."""
        if table == "runs":
            return _select_rows(table, self._runs())
        if table == "about":  # which comes last, and so has all problems
            time, problems = schema.Time(now()), tuple(self.problems)
            return _select_rows(table, [schema.About(refreshed=time, problems=problems)])
        rows = select_parts(table, [file for loader in self.loaders for file in self._use(loader, table).files])
        if table == "episodes":
            ours = [loader for loader in self.loaders if isinstance(loader, RunLoader)]
            return _replaced(rows, "in_score", {one.run_id: f"sequence < {self._scored_below(one)}" for one in ours})
        if table == "scores":  # a name can change with the run's neighbours
            return _replaced(rows, "name", {loader.run_id: literal(loader.run.name) for loader in self.loaders})
        return rows

    def _runs(self) -> list[schema.Run]:
        """Returns the rows, with another `pair_id` for each further checkpoint that ran under the same settings."""
        rows = {loader: loader.row(partial(self._notes, loader)) for loader in self.loaders}
        alike: dict[str, list[_Loader]] = {}
        for loader, row in rows.items():
            alike.setdefault(row.pair_id, []).append(loader)
        for loaders in alike.values():
            for group in by_weights(loaders, lambda loader: loader.weights)[1:]:
                for loader in group:
                    rows[loader].pair_id = pair_id(group[0].run_id)
        return list(rows.values())

    def _scored_below(self, loader: RunLoader) -> int:
        """Returns the sequence where the score ends. Scoring reads the whole journal, so a live run's status serves."""
        if loader.is_live:
            return loader.status.scored_below
        scored, loaded = self._notes(loader, "scores"), self._notes(loader, "episodes").get("sequences", ())
        if (lacking := scored.get("finished", 0) - len(loaded)) > 0:
            self._report(loader, f"results.jsonl lacks {counted(lacking, 'episode')}, which resuming the run restores")
        return int(scored.get("scored_below", 0))


def _replaced(query: str, column: str, by_run: Mapping[str, str]) -> str:
    """Returns the query with an expression in place of one column, for each of these runs."""
    cases = " ".join(f"WHEN {literal(run_id)} THEN {expression}" for run_id, expression in by_run.items())
    return f"SELECT * REPLACE (CASE run_id {cases} ELSE {column} END AS {column}) FROM ({query})" if cases else query


def _select_rows(table: str, rows: Iterable[msgspec.Struct]) -> str:
    text = msgspec.json.encode([without_surrogates(msgspec.structs.asdict(row)) for row in rows]).decode()
    structure = msgspec.json.encode([{column.name: column.type for column in schema.columns(table)}]).decode()
    return f"SELECT unnest(row) FROM (SELECT unnest(from_json({literal(text)}, {literal(structure)})) AS row)"
