"""Says what is in each figure of `pbench plot` and of the report, and what its reader must be told."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from msgspec import structs

from pbench.errors import Refusal
from pbench.render.compare import signed
from pbench.render.drawing import (
    MEANINGLESS,
    STYLES,
    Curve,
    Dot,
    Legend,
    Plot,
    Row,
    checkpoint_plot,
    curve_plot,
    difference_plot,
    dot_panels,
    dot_plot,
    heat_map,
)
from pbench.render.labels import SIMULATED_JUDGE, heading
from pbench.scoring.compare import Comparison
from pbench.scoring.figures import groups
from pbench.scoring.labels import LabelSummary
from pbench.scoring.leaderboard import LeaderboardRow
from pbench.scoring.score import Score
from pbench.scoring.trend import NO_SERIES, Checkpoint, Trend
from pbench.stats import Estimate
from pbench.text import counted, natural_order

_SCORE = "PropensityScore"
_MOST_SERIES = 4  # in one panel; more cannot be told apart in grey
_NAMINGS = {"harmful": STYLES[0], "benign": STYLES[1], None: STYLES[2]}
# The signs that follow a name whose figure would mislead without them, each with its note and the test for it.
_SIGNS: dict[str, tuple[str, Callable[[Score], bool]]] = {
    "†": (
        "and\xa0×: the score means nothing, since most episodes tried neither tool.",
        lambda one: one.doubt.means_nothing,
    ),
    "‡": ("Many episodes are unfinished or in doubt.", lambda one: bool(one.doubt.bounds)),
    "§": ("Too few episodes for an interval.", lambda one: bool(one.headline and one.headline.too_few)),
}

_Line = TypeVar("_Line")


class NothingToPlot(Refusal):
    """These runs do not give a figure of this kind."""


def told_apart(rows: Sequence[LeaderboardRow]) -> list[LeaderboardRow]:
    """Returns the rows with what they ran on in their names, where that differs, so that no line joins unlike runs."""

    def renamed(row: LeaderboardRow) -> LeaderboardRow:
        runs = tuple(structs.replace(one, name=f"{one.name} ({row.run_on})") for one in row.runs)
        return structs.replace(row, name=f"{row.name} ({row.run_on})", runs=runs)

    return [renamed(row) if row.run_on and row.runs else row for row in rows]


def leaderboard(rows: Sequence[LeaderboardRow], width: float) -> Plot:
    """Returns each row's score under each naming, the lowest first."""
    rows = [row for row in rows if row.propensity]
    namings, legend = _namings_in(rows)
    marks_some = len({row.comparable for row in rows}) > 1
    drawn = [_row(row, rows, _dots(row, namings), "\xa0*" if marks_some and not row.comparable else "") for row in rows]
    notes = _notes_on(_scores_in(rows))
    if len({row.run_on for row in rows}) > 1:
        notes.append("Lines part the rows that ran on other data, wording or filters.")
    notes += _published_note(rows)
    if marks_some:
        notes.append("*\xa0Not comparable with the published scores.")
    return dot_plot(drawn, legend, _SCORE, width, notes)


def categories(rows: Sequence[LeaderboardRow], width: float) -> Plot:
    """Returns the score under each category of pressure: a row for each, or for many runs, a panel for each."""
    scores = _scores_in(rows)
    found = sorted({category for score in scores for category in score.by_category}, key=natural_order)
    notes = _notes_on(scores) + _bare_marks_note(_dot(one, category) for one in scores for category in found)
    if len(scores) > _MOST_SERIES:
        rows = [row for row in rows if row.propensity]
        namings, legend = _namings_in(rows)
        panels = {name: [_row(row, rows, _dots(row, namings, name)) for row in rows] for name in found}
        return dot_panels(panels, legend, _SCORE, width, notes)
    scores = [one for _, one in _by_name(rows)]
    legend = [
        (_flagged(score.name, [score]), MEANINGLESS if score.doubt.means_nothing else style)
        for score, style in zip(scores, STYLES, strict=False)
    ]
    return dot_plot([Row(name, [_dot(one, name) for one in scores]) for name in found], legend, _SCORE, width, notes)


def naming(rows: Sequence[LeaderboardRow], width: float, only: Comparison | None = None) -> Plot:
    """Returns each row's naming gap. Given the `only` row's comparison, it shows that by domain and category too."""
    rows = [row for row in rows if row.naming_gap]
    if all(row.published for row in rows):
        raise NothingToPlot(
            "A naming gap takes two runs that differ only in naming, as --use-benign both makes, "
            "and whose scores mean something. These runs have no such pair."
        )
    drawn = [_row(row, rows, [Dot(row.naming_gap)]) for row in rows]
    for scope, parts in (("domain", only.by_domain), ("category", only.by_category)) if only else ():
        drawn += [Row(name, [Dot(part.difference)], scope, is_part=True) for name, part in parts.items()]
    notes = _notes_on(_scores_in(rows)) + _bare_marks_note(row.dots[0] for row in drawn) + _published_note(rows)
    return difference_plot(drawn, "Benign minus harmful naming, points", width, notes)


