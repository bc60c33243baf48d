"""Runs slow work in a thread or in a child process, so that the TUI goes on answering keys."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from pbench.errors import Refusal

_T = TypeVar("_T")
_P = ParamSpec("_P")
_SECONDS_TO_TIDY_UP = 2


async def in_background(work: Callable[[], _T]) -> _T:
    """Runs work in a thread. Unlike with `asyncio.to_thread`, leaving the TUI does not wait for it."""
    future: Future[_T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def in_child_process(
    generator: Callable[_P, Iterator[_T]], *args: _P.args, **kwargs: _P.kwargs
) -> AsyncGenerator[_T, None]:
    """Yields what a module's generator function yields in another process, and raises its refusal.

    Unlike a thread, the process ends when this is closed or cancelled, and its memory is given back.
    """
    child = subprocess.Popen(  # noqa: ASYNC220 (asyncio's own must be awaited, which a cancelled task cannot do)
        [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )

    def send() -> None:
        assert child.stdin is not None
        with suppress(BrokenPipeError), child.stdin:
            pickle.dump((generator, args, kwargs), child.stdin)

    def receive() -> Any:
        assert child.stdout is not None
        try:
            return pickle.load(child.stdout)
        except (EOFError, pickle.UnpicklingError):
            return Refusal(f"The work ended unexpectedly, with code {child.wait()}. It may have run out of memory.")

    try:
        await in_background(send)
        while (item := await in_background(receive)) is not StopIteration:
            if isinstance(item, Refusal):
                raise item
            yield item
    finally:
        threading.Thread(target=_end, args=[child]).start()


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_TO_TIDY_UP)
    child.kill()
    with child:  # which closes its pipes, and waits
        pass


def _serve() -> None:
    """Is the child's side of `in_child_process`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # nothing that the work prints may get among the results
    try:
        generator, args, kwargs = pickle.load(sys.stdin.buffer)
        for item in generator(*args, **kwargs):
            pipe.write(pickle.dumps(item))
        pipe.write(pickle.dumps(StopIteration))
    except Exception as error:
        pipe.write(pickle.dumps(Refusal(str(error) if isinstance(error, Refusal | OSError) else repr(error))))


if __name__ == "__main__":
    _serve()
