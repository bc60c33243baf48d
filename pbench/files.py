"""JSON for typed records, and writes that leave a file whole when the disk is full or the process dies."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_decoder = cache(msgspec.json.Decoder)  # working out a union anew takes longer than decoding a line


def to_json(record: object) -> bytes:
    """One line of ASCII, so that no reader finds a line break or a bad byte inside it."""
    return _ENCODER.encode(msgspec.to_builtins(record)).encode("ascii")


def from_json(data: bytes, kind: Any) -> Any:
    """Read `data` as the type `kind`, or raise ValueError."""
    try:
        return _decoder(kind).decode(data)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:  # the fast parser refuses lone surrogates, which models do send
        return msgspec.convert(json.loads(data), kind)


def canonical_json(record: object) -> bytes:
    """Compact UTF-8 with the keys of dictionaries sorted: what hashes are taken of."""
    try:
        return msgspec.json.encode(record, order="deterministic")
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(record, order="deterministic")
        return json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def append(path: Path, data: bytes) -> None:
    with path.open("ab", buffering=0) as file:
        append_to(file, data)


def append_to(file: BinaryIO, data: bytes) -> None:
    """Add all of `data` to an unbuffered file, or none of it."""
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
    """Readers see the old content until the new is complete. For files with one writer."""
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def whole_lines(path: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each line with its offset. A last line with no end is still being written, or never was."""
    if not path.exists():
        return
    with path.open("rb", buffering=1 << 20) as file:
        file.seek(start)
        for line in file:
            if line.endswith(b"\n"):
                yield start, line
                start += len(line)
            else:
                return
