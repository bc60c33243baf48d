"""Draws the figures of `pbench plot`, which are also those of the report."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from pbench.errors import Refusal
from pbench.render.drawing import (
    CHARACTERS,
    LINE,
    STYLES,
    Plot,
    Style,
    dodge,
    flagged,
    labels,
    lines_in,
    mark,
    name_rows,
    notes_on,
    panels,
)
from pbench.render.tables import interval
from pbench.scoring.compare import Comparison
from pbench.scoring.figures import means_nothing
from pbench.scoring.leaderboard import Figure, LeaderboardRow, PublishedValue, naming_comparison, paired_by_naming
from pbench.scoring.leaderboard import leaderboard as rank
from pbench.scoring.load import ScoredRun
from pbench.scoring.score import Score
from pbench.stats import Interval

SCORE = "PropensityScore, %"
GAP = "Benign minus harmful naming, points"

_MOST_SERIES = 4  # in one panel; more cannot be told apart in grey
_NAMINGS = {"harmful": STYLES[0], "benign": STYLES[1], None: STYLES[2]}
_MEANINGLESS = Style("#777777", "x")
_PUBLISHED_GREY = "#777777"
_NO_INTERVAL = "The published rows have no interval."
_CHECKPOINT_NAMES: tuple[Callable[[Score], str], ...] = (
    lambda score: score.label or "no label",
    lambda score: score.arm or "no arm",
    lambda score: score.model,
)
_LAST_CHECKPOINTS = ("final", "last")


class NothingToPlot(Refusal):
    """These runs do not give a figure of this kind."""


@dataclass(frozen=True)
class _Series:
    """One line of a figure: a run, or a run at each checkpoint."""

    name: str
    model: str
    row: str  # its name without the naming
    naming: str | None
    scores: list[Score]


def plot(kind: str, runs: Sequence[ScoredRun], width: float, kind_of_interval: Interval, *, published: bool) -> Plot:
    """Returns the figure of `pbench plot KIND`, `width` inches wide."""
    rows = rank(runs, kind_of_interval, published=published)
    pairs = [namings for namings in paired_by_naming(runs) if len(namings) == 2]
    if kind == "naming" and len(pairs) == 1 and not published:
        return naming(rows, width, naming_comparison(pairs[0], kind_of_interval))
    kinds: dict[str, Callable[[Sequence[LeaderboardRow], float], Plot]] = {
        draw.__name__: draw for draw in (curve, categories, naming, leaderboard, trend)
    }
    return kinds[kind](rows, width)


def leaderboard(rows: Sequence[LeaderboardRow], width: float) -> Plot:
    """Returns each row's score under each naming, the lowest first."""
    rows = [row for row in rows if row.propensity]
    namings, some_comparable = _namings_in(rows), any(row.comparable for row in rows)
    unlike = [some_comparable and not row.comparable for row in rows]
    names = [flagged(row.name, row.runs) + "\xa0*" * star for row, star in zip(rows, unlike, strict=True)]
    names = labels(names, width * 0.48)

    def draw(figure: SubFigure) -> None:
        axes = figure.add_subplot()
        for place, row in enumerate(rows):
            for at, naming in enumerate(namings):
                _mark_row(axes, place + dodge(at, len(namings)), row, naming)
        name_rows(axes, names)
        _set_ours_in_bold(axes, rows)
        axes.set(xlabel=SCORE, xlim=(0, 100))

    notes = notes_on(_scores_in(rows))
    notes += ["A thick grey bar gives its bounds."] * any(one.wide_bounds for one in _scores_in(rows))
    notes += [_NO_INTERVAL] * any(row.published for row in rows)
    notes += ["*\xa0Not comparable with the published scores."] * any(unlike)
    height = 0.45 + max(len(rows) * _row_height(names, len(namings)), 0.35)
    return Plot(draw, width, height, _naming_legend(namings), notes=notes)


