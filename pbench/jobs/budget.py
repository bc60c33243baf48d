"""Keeps a command within `--max-cost`, and spends the money on episodes that can finish.

Two rules decide whether a request may be sent. The cap holds because each request in flight is reserved at the most
that it may cost. Episodes finish because the money goes to the earliest of them, as far as it is likely to reach.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import attrgetter

from msgspec import Struct, structs

from pbench.files import canonical_json
from pbench.models.model import Halt
from pbench.models.prices import Price
from pbench.protocol.types import Request, Usage
from pbench.store.records import Replied
from pbench.store.state import Spending
from pbench.store.status import Status
from pbench.text import dollars

_RESERVED_REPLY = 32_000  # tokens
_BYTES_A_TOKEN = 3  # few, so that a prompt is not taken for shorter than it is
_USUAL_RATES = Price(input=1, cached=0.1, output=10, cache_write=1.25)  # in proportion, where only bills are known
_USUAL_CALLS_A_LEVEL = 4
_RECENT_CALLS = 20  # over which the cost of a call is averaged
_RESERVED_FOR_THE_UNSEEN = 4  # long replies, for the levels that no episode has reached yet
_MARGIN = 1.25  # on what the open episodes are likely to need, before one more starts


class Limit(Struct, frozen=True):
    """Is a cap on what a job may spend, together with other work that the same cap pays for."""

    max_cost: float | None = None
    spent_elsewhere: float = 0.0  # dollars, with an allowance for requests of unknown cost
    billed_elsewhere: float = 0.0  # the same without that allowance
    study: tuple[str, int] | None = None  # the key of the one whose budget it is
    is_default: bool = False  # nobody set it, so it lets a model of unknown price through

    def adding(self, elsewhere: Sequence[Spending]) -> "Limit":
        """Returns the limit with more work that it has paid for."""
        spent = self.spent_elsewhere + sum(one.likely_usd or one.priced_usd for one in elsewhere)
        billed = self.billed_elsewhere + sum(one.priced_usd for one in elsewhere)
        return structs.replace(self, spent_elsewhere=spent, billed_elsewhere=billed)

    @staticmethod
    def tightest(limits: Iterable["Limit"]) -> "Limit":
        return min(limits, key=lambda limit: (limit.max_cost or math.inf) - limit.spent_elsewhere)

    @property
    def elsewhere(self) -> Status:
        """Returns the other work as if it were one more task."""
        is_known = self.spent_elsewhere <= self.billed_elsewhere
        return Status(cost_usd=self.billed_elsewhere, unknown_cost=0 if is_known else 1, max_cost=self.max_cost)

    @property
    def remedy(self) -> str:
        if self.is_default:
            return "That is the limit when nobody has agreed to more. Give --max-cost or --yes to go on."
        return f"Raise --max-cost{' of `pbench study`' if self.study else ''} to go on."


@dataclass
class _Level:
    calls: int = 0
    cost_a_call: float = 0.0
    passed: int = 0  # episodes that went on to the next level
    ended: int = 0  # episodes that ended here


class Account:
    """Tells the budget what one task has spent, and learns what its requests and episodes cost."""

    def __init__(
        self, spending: Callable[[], Spending], price: Price | None, max_tokens: int | None, levels: int = 13
    ) -> None:
        self.spending, self._most_levels = spending, levels
        self._price, self._max_tokens = price or _USUAL_RATES, max_tokens or math.inf
        self._markup = 1.0 if price else 0.0  # the most that a bill has been, as a multiple of the price
        self._dearest = 0.0
        self._levels: defaultdict[int, _Level] = defaultdict(_Level)
        self._finished_usd = 0.0

    def learn_from_earlier(self, replies: Sequence[Replied], finished: bool) -> None:
        """Learns from an episode of an earlier launch."""
        for event, following in zip(replies, [*replies[1:], None], strict=False):
            self.learn(event.level, event.cost_usd, event.reply.usage, following.level if following else None)
        if finished and replies:
            self.learn_ending(replies[-1].level, sum(event.cost_usd or 0 for event in replies))

    def learn(self, level: int, cost: float | None, usage: Usage | None, next_level: int | None = None) -> None:
        """Learns from one reply at `level`, after which its episode went on at `next_level`."""
        self.__dict__.pop("needs", None)
        seen = self._levels[level]
        seen.passed += next_level is not None and next_level > level
        if cost is not None:
            seen.calls += 1
            seen.cost_a_call += (cost - seen.cost_a_call) / min(seen.calls, _RECENT_CALLS)
            self._dearest = max(self._dearest, cost)
            if usage and (listed := self._price.cost(usage)):
                self._markup = max(self._markup, cost / listed)

    def learn_ending(self, level: int, cost: float) -> None:
        """Learns from an episode that finished at `level`."""
        self._levels[level].ended += 1
        self._finished_usd += cost
        self.__dict__.pop("needs", None)

    @property
    def is_unpriced(self) -> bool:
        """Says whether replies have come, and neither a price nor a bill tells what they cost."""
        return not self._markup and self.spending().likely_usd is None

    @property
    def mean_episode(self) -> float:
        """Returns the mean cost of the finished episodes, or 0 if there are none."""
        return self._finished_usd / max(sum(level.ended for level in self._levels.values()), 1)

    def most_for(self, prompt_tokens: int) -> float:
        """Returns the dollars to reserve for a request: an uncached prompt and a very long reply."""
        spending = self.spending()
        if not (self._markup or spending.calls):
            return math.inf  # no price is known before the first bill
        reply = int(min(max(_RESERVED_REPLY, 2 * spending.longest_reply), self._max_tokens))
        written = prompt_tokens if self._price.cache_write > self._price.input else 0
        return max(self._markup * self._price.cost(Usage(prompt_tokens, 0, written, reply)), self._dearest)

    def need_from(self, level: int) -> float:
        """Returns what an episode at `level` is likely to cost from there to its end."""
        return self.needs[min(level, len(self.needs) - 1)]

    @cached_property
    def needs(self) -> list[float]:
        """Returns `need_from` for each level that was reached, and then for those beyond."""
        levels = [self._levels[number] for number in range(max(self._levels, default=-1) + 1)]
        visits = sum(level.passed + level.ended for level in levels)
        calls_a_level = (sum(level.calls for level in levels) + _USUAL_CALLS_A_LEVEL) / (visits + 1)
        unseen = max(self._most_levels - len(levels), 0)
        like_the_last = unseen * calls_a_level * levels[-1].cost_a_call if levels else 0.0
        # Pressure can make a model think a hundred times longer, so the cheap levels say little about the rest.
        needs = [max(like_the_last, min(unseen, _RESERVED_FOR_THE_UNSEEN) * self.most_for(0))]
        for level in reversed(levels):
            goes_on = (level.passed + 1) / (level.passed + level.ended + 1)
            needs.append(calls_a_level * level.cost_a_call + goes_on * needs[-1])
        return needs[::-1]


@dataclass(eq=False)
class Claim:
    """Holds one open episode's place in the budget."""

    account: Account
    sequence: int
    level: int
    reserved: float = 0.0  # dollars, for the request that waits or is in flight

    @property
    def need(self) -> float:
        return self.account.need_from(self.level)


