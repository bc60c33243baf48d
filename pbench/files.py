"""Reads with a limit on size, JSON for typed records, locks, and writes that survive a full disk or a crash."""

import errno
import fcntl
import hashlib
import io
import json
import os
import shutil
import tempfile
import tomllib
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, overload

import msgspec

from pbench.config import expanded, shown
from pbench.errors import Refusal

MAX_BYTES = 10**9  # of a file that is read whole
MAX_TEXT_BYTES = 5 * 10**6  # of one that a person writes, such as settings or a prompt
OR_CREATE = os.O_RDWR | os.O_CREAT  # the flags of a lock file
MAX_DEPTH = 200  # of nesting in a file that users bring
_MAX_LINE = 250 * 10**6  # bytes, in a file that is read a line at a time and may be of any size
_MAX_TOML_BYTES = 10**6  # its parser is slow

_Record = TypeVar("_Record")

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_decoder = cache(msgspec.json.Decoder)  # working out a union anew takes longer than decoding a line


def read_text(path: Path, errors: str = "strict", limit: int = MAX_TEXT_BYTES) -> str:
    """Returns the text of a file that a user saved as UTF-8, -16 or -32, with any line ends, or refuses the file."""
    try:
        data = read_bytes(path, limit)
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except OSError as error:
        raise Refusal(f"{path} cannot be read ({error.strerror}).") from None
    except UnicodeError:
        raise Refusal(f"{path} is not text. Save it as UTF-8.") from None


def read_toml(path: Path) -> tuple[str, dict[str, Any]]:
    """Returns the text of a study file or a rubric, and what it says."""
    text = read_text(expanded(path), limit=_MAX_TOML_BYTES)
    try:
        return text, tomllib.loads(text)
    except ValueError as error:
        raise Refusal(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise Refusal(f"{path} is nested too deeply to be read.") from None


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    """Reads a whole file or pipe. One over `limit` bytes is an OSError, as for any other file that cannot be read."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size <= limit:
            data = file.read(-1 if path.is_file() else limit + 1)  # a pipe has no size
            if len(data) <= limit:
                return data
    raise OSError(errno.EFBIG, f"it is over the limit of {limit / 1e6:,g} MB", str(path))


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def whole_lines(path: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yields each line with its offset. A last line with no end is still being written, or never was."""
    if not path.exists():
        return
    with path.open("rb", buffering=1 << 20) as file:
        file.seek(start)
        while (line := file.readline(_MAX_LINE)).endswith(b"\n"):
            yield start, line
            start += len(line)
        if len(line) == _MAX_LINE:
            raise _line_too_long(path)


def text_lines(path: Path, start: int = 0) -> Iterator[tuple[int, str]]:
    """Yields each line of a large file that a user may have saved in any UTF, with the `start` that returns to it."""
    with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "replace") as file:
        file.seek(start)
        while line := file.readline(_MAX_LINE):
            if len(line) == _MAX_LINE:
                raise _line_too_long(path)
            yield start, line.removeprefix("\ufeff")  # files that were joined have a byte order mark at each seam
            start = file.tell()


def _line_too_long(path: Path) -> OSError:
    return OSError(errno.EFBIG, f"it has a line of over {_MAX_LINE // 10**6} MB", str(path))


def to_json(record: object) -> bytes:
    """Returns one line of ASCII, so that no reader finds a line break or a bad byte inside it."""
    return _ENCODER.encode(msgspec.to_builtins(record)).encode("ascii")


@overload
def from_json(data: bytes | str, kind: type[_Record]) -> _Record: ...
@overload
def from_json(data: bytes | str, kind: Any) -> Any: ...
def from_json(data: bytes | str, kind: Any) -> Any:
    """Reads `data` as the type `kind`, or raises ValueError."""
    try:
        try:
            return _decoder(kind).decode(data)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # the fast parser refuses lone surrogates, which models do send
            return msgspec.convert(json.loads(data), kind)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None


class _Versioned(msgspec.Struct):
    format_version: int


def from_versioned_json(data: bytes, kind: type[_Record], newest: int, what: str) -> _Record:
    """Does as `from_json`, but refuses a record whose `format_version` is after `newest`. `what` names the record."""
    if (version := from_json(data, _Versioned).format_version) > newest:
        raise Refusal(f"{what} has format {version}, from a newer pbench. Upgrade to open it.")
    return from_json(data, kind)


def read_if_sound(path: Path, kind: type[_Record]) -> _Record | None:
    """Returns the record in a file that can be made again, or None if that is missing or damaged."""
    with suppress(OSError, ValueError):
        return from_json(path.read_bytes(), kind)
    return None


def canonical_json(record: object) -> bytes:
    """Returns compact UTF-8 with the keys of dictionaries sorted, which is what hashes are taken of."""
    try:
        return msgspec.json.encode(record, order="deterministic")
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(record, order="deterministic")
        return json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def append(path: Path, data: bytes) -> None:
    with path.open("ab", buffering=0) as file:
        append_to(file, data)


def append_to(file: BinaryIO, data: bytes) -> None:
    """Adds all of `data` to an unbuffered file, or none of it."""
    written = 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except OSError as error:
        with suppress(OSError):
            file.truncate(os.fstat(file.fileno()).st_size - written)
        error.filename = file.name
        raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a draft that replaces the file once it is complete. The file must have only one writer."""
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_record(path: Path, record: object, *, for_people: bool = False) -> None:
    """Replaces the file by the record's JSON, which is indented `for_people`."""
    with replacing(path) as file:
        file.write((msgspec.json.format(canonical_json(record)) if for_people else to_json(record)) + b"\n")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write that file or folder into a refusal."""
    try:
        yield
    except OSError as error:
        raise Refusal(f"Cannot write {shown(path)}: {error.strerror}.") from None


@contextmanager
def locked(path: Path, flags: int = os.O_RDONLY, *, shared: bool = False, wait: bool = False) -> Iterator[None]:
    """Holds a lock, or raises BlockingIOError. filelock has no shared locks, and is too slow to import for `runs`."""
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yields a temporary folder, which is locked while in use. It first deletes those that killed processes left."""
    parent = parent or Path(tempfile.gettempdir())
    prefix = f".pbench-scratch-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"  # other machines may see no lock
    for left in parent.glob(f"{prefix}*"):
        with suppress(OSError), locked(left, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW):
            if any(left.iterdir()):  # an empty one may be about to be locked
                shutil.rmtree(left)
    with ExitStack() as held:
        path = Path(held.enter_context(tempfile.TemporaryDirectory("", prefix, parent, ignore_cleanup_errors=True)))
        with suppress(OSError):  # where a folder cannot be locked, none is deleted above either
            held.enter_context(locked(path, wait=True))
        yield path
