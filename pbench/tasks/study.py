"""Plans a study: every run of its file under one budget, and all that the user must know before agreeing to it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os.path import isdir, isfile, relpath
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import structs

from pbench.config import absolute, expanded, shown
from pbench.errors import Refusal
from pbench.files import canonical_json
from pbench.jobs.budget import Limit
from pbench.jobs.job import Job
from pbench.jobs.plan import Fact
from pbench.jobs.secrets import is_own_file
from pbench.models.credentials import find_keys
from pbench.runs.lookup import furthest_copy
from pbench.runs.run import Run
from pbench.runs.studies import StudyRecord, StudyRun, find_study, save_study
from pbench.runs.workspace import planned_names
from pbench.settings import RunSettings
from pbench.store.records import CUSTOM, Provenance, now
from pbench.store.state import Spending, load_state
from pbench.store.status import saved_status
from pbench.store.withhold import withheld_study_file
from pbench.tasks.inputs import Fetch, InputReader
from pbench.tasks.resume import ExistingRuns, instead_of
from pbench.tasks.run import PlannedRun, RunPlan, plan_runs
from pbench.tasks.study_file import Member, StudyFile, with_keys_for_flags
from pbench.text import counted, dollars

# Given outright, so that no variable in the environment can choose a study's runs.
_FIXED = {"resume": None, "like": None, "timestamp": None, "no_contd": False, "check": False}


@dataclass(kw_only=True)
class StudyPlan(RunPlan):
    """Says what `pbench study` would do. Its tasks are the runs that `--arm` and `--label` chose."""

    outlasts_refusals = True

    study: StudyFile
    path: Path
    choice: Sequence[str]  # the flags `--arm` and `--label`, as they were given
    members: Mapping[PlannedRun, Member]  # all of the file's runs, under every label
    files: Mapping[Path, bool]  # that they read, and whether each is plainly one of the study's
    earlier: StudyRecord | None  # from when it was last started
    former: tuple[StudyRun, ...]  # the runs that the file no longer has, and that its budget paid for
    record: StudyRecord = field(init=False)  # once it has started

    def prepare(self, container: Provenance | None) -> Sequence[PlannedRun]:
        working = list(filter(_has_work, self.tasks))
        self.make_folders(working, container)
        self.record = save_study(self.workspace.output_dir, self._record())
        limit = structs.replace(self.limit, study=self.record.key)
        self.limits = [limit.adding([run.spending for run in self.tasks if run not in working])]
        return working

    def runs(self) -> list[Run]:
        chosen = {run.entry.run_id for run in self.tasks}
        return [run for run in self.workspace.runs_of(self.record) if run.run_id in chosen]

    def with_known_weights(self) -> Sequence[PlannedRun]:
        """Leaves out finished runs, since the server has rightly moved on to another checkpoint."""
        return [run for run in super().with_known_weights() if run.queue.left()]

    def resume_command(self) -> Sequence[str | Path]:
        flags = [*self.where_flags(), *self.choice]
        if self.settings.max_cost != self.study.max_cost:
            flags += ["--max-cost", f"{self.settings.max_cost:.12g}"]
        return ["study", absolute(self.path), *flags]

    def check_credentials(self) -> None:
        for run in self.paid:
            with _about(self.members[run], self.path):
                run.credentials()

    @property
    def has_table(self) -> bool:
        return True

    def as_json(self) -> dict[str, Any]:
        plan = super().as_json()
        for fields, run in zip(plan["runs"], self.tasks, strict=True):
            fields["arm"] = self.members[run].arm
            fields["identity"]["system_suffix"] = bool(run.identity.system_suffix)  # its file may be a secret
        return plan

    def started_json(self, job: Job) -> Any:
        each = started if isinstance(started := super().started_json(job), list) else [started]
        return [one | {"arm": self.members[run].arm} for one, run in zip(each, self.tasks, strict=True)]

    def _record(self) -> StudyRecord:
        suffixes = {
            relpath(path, absolute(self.path).parent): f"{run.identity.system_suffix}\n"
            for run in self.members
            if (path := run.settings.system_suffix) and self.files.get(path)
        }
        existing, runs = ExistingRuns(self.settings.output_dir), []  # another process may have started other arms
        for run, member in self.members.items():
            if folder := run.folder if run.entry.folder else existing.to_continue(run.settings, run.info):
                run_id, place = folder.info.run_id, relpath(folder.path, self.workspace.output_dir)
                runs.append(StudyRun(run_id=run_id, path=place, arm=member.arm, cell=member.cell, label=member.label))
        return StudyRecord(
            name=self.study.name,
            created=self.earlier.created if self.earlier else now(),
            updated=now(),
            file=str(absolute(self.path)),
            text=withheld_study_file(self.study.text()),
            files=suffixes,
            max_cost=self.settings.max_cost,
            arms=self.study.arm_names,
            runs=tuple(runs),
            former_runs=self.former,
        )


def plan_study(
    study: StudyFile,
    path: Path,
    command: Mapping[str, Any] | None = None,
    arms: Sequence[str] = (),
    fetch: Fetch | None = None,
    reader: InputReader | None = None,
    is_typed: bool = False,
    label: str | None = None,
) -> StudyPlan:
    """Checks a study and returns its plan, without writing or sending anything.

    `path` is where its file is, or would be saved. `command` has any of `COMMAND_SETTINGS`, and `arms` is `--arm`.
    One that the user has just typed into a form, `is_typed`, comes from no stranger.
    """
    budget = {"max_cost": study.max_cost} if study.max_cost is not None else {}
    members = study.members(path, _FIXED | budget | dict(command or {}))
    for arm in set(arms) - set(study.arm_names):
        known = f"Its arms are: {', '.join(study.arm_names)}." if study.arms else "It has no arms."
        raise Refusal(f"{shown(path)} has no arm called '{arm}'. {known}", setting="arm")
    settings = members[0].settings
    earlier = find_study(settings.output_dir, path, study.name)
    members, label = _under_labels(members, label, earlier, path)
    recorded = (*earlier.runs, *earlier.former_runs) if earlier else ()
    reader, existing = reader or InputReader(), ExistingRuns(settings.output_dir, {run.run_id for run in recorded})
    runs: dict[PlannedRun, Member] = {}
    for member in members:
        with _about(member, path):
            _require_plain_files(member)
            own = member.settings.with_origins(dict.fromkeys(member.written)) if is_typed else member.settings
            [run] = plan_runs(own, fetch, reader, existing)
            find_keys(run.target, member.settings.header)  # it refuses a header that is not NAME=ENV_VAR
            if run.target.provider == CUSTOM:
                raise Refusal("--model-provider cannot be custom: only a program can bring such a model.")
            runs[run] = member
    _require_distinct(runs, path)
    names = planned_names([((run.existing or run).info, member.arm) for run, member in runs.items()])
    for run, name in zip(runs, names, strict=True):
        run.entry = structs.replace(run.entry, name=name)
    chosen = [run for run, one in runs.items() if (not arms or one.arm in arms) and label in (None, run.identity.label)]
    if not chosen:
        raise Refusal(f"{shown(path)} has no run of the label '{label}' in that arm.", setting="label")
    for run in chosen:
        with _about(runs[run], path):
            run.require_free()
    _require_one_checkpoint_at_a_time(chosen, path)
    _share_weights(runs)
    _require_one_taker_of_the_pool(chosen)

    ids, files = {run.entry.run_id for run in runs}, _files(runs, path)
    former = dict(_paid_for([run for run in recorded if run.run_id not in ids], existing))
    notes = [note for run in chosen for note in run.notes]
    new = {(runs[run].label, runs[run].arm, runs[run].cell): run for run in chosen if not run.existing}
    for gone in former:
        if successor := new.get((gone.label, gone.arm, gone.cell)):
            stored = existing.with_id(gone.run_id)[0].info
            notes.append(f"{successor.entry.name}: {instead_of(stored, successor.info)}")
    if paid := sum(spending.priced_usd for spending in former.values()):
        runs_gone = counted(len(former), "run")
        notes.append(f"The study has spent {dollars(paid)} on {runs_gone} that the file no longer has.")
    if earlier and earlier.file != str(absolute(path)):
        notes.append(f"This study was last started from {earlier.file}. This continues it.")
    strange = [shown(one) for one, is_own in files.items() if not (is_own or settings.has_typed_yes)]
    elsewhere = [*former.values(), *(run.spending for run in runs if run not in chosen)]
    return StudyPlan(
        tasks=chosen,
        settings=settings,
        about=list(_facts(study, chosen, len(runs), files)),
        details={"name": study.name, "files": list(map(str, files))},
        notes=notes,
        concerns=[f"The study file reads {one}, which is hidden or outside its folder." for one in strange],
        limits=[Limit(settings.max_cost, study=earlier.key if earlier else (study.name, 1)).adding(elsewhere)],
        study=study,
        path=path,
        choice=[*(word for arm in arms for word in ("--arm", arm)), *(("--label", label) if label else ())],
        members=runs,
        files=files,
        earlier=earlier,
        former=tuple(former),
    )


def _under_labels(
    members: list[Member], label: str | None, earlier: StudyRecord | None, path: Path
) -> tuple[list[Member], str | None]:
    """Returns the study's runs, and the label to run. A file with no labels has its runs under each one so far."""
    if written := list(dict.fromkeys(one.settings.label for one in members if "label" in one.written)):
        if label is not None and label not in written:
            known = ", ".join(map(str, written))
            raise Refusal(f"{shown(path)} has no label '{label}'. Its labels are: {known}.", setting="label")
        return members, label
    label = RunSettings.parse(model_name="any", label=label).label if label else members[0].settings.label
    labels = dict.fromkeys([*(earlier.labels if earlier else ()), *filter(None, [label])]) or [None]
    return [member.under(one) for one in labels for member in members], label


