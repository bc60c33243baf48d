"""Appends events to a journal, and reads them back."""

import os
from collections.abc import Iterable
from pathlib import Path

from pbench.files import append_to, from_json, to_json
from pbench.store.records import Event, Replied


class JournalWriter:
    """Writes for the holder of the run's lock. An event is with the operating system when `write` returns."""

    def __init__(self, path: Path, whole_size: int) -> None:
        self._file = path.open("ab", buffering=0)
        self._file.truncate(whole_size)  # drops half a line that a killed process left

    def write(self, event: Event) -> int:
        """Appends the event, and returns the length of its line."""
        line = to_json(event) + b"\n"
        append_to(self._file, line)
        return len(line)

    def sync(self) -> None:
        """Makes what was written outlast a power cut too."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def read_event(line: bytes) -> Event:
    event: Event = from_json(line, Event)
    return event


def read_replies(journal: Path, offsets: Iterable[int]) -> list[Replied]:
    replies = []
    with journal.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            replies.append(from_json(file.readline(), Replied))
    return replies
