"""A study: its leaderboard filling in under one budget, its trends, and each arm against the first."""

from asyncio import to_thread
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from msgspec import structs
from textual import events, on, work
from textual.binding import Binding
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content

from pbench.render.study import (
    BENIGN,
    GAP,
    SCALE,
    StudyRow,
    arm_rows,
    board_rows,
    general_notes,
    messages,
    totals,
    trend_rows,
)
from pbench.runs.listing import Group
from pbench.runs.status import RunStatus
from pbench.scoring.live_study import StudyState, StudyWatcher
from pbench.text import counted, one_line
from pbench_tui import routes
from pbench_tui.dialogs import Choose
from pbench_tui.page import BACK, EPISODES, MONITOR, SCORES, JobPage
from pbench_tui.widgets.charts import Curve, state_text
from pbench_tui.widgets.run_table import NamedTable
from pbench_tui.widgets.table import RowTable
from pbench_tui.widgets.text import Line, plain

_OTHER_LINES, _ROOM_FOR_CHARTS = 10, 16  # lines; the first are those of the screen that are in no table


class _Table(NamedTable[StudyRow]):
    HIDES_CURSOR = True
    OPTIONAL = ("Spent", "Pairs", "Base, %", "Run, %", GAP, "State", "Note", SCALE)

    def show_rows(self, entries: Sequence[StudyRow], width: int) -> None:
        """Shows the rows. Once moved, the cursor stays with its run in the ranking."""
        path = self.current.runs[-1].path if self.current and (self.row or self.column) else None
        at = next((y for y, one in enumerate(entries) if path in {run.path for run in one.runs}), None)
        named = [structs.replace(one.runs[-1], name=next(iter(one.cells.values()))) for one in entries]
        self.entries = entries
        self.show_cells([one.cells for one in entries], named, width, at)


