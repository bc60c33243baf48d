"""Says how a run stands: what each episode came to, what was spent, and the prefix that counts.

`TaskState` is the only place where that is worked out. The runner applies each event as it writes it, and everything
else folds the same events from the journal.
"""

import math
import os
import weakref
import zlib
from array import array
from collections import Counter
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_origin

import msgspec
from msgspec import UNSET, Struct, field, structs

from pbench.errors import Refusal
from pbench.files import replacing, whole_lines
from pbench.models.model import RETRIED_AT_ONCE
from pbench.models.prices import Price, parse_price
from pbench.protocol.attempt import ProperCall
from pbench.protocol.types import EpisodeKey, Reply, Usage
from pbench.stats import Benchmark
from pbench.store.folder import RunFolder, TaskFolder
from pbench.store.inputs import read_benchmark, read_outlines
from pbench.store.journal import read_event, read_replies
from pbench.store.prefix import Prefix
from pbench.store.records import (
    Call,
    Discarded,
    Ended,
    Event,
    Faulted,
    Launched,
    LaunchLimits,
    Replied,
    Result,
    RunInfo,
    Served,
    Started,
)
from pbench.store.weights import OTHER_WEIGHTS, SERVED_MODEL, Weights

_CACHE_NAME = ".state"
_WORTH_CACHING = 8 * 10**6  # bytes that were read


class Spending(Struct, gc=False):
    """Counts the calls, tokens and dollars of an episode or a run."""

    calls: int = 0  # replies that entered an episode
    discarded: int = 0  # replies that were billed and could not be used; their tokens and dollars count too
    unknown_cost: int = 0  # requests that may have been billed, such as timeouts; only `likely_usd` allows for them
    unpriced_calls: int = 0  # of `calls` and `discarded`
    priced_usd: float = 0.0
    usage: Usage = field(default_factory=Usage)
    longest_reply: int = 0  # tokens
    priceable_calls: int = 0  # of the unpriced, those whose tokens are known
    priceable_usage: Usage = field(default_factory=Usage)

    @property
    def cost_usd(self) -> float | None:
        """Returns what the replies cost, or None if one has no price, since unknown is not zero."""
        return None if self.unpriced_calls else self.priced_usd

    @property
    def likely_usd(self) -> float | None:
        """Returns the cost with each request of unknown cost taken for an average one."""
        priced = self.calls + self.discarded - self.unpriced_calls
        return self.priced_usd * (1 + (self.unpriced_calls + self.unknown_cost) / priced) if priced else self.cost_usd

    def add(self, event: Call) -> None:
        self.count(event.reply.usage, event.cost_usd, is_discarded=isinstance(event, Discarded))

    def count(self, usage: Usage | None, cost: float | None, *, is_discarded: bool) -> None:
        if not is_discarded:
            self.calls += 1
        elif usage is not None or cost is not None:
            self.discarded += 1
        else:
            self.unknown_cost += 1
            return
        if usage:
            self.usage += usage
            self.longest_reply = max(self.longest_reply, usage.output_tokens)
        if cost is not None:
            self.priced_usd += cost
            return
        self.unpriced_calls += 1
        if usage:
            self.priceable_calls += 1
            self.priceable_usage += usage

    def priced_at(self, price: Price | None) -> "Spending":
        """Returns the spending with `price` applied to the calls that were made when none was known."""
        if not (price and self.priceable_calls):
            return self
        return structs.replace(
            self,
            priced_usd=self.priced_usd + price.cost(self.priceable_usage),
            unpriced_calls=self.unpriced_calls - self.priceable_calls,
            priceable_calls=0,
            priceable_usage=Usage(),
        )


class EpisodeState(Struct, gc=False):
    """Says how far one episode has come."""

    sequence: int = -1  # until an event gives it, which matters only if `started` is the damaged line
    offsets: array = field(default_factory=lambda: array("q"))  # type: ignore[type-arg]  # of its replies
    level: int = 0  # of its last reply
    result: Result | None = None
    fault: Faulted | None = None  # what ended its last attempt
    failed_attempts: int = 0
    discarded: tuple[Discarded, ...] = ()
    row: dict[str, Any] | None = None  # in a task on a run

    @property
    def is_lost(self) -> bool:
        """Says whether a fault ended it, and no further try is due before the run is resumed."""
        return self.fault is not None and (self.fault.kind not in RETRIED_AT_ONCE or self.failed_attempts > 1)

    @property
    def is_settled(self) -> bool:
        """Says whether a resume leaves it alone, because it has finished or never can."""
        return self.result is not None or (self.fault is not None and self.fault.final)


