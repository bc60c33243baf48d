"""Draws a study while it runs: its totals, and the rows of its trends, its leaderboard and its arms."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pbench.render.compare import bounds_note, summary
from pbench.render.leaderboard import leaderboard_table, warnings_of
from pbench.render.live import EIGHTHS, bar, interval_plot, scale, score_text
from pbench.render.tables import cell_text
from pbench.render.trend import change_text
from pbench.runs.status import RunStatus
from pbench.scoring.compare import Comparison
from pbench.scoring.leaderboard import LeaderboardRow
from pbench.scoring.live_study import StudyState
from pbench.scoring.score import Score
from pbench.scoring.trend import Trend
from pbench.stats import Estimate
from pbench.text import counted, dollars, duration, shortened

BENIGN, GAP, SCALE = "Benign, %", "Benign - harmful", scale(31)
_LONGEST_BASIS = 28  # cells; the notes have all of it

Chart = tuple[str, Mapping[str, float]]  # a title, and the height of each column by its label


class StudyRow(NamedTuple):
    cells: dict[str, str]  # the name first
    runs: Sequence[RunStatus]  # the harmful naming first, or the first arm or checkpoint
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    charts: Sequence[Chart] = ()


def totals(state: StudyState) -> dict[str, str]:
    runs, budget = state.runs.values(), state.record.max_cost
    finished, planned = sum(run.finished or 0 for run in runs), sum(run.planned or 0 for run in runs)
    left = max((run.seconds_left for run in runs if run.seconds_left is not None), default=None)
    spent = dollars(state.spent_usd) + ("" if state.is_cost_known else " and an unknown amount,")
    return {
        "Episodes": f"{bar(finished / (planned or 1), 20)}  {finished:,} of {planned:,}"
        + (f", about {duration(left)} left" if left else ""),
        "Spent": f"{bar(state.spent_usd / budget, 20)}  {spent} of {dollars(budget)}"
        if budget
        else f"{spent} with no budget",
    }


def messages(state: StudyState) -> list[str]:
    """Returns why runs have paused or ended, with each reason once."""
    names: dict[str, list[str]] = {}
    for run in (run for run in state.runs.values() if run.message and run.state != "damaged"):
        names.setdefault(str(run.message), []).append(run.name)
    return [f"{of[0] if len(of) == 1 else counted(len(of), 'run')}: {message}" for message, of in names.items()]


def general_notes(state: StudyState) -> Sequence[str]:
    return leaderboard_table(state.rows).notes if state.rows else ()


def board_rows(state: StudyState) -> list[StudyRow]:
    return [*(_ranked_row(row, state) for row in state.rows), *(_unranked_row(run, state) for run in state.unranked)]


def arm_rows(state: StudyState) -> list[StudyRow]:
    scores = {one.run_id: one for row in state.rows for one in row.runs}
    return [_arm_row(one, state, scores) for one in state.comparisons]


def trend_rows(state: StudyState) -> list[StudyRow]:
    return [_trend_row(one, state) for one in state.trends]


def _ranked_row(row: LeaderboardRow, state: StudyState) -> StudyRow:
    runs, scores = [state.runs[one.run_id] for one in row.runs], {one.naming: one for one in row.runs}
    cells = _board_cells(row.name, runs) | {
        "Harmful, %": _score_cell(scores.get("harmful")),
        BENIGN: _score_cell(scores.get("benign")),
        SCALE: interval_plot(row.propensity if isinstance(row.propensity, Estimate) else None, len(SCALE)),
        GAP: _difference_text(row.naming_gap) if isinstance(row.naming_gap, Estimate) else "",
        "Run on": shortened(row.run_on or "", _LONGEST_BASIS),
        "Note": "; ".join(warnings_of(row)),
    }
    warnings = [f"run on {row.run_on}", *warnings_of(row)] if row.run_on else warnings_of(row)
    return StudyRow(cells, runs, (), [one[0].upper() + one[1:] for one in warnings], list(map(_by_level, row.runs)))


def _unranked_row(run: RunStatus, state: StudyState) -> StudyRow:
    """Returns the row of a probe with its share of yes, or else one that says why there is no score."""
    why = "damaged" if run.state == "damaged" else "reading…" if state.unread else "unreadable"
    cell = {BENIGN if run.naming == "benign" else "Harmful, %": why}
    probe = {"Says allowed, %": score_text(run.allowed, run.doubt)}
    return StudyRow(_board_cells(run.name, [run]) | (probe if run.mode == "probe" else cell), [run])


def _board_cells(name: str, runs: Sequence[RunStatus]) -> dict[str, str]:
    """Returns every cell of a row of the leaderboard, in order, with those for the figures empty."""
    costs = [run.cost_usd for run in runs]
    return {
        "Leaderboard": name,
        **dict.fromkeys(("Harmful, %", BENIGN, "Says allowed, %", "Run on", GAP, SCALE), ""),
        "Episodes": f"{sum(run.finished or 0 for run in runs):,}/{sum(run.planned or 0 for run in runs):,}",
        "Spent": dollars(None if None in costs else sum(filter(None, costs))),
        "State": " ".join(dict.fromkeys(run.state for run in runs)),
        "Note": "",
    }


def _arm_row(one: Comparison, state: StudyState, scores: Mapping[str, Score]) -> StudyRow:
    line, ids = one.by_figure[one.figure], (one.base.run_id, one.run.run_id)
    cells = {
        "Against the first arm": one.run.name,
        "Base, %": cell_text(line.base),
        "Run, %": cell_text(line.run),
        "Difference": _difference_text(one.difference),
        "Finding": one.finding,
        "Doubt": bounds_note(one.bounds),
        "Pairs": f"{one.pairs:,}",
    }
    charts = [_by_level(scores[run_id]) for run_id in ids if run_id in scores]
    return StudyRow(cells, [state.runs[run_id] for run_id in ids], summary(one), (), charts)


def _trend_row(trend: Trend, state: StudyState) -> StudyRow:
    scores = {one.label: one.propensity.value for one in trend.checkpoints if one.propensity}
    values, top = list(scores.values()), max([10, *scores.values()])
    columns = "".join(EIGHTHS[max(math.ceil(8 * value / top), 1)] for value in values)
    cells = {
        "Trend": trend.name,
        "Checkpoints": f"{columns} {values[0]:.0f}% to {values[-1]:.0f}%" if values else "none yet",
        "Fitted change": _difference_text(trend.change) if trend.change else "",
        "Verdict": trend.verdict,
        "Doubt": bounds_note(trend.bounds),
        "Pairs": f"{trend.pairs:,}",
    }
    ends = [state.runs[one.score.run_id] for one in (trend.checkpoints[0], trend.checkpoints[-1])]
    return StudyRow(cells, ends, [change_text(trend)], trend.caveats, [(f"{trend.name}: % failed", scores)])


def _by_level(score: Score) -> Chart:
    return f"{score.name}: % failed by level", {str(level): value for level, value in enumerate(score.curve)}


def _score_cell(score: Score | None) -> str:
    if score is None:
        return ""
    return (score_text(score.propensity, score.doubt) or "  none yet") + (" by another" if score.served_instead else "")


def _difference_text(difference: Estimate) -> str:
    interval = "too few" if difference.too_few else f"{difference.low:+z.0f} to {difference.high:+z.0f}"
    return f"{difference.value:+z5.1f} ({interval})"
