"""Keeps as many episodes under way as the provider and the budget allow."""

import asyncio
import math
import time
import traceback
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from pbench.jobs.active_task import ActiveTask
from pbench.jobs.budget import Budget, Claim
from pbench.jobs.faults import second_filtering
from pbench.jobs.shutdown import Shutdown, disk_halt
from pbench.jobs.source import Source
from pbench.models.model import Fault, Halt
from pbench.protocol.types import Reply, Request
from pbench.store.replay import Conversation

_TICK = 0.1  # seconds
_MOST_AHEAD = 2  # episodes by which a task may lead the hindmost, so that a brief wait for one model idles no other


class Scheduler:
    """Takes all the tasks of a launch through the order together, so that they can be compared whenever it ends."""

    def __init__(self, sources: Sequence[Source], budget: Budget, shutdown: Shutdown) -> None:
        self._sources, self._budget, self._shutdown = sources, budget, shutdown
        self._attempts: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._first_answered: dict[Hashable, asyncio.Event] = {}

    async def run(self) -> None:
        try:
            while not self._shutdown.is_overdue:
                with self._shutdown.on_failure():
                    while not self._shutdown.halt and self._start_one():
                        pass
                if not self._attempts:
                    return
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK):
                        await self._changed.wait()
        finally:
            for attempt in self._attempts:
                attempt.cancel()
            await asyncio.gather(*self._attempts, return_exceptions=True)
            with self._shutdown.on_failure():
                for source in self._sources:
                    source.faults.release()

    def _start_one(self) -> bool:
        """Starts an episode of the task that is furthest behind, and says whether it could."""
        ready = sorted(self._upcoming(), key=lambda entry: entry[0])
        # A model that is down holds no other back.
        hindmost = next((sequence for sequence, source, _ in ready if not source.pace.paused), math.inf)
        near = (entry for entry in ready if entry[0] <= hindmost + _MOST_AHEAD)
        load: Counter[int] = Counter()
        for source in self._sources:
            load[source.key_group] += 0 if source.pace.paused else source.open_episodes
        if not (chosen := next((entry for entry in near if entry[1].has_room(load[entry[1].key_group])), None)):
            return False
        sequence, source, task = chosen
        level, spent = task.progress_of(sequence)
        if not self._budget.may_start(task.account, level, spent):
            if self._attempts:
                return False
            raise self._budget.reached()
        played, claim = task.start(sequence), self._budget.open(task.account, sequence, level)
        attempt = asyncio.create_task(self._attempt(source, task, played, claim))
        self._attempts.add(attempt)
        source.open_episodes += 1
        attempt.add_done_callback(partial(self._on_done, source, claim))
        return True

    def _upcoming(self) -> Iterator[tuple[int, Source, ActiveTask]]:
        """Yields the next episode of each task that has one, and whose model may still be asked."""
        for source in self._sources:
            lockout = source.faults.lockout()
            for task in () if source.halt else source.tasks:
                if (sequence := task.upcoming(is_source_idle=not source.open_episodes)) is None:
                    continue
                if not lockout:
                    yield sequence, source, task
                elif not source.open_episodes:
                    source.stop(lockout)

    def _on_done(self, source: Source, claim: Claim, attempt: asyncio.Task[None]) -> None:
        self._attempts.remove(attempt)
        source.open_episodes -= 1
        self._budget.close(claim)
        self._changed.set()
        error = None if attempt.cancelled() else attempt.exception()
        if isinstance(error, Halt):
            source.stop(error)
        elif isinstance(error, OSError):
            self._shutdown.begin(disk_halt(error))
        elif error:
            self._shutdown.begin(Halt("bug", f"pbench has a bug. Please report it:\n{_trace(error, source)}"))

    async def _attempt(self, source: Source, task: ActiveTask, played: Conversation, claim: Claim) -> None:
        try:
            while request := played.request:
                await self._budget.reserve(claim, request)
                reply, asked = await self._ask(source, task, played, claim, request)
                if block := second_filtering(played.last_reply, reply):
                    task.record_discard(played, reply, block.kind)
                    raise block
                task.record_reply(played, reply)
                source.faults.on_reply(reply, asked)
                if len(self._attempts) < source.pace.limit:  # else the next episode to end, or the next tick, will do
                    self._changed.set()
            task.record_result(claim.sequence)
        except Fault as fault:
            source.faults.on_fault(task, claim.sequence, fault)

    async def _ask(
        self, source: Source, task: ActiveTask, played: Conversation, claim: Claim, request: Request
    ) -> tuple[Reply, float]:
        """Returns the reply to an episode's request, and the time at which it was asked for."""

        async def discard(reply: Reply, reason: str) -> None:
            """Records a response that was of no use, and waits for the money to send the request again."""
            try:
                task.record_discard(played, reply, reason)
            except OSError as error:
                raise disk_halt(error) from None
            await self._budget.reserve(claim, request)

        answered = asyncio.Event()
        try:
            # The first request with a shared history goes alone, since a cache has it only once it is answered.
            for shared in (request.origin, played.request_sha256) if request.origin and not played.replies else ():
                if (first := self._first_answered.setdefault((source, shared), answered)) is not answered:
                    await first.wait()
            source.check()
            asked = time.monotonic()
            return await source.model.reply(request, discard), asked
        except (Fault, Halt):
            raise
        except (Exception, asyncio.CancelledError) as error:
            if (own := asyncio.current_task()) and own.cancelling():  # by us, and not by the model's own doing
                raise
            raise Fault("internal", _trace(error, source)) from None
        finally:
            answered.set()


def _trace(error: BaseException, source: Source) -> str:
    text = "".join(traceback.format_exception(error))
    return source.credentials.redact(text) if source.credentials else text
