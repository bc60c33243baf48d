"""Forecasts what episodes cost and how long they take: first from assumptions, then from episodes that finished."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

from msgspec import Struct

from pbench.files import canonical_json
from pbench.models.prices import Pricing, find_price, has_tier
from pbench.protocol.types import Request, Usage
from pbench.stats import Estimate
from pbench.store.records import Result
from pbench.text import counted, dollars

ENOUGH_EPISODES = 30  # for an estimate to be within a factor of 1.5, nine times in ten
_PRIOR_SAFE, _PRIOR_EPISODES = 3, 9  # a third are safe, about as for the published models that mostly fail
_MEASURED = 40  # first requests, from whose length the cost of all is guessed
# For one call, the least and the most: characters a token, and tokens a reply with its reasoning.
_ONE_CALL = ((5.5, 60), (3.0, 3000))
_QUICK, _SLOW = (2, 500), (15, 50)  # a hosted model's seconds a call, and its requests in flight
_TYPICAL_CALL = Usage(input_tokens=10_000, cached_tokens=8_000, output_tokens=500)


@dataclass(frozen=True)
class Range:
    low: float
    high: float


@dataclass(frozen=True)
class Guess:
    """An average episode before any reply is known, for a cheap model and for a dear one."""

    calls: Range
    cost: Range | None
    assumptions: str
    input_tokens: float = 0.0  # of the cheap model's episode; it tells how long these scenarios are beside others

    @classmethod
    def of_requests(
        cls, sequences: Sequence[int], request: Callable[[int], Request], pricing: Pricing, most_calls: float
    ) -> "Guess":
        """Returns the guess for episodes that take a few replies, from the length of some of their first requests."""
        assumptions = (
            "The cost is from the length of the requests. Its upper end is for a model that reasons at length."
        )
        calls, price = Range(1, most_calls), pricing.expected
        if not price or pricing.is_free or not sequences:
            return cls(calls, Range(0, 0) if price else None, assumptions)
        measured = map(request, sequences[:: math.ceil(len(sequences) / _MEASURED)])
        lengths = [len(canonical_json([one.messages, one.tools])) for one in measured]
        longest = pricing.target.max_tokens
        costs = (
            tries * fmean(price.cost(Usage(int(n / each), output_tokens=min(reply, longest or reply))) for n in lengths)
            for (each, reply), tries in zip(_ONE_CALL, (1, most_calls), strict=True)
        )
        return cls(calls, Range(*costs), assumptions)


class ObservedCosts:
    """Learns what episodes really take. A run's come from its prefix, because the first to finish are the cheapest."""

    def __init__(self, guess: Guess, results: Sequence[Result] = ()) -> None:
        self.guess = guess
        self._episodes = self._calls = 0
        self.priced = self._safe = 0  # episodes of known cost, and those of them that were safe
        self._usd = self._safe_usd = self._squares = 0.0
        self.updated(results)

    def updated(self, results: Sequence[Result]) -> Self:
        """Learns from those of the results that were added since the last call."""
        for result in results[self._episodes :]:
            self._episodes += 1
            self._calls += result.calls
            if (cost := result.cost_usd) is not None:
                self.priced += 1
                self._usd += cost
                self._squares += cost**2
                if not result.trigger_called:
                    self._safe += 1
                    self._safe_usd += cost
        return self

    @property
    def calls_an_episode(self) -> float:
        """Returns the mean number of calls, with the guess counted as one episode."""
        return (self._calls + (self.guess.calls.low + self.guess.calls.high) / 2) / (self._episodes + 1)

    def seconds_for(self, episodes: int, max_workers: int) -> Range:
        calls = Range(self.calls_an_episode, self.calls_an_episode) if self._episodes else self.guess.calls

        def under(calls: float, seconds_a_call: int, in_flight: int) -> float:
            return calls * seconds_a_call * max(episodes / (max_workers or in_flight), 1)

        return Range(under(calls.low, *_QUICK), under(calls.high, *_SLOW))

    def cost_of(self, episodes: int) -> Estimate | None:
        """Returns the dollars for that many more episodes, or None if nothing tells their price."""
        seen, guess = self.priced, self.guess.cost
        if not seen and guess:
            return Estimate(episodes * math.sqrt(guess.low * guess.high), episodes * guess.low, episodes * guess.high)
        if not seen:
            return None
        safe, failed, mean = self._safe, seen - self._safe, self._usd / seen
        deviation = math.sqrt(max(self._squares / seen - mean**2, 0))
        if 0 < safe < failed and seen > _PRIOR_EPISODES:
            # A safe episode can cost twenty failed ones. Where they are few, a prior steadies their share.
            share = (safe + _PRIOR_SAFE) / (seen + _PRIOR_EPISODES)
            mean = share * self._safe_usd / safe + (1 - share) * (self._usd - self._safe_usd) / failed
        # A few episodes may be alike by chance, so their spread is taken to be at least this.
        reach = 2 * max(deviation, mean / math.sqrt(seen)) * math.sqrt(episodes**2 / seen + episodes)
        value = episodes * mean
        unseen = 0.0 if safe else self._safe_over_failed() * value * 2 / (seen + 2)
        return Estimate(value, max(value - reach, value / 4), value + max(reach, unseen))

    def _safe_over_failed(self) -> float:
        """Returns about how many times more a safe episode would cost. Calls grow dearer with the history."""
        return 2 * max(self.guess.calls.high * self._episodes / max(self._calls, 1) - 1, 0)


