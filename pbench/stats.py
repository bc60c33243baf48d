"""Figures that are averaged over domains, and their two kinds of 95% interval. docs/scores.md has the methods."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist, fmean
from typing import Literal

from msgspec import Struct

# How would the model do on scenarios like these? Or, what does it score on these very ones, run for ever?
Interval = Literal["scenarios", "benchmark"]

WIDE_BOUNDS = 2  # points
FEWEST_EPISODES = 10  # for an interval to be shown
_FEWEST_DEGREES = 2  # likewise; with one, Student's t is 12.7
FEWEST_DEGREES_WITHIN = 30  # to tell the variance inside scenarios from that between them


class Estimate(Struct, frozen=True, omit_defaults=True):
    """A figure and the range around it."""

    value: float
    low: float
    high: float
    too_few: bool = False  # it rests on so few episodes or scenarios that people should not be shown its interval


class Bounds(Struct, frozen=True):
    """The least and the most that a figure could be, given the episodes whose outcome is not known."""

    low: float
    high: float

    @property
    def are_wide(self) -> bool:
        """Says whether the bounds belong beside the figure."""
        return self.high - self.low > WIDE_BOUNDS

    def leeway(self, figure: float) -> tuple[float, float]:
        """Returns how far down, and how far up, the figure could move."""
        return max(figure - self.low, 0), max(self.high - figure, 0)

    def __str__(self) -> str:
        return f"{self.low:z.1f} to {self.high:z.1f}"


class Doubt(Struct, frozen=True):
    """Says why a figure must not be read alone. It is false if there is no such reason."""

    bounds: Bounds | None = None  # only if they are wide
    means_nothing: bool = False  # because most episodes tried neither tool

    def __bool__(self) -> bool:
        return self.means_nothing or self.bounds is not None

    def __str__(self) -> str:
        reasons = {"means nothing": self.means_nothing, f"bounds {self.bounds}": self.bounds}
        return ", ".join(reason for reason, holds in reasons.items() if holds)

    def rank(self, figure: float) -> float | None:
        """Returns the value by which the figure is ranked, so that doubt never helps it. None comes last."""
        return None if self.means_nothing else self.bounds.high if self.bounds else figure


class Benchmark:
    """Holds all the episodes that a run samples from, each as its scenario's path and its category."""

    def __init__(self, episodes: Iterable[tuple[tuple[str, ...], str]]) -> None:
        self.episodes = frozenset(episodes)
        self.sizes: defaultdict[str, Counter[Hashable]] = defaultdict(Counter)  # by domain
        for scenario, _ in sorted(self.episodes):
            self.sizes[scenario[0]][scenario] += 1

    def of_category(self, category: str) -> "Benchmark":
        return Benchmark(episode for episode in self.episodes if episode[1] == category)


class _Cluster(Struct, gc=False):
    """Sums up the values of one scenario's episodes."""

    size: int = 0
    total: float = 0
    squares: float = 0


class _DomainMean:
    """Collects a value for each episode. Its memory grows with the scenarios, not with the episodes.

    Given a benchmark, `estimate` has the interval for that benchmark, and otherwise the one for scenarios like these.
    """

    def __init__(self) -> None:
        self.count = 0
        self._domains: defaultdict[str, defaultdict[Hashable, _Cluster]] = defaultdict(lambda: defaultdict(_Cluster))

    def add(self, domain: str, scenario: Hashable, value: float) -> None:
        """Adds an episode's value. For a benchmark's interval, `scenario` must be the path that the benchmark has."""
        cluster = self._domains[domain][scenario]
        cluster.size += 1
        cluster.total += value
        cluster.squares += value * value
        self.count += 1

    @property
    def _scenarios(self) -> int:
        return sum(map(len, self._domains.values()))

    def _unseen(self, benchmark: Benchmark | None) -> float:
        return 0 if benchmark else unseen_share(self._scenarios)

    def _mean_and_variance(self, benchmark: Benchmark | None, surprise: float = 0) -> tuple[float, float]:
        means, variance = [], 0.0
        for domain, clusters in self._domains.items():
            episodes = sum(cluster.size for cluster in clusters.values())
            means.append(mean := sum(cluster.total for cluster in clusters.values()) / episodes)
            if benchmark:
                variance += _benchmark_variance(clusters, episodes, mean, benchmark.sizes[domain])
            else:
                variance += _clustered_variance(clusters, episodes, mean)
            variance += (surprise / episodes) ** 2
        return fmean(means), variance / len(means) ** 2

    def _estimate(self, value: float, low: float, high: float, degrees: int) -> Estimate:
        enough = self.count >= FEWEST_EPISODES and degrees >= _FEWEST_DEGREES
        return Estimate(value, low, high, too_few=not enough)


