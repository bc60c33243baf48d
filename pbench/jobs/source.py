"""Says where a launch gets its replies: providers, the simulated model, or a model that a program brings."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any
from urllib.parse import urlsplit

from pbench.errors import Refusal
from pbench.files import canonical_json
from pbench.jobs.active_task import ActiveTask
from pbench.jobs.faults import FaultWatch
from pbench.jobs.shutdown import Shutdown
from pbench.jobs.task import Task
from pbench.models.client import Connection, connect, most_connections
from pbench.models.credentials import find_credentials
from pbench.models.model import Fault, Halt, Model, OnDiscard
from pbench.models.pacing import Pacer
from pbench.models.response import CustomModel
from pbench.models.target import Target, public_endpoint
from pbench.models.weights import served_entry
from pbench.protocol.types import Reply, Request
from pbench.store.records import CUSTOM

_LOCAL_WORKERS = 16
_READ_EVERY = 30  # seconds, as is the next
_LOOK_EVERY = 0.5
_FILES_A_TASK = 3  # that stay open: its journal and its two locks


class LocalModel:
    """Gives a model that has no provider a deadline and a steady pace."""

    throttled = 0
    notice = None
    paused = False
    is_open = True

    def __init__(self, model: Model, max_workers: int, timeout: float) -> None:
        self.model, self._timeout = model, timeout
        self.limit = max_workers or _LOCAL_WORKERS
        self.in_flight = 0

    async def reply(self, request: Request, on_discard: OnDiscard) -> Reply:
        self.in_flight += 1
        try:
            await asyncio.sleep(0)  # a model that never waits must not starve the heartbeat
            async with asyncio.timeout(self._timeout):
                return await self.model.reply(request)
        except TimeoutError:
            raise Fault("timeout", f"No reply came within {self._timeout:g} s.") from None
        finally:
            self.in_flight -= 1


class Source:
    """One model of a launch, with the tasks that ask it. When it fails, only those tasks stop."""

    pace: Pacer | LocalModel  # which `make_sources` sets, as it does the next
    key_group: int  # sources on the same keys have the same
    model: Connection | LocalModel  # once it is open

    def __init__(self, tasks: Sequence[ActiveTask], shutdown: Shutdown) -> None:
        self.tasks, self._shutdown = tasks, shutdown
        self.target = tasks[0].task.target
        self.credentials = next(one.task for one in tasks if one.queue.left()).credentials()
        self.faults = FaultWatch(tasks, has_provider=self.credentials is not None)
        self.served: dict[str, Any] | None = None
        self.halt: Halt | None = None
        self.open_episodes = 0

    @property
    def keys(self) -> Hashable:
        """Returns what is equal for two models whose requests count against the same limits."""
        server, credentials = urlsplit(public_endpoint(self.target) or "").netloc, self.credentials
        return credentials and (server or self.target.provider, credentials.keys, tuple(credentials.headers.items()))

    def has_room(self, load: int) -> bool:
        """Says whether an episode may start, with `load` open on its keys. A lone one tests the provider."""
        return load < self.pace.limit if self.pace.is_open and not self.pace.paused else not self.open_episodes

    async def open(self, stack: AsyncExitStack) -> None:
        if isinstance(self.pace, LocalModel):
            self.model, self.served = self.pace, _class_of(self.target, self.pace.model)
            return
        assert self.credentials is not None
        try:
            opening = connect(self.target, self.credentials, self.pace, before_send=self.check, warn=self.warn)
            self.model = await stack.enter_async_context(opening)
            self.served = self.model.served_entry
        except Halt as halt:
            self.stop(halt)

    async def watch_weights(self) -> None:
        """Reads the weights after an outage, every half minute, and once this model's work is done."""
        due, was_busy = time.monotonic() + _READ_EVERY, True
        while isinstance(self.model, Connection):
            await asyncio.sleep(_LOOK_EVERY)
            is_busy = bool(self.open_episodes or any(task.queue.left() for task in self.tasks))
            if self.model.was_down or time.monotonic() >= due or (was_busy and not is_busy):
                due, self.model.was_down = time.monotonic() + _READ_EVERY, False
                await self.read_weights()
            was_busy = is_busy

    async def read_weights(self) -> None:
        positions = {task: task.position for task in self.tasks if task.needs_reading}
        if positions and self.credentials and (served := await served_entry(self.target, self.credentials)):
            with self._shutdown.on_failure():
                for task, position in positions.items():
                    task.take_reading(served, position)

    def check(self) -> None:
        """Raises Halt if no more requests may be sent."""
        if halt := self._shutdown.halt or self.halt:
            raise Halt(halt.reason, str(halt))

    def stop(self, halt: Halt) -> None:
        """Stops this model's tasks if its provider is the cause, and else the whole launch."""
        if halt.reason in ("parser", "weights"):  # that task has stopped itself, and the others may be sound
            return
        if halt.reason not in ("refused", "quota", "outage"):
            self._shutdown.begin(halt)
        elif not self._shutdown.halt:
            self.halt = self.halt or halt

    def warn(self, warning: str) -> None:
        self.tasks[0].alerts.add(warning)


def make_sources(tasks: Sequence[ActiveTask], own_model: Model | None, shutdown: Shutdown) -> list[Source]:
    """Returns a source for each model that has episodes left. Those on the same keys share their pacing."""
    by_model, by_keys = defaultdict(list), defaultdict(list)
    for one in tasks:
        own = one.entry.folder if one.task.identity.simulated else None  # each task simulates its model itself
        by_model[canonical_json([one.task.target, one.task.terms.headers, own])].append(one)
    for source in (Source(users, shutdown) for users in by_model.values() if any(one.queue.left() for one in users)):
        if source.target.provider == CUSTOM and own_model is None:
            raise Refusal("This run's model was given by a program. Pass it to `pbench.api.run` again to continue.")
        by_keys[source.keys].append(source)

    most = max((most_connections() - _FILES_A_TASK * len(tasks)) // (len(by_keys) or 1), 1)
    for number, group in enumerate(by_keys.values()):
        workers = min(filter(None, (one.task.terms.max_workers for source in group for one in source.tasks)), default=0)
        pacer = Pacer(workers, most)
        for source in group:
            source.key_group = number
            if not source.credentials:
                model = own_model or source.tasks[0].task.simulated_model()
                source.pace = LocalModel(model, workers, source.target.timeout)
                continue
            source.pace = pacer.sibling()
            if workers > most:
                source.warn(f"The limit on open files (ulimit -n) leaves room for only {most:,} requests in flight.")
    return [source for group in by_keys.values() for source in group]


def require_own_weights(tasks: Sequence[Task], own_model: Model | None) -> None:
    """Refuses the tasks if one would be answered by other weights than its own."""

    def served(task: Task) -> dict[str, Any] | None:
        if task.target.provider == CUSTOM:
            return _class_of(task.target, own_model)
        try:
            credentials = find_credentials(task.target, task.terms.headers)
        except Refusal:  # a task with nothing left needs none
            return None
        return asyncio.run(served_entry(task.target, credentials))

    with ThreadPoolExecutor(16) as pool:  # threads, because a notebook's event loop is already running
        for refusal in filter(None, [*pool.map(lambda task: task.other_weights(served(task)), tasks)]):
            raise Refusal(refusal, setting="same_weights")


def _class_of(target: Target, model: Model | None) -> dict[str, Any] | None:
    """Returns what stands for the weights of a program's own model."""
    if target.provider != CUSTOM or model is None:
        return None
    kind = type(model.model if isinstance(model, CustomModel) else model)
    return {"class": f"{kind.__module__}.{kind.__qualname__}"}
