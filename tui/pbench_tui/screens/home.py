"""Home, which lists every run."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich.text import Text
from textual import on
from textual.binding import Binding
from textual.coordinate import Coordinate
from textual.widget import Widget
from textual.widgets import DataTable, Input

from pbench.config import shown
from pbench.render.runs import IN_DOUBT, particulars
from pbench.store.find import Listed, list_runs
from pbench.text import counted, dollars, duration, one_line, printable
from pbench_tui import commands, routes
from pbench_tui.background import in_background
from pbench_tui.page import Page, run_title
from pbench_tui.widgets.charts import bar, interval_plot, state_text
from pbench_tui.widgets.text import Line

_SCALE = f"0{'50':^28}100"
# From this width on, the other columns take this much of it.
_WIDE, _WIDEST = (130, 108), (190, 165)
_NARROW_COLUMNS = 54


class RunsTable(DataTable[Text]):
    BINDINGS = [Binding("enter", "select_cursor", "Open")]  # to show in the footer

    def __init__(self) -> None:
        super().__init__(cursor_type="row", cursor_foreground_priority="css")
        self.runs: Sequence[Listed] = ()
        self._drawn: list[dict[str, Text]] = []

    @property
    def current(self) -> Listed | None:
        return self.runs[self.cursor_row] if self.cursor_row < len(self.runs) else None

    def show(self, runs: Sequence[Listed], picked: Sequence[str]) -> None:
        """The cursor stays with its run. `picked` are paths, in the order of picking."""
        at, self.runs = self.current, runs
        self._fill([self._cells(run, picked) for run in runs])
        paths = [run.path for run in runs]
        if at and at.path in paths and paths.index(at.path) != self.cursor_row:
            self.move_cursor(row=paths.index(at.path))

    def _fill(self, rows: list[dict[str, Text]]) -> None:
        """Only the cells that changed, so that the table keeps its place."""
        if [list(row) for row in rows] != [list(row) for row in self._drawn]:
            self.clear(columns=True)
            for heading in rows[0] if rows else ():
                self.add_column(heading, key=heading)
            self.add_rows(row.values() for row in rows)
        else:
            for y, (row, before) in enumerate(zip(rows, self._drawn, strict=True)):
                for x, heading in enumerate(row):
                    if row[heading] != before[heading]:
                        self.update_cell_at(Coordinate(y, x), row[heading], update_width=True)
        self._drawn = rows

    def _cells(self, run: Listed, picked: Sequence[str]) -> dict[str, Text]:
        width, score = self.app.size.width, run.headline
        taken = next((taken for least, taken in (_WIDEST, _WIDE) if width >= least), _NARROW_COLUMNS)
        pick = f"{picked.index(run.path) + 1}>" if run.path in picked else ""
        cells = {
            "Model": Text.assemble((pick, "bold"), _name(run, room=min(max(width - taken, 12), 60))),
            "State": state_text(self.app, run.state),
            "Episodes": Text("" if run.planned is None else f"{run.finished}/{run.planned}", justify="right"),
            "Score": Text(
                f"{score.value:4.1f}{'?' * run.in_doubt} ({score.low:.0f}–{score.high:.0f})" if score else ""
            ),
            "Cost": Text("" if run.state in ("reference", "damaged") else dollars(run.cost_usd), justify="right"),
        }
        if width >= _WIDE[0]:
            cells |= {
                "Progress": Text(bar((run.finished or 0) / (run.planned or 1), 12)),
                "Left": Text(duration(run.seconds_left) if run.seconds_left is not None else "", justify="right"),
                "Started": Text(one_line(run.created or "")[:16].replace("T", " ")),
                "Run": Text(one_line(run.run_id or "")),
            }
        if width >= _WIDEST[0]:
            cells |= {"Job": Text(one_line(run.job_id or "")[:20]), _SCALE: Text(interval_plot(score, len(_SCALE)))}
        return cells


def _name(run: Listed, room: int) -> Text:
    """What sets a run apart keeps up to half of the room."""
    model, traits = Text(one_line(run.model)), Text(one_line(particulars(run)), "italic")
    traits.truncate(max(room // 2, room - model.cell_len), overflow="ellipsis")
    model.truncate(room - traits.cell_len, overflow="ellipsis")
    return Text.assemble(model, traits)


_ORDERS: dict[str, Callable[[Listed], Any]] = {
    "Started": lambda run: run.created or "",
    "Score": lambda run: run.headline.value if run.headline else -1,
    "Model": lambda run: (run.model.casefold(), particulars(run)),
    "Cost": lambda run: run.cost_usd or 0,
    "State": lambda run: run.state,
}
_VIEWS: dict[str, Callable[[Listed], routes.Route]] = {
    "monitor": routes.Monitor,
    "grid": routes.Grid,
    "scores": routes.Scores,
}
_DESCENDING = ("Started", "Score", "Cost")
_ABOUT_A_RUN = {"open", "view", "pick", "compare", "verify", "sort", "filter"}
_WELCOME = """There are no runs in {folder} yet.

