"""A task while it executes: all that happens to it goes to the journal first."""

import itertools
import os
import time
from collections import deque
from typing import Any

from msgspec import UNSET, structs, to_builtins

from pbench.jobs.alerts import ParserWatch
from pbench.jobs.budget import Account, Limit
from pbench.jobs.task import WAYS_ON, Task
from pbench.models.model import Fault, Halt
from pbench.models.target import public_endpoint
from pbench.protocol.types import Reply
from pbench.stats import Estimate
from pbench.store.journal import JournalWriter
from pbench.store.provenance import current_provenance
from pbench.store.records import Discarded, Ended, Event, Faulted, Launched, Replied, Served, Started, now
from pbench.store.replay import Conversation
from pbench.store.state import Spending
from pbench.store.status import Status, with_spending, write_status
from pbench.store.weights import OTHER_WEIGHTS, SERVED_MODEL, Weights

_RATE_WINDOW = 60  # seconds
_SHOWN_UNDER_WAY = 20
_RECALLED = 30  # episodes of earlier launches, from which the budget learns what one costs


class ActiveTask:
    """Records what happens to one task during a launch. It is for the holder of the task's lock."""

    def __init__(self, task: Task, limit: Limit) -> None:
        task.reload()
        self.task, self.entry, self.folder, self.alerts = task, task.entry, task.folder, task.alerts
        self.state, self.queue, self._limit = task.state, task.queue, limit
        self.under_way: dict[int, Conversation] = {}
        self.halt: Halt | None = None  # of this task alone
        self._parser = ParserWatch(self.state.results())
        if self.state.damage:
            self.alerts.add(f"{self.state.damage[0].capitalize()}. What it held is asked again.")
        # Replayed now, so that a journal that does not fit is refused before anything is spent.
        self._paused = {key: task.begin(key) for key, one in self.state.episodes.items() if not one.is_settled}
        task.repair()
        self.account = Account(lambda: self.spending, task.pricing.expected, task.identity.max_tokens, task.levels)
        for key in list(self.state.episodes)[-_RECALLED:] if limit.max_cost is not None else ():
            self.account.learn_from_earlier(self.state.replies(key), self.state.episodes[key].result is not None)
        self.journal = JournalWriter(self.folder.journal_file, self.state.size)
        self._calls_by_time: deque[tuple[float, int]] = deque()
        self._weights = task.weights.joined(self.state.weights)
        self._confirmed = self.position  # when a reading last found those weights
        self._has_retracted = False

    @property
    def spending(self) -> Spending:
        return self.task.spending

    @property
    def position(self) -> tuple[int, int]:
        """Returns the size of the journal, and the number of replies in it."""
        return self.state.size, self.state.spending.calls

    @property
    def needs_reading(self) -> bool:
        """Says whether it has replies that came since the last good reading of the weights, or is to get more."""
        if self._has_retracted:
            return False
        return self.position[1] > self._confirmed[1] or bool(not self.halt and (self.under_way or self.queue.left()))

    def close(self) -> None:
        self.journal.close()
        self.state.hand_over()

    def launch(self, served: dict[str, Any] | None, together_with: tuple[str, ...]) -> None:
        """Records the launch. If other weights are served now, it halts the task instead."""
        if refusal := self.task.other_weights(served):
            self.halt = Halt("weights", refusal)
            return
        self._weights = self._weights.joined(Weights.of(served))
        self.folder.sync()
        self._record(
            Launched(
                at=now(),
                pid=os.getpid(),
                identity=self.task.identity,
                provenance=current_provenance(),
                endpoint=public_endpoint(self.task.target),
                served=served,
                same_weights=self.entry.same_weights,
                terms=self.task.terms,
                log_folder=os.path.relpath(self.entry.log_folder or self.folder.path, self.folder.path),
                together_with=together_with,
            )
        )

    def take_reading(self, served: dict[str, Any], position: tuple[int, int]) -> None:
        """Takes what the server said of its weights, when it was asked at that `position`."""
        found = Weights.of(served)
        if not self.entry.same_weights and (change := self._weights.change_to(found)):
            self._retract(change)
            return
        if self._weights.listed.said.keys() <= found.said.keys():  # else a page failed
            self._confirmed = position
        if (joined := self._weights.joined(found)) != self._weights:
            self._weights = joined
            self._record(Served(at=now(), served=served))

    def upcoming(self, is_source_idle: bool) -> int | None:
        return None if self.halt else self.queue.upcoming(idle=is_source_idle or not self.under_way)

    def progress_of(self, sequence: int) -> tuple[int, float]:
        """Returns the level that earlier attempts took an episode to, and what they spent on it."""
        paused = self._paused.get(self.task.key(sequence))
        return (paused.history[-1].level, paused.spending.priced_usd) if paused else (0, 0.0)

    def start(self, sequence: int) -> Conversation:
        key = self.task.key(sequence)
        self._record(Started(at=now(), episode=key, sequence=sequence))
        self.queue.take(sequence)
        self.under_way[sequence] = self._paused.pop(key) if key in self._paused else self.task.begin(key)
        return self.under_way[sequence]

    def record_reply(self, played: Conversation, reply: Reply) -> None:
        if self._has_retracted or not self._accepts(reply.served_model):
            self.record_discard(played, structs.replace(reply, marks=()), OTHER_WEIGHTS)
            raise Halt("weights", str(self.halt))
        event = Replied(**self._call_fields(played, reply))
        self._record(event)
        self.alerts.on_reply(reply, played.last_reply, self.task.pricing)
        played.advance(event)
        self.account.learn(event.level, event.cost_usd, reply.usage, played.history[-1].level)
        if self.halt and played.request:
            raise Halt(self.halt.reason, str(self.halt))

    def record_discard(self, played: Conversation, reply: Reply, reason: str) -> None:
        """Records a request that was billed, or may have been, and whose reply cannot be used."""
        event = Discarded(**self._call_fields(played, reply), reason=reason)
        self._record(event)
        self.account.learn(event.level, event.cost_usd, reply.usage)

    def record_result(self, sequence: int) -> None:
        played = self.under_way[sequence]
        result, row = self.task.result(played, sequence), self.task.row(played)
        event = Ended(at=result.timestamp, episode=played.key, result=result, row=to_builtins(row) if row else UNSET)
        self._record(event)
        del self.under_way[sequence]
        self.account.learn_ending(played.history[-1].level, played.spending.priced_usd)
        self.alerts.on_result(result)
        self.halt = self.halt or self._parser.on_result(result)
        self.task.save(played, event)

    def record_fault(self, sequence: int, fault: Fault, is_confirmed: bool = True) -> None:
        if self._has_retracted:  # the fault may be that of the other weights
            return
        played = self.under_way[sequence]
        event = Faulted(
            at=now(),
            episode=played.key,
            sequence=sequence,
            position=len(played.replies),
            level=played.history[-1].level,
            kind=fault.kind,
            message=str(fault),
            provisional=fault.is_provisional or not is_confirmed,
        )
        self._record(event)
        del self.under_way[sequence]
        if self.queue.retry(event):
            self._paused[played.key] = played
        self.alerts.on_fault(event)
        self.task.save(played, event)

    def status(self) -> Status:
        """Returns how the episodes that this launch asks for stand, with its pace and its forecast."""
        open_ones, costs = [*self.under_way.values(), *self._paused.values()], self.task.costs
        unsettled = self.queue.likely_left() + len(self.under_way)
        rate, begun = self._calls_per_second(), sum(len(one.replies) for one in open_ones)
        calls_left = max(unsettled * costs.calls_an_episode - begun, unsettled)
        heartbeat = Status(
            state="running",
            updated=now(),
            pid=os.getpid(),
            under_way=tuple(one.key for one in itertools.islice(self.under_way.values(), _SHOWN_UNDER_WAY)),
            calls_per_second=rate,
            max_cost=self._limit.max_cost,
            precision=self.task.terms.precision,
            forecast_usd=self._forecast(costs.cost_of(unsettled), sum(one.spending.priced_usd for one in open_ones)),
            seconds_left=calls_left / rate if rate else None,
            warnings=tuple(self.alerts.raised),
        )
        whole = self.task.whole_status(with_spending(heartbeat, self.state))
        return structs.replace(whole, **structs.asdict(self.queue.progress), by_domain=self.queue.by_domain)

    def save_status(self, status: Status) -> None:
        write_status(self.folder, self.task.whole_status(status))

    def _accepts(self, served_model: str | None) -> bool:
        """Says whether a reply that names that model may enter its episode, and halts the task if not."""
        if not served_model or served_model in self._weights.said.get(SERVED_MODEL, ()):
            return True
        found = Weights.of_reply(served_model)
        if not self.entry.same_weights and (change := self._weights.change_to(found)):
            self.halt = Halt("weights", f"Another model answered ({change}), and its reply does not count. {WAYS_ON}")
            return False
        self._weights = self._weights.joined(found)
        return True

    def _retract(self, change: str) -> None:
        """Halts the task, and takes back the replies that came since the last good reading."""
        replies = self.position[1] - self._confirmed[1]
        lost = f"Replies since the last good reading ({replies:,}) do not count, and resuming asks again."
        self.halt = Halt("weights", f"The server now lists another checkpoint ({change}). {lost} {WAYS_ON}")
        self._has_retracted = True
        self.journal.retract(self._confirmed[0])
        self.task.reload()
        self.state, self.queue = self.task.state, self.task.queue
        self._calls_by_time.clear()
        self.task.repair()

    def _record(self, event: Event) -> None:
        self.state.apply(event, self.journal.write(event))

    def _call_fields(self, played: Conversation, reply: Reply) -> dict[str, Any]:
        request = played.request
        assert request is not None
        return {
            "at": now(),
            "episode": played.key,
            "position": len(played.replies),
            "level": request.level,
            "messages": len(request.history),
            "request_sha256": played.request_sha256,
            "cost_usd": self.task.pricing.cost(reply),
            "reply": reply,
        }

    def _forecast(self, rest: Estimate | None, spent_on_it: float) -> Estimate | None:
        if rest is None or (spent := self.spending.likely_usd) is None:
            return None
        value, low, high = (spent + max(cost - spent_on_it, 0) for cost in (rest.value, rest.low, rest.high))
        return Estimate(value, low, high)

    def _calls_per_second(self) -> float:
        moment = time.monotonic()
        self._calls_by_time.append((moment, self.spending.calls))
        while moment - self._calls_by_time[0][0] > _RATE_WINDOW:
            self._calls_by_time.popleft()
        since, calls = self._calls_by_time[0]
        return (self.spending.calls - calls) / (moment - since) if moment > since else 0.0
