"""Decides which earlier run a command continues or is modelled on, and where a new run goes."""

import itertools
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pbench.config import absolute, probe_twin, shown
from pbench.errors import Refusal
from pbench.runner.settings import RunSettings, settings_of
from pbench.store.find import list_run, runs_under
from pbench.store.folder import RunFolder, file_name
from pbench.store.records import WITHHELD_DOMAIN, Identity, Launched, RunInfo, describe_differences
from pbench.store.resolve import resolve_run
from pbench.store.state import RunState, load_state
from pbench.store.status import read_status


def for_mode(folder: Path, identity: Identity) -> Path:
    return probe_twin(folder) if identity.mode == "probe" else absolute(folder)


def run_to_continue(settings: RunSettings, wanted: RunInfo) -> RunFolder | None:
    if settings.resume:
        return _named(resolve_run(settings.resume, settings.output_dir).folder, wanted)
    if settings.timestamp:
        folder = RunFolder(new_path(settings, wanted))
        if not folder.path.exists():
            return None
        if settings.no_contd or not folder.is_ours:
            raise Refusal(f"{shown(folder.path)} exists, and is never overwritten. Choose another --timestamp.")
        return _named(folder, wanted)
    if settings.no_contd:
        return None
    same = [
        folder
        for folder in _runs_of_model(settings, wanted.identity)
        if (folder.info.identity, folder.info.shard) == (wanted.identity, wanted.shard)
    ]
    return max(same, key=lambda folder: folder.info.created, default=None)


def check_endpoint(settings: RunSettings, folder: RunFolder, state: RunState, endpoint: str | None) -> None:
    if settings.resume or settings.timestamp or not state.spending.calls or not state.launches:
        return
    before = state.launches[-1].endpoint
    if (before or "").rstrip("/") != (endpoint or "").rstrip("/"):
        usual = "the provider's own endpoint"
        raise Refusal(
            f"{shown(folder.path)} has these settings but used {before or usual}, and {endpoint or usual} may serve "
            f"another model. If it is the same, add --resume {folder.info.run_id}. If not, tell them apart with "
            "--label, or start afresh with --no-contd."
        )


def unfinished_neighbour(settings: RunSettings, wanted: RunInfo) -> str | None:
    """Someone who meant to resume, and changed a setting, should hear of it before paying twice."""
    for folder in sorted(_runs_of_model(settings, wanted.identity), key=lambda run: run.info.created, reverse=True):
        theirs = folder.info
        differences = describe_differences(theirs.identity, wanted.identity)
        other_half = settings.use_benign == "both" and theirs.identity.differences(wanted.identity).keys() == {"naming"}
        other_shard = theirs.shard != wanted.shard and not differences
        if not other_half and not other_shard and read_status(folder).state != "finished":
            relation = f"differs in {differences}" if differences else "has the same settings"
            return (
                f"This is a new run. The unfinished run {theirs.run_id} of this model {relation}; "
                f"to continue that one, use `pbench run --resume {theirs.run_id}`."
            )
    return None


def new_path(settings: RunSettings, info: RunInfo) -> Path:
    parent = job_folder(settings.output_dir, info.identity)
    prefix = f"task_{info.shard.task_id}_total_{info.shard.total_tasks}_" if info.shard else ""
    suffix = f"-{info.identity.naming}" if settings.use_benign == "both" else ""
    if settings.timestamp:
        return parent / f"{prefix}{file_name(settings.timestamp)}{suffix}"
    stamp = datetime.fromisoformat(info.created).astimezone(UTC).strftime("%Y-%m-%d-%H-%M-%S")
    return free_path(parent, prefix + stamp, suffix)


def job_folder(output_dir: Path, identity: Identity) -> Path:
    return for_mode(output_dir, identity) / file_name(identity.model.replace("/", "-")) / file_name(identity.job_id)


def free_path(parent: Path, stem: str, suffix: str) -> Path:
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in stems if not (path := parent / f"{name}{suffix}").exists())


def _named(folder: RunFolder, wanted: RunInfo) -> RunFolder:
    differences = describe_differences(folder.info.identity, wanted.identity)
    if differences or folder.info.shard != wanted.shard:
        raise Refusal(
            f"{shown(folder.path)} cannot be continued like this: it differs in {differences or 'the shard'}. "
            f"Leave that as it was, or start a new run with --like {folder.info.run_id}."
        )
    return folder


def _runs_of_model(settings: RunSettings, identity: Identity) -> list[RunFolder]:
    ours = []
    for folder in runs_under(job_folder(settings.output_dir, identity).parent):
        if folder.is_ours:
            try:
                _ = folder.info
            except Refusal:
                # It may be the very run that this command would continue, so passing it over could pay twice.
                if folder.path.parent.name == file_name(identity.job_id) and not settings.no_contd:
                    raise
            else:
                ours.append(folder)
    return ours


_WHERE_TO = ("model_provider", "api_base")


@dataclass(frozen=True)
class Ancestor:
    folder: RunFolder
    state: RunState

    @property
    def last_launch(self) -> Launched | None:
        return self.state.last_launch

    @classmethod
    def named_by(cls, settings: RunSettings) -> "Ancestor | None":
        name = settings.resume or settings.like
        if not name:
            return None
        folder = resolve_run(name, settings.output_dir, to_change=bool(settings.resume)).folder
        if not folder.is_ours:
            raise Refusal(f"{name} was written by the reference harness, which records neither settings nor replies.")
        return cls(folder, load_state(folder))

    def companions(self) -> list[RunFolder]:
        """The runs that shared its last launch, and are still beside it."""
        ids = self.last_launch.together_with if self.last_launch else ()
        beside = runs_under(self.folder.path.parent) if ids else []
        return [folder for folder in beside if list_run(folder, self.folder.path.parent).run_id in ids]

    def under(self, settings: RunSettings) -> RunSettings:
        """Its settings, but for those that `settings` were given."""
        given, inherited = settings.given(), settings_of(self.folder.info, self.last_launch)
        if "model_name" in given and given["model_name"] != inherited["model_name"]:
            for name in ("model_provider", "api_base", "price", "tier", "header"):
                del inherited[name]
        elif any((given.get(name, inherited[name]) or "").rstrip("/") != (inherited[name] or "") for name in _WHERE_TO):
            del inherited["header"]  # its value is a secret, and only for the gateway that it was meant for
        if WITHHELD_DOMAIN in (inherited.get("api_base") or "") and "api_base" not in given:
            raise Refusal("That run's endpoint was private, and its export leaves it out. Give yours with --api-base.")
        if settings.like:  # a new run of the whole, whichever shard it is modelled on
            inherited |= {"no_contd": not settings.timestamp, "task_id": None, "total_tasks": None}
        return RunSettings.parse(**(inherited | given))