def _require_one_checkpoint_at_a_time(runs: Sequence[PlannedRun], path: Path) -> None:
    seen: dict[bytes, PlannedRun] = {}
    for run in (run for run in runs if run.calls_provider):
        unlabelled = canonical_json([structs.replace(run.identity, label=None), run.info.shard, run.target.api_base])
        if (first := seen.setdefault(unlabelled, run)) is not run:
            raise Refusal(
                f"{shown(path)}: {first.entry.name} and {run.entry.name} differ only in their label, so one set of "
                "weights would answer both. Serve each checkpoint in turn, and run it with `pbench study --label TEXT`."
            )


def _share_weights(runs: Collection[PlannedRun]) -> None:
    """Holds each run that has had no reply to the weights of the study's other runs of its model, label and server."""

    def checkpoint(run: PlannedRun) -> tuple[str | None, ...]:
        return run.target.provider, run.target.name, run.identity.label, run.target.api_base

    known = {checkpoint(run): listed for run in runs if (listed := run.state.weights.listed).said}
    for run in (run for run in runs if checkpoint(run) in known):
        run.entry = structs.replace(run.entry, weights=known[checkpoint(run)])


def _facts(study: StudyFile, chosen: Sequence[PlannedRun], whole: int, files: Mapping[Path, bool]) -> Iterator[Fact]:
    runs, arms = counted(whole, "run"), f" in {counted(len(study.arms), 'arm')}" if study.arms else ""
    yield "Study", f"{study.name}, " + (runs + arms if len(chosen) == whole else f"{len(chosen):,} of its {runs}")
    yield from dict.fromkeys(fact for run in chosen for fact in run.data_facts())
    left, planned = sum(run.queue.left() for run in chosen), sum(run.queue.progress.planned for run in chosen)
    yield "Episodes", f"{left:,} to run" + (f" of {planned:,}" if left != planned else "")
    for path, is_own in files.items():
        yield "Reads", shown(path) + ("" if is_own else " (hidden, or outside the study's folder)")


