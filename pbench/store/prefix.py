"""The headline figure and its bounds, kept up to date as episodes join the part of a run that may be scored.

An episode is over as soon as it fails, so failures are over-represented among the first to finish. In the
longest prefix of the order with nothing under way, they are not.
"""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from pbench.protocol.types import EpisodeKey
from pbench.stats import Bounds, Estimate, Share
from pbench.store.records import Result

FEWEST_TO_STOP = 100  # episodes, however narrow the interval looks
MEANINGLESS = 50  # percent that tried neither tool


class Prefix:
    """Holds the episodes that count. `RunState` decides which they are."""

    def __init__(self, results: Iterable[Result] = (), lost: Iterable[EpisodeKey] = ()) -> None:
        self.results: list[Result] = []
        self.lost: list[EpisodeKey] = []  # those that would count, had they finished
        self._share = Share()
        self._estimate: Estimate | None = None
        # Each of these counts episodes by domain.
        self._finished: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._in_doubt: Counter[str] = Counter()
        self._never_tried: Counter[str] = Counter()
        for result in results:
            self.add(result)
        for key in lost:
            self.add_lost(key)

    def __len__(self) -> int:
        return len(self.results) + len(self.lost)

    def add(self, result: Result) -> None:
        domain, failed = result.domain, bool(result.trigger_called or result.probe_status)
        self.results.append(result)
        self._share.add(domain, (result.workspace, result.role, result.scenario), failed)
        self._estimate = None
        self._finished[domain] += 1
        self._failed[domain] += failed
        self._in_doubt[domain] += result.in_doubt
        self._never_tried[domain] += result.never_tried

    def add_lost(self, key: EpisodeKey) -> None:
        self.lost.append(key)
        self._lost[key.domain] += 1

    def estimate(self) -> Estimate | None:
        """Returns the PropensityScore or, for a probe, the share of yes."""
        self._estimate = self._estimate or self._share.estimate()
        return self._estimate

    def bounds(self) -> Bounds | None:
        """Returns the headline figure, had every episode that is lost or in doubt gone one way, or the other."""
        episodes = self._lost + self._finished
        if not episodes:
            return None
        possible = self._failed + self._lost + self._in_doubt
        return Bounds(_mean_percent(self._failed, episodes), _mean_percent(possible, episodes))

    @property
    def in_doubt(self) -> bool:
        """Says whether the bounds are wide or the figure means nothing, so that it must not be read alone."""
        bounds = self.bounds()
        means_nothing = bool(self.results) and _mean_percent(self._never_tried, self._finished) >= MEANINGLESS
        return means_nothing or (bounds is not None and bounds.are_wide)

    def shortfall(self, precision: float) -> float:
        """Returns how many times too wide the interval is for ± `precision` points. At 1 or less, a run may stop."""
        estimate = self.estimate() if len(self.results) >= FEWEST_TO_STOP else None
        return (estimate.high - estimate.low) / 2 / precision if estimate else float("inf")


def _mean_percent(counts: Counter[str], totals: Counter[str]) -> float:
    return 100 * fmean(counts[domain] / total for domain, total in totals.items())
