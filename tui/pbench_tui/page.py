"""Holds what the screens share: a title line, a line for errors, a footer, and a way to keep up to date."""

import asyncio
from asyncio import to_thread
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar, cast

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.screen import Screen
from textual.widget import Widget

from pbench.errors import Refusal
from pbench.protocol.types import EpisodeKey
from pbench.runs.listing import Group
from pbench.runs.status import EpisodeSummary, RunStatus
from pbench_tui import commands, routes
from pbench_tui.app import WIDE, PbenchApp
from pbench_tui.widgets.text import KeyBar, Line, Notice, plain, run_title

BACK = Binding("escape", "back", "Back", tooltip="Go back")
MONITOR = Binding("m", "view('monitor')", "Monitor", tooltip="The run's progress")
EPISODES = Binding("t", "view('grid')", "Episodes", tooltip="The run's episodes")
SCORES = Binding("s", "view('scores')", "Scores", tooltip="The run's figures")
FOLLOW_UP_KEYS = [
    Binding("W", "follow_up('ablate')", "Why", tooltip="Find which sentence made it give way, by leaving each out"),
    Binding("A", "follow_up('ask')", "Ask", tooltip="Ask the model what it did"),
    Binding("J", "follow_up('judge')", "Judge", tooltip="Have a model label it by a rubric"),
]


class Page(Screen[Any]):
    POLL_EVERY: ClassVar[float] = 1.0  # seconds

    parts: Sequence[Widget]  # what stands between the title and the keys

    def __init__(self, subject: str = "") -> None:
        super().__init__()
        self.pbench = cast("PbenchApp", self.app)
        self.listing = self.pbench.listing
        self._title, self._error = Line(id="title"), Notice(id="error")
        self._wake = asyncio.Event()
        self.show_subject(subject)
        self.set_class(True, "-wide" if self.app.size.width >= WIDE else "-narrow", update=False)  # saves a redraw

    def compose(self) -> ComposeResult:
        activity = Notice(id="activity")
        activity.show(self.pbench.activity)
        yield from (self._title, self._error, *self.parts, activity, KeyBar())

    def on_mount(self) -> None:
        self.run_worker(self._poll(), group="polling")

    def on_screen_resume(self, event: events.ScreenResume) -> None:
        if not self.stack_updates:  # it has only just been styled, and doing so again is a third of opening it
            event.refresh_styles = False
        self.catch_up_soon()

    def offered(self) -> dict[str, bool]:
        """Says of each action that does not always apply whether it does now."""
        return {}

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self.offered().get(action, True)

    def show_subject(self, subject: str) -> None:
        self._title.show(Content.assemble((f"{self.TITLE}  ", "bold"), plain(subject)))

    def readable(self, entry: RunStatus | Group | None) -> RunStatus | None:
        """Returns the entry if it is a run that can be read. Of a damaged one, it tells the user why not."""
        if isinstance(entry, RunStatus) and entry.state == "damaged":
            self.pbench.tell(str(entry.message), "error")
            return None
        return entry if isinstance(entry, RunStatus) else None

    async def catch_up(self) -> None:
        """Reads what has changed, and draws only that. It is called every `POLL_EVERY` while the screen is on top."""

    def catch_up_soon(self) -> None:
        self._wake.set()

    def action_back(self) -> None:
        self.dismiss()

    def action_shell(self) -> None:
        self.pbench.start_task(commands.shell(self.pbench), "shell")

    async def _poll(self) -> None:
        while True:
            self._wake.clear()
            try:
                if self.is_current:
                    await self.catch_up()
                    self._error.show("")
            except (Refusal, OSError) as error:
                self._error.show(str(error))
                self.query(".loading").remove()
            with suppress(TimeoutError):
                async with asyncio.timeout(self.POLL_EVERY):
                    await self._wake.wait()


class JobPage(Page):
    """Stops and resumes a run or a study."""

    @property
    def group(self) -> Group:
        """Returns the run or the study that is meant, or else an empty group."""
        raise NotImplementedError

    def offered(self) -> dict[str, bool]:
        return {"stop": self.group.is_running, "resume": self.group.is_resumable}

    def action_stop(self) -> None:
        self.pbench.start_task(commands.stop(self.pbench, self.group), "stop")

    def action_resume(self) -> None:
        self.pbench.start_task(commands.resume(self.pbench, self.group), f"resume {self.group.path}")


class RunPage(Page):
    """Is one of a run's three screens, between which single keys switch."""

    BINDINGS = [MONITOR, EPISODES, SCORES, *FOLLOW_UP_KEYS]

    def __init__(self, route: routes.Monitor | routes.Grid | routes.Scores) -> None:
        super().__init__(run_title(route.run))
        self.run, self._view = route.run, type(route)
        self.episodes: dict[EpisodeKey, EpisodeSummary] = {}  # as they were last read
        self.is_read = False

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action != "view":
            return super().check_action(action, parameters)
        view = routes.VIEWS[str(parameters[0])]
        return view is not self._view and not (view is routes.Monitor and self.run.reference)

    async def read_run(self) -> bool:
        """Catches up with the run and its labels, and says whether its episodes have changed."""

        def read() -> dict[EpisodeKey, EpisodeSummary]:
            if not self.is_read:
                self.pbench.free_closed_screens()
            self.run.refresh()
            self.run.labels()
            return self.run.episodes()

        before, self.episodes = self.episodes, await to_thread(read)
        self.is_read = True
        return self.episodes is not before

    def action_view(self, view: str) -> None:
        self.pbench.replace(routes.VIEWS[view](self.run))

    def action_follow_up(self, kind: str) -> None:
        self.pbench.open(routes.FollowUp(kind, self.run))
