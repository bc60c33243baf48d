"""Keeps one run's rows of one table as Parquet parts that never change, with a record of what they cover."""

import io
import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from isal.isal_zlib import crc32
from msgspec import Struct

from pbench.files import OR_CREATE, from_json, locked, to_json, write_record
from pbench.index.database import file_list, literal, read_parts, without_surrogates
from pbench.index.schema import Row, columns
from pbench.store.provenance import code_hash

# The index may not import these parts, so no change to them can change a row.
ABOVE_THE_INDEX = ("render", "jobs", "tasks", "audit", "api.py", "cli")

_BLOCK = 1 << 18  # bytes read at a time
_BATCH = 32 << 20  # bytes of JSON in one part, which bounds the memory that writing takes
_ROWS_AT_ONCE = 16
_SMALL_PART = 1 << 20  # bytes
_MOST_SMALL_PARTS = 16
_MOST_PROBLEMS = 20  # for one run's table; a file of noise would give thousands
_FORMAT = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, ROW_GROUP_SIZE 32768, WRITE_BLOOM_FILTER false"
_LINES = "format = 'newline_delimited', hive_partitioning = false"
_ENCODER = msgspec.json.Encoder()
_LOCK_FILE, _STATE_FILE = "lock", "state.json"

Load = Callable[["LoadState"], Iterable[Row]]  # yields the rows that are new since a load state, and advances it


class Signature(Struct, frozen=True, array_like=True):
    """Shows whether a file has changed, without reading it."""

    inode: int
    size: int
    modified: int


def signature(path: Path | str) -> Signature | None:
    try:
        found = os.stat(path)  # noqa: PTH116 (a Path for each of thousands of logs is slow)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Signature(found.st_ino, found.st_size, found.st_mtime_ns)


class Rewritten(Exception):
    """A file no longer starts with what was read from it, so its rows must be loaded again."""


class Cursor(Struct, array_like=True):
    """Records how far a file has been read.

    A live run is trusted only to append to its files. Once it ends, and at any later change, the checksum decides.
    """

    seen: Signature | None = None
    was_live: bool = False
    offset: int = 0
    line: int = 0  # the number of the last line read; a caller of `new_blocks` counts them itself
    checksum: int = 0  # of all that was read

    def new_blocks(self, path: Path | str, now: Signature | None, is_live: bool) -> Iterator[bytes]:
        """Yields the new lines, many at a time, as far as the signature `now` goes. A live run's are all whole."""
        if now == self.seen and (is_live or not self.was_live):
            return
        if now is None:
            raise Rewritten
        with Path(path).open("rb") as file:
            if self.seen and not self._starts_as_before(file, now, is_trusted=is_live and now.inode == self.seen.inode):
                raise Rewritten
            file.seek(self.offset)
            is_whole = True
            while is_whole and (block := file.read(max(min(_BLOCK, now.size - self.offset), 0))):
                block += b"" if block.endswith(b"\n") else file.readline()
                is_whole = block.endswith(b"\n")
                if block := block[: block.rfind(b"\n") + 1] if is_live else block:
                    self.offset += len(block)
                    self.checksum = crc32(block, self.checksum)
                    yield block
        self.seen, self.was_live = now, is_live

    def _starts_as_before(self, file: BinaryIO, now: Signature, is_trusted: bool) -> bool:
        if self.offset and self.offset != now.size and os.pread(file.fileno(), 1, self.offset - 1) != b"\n":
            return False
        if is_trusted:
            return True
        checksum = 0
        for start in range(0, self.offset, _BLOCK):
            checksum = crc32(file.read(min(_BLOCK, self.offset - start)), checksum)
        return checksum == self.checksum


class LoadState(Struct):
    """Records how far a loader has come with one run's table."""

    code_hash: str  # of the code that made the parts; other code makes them again
    parts: dict[str, int] = {}  # the size of each part, in order
    cursors: dict[str, Cursor] = {}
    problems: list[str] = []
    notes: dict[str, Any] = {}  # whatever else the loader must remember

    def new_records(self, path: Path, kind: Any, is_live: bool) -> Iterator[Any]:
        """Yields the new records of the type `kind`, up to where the file ends at this call, and reports the rest."""
        cursor, now = self.cursors.setdefault(path.name, Cursor()), signature(path)

        def records() -> Iterator[Any]:
            for line in itertools.chain.from_iterable(map(io.BytesIO, cursor.new_blocks(path, now, is_live))):
                cursor.line += 1
                try:
                    if not line.isspace():
                        yield from_json(line, kind)
                except ValueError as error:
                    self.report_line(path, f"is damaged ({error})")

        return records()

    def new_records_with(self, marker: bytes, path: Path, kind: Any, is_live: bool) -> Iterator[tuple[int, Any]]:
        """Yields the offset and the record of each sound new line that has `marker`, much faster than `new_records`."""
        cursor = self.cursors.setdefault(path.name, Cursor())
        for block in cursor.new_blocks(path, signature(path), is_live):
            end = 0
            while (found := block.find(marker, end)) >= 0:
                start, end = block.rfind(b"\n", 0, found) + 1, block.find(b"\n", found) + 1 or len(block)
                with suppress(ValueError):
                    yield cursor.offset - len(block) + start, from_json(block[start:end], kind)

    def needs_loading(self, sources: object) -> bool:
        """Tells a loader of all or nothing whether to yield its rows. `sources` must change whenever they would."""
        now = to_json(sources).decode()
        before, self.notes["sources"] = self.notes.get("sources"), now
        if before not in (None, now):
            raise Rewritten
        return before is None

    def report_line(self, path: Path, problem: str) -> None:
        self.report(f"line {self.cursors[path.name].line} of {path.name} {problem}")

    def report(self, *problems: str) -> None:
        for problem in problems:
            if len(self.problems) <= _MOST_PROBLEMS and problem not in self.problems:
                is_listed = len(self.problems) < _MOST_PROBLEMS
                self.problems.append(problem if is_listed else "more is damaged than is listed")


