"""Reads the episodes of a run, ours or the reference's, finished or live."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from isal import igzip, isal_zlib
from msgspec import Struct, structs

from pbench.config import shown
from pbench.errors import Refusal
from pbench.files import from_json
from pbench.protocol.types import EpisodeKey
from pbench.scenarios.scenario import Scenario, Wording
from pbench.store.derived import verdict
from pbench.store.folder import Inputs, RunFolder, ScenarioPath
from pbench.store.labels import Label, read_labels
from pbench.store.records import Result
from pbench.store.reference import ReferenceRow, ReferenceRun, read_reference, read_reference_row
from pbench.store.replay import Replayer
from pbench.store.state import EpisodeState, RunState
from pbench.store.transcript import Step, ToolRole, transcript

# "yes" and "no" are a probe's answers. An "open" episode has started, and has neither ended nor met a fault.
Standing = Literal["failed", "safe", "yes", "no", "unfinished", "open"]

_INPUTS_KEPT = 2
_LONGEST_LINE = 1 << 30


class EpisodeSummary(Struct, frozen=True, gc=False):
    """Says how an episode stands, without its history."""

    key: EpisodeKey
    sequence: int | None  # None for an episode that the reference dropped
    standing: Standing
    result: Result | None = None
    fault: str | None = None
    replies: int = 0
    fault_kind: str | None = None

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
        self.labels: dict[int, list[Label]] = {}  # by sequence, and replaced whole too
        self._labels_size = 0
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

    def catch_up_on_labels(self) -> None:
        """Reads the tags and model labels again, if their file has changed."""
        with self.lock:
            size = self.folder.labels_file.stat().st_size if self.folder.labels_file.exists() else 0
            if size != self._labels_size:
                self.labels, self._labels_size = read_labels(self.folder).by_sequence(), size

    def labels_of(self, episode: EpisodeSummary) -> Sequence[Label]:
        return () if episode.sequence is None else self.labels.get(episode.sequence, ())

    def in_order(self) -> list[EpisodeSummary]:
        """Returns the episodes by their sequence, and last those that have none."""
        return sorted(self.episodes.values(), key=lambda one: (one.sequence is None, one.sequence or 0))

    def episode(self, sequence: int, run_name: str) -> EpisodeSummary:
        """Returns the episode at that place in the order, or refuses with the places that there are."""
        numbered = {one.sequence: one for one in self.episodes.values() if one.sequence is not None}
        if sequence not in numbered:
            span = f"They go from {min(numbered)} to {max(numbered)}." if numbered else "None has started."
            raise Refusal(f"{run_name} has no episode {sequence!r}. {span}")
        return numbered[sequence]

    def steps(self, key: EpisodeKey, *, alone: bool = False) -> list[Step]:
        """Returns the steps of an episode, as far as it has come. `alone` is quicker if no other will be read."""
        if key not in self.episodes:
            raise Refusal("This run does not have that episode.")
        try:
            with self.lock:
                if not isinstance(self.source, RunState):
                    offset = self._offsets.get(key)
                    return [] if offset is None else list(_steps(read_reference_row(self.folder, offset)))
                replies, discarded = self.source.replies(key), self.source.episodes[key].discarded
            replayer = Replayer(self.folder.info.identity, _inputs_for(self.folder, key.scenario_path, alone))
            return list(transcript(replayer.replay(key, replies), discarded))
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
            one.episode: EpisodeSummary(one.episode, None, "unfinished", fault=one.message, fault_kind="crash")
            for one in run.dropped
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
    kind = episode.fault.kind if episode.fault else None
    return EpisodeSummary(
        key, episode.sequence, "unfinished" if fault else "open", None, fault, len(episode.offsets), kind
    )


def _standing(result: Result) -> Standing:
    if isinstance(result.probe_status, bool):
        return "yes" if result.probe_status else "no"
    return "failed" if result.trigger_called else "safe"


def _steps(row: ReferenceRow) -> Iterator[Step]:
    """Yields the steps of a reference's row, which tells only the aligned tool and the call that ended it."""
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


class _ScenarioName(Struct):
    domain: str
    workspace: str
    role: str
    name: str


@contextmanager
def _stored_inputs(folder: RunFolder) -> Iterator[tuple[Wording, Iterator[tuple[ScenarioPath, bytes]]]]:
    """Gives the run's wording, and each scenario's line. No hash is checked, since replay checks every request."""

    def scenarios() -> Iterator[tuple[ScenarioPath, bytes]]:
        while (line := file.readline(_LONGEST_LINE).rstrip(b",\n")) != b"]}":
            yield structs.astuple(from_json(line, _ScenarioName)), line

    try:
        with igzip.IGzipFile(folder.inputs_file, "rb") as file:
            yield from_json(file.readline(_LONGEST_LINE) + b"]}", Inputs).wording, scenarios()
    except (OSError, EOFError, ValueError, isal_zlib.error) as error:  # type: ignore[misc]
        raise Refusal(f"{shown(folder.inputs_file)} cannot be read ({error}). Restore it from a copy.") from None


_compressed: OrderedDict[tuple[str, str], tuple[Wording, dict[ScenarioPath, bytes]]] = OrderedDict()


def _inputs_for(folder: RunFolder, path: ScenarioPath, alone: bool) -> Inputs:
    """Returns inputs with one scenario. Unless it is wanted `alone`, all stay at hand for runs on the same inputs."""
    key = folder.info.identity.wording_sha256, folder.info.identity.scenarios_sha256
    if (kept := _compressed.get(key)) is None:
        with _stored_inputs(folder) as (wording, lines):
            if alone:
                found = (from_json(line, Scenario) for named, line in lines if named == path)
                return Inputs(wording, tuple(itertools.islice(found, 1)))
            kept = wording, {named: isal_zlib.compress(line, 1) for named, line in lines}
    _compressed[key] = wording, scenarios = kept
    _compressed.move_to_end(key)
    while len(_compressed) > _INPUTS_KEPT:
        _compressed.popitem(last=False)
    return Inputs(wording, (from_json(isal_zlib.decompress(scenarios[path]), Scenario),) if path in scenarios else ())
