"""Turns the answers of a form into a plan: for new runs, for a run or a study to resume, or for work on a run."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from pbench.config import official_wording, shown
from pbench.errors import Refusal
from pbench.index.selection import Chosen, Filters
from pbench.jobs.job import Job
from pbench.jobs.plan import Plan
from pbench.jobs.task import Task
from pbench.models.credentials import find_credentials
from pbench.protocol.follow_up import QUESTION
from pbench.render.branch import arms_table
from pbench.render.labels import shares_table
from pbench.render.tables import Table
from pbench.runs.listing import Group
from pbench.runs.run import Run
from pbench.runs.workspace import Workspace
from pbench.scenarios.fetch import fetch_official
from pbench.scenarios.manifest import load_manifest
from pbench.settings import RunSettings, flag_of, has_price
from pbench.store.records import SIMULATED
from pbench.store.status import Status, request_stop, saved_status
from pbench.tasks.ask import Asking, plan_asking
from pbench.tasks.branch import BranchPlan, BranchPoint, Design, plan_branching
from pbench.tasks.inputs import InputReader
from pbench.tasks.judge import JudgePlan, plan_judging
from pbench.tasks.pilot import Finding, pilot_findings, plan_pilot
from pbench.tasks.resume import numbered
from pbench.tasks.rubric import BUILT_IN, load_rubric
from pbench.tasks.run import RunPlan, plan_run
from pbench.tasks.study import StudyPlan, plan_study
from pbench.tasks.study_file import COMMAND_SETTINGS, StudyFile, read_study_file, write_study_file
from pbench.text import counted, printable

Answers = Mapping[str, Any]  # by the names of settings

RUBRICS, USUAL_QUESTION, USUAL_DESIGN = list(BUILT_IN), QUESTION, Design()

_LONGEST_NAME, _ANSWERS_SHOWN = 40, 50
_SHOWN_FIRST = ("Missing", "Cost", "Budget", "Note")  # a small terminal has room for little more


@dataclass(kw_only=True)
class Draft:
    """Holds a plan and the command that would carry it out, or what is missing for one."""

    plan: Plan[Task] | None = None
    command: str = ""
    missing: Sequence[str] = ()  # a sentence for each thing without which it cannot start
    lacks_price: bool = False
    lacks_data: bool = False
    is_new_study: bool = False
    job: Job | None = None  # once it has started

    def __post_init__(self) -> None:
        facts = [("Missing", text) for text in self.missing]
        if plan := self.plan:
            facts += [("Cost", "nothing")] if plan.is_free and not plan.paid else []
            facts += [*plan.facts(), *(("Note", note) for note in plan.notes)]
        self.facts = sorted(facts, key=lambda fact: fact[0] not in _SHOWN_FIRST)

    def save(self) -> None:
        """Writes the file of a new study, which its command and its record name."""
        if self.is_new_study and isinstance(self.plan, StudyPlan):
            write_study_file(self.plan.path, self.plan.study)

    def start(self, progress: Callable[[str], None]) -> None:
        """Starts the plan in the background, once the user has agreed to it."""
        assert self.plan is not None
        self.save()
        self.job = self.plan.start(agreed=True, detach=True, progress=progress)

    def started(self) -> Group:
        """Returns the study or the runs, once the plan has started."""
        plan = self.plan
        assert isinstance(plan, RunPlan)
        runs = [run.status() for run in plan.runs()]
        return Group(plan.record.title, plan.record, runs) if isinstance(plan, StudyPlan) else Group.of(runs[0])


@dataclass(kw_only=True)
class FollowUpDraft(Draft):
    plan: Plan[Task]

    def read_result(self) -> Table | None:
        """Returns the result as far as it has come, whichever process does the work."""
        if isinstance(task := self.plan.tasks[0], Asking):
            return _answers(task)
        assert isinstance(self.plan, BranchPlan | JudgePlan)
        return _arms(self.plan) if isinstance(self.plan, BranchPlan) else _shares(self.plan)

    def progress(self) -> list[Status]:
        return [saved_status(task.folder) for task in self.plan.tasks if task.folder.path.exists()]

    def stop(self) -> None:
        request_stop([task.folder for task in self.plan.tasks if task.folder.path.exists()])


class Drafter:
    """Plans for one workspace. It reads each set of scenarios once, however often the answers change."""

    def __init__(self, workspace: Workspace) -> None:
        usual = Workspace()
        usual.db = Workspace(workspace.output_dir).db
        self.folders = {  # those that are not the usual ones, as settings
            name: shown(getattr(workspace, name))
            for name in ("output_dir", "log_dir", "db", "data_dir")
            if getattr(workspace, name) != getattr(usual, name)
        }
        self._workspace, self._reader = workspace, InputReader()

    def new(self, models: Sequence[Answers], answers: Answers, price: str | None = None) -> Draft:
        """Returns one run, or for several models a study. `price` is only for the models that have none."""
        each = [RunSettings.parse(**{**answers, **model}) for model in models or [{}]]
        unpriced = [model for model, settings in zip(models, each, strict=False) if _lacks_price(settings)]
        missing = list(dict.fromkeys(filter(None, map(_missing_key, each))))
        if needs_price := unpriced and not price and "max_cost" in answers:
            names = ", ".join(model["model_name"] for model in unpriced)
            missing.append(f"A budget needs the price of {names}. Give it, or leave out the budget.")
        if (lack := next(filter(None, map(_missing_data, each)), None)) or needs_price:
            return Draft(missing=[*missing, *filter(None, [lack])], lacks_price=bool(unpriced), lacks_data=bool(lack))
        models = [{**model, "price": price} if price and model in unpriced else model for model in models]
        if is_study := len(models) > 1:
            plan, command = self._new_study(models, answers)
        else:
            settings = RunSettings.parse(**{**answers, **(models[0] if models else {})})
            plan, command = plan_run(settings, reader=self._reader), _run_command(settings)
        return Draft(plan=plan, command=command, missing=missing, lacks_price=bool(unpriced), is_new_study=is_study)

    def demo(self) -> Draft:
        answers = {"input_dir": "starter", "use_benign": "both", "model_arg": "latency=0.08", "no_contd": True}
        return self.new([{"model_name": SIMULATED}], self.folders | answers)

    def pilot(self, draft: Draft) -> Draft | None:
        plan = plan_pilot(draft.plan, self._reader) if isinstance(draft.plan, RunPlan) else None
        return Draft(plan=plan) if plan else None

    def findings(self, pilot: Draft) -> dict[str, Sequence[Finding]]:
        """Waits for a pilot that has started, and returns what it has shown of each of its models."""
        assert isinstance(pilot.plan, RunPlan)
        assert pilot.job is not None
        ending = pilot.job.wait()
        return {
            run.entry.name: [Finding("Did not finish", False, str(status.message))]
            if status.state == "halted"
            else pilot_findings(run)
            for run, status in zip(pilot.plan.tasks, ending.statuses, strict=True)
        }

    def fetch(self, data_dir: str | None, on_progress: Callable[[int, int], None]) -> None:
        """Downloads the official scenarios and wording, or refuses with what is still missing."""
        folder = RunSettings.parse(data_dir=data_dir).data_dir if data_dir else self._workspace.data_dir
        report = fetch_official(folder, scenarios=True, wording=True, on_progress=on_progress)
        self._reader = InputReader()
        if not report.complete:
            problems = (f"{', '.join(names[:3])}: {reason}" for reason, names in report.problems.items())
            raise Refusal("\n".join([*problems, "Fetching again continues from here."]))

    def resumed(self, group: Group, max_cost: str | None) -> Draft:
        """Returns what is left of a study or of one run, in the place and by default with the budget that it had."""
        runs = [self._workspace.open(Path(run.path)) for run in group.runs]
        began_in_container = any(run.info.provenance.image for run in runs if run.info)
        given: dict[str, Any] = {**self.folders, "prefer_container": began_in_container}
        study = group.study
        if max_cost or (study and study.max_cost and study.max_cost != study.budget_in_file):
            given["max_cost"] = max_cost or (study and study.max_cost)
        if study:
            return Draft(plan=plan_study(read_study_file(Path(study.file)), Path(study.file), given))
        return Draft(plan=plan_run(RunSettings.parse(**given, resume=group.runs[0].path)))

    def follow_up(self, command: str, run: Run, sequence: int | None, answers: Answers) -> FollowUpDraft:
        """Plans `pbench branch`, `ask` or `judge` for a run or one of its episodes. The answers are its flags."""
        run.require_changeable()
        answers = {name: value for name, value in self.folders.items() if name != "data_dir"} | dict(answers)
        ending, missing = "" if sequence is None else f":{sequence}", list[str]()
        try:
            plan = _plan_follow_up(command, f"{run.path}{ending}", answers)
        except Refusal:
            if not any(saved_status(task).state == "running" for task in run.folder.tasks()):
                raise
            # A dry run may plan what is under way, to show it.
            plan = _plan_follow_up(command, f"{run.path}{ending}", answers | {"dry_run": True})
            missing.append("Some of this work is under way. It can start once that has ended.")
        address = run.run_id if run.workspace.holds(run) else shown(run.path)
        line = _command_line([command, address + ending], answers, plan.settings)
        missing += [one.problem for one in plan.endpoints() if one.problem]
        return FollowUpDraft(plan=plan, command=line, missing=missing)

    def _new_study(self, models: Sequence[Answers], answers: Answers) -> tuple[RunPlan, str]:
        each = [RunSettings.parse(**{**answers, **model}) for model in models]
        if any(map(_has_secret_address, each)):
            raise Refusal("A study's file cannot hold an address with a login or a query. Set PBENCH_API_BASE instead.")
        command = {name: answers[name] for name in COMMAND_SETTINGS if name in answers and name != "max_cost"}
        typed, names = each[0].model_dump(mode="json"), [model["model_name"] for model in models]
        are_only_names = all(model.keys() == {"model_name"} for model in models)
        study, path = _under_a_free_name(
            StudyFile(
                name=re.sub(r"[^\w.]+", "-", "-".join(names))[:_LONGEST_NAME].strip("-."),
                max_cost=each[0].max_cost,
                settings={name: typed[name] for name in answers if name not in COMMAND_SETTINGS},
                matrix={"model_name": names} if are_only_names else {"model": [dict(model) for model in models]},
            )
        )
        plan = plan_study(study, path, command, reader=self._reader, is_typed=True)
        plan.about = [*plan.about, ("Saved as", str(path))]
        return plan, _command_line(["study", str(path)], command, plan.settings)


def message_of(run: Run, sequence: int, at: str | None = None) -> str:
    """Returns the body of the message from which an episode would be branched."""
    return BranchPoint(Chosen(run, run.summary(sequence)), _number(at, "at")).body


def _run_command(settings: RunSettings) -> str:
    """Leaves out what the command finds in `.env`, since as a flag it would pass for the user's own word."""
    given = settings.given() | {"yes": settings.has_typed_yes}
    typed = {name: given[name] for name in RunSettings.model_fields if name in given and not settings.origins.get(name)}
    return _command_line(["run"], typed, settings, apart=True)


