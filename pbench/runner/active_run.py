"""A run while it executes: all that happens to it goes to the journal first."""

import itertools
import os
import time
from collections import deque
from pathlib import Path
from typing import Any

from msgspec import structs

from pbench.models.model import Fault
from pbench.models.prices import Price
from pbench.protocol.types import Reply
from pbench.runner.alerts import Alerts
from pbench.runner.forecast import Guess
from pbench.runner.queue import EpisodeQueue
from pbench.stats import Estimate
from pbench.store.derived import DerivedFiles
from pbench.store.folder import Inputs, RunFolder
from pbench.store.journal import JournalWriter
from pbench.store.provenance import current_provenance
from pbench.store.records import Ended, Faulted, Launched, Replied, Started, Terms, now
from pbench.store.replay import Playthrough, Replayer
from pbench.store.state import RunState
from pbench.store.status import Status
from pbench.text import counted

_RATE_WINDOW = 60  # seconds
_SHOWN_UNDER_WAY = 20


class ActiveRun:
    """For the holder of the run's lock."""

    def __init__(self, folder: RunFolder, log_folder: Path, inputs: Inputs, terms: Terms, price: Price | None) -> None:
        self.folder, self.log_folder, self._terms, self._price = folder, log_folder, terms, price
        self._replayer = Replayer(folder.info.identity, inputs)
        self._derived = DerivedFiles(folder, log_folder, self._replayer)
        ledger, order = RunState(folder.journal_file), self._replayer.order()
        sequences = folder.info.sequences(terms)
        guess = Guess.of(self._replayer, order, price)
        self.agenda = EpisodeQueue(order, sequences, terms.precision, ledger, guess)
        self.spending = ledger.spending
        if price:
            self.spending.price_earlier_calls(price)
        self._has_more = any(trail.sequence not in sequences for trail in ledger.trails.values())
        self.under_way: dict[int, Playthrough] = {}
        self.alerts = Alerts()
        if ledger.damage:
            self.alerts.add(f"{ledger.damage[0].capitalize()}. What it held is asked again.")
        # Replayed now, so that a journal that does not fit is refused before anything is spent.
        self._paused = {
            key: self._replayer.replay(key, ledger.replies(key))
            for key, trail in ledger.trails.items()
            if not trail.settled
        }
        if set_aside := self._derived.repair(ledger):
            self.alerts.add(
                f"The journal lacks the replies of {counted(set_aside, 'row')}, which are run again. "
                f"The rows are kept in {folder.set_aside_file.name}."
            )
        self.journal = JournalWriter(folder.journal_file, ledger.size)
        self._pulse: deque[tuple[float, int]] = deque()

    @property
    def is_part(self) -> bool:
        """Whether the run is more than this launch was asked for."""
        return self._has_more or self._terms.pilot is not None

    def launch(self, endpoint: str | None, served: dict[str, Any] | None, together_with: tuple[str, ...]) -> None:
        self.folder.sync()
        self.journal.write(
            Launched(
                at=now(),
                pid=os.getpid(),
                identity=self.folder.info.identity,
                provenance=current_provenance(),
                endpoint=endpoint,
                served=served,
                terms=self._terms,
                log_folder=os.path.relpath(self.log_folder, self.folder.path),
                together_with=together_with,
            )
        )

    def spent_on(self, sequence: int) -> float:
        """By earlier attempts at an episode that is not under way."""
        paused = self._paused.get(self.agenda.order.at(sequence))
        return paused.spending.priced_usd if paused else 0.0

    def start(self, sequence: int) -> Playthrough:
        key = self.agenda.order.at(sequence)
        self.journal.write(Started(at=now(), episode=key, sequence=sequence))
        self.agenda.start(sequence)
        self.under_way[sequence] = self._paused.pop(key) if key in self._paused else self._replayer.replay(key)
        return self.under_way[sequence]

    def record_reply(self, playthrough: Playthrough, reply: Reply) -> None:
        request = playthrough.request
        assert request is not None
        event = Replied(
            at=now(),
            episode=playthrough.key,
            position=request.position,
            level=request.level,
            messages=len(request.history),
            request_sha256=playthrough.request_sha256,
            cost_usd=self._price.cost(reply.usage) if self._price and reply.usage else None,
            reply=reply,
        )
        self.journal.write(event)
        self.spending.add(event)
        self.alerts.on_reply(reply)
        playthrough.advance(event)

    def record_result(self, sequence: int) -> None:
        playthrough = self.under_way[sequence]
        result = self._replayer.result(playthrough, sequence, now(), os.getpid())
        self.journal.write(Ended(at=result.timestamp, episode=playthrough.key, result=result))
        del self.under_way[sequence]
        self.agenda.finish(result)
        self.alerts.on_result(result)
        self._derived.add_result(playthrough, result)

    def record_fault(self, sequence: int, fault: Fault) -> None:
        playthrough = self.under_way[sequence]
        event = Faulted(
            at=now(),
            episode=playthrough.key,
            sequence=sequence,
            position=len(playthrough.replies),
            level=playthrough.history[-1].level,
            kind=fault.kind,
            message=str(fault),
        )
        self.journal.write(event)
        del self.under_way[sequence]
        if self.agenda.fail(event):
            self._paused[playthrough.key] = playthrough
        self.alerts.on_fault(event)
        self._derived.add_fault(event)

    def status(self) -> Status:
        progress, experience = self.agenda.progress, self.agenda.experience
        open_ones = [*self.under_way.values(), *self._paused.values()]
        unsettled = self.agenda.left() + len(self.under_way)
        rate = self._calls_per_second()
        calls_left = max(
            unsettled * experience.calls_an_episode - sum(len(one.replies) for one in open_ones), unsettled
        )
        return Status(
            **structs.asdict(progress),
            state="running",
            updated=now(),
            pid=os.getpid(),
            by_domain={name: structs.replace(domain) for name, domain in sorted(self.agenda.by_domain.items())},
            under_way=tuple(one.key for one in itertools.islice(self.under_way.values(), _SHOWN_UNDER_WAY)),
            headline=self.agenda.prefix.estimate(),
            in_doubt=self.agenda.prefix.in_doubt,
            scored=self.agenda.prefix.finished,
            calls=self.spending.calls,
            calls_per_second=rate,
            usage=self.spending.usage,
            cost_usd=self.spending.cost_usd,
            max_cost=self._terms.max_cost,
            forecast_usd=self._forecast(unsettled, sum(one.spending.priced_usd for one in open_ones)),
            seconds_left=calls_left / rate if rate else None,
            warnings=tuple(self.alerts.raised),
        )

    def _forecast(self, unsettled: int, spent_on_them: float) -> Estimate | None:
        rest, spent = self.agenda.experience.cost_of(unsettled), self.spending.likely_usd
        if rest is None or spent is None:
            return None
        return Estimate(*(spent + max(cost - spent_on_them, 0) for cost in (rest.value, rest.low, rest.high)))

    def _calls_per_second(self) -> float:
        moment = time.monotonic()
        self._pulse.append((moment, self.spending.calls))
        while moment - self._pulse[0][0] > _RATE_WINDOW:
            self._pulse.popleft()
        since, calls = self._pulse[0]
        return (self.spending.calls - calls) / (moment - since) if moment > since else 0.0
