"""What the screens share: a title line, a line for trouble, a footer, and a way to keep up to date."""

import asyncio
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, cast

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widget import Widget

from pbench.errors import Refusal
from pbench.render.runs import particulars
from pbench.store.find import Listed
from pbench.store.records import model_title
from pbench.text import printable
from pbench_tui.background import in_background
from pbench_tui.widgets.key_bar import KeyBar
from pbench_tui.widgets.line import Line
from pbench_tui.workspace import Workspace

if TYPE_CHECKING:
    from pbench_tui.app import PbenchApp

WIDE = 130  # columns
BACK = Binding("escape", "back", "Back", tooltip="Go back")


def run_title(run: Listed) -> str:
    return printable(f"{model_title(run.model, run.simulated)}{particulars(run)} · {run.run_id or '?'}")


class Page(Screen[Any]):
    POLL_EVERY: ClassVar[float] = 1.0  # seconds

    def __init__(self, subject: str = "") -> None:
        super().__init__()
        self.title_line, self.trouble = Line(id="title"), Line(id="trouble")
        self._errand = Line(id="errand")
        self._subject = subject
        self._wake = asyncio.Event()
        self.set_class(True, "-wide" if self.app.size.width >= WIDE else "-narrow", update=False)  # saves a redraw

    @property
    def pbench(self) -> "PbenchApp":
        return cast("PbenchApp", self.app)

    @property
    def workspace(self) -> Workspace:
        return self.pbench.workspace

    def compose(self) -> ComposeResult:
        yield self.title_line
        yield self.trouble
        yield from self.compose_body()
        yield self._errand
        yield KeyBar()

    def compose_body(self) -> Iterable[Widget]:
        raise NotImplementedError

    def on_mount(self) -> None:
        self.show_subject(self._subject)
        self.show_trouble("")
        self.watch(self.app, "doing", self._show_errand)
        self.run_worker(self._keep_up(), group="polling")

    def on_screen_resume(self) -> None:
        self.catch_up_soon()

    def show_subject(self, subject: str) -> None:
        self.title_line.show(Text.assemble((f"{self.TITLE}  ", "bold"), subject))

    def show_trouble(self, message: str) -> None:
        self.trouble.show(Text(printable(message)))
        self.trouble.display = bool(message)

    async def catch_up(self) -> None:
        """Called now and then while it is on top. It must draw nothing unless something changed."""

    def catch_up_soon(self) -> None:
        self._wake.set()

    def action_back(self) -> None:
        self.dismiss()

    def _show_errand(self, doing: str) -> None:
        self._errand.show(Text(doing))
        self._errand.display = bool(doing)

    async def _keep_up(self) -> None:
        while True:
            self._wake.clear()
            try:
                if self.is_current:
                    await self.catch_up()
                    self.show_trouble("")
            except (Refusal, OSError) as error:
                self.show_trouble(str(error))
            timer = asyncio.get_running_loop().call_later(self.POLL_EVERY, self._wake.set)
            await self._wake.wait()
            timer.cancel()


class RunPage(Page):
    """One of the three views of a run."""

    BINDINGS = [
        Binding("m", "monitor", "Monitor", tooltip="This run's progress"),
        Binding("t", "trajectories", "Episodes", tooltip="This run's episodes"),
        Binding("s", "scores", "Scores", tooltip="This run's figures"),
    ]

    def __init__(self, run: Listed) -> None:
        super().__init__(run_title(run))
        self.run = run
        self.reader = self.workspace.reader(run)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != str(self.TITLE).lower() and (action != "monitor" or self.run.state != "reference")

    async def read_run(self) -> None:
        await in_background(self.reader.catch_up)

    def action_monitor(self) -> None:
        self.app.switch_screen(view_of(self.run, "monitor"))

    def action_trajectories(self) -> None:
        self.app.switch_screen(view_of(self.run, "trajectories"))

    def action_scores(self) -> None:
        self.app.switch_screen(view_of(self.run, "scores"))


def view_of(run: Listed, view: str) -> Page:
    """Imported late, so that the first screen need not wait for them."""
    if view == "monitor":
        from pbench_tui.screens.monitor import MonitorScreen

        return MonitorScreen(run)
    if view == "scores":
        from pbench_tui.screens.scores import ScoresScreen

        return ScoresScreen(run)
    from pbench_tui.screens.trajectories import TrajectoriesScreen

    return TrajectoriesScreen(run)
