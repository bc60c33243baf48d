"""Write the DuckDB file. A new one takes the old one's place, so nobody who has it open is in the way."""

import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

from pbench.files import to_json
from pbench.index.bookmarks import signature
from pbench.index.columns import comment_statements, no_rows
from pbench.index.current import Snapshot, current, explaining_faults
from pbench.index.engine import Connection, connect_to_write, interruptible, literal
from pbench.index.paths import IndexPaths
from pbench.index.schema import SCHEMA_VERSION, TABLES
from pbench.index.selects import of_parts, select
from pbench.index.stamp import Stamp, check_replaceable, read_stamp, write_stamp
from pbench.store.folder import waiting_lock

_LARGE = ("messages", "calls", "logs")  # kept from the last file, where the others are written anew


@dataclass(frozen=True)
class Refreshed:
    db: Path
    runs: int
    replaced: bool  # if not, nothing was new
    problems: list[str]  # a sentence for each damaged line or file that was left out


def refresh(paths: IndexPaths, *, replace: bool = False) -> Refreshed:
    """With `replace`, even if nothing is new. Processes that refresh at once take turns."""
    with explaining_faults(paths):
        check_replaceable(paths)
        paths.parts.mkdir(parents=True, exist_ok=True)
        with waiting_lock(paths.parts / "file.lock"), current(paths, TABLES) as snapshot:
            old, new = read_stamp(paths), _stamp(paths, snapshot)
            if old and (old.file != signature(paths.db) or old.layout != new.layout):
                old = None  # someone changed or deleted the file, so none of it is trusted
            replace = replace or old is None or old.content != new.content
            if replace:
                _replace(paths, snapshot, old, new)
            paths.wal.unlink(missing_ok=True)  # a shell that was open on an earlier file may have left one since
    return Refreshed(paths.db, len(snapshot.runs), replace, snapshot.problems)


def _stamp(paths: IndexPaths, snapshot: Snapshot) -> Stamp:
    names = {table: [part.name for parts in runs.values() for part in parts] for table, runs in snapshot.parts.items()}
    definitions = [(no_rows(table), *comment_statements(table, "TABLE")) for table in TABLES]
    return Stamp(
        output_dir=str(paths.output_dir),
        layout=zlib.crc32(to_json([SCHEMA_VERSION, definitions])),
        content=zlib.crc32(to_json([names, snapshot.runs, snapshot.scored_below, snapshot.problems])),
        parts={
            table: {run: {part.name: part.stat().st_size for part in parts} for run, parts in runs.items()}
            for table, runs in snapshot.parts.items()
            if table in _LARGE
        },
    )


def _replace(paths: IndexPaths, snapshot: Snapshot, old: Stamp | None, new: Stamp) -> None:
    work = paths.parts / "draft"
    draft = work / "pbench.duckdb"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    try:
        if not (old and _is_worth_keeping(old, new) and _copy(paths, old, draft)):
            old, new.waste = None, 0
        with interruptible(connect_to_write(work)) as connection:
            connection.execute(f"ATTACH {literal(draft)} AS pbench (RECOVERY_MODE no_wal_writes); USE pbench")
            for table in TABLES:
                _fill(connection, table, snapshot, old.parts.get(table) if old else None)
            connection.execute("CHECKPOINT")
        new.file = signature(draft)
        paths.wal.unlink(missing_ok=True)  # the old file's would make the new one unopenable
        draft.replace(paths.db)
        write_stamp(paths, new)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _is_worth_keeping(old: Stamp, new: Stamp) -> bool:
    """Deleted rows can go on taking room, so a file that is largely those is written afresh."""
    kept, new.waste = 0, old.waste
    for table, runs in old.parts.items():
        for run, parts in runs.items():
            if parts.keys() <= new.parts[table].get(run, {}).keys():
                kept += sum(parts.values())
            else:
                new.waste += sum(parts.values())
    return new.waste <= kept / 2


def _copy(paths: IndexPaths, old: Stamp, draft: Path) -> bool:
    """Whether the copy is sound: a shell may have written to the file meanwhile."""
    shutil.copyfile(paths.db, draft)
    return signature(paths.db) == old.file


def _fill(connection: Connection, table: str, snapshot: Snapshot, loaded: dict[str, dict[str, int]] | None) -> None:
    """`loaded` names the parts whose rows the table already has, by run."""
    if loaded is None:
        connection.execute(f"CREATE OR REPLACE TABLE {table} AS {no_rows(table)}")
        connection.execute(";".join(comment_statements(table, "TABLE")))
    if table not in _LARGE:
        connection.execute(f"INSERT INTO {table} {select(snapshot, table)}")
        return
    loaded, wanted = loaded or {}, snapshot.parts[table]
    for run in loaded | wanted:
        parts, there = wanted.get(run, []), set(loaded.get(run, ()))
        if not there <= {part.name for part in parts}:
            connection.execute(f"DELETE FROM {table} WHERE run_id = {literal(run)}")
            there = set()
        if new := [part for part in parts if part.name not in there]:
            connection.execute(f"INSERT INTO {table} {of_parts(table, new)}")