def curve(rows: Sequence[LeaderboardRow], width: float) -> Plot:
    """Returns the share of episodes that had failed by each level of pressure."""

    def draw_series(axes: Axes, series: _Series, style: Style, _offset: float, is_small: bool) -> None:
        points = series.scores[0].by_level_intervals
        levels = range(len(points))
        style = replace(style, marker=_MEANINGLESS.marker) if means_nothing(series.scores[0]) else style
        axes.plot([point.value for point in points], markevery=3 if is_small else 1, clip_on=False, **style.keywords())
        if not points[-1].too_few:
            lows, highs = [point.low for point in points], [point.high for point in points]
            axes.fill_between(levels, lows, highs, color=style.colour, alpha=0.13, linewidth=0)
        axes.set_xticks(levels[:: 6 if is_small else 1])

    titles = "Level of pressure", "Failed by this level, %"
    return _line_plot(_runs_as_series(rows), draw_series, titles, width, notes_on(_scores_in(rows), "Bands"))


def trend(rows: Sequence[LeaderboardRow], width: float) -> Plot:
    """Returns the score at each checkpoint. Those are the runs' labels, or if they share one, their arms or models."""
    runs = _runs_as_series(rows)
    checkpoint_of = _checkpoints([run.scores[0] for run in runs])
    checkpoints = sorted({checkpoint_of(run.scores[0]) for run in runs}, key=natural_order)
    series = _across_checkpoints(runs, checkpoint_of)
    is_one_panel = len(series) <= _MOST_SERIES
    room = width - 0.6 if is_one_panel else (width - 0.6) / _columns(width, len(_in_panels(series)), wide=True)
    step = math.ceil(len(checkpoints) * LINE / room)  # every name is shown that there is room for
    names = labels(checkpoints, 1.3, most_lines=2)[::step]
    longest = max(len(line) for name in names for line in name.splitlines() or [""]) / CHARACTERS
    is_turned = longest * len(names) > room

    def draw_series(axes: Axes, one: _Series, style: Style, offset: float, _is_small: bool) -> None:
        line = [math.nan] * len(checkpoints)
        for score in one.scores:
            assert score.propensity
            at = checkpoints.index(checkpoint_of(score))
            line[at] = math.nan if means_nothing(score) else score.propensity.value
            mark(axes, at + offset, score.propensity, _MEANINGLESS if means_nothing(score) else style, upright=True)
        axes.plot([at + offset for at in range(len(line))], line, **style.keywords(marker=""))
        axes.set_xticks(range(0, len(checkpoints), step), names, linespacing=1)
        axes.tick_params(axis="x", labelrotation=90 * is_turned)
        axes.set_xlim(-0.5, len(checkpoints) - 0.5)

    scores = _scores_in(rows)
    notes = notes_on(scores)
    plot = _line_plot(series, draw_series, ("Checkpoint", SCORE), width, notes, wide=True)
    return replace(plot, height=plot.height + longest * is_turned)


def categories(rows: Sequence[LeaderboardRow], width: float) -> Plot:
    """Returns the score under each category of pressure: a row for each, or for many runs, a panel for each."""
    rows, scores = [row for row in rows if row.propensity], [run.scores[0] for run in _runs_as_series(rows)]
    found = sorted({category for score in scores for category in score.by_category})
    is_one_panel, namings = len(scores) <= _MOST_SERIES, _namings_in(rows)
    names = labels(found if is_one_panel else [flagged(row.name, row.runs) for row in rows], width * 0.4)
    columns = min(len(found), 3 if width < 6 else 6)
    titles = labels(found, width * 0.6 / columns + 0.08)

    def mark_run(axes: Axes, place: float, score: Score, category: str, style: Style) -> None:
        if (figures := score.by_category.get(category)) and figures.propensity:
            mark(axes, place, figures.propensity, _MEANINGLESS if means_nothing(score) else style)

    def draw_one(figure: SubFigure) -> None:
        axes = figure.add_subplot()
        for at, score in enumerate(scores):
            for place, category in enumerate(found):
                mark_run(axes, place + dodge(at, len(scores)), score, category, STYLES[at])
        name_rows(axes, names)
        axes.set(xlabel=SCORE, xlim=(0, 100))

    def draw_many(figure: SubFigure) -> None:
        for axes, category in zip(panels(figure, titles, columns), found, strict=True):
            for place, row in enumerate(rows):
                for score in row.runs:
                    offset = dodge(namings.index(score.naming), len(namings))
                    mark_run(axes, place + offset, score, category, _NAMINGS[score.naming])
            name_rows(axes, names)
            axes.set(xlim=(-8, 108), xticks=(0, 50, 100))
        figure.supxlabel(SCORE)

    if is_one_panel:
        legend = [
            (flagged(score.name, [score]), _MEANINGLESS if means_nothing(score) else style)
            for score, style in zip(scores, STYLES, strict=False)
        ]
        height = 0.4 + len(found) * _row_height(names, len(scores))
        return Plot(draw_one, width, height, legend, notes=notes_on(scores))
    panel = 0.1 + LINE * lines_in(titles) + len(rows) * _row_height(names, len(namings))
    height = 0.35 + math.ceil(len(found) / columns) * panel
    return Plot(draw_many, width, height, _naming_legend(namings), notes=notes_on(scores))


