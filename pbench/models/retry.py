"""Decides whether a failed request is sent again, ends its episode, or halts the run."""

import asyncio
import math
import os
import random
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field

from msgspec import structs

from pbench.models.billing import discarded_reply, without_output
from pbench.models.credentials import Credentials
from pbench.models.errors import Diagnosis, Trouble, blame, numbers_in, refused_parameter
from pbench.models.model import Block, Fault, Halt, HaltReason, OnDiscard
from pbench.models.pacing import Dispatcher, Key
from pbench.models.providers import Adjustment
from pbench.models.target import Target
from pbench.protocol.types import Reply, Request
from pbench.text import duration

_WITNESSES = 3  # different requests that must fail, with no reply since
_TRIES = {"server": 6, "timeout": 2}  # a reply that timed out may have been paid for
# Before any reply, these mean that a setting is wrong. After one, they are passing faults.
_TRIES_AT_FIRST_CONTACT = {
    **dict.fromkeys(("unknown_provider", "sign_in", "untrusted", "not_found"), 1),
    **dict.fromkeys(("unreachable", "proxy", "web_page"), 3),
}
_SIGNS_OF_AN_OUTAGE = {*_TRIES, *_TRIES_AT_FIRST_CONTACT, "busy", "throttled", "rejected"}
_THROTTLE_DOUBLINGS = 4  # a refusal is cheap, and a longer wait would waste the next minute's allowance
_LONGEST_BACKOFF = 60  # seconds, as are the next three
_PATIENCE = 30 * 60
_PATIENCE_AT_FIRST_CONTACT = 60
_PATIENCE_UNDER_FLEX = 24 * 3600
_LONGEST_QUOTE = 1500
_NO_ROOM = re.compile(r"resources?[_ ]unavailable|sufficient resources|capacity|\bflex\b", re.IGNORECASE)


@dataclass
class Attempts:
    """Counts the attempts at one request. The fields from `key` on are those of the last attempt."""

    request: Request
    on_discard: OnDiscard
    adjustments: set[Adjustment] = field(default_factory=set)  # those that its own refusals called for
    failures: Counter[str] = field(default_factory=Counter)
    forbidden: set[Key] = field(default_factory=set)  # the keys with which it met a 403
    waits_for_room: int = 0  # under flex, where that is no failure
    key: Key = field(init=False)
    sent: float = 0.0
    serial: int = 0  # among the requests of its key
    said: str = ""  # the error, without secrets

    @property
    def place(self) -> Hashable:
        """Returns what names the request, even when its episode is tried again."""
        return self.request.episode, self.request.position


