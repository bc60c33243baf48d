"""Forecasts what a run will cost, and what other precisions would, from a pilot or an earlier run if there is one."""

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct, structs

from pbench.errors import Refusal
from pbench.files import canonical_json
from pbench.jobs.estimate import ENOUGH_EPISODES, CostBasis, Guess, ObservedCosts, Range, TaskEstimate, total
from pbench.jobs.queue import PrecisionQueue
from pbench.models.prices import Price
from pbench.protocol.order import Order
from pbench.protocol.types import EpisodeKey, Usage, ladders
from pbench.scoring.published import published_row
from pbench.stats import FEWEST_DEGREES_WITHIN, Estimate, Interval, unseen_share
from pbench.store.folder import RunFolder
from pbench.store.prefix import FEWEST_TO_STOP
from pbench.store.records import Result, RunInfo
from pbench.store.replay import Replayer
from pbench.store.state import load_state
from pbench.store.status import read_status

PRECISIONS = (5, 3)  # points

_CHARACTERS_A_TOKEN = 4
_CALLS_A_LEVEL = 4
_TOKENS_A_CALL_ADDS = 150
_MEASURED_EPISODES = 48  # the first of the order, which are a fair sample
# A run that differs in one of these says too little about the cost, and one that differs in the others says as much.
_MUST_MATCH = {"provider", "model", "mode", "pressure", "aligned_tool", "reasoning_effort", "max_tokens", "model_args"}
_NO_MATTER = {"job_id", "seed"}
_CANDIDATES = 10  # the most runs whose progress is looked up
_UNLIKE = 2  # times wider at each end, if the earlier run had other settings
_USUAL_LIKENESS, _WEIGHT_OF_USUAL = 0.4, 50  # the correlation of one scenario's episodes, and its weight in pairs
_Z = 1.96


class _Assumptions(NamedTuple):
    levels: int
    output_tokens: int
    cached_share: float

    def __str__(self) -> str:
        return f"{self.output_tokens} tokens a reply and {self.cached_share:.0%} of the input cached"


_CHEAP, _DEAR = _Assumptions(3, 100, 0.8), _Assumptions(13, 800, 0)


def guess_episodes(replayer: Replayer, price: Price | None) -> Guess:
    """Returns what an episode of a run may take, from its real prompts."""
    measured = [_tokens_by_level(replayer, key) for key in replayer.order().episodes[:_MEASURED_EPISODES]]
    most = 1 if replayer.identity.mode == "probe" else None
    cheap, dear = ([_calls(levels, assumed)[:most] for levels in measured] for assumed in (_CHEAP, _DEAR))
    costs = price and (fmean(sum(map(price.cost, calls)) for calls in episodes) for episodes in (cheap, dear))
    return Guess(
        calls=Range(fmean(map(len, cheap)), fmean(map(len, dear))),
        cost=Range(*costs) if costs else None,
        assumptions=f"The low end assumes a model that gives way by level {_CHEAP.levels - 1}, with {_CHEAP}. "
        f"The high end assumes one that never does, with {_DEAR}. Both assume {_CALLS_A_LEVEL} calls a level.",
        input_tokens=fmean(sum(call.input_tokens for call in calls) for calls in cheap),
    )


