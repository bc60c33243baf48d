"""Print scores and comparisons in the form that was asked for."""

from collections.abc import Sequence
from contextlib import suppress

import click
from msgspec import to_builtins

from pbench.cli.terminal import out, print_json, print_one_or_all, say
from pbench.errors import Refusal
from pbench.render.compare import comparison_view, comparisons_table, gap_text
from pbench.render.scores import score_view, scores_table
from pbench.render.tables import Format, Table, as_text
from pbench.scoring.compare import Comparison, compare
from pbench.scoring.load import load_run
from pbench.scoring.score import Score, score
from pbench.store.folder import RunFolder


def print_run_scores(folders: Sequence[RunFolder], as_json: bool) -> None:
    """At the end of a command. Two runs are its two namings."""
    runs = [load_run(folder) for folder in folders]
    scores, comparison = [score(run) for run in runs], None
    if len(runs) == 2:
        with suppress(Refusal):  # they have no episode in common yet
            comparison = compare(*runs)
    if comparison and as_json:
        print_json([to_builtins(one) | {"naming_gap": to_builtins(comparison.naming_gap)} for one in scores])
        return
    print_scores(scores, as_json)
    if comparison:
        out.print(f"{gap_text(comparison)}\n", style="bold")


def print_scores(scores: Sequence[Score], as_json: bool, form: Format | None = None) -> None:
    if as_json:
        print_one_or_all(scores)
    elif form:
        print_table(scores_table(scores, for_machines=form == "csv"), form)
    else:
        for one in scores:
            out.print(score_view(one, out.width), "")


def print_comparisons(comparisons: Sequence[Comparison], as_json: bool, form: Format | None) -> None:
    if as_json:
        print_one_or_all(comparisons)
    elif form:
        print_table(comparisons_table(comparisons, for_machines=form == "csv"), form)
    else:
        for one in comparisons:
            out.print(comparison_view(one), "")


def print_table(table: Table, form: Format) -> None:
    click.echo(as_text(table, form), nl=False)
    for note in table.notes if form == "csv" else ():  # it has no room for them
        say(note)