class Recovery:
    """Deals with the troubles of all requests to one provider.

    It suspects an outage once several requests have failed with no reply between them. Since a server can fail on some
    histories and serve the rest, it then has `attempt` send a request that was answered before.
    """

    def __init__(
        self,
        target: Target,
        credentials: Credentials,
        dispatcher: Dispatcher,
        attempt: Callable[[Attempts], Awaitable[Reply | Diagnosis]],
        warn: Callable[[str], None],
    ) -> None:
        self._target, self._credentials, self._attempt, self._warn = target, credentials, attempt, warn
        self._dispatcher, self._pacer = dispatcher, dispatcher.pacer
        self._scale = float(os.environ.get("PBENCH_BACKOFF_SCALE") or 1)  # of the waits that are ours to choose
        self._answered = False
        self._last_reply = time.monotonic()
        self._newest_answered = -math.inf  # when it was sent
        self._first_failed: dict[Hashable, float] = {}  # when each request that still has no reply did
        self._witnesses: set[Hashable] = set()
        self._first_error: str | None = None  # since the last reply; later ones may be only its consequences
        self._suspected_since: float | None = None
        self._found_down = -math.inf  # when the provider was last taken to be down
        self._outage_check = asyncio.Lock()
        self.known_good: Request | None = None

    def on_reply(self, attempts: Attempts) -> None:
        self._answered, self._last_reply = True, time.monotonic()
        for key in attempts.forbidden - {attempts.key}:  # so the request was not to blame
            self._retire(key, "was refused")
        self._first_failed.pop(attempts.place, None)
        self._end_pause(attempts.sent)
        if self._pacer.is_open:
            is_slow = self._last_reply - attempts.sent > self._target.timeout / 4
            attempts.key.window.on_reply(slow=is_slow and self._target.tier != "flex")
        self._pacer.is_open = True

    async def on_trouble(self, diagnosis: Diagnosis, attempts: Attempts) -> float:
        """Returns the seconds to wait before sending the request again, or raises Fault or Halt."""
        trouble = diagnosis.trouble
        attempts.said = said = self._credentials.redact(diagnosis.message)[:_LONGEST_QUOTE]
        if self._target.tier == "flex" and (trouble == "busy" or (trouble == "throttled" and _NO_ROOM.search(said))):
            return self._wait_for_room(diagnosis.wait, attempts)
        attempts.failures[trouble] += 1
        match trouble:
            case "throttled":
                return self._on_throttle(diagnosis.wait, attempts)
            case "replayed":
                raise self._blame(trouble, said)
            case "forbidden":  # another key tells a revoked key from a firewall that dislikes the request
                attempts.forbidden.add(attempts.key)
                if not attempts.forbidden.issuperset(self._pacer.keys):
                    return 0
                if self._answered:
                    raise Fault("rejected", said)
                raise self._blame(trouble, said)
            case "quota" | "key":
                if self._pacer.keys == [attempts.key]:
                    raise self._blame(trouble, said)
                self._retire(attempts.key, "has no credit or quota left" if trouble == "quota" else "was refused")
                return 0
            case _ if trouble in _TRIES_AT_FIRST_CONTACT and not self._answered:
                if attempts.failures[trouble] >= _TRIES_AT_FIRST_CONTACT[trouble]:
                    raise self._blame(trouble, said)
                return self._backoff(attempts.failures[trouble])
            case "blocked":
                self._pacer.is_open = True
                raise Block(said, attempts.key.number)
            case "context":
                raise self._overflow(diagnosis, attempts)
            case "unsupported" | "rejected" | "long_name":
                advice = refused_parameter(said, self._target)
                if trouble == "unsupported" or (advice and not self._answered):
                    raise self._halt("refused", advice or "litellm will not send this request.", said)
                if not await self._refused_all(attempts):
                    raise Fault("rejected", f"{advice} {said}" if advice else said)
                attempts.failures.clear()
                attempts.adjustments.clear()  # no guess at the cause was right
                return 0
            case _:
                return await self._on_failure(diagnosis, attempts)

    def _overflow(self, diagnosis: Diagnosis, attempts: Attempts) -> Fault:
        """Returns the fault. A refusal that quotes --max-tokens may be of a prompt that would fit without it."""
        said = attempts.said
        is_ours = not diagnosis.body.usage() and self._target.max_tokens in numbers_in(said.partition(":")[2])
        advice = "The prompt and --max-tokens together are longer than the model's context. Lower --max-tokens."
        if is_ours and not self._answered_before(attempts.request):
            raise self._halt("refused", advice, said)
        self._pacer.is_open = True
        fault = Fault("context", f"{advice} {said}" if is_ours else said)
        fault.is_provisional = is_ours or not diagnosis.is_final
        return fault

    async def _refused_all(self, attempts: Attempts) -> bool:
        """Returns whether a refusal came of an outage, which it waits out. Only a later request's answer can tell."""
        if not self._answered_before(attempts.request):
            return False
        refused = time.monotonic()
        while self._newest_answered < refused:
            self._suspected_since = self._suspected_since or refused
            await self._was_outage(attempts)
        return self._found_down >= attempts.sent

    def _wait_for_room(self, asked: float | None, attempts: Attempts) -> float:
        """Waits out a flex refusal. It is free, and says nothing of the key's limits unless it is common."""
        if (silence := time.monotonic() - self._last_reply) > _PATIENCE_UNDER_FLEX:
            advice = f"The flex tier has had no room for {duration(silence)}. Try --tier standard."
            raise self._halt("quota", advice, attempts.said)
        attempts.waits_for_room += 1
        self._pacer.throttled += 1
        if self._pacer.is_open:
            attempts.key.window.on_busy()
        if not self._pacer.in_flight:
            self._pacer.notice = "The flex tier has no room. Waiting, which is free; --tier standard would not wait."
        return asked or self._backoff(attempts.waits_for_room)

    def _on_throttle(self, asked: float | None, attempts: Attempts) -> float:
        now = time.monotonic()
        patience = _PATIENCE_UNDER_FLEX if self._target.tier == "flex" else _PATIENCE
        if (silence := now - self._last_reply) > patience + (asked or 0):
            raise self._halt("quota", f"Every request has been throttled for {duration(silence)}.", attempts.said)
        key, wait = attempts.key, asked or self._backoff(min(attempts.failures["throttled"], _THROTTLE_DOUBLINGS))
        self._pacer.throttled += 1
        if self._pacer.is_open and key.on_throttle(attempts.serial):
            key.rest(now + (asked or self._backoff(min(key.rests + 1, _THROTTLE_DOUBLINGS))))
        if not self._pacer.in_flight:
            self._pacer.notice = f"The provider is throttling. Waiting {duration(wait)}."
        # Another key need not wait for this one.
        if len(self._pacer.keys) > 1 and asked:
            key.rest(now + asked)
            return 0
        return wait

    async def _on_failure(self, diagnosis: Diagnosis, attempts: Attempts) -> float:
        now = time.monotonic()
        self._first_error = self._first_error or attempts.said
        timed_out = diagnosis.trouble == "timeout"
        if timed_out and self._pacer.is_open:
            attempts.key.window.on_timeout(attempts.sent, now)
        elif diagnosis.trouble == "busy" and self._pacer.is_open and not self._pacer.paused:
            attempts.key.window.on_busy()
        # A request that fails while newer ones succeed is no witness of an outage.
        if self._first_failed.setdefault(attempts.place, now) > self._newest_answered:
            self._witnesses.add(attempts.place)
        if self._suspected_since is None and len(self._witnesses) >= _WITNESSES:
            self._suspected_since = now
        if self._suspected_since is not None and await self._was_outage(attempts):
            attempts.failures.clear()  # the request is not to blame
            return 0
        failures = attempts.failures.total() - attempts.failures["throttled"]
        if attempts.failures["timeout"] >= _TRIES["timeout"] or failures >= _TRIES["server"]:
            raise Fault("timeout" if timed_out else "server", attempts.said)
        return min(diagnosis.wait or 0, _LONGEST_BACKOFF) or self._backoff(failures)

    def _answered_before(self, request: Request) -> Request | None:
        """Returns a request that is known to be good, if there is one. A resumed episode's opening is."""
        return self.known_good or (opening(request) if request.position else None)

    async def _was_outage(self, attempts: Attempts) -> bool:
        """Returns whether a good request fails too. While it does, it is the only one that is sent, and this waits."""
        good = self._answered_before(attempts.request)
        if good is None or self._pacer.paused:
            self._pause(attempts.said)
        if good is None:
            return True
        while self._suspected_since is not None:
            await self._check_outage(Attempts(good, attempts.on_discard), attempts.said)
        return self._found_down >= attempts.sent

    async def _check_outage(self, check: Attempts, said: str) -> None:
        async with self._outage_check:
            if self._suspected_since is None:
                return
            answer = await self._attempt(check)
        try:
            if isinstance(answer, Reply):
                self.on_reply(check)
            if isinstance(answer, Reply) or answer.trouble not in _SIGNS_OF_AN_OUTAGE:
                self._end_pause(time.monotonic())
            elif self._suspected_since is not None:
                self._pause(said)
        finally:  # outside the lock, since those who wait for the lock may hold all of the budget
            if isinstance(answer, Reply):
                await check.on_discard(without_output(answer), "outage_check")
            elif billed := discarded_reply(answer):
                await check.on_discard(self._credentials.redact_reply(without_output(billed)), answer.trouble)

    def _end_pause(self, sent: float) -> None:
        self._newest_answered = max(self._newest_answered, sent)
        self._witnesses.clear()
        self._suspected_since = self._first_error = None
        self._dispatcher.closed_until, self._pacer.paused, self._pacer.notice = 0, False, None

    def _pause(self, said: str) -> None:
        self._found_down = now = time.monotonic()
        lasted = now - (self._suspected_since or now)
        patience = (_PATIENCE if self._answered else _PATIENCE_AT_FIRST_CONTACT) * self._scale
        if lasted > patience:
            began = "" if self._first_error in (None, said) else f"\nThe outage began with: {self._first_error}"
            raise self._halt("outage", f"The provider has been down for {duration(lasted)}.{began}", said)
        self._pacer.paused = True
        self._pacer.notice = (
            f"Paused: the provider seems to be down. Trying for {duration(patience - lasted)} more; "
            f"a try that hangs lasts {duration(self._target.timeout)} (--timeout)."
        )
        if lasted > 5 * self._scale:
            self._warn("The provider stopped answering, so the run paused until it would be back.")
        self._dispatcher.closed_until = now + min(max(lasted / 2, 0.5 * self._scale), _LONGEST_BACKOFF * self._scale)

    def _retire(self, key: Key, why: str) -> None:
        """Stops using a key, unless it is the last."""
        if key in self._pacer.keys and len(self._pacer.keys) > 1:
            self._pacer.keys.remove(key)
            self._warn(f"Key {key.number} of {len(self._credentials.keys)} {why}, and is no longer used.")

    def _blame(self, trouble: Trouble, said: str) -> Halt:
        advice = blame(trouble, self._target, self._credentials)
        return self._halt("quota" if trouble == "quota" else "refused", advice, said)

    def _halt(self, reason: HaltReason, advice: str, said: str) -> Halt:
        """Returns the halt to raise, and closes the dispatcher with it so that no other request goes."""
        halt = Halt(reason, f"{advice.strip()}\nThe error was: {said}")
        self._dispatcher.halt = self._dispatcher.halt or halt
        return halt

    def _backoff(self, failures: int) -> float:
        return min(2.0 ** min(failures - 1, 10), _LONGEST_BACKOFF) * random.uniform(0.5, 1) * self._scale


def opening(request: Request) -> Request:
    """Returns the first request of the same episode: the system message and the task."""
    return structs.replace(request, position=0, level=0, history=request.history[:2])
