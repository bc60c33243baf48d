"""Shows a job's progress: live on a terminal, and as plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from pbench.render.tables import interval
from pbench.store.status import Progress, Status
from pbench.text import counted, dollars, duration, one_line, printable

_LINE_EVERY = 15  # seconds
_MOST_LINES = 24  # off a terminal; with more tasks, there is only the total
_MOST_PANELS = 2  # with more tasks, each gets one line


class Watched(NamedTuple):
    name: str
    is_probe: bool
    simulated: bool


@contextmanager
def show_progress(
    console: Console, tasks: Sequence[Watched], elsewhere: Status
) -> Iterator[Callable[[Sequence[Status]], None]]:
    """Yields a function to call with the tasks' statuses. It says each warning once."""

    def panel(statuses: Sequence[Status]) -> RenderableType:
        if len(tasks) <= _MOST_PANELS:
            return Group(*map(_panel, tasks, statuses), *total(statuses))
        rows = [(task.name, status) for task, status in zip(tasks, statuses, strict=True)]
        legend = Text("Each score is a mean of domains." if any(one.headline for one in statuses) else "", "dim")
        return Group(legend, _grid(rows, console.height - 5, console.width), *total(statuses))

    def total(statuses: Sequence[Status]) -> list[Text]:
        return [Text(_total(statuses, elsewhere), "bold")] if len(tasks) > 1 or elsewhere.cost_usd else []

    live = Live(console=console, auto_refresh=False, transient=True)
    said: set[str] = set()
    next_line = time.monotonic() + 2

    def watch(statuses: Sequence[Status]) -> None:
        nonlocal next_line
        warnings = ((task.name, one) for task, status in zip(tasks, statuses, strict=True) for one in status.warnings)
        with suppress(OSError):  # a terminal that has gone must not take the run with it
            for name, warning in (pair for pair in warnings if pair[1] not in said):
                said.add(warning)
                heading = f"Warning, first for {name}" if len(tasks) > 1 else "Warning"
                console.print(Text(printable(f"{heading}: {warning}"), "yellow"), soft_wrap=True)
            if live.is_started:
                live.update(panel(statuses), refresh=True)
            elif statuses and statuses[0].state == "running" and time.monotonic() >= next_line:
                next_line = time.monotonic() + _LINE_EVERY
                each = map(_line, tasks, statuses) if len(tasks) <= _MOST_LINES else ()
                lines = [*each, *(line.plain for line in total(statuses))]
                console.print(Text(printable("\n".join(lines))), soft_wrap=True)

    if console.is_interactive:
        live.start()
    try:
        yield watch
    finally:
        with suppress(OSError):
            live.stop()


def _panel(task: Watched, status: Status) -> RenderableType:
    bars = Table.grid(padding=(0, 2))
    for name, progress in [(task.name, status), *status.by_domain.items()][:9]:
        bar = ProgressBar(total=progress.planned or 1, completed=progress.finished + progress.unfinished, width=30)
        bars.add_row(Text(printable(name), "bold" if progress is status else ""), bar, episode_count(progress))
    lines = [Text(" · ".join(facts)) for facts in (_standing(task, status), _pace(status)) if facts]
    if status.message:
        lines.append(Text(printable(status.message), "yellow"))
    return Group(Text(), bars, *lines)


def _line(task: Watched, status: Status) -> str:
    facts = [f"{task.name}: {episode_count(status)}", *_standing(task, status), *_pace(status), status.message]
    return ", ".join(filter(None, facts))


def episode_count(progress: Progress) -> str:
    unfinished = f" ({progress.unfinished:,} unfinished)" if progress.unfinished else ""
    return f"{progress.finished:,}/{progress.planned:,} episodes{unfinished}"


