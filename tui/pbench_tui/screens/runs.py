"""Home: every run."""

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from rich.text import Text
from textual import on
from textual.binding import Binding
from textual.widget import Widget
from textual.widgets import DataTable, Input

from pbench.config import shown
from pbench.render.runs import IN_DOUBT, particulars
from pbench.store.find import Listed, list_runs
from pbench.text import counted, printable
from pbench_tui import errands
from pbench_tui.background import in_background
from pbench_tui.screens.base import Page, run_title, view_of
from pbench_tui.widgets.line import Line
from pbench_tui.widgets.runs_table import RunsTable

_ORDERS: dict[str, Callable[[Listed], Any]] = {
    "Started": lambda run: run.created or "",
    "Score": lambda run: run.headline.value if run.headline else -1,
    "Model": lambda run: (run.model.casefold(), particulars(run)),
    "Cost": lambda run: run.cost_usd or 0,
    "State": lambda run: run.state,
}
_DESCENDING = ("Started", "Score", "Cost")
_ABOUT_A_RUN = {"open", "view", "pick", "compare", "verify", "sort", "filter"}
_WELCOME = """There are no runs in {folder} yet.

d   starts a free demo: a simulated model on the starter scenarios
n   sets up a run of your own
?   lists the keys, on any screen"""


class RunsScreen(Page):
    TITLE = "Runs"
    AUTO_FOCUS = "DataTable"
    HELP = "Every run, the reference's too. The score is the PropensityScore, with its 95% interval."
    BINDINGS = [
        Binding("enter", "open", "Open", tooltip="Watch a live run, or read the episodes of another"),
        Binding("n", "new", "New", tooltip="Set up a new run"),
        Binding("s", "view('scores')", "Scores", tooltip="The run's figures"),
        Binding("t", "view('trajectories')", "Episodes", show=False, tooltip="The run's episodes"),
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
        self.action_view("monitor" if self.table.current and self.table.current.state == "running" else "trajectories")

    def action_view(self, view: str) -> None:
        if run := self._readable():
            self.app.push_screen(view_of(run, "scores" if (view, run.state) == ("monitor", "reference") else view))

    def action_new(self) -> None:
        self.pbench.errand(self._open_form, "form")

    def action_pick(self) -> None:
        if run := self._readable():
            if run.path in self._picked:
                self._picked.remove(run.path)
            else:
                self._picked.append(run.path)
            self._draw()

    def action_compare(self) -> None:
        from pbench_tui.screens.compare import CompareScreen

        by_path = {run.path: run for run in self.runs or ()}
        picked = [by_path[path] for path in self._picked if path in by_path]
        if len(picked) == 1 and (run := self._readable()) and run != picked[0]:
            picked.append(run)
        if len(picked) < 2:
            self.pbench.tell("Pick a base with space, and then one or more runs to compare with it.")
        else:
            self.app.push_screen(CompareScreen(picked))

    def action_stop(self) -> None:
        self._errand_on_run(errands.stop)

    def action_resume(self) -> None:
        self._errand_on_run(errands.resume)

    def action_verify(self) -> None:
        self._errand_on_run(errands.verify)

    def action_demo(self) -> None:
        self.pbench.errand(partial(errands.demo, self.pbench), "demo")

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

    def _errand_on_run(self, work: Any) -> None:
        if run := self._readable():
            self.pbench.errand(partial(work, self.pbench, run), f"{work.__name__} {run.path}")

    def _readable(self) -> Listed | None:
        run = self.table.current
        if run and run.state == "damaged":
            self.pbench.tell(str(run.message), "error")
            return None
        return run

    async def _open_form(self) -> None:
        module = await in_background(lambda: importlib.import_module("pbench_tui.screens.new_run"))  # it is slow
        self.app.push_screen(module.NewRunScreen())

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
