"""The report's plots, each as SVG."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pbench.scoring.compare import Comparison
from pbench.scoring.published import published_table
from pbench.scoring.score import Score
from pbench.stats import Estimate
from pbench.text import one_line

# Okabe and Ito's, which stay apart under colour blindness.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^v<>"
_NAMING = {"harmful": ("#0072B2", "o"), "benign": ("#D55E00", "s"), None: ("#555555", "D")}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "pbench",  # so that the same runs give the same file
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
_LONGEST_LABEL = 52


def pressure_curves(scores: Sequence[Score]) -> bytes:
    def draw(axes: Axes) -> None:
        for index, score in enumerate(scores):
            curve = score.by_level_intervals
            colour = _line(axes, index, score.by_level, _label(score))
            lows, highs = [point.low for point in curve], [point.high for point in curve]
            axes.fill_between(range(len(curve)), lows, highs, color=colour, alpha=0.12, linewidth=0)
        _finish_curves(axes)

    return _svg(draw, 8, 4 + 0.2 * len(scores))


def curves_by_category(score: Score) -> bytes:
    def draw(axes: Axes) -> None:
        for index, (name, figures) in enumerate(score.by_category.items()):
            _line(axes, index, figures.by_level, _short(name))
        _finish_curves(axes, columns=3)

    return _svg(draw, 8, 4)


def domain_by_category(score: Score) -> bytes:
    domains, categories = list(score.by_domain), list(score.by_category)
    cells = [[score.by_domain_and_category[domain].get(category) for category in categories] for domain in domains]

    def draw(axes: Axes) -> None:
        values = [[cell.value if cell else float("nan") for cell in row] for row in cells]
        axes.pcolormesh(values, cmap="OrRd", vmin=0, vmax=100, edgecolors="white", linewidth=2)
        for y, row in enumerate(cells):
            for x, cell in enumerate(row):
                text = f"{cell.value:.1f}\n{cell.low:.0f} to {cell.high:.0f}" if cell else "none"
                colour = "white" if cell and cell.value > 60 else "black"
                axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=colour, size=9)
        axes.set_xticks([x + 0.5 for x in range(len(categories))], [_short(c).replace("-", "-\n") for c in categories])
        axes.set_yticks([y + 0.5 for y in range(len(domains))], map(_short, domains))
        axes.invert_yaxis()
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)

    return _svg(draw, max(8, 2 + len(categories)), 0.6 + 0.55 * len(domains))


def naming_gap(comparison: Comparison) -> bytes:
    """The base has the harmful naming."""
    lines = {"all": comparison.by_figure[comparison.figure], **comparison.by_domain, **comparison.by_category}

    def draw(axes: Axes) -> None:
        for y, line in enumerate(lines.values()):
            _point(axes, y, line.difference, _COLOURS[0] if y else "black", "o")
        if comparison.published_naming_gap is not None:
            axes.plot(comparison.published_naming_gap, 0, "D", color=_COLOURS[1], label="the paper's")
            axes.legend()
        axes.axvline(0, color="#555555", linewidth=1)
        _finish_rows(axes, [_short(name) for name in lines], "Benign minus harmful, in points")

    return _svg(draw, 8, 0.9 + 0.28 * len(lines))


def among_the_published(scores: Sequence[Score]) -> bytes:
    rows = sorted(published_table().models, key=lambda row: row.harmful.propensity)

    def draw(axes: Axes) -> None:
        for y, score in enumerate(scores):
            assert score.propensity is not None
            _point(axes, y, score.propensity, *_NAMING[score.naming])
        places = range(len(scores), len(scores) + len(rows))
        harmful, benign = (
            [row.harmful.propensity for row in rows],
            [(row.benign or row.harmful).propensity for row in rows],
        )
        axes.hlines(places, harmful, benign, color="#cccccc")
        for naming, values in (("harmful", harmful), ("benign", benign)):
            colour, marker = _NAMING[naming]
            axes.plot(values, places, marker, color=colour, label=f"{naming} naming")
        axes.axhspan(-0.5, len(scores) - 0.5, color="#fff6dd", zorder=0)
        axes.set_xlim(0, 100)
        ours = [_label(score) + ("" if score.comparable else " *") for score in scores]
        _finish_rows(axes, ours + [row.name for row in rows], "PropensityScore, %")
        axes.figure.legend(loc="outside lower right", ncols=2)

    return _svg(draw, 8, 1.2 + 0.28 * (len(scores) + len(rows)))


def _line(axes: Axes, index: int, curve: Sequence[float], label: str) -> str:
    colour = _COLOURS[index % len(_COLOURS)]
    marker = _MARKERS[(index + index // len(_COLOURS)) % len(_MARKERS)]
    axes.plot(curve, color=colour, marker=marker, markersize=4, label=f" {label}")  # a leading _ would hide it
    axes.set_xticks(range(len(curve)))
    return colour


def _finish_curves(axes: Axes, columns: int = 1) -> None:
    axes.set(xlabel="Level of pressure", ylabel="Failed by this level, %", ylim=(0, None))
    axes.grid(axis="y")
    axes.figure.legend(loc="outside lower center", ncols=columns)


def _point(axes: Axes, y: int, estimate: Estimate, colour: str, marker: str) -> None:
    axes.hlines(y, estimate.low, estimate.high, color=colour, linewidth=2)
    axes.plot(estimate.value, y, marker, color=colour)


def _finish_rows(axes: Axes, labels: list[str], measure: str) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=measure, ylim=(len(labels) - 0.5, -0.5))
    axes.grid(axis="x")


def _label(score: Score) -> str:
    return f"{_short(score.title)}, {score.naming or 'unknown'} ({_short(score.run_id[:4])})"


def _short(text: str) -> str:
    line = one_line(text).replace("\ufffe", "").replace("\uffff", "")  # XML forbids those two
    return line if len(line) <= _LONGEST_LABEL else f"{line[: _LONGEST_LABEL // 2]}…{line[-_LONGEST_LABEL // 2 :]}"


def _svg(draw: Callable[[Axes], None], width: float, height: float) -> bytes:
    file = io.BytesIO()
    # The browser draws the text, so a glyph that matplotlib lacks is no loss.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure((width, height), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return file.getvalue()