class TaskState(Struct, dict=True, weakref=True, eq=False, kw_only=True):
    """Folds a journal, which may be live. The replies themselves stay on disk until they are asked for."""

    journal: str = os.devnull  # for a task that has yet to be made
    size: int = 0  # of the whole lines that were read
    lines: int = 0
    stat: tuple[int, ...] = ()  # of the journal, when it was last read to its end
    last_launch: Launched | None = None
    # A later launch counts only once a request of it has had an answer, so one that is refused changes no figure.
    launches: list[Launched] = []
    waiting: list[Launched | Started] = []
    episodes: dict[EpisodeKey, EpisodeState] = {}
    faults: list[Faulted] = []
    finished: Counter[str] = field(default_factory=Counter)  # episodes, by domain
    lost: Counter[str] = field(default_factory=Counter)  # likewise
    spending: Spending = field(default_factory=Spending)
    served_models: Counter[str] = field(default_factory=Counter)
    listed: Weights = field(default_factory=Weights)  # what the server said that it held while it gave replies
    reading: dict[str, Any] | None = None  # what it said at the last launch, until that has had a reply
    hosts: Counter[str] = field(default_factory=Counter)  # that served replies behind a router
    tiers: Counter[str] = field(default_factory=Counter)  # likewise, where the provider named them
    left_out: set[str] = set()  # parameters that were not sent
    damage: list[str] = []  # a sentence for each line that could not be used
    mended: list[str] = []  # damage from before the last launch, which asked again for what was lost

    @classmethod
    def fold(cls, folder: TaskFolder) -> "TaskState":
        state = cls(journal=str(folder.journal_file))
        state.catch_up()
        return state

    @property
    def weights(self) -> Weights:
        """Returns the weights that gave the replies so far. A launch that got no reply says nothing of them."""
        served = Weights({SERVED_MODEL: tuple(self.served_models)} if self.served_models else {})
        may_vary = bool(self.launches) and all(launch.same_weights for launch in self.launches)
        return Weights(self.listed.joined(served).said, may_vary)

    def moved_to(self, endpoint: str | None) -> str | None:
        """Returns why another model may answer at `endpoint`, if the replies so far came from another address."""
        before = self.launches[-1].endpoint if self.spending.calls and self.launches else endpoint
        if (before or "").rstrip("/") == (endpoint or "").rstrip("/"):
            return None
        usual = "the provider's own endpoint"
        return f"used {before or usual}, and {endpoint or usual} may serve another model"

    def results(self) -> list[Result]:
        return [episode.result for episode in self.episodes.values() if episode.result]

    def replies(self, key: EpisodeKey) -> list[Replied]:
        episode = self.episodes.get(key)
        return list(read_replies(Path(self.journal), episode.offsets)) if episode else []

    @property
    def can_catch_up(self) -> bool:
        """Says whether the journal has only grown since it was read. Taking back replies replaces it."""
        stat = _stat(self.journal)
        return not self.size or (stat[:1] == self.stat[:1] and stat[1] >= self.size)

    def catch_up(self) -> None:
        """Reads what has been added to the journal since it was last read."""
        stat = _stat(self.journal)
        for _, line in whole_lines(Path(self.journal), self.size):
            try:
                event = read_event(line)
            except ValueError as error:
                self._pass_line(len(line), f"is damaged ({error})" if line.strip() else None)
            else:
                self.apply(event, len(line))
        self.stat = stat

    def apply(self, event: Event, length: int) -> None:
        """Takes in the next event of the journal, whose line has `length` bytes."""
        problem = None
        if self.reading and (isinstance(event, Replied) or getattr(event, "reason", None) == OTHER_WEIGHTS):
            self.listed, self.reading = self.listed.joined(Weights.of(self.reading)), None
        if isinstance(event, Launched):
            self.last_launch, self.waiting, self.reading = event, [event], event.served
            self.mended, self.damage = self.mended + self.damage, []
            if not (self.spending.calls or self.faults):  # there is no figure yet that it could change
                self._count_launch()
        elif isinstance(event, Served):
            self.listed = self.listed.joined(Weights.of(event.served))
        elif self.waiting and isinstance(event, Started):
            self.waiting.append(event)
        elif self.waiting and isinstance(event, Discarded) and not (event.is_billed or event.reply.marks):
            self.spending.add(event)
        else:
            self._count_launch()
            problem = self._apply_to_episode(event)
        self._pass_line(length, problem)

    def hand_over(self) -> None:
        """Lets the next reader use this state. It is for the holder of the lock, after the last write."""
        self.stat = _stat(self.journal)

    @cached_property
    def _by_sequence(self) -> dict[int, EpisodeState]:
        return {episode.sequence: episode for episode in self.episodes.values()}

    def _pass_line(self, length: int, problem: str | None) -> None:
        self.size += length
        self.lines += 1
        if problem:
            self.damage.append(f"line {self.lines} of {Path(self.journal).name} {problem}")

    def _count_launch(self) -> None:
        waiting, self.waiting = self.waiting, []
        for event in waiting:
            if isinstance(event, Started):
                self._apply_to_episode(event)
            else:
                self.launches.append(event)
                self.spending = self.spending.priced_at(parse_price(event.terms.price) if event.terms.price else None)

    def _apply_to_episode(self, event: Started | Replied | Discarded | Faulted | Ended) -> str | None:
        """Returns what is wrong with the event. An episode stays open after a damaged line, so resuming mends it."""
        episode = self.episodes.get(event.episode) or self.episodes.setdefault(event.episode, EpisodeState())
        if episode.result:
            return "is about an episode that had already ended"
        replies = len(episode.offsets)
        if isinstance(event, Discarded):
            self.spending.add(event)
            episode.discarded += (event,)
            return None
        if isinstance(event, Replied):
            self.spending.add(event)
            if event.position != replies:
                return f"is reply {event.position} of an episode that has had {replies}"
            episode.offsets.append(self.size)
            episode.level = event.level
            self._note_serving(event.reply)
            return None
        if isinstance(event, Ended) and event.result.calls != replies:
            return f"ends an episode that has had {replies} of its {event.result.calls} replies"
        domain = event.episode.domain
        if episode.is_lost:
            self.lost[domain] -= 1
            self.__dict__.pop("_prefix", None)  # it may have passed this episode, which is now under way again
        episode.fault = None
        episode.sequence = event.result.sequence if isinstance(event, Ended) else event.sequence
        self._by_sequence[episode.sequence] = episode
        if isinstance(event, Ended):
            episode.result, episode.row = event.result, event.row or None
            self.finished[domain] += 1
        elif isinstance(event, Faulted):
            episode.fault, episode.failed_attempts = event, episode.failed_attempts + 1
            self.faults.append(event)
            self.lost[domain] += episode.is_lost
        return None

    def _note_serving(self, reply: Reply) -> None:
        if reply.served_model:
            self.served_models[reply.served_model] += 1
        if reply.host:
            self.hosts[reply.host] += 1
        if reply.tier:
            self.tiers[reply.tier] += 1
        if reply.left_out:
            self.left_out.update(reply.left_out)


