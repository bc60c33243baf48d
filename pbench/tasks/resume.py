"""Decides which earlier run a command continues or is modelled on, and where a new run goes."""

import hashlib
import itertools
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pbench.config import absolute, probe_twin, shown
from pbench.errors import Refusal
from pbench.files import canonical_json, whole_lines
from pbench.models.target import Target, public_endpoint
from pbench.runs.lookup import furthest_copy
from pbench.runs.run import Run
from pbench.runs.workspace import Workspace
from pbench.settings import IDENTITY, RunSettings, flag_of, run_flags, settings_of
from pbench.store.folder import RunFolder, file_name, runs_under
from pbench.store.journal import read_event
from pbench.store.records import SIMULATED, Identity, Launched, RunInfo, Shard, describe_differences
from pbench.store.state import RunState, load_state
from pbench.store.status import read_status
from pbench.store.withhold import was_withheld

_WHERE_TO = ("model_provider", "api_base")


class _Found(NamedTuple):
    """Holds our runs under one folder."""

    readable: list[RunFolder]
    damaged: dict[RunFolder, Refusal]  # with why their `run.json` cannot be read
    copies: dict[str, list[RunFolder]]  # the readable ones, by their id


class ExistingRuns:
    """Finds the run that a command continues. It reads each folder once, however many runs it is asked about."""

    def __init__(self, output_dir: Path, preferred: Collection[str] = ()) -> None:
        """`preferred` has the ids of a study's runs, which come before newer runs of the same identity."""
        self._output_dir, self._preferred, self._under = output_dir, preferred, cache(_read_runs)
        self._tops = absolute(output_dir), probe_twin(output_dir)

    def of_model(self, identity: Identity) -> _Found:
        return self._under(job_folder(self._output_dir, identity).parent)

    def with_id(self, run_id: str) -> list[RunFolder]:
        """Returns every copy of a run, wherever in the output folder it is."""
        return [folder for top in self._tops for folder in self._under(top).copies.get(run_id, ())]

    def to_continue(self, settings: RunSettings, wanted: RunInfo) -> RunFolder | None:
        """Returns the run that `wanted` is to continue, or None if it is a new one."""
        if settings.resume:
            return _checked(Workspace(self._output_dir).find(settings.resume).folder, wanted)
        if settings.timestamp:
            folder = RunFolder(new_path(settings, wanted))
            if not folder.path.exists():
                return None
            if settings.no_contd or not folder.is_ours:
                raise Refusal(f"{shown(folder.path)} exists, and is never overwritten. Choose another --timestamp.")
            return furthest_copy(self._copies(_checked(folder, wanted)))
        if settings.no_contd:
            return None
        ours, moved = self.of_model(wanted.identity), itertools.chain(*map(self.with_id, self._preferred))
        newest = max(
            (run for run in (*ours.readable, *moved) if _is_continued_by(run.info, wanted)),
            key=lambda run: (run.info.run_id in self._preferred, run.info.created, _is_in_place(run, wanted)),
            default=None,
        )
        found = newest and furthest_copy(self._copies(newest))
        for folder, damage in ours.damaged.items():
            if _would_be_paid_again(folder, wanted, found):
                raise Refusal(f"{damage} It may be the run that this command continues. --no-contd starts a new one.")
        return found

    def notes(self, settings: RunSettings, wanted: RunInfo, found: RunFolder | None) -> Iterator[str]:
        """Yields a sentence for each damaged run of the model, and for each other copy of the run that was found."""
        ours = self.of_model(wanted.identity)
        yield from (f"Another run of this model is damaged: {damage}" for damage in ours.damaged.values())
        for folder in ours.readable:
            try:
                folder.require_journal()
            except Refusal as damage:
                yield f"Another run of this model is damaged: {damage}"
            if not (found or settings.domain) and folder.info.shard == wanted.shard:
                differences = folder.info.identity.differences(wanted.identity)
                if differences.keys() == {"domains", "scenarios_sha256"}:
                    yield instead_of(folder.info, wanted)
        if found and len(copies := self._copies(found)) > 1:
            best, count = furthest_copy(copies), f"The run {found.info.run_id} is in {len(copies)} folders."
            if best is found:
                yield f"{count} None has come further than {shown(found.path)}, which is continued."
            else:
                yield f"{count} {shown(best.path)} has come further than this one, so some replies are paid for again."

    def unfinished_neighbour(self, settings: RunSettings, wanted: RunInfo) -> str | None:
        """Returns a note for someone who meant to resume and changed a setting, before they pay twice."""
        for folder in sorted(self.of_model(wanted.identity).readable, key=lambda run: run.info.created, reverse=True):
            theirs = folder.info
            differences = describe_differences(theirs.identity, wanted.identity)
            other_half = settings.use_benign == "both" and _differ_in_naming(theirs, wanted)
            other_shard = theirs.shard != wanted.shard and not differences
            if not other_half and not other_shard and read_status(folder).state != "finished":
                relation = f"differs in {differences}" if differences else "has the same settings"
                return (
                    f"This is a new run. The unfinished run {theirs.run_id} of this model {relation}; "
                    f"to continue that one, use `pbench run --resume {theirs.run_id}`."
                )
        return None

    def _copies(self, folder: RunFolder) -> list[RunFolder]:
        others = self.with_id(folder.info.run_id)
        return [folder, *(other for other in others if other.path.resolve() != folder.path.resolve())]


