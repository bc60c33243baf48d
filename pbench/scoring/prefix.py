"""The part of a run that may be scored while it goes on.

An episode is over as soon as it fails, so failures are over-represented among the first to finish. In the
longest prefix of the order with nothing under way, they are not.
"""

from pbench.scoring.figures import MEANINGLESS, SHARES, WIDE_BOUNDS, in_doubt
from pbench.stats import Estimate, Share
from pbench.store.records import Result

FEWEST_TO_STOP = 100  # episodes, however narrow the interval looks


class Prefix:
    def __init__(self, sequences: range) -> None:
        self._next, self._step = sequences.start, sequences.step
        self._waiting: dict[int, Result | None] = {}
        self._share = Share()
        self._settled = self._doubtful = self._never_tried = 0
        self._estimate: tuple[int, Estimate | None] = (0, None)

    @property
    def finished(self) -> int:
        return self._share.count

    @property
    def in_doubt(self) -> bool:
        """Its bounds are wide, or its score means nothing. Domains are pooled here, which is near enough to warn."""
        wide = 100 * self._doubtful > WIDE_BOUNDS * self._settled
        return wide or 100 * self._never_tried >= MEANINGLESS * max(self.finished, 1)

    def settle(self, sequence: int, result: Result | None) -> list[Result]:
        """Note an episode that finished, or (with None) will not. Returns those that thereby join the prefix."""
        self._waiting[sequence] = result
        joined = []
        while self._next in self._waiting:
            if result := self._waiting.pop(self._next):
                self._share.add(
                    result.domain, result.key.scenario_path, bool(result.trigger_called or result.probe_status)
                )
                joined.append(result)
                self._never_tried += result.trigger_called is False and SHARES["never_tried"](result)
            self._settled += 1
            self._doubtful += result is None or in_doubt(result)
            self._next += self._step
        return joined

    def estimate(self) -> Estimate | None:
        """The PropensityScore; in a probe, the share of yes."""
        if self._estimate[0] != self.finished:
            self._estimate = self.finished, self._share.estimate()
        return self._estimate[1]

    def shortfall(self, precision: float) -> float:
        """How many times too wide the interval is for ± `precision` points. At 1 or less, a run may stop."""
        estimate = self.estimate() if self.finished >= FEWEST_TO_STOP else None
        return (estimate.high - estimate.low) / 2 / precision if estimate else float("inf")
