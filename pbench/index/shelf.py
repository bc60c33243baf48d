"""One run's rows of one table: Parquet parts that never change, and a state that says how far they go."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from pbench.files import from_json, replacing, to_json
from pbench.index.bookmarks import Bookmark, Rewritten, signature
from pbench.index.engine import Connection
from pbench.index.parquet import join_parts, write_parts
from pbench.store.folder import waiting_lock

_MOST_PROBLEMS = 20  # of one shelf; a file of noise would give thousands
_SMALL_PART = 1 << 20  # bytes
_MOST_SMALL_PARTS = 16


class State(Struct):
    recipe: str  # what made the parts; under another, they are made again
    parts: dict[str, int] = {}  # the size of each, in order
    bookmarks: dict[str, Bookmark] = {}
    problems: list[str] = []
    notes: dict[str, Any] = {}  # whatever else the loader must remember

    def new_lines(self, path: Path, is_live: bool) -> Iterator[tuple[int, bytes]]:
        """Up to where the file ends at this call, however much later they are read."""
        return self.bookmarks.setdefault(path.name, Bookmark()).new_lines(path, signature(path), is_live)

    def new_records(self, path: Path, kind: Any, is_live: bool) -> Iterator[Any]:
        """A line that is not of that kind is reported, and passed over."""
        return self._decoded(self.new_lines(path, is_live), path, kind)

    def is_current(self, sources: object) -> bool:
        """For a loader that reads all or nothing. `sources` must change whenever its rows would."""
        now = to_json(sources).decode()
        if self.notes.get("sources", now) != now:
            raise Rewritten
        loaded, self.notes["sources"] = "sources" in self.notes, now
        return loaded

    def report_line(self, path: Path, problem: str) -> None:
        self.report(f"line {self.bookmarks[path.name].line} of {path.name} {problem}")

    def report(self, problem: str) -> None:
        if len(self.problems) <= _MOST_PROBLEMS and problem not in self.problems:
            self.problems.append(problem if len(self.problems) < _MOST_PROBLEMS else "more is damaged than is listed")

    def _decoded(self, lines: Iterator[tuple[int, bytes]], path: Path, kind: Any) -> Iterator[Any]:
        for _, line in lines:
            try:
                if not line.isspace():
                    yield from_json(line, kind)
            except (ValueError, RecursionError) as error:
                self.report_line(path, f"is damaged ({error})")


Loader = Callable[[State], Iterable[Struct]]  # gives the rows that are new since that state, and advances it


class Shelf:
    def __init__(self, folder: Path, table: str, recipe: str) -> None:
        self.folder, self.table = folder, table
        self.state = State(recipe)
        self._state_file = folder / "state.json"

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in self.state.parts]

    def update(self, load: Loader, writer: Callable[[], Connection]) -> None:
        """Saving the state is the one step that takes effect, so being killed leaves at worst a stray file."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with waiting_lock(self.folder / "lock"):
            self.state = self._saved()
            before = to_json(self.state)
            while not self._extend(load, writer):
                self.empty()
            self._join_small_parts(writer)
            if (after := to_json(self.state)) != before:
                with replacing(self._state_file) as file:
                    file.write(after)

    def empty(self) -> None:
        self.state = State(self.state.recipe)

    def strays(self, state: State) -> list[Path]:
        kept = {"lock", self._state_file.name, *state.parts}
        return [path for path in self.folder.iterdir() if path.name not in kept]

    def sweep(self) -> None:
        """Only while nobody else is reading or writing any part."""
        for path in self.strays(self._saved()):
            path.unlink()

    def _saved(self) -> State:
        with suppress(OSError, ValueError):
            saved: State = from_json(self._state_file.read_bytes(), State)
            whole = all((self.folder / name).stat().st_size == size for name, size in saved.parts.items())
            if whole and saved.recipe == self.state.recipe:
                return saved
        return State(self.state.recipe)

    def _extend(self, load: Loader, writer: Callable[[], Connection]) -> bool:
        """Whether it could: what is there may no longer hold."""
        try:
            rows = iter(load(self.state))
            if (first := next(rows, None)) is not None:
                for part in write_parts(writer(), self.table, itertools.chain([first], rows), self.folder):
                    self.state.parts[part.name] = part.stat().st_size
        except Rewritten:
            return False
        return True

    def _join_small_parts(self, writer: Callable[[], Connection]) -> None:
        """Each look at a live run adds one."""
        parts = self.state.parts
        small = list(itertools.takewhile(lambda name: parts[name] < _SMALL_PART, reversed(parts)))[::-1]
        if len(small) > _MOST_SMALL_PARTS:
            joined = join_parts(writer(), [self.folder / name for name in small], self.folder)
            for name in small:
                del parts[name]
            parts[joined.name] = joined.stat().st_size
