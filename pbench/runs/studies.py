"""A study's own record, which says which run is which arm. It is in `studies/` under the output folder."""

import itertools
import os
import tomllib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, structs

from pbench.config import absolute, shown
from pbench.errors import Refusal
from pbench.files import OR_CREATE, from_versioned_json, locked, read_bytes, write_record, writing
from pbench.runs.status import RunStatus, total_cost
from pbench.runs.study_file import combinations, is_copy
from pbench.store.folder import file_name
from pbench.store.withhold import withheld
from pbench.text import shortened

STUDY_FORMAT_VERSION = 1
STUDIES_FOLDER = "studies"


class StudyRun(Struct, frozen=True, kw_only=True):
    """One run of a study. Runs of the same `label` and `cell` differ only in their arm, and so are compared."""

    run_id: str
    path: str  # where it was made, from the output folder; its id finds it wherever it is now
    arm: str | None  # None in a study that has no arms
    cell: int  # its place among the combinations of the matrix
    label: str | None = None  # from `study --label`, where the file has none


class StudyRecord(Struct, frozen=True, kw_only=True):
    """Says how a study stood when it was last started. Its figures are those of its runs, and are not kept here."""

    format_version: int = STUDY_FORMAT_VERSION
    name: str
    number: int = 1  # which tells apart the studies of one name
    created: str
    updated: str
    file: str  # where the study file was; an export keeps only its name
    place: str | None = None  # the same from the output folder, which finds the file when both have moved
    text: str  # of the study file, without what an export withholds
    files: dict[str, str] = {}  # the system suffixes that it names inside its own folder, by their paths in it
    max_cost: float | None = None
    arms: tuple[str, ...] = ()  # the first is the one that the others are compared with
    runs: tuple[StudyRun, ...] = ()  # in the order of the file
    former_runs: tuple[StudyRun, ...] = ()  # the file no longer has these, but its budget paid for them

    @property
    def key(self) -> tuple[str, int]:
        return self.name, self.number

    @property
    def title(self) -> str:
        return self.name if self.number == 1 else f"{self.name} #{self.number}"

    @property
    def labels(self) -> list[str | None]:
        """Returns each label under which the file was run, in order. None is the file as it is."""
        return list(dict.fromkeys(run.label for run in self.runs))

    @property
    def missing(self) -> str:
        """Returns words for the parts of the study's file that have no run, or nothing if all have one."""
        made = Counter((run.label, withheld(run.arm), run.cell // 2) for run in self.runs)
        parts = combinations(Path(self.file), self.text) if self.text else ()  # an export may have withheld it
        titles = (
            f"{part.title} under the label '{label}'" if label else part.title
            for label in self.labels or [None]
            for part in parts
            if made[label, withheld(part.arm), part.number] < part.runs
        )
        return shortened("; ".join(dict.fromkeys(titles)), 300)

    def cost(self, runs: Mapping[str, RunStatus]) -> tuple[float, bool]:
        """Returns the `total_cost` of the study's runs, and of its former ones that exist. `runs` are by their id."""
        former = (runs[run.run_id] for run in self.former_runs if run.run_id in runs)
        return total_cost([*(runs.get(run.run_id) for run in self.runs), *former])

    @property
    def budget_in_file(self) -> float | None:
        """Returns the `max_cost` that the file had. The study's own is another if a flag overrode it."""
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(self.text).get("max_cost")
        return None

    def pairs(self) -> list[tuple[StudyRun, StudyRun]]:
        """Returns each run of a later arm, after the run of the first arm that it is compared with."""
        bases = {(run.label, run.cell): run for run in self.runs if self.arms and run.arm == self.arms[0]}
        return [(base, run) for run in self.runs if (base := bases.get((run.label, run.cell))) and base is not run]


def record_path(output_dir: Path, record: StudyRecord) -> Path:
    ending = "" if record.number == 1 else f"~{record.number}"
    return absolute(output_dir) / STUDIES_FOLDER / f"{file_name(record.name)}{ending}.json"


def write_study(output_dir: Path, record: StudyRecord) -> None:
    path = record_path(output_dir, record)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_record(path, record, for_people=True)


def read_study(path: Path) -> StudyRecord:
    try:
        record = from_versioned_json(read_bytes(path), StudyRecord, STUDY_FORMAT_VERSION, shown(path))
    except (OSError, ValueError) as error:
        raise Refusal(
            f"The study's record {shown(path)} cannot be read ({error}). Delete it: `pbench study` writes it anew."
        ) from None
    moved = absolute(path.parent.parent / record.place) if record.place else None
    return structs.replace(record, file=str(moved)) if moved and os.path.isfile(moved) else record  # noqa: PTH113


def list_studies(output_dir: Path) -> list[StudyRecord]:
    """Returns the studies, the last to be started first. A record that cannot be read hides no other."""
    records = []
    for path in sorted((absolute(output_dir) / STUDIES_FOLDER).glob("*.json")):
        with suppress(Refusal):
            records.append(read_study(path))
    return sorted(records, key=lambda record: record.updated, reverse=True)


def find_study(output_dir: Path, file: Path, name: str) -> StudyRecord | None:
    """Returns the record that a study file continues.

    That is its own, or else that of the file that it is a copy of, or else one whose file is gone, as after a move.
    """
    records = _called(name, output_dir)
    own = [record for record in records if _is_of_file(record, file, output_dir)]
    gone = [record for record in records if _has_lost_its_file(record)]
    copied = (record for record in (*gone, *records) if is_copy(file, record.text, record.files))
    return next(itertools.chain(own, copied, gone), None)


def save_study(output_dir: Path, record: StudyRecord) -> StudyRecord:
    """Writes the record over the one that it continues, unless that is still another file's."""
    file = Path(record.file)
    with writing(output_dir):
        output_dir.mkdir(parents=True, exist_ok=True)
        with locked(output_dir / ".lock", OR_CREATE, wait=True):  # the same study may have been started twice
            earlier = find_study(output_dir, file, record.name)
            number = max((other.number for other in _called(record.name, output_dir)), default=0) + 1
            if earlier and (_is_of_file(earlier, file, output_dir) or _has_lost_its_file(earlier)):
                number = earlier.number
            record = structs.replace(record, number=number, place=os.path.relpath(file, output_dir))
            write_study(output_dir, record)
    return record


def _called(name: str, output_dir: Path) -> list[StudyRecord]:
    """Returns the records of one name, the last to be started first. A damaged one is refused, as it holds a budget."""
    folder, stem = absolute(output_dir) / STUDIES_FOLDER, file_name(name)
    paths = [*folder.glob(f"{stem}.json"), *folder.glob(f"{stem}~*.json")]
    records = [record for record in map(read_study, paths) if record.name == name]
    return sorted(records, key=lambda record: record.updated, reverse=True)


def _has_lost_its_file(record: StudyRecord) -> bool:
    return not (Path(record.file).is_absolute() and os.path.exists(record.file))  # noqa: PTH110 (never raises)


def _is_of_file(record: StudyRecord, file: Path, output_dir: Path) -> bool:
    if os.path.realpath(record.file) == os.path.realpath(absolute(file)):
        return True
    # A record of version 1 has no place. It was copied here with its file if the original is still beside that.
    original = absolute(Path(record.file).parent / os.path.relpath(output_dir, absolute(file).parent))
    is_copied = original != absolute(output_dir) and any(
        one.created == record.created for one in list_studies(original)
    )
    return record.place is None and is_copied
