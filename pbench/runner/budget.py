"""Keep a command's runs within `--max-cost`, and spend it on episodes that can finish."""

from collections.abc import Sequence

from pbench.models.model import Halt
from pbench.runner.active_run import ActiveRun
from pbench.text import dollars

_LAST_STRETCH = 1.25  # an episode that has outrun its share is likely to need this much of what it has had


class Budget:
    def __init__(self, max_cost: float | None, runs: Sequence[ActiveRun]) -> None:
        self._max_cost, self._runs = max_cost, runs

    def check(self) -> None:
        """Before each request. The cap wins over whatever is under way."""
        if self._max_cost is not None and self._spent() >= self._max_cost:
            raise self.reached()

    def allows(self, run: ActiveRun, sequence: int) -> bool:
        """Whether to start that episode now, given what those under way are likely to need."""
        if self._max_cost is None:
            return True
        left, had = self._max_cost - self._spent(), run.spent_on(sequence)
        if not any(other.under_way for other in self._runs):
            return left > max(run.experience.mean_cost - had, 0)
        kept_back = _still_needed(_share(run), had)
        for other in self._runs:
            share = _share(other)
            kept_back += sum(_still_needed(share, one.spending.priced_usd) for one in other.under_way.values())
        return kept_back <= left

    def reached(self) -> Halt:
        message = f"The budget is reached: {dollars(self._spent())} of {dollars(self._max_cost)} is spent."
        return Halt("budget", f"{message} Raise --max-cost to go on.")

    def _spent(self) -> float:
        amounts = [run.spending.likely_usd for run in self._runs]
        if None in amounts:
            raise Halt(
                "budget", "The cost of the replies so far is unknown, so --max-cost cannot be kept. Leave it out."
            )
        return sum(filter(None, amounts))


def _share(run: ActiveRun) -> float:
    spending = run.spending
    return run.experience.dear_episode((spending.likely_usd or 0) / spending.calls if spending.calls else None)


def _still_needed(share: float, had: float) -> float:
    return max(share, had * _LAST_STRETCH) - had
