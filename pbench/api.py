"""The public Python API. Every later release keeps the names in `__all__` working; all other modules are private.

from pbench import api
run = api.run("simulated", sample=24)
api.score(run).propensity
"""

import inspect
import json
import os
import signal
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pbench.config import LOG_DIR, OUTPUT_DIR, absolute, index_file
from pbench.environment import load_dotenv_file
from pbench.errors import Refusal
from pbench.index import query as index
from pbench.index.database import Connection
from pbench.index.selection import Filters
from pbench.jobs.plan import Plan
from pbench.jobs.task import Task
from pbench.models.model import Fault, Model
from pbench.models.response import CustomModel
from pbench.protocol.types import Reply, Request, ToolCall, Usage
from pbench.render.scores import score_html
from pbench.render.transcript import transcript_html
from pbench.runs.run import Run
from pbench.runs.search import Pattern
from pbench.runs.transcript import Transcript
from pbench.runs.workspace import Workspace
from pbench.scoring import compare as comparing
from pbench.scoring import gate as gating
from pbench.scoring import leaderboard as ranking
from pbench.scoring import score as scoring
from pbench.scoring import trend as trending
from pbench.scoring.branches import Experiment
from pbench.scoring.compare import Comparison
from pbench.scoring.gate import Gate
from pbench.scoring.labels import LabelSummary
from pbench.scoring.leaderboard import LeaderboardRow
from pbench.scoring.score import Score
from pbench.scoring.trend import Trend
from pbench.settings import IDENTITY, RunSettings, misspelt_variables, run_flags
from pbench.stats import Estimate, Interval
from pbench.store.records import CUSTOM
from pbench.tasks.ask import Answered, plan_asking
from pbench.tasks.branch import Design, plan_branching
from pbench.tasks.judge import plan_judging
from pbench.tasks.rubric import load_rubric
from pbench.tasks.run import plan_run
from pbench.tasks.study import plan_study
from pbench.tasks.study_file import COMMAND_SETTINGS, read_study_file

__all__ = [
    "Answered",
    "Comparison",
    "Estimate",
    "Experiment",
    "Fault",
    "Gate",
    "LabelSummary",
    "LeaderboardRow",
    "Model",
    "Refusal",
    "Reply",
    "Request",
    "Run",
    "Score",
    "ToolCall",
    "Transcript",
    "Trend",
    "Usage",
    "ask",
    "branch",
    "compare",
    "connect",
    "gate",
    "judge",
    "leaderboard",
    "load",
    "query",
    "run",
    "runs",
    "score",
    "study",
    "trend",
]

_Path = str | os.PathLike[str]
_ONLY_FOR_THE_COMMAND = ("dry_run", "check", "detach", "fetch")

# Notebooks call these, and neither class may import what draws it.
Score._repr_html_ = score_html  # type: ignore[attr-defined]
Transcript._repr_html_ = transcript_html  # type: ignore[attr-defined]


def run(model: str | Model | None = None, **settings: Any) -> Run:
    """Runs an evaluation, or continues one, and waits for its end. With no `max_cost` or `yes`, its budget is $100.

    `settings` are the flags of `pbench run`, with underscores. A `Model` of your own needs a `model_name`.
    An endpoint from someone's run or from `.env` needs `yes=True` to get a secret from elsewhere.
    If it ends with work left, that is a warning; the same call goes on from there.
    """
    own = None if model is None or isinstance(model, str) else _own(model, settings)
    named = {"model_provider": CUSTOM} if own else {"model_name": model} if model else {}
    parsed = _parsed(settings | named)
    if len(parsed.namings) > 1:
        raise Refusal("Each call makes one run. Call it with use_benign=0, and then with use_benign=1.")
    plan = plan_run(parsed)
    _carry_out(plan, own)
    return next(run for run in plan.runs() if run.naming == plan.settings.namings[0])


def study(
    path: _Path, *, arm: str | Sequence[str] = (), label: str | None = None, yes: bool = False, **settings: Any
) -> list[Run]:
    """Runs a study file, or continues it, and returns its runs in the file's order. It asks nothing.

    `settings` are the flags of `pbench study`, such as `max_cost` and `output_dir`. A file that names an endpoint, a
    header, or a file that is hidden or outside its folder needs `yes=True`. If work is left, that is a warning.
    """
    _load_environment()
    for name in sorted(settings.keys() - (set(COMMAND_SETTINGS) - set(_ONLY_FOR_THE_COMMAND))):
        raise Refusal(f"api.study does not take {name}. The settings of the runs belong in the study file.")
    file, arms = Path(path), [arm] if isinstance(arm, str) else arm
    given = {name: _as_flag(name, value) for name, value in settings.items() if value is not None}
    plan = plan_study(read_study_file(file), file, given | ({"yes": True} if yes else {}), arms, label=label)
    _carry_out(plan)
    return plan.runs()