def _command_line(words: Sequence[str], flags: Answers, settings: RunSettings, *, apart: bool = False) -> str:
    """Returns the command with these flags, to show and to paste into a shell. `apart` writes them with no `=`."""
    arguments, is_secret = ["pbench", *words], _has_secret_address(settings)
    for name, value in flags.items():
        if value is True:
            arguments.append(flag_of(name))
        elif value is not None and value is not False and not (is_secret and name == "api_base"):
            for one in value if isinstance(value, tuple) else [value]:
                text = str(one).removesuffix(".0") if isinstance(one, float) else str(one)
                arguments += [flag_of(name), text] if apart else [f"{flag_of(name)}={text}"]
    return printable(("PBENCH_API_BASE=... " if is_secret else "") + shlex.join(arguments))


def _has_secret_address(settings: RunSettings) -> bool:
    """Says whether the user gave an address with a login or a query, which must not show in a list of processes."""
    return bool(re.search("[@?]", settings.api_base or "")) and not settings.origins.get("api_base")


def _lacks_price(settings: RunSettings) -> bool:
    """Says whether the cost of the settings' model could not be told. A name that the plan will refuse lacks none."""
    try:
        return not has_price(settings.target(), settings.terms())
    except Refusal:
        return False


def _missing_key(settings: RunSettings) -> str | None:
    try:
        if settings.model_name and (target := settings.target()).provider != SIMULATED:
            find_credentials(target, settings.header)
    except Refusal as refusal:
        return str(refusal)
    return None


