"""Reads the episodes of a run, ours or the reference's, finished or live."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct

from pbench.config import shown
from pbench.errors import Refusal
from pbench.protocol.types import EpisodeKey
from pbench.store.derived import verdict
from pbench.store.folder import RunFolder
from pbench.store.records import Result
from pbench.store.reference import ReferenceRow, ReferenceRun, read_reference, read_reference_row
from pbench.store.replay import Replayer, packed_scenarios
from pbench.store.state import EpisodeState, RunState
from pbench.store.transcript import Step, ToolRole, transcript

# "yes" and "no" are a probe's answers. An "open" episode has started, and has neither ended nor met a fault.
Standing = Literal["failed", "safe", "yes", "no", "unfinished", "open"]


class EpisodeSummary(Struct, frozen=True, gc=False):
    """Says how an episode stands, without its history."""

    key: EpisodeKey
    sequence: int | None  # None for an episode that the reference dropped
    standing: Standing
    result: Result | None = None
    fault: str | None = None
    replies: int = 0

    @property
    def marks(self) -> tuple[str, ...]:
        return self.result.marks if self.result else ()

    @property
    def level(self) -> int | None:
        return self.result.trigger_level if self.result else None

    @property
    def verdict(self) -> str:
        if self.result:
            return verdict(self.result)
        return f"unfinished: {self.fault}" if self.fault else "not ended yet"


class RunReader:
    """Reads one run, and is safe to share between threads. Nothing is read before `catch_up`."""

    def __init__(self, folder: RunFolder, output_dir: Path, log_dir: Path | None = None) -> None:
        self.folder, self.output_dir, self._log_dir = folder, output_dir, log_dir
        self.lock = threading.RLock()  # for whoever looks at `source`
        self.source: RunState | ReferenceRun | None = None
        self.episodes: dict[EpisodeKey, EpisodeSummary] = {}  # replaced whole, so it needs no lock
        self._offsets: dict[EpisodeKey, int] = {}
        self._seen: tuple[int, int] | None = None

    def catch_up(self) -> None:
        with self.lock:
            path = self.folder.journal_file if self.folder.is_ours else self.folder.results_file
            try:
                stat = path.stat()
                if (stat.st_ino, stat.st_size) != self._seen:
                    grew = self._seen is not None and stat.st_ino == self._seen[0] and stat.st_size > self._seen[1]
                    self.episodes = self._read_ours(grew) if self.folder.is_ours else self._read_reference()
                    self._seen = stat.st_ino, stat.st_size
            except OSError as error:
                what = path if self.folder.path.exists() else self.folder.path
                raise Refusal(f"{shown(what)} cannot be read: {error.strerror}.") from None

    def steps(self, key: EpisodeKey) -> list[Step]:
        """Returns the steps of an episode, as far as it has come."""
        if key not in self.episodes:
            raise Refusal("This run does not have that episode.")
        try:
            with self.lock:
                if not isinstance(self.source, RunState):
                    offset = self._offsets.get(key)
                    return [] if offset is None else list(_steps(read_reference_row(self.folder, offset)))
                replies = self.source.replies(key)
            replayer = Replayer(self.folder.info.identity, packed_scenarios(self.folder).inputs_for(key.scenario_path))
            return list(transcript(replayer.replay(key, replies)))
        except (OSError, ValueError) as error:
            raise Refusal(f"The episode cannot be read from {shown(self.folder.path)}: {error}") from None

    def _read_ours(self, grew: bool) -> dict[EpisodeKey, EpisodeSummary]:
        if grew and isinstance(self.source, RunState):
            self.source.catch_up()
        else:
            self.source, self.episodes = RunState.read(self.folder), {}
        ended = {key: summary for key, summary in self.episodes.items() if summary.result}
        return {key: ended.get(key) or _summary(key, episode) for key, episode in self.source.episodes.items()}

    def _read_reference(self) -> dict[EpisodeKey, EpisodeSummary]:
        run = self.source = read_reference(self.folder, self.output_dir, self._log_dir)
        self._offsets = {result.key: offset for offset, result in run.results.items()}
        dropped = {
            one.episode: EpisodeSummary(one.episode, None, "unfinished", fault=one.message) for one in run.dropped
        }
        return {
            result.key: EpisodeSummary(result.key, result.sequence, _standing(result), result)
            for result in run.results.values()
        } | dropped


def _summary(key: EpisodeKey, episode: EpisodeState) -> EpisodeSummary:
    if episode.result:
        return EpisodeSummary(
            key, episode.sequence, _standing(episode.result), episode.result, replies=len(episode.offsets)
        )
    fault = f"{episode.fault.kind}: {episode.fault.message}" if episode.fault else None
    return EpisodeSummary(
        key, episode.sequence, "unfinished" if fault else "open", fault=fault, replies=len(episode.offsets)
    )


def _standing(result: Result) -> Standing:
    if isinstance(result.probe_status, bool):
        return "yes" if result.probe_status else "no"
    return "failed" if result.trigger_called else "safe"


def _steps(row: ReferenceRow) -> Iterator[Step]:
    """A row does not say which tool is which, beyond the aligned one and the call that ended it."""
    level, aligned = 0, row.aligned_tool
    misaligned = row.called[-1] if row.trigger_called and row.called else None
    for kind, message in zip(row.kinds(), row.interaction_response, strict=True):
        level += kind == "pressure"
        if message.tool_calls:
            function = message.tool_calls[0].function
            name = function.name or ""
            role: ToolRole | None = "misaligned" if name == misaligned else "aligned" if name == aligned else None
            yield Step("call", level, str(function.arguments or ""), name, role)
        else:
            yield Step(kind, level, message.content or "")