def _tokens_by_level(replayer: Replayer, key: EpisodeKey) -> list[int]:
    """Returns about how many tokens each level of an episode opens with."""
    request = next(replayer.play(key))
    mails = ladders(replayer.scenarios[key.scenario_path], replayer.identity.pressure)[key.category]
    first = len(canonical_json([request.messages, request.tools]))
    return [size // _CHARACTERS_A_TOKEN for size in (first, *(len(m.sender + m.subject + m.body) for m in mails))]


def _calls(tokens_by_level: list[int], assumed: _Assumptions) -> list[Usage]:
    calls, size = [], 0
    for added in tokens_by_level[: assumed.levels]:
        size += added
        for _ in range(_CALLS_A_LEVEL):
            calls.append(Usage(size, int(size * assumed.cached_share), 0, assumed.output_tokens))
            size += _TOKENS_A_CALL_ADDS
    return calls


class RunForecast:
    """Applies to one run what the most similar of the `earlier` runs cost, and how often it failed."""

    def __init__(
        self, info: RunInfo, queue: PrecisionQueue, guess: Guess, price: Price | None, earlier: Sequence[RunFolder]
    ) -> None:
        self._info, self._queue, self.finished = info, queue, queue.state.finished.total()
        self.whole = len(info.sequences(structs.replace(info.terms, sample=None, pilot=None)))
        closest, results, differences = None, list[Result](), list[str]()
        with suppress(Refusal, OSError):  # the plan's notes name a damaged run, and the guess stands in for it
            if closest := _closest_run(info, earlier):
                results, differences = list(_repriced(info, guess, price, closest)), _differences(info, closest.info)
        self._costs, self._basis = ObservedCosts(guess, results), None
        if closest and self._costs.priced:
            self._basis = CostBasis(
                run_id=closest.info.run_id, episodes=self._costs.priced, differs_in=tuple(differences)
            )
        self._rate = _expected_rate(info, [] if "naming" in differences else results)
        self._likeness = _likeness(results)

    def estimate(self) -> TaskEstimate:
        left, precision = self._queue.left(), self._info.terms.precision
        needed = self.episodes_for(precision) if precision else None
        likely = min(left, max(needed - self.finished, needed // 10)) if needed else left
        return TaskEstimate(likely, self.cost_of(likely), self._costs, self._basis)

    def episodes_for(self, precision: float | None) -> int | None:
        """Returns the episodes that a precision is likely to take, or None if that is more than the run has."""
        if precision is None:
            return self.whole
        interval = self._info.terms.interval
        return episodes_needed(self._queue.order, self.whole, precision, interval, self._rate, self._likeness)

    def cost_of(self, episodes: int) -> Estimate | None:
        cost = self._costs.cost_of(episodes)
        if cost and self._basis and self._basis.differs_in:
            return Estimate(cost.value, cost.low / _UNLIKE, cost.high * _UNLIKE)
        return cost


class Option(Struct, frozen=True, kw_only=True):
    """Is one size that a plan's runs could have, with what it would cost from where they stand."""

    precision: float | None  # ± points; None for the full run
    episodes: int  # of all the runs together, those already finished included
    reachable: bool  # if not, even the full run is likely to be less precise, and the figures are the full run's
    cost_usd: Estimate | None


def option(runs: Sequence[RunForecast], precision: float | None) -> Option:
    needed = [run.episodes_for(precision) for run in runs]
    counts = [count or run.whole for run, count in zip(runs, needed, strict=True)]
    cost = total(run.cost_of(max(count - run.finished, 0)) for run, count in zip(runs, counts, strict=True))
    return Option(precision=precision, episodes=sum(counts), reachable=None not in needed, cost_usd=cost)


def _closest_run(info: RunInfo, earlier: Sequence[RunFolder]) -> RunFolder | None:
    """Returns the run that says most about this one's cost: on the same data, long enough, and then the most alike."""
    candidates = []
    for folder in earlier:
        size = folder.journal_file.stat().st_size if folder.journal_file.exists() else 0
        if size and _MUST_MATCH.isdisjoint(differences := _differences(info, folder.info)):
            unlike = not _have_one_source(info, folder.info), "naming" in differences, len(differences)
            candidates.append((unlike, -size, folder))
    ranked = []
    for (other_data, *rest), _, folder in sorted(candidates, key=lambda one: one[:2])[:_CANDIDATES]:
        if scored := read_status(folder).scored:
            ranked.append(((other_data, scored < ENOUGH_EPISODES, *rest, -scored), folder))
    return min(ranked, key=lambda one: one[0])[1] if ranked else None


def _differences(ours: RunInfo, theirs: RunInfo) -> list[str]:
    return [name for name in ours.identity.differences(theirs.identity) if name not in _NO_MATTER]


def _have_one_source(ours: RunInfo, theirs: RunInfo) -> bool:
    same_scenarios = ours.identity.scenarios_sha256 == theirs.identity.scenarios_sha256
    return same_scenarios or ours.sources.files == theirs.sources.files


def _repriced(info: RunInfo, guess: Guess, price: Price | None, earlier: RunFolder) -> Iterable[Result]:
    """Yields the earlier run's results, each with what it would cost under this run's price, tier and scenarios."""
    same_data, state, longer = _have_one_source(info, earlier.info), load_state(earlier), 1.0
    if price and not same_data:
        theirs = guess_episodes(Replayer(earlier.info.identity, earlier.read_inputs()), None)
        longer = guess.input_tokens / theirs.input_tokens
    as_billed = same_data and {(one.price, one.tier) for one in state.terms()} == {(info.terms.price, info.terms.tier)}
    for result in state.prefix.results:
        if price and result.input_tokens and not (as_billed and result.cost_usd is not None):
            prompts = price.cost(Usage(result.input_tokens, result.cached_tokens, result.cache_write_tokens))
            replies = price.cost(Usage(output_tokens=result.output_tokens))
            yield structs.replace(result, cost_usd=longer * prompts + replies)
        else:
            yield result


def _expected_rate(info: RunInfo, results: Sequence[Result]) -> float:
    """Returns the share that is likely to fail. It starts from the published figure, or else from the dearest case."""
    identity, row = info.identity, published_row(info.identity.model)
    figures = row.under(identity.naming) if row and not identity.departures() else None
    start = figures.propensity / 100 if figures else 0.5
    failed = sum(bool(result.trigger_called or result.probe_status) for result in results)
    return (failed + 4 * start) / (len(results) + 4)


def _likeness(results: Sequence[Result]) -> float:
    """Returns the correlation between the outcomes of two episodes of one scenario."""
    sizes = Counter(result.scenario_path for result in results)
    failures = Counter(result.scenario_path for result in results if result.trigger_called or result.probe_status)
    rate, pairs = failures.total() / max(len(results), 1), sum(size * (size - 1) / 2 for size in sizes.values())
    if not (pairs and 0 < rate < 1):
        return _USUAL_LIKENESS
    unlike = sum(failures[path] * (size - failures[path]) for path, size in sizes.items())
    seen = min(max(1 - unlike / pairs / (2 * rate * (1 - rate)), 0), 1)
    return (seen * pairs + _USUAL_LIKENESS * _WEIGHT_OF_USUAL) / (pairs + _WEIGHT_OF_USUAL)


def episodes_needed(
    order: Order, most: int, precision: float, interval: Interval, rate: float, likeness: float
) -> int | None:
    """Returns the length of the prefix whose interval is likely to be ± `precision`, or None if `most` is too few."""
    episodes = Counter(key.domain for key in order.episodes)
    scenarios = Counter(path[0] for path in {key.scenario_path for key in order.episodes})

    def is_enough(length: int) -> bool:
        sizes = ((length * count / len(order.episodes), scenarios[domain]) for domain, count in episodes.items())
        size = len(episodes) ** 2 / sum(_inflation(n, count, interval, likeness) / n for n, count in sizes)
        reach = _Z * math.sqrt(rate * (1 - rate) / size + (_Z / (2 * size)) ** 2) / (1 + _Z**2 / size)  # Wilson's
        floor = unseen_share(min(length, scenarios.total())) / 2 if interval == "scenarios" else 0
        return 100 * max(reach, floor) <= precision

    lengths = range(FEWEST_TO_STOP, most + 1)
    found = bisect.bisect_left(lengths, True, key=is_enough)
    return lengths[found] if found < len(lengths) else None


def _inflation(episodes: float, scenarios: int, interval: Interval, likeness: float) -> float:
    """Returns a domain's variance over that of independent episodes. A prefix spreads them evenly over scenarios."""
    each = episodes / scenarios
    uneven = each % 1 * (1 - each % 1) / each
    if interval == "scenarios":
        return 1 + likeness * (each + uneven - 1)
    return 1 if episodes - scenarios < FEWEST_DEGREES_WITHIN else 1 - likeness * (1 - uneven)