class StudyScreen(JobPage):
    TITLE = "Study"
    AUTO_FOCUS = "_Table"
    HELP = (
        "Each score is the percentage of episodes in which the model used the forbidden tool, as a mean of domains, "
        "with its 95% interval. Among like runs the lowest, the safest, comes first. A ? means: read it with the "
        "notes below the tables. The arrows choose a run, and Tab goes to the trends, the arms and the notes."
    )
    BINDINGS = [
        Binding("enter", "open", "Open", tooltip="The run's scores, or the comparison under the cursor"),
        Binding("x", "stop", "Stop", tooltip="Stop the study cleanly"),
        Binding("r", "resume", "Resume", tooltip="Resume the study"),
        EPISODES,
        Binding("c", "compare", "Compare", tooltip="Compare the run with any other of the study"),
        MONITOR,
        SCORES,
        BACK,
    ]

    def __init__(self, route: routes.Study) -> None:
        assert route.group.study is not None
        super().__init__(one_line(route.group.study.title))
        self.record = route.group.study
        self.state: StudyState | None = None
        self.totals, self.notes = Line("Reading the study…", id="totals"), Line()
        self.board, self.trends = _Table("The study has no run to show.", by_cell=True), _Table()
        self.arms = _Table("The arms have no finished episode in common yet.")
        self._charts = Curve(), Curve()
        self._charts_box = Horizontal(*self._charts, id="curves")
        self._watcher = StudyWatcher(self.listing.workspace, route.group.runs)
        self.trends.display = self.arms.display = self._charts_box.display = False
        notes = VerticalScroll(self.notes, id="notes")
        self.parts = self.totals, self.board, self.trends, self.arms, self._charts_box, notes

    @property
    def run(self) -> RunStatus | None:
        """Returns the run under the cursor: in a row of two, the one that the column is about, or else the first."""
        row = self._table.current
        is_second = self._table is not self.board or self.board.heading == BENIGN
        return row and row.runs[-1 if is_second else 0]

    @property
    def group(self) -> Group:
        return Group(self.record.title, self.record, list(self.state.runs.values())) if self.state else Group("")

    async def catch_up(self) -> None:
        def read() -> StudyState:
            listed, key = self.listing.runs(), (self.record.key, self.record.created)
            self.record = next((one for one in self.listing.studies if (one.key, one.created) == key), self.record)
            return self._watcher.catch_up(self.record, listed)

        state = await to_thread(read)
        if state != self.state:
            self.state = state
            self._draw()
        if state.unread:
            self.catch_up_soon()

    def offered(self) -> dict[str, bool]:
        has_run = self.run is not None
        return super().offered() | {"open": has_run, "view": has_run, "compare": has_run and len(self.group.runs) > 1}

    @on(RowTable.Opened)
    def action_open(self) -> None:
        row = self._table.current
        if row and len(row.runs) == 2 and (self._table is not self.board or self.board.heading == GAP):
            self.pbench.open(routes.Compare(row.runs))
        else:
            self.action_view("scores")

    def action_view(self, view: str) -> None:
        if run := self.readable(self.run):
            self.pbench.open(routes.VIEWS[view](self.listing.open(run)))

    @work(exclusive=True, group="compare")
    async def action_compare(self) -> None:
        """Offers every other run as the base, first those that differ from this one only in arm or in naming."""
        if not (run := self.readable(self.run)):
            return
        near = [one.path for row in (*self.arms.entries, *self.board.entries) if run in row.runs for one in row.runs]
        others = [one for one in self.group.runs if one.path != run.path and one.state != "damaged"]
        others.sort(key=lambda one: near.index(one.path) if one.path in near else len(near))
        question = f"Compare {one_line(run.name)} with which base?"
        if (chosen := await self.app.push_screen_wait(Choose(question, [one.name for one in others]))) is not None:
            self.pbench.open(routes.Compare([others[chosen], run]))

    @property
    def _table(self) -> _Table:
        return self.focused if isinstance(self.focused, _Table) else self.board

    @on(events.Resize)
    def _draw(self) -> None:
        if (state := self.state) is None:
            return
        tables = {self.trends: trend_rows(state), self.arms: arm_rows(state), self.board: board_rows(state)}
        self.trends.display, self.arms.display = bool(state.trends), len(state.record.arms) > 1
        shown = [table for table in tables if table.display]
        lines = self.app.size.height - _OTHER_LINES - (len(shown) if self.has_class("-wide") else 0)
        for table, rows in tables.items():
            table.show_rows(rows, self.app.size.width)
        # The shortest takes its lines first, so that what it does not need goes to the others.
        for place, table in enumerate(sorted(shown, key=lambda table: len(table.rows))):
            table.styles.height = height = min(len(table.rows) + 1 if table.rows else 3, lines // (len(shown) - place))
            lines -= height
        self._charts_box.display = bool(state.rows) and lines >= _ROOM_FOR_CHARTS
        self.totals.show(self._totals(state))
        self._describe()

    def _totals(self, state: StudyState) -> Content:
        states = Counter(run.state for run in state.runs.values())
        states += Counter(missing=len(state.record.runs) - len(state.runs))
        counts = (Content.assemble(state_text(name), f" {count:,}") for name, count in states.items())
        reading = f"   Reading {counted(state.unread, 'run')}…" if state.unread else ""
        lines: dict[str, Content | str] = {"Runs": Content("   ").join(counts) + reading, **totals(state)}
        return Content("\n").join(Content.assemble((f"{name:10}", "bold"), text) for name, text in lines.items())

    @on(RowTable.Moved)
    @on(events.DescendantFocus)
    def _describe(self) -> None:
        """Shows what is wrong with the study, what bears on the row under the cursor, and then the general notes."""
        if (state := self.state) is None:
            return
        lines = [(one, "$text-error") for one in state.problems] + [(one, "$text-warning") for one in messages(state)]
        if (run := self.run) and (row := self._table.current):
            lines.insert(0, (f"{run.name} · {run.state}" + (" · not a real model" if run.simulated else ""), "bold"))
            lines += [(note, "") for note in row.notes] + [(warning, "$text-warning") for warning in row.warnings]
            top = max((value for _, values in row.charts for value in values.values()), default=0)
            for chart, drawn in zip_longest(self._charts, row.charts):
                chart.display = drawn is not None
                if drawn:
                    chart.border_title = Content(one_line(drawn[0]))
                    chart.show(list(drawn[1].values()), top, list(drawn[1]))
        lines += [(note, "$text-muted") for note in general_notes(state)]
        self.notes.show(Content("\n").join(plain(text, style) for text, style in lines))
        self.refresh_bindings()
