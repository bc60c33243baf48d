"""What the file held when it was written, so that it need not be opened: someone else may have it locked."""

from contextlib import suppress

import duckdb
from msgspec import Struct

from pbench.config import index_file, shown
from pbench.errors import Refusal
from pbench.files import from_json, replacing, to_json
from pbench.index.bookmarks import Signature
from pbench.index.engine import literal
from pbench.index.paths import IndexPaths


class Stamp(Struct, kw_only=True):
    output_dir: str
    layout: int  # a checksum of the tables' definitions
    content: int  # and one of all that the rows follow from
    parts: dict[str, dict[str, dict[str, int]]]  # the size of each part of the large tables, by table and run
    waste: int = 0  # the size of the parts whose rows were deleted, and may still take room
    file: Signature | None = None


def read_stamp(paths: IndexPaths) -> Stamp | None:
    with suppress(OSError, ValueError):
        stamp: Stamp = from_json((paths.parts / "file.json").read_bytes(), Stamp)
        return stamp
    return None


def write_stamp(paths: IndexPaths, stamp: Stamp) -> None:
    with replacing(paths.parts / "file.json") as file:
        file.write(to_json(stamp))


def is_without_its_runs(paths: IndexPaths) -> bool:
    """A file from another machine or folder may be all that is left of them, so it is read and never replaced."""
    if paths.has_output or not paths.db.is_file():
        return False
    stamp = read_stamp(paths)
    return stamp is None or stamp.output_dir != str(paths.output_dir)


def check_replaceable(paths: IndexPaths) -> None:
    db = shown(paths.db)
    if is_without_its_runs(paths):
        raise Refusal(
            f"There is no {shown(paths.output_dir)}, so refreshing would empty {db}. "
            "Name its runs with --output-dir, or query it as it is with `pbench sql`."
        )
    if paths.db.is_dir():
        raise Refusal(f"--db takes a file, and {db} is a folder.")
    if "?" in str(paths.db):
        raise Refusal(f"DuckDB cannot write {paths.db}, because its path has a question mark. Choose another --db.")
    is_usual = paths.db == index_file(paths.output_dir)
    if paths.db.exists() and paths.db.stat().st_size and not (is_usual or read_stamp(paths) or _is_an_index(paths)):
        raise Refusal(
            f"{db} is not known to be a pbench index, so it is left alone. Choose another --db, or delete it."
        )


def _is_an_index(paths: IndexPaths) -> bool:
    try:
        with duckdb.connect() as connection:
            connection.execute(attach_statement(paths))
            connection.execute("SELECT schema_version FROM pbench.about")
    except duckdb.Error:
        return False
    return True


def attach_statement(paths: IndexPaths) -> str:
    return f"ATTACH {literal(paths.db)} AS pbench (TYPE duckdb, READ_ONLY)"