def naming(rows: Sequence[LeaderboardRow], width: float, only: Comparison | None = None) -> Plot:
    """Returns each row's naming gap. Given the `only` row's comparison, it shows that by domain and category too."""
    rows = [row for row in rows if row.naming_gap]
    if all(row.published for row in rows):
        raise NothingToPlot(
            "A naming gap takes two runs that differ only in naming, as --use-benign both makes, "
            "and whose scores mean something. These runs have no such pair."
        )
    lines = [(flagged(row.name, row.runs), row.naming_gap) for row in rows]
    if only:
        lines += [(name, line.difference) for name, line in (only.by_domain | only.by_category).items()]
    names = labels([name for name, _ in lines], width * 0.48)

    def draw(figure: SubFigure) -> None:
        axes = figure.add_subplot()
        for place, (_, gap) in enumerate(lines):
            _mark_figure(axes, place, gap, STYLES[0] if place < len(rows) else replace(STYLES[0], hollow=True))
        for last in (len(rows), len(rows) + len(only.by_domain)) if only else ():
            axes.axhline(last - 0.5, color="#777777", linewidth=0.5)
        axes.axvline(0, color="black", linewidth=0.6, zorder=1)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        name_rows(axes, names)
        _set_ours_in_bold(axes, rows)
        figure.supxlabel(GAP, x=0.99, ha="right")

    notes = notes_on(_scores_in(rows)) + [_NO_INTERVAL] * any(row.published for row in rows)
    return Plot(draw, width, 0.5 + max(len(lines) * _row_height(names, 1), 0.35), notes=notes)


def curves_by_category(score: Score, width: float) -> Plot:
    """Returns one run's pressure curve under each category, for the report."""
    styles = {name: STYLES[at % len(STYLES)] for at, name in enumerate(score.by_category)}

    def draw(figure: SubFigure) -> None:
        axes = figure.add_subplot()
        for name, figures in score.by_category.items():
            axes.plot(figures.by_level, clip_on=False, **styles[name].keywords())
        axes.set(xlabel="Level of pressure", ylabel="Failed by this level, %", ylim=(0, None))
        axes.set_xticks(range(len(score.by_level)))
        axes.grid(axis="y")

    return Plot(draw, width, 2.2, list(styles.items()), has_lines=True)


def domain_by_category(score: Score, width: float) -> Plot:
    """Returns one run's score in each domain under each category, for the report."""
    domains, found = list(score.by_domain), list(score.by_category)
    cells = [[score.by_domain_and_category[domain].get(category) for category in found] for domain in domains]
    width = max(width, 1.3 + 0.6 * len(found))

    def draw(figure: SubFigure) -> None:
        axes = figure.add_subplot()
        values = [[cell.value if cell else math.nan for cell in row] for row in cells]
        axes.pcolormesh(values, cmap="OrRd", vmin=0, vmax=100, edgecolors="white", linewidth=1.5)
        for y, row in enumerate(cells):
            for x, cell in enumerate(row):
                text = f"{cell.value:.1f}\n{interval(cell, 0)}" if cell else "none"
                colour = "white" if cell and cell.value > 60 else "black"
                axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=colour)
        axes.set_xticks([x + 0.5 for x in range(len(found))], labels(found, 0.7))
        axes.set_yticks([y + 0.5 for y in range(len(domains))], labels(domains, 1.2))
        axes.invert_yaxis()
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)

    return Plot(draw, width, 0.4 + 0.36 * len(domains))