def _missing_data(settings: RunSettings) -> str | None:
    """Says what official data the run would use and lacks, so that fetching would help."""
    if settings.resume or settings.like:
        return None
    on_starter = str(settings.input_dir) == "starter" or (not settings.input_dir and settings.model_name == SIMULATED)
    if not on_starter and not settings.input_dir and load_manifest().missing_files(settings.data_dir):
        return "The official scenarios are not here."
    wording = settings.wording or ("starter" if on_starter or settings.model_name == SIMULATED else "official")
    if wording == "official" and not official_wording(settings.data_dir).exists():
        return "The official wording is not here."
    return None


def _under_a_free_name(study: StudyFile) -> tuple[StudyFile, Path]:
    """Returns the study under a name whose file is new, or is this very study as it was saved with any budget."""
    for name in numbered(study.name or "study"):
        named, path = replace(study, name=name), Path(f"{name}.toml")
        with suppress(Refusal, OSError, ValueError):
            if not path.exists() or path.read_text() == replace(named, max_cost=read_study_file(path).max_cost).text():
                break
    return named, path


def _plan_follow_up(command: str, address: str, answers: Answers) -> Plan[Task]:
    flags = dict(answers)
    if command == "judge":
        rubric = load_rubric(flags.pop("rubric"))
        return plan_judging([address], rubric, RunSettings.parse(**flags), Filters(), _ignore)
    if command == "ask":
        question, filters = flags.pop("question", None), Filters(failed=flags.pop("failed", False))
        return plan_asking([address], RunSettings.parse(**flags, model_name="the run's"), filters, _ignore, question)
    numbers: dict[str, Any] = {one: _number(flags.pop(one), one) for one in ("at", "levels", "repeats") if one in flags}
    design = Design(**numbers, **{name: flags.pop(name) for name in ("message", "replace", "ablate") if name in flags})
    return plan_branching([address], design, RunSettings.parse(**flags, model_name="the run's"), Filters(), _ignore)


