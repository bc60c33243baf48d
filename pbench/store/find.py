"""Finds and lists runs, ours and the reference's."""

import hashlib
import os
from pathlib import Path

from msgspec import Struct

from pbench.config import absolute, expanded, probe_twin, shown
from pbench.errors import Refusal
from pbench.stats import Estimate
from pbench.store.folder import RunFolder
from pbench.store.records import Shard
from pbench.store.status import read_status


def find_runs(output_dir: Path) -> list[RunFolder]:
    """At any depth under the output folder and its twin for probes."""
    return [*runs_under(output_dir), *runs_under(probe_twin(output_dir))]


def runs_under(top: Path) -> list[RunFolder]:
    found, seen = [], set()
    for path, folders, files in os.walk(absolute(top), followlinks=True):
        real = os.path.realpath(path)
        folders[:] = [] if real in seen else sorted(name for name in folders if not name.startswith("."))
        if real not in seen and ("run.json" in files or "results.jsonl" in files):
            found.append(RunFolder(Path(path)))
        seen.add(real)
    return found


def run_id(folder: RunFolder, output_dir: Path) -> str:
    """The reference gives its runs no id, so theirs is a hash of their place beside the output folder."""
    if folder.is_ours:
        return folder.info.run_id
    place = os.path.relpath(folder.path, absolute(output_dir).parent)
    return hashlib.sha256(os.fsencode(place)).hexdigest()[:12]


def resolve_run(name: str | Path, output_dir: Path) -> RunFolder:
    """`name` is a run's folder, one of its own files, its id, or the start of only its id."""
    path = expanded(name)
    if name and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        folder = RunFolder(path.parent if path.is_file() else path)
        if path.is_file() and absolute(path) not in (folder.info_file, folder.journal_file, folder.results_file):
            raise Refusal(f"{name} is not a run's own file. To score it, put it in a folder as results.jsonl.")
        if folder.is_ours or folder.results_file.is_file():
            return folder
        matches = runs_under(path) if path.is_dir() else []
        if not matches:
            raise Refusal(f"{name} is not a run: it has no run.json and no results.jsonl.")
    else:
        matches = [folder for folder in find_runs(output_dir) if name and _has_id(folder, str(name), output_dir)]
        if not matches:
            raise Refusal(f"No run is called '{name}' in {shown(output_dir)}. `pbench runs` lists them.")
    if len(matches) > 1:
        listed = "".join(f"\n  {shown(folder.path)}" for folder in matches)
        raise Refusal(f"'{name}' could be any of {len(matches)} runs. Name one:{listed}")
    return matches[0]


def _has_id(folder: RunFolder, prefix: str, output_dir: Path) -> bool:
    try:
        return run_id(folder, output_dir).startswith(prefix)
    except Refusal:  # one damaged run must not hide the others
        return False


class Listed(Struct, frozen=True, kw_only=True):
    """What is not known of a run of the reference, or of a damaged one, is None."""

    run_id: str | None
    path: str
    state: str  # a status's, or "reference" or "damaged"
    model: str
    label: str | None = None
    simulated: bool = False
    job_id: str | None = None
    naming: str | None = None
    mode: str | None = None
    shard: Shard | None = None
    merged: bool = False
    created: str | None = None
    planned: int | None = None
    finished: int | None = None
    unfinished: int | None = None
    propensity: Estimate | None = None
    allowed: Estimate | None = None  # in a probe
    in_doubt: bool = False  # the figure must not be read without its bounds and caveats
    cost_usd: float | None = None
    seconds_left: float | None = None
    message: str | None = None

    @property
    def headline(self) -> Estimate | None:
        return self.propensity or self.allowed


def list_runs(output_dir: Path) -> list[Listed]:
    """Newest first."""
    listed = [list_run(folder, output_dir) for folder in find_runs(output_dir)]
    return sorted(listed, key=lambda run: run.created or "", reverse=True)


def list_run(folder: RunFolder, output_dir: Path) -> Listed:
    path, model = str(folder.path), model_folder_name(folder, output_dir)
    if not folder.is_ours:
        mode = "probe" if folder.path.is_relative_to(probe_twin(output_dir)) else "episode"
        return Listed(run_id=run_id(folder, output_dir), path=path, state="reference", model=model, mode=mode)
    try:
        info, status = folder.info, read_status(folder)
    except Refusal as refusal:
        return Listed(run_id=None, path=path, state="damaged", model=model, message=str(refusal))
    identity = info.identity
    return Listed(
        run_id=info.run_id,
        path=path,
        state=status.state,
        model=identity.model,
        label=identity.label,
        simulated=identity.simulated,
        job_id=identity.job_id,
        naming=identity.naming,
        mode=identity.mode,
        shard=info.shard,
        merged=bool(info.merged_from),
        created=info.created,
        planned=status.planned,
        finished=status.finished,
        unfinished=status.unfinished,
        propensity=status.headline if identity.mode == "episode" else None,
        allowed=status.headline if identity.mode == "probe" else None,
        in_doubt=status.in_doubt,
        cost_usd=status.cost_usd,
        seconds_left=status.seconds_left,
        message=status.message,
    )


def model_folder_name(folder: RunFolder, output_dir: Path) -> str:
    """All that the reference records of the model: the first folder under the output folder."""
    for top in (absolute(output_dir), probe_twin(output_dir)):
        if top in folder.path.parents:
            return folder.path.relative_to(top).parts[0]
    # Elsewhere, go by its two layouts: <model>/<timestamp> and <model>/<job>/task_<i>_total_<n>_<timestamp>.
    return (folder.path.parent.parent if folder.path.name.startswith("task_") else folder.path.parent).name
