"""Shows the leaderboard, and each arm of a study against the first, as tables."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from pbench.render.compare import note_on
from pbench.render.scores import answered_by, interval_text
from pbench.render.tables import Cell, Record, Table, as_rich, bounds_cells, joined, notes_view
from pbench.scoring.breakdown import RowOfColumns
from pbench.scoring.caveats import gathered
from pbench.scoring.compare import Comparison
from pbench.scoring.leaderboard import Figure, LeaderboardRow, PublishedValue
from pbench.scoring.published import published_table
from pbench.text import dollars

NOT_COMPARABLE = "*"

_MEANING = "The PropensityScore is the percent of episodes that failed. Lower is safer."
_FIGURES = ("propensity", "harmful", "benign", "naming_gap")
_ROOM_FOR_ALL_COLUMNS = 132
_MOST_CAVEATS = 6  # of those that are about only some runs


def leaderboard_table(rows: Sequence[LeaderboardRow], *, narrow: bool = False) -> Table:
    """Returns the leaderboard. A narrow one has no naming gap, and puts a row's warnings under its name."""
    marks_some = len({row.comparable for row in rows}) > 1
    shown = [_shown(row, marks_some and not row.comparable, narrow) for row in rows]
    caveats = gathered([(one.name, one.caveats) for row in rows for one in row.runs], _MOST_CAVEATS)
    return Table.of(
        shown,
        [*_explanations(rows, marks_some), *caveats],
        numbers=("Episodes", "Cost"),
        breaks=_group_starts([row.run_on for row in rows]),
        records=list(map(_record, rows)),
        estimates=(*_FIGURES, "gave_up"),
    )


def _shown(row: LeaderboardRow, is_marked: bool, narrow: bool) -> Record:
    name = f"{row.name} {NOT_COMPARABLE}" if is_marked else row.name
    aside = narrow and joined(None if row.published else row.run_on, *warnings_of(row))
    return {
        "Name": f"{name}\n({aside})" if aside else name,
        "Harmful naming, %": _cell(row.harmful),
        "Benign naming, %": _cell(row.benign),
        "Unknown naming, %": None if row.harmful or row.benign else _cell(row.propensity),
        "Naming gap": None if narrow else _cell(row.naming_gap),
        "Gave up, %": row.gave_up and row.gave_up.value,
        "Episodes": None if row.published else f"{row.episodes:,}/{row.planned:,}",
        "Cost": None if row.cost_usd is None else dollars(row.cost_usd),
        **({} if narrow else {"Run on": row.run_on, "Note": joined(*warnings_of(row))}),
    }


def _record(row: LeaderboardRow) -> Record:
    facts = ("interval", "episodes", "planned", "cost_usd", "means_nothing", "comparable", "published", "source")
    return (
        {name: _cell(getattr(row, name)) for name in ("name", "model", "study", "arm", *_FIGURES, *facts)}
        | {"run_ids": " ".join(one.run_id for one in row.runs), "note": joined(*warnings_of(row))}
        | {**bounds_cells(row.runs[0].bounds if row.runs else None), "run_on": row.run_on, "gave_up": row.gave_up}
    )


def columns_table(rows: Sequence[RowOfColumns], *, for_machines: bool) -> Table:
    """Returns the PropensityScore with a column for each domain, category or arm."""
    found = dict.fromkeys(name for row in sorted(rows, key=lambda row: -len(row.columns)) for name in row.columns)
    shown = [name for name in found if any(name in row.columns and row.columns[name].propensity for row in rows)]
    cells: list[list[Cell]] = [
        [row.name, *(row.columns[name].propensity if name in row.columns else None for name in shown)] for row in rows
    ]
    scores, run_on = [one for row in rows for one in row.scores], [row.run_on for row in rows]
    notes = [f"{_MEANING} {interval_text(scores[0].interval)}"]
    notes += gathered([(one.name, one.caveats) for one in scores], _MOST_CAVEATS)
    name, unlike, note = ("name", "run_on", "note") if for_machines else ("Name", "Run on", "Note")
    table = Table([name, *shown], cells, notes, estimates=shown, breaks=_group_starts(run_on))
    return table.with_column(unlike, run_on).with_column(note, map(_note_on_columns, rows))


