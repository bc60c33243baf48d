"""Sends each request to a provider, by either transport, until it is answered or cannot be."""

import asyncio
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Set
from contextlib import asynccontextmanager, suppress

from msgspec import structs

from pbench.models.billing import discarded_reply, without_output
from pbench.models.body import Body
from pbench.models.credentials import Credentials
from pbench.models.direct import DirectTransport
from pbench.models.errors import Diagnosis, diagnose
from pbench.models.hosted import HostedTransport, load_litellm
from pbench.models.marks import with_marks
from pbench.models.model import Halt, OnDiscard, ignore_discard
from pbench.models.pacing import Dispatcher, Key, Pacer
from pbench.models.providers import Adjustment
from pbench.models.replays import ReplayWatch
from pbench.models.request import RequestWriter, goes_directly, ignores_temperature
from pbench.models.response import complete, read_response, reconsider, within_context
from pbench.models.retry import Attempts, Recovery, opening
from pbench.models.served import replacement
from pbench.models.target import Target, endpoint
from pbench.models.weights import Entry, context_length, served_entry
from pbench.protocol.types import EpisodeKey, Reply, Request, Usage

_MOST_FILES = 65536
_FILES_OF_OUR_OWN = 64
_ASKS_AFTER_MALFORMED_CALL = 5
_THROTTLES_TO_CHANGE_KEY = 5


