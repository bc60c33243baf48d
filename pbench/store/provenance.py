"""Says which code is running, and where."""

import json
import os
import platform
import subprocess
import zlib
from functools import cache
from importlib import metadata
from pathlib import Path

from msgspec import Struct

from pbench.config import BUNDLED_MANIFEST
from pbench.files import from_json
from pbench.store.records import Image, Provenance
from pbench.text import counted

DISTRIBUTION = "pbench-kit"
STAMP_NAME = "pbench-image.json"

_TOP = Path(__file__).parent.parent.parent
_PACKAGES_NAMED = 3


class Stamp(Struct, frozen=True, kw_only=True):
    """A build leaves this record in the image, beside the package."""

    image: str
    base: str
    commit: str | None
    dirty: bool | None


@cache
def current_provenance() -> Provenance:
    image, commit, dirty = _in_image() if (_TOP / STAMP_NAME).exists() else (None, *_commit())
    return Provenance(
        version=metadata.version(DISTRIBUTION),
        commit=commit,
        dirty=dirty,
        python=platform.python_version(),
        platform=f"{platform.system()}-{platform.machine()}",
        host=platform.node(),
        packages=dict(sorted(map(_name_and_version, metadata.distributions()))),
        image=image,
    )


@cache
def code_hash(*packages_left_out: str) -> str:
    """Hashes pbench's code, templates and published data. No file is named, so a moved or added one counts too."""
    tops = [path for path in (_TOP / "pbench").iterdir() if path.name not in packages_left_out]
    files = [path for top in tops for path in (top, *top.rglob("*")) if path.suffix in (".py", ".jinja", ".css")]
    checksums = sorted(zlib.crc32(path.read_bytes()) for path in (*files, *BUNDLED_MANIFEST.parent.glob("*.json")))
    return f"{zlib.crc32(repr(checksums).encode()):08x}"


def _name_and_version(distribution: metadata.Distribution) -> tuple[str, str]:
    fields = distribution.metadata  # parsed anew at each use
    return str(fields["Name"]).lower(), str(fields["Version"])


def _commit() -> tuple[str | None, bool | None]:
    if (_TOP / ".git").exists():
        try:
            return _git("rev-parse", "HEAD"), bool(_git("status", "--porcelain"))
        except (OSError, subprocess.SubprocessError):
            return None, None
    origin = json.loads(metadata.distribution(DISTRIBUTION).read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id")
    return commit, False if commit else None


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(_TOP), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.strip()


def _in_image() -> tuple[Image, str | None, bool | None]:
    stamp: Stamp = from_json((_TOP / STAMP_NAME).read_bytes(), Stamp)
    image = Image(os.environ.get("PBENCH_IMAGE") or stamp.image, os.environ.get("PBENCH_IMAGE_ID") or None, stamp.base)
    # Commits that differ only outside the image share one, so a launcher of the same code names its own.
    if commit := os.environ.get("PBENCH_IMAGE_COMMIT"):
        return image, commit.removesuffix("-dirty"), commit.endswith("-dirty")
    return image, stamp.commit, stamp.dirty


def image_variables(provenance: Provenance) -> dict[str, str]:
    """Returns the environment variables that a container needs in order to record `provenance`."""
    assert provenance.image is not None
    return {
        "PBENCH_IMAGE": provenance.image.name,
        "PBENCH_IMAGE_ID": provenance.image.id or "",
        "PBENCH_IMAGE_COMMIT": (provenance.commit or "") + ("-dirty" if provenance.dirty else ""),
    }


def changes(before: Provenance, now: Provenance) -> list[str]:
    """Describes each difference that could bear on a result."""
    pairs = {
        "the image": (_where(before), _where(now)),
        "pbench": (_code(before), _code(now)),
        "Python": (before.python, now.python),
        "the platform": (before.platform, now.platform),
    }
    found = [f"{what} ({then} then, {here} now)" for what, (then, here) in pairs.items() if then != here]
    shared = sorted(
        before.packages.keys() & now.packages.keys() - {DISTRIBUTION}, key=lambda name: (name != "litellm", name)
    )
    moved = [name for name in shared if before.packages[name] != now.packages[name]]
    found += [f"{name} ({before.packages[name]} then, {now.packages[name]} now)" for name in moved[:_PACKAGES_NAMED]]
    return found + ([counted(len(moved) - _PACKAGES_NAMED, "more package")] if moved[_PACKAGES_NAMED:] else [])


def _where(provenance: Provenance) -> str:
    image = provenance.image
    return f"{image.name} {(image.id or '').removeprefix('sha256:')[:12]}".strip() if image else "none"


def _code(provenance: Provenance) -> str:
    commit = f" at {provenance.commit[:12]}" if provenance.commit else ""
    return provenance.version + commit + (" with uncommitted changes" if provenance.dirty else "")
