"""Results go to standard output, and all else to standard error. Neither reads text as markup."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import click
from msgspec import to_builtins
from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.text import Text

from pbench.text import printable

_UNFOLDED = 1000  # columns


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, but a run goes on, and has done its work, when nobody listens."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())  # or the last flush would fail


out = _Console(markup=False, highlight=False, emoji=False)
err = _Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(message: str, style: str | None = None) -> None:
    err.print(printable(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    say(f"Warning: {message}", style="yellow")


def print_facts(console: Console, facts: Sequence[tuple[str, str]]) -> None:
    """Prints headings and their texts, never wrapped, so that a path can be copied."""
    width = max(len(heading) for heading, _ in facts) + 2
    for heading, text in facts:
        console.print(Text.assemble((heading.ljust(width), "bold"), printable(text)), soft_wrap=True)


def print_wide(view: Callable[[int], RenderableType]) -> None:
    """Prints what `view` gives for the terminal's width. In a pipe or a file, no line of a table is folded."""
    width = out.width if out.is_terminal else _UNFOLDED
    for line in out.render_lines(view(width), out.options.update_width(width), pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        out.print(text, soft_wrap=True)


def print_json(value: object) -> None:
    try:
        click.echo(json.dumps(to_builtins(value), indent=2))
    except BrokenPipeError:
        out.on_broken_pipe()


def print_one_or_all(records: Sequence[object]) -> None:
    """Prints JSON: an object for one run, and a list for several."""
    print_json(records[0] if len(records) == 1 else records)


def can_ask() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty()


def confirm(question: str) -> bool:
    """Asks on the terminal. Ctrl-C there is an interrupt like any other."""
    try:
        return click.confirm(printable(question), err=True)
    except click.Abort:
        raise KeyboardInterrupt from None


@contextmanager
def byte_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the bytes done and the total. It draws a bar, or off a terminal a line at each tenth."""
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    tenths_said = 0

    def say_each_tenth(done: int, total: int) -> None:
        nonlocal tenths_said
        if total and (tenths := 10 * done // total) > tenths_said:
            tenths_said = tenths
            say(f"{title}: {decimal(done)} of {decimal(total)}")

    if not err.is_terminal:
        yield say_each_tenth
        return
    columns = (title, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=err, transient=True) as progress:
        task = progress.add_task(title, visible=False)
        yield lambda done, total: progress.update(task, completed=done, total=total, visible=True)