def most_connections() -> int:
    """Raises the limit on open files as far as it goes. Each request in flight needs one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (OSError, ValueError):
            wanted = soft
    return max(wanted - _FILES_OF_OUR_OWN, 1)


def load_transport(target: Target) -> None:
    """Does the slow part of a first connection ahead of it."""
    if not goes_directly(target):
        load_litellm()


class Sender:
    """Makes one attempt at a request. `served` is the model's entry in its server's list."""

    def __init__(
        self,
        transport: DirectTransport | HostedTransport,
        target: Target,
        credentials: Credentials,
        served: Entry | None,
    ) -> None:
        self._transport, self._context, self._timeout = transport, context_length(served), target.timeout
        self._writer, self._replays = RequestWriter(target, credentials, served), ReplayWatch()
        self._ignores_temperature = target.temperature != 1 and ignores_temperature(target)

    async def __call__(self, request: Request, key: str | None, adjustments: Set[Adjustment]) -> Reply | Diagnosis:
        if self._ignores_temperature:
            return Diagnosis("unsupported", "litellm's table says that this model takes no temperature.")
        adjustments = self._writer.lasting | adjustments
        wire, body, began = self._writer.write(request, adjustments), Body(), time.monotonic()
        try:
            async with asyncio.timeout(self._timeout):
                completion = await self._transport.send(wire, key, body)
            answer: Reply | Diagnosis = read_response(completion, body, request)
        except TimeoutError:
            late = Diagnosis("timeout", f"No whole reply came within {self._timeout:g} s (--timeout).")
            answer = reconsider(late, body, request)
        except Exception as error:
            answer = reconsider(diagnose(error, body), body, request)
        if self._context:
            answer = within_context(answer, self._context)
        if isinstance(answer, Diagnosis):
            answer.body = body
            answer.remedy = self._writer.remedy(answer, request, adjustments)
            return answer
        if sign := self._replays.sign(answer, body):
            return Diagnosis("replayed", sign)
        return complete(answer, body, request, wire, time.monotonic() - began)


class Connection:
    """Sends each request to one provider, at its pace, until it is answered or cannot be."""

    def __init__(
        self,
        send: Callable[[Request, str | None, Set[Adjustment]], Awaitable[Reply | Diagnosis]],  # as `Sender` does
        target: Target,
        credentials: Credentials,
        pacer: Pacer,
        before_send: Callable[[], None] = lambda: None,
        warn: Callable[[str], None] = lambda warning: None,
        served: Entry | None = None,
    ) -> None:
        self.served_entry = served
        self.was_down = False  # it has answered after a failure, and so may have been restarted
        self._send, self._target, self._credentials = send, target, credentials
        self._last_key: dict[EpisodeKey, int] = {}  # the number of the key that last answered each episode
        pacer.use_keys(credentials.keys or [None], credentials.calls_per_minute)
        self._dispatcher = Dispatcher(pacer, before_send)
        self._recovery = Recovery(target, credentials, self._dispatcher, self._attempt, warn)

    async def reply(self, request: Request, on_discard: OnDiscard = ignore_discard) -> Reply:
        """Sends the request until it is answered. `on_discard` hears of each other response that may be billed."""
        attempts = Attempts(request, on_discard)
        lost: set[str] = set()  # the marks of output that was discarded
        malformed_calls, has_failed = 0, False
        while isinstance(answer := await self._attempt(attempts), Diagnosis):
            lost.update(answer.marks)
            if billed := discarded_reply(answer):
                await on_discard(self._credentials.redact_reply(billed), answer.trouble)
            if answer.remedy:
                attempts.adjustments.add(answer.remedy)
            elif answer.trouble == "malformed_call":
                self._recovery.on_reply(attempts)
                malformed_calls += 1
                if malformed_calls > _ASKS_AFTER_MALFORMED_CALL:  # each of them is billed already
                    empty = Reply(finish_reason="MALFORMED_FUNCTION_CALL", usage=Usage(), billed_usd=0.0)
                    return self._with_key(with_marks(empty, *lost), attempts)
            else:
                has_failed |= answer.trouble != "throttled"
                await self._dispatcher.sleep(await self._recovery.on_trouble(answer, attempts))
        if why := replacement(self._target, answer.served_model):
            self._dispatcher.halt = halt = Halt("refused", why)
            with suppress(Halt):  # the budget's, which would hide the cause
                await on_discard(without_output(answer), "another_model")
            raise halt
        self._recovery.on_reply(attempts)
        self._recovery.known_good = self._recovery.known_good or opening(request)
        self.was_down |= has_failed
        return self._with_key(with_marks(answer, *lost) if lost else answer, attempts)

    async def _attempt(self, attempts: Attempts) -> Reply | Diagnosis:
        key = await self._dispatcher.take(attempts.forbidden, self._own_key(attempts))
        attempts.key, attempts.sent, attempts.serial = key, time.monotonic(), key.sent
        try:
            answer = await self._send(attempts.request, key.value, attempts.adjustments)
        except asyncio.CancelledError:
            with suppress(Halt):
                await attempts.on_discard(Reply(), "interrupted")
            raise
        finally:
            self._dispatcher.release(key)
        return self._credentials.redact_reply(answer) if isinstance(answer, Reply) else answer

    def _own_key(self, attempts: Attempts) -> Key | None:
        """Returns the key that last answered the episode, in this launch or an earlier one, unless it is throttled.

        An episode keeps to one key, because caches and some thinking blocks belong to an account.
        """
        if len(self._credentials.keys) < 2 or attempts.failures["throttled"] >= _THROTTLES_TO_CHANGE_KEY:
            return None
        recorded = (entry.reply.key_number for entry in reversed(attempts.request.history) if entry.reply)
        number = self._last_key.get(attempts.request.episode) or next(recorded, None)
        return next((key for key in self._dispatcher.pacer.keys if key.number == number), None)

    def _with_key(self, reply: Reply, attempts: Attempts) -> Reply:
        """Returns the reply with the number of its key, to which the episode then keeps."""
        if len(self._credentials.keys) < 2:
            return reply
        self._last_key[attempts.request.episode] = attempts.key.number
        return structs.replace(reply, key_number=attempts.key.number)


@asynccontextmanager
async def connect(
    target: Target,
    credentials: Credentials,
    pacer: Pacer,
    *,
    before_send: Callable[[], None] = lambda: None,
    warn: Callable[[str], None] = lambda warning: None,
) -> AsyncIterator[Connection]:
    """Opens a connection to the target. `before_send` may raise Halt to keep a request from going."""
    served = await served_entry(target, credentials)
    transport = (
        DirectTransport(endpoint(target) or "") if goes_directly(target) else HostedTransport(target, credentials)
    )
    try:
        send = Sender(transport, target, credentials, served)
        yield Connection(send, target, credentials, pacer, before_send, warn, served)
    finally:
        await transport.close()
