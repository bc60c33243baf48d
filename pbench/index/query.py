"""Queries the runs as they are now, live ones included, and opens DuckDB's own shell.

A query reads the parts, so it never opens the DuckDB file. The shell is on the file.
"""

import re
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from threading import Event
from typing import Any

import duckdb

from pbench.config import shown
from pbench.errors import Refusal
from pbench.index.build import attach_statement, is_held_by_a_writer, is_without_its_runs, refresh
from pbench.index.database import (
    Connection,
    cancellably,
    comment_statements,
    interruptible,
    literal,
    open_database,
    select_nothing,
    without_surrogates,
)
from pbench.index.schema import TABLES
from pbench.index.snapshot import explaining_faults, hold_parts, take_snapshot
from pbench.runs.workspace import Workspace

Parameters = Sequence[Any] | Mapping[str, Any]  # for `?` or for `$name`
_Closing = Callable[[Connection], AbstractContextManager[Connection]]

_CATALOGUE = re.compile(r"comment|duckdb_|information_schema", re.IGNORECASE)  # only these can see the comments
_FIGURE = re.compile(r"propensity|zero_pressure|allowed|by_level", re.IGNORECASE)
_CHANGING = {"CREATE", "CREATE_FUNC", "ALTER", "DROP", "INSERT", "UPDATE", "DELETE", "MERGE_INTO"}  # statement types
_SETTING = {"SET", "VARIABLE_SET", "PREPARE", "ATTACH"}  # these serve only the statements that follow them
_WILL_NOT_LAST = (
    "What this statement changed will not last, because the index is derived from the runs and each query gets it "
    "afresh. To keep a result, write it to a file: COPY (SELECT …) TO 'result.parquet'."
)
_CONFINE = "SET enable_external_access = false; SET lock_configuration = true"


class WrongQuery(Refusal):
    """DuckDB refused a query, and the message begins with its reason."""


@dataclass(frozen=True)
class ResultSet:
    columns: list[str]
    rows: list[tuple[Any, ...]]
    problems: list[str]  # a sentence for each damaged line or file, each score in doubt, and a change that is lost

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


def query(workspace: Workspace, sql: str, parameters: Parameters = (), **options: Any) -> ResultSet:
    """Answers a query at once. The `options` are those of `query_in_batches`."""
    try:
        *batches, last = query_in_batches(workspace, sql, None, parameters, batch_rows=sys.maxsize, **options)
    except WrongQuery as error:
        tables_are = f"The tables are {', '.join(TABLES)}. They cannot be changed. DESCRIBE lists their columns."
        raise WrongQuery(f"{error}\n\n{tables_are}") from None
    return replace(last, rows=[row for batch in batches for row in batch.rows])


def query_in_batches(
    workspace: Workspace,
    sql: str,
    cancelled: Event | None,
    parameters: Parameters = (),
    *,
    run_id: str | None = None,
    confined: bool = False,
    most_rows: int | None = None,
    batch_rows: int = 1000,
) -> Generator[ResultSet, None, None]:
    """Yields the rows of a query some at a time, in little memory. The last answer has no rows, and all problems.

    With `run_id`, the tables hold that run alone. If `confined`, no other file is in reach.
    """
    sql = without_surrogates(sql)
    opened = _opened(workspace, _tables_named(sql), run_id, bool(_CATALOGUE.search(sql)), closing=interruptible)
    with opened as (connection, problems):

        def run(statement: Callable[..., Any], *arguments: Any) -> Any:
            return cancellably([partial(statement, *arguments)], connection.interrupt, cancelled=cancelled)[0]

        try:
            if confined:
                connection.execute(f"SET allowed_directories = [{literal(workspace.index_parts)}]; {_CONFINE}")
            run(connection.execute, sql, parameters or None)
            names = _distinct([column[0] for column in connection.description or ()])
            while names and (rows := run(connection.fetchmany, most_rows or batch_rows)):
                if cancelled and cancelled.is_set():
                    raise Refusal("The query was cancelled.")
                yield ResultSet(names, rows, problems)
                if most_rows:
                    break
            lost = [_WILL_NOT_LAST] if _has_passing_effect(connection, sql) else []
            yield ResultSet(names, [], problems + lost + _doubts_left_out(connection, sql, names))
        except duckdb.Error as error:
            raise WrongQuery(str(error)) from None


def connect(workspace: Workspace) -> tuple[Connection, list[str]]:
    """Returns a connection with every table as it is now, and the problems. The caller may keep it for any time."""
    with _opened(workspace, TABLES, None, with_comments=True, closing=nullcontext) as (connection, problems):
        weakref.finalize(connection, hold_parts(workspace).close)
    return connection, problems


@contextmanager
def _opened(
    workspace: Workspace, tables: Collection[str], run_id: str | None, with_comments: bool, closing: _Closing
) -> Iterator[tuple[Connection, list[str]]]:
    """Gives a connection to these tables, and their problems."""
    if is_without_its_runs(workspace):
        with closing(open_database(workspace.db.parent)) as connection:
            yield connection, _attach(connection, workspace)
        return
    with take_snapshot(workspace, tables, run_id) as snapshot, closing(open_database(workspace.index_parts)) as views:
        statements = []
        for table in TABLES:
            # A table that was not brought up to date has its columns, and fails sooner than seem empty.
            unnamed = literal(f"To read {table}, write its name in the query.")
            rows = snapshot.queries.get(table) or select_nothing(table, f"error({unnamed})")
            statements.append(f"CREATE VIEW {table} AS {rows}")
            if with_comments:
                statements += comment_statements(table, "VIEW")
        with explaining_faults(workspace):
            views.execute(";".join(statements))
        yield views, snapshot.problems


