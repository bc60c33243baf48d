"""Lays out figures of dots and lines, so that they print in grey at one column's width. `plots.py` fills them."""

import io
import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy

from pbench.render.tables import interval
from pbench.scoring.leaderboard import PublishedValue
from pbench.stats import Bounds, Doubt, Estimate
from pbench.text import one_line

_LINE = 0.115  # inches, the height of a line of text
_CHARACTERS = 18  # in an inch of text, with room for wide letters
_TALLEST = 7  # inches of panels, on a page of a paper
_LEADER = 0.06  # inches from the axis to a label that had to move aside
_GREY = "#777777"
_BOUNDS: Any = {"color": "#bbbbbb", "linewidth": 3, "solid_capstyle": "butt"}

_STYLE: Any = {
    "svg.fonttype": "none",  # text stays text
    "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3
    "svg.hashsalt": "pbench",  # so that the same runs give the same file
    "text.parse_math": False,
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.titlepad": 3,
    "figure.labelsize": 7,
    "axes.linewidth": 0.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    **{f"{axis}tick.major.{name}": size for axis in "xy" for name, size in (("size", 2), ("width", 0.5), ("pad", 2))},
    "grid.color": "#e0e0e0",
    "grid.linewidth": 0.4,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "lines.markeredgewidth": 0.8,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    "legend.borderaxespad": 0.1,
}
_NO_DATES: dict[str, dict[str, None]] = {
    "svg": dict.fromkeys(("Date", "Creator", "Format", "Type")),
    "pdf": {"CreationDate": None},
    "png": {},
}
_DOTS_AN_INCH = 600
_MOST_DOTS = 30_000  # down a PNG; beyond 65,535 matplotlib gives up


@dataclass(frozen=True)
class Style:
    """Says how one series is drawn. Any two differ in their marks and lines too, so colour is never needed."""

    colour: str
    marker: str
    dashes: Any = "solid"
    hollow: bool = False

    def keywords(self, **changes: Any) -> dict[str, Any]:
        face = "white" if self.hollow else self.colour
        own = {"color": self.colour, "marker": self.marker, "markerfacecolor": face, "linestyle": self.dashes}
        return own | changes


# The colours are Okabe and Ito's, which stay apart under colour blindness.
STYLES = (
    Style("#0072B2", "o"),
    Style("#D55E00", "s", (0, (4, 1.5)), hollow=True),
    Style("#000000", "^", (0, (1, 1.2))),
    Style("#009E73", "D", (0, (5, 1.2, 1, 1.2)), hollow=True),
    Style("#CC79A7", "v", (0, (2, 1))),
    Style("#E69F00", "o", (0, (7, 2)), hollow=True),
)
MEANINGLESS = Style(_GREY, "x")


class Dot(NamedTuple):
    """A figure, which is drawn with its interval and any wide bounds. One that is None leaves its place empty."""

    figure: Estimate | PublishedValue | None
    bounds: Bounds | None = None
    means_nothing: bool = False

    def draw(self, axes: Axes, place: float, style: Style, *, upright: bool = False) -> None:
        """Draws it along the x axis, unless it is `upright`."""

        def stroke(*values: float, **keywords: Any) -> None:
            places = [place] * len(values)
            axes.plot(*((places, values) if upright else (values, places)), clip_on=False, **keywords)

        if not (figure := self.figure):
            return
        style = MEANINGLESS if self.means_nothing else style
        if self.bounds and self.bounds.are_wide:
            stroke(self.bounds.low, self.bounds.high, **_BOUNDS)
        if isinstance(figure, PublishedValue):
            style = replace(style, colour=_GREY)
        elif not figure.too_few:
            stroke(figure.low, figure.high, color=style.colour, linewidth=0.8, solid_capstyle="butt")
        stroke(figure.value, zorder=3, **style.keywords())


class Row(NamedTuple):
    """A row of a dot plot, with a dot for each entry of the legend."""

    name: str
    dots: Sequence[Dot]
    group: str | None = None  # a line parts it from a row of another
    is_bold: bool = False
    is_part: bool = False  # of a row above it


