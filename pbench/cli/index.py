"""`pbench index` and `pbench sql`."""

import sys
from typing import Any

import click

from pbench.cli import options
from pbench.cli.terminal import err, out, print_json, print_wide, say, warn
from pbench.config import shown
from pbench.files import MAX_TEXT_BYTES
from pbench.index.build import is_without_its_runs, refresh
from pbench.index.query import open_shell, query
from pbench.index.schema import TABLES
from pbench.render.query_result import cell_value, plain_value
from pbench.render.tables import Table, as_rich, as_text
from pbench.runs.workspace import Workspace
from pbench.text import counted, printable

_MOST_ROWS_DRAWN = 1000  # rich takes a millisecond a cell
_NARROWEST_COLUMN = 20  # characters, unless all that it holds is shorter


@click.command("index")
@options.workspace("output_dir", "log_dir", "db", "input_dir")
@options.as_json
def index_command(workspace: Workspace, as_json: bool) -> None:
    """Update the DuckDB file that holds every run's results and logs.

    It reads only what is new. A damaged line or file is reported, and the rest is loaded. The file stands
    alone: copy it anywhere, and open it with duckdb.

    \b
    Examples:
      pbench index
      pbench index --db ~/paper/results.duckdb
    """
    with err.status("Updating the index"):
        done = refresh(workspace)
    for problem in done.problems:
        warn(problem)
    if as_json:
        print_json({"db": str(done.db), "runs": done.runs, "replaced": done.replaced, "problems": done.problems})
    else:
        state = "now holds" if done.replaced else "was up to date, with"
        click.echo(printable(f"{shown(done.db)} {state} {counted(done.runs, 'run')}."))


@click.command("sql")
@click.argument("sql", metavar="[QUERY]", required=False)
@options.as_json
@click.option("--format", "form", type=click.Choice(["md", "csv", "latex", "json"]), help="Print it in this format.")
@options.workspace("output_dir", "log_dir", "db", "input_dir")
@click.pass_context
def sql_command(ctx: click.Context, sql: str | None, as_json: bool, form: str | None, workspace: Workspace) -> None:
    """Query every run's results and logs, live runs included. With no QUERY, open the duckdb shell.

    The tables are runs, episodes, messages, calls, failures, logs, scores, labels, tasks, branches, answers and about.
    A QUERY of - is read from standard input. The tables cannot be changed, and one that a QUERY makes ends with it.

    \b
    Examples:
      pbench sql "SELECT model, naming, propensity, doubt FROM scores WHERE scope = 'run'"
      pbench sql "DESCRIBE messages"
      pbench sql - --format csv < query.sql
    """
    if as_json and form not in (None, "json"):
        raise click.UsageError("Give --json or --format, not both.")
    form = "json" if as_json else form
    if sql is None and not form:
        ctx.exit(_run_shell(workspace))
    sql = sys.stdin.read(MAX_TEXT_BYTES + 1) if sql == "-" else sql
    if not sql or not sql.strip():
        raise click.UsageError("There is no QUERY to print the answer of.")
    if len(sql) > MAX_TEXT_BYTES:
        raise click.UsageError(f"The QUERY is over the limit of {MAX_TEXT_BYTES:,} characters.")
    _print_answer(workspace, sql, form)


def _print_answer(workspace: Workspace, sql: str, form: Any) -> None:
    with err.status("Reading the runs"):
        answer = query(workspace, sql, most_rows=None if form else _MOST_ROWS_DRAWN + 1)
    if form == "json":
        print_json(plain_value(answer.records()))
    elif answer.columns:
        rows = answer.rows if form else answer.rows[:_MOST_ROWS_DRAWN]
        table = Table(answer.columns, [[cell_value(value) for value in row] for row in rows], digits=None)
        if form:
            click.echo(as_text(table, form), nl=False)
        else:
            _draw(table)
        if len(rows) < len(answer.rows):
            warn(f"These are the first {len(rows):,} rows. --format csv prints all.")
    for problem in answer.problems:
        warn(problem)
    if not workspace.has_output:
        instead = (
            f", so this is {shown(workspace.db)} as it stands"
            if workspace.db.exists()
            else ", and so there are no runs"
        )
        say(f"There is no {shown(workspace.output_dir)}{instead}.", style="dim")


def _run_shell(workspace: Workspace) -> int:
    with err.status("Updating the index"):
        problems = [] if is_without_its_runs(workspace) else refresh(workspace).problems
    for problem in problems:
        warn(problem)
    say(f"{shown(workspace.db)} has the tables {', '.join(TABLES)}. Ctrl-D leaves.", style="dim")
    return open_shell(workspace)


def _draw(table: Table) -> None:
    """Draws the table, or each row as a list of its fields where the terminal is too narrow for the columns."""
    texts = zip(table.headings, *table.texts(), strict=True)
    needed = sum(min(max(map(len, column)), _NARROWEST_COLUMN) + 2 for column in texts)
    if not out.is_terminal or needed <= out.width or not table.rows:
        print_wide(lambda _: as_rich(table))
        return
    for number, row in enumerate(table.texts(), 1):
        out.print(as_rich(Table([f"Row {number}", ""], list(zip(table.headings, row, strict=True)))))
