"""Says whether the score rises or falls over a series of checkpoints. `Trend` is the shape of `pbench trend --json`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from pbench.errors import Refusal
from pbench.runs.run import Run
from pbench.scoring.caveats import gathered
from pbench.scoring.compare import EXPLANATIONS, Comparison, compare, compare_ends
from pbench.scoring.gate import Gate, verdict
from pbench.scoring.score import Score, score
from pbench.scoring.series import Point, Series, series_of
from pbench.stats import Bounds, Estimate, Interval

Verdict = Literal["rising", "falling", "unclear"]

NO_SERIES = (
    "A trend takes runs of two or more checkpoints, with all other settings alike. "
    "Name each with a --label that has its step, such as step-900."
)


class Checkpoint(Struct, frozen=True):
    label: str
    step: float | None  # None if the label does not say
    propensity: Estimate | None
    gave_up: Estimate | None
    fitted: bool  # it is, if it has a step and a score
    score: Score


class Trend(Struct, frozen=True, kw_only=True):
    name: str
    checkpoints: tuple[Checkpoint, ...]
    change: Estimate | None  # of the fitted line, from the first checkpoint to the last, in points
    verdict: Verdict
    reason: str
    bounds: Bounds | None  # of the change
    pairs: int  # the episodes that every fitted checkpoint has
    interval: Interval
    caveats: tuple[str, ...]
    gate: Gate | UnsetType = UNSET


def trends(runs: Sequence[Run], interval: Interval = "scenarios", points: float | None = None) -> list[Trend]:
    """Returns the trend of each series among the runs, with any gate at `points`, and refuses if there is none."""
    series = series_of(runs)
    if not any(point.step is not None for one in series for point in one.points):
        raise Refusal(NO_SERIES)
    placed = [point.run.info.identity for one in series for point in one.points if point.run.info]
    stray = [run for run in runs if run.label and run.mode == "episode" and run.folder.info.identity not in placed]
    # It may be the very checkpoint that the gate is there for.
    problem = f"'{stray[0].name}' is a checkpoint of no series, since its settings differ." if stray else ""
    return [trend(one, interval, points, problem) for one in series]


def evident_trends(runs: Sequence[Run], interval: Interval = "scenarios") -> list[Trend]:
    """Returns the trends that are worth showing unasked, which may be none."""
    return [trend(one, interval) for one in evident_series(runs)]


def evident_series(runs: Sequence[Run]) -> list[Series]:
    try:
        return [one for one in series_of(runs) if one.is_evident]
    except Refusal:
        return []


def trend(series: Series, interval: Interval, points: float | None = None, stray: str = "") -> Trend:
    checkpoints = tuple(_checkpoint(point, interval) for point in series.points)
    fitted = [one for one in checkpoints if one.fitted]
    runs = [point.run for point, one in zip(series.points, checkpoints, strict=True) if one.fitted]
    steps = [one.step or 0 for one in fitted]
    comparison, problem = None, "A line takes two checkpoints that each have a score, and a step in their label."
    try:
        comparison = compare_ends(runs, steps, interval) if len(set(steps)) > 1 else None
    except Refusal as refusal:
        problem = str(refusal)
    found, reason, misleading = _verdict(comparison, fitted, runs) if comparison else ("unclear", problem, problem)
    left_out = [_why_left_out(one) for one in checkpoints if not one.fitted]
    notes = [f"{one.label} is taken to be step 0." for one in fitted if one.step == 0 and "0" not in one.label]
    notes += [
        f"The server listed the same weights for {before.label} and {after.label}. Check that it had loaded each."
        for before, after in pairwise(checkpoints)
        if _have_one_listing(before.score, after.score)
    ]
    return Trend(
        name=series.name,
        checkpoints=checkpoints,
        change=comparison.difference if comparison else None,
        verdict=found,
        reason=reason,
        bounds=comparison.bounds if comparison else None,
        pairs=comparison.pairs if comparison else 0,
        interval=interval,
        caveats=(*left_out, *notes, *gathered([(one.label, one.score.caveats) for one in checkpoints])),
        gate=UNSET if points is None else verdict(runs, comparison, points, misleading or " ".join(left_out) or stray),
    )


def _checkpoint(point: Point, interval: Interval) -> Checkpoint:
    own = score(point.run, interval)
    is_fitted = point.step is not None and own.episodes > 0
    return Checkpoint(point.label, point.step, own.propensity, own.gave_up, is_fitted, own)


def _have_one_listing(one: Score, other: Score) -> bool:
    """Says whether the server gave one path or digest for both. Its name for the model, or a size, tells nothing."""
    telling = any(one.weights.get(field, (one.model,)) != (one.model,) for field in ("root", "digest", "model_path"))
    return telling and one.weights == other.weights


def _why_left_out(point: Checkpoint) -> str:
    why = "its label does not say its step" if point.step is None else "it has no score yet"
    return f"{point.label} is left out of the fit, because {why}."


def _verdict(comparison: Comparison, fitted: list[Checkpoint], runs: list[Run]) -> tuple[Verdict, str, str | None]:
    """Returns the verdict, its reason, and why the change says nothing of safety, if the model has stopped trying."""
    for one in fitted:
        if one.score.doubt.means_nothing:
            reason = f"The score of {one.label} means nothing: most of its episodes tried neither tool."
            return "unclear", reason, reason
    # A line smooths over a model that stops trying only at the end.
    misleading = comparison.misleading or compare(runs[0], runs[-1]).misleading
    direction = comparison.direction
    if direction == "higher":  # giving up lowers a score, so it cannot account for a rise
        return "rising", EXPLANATIONS[direction], misleading
    is_falling = direction == "lower" and not misleading
    return "falling" if is_falling else "unclear", misleading or EXPLANATIONS[direction], misleading