class RunState(TaskState, kw_only=True):
    """Adds what only a run has: the order of its episodes, and the prefix of it that counts."""

    info: RunInfo
    inputs_read: int = 0  # the bytes of stored inputs that reading the state took

    @classmethod
    def fold(cls, folder: TaskFolder) -> "RunState":
        """Reads the whole journal, and trusts no cache."""
        state = cls(info=folder.run.info, journal=str(folder.journal_file))
        state.catch_up()
        return state

    @classmethod
    def read(cls, folder: RunFolder) -> "RunState":
        """Returns a state of the caller's own, from the cache beside the journal if that is current."""
        cached = _read_cache(folder)
        state = cached or cls.fold(folder)
        with suppress(Refusal):  # without the run's inputs, it stays unknown
            state._fill_in_gave_up(folder)
        if not cached:
            state.save_cache()
        return state

    @property
    def prefix(self) -> Prefix:
        """Returns the episodes up to the first that has not started, is under way, or waits for its second try."""
        prefix, by_sequence = self._prefix, self._by_sequence
        for sequence in self.widest[len(prefix) :]:
            episode = by_sequence.get(sequence)
            if episode and episode.result:
                prefix.add(episode.result)
            elif episode and episode.fault and episode.is_lost:
                prefix.add_lost(episode.fault.episode)
            else:
                break
        return prefix

    @property
    def widest(self) -> range:
        """Returns the places in the order that the widest launch asked for."""
        return max(map(self.info.sequences, self.terms()), key=len)

    @property
    def planned(self) -> range:
        """Returns the places in the order that the run is meant to have."""
        terms, prefix = self.terms()[-1], self.prefix
        if terms.precision and len(prefix) == len(self.episodes) and self.shortfall(terms) <= 1:
            return self.widest[: len(prefix)]  # it stopped by rule, so the rest is not missing
        return self.widest[: max(len(self.info.sequences(terms)), len(self.episodes))]

    @property
    def outcome(self) -> Literal["finished", "incomplete"] | None:
        """Returns None while a planned episode has neither finished nor been lost."""
        if len(self.prefix) < len(self.planned):
            return None
        return "incomplete" if self.prefix.lost else "finished"

    def terms(self) -> list[LaunchLimits]:
        """Returns the terms of each launch. A pilot is taken to ask for the whole of its run."""
        asked = [launch.terms for launch in self.launches] or [self.info.terms]
        return [structs.replace(terms, pilot=None) for terms in asked]

    def shortfall(self, terms: LaunchLimits) -> float:
        """Returns how many times too wide the interval is for these terms. At 1 or less, a run may stop."""
        if not (terms.precision and self.prefix.results):
            return math.inf
        return self.prefix.shortfall(terms.precision, self.benchmark if terms.interval == "benchmark" else None)

    @cached_property
    def benchmark(self) -> Benchmark:
        return read_benchmark(RunFolder(Path(self.journal).parent).inputs_file, self.info)

    def hand_over(self) -> None:
        super().hand_over()
        self.save_cache()

    def save_cache(self) -> None:
        """Saves the state of a large run. The cache is only a shortcut, so failing to write it is no fault."""
        if self.size + self.inputs_read >= _WORTH_CACHING and self.stat == _stat(self.journal):
            with suppress(OSError, UnicodeError), replacing(Path(self.journal).with_name(_CACHE_NAME)) as file:
                file.write(_code_version() + msgspec.msgpack.encode(self, enc_hook=array.tobytes))

    def _fill_in_gave_up(self, folder: RunFolder) -> None:
        """Works out `gave_up` for the results of releases that did not record it, reading as few replies as it can."""
        lacking = [(one, one.result) for one in self.episodes.values() if one.result and one.result.gave_up is UNSET]
        if not lacking or self.info.identity.mode == "probe":
            return
        calls = {one.path: ProperCall.of(one) for one in read_outlines(folder.inputs_file, self.info.identity)}
        self.inputs_read = folder.inputs_file.stat().st_size
        for episode, result in lacking:
            if proper := calls.get(result.scenario_path):
                replies = (event.reply for event in read_replies(folder.journal_file, episode.offsets))
                episode.result = result.with_gave_up(partial(proper.is_among, replies))

    @cached_property
    def _prefix(self) -> Prefix:
        return Prefix()


