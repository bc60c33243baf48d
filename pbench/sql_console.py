"""Serves an editor of SQL: the first rows of a query, saving all of them, the history and the tables."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from threading import Event

from pbench.config import expanded
from pbench.errors import Refusal
from pbench.files import append, from_json, replacing, to_json, whole_lines
from pbench.index.build import is_without_its_runs, refresh
from pbench.index.query import open_shell, query_in_batches
from pbench.index.schema import TABLES, columns, example_queries, table_comment
from pbench.render.query_result import cell_value, column_texts
from pbench.render.tables import Cell, Table, as_text
from pbench.runs.listing import Listing

MOST_ROWS = 10_000
_MOST_CHARACTERS = 20 * 10**6
_HISTORY_OFFERED = 200
_MAY_HOLD_A_KEY = re.compile(
    r"secret|password|bearer|(token|key)(_id)?\s*=|://\S*@|\b(sk-|AIza|AKIA|hf_|gsk_|xai-)[\w-]{16}", re.IGNORECASE
)


@dataclass
class FirstRows:
    """Holds as many rows of a query as a screen can, and stay quick."""

    sql: str
    columns: list[str] = field(default_factory=list)
    rows: list[Sequence[Cell]] = field(default_factory=list)
    texts: list[Sequence[str]] = field(default_factory=list)  # the rows, as they are shown
    is_whole: bool = True
    problems: list[str] = field(default_factory=list)

    def episodes(self) -> list[tuple[str, int] | None]:
        """Returns the run's id and the sequence of each row that has both."""
        names = [name.lower() for name in self.columns]
        if not {"run_id", "sequence"} <= set(names):
            return []
        pairs = ((row[names.index("run_id")], row[names.index("sequence")]) for row in self.rows)
        return [(run, place) if isinstance(run, str) and isinstance(place, int) else None for run, place in pairs]


class SqlConsole:
    def __init__(self, listing: Listing) -> None:
        self._index, self._history_file = listing.index, listing.workspace.db.with_name(".sql_history")
        self.examples = example_queries()

    def fetch(self, sql: str, cancelled: Event) -> FirstRows:
        """Runs a query, and adds it to the history unless it may hold a key, as DuckDB's CREATE SECRET does."""
        if not _MAY_HOLD_A_KEY.search(sql):
            with suppress(OSError):
                append(self._history_file, to_json(sql) + b"\n")
        result, characters = FirstRows(sql), 0
        with closing(query_in_batches(self._index, sql, cancelled)) as answers:
            for answer in answers:
                result.columns, result.problems = answer.columns, answer.problems
                for row in answer.rows:
                    result.is_whole = len(result.rows) < MOST_ROWS and characters < _MOST_CHARACTERS
                    if result.is_whole:
                        result.rows.append(cells := list(map(cell_value, row)))
                        characters += sum(len(cell) + 60 if isinstance(cell, str) else 60 for cell in cells)
                if not result.is_whole:
                    break
        result.texts = list(zip(*map(column_texts, zip(*result.rows, strict=True)), strict=True))
        return result

    def would_replace(self, name: str) -> bool:
        return os.path.lexists(expanded(name))

    def save(self, result: FirstRows, name: str, on_rows: Callable[[int], object], cancelled: Event) -> int:
        """Writes all rows as CSV, and returns their count. A result that is not whole is queried again."""
        header, count = as_text(Table(result.columns, []), "csv"), 0
        try:
            with replacing(expanded(name)) as file:
                file.write(header.encode())
                for rows in [result.rows] if result.is_whole else self._all_rows(result.sql, cancelled):
                    file.write(as_text(Table(result.columns, rows), "csv").removeprefix(header).encode())
                    on_rows(count := count + len(rows))
        except OSError as error:
            raise Refusal(f"Cannot write {name}: {error.strerror}.") from None
        return count

    def history(self) -> list[str]:
        """Returns the queries that were run, the last one first."""
        queries = []
        with suppress(OSError):
            for _, line in whole_lines(self._history_file):
                with suppress(ValueError):
                    queries.append(from_json(line, str))
        return list(dict.fromkeys(reversed(queries)))[:_HISTORY_OFFERED]

    def tables(self) -> Iterator[tuple[str, str, dict[str, str]]]:
        """Yields each table's name, what it holds, and what each of its columns means."""
        for table in TABLES:
            meanings = {one.name: f"{one.name} {one.type}: {one.comment}" for one in columns(table)}
            yield table, f"{table}: {table_comment(table)}", meanings

    def prepare_shell(self) -> Callable[[], int]:
        """Brings the index up to date, and returns what runs DuckDB's shell on it, in the main thread."""
        if not is_without_its_runs(self._index):
            refresh(self._index)
        return lambda: open_shell(self._index)

    def _all_rows(self, sql: str, cancelled: Event) -> Iterator[list[Sequence[Cell]]]:
        for answer in query_in_batches(self._index, sql, cancelled):
            yield [list(map(cell_value, row)) for row in answer.rows]