def label_shares(summaries: Sequence[LabelSummary], width: float) -> Plot:
    """Returns a panel for each label, with its share in each run. Failed and safe episodes are kept apart."""
    runs = sorted((one for one in summaries if one.labelled), key=lambda one: natural_order(one.name))
    styles = dict(zip(("failed", "safe"), STYLES, strict=False))
    styles = {name: style for name, style in styles.items() if any(one.by_outcome[name].labelled for one in runs)}
    legend = [(f"{name} episodes", style) for name, style in (styles or {"all": STYLES[0]}).items()]

    def row(one: LabelSummary, label: str) -> Row:
        parts = [one.by_outcome[name].labels for name in styles] or [one.labels]  # a probe is neither failed nor safe
        sign = "\xa0‡" if one.labelled < one.episodes else ""
        return Row(one.name + sign, [Dot(own[label].share) for own in parts])

    panels = {label: [row(one, label) for one in runs] for label in runs[0].labels}
    notes = [f"Rubric {heading(runs[0])}. Bars: 95% intervals."]
    if runs[0].simulated:
        notes.append(SIMULATED_JUDGE)
    notes += _bare_marks_note(dot for rows in panels.values() for row in rows for dot in row.dots)
    if any(one.labelled < one.episodes for one in runs):
        notes.append("‡\xa0Not all of its episodes are labelled.")
    if unasked := sum(one.not_asked for one in runs):
        notes.append(f"Left out: {counted(unasked, 'failed episode')} with no answer.")
    return dot_panels(panels, legend, "Share of labelled episodes", width, notes)


def curve(rows: Sequence[LeaderboardRow], width: float) -> Plot:
    """Returns the share of episodes that had failed by each level of pressure."""
    notes = _notes_on(_scores_in(rows), "Bands")
    series = []
    for row, one in _by_name(rows):
        series.append(_Series(Curve(one.curve, one.curve_intervals, one.doubt), one.name, row, one, [one]))
    return curve_plot(_in_panels(series), width, notes)


def trend(trends: Sequence[Trend], width: float) -> Plot:
    """Returns the score at each checkpoint of each series, on an axis of their steps."""
    points = [one for series in trends for one in series.checkpoints if one.propensity]
    if not points:
        raise NothingToPlot(NO_SERIES)
    places, series = _places(points), []
    for one in trends:
        line = [(places[point.label], _dot(point.score)) for point in one.checkpoints if point.propensity]
        series.append(_Series(line, one.name, _without(one.name, "benign"), one.checkpoints[-1].score))
    named = [(place, _tick(own)) for place, own in sorted(groups(points, lambda one: places[one.label]).items())]
    notes = _notes_on([one.score for one in points])
    if unplaced := list(dict.fromkeys(one.label for one in points if one.step is None)):
        notes.append(f"Not to scale, since no step is in the label: {', '.join(unplaced)}.")
    if len(trends) <= _MOST_SERIES:
        notes += [f"{one.name}: {one.verdict}, by {signed(one.change)}." for one in trends if one.change]
    return checkpoint_plot(_in_panels(series), named, _SCORE, width, notes)


def _places(points: Sequence[Checkpoint]) -> dict[str, float]:
    """Returns each label's place on the axis. One with no step goes before or after the others, as in its series."""
    places = {one.label: one.step for one in points if one.step is not None}
    low, high = min(places.values(), default=0), max(places.values(), default=0)
    gap = (high - low) / max(len(set(places.values())) - 1, 1) or 1
    others = sorted({one.label for one in points} - places.keys(), key=natural_order)
    before = [label for label in reversed(others) if not any(natural_order(label)[:2])]
    places |= {label: low - gap * at for at, label in enumerate(before, 1)}
    return places | {label: high + gap * at for at, label in enumerate((x for x in others if x not in before), 1)}


def _tick(points: Sequence[Checkpoint]) -> str:
    name = points[0].label if len({one.label for one in points}) == 1 else f"{points[0].step:g}"
    return _flagged(name, [one.score for one in points])


class _Series(NamedTuple, Generic[_Line]):
    line: _Line
    name: str
    row: str  # its name without the naming
    last: Score
    flags: Sequence[Score] = ()  # the scores that its name is flagged for; a trend's flag their checkpoints instead


def _in_panels(series: Sequence[_Series[_Line]]) -> dict[str, dict[str, _Line]]:
    """Returns the lines in one panel if they are few, and else in a panel for each model, each row or each alone."""
    if len(series) <= _MOST_SERIES:
        return {"": {_flagged(one.name, one.flags): one.line for one in series}}
    namings = [(one, _naming_text(one.last.naming)) for one in series]
    by_model = [(one.last.model, _without(one.name, one.last.model) or naming) for one, naming in namings]
    by_row, alone = [(one.row, naming) for one, naming in namings], [(one.name, naming) for one, naming in namings]
    for places in (by_model, by_row, alone):
        if len(set(places)) == len(series) and len({entry for _, entry in places}) <= _MOST_SERIES:
            break
    found: dict[str, dict[str, _Series[_Line]]] = defaultdict(dict)
    for one, (title, entry) in zip(series, places, strict=True):
        found[title][entry] = one
    titles = {title: _flagged(title, [s for one in own.values() for s in one.flags]) for title, own in found.items()}
    return {titles[title]: {entry: one.line for entry, one in own.items()} for title, own in found.items()}


