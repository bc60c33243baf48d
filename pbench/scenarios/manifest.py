"""The manifest has the commit, the hashes and the sizes of the official scenarios and wording."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from pbench.config import BUNDLED_MANIFEST
from pbench.errors import Refusal
from pbench.files import MAX_TEXT_BYTES, read_bytes
from pbench.scenarios.scenario import SourceFile


class OfficialFile(Struct, frozen=True):
    path: str  # in the authors' repository
    sha256: str
    size: int

    def location(self, data_dir: Path) -> Path:
        """Returns the path at which this scenario file is kept once it is fetched."""
        return data_dir / self.path.removeprefix("data/")

    def has_size_of(self, path: Path) -> bool:
        return os.path.isfile(path) and path.stat().st_size == self.size  # noqa: PTH113, since Path's may raise


class TemplateSource(Struct, frozen=True):
    """Says where one template of the wording lies in the authors' code."""

    file: str
    spans: tuple[tuple[int, int], ...]  # in bytes; each is a string literal or an f-string
    sha256: str
    slots: tuple[str, ...] = ()
    already_template: bool = False


class Manifest(Struct, frozen=True):
    repository: str
    commit: str
    licence: str
    scenario_files: tuple[OfficialFile, ...]
    wording_files: tuple[OfficialFile, ...]
    wording: dict[str, TemplateSource]

    def is_official_data(self, files: Iterable[SourceFile]) -> bool:
        """Tells whether these are all the official files and no others, wherever they lie."""
        return sorted(file.sha256 for file in files) == sorted(file.sha256 for file in self.scenario_files)

    def is_official_wording(self, hashes: Mapping[str, str]) -> bool:
        return dict(hashes) == {key: source.sha256 for key, source in self.wording.items()}

    def missing_files(self, data_dir: Path) -> list[OfficialFile]:
        """Returns the scenario files that are absent or of the wrong size. It hashes nothing."""
        return [file for file in self.scenario_files if not file.has_size_of(file.location(data_dir))]


def load_manifest() -> Manifest:
    path = Path(os.environ.get("PBENCH_MANIFEST") or BUNDLED_MANIFEST)
    try:
        return msgspec.json.decode(read_bytes(path, MAX_TEXT_BYTES), type=Manifest)
    except (OSError, ValueError) as error:
        raise Refusal(f"The manifest {path} cannot be read: {error}. Correct or unset PBENCH_MANIFEST.") from None
