"""Folds a journal into how its run stands."""

import os
from array import array
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pbench.files import whole_lines
from pbench.models.prices import Price
from pbench.protocol.types import EpisodeKey, Usage
from pbench.store.journal import read_event, read_replies
from pbench.store.records import Ended, Event, Faulted, Launched, Replied, Result, Started, Terms


@dataclass(slots=True)
class Spending:
    calls: int = 0
    unpriced_calls: int = 0
    priced_usd: float = 0.0
    usage: Usage = field(default_factory=Usage)
    _priceable_calls: int = 0  # of the unpriced, those whose tokens are known
    _priceable_usage: Usage = field(default_factory=Usage)

    @property
    def cost_usd(self) -> float | None:
        """Unknown is not zero."""
        return None if self.unpriced_calls else self.priced_usd

    @property
    def likely_usd(self) -> float | None:
        """With each call of unknown cost taken for an average one."""
        priced = self.calls - self.unpriced_calls
        return self.priced_usd * self.calls / priced if priced else self.cost_usd

    def add(self, event: Replied) -> None:
        self.calls += 1
        self.unpriced_calls += event.cost_usd is None
        self.priced_usd += event.cost_usd or 0.0
        if event.reply.usage:
            self.usage += event.reply.usage
            if event.cost_usd is None:
                self._priceable_calls += 1
                self._priceable_usage += event.reply.usage

    def price_earlier_calls(self, price: Price) -> None:
        """Those made when no price was known, so that a budget can count them."""
        self.priced_usd += price.flat.cost(self._priceable_usage)
        self.unpriced_calls -= self._priceable_calls
        self._priceable_calls, self._priceable_usage = 0, Usage()


@dataclass(slots=True)
class EpisodeState:
    """One episode's way through the journal."""

    sequence: int
    offsets: "array[int]" = field(default_factory=lambda: array("q"))  # of its replies
    result: Result | None = None
    fault: Faulted | None = None  # what ended its last attempt

    @property
    def settled(self) -> bool:
        """Finished, or never to be."""
        return self.result is not None or (self.fault is not None and self.fault.final)


class RunState:
    """Safe on a live run. Replies stay on disk until asked for."""

    def __init__(self, journal: Path | None) -> None:
        """With None, that of a run that has yet to be made."""
        self.journal = journal or Path(os.devnull)
        self.size = 0  # of the whole lines read
        self.launches: list[Launched] = []
        self.trails: dict[EpisodeKey, EpisodeState] = {}
        self.faults: list[Faulted] = []
        self.spending = Spending()
        self.served_models: Counter[str] = Counter()
        self.damage: list[str] = []  # a sentence for each line that could not be used
        self.mended: list[str] = []  # those from before the last launch, which asked again for what they held
        self._lines = 0
        self.catch_up()

    def catch_up(self) -> None:
        """Read what has been added since."""
        for offset, line in whole_lines(self.journal, self.size):
            self.size = offset + len(line)
            self._lines += 1
            try:
                problem = self._apply(read_event(line), offset) if line.strip() else None
            except (ValueError, RecursionError) as error:
                problem = f"is damaged ({error})"
            if problem:
                self.damage.append(f"line {self._lines} of {self.journal.name} {problem}")

    def terms(self) -> list[Terms]:
        return [launch.terms for launch in self.launches]

    def results(self) -> list[Result]:
        return [trail.result for trail in self.trails.values() if trail.result]

    def replies(self, key: EpisodeKey) -> list[Replied]:
        trail = self.trails.get(key)
        return read_replies(self.journal, trail.offsets) if trail else []

    def _apply(self, event: Event, offset: int) -> str | None:
        """An episode with a damaged line counts as open from there on, so resuming mends it."""
        if isinstance(event, Launched):
            self.launches.append(event)
            self.mended, self.damage = self.mended + self.damage, []
            return None
        # The place is -1 until an event gives it, which matters only if `started` is the damaged line.
        trail = self.trails.get(event.episode) or self.trails.setdefault(event.episode, EpisodeState(-1))
        if trail.result:
            return "is about an episode that had already ended"
        match event:
            case Started():
                trail.sequence, trail.fault = event.sequence, None
            case Replied():
                self.spending.add(event)
                if event.position != len(trail.offsets):
                    return f"is reply {event.position} of an episode that has had {len(trail.offsets)}"
                trail.offsets.append(offset)
                if event.reply.served_model:
                    self.served_models[event.reply.served_model] += 1
            case Faulted():
                trail.sequence, trail.fault = event.sequence, event
                self.faults.append(event)
            case Ended():
                if event.result.calls != len(trail.offsets):
                    return f"ends an episode that has had {len(trail.offsets)} of its {event.result.calls} replies"
                trail.sequence, trail.result = event.result.sequence, event.result
        return None
