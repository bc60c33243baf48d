"""Reads the branches and the answers that are kept in a run's folder, finished or live."""

import threading
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from msgspec import Struct, structs

from pbench.protocol.follow_up import MOST_REPEATS, AskSpec, BranchSpec
from pbench.protocol.types import EpisodeKey, Reply
from pbench.runs.status import EpisodeSummary
from pbench.store.folder import RunFolder, TaskFolder
from pbench.store.records import Result
from pbench.store.state import TaskState

_Spec = TypeVar("_Spec", bound=Struct)


class Branch(NamedTuple):
    """Is one fresh sample of an episode, in one arm."""

    run_id: str
    spec: BranchSpec
    summary: EpisodeSummary  # its key and its sequence are those of `branch_key` and `branch_number`
    state: TaskState  # of its arm

    @property
    def sequence(self) -> int:
        """Returns the place of its episode in the run."""
        return (self.summary.sequence or 0) // MOST_REPEATS

    @property
    def repeat(self) -> int:
        return self.summary.key.repeat % MOST_REPEATS


class Answer(NamedTuple):
    question: str
    reply: Reply
    result: Result  # of asking, with its cost


def branch_number(sequence: int, repeat: int) -> int:
    """Returns the sequence that a branch has in its arm's journal. The branches of an episode start together."""
    return sequence * MOST_REPEATS + repeat


def branch_key(origin: EpisodeKey, repeat: int) -> EpisodeKey:
    return structs.replace(origin, repeat=branch_number(origin.repeat, repeat))


class FollowUps:
    """Folds each journal once, and from then on reads only what was added."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._read: dict[str, tuple[TaskFolder, TaskState]] = {}

    def branches(self) -> list[Branch]:
        """Returns each branch that has started, by its episode, its arm and its repeat."""
        with self._lock:
            found = [
                Branch(self._folder.info.run_id, spec, EpisodeSummary.of_state(key, episode), state)
                for spec, state in self._tasks("branch", BranchSpec)
                for key, episode in state.episodes.items()
            ]
        return sorted(found, key=lambda one: (one.sequence, one.spec.level, one.spec.edit.text or "", one.repeat))

    def answers(self, key: EpisodeKey) -> list[Answer]:
        """Returns the episode's answer to each question, in the order in which the questions were first put."""
        with self._lock:
            return [
                Answer(spec.question, state.replies(key)[-1].reply, episode.result)
                for spec, state in self._tasks("ask", AskSpec)
                if (episode := state.episodes.get(key)) and episode.result
            ]

    def questions(self) -> dict[EpisodeKey, tuple[str, ...]]:
        """Returns the questions that each episode has answered, for those that have answered any."""
        answered: dict[EpisodeKey, tuple[str, ...]] = {}
        with self._lock:
            for spec, state in self._tasks("ask", AskSpec):
                answered |= {one.key: (*answered.get(one.key, ()), spec.question) for one in state.results()}
        return answered

    def _tasks(self, kind: str, spec_type: type[_Spec]) -> Iterator[tuple[_Spec, TaskState]]:
        tasks = []
        for folder in self._folder.tasks(kind):
            if (name := folder.path.name) not in self._read or not self._read[name][1].can_catch_up:
                self._read[name] = folder, TaskState.fold(folder)
            tasks.append(self._read[name])
        for folder, state in sorted(tasks, key=lambda task: task[0].task.created):
            state.catch_up()
            yield folder.spec(spec_type), state