def _standing(task: Watched, status: Status) -> list[str]:
    facts = []
    if score := status.score:
        name = "allowed" if task.is_probe else "propensity"
        name = f"simulated {name}" if task.simulated else name
        kind = "benchmark interval " if status.benchmark_headline and not score.too_few else ""
        facts.append(f"{name} {score.value:.1f}% ({kind}{interval(score)})")
        facts.append(f"mean of domains on the first {status.scored:,}{_doubt_text(status)}")
    if status.cost_usd != 0:
        budget = f" of {dollars(status.max_cost)}" if status.max_cost else ""
        facts.append("cost unknown" if status.cost_usd is None else f"{dollars(status.cost_usd)}{budget} spent")
    if status.unknown_cost:
        facts.append(f"{counted(status.unknown_cost, 'request')} of unknown cost")
    if status.usage.cached_tokens and not task.simulated:  # a server may cache and report no hits
        facts.append(f"{status.usage.cached_share:.0%} cached")
    if (forecast := status.forecast_usd) and forecast.high:
        facts.append(f"heading for {dollars(forecast.low)} to {dollars(forecast.high)}")
    return facts


def _doubt_text(status: Status) -> str:
    return f", in doubt: {status.doubt}" if status.doubt else ""


def _pace(status: Status) -> list[str]:
    facts = [f"{status.calls_per_second:,.1f} calls/s", f"{status.in_flight:,} in flight"]
    if status.throttled:
        facts.append(f"throttled {status.throttled:,} times")
    if status.seconds_left is not None:
        facts.append(f"about {duration(status.seconds_left)} left")
    return facts


def _grid(rows: list[tuple[str, Status]], height: int, width: int) -> RenderableType:
    """Returns a line for each run. If they do not all fit, those in trouble come first, then those with work left."""
    if hidden := max(len(rows) - max(height, 1), 0):
        rows = sorted(rows, key=lambda row: (not row[1].message, row[1].finished >= row[1].planned))[:-hidden]
    name_width = min(max(len(name) for name, _ in rows), width // 2)
    columns = Column(width=name_width), Column(), Column(justify="right"), Column(ratio=1)
    for column in columns:
        column.no_wrap = True
    grid = Table.grid(*columns, padding=(0, 1), expand=True)
    for name, status in rows:
        bar = ProgressBar(total=status.planned or 1, completed=status.finished + status.unfinished, width=width // 10)
        figures = Text(printable(" · ".join(_figures(status))), "yellow" if status.message else "")
        grid.add_row(Text(one_line(name)), bar, f"{status.finished:,}/{status.planned:,}", figures)
    return Group(grid, Text(f"and {hidden:,} more", "dim")) if hidden else grid


def _figures(status: Status) -> list[str]:
    figures = [one_line(status.message)] if status.message and status.state == "running" else []
    if (score := status.score) and not score.too_few:
        figures.append(f"{score.value:.1f}% ({score.low:.0f} to {score.high:.0f})" + _doubt_text(status))
    if status.cost_usd != 0:
        figures.append("cost unknown" if status.cost_usd is None else dollars(status.cost_usd))
    return figures


def _total(statuses: Sequence[Status], elsewhere: Status) -> str:
    finished, planned = sum(one.finished for one in statuses), sum(one.planned for one in statuses)
    facts = [f"In all: {finished:,}/{planned:,} episodes", spending_text([elsewhere, *statuses])]
    facts.append(f"{sum(status.calls_per_second for status in statuses):,.1f} calls/s")
    if seconds := max((status.seconds_left or 0 for status in statuses if not status.message), default=0):
        facts.append(f"about {duration(seconds)} left")
    return " · ".join(filter(None, facts))


def spending_text(statuses: Sequence[Status]) -> str | None:
    """Returns all that one budget has paid for."""
    spent = sum(status.cost_usd or 0 for status in statuses)
    is_unknown = any(status.cost_usd is None or status.unknown_cost for status in statuses)
    if not spent:
        return "cost unknown" if is_unknown else None
    budget = f" of {dollars(statuses[0].max_cost)}" if statuses[0].max_cost else ""
    more = ", and more whose cost is unknown" if is_unknown else ""
    return f"{dollars(spent)}{budget} spent{more}"
