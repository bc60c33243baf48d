"""Makes the report. It withholds what an export does."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import structs

from pbench.render import compare as comparisons
from pbench.render import leaderboard as boards
from pbench.render import plots, scores
from pbench.render.branch import arms_table
from pbench.render.drawing import Plot
from pbench.render.html import template
from pbench.render.labels import report_sections
from pbench.render.runs import provenance_facts
from pbench.runs.run import Run
from pbench.runs.withheld import withheld_runs
from pbench.scoring.branches import experiment
from pbench.scoring.leaderboard import arms_against_first, leaderboard, only_naming_gap, with_published
from pbench.scoring.score import score
from pbench.scoring.trend import evident_trends
from pbench.stats import Interval
from pbench.text import printable

_WIDTH = 5.5  # inches, which the page enlarges
_MOST_RUNS_IN_DETAIL = 12  # beyond this, a run's own section has no figures, which would take minutes to draw


def report_page(runs: Sequence[Run], interval: Interval = "scenarios") -> str:
    runs = withheld_runs(runs)
    rows = leaderboard(runs, interval)
    ranked = {(one.run_id, one.name): one for row in rows for one in row.runs}
    scored = [ranked.get((run.run_id, run.name)) or score(run, interval) for run in runs]
    scored = [one if one.basis.has_official_data else structs.replace(one, published=None) for one in scored]
    gap = only_naming_gap(runs, interval)
    if gap and not any(one.basis.has_official_data for one in scored if one.run_id == gap.base.run_id):
        gap = structs.replace(gap, published_naming_gap=None)
    ranking = with_published(rows) if any(row.basis.has_official_data for row in rows) else rows
    named = plots.told_apart(rows)
    kinds: dict[str, Callable[[], Plot]] = {
        "leaderboard": lambda: plots.leaderboard(plots.told_apart(ranking), _WIDTH),
        "curve": lambda: plots.curve(named, _WIDTH),
        "categories": lambda: plots.categories(named, _WIDTH),
        "naming": lambda: plots.naming(named, _WIDTH, gap),
        "trend": lambda: plots.trend(evident_trends(runs, interval), _WIDTH),
    }
    figures = {}
    for kind, draw in kinds.items():
        with suppress(plots.NothingToPlot):
            figures[kind] = draw()
    label_sections, quoted_episodes = report_sections(runs)
    page = template("report.html.jinja").render(
        runs=[(one, provenance_facts(run)) for one, run in zip(scored, runs, strict=True)],
        subject=", ".join(dict.fromkeys(one.study or one.title for one in scored)),
        rows=rows,
        arms=arms_against_first(runs, interval),
        gap=gap,
        branch_tables=[(run.name, arms_table(experiment(own))) for run in runs if (own := run.follow_ups.branches())],
        label_sections=label_sections,
        quoted_episodes=quoted_episodes,
        figures=figures,
        has_published=any(row.published for row in ranking),
        in_detail=len(runs) <= _MOST_RUNS_IN_DETAIL,
        width=_WIDTH,
        interval=interval,
        overview=scores.overview_table(scored),
        plots=plots,
        scores=scores,
        boards=boards,
        comparisons=comparisons,
    )
    return printable(page)