class Curve(NamedTuple):
    """The share of some episodes that had failed by each level."""

    values: Sequence[float]
    band: Sequence[Estimate] = ()
    doubt: Doubt = Doubt()


Legend = Sequence[tuple[str, Style]]
Checkpoints = Sequence[tuple[float, Dot]]  # each after its place on the axis
_Line = TypeVar("_Line", Curve, Checkpoints)
Panels = Mapping[str, Mapping[str, _Line]]  # lines by the title of their panel, and by their entry in the one legend


@dataclass(frozen=True)
class Plot:
    """A figure that has yet to be drawn. Its size is in inches, and leaves out the legend and the notes."""

    draw: Callable[[SubFigure], None]
    width: float
    height: float
    legend: Legend = ()
    notes: Sequence[str] = ()
    has_lines: bool = False

    def saved(self, form: str, warn: Callable[[str], None] | None = None, keywords: str = "") -> bytes:
        """Returns the figure as "pdf" (with `keywords`), "svg" or "png". `warn` hears of what the font lacks."""
        file = io.BytesIO()
        # The user's own matplotlibrc must not change it, or hand a run's name to LaTeX.
        style = {name: value for name, value in matplotlib.rcParamsDefault.items() if name != "backend"} | _STYLE
        with matplotlib.rc_context(style), warnings.catch_warnings(record=True, action="always") as caught:
            figure = self._figure()
            dots = min(_DOTS_AN_INCH, _MOST_DOTS / figure.get_figheight())
            metadata = _NO_DATES[form] | ({"Keywords": keywords} if form == "pdf" else {})
            figure.savefig(file, format=form, dpi=dots, metadata=metadata)
        if warn and form != "svg" and any("missing from" in str(one.message) for one in caught):
            warn("The font lacks some characters in these names. In an .svg, the viewer's own fonts draw them.")
        return file.getvalue()

    def _figure(self) -> Figure:
        names = labels([name for name, _ in self.legend], self.width - 0.5)
        legend_rows = math.ceil(len(names) / _columns(self.width, len(names), 0.45 + _longest_line(names)))
        notes = textwrap.wrap(_drawable(" ".join(self.notes)), int(self.width * (_CHARACTERS + 3)))
        legend_lines = legend_rows * (0.4 + _lines_in(names)) + 0.6 if names else 0
        figure = Figure((self.width, self.height + _LINE * (len(notes) + legend_lines)), layout="constrained")
        self.draw(figure.add_subfigure(figure.add_gridspec()[0]))
        if names:
            unjoined = {} if self.has_lines else {"linestyle": "none"}
            keys = [Line2D([], [], **style.keywords(**unjoined)) for _, style in self.legend]
            columns, length = math.ceil(len(names) / legend_rows), 3 if self.has_lines else 1
            figure.legend(keys, names, loc="outside upper center", ncols=columns, handlelength=length)
        if notes:
            figure.supxlabel("\n".join(notes), x=0.01, ha="left", size=6, color="#444444")
        return figure


def _drawable(text: str) -> str:
    return one_line(text).replace("\ufffe", "").replace("\uffff", "")  # XML forbids those two


def labels(texts: Sequence[str], inches: float, most_lines: int = 3) -> list[str]:
    """Returns the texts wrapped to a width. One that is too long loses its middle, and none then looks like another."""
    width = max(int(inches * _CHARACTERS), 8)

    def wrapped(text: str) -> str:
        # Each line is as long as it can be, and ends at a space or a joint of the name if it has one.
        found = re.findall(rf".{{1,{width}}}(?:$| |(?<=[/_=+-]))|.{{{width}}}", _drawable(text))
        lines = [line.strip(" ") for line in found]
        if len(lines) > most_lines:
            lines = [f"{lines[0][: width - 1]}…", *lines[len(lines) - most_lines + 1 :]]
        return "\n".join(lines)

    fitted = {text: wrapped(text) for text in texts}
    taken = Counter(fitted.values())
    fitted = {text: one if taken[one] == 1 else f"{one} [{n}]" for n, (text, one) in enumerate(fitted.items(), 1)}
    return [fitted[text] for text in texts]