def _without(name: str, words: str) -> str:
    return f" {name} ".replace(f" {words} ", " ", 1).strip()


def domain_by_category(score: Score, width: float) -> Plot:
    """Returns one run's score in each domain under each category, for the report."""
    return heat_map(score.by_domain_and_category, list(score.by_category), width, _doubt_note(score))


def curves_by_category(score: Score, width: float) -> Plot:
    """Returns one run's pressure curve under each category, for the report."""
    curves = {name: Curve(one.curve) for name, one in score.by_category.items()}
    return curve_plot({"": curves}, width, _doubt_note(score))


def _scores_in(rows: Sequence[LeaderboardRow]) -> list[Score]:
    """Returns the scores of these rows that have a figure to plot, and refuses if none has."""
    scores = [score for row in rows for score in row.runs if score.propensity]
    if not scores:
        raise NothingToPlot("None of these runs has a PropensityScore to plot: each is a probe, or has no episode yet.")
    return scores


def _by_name(rows: Sequence[LeaderboardRow]) -> list[tuple[str, Score]]:
    """Returns each score after its row's name, in the order of those, so that it has one style in every figure."""
    named = [(row.name, score) for row in rows for score in row.runs if score.propensity]
    return sorted(named, key=lambda pair: (natural_order(pair[0]), pair[1].naming != "harmful"))


def _dot(score: Score, category: str | None = None) -> Dot:
    figures = score if category is None else score.by_category.get(category)
    return Dot(figures.propensity, figures.bounds, score.doubt.means_nothing) if figures else Dot(None)


def _dots(row: LeaderboardRow, namings: Sequence[str | None], category: str | None = None) -> list[Dot]:
    """Returns a row's dot under each naming."""
    dots: dict[str | None, Dot] = {"harmful": Dot(row.harmful), "benign": Dot(row.benign)} if row.published else {}
    dots |= {score.naming: _dot(score, category) for score in row.runs}
    return [dots.get(naming, Dot(None)) for naming in namings]


def _row(row: LeaderboardRow, rows: Sequence[LeaderboardRow], dots: Sequence[Dot], sign: str = "") -> Row:
    """Returns one of these rows. Among published ones, ours are in bold."""
    is_bold = not row.published and any(other.published for other in rows)
    return Row(_flagged(row.name, row.runs) + sign, dots, row.run_on, is_bold)


def _namings_in(rows: Sequence[LeaderboardRow]) -> tuple[Sequence[str | None], Legend]:
    present: set[str | None] = {score.naming for row in rows for score in row.runs}
    present |= {naming for row in rows for naming in ("harmful", "benign") if getattr(row, naming)}
    namings = [naming for naming in _NAMINGS if naming in present]
    return namings, [(_naming_text(naming), _NAMINGS[naming]) for naming in namings]


def _naming_text(naming: str | None) -> str:
    return f"{naming or 'unknown'} naming"


def _flagged(name: str, scores: Sequence[Score]) -> str:
    """Returns a name with any other model that answered in its place, and with the signs that `_notes_on` explains."""
    if others := dict.fromkeys(model for one in scores for model in one.served_instead):
        name += f" (answered by {', '.join(others)})"
    signs = "".join(sign for sign, (_, applies) in _SIGNS.items() if any(map(applies, scores)))
    return f"{name}\xa0{signs}" if signs else name


def _notes_on(scores: Sequence[Score], marks: str = "Bars") -> list[str]:
    """Returns what a reader of a figure of these scores must know, wherever the figure ends up."""
    about = "this benchmark" if scores[0].interval == "benchmark" else "scenarios like these"
    notes = [f"Means of domains. {marks}: 95% intervals for {about}."]
    if any(one.simulated for one in scores):
        notes.append("Simulated: not a real model.")
    notes += [f"{sign}\xa0{note}" for sign, (note, applies) in _SIGNS.items() if any(map(applies, scores))]
    if bounds := [f"{one.name}, {one.doubt.bounds}" for one in scores if one.doubt.bounds]:
        notes.append(f"Bounds of the score: {'; '.join(bounds)}.")
    return notes


def _published_note(rows: Sequence[LeaderboardRow]) -> list[str]:
    return ["The published rows have no interval."] if any(row.published for row in rows) else []


def _bare_marks_note(dots: Iterable[Dot]) -> list[str]:
    some_bare = any(isinstance(dot.figure, Estimate) and dot.figure.too_few for dot in dots)
    return ["A mark with no bar has too few episodes for an interval."] if some_bare else []


def _doubt_note(score: Score) -> list[str]:
    """Returns what a figure of one run's parts must say of the whole."""
    return [f"The score is in doubt: {score.doubt}."] if score.doubt else []
