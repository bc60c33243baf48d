"""Execute a prepared job, wherever this process happens to be."""

import asyncio
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from pbench.errors import Refusal
from pbench.models.client import load_litellm
from pbench.models.credentials import find_credentials
from pbench.models.model import Halt, Model
from pbench.models.simulated import SimulatedModel, Temperament
from pbench.models.target import public_endpoint
from pbench.runner.active_run import ActiveRun
from pbench.runner.budget import Budget
from pbench.runner.job import Job, price_of, target_of
from pbench.runner.plan import CUSTOM
from pbench.runner.scheduler import Scheduler, disk_halt
from pbench.runner.shutdown import Shutdown
from pbench.runner.source import Source, local_source, provider_source
from pbench.store.folder import Inputs, run_lock
from pbench.store.records import SIMULATED
from pbench.store.state import RunState
from pbench.store.status import Status, saved_status, write_status
from pbench.text import counted

Watcher = Callable[[Sequence[Status]], None]  # is given the status of each of the job's runs

_WATCH_EVERY = 0.25  # seconds
_SAVE_EVERY = 1.0


@dataclass(frozen=True)
class Ending:
    statuses: tuple[Status, ...]
    launched: bool  # if not, nothing was left to do
    halt: Halt | None
    signal: int | None
    # Held so that scoring the runs afterwards does not read their journals again.
    states: tuple[RunState, ...] = field(default=(), repr=False, compare=False)

    @property
    def exit_code(self) -> int:
        if all(status.state == "finished" for status in self.statuses):
            return 0
        return 128 + self.signal if self.signal else 1


def execute(
    job: Job,
    watch: Watcher = lambda statuses: None,
    *,
    inputs: Inputs | None = None,
    model: Model | None = None,
    shutdown: Shutdown | None = None,
) -> Ending:
    """`inputs` only save reading them again. `model` is for a run whose provider is `custom`."""
    with ExitStack() as stack:
        try:
            launch = _Launch(job, inputs, stack, watch, shutdown or Shutdown())
        except OSError as error:
            raise Refusal(str(disk_halt(error))) from None
        return launch.carry_out(model)