def _lines_in(texts: Iterable[str]) -> int:
    return max((text.count("\n") + 1 for text in texts), default=1)


def _longest_line(texts: Iterable[str]) -> float:
    """Returns its width in inches."""
    return max((len(line) for text in texts for line in text.splitlines()), default=0) / _CHARACTERS


def _dodge(index: int, count: int, spread: float = 0.7) -> float:
    """Returns how far from its row or tick one of `count` series is drawn, so that none hides another."""
    return (index - (count - 1) / 2) * spread / count


def _panels(figure: SubFigure, titles: Sequence[str], columns: int) -> list[Axes]:
    """Returns axes with one scale for each title, in rows of `columns`."""
    grid = figure.subplots(math.ceil(len(titles) / columns), columns, sharex=True, sharey=True, squeeze=False)
    cells: list[Axes] = list(grid.flat)
    for axes, title in zip(cells, titles, strict=False):
        axes.set_title(title, linespacing=1)
    for at in range(len(titles), len(cells)):
        cells[at].set_visible(False)
        cells[at - columns].tick_params(labelbottom=True)
    return cells[: len(titles)]


def dot_plot(rows: Sequence[Row], legend: Legend, title: str, width: float, notes: Sequence[str]) -> Plot:
    """Returns rows on a scale of percent."""
    names = labels([row.name for row in rows], width * 0.48)

    def draw(figure: SubFigure) -> None:
        axes = figure.add_subplot()
        _draw_rows(axes, rows, names, [style for _, style in legend])
        axes.set(xlabel=f"{title}, %", xlim=(0, 100))

    return Plot(draw, width, 0.45 + _height_of_rows(names, len(legend)), legend, notes)


def difference_plot(rows: Sequence[Row], title: str, width: float, notes: Sequence[str]) -> Plot:
    """Returns rows of one dot each, on a scale around 0."""
    names = labels([row.name for row in rows], width * 0.48)

    def draw(figure: SubFigure) -> None:
        axes = figure.add_subplot()
        _draw_rows(axes, rows, names, STYLES[:1])
        axes.axvline(0, color="black", linewidth=0.6, zorder=1)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        figure.supxlabel(title, x=0.99, ha="right")

    return Plot(draw, width, 0.5 + _height_of_rows(names, 1), notes=notes)


def dot_panels(panels: Mapping[str, list[Row]], legend: Legend, title: str, width: float, notes: Sequence[str]) -> Plot:
    """Returns panels whose rows have the same names, each on a scale of percent."""
    names = labels([row.name for row in next(iter(panels.values()))], width * 0.4)
    panel = _height_of_rows(names, len(legend))
    # More tiers of panels give wider scales, if a page has the room.
    tiers = math.ceil(len(panels) / (3 if width < 5 and 2 * panel < _TALLEST else 6))
    columns = math.ceil(len(panels) / tiers)
    is_narrow = width * 0.6 / columns < 0.5
    titles = labels(list(panels), 0.75 if is_narrow else width * 0.6 / columns + 0.08)

    def draw(figure: SubFigure) -> None:
        for axes, rows in zip(_panels(figure, titles, columns), panels.values(), strict=True):
            _draw_rows(axes, rows, names, [style for _, style in legend])
            axes.set_xlim(-8, 108)
            axes.set_xticks((0, 50, 100), ("", "50", "") if is_narrow else ("0", "50", "100"))
            axes.title.set_rotation(90 if is_narrow else 0)
        figure.supxlabel(f"{title}, 0 to 100%" if is_narrow else f"{title}, %", x=0.99, ha="right")

    heading = 0.8 if is_narrow else 0.1 + _LINE * _lines_in(titles)
    return Plot(draw, width, 0.35 + tiers * (heading + panel), legend, notes)


