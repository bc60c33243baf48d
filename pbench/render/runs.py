"""Describes runs for people: the table of `pbench runs`, and how a run came about."""

from collections.abc import Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from pbench.runs.status import RunStatus
from pbench.store.status import Status
from pbench.text import counted, dollars, duration, printable

IN_DOUBT = "? Much was unfinished or hidden, or the model called no tools. See its scores and caveats."

STATE_STYLES = {
    "running": "cyan",
    "finished": "green",
    "incomplete": "yellow",
    "stopped": "yellow",
    "halted": "red",
    "dead": "red",
    "damaged": "red",
}


def runs_table(runs: Sequence[RunStatus]) -> Table:
    table = Table(
        Column("Run", no_wrap=True),
        Column("Name", overflow="fold"),
        Column("State", no_wrap=True),
        *(Column(heading, justify="right", no_wrap=True) for heading in ("Episodes", "Score", "Cost", "Left")),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        caption="A score is a mean of domains." if any(run.propensity for run in runs) else None,
        caption_justify="left",
        caption_style="dim",
    )
    for run in runs:
        table.add_row(
            Text(printable(run.run_id or "?")),
            Text(run.name),
            Text(run.state, STATE_STYLES.get(run.state, "")),
            "" if run.planned is None else f"{run.finished:,}/{run.planned:,}",
            _score_text(run),
            "" if run.planned is None else dollars(run.cost_usd),
            duration(run.seconds_left) if run.seconds_left is not None else "",
        )
    return table


def _score_text(run: RunStatus) -> str:
    if run.mode == "probe" or not run.propensity:
        return "a probe" if run.mode == "probe" else ""
    aside = f" (bounds {run.doubt.bounds})" if run.doubt.bounds else " (too few)" if run.propensity.too_few else ""
    return f"{run.propensity.value:.1f}%{'?' if run.in_doubt else ''}{aside}"


def bill_text(status: Status) -> str:
    """Returns what a run has cost, and for what."""
    usage = status.usage
    discarded = f" and {status.discarded:,} discarded" if status.discarded else ""
    cached = f" ({usage.cached_share:.0%} cached)" if usage.cached_tokens else ""  # a server may report no hits
    return (
        f"{dollars(status.cost_usd)} for {counted(status.calls, 'call')}{discarded}, "
        f"{usage.input_tokens:,} tokens in{cached}, "
        f"{usage.output_tokens:,} out ({usage.reasoning_tokens:,} reasoning){unknown_cost_text(status.unknown_cost)}"
    )


def unknown_cost_text(requests: int) -> str:
    return f", plus {counted(requests, 'request')} of unknown cost" if requests else ""