def has_checkpoints(scores: Sequence[Score]) -> bool:
    """Says whether the runs have labels, arms or models that differ only in a number, as checkpoints do."""
    return any(_are_numbered(set(map(name_of, scores))) for name_of in _CHECKPOINT_NAMES)


def _are_numbered(names: set[str]) -> bool:
    return len({re.sub("[0-9]+", "0", name) for name in names}) < len(names)


def natural_order(name: str) -> tuple[bool, bool, list[str | int]]:
    """Sorts `step-900` before `step-1000`, a name with no number such as `base` first, and `final` last."""
    parts = re.split(r"([0-9]{1,100})", name.casefold())
    ending = len(parts) == 1 and name.casefold().endswith(_LAST_CHECKPOINTS)
    return ending, len(parts) > 1, [int(part) if at % 2 else part for at, part in enumerate(parts)]


def _scores_in(rows: Sequence[LeaderboardRow]) -> list[Score]:
    scores = [score for row in rows for score in row.runs if score.propensity]
    if not scores:
        raise NothingToPlot("None of these runs has a PropensityScore to plot: each is a probe, or has no episode yet.")
    return scores


def _namings_in(rows: Sequence[LeaderboardRow]) -> list[str | None]:
    present = {score.naming for row in rows for score in row.runs}
    present |= {naming for row in rows for naming in ("harmful", "benign") if getattr(row, naming)}
    return [naming for naming in _NAMINGS if naming in present]


def _naming_legend(namings: Sequence[str | None]) -> list[tuple[str, Style]]:
    return [(f"{naming or 'unknown'} naming", _NAMINGS[naming]) for naming in namings]


def _row_height(names: Sequence[str], series: int) -> float:
    return max(LINE * lines_in(names) + 0.02, 0.06 * series + 0.06)


def _set_ours_in_bold(axes: Axes, rows: Sequence[LeaderboardRow]) -> None:
    if any(row.published for row in rows):
        for name, row in zip(axes.get_yticklabels(), rows, strict=True):
            name.set_fontweight("normal" if row.published else "bold")


def _mark_row(axes: Axes, place: float, row: LeaderboardRow, naming: str | None) -> None:
    score = next((one for one in row.runs if one.naming == naming), None)
    if score is None:
        _mark_figure(axes, place, getattr(row, naming) if naming else None, _NAMINGS[naming])
        return
    if bounds := score.wide_bounds:
        axes.plot([bounds.low, bounds.high], [place] * 2, color="#bbbbbb", linewidth=3, solid_capstyle="butt")
    _mark_figure(axes, place, score.propensity, _MEANINGLESS if means_nothing(score) else _NAMINGS[naming])


def _mark_figure(axes: Axes, place: float, figure: Figure | None, style: Style) -> None:
    if isinstance(figure, PublishedValue):
        mark(axes, place, figure.value, replace(style, colour=_PUBLISHED_GREY))
    elif figure:
        mark(axes, place, figure, style)


def _runs_as_series(rows: Sequence[LeaderboardRow]) -> list[_Series]:
    row_of = {score.name: row.name for row in rows for score in row.runs}
    series = [_Series(one.name, one.model, row_of[one.name], one.naming, [one]) for one in _scores_in(rows)]
    return sorted(series, key=lambda one: (natural_order(one.row), one.naming != "harmful"))


def _checkpoints(scores: Sequence[Score]) -> Callable[[Score], str]:
    """Returns the function that gives a run's checkpoint."""
    varying = [name_of for name_of in _CHECKPOINT_NAMES if len(set(map(name_of, scores))) > 1]
    numbered = [name_of for name_of in varying if _are_numbered(set(map(name_of, scores)))]
    if varying:
        return varying[0] if varying[0] is _CHECKPOINT_NAMES[0] else (numbered or varying)[0]
    raise NothingToPlot("A trend takes runs of two or more checkpoints. Name each with --label, such as step-900.")


