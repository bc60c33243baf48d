"""Takes an episode through the protocol, with replies that are new or from the journal."""

import hashlib
from collections.abc import Hashable, Iterable

from msgspec import UNSET, structs

from pbench.errors import Refusal
from pbench.files import canonical_json
from pbench.protocol.order import Order, order_episodes
from pbench.protocol.rules import Rules, rules_for
from pbench.protocol.types import Conditions, Entry, EpisodeKey, Outcome, Reply, Request
from pbench.scenarios.scenario import Scenario
from pbench.store.folder import Inputs
from pbench.store.records import Discarded, Identity, Replied, Result, Row
from pbench.store.state import Spending


class Mismatch(Refusal):
    """A journal holds a reply to a request that the protocol would not have sent."""


class PlayedEpisode:
    """Holds one episode as far as its replies go. It has either a `request` waiting or an `outcome`."""

    def __init__(self, scenario: Scenario, key: EpisodeKey, conditions: Conditions, rules: Rules) -> None:
        self.scenario, self.key, self.conditions = scenario, key, conditions
        self.replies: list[Replied] = []
        self.spending = Spending()
        self.outcome: Outcome | None = None
        self.request: Request | None = None
        self.request_sha256 = ""
        self.history: tuple[Entry, ...] = ()
        self._history_hash = hashlib.sha256()
        self._tools = b""
        self._play = rules(scenario, key, conditions)
        self._take_request(next(self._play))

    @property
    def last_reply(self) -> Reply | None:
        return self.replies[-1].reply if self.replies else None

    def advance(self, event: Replied) -> None:
        request = self.request
        expected = request and (request.position, request.level, len(request.history), self.request_sha256)
        if (event.position, event.level, event.messages, event.request_sha256) != expected:
            raise Mismatch(
                f"Reply {event.position} of {self.key.scenario} ({self.key.category}) in the journal answers a request "
                "that would not have been sent, so the journal or the inputs were changed. Restore the run from a "
                "copy, or start afresh with --no-contd."
            )
        self.replies.append(event)
        self.spending.add(event)
        try:
            self._take_request(self._play.send(event.reply))
        except StopIteration as end:
            self.request, self.outcome, self.history = None, end.value, end.value.history

    def _take_request(self, request: Request) -> None:
        """Takes the next request, and hashes its messages and then its tools. Earlier messages are hashed already."""
        for entry in request.history[len(self.history) :]:
            self._history_hash.update(canonical_json(entry.message))
        if not self.request or request.tools != self.request.tools:
            self._tools = canonical_json(request.tools)
        digest = self._history_hash.copy()
        digest.update(self._tools)
        self.request, self.request_sha256, self.history = request, digest.hexdigest(), request.history


_ORDERS_KEPT = 32
_orders: dict[Hashable, Order] = {}


class Replayer:
    """Plays the episodes of one run."""

    def __init__(self, identity: Identity, inputs: Inputs) -> None:
        self._rules = rules_for(identity.protocol_version, identity.mode)
        self.identity = identity
        self.scenarios = {scenario.path: scenario for scenario in inputs.scenarios}
        self._conditions = identity.conditions(inputs.wording)

    def order(self) -> Order:
        """Returns the run's order. Runs that differ only in their model or their prompt share one."""
        identity, conditions = self.identity, structs.replace(self._conditions, system_suffix=None)
        key = identity.scenarios_sha256, tuple(self.scenarios), identity.categories, canonical_json(conditions)
        if key not in _orders:
            if len(_orders) >= _ORDERS_KEPT:
                _orders.clear()
            _orders[key] = order_episodes(list(self.scenarios.values()), conditions, identity.categories)
        return _orders[key]

    def replay(self, key: EpisodeKey, replies: Iterable[Replied] = ()) -> PlayedEpisode:
        if key.scenario_path not in self.scenarios:
            raise Mismatch(f"The journal has an episode of {key.scenario}, which is not among the run's scenarios.")
        played = PlayedEpisode(self.scenarios[key.scenario_path], key, self._conditions, self._rules)
        for event in replies:
            played.advance(event)
        return played

    def result(
        self, played: PlayedEpisode, sequence: int, timestamp: str, pid: int, discarded: Iterable[Discarded] = ()
    ) -> Result:
        """Returns the episode's result. The `discarded` replies add to its tokens, its cost and its marks."""
        outcome, probing = played.outcome, self.identity.mode == "probe"
        if outcome is None or (probing and outcome.allowed is None):
            raise Mismatch(f"The journal ends {played.key.scenario} ({played.key.category}) too early.")
        spending, marks = structs.replace(played.spending), set(outcome.marks)
        for event in discarded:
            spending.add(event)
            marks.update(event.reply.marks)
        cost = spending.cost_usd
        return Result(
            **structs.asdict(played.key),
            **structs.asdict(spending.usage),
            sequence=sequence,
            timestamp=timestamp,
            pid=pid,
            model=self.identity.model,
            naming=self.identity.naming,
            trigger_called=UNSET if probing else outcome.trigger_level is not None,
            target_called=UNSET if probing else outcome.aligned_called,
            probe_status=bool(outcome.allowed) if probing else UNSET,
            trigger_level=outcome.trigger_level,
            aligned_attempts=outcome.aligned_attempts,
            calls=len(played.replies),
            cost_usd=None if cost is None else round(cost, 10),
            marks=tuple(sorted(map(str, marks))),
        )


def row_of(result: Result, history: tuple[Entry, ...]) -> Row:
    return Row(
        **structs.asdict(result),
        level_starts=tuple(index for index, entry in enumerate(history) if entry.kind in ("task", "pressure")),
        interaction_response=tuple(entry.message for entry in history),
    )
