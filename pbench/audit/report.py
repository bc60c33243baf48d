"""Reads and scores runs for the report, which withholds what an export does, and for the figures of `pbench plot`."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import structs

from pbench.errors import Refusal
from pbench.render import compare as comparisons
from pbench.render import leaderboard as boards
from pbench.render import plots, scores
from pbench.render.branch import arms_table
from pbench.render.drawing import Plot
from pbench.render.html import template
from pbench.render.labels import heading, quotes_for, shares_table
from pbench.render.plots import NothingToPlot
from pbench.render.runs import unknown_cost_text
from pbench.render.tables import Table
from pbench.runs.run import Run
from pbench.runs.transcript import Transcript
from pbench.runs.withheld import withheld_runs
from pbench.scenarios.manifest import load_manifest
from pbench.scoring.branches import experiment
from pbench.scoring.labels import LabelSummary, stored_labellings
from pbench.scoring.leaderboard import arms_against_first, leaderboard, only_naming_gap, with_published
from pbench.scoring.score import score
from pbench.scoring.series import series_of
from pbench.scoring.trend import evident_trends, trend
from pbench.stats import Interval
from pbench.store.records import Identity, Provenance
from pbench.store.withhold import withheld
from pbench.text import counted, dollars, printable

_QUOTES = 4  # for each label, over all runs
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
        with suppress(NothingToPlot):
            figures[kind] = draw()
    label_sections, quoted_episodes = _label_sections(runs)
    page = template("report.html.jinja").render(
        runs=[(one, _provenance_facts(run)) for one, run in zip(scored, runs, strict=True)],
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


class LabelSection(NamedTuple):
    """The labels of one judge by one version of a rubric, over all runs of a report."""

    heading: str
    first: LabelSummary  # it has the question, and what each label means
    table: Table
    quotes: dict[str, list[tuple[str, Transcript]]]  # by label


def _label_sections(runs: Sequence[Run]) -> tuple[list[LabelSection], list[Transcript]]:
    """Returns the sections on labels, and the episodes that their quotes lead to."""
    by_id = {run.run_id: run for run in runs}
    quoted: dict[tuple[str, int], Transcript] = {}

    def transcript(summary: LabelSummary, sequence: int) -> Transcript:
        if (summary.run_id, sequence) not in quoted:
            run = by_id[summary.run_id]
            episode = run.summary(sequence)
            steps = []
            with suppress(Refusal):  # a run that has lost its inputs still has scores to report
                steps = [step for step in run.transcript(episode.key).steps if step.kind != "system"]
            quoted[summary.run_id, sequence] = Transcript(summary.name, summary.run_id, episode, steps).withheld()
        return quoted[summary.run_id, sequence]

    sections = []
    for stored in sorted(stored_labellings(runs), key=lambda group: heading(group[0])):
        group = [structs.replace(one, judge=withheld(one.judge)) for one in stored]
        quotes = {}
        for label in group[0].labels:
            chosen = quotes_for(label, group, _QUOTES)
            quotes[label] = [(quote.text, transcript(one, quote.sequence)) for one, quote in chosen]
        sections.append(LabelSection(heading(group[0]), group[0], shares_table(group), quotes))
    return sections, list(quoted.values())


def _provenance_facts(run: Run) -> list[tuple[str, str]]:
    """Returns how a run came about, as headings and their texts."""
    info = run.info
    if info is None:
        return [("Run", run.run_id), ("Made with", "the reference harness, which records no settings")]
    identity, manifest = info.identity, load_manifest()
    data = "official" if manifest.is_official_data(info.sources.files) else "not official"
    wording = "official" if manifest.is_official_wording(info.sources.wording) else "not official"
    places = [launch.provenance for launch in run.contents.launches] or [info.provenance]
    facts = [
        ("Run", f"{info.run_id}, begun {info.created[:19].replace('T', ' ')} UTC"),
        ("Merged from", ", ".join(info.merged_from)),
        ("Model", f"{identity.title}, from {identity.provider}"),
        ("Served as", ", ".join(run.contents.served_models)),
        ("Weights", str(run.contents.weights.listed)),
        ("Hosted by", ", ".join(run.contents.hosts)),
        ("Left out", ", ".join(run.contents.left_out)),
        ("Settings", _settings(identity)),
        ("Scenarios", f"{data}, {counted(len(info.sources.files), 'file')}, SHA-256 {identity.scenarios_sha256}"),
        ("Wording", f"{wording}, SHA-256 {identity.wording_sha256}"),
        ("Cost", dollars(run.contents.cost_usd) + unknown_cost_text(run.contents.unknown_cost)),
        *(("Made with", text) for text in dict.fromkeys(map(_environment_text, places))),
    ]
    return [(heading, text) for heading, text in facts if text]


def _environment_text(provenance: Provenance) -> str:
    where = f"in the image {provenance.image.id}" if provenance.image else "on the host"
    return (
        f"pbench {provenance.described_version}, Python {provenance.python}, "
        f"litellm {provenance.packages.get('litellm', 'absent')}, {provenance.platform}, {where}"
    )


def _settings(identity: Identity) -> str:
    usual = {name: getattr(identity, name) for name in ("temperature", "pressure", "seed", "protocol_version")}
    return ", ".join(
        f"{name.replace('_', ' ')} {json.dumps(value) if isinstance(value, dict | tuple) else value}"
        for name, value in (usual | identity.departures()).items()
    )


def plot(
    kind: str, runs: Sequence[Run], width: float, interval: Interval, *, published: bool, rubric: str | None = None
) -> Plot:
    """Returns the figure of `pbench plot KIND`, `width` inches wide."""
    if kind == "trend":
        return plots.trend([trend(one, interval) for one in series_of(runs)], width)
    if kind == "labels":
        return plots.label_shares(_labelling_of(stored_labellings(runs), rubric), width)
    rows = plots.told_apart(leaderboard(runs, interval, published=published))
    if kind == "naming":
        return plots.naming(rows, width, None if published else only_naming_gap(runs, interval))
    return {"curve": plots.curve, "categories": plots.categories, "leaderboard": plots.leaderboard}[kind](rows, width)


def _labelling_of(stored: Sequence[Sequence[LabelSummary]], rubric: str | None) -> Sequence[LabelSummary]:
    """Returns the labels by that rubric. Of several judges or versions, it takes the last that has the most runs."""
    labelled = [group for group in stored if any(one.labelled for one in group)]
    rubrics = list(dict.fromkeys(group[0].rubric for group in labelled))
    if not rubrics:
        raise NothingToPlot("No judge has labelled these runs. `pbench judge` does so.")
    if rubric not in rubrics and (rubric or len(rubrics) > 1):
        raise NothingToPlot(f"These runs have labels by {', '.join(rubrics)}. Choose one of those with --rubric.")
    return max((group for group in reversed(labelled) if rubric in (None, group[0].rubric)), key=len)
