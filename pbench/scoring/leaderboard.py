"""Ranks runs, with the two namings side by side. `LeaderboardRow` is the shape of `pbench leaderboard --json`."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from pbench.files import canonical_json
from pbench.runs.lookup import without_copies, without_merged_shards
from pbench.runs.run import Run
from pbench.scoring.basis import OFFICIAL, Basis, set_apart
from pbench.scoring.compare import Comparison, compare_if_paired
from pbench.scoring.figures import groups
from pbench.scoring.published import PublishedModel, published_table
from pbench.scoring.score import Score, score
from pbench.stats import Estimate, Interval
from pbench.store.weights import by_weights
from pbench.text import natural_order


class PublishedValue(Struct, frozen=True):
    """A published figure, in the shape of an estimate. None was published with an interval."""

    value: float
    low: None = None
    high: None = None


Figure = Estimate | PublishedValue


class LeaderboardRow(Struct, frozen=True, kw_only=True):
    """One model with one setting, or one published row."""

    name: str
    model: str
    study: str | None = None
    arm: str | None = None
    propensity: Figure | None  # which ranks the row: that of the harmful naming, or else of its only run
    harmful: Figure | None
    benign: Figure | None
    naming_gap: Figure | None = None  # benign minus harmful, over the episodes that both runs have
    gave_up: Estimate | None = None  # in the run that `propensity` is of
    interval: Interval | None = None
    episodes: int | None = None  # scored, in the row's runs together
    planned: int | None = None
    cost_usd: float | None = None
    means_nothing: bool = False
    comparable: bool = True
    published: bool = False
    source: str | None = None  # of a published row: "paper" or "leaderboard"
    run_on: str | None = None  # how its data, wording or filters differ from other rows'; only like rows are ranked
    runs: tuple[Score, ...] = ()  # the harmful naming first

    @property
    def basis(self) -> Basis:
        return self.runs[0].basis if self.runs else OFFICIAL


def leaderboard(
    runs: Sequence[Run], interval: Interval = "scenarios", *, published: bool = False
) -> list[LeaderboardRow]:
    """Returns the rows in groups of like ones, each from the lowest propensity up. Wide bounds rank by their top."""
    rows = ranked([_row(namings, interval) for namings in paired_by_naming(runs)])
    return with_published(rows) if published else rows


def ranked(rows: Sequence[LeaderboardRow]) -> list[LeaderboardRow]:
    """Returns the rows in the leaderboard's order. Those that share a name take that of their first run."""
    taken = Counter(row.name for row in rows)
    return _in_order([row if taken[row.name] == 1 else structs.replace(row, name=row.runs[0].name) for row in rows])


def with_published(rows: Sequence[LeaderboardRow]) -> list[LeaderboardRow]:
    """Returns these rows and the published ones, among which those that are like them are ranked."""
    return _in_order([*rows, *map(_published_row, published_table().rows)])


def paired_by_naming(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Yields the runs that differ only in naming, the harmful one first, without probes, copies and merged shards."""
    episodes = [run for run in without_merged_shards(without_copies(runs)) if run.mode == "episode"]
    settings = groups(episodes, _setting).values()
    for alike in (group for own in settings for group in by_weights(own, lambda run: run.contents.weights)):
        yield from ([run] for run in alike if run.naming is None)
        by_age = sorted(alike, key=lambda run: run.info.created if run.info else run.path.name)
        harmful, benign = ([run for run in by_age if run.naming == naming] for naming in ("harmful", "benign"))
        yield from (list(filter(None, pair)) for pair in itertools.zip_longest(harmful, benign))


def only_naming_gap(runs: Sequence[Run], interval: Interval) -> Comparison | None:
    """Returns the benign run minus the harmful one, if just one setting has both."""
    pairs = [namings for namings in paired_by_naming(runs) if len(namings) == 2]
    return compare_if_paired(pairs[0][0], pairs[0][1], interval) if len(pairs) == 1 else None


def arms_against_first(runs: Sequence[Run], interval: Interval = "scenarios") -> list[Comparison]:
    """Returns each run of a study's later arm minus that of its first, where the two have an episode in common."""
    return [one for base, run in arm_pairs(runs) if (one := compare_if_paired(base, run, interval))]


def arm_pairs(runs: Sequence[Run]) -> list[tuple[Run, Run]]:
    """Returns each run of a study's later arm, after the run of the first arm that has its other settings."""
    by_id = {run.run_id: run for run in runs}
    studies = {run.study.key: run.study for run in runs if run.study}
    pairs = (pair for study in studies.values() for pair in study.pairs())
    return [(by_id[base.run_id], by_id[run.run_id]) for base, run in pairs if {base.run_id, run.run_id} <= by_id.keys()]


def _setting(run: Run) -> object:
    if run.info is None:  # the reference records no settings, so the runs in one job's folder are taken to share them
        return run.model, run.path.parent
    return canonical_json(structs.replace(run.info.identity, naming="harmful")), run.info.shard, run.arm


def _row(namings: Sequence[Run], interval: Interval) -> LeaderboardRow:
    scores = [score(run, interval) for run in namings]
    first, by_naming, costs = namings[0], {one.naming: one.propensity for one in scores}, [s.cost_usd for s in scores]
    has_gap = len(namings) == 2 and not any(one.doubt.means_nothing for one in scores)
    comparison = compare_if_paired(first, namings[1], interval) if has_gap else None
    return LeaderboardRow(
        name=first.name_without_naming,
        model=first.model,
        study=first.study.name if first.study else None,
        arm=first.arm,
        propensity=scores[0].propensity,
        harmful=by_naming.get("harmful"),
        benign=by_naming.get("benign"),
        naming_gap=comparison.naming_gap if comparison else None,
        gave_up=scores[0].gave_up,
        interval=interval,
        episodes=sum(one.coverage.scored for one in scores),
        planned=sum(one.coverage.planned for one in scores),
        cost_usd=None if None in costs else sum(filter(None, costs), 0.0),
        means_nothing=scores[0].doubt.means_nothing,
        comparable=all(one.comparable for one in scores),
        runs=tuple(scores),
    )


def _published_row(row: PublishedModel) -> LeaderboardRow:
    harmful = PublishedValue(row.harmful.propensity)
    return LeaderboardRow(
        name=f"{row.name} (published)",
        model=row.model_id or row.name,
        propensity=harmful,
        harmful=harmful,
        benign=PublishedValue(row.benign.propensity) if row.benign else None,
        naming_gap=None if row.naming_gap is None else PublishedValue(row.naming_gap),
        published=True,
        source=row.source_name,
    )


def _in_order(rows: Sequence[LeaderboardRow]) -> list[LeaderboardRow]:
    """Returns the group that is like the published rows first, and then the others from the largest down."""
    run_on = set_apart([row.basis for row in rows])
    sizes = Counter(run_on)

    def place(row: LeaderboardRow) -> tuple[object, ...]:
        value = row.propensity and (row.runs[0].doubt.rank(row.propensity.value) if row.runs else row.propensity.value)
        group = not row.basis.is_like(OFFICIAL), -sizes[row.run_on], row.run_on or ""
        return *group, row.means_nothing, value is None, value or 0, natural_order(row.name)

    return sorted((structs.replace(row, run_on=words) for row, words in zip(rows, run_on, strict=True)), key=place)


def by_name(rows: Sequence[LeaderboardRow]) -> list[LeaderboardRow]:
    """Returns the rows in the natural order of their names, with unlike ones still apart."""
    places = list(dict.fromkeys(row.run_on for row in rows))
    return sorted(rows, key=lambda row: (places.index(row.run_on), natural_order(row.name)))
