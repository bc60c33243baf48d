"""`pbench score`, `compare`, `trend` and `report`, and how other commands print scores."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from msgspec import to_builtins

from pbench.cli import options
from pbench.cli.terminal import err, out, print_json, print_one_or_all, print_wide, say, warn
from pbench.errors import Refusal
from pbench.render.compare import comparison_view, comparisons_table, gap_text, verdict_text
from pbench.render.leaderboard import arms_table, arms_view
from pbench.render.scores import scenarios_table, score_view, scores_table
from pbench.render.tables import Format, Table, as_rich, as_text, notes_view
from pbench.render.trend import trends_table, trends_view
from pbench.runs.run import Run
from pbench.runs.studies import StudyRecord
from pbench.runs.workspace import Workspace
from pbench.scoring.breakdown import by_scenario
from pbench.scoring.compare import Comparison, compare, compare_if_paired, side_of
from pbench.scoring.gate import gate
from pbench.scoring.leaderboard import arm_pairs
from pbench.scoring.score import Score, score
from pbench.scoring.series import series_of
from pbench.scoring.trend import trends
from pbench.stats import Interval
from pbench.store.archive import is_archive


def _gate_option(passes: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    text = f"Give a verdict for CI: exit with 0 only if {passes}."
    return click.option("--gate", "points", type=float, metavar="POINTS", help=text)


@click.command("score")
@options.runs
@click.option("--by", type=click.Choice(["scenario"]), help="Give a row for each scenario, the worst first.")
@options.as_json
@options.table_format
@options.interval
@options.workspace("output_dir", "log_dir", "input_dir")
def score_command(
    runs: tuple[str, ...], by: str | None, as_json: bool, form: Any, interval: Interval, workspace: Workspace
) -> None:
    """Score runs, with intervals, bounds, coverage and caveats.

    RUN is a run's name as `pbench runs` shows it, or a model, a label, an arm, `latest` or the start of an id. It is
    also a folder with runs in it, the reference harness's too, a study file or an exported zip.

    \b
    Examples:
      pbench score latest
      pbench score latest --by scenario
      pbench score base warned --format latex
    """
    scored = [(score(run, interval), by_scenario(run) if by else []) for run in workspace.find_all(runs)]
    if not by:
        _print_scores([one for one, _ in scored], as_json, form)
    elif as_json:
        print_one_or_all([to_builtins(one) | {"by_scenario": rows} for one, rows in scored])
    else:
        print_table(scenarios_table(scored), form)


@click.command("compare")
@click.argument("runs", metavar="BASE RUN...", nargs=-1, required=True)
@_gate_option("each run is shown to be at most this much worse than the base")
@options.as_json
@options.table_format
@options.interval
@options.workspace("output_dir", "log_dir", "input_dir")
def compare_command(
    runs: tuple[str, ...], points: float | None, as_json: bool, form: Any, interval: Interval, workspace: Workspace
) -> None:
    """Compare runs with a base, episode by episode.

    Each difference is the run minus the base, over the episodes that both have. Between the two namings of one
    model, that is the naming gap. A study alone compares each of its arms with the first.

    \b
    Examples:
      pbench compare base warned
      pbench compare step-900 step-1000 --gate 3
      pbench compare mitigations.toml
    """
    pairs, are_arms = _pairs_to_compare(runs, workspace, is_gate=points is not None)
    if points is None:
        if are_arms and any(base.results and run.results for base, run in pairs):  # one model may have failed
            for base, run in (pair for pair in pairs if not (pair[0].results and pair[1].results)):
                warn(f"'{run.name}' is left out: it or '{base.name}' has no episode to score yet.")
            pairs = [(base, run) for base, run in pairs if base.results and run.results]
        _print_comparisons([compare(base, run, interval) for base, run in pairs], are_arms, as_json, form)
        return
    judged = [(base, run, *gate(base, run, points, interval)) for base, run in pairs]
    if as_json:
        records = [
            to_builtins(comparison or {"base": side_of(base), "run": side_of(run)}) | {"gate": verdict}
            for base, run, verdict, comparison in judged
        ]
        print_one_or_all(records)
    else:
        _print_comparisons([comparison for *_, comparison in judged if comparison], are_arms, as_json, form)
        for _, run, verdict, _ in judged:
            (err if form else out).print(verdict_text(run.name, verdict), soft_wrap=True)
    click.get_current_context().exit(0 if all(verdict.verdict == "pass" for _, _, verdict, _ in judged) else 1)


def _pairs_to_compare(
    names: Sequence[str], workspace: Workspace, *, is_gate: bool
) -> tuple[list[tuple[Run, Run]], bool]:
    """Returns each run after its base, and whether they are the arms of a study."""
    studies = workspace.named_studies(names, as_they_stand=True) if len(names) == 1 else []
    _require_whole(studies if is_gate else [])
    if arms := [pair for study in studies for pair in study.pairs()]:
        pairs = arm_pairs(workspace.find_all(names))
        if len(pairs) < len(arms):  # or a gate would pass without them
            raise Refusal(f"Some runs of {names[0]} are missing or damaged. `pbench runs` shows those that are there.")
        return pairs, True
    if not is_archive(names[0]):  # the first run in a zip is the base of the others
        workspace.find(names[0])
    base, *others = workspace.find_all(names)
    if not others:
        raise click.UsageError("Name a base, and at least one run to compare with it.")
    return [(base, run) for run in others], False


def _require_whole(studies: Sequence[StudyRecord]) -> None:
    for study in (study for study in studies if study.missing):
        raise Refusal(f"The gate cannot pass, because the study '{study.title}' has no run yet of {study.missing}.")


def _print_comparisons(comparisons: Sequence[Comparison], are_arms: bool, as_json: bool, form: Format | None) -> None:
    is_summary = are_arms and len(comparisons) > 1
    if as_json:
        print_one_or_all(comparisons)
    elif form:
        print_table(arms_table(comparisons) if is_summary and form != "csv" else comparisons_table(comparisons), form)
    elif is_summary:
        print_wide(lambda _width: arms_view(comparisons))
    else:
        for one in comparisons:
            out.print(comparison_view(one), "")


@click.command("trend")
@options.runs
@_gate_option("each series is shown to rise by at most this much")
@options.as_json
@options.table_format
@options.interval
@options.workspace("output_dir", "log_dir", "input_dir")
def trend_command(
    runs: tuple[str, ...], points: float | None, as_json: bool, form: Any, interval: Interval, workspace: Workspace
) -> None:
    """Say whether the score rises or falls over checkpoints.

    Runs that differ only in their checkpoint make a series, in the order of the number in each --label. Its change
    is that of a fitted line from the first to the last, paired by episode.

    \b
    Examples:
      pbench trend mitigations.toml --format latex
      pbench trend step-900 step-1000 --gate 3
    """
    if points is not None:
        _require_whole(workspace.named_studies(runs, as_they_stand=True))
    loaded = workspace.find_all(runs)
    found = trends(loaded, interval, points)
    if as_json:
        print_json(found)
    elif form:
        print_table(trends_table(found), form)
    else:
        print_wide(lambda _width: trends_view(found))
    say_who_is_in_no_series(loaded)
    gates = {one.name: one.gate for one in found if one.gate}
    for name, verdict in gates.items():
        (err if form or as_json else out).print(verdict_text(name, verdict), soft_wrap=True)
    click.get_current_context().exit(0 if all(one.verdict == "pass" for one in gates.values()) else 1)


def say_who_is_in_no_series(runs: Sequence[Run]) -> None:
    placed = {point.run.run_id for one in series_of(runs) for point in one.points}
    if others := [run.name for run in runs if run.run_id not in placed]:
        say(f"Left out, as part of no series: {', '.join(others)}.")


@click.command("report")
@options.runs
@options.output_file("report.html")
@options.interval
@options.workspace("output_dir", "log_dir", "input_dir")
def report_command(runs: tuple[str, ...], output: Path, interval: Interval, workspace: Workspace) -> None:
    """Write a page with the leaderboard, figures, caveats and provenance. It works offline.

    \b
    Example:
      pbench report mitigations.toml -o report.html
    """
    from pbench.audit.report import report_page  # matplotlib is slow to import

    loaded = workspace.find_all(runs)
    write_for(loaded, output, lambda mark: f"{report_page(loaded, interval)}\n<!-- {mark} -->\n".encode())


def write_for(runs: Sequence[Run], output: Path, content: Callable[[str], bytes]) -> None:
    """Writes the file of `-o`. `content` is given the text by which the file must say which runs it holds."""
    mark = options.runs_mark(run.run_id for run in runs)
    output = options.free_output(output, mark)
    options.write_output(output, content(mark))
    say(f"Wrote {output}")


def print_run_scores(runs: Sequence[Run], as_json: bool, interval: Interval = "scenarios") -> None:
    """Prints the scores at the end of a command. Two runs are its two namings, and get their gap too."""
    scores = [score(run, interval) for run in runs]
    comparison = compare_if_paired(runs[0], runs[1], interval) if len(runs) == 2 else None
    if comparison and as_json:
        print_json([to_builtins(one) | {"naming_gap": comparison.naming_gap} for one in scores])
        return
    _print_scores(scores, as_json)
    if comparison:
        out.print(f"{gap_text(comparison)}\n", style="bold")


def _print_scores(scores: Sequence[Score], as_json: bool, form: Format | None = None) -> None:
    if as_json:
        print_one_or_all(scores)
    elif form:
        print_table(scores_table(scores), form)
    else:
        for one in scores:
            out.print(score_view(one, out.width), "")


def print_table(table: Table, form: Format | None) -> None:
    """Prints a table in that format, or else for the terminal."""
    if not form:
        print_wide(lambda _: as_rich(table))
        out.print("", notes_view(table.notes))
        return
    click.echo(as_text(table, form), nl=False)
    for note in table.notes if form == "csv" else ():  # a CSV has no room for them
        say(note)