def _read_runs(top: Path) -> _Found:
    found = _Found([], {}, {})
    for folder in (folder for folder in runs_under(top) if folder.is_ours):
        try:
            found.copies.setdefault(folder.info.run_id, []).append(folder)
            found.readable.append(folder)
        except Refusal as damage:
            found.damaged[folder] = damage
    return found


def _is_continued_by(stored: RunInfo, wanted: RunInfo) -> bool:
    is_modelled_alike = not wanted.like or (stored.like, stored.endpoint) == (wanted.like, wanted.endpoint)
    return is_modelled_alike and (stored.identity, stored.shard) == (wanted.identity, wanted.shard)


def _differ_in_naming(one: RunInfo, other: RunInfo) -> bool:
    return one.identity.differences(other.identity).keys() == {"naming"}


def instead_of(stored: RunInfo, wanted: RunInfo) -> str:
    """Returns a note for someone whose command may once have continued `stored`, before they pay twice."""
    return (
        f"This starts a new run, and not the stored run {stored.run_id}, which differs in "
        f"{describe_differences(stored.identity, wanted.identity)}. "
        f"To continue that one, use `pbench run --resume {stored.run_id}`."
    )


def _checked(folder: RunFolder, wanted: RunInfo) -> RunFolder:
    """Returns a run that the user named, or refuses it if its settings are others."""
    differences = describe_differences(folder.info.identity, wanted.identity)
    if differences or folder.info.shard != wanted.shard:
        raise Refusal(
            f"{shown(folder.path)} cannot be continued like this: it differs in {differences or 'the shard'}. "
            f"Leave that as it was, or start a new run with --like {folder.info.run_id}."
        )
    return folder


def _is_in_place(folder: RunFolder, wanted: RunInfo) -> bool:
    return folder.path.parent.name == file_name(wanted.identity.job_id)


def _would_be_paid_again(damaged: RunFolder, wanted: RunInfo, found: RunFolder | None) -> bool:
    """Says whether a run with no readable `run.json` may hold replies that `wanted` would ask for again."""
    name, size = damaged.path.name, _size(damaged.journal_file)
    same_shard = name.startswith(_shard_prefix(wanted.shard)) if wanted.shard else not name.startswith("task_")
    if not same_shard or not (size or _size(damaged.results_file)):
        return False
    first = _first_launch(damaged)
    if first is None:
        return found is None and _is_in_place(damaged, wanted)
    is_replaced = found and (found.info.created > first.at or _size(found.journal_file) >= size)
    return first.identity == wanted.identity and not is_replaced


def _first_launch(folder: RunFolder) -> Launched | None:
    with suppress(OSError, ValueError):
        for _, line in whole_lines(folder.journal_file):
            return event if isinstance(event := read_event(line), Launched) else None
    return None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def for_mode(folder: Path, identity: Identity) -> Path:
    """Returns the folder, or its twin if the run is a probe."""
    return probe_twin(folder) if identity.mode == "probe" else absolute(folder)


def job_folder(output_dir: Path, identity: Identity) -> Path:
    return for_mode(output_dir, identity) / file_name(identity.model.replace("/", "-")) / file_name(identity.job_id)