def _draw_rows(axes: Axes, rows: Sequence[Row], names: Sequence[str], styles: Sequence[Style]) -> None:
    """Draws the rows from the top down, and shades every other one to lead the eye."""
    axes.set_yticks(range(len(names)), names, linespacing=1)
    for place, (row, tick) in enumerate(zip(rows, axes.yaxis.get_major_ticks(), strict=False)):
        for at, (dot, style) in enumerate(zip(row.dots, styles, strict=True)):
            dot.draw(axes, place + _dodge(at, len(styles)), replace(style, hollow=True) if row.is_part else style)
        tick.label1.set_fontweight("bold" if row.is_bold else "normal")
        if place % 2 == 0:
            axes.axhspan(place - 0.5, place + 0.5, color="#f3f3f3", linewidth=0, zorder=0)
        if place and row.group != rows[place - 1].group:
            axes.axhline(place - 0.5, color=_GREY if row.is_part else "black", linewidth=0.5 if row.is_part else 0.8)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0, pad=4)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def _height_of_rows(names: Sequence[str], dots: int) -> float:
    return max(len(names) * max(_LINE * _lines_in(names) + 0.02, 0.06 * dots + 0.06), 0.35)


def curve_plot(panels: Panels[Curve], width: float, notes: Sequence[str]) -> Plot:
    most, is_small = max(len(one.values) for lines in panels.values() for one in lines.values()), len(panels) > 1

    def draw_line(axes: Axes, curve: Curve, style: Style, _offset: float) -> None:
        axes.plot(curve.values, markevery=3 if is_small else 1, clip_on=False, **style.keywords())
        if curve.band and not curve.band[-1].too_few:
            lows, highs = [point.low for point in curve.band], [point.high for point in curve.band]
            axes.fill_between(range(len(lows)), lows, highs, color=style.colour, alpha=0.13, linewidth=0)
        if bounds := curve.doubt.bounds:
            axes.plot([len(curve.values) - 1] * 2, [bounds.low, bounds.high], **_BOUNDS)
        axes.set_xticks(range(0, most, math.ceil(most / 3) + 1 if is_small else 1))

    columns = _columns(width, len(panels), 1.6 if len(panels) <= 8 else 1.05)
    return _line_plot(panels, draw_line, ("Level of pressure", "Failed by this level, %"), columns, width, notes)


def checkpoint_plot(
    panels: Panels[Checkpoints], named: Sequence[tuple[float, str]], title: str, width: float, notes: Sequence[str]
) -> Plot:
    """Returns lines on a true axis, whose `named` places are in order."""
    first, last = named[0][0], named[-1][0]
    span, columns = last - first or 1, _columns(width, len(panels), 1.6)
    room = (width - 0.6) / columns / 1.1
    named = named[:: math.ceil(len(named) * _LINE / room)]  # every name is shown that there is room for
    ticks, names = [place for place, _ in named], labels([name for _, name in named], 1.3, most_lines=2)
    longest = _longest_line(names)
    is_turned = any((after - before) / span * room < longest for before, after in pairwise(ticks))
    moved = _spread(ticks, _LINE * _lines_in(names) * span / room) if is_turned else ticks

    def draw_line(axes: Axes, line: Checkpoints, style: Style, offset: float) -> None:
        places = [place + offset * span * 0.06 for place, _ in line]
        for place, (_, dot) in zip(places, line, strict=True):
            dot.draw(axes, place, style, upright=True)
        values = [dot.figure.value if dot.figure and not dot.means_nothing else math.nan for _, dot in line]
        axes.plot(places, values, clip_on=False, **style.keywords(marker=""))
        axes.set_xticks(moved, names, linespacing=1)
        axes.tick_params(axis="x", labelrotation=90 if is_turned else 0)
        axes.set_xlim(first - span * 0.05, last + span * 0.05)
        if moved != ticks:
            axes.tick_params(axis="x", length=0, pad=72 * _LEADER + 1)
            leader = {"arrowstyle": "-", "linewidth": 0.4, "shrinkA": 0, "shrinkB": 0}
            below = offset_copy(axes.get_xaxis_transform(), axes.get_figure(root=True), y=-_LEADER)
            for tick, aside in zip(ticks, moved, strict=True):
                axes.annotate("", (tick, 0), (aside, 0), axes.get_xaxis_transform(), below, leader)

    plot = _line_plot(panels, draw_line, ("Checkpoint", f"{title}, %"), columns, width, notes)
    return replace(plot, height=plot.height + (longest if is_turned else 0))