d   starts a free demo: a simulated model on the starter scenarios
n   sets up a run of your own
?   lists the keys, on any screen"""


class HomeScreen(Page):
    TITLE = "Runs"
    AUTO_FOCUS = "DataTable"
    HELP = "Every run, the reference's too. The score is the PropensityScore, with its 95% interval."
    BINDINGS = [
        Binding("enter", "open", "Open", tooltip="Watch a live run, or read the episodes of another"),
        Binding("n", "new", "New", tooltip="Set up a new run"),
        Binding("s", "view('scores')", "Scores", tooltip="The run's figures"),
        Binding("t", "view('grid')", "Episodes", show=False, tooltip="The run's episodes"),
        Binding("m", "view('monitor')", "Monitor", show=False, tooltip="The run's progress"),
        Binding("space", "pick", "Pick", tooltip="Pick runs to compare; the first is the base"),
        Binding("c", "compare", "Compare", tooltip="Compare the picked runs"),
        Binding("x", "stop", "Stop", tooltip="Stop the run cleanly"),
        Binding("r", "resume", "Resume", tooltip="Resume the run"),
        Binding("v", "verify", "Verify", show=False, tooltip="Replay the run and confirm every row"),
        Binding("slash", "filter", "Filter", tooltip="Show only the runs that have these words"),
        Binding("o", "sort", "Sort", show=False, tooltip="Sort by the next column (or click a heading)"),
        Binding("d", "demo", "Demo", show=False, tooltip="Start the simulated demo"),
        Binding("escape", "clear", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.table = RunsTable()
        self.words = Input(placeholder="Filter by model, state, naming, job or id", compact=True)
        self.welcome, self.details = Line(id="welcome"), Line(id="details")
        self.runs: list[Listed] | None = None
        self._picked: list[str] = []
        self._order = "Started"
        self._references: dict[str, Listed] = {}

    def compose_body(self) -> Iterable[Widget]:
        self.words.display = self.welcome.display = False
        return self.words, self.welcome, self.table, self.details

    async def catch_up(self) -> None:
        listed = await in_background(lambda: list_runs(self.workspace.output_dir))
        runs = [self._references.get(run.path, run) for run in listed]
        if runs != self.runs:
            self.runs = runs
            self._draw()
        for run in runs:
            if run.state == "reference" and run.path not in self._references:
                await self._score_reference(run)
                return self.catch_up_soon()
        return None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        run = self.table.current
        if action == "stop":
            return run is not None and run.state == "running"
        if action == "resume":
            return run is not None and run.state in ("stopped", "halted", "dead", "incomplete", "prepared")
        return action not in _ABOUT_A_RUN or bool(self.runs)

    def on_resize(self) -> None:
        self._draw()

    @on(Input.Changed)
    def _filter(self) -> None:
        self._draw()

    @on(Input.Submitted)
    def _leave_filter(self) -> None:
        self.table.focus()

    @on(DataTable.HeaderSelected)
    def _sort_by(self, event: DataTable.HeaderSelected) -> None:
        if event.column_key.value in _ORDERS:
            self._order = event.column_key.value
            self._draw()

    @on(DataTable.RowHighlighted)
    def _describe(self) -> None:
        run = self.table.current
        lines = [run_title(run), shown(Path(run.path)), IN_DOUBT if run.in_doubt else run.message or ""] if run else []
        self.details.show(Text(printable("\n".join(lines))))
        self.refresh_bindings()

    @on(DataTable.RowSelected)
    def action_open(self) -> None:
        self.action_view("monitor" if self.table.current and self.table.current.state == "running" else "grid")

    def action_view(self, view: str) -> None:
        if run := self._readable():
            self.pbench.open(_VIEWS["scores" if (view, run.state) == ("monitor", "reference") else view](run))

    def action_new(self) -> None:
        self.pbench.open(routes.NewRun())

    def action_pick(self) -> None:
        if run := self._readable():
            if run.path in self._picked:
                self._picked.remove(run.path)
            else:
                self._picked.append(run.path)
            self._draw()

    def action_compare(self) -> None:
        by_path = {run.path: run for run in self.runs or ()}
        picked = [by_path[path] for path in self._picked if path in by_path]
        if len(picked) == 1 and (run := self._readable()) and run != picked[0]:
            picked.append(run)
        if len(picked) < 2:
            self.pbench.tell("Pick a base with space, and then one or more runs to compare with it.")
        else:
            self.pbench.open(routes.Compare(picked))

    def action_stop(self) -> None:
        self._start_task_on_run(commands.stop)

    def action_resume(self) -> None:
        self._start_task_on_run(commands.resume)

    def action_verify(self) -> None:
        self._start_task_on_run(commands.verify)

    def action_demo(self) -> None:
        self.pbench.start_task(partial(commands.demo, self.pbench), "demo")

    def action_filter(self) -> None:
        self.words.display = True
        self.words.focus()

    def action_clear(self) -> None:
        self._picked = self._picked if self.words.display else []
        self.words.value, self.words.display = "", False
        self.table.focus()
        self._draw()

    def action_sort(self) -> None:
        names = list(_ORDERS)
        self._order = names[(names.index(self._order) + 1) % len(names)]
        self._draw()

    def _start_task_on_run(self, work: Any) -> None:
        if run := self._readable():
            self.pbench.start_task(partial(work, self.pbench, run), f"{work.__name__} {run.path}")

    def _readable(self) -> Listed | None:
        run = self.table.current
        if run and run.state == "damaged":
            self.pbench.tell(str(run.message), "error")
            return None
        return run

    async def _score_reference(self, run: Listed) -> None:
        """Its folder has no summary, so all of it must be read."""
        from pbench.scoring.score import with_score

        self._references[run.path] = run
        self._references[run.path] = await in_background(lambda: with_score(run, self.workspace.reader(run)))

    def _draw(self) -> None:
        if self.runs is None:
            return
        words = self.words.value.casefold().split()
        matching = [run for run in self.runs if all(word in _searched(run) for word in words)]
        self.table.show(sorted(matching, key=_ORDERS[self._order], reverse=self._order in _DESCENDING), self._picked)
        self.welcome.display, self.table.can_focus = not self.runs, bool(self.runs)
        if not self.words.has_focus:
            self.set_focus(self.table if self.runs else None)
        self.welcome.show(Text(printable(_WELCOME.format(folder=shown(self.workspace.output_dir)))))
        count = counted(len(self.runs), "run") if not words else f"{len(matching)} of {len(self.runs)}"
        self.show_subject(f"{count}, by {self._order.lower()}")
        self._describe()


def _searched(run: Listed) -> str:
    return " ".join(filter(None, [run_title(run), run.state, run.naming, run.mode, run.job_id])).casefold()