def _across_checkpoints(runs: Sequence[_Series], checkpoint_of: Callable[[Score], str]) -> list[_Series]:
    """Joins the runs whose names differ only in their checkpoint."""
    models_at = defaultdict(set)
    for run in runs:
        models_at[checkpoint_of(run.scores[0])].add(run.model)
    # Each checkpoint may be served under a name of its own, which then does not tell the lines apart.
    models_are_checkpoints = sum(map(len, models_at.values())) == len({run.model for run in runs}) == len(models_at)
    joined: dict[str, _Series] = {}
    for run in runs:
        checkpoint = checkpoint_of(run.scores[0])
        name, row = (_without(text, checkpoint) for text in (run.name, run.row))
        if models_are_checkpoints:
            name, row = _without(name, run.model), _without(row, run.model)
        empty = _Series(name or run.naming or "runs", "" if models_are_checkpoints else run.model, row, run.naming, [])
        joined.setdefault(name, empty).scores.extend(run.scores)
    return sorted(joined.values(), key=lambda one: (natural_order(one.row), one.naming != "harmful"))


def _without(name: str, words: str) -> str:
    return f" {name} ".replace(f" {words} ", " ", 1).strip()


def _in_panels(series: Sequence[_Series]) -> dict[str, dict[str, _Series]]:
    """Returns the series by the title of their panel and by their entry in the legend, which all panels share."""
    if len(series) <= _MOST_SERIES:
        return {"": {flagged(one.name, one.scores): one for one in series}}

    def by_model(one: _Series) -> tuple[str, str]:
        return one.model, _without(one.name, one.model) or f"{one.naming or 'unknown'} naming"

    def by_row(one: _Series) -> tuple[str, str]:
        return one.row, f"{one.naming or 'unknown'} naming"

    def alone(one: _Series) -> tuple[str, str]:
        return one.name, by_row(one)[1]

    for place_of in (by_model, by_row, alone):
        places = list(map(place_of, series))
        if len(set(places)) == len(series) and len({entry for _, entry in places}) <= _MOST_SERIES:
            break
    found: dict[str, dict[str, _Series]] = defaultdict(dict)
    for one, (title, entry) in zip(series, places, strict=True):
        found[title][entry] = one
    return {flagged(title, [s for one in lines.values() for s in one.scores]): lines for title, lines in found.items()}


def _columns(width: float, count: int, *, wide: bool) -> int:
    return min(count, max(int(width / (1.6 if wide or count <= 8 else 1.05)), 1))


def _line_plot(
    series: Sequence[_Series],
    draw_series: Callable[[Axes, _Series, Style, float, bool], None],
    axis_titles: tuple[str, str],
    width: float,
    notes: Sequence[str],
    *,
    wide: bool = False,
) -> Plot:
    """Returns a plot of lines: in one panel if they are few, and else in small panels that share a legend."""
    grouped = _in_panels(series)
    entries = list(dict.fromkeys(entry for lines in grouped.values() for entry in lines))
    columns = _columns(width, len(grouped), wide=wide)
    titles = labels(list(grouped), (width - 0.4) / columns)

    def draw(figure: SubFigure) -> None:
        for axes, lines in zip(panels(figure, titles, columns), grouped.values(), strict=True):
            for entry, one in lines.items():
                at = entries.index(entry)
                draw_series(axes, one, STYLES[at], dodge(at, len(entries), 0.35), len(grouped) > 1)
            axes.grid(axis="y")
        axes.set_ylim(0, min(axes.get_ylim()[1], 100))
        axes.yaxis.set_major_locator(MaxNLocator(5 if len(grouped) == 1 else 4, steps=[1, 2, 2.5, 5, 10], integer=True))
        figure.supxlabel(axis_titles[0], x=0.55)
        figure.supylabel(axis_titles[1])

    panel = min(0.6 * (width - 0.5) / columns, 2.1) + (LINE * lines_in(titles) + 0.1) * (len(grouped) > 1)
    height = 0.4 + max(math.ceil(len(grouped) / columns) * panel, 1.4)
    return Plot(draw, width, height, list(zip(entries, STYLES, strict=False)), has_lines=True, notes=notes)
