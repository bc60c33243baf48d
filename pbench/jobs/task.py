"""A task is all that a paid feature writes: which episodes it has, how one is played, and what comes of it.

The journal, resuming, the budget, `--detach`, `stop` and the container are the same for every task.
"""

import hashlib
import importlib.util
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import msgspec
from msgspec import Struct

from pbench.config import shown
from pbench.errors import Refusal
from pbench.files import canonical_json
from pbench.jobs.alerts import Alerts
from pbench.jobs.estimate import Guess, ObservedCosts, TaskEstimate
from pbench.jobs.queue import EpisodeQueue
from pbench.models.credentials import Credentials, find_credentials
from pbench.models.model import Model
from pbench.models.target import check_recordable, public_endpoint
from pbench.protocol.types import EpisodeKey, Play
from pbench.runs.run import Run
from pbench.runs.workspace import Workspace
from pbench.settings import RunSettings, check_terms, pricing_of, target_of
from pbench.store.folder import RunFolder, TaskFolder, already_running, is_locked
from pbench.store.records import CUSTOM, SIMULATED, Ended, Faulted, Identity, LaunchLimits, Result, TaskInfo, now
from pbench.store.replay import Conversation
from pbench.store.state import Spending, TaskState
from pbench.store.status import Status
from pbench.store.weights import Weights
from pbench.store.withhold import withheld, withheld_identity

WAYS_ON = (
    "Serve the first weights again, or make a run of the others under another --label. "
    "If they are the same, or are meant to vary, add --same-weights."
)

_Spec = TypeVar("_Spec", bound=Struct)


class TaskEntry(Struct, frozen=True, kw_only=True):
    """Says what one launch asks of a task. With the task's folder, it is enough to open the task in any process."""

    kind: str
    folder: str
    name: str
    identity: Identity  # of the model that is asked
    terms: LaunchLimits
    api_base: str | None  # may hold a secret, so an entry is never written to a file
    sequences: tuple[int, ...] = ()  # the episodes that were chosen, where the terms do not say
    run_id: str | None = None  # of the run that it is, or that it works on
    log_folder: str | None = None
    is_new: bool = False  # this command made the folder
    same_weights: bool = False
    weights: Weights = msgspec.field(default_factory=Weights)  # those of the study's other runs of its checkpoint

    @property
    def faults_file(self) -> Path:
        """Returns the file that has the messages of the task's faults. Only a run keeps them apart."""
        path = Path(self.folder)
        return RunFolder(path).failures_file if self.log_folder else TaskFolder(path).journal_file


