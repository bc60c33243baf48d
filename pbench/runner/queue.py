"""What is left to do in a run, and how far it has come."""

import math
import time
from collections import defaultdict, deque

from pbench.models.model import RETRIED_AT_ONCE
from pbench.protocol.order import Order
from pbench.runner.forecast import Experience, Guess
from pbench.scoring.prefix import FEWEST_TO_STOP, Prefix
from pbench.store.records import Faulted, Result
from pbench.store.state import RunState
from pbench.store.status import Progress

_SECONDS_BEFORE_ANOTHER_TRY = 60


class EpisodeQueue:
    """Episodes are known here by their sequence: their place in the order."""

    def __init__(self, order: Order, sequences: range, precision: float | None, ledger: RunState, guess: Guess) -> None:
        self.order = order
        self.prefix = Prefix(sequences)
        self.experience = Experience(guess)
        self.by_domain: defaultdict[str, Progress] = defaultdict(Progress)
        self.faulted = {fault.sequence for fault in ledger.faults}  # in any launch
        self._precision = precision
        self._waiting: deque[int] = deque()
        self._set_aside: deque[tuple[float, int]] = deque()  # with the time from which to try it again
        self._tried_twice: set[int] = set()
        self._begun = -1  # the furthest that an earlier launch got
        for sequence in sequences:
            key = order.at(sequence)
            self.by_domain[key.domain].planned += 1
            trail = ledger.trails.get(key)
            if trail and trail.settled:
                self._settle(sequence, trail.result)
            else:
                self._waiting.append(sequence)
            if trail:
                self._begun = sequence
        self._lead_with_an_untroubled_episode()

    @property
    def progress(self) -> Progress:
        domains = self.by_domain.values()
        return Progress(
            planned=sum(domain.planned for domain in domains),
            finished=sum(domain.finished for domain in domains),
            unfinished=sum(domain.unfinished for domain in domains),
        )

    @property
    def is_precise(self) -> bool:
        return self._precision is not None and self.prefix.shortfall(self._precision) <= 1

    def left(self) -> int:
        """Not counting those under way. With a precision to reach, it is the most that there may be."""
        if self.is_precise:
            return len(self._set_aside) + sum(sequence <= self._begun for sequence in self._waiting)
        return len(self._set_aside) + len(self._waiting)

    def upcoming(self, idle: bool) -> int | None:
        """The episode to start now, if any. `idle` says that none is under way."""
        fresh = self._waiting[0] if self._waiting and self._is_wanted(self._waiting[0], idle) else None
        if self._set_aside and (fresh is None or self._set_aside[0][0] <= time.monotonic()):
            return self._set_aside[0][1]
        return fresh

    def start(self, sequence: int) -> None:
        """Of the one that `upcoming` gave."""
        if self._waiting and self._waiting[0] == sequence:
            self._waiting.popleft()
        else:
            self._set_aside.popleft()

    def finish(self, result: Result) -> None:
        self._settle(result.sequence, result)

    def fail(self, fault: Faulted) -> bool:
        """Whether it gets one more try in this launch. A passing fault does, so that it need not wait for a person."""
        self.faulted.add(fault.sequence)
        if fault.kind in RETRIED_AT_ONCE and fault.sequence not in self._tried_twice:
            self._tried_twice.add(fault.sequence)
            self._set_aside.append((time.monotonic() + _SECONDS_BEFORE_ANOTHER_TRY, fault.sequence))
            return True
        self._settle(fault.sequence, None)
        return False

    def drop_unneeded(self) -> None:
        """Once the precision is reached, episodes that never started are not missing."""
        if self.is_precise and not self.left():
            for sequence in self._waiting:
                self.by_domain[self.order.at(sequence).domain].planned -= 1
            self._waiting.clear()

    def _lead_with_an_untroubled_episode(self) -> None:
        """A launch's first request tests the key and the address, so it must not be one that was refused before."""
        lead = next((sequence for sequence in self._waiting if sequence not in self.faulted), None)
        if lead is not None and self._is_wanted(lead, idle=False):
            self._waiting.remove(lead)
            self._waiting.appendleft(lead)

    def _is_wanted(self, sequence: int, idle: bool) -> bool:
        """All that starts is finished and paid for, so start no more than the precision is likely to need."""
        if self._precision is None or sequence <= self._begun:
            return True
        shortfall, scored = self.prefix.shortfall(self._precision), self.prefix.finished
        if shortfall <= 1:
            return False
        needed = FEWEST_TO_STOP if math.isinf(shortfall) else scored * min(shortfall**2, 4)
        return idle or sequence < max(needed, scored + 20) + self.progress.unfinished

    def _settle(self, sequence: int, result: Result | None) -> None:
        domain = self.by_domain[self.order.at(sequence).domain]
        domain.finished += result is not None
        domain.unfinished += result is None
        for joined in self.prefix.settle(sequence, result):
            self.experience.add(joined)
