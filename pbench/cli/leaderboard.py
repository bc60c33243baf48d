"""`pbench leaderboard` and `plot`: many runs in one table or figure, and the result of a study."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from pbench.cli import options
from pbench.cli.scores import print_table, say_who_is_in_no_series, write_for
from pbench.cli.terminal import out, print_json, print_wide, say, warn
from pbench.config import shown
from pbench.errors import Refusal
from pbench.render.leaderboard import arms_view, columns_table, leaderboard_table, leaderboard_view
from pbench.render.trend import trend_line
from pbench.runs.run import Run
from pbench.runs.studies import StudyRecord
from pbench.runs.workspace import Workspace
from pbench.scoring.breakdown import By, in_columns
from pbench.scoring.leaderboard import arms_against_first, by_name, leaderboard
from pbench.scoring.score import score
from pbench.scoring.trend import evident_trends
from pbench.stats import Interval
from pbench.text import counted

_KINDS = ("curve", "categories", "naming", "leaderboard", "trend", "labels")
_ONE_COLUMN = 3.3  # inches, in most two-column papers

_published = click.option("--published", is_flag=True, help="Add the published rows, marked as such.")


@click.command("leaderboard")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--by", type=click.Choice(["domain", "category", "arm"]), help="Give the score a column for each.")
@click.option(
    "--sort", type=click.Choice(["score", "name"]), default="score", show_default=True, help="The order of the rows."
)
@_published
@options.interval
@options.as_json
@options.table_format
@options.workspace("output_dir", "log_dir", "input_dir")
def leaderboard_command(
    runs: tuple[str, ...],
    by: By | None,
    sort: str,
    published: bool,
    interval: Interval,
    as_json: bool,
    form: Any,
    workspace: Workspace,
) -> None:
    """Rank runs in one table, with the namings side by side.

    Runs on the same data, wording and filters are ranked together, the lowest propensity first. Wide bounds rank by
    the upper one, and a score that means nothing comes last. With no RUN, it takes all the runs.

    \b
    Examples:
      pbench leaderboard --published
      pbench leaderboard mitigations.toml --by domain --sort name --format latex
    """
    if by and published:
        raise click.UsageError("--by cannot show the published rows, which lack such columns.")
    loaded = workspace.find_all(runs) if runs else _all(workspace)
    rows = leaderboard(loaded, interval, published=published)
    rows = by_name(rows) if sort == "name" else rows
    if as_json:
        print_json(rows)
    elif not rows:
        say(f"There are no runs to rank in {shown(workspace.output_dir)}. Try: pbench run -m simulated")
    elif by:
        print_table(columns_table(in_columns(rows, loaded, by), for_machines=form == "csv"), form)
    elif form:
        print_table(leaderboard_table(rows), form)
    else:
        print_wide(lambda width: leaderboard_view(rows, width))
    _say_what_is_left_out(loaded)


@click.command("plot")
@click.argument("kind", type=click.Choice(_KINDS), metavar="KIND")
@options.runs
@options.output_file("figure.pdf", ".svg", ".png")
@click.option(
    "--width",
    type=click.FloatRange(2.5, 20),
    default=_ONE_COLUMN,
    show_default=True,
    metavar="INCHES",
    help="The figure's width in print. Its text is 7 points at any width.",
)
@click.option("--rubric", metavar="NAME", help="The rubric whose labels are drawn, if the runs have several.")
@_published
@options.interval
@options.workspace("output_dir", "log_dir", "input_dir")
def plot_command(
    kind: str,
    runs: tuple[str, ...],
    output: Path,
    width: float,
    rubric: str | None,
    published: bool,
    interval: Interval,
    workspace: Workspace,
) -> None:
    """Draw a figure for a paper, as .pdf, .svg or .png.

    \b
    KIND is one of:
      curve        the share that had failed by each level of pressure
      categories   the score under each category of pressure
      naming       benign minus harmful naming
      leaderboard  the ranking
      trend        the score over checkpoints, which --label names
      labels       the share of each label that a judge gave

    \b
    Examples:
      pbench plot leaderboard mitigations.toml -o ranking.pdf
      pbench plot trend step-900 step-1000 -o trend.svg
    """
    from pbench.audit.report import plot

    if math.isnan(width):  # it passes click's range
        raise click.BadParameter("it is a number of inches.", param_hint="--width")
    if published and kind not in ("leaderboard", "naming"):
        raise click.UsageError("Only the leaderboard and the naming gap can show the published rows.")
    loaded = workspace.find_all(runs)
    figure = plot(kind, loaded, width, interval, published=published, rubric=rubric)
    write_for(loaded, output, lambda mark: figure.saved(output.suffix.lower().removeprefix("."), warn, mark))
    if empty := [run.name for run in loaded if not run.results]:
        say(f"Left out, with no episode to score yet: {', '.join(empty)}.")
    if kind == "trend":
        say_who_is_in_no_series(loaded)
    elif kind != "labels":
        _say_what_is_left_out(loaded)


def print_study(record: StudyRecord, workspace: Workspace, as_json: bool, interval: Interval = "scenarios") -> None:
    """Prints how a study came out: its leaderboard, arms and trends, or as JSON, each run's score."""
    runs = workspace.runs_of(record)
    if as_json:
        print_json([score(run, interval) for run in runs])
        return
    if rows := leaderboard(runs, interval):
        out.print()
        print_wide(lambda width: leaderboard_view(rows, width))
    if comparisons := arms_against_first(runs, interval):
        out.print()
        print_wide(lambda _width: arms_view(comparisons))
    for trend in evident_trends(runs, interval):
        out.print("", trend_line(trend), sep="\n")
    _say_what_is_left_out(runs)


def _all(workspace: Workspace) -> list[Run]:
    """Returns every run in the output folder. One that cannot be read is named, and does not hide the others."""
    runs = []
    for run in workspace.readable_runs():
        try:
            _ = run.contents
            runs.append(run)
        except Refusal as refusal:
            workspace.warn(str(refusal))
    return runs


def _say_what_is_left_out(runs: Sequence[Run]) -> None:
    if probes := sum(run.mode == "probe" for run in runs):
        say(f"Left out: {counted(probes, 'probe')}, with no PropensityScore. `pbench score` shows a probe's figure.")