class Task(ABC):
    """Has episodes, each of which is one conversation with a model. Its module in `pbench.tasks` is named `kind`."""

    kind: ClassVar[str]
    most_calls = 1.5  # that an episode is likely to take, for a guess at its cost
    levels = 1  # the most that an episode has, from which the budget tells what one may yet cost
    settings: RunSettings  # that it was planned with; one that was opened from its entry has none

    def __init__(self, entry: TaskEntry) -> None:
        self.entry, self.identity, self.terms = entry, entry.identity, entry.terms
        self.target = target_of(entry.identity, entry.api_base, entry.terms)
        self.pricing = pricing_of(self.target, entry.terms)
        self.alerts = Alerts(entry.faults_file.name)

    @classmethod
    @abstractmethod
    def open_all(cls, entries: Sequence[TaskEntry]) -> Iterable[Self]:
        """Returns the tasks of these entries, whose folders exist. They share what they read."""

    @abstractmethod
    def sequences(self) -> Sequence[int]:
        """Returns the numbers of the episodes that this launch asks for, in the order in which they start."""

    @abstractmethod
    def key(self, sequence: int) -> EpisodeKey: ...

    @abstractmethod
    def play(self, key: EpisodeKey) -> Play:
        """Yields each request of an episode, and is sent its reply. The same replies must lead to the same requests."""

    def row(self, played: Conversation) -> Struct | dict[str, str] | None:
        """Returns what the journal keeps of a finished episode, besides its replies, tokens and cost."""
        return None

    def simulated_model(self) -> Model:
        raise Refusal(f"The simulated model cannot {self.kind}. Name a real one.")

    @property
    def weights(self) -> Weights:
        """Returns the weights that its replies must come from. Others are refused at the start, and halt it later."""
        return self.state.weights if self.state.weights.said else self.entry.weights

    def create(self) -> None:  # noqa: B027
        """Makes the task's folder if it has none, and notes that in `entry`."""

    def save(self, played: Conversation, event: Ended | Faulted) -> None:  # noqa: B027
        """Writes what follows from an event that the journal already has."""

    def repair(self) -> None:  # noqa: B027
        """Writes whatever `save` should have, had an earlier launch not been killed."""

    @property
    def folder(self) -> TaskFolder:
        return TaskFolder(Path(self.entry.folder))

    def read_state(self) -> TaskState:
        return TaskState.fold(self.folder)

    @cached_property
    def state(self) -> TaskState:
        return self.read_state()

    @cached_property
    def queue(self) -> EpisodeQueue:
        return EpisodeQueue(self.sequences(), self.key, self.state)

    def reload(self) -> None:
        """Reads the journal again, which another process may have added to since the plan was made."""
        self.state = self.read_state()
        vars(self).pop("queue", None)

    def begin(self, key: EpisodeKey) -> Conversation:
        """Returns the episode as far as the journal has it."""
        return Conversation(key, self.play(key), self.state.replies(key))

    def result(self, played: Conversation, sequence: int) -> Result:
        return played.result(self.identity, sequence, now(), os.getpid(), self.state.episodes[played.key].discarded)

    @property
    def spending(self) -> Spending:
        return self.state.spending.priced_at(self.pricing.expected)

    @property
    def calls_provider(self) -> bool:
        return self.target.provider not in (SIMULATED, CUSTOM) and self.queue.left() > 0

    def credentials(self) -> Credentials | None:
        """Returns the credentials if any request will need them, and refuses if they are missing."""
        return find_credentials(self.target, self.terms.headers) if self.calls_provider else None

    def other_weights(self, served: dict[str, Any] | None) -> str | None:
        """Returns why the task cannot go on, if `served` tells of other weights than its own."""
        change = None if self.entry.same_weights else self.weights.change_to(Weights.of(served))
        return change and f"{self.entry.name} began on another checkpoint: {change}. {WAYS_ON}"

    def require_free(self) -> None:
        """Refuses a task that is running, or whose replies came from another address, unless the user named it."""
        settings = self.settings
        is_meant = settings.resume or settings.timestamp or settings.same_weights
        if not is_meant and (moved := self.state.moved_to(public_endpoint(self.target))):
            raise Refusal(
                f"{shown(self.folder.path)} has these settings, but {moved}. "
                "If the model is the same, add --same-weights. If not, tell them apart with --label."
            )
        if self.entry.folder and is_locked(self.folder) and not settings.dry_run:
            raise already_running(self.folder)

    @cached_property
    def guess(self) -> Guess:
        return Guess.of_requests(
            self.sequences(), lambda one: next(self.play(self.key(one))), self.pricing, self.most_calls
        )

    @property
    def costs(self) -> ObservedCosts:
        return ObservedCosts(self.guess, self.state.results())

    @cached_property
    def estimate(self) -> TaskEstimate:
        return TaskEstimate(self.queue.left(), self.costs.cost_of(self.queue.left()), self.costs)

    def as_json(self) -> dict[str, Any]:
        """Returns the task's part of a dry run."""
        return {
            "run_id": self.entry.run_id,
            "name": self.entry.name,
            "continues": self.entry.folder if self.state.size else None,
            "planned": self.queue.progress.planned,
            "left": self.queue.left(),
            "cost_usd": msgspec.to_builtins(self.estimate.cost_usd),
        }

    def whole_status(self, asked: Status) -> Status:
        """Returns how the whole task stands, given how the episodes that this launch asks for do."""
        return asked

    def final_status(self, asked: Status, before: Status, is_broken: bool) -> Status:
        """Returns the status to save when a launch ends, and may amend `asked`. `before` is the one that it found."""
        return asked