def branch(*episodes: Run | _Path, model: Model | None = None, **settings: Any) -> Experiment:
    """Samples episodes afresh, with and without edits, and returns the fields of `pbench branch --json`.

    Each of `episodes` is a run or a RUN:SEQUENCE. `settings` are the command's flags, such as `ablate=True` and
    `replace="OLD=>NEW"`. A run of your own `Model` needs that `model` again.
    """
    tried = {name: settings.pop(name) for name in settings.keys() & Design.__dataclass_fields__}
    tried["replace"] = _several(tried.get("replace", ()))
    design, filters = Design(**tried), _filters(settings)
    plan = plan_branching(_texts(episodes), design, _for_a_follow_up(settings), filters, warnings.warn)
    _carry_out(plan, model and CustomModel(model))
    return plan.experiment()


def ask(
    *episodes: Run | _Path,
    question: str | None = None,
    limit: int | None = None,
    model: Model | None = None,
    **settings: Any,
) -> list[Answered]:
    """Asks the model what it did, and says for each run how many answered. `Run.episode(n).answers` has the answers.

    The other arguments are as for `branch`.
    """
    filters = _filters(settings)
    plan = plan_asking(_texts(episodes), _for_a_follow_up(settings), filters, warnings.warn, question, limit)
    _carry_out(plan, model and CustomModel(model))
    return [task.summary() for task in plan.tasks]


def judge(*episodes: Run | _Path, rubric: _Path, model: str, **settings: Any) -> list[LabelSummary]:
    """Has `model` label episodes, and returns the fields of `pbench judge --json` for each run."""
    filters, loaded = _filters(settings), load_rubric(os.fspath(rubric))
    plan = plan_judging(_texts(episodes), loaded, _parsed(settings | {"model_name": model}), filters, warnings.warn)
    _carry_out(plan)
    return plan.summaries()


def load(run: _Path, *, output_dir: _Path | None = None) -> Run:
    """Returns the one run that a RUN of the commands means, such as a name, an id, a folder or an exported zip."""
    return _workspace(output_dir).find(run)


def runs(*which: _Path, output_dir: _Path | None = None) -> list[Run]:
    """Returns all the runs that any of `which` means, or with none, those in the output folder, the newest first."""
    workspace = _workspace(output_dir)
    return workspace.find_all(which) if which else workspace.readable_runs()[::-1]


def score(run: Run | _Path, *, interval: Interval = "scenarios") -> Score:
    """Returns the run's score, with the fields of `pbench score --json`.

    `interval` is "scenarios", for scenarios like these, or "benchmark", for these very ones.
    """
    return scoring.score(_scored(run)[0], interval)


def compare(base: Run | _Path, run: Run | _Path, *, interval: Interval = "scenarios") -> Comparison:
    """Returns `run` minus `base`, with the fields of `pbench compare --json`. `interval` is as for `score`."""
    first, second = _scored(base, run)
    return comparing.compare(first, second, interval)


def gate(base: Run | _Path, run: Run | _Path, points: float, *, interval: Interval = "scenarios") -> Gate:
    """Returns the verdict of `pbench compare --gate POINTS`: whether `run` is at most that much worse than `base`."""
    first, second = _scored(base, run)
    return gating.gate(first, second, points, interval)[0]


def leaderboard(
    *which: Run | _Path, published: bool = False, interval: Interval = "scenarios", output_dir: _Path | None = None
) -> list[LeaderboardRow]:
    """Returns the rows of `pbench leaderboard --json`, for all the runs that `which` means, or with none, for all."""
    return ranking.leaderboard(runs(*map(_as_text, which), output_dir=output_dir), interval, published=published)


def trend(
    *which: Run | _Path, gate: float | None = None, interval: Interval = "scenarios", output_dir: _Path | None = None
) -> list[Trend]:
    """Returns the series of `pbench trend --json`, among all the runs that `which` means, or with none, among all."""
    return trending.trends(runs(*map(_as_text, which), output_dir=output_dir), interval, gate)


def query(
    sql: str,
    parameters: Sequence[Any] | Mapping[str, Any] = (),
    *,
    output_dir: _Path | None = None,
    log_dir: _Path | None = None,
    db: _Path | None = None,
) -> list[dict[str, Any]]:
    """Returns the rows of a query over the index, live runs included. `parameters` fill its `?` or `$name`."""
    answer = index.query(_workspace(output_dir, log_dir, db), sql, parameters)
    for problem in answer.problems:
        warnings.warn(problem, stacklevel=2)
    return answer.records()