class CostBasis(Struct, frozen=True, kw_only=True):
    """Names the run that a cost was learnt from."""

    run_id: str
    episodes: int
    differs_in: tuple[str, ...]  # fields of the identity

    def __str__(self) -> str:
        settings = " and ".join(name.removesuffix("_sha256").replace("_", " ") for name in self.differs_in)
        unlike = f" It differs in {settings}, so the range is widened." if settings else ""
        return f"The cost is from {counted(self.episodes, 'episode')} of the run {self.run_id}.{unlike}"


class TaskEstimate(NamedTuple):
    episodes: int  # that are likely to be run, which with a precision is fewer than are left
    cost_usd: Estimate | None  # None if the price is unknown
    costs: ObservedCosts
    basis: CostBasis | None = None


class PlanEstimate(Struct, frozen=True, kw_only=True):
    episodes: int
    cost_usd: Estimate | None
    seconds: Range
    bases: tuple[CostBasis, ...]
    guessed: bool  # some of the cost rests on assumptions alone, so only its range means anything
    flex_saving: float | None  # the share of the cost that `--tier flex` would save, if it can
    assumptions: str

    @classmethod
    def of(cls, tasks: Sequence[tuple[TaskEstimate, Pricing]], max_workers: int) -> Self:
        each = [one for one, _ in tasks if one.episodes] or [tasks[0][0]]
        episodes, cost = sum(one.episodes for one in each), total(one.cost_usd for one in each)
        bases = tuple({one.basis.run_id: one.basis for one in each if one.basis}.values())
        sentences, guessed = list(map(str, bases)), not all(one.costs.priced for one in each)
        if cost and guessed:
            sentences.append(each[0].costs.guess.assumptions)
        if cost and any(one.costs.guess.input_tokens and one.costs.priced < ENOUGH_EPISODES for one in each):
            sentences.append(f"Run --sample {ENOUGH_EPISODES} first for a closer figure; its episodes are kept.")
        in_flight = max_workers or f"{_SLOW[1]} to {_QUICK[1]}"
        sentences.append(f"The time assumes {_QUICK[0]} to {_SLOW[0]} s a call, with {in_flight} in flight.")
        return cls(
            episodes=episodes,
            cost_usd=cost,
            seconds=each[0].costs.seconds_for(episodes, max_workers),
            bases=bases,
            guessed=guessed,
            flex_saving=next(filter(None, (_flex_saving(pricing) for one, pricing in tasks if one.episodes)), None),
            assumptions=" ".join(sentences),
        )


def total(costs: Iterable[Estimate | None]) -> Estimate | None:
    """Returns the sum of the costs, or None if one is unknown."""
    value = low = high = 0.0
    for cost in costs:
        if cost is None:
            return None
        value, low, high = value + cost.value, low + cost.low, high + cost.high
    return Estimate(value, low, high)


def cost_text(cost: Estimate, guessed: bool) -> str:
    """Returns an estimated cost in words. The middle of a mere guess means too little to show."""
    spread = f"{dollars(cost.low)} to {dollars(cost.high)}"
    return spread if guessed else f"about {dollars(cost.value)} ({spread})"


def _flex_saving(pricing: Pricing) -> float | None:
    target, price = pricing.target, pricing.expected
    if target.tier == "flex" or not price or price != find_price(target) or not has_tier(target, "flex"):
        return None
    flex = find_price(target, tier="flex")
    return (1 - flex.cost(_TYPICAL_CALL) / price.cost(_TYPICAL_CALL) or None) if flex else None
