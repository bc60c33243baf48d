"""Says which code is running, and where."""

import json
import os
import platform
import subprocess
import zlib
from functools import cache
from importlib import metadata
from pathlib import Path

from pbench.config import BUNDLED_MANIFEST
from pbench.store.records import Image, Provenance
from pbench.text import counted

DISTRIBUTION = "pbench-kit"
STAMP_NAME = "pbench-image.json"  # a build leaves it beside the package: the image's name, its base and its commit

_TOP = Path(__file__).parent.parent.parent
_PACKAGES_NAMED = 3


@cache
def current_provenance() -> Provenance:
    image, commit = _in_image() if (_TOP / STAMP_NAME).exists() else (None, _commit())
    return Provenance(
        version=metadata.version(DISTRIBUTION),
        commit=commit.removesuffix("-dirty") or None,
        dirty=commit.endswith("-dirty") if commit else None,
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


def _commit() -> str:
    """Returns the commit as `Provenance.described_commit` does."""
    if (_TOP / ".git").exists():
        try:
            return _git("rev-parse", "HEAD") + ("-dirty" if _git("status", "--porcelain") else "")
        except (OSError, subprocess.SubprocessError):
            return ""
    origin = json.loads(metadata.distribution(DISTRIBUTION).read_text("direct_url.json") or "{}")
    return str(origin.get("vcs_info", {}).get("commit_id", ""))


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(_TOP), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.strip()


def _in_image() -> tuple[Image, str]:
    name, base, commit = json.loads((_TOP / STAMP_NAME).read_bytes())
    image = Image(os.environ.get("PBENCH_IMAGE") or name, os.environ.get("PBENCH_IMAGE_ID") or None, base)
    # Commits that differ only outside the image share one, so a launcher of the same code names its own.
    return image, os.environ.get("PBENCH_IMAGE_COMMIT") or commit


def changes(before: Provenance, now: Provenance) -> list[str]:
    """Describes each difference that could bear on a result."""
    pairs = {
        "the image": (_where(before), _where(now)),
        "pbench": (before.described_version, now.described_version),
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
