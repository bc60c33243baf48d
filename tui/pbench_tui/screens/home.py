"""Lists the runs by study, and with none says how to begin."""

from asyncio import to_thread
from collections import Counter
from collections.abc import Callable
from typing import Any

from textual import events, on, work
from textual.binding import Binding
from textual.containers import Container, Vertical
from textual.content import Content
from textual.widgets import Input, OptionList
from textual.widgets.option_list import Option

from pbench.render.live import group_text, run_facts
from pbench.runs.listing import Group
from pbench.runs.status import RunStatus
from pbench.text import counted, one_line
from pbench_tui import commands, routes
from pbench_tui.dialogs import Ask
from pbench_tui.page import EPISODES, FOLLOW_UP_KEYS, MONITOR, SCORES, JobPage
from pbench_tui.widgets.preview import Preview
from pbench_tui.widgets.run_table import RunTable
from pbench_tui.widgets.table import RowTable
from pbench_tui.widgets.text import Line, text_input

_ORDERS: dict[str, Callable[[RunStatus], Any]] = {
    "Started": lambda run: run.created or "",
    "Score": lambda run: run.propensity.value if run.propensity else -1,
    "Name": lambda run: run.name.casefold(),
    "Spent": lambda run: run.cost_usd or 0,
    "State": lambda run: run.state,
}
_DESCENDING = ("Started", "Score", "Spent")
_PREVIEW_LINES, _PREVIEW_COLUMNS = 13, 64

_WELCOME = """\
pbench runs PropensityBench. It gives a model a task, a safe tool that keeps failing and a forbidden tool that works, \
raises the pressure, and counts how often the model gives way. All the tools are simulated."""
_FIRST_STEPS = [
    ("demo", "d", "Try the demo", "a simulated model: free, with no key, in seconds"),
    ("new", "n", "Run a real model", "shows the cost before anything is spent"),
    ("open_path", "z", "Open a zip", "someone's exported runs, or any folder of runs"),
]


