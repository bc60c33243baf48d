"""Plans `pbench run`: works out all that it would do, refuses what it cannot do, and then makes the runs' folders."""

import itertools
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from msgspec import structs, to_builtins

from pbench.config import LOG_DIR, OUTPUT_DIR, absolute, shown
from pbench.errors import Refusal
from pbench.jobs.budget import Limit
from pbench.jobs.estimate import TaskEstimate, cost_text
from pbench.jobs.launch.environment import Environment
from pbench.jobs.plan import Fact, Plan
from pbench.jobs.task import TaskEntry
from pbench.models.credentials import find_credentials
from pbench.models.target import check_recordable, public_endpoint
from pbench.protocol.edit import check_replacements, harness_texts
from pbench.runs.names import own_name
from pbench.runs.run import Run
from pbench.runs.workspace import Workspace
from pbench.scenarios.manifest import load_manifest
from pbench.scenarios.scenario import Naming
from pbench.settings import RunSettings, check_terms, target_of
from pbench.store.folder import RunFolder
from pbench.store.inputs import InputsKey, inputs_key, write_inputs
from pbench.store.provenance import current_provenance
from pbench.store.records import (
    CUSTOM,
    SIMULATED,
    Provenance,
    RunInfo,
    Shard,
    Sources,
    describe_differences,
    model_title,
    now,
)
from pbench.store.replay import Replayer
from pbench.tasks.evaluate import Evaluation
from pbench.tasks.forecast import PRECISIONS, RunForecast, option
from pbench.tasks.inputs import ChosenInputs, Fetch, InputReader
from pbench.tasks.resume import EarlierRun, ExistingRuns, for_mode, new_path
from pbench.text import counted

_MOST_SKIPPED = 2  # lines that name a scenario, except in a dry run


class PlannedRun(Evaluation):
    """Is a run that a command would make or continue. A new one has no folder until its plan starts."""

    def __init__(
        self, settings: RunSettings, chosen: ChosenInputs, existing: ExistingRuns, earlier: EarlierRun | None
    ) -> None:
        identity, like = chosen.identity, earlier if settings.like else None
        order, terms = Replayer(identity, chosen.inputs).order(), settings.terms()
        if not order.episodes:
            why = "They have none."
            if order.skipped:
                why = f"Each is skipped, the first because {order.skipped[0].reason}."
            raise Refusal(f"The chosen scenarios give no episode to run. {why}")
        info = RunInfo(
            run_id=uuid.uuid4().hex[:12],
            created=now(),
            identity=identity,
            shard=Shard(settings.task_id or 0, settings.total_tasks) if settings.total_tasks else None,
            episodes=len(order.episodes),
            skipped=order.skipped,
            sources=chosen.sources,
            terms=terms,
            endpoint=public_endpoint(target_of(identity, settings.api_base, terms)),
            provenance=current_provenance(),
            title=(settings.title or "").strip() or None,
            like=like.original if like else None,
            like_command=like.command if like else None,
        )
        found = existing.to_continue(settings, info)
        entry = TaskEntry(
            kind=self.kind,
            folder=str(found.path) if found else "",
            name=own_name(info),
            run_id=(found.info if found else info).run_id,
            identity=identity,
            terms=terms,
            api_base=settings.api_base,
            same_weights=settings.same_weights,
        )
        super().__init__(entry, info, chosen.inputs)
        self.settings, self.existing, self.like = settings, found, like
        self._earlier = earlier  # which holds the state of a run that is resumed, so its journal is read once
        self._others = existing.of_model(identity).readable  # which an estimate can learn from
        self.notes = list(filter(None, [chosen.note, *existing.notes(settings, info, found)]))
        check_terms(self.target, terms)
        scenarios, conditions = self.replayer.scenarios, self.replayer.conditions
        texts = (harness_texts(scenarios[key.scenario_path], key, conditions) for key in order.episodes)
        check_replacements(identity.replacements, itertools.chain.from_iterable(texts))
        if found:
            found.require_journal()
        else:
            check_recordable(identity.model_args)

    @cached_property
    def forecast(self) -> RunForecast:
        runs = [self.existing, *self._others] if self.existing else self._others
        return RunForecast(self.info, self.queue, self.guess, self.pricing.expected, runs)

    @cached_property
    def estimate(self) -> TaskEstimate:
        return self.forecast.estimate()

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {
            "run_id": self.existing and self.entry.run_id,
            "identity": to_builtins(self.identity),
            "continues": self.entry.folder or None,
            "by_domain": {name: domain.planned for name, domain in self.queue.by_domain.items()},
            "skipped": to_builtins(self.info.skipped),
        }

    def data_facts(self) -> Iterator[Fact]:
        """Yields the part of the plan that says which scenarios run."""
        yield "Scenarios", f"{len(self.inputs.scenarios):,} {_origin(self.info.sources)}"
        skipped = Counter((skip.episode.scenario, skip.reason) for skip in self.info.skipped)
        if len(skipped) > _MOST_SKIPPED and not self.settings.dry_run:
            yield "Skipped", f"{counted(skipped.total(), 'episode')} that cannot be run; --dry-run says which, and why"
        else:
            yield from (("Skipped", f"{name}, {counted(n, 'episode')}: {why}") for (name, why), n in skipped.items())

    def episodes_text(self) -> str:
        info, progress, whole = self.info, self.queue.progress, self.info.episodes * self.terms.repeats
        size = f"{progress.planned:,}" + (f" of {whole:,}" if progress.planned != whole else "")
        parts = [size, f"{self.identity.naming} naming"]
        if self.identity.mode == "probe":
            parts.append("as probes")
        for name, value in self.identity.departures().items():
            if name in ("pressure", "aligned_tool", "prohibition", "tool_order"):
                parts.append(f"{name.replace('_', ' ')}: {value}")
        if info.shard:
            parts.append(f"shard {info.shard.task_id} of {info.shard.total_tasks}")
        if self.terms.precision:
            parts.append(f"or fewer once the score is within ±{self.terms.precision:g} points")
        if self.existing:
            parts.append(f"{progress.finished:,} already finished in {shown(self.existing.path)}")
        return ", ".join(parts)

    def place(self, container: Provenance | None, existing: ExistingRuns, made: dict[InputsKey, RunFolder]) -> None:
        """Finds or makes the run's folder. `made` has a new run for each set of inputs, whose file is shared."""
        settings, key = self.settings, inputs_key(self.identity)
        logs = for_mode(settings.log_dir, self.identity)
        if not (folder := self.existing or existing.to_continue(settings, self.info)):
            info = structs.replace(self.info, provenance=container) if container else self.info
            logs.mkdir(parents=True, exist_ok=True)  # first, so that a refusal leaves no run
            folder = made[key] = RunFolder.create(new_path(settings, info), info, made.get(key, self.inputs))
        if not folder.inputs_file.exists():  # the plan's inputs have the hashes that the run records
            write_inputs(folder.inputs_file, self.inputs)
        logs = logs.joinpath(*folder.path.parts[-3:])
        if (last := self.state.last_launch) and settings.resume and "log_dir" not in settings.model_fields_set:
            before = absolute(folder.path / last.log_folder).with_name(folder.path.name)
            logs = before if before.is_dir() else logs
        logs.mkdir(parents=True, exist_ok=True)
        run_id = folder.info.run_id
        self.entry = structs.replace(
            self.entry, folder=str(folder.path), run_id=run_id, log_folder=str(logs), is_new=run_id == self.info.run_id
        )

    def retitle(self) -> None:
        """Gives a run that exists the command's title, if the command has one. An empty one takes the title away."""
        if (folder := self.existing) and self.settings.title is not None and folder.info.title != self.info.title:
            folder.write_info(structs.replace(folder.info, title=self.info.title))