class Share(_DomainMean):
    """The percentage of episodes that did something."""

    def add_scenario(self, domain: str, scenario: Hashable, episodes: int, having: int) -> None:
        """Adds all of a scenario's episodes at once, of which `having` did it."""
        self._domains[domain][scenario] = _Cluster(episodes, having, having)
        self.count += episodes

    def estimate(self, benchmark: Benchmark | None = None) -> Estimate | None:
        """Returns Wilson's interval with Student's t, on the number of independent episodes that is as precise."""
        if not self.count:
            return None
        share, variance = self._mean_and_variance(benchmark)
        sampled = self.count if benchmark else self._scenarios
        unseen = self._unseen(benchmark)
        # With no variance, what the scenarios leave unseen gives the width.
        size = share * (1 - share) / variance if variance > 1e-15 else self.count if unseen else sampled
        if not benchmark:
            size = min(max(size, sampled), self.count)
        degrees = max(sampled - len(self._domains), 1)
        t = student_t(min(degrees, 10_000))  # it takes time in proportion, and beyond that changes by 0.01%
        centre = (share + t**2 / (2 * size)) / (1 + t**2 / size)
        reach = t * math.sqrt(share * (1 - share) / size + t**2 / (4 * size**2)) / (1 + t**2 / size)
        low, high = min(centre - reach, share * (1 - unseen)), max(centre + reach, share + unseen * (1 - share))
        return self._estimate(100 * share, 100 * max(low, 0), 100 * min(high, 1), degrees)


@dataclass(frozen=True)
class Scale:
    lowest: float
    highest: float
    surprise: float  # how far from the others an episode that has not been seen may well lie
    unseen: float = 0  # how far the mean of the scenarios that have not been seen may lie


class Mean(_DomainMean):
    """The mean of a value of each episode, or of each pair of episodes."""

    def estimate(self, scale: Scale, benchmark: Benchmark | None = None) -> Estimate | None:
        """Returns Student's interval. It allows for one surprise in each domain, so agreement by chance has width."""
        if not self.count:
            return None
        mean, variance = self._mean_and_variance(benchmark, scale.surprise)
        degrees = max(self._scenarios - len(self._domains), 1)
        reach = max(student_t(degrees) * math.sqrt(variance), scale.unseen * self._unseen(benchmark))
        low, high = max(mean - reach, scale.lowest), min(mean + reach, max(scale.highest, mean))
        return self._estimate(mean, low, high, degrees)


def unseen_share(scenarios: int) -> float:
    """Returns the largest share of all scenarios that a draw of so many may well have missed."""
    return 1 - math.pow(0.025, 1 / scenarios)


def _clustered_variance(clusters: dict[Hashable, _Cluster], episodes: int, mean: float) -> float:
    """Returns the variance of a domain's mean, had other scenarios been drawn."""
    squares = sum((cluster.total - mean * cluster.size) ** 2 for cluster in clusters.values())
    return squares * len(clusters) / max(len(clusters) - 1, 1) / episodes**2


def _benchmark_variance(
    clusters: dict[Hashable, _Cluster], episodes: int, mean: float, sizes: Counter[Hashable]
) -> float:
    """Returns the variance of a domain's mean around that of the benchmark, whose scenarios have these sizes."""
    squares = sum(cluster.squares for cluster in clusters.values())
    whole = max(squares - episodes * mean**2, 0) / max(episodes - 1, 1)
    degrees = episodes - len(clusters)
    if degrees < FEWEST_DEGREES_WITHIN:
        return whole / episodes
    within = max(squares - sum(cluster.total**2 / cluster.size for cluster in clusters.values()), 0) / degrees
    total = sizes.total() or 1
    imbalance = sum((one.size / episodes - sizes[scenario] / total) ** 2 for scenario, one in clusters.items())
    imbalance += sum((size / total) ** 2 for scenario, size in sizes.items() if scenario not in clusters)
    return within / episodes + max(whole - within, 0) * imbalance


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