def _attach(connection: Connection, workspace: Workspace) -> list[str]:
    try:
        connection.execute(attach_statement(workspace.db))
        for table in TABLES.keys() - {name for (name,) in connection.execute("SHOW TABLES").fetchall()}:
            connection.execute(f"CREATE TEMP VIEW {table} AS {select_nothing(table)}")  # an earlier pbench lacked it
        if connection.execute("SELECT typeof(refreshed) FROM about").fetchall() == [("TIMESTAMP",)]:
            connection.execute("SET TimeZone = 'UTC'")  # an earlier pbench stored its times so, with no zone
        return [problem for (problem,) in connection.execute("SELECT unnest(problems) FROM about").fetchall()]
    except duckdb.Error as error:
        raise Refusal(
            f"There is no {shown(workspace.output_dir)}, and {shown(workspace.db)} cannot be read: {error}"
        ) from None


def _tables_named(sql: str) -> Collection[str]:
    """Returns the tables that a query needs. `about` needs them all, so that common word is ignored in strings."""
    if re.search(r"\babout\b", re.sub(r"'[^']*'", "", sql), re.IGNORECASE):
        return TABLES.keys()
    return (TABLES.keys() - {"about"}) & set(re.findall(r"\w+", sql.lower()))


def _distinct(names: list[str]) -> list[str]:
    """Numbers the columns that a join gave one name, since a record would keep only one of them."""
    distinct: list[str] = []
    for name in names:
        candidates = (name, *(f"{name}_{number}" for number in range(1, len(names))))
        distinct.append(next(one for one in candidates if one not in distinct and (one == name or one not in names)))
    return distinct


def _has_passing_effect(connection: Connection, sql: str) -> bool:
    """Tells whether the statements, which have run, changed something that ends with the connection."""
    kinds = [statement.type.name for statement in connection.extract_statements(sql)]
    if _CHANGING.isdisjoint(kinds):
        return not _SETTING.isdisjoint(kinds[-1:])
    # What is written to a database file that the user attached does last.
    in_memory = "FROM duckdb_tables() JOIN duckdb_databases() USING (database_name) WHERE path IS NULL"
    return "ATTACH" not in kinds or bool(connection.execute(in_memory).fetchall())


def _doubts_left_out(connection: Connection, sql: str, columns: Sequence[str]) -> list[str]:
    """Returns a sentence for each run in doubt, if the query takes figures from `scores` without their doubt."""
    if "scores" not in _tables_named(sql) or not _FIGURE.search(sql) or re.search("doubt|bounds", " ".join(columns)):
        return []
    try:
        found = connection.execute("SELECT name, doubt FROM scores WHERE scope = 'run' AND doubt NOTNULL ORDER BY ALL")
    except duckdb.Error:  # a copy of the index from 1.0, or a table of the query's own, has no such column
        return []
    return [
        f"The score of '{name}' is in doubt ({doubt}). Select `doubt` beside it." for name, doubt in found.fetchall()
    ]


def episodes_where(workspace: Workspace, condition: str, run_ids: Sequence[str]) -> ResultSet:
    """Returns the `run_id` and `sequence` of the episodes that meet a condition, which no statement may follow."""
    sql = f"SELECT run_id, sequence FROM episodes WHERE (\n{condition}\n)"  # the line break ends any comment
    try:
        duckdb.SQLExpression(without_surrogates(condition))
        with duckdb.connect() as connection:
            if len(connection.extract_statements(without_surrogates(sql))) != 1:
                raise duckdb.ParserException("it holds a further statement")
    except duckdb.Error as error:
        why = str(error).partition("\n")[0]
        raise Refusal(
            f"--where takes one SQL condition, such as 'trigger_level > 3', not '{condition}': {why}"
        ) from None
    needs_no_other_run = len(run_ids) == 1 and not re.search(r"\bfrom\b", condition, re.IGNORECASE)
    try:
        return query(workspace, sql, run_id=run_ids[0] if needs_no_other_run else None, confined=True)
    except WrongQuery as error:
        why = str(error).partition("\n\n")[0]
        raise Refusal(
            f"--where '{condition}' failed. {why}\n`pbench sql 'DESCRIBE episodes'` lists the columns."
        ) from None


def open_shell(workspace: Workspace) -> int:
    """Runs the shell on this process's terminal, and returns its exit code. Call it from the main thread."""
    if is_held_by_a_writer(workspace.db) and not is_without_its_runs(workspace):
        refresh(workspace, replace=True)
    # Read-only, so that any number can be open, and none leaves a .wal beside a file that has since been replaced.
    process = subprocess.Popen([str(resources.files("duckdb_cli") / "duckdb"), "-readonly", workspace.db])
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the shell's, to cancel a query
    try:
        code = process.wait()
    finally:
        signal.signal(signal.SIGINT, before)
    return code if code >= 0 else 128 - code