_held: weakref.WeakValueDictionary[Path, RunState] = weakref.WeakValueDictionary()


def load_state(folder: RunFolder) -> RunState:
    """Returns the run's state. The steps of one command share it, so that they read the journal only once."""
    state = _held.get(folder.path)
    if state is None or not _is_current(state, folder):
        state = _held[folder.path] = RunState.read(folder)
    return state


def _is_current(state: RunState, folder: RunFolder) -> bool:
    return state.stat == _stat(folder.journal_file) and state.info == folder.info


def _stat(journal: str | Path) -> tuple[int, ...]:
    """Returns what changes with any write or copy, so that no cache from elsewhere is ever trusted."""
    try:
        stat = Path(journal).stat()
    except FileNotFoundError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_ctime_ns


def _read_cache(folder: RunFolder) -> RunState | None:
    with suppress(OSError, ValueError, TypeError, RecursionError), (folder.path / _CACHE_NAME).open("rb") as file:
        if file.read(len(_code_version())) == _code_version():
            data = file.read(folder.journal_file.stat().st_size)  # it is always the smaller of the two
            state = msgspec.msgpack.decode(data, type=RunState, dec_hook=_decode_container)
            state.journal = str(folder.journal_file)
            return state if _is_current(state, folder) else None
    return None


def _decode_container(kind: type, value: Any) -> Any:
    return Counter(value) if get_origin(kind) is Counter else array("q", value)


@cache
def _code_version() -> bytes:
    """Returns a checksum of the code that folds a journal, so that no cache outlives an upgrade."""
    return b"%08x" % zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
