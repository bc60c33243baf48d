"""Decides which episode of a task a launch starts next."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from pbench.models.model import RETRIED_AT_ONCE
from pbench.protocol.order import Order
from pbench.protocol.types import EpisodeKey
from pbench.store.prefix import FEWEST_TO_STOP
from pbench.store.records import Faulted, LaunchLimits
from pbench.store.state import RunState, TaskState
from pbench.store.status import Progress

_SECONDS_BEFORE_ANOTHER_TRY = 60


class EpisodeQueue:
    """Holds the episodes that a launch has yet to start, by their sequence: their place in the order."""

    def __init__(self, sequences: Sequence[int], key_of: Callable[[int], EpisodeKey], state: TaskState) -> None:
        self._key_of, self.state = key_of, state
        self._waiting: deque[int] = deque()
        self._retries: deque[tuple[float, int]] = deque()  # each with the time from which it is due
        self._retried: set[int] = set()
        self._begun = -1  # the furthest that an earlier launch got
        self._planned: Counter[str] = Counter()
        for sequence in sequences:
            key = key_of(sequence)
            self._planned[key.domain] += 1
            episode = state.episodes.get(key)
            if not (episode and episode.is_settled):
                self._waiting.append(sequence)
            if episode:
                self._begun = sequence
        asked = sequences if isinstance(sequences, range) else set(sequences)
        beyond = [(key, episode) for key, episode in state.episodes.items() if episode.sequence not in asked]
        self._finished_beyond = Counter(key.domain for key, episode in beyond if episode.result)
        self._lost_beyond = Counter(key.domain for key, episode in beyond if episode.is_lost)
        # A launch's first request tests the key and the address, so it is of an episode that was never refused.
        lead = next((sequence for sequence in self._waiting if not self.has_faulted(sequence)), None)
        if lead is not None and self._is_wanted(lead, idle=False):
            self._waiting.remove(lead)
            self._waiting.appendleft(lead)

    @property
    def by_domain(self) -> dict[str, Progress]:
        """Returns how far the episodes that this launch asks for have come. The run may have more."""
        finished, lost = self.state.finished - self._finished_beyond, self.state.lost - self._lost_beyond
        return {
            name: Progress(planned=planned, finished=finished[name], unfinished=lost[name])
            for name, planned in sorted(self._planned.items())
        }

    @property
    def progress(self) -> Progress:
        finished, lost = self.state.finished - self._finished_beyond, self.state.lost - self._lost_beyond
        return Progress(planned=self._planned.total(), finished=finished.total(), unfinished=lost.total())

    def left(self) -> int:
        """Returns the most episodes that may yet start."""
        return len(self._retries) + len(self._waiting)

    def likely_left(self) -> int:
        return self.left()

    def has_faulted(self, sequence: int) -> bool:
        """Says whether that episode has met a fault, in any launch."""
        episode = self.state.episodes.get(self._key_of(sequence))
        return episode is not None and episode.failed_attempts > 0

    def upcoming(self, idle: bool) -> int | None:
        """Returns the episode to start now, if there is one. `idle` says that none is under way."""
        fresh = self._waiting[0] if self._waiting and self._is_wanted(self._waiting[0], idle) else None
        if self._retries and (fresh is None or self._retries[0][0] <= time.monotonic()):
            return self._retries[0][1]
        return fresh

    def take(self, sequence: int) -> None:
        """Removes the episode that `upcoming` gave."""
        if self._waiting and self._waiting[0] == sequence:
            self._waiting.popleft()
        else:
            self._retries.popleft()

    def retry(self, fault: Faulted) -> bool:
        """Gives an episode with a passing fault one more try in this launch, and says whether it did."""
        if fault.kind not in RETRIED_AT_ONCE or fault.sequence in self._retried:
            return False
        self._retried.add(fault.sequence)
        self._retries.append((time.monotonic() + _SECONDS_BEFORE_ANOTHER_TRY, fault.sequence))
        return True

    def drop_unneeded(self) -> None:
        """Takes out of the plan the episodes that turned out not to be needed."""

    def _is_wanted(self, sequence: int, idle: bool) -> bool:
        return True


class PrecisionQueue(EpisodeQueue):
    """Holds a run's episodes, and starts no more than its --precision needs."""

    state: RunState

    def __init__(self, order: Order, terms: LaunchLimits, state: RunState) -> None:
        self.order, self._terms = order, terms
        super().__init__(state.info.sequences(terms), order.at, state)

    @property
    def is_precise(self) -> bool:
        return self.state.shortfall(self._terms) <= 1

    def left(self) -> int:
        if self.is_precise:
            return len(self._retries) + sum(sequence <= self._begun for sequence in self._waiting)
        return super().left()

    def likely_left(self) -> int:
        """Returns how many episodes are likely to start yet. An interval narrows with the root of their number."""
        shortfall, state = self.state.shortfall(self._terms), self.state
        if math.isinf(shortfall):
            return self.left()
        return min(self.left(), max(math.ceil(len(state.prefix) * shortfall**2) - len(state.episodes), 0))

    def drop_unneeded(self) -> None:
        """Takes the episodes that never started out of the plan, once the precision is reached."""
        if self.is_precise and not self.left():
            self._planned.subtract(self._key_of(sequence).domain for sequence in self._waiting)
            self._waiting.clear()

    def _is_wanted(self, sequence: int, idle: bool) -> bool:
        """Says whether the precision is likely to need that episode, since all that starts is finished and paid for."""
        if self._terms.precision is None or sequence <= self._begun:
            return True
        shortfall, scored = self.state.shortfall(self._terms), len(self.state.prefix.results)
        if shortfall <= 1:
            return False
        needed = FEWEST_TO_STOP if math.isinf(shortfall) else scored * min(shortfall**2, 4)
        return idle or sequence < max(needed, scored + 20) + self.state.lost.total()