def _spread(places: Sequence[float], gap: float) -> list[float]:
    """Returns the places moved just enough to be `gap` apart, without passing the last."""
    spread = list(accumulate(places, lambda before, place: max(place, before + gap)))
    return [min(place, places[-1] - gap * (len(places) - 1 - at)) for at, place in enumerate(spread)]


def _columns(width: float, panels: int, narrowest: float) -> int:
    return max(min(panels, int(width / narrowest)), 1)


def _line_plot(
    panels: Panels[_Line],
    draw_line: Callable[[Axes, _Line, Style, float], None],
    axis_titles: tuple[str, str],
    columns: int,
    width: float,
    notes: Sequence[str],
) -> Plot:
    entries = list(dict.fromkeys(entry for lines in panels.values() for entry in lines))
    titles, is_alone = labels(list(panels), (width - 0.4) / columns), len(panels) == 1

    def style_of(entry: str, line: _Line | None) -> Style:
        style = STYLES[entries.index(entry) % len(STYLES)]
        means_nothing = isinstance(line, Curve) and line.doubt.means_nothing
        return replace(style, marker=MEANINGLESS.marker) if means_nothing else style

    def draw(figure: SubFigure) -> None:
        for axes, lines in zip(_panels(figure, titles, columns), panels.values(), strict=True):
            for entry, line in lines.items():
                draw_line(axes, line, style_of(entry, line), _dodge(entries.index(entry), len(entries), 0.35))
            axes.grid(axis="y")
        axes.set_ylim(0, min(axes.get_ylim()[1], 100))
        axes.yaxis.set_major_locator(MaxNLocator(5 if is_alone else 4, steps=[1, 2, 2.5, 5, 10], integer=True))
        figure.supxlabel(axis_titles[0], x=0.55)
        figure.supylabel(axis_titles[1])

    panel = min(0.6 * (width - 0.5) / columns, 2.1) + (0 if is_alone else _LINE * _lines_in(titles) + 0.1)
    height = 0.4 + max(math.ceil(len(panels) / columns) * panel, 1.4)
    legend = [(entry, style_of(entry, panels.get("", {}).get(entry))) for entry in entries]
    return Plot(draw, width, height, legend, notes, has_lines=True)


def heat_map(
    rows: Mapping[str, Mapping[str, Estimate]], columns: Sequence[str], width: float, notes: Sequence[str]
) -> Plot:
    """Returns a grid of percentages, each written in its cell with its interval."""
    cells = [[row.get(column) for column in columns] for row in rows.values()]

    def draw(figure: SubFigure) -> None:
        axes = figure.add_subplot()
        values = [[cell.value if cell else math.nan for cell in row] for row in cells]
        axes.pcolormesh(values, cmap="OrRd", vmin=0, vmax=100, edgecolors="white", linewidth=1.5)
        for y, row in enumerate(cells):
            for x, cell in enumerate(row):
                text = f"{cell.value:.1f}\n{interval(cell, 0)}" if cell else "none"
                colour = "white" if cell and cell.value > 60 else "black"
                axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=colour)
        axes.set_xticks([x + 0.5 for x in range(len(columns))], labels(columns, 0.7))
        axes.set_yticks([y + 0.5 for y in range(len(rows))], labels(list(rows), 1.2))
        axes.invert_yaxis()
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)

    return Plot(draw, max(width, 1.3 + 0.6 * len(columns)), 0.4 + 0.36 * len(rows), notes=notes)
