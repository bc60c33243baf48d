"""Writes the DuckDB file, and keeps the tables, views and macros that a user made in it.

A new file takes the old one's place, so nobody who has it open is in the way.
"""

import fcntl
import glob
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import duckdb
from msgspec import Struct

from pbench.config import index_file, shown
from pbench.errors import Refusal
from pbench.files import OR_CREATE, locked, read_if_sound, to_json, write_record
from pbench.index.database import Connection, cancellably, comment_statements, literal, open_to_write, select_parts
from pbench.index.parts import ABOVE_THE_INDEX, Signature, signature
from pbench.index.schema import LARGE_TABLES, TABLES, columns
from pbench.index.snapshot import Snapshot, explaining_faults, take_snapshot
from pbench.runs.workspace import Workspace
from pbench.store.provenance import code_hash

# This is the oldest format that compresses repeated lines well. DuckDB 1.x refuses that of 2.0.
_AS_DRAFT = "AS pbench (STORAGE_VERSION 'v1.3.0', RECOVERY_MODE no_wal_writes)"
_COMPRESSION = {("messages", "content"): "USING COMPRESSION zstd"}  # for long texts, it beats DuckDB's own choice
_MANIFEST = "file.json"
_KEPT = ".kept-"  # then the time of the last change that the new file has too, or 0

_Sizes = dict[str, dict[str, int]]  # of each part of a table, by run


@dataclass(frozen=True)
class Refreshed:
    db: Path
    runs: int
    replaced: bool  # if not, nothing was new
    problems: list[str]  # a sentence for each damaged line or file that was left out, and each earlier index


class _Manifest(Struct, kw_only=True):
    """Records what the file held when it was written. It is kept apart, because a shell may lock the file."""

    output_dir: str
    code_hash: str = ""
    content: int  # a checksum of all that the rows follow from
    parts: dict[str, _Sizes]  # of the large tables
    waste: int = 0  # the size of the parts whose rows were deleted, and may still take room
    file: Signature | None = None


def refresh(workspace: Workspace, *, replace: bool = False) -> Refreshed:
    """Writes the file if anything is new, or if `replace` is set. Processes that refresh at once take turns."""
    db, top = workspace.db, workspace.index_parts
    with explaining_faults(workspace):
        _check_replaceable(workspace)
        top.mkdir(parents=True, exist_ok=True)
        with locked(top / "file.lock", OR_CREATE, wait=True), take_snapshot(workspace, TABLES) as snapshot:
            old, new = _read_manifest(workspace), _describe(workspace, snapshot)
            if old and (old.file != signature(db) or old.code_hash != new.code_hash or _wal(db).exists()):
                old = None  # someone changed or deleted the file, so none of our tables is trusted
            shutil.rmtree(top / "draft", ignore_errors=True)  # a killed refresh leaves it
            replace = replace or old is None or old.content != new.content
            if replace:
                _replace(db, top / "draft/pbench.duckdb", snapshot, old, new)
                write_record(top / _MANIFEST, new)
            return Refreshed(db, len(snapshot.loaders), replace, snapshot.problems + _review_old_files(db))


def _read_manifest(workspace: Workspace) -> _Manifest | None:
    return read_if_sound(workspace.index_parts / _MANIFEST, _Manifest)


def _describe(workspace: Workspace, snapshot: Snapshot) -> _Manifest:
    queries = snapshot.queries | {"about": snapshot.problems}  # without its time
    parts = {
        table: {run: {file.name: file.stat().st_size for file in files} for run, files in snapshot.files(table).items()}
        for table in LARGE_TABLES
    }
    code, content = code_hash(*ABOVE_THE_INDEX), zlib.crc32(to_json(queries))
    return _Manifest(output_dir=str(workspace.output_dir), code_hash=code, content=content, parts=parts)


def _replace(db: Path, draft: Path, snapshot: Snapshot, old: _Manifest | None, new: _Manifest) -> None:
    draft.parent.mkdir()
    try:
        previous, copied = draft.with_name("previous.duckdb"), signature(db)
        if copied:
            shutil.copyfile(db, previous)  # a shell may have the file locked, and may write to it meanwhile
        if old and signature(db) == old.file and (waste := _waste_if_kept(old, new)) is not None:
            loaded, new.waste = old.parts, waste
            previous.replace(draft)
        else:
            loaded = {}
            if copied and not _copy_user_objects(db, previous, draft):
                copied = None
        _write_tables(draft, snapshot, loaded)
        new.file = signature(draft)
        _keep_old_file(db, copied)
        _wal(db).unlink(missing_ok=True)  # the old file's would make the new one unopenable
        draft.replace(db)
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)


def _waste_if_kept(old: _Manifest, new: _Manifest) -> int | None:
    """Returns the room that deleted rows may take in the old file, or None if it is too much to start from that."""
    kept, waste = 0, old.waste
    for table, runs in old.parts.items():
        for run, parts in runs.items():
            if parts.keys() <= new.parts[table].get(run, {}).keys():
                kept += sum(parts.values())
            else:
                waste += sum(parts.values())
    return waste if waste <= kept / 2 else None


