"""Brings a launch to an early end, on a signal or a halt."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from pbench.models.model import Halt

_GRACE = 2.5  # seconds that replies in flight are given after a signal, well inside the 10 of `docker stop`


def disk_halt(error: OSError) -> Halt:
    return Halt("disk", f"Cannot write {error.filename or 'the run'}: {error.strerror}. What was written is unharmed.")


class Shutdown:
    """Once a shutdown begins nothing more is sent, but replies in flight are paid for, so they are awaited."""

    def __init__(self) -> None:
        self.halt: Halt | None = None  # the first reason given
        self.signal: int | None = None
        self.pass_on: Callable[[int], None] = lambda number: None  # is given each signal, for a container
        self._deadline = float("inf")

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    def begin(self, halt: Halt) -> None:
        self.halt = self.halt or halt
        if halt.reason == "disk":  # replies could not be kept anyway
            self._deadline = 0

    def interrupt(self, number: int) -> None:
        self.signal = number
        self.begin(Halt("stopped", f"Interrupted by {signal.Signals(number).name}."))
        self._deadline = min(self._deadline, time.monotonic() + _GRACE)
        self.pass_on(number)

    @contextmanager
    def on_failure(self) -> Iterator[None]:
        """Begins the shutdown if the block halts, or cannot write."""
        try:
            yield
        except Halt as halt:
            self.begin(halt)
        except OSError as error:
            self.begin(disk_halt(error))

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Begins the shutdown on a signal. Only the main thread can have signals, and `nohup` keeps its effect."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        with ExitStack() as handlers:
            for number in numbers if threading.current_thread() is threading.main_thread() else ():
                before = signal.signal(number, self._on_signal)
                handlers.callback(signal.signal, number, before)
            yield

    def _on_signal(self, number: int, _frame: object) -> None:
        if self.signal == number == signal.SIGINT:
            os._exit(128 + number)  # every reply is already in the journal
        self.interrupt(number)
