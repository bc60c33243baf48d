"""Opens DuckDB, and writes values and the descriptions of tables as SQL."""

import glob
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

import duckdb

from pbench.index.schema import columns, table_comment

Connection = duckdb.DuckDBPyConnection
T = TypeVar("T")

_TABLES_AT_ONCE = 3
_OFFLINE = {"autoinstall_known_extensions": "false", "python_enable_replacements": "false"}
# A run's logs have millions of lines, so a row of their parts holds many, with the number of the first.
_SPLIT_LINES = """
    SELECT * EXCLUDE (lines) REPLACE (line + generate_subscripts(lines, 1) - 1 AS line, unnest(lines) AS content)
    FROM (SELECT *, string_split(content, chr(10)) AS lines {})
"""


def open_database(scratch: Path, **settings: str) -> Connection:
    """Returns a connection to a new database in memory, which spills into the folder `scratch`."""
    # Two databases that spill into one folder overwrite each other's files.
    spill = scratch / f".spill-{uuid.uuid4().hex}"
    connection = duckdb.connect(config={**_OFFLINE, "temp_directory": str(spill), **settings})
    connection.execute("SET enable_progress_bar = false")
    return connection


def open_to_write(scratch: Path) -> AbstractContextManager[Connection]:
    """Gives a connection that uses a small, fixed amount of memory, however many cores and runs there are."""
    threads = str(min((os.cpu_count() or 1) // 2, 4) or 1)  # few, because several tables are written at once
    limits = {"memory_limit": "800MB", "max_vacuum_tasks": "0", "enable_external_file_cache": "false"}
    return interruptible(open_database(scratch, threads=threads, **limits))


@contextmanager
def interruptible(connection: Connection) -> Iterator[Connection]:
    """Closes the connection at once, even on Ctrl-C, when DuckDB raises RuntimeError and leaves its threads at work."""
    try:
        yield connection
    except RuntimeError as error:
        if "interrupted" in str(error):
            raise KeyboardInterrupt from None
        raise
    finally:
        connection.interrupt()
        with suppress(duckdb.Error):  # after a second Ctrl-C, a thread may still be using it
            connection.close()


def cancellably(
    work: Iterable[Callable[[], T]], *interrupts: Callable[[], None], cancelled: Event | None = None
) -> list[T]:
    """Does the work in other threads. DuckDB can miss a signal, so this one watches for it, and for `cancelled`."""
    with ThreadPoolExecutor(_TABLES_AT_ONCE) as pool:
        working = [pool.submit(one) for one in work]
        try:
            while wait(working, 0.1).not_done and not (cancelled and cancelled.is_set()):
                pass
        finally:
            while wait(working, 0).not_done:
                for interrupt in interrupts:
                    interrupt()
                wait(working, 0.05)
        return [one.result() for one in working]


def literal(text: str | Path) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def file_list(files: Iterable[Path]) -> str:
    """Lists files for DuckDB's readers, which would take brackets and stars in a path for a pattern."""
    return "[" + ", ".join(literal(glob.escape(str(file))) for file in files) + "]"


def select_parts(table: str, parts: list[Path]) -> str:
    """Returns the query that gives the table's rows in these parts."""
    if not parts:
        return select_nothing(table)
    return _SPLIT_LINES.format(read_parts(parts)) if table == "logs" else read_parts(parts)


def read_parts(parts: list[Path]) -> str:
    return f"FROM read_parquet({file_list(parts)}, hive_partitioning = false)"


def select_nothing(table: str, condition: str = "false") -> str:
    """Returns a query with the table's columns and no rows."""
    listed = ", ".join(f'NULL::{column.type} AS "{column.name}"' for column in columns(table))
    return f"SELECT {listed} WHERE {condition}"


def comment_statements(table: str, kind: str) -> Iterator[str]:
    """Yields the statements that describe a table and its columns. `kind` is TABLE or VIEW."""
    yield f"COMMENT ON {kind} {table} IS {literal(table_comment(table))}"
    for column in columns(table):
        yield f'COMMENT ON COLUMN {table}."{column.name}" IS {literal(column.comment)}'


def without_surrogates(value: Any) -> Any:
    """Replaces each lone surrogate by its escape, as the logs do, because DuckDB holds only valid UTF-8."""
    if isinstance(value, dict):
        return {without_surrogates(name): without_surrogates(field) for name, field in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map(without_surrogates, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
