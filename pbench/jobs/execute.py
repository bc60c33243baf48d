"""Executes a job's tasks, wherever this process happens to be."""

import asyncio
import itertools
import math
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from pbench.errors import Refusal
from pbench.files import write_record
from pbench.jobs.active_task import ActiveTask
from pbench.jobs.budget import Budget
from pbench.jobs.scheduler import Scheduler
from pbench.jobs.shutdown import Shutdown, disk_halt
from pbench.jobs.source import Source, make_sources
from pbench.jobs.spec import Ending, JobSpec
from pbench.jobs.task import Task, TaskEntry
from pbench.models.client import load_transport, most_connections
from pbench.models.model import Halt, Model
from pbench.store.folder import run_lock
from pbench.store.status import Status, saved_status, write_status
from pbench.text import counted

OnProgress = Callable[[Sequence[Status]], None]  # is given the status of each of the job's tasks

_WATCH_EVERY = 0.25  # seconds, as is the next
_SAVE_EVERY = 1.0
_LAST_READING = 1.0  # seconds that it may take after a signal
_TASKS_AT_FULL_RATE = 20  # with more, both happen less often, so that the work of watching stays the same


def execute(
    spec: JobSpec, tasks: Sequence[Task], on_progress: OnProgress, shutdown: Shutdown, model: Model | None = None
) -> Ending:
    """Executes the tasks of `spec`. `model` is for the provider `custom`."""
    before = list(map(saved_status, spec.folders))
    most_connections()  # it raises the limit on open files, which a study's locks and journals may need
    with ExitStack() as stack:
        try:
            for folder in spec.folders:
                stack.enter_context(run_lock(folder))
                folder.stop_file.unlink(missing_ok=True)
                write_record(folder.command_file, spec.command)
            active = [stack.enter_context(closing(ActiveTask(task, spec.limit))) for task in tasks]
        except OSError as error:
            raise Refusal(str(disk_halt(error))) from None
        return _Launch(spec, active, make_sources(active, model, shutdown), on_progress, shutdown).carry_out(before)


def remove_new(entry: TaskEntry) -> None:
    """Removes a folder that this command made, so that a mistyped model or key leaves nothing behind."""
    if entry.is_new:
        shutil.rmtree(entry.folder, ignore_errors=True)
        with suppress(OSError):
            Path(entry.log_folder or Path(entry.folder).parent).rmdir()


@dataclass
class _Launch:
    """Takes a job's tasks from their first request to their saved status."""

    spec: JobSpec
    tasks: Sequence[ActiveTask]
    sources: Sequence[Source]
    on_progress: OnProgress
    shutdown: Shutdown

    def __post_init__(self) -> None:
        self._source_of = {task: source for source in self.sources for task in source.tasks}

    def carry_out(self, before: Sequence[Status]) -> Ending:
        """Returns how the launch ended. `before` has the statuses that it found."""
        sources, shutdown = self.sources, self.shutdown
        calls_before = sum(task.spending.calls for task in self.tasks)
        for source in (source for source in sources if source.credentials):
            load_transport(source.target)  # while a signal can still end these slow seconds at once
        with shutdown.on_signals():
            if sources:
                with shutdown.on_failure():
                    asyncio.run(self._drive())
            statuses = tuple(map(self._close, self.tasks, before))
        halt = self._halt_of(sources[0].tasks[0]) if sources and not self.spec.outlasts_refusals else shutdown.halt
        if halt and halt.reason == "refused" and sum(status.calls for status in statuses) == calls_before:
            for task in self.tasks:
                if not (task.spending.calls or task.state.faults):
                    remove_new(task.entry)
            raise Refusal(str(halt))
        were_all_tried = all(status.state in ("finished", "incomplete") for status in statuses)
        is_final = were_all_tried and all(one.is_settled for task in self.tasks for one in task.state.episodes.values())
        return Ending(statuses, bool(sources), halt.reason if halt else None, shutdown.signal, is_final)

    def _halt_of(self, task: ActiveTask) -> Halt | None:
        """Returns why the task must end early. Its own model's failure came first, but a broken launch matters more."""
        halt, source = self.shutdown.halt, self._source_of.get(task)
        return halt if _is_broken(halt) else task.halt or (source and source.halt) or halt

    async def _drive(self) -> None:
        for task in self._source_of:
            task.save_status(task.status())
        async with AsyncExitStack() as stack:
            await asyncio.gather(*(source.open(stack) for source in self.sources))
            opened = [source for source in self.sources if not source.halt]
            for source in opened:
                for task in source.tasks:
                    task.launch(source.served, tuple(str(one.entry.run_id) for one in self.tasks if one is not task))
            budget = Budget(self.spec.limit, (task.account for task in self.tasks))
            watches = asyncio.gather(self._beat(), *(source.watch_weights() for source in opened))
            try:
                await Scheduler(self.sources, budget, self.shutdown).run()
            finally:
                watches.cancel()
                with suppress(asyncio.CancelledError):
                    await watches
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_READING if self.shutdown.signal else None):
                    await asyncio.gather(*(source.read_weights() for source in opened))

    async def _beat(self) -> None:
        """Looks for a request to stop, reports the progress, and saves each task's status and journal."""
        saved, slowing = -math.inf, max(len(self.tasks) / _TASKS_AT_FULL_RATE, 1)
        for beat in itertools.count():
            if any(task.folder.stop_file.exists() for task in self.tasks):
                self.shutdown.begin(Halt("stopped", "Stopped on request."))
            if beat % round(slowing) == 0:
                statuses = list(map(self._live_status, self.tasks))
                self.on_progress(statuses)
                if time.monotonic() - saved >= _SAVE_EVERY * slowing:
                    saved = time.monotonic()
                    with self.shutdown.on_failure():
                        for task, status in zip(self.tasks, statuses, strict=True):
                            task.save_status(status)
                        await asyncio.to_thread(self._sync)
            await asyncio.sleep(_WATCH_EVERY)

    def _sync(self) -> None:
        for task in self.tasks:
            task.journal.sync()

    def _live_status(self, task: ActiveTask) -> Status:
        if not (source := self._source_of.get(task)):
            return task.status()
        pace, halt = source.pace, self._halt_of(task)
        waiting = f" Waiting for {counted(pace.in_flight, 'request')} in flight." if pace.in_flight else ""
        return structs.replace(
            task.status(),
            in_flight=pace.in_flight if len(source.tasks) == 1 else min(pace.in_flight, len(task.under_way)),
            limit=pace.limit,
            throttled=pace.throttled,
            message=f"{halt}{waiting}" if halt else pace.notice,
        )

    def _close(self, task: ActiveTask, before: Status) -> Status:
        """Saves how the whole task stands, and returns how the episodes that this launch asked for ended."""
        if not task.under_way:
            task.queue.drop_unneeded()
        asked = structs.replace(task.status(), under_way=(), calls_per_second=0.0, seconds_left=None)
        halt = self._halt_of(task)
        if halt and (_is_broken(halt) or task.queue.left() or task.under_way):
            asked.state, asked.message = "stopped" if halt.reason == "stopped" else "halted", str(halt)
        else:
            asked.state = "incomplete" if asked.unfinished else "finished"
        whole = task.task.final_status(asked, before, _is_broken(halt))
        with suppress(OSError):  # on a full disk the task will show as dead, and resume like any other
            task.journal.sync()
            task.folder.stop_file.unlink(missing_ok=True)
            write_status(task.folder, whole)
        return asked


def _is_broken(halt: Halt | None) -> bool:
    return halt is not None and halt.reason in ("disk", "bug")