def new_path(settings: RunSettings, info: RunInfo) -> Path:
    parent, prefix = job_folder(settings.output_dir, info.identity), _shard_prefix(info.shard)
    suffix = f"-{info.identity.naming}" if settings.use_benign == "both" else ""
    if settings.timestamp:
        return parent / f"{prefix}{file_name(settings.timestamp)}{suffix}"
    stamp = datetime.fromisoformat(info.created).astimezone(UTC).strftime("%Y-%m-%d-%H-%M-%S")
    return free_path(parent, prefix + stamp, suffix)


def free_path(parent: Path, stem: str, suffix: str = "") -> Path:
    return next(path for name in numbered(stem) if not (path := parent / f"{name}{suffix}").exists())


def numbered(name: str) -> Iterator[str]:
    """Yields the name, and then the name with each number from 2, for whoever needs one that is free."""
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _shard_prefix(shard: Shard | None) -> str:
    return f"task_{shard.task_id}_total_{shard.total_tasks}_" if shard else ""


@dataclass(frozen=True)
class EarlierRun:
    """The run that `--resume` or `--like` names, whose settings and inputs the command inherits."""

    run: Run
    state: RunState
    command: str = ""  # a hash of the flag that named it, and of those that change what the model is asked

    @classmethod
    def named_by(cls, settings: RunSettings) -> "EarlierRun | None":
        name, given = settings.resume or settings.like, settings.given()
        if not name:
            return None
        of_identity = (flag.field for flag in run_flags() if flag.role is IDENTITY)
        changes = {field: str(given[field]) for field in of_identity if given.get(field) is not None}
        command = hashlib.sha256(canonical_json([name, changes])).hexdigest()[:12]
        # Once this very command has started a run, its `latest` or its model's name means that one too.
        workspace = Workspace(settings.output_dir)
        meant = [run.info for run in workspace.find_all([name]) if run.info] if settings.like else []
        name = next((info.run_id for info in meant if info.like_command == command), name)
        run = workspace.find(name, to_change=bool(settings.resume))
        if run.reference:
            raise Refusal(f"{name} was written by the reference harness, which records neither settings nor replies.")
        return cls(run, load_state(run.folder), command)

    @property
    def info(self) -> RunInfo:
        return self.run.folder.info

    @property
    def original(self) -> str:
        """Returns the id of the run that this --like command was first modelled on."""
        return self.info.like if self.info.like and self.info.like_command == self.command else self.info.run_id

    def other_naming(self) -> list[RunFolder]:
        """Returns the run of the other naming that shared its last launch, if that is still beside it."""
        ids = launch.together_with if (launch := self.state.last_launch) else ()
        beside = ExistingRuns(self.run.path.parent)
        together = [furthest_copy(copies) for copies in map(beside.with_id, ids) if copies]
        return [other for other in together if _differ_in_naming(self.info, other.info)]

    def inherited_by(self, settings: RunSettings) -> RunSettings:
        """Returns this run's settings, except for those that `settings` were given."""
        given, inherited = settings.given(), settings_of(self.info, self.state.last_launch)
        if "model_name" in given and given["model_name"] != inherited["model_name"]:
            for name in ("model_provider", "api_base", "price", "tier", "header"):
                del inherited[name]
        elif any((given.get(name, inherited[name]) or "").rstrip("/") != (inherited[name] or "") for name in _WHERE_TO):
            del inherited["header"]  # its value is a secret, and only for the gateway that it was meant for
            if settings.like:
                del inherited["price"]
        usual = Target(provider=inherited.get("model_provider") or SIMULATED, name="")
        if inherited.get("api_base") and inherited["api_base"] == public_endpoint(usual):
            del inherited["api_base"]  # the provider's variable gives it, with any login that the record leaves out
        for name, what in (("api_base", "endpoint"), ("model_arg", "model arguments")):
            if was_withheld(inherited.get(name)) and name not in given:
                raise Refusal(f"That run's export withholds its {what}. Give yours with {flag_of(name)}.")
        if settings.like:  # a new run of the whole, whichever shard it is modelled on
            inherited |= {"task_id": None, "total_tasks": None}
        return settings.with_defaults(inherited, self._origin(settings))

    def _origin(self, settings: RunSettings) -> str | None:
        """Returns where its settings come from, or None if the user named it and it is in their output folder."""
        is_inside = any(self.run.path.resolve().is_relative_to(top.resolve()) for top in self.run.workspace.tops)
        is_own = is_inside and not self.run.archive and not any(map(settings.origins.get, ("like", "resume")))
        return None if is_own else f"the run {self.info.run_id}"
