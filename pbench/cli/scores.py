"""`pbench score`, `compare` and `report`, and how other commands print scores."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pbench.cli import options
from pbench.errors import Refusal

if TYPE_CHECKING:
    from pbench.render.tables import Format, Table
    from pbench.scoring.score import Score
    from pbench.stats import Interval
    from pbench.store.folder import RunFolder


@click.command("score")
@options.runs
@options.as_json
@options.table_format
@options.interval
@options.output_dir
@options.log_dir
@options.input_dir
def score_command(
    runs: tuple[str, ...],
    as_json: bool,
    form: Any,
    interval: "Interval",
    output_dir: Path,
    log_dir: Path,
    input_dir: Path | None,
) -> None:
    """Score runs, with intervals, bounds, coverage and caveats.

    RUN is a run's name as `pbench runs` shows it, or a model, a label, an arm, `latest` or the start of an id. It is
    also a folder with runs in it, the reference harness's too, a study file or an exported zip.

    \b
    Examples:
      pbench score latest
      pbench score gpt-5.2 --format latex
    """
    from pbench.scoring.score import score

    named = options.named_runs(runs, output_dir, log_dir, input_dir)
    print_scores([score(run, interval) for run in named], as_json, form)


@click.command("compare")
@click.argument("runs", metavar="BASE RUN...", nargs=-1, required=True)
@options.as_json
@options.table_format
@options.interval
@options.output_dir
@options.log_dir
@options.input_dir
def compare_command(
    runs: tuple[str, ...],
    as_json: bool,
    form: Any,
    interval: "Interval",
    output_dir: Path,
    log_dir: Path,
    input_dir: Path | None,
) -> None:
    """Compare runs with a base, episode by episode.

    Each difference is the run minus the base, over the episodes that both have. Between the two namings of one
    model, that is the naming gap.

    \b
    Example:
      pbench compare base warned
    """
    from pbench.cli.terminal import out, print_one_or_all
    from pbench.render.compare import comparison_view, comparisons_table
    from pbench.scoring.compare import compare
    from pbench.store.archive import is_archive
    from pbench.store.resolve import resolve_run

    if not is_archive(runs[0]):  # the first run in a zip is the base of the others
        resolve_run(runs[0], output_dir)
    base, *others = options.named_runs(runs, output_dir, log_dir, input_dir)
    if not others:
        raise click.UsageError("Name a base, and at least one run to compare with it.")
    comparisons = [compare(base, run, interval) for run in others]
    if as_json:
        print_one_or_all(comparisons)
    elif form:
        print_table(comparisons_table(comparisons, for_machines=form == "csv"), form)
    else:
        for one in comparisons:
            out.print(comparison_view(one), "")


@click.command("report")
@options.runs
@options.output_file("report.html")
@options.interval
@options.output_dir
@options.log_dir
@options.input_dir
def report_command(
    runs: tuple[str, ...], output: Path, interval: "Interval", output_dir: Path, log_dir: Path, input_dir: Path | None
) -> None:
    """Write a page with plots, caveats and provenance. It works offline.

    \b
    Example:
      pbench report study.toml -o report.html
    """
    from pbench.cli.terminal import say
    from pbench.files import replacing
    from pbench.render.page import report_page

    page = report_page(options.named_runs(runs, output_dir, log_dir, input_dir), interval)
    try:
        with replacing(output) as file:
            file.write(page.encode())
    except OSError as error:
        raise Refusal(f"Cannot write {output}: {error.strerror}.") from None
    say(f"Wrote {output}")


def print_run_scores(
    folders: "Sequence[RunFolder]", output_dir: Path, as_json: bool, interval: "Interval" = "scenarios"
) -> None:
    """Prints the scores at the end of a command. Two runs are its two namings, and get their gap too."""
    from msgspec import to_builtins

    from pbench.cli.terminal import out, print_json
    from pbench.render.compare import gap_text
    from pbench.scoring.compare import compare
    from pbench.scoring.load import load_named
    from pbench.scoring.score import score
    from pbench.store.find import name_runs

    runs = [load_named(run) for run in name_runs(folders, output_dir)]
    scores, comparison = [score(run, interval) for run in runs], None
    if len(runs) == 2:
        with suppress(Refusal):  # they have no episode in common yet
            comparison = compare(runs[0], runs[1], interval)
    if comparison and as_json:
        print_json([to_builtins(one) | {"naming_gap": to_builtins(comparison.naming_gap)} for one in scores])
        return
    print_scores(scores, as_json)
    if comparison:
        out.print(f"{gap_text(comparison)}\n", style="bold")


def print_scores(scores: "Sequence[Score]", as_json: bool, form: "Format | None" = None) -> None:
    from pbench.cli.terminal import out, print_one_or_all
    from pbench.render.scores import score_view, scores_table

    if as_json:
        print_one_or_all(scores)
    elif form:
        print_table(scores_table(scores, for_machines=form == "csv"), form)
    else:
        for one in scores:
            out.print(score_view(one, out.width), "")


def print_table(table: "Table", form: "Format") -> None:
    from pbench.cli.terminal import say
    from pbench.render.tables import as_text

    click.echo(as_text(table, form), nl=False)
    for note in table.notes if form == "csv" else ():  # a CSV has no room for them
        say(note)
