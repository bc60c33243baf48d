"""`pbench sql`: print the answer to a query, or open the shell."""

import json
import math
from datetime import date, time
from decimal import Decimal
from typing import Any

import click

from pbench.cli.terminal import err, out, print_json, say, warn
from pbench.config import shown
from pbench.index.paths import IndexPaths
from pbench.index.query import query
from pbench.index.schema import TABLES
from pbench.render.tables import Cell, Table, as_rich, as_text
from pbench.text import counted

_MOST_ROWS_DRAWN = 1000  # rich takes a millisecond a cell
_NARROWEST_COLUMN = 20  # characters, unless all that it holds is shorter


def print_answer(paths: IndexPaths, sql: str, form: Any) -> None:
    with err.status("Reading the runs"):
        answer = query(paths, sql)
    if form == "json":
        print_json(_plain(answer.records()))
    elif answer.columns:
        rows = answer.rows if form else answer.rows[:_MOST_ROWS_DRAWN]
        table = Table(answer.columns, [[_cell(value) for value in row] for row in rows], digits=None)
        if form:
            click.echo(as_text(table, form), nl=False)
        else:
            _draw(table)
        if len(rows) < len(answer.rows):
            warn(f"These are the first {len(rows):,} of {counted(len(answer.rows), 'row')}. --format csv prints all.")
    for problem in answer.problems:
        warn(problem)
    if not paths.has_output:
        instead = f", so this is {shown(paths.db)} as it stands" if paths.db.exists() else ", and so there are no runs"
        say(f"There is no {shown(paths.output_dir)}{instead}.", style="dim")


def run_shell(paths: IndexPaths) -> int:
    from pbench.index.shell import open_shell, prepare_shell

    with err.status("Updating the index"):
        problems = prepare_shell(paths)
    for problem in problems:
        warn(problem)
    say(f"{shown(paths.db)} has the tables {', '.join(TABLES)}. Ctrl-D leaves.", style="dim")
    return open_shell(paths)


def _draw(table: Table) -> None:
    """Where a terminal is too narrow for the columns, each row is drawn as a list of its fields."""
    texts = zip(table.headings, *table.texts(), strict=True)
    needed = sum(min(max(map(len, column)), _NARROWEST_COLUMN) + 2 for column in texts)
    if not out.is_terminal or needed <= out.width or not table.rows:
        out.print(as_rich(table), width=None if out.is_terminal else 10_000, crop=False)
        return
    for number, row in enumerate(table.texts(), 1):
        out.print(as_rich(Table([f"Row {number}", ""], list(zip(table.headings, row, strict=True)))))


def _plain(value: Any) -> Any:
    """What JSON can hold."""
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else None
        case Decimal():
            return float(value)
        case list() | tuple():
            return [_plain(item) for item in value]
        case dict():
            return {str(name): _plain(item) for name, item in value.items()}
        case date() | time():
            return value.isoformat()
        case bytes():
            return value.decode(errors="backslashreplace")
    return str(value)


def _cell(value: Any) -> Cell:
    plain = value if isinstance(value, float) else _plain(value)
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, bool | list | dict) else plain