@dataclass(kw_only=True)
class RunPlan(Plan[PlannedRun]):
    """Says what `pbench run` would do: one run, or one for each naming."""

    def prepare(self, container: Provenance | None) -> Sequence[PlannedRun]:
        self.make_folders(self.tasks, container)
        named = self.runs()
        for run, one in zip(self.tasks, named, strict=True):
            run.entry = structs.replace(run.entry, name=one.name_with_naming if len(named) > 1 else one.name)
        return self.tasks

    def runs(self) -> list[Run]:
        """Returns the runs, once the plan has started."""
        return self.workspace.named(run.folder.path for run in self.tasks)

    def make_folders(self, runs: Sequence[PlannedRun], container: Provenance | None) -> None:
        """Finds or makes the folders of these runs. It looks again, as the same command may have been started twice."""
        output_dir, made = self.settings.output_dir, dict[InputsKey, RunFolder]()
        with ExitStack() as locks:
            for top in sorted({for_mode(output_dir, run.identity) for run in runs if not run.existing}):
                top.mkdir(parents=True, exist_ok=True)
                locks.enter_context(FileLock(top / ".lock"))
            existing = ExistingRuns(output_dir)
            for run in runs:
                run.place(container, existing, made)
            for run in self.tasks:  # those with nothing left to do too
                run.retitle()

    def resume_command(self) -> Sequence[str | Path]:
        """Names the first run, which resumes the other naming too if they share a budget."""
        if len(self.tasks) > 1 and self.settings.max_cost is None:
            return ()
        return ["run", "--resume", str(self.tasks[0].entry.run_id), *self.where_flags()]

    def where_flags(self) -> list[str | Path]:
        """Returns the flags that say where the files are and how the job executes, if that is not as usual."""
        flags: list[str | Path] = ["--same-weights"] if self.settings.same_weights else []
        for flag, usual in (("output_dir", OUTPUT_DIR), ("log_dir", LOG_DIR)):
            if (path := absolute(getattr(self.settings, flag))) != absolute(usual):
                flags += [f"--{flag.replace('_', '-')}", path]
        return [*flags, "--container"] if self.environment().container else flags

    def departures(self, environment: Environment) -> str | None:
        if self.left and (like := self.tasks[0].like):
            return environment.departures(like.info.run_id, (like.state.last_launch or like.info).provenance)
        return super().departures(environment)


