"""The application, which opens screens, runs tasks and tells the user. It knows the screens only by their routes."""

import asyncio
import atexit
import gc
import os
import signal
import sys
import threading
import time
import traceback
from asyncio import to_thread
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from rich.text import Text
from textual.app import App, SystemCommand
from textual.await_complete import AwaitComplete
from textual.binding import Binding
from textual.notifications import SeverityLevel
from textual.screen import ModalScreen, Screen
from textual.worker import WorkerFailed

from pbench.errors import Refusal
from pbench.runs.listing import Group, Listing
from pbench.text import printable
from pbench_tui import routes
from pbench_tui.dialogs import Message, actions_of, help_on
from pbench_tui.routes import Route
from pbench_tui.widgets.text import Notice

WIDE = 130  # columns

_T = TypeVar("_T")


class PbenchApp(App[None]):
    TITLE = "pbench"
    CSS_PATH = sorted(Path(__file__).with_name("styles").glob("*.tcss"))
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (WIDE, "-wide")]
    BINDINGS = [
        Binding("question_mark,f1", "help", "Help", key_display="?", tooltip="The keys of this screen"),
        Binding("colon", "sql", "SQL", key_display=":", tooltip="Query every run with SQL"),
        Binding("q", "quit", "Quit", tooltip="Leave. Runs go on"),
    ]

    def __init__(self, listing: Listing, first: Route | None = None) -> None:
        """Makes an application that opens on Home, or on the screen `first` above it."""
        super().__init__()
        self.listing, self._first = listing, first
        self._home = routes.Home.screen_class()
        self.activity = ""  # what a task is doing, for the line above the keys
        self.sql = ""  # what the SQL pane's editor holds, kept while the user is elsewhere
        self.tag = "interesting"  # the one that a single key gives
        self.animation_level = "none"  # each frame would cross the network

    def run_alone(self) -> NoReturn:
        """Runs in a process that does nothing else, tunes it to answer a key at once, and ends it."""
        sys.setswitchinterval(0.0005)  # or a thread that reads a run would delay each step of drawing
        gc.freeze()  # Textual makes much garbage, and each full collection would walk every imported module
        for number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, _leave_at_once)
        threading.Thread(target=_hang_up_with_terminal, daemon=True).start()
        self.run(loop=asyncio.new_event_loop())
        atexit._run_exitfuncs()
        os._exit(self.return_code or 0)  # or leaving would wait for each thread that still reads

    def free_closed_screens(self) -> None:
        """Frees them and their runs, which are cycles. It is for a moment at which the user waits anyway."""
        if not self.is_headless:  # where nothing is frozen, it would take long
            gc.collect()

    def on_mount(self) -> None:
        if self._first:
            self.open(self._first)

    async def on_ready(self) -> None:
        """Imports the screens that usually come next, while the user looks at the first."""
        self.run_worker(to_thread(lambda: [one.screen_class() for one in (routes.Grid, routes.Episode)]))

    def get_default_screen(self) -> Screen[None]:
        return self._home(routes.Home())

    def open(self, route: Route, on_return: Callable[[Any], Any] | None = None) -> None:
        """Shows the route's screen above this one. `on_return` is given what that screen is dismissed with."""

        async def import_and_open() -> None:
            if screen_class := await self.attempt("Loading…", route.screen_class, "It cannot be opened"):
                self.push_screen(screen_class(route), on_return)

        self.clear_notifications()  # they are about the screen that is left, and would cover the next
        if route.SLOW_TO_IMPORT:
            self.start_task(import_and_open(), route.SCREEN)
        else:
            self.push_screen(route.screen_class()(route), on_return)

    def replace(self, route: Route) -> None:
        """Shows the route's screen in place of this one."""
        self.clear_notifications()
        self.switch_screen(route.screen_class()(route))

    def pop_screen(self) -> AwaitComplete:
        if not isinstance(self.screen, ModalScreen):
            self.clear_notifications()
        return super().pop_screen()

    def start_task(self, work: Coroutine[Any, Any, None], name: str) -> None:
        """Starts work that goes on wherever the user goes, unless a task of that name is under way."""
        if self._is_under_way(name):
            work.close()
            self.tell("That is already under way.")
        else:
            self.run_worker(work, group=name)

    async def attempt(self, activity: str, work: Callable[[], _T], failure: str) -> _T | None:
        """Returns what the work gives in a thread, or None once it has shown its refusal under the title `failure`."""
        self.show_activity(activity)
        try:
            return await to_thread(work)
        except (Refusal, OSError) as error:
            self.push_screen(Message(failure, str(error)))
            return None
        finally:
            self.show_activity("")

    def waits_for_saving(self) -> bool:
        """Tells whether a file is still being saved, and if so, tells the user too."""
        if is_saving := self._is_under_way("save"):
            self.tell("A file is still being saved. Wait for it, or cancel it with Escape.")
        return is_saving

    def show_activity(self, activity: str) -> None:
        """Tells the open screens. If they watched a reactive, Textual would keep the closed ones, and their runs."""
        self.activity = activity
        for screen in self.screen_stack:
            for line in screen.query("#activity").results(Notice):
                line.show(activity)

    def tell(self, message: str, severity: SeverityLevel = "information") -> None:
        self.notify(printable(message), severity=severity, markup=False, timeout=12 if severity == "error" else 5)

    def get_key_display(self, binding: Binding) -> str:
        """Returns the first of a binding's keys. Textual would take the whole list for one key."""
        return super().get_key_display(binding.with_key(binding.key.partition(",")[0], binding.key_display))

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for binding in actions_of(screen):
            hint = f"{binding.tooltip} ({self.get_key_display(binding)})"
            yield SystemCommand(binding.description, hint, partial(self.run_action, binding.action, screen))
        if self.check_action("sql", ()):
            yield SystemCommand("SQL", "Query every run with SQL (:)", self.action_sql)
        yield SystemCommand("Light or dark", "Switch between the two", self.action_toggle_dark)
        yield from super().get_system_commands(screen)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "sql" or self.screen.TITLE != "SQL"

    async def action_quit(self) -> None:
        if not self.waits_for_saving():
            self.exit()

    def action_sql(self) -> None:
        self.open(routes.Sql())

    def action_help(self) -> None:
        if not isinstance(self.screen, ModalScreen):
            self.push_screen(help_on(self.screen))

    def _is_under_way(self, group: str) -> bool:
        return any(worker.group == group and not worker.is_finished for worker in self.workers)

    def _fatal_error(self) -> None:
        """Leaves with a plain traceback. Textual's own prints every local variable, and one may hold a key."""
        error = self._exception.error if isinstance(self._exception, WorkerFailed) else self._exception
        lines = [*traceback.format_exception(error), "The TUI has a fault. Runs go on, and `pbench tui` shows them."]
        self.panic(Text(printable("".join(lines))))


def _hang_up_with_terminal() -> None:
    """Sends the signal that only a controlling terminal sends when it closes. Textual would read from it for ever."""
    while os.isatty(0):
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGHUP)


def _leave_at_once(number: int, _frame: object) -> None:
    """Ends the process when its terminal is lost, after deleting the folders that zips were unpacked into."""
    atexit._run_exitfuncs()
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def open_named(listing: Listing, texts: Sequence[str]) -> Route | None:
    """Lists only the runs that were named, and returns the screen to open on if they are one study, run or episode."""
    named = [listing.workspace.split_episode(text) for text in texts]
    studies, runs = listing.list_only([run for run, _ in named]), listing.runs()
    if len(named) == 1 and named[0][1] is not None:
        run, sequence = listing.workspace.find_episode(texts[0])  # which refuses a name of several runs
        return routes.Episode(run, run.summary(sequence).key, run.in_order())
    for study in studies:
        if {run.run_id for run in runs} == {member.run_id for member in study.runs}:
            return routes.Study(Group(study.title, study, runs))
    if len(runs) == 1 and runs[0].state != "damaged":
        return (routes.Monitor if runs[0].state == "running" else routes.Grid)(listing.open(runs[0]))
    return None