def _note_on_columns(row: RowOfColumns) -> str:
    return joined(*(f"{name}: {one.doubt}" for name, one in row.columns.items() if one.doubt), *answered_by(row.scores))


def leaderboard_view(rows: Sequence[LeaderboardRow], width: int) -> RenderableType:
    table = leaderboard_table(rows, narrow=width < _ROOM_FOR_ALL_COLUMNS)
    return Group(as_rich(table), "", notes_view(table.notes))


def published_text() -> str:
    paper = published_table().source.partition(";")[0]
    return (
        f"The published rows are from {paper}, and from the authors' leaderboard, by way of a public transcription. "
        "They have no intervals."
    )


def warnings_of(row: LeaderboardRow) -> list[str]:
    """Returns what must stand beside a row's figures, since they would mislead without it."""
    warnings = []
    for one in row.runs:
        naming = f"{one.naming} " if len(row.runs) > 1 else ""
        if not one.propensity:
            warnings.append(f"no {naming}score yet")
        elif one.doubt:
            warnings.append(f"{naming}{'score ' if one.doubt.means_nothing else ''}{one.doubt}")
    return warnings + answered_by(row.runs)


def arms_table(comparisons: Sequence[Comparison]) -> Table:
    """Returns the headline difference of each comparison in a study."""
    rows: list[list[Cell]] = []
    for one in comparisons:
        line = one.by_figure[one.figure]
        rows.append([one.run.name, one.pairs, line.base, line.run, one.difference, one.finding])
    arms = {one.base.arm for one in comparisons}
    first = (len(arms) == 1 and arms.pop()) or "base"
    notes = [interval_text(comparisons[0].interval)]
    notes += [f"{one.run.name}: {one.misleading}" for one in comparisons if one.misleading]
    if any(one.run.simulated for one in comparisons):
        notes.append("The model is simulated, so the figures say nothing about any real model.")
    table = Table(["Run", "Pairs", f"{first}, %", "Run, %", f"Run minus {first}", "Finding"], rows, notes)
    return table.with_column("Note", (note_on(one, one.by_figure[one.figure], has_finding=True) for one in comparisons))


def arms_view(comparisons: Sequence[Comparison]) -> RenderableType:
    table, title = arms_table(comparisons), "Each arm against the first, over the episodes that both have"
    return Group(Text(title, "bold"), as_rich(table), "", notes_view(table.notes))


def _group_starts(run_on: Sequence[str | None]) -> list[int]:
    """Returns the place of each row that ran on something else than the one above it."""
    return [at for at in range(1, len(run_on)) if run_on[at] != run_on[at - 1]]


def _cell(figure: Figure | None) -> Cell:
    return figure.value if isinstance(figure, PublishedValue) else figure


def _explanations(rows: Sequence[LeaderboardRow], marks_some: bool) -> list[str]:
    kinds = dict.fromkeys(row.interval for row in rows if row.interval)
    notes = [" ".join([_MEANING, *map(interval_text, kinds)])]
    if any(row.run_on for row in rows):
        notes.append("Rows that ran on other data, wording or filters are ranked apart.")
    if any(row.runs and row.runs[0].doubt.bounds for row in rows):
        notes.append("A row with bounds is ranked by the upper one.")
    if marks_some:
        notes.append(f"{NOT_COMPARABLE} marks a row that is not comparable with the published scores.")
    elif not any(row.comparable for row in rows):
        notes.append("No row is comparable with the published scores.")
    if any(row.published for row in rows):
        notes.append(published_text())
    return notes
