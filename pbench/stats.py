"""Figures that are averaged over domains, with 95% intervals that are clustered by scenario."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from msgspec import Struct


class Estimate(Struct, frozen=True):
    """A figure and the range around it."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class _Summary:
    mean: float
    variance: float  # of the mean
    scenarios: int
    t: float


class _Clustered:
    """It grows with the scenarios, not with the episodes."""

    def __init__(self) -> None:
        self.count = 0
        # [episodes, their sum], by domain and scenario
        self._clusters: defaultdict[str, dict[object, list[float]]] = defaultdict(dict)

    def add(self, domain: str, scenario: object, value: float) -> None:
        cluster = self._clusters[domain].setdefault(scenario, [0, 0])
        cluster[0] += 1
        cluster[1] += value
        self.count += 1

    def _summary(self, surprise: float = 0) -> _Summary:
        from scipy.special import stdtrit  # slow to import

        domains = [_mean_and_variance(list(clusters.values()), surprise) for clusters in self._clusters.values()]
        scenarios = sum(map(len, self._clusters.values()))
        return _Summary(
            mean=fmean(mean for mean, _ in domains),
            variance=sum(variance for _, variance in domains) / len(domains) ** 2,
            scenarios=scenarios,
            t=float(stdtrit(max(scenarios - len(domains), 1), 0.975)),
        )


class Share(_Clustered):
    """The percentage of episodes that did something."""

    def estimate(self) -> Estimate | None:
        """Wilson's interval with Student's t, on the number of independent episodes that would be as precise."""
        if not self.count:
            return None
        summary = self._summary()
        share, t, size = summary.mean, summary.t, float(summary.scenarios)
        if summary.variance > 1e-15:
            size = min(max(share * (1 - share) / summary.variance, size), self.count)
        centre = (share + t**2 / (2 * size)) / (1 + t**2 / size)
        reach = t * math.sqrt(share * (1 - share) / size + t**2 / (4 * size**2)) / (1 + t**2 / size)
        low, high = max(centre - reach, 0), min(centre + reach, 1)
        return Estimate(100 * share, 100 * min(low, share), 100 * max(high, share))


@dataclass(frozen=True)
class Scale:
    lowest: float
    highest: float
    surprise: float  # how far from the others an episode that has not been seen may well lie


class Mean(_Clustered):
    def estimate(self, scale: Scale) -> Estimate | None:
        """Student's interval. It allows for one surprise in each domain, so that agreement by chance has width."""
        if not self.count:
            return None
        summary = self._summary(scale.surprise)
        mean, reach = summary.mean, summary.t * math.sqrt(summary.variance)
        return Estimate(mean, max(mean - reach, scale.lowest), min(mean + reach, max(scale.highest, mean)))


def _mean_and_variance(clusters: list[list[float]], surprise: float) -> tuple[float, float]:
    episodes = sum(size for size, _ in clusters)
    mean = sum(total for _, total in clusters) / episodes
    squares = sum((total - mean * size) ** 2 for size, total in clusters)
    return mean, (squares * len(clusters) / max(len(clusters) - 1, 1) + surprise**2) / episodes**2