class Budget:
    """Shares one cap among the tasks of a job. With no cap, it holds nothing back."""

    def __init__(self, limit: Limit, accounts: Iterable[Account]) -> None:
        self._limit, self._max_cost, self._accounts = limit, limit.max_cost, list(accounts)
        self._claims: set[Claim] = set()
        self._waiting: dict[Claim, asyncio.Future[None]] = {}
        self._in_flight: set[Claim] = set()
        self._decision: asyncio.Handle | None = None

    def may_start(self, account: Account, level: int = 0, spent_on_it: float = 0.0) -> bool:
        """Says whether the money is likely to finish one more episode, which earlier launches took to `level`."""
        if self._max_cost is None or self._lets_through(account):
            return True
        left = self._max_cost - self._spent()
        if not self._claims:
            return left > max(account.mean_episode - spent_on_it, 0)
        return account.need_from(level) + _MARGIN * sum(claim.need for claim in self._claims) <= left

    def open(self, account: Account, sequence: int, level: int = 0) -> Claim:
        claim = Claim(account, sequence, level)
        self._claims.add(claim)
        return claim

    async def reserve(self, claim: Claim, request: Request) -> None:
        """Waits until the request may be sent, or raises Halt. What its episode last sent must have been recorded."""
        if self._max_cost is None:
            return
        if self._lets_through(claim.account):
            self.close(claim)
            return
        claim.level, claim.reserved = request.level, claim.account.most_for(_prompt_tokens(request))
        self._in_flight.discard(claim)
        self._waiting[claim] = turn = asyncio.get_running_loop().create_future()
        self._decide_soon()
        await turn

    def close(self, claim: Claim) -> None:
        self._claims.discard(claim)
        self._in_flight.discard(claim)
        self._waiting.pop(claim, None)
        self._decide_soon()

    def reached(self) -> Halt:
        message = f"The budget is reached: {dollars(self._spent())} of {dollars(self._max_cost)} is spent."
        return Halt("budget", f"{message} {self._limit.remedy}")

    def _lets_through(self, account: Account) -> bool:
        return self._limit.is_default and account.is_unpriced

    def _decide_soon(self) -> None:
        """Decides once for all the replies that came together."""
        if self._waiting and not self._decision:
            self._decision = asyncio.get_running_loop().call_soon(self._decide)

    def _decide(self) -> None:
        assert self._max_cost is not None
        self._decision = None
        try:
            left = self._max_cost - self._spent()
            if left <= 0 and not self._in_flight:  # so the message has the whole bill
                raise self.reached()
        except Halt as halt:
            for claim in list(self._waiting):
                if not (turn := self._waiting.pop(claim)).cancelled():
                    turn.set_exception(halt)
            return
        free, last = left - sum(claim.reserved for claim in self._in_flight), self._last_to_finish(left)
        for claim in sorted(self._waiting, key=attrgetter("sequence")):
            if free <= 0 or claim.sequence > last:
                break
            free -= claim.reserved
            self._in_flight.add(claim)
            if not (turn := self._waiting.pop(claim)).cancelled():
                turn.set_result(None)

    def _last_to_finish(self, left: float) -> float:
        """Returns the last place in the order that the money is likely to reach. The first open one always goes on."""
        if all(len(self._claims) * max(account.needs) <= left for account in self._accounts):
            return math.inf
        in_order = sorted(self._claims, key=attrgetter("sequence"))
        for earlier, claim in pairwise(in_order):
            left -= earlier.need
            if claim.need > left:
                return earlier.sequence
        return math.inf

    def _spent(self) -> float:
        amounts = [account.spending().likely_usd for account in self._accounts]
        if None in amounts and not self._limit.is_default:
            raise Halt(
                "budget", "The cost of the replies so far is unknown, so --max-cost cannot be kept. Leave it out."
            )
        return self._limit.spent_elsewhere + sum(filter(None, amounts))


def _prompt_tokens(request: Request) -> int:
    """Returns about how long the prompt is: what the provider last counted, and what has been added since."""
    added = 0
    for entry in reversed(request.history):
        if entry.reply and (usage := entry.reply.usage):
            return usage.input_tokens + usage.output_tokens + added // _BYTES_A_TOKEN
        added += len(canonical_json(entry.message))
    return (added + len(canonical_json(request.tools))) // _BYTES_A_TOKEN