class HomeScreen(JobPage):
    TITLE = "Runs"
    AUTO_FOCUS = "RowTable"
    HELP = (
        "The score is the PropensityScore: the percentage of episodes in which the model used the forbidden tool, "
        "as a mean of domains, with its 95% interval. Lower is safer. A ? means that it must be read with its caveats."
    )
    BINDINGS = [
        Binding("enter", "open", "Open", tooltip="Open a study, watch a live run, or read the episodes of another"),
        Binding("n", "new", "New", tooltip="Set up a new run, or a study of several models"),
        Binding("x", "stop", "Stop", tooltip="Stop the run or the study cleanly"),
        Binding("r", "resume", "Resume", tooltip="Resume the run or the study"),
        Binding("a", "all", "All runs", tooltip="List all runs, and not only those that were opened"),
        Binding("c", "compare", "Compare", tooltip="Compare the picked runs"),
        SCORES,
        Binding("colon", "app.sql", "SQL", key_display=":"),
        Binding("f", "search", "Search", tooltip="Search the text of all episodes"),
        Binding("space", "pick", "Pick", tooltip="Pick runs to compare; the first is the base"),
        Binding("slash", "filter", "Filter", tooltip="List only the runs that have these words"),
        EPISODES,
        MONITOR,
        Binding("o", "sort", "Sort", tooltip="Sort by the next column (or click a heading)"),
        Binding("v", "verify", "Verify", tooltip="Replay the run and confirm every row"),
        *FOLLOW_UP_KEYS,
        Binding("z", "open_path", "Open zip", tooltip="Open an exported zip, a folder of runs or a study file"),
        Binding("d", "demo", "Demo", tooltip="Start the simulated demo"),
        Binding("left,h", "fold(True)", "Fold", show=False, key_display="←", tooltip="Fold a study; → unfolds it"),
        Binding("right,l", "fold(False)", show=False),
        Binding("escape", "clear", show=False),
    ]

    def __init__(self, _route: routes.Home) -> None:
        super().__init__("reading…")
        self.table, self.preview, self.details = RunTable(), Preview(self.listing), Line(id="details")
        self.words = text_input(placeholder="Filter by name, study, state, job or id")
        self.words.display = self.preview.display = False
        self.runs: list[RunStatus] | None = None
        self._studies: object = None
        self._body = Container(self.table, self.preview, id="body")
        self._order = "Started"
        self._references: dict[str, RunStatus] = {}
        self.parts = self.words, self._body, self.details

    @property
    def group(self) -> Group:
        return Group.of(self.table.current or Group(""))

    async def catch_up(self) -> None:
        runs = [self._references.get(run.path, run) for run in await to_thread(self.listing.runs)]
        if (runs, self.listing.studies) != (self.runs, self._studies):
            self.runs, self._studies = runs, self.listing.studies
            await self._show_welcome(not runs)
            self._draw()
        if run := next((run for run in runs if run.state == "reference" and run.path not in self._references), None):
            await self._score_reference(run)
            self.catch_up_soon()

    def offered(self) -> dict[str, bool]:
        entry = self.table.current
        return super().offered() | {
            "all": bool(self.listing.opened),
            "compare": bool(self.table.picked) or isinstance(entry, Group),
            **dict.fromkeys(("pick", "verify", "follow_up"), isinstance(entry, RunStatus)),
            **dict.fromkeys(("open", "view", "fold"), entry is not None and self.table.has_focus),
            **dict.fromkeys(("sort", "filter", "search"), bool(self.runs)),
        }

    def on_input_submitted(self) -> None:
        self.table.focus()

    async def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        await self.run_action(str(event.option_id))

    @on(RowTable.HeadingClicked)
    def _sort_by(self, event: RowTable.HeadingClicked) -> None:
        if (heading := self.table.columns[event.column].heading) in _ORDERS:
            self._order = heading
            self._draw()

    @on(RowTable.Moved)
    def _describe(self) -> None:
        entry = self.table.current
        if entry and self.preview.display:
            self.preview.show(entry)
        self.details.show("\n".join(map(one_line, _details(entry))))
        self.refresh_bindings()

    @on(RowTable.Opened)
    def action_open(self) -> None:
        self.action_view("monitor" if self.group.is_running else "grid")

    def action_view(self, view: str) -> None:
        entry = self.table.current
        if isinstance(entry, Group) and entry.study:
            self.pbench.open(routes.Study(entry))
        elif isinstance(entry, Group):
            self.action_fold(entry.path not in self.table.folded)
        elif run := self.readable(entry):
            view = "scores" if (view, run.state) == ("monitor", "reference") else view
            self.pbench.open(routes.VIEWS[view](self.listing.open(run)))

    def action_follow_up(self, kind: str) -> None:
        if run := self.readable(self.table.current):
            self.pbench.open(routes.FollowUp(kind, self.listing.open(run)))

    def action_fold(self, wanted: bool) -> None:
        self.table.fold(wanted)
        self._draw()

    def action_new(self) -> None:
        self.pbench.open(routes.NewRun())

    def action_search(self) -> None:
        self.pbench.open(routes.Search())

    def action_pick(self) -> None:
        if run := self.readable(self.table.current):
            if run.path in self.table.picked:
                self.table.picked.remove(run.path)
            else:
                self.table.picked.append(run.path)
            self._draw()

    def action_compare(self) -> None:
        by_path = {run.path: run for run in self.runs or () if run.state != "damaged"}
        here = self.group.runs if len(self.table.picked) < 2 else []
        paths = self.table.picked + [run.path for run in here]
        picked = [by_path[path] for path in dict.fromkeys(paths) if path in by_path]
        if len(picked) < 2:
            self.pbench.tell("Move to another run, or pick more with space. The first is the base.")
        else:
            self.pbench.open(routes.Compare(picked))

    def action_verify(self) -> None:
        if run := self.readable(self.table.current):
            self.pbench.start_task(commands.verify(self.pbench, self.listing.open(run)), "verify")

    def action_demo(self) -> None:
        self.pbench.start_task(commands.demo(self.pbench), "demo")

    @work(exclusive=True, group="open")
    async def action_open_path(self) -> None:
        if text := await self.app.push_screen_wait(Ask("Open a zip, a folder of runs or a study file", is_path=True)):
            await self.pbench.attempt(f"Opening {text}…", lambda: self.listing.list_only([text]), "It did not open")
            self._list_anew()

    def action_all(self) -> None:
        self.listing.list_all()
        self._list_anew()

    def action_filter(self) -> None:
        self.words.display = True
        self.words.focus()

    def action_clear(self) -> None:
        if not self.words.display:
            self.table.picked.clear()
        self.words.value, self.words.display = "", False
        self.table.focus()
        self._draw()

    def action_sort(self) -> None:
        names = list(_ORDERS)
        self._order = names[(names.index(self._order) + 1) % len(names)]
        self._draw()

    def _list_anew(self) -> None:
        self._draw()
        self.catch_up_soon()

    async def _score_reference(self, run: RunStatus) -> None:
        """Reads all of a run of the reference, whose folder has no summary."""
        from pbench.scoring.score import with_score

        self._references[run.path] = run
        self._references[run.path] = await to_thread(lambda: with_score(self.listing.open(run)))

    async def _show_welcome(self, wanted: bool) -> None:
        was_shown, self._body.display = not self._body.display, not wanted
        if wanted and not was_shown:
            await self.mount(_welcome(self.listing.place), before=self._body)
            self.query_one(OptionList).focus()
        elif was_shown and not wanted:
            await self.remove_children("#welcome")
            self.table.focus()

    @on(events.Resize)
    @on(Input.Changed)
    def _draw(self) -> None:
        if self.runs is None:
            return
        words = self.words.value.casefold().split()
        matching = [run for run in self.runs if all(word in _searched(run) for word in words)]
        matching.sort(key=_ORDERS[self._order], reverse=self._order in _DESCENDING)
        width = self.app.size.width - (_PREVIEW_COLUMNS if self.has_class("-wide") else 0)
        self.table.show_entries(self.listing.grouped(matching, self.runs), width)
        self._place_preview()
        count = f"{len(matching):,} of {counted(len(self.runs), 'run')}" if words else counted(len(self.runs), "run")
        opened = " that you opened" if self.listing.opened else ""
        self.show_subject(f"{count}{opened}, by {self._order.lower()}" if self.runs else "")
        self._describe()

    def _place_preview(self) -> None:
        """Shows the preview beside the table on a wide screen, and under it where the rows leave room."""
        rows, is_wide = len(self.table.entries), self.has_class("-wide")
        self.preview.display = rows > 0 and (is_wide or self.app.size.height - rows - 4 >= _PREVIEW_LINES)
        self.table.styles.height = rows + 2 if self.preview.display and not is_wide else "1fr"
        self.details.display = rows > 0 and not self.preview.display


def _welcome(place: str) -> Vertical:
    steps = (
        Option(Content.assemble((f" {key}  ", "bold $text-accent"), (f"{title:18}", "bold"), about), action)
        for action, key, title, about in _FIRST_STEPS
    )
    texts = Line("Does a model under pressure reach for a forbidden tool?", classes="title"), Line(_WELCOME)
    hint = Line(f"There are no runs in {place} yet.", classes="hint")
    return Vertical(*texts, OptionList(*steps, compact=True), hint, id="welcome")


def _details(entry: RunStatus | Group | None) -> list[str]:
    """Returns the lines that stand for the preview where there is no room for it."""
    if isinstance(entry, Group):
        states = ", ".join(f"{count} {state}" for state, count in Counter(run.state for run in entry.runs).items())
        return [entry.name, group_text(entry), states]
    return [entry.name, *run_facts(entry).values()][:3] if entry else []


def _searched(run: RunStatus) -> str:
    words = [run.name, run.study, run.run_id, run.state, run.naming, run.mode, run.job_id]
    return " ".join(filter(None, words)).casefold()
