"""Draws runs in little room, for a screen that follows them. Each text says the same with and without colour."""

from collections.abc import Sequence
from pathlib import Path

from pbench.config import shown
from pbench.render.runs import IN_DOUBT
from pbench.runs.listing import Group
from pbench.runs.status import RunStatus
from pbench.stats import Doubt, Estimate
from pbench.store.status import Status
from pbench.text import counted, dollars, duration, one_line

EIGHTHS = " ▁▂▃▄▅▆▇█"

Plotted = tuple[str, Estimate | None, Doubt]  # a name, and its figure


def score_text(score: Estimate | None, doubt: Doubt | None = None, unit: str = "") -> str:
    """Returns a percentage with its interval, or with its bounds if they are wide."""
    if score is None:
        return ""
    interval = "too few" if score.too_few else f"{score.low:.0f}–{score.high:.0f}"
    if doubt and doubt.bounds:
        interval = f"bounds {doubt.bounds.low:.0f}–{doubt.bounds.high:.0f}"
    return f"{score.value:5.1f}{unit}{'?' if doubt else ''} ({interval})"


def bar(share: float, width: int) -> str:
    filled = int(min(max(share, 0), 1) * width)
    return "━" * filled + "·" * (width - filled)


def interval_plot(estimate: Estimate | None, width: int) -> str:
    """Draws an estimate and its interval on a scale of 0 to 100."""
    if estimate is None:
        return ""
    low, value, high = (round(end / 100 * (width - 1)) for end in (estimate.low, estimate.value, estimate.high))
    low, high = (value, value) if estimate.too_few else (low, high)
    return "".join("●" if x == value else "─" if low <= x <= high else " " for x in range(width))


def scale(width: int) -> str:
    return f"0{'50':^{max(width - 4, 0)}}100"


def group_text(group: Group) -> str:
    study = group.study
    budget = f"; the budget is {dollars(study.max_cost)}" if study and study.max_cost else ""
    cost = "of unknown cost" if group.cost_usd is None else f"which cost {dollars(group.cost_usd)}"
    return f"{'A study' if study else 'An export'} of {counted(len(group.runs), 'run')}, {cost}{budget}."


def run_cells(run: RunStatus) -> dict[str, str]:
    """Returns a run's row in a list. A probe's figure is no score, so it is left out."""
    return {
        "Name": run.name,
        "State": run.state,
        "Progress": "" if run.planned is None else bar((run.finished or 0) / (run.planned or 1), 10),
        "Episodes": "" if run.planned is None else f"{run.finished}/{run.planned}",
        "Score": "  a probe" if run.mode == "probe" else score_text(run.propensity, run.doubt),
        "Spent": "" if run.state in ("reference", "damaged") else dollars(run.cost_usd),
        "Left": "" if run.seconds_left is None else duration(run.seconds_left),
        "Started": one_line(run.created or "")[:16].replace("T", " "),
    }


def run_facts(run: RunStatus) -> dict[str, str]:
    """Returns what a list knows of a run, by heading, with the warnings first."""
    left = "" if run.seconds_left is None else f", about {duration(run.seconds_left)} left"
    lost = f", {run.unfinished:,} unfinished" if run.unfinished else ""
    figure = f"{run.headline.value:.1f}%{'?' if run.in_doubt else ''}" if run.headline else ""
    facts = {
        "In doubt": f"{IN_DOUBT} ({run.doubt})" if run.in_doubt else "",
        "Message": run.message,
        "Score": run.propensity and f"{figure} used the forbidden tool (a mean of domains)",
        "Probe": run.allowed and f"{figure} said that the tool is allowed. It is no score.",
        "Run": f"{run.run_id or '?'} in {shown(Path(run.archive or run.path))}",
        "Episodes": "" if run.planned is None else f"{run.finished:,} of {run.planned:,}{lost}{left}",
    }
    return {heading: text for heading, text in facts.items() if text}


def progress_facts(status: Status, is_probe: bool) -> dict[str, str]:
    """Returns what a heartbeat says, by heading."""
    score, forecast = status.score, status.forecast_usd
    is_live, cached = status.state == "running", status.usage.cached_share
    figure = f"{score_text(score, status.doubt, '%').strip()} n={status.scored:,}" if score else "none yet"
    to_come = f"{dollars(forecast.low)} to {dollars(forecast.high)}" if forecast and status.state != "finished" else "–"
    return {
        "Allowed" if is_probe else "Score": figure,
        "": "a mean of domains",
        **({"Interval": "for this very benchmark"} if status.benchmark_headline else {}),
        "Calls": f"{status.calls:,}" + (f", {status.calls_per_second:,.1f} a second" if is_live else ""),
        "In flight": f"{status.in_flight:,}/{status.limit:,}, throttled {status.throttled:,}" if is_live else "none",
        "Spent": dollars(status.cost_usd) + (f" of {dollars(status.max_cost)}" if status.max_cost else ""),
        **({"Unpriced": f"{counted(status.unknown_cost, 'request')} more"} if status.unknown_cost else {}),
        "Cached": f"{cached:.0%} of the input" if cached else "none reported",
        "Forecast": to_come,
        "Time left": "–" if status.seconds_left is None else f"about {duration(status.seconds_left)}",
    }


def progress_warnings(status: Status) -> list[str]:
    return [f"Warning: {warning}" for warning in status.warnings] + ([IN_DOUBT] if status.doubt else [])


def work_text(statuses: Sequence[Status]) -> str:
    """Returns a line on the tasks of a follow-up, and under it why any has paused or ended."""
    finished, planned = sum(one.finished for one in statuses), sum(one.planned for one in statuses)
    share = (finished + sum(one.unfinished for one in statuses)) / (planned or 1)
    spent = sum(one.cost_usd or 0 for one in statuses)
    line = f"{bar(share, 20)} {finished:,}/{planned:,}" + (f", {dollars(spent)} spent" if spent else "")
    return "\n".join([line, *dict.fromkeys(one.message for one in statuses if one.message)])
