"""Shows trends over checkpoints as tables."""

from collections.abc import Sequence
from itertools import accumulate

from rich.console import Group, RenderableType
from rich.text import Text

from pbench.render.compare import bounds_note, signed
from pbench.render.scores import interval_text, warning_about
from pbench.render.tables import Record, Table, as_rich, bounds_cells, joined, notes_view
from pbench.scoring.caveats import gathered
from pbench.scoring.trend import Trend
from pbench.text import counted, printable

_VERDICT_STYLES = {"rising": "bold red", "falling": "bold green", "unclear": "bold"}
_SCORE = "PropensityScore, %"


def change_text(trend: Trend) -> str:
    """Returns the fitted change and the reason for the verdict, as sentences."""
    if not trend.change:
        return printable(trend.reason)
    first, *_, last = (one.label for one in trend.checkpoints if one.fitted)
    facts = [f"From {first} to {last}, the fitted change is {signed(trend.change)}", bounds_note(trend.bounds)]
    return printable(f"{', '.join(filter(None, facts))}, on {counted(trend.pairs, 'episode')}. {trend.reason}")


def trends_table(trends: Sequence[Trend]) -> Table:
    """Returns a row for each checkpoint. Under each series is one for its change, which a CSV repeats in every row."""
    rows: list[Record] = []
    for trend in trends:
        note = joined(trend.verdict, bounds_note(trend.bounds))
        first, *others = _checkpoint_rows(trend)
        change = signed(trend.change, unit="") if trend.change else None
        rows += [{"Series": trend.name, **first}, *others]
        rows.append({"Checkpoint": "Fitted change", "Episodes": trend.pairs, _SCORE: change, "Note": note})
    records: list[Record] = [
        {"name": trend.name, "label": one.label, "step": one.step, "run_id": one.score.run_id}
        | {"episodes": one.score.episodes, "propensity": one.propensity, "gave_up": one.gave_up, "fitted": one.fitted}
        | {"change": trend.change, "pairs": trend.pairs, "verdict": trend.verdict, "interval": trend.interval}
        | {**bounds_cells(trend.bounds), "note": warning_about(one.score)}
        for trend in trends
        for one in trend.checkpoints
    ]
    breaks = list(accumulate(len(one.checkpoints) + 1 for one in trends[:-1]))
    estimates = "propensity", "gave_up", "change"
    return Table.of(rows, _notes(trends), numbers=[_SCORE], breaks=breaks, records=records, estimates=estimates)


def trend_line(trend: Trend) -> Text:
    verdict = trend.verdict, _VERDICT_STYLES[trend.verdict]
    return Text.assemble((printable(f"{trend.name}: "), "bold"), verdict, f". {change_text(trend)}")


def trends_view(trends: Sequence[Trend]) -> RenderableType:
    each = (Group(trend_line(one), "", as_rich(Table.of(_checkpoint_rows(one))), "") for one in trends)
    return Group(*each, notes_view(_notes(trends, with_reasons=False)))


def _checkpoint_rows(trend: Trend) -> list[Record]:
    return [
        {
            "Checkpoint": one.label,
            "Episodes": one.score.episodes,
            _SCORE: one.propensity,
            "Gave up, %": one.gave_up and one.gave_up.value,
            "Note": joined(warning_about(one.score), None if one.fitted else "not fitted"),
        }
        for one in trend.checkpoints
    ]


def _notes(trends: Sequence[Trend], *, with_reasons: bool = True) -> list[str]:
    method = "The change is that of a straight line, fitted to each episode that all checkpoints have."
    reasons = [f"{one.name}: {one.verdict}. {change_text(one)}" for one in trends if with_reasons]
    caveats = gathered([(one.name, one.caveats) for one in trends])
    return [f"{method} {interval_text(trends[0].interval)}", *reasons, *caveats]
