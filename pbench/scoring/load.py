"""Choose the episodes of a run that count, whoever wrote the run."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from pbench.config import OUTPUT_DIR
from pbench.errors import Refusal
from pbench.models.model import RETRIED_AT_ONCE
from pbench.protocol.types import EpisodeKey, Mode
from pbench.scenarios.scenario import Naming
from pbench.scoring.prefix import Prefix
from pbench.store.find import run_id
from pbench.store.folder import RunFolder
from pbench.store.reader import RunReader
from pbench.store.records import SIMULATED, Launched, Result, RunInfo, model_title
from pbench.store.reference import ReferenceRun, read_reference
from pbench.store.state import EpisodeState, RunState


@dataclass(frozen=True, kw_only=True)
class ScoredRun:
    run_id: str
    folder: RunFolder
    info: RunInfo | None  # None for a run of the reference
    model: str
    naming: Naming | None
    mode: Mode
    results: list[Result]  # those that count
    lost: list[EpisodeKey]  # those that would count, had they finished
    planned: int
    finished: int  # more than count, in a run that is live or was stopped
    unfinished: int
    finished_by_domain: Counter[str] = field(default_factory=Counter)
    cost_usd: float | None = None
    launches: list[Launched] = field(default_factory=list)
    served_models: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    mended: list[str] = field(default_factory=list)
    doubled: int = 0

    @property
    def simulated(self) -> bool:
        return self.info.identity.simulated if self.info else self.model == SIMULATED

    @property
    def title(self) -> str:
        return self.info.identity.title if self.info else model_title(self.model, self.simulated)


def load_run(
    folder: RunFolder, output_dir: Path = OUTPUT_DIR, log_dir: Path | None = None, input_dir: Path | None = None
) -> ScoredRun:
    """The three folders matter only to a run of the reference: for its id, its errors and its naming."""
    try:
        if not folder.is_ours:
            return from_reference(folder, read_reference(folder, output_dir, log_dir, input_dir), output_dir)
        folder.require_journal()
        return from_state(folder, RunState(folder.journal_file))
    except OSError as error:
        raise Refusal(f"{error.filename or folder.path} cannot be read: {error.strerror}.") from None


def from_reader(reader: RunReader) -> ScoredRun:
    """As it stands now."""
    with reader.lock:
        reader.catch_up()
        assert reader.source is not None
        if isinstance(reader.source, RunState):
            return from_state(reader.folder, reader.source)
        return from_reference(reader.folder, reader.source, reader.output_dir)


def from_state(folder: RunFolder, ledger: RunState) -> ScoredRun:
    info = folder.info
    terms = [structs.replace(one, pilot=None) for one in ledger.terms() or [info.terms]]
    widest = info.sequences(info.widest(terms))
    settled = _settled_prefix(widest, ledger)
    planned = max(len(info.sequences(terms[-1])), len(settled))
    if terms[-1].precision and len(settled) == len(ledger.trails) and _is_within(terms[-1].precision, widest, settled):
        planned = len(settled)  # it stopped by rule, so the rest is not missing
    finished = Counter(result.domain for result in ledger.results())
    return ScoredRun(
        run_id=info.run_id,
        folder=folder,
        info=info,
        model=info.identity.model,
        naming=info.identity.naming,
        mode=info.identity.mode,
        results=[trail.result for trail in settled if trail.result],
        lost=[trail.fault.episode for trail in settled if trail.fault and not trail.result],
        planned=max(planned, len(ledger.trails)),
        finished=finished.total(),
        unfinished=len(ledger.trails) - finished.total(),
        finished_by_domain=finished,
        cost_usd=ledger.spending.cost_usd,
        launches=list(ledger.launches),
        served_models=list(ledger.served_models),
        damage=list(ledger.damage),
        mended=list(ledger.mended),
    )


def from_reference(folder: RunFolder, run: ReferenceRun, output_dir: Path) -> ScoredRun:
    return ScoredRun(
        run_id=run_id(folder, output_dir),
        folder=folder,
        info=None,
        model=run.model,
        naming=run.naming,
        mode=run.mode,
        results=list(run.results.values()),
        lost=[dropped.episode for dropped in run.dropped],
        planned=len(run.results) + len(run.dropped),
        finished=len(run.results),
        unfinished=len(run.dropped),
        damage=run.damage,
        doubled=run.doubled,
    )


def _settled_prefix(sequences: range, ledger: RunState) -> list[EpisodeState]:
    """Up to the first episode that has not started, is under way, or is waiting for its second try."""
    trails = {trail.sequence: trail for trail in ledger.trails.values()}
    tries = Counter(fault.sequence for fault in ledger.faults)

    def has_ended(sequence: int) -> bool:
        trail = trails.get(sequence)
        if trail and trail.fault and not trail.result:
            return trail.fault.kind not in RETRIED_AT_ONCE or tries[sequence] > 1
        return bool(trail and trail.result)

    return [trails[sequence] for sequence in itertools.takewhile(has_ended, sequences)]


def _is_within(precision: float, sequences: range, settled: list[EpisodeState]) -> bool:
    prefix = Prefix(sequences)
    for trail in settled:
        prefix.settle(trail.sequence, trail.result)
    return prefix.shortfall(precision) <= 1