def open_tasks(entries: Sequence[TaskEntry]) -> list[Task]:
    """Returns the tasks of a job, which are all of one kind."""
    return list(task_class(entries[0].kind).open_all(entries)) if entries else []


def task_class(kind: str) -> type[Task]:
    if kind.isidentifier() and importlib.util.find_spec(name := f"pbench.tasks.{kind}"):
        for one in vars(importlib.import_module(name)).values():
            if isinstance(one, type) and issubclass(one, Task) and vars(one).get("kind") == kind:
                return one
    raise Refusal(f"The task '{kind}' is from a newer pbench. Upgrade to open it.")


class TaskOnRun(Task, Generic[_Spec]):
    """Works on episodes of a run, and lives in that run's folder. It never changes the run's score."""

    spec_type: type[_Spec]  # plain data; commands with an equal one continue one task
    replays = True  # `verify` plays it again from its journal

    def __init__(self, entry: TaskEntry, spec: _Spec, run: Run) -> None:
        super().__init__(entry)
        self.spec, self.run = spec, run

    @classmethod
    def plan(cls, run: Run, spec: _Spec, settings: RunSettings, sequences: Iterable[int]) -> Self:
        """Returns the task for these episodes of the run, which asks the model of `settings`, or refuses it."""
        run.require_changeable()
        name = f"{cls.kind}-{hashlib.sha256(canonical_json(spec)).hexdigest()[:12]}"
        if (folder := TaskFolder(run.folder.tasks_folder / name)).task_file.exists():
            spec = folder.spec(cls.spec_type)  # an equal one may be in another order
        entry = TaskEntry(
            kind=cls.kind,
            folder=str(folder.path),
            name=cls.name_of(run, spec),
            run_id=run.run_id,
            identity=cls.model_asked(run, settings),
            terms=settings.terms(),
            api_base=settings.api_base,
            sequences=tuple(sequences),
            same_weights=settings.same_weights,
        )
        task = cls(entry, spec, run)
        task.settings = settings
        check_terms(task.target, task.terms)
        check_recordable(task.target.model_args)
        task.require_free()
        return task

    @classmethod
    def name_of(cls, run: Run, spec: _Spec) -> str:
        return run.name

    @classmethod
    def exported_spec(cls, spec: dict[str, Any]) -> dict[str, Any]:
        return dict(withheld(spec))

    @classmethod
    def model_asked(cls, run: Run, settings: RunSettings) -> Identity:
        return settings.model_identity()

    @classmethod
    def open_all(cls, entries: Sequence[TaskEntry]) -> Iterable[Self]:
        open_run = cache(Workspace().open)
        for entry in entries:
            folder = TaskFolder(Path(entry.folder))
            yield cls(entry, folder.spec(cls.spec_type), open_run(folder.run.path))

    def read_state(self) -> TaskState:
        """Refuses another model's work, which a spec that leaves out the model would lead to."""
        state = super().read_state()
        earlier = state.launches[-1].identity if state.launches and (state.spending.calls or state.faults) else None
        if earlier and _model_of(earlier) != _model_of(self.identity):
            raise Refusal(
                f"{shown(self.folder.path)} holds the work of {earlier.title}, so another model, label or parameter "
                f"cannot continue it. The spec of the task '{self.kind}' must tell them apart."
            )
        return state

    def sequences(self) -> Sequence[int]:
        return self.entry.sequences

    def key(self, sequence: int) -> EpisodeKey:
        return self.run.summary(sequence).key

    def create(self) -> None:
        info = TaskInfo(kind=self.kind, created=now(), spec=msgspec.to_builtins(self.spec))
        self.entry = msgspec.structs.replace(self.entry, is_new=self.folder.create_task(info))


def _model_of(identity: Identity) -> tuple[str, str | None, dict[str, Any]] | None:
    """Returns what tells models apart, in an export too. The provider is only a way to one, and stand-ins are alike."""
    public = withheld_identity(identity)
    return None if identity.simulated else (public.model, public.label or None, public.parameters())


def task_on_run(kind: str) -> type[TaskOnRun[Any]]:
    if not issubclass(found := task_class(kind), TaskOnRun):
        raise Refusal(f"A task of the kind '{kind}' has no place in a run's folder.")
    return found
