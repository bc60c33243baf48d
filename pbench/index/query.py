"""Query the runs as they are now, live ones included. It reads the parts, so it never opens the file."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import duckdb

from pbench.config import shown
from pbench.errors import Refusal
from pbench.index.columns import comment_statements, no_rows
from pbench.index.current import current, explaining_faults
from pbench.index.engine import Connection, cancellable, connect_to_query, interruptible, literal
from pbench.index.parquet import without_surrogates
from pbench.index.paths import IndexPaths
from pbench.index.schema import TABLES
from pbench.index.selects import select
from pbench.index.stamp import attach_statement, is_without_its_runs
from pbench.protocol.types import EpisodeKey

Parameters = Sequence[Any] | Mapping[str, Any]  # for `?` or for `$name`

_CATALOGUE = re.compile(r"comment|duckdb_|information_schema", re.IGNORECASE)  # only these can see the comments


class WrongQuery(Refusal):
    """DuckDB's message, and the names of the tables."""


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    rows: list[tuple[Any, ...]]
    problems: list[str]  # a sentence for each damaged line or file that the tables it read lack

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


def query(paths: IndexPaths, sql: str, parameters: Parameters = (), *, run_id: str | None = None) -> Answer:
    """With `run_id`, the tables hold that run alone, and no other is read."""
    tables = _tables_named(sql)
    with _connected(paths, tables, run_id, with_comments=bool(_CATALOGUE.search(sql))) as (connection, problems):

        def answer() -> Answer:
            connection.execute(without_surrogates(sql), parameters or None)
            names = [column[0] for column in connection.description or ()]
            return Answer(_distinct(names), connection.fetchall() if names else [], problems)

        try:
            return cancellable(connection, answer)
        except duckdb.Error as error:
            raise WrongQuery(f"{error}\n\nThe tables are {', '.join(TABLES)}. DESCRIBE lists their columns.") from None


_SEARCH = """
    SELECT domain, workspace, role, scenario, category, repeat FROM episodes
    WHERE sequence IN (
        SELECT sequence FROM messages
        WHERE contains(lower(content), lower($text)) OR contains(lower(arguments), lower($text))
            OR contains(lower(thoughts), lower($text)) OR contains(lower(tool), lower($text))
    )
    UNION
    SELECT domain, workspace, role, scenario, category, repeat FROM calls
    WHERE contains(lower(reasoning), lower($text))
    ORDER BY ALL
"""


def search(paths: IndexPaths, run_id: str, text: str) -> list[EpisodeKey]:
    """The episodes of one run that have `text`, in any case, in a message or in the model's reasoning."""
    return [EpisodeKey(*row) for row in query(paths, _SEARCH, {"text": without_surrogates(text)}, run_id=run_id).rows]


def _tables_named(sql: str) -> Collection[str]:
    """`about` lists the problems of them all, so it counts only outside a string, where it is a common word."""
    if re.search(r"\babout\b", re.sub(r"'[^']*'", "", sql), re.IGNORECASE):
        return TABLES.keys()
    return (TABLES.keys() - {"about"}) & set(re.findall(r"\w+", sql.lower()))


@contextmanager
def _connected(
    paths: IndexPaths, tables: Collection[str], run_id: str | None, with_comments: bool
) -> Iterator[tuple[Connection, list[str]]]:
    if is_without_its_runs(paths):
        with interruptible(connect_to_query(paths.db.parent)) as connection:
            yield connection, _attach(connection, paths)
        return
    with current(paths, tables, run_id) as snapshot, interruptible(connect_to_query(paths.parts)) as connection:
        statements = []
        for table in TABLES:
            # A table that was not brought up to date has its columns, and fails sooner than seem empty.
            unnamed = literal(f"To read {table}, write its name in the query.")
            rows = select(snapshot, table) if table in tables else no_rows(table, f"error({unnamed})")
            statements.append(f"CREATE VIEW {table} AS {rows}")
            if with_comments:
                statements += comment_statements(table, "VIEW")
        with explaining_faults(paths):
            connection.execute(";".join(statements))
        yield connection, snapshot.problems


def _attach(connection: Connection, paths: IndexPaths) -> list[str]:
    try:
        connection.execute(f"{attach_statement(paths)}; USE pbench")
        return [problem for (problem,) in connection.execute("SELECT unnest(problems) FROM about").fetchall()]
    except duckdb.Error as error:
        raise Refusal(f"There is no {shown(paths.output_dir)}, and {shown(paths.db)} cannot be read: {error}") from None


def _distinct(names: list[str]) -> list[str]:
    """A join can give two columns one name, and a record would keep only one of them."""
    distinct: list[str] = []
    for name in names:
        candidates = (name, *(f"{name}_{number}" for number in range(1, len(names))))
        distinct.append(next(one for one in candidates if one not in distinct and (one == name or one not in names)))
    return distinct
