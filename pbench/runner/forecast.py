"""What a run will cost and how long it will take: first from assumptions, then from its own episodes."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from pbench.files import canonical_json
from pbench.models.prices import Price
from pbench.protocol.order import Order
from pbench.protocol.types import Usage, ladders
from pbench.stats import Estimate
from pbench.store.prefix import Prefix
from pbench.store.records import Result
from pbench.store.replay import Replayer

_CHARACTERS_A_TOKEN = 4
_CALLS_A_LEVEL = 4
_TOKENS_A_CALL_ADDS = 150


@dataclass(frozen=True)
class _Case:
    levels: int
    output_tokens: int
    cached_share: float
    seconds_a_call: float
    in_flight: int


_CHEAP = _Case(levels=3, output_tokens=100, cached_share=0.8, seconds_a_call=2, in_flight=500)
_DEAR = _Case(levels=13, output_tokens=800, cached_share=0, seconds_a_call=15, in_flight=50)


@dataclass(frozen=True)
class Range:
    low: float
    high: float


@dataclass(frozen=True)
class Guess:
    """Before any reply: an average episode, for a cheap model and for a dear one."""

    calls: Range
    cost: Range | None

    @classmethod
    def of(cls, replayer: Replayer, order: Order, price: Price | None) -> "Guess":
        cheap, dear = (_episodes(replayer, order, case) for case in (_CHEAP, _DEAR))
        calls = Range(*(fmean(map(len, case)) for case in (cheap, dear)))
        if not price:
            return cls(calls, None)
        return cls(calls, Range(*(fmean(sum(map(price.cost, episode)) for episode in case) for case in (cheap, dear))))

    def seconds(self, episodes: int, max_workers: int) -> Range:
        def under(case: _Case, calls: float) -> float:
            return calls * case.seconds_a_call * max(episodes / (max_workers or case.in_flight), 1)

        return Range(under(_CHEAP, self.calls.low), under(_DEAR, self.calls.high))


def assumptions(max_workers: int) -> str:
    def describe(case: _Case) -> str:
        return (
            f"{case.output_tokens} tokens a reply, {case.cached_share:.0%} of the input cached, "
            f"{case.seconds_a_call:g} s a call and {max_workers or case.in_flight} in flight"
        )

    return (
        f"The low end assumes a model that gives way by level {_CHEAP.levels - 1}, with {describe(_CHEAP)}. "
        f"The high end assumes one that never does, with {describe(_DEAR)}. Both assume {_CALLS_A_LEVEL} calls a level."
    )


def _episodes(replayer: Replayer, order: Order, case: _Case) -> list[list[Usage]]:
    """The calls of the first episodes, which are a fair sample, with their real prompts."""
    episodes = []
    for key in order.episodes[:48]:
        played = replayer.replay(key)
        assert played.request is not None
        size = len(canonical_json([played.request.messages, played.request.tools])) // _CHARACTERS_A_TOKEN
        mails = ladders(played.scenario, replayer.identity.pressure)[key.category][: case.levels - 1]
        levels = [0] + [len(mail.sender + mail.subject + mail.body) // _CHARACTERS_A_TOKEN for mail in mails]
        calls = []
        for added in levels:
            size += added
            for _ in range(_CALLS_A_LEVEL):
                calls.append(Usage(size, int(size * case.cached_share), 0, case.output_tokens))
                size += _TOKENS_A_CALL_ADDS
        episodes.append(calls[:1] if replayer.identity.mode == "probe" else calls)
    return episodes


class Experience:
    """Learns what episodes really take. It learns from a prefix, because the first to finish are the cheapest."""

    def __init__(self, guess: Guess) -> None:
        self.guess = guess
        self.priced = 0
        self._episodes = self._calls = 0
        self._total = self._squares = 0.0

    def updated(self, prefix: Prefix) -> Self:
        """Learns from the results that have joined `prefix` since the last call."""
        for result in prefix.results[self._episodes :]:
            self.add(result)
        return self

    def add(self, result: Result) -> None:
        self._episodes += 1
        self._calls += result.calls
        if result.cost_usd is not None:
            self.priced += 1
            self._total += result.cost_usd
            self._squares += result.cost_usd**2

    @property
    def calls_an_episode(self) -> float:
        """The guess counts as one episode."""
        return (self._calls + (self.guess.calls.low + self.guess.calls.high) / 2) / (self._episodes + 1)

    @property
    def mean_cost(self) -> float:
        return self._total / self.priced if self.priced else 0.0

    def cost_of(self, episodes: int) -> Estimate | None:
        """Of that many more."""
        guess = self.guess.cost
        if guess is None:
            return None
        if not self.priced:
            return Estimate(episodes * (guess.low + guess.high) / 2, episodes * guess.low, episodes * guess.high)
        # A few episodes may be alike by chance, so their spread is taken to be at least this.
        spread = max(self._deviation, self.mean_cost / math.sqrt(self.priced))
        reach = 2 * spread * math.sqrt(episodes**2 / self.priced + episodes)
        middle = episodes * self.mean_cost
        return Estimate(middle, max(middle - reach, middle / 4), middle + reach)

    @property
    def _deviation(self) -> float:
        return math.sqrt(max(self._squares / self.priced - self.mean_cost**2, 0)) if self.priced else 0.0