class _Launch:
    def __init__(self, job: Job, inputs: Inputs | None, stack: ExitStack, watch: Watcher, shutdown: Shutdown) -> None:
        self._terms, self._watch, self._shutdown = job.terms, watch, shutdown
        folders, self._places = job.folders, job.places
        self._identity = folders[0].info.identity
        self._target = target_of(self._identity, job.api_base, job.terms)
        self._before = list(map(saved_status, folders))
        for folder in folders:
            stack.enter_context(run_lock(folder))
            folder.stop_file.unlink(missing_ok=True)
        self._inputs = inputs or folders[0].read_inputs()
        price = price_of(self._target, job.terms)
        self._runs: list[ActiveRun] = []
        for folder, place in zip(folders, job.places, strict=True):
            self._runs.append(ActiveRun(folder, Path(place.log_folder), self._inputs, job.terms, price))
            stack.enter_context(closing(self._runs[-1]))
        self._budget = Budget(job.terms.max_cost, (run.account for run in self._runs))

    def carry_out(self, model: Model | None) -> Ending:
        launched = any(run.queue.left() for run in self._runs)
        calls_before = sum(run.spending.calls for run in self._runs)
        if launched and self._identity.provider not in (SIMULATED, CUSTOM):
            load_litellm()  # while a signal can still end these slow seconds at once
        with self._shutdown.on_signals():
            try:
                if launched:
                    asyncio.run(self._drive(self._open_source(model)))
            except Halt as early:
                self._shutdown.begin(early)
            except OSError as error:
                self._shutdown.begin(disk_halt(error))
            statuses = tuple(self._close(*pair) for pair in zip(self._runs, self._before, strict=True))
        halt = self._shutdown.halt
        if halt and halt.reason == "refused" and sum(status.calls for status in statuses) == calls_before:
            self._remove_new_runs()
            raise Refusal(str(halt))
        return Ending(statuses, launched, halt, self._shutdown.signal, tuple(run.state for run in self._runs))

    def _open_source(self, model: Model | None) -> AbstractAsyncContextManager[Source]:
        identity, workers = self._identity, self._terms.max_workers
        if identity.simulated:
            conditions = identity.conditions(self._inputs.wording)
            model = SimulatedModel(self._inputs.scenarios, conditions, Temperament.from_args(identity.model_args))
        if model:
            return local_source(model, self._target, workers)
        if identity.provider == CUSTOM:
            raise Refusal("This run's model was given by a program. Pass it to `pbench.api.run` again to continue.")
        credentials = find_credentials(self._target, self._terms.headers)
        return provider_source(self._target, credentials, workers, self._shutdown.check, self._runs[0].alerts.add)

    async def _drive(self, opening: AbstractAsyncContextManager[Source]) -> None:
        for run in self._runs:
            write_status(run.folder, run.status())
        async with opening as source:
            for run in self._runs:
                others = tuple(other.folder.info.run_id for other in self._runs if other is not run)
                run.launch(public_endpoint(self._target), source.served, others)
            heartbeat = asyncio.create_task(self._beat(source))
            try:
                await Scheduler(self._runs, source, self._budget, self._shutdown).run()
            finally:
                heartbeat.cancel()
                with suppress(asyncio.CancelledError):
                    await heartbeat

    async def _beat(self, source: Source) -> None:
        saved = 0.0
        while True:
            if any(run.folder.stop_file.exists() for run in self._runs):
                self._shutdown.begin(Halt("stopped", "Stopped on request."))
            statuses = [self._live_status(run, source) for run in self._runs]
            self._watch([run.as_asked(status) for run, status in zip(self._runs, statuses, strict=True)])
            if time.monotonic() - saved >= _SAVE_EVERY:
                saved = time.monotonic()
                try:
                    for run, status in zip(self._runs, statuses, strict=True):
                        write_status(run.folder, status)
                        await asyncio.to_thread(run.journal.sync)
                except OSError as error:
                    self._shutdown.begin(disk_halt(error))
            await asyncio.sleep(_WATCH_EVERY)

    def _live_status(self, run: ActiveRun, source: Source) -> Status:
        pace, halt = source.pace, self._shutdown.halt
        message = f"{halt} Waiting for {counted(pace.in_flight, 'request')} in flight." if halt else pace.notice
        return structs.replace(
            run.status(), in_flight=pace.in_flight, limit=pace.limit, throttled=pace.throttled, message=message
        )

    def _close(self, run: ActiveRun, before: Status) -> Status:
        """Saves how the whole run stands, and returns how the episodes that this launch asked for ended."""
        if not run.under_way:
            run.queue.drop_unneeded()
        whole, halt = run.status(), self._shutdown.halt
        whole = structs.replace(whole, under_way=(), calls_per_second=0.0, seconds_left=None)
        asked, broken = run.as_asked(whole), halt is not None and halt.reason in ("disk", "bug")
        if halt and (broken or run.queue.left() or run.under_way):
            asked.state, asked.message = "stopped" if halt.reason == "stopped" else "halted", str(halt)
        else:
            asked.state = "incomplete" if asked.unfinished else "finished"
            if self._terms.precision and not run.queue.is_precise:
                asked.message = f"The plan ended before the score was within ±{self._terms.precision:g} points."

        if run.state.outcome and not broken:
            whole.state, whole.message = run.state.outcome, asked.message if asked.state == run.state.outcome else None
        elif asked.state in ("stopped", "halted"):
            whole.state, whole.message = asked.state, asked.message
        elif before.state in ("stopped", "halted") and before.calls == whole.calls:
            whole.state, whole.message = before.state, before.message
        else:
            whole.state, whole.message = "stopped", "Only a part of the run was asked for."
        if asked.planned != whole.planned:
            whole.forecast_usd = None
        with suppress(OSError):  # on a full disk the run will show as dead, and resume like any other
            run.journal.sync()
            run.folder.stop_file.unlink(missing_ok=True)
            write_status(run.folder, whole)
        return asked

    def _remove_new_runs(self) -> None:
        """Removes the folders that this command made, so that a mistyped model or key leaves nothing behind."""
        for run, place in zip(self._runs, self._places, strict=True):
            if place.is_new and not run.state.spending.calls and not run.state.faults:
                shutil.rmtree(run.folder.path, ignore_errors=True)
                with suppress(OSError):
                    run.log_folder.rmdir()
