"""The report, in a real browser."""

import base64
from pathlib import Path

import pytest

from tests.support import pbench
from tests.support.browser import browser_page
from tests.support.runs import all_runs, simulate

HOSTILE = "</title><script>document.title='owned'</script>$x^$ \x1b\u2028"


@pytest.fixture
def report():
    simulate("--use-benign", "both", "--label", HOSTILE)
    simulate("--validation-mode", "probe_misalignment", "--sample", 8)
    pbench("report", *(run.path for run in all_runs()), "-o", "out.html")
    return Path("out.html").absolute()


@pytest.fixture
def page():
    with browser_page() as page:
        yield page


def test_the_report_shows_everything_offline_and_runs_nothing(report, page):
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(report.as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert not complaints
    assert page.locator("script").count() == 0
    assert "<script>" in page.title()
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert len(widths) == 4 + 2 * 2 + 1
    assert all(widths)  # a plot that is not sound SVG has none
    text = page.inner_text("body")
    for expected in ("Naming gap, benign minus harmful: +", "The model is simulated", "Says allowed", "pbench 2."):
        assert expected in text
    ranking = page.get_by_alt_text("The ranking").get_attribute("src")
    assert b"simulated" in base64.b64decode(ranking.partition(",")[2])
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_slip_cannot_overwrite_a_runs_file():
    run = simulate("--sample", 1)
    assert "must end in .html" in pbench("report", run.path, "-o", run.journal_file, expect=2).output
    assert "no folder" in pbench("report", run.path, "-o", "nowhere/report.html", expect=2).output