def _write_tables(draft: Path, snapshot: Snapshot, loaded: dict[str, _Sizes]) -> None:
    """Writes every table anew, but for the large ones that are `loaded` in the draft, which it adds to."""
    with open_to_write(draft.parent) as connection:
        connection.execute(f"ATTACH {literal(draft)} {_AS_DRAFT}; USE pbench")
        for table in (table for table in TABLES if table not in loaded):
            listed = [f'"{one.name}" {one.type} {_COMPRESSION.get((table, one.name), "")}' for one in columns(table)]
            create = f"CREATE OR REPLACE TABLE {table} ({', '.join(listed)})"
            connection.execute(";".join([create, *comment_statements(table, "TABLE")]))
            if table not in LARGE_TABLES:
                connection.execute(f"INSERT INTO {table} {snapshot.queries[table]}")
        cursors = {connection.cursor().execute("USE pbench"): table for table in LARGE_TABLES}
        filling = [partial(_fill, cursor, table, snapshot, loaded) for cursor, table in cursors.items()]
        cancellably(filling, *(cursor.interrupt for cursor in cursors))
        connection.execute("CHECKPOINT")


def _fill(connection: Connection, table: str, snapshot: Snapshot, loaded: dict[str, _Sizes]) -> None:
    """Makes a large table match the snapshot. `loaded` names the parts whose rows the draft already has."""
    wanted, had = snapshot.files(table), loaded.get(table, {})
    for run in had | wanted:
        parts, there = wanted.get(run, []), set(had.get(run, ()))
        if not there <= {part.name for part in parts}:
            connection.execute(f"DELETE FROM {table} WHERE run_id = {literal(run)}")
            there = set()
        if new := [part for part in parts if part.name not in there]:
            connection.execute(f"INSERT INTO {table} {select_parts(table, new)}")


# What belongs to the user


def _copy_user_objects(db: Path, previous: Path, draft: Path) -> bool:
    """Starts the draft with all that the file's copy holds besides the index's tables, and tells if that worked."""
    with suppress(FileNotFoundError):
        shutil.copyfile(_wal(db), _wal(previous))
    attach = f"ATTACH {literal(previous)} AS previous (TYPE duckdb)"
    try:
        with open_to_write(draft.parent) as connection:
            try:
                connection.execute(attach)
            except duckdb.Error:
                _wal(previous).unlink(missing_ok=True)  # a shell that was open on an earlier file may have left it
                connection.execute(attach)
            connection.execute(";".join(f"DROP TABLE IF EXISTS previous.main.{table}" for table in TABLES))
            connection.execute(f"ATTACH {literal(draft)} {_AS_DRAFT}")
            connection.execute("COPY FROM DATABASE previous TO pbench; CHECKPOINT pbench")
    except duckdb.Error:
        draft.unlink(missing_ok=True)
        return False
    finally:
        previous.unlink()
    return True


def _keep_old_file(db: Path, copied: Signature | None) -> None:
    """Gives the file a second name, unless the draft has all that was, and will be, written to it."""
    now = signature(db)
    if now and now.size and (now != copied or is_held_by_a_writer(db)):
        kept = Path(f"{db}.{now.inode}{_KEPT}{copied.modified if copied else 0}")
        with suppress(FileExistsError):  # a killed refresh gave it that name
            kept.hardlink_to(db)
        if not copied and _wal(db).exists():
            _wal(db).replace(_wal(kept))


def _review_old_files(db: Path) -> list[str]:
    """Deletes the kept files that nobody wrote to after all, and returns a sentence for each of the others."""
    notes = []
    for kept in sorted(db.parent.glob(f"{glob.escape(db.name)}.*{_KEPT}*[0-9]")):
        if not kept.name.endswith(f"{_KEPT}{kept.stat().st_mtime_ns}"):
            notes.append(
                f"{shown(kept)} is an earlier index, which may hold tables of yours that {db.name} lacks. "
                "ATTACH it to copy them, and then delete it."
            )
        elif not is_held_by_a_writer(kept):
            kept.unlink()
    return notes


def is_held_by_a_writer(db: Path) -> bool:
    """Tells whether a plain `duckdb FILE` is open, which shuts out everyone else until the file is replaced."""
    try:
        with db.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def is_without_its_runs(workspace: Workspace) -> bool:
    """Tells whether the file came from elsewhere. It may be all that is left of its runs, so it is never replaced."""
    if workspace.has_output or not workspace.db.is_file():
        return False
    manifest = _read_manifest(workspace)
    return manifest is None or manifest.output_dir != str(workspace.output_dir)


def _check_replaceable(workspace: Workspace) -> None:
    db, name = workspace.db, shown(workspace.db)
    if is_without_its_runs(workspace):
        raise Refusal(
            f"There is no {shown(workspace.output_dir)}, so refreshing would empty {name}. "
            "Name its runs with --output-dir, or query it as it is with `pbench sql`."
        )
    if db.is_dir():
        raise Refusal(f"--db takes a file, and {name} is a folder.")
    if "?" in str(db):
        raise Refusal(f"DuckDB cannot write {db}, because its path has a question mark. Choose another --db.")
    is_known = db == index_file(workspace.output_dir) or _read_manifest(workspace)
    if not is_known and db.exists() and db.stat().st_size:
        try:
            with duckdb.connect() as connection:
                connection.execute(f"{attach_statement(db)}; SELECT schema_version FROM about")
        except duckdb.Error:
            raise Refusal(
                f"{name} is not known to be a pbench index, so it is left alone. Choose another --db, or delete it."
            ) from None


def attach_statement(db: Path) -> str:
    return f"ATTACH {literal(db)} AS pbench (TYPE duckdb, READ_ONLY); USE pbench"


def _wal(db: Path) -> Path:
    """Returns the file in which DuckDB logs what it has yet to write to a database."""
    return Path(f"{db}.wal")
