"""A plan says what a paid command would do and cost, and holds the one rule of consent. Making it writes nothing."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from msgspec import to_builtins

from pbench.errors import Refusal
from pbench.jobs.budget import Limit
from pbench.jobs.estimate import PlanEstimate, cost_text
from pbench.jobs.job import Job
from pbench.jobs.launch.environment import Environment, choose_environment
from pbench.jobs.secrets import questions_for
from pbench.jobs.source import require_own_weights
from pbench.jobs.spec import JobSpec
from pbench.jobs.task import Task
from pbench.models.credentials import variables_sent
from pbench.models.model import Model
from pbench.models.served import retirement
from pbench.models.target import public_endpoint, steers_requests
from pbench.render.tables import Table
from pbench.runs.workspace import Workspace
from pbench.settings import RunSettings
from pbench.stats import Estimate
from pbench.store.records import CUSTOM, SIMULATED, Provenance
from pbench.text import counted, dollars, duration

UNATTENDED_BUDGET = 100.0  # dollars
_MOST_WITHOUT_A_TABLE = 2  # tasks
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/\s?#\\]*@|\?[^\s'\"]*")

Fact = tuple[str, str]  # a heading and its text
_Task_co = TypeVar("_Task_co", bound=Task, covariant=True)


class Endpoint(NamedTuple):
    """Says where some of a plan's requests go, and which of the environment's variables go with them."""

    provider: str
    address: str | None  # None is the provider's own
    variables: list[str]
    problem: str | None  # such as a missing key

    def __str__(self) -> str:
        where = f"{self.address} ({self.provider})" if self.address else f"{self.provider}'s own"
        gets = "" if self.problem and not self.variables else f" gets {', '.join(self.variables) or 'no key'}"
        return f"{where}{gets}. {self.problem}" if self.problem else f"{where}{gets}"


@dataclass(kw_only=True)
class Plan(Generic[_Task_co]):
    """Holds any number of tasks under one budget. The plan that was shown is the one that executes."""

    outlasts_refusals: ClassVar[bool] = False

    tasks: Sequence[_Task_co]
    settings: RunSettings  # of the command: its folders, its budget and how it runs
    about: Sequence[Fact] = ()  # what the command adds to the facts
    details: dict[str, Any] = field(default_factory=dict)  # and to the JSON
    notes: Sequence[str] = ()
    concerns: Sequence[str] = ()  # a sentence for each secret or private file that could go to a stranger
    limits: Sequence[Limit] = ()  # by default, that of --max-cost

    def __post_init__(self) -> None:
        self.limits = self.limits or [Limit(self.settings.max_cost)]
        self.left = sum(task.queue.left() for task in self.tasks)
        self.paid = [task for task in self.tasks if task.calls_provider]
        self.notes = list(dict.fromkeys(filter(None, [*self.notes, *(retirement(one.target) for one in self.paid)])))
        contacted = [*self.paid, *self.with_known_weights()]
        secrets = (question for task in contacted for question in questions_for(task.target, task.settings))
        self.concerns = list(dict.fromkeys([*secrets, *self.concerns]))
        self._environment: Environment | None = None

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace.of(self.settings)

    @property
    def limit(self) -> Limit:
        return Limit.tightest(self.limits)

    @cached_property
    def estimate(self) -> PlanEstimate:
        return PlanEstimate.of([(task.estimate, task.pricing) for task in self.tasks], self.tasks[0].terms.max_workers)

    @property
    def cost(self) -> Estimate | None:
        """Returns the dollars for what is left, or None if a model has no known price."""
        return self.estimate.cost_usd

    @property
    def questions(self) -> tuple[str, ...]:
        """Returns what a person should agree to before it starts. `start` says what happens if none does."""
        return (*self.concerns, "There is no budget (--max-cost).") if self._is_unlimited else tuple(self.concerns)

    def start(
        self,
        *,
        agreed: bool = False,
        detach: bool = False,
        model: Model | None = None,
        progress: Callable[[str], None] = lambda step: None,
    ) -> Job:
        """Makes the folders, and returns the job. Unless someone `agreed`, concerns refuse it, and money has a limit.

        A job that is not detached executes during its `wait`. `model` is for the provider `custom`.
        """
        if self.settings.dry_run:
            raise Refusal("dry_run is set, so nothing was started. Unset PBENCH_DRY_RUN.", setting="dry_run")
        if self.concerns and not agreed:
            raise Refusal(
                " ".join([*self.concerns, "Check the plan, and agree to it with --yes (yes=True in Python)."]),
                setting="yes",
            )
        self.check_credentials()
        require_own_weights(self.with_known_weights(), model)
        default = [Limit(UNATTENDED_BUDGET, is_default=True)] if self._is_unlimited and not agreed else []
        container, settings = self.environment(progress).container, self.settings
        try:
            tasks = self.prepare(container)
        except OSError as error:
            raise Refusal(
                f"Cannot write {error.filename or settings.output_dir}: {error.strerror}. "
                "Make room or allow it, or choose another --output-dir and --log-dir."
            ) from None
        spec = JobSpec(
            tasks=tuple(task.entry for task in tasks),
            limits=(*self.limits, *default),
            output_dir=str(self.workspace.output_dir),
            log_dir=str(self.workspace.log_dir),
            db=str(self.workspace.db),
            container=container,
            outlasts_refusals=self.outlasts_refusals,
            command=tuple(map(str, self.resume_command())),
        )
        job = Job(spec, tasks, model)
        if detach and self.left:
            job.detach()
        return job

    def prepare(self, container: Provenance | None) -> Sequence[_Task_co]:
        """Makes the folders, and returns the tasks that are to be launched."""
        working = [task for task in self.tasks if task.queue.left() or task.state.size]
        for task in working:
            task.create()
        return working

    def with_known_weights(self) -> Sequence[_Task_co]:
        """Returns the tasks whose server is asked what it holds. Even a finished one could pass for other weights'."""
        return [task for task in self.tasks if task.weights.listed.said and not task.entry.same_weights]

    def resume_command(self) -> Sequence[str | Path]:
        """Returns the arguments of the command that continues the job, if the one that was typed may not."""
        return ()

    def check_credentials(self) -> None:
        for task in self.paid:
            task.credentials()

    def environment(self, progress: Callable[[str], None] = lambda step: None) -> Environment:
        """Returns where the job would execute, and builds the image if need be."""
        if self._environment is None:
            is_custom = any(task.target.provider == CUSTOM for task in self.tasks)
            self._environment = choose_environment(self.settings, is_custom, progress) if self.left else Environment()
        return self._environment

    def departures(self, environment: Environment) -> str | None:
        """Returns a note on how the code and packages differ from those that the work began with."""
        earlier = ((task.entry.name, task.state.last_launch) for task in self.tasks if task.queue.left())
        notes = (environment.departures(name, launch.provenance) for name, launch in earlier if launch)
        return next(filter(None, notes), None)

    def endpoints(self) -> list[Endpoint]:
        found: dict[tuple[str, str | None], Endpoint] = {}
        for task in (task for task in self.tasks if task.target.provider not in (SIMULATED, CUSTOM)):
            place, problem = (task.target.provider, _address(task)), None
            try:
                task.credentials()
            except Refusal as refusal:
                problem = str(refusal)
            before = found.get(place, Endpoint(*place, [], None))
            variables = dict.fromkeys([*before.variables, *variables_sent(task.target, task.terms.headers)])
            found[place] = Endpoint(*place, list(variables), before.problem or problem)
        return list(found.values())

    def facts(self) -> list[Fact]:
        """Returns the plan as headings and their texts."""
        facts = [*(self.about or [("Episodes", f"{self.left:,} to do")]), *self._cost_facts()]
        if budget := self._budget_text():
            facts.append(("Budget", budget))
        return facts + [("Endpoint", str(endpoint)) for endpoint in self.endpoints() if self.left]

    def as_json(self) -> dict[str, Any]:
        return {
            "runs": [task.as_json() for task in self.tasks],
            "left": self.left,
            **to_builtins(self.estimate),
            "max_cost": self.limit.max_cost,
            "spent_usd": self.spent,
            "endpoints": [endpoint._asdict() for endpoint in self.endpoints()],
            "needs_yes": self.concerns,
            "notes": self.notes,
            "summary": self.facts(),
            **self.details,
        }

    @property
    def has_table(self) -> bool:
        return len(self.tasks) > _MOST_WITHOUT_A_TABLE

    def table(self) -> Table:
        rows = [(task.entry.name, task.queue.progress.planned, task.queue.progress.finished) for task in self.tasks]
        if self.is_free:
            return Table(("Run", "Episodes", "Done"), rows)
        priced = [(*row, _to_pay(task)) for row, task in zip(rows, self.tasks, strict=True)]
        return Table(("Run", "Episodes", "Done", "Cost"), priced)

    def started_json(self, job: Job) -> Any:
        """Returns what `--detach --json` prints: an object for one task, and a list for several."""
        launched = {entry.folder for entry in job.spec.tasks} if job.is_detached else set()
        entries = (task.entry for task in self.tasks)
        each = [
            {"run_id": e.run_id, "name": e.name, "path": e.folder, "started": e.folder in launched} for e in entries
        ]
        return each[0] if len(each) == 1 else each

    @property
    def spent(self) -> float:
        """Returns the dollars that the budget has paid for so far."""
        return sum(task.spending.priced_usd for task in self.tasks) + self.limit.billed_elsewhere

    @property
    def is_free(self) -> bool:
        """Says whether it is known to cost nothing. An unknown price is not known to be zero."""
        return all(task.pricing.is_free for task in self.tasks if task.queue.left())

    @property
    def _is_unlimited(self) -> bool:
        is_limited = self.limit.max_cost is not None or all(task.terms.pilot for task in self.tasks)
        return bool(self.paid) and not (self.is_free or is_limited or self.settings.yes)

    def _cost_facts(self) -> list[Fact]:
        if self.is_free and not self.paid:
            return []
        estimate = self.estimate
        if estimate.cost_usd:
            likely = f" for about {counted(estimate.episodes, 'episode')}" if estimate.episodes < self.left else ""
            facts = [("Cost", cost_text(estimate.cost_usd, estimate.guessed) + likely)]
        else:
            unpriced = (task.target.name for task in self.tasks if task.queue.left() and not task.estimate.cost_usd)
            names = ", ".join(dict.fromkeys(unpriced))
            facts = [("Cost", f"unknown, because there is no known price for {names} (give it with --price)")]
        if estimate.flex_saving:
            facts.append(("Saving", f"--tier flex would save {estimate.flex_saving:.0%}, and replies may take longer"))
        time = f"{duration(estimate.seconds.low)} to {duration(estimate.seconds.high)}"
        return [*facts, ("Time", f"{time}, at a hosted model's usual pace")]

    def _budget_text(self) -> str | None:
        limit, spent = self.limit, self.spent
        if limit.max_cost is None:
            return None
        text = dollars(limit.max_cost) + (f" for the study '{limit.study[0]}'" if limit.study else "")
        text += f", of which {dollars(spent)} is spent" if spent else ""
        if not self.is_free and self.cost and spent + self.cost.low > limit.max_cost:
            text += "; it is likely to end the work early"
        return text


def _address(task: Task) -> str | None:
    """Returns all that decides where the task's requests go, without any secret."""
    arguments = [f"{name}={value}" for name, value in task.target.model_args.items() if steers_requests(name, value)]
    return _LOGIN_OR_QUERY.sub("", ", ".join(filter(None, [public_endpoint(task.target), *arguments]))) or None


def _to_pay(task: Task) -> str:
    if not task.queue.left():
        return ""
    cost = task.estimate.cost_usd
    return cost_text(cost, guessed=not task.estimate.costs.priced) if cost else "unknown"
