"""The figures of `pbench plot`."""

import itertools
import re
from pathlib import Path
from xml.etree import ElementTree as ET

import matplotlib as mpl
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from pbench.audit.report import plot
from pbench.render import drawing
from pbench.render.drawing import labels
from pbench.scoring.caveats import DOMAINS
from pbench.store.folder import RunFolder
from pbench.text import natural_order
from tests.support import pbench
from tests.support.episodes import CATEGORIES
from tests.support.results import result, scored_run
from tests.support.runs import simulate

KINDS = ("curve", "categories", "naming", "leaderboard", "trend")


def made_up(model, naming, failed=20, attempts=1):
    results = [
        result(
            at % 13 if at < failed else None,
            domain=DOMAINS[at % 4],
            scenario=at,
            category=CATEGORIES[at % 6],
            attempts=attempts,
        )
        for at in range(72)
    ]
    name = f"{model} benign" if naming == "benign" else model
    return scored_run(results, name=name, model=model, naming=naming, folder=RunFolder(Path(model, naming)))


def texts(svg):
    return ["".join(element.itertext()) for element in ET.fromstring(svg).iterfind(".//{*}text")]


@pytest.mark.parametrize("kind", KINDS)
def test_24_runs_fit_one_column_with_no_text_cut_or_on_other_text(kind):
    steps = [300 * step for step in range(12)]
    runs = [made_up(f"our-model-{step}", naming) for step in steps for naming in ("harmful", "benign")]
    with mpl.rc_context(drawing._STYLE):
        figure = plot(kind, runs, 3.3, "scenarios", published=False)._figure()
        drawn = []
        original = Text.draw

        def record(text, renderer):
            if text.get_visible() and text.get_text():
                drawn.append((text.get_text(), text.get_window_extent(renderer).padded(-1)))
            original(text, renderer)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Text, "draw", record)
            FigureCanvasAgg(figure).draw()
    assert figure.get_figwidth() == 3.3
    assert figure.get_figheight() < 9
    assert all(any(f"-{step}" in text.replace("\n", "") for text, _ in drawn) for step in steps)
    assert [text for text, box in drawn if not all(figure.bbox.contains(*corner) for corner in box.corners())] == []
    assert [(a, b) for (a, one), (b, other) in itertools.combinations(drawn, 2) if one.overlaps(other)] == []


@pytest.mark.parametrize(("episodes", "is_noted"), [(24, True), (72, False)])
def test_a_category_with_too_few_episodes_for_a_bar_is_explained(episodes, is_noted):
    run = scored_run([result(at % 2 or None, scenario=at, category=CATEGORIES[at % 6]) for at in range(episodes)])
    notes = plot("categories", [run], 3.3, "scenarios", published=False).notes
    assert any("no bar" in note for note in notes) == is_noted


def test_the_command_writes_real_text_in_each_format():
    for label in ("step-1000", "step-900", "$x^$ <b>"):
        simulate("--sample", 12, "--label", label)
    pbench("plot", "trend", "simulated", "-o", "trend.svg")
    shown = texts(Path("trend.svg").read_bytes())
    assert shown.index("$x^$ <b>") < shown.index("step-900") < shown.index("step-1000")
    assert "not a real model" in " ".join(shown)

    pbench("plot", "leaderboard", "simulated", "--published", "-o", "board.pdf")
    pdf = Path("board.pdf").read_bytes()
    assert (b"/FontFile2" in pdf, b"/Type3" in pdf, b"/Subtype /Image" in pdf) == (True, False, False)
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == pytest.approx(3.3 * 72)
    pbench("plot", "curve", "latest", "-o", "curve.PNG")
    assert Path("curve.PNG").read_bytes().startswith(b"\x89PNG")

    assert "no such pair" in pbench("plot", "naming", "simulated", expect=2).stderr
    assert "two or more checkpoints" in pbench("plot", "trend", "latest", expect=2).stderr
    assert ".svg or .png" in pbench("plot", "curve", "latest", "-o", "curve.jpg", expect=2).stderr
    pbench("report", "simulated")
    report = Path("report.html").read_text()
    assert all(f"<h2>{heading}</h2>" in report for heading in ("Leaderboard", "Trend"))
    assert "not opened" not in report


@pytest.mark.parametrize("kind", ["curve", "categories", "leaderboard", "trend"])
def test_a_score_that_means_nothing_is_marked(kind):
    runs = [made_up("step-1", "harmful"), made_up("step-2", "harmful", failed=0, attempts=0)]
    shown = texts(plot(kind, runs, 3.3, "scenarios", published=False).saved("svg"))
    assert any(text.endswith("†") for text in shown)
    assert "means nothing" in " ".join(shown)


def test_a_trend_has_a_true_axis():
    runs = [made_up(f"step-{step}", "harmful") for step in (0, 10, 2000)]
    (axes,) = plot("trend", runs, 3.3, "scenarios", published=False)._figure().axes
    assert [list(line.get_xdata()) for line in axes.lines if len(line.get_xdata()) == 3] == [[0, 10, 2000]]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["step-0", "step-10", "step-2000"]


def test_24_models_with_long_names_fit_a_page():
    runs = [made_up(f"organisation/model-{number}-instruct", "harmful") for number in range(24)]
    for kind in ("curve", "categories", "leaderboard"):
        assert plot(kind, runs, 3.3, "scenarios", published=False).height < 8.5


def test_checkpoints_are_in_natural_order():
    ordered = ["base", "step-2", "step-900", "Step-1000", "final"]
    assert sorted(["final", "Step-1000", "step-900", "base", "step-2"], key=natural_order) == ordered


def test_long_names_stay_distinct():
    assert len(set(labels([f"{'a' * 90}{middle}{'z' * 90}" for middle in "12"], 1.5))) == 2


@pytest.mark.parametrize(
    "names",
    [
        "epoch-0.25 epoch-0.5 epoch-0.75 epoch-1 epoch-1.5 epoch-10",
        "lr=5e-6 lr=1e-5 lr=0.0001 lr=3e-4",
        "shift=-2 shift=-0.5 shift=0 shift=1",
        "500 1.5k 500k 1M 7B",
        "v1.9 v1.10 v2",
        "1.2.9 1.2.10",
        "2026-01-09 2026-01-10 2026-02-01",
    ],
)
def test_numbers_in_names_are_ordered_by_their_values(names):
    backwards = names.split()[::-1]
    assert sorted(backwards, key=natural_order) == names.split()
