"""Decides how many requests may be in flight, and on which key."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pbench.models.model import Halt

_MINUTE = 60
_FIRST_GROWTH = 0.005  # of the window, in a round of replies; it doubles every other round
_LEAST_GROWTH = 0.05  # requests in a round, likewise
_NEAR_MISSES = 5
_MEMORY = 50  # requests, over which the share that failed is taken
_TOLERABLE = 0.1  # share that fails, however few are in flight
_OPENING = 16  # requests in flight at first
_MOST = 1000  # unless asked for more
_REFUSALS_TO_REST = 3
_TIME_TO_REFUSE = 0.5  # seconds, after which a request has probably been accepted
_LOOK_UP_EVERY = 0.2  # seconds, so that no wait outlasts a request to stop
_LONGEST_WAIT_FOR_OWN_KEY = 60  # seconds


class Window:
    """Says how many requests one key may have in flight. It grows with replies, and shrinks with refusals."""

    def __init__(self, opening: int, most: int) -> None:
        self.in_flight = 0
        self._size, self._most = float(min(opening, most)), most
        self._doubling = True
        self._calm_rounds = 0.0
        self._failing = 0.0
        self._halved_at = float("-inf")
        self._load: deque[tuple[float, float]] = deque()  # a second, and the request-seconds spent by then
        self._near_misses: deque[float] = deque(maxlen=_NEAR_MISSES)  # when a refusal followed an acceptance
        self._changed_at = self._request_seconds = 0.0

    @property
    def limit(self) -> int:
        return int(self._size)

    def count(self, change: int, now: float) -> None:
        """Counts a request that goes out (1) or comes back (-1)."""
        self._request_seconds += self.in_flight * (now - self._changed_at)
        self.in_flight, self._changed_at = self.in_flight + change, now
        if not self._load or now - self._load[-1][0] >= 1:
            self._load.append((now, self._request_seconds))
        while now - self._load[0][0] > _MINUTE:
            self._load.popleft()

    def on_reply(self, *, slow: bool) -> None:
        """Widens the window, unless the reply was `slow`: a sign of a server that queues and never refuses."""
        self._failing -= self._failing / _MEMORY
        if slow or self.in_flight + 1 < self._size / 4:
            return
        self._calm_rounds += 1 / self._size
        a_round = max(_FIRST_GROWTH * self._size, _LEAST_GROWTH) * 2 ** min(self._calm_rounds / 2, 20)
        self._size = min(self._size + (1 if self._doubling else min(a_round / self._size, 1)), self._most)

    def on_throttle(self, *, after_acceptance: bool = True) -> None:
        """Narrows the window to the requests in flight, which were accepted.

        Where an allowance comes back all at once, none is accepted until then, and the minute's mean is the better
        guide. Acceptances among the refusals show that it comes back steadily.
        """
        if after_acceptance:
            self._near_misses.append(self._changed_at)
        steady = len(self._near_misses) == _NEAR_MISSES and self._changed_at - self._near_misses[0] < _MINUTE
        mean = (self._request_seconds - self._load[0][1]) / _MINUTE
        self._cut(self.in_flight if steady else max(self.in_flight, mean))

    def on_busy(self) -> None:
        if self._fails_often():
            self.on_throttle()

    def on_timeout(self, sent: float, now: float) -> None:
        """Halves the window, once for a burst of timeouts, since they do not say how many would have been right."""
        if self._fails_often() and sent > self._halved_at:
            self._halved_at = now
            self._cut(self._size / 2)

    def _fails_often(self) -> bool:
        """Counts one more failure, and returns whether there are enough to slow down."""
        self._failing += (1 - self._failing) / _MEMORY
        return self._failing > _TOLERABLE

    def _cut(self, size: float) -> None:
        self._size, self._doubling, self._calm_rounds = max(min(size, self._size), 1), False, 0


@dataclass(eq=False)
class Key:
    """One key of the pool, with its own pace."""

    number: int  # how it is named, since its value never is
    value: str | None = field(repr=False)
    window: Window
    gap: float  # seconds between its requests
    free_at: float = 0.0
    last_used: float = 0.0
    sent: int = 0
    rests: int = 0  # with no request accepted between them
    waiting: int = 0  # requests of episodes that keep to it
    _last_refused: int = 0
    _refused_in_a_row: int = 0
    _is_resting: bool = False

    @property
    def is_full(self) -> bool:
        return self.window.in_flight >= self.window.limit

    def take(self, now: float) -> None:
        """Counts a request. After a rest, one goes ahead to see whether the allowance is back."""
        self.window.count(1, now)
        self.last_used, self.free_at = now, now + max(self.gap, _TIME_TO_REFUSE if self._is_resting else 0)
        self.sent += 1
        self._is_resting = False

    def on_throttle(self, serial: int) -> bool:
        """Narrows its window, and says whether it should rest. One refusal may be only a request too many at once."""
        after_acceptance = serial > self._last_refused + 1
        self.window.on_throttle(after_acceptance=after_acceptance)
        if after_acceptance:
            self._refused_in_a_row = self.rests = 0
        self._refused_in_a_row += 1
        self._last_refused = max(self._last_refused, serial)
        return self._refused_in_a_row >= _REFUSALS_TO_REST

    def rest(self, until: float) -> None:
        self.free_at = max(self.free_at if self._is_resting else self.last_used + self.gap, until)
        self.rests += not self._is_resting
        self._is_resting = True


class Pacer:
    """The limit on requests in flight over all keys, which the scheduler follows."""

    def __init__(self, max_workers: int = 0, most: int = 1 << 20) -> None:
        """With `max_workers` 0 it finds the limit. `most` is what this machine can hold."""
        self.keys: list[Key] = []  # those still in use
        self.in_flight = 0
        self.throttled = 0
        self.notice: str | None = None  # why nothing moves, for those who watch
        self.is_open = False  # until then one request at a time, so that a wrong key or model costs one
        self.paused = False  # then one request at a time sees whether the provider is back
        self._max_workers = max_workers
        self._shared_keys: list[Key] = []
        self._most = min(max_workers or _MOST, most)

    @property
    def limit(self) -> int:
        if self.paused or not self.is_open:
            return 1
        return min(sum(key.window.limit for key in self.keys), self._most)

    def sibling(self) -> "Pacer":
        """Returns the pacer for another model on the same keys. The two share each key's pace, but not a pause."""
        other = Pacer(self._max_workers, self._most)
        other._shared_keys = self._shared_keys
        return other

    def use_keys(self, values: Sequence[str | None], calls_per_minute: float | None) -> None:
        """Takes the keys into use. A value of None stands for whatever credentials litellm finds."""
        if not self._shared_keys:
            opening = self._max_workers or max(_OPENING // len(values), 1)
            gap = _MINUTE / calls_per_minute if calls_per_minute else 0.0
            for number, value in enumerate(values, 1):
                self._shared_keys.append(Key(number, value, Window(opening, self._most), gap))
        self.keys = list(self._shared_keys)


class Dispatcher:
    """Holds each request back until a key is free for it."""

    def __init__(self, pacer: Pacer, before_send: Callable[[], None]) -> None:
        self.closed_until = 0.0
        self.halt: Halt | None = None
        self.pacer, self._before_send = pacer, before_send
        # Each key has a queue, so that a busy key does not hold up the others. None's is for those that take any.
        self._queues: defaultdict[Key | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._freed = asyncio.Event()

    async def take(self, shunned: Collection[Key], own: Key | None) -> Key:
        """Waits for a request's turn, and returns the key that it goes with, which `release` must be given back."""
        if own:
            own.waiting += 1
        try:
            async with self._queues[own]:
                key = await self._free_key(shunned, own)
        finally:
            if own:
                own.waiting -= 1
        key.take(time.monotonic())
        self.pacer.in_flight += 1
        return key

    def release(self, key: Key) -> None:
        key.window.count(-1, time.monotonic())
        self.pacer.in_flight -= 1
        self._freed.set()

    async def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._check()
            await asyncio.sleep(min(left, _LOOK_UP_EVERY))

    async def _free_key(self, shunned: Collection[Key], own: Key | None) -> Key:
        while True:
            self._check()
            now = time.monotonic()
            key = self._choose(now, shunned, own)
            wait = max(key.free_at, self.closed_until) - now
            if wait <= 0 and not key.is_full and self.pacer.in_flight < self.pacer.limit:
                return key
            self._freed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(wait, _LOOK_UP_EVERY) if wait > 0 else _LOOK_UP_EVERY):
                    await self._freed.wait()

    def _choose(self, now: float, shunned: Collection[Key], own: Key | None) -> Key:
        """Returns an episode's `own` key while that works; else the least busy free key, or the first to be free."""
        keys = self.pacer.keys
        if own and own in keys and own not in shunned and own.free_at - now <= own.gap + _LONGEST_WAIT_FOR_OWN_KEY:
            return own
        return min(
            keys,
            key=lambda key: (
                key in shunned,
                key.is_full or key.waiting > 0,
                max(key.free_at, now) + key.waiting * key.gap,
                key.window.in_flight,
                key.last_used,
            ),
        )

    def _check(self) -> None:
        if self.halt:
            raise Halt(self.halt.reason, str(self.halt))
        self._before_send()
