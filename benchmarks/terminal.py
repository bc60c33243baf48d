"""A program on a pseudo-terminal, timed from a key to what it draws."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
import time
from pathlib import Path

import psutil

_GIVE_UP_AFTER = 120  # seconds


class Terminal:
    def __init__(self, *command: str | Path, columns: int = 200, rows: int = 50) -> None:
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        environment = os.environ | {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
        self._since = time.perf_counter()
        self._child = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
        self._process = psutil.Process(self._child.pid)
        self._most_bytes = 0
        os.close(theirs)

    @property
    def megabytes(self) -> float:
        """Returns the most memory that the program was seen to hold."""
        return self._most_bytes / 1e6

    def seconds_until(self, text: str, keys: str = "") -> float:
        """Returns the seconds until the text is drawn, from `keys` or else from the start."""
        if keys:
            self._since = time.perf_counter()
            os.write(self._ours, keys.encode())
        drawn = b""
        while text.encode() not in drawn:
            if time.perf_counter() - self._since > _GIVE_UP_AFTER:
                raise TimeoutError(f"{text!r} was never drawn.")
            drawn += self._read(0.05)
        return time.perf_counter() - self._since

    def settle(self, quiet: float = 0.3) -> None:
        while self._read(quiet):
            pass

    def idle(self, seconds: float) -> tuple[float, int]:
        """Returns the share of a core that the program used meanwhile, and the bytes that it wrote."""
        cpu, end, written = sum(self._process.cpu_times()[:2]), time.perf_counter() + seconds, 0
        while time.perf_counter() < end:
            written += len(self._read(0.1))
        return (sum(self._process.cpu_times()[:2]) - cpu) / seconds, written

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        os.close(self._ours)

    def _read(self, timeout: float) -> bytes:
        self._most_bytes = max(self._most_bytes, self._process.memory_info().rss)
        return os.read(self._ours, 1 << 20) if select.select([self._ours], [], [], timeout)[0] else b""
