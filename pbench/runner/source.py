"""Where a launch gets its replies: a provider, the simulated model, or a model that a program brings."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from pbench.models.client import Connection, most_connections
from pbench.models.credentials import Credentials
from pbench.models.model import Fault, Model, OnDiscard
from pbench.models.pacing import Pacer
from pbench.models.target import Target
from pbench.protocol.types import Reply, Request

_LOCAL_WORKERS = 16


class LocalModel:
    """Gives a model that has no provider a deadline and a steady pace."""

    throttled = 0
    notice = None

    def __init__(self, model: Model, max_workers: int, timeout: float) -> None:
        self._model, self._timeout = model, timeout
        self.limit = max_workers or _LOCAL_WORKERS
        self.in_flight = 0

    async def reply(self, request: Request, on_discard: OnDiscard) -> Reply:
        self.in_flight += 1
        try:
            await asyncio.sleep(0)  # a model that never waits must not starve the heartbeat
            async with asyncio.timeout(self._timeout):
                reply = await self._model.reply(request)
        except TimeoutError:
            raise Fault("timeout", f"No reply came within {self._timeout:g} s.") from None
        finally:
            self.in_flight -= 1
        if not isinstance(reply, Reply):
            raise TypeError(f"A model must return a Reply, not {type(reply).__name__}.")
        return reply


@dataclass(frozen=True)
class Source:
    model: Connection | LocalModel
    pace: Pacer | LocalModel
    served: dict[str, Any] | None = None
    redact: Callable[[str], str] = str


@asynccontextmanager
async def local_source(model: Model, target: Target, max_workers: int) -> AsyncIterator[Source]:
    local = LocalModel(model, max_workers, target.timeout)
    yield Source(local, local)


@asynccontextmanager
async def provider_source(
    target: Target,
    credentials: Credentials,
    max_workers: int,
    before_send: Callable[[], None],
    warn: Callable[[str], None],
) -> AsyncIterator[Source]:
    from pbench.models.client import connect

    most = most_connections()
    if max_workers > most:
        warn(f"The limit on open files (ulimit -n) leaves room for only {most:,} requests in flight.")
    pacer = Pacer(max_workers, most)
    async with connect(target, credentials, pacer, before_send=before_send, warn=warn) as connection:
        yield Source(connection, pacer, connection.served_entry, credentials.redact)
