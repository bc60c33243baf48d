"""Writes and opens the zip file of an export."""

import json
import os
import re
import shutil
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from pbench.config import expanded
from pbench.errors import Refusal
from pbench.files import MAX_BYTES, file_sha256, scratch_folder
from pbench.store.folder import RunFolder

ARCHIVE_VERSION = 1
LARGEST_UNPACKED = 10 * 10**9  # bytes; about twenty full runs
MOST_FILES = 100_000

_LABEL, _CHECKSUMS = "export.json", "SHA256SUMS"
_LARGEST_LIST = 300 * MOST_FILES  # bytes in either of those two
# Nothing else is ever packed or unpacked, so no name in a zip can lead outside its folder.
_MEMBER = re.compile(
    r"export\.json|SHA256SUMS|scores\.json|report\.html"
    r"|runs/[0-9]{1,6}/(run\.json|inputs\.json\.gz|status\.json|(journal|results|failures|labels)\.jsonl)"
    r"|runs/[0-9]{1,6}/tasks/[a-z]{1,40}-[0-9a-f]{12}/(task\.json|journal\.jsonl)"
    r"|studies(/[\w&+,=@:()~-][\w&+,=@:(). ~-]{0,200}){1,10}"  # no part starts with a dot
)
_STRAY = re.compile(r"runs/[0-9]+/\.state")  # a cache, which earlier releases packed with a large run


@dataclass(frozen=True)
class Unpacked:
    path: Path  # of the zip
    top: Path  # the folder that it was unpacked into
    runs: list[RunFolder]
    problems: list[str]  # a sentence for each file that is not as the checksums have it
    code_hash: object  # of the pbench that made it; None if that did not say


def is_archive(name: str | Path) -> bool:
    return str(name).lower().endswith(".zip") and os.path.isfile(expanded(name))  # noqa: PTH113 (never raises)


def may_hold(name: str) -> bool:
    """Says whether an export may have a file of this name."""
    return bool(_MEMBER.fullmatch(name))


def pack(top: Path, destination: Path, comment: str) -> None:
    """Zips those files under `top` that belong in an export. It refuses what `unpack` would refuse."""
    from pbench.store.provenance import code_hash  # too slow to import for every command that may open a zip

    (top / _LABEL).write_text(json.dumps({"format_version": ARCHIVE_VERSION, "code_hash": code_hash()}))
    (top / _CHECKSUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in _checksums(top).items()), "utf-8")
    names = _members(top)
    _check_members(destination, [zipfile.ZipInfo.from_file(top / name, name) for name in names])
    with scratch_folder(destination.parent) as scratch:
        with zipfile.ZipFile(scratch / "draft", "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
            archive.comment = comment.encode()
            for name in names:
                archive.write(top / name, name)
        (scratch / "draft").replace(destination)


def unpack(path: Path, top: Path) -> Unpacked:
    """Unpacks an export into the empty folder `top`, and checks its files against their checksums."""
    try:
        with zipfile.ZipFile(expanded(path)) as archive:
            members = [one for one in archive.infolist() if not (one.is_dir() or _STRAY.fullmatch(one.filename))]
            _check_members(path, members)
            if (size := sum(member.file_size for member in members)) > shutil.disk_usage(top).free:
                raise Refusal(f"{path} needs {size / 1e6:,.0f} MB to unpack, which {top.parent} lacks. Set TMPDIR.")
            for member in members:
                (top / member.filename).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, (top / member.filename).open("xb") as copy:
                    shutil.copyfileobj(source, copy, 1 << 20)  # it yields no more than the stated size
        label = json.loads((top / _LABEL).read_bytes())
        if label["format_version"] > ARCHIVE_VERSION:
            raise Refusal(f"{path} is from a newer pbench. Upgrade to open it.")
        lines = (top / _CHECKSUMS).read_text("utf-8").splitlines()
    except (OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error) as why:
        raise Refusal(f"{path} cannot be unpacked as an export of pbench ({why}). Get it again.") from None
    listed, found = {line[66:]: line[:64] for line in lines if not _STRAY.fullmatch(line[66:])}, _checksums(top)
    differing = [name for name in {**listed, **found} if listed.get(name) != found.get(name)]
    if not (runs := packed_runs(top)):
        raise Refusal(f"{path} holds no run.")
    problems = [f"{name} in {path.name} does not match its checksum." for name in differing]
    return Unpacked(path, top, runs, problems, label.get("code_hash"))


def packed_runs(top: Path) -> list[RunFolder]:
    return [RunFolder(folder) for folder in sorted(top.glob("runs/*"), key=lambda folder: int(folder.name))]


def is_unpacked(folder: RunFolder) -> bool:
    """Says whether a run lies in the folder of an export."""
    return (folder.path.parent.parent / _LABEL).is_file()


def _check_members(path: Path, members: list[zipfile.ZipInfo]) -> None:
    if (size := sum(member.file_size for member in members)) > LARGEST_UNPACKED or len(members) > MOST_FILES:
        limit = f"The limit is {LARGEST_UNPACKED / 1e9:g} GB in {MOST_FILES:,} files: export fewer runs at a time."
        raise Refusal(f"{path} would unpack to {size / 1e9:,.1f} GB in {len(members):,} files. {limit}")
    for member in members:
        name = member.filename
        if not may_hold(name):
            raise Refusal(f"{path} holds {name[:200]!r}, which no export of pbench does. It was not opened.")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others inflate without limit
            raise Refusal(f"{path} is compressed in a way that no export of pbench is. It was not opened.")
        most = _LARGEST_LIST if name in (_LABEL, _CHECKSUMS) else MAX_BYTES
        if member.file_size > most and not name.endswith(".jsonl"):  # only those are read a line at a time
            raise Refusal(f"{name} in {path} has {member.file_size:,} bytes, over the limit of {most:,}.")


def _members(top: Path) -> list[str]:
    return sorted(filter(may_hold, (path.relative_to(top).as_posix() for path in top.rglob("*") if path.is_file())))


def _checksums(top: Path) -> dict[str, str]:
    return {name: file_sha256(top / name) for name in _members(top) if name != _CHECKSUMS}
