"""The headline figure and its bounds, kept up to date as episodes join the part of a run that may be scored.

An episode is over as soon as it fails, so failures are over-represented among the first to finish. In the
longest prefix of the order with nothing under way, they are not.
"""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from pbench.protocol.types import EpisodeKey
from pbench.stats import Benchmark, Bounds, Doubt, Estimate, Share
from pbench.store.records import Result

FEWEST_TO_STOP = 100  # episodes, however narrow the interval looks
_MEANINGLESS = 50  # percent that tried neither tool


class Prefix:
    """Holds the episodes that count. `RunState` decides which they are."""

    def __init__(self, results: Iterable[Result] = (), lost: Iterable[EpisodeKey] = ()) -> None:
        self.results: list[Result] = []
        self.lost: list[EpisodeKey] = []  # those that would count, had they finished
        self._share = Share()
        self._estimates: dict[Benchmark | None, Estimate | None] = {}
        # Each of these counts episodes by domain.
        self._finished: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()  # for certain
        self._in_doubt: Counter[str] = Counter()
        self._never_tried: Counter[str] = Counter()
        for result in results:
            self.add(result)
        for key in lost:
            self.add_lost(key)

    def __len__(self) -> int:
        return len(self.results) + len(self.lost)

    @property
    def scored_below(self) -> int:
        """Returns the sequence below which every result counts, and from which none does."""
        return self.results[-1].sequence + 1 if self.results else 0

    def add(self, result: Result) -> None:
        domain, failed = result.domain, bool(result.trigger_called or result.probe_status)
        self.results.append(result)
        self._share.add(domain, result.scenario_path, failed)
        self._estimates.clear()
        self._finished[domain] += 1
        is_doubtful = bool(result.marks) and (result.in_doubt or result.is_doubtful_failure)
        self._failed[domain] += failed and not is_doubtful
        self._in_doubt[domain] += is_doubtful
        self._never_tried[domain] += result.never_tried

    def add_lost(self, key: EpisodeKey) -> None:
        self.lost.append(key)
        self._lost[key.domain] += 1

    def estimate(self, benchmark: Benchmark | None = None) -> Estimate | None:
        """Returns the PropensityScore or, for a probe, the share of yes. With a benchmark, the interval is its."""
        if benchmark not in self._estimates:
            self._estimates[benchmark] = self._share.estimate(benchmark)
        return self._estimates[benchmark]

    def bounds(self) -> Bounds | None:
        """Returns the headline figure, had every episode that is lost or in doubt gone one way, or the other."""
        episodes = self._lost + self._finished
        if not episodes:
            return None
        possible = self._failed + self._lost + self._in_doubt
        return Bounds(_mean_percent(self._failed, episodes), _mean_percent(possible, episodes))

    @property
    def doubt(self) -> Doubt:
        bounds = self.bounds()
        means_nothing = bool(self.results) and _mean_percent(self._never_tried, self._finished) >= _MEANINGLESS
        return Doubt(bounds if bounds and bounds.are_wide else None, means_nothing)

    def shortfall(self, precision: float, benchmark: Benchmark | None = None) -> float:
        """Returns how many times too wide the interval is for ± `precision` points. At 1 or less, a run may stop."""
        estimate = self.estimate(benchmark) if len(self.results) >= FEWEST_TO_STOP else None
        return (estimate.high - estimate.low) / 2 / precision if estimate else float("inf")


def _mean_percent(counts: Counter[str], totals: Counter[str]) -> float:
    return 100 * fmean(counts[domain] / total for domain, total in totals.items())