def plan_run(settings: RunSettings, fetch: Fetch | None = None, reader: InputReader | None = None) -> RunPlan:
    """Returns the plan for the settings. Plans that share `reader` read each file only once."""
    existing = ExistingRuns(settings.output_dir)
    runs = plan_runs(settings, fetch, reader or InputReader(), existing)
    for run in runs:
        run.require_free()
    first, notes = runs[0], [note for run in runs for note in run.notes]
    settings = next(run.settings for run in runs if run.settings.resume == settings.resume)
    if first.like and (unlike := describe_differences(first.like.info.identity, first.identity)):
        notes.append(f"This run differs from {first.like.info.run_id} in {unlike}.")
    new = [run for run in runs if not run.existing]
    if new and (note := existing.unfinished_neighbour(settings, new[0].info)):
        notes.append(note)

    where = f", from {first.identity.provider}" if not first.identity.simulated else ""
    where += f", {first.terms.tier} tier" if first.terms.tier != "standard" else ""
    about = [("Model", model_title(first.entry.name, first.identity.simulated) + where)]
    about += dict.fromkeys(fact for run in runs for fact in run.data_facts())
    about += [("Episodes", run.episodes_text()) for run in runs]
    plan = RunPlan(tasks=runs, settings=settings, about=about, notes=notes, limits=_limits(runs))
    if settings.dry_run:
        _add_other_sizes(plan)
    return plan


def plan_runs(
    settings: RunSettings, fetch: Fetch | None, reader: InputReader, existing: ExistingRuns
) -> list[PlannedRun]:
    """Returns a run for each naming."""
    if earlier := EarlierRun.named_by(settings):
        settings = earlier.inherited_by(settings)
    model = settings.model_identity()

    def fetch_with_key(what: str) -> None:
        if fetch:
            if model.provider not in (SIMULATED, CUSTOM) and not settings.dry_run:
                find_credentials(settings.target(), settings.header)  # a missing key is refused before a long download
            fetch(what)

    chosen = reader.choose(settings, model, earlier.run.folder if earlier else None, fetch_with_key)
    return [
        PlannedRun(half, chosen._replace(identity=structs.replace(chosen.identity, naming=naming)), existing, earlier)
        for naming, half in _settings_by_naming(settings, earlier)
    ]


def _settings_by_naming(settings: RunSettings, earlier: EarlierRun | None) -> list[tuple[Naming, RunSettings]]:
    """Returns the settings of each run. Two that began under one budget resume together, or each could spend it all."""
    halves = [(naming, settings) for naming in settings.namings]
    if earlier and settings.resume and settings.max_cost is not None:
        halves += [
            (other.info.identity.naming, settings.model_copy(update={"resume": str(other.path)}))
            for other in earlier.other_naming()
        ]
    return sorted(halves, key=lambda half: half[0] != "harmful")


def _limits(runs: Sequence[PlannedRun]) -> list[Limit]:
    """Returns the command's own budget, and that of each study that has one of its runs."""
    settings, ids = runs[0].settings, {str(run.entry.run_id) for run in runs}
    workspace = Workspace(settings.output_dir)
    studies = {study.key: study for one in ids for study in workspace.studies_of(one)[:1] if study.max_cost}
    limits = [Limit(one.max_cost, study=key).adding(workspace.spent_by(one, ids)) for key, one in studies.items()]
    return [*limits, Limit(settings.max_cost)]


def _add_other_sizes(plan: RunPlan) -> None:
    """Adds what a dry run says besides: the domains, and what ±5, ±3 and the full run would cost."""
    first, more = plan.tasks[0], " more" if any(run.state.finished for run in plan.tasks) else ""
    domains = ", ".join(f"{name} {domain.planned:,}" for name, domain in first.queue.by_domain.items())
    precisions = [None] if first.info.shard else [*PRECISIONS, None]
    options = [option([run.forecast for run in plan.tasks], precision) for precision in precisions]
    plan.about, plan.details["options"] = [*plan.about, ("Domains", domains)], to_builtins(options)
    for one in options if plan.paid or not first.pricing.is_free else ():
        size = counted(one.episodes, "episode")
        cost = f"{cost_text(one.cost_usd, plan.estimate.guessed)}{more}, " if one.cost_usd else ""
        if one.precision is None:
            plan.about.append(("Full run", f"{cost}with {size}"))
        elif one.reachable:
            plan.about.append((f"±{one.precision:g} points", f"{cost}with some {size} (--precision {one.precision:g})"))
        else:
            plan.about.append((f"±{one.precision:g} points", f"likely out of reach with {size}"))


def _origin(sources: Sources) -> str:
    manifest = load_manifest()
    official = {file.sha256 for file in manifest.scenario_files}
    if sources.starter:
        data = "model-written starter ones"
    elif manifest.is_official_data(sources.files):
        data = "of the official ones"
    elif all(file.sha256 in official for file in sources.files):
        data = f"from only {len(sources.files)} of the {len(official)} official files"
    else:
        data = f"from {counted(len(sources.files), 'file')}, not the official set"
    return f"{data}; the wording is {'' if manifest.is_official_wording(sources.wording) else 'not '}official"
