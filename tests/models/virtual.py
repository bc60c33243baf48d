"""Providers with limits, in virtual time: minutes of the real dispatcher, pacer and recovery in a moment."""

import asyncio
import math
import random
import selectors
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

from pbench.jobs.budget import Account, Budget, Limit
from pbench.models.client import Connection
from pbench.models.credentials import Credentials
from pbench.models.errors import Diagnosis
from pbench.models.model import Fault, Halt
from pbench.models.pacing import Pacer
from pbench.models.prices import Price
from pbench.models.target import Target
from pbench.protocol.types import Reply, Request
from pbench.store.state import Spending

_REPLY = Reply(content="Noted.")
_ROUND_TRIP = 0.1  # seconds that a refusal takes


class VirtualClock(selectors.DefaultSelector):
    """Skips ahead where the event loop would sleep."""

    now = 0.0

    def read(self):
        return self.now

    def select(self, timeout=None):
        self.now += max(timeout, 1e-9)  # or rounding could hold it still
        return []


@dataclass
class AtOnce:
    most: int
    trouble: str = "throttled"

    def refusal(self, now, _tokens, in_flight):
        return Diagnosis(self.trouble, "Too many.") if in_flight >= self.most else None


@dataclass
class FixedWindow:
    a_minute: float
    in_tokens: bool = False
    says_when: bool = True
    used: dict = field(default_factory=lambda: defaultdict(float))

    def refusal(self, now, tokens, _in_flight):
        minute, amount = now // 60, tokens if self.in_tokens else 1
        if self.used[minute] + amount > self.a_minute:
            return Diagnosis("throttled", "Too many.", math.ceil(60 - now % 60) if self.says_when else None)
        self.used[minute] += amount
        return None


@dataclass
class Bucket:
    a_minute: float
    in_tokens: bool = False
    says_when: bool = True
    holds_seconds: float = 60
    empty_at: float = -math.inf

    def refusal(self, now, tokens, _in_flight):
        empty_at = max(self.empty_at, now - self.holds_seconds) + (tokens if self.in_tokens else 1) * 60 / self.a_minute
        if empty_at > now:
            return Diagnosis("throttled", "Too many.", math.ceil(empty_at - now) if self.says_when else None)
        self.empty_at = empty_at
        return None


@dataclass
class When:
    """Has this trouble whenever `holds(now)`."""

    trouble: str
    holds: object

    def refusal(self, now, _tokens, _in_flight):
        return Diagnosis(self.trouble, "Not now.") if self.holds(now) else None


@dataclass
class Traffic:
    taken: list = field(default_factory=list)  # (when, key, tokens, seconds)
    refused: list = field(default_factory=list)  # when
    faults: list = field(default_factory=list)
    notices: set = field(default_factory=set)
    warnings: list = field(default_factory=list)
    episodes: int = 0
    halt: Halt | None = None
    ended: float = 0

    @property
    def share_refused(self):
        return len(self.refused) / (len(self.refused) + len(self.taken))

    def a_minute(self, since, *, in_tokens=False, key=None):
        taken = [tokens if in_tokens else 1 for at, by, tokens, _ in self.taken if at >= since and key in (None, by)]
        return sum(taken) * 60 / (self.ended - since)

    def in_flight(self, since):
        busy = sum(max(min(at + seconds, self.ended) - max(at, since), 0) for at, _, _, seconds in self.taken)
        return busy / (self.ended - since)


def simulate(limits, seconds, *, latency=4, spread=0.5, max_workers=0, calls_per_minute=None, seed=0, cap=None):
    """Episodes without end, started as the scheduler starts them. `limits` is one limit, or one for each key.

    Against the `cap`, a request in flight is reserved at 32 cents, and only a discarded one costs anything: a cent.
    """
    spending = Spending()
    account = Account(lambda: spending, Price(1, 1, 10, 1), None)
    account.learn_ending(12, 0)
    budget = Budget(Limit(cap), [account])
    limits = limits if isinstance(limits, dict) else {"key": limits}
    clock, traffic, pacer, draws = VirtualClock(), Traffic(), Pacer(max_workers), random.Random(seed)
    in_flight, tasks = defaultdict(int), set()

    async def send(request, key, _aliases):
        tokens = 2000 + 300 * request.position
        if refusal := limits[key].refusal(clock.now, tokens, in_flight[key]):
            traffic.refused.append(clock.now)
            await asyncio.sleep(_ROUND_TRIP)
            return refusal
        takes = latency * draws.uniform(1 - spread, 1 + spread)
        traffic.taken.append((clock.now, key, tokens, takes))
        in_flight[key] += 1
        await asyncio.sleep(takes)
        in_flight[key] -= 1
        return _REPLY

    async def discard(claim, request, _reply, _reason):
        spending.count(None, 0.01, is_discarded=True)
        await budget.reserve(claim, request)

    async def play(connection, number):
        claim = budget.open(account, number)
        try:
            for position in range(draws.randrange(5, 50)):
                request = Request(episode=number, position=position, level=0, history=(), tools=())
                await budget.reserve(claim, request)
                await connection.reply(request, partial(discard, claim, request))
        except Fault as fault:
            traffic.faults.append(fault)
        except Halt as halt:
            traffic.halt = halt
        finally:
            budget.close(claim)

    async def schedule():
        credentials = Credentials("API_KEYS", tuple(limits), calls_per_minute=calls_per_minute)
        connection = Connection(
            send, Target(provider="openai", name="m"), credentials, pacer, warn=traffic.warnings.append
        )
        while clock.now < seconds and not traffic.halt:
            while len(tasks) < pacer.limit:
                traffic.episodes += 1
                task = asyncio.create_task(play(connection, traffic.episodes))
                tasks.add(task)
                task.add_done_callback(tasks.remove)
            traffic.notices.add(pacer.notice)
            await asyncio.sleep(0.05)
        traffic.ended = clock.now

    with (
        mock.patch.object(time, "monotonic", clock.read),
        mock.patch("pbench.models.retry.random", draws),
        mock.patch.dict("os.environ", PBENCH_BACKOFF_SCALE="1"),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner,
    ):
        runner.run(schedule())
    return traffic
