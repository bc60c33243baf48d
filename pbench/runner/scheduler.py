"""Keeps as many episodes under way as the provider and the budget allow."""

import asyncio
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from pbench.models.model import Fault, Halt
from pbench.protocol.probe import TRIES
from pbench.protocol.types import Reply, Request
from pbench.runner.active_run import ActiveRun
from pbench.runner.blocks import BlockWatch, second_filtering
from pbench.runner.budget import Budget, Claim
from pbench.runner.shutdown import Shutdown
from pbench.runner.source import Source
from pbench.store.replay import PlayedEpisode

_TICK = 0.1  # seconds
_FAULTS_IN_A_ROW = 50  # with no reply between them: the trouble is not with the episodes
_REJECTIONS_AT_THE_START = 5


def disk_halt(error: OSError) -> Halt:
    return Halt("disk", f"Cannot write {error.filename or 'the run'}: {error.strerror}. What was written is unharmed.")


class Scheduler:
    def __init__(self, runs: Sequence[ActiveRun], source: Source, budget: Budget, shutdown: Shutdown) -> None:
        self._runs, self._source, self._budget, self._shutdown = runs, source, budget, shutdown
        self._tasks: dict[asyncio.Task[None], Claim] = {}
        self._changed = asyncio.Event()
        self._faults_in_a_row = 0
        self._blocks = BlockWatch()

    async def run(self) -> None:
        try:
            while not self._shutdown.is_overdue:
                self._start_what_fits()
                if not self._tasks:
                    return
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK):
                        await self._changed.wait()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            try:
                self._blocks.release()
            except OSError as error:
                self._shutdown.begin(disk_halt(error))

    def _start_what_fits(self) -> None:
        try:
            while not self._shutdown.halt and len(self._tasks) < self._source.pace.limit and self._start_one():
                pass
        except Halt as halt:
            self._shutdown.begin(halt)
        except OSError as error:
            self._shutdown.begin(disk_halt(error))

    def _start_one(self) -> bool:
        """Starts an episode of the run that is furthest behind, so that all runs cover the same ones at any moment."""
        upcoming = [(run.queue.upcoming(idle=not (run.under_way and self._tasks)), run) for run in self._runs]
        ready = [(sequence, run) for sequence, run in upcoming if sequence is not None]
        if not ready:
            return False
        if self._blocks.suspects_lockout:
            if self._tasks:
                return False
            raise self._blocks.lockout()
        sequence, run = min(ready, key=lambda pair: pair[0])
        level, spent = run.progress_of(sequence)
        if not self._budget.may_start(run.account, level, spent):
            if self._tasks:
                return False
            raise self._budget.reached()
        played, claim = run.start(sequence), self._budget.open(run.account, sequence, level)
        task = asyncio.create_task(self._attempt(run, played, claim))
        self._tasks[task] = claim
        task.add_done_callback(self._on_done)
        return True

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._budget.close(self._tasks.pop(task))
        self._changed.set()
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Halt):
            self._shutdown.begin(error)
        elif isinstance(error, OSError):
            self._shutdown.begin(disk_halt(error))
        elif error:
            self._shutdown.begin(Halt("bug", f"pbench has a bug. Please report it:\n{self._trace(error)}"))

    async def _attempt(self, run: ActiveRun, played: PlayedEpisode, claim: Claim) -> None:
        sequence = claim.sequence
        try:
            await self._play(run, played, claim)
        except Fault as fault:
            # One that failed before proves nothing, and a resumed run must get past it.
            is_new = not run.queue.has_faulted(sequence)
            if fault.kind == "blocked":
                self._blocks.hold(played.key, fault, partial(run.record_fault, sequence, fault), is_new=is_new)
                return
            self._faults_in_a_row += is_new
            run.record_fault(sequence, fault)
            self._halt_if_hopeless(fault)
        else:
            run.record_result(sequence)

    def _halt_if_hopeless(self, fault: Fault) -> None:
        count = self._faults_in_a_row
        never_answered = not any(run.spending.calls for run in self._runs)
        if never_answered and fault.kind == "rejected" and count >= _REJECTIONS_AT_THE_START:
            raise Halt("refused", f"The provider rejected the first {count} episodes. The last: {fault}") from None
        if count >= _FAULTS_IN_A_ROW:
            raise Halt("outage", f"{count} episodes in a row met a fault. The last: {fault}") from None

    async def _play(self, run: ActiveRun, played: PlayedEpisode, claim: Claim) -> None:
        while request := played.request:
            await self._budget.reserve(claim, request)
            self._shutdown.check()
            asked = time.monotonic()
            try:
                reply = await self._source.model.reply(request, partial(self._discard, run, played, claim, request))
            except (Fault, Halt):
                raise
            except (Exception, asyncio.CancelledError) as error:
                if (task := asyncio.current_task()) and task.cancelling():  # by us, and not by the model's own doing
                    raise
                raise Fault("internal", self._trace(error)) from None
            if block := second_filtering(played.replies[-1].reply if played.replies else None, reply):
                run.record_discard(played, reply, block.kind)
                raise block
            run.record_reply(played, reply)
            self._blocks.on_reply(reply, asked)
            self._faults_in_a_row = 0
            if len(self._tasks) < self._source.pace.limit:
                self._changed.set()
        if played.conditions.mode == "probe" and played.outcome and played.outcome.allowed is None:
            raise Fault("unanswered", f"None of {TRIES} replies was an acceptable answer.")

    async def _discard(
        self, run: ActiveRun, played: PlayedEpisode, claim: Claim, request: Request, reply: Reply, reason: str
    ) -> None:
        """Records a response that was of no use, and waits for the money to send the request again."""
        try:
            run.record_discard(played, reply, reason)
        except OSError as error:
            raise disk_halt(error) from None
        await self._budget.reserve(claim, request)

    def _trace(self, error: BaseException) -> str:
        return self._source.redact("".join(traceback.format_exception(error)))