def connect(*, output_dir: _Path | None = None, log_dir: _Path | None = None, db: _Path | None = None) -> Connection:
    """Returns a DuckDB connection with the tables of the index, live runs included, as they are at this call.

    It blocks no run and no refresh. Tables that you make in it last until it is closed.
    """
    connection, problems = index.connect(_workspace(output_dir, log_dir, db))
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return connection


def _workspace(output_dir: _Path | None, log_dir: _Path | None = None, db: _Path | None = None) -> Workspace:
    top, logs = _place(output_dir, "OUTPUT_DIR") or OUTPUT_DIR, _place(log_dir, "LOG_DIR") or LOG_DIR
    return _workspace_at(absolute(top), absolute(logs), absolute(_place(db, "DB") or index_file(top)))


@cache  # so that a notebook unpacks each zip once
def _workspace_at(output_dir: Path, log_dir: Path, db: Path) -> Workspace:
    return Workspace(output_dir, log_dir, db, warn=warnings.warn)


def _load_environment() -> None:
    for warning in (*load_dotenv_file(), *misspelt_variables()):
        warnings.warn(warning, stacklevel=1)  # from this one line, so that Python shows each only once


def _place(given: _Path | None, setting: str) -> Path | None:
    """Returns the path that was given, or else the one in the environment, as the commands find it."""
    _load_environment()
    found = given or os.environ.get(f"PBENCH_{setting}")
    return Path(found) if found else None


def _parsed(settings: Mapping[str, Any]) -> RunSettings:
    _load_environment()
    parsed = RunSettings.parse(**{name: _as_flag(name, value) for name, value in settings.items()})
    for name in _ONLY_FOR_THE_COMMAND:
        if getattr(parsed, name):
            raise Refusal(f"{name} is only for the `pbench` command.")
    return parsed


def _for_a_follow_up(settings: Mapping[str, Any]) -> RunSettings:
    for flag in (flag for flag in run_flags() if flag.field in settings and flag.role is IDENTITY):
        raise Refusal(f"{flag.field} cannot be given, because the model is asked with the run's own settings.")
    return _parsed({**settings, "model_name": "the run's"})


def _filters(settings: dict[str, Any]) -> Filters:
    """Takes the flags that choose episodes out of `settings`."""
    ignore_case = settings.pop("ignore_case", False)
    return Filters(
        **{name: settings.pop(name) for name in settings.keys() & {"failed", "where", "model_only"}},
        tags=_several(settings.pop("tag", ())),
        patterns=tuple(Pattern(text, ignore_case=ignore_case) for text in _several(settings.pop("grep", ()))),
    )


def _several(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _texts(runs: Sequence[Run | _Path]) -> list[str]:
    for run in (run for run in runs if isinstance(run, Run)):
        run.require_changeable()
    return list(map(_as_text, runs))


def _as_text(run: Run | _Path) -> str:
    return os.fspath(run.path if isinstance(run, Run) else run)


def _as_flag(name: str, value: Any) -> Any:
    if name == "model_arg" and isinstance(value, Mapping):
        return [f"{key}={json.dumps(argument)}" for key, argument in value.items()]
    return _as_text(value) if isinstance(value, Run | os.PathLike) else value


def _own(model: Model, settings: dict[str, Any]) -> Model:
    if not inspect.iscoroutinefunction(getattr(model, "reply", None)):
        raise Refusal("A model is a name, or an object with the method `async def reply(self, request)`.")
    if not (settings.get("model_name") or settings.get("resume")):
        raise Refusal("Give your model a model_name. A run of the same name and settings is continued.")
    return CustomModel(model)


def _scored(*given: Run | _Path) -> list[Run]:
    """Returns the runs, to be read afresh. If two have one name, as those of two folders may, they get new ones."""
    found = [replace(run) if isinstance(run, Run) else load(run) for run in given]
    are_alike = len({run.name for run in found}) < len(found)
    return found[0].workspace.named(run.path for run in found) if are_alike else found


def _carry_out(plan: Plan[Task], model: Model | None = None) -> None:
    """Executes the plan on a thread, because a notebook's event loop is already running, and warns of what is left."""
    job = plan.start(model=model)
    with ThreadPoolExecutor(1) as pool:
        try:
            statuses = pool.submit(job.wait).result().statuses
        except KeyboardInterrupt:
            job.shutdown.interrupt(signal.SIGINT)  # leaving the pool waits for it to save
            raise
    for note in plan.notes:
        warnings.warn(note, stacklevel=3)
    for task, status in zip(job.spec.tasks, statuses, strict=True):
        left = f"The run is {status.state}: {status.finished:,} of {status.planned:,} episodes finished."
        for said in filter(None, (*status.warnings, status.message, left if status.state != "finished" else None)):
            warnings.warn(f"{task.name}: {said}" if len(plan.tasks) > 1 else said, stacklevel=3)