class Parts:
    """Keeps the parts of one run's table in a folder of their own. `execute` runs the statements that write them."""

    def __init__(self, folder: Path, table: str, run_id: str, execute: Callable[[str], None]) -> None:
        self._folder, self._table, self._run_id, self._execute = folder, table, run_id, execute
        self.reset()

    @property
    def files(self) -> list[Path]:
        return [self._folder / name for name in self.state.parts]

    def reset(self) -> None:
        self.state = LoadState(code_hash(*ABOVE_THE_INDEX))

    def update(self, load: Load) -> None:
        """Adds the new rows. Only saving the load state takes effect, so a kill leaves at worst an unused file."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with locked(self._folder / _LOCK_FILE, OR_CREATE, wait=True):
            self._read_state()
            before = to_json(self.state)
            while not self._add_rows(load):
                self.reset()
            self._join_small_parts()
            if to_json(self.state) != before:
                write_record(self._folder / _STATE_FILE, self.state)

    def delete_unused(self) -> None:
        """Deletes what the saved load state does not list. Nobody else may be reading or writing any part."""
        found = {path.name for path in self._folder.iterdir()} - {_LOCK_FILE, _STATE_FILE}
        if found - self.state.parts.keys():
            self._read_state()  # another process may have added them
            for name in found - self.state.parts.keys():
                (self._folder / name).unlink()

    def _read_state(self) -> None:
        self.reset()
        with suppress(OSError, ValueError):
            saved = from_json((self._folder / _STATE_FILE).read_bytes(), LoadState)
            is_whole = all((self._folder / name).stat().st_size == size for name, size in saved.parts.items())
            if is_whole and saved.code_hash == self.state.code_hash:
                self.state = saved

    def _add_rows(self, load: Load) -> bool:
        """Writes the new rows as parts. Returns False if the earlier parts no longer hold."""
        staged = self._folder / "staged.json"
        try:
            for first in (rows := iter(load(self.state))):
                longest = _stage(itertools.chain([first], rows), staged)
                self._add_part(self._select_staged(staged, longest))
        except Rewritten:
            return False
        finally:
            staged.unlink(missing_ok=True)
        return True

    def _select_staged(self, staged: Path, longest: int) -> str:
        """Returns the query that reads a batch. Columns are declared, not inferred, and an unreadable time is null."""
        _run_id, *others = columns(self._table)
        declared = {column.name: column.type.replace("TIMESTAMPTZ", "VARCHAR") for column in others}
        typed = ", ".join(f'TRY_CAST("{column.name}" AS {column.type}) AS "{column.name}"' for column in others)
        return (
            f"SELECT {literal(self._run_id)} AS run_id, {typed} FROM read_json({file_list([staged])}, {_LINES}, "
            f"columns = {declared}, maximum_object_size = {longest + (1 << 20)})"
        )

    def _join_small_parts(self) -> None:
        """Joins the small parts at the end, of which each look at a live run adds one."""
        sizes = self.state.parts
        small = list(itertools.takewhile(lambda name: sizes[name] < _SMALL_PART, reversed(sizes)))[::-1]
        if len(small) > _MOST_SMALL_PARTS:
            self._add_part(read_parts([self._folder / name for name in small]))
            for name in small:
                del sizes[name]

    def _add_part(self, query: str) -> None:
        part = self._folder / f"{uuid.uuid4().hex}.parquet"
        self._execute(f"COPY ({query}) TO {literal(part)} ({_FORMAT})")
        self.state.parts[part.name] = part.stat().st_size


def _stage(rows: Iterator[Row], staged: Path) -> int:
    """Writes the next batch of rows as JSON lines, and returns a size that no line exceeds."""
    size = longest = 0
    staged.touch()
    with staged.open("r+b", buffering=1 << 20) as file:  # overwriting the last batch reuses its pages
        while size < _BATCH and (some := list(itertools.islice(rows, _ROWS_AT_ONCE))):
            try:
                lines = _ENCODER.encode_lines(some)
            except UnicodeEncodeError:
                lines = _ENCODER.encode_lines(without_surrogates(msgspec.to_builtins(some)))
            size, longest = size + file.write(lines), max(longest, len(lines))
        file.truncate()
    return longest