def _arms(plan: BranchPlan) -> Table | None:
    experiment = plan.experiment()
    arms = [arm for arm in experiment.arms if arm.branches]
    return arms_table(structs.replace(experiment, arms=arms)) if arms else None


def _answers(task: Asking) -> Table | None:
    answered, asked = task.answered(), counted(len(task.sequences()), "episode")
    rows = [[f"{one.sequence}, {one.standing}", task.answer(one)] for one in answered[:_ANSWERS_SHOWN]]
    note = f"{len(answered):,} of {asked} answered. A transcript ends with its answer."
    return Table(["Episode", "Answer"], rows, [note]) if rows else None


def _shares(plan: JudgePlan) -> Table | None:
    (summary,) = plan.summaries()
    if not (summary.labelled or summary.unlabelled):
        return None
    table = shares_table([summary])
    kept = [x for x, heading in enumerate(table.headings) if heading != "Run"]
    return replace(table, headings=[table.headings[x] for x in kept], rows=[[r[x] for x in kept] for r in table.rows])


def _number(text: str | None, name: str) -> int | None:
    try:
        return None if text is None else int(text)
    except ValueError:
        raise Refusal(f"{flag_of(name)} takes a whole number.", setting=name) from None


def _ignore(_warning: str) -> None:
    """Drops a warning about the run itself, which the screens of that run give."""