def _files(members: Mapping[PlannedRun, Member], study_file: Path) -> dict[Path, bool]:
    """Returns each file or folder that the study file has read, and whether it is plainly one of the study's."""
    folder, files = absolute(study_file).parent, dict[Path, bool]()
    for run, member in members.items():
        for key, written in member.paths().items():
            if (path := folder / expanded(written)) not in files:
                within = run.info.sources.files if key == "input_dir" and path.is_dir() else ()
                files[path] = all(is_own_file(one, folder) for one in (path, *(path / f.path for f in within)))
    return files


def _has_work(run: PlannedRun) -> bool:
    """Says whether a run is to be launched: it has episodes left, or its files may not have been completed."""
    folder = run.existing
    if folder is None or run.queue.left() or saved_status(folder).state != "finished":
        return True
    return not (folder.results_file.exists() and folder.inputs_file.exists())


@contextmanager
def _about(member: Member, path: Path) -> Iterator[None]:
    """Makes a refusal say which run of the file it is about, and name keys in the place of flags."""
    try:
        yield
    except Refusal as refusal:
        why = with_keys_for_flags(str(refusal)).replace("--max-cost", "max_cost")
        raise Refusal(f"{shown(path)}, {member.title}: {why}", setting=refusal.setting) from None


def _require_plain_files(member: Member) -> None:
    """Refuses what is missing, and a device or a pipe, which could keep the plan from ever being shown."""
    for key in member.paths():
        path = Path(getattr(member.settings, key))
        if not (isfile(path) or (key == "input_dir" and isdir(path))):  # noqa: PTH112, PTH113 (these never raise)
            raise Refusal(f"{key} names {path}, and there is no such file. Paths are relative to the study file.")


def _require_distinct(runs: Mapping[PlannedRun, Member], path: Path) -> None:
    seen: dict[bytes, Member] = {}
    for run, member in runs.items():
        info = run.info
        if (first := seen.setdefault(canonical_json([info.identity, info.shard]), member)) is not member:
            raise Refusal(
                f"{shown(path)}: ({first.title}) and ({member.title}) have one identity, so they would be the same "
                "run. Give one a setting that changes what the model is asked."
            )


def _require_one_taker_of_the_pool(runs: Sequence[PlannedRun]) -> None:
    by_key: dict[str, set[str]] = {}
    for run in (run for run in runs if not run.identity.simulated):
        keys, host = find_keys(run.target, run.terms.headers), urlsplit(run.info.endpoint or "").netloc
        for key in keys.values if keys.variable == "API_KEYS" else ():
            by_key.setdefault(key, set()).add(run.target.provider + (f" at {host}" if host else ""))
    for takers in (takers for takers in by_key.values() if len(takers) > 1):
        raise Refusal(
            f"API_KEYS goes to any provider, and this study has several: {', '.join(sorted(takers))}. "
            "Unset it, and give each provider its own variable, such as OPENAI_API_KEY."
        )


def _paid_for(runs: Sequence[StudyRun], existing: ExistingRuns) -> Iterator[tuple[StudyRun, Spending]]:
    """Yields those of the runs that still exist and have had a reply, each with its cost."""
    for run in runs:
        if (copies := existing.with_id(run.run_id)) and (spending := load_state(furthest_copy(copies)).spending).calls:
            yield run, spending
