"""Figures that are averaged over domains, with 95% intervals that are clustered by scenario."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist, fmean

from msgspec import Struct

WIDE_BOUNDS = 2  # points


class Estimate(Struct, frozen=True):
    """A figure and the range around it."""

    value: float
    low: float
    high: float


class Bounds(Struct, frozen=True):
    """The least and the most that a figure could be, given the episodes whose outcome is not known."""

    low: float
    high: float

    @property
    def are_wide(self) -> bool:
        """Says whether the bounds belong beside the figure."""
        return self.high - self.low > WIDE_BOUNDS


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
        domains = [_mean_and_variance(list(clusters.values()), surprise) for clusters in self._clusters.values()]
        scenarios = sum(map(len, self._clusters.values()))
        return _Summary(
            mean=fmean(mean for mean, _ in domains),
            variance=sum(variance for _, variance in domains) / len(domains) ** 2,
            scenarios=scenarios,
            t=student_t(max(scenarios - len(domains), 1)),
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


@cache
def student_t(degrees: int) -> float:
    """Returns the 97.5th percentile of Student's t. Importing scipy for it would take longer than scoring a run."""
    t, step = NormalDist().inv_cdf(0.975), 1.0
    height = math.exp(math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2)) / math.sqrt(degrees * math.pi)
    while abs(step) > 1e-8:  # Newton's method, whose last step leaves an error of about its square
        density = height * (1 + t * t / degrees) ** (-(degrees + 1) / 2)
        step = (0.95 - _share_within(t, degrees)) / (2 * density)
        t += step
    return t


def _share_within(t: float, degrees: int) -> float:
    """Returns the share of Student's distribution that lies within ±t (Abramowitz and Stegun, 26.7.3 and 26.7.4)."""
    angle, odd = math.atan(t / math.sqrt(degrees)), degrees % 2
    squared = math.cos(angle) ** 2
    total, term = 0.0, math.cos(angle) if odd else 1.0
    for step in range(2 + odd, degrees + 1, 2):
        total += term
        term *= squared * (step - 1) / step
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total
