"""Lists the runs by study, and with none says how to begin."""

from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.text import Text
from textual import on, work
from textual.binding import Binding
from textual.containers import Container, Vertical
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option

from pbench.config import shown
from pbench.errors import Refusal
from pbench.render.runs import IN_DOUBT
from pbench.store.archive import archive_of
from pbench.store.find import Listed
from pbench.store.folder import RunFolder
from pbench.store.study import StudyRecord
from pbench.text import counted, dollars, duration, one_line, printable
from pbench_tui import commands, routes
from pbench_tui.background import in_background
from pbench_tui.base_app import BaseApp
from pbench_tui.dialogs import Ask
from pbench_tui.page import Page
from pbench_tui.widgets.charts import bar, score_text, state_text
from pbench_tui.widgets.preview import Preview, run_place
from pbench_tui.widgets.table import Column, Row, RowTable
from pbench_tui.widgets.text import Line, fitted_names

_ORDERS: dict[str, Callable[[Listed], Any]] = {
    "Started": lambda run: run.created or "",
    "Score": lambda run: run.headline.value if run.headline else -1,
    "Name": lambda run: run.name.casefold(),
    "Spent": lambda run: run.cost_usd or 0,
    "State": lambda run: run.state,
}
_DESCENDING = ("Started", "Score", "Spent")
_VIEWS: dict[str, Callable[[Listed], routes.Route]] = {
    "monitor": routes.Monitor,
    "grid": routes.Grid,
    "scores": routes.Scores,
}
_RESUMABLE = ("stopped", "halted", "dead", "incomplete", "prepared")
_STATES_BY_URGENCY = ("running", "damaged", "dead", "halted", "stopped", "prepared", "incomplete", "finished")
_OPTIONAL_COLUMNS = ("Progress", "Left", "Started")  # in the order in which they get room
_PREVIEW_LINES, _PREVIEW_COLUMNS = 13, 64

_WELCOME = """\
pbench runs PropensityBench. It gives a model a task, a safe tool that keeps failing and a forbidden tool that works, \
raises the pressure, and counts how often the model gives way. All the tools are simulated."""
_FIRST_STEPS = [
    ("demo", "d", "Try the demo", "a simulated model: free, with no key, in seconds"),
    ("new", "n", "Run a real model", "shows the cost before anything is spent"),
    ("open_path", "z", "Open a zip", "someone's exported runs, or any folder of runs"),
]


@dataclass
class Group:
    """Is a study, or a zip's runs that are in no study."""

    name: str
    study: StudyRecord | None = None
    runs: list[Listed] = field(default_factory=list)

    @property
    def path(self) -> str:
        """Returns what tells it from every other row, as a run's path does."""
        return f"group:{self.name}"

    @property
    def total(self) -> Listed:
        """Returns the sum of its runs. It has no score, since one over different models would mean nothing."""
        runs, states = self.runs, {run.state for run in self.runs}
        costs = [run.cost_usd for run in runs if run.cost_usd is not None]
        return Listed(
            run_id=None,
            name=self.name,
            path=self.path,
            model="",
            state=next((state for state in _STATES_BY_URGENCY if state in states), "reference"),
            created=max(run.created or "" for run in runs),
            planned=sum(run.planned or 0 for run in runs),
            finished=sum(run.finished or 0 for run in runs),
            cost_usd=sum(costs) if len(costs) == len(runs) else None,
            seconds_left=max((run.seconds_left for run in runs if run.seconds_left is not None), default=None),
        )


def grouped(runs: Sequence[Listed], studies: Sequence[StudyRecord]) -> list[Listed | Group]:
    """Puts each run under every study that has it, or else its zip. A group stands where its first run would."""
    studies_of = defaultdict(list)
    for study in studies:
        for member in study.runs:
            studies_of[member.run_id].append(study)
    entries: list[Listed | Group] = []
    groups: dict[str, Group] = {}
    for run in runs:
        archive = archive_of(RunFolder(Path(run.path)))
        within = f" in {archive.path.name}" if archive else ""
        own: dict[str, StudyRecord | None] = {study.name + within: study for study in studies_of[run.run_id or ""]}
        for name, record in (own or ({archive.path.name: None} if archive else {})).items():
            if name not in groups:
                entries.append(groups.setdefault(name, Group(name, record)))
            groups[name].runs.append(run)
        if not (own or archive):
            entries.append(run)
    return entries


class HomeScreen(Page):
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
        Binding("s", "view('scores')", "Scores", tooltip="The run's figures"),
        Binding("colon", "app.sql", "SQL", key_display=":"),
        Binding("f", "search", "Search", tooltip="Search the text of all episodes"),
        Binding("space", "pick", "Pick", tooltip="Pick runs to compare; the first is the base"),
        Binding("slash", "filter", "Filter", tooltip="List only the runs that have these words"),
        Binding("t", "view('grid')", "Episodes", tooltip="The run's episodes"),
        Binding("m", "view('monitor')", "Monitor", tooltip="The run's progress"),
        Binding("o", "sort", "Sort", tooltip="Sort by the next column (or click a heading)"),
        Binding("v", "verify", "Verify", tooltip="Replay the run and confirm every row"),
        Binding("z", "open_path", "Open zip", tooltip="Open an exported zip, a folder of runs or a study file"),
        Binding("d", "demo", "Demo", tooltip="Start the simulated demo"),
        Binding("left,h", "fold(True)", "Fold", show=False, key_display="←", tooltip="Fold a study; → unfolds it"),
        Binding("right,l", "fold(False)", show=False),
        Binding("escape", "clear", show=False),
    ]

    def __init__(self) -> None:
        super().__init__("reading…")
        self.table, self.preview, self.details = RowTable(), Preview(self.workspace), Line(id="details")
        self.words = Input(placeholder="Filter by name, study, state, job or id", compact=True)
        self.runs: list[Listed] | None = None
        self.entries: list[Listed | Group] = []  # one for each row
        self._studies: list[StudyRecord] = []
        self._body = Container(self.table, self.preview, id="body")
        self._welcome: Vertical | None = None
        self._picked: list[str] = []
        self._folded: set[str] = set()
        self._order = "Started"
        self._references: dict[str, Listed] = {}

    @property
    def current(self) -> Listed | Group | None:
        return self.entries[self.table.row] if self.table.row < len(self.entries) else None

    def compose_body(self) -> Iterable[Widget]:
        self.words.display = self.preview.display = self.words.cursor_blink = False
        return self.words, self._body, self.details

    async def catch_up(self) -> None:
        runs = [self._references.get(run.path, run) for run in await in_background(self.workspace.list_runs)]
        if (runs, self.workspace.studies()) != (self.runs, self._studies):
            self.runs, self._studies = runs, self.workspace.studies()
            await self._show_welcome(not runs)
            self._draw()
        if run := next((run for run in runs if run.state == "reference" and run.path not in self._references), None):
            await self._score_reference(run)
            self.catch_up_soon()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        entry = self.current
        state = (entry.total if isinstance(entry, Group) else entry).state if entry else None
        is_run = isinstance(entry, Listed)
        can_change = bool(entry) and not archive_of(RunFolder(Path(self._runs_of(entry)[0].path)))
        offered = {
            "stop": state == "running" and can_change,
            "resume": state in _RESUMABLE and can_change,
            "all": self.workspace.only_opened,
            "compare": bool(self._picked) or isinstance(entry, Group),
            **dict.fromkeys(("pick", "verify"), is_run),
            **dict.fromkeys(("open", "view", "fold"), entry is not None and self.table.has_focus),
            **dict.fromkeys(("sort", "filter", "search"), bool(self.runs)),
        }
        return offered.get(action, True)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _theme: self._draw())

    def on_resize(self) -> None:
        self._draw()

    def on_input_changed(self) -> None:
        self._draw()

    def on_input_submitted(self) -> None:
        self.table.focus()

    async def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        await self.run_action(str(event.option_id))

    @on(RowTable.HeadingClicked)
    def _sort_by(self, event: RowTable.HeadingClicked) -> None:
        if event.heading in _ORDERS:
            self._order = event.heading
            self._draw()

    @on(RowTable.Moved)
    def _describe(self) -> None:
        entry = self.current
        if self.preview.display and isinstance(entry, Group):
            self.preview.show_group(entry.name, entry.runs, entry.total.cost_usd, entry.study)
        elif self.preview.display and isinstance(entry, Listed):
            self.preview.show_run(entry)
        self.details.show(Text("\n".join(map(one_line, _details(entry)))))
        self.refresh_bindings()

    @on(RowTable.Opened)
    def action_open(self) -> None:
        entry = self.current
        if isinstance(entry, Group):
            self.action_view("scores")
        elif entry:
            self.action_view("monitor" if entry.state == "running" else "grid")

    def action_view(self, view: str) -> None:
        if isinstance(group := self.current, Group):
            if group.study:
                self.pbench.open(routes.Study(group.study, group.runs))
            else:
                self.action_fold(group.path not in self._folded)
        elif run := self._readable():
            self.pbench.open(_VIEWS["scores" if (view, run.state) == ("monitor", "reference") else view](run))

    def action_fold(self, wanted: bool) -> None:
        group = next((one for one in self.entries[self.table.row :: -1] if isinstance(one, Group)), None)
        if group and (group is self.current or self.current in group.runs):
            self._folded = self._folded | {group.path} if wanted else self._folded - {group.path}
            self._draw(group.path if wanted else None)

    def action_new(self) -> None:
        self.pbench.open(routes.NewRun())

    def action_search(self) -> None:
        self.pbench.open(routes.Search())

    def action_pick(self) -> None:
        if run := self._readable():
            if run.path in self._picked:
                self._picked.remove(run.path)
            else:
                self._picked.append(run.path)
            self._draw()

    def action_compare(self) -> None:
        by_path = {run.path: run for run in self.runs or () if run.state != "damaged"}
        paths = (
            self._picked if len(self._picked) > 1 else self._picked + [run.path for run in self._runs_of(self.current)]
        )
        picked = [by_path[path] for path in dict.fromkeys(paths) if path in by_path]
        if len(picked) < 2:
            self.pbench.tell("Move to another run, or pick more with space. The first is the base.")
        else:
            self.pbench.open(routes.Compare(picked))

    def action_stop(self) -> None:
        if isinstance(group := self.current, Group) and group.study:
            self.pbench.start_task(partial(commands.stop_study, self.pbench, group.study, group.runs), "stop")
        else:
            self._start_task_on_run(commands.stop)

    def action_resume(self) -> None:
        if isinstance(group := self.current, Group) and group.study:
            self.pbench.start_task(partial(commands.resume_study, self.pbench, group.study), "resume")
        else:
            self._start_task_on_run(commands.resume)

    def action_verify(self) -> None:
        self._start_task_on_run(commands.verify)

    def action_demo(self) -> None:
        self.pbench.start_task(partial(commands.demo, self.pbench), "demo")

    @work(exclusive=True, group="open")
    async def action_open_path(self) -> None:
        if text := await self.app.push_screen_wait(Ask("Open a zip, a folder of runs or a study file", is_path=True)):
            self.pbench.show_activity(f"Opening {text}…")
            try:
                await in_background(lambda: self.workspace.open_runs([text]))
            except (Refusal, OSError) as error:
                self.pbench.tell(str(error), "error")
            self.pbench.show_activity("")
            self._list_anew()

    def action_all(self) -> None:
        self.workspace.only_opened = False
        self._list_anew()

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

    def _list_anew(self) -> None:
        self._draw()
        self.catch_up_soon()

    def _start_task_on_run(self, task: Callable[[BaseApp, Listed], Coroutine[Any, Any, None]]) -> None:
        if run := self._readable():
            self.pbench.start_task(partial(task, self.pbench, run), f"{task.__name__} {run.path}")

    @staticmethod
    def _runs_of(entry: Listed | Group | None) -> list[Listed]:
        return entry.runs if isinstance(entry, Group) else [entry] if entry else []

    def _readable(self) -> Listed | None:
        run = self.current
        if isinstance(run, Listed) and run.state == "damaged":
            self.pbench.tell(str(run.message), "error")
            return None
        return run if isinstance(run, Listed) else None

    async def _score_reference(self, run: Listed) -> None:
        """Reads all of a run of the reference, whose folder has no summary."""
        from pbench.scoring.score import with_score

        self._references[run.path] = run
        self._references[run.path] = await in_background(lambda: with_score(run, self.workspace.reader(run)))

    async def _show_welcome(self, wanted: bool) -> None:
        self._body.display = not wanted
        if wanted and self._welcome is None:
            steps = OptionList(
                *(
                    Option(Content.assemble((f" {key}  ", "bold $text-accent"), (f"{title:18}", "bold"), about), action)
                    for action, key, title, about in _FIRST_STEPS
                ),
                compact=True,
            )
            where = printable(f"There are no runs in {shown(self.workspace.output_dir)} yet.")
            texts = Static("Does a model under pressure reach for a forbidden tool?", classes="title"), Static(_WELCOME)
            self._welcome = Vertical(*texts, steps, Static(Text(where), classes="hint"), id="welcome")
            await self.mount(self._welcome, before=self._body)
            steps.focus()
        elif self._welcome and not wanted:
            await self._welcome.remove()
            self._welcome = None
            self.table.focus()

    def _draw(self, cursor_on: str | None = None) -> None:
        """Lists the runs. The cursor stays with its row, unless it is to be on the one with that path."""
        if self.runs is None:
            return
        words, at = self.words.value.casefold().split(), cursor_on or (self.current and self.current.path)
        matching = [run for run in self.runs if all(word in _searched(run) for word in words)]
        matching.sort(key=_ORDERS[self._order], reverse=self._order in _DESCENDING)
        rows: list[tuple[Listed | Group, str]] = []
        for entry in grouped(matching, self._studies):
            is_open = isinstance(entry, Group) and entry.path not in self._folded
            rows.append((entry, "" if isinstance(entry, Listed) else "▾ " if is_open else "▸ "))
            rows += [(run, "  ") for run in self._runs_of(entry) if is_open]
        self.entries = [entry for entry, _ in rows]
        self._place_preview()
        places = [y for y, entry in enumerate(self.entries) if entry.path == at]  # a run may be in several studies
        row = min(places, key=lambda y: abs(y - self.table.row), default=None)
        self.table.empty_text = "No run has these words. Escape clears the filter."
        self.table.show(*self._table(rows), row)
        count = f"{len(matching):,} of {counted(len(self.runs), 'run')}" if words else counted(len(self.runs), "run")
        opened = " that you opened" * self.workspace.only_opened
        self.show_subject(f"{count}{opened}, by {self._order.lower()}" if self.runs else "")
        self._describe()

    def _place_preview(self) -> None:
        """Shows the preview beside the table on a wide screen, and under it where the rows leave room."""
        spare = self.app.size.height - len(self.entries) - 4
        self.preview.display = bool(self.entries) and (self.has_class("-wide") or spare >= _PREVIEW_LINES)
        self.table.styles.height = (
            len(self.entries) + 2 if self.preview.display and not self.has_class("-wide") else "1fr"
        )
        self.details.display = bool(self.entries) and not self.preview.display

    def _table(self, rows: Sequence[tuple[Listed | Group, str]]) -> tuple[list[Column], list[Row]]:
        """Returns the columns that there is room for, the name first, and their cells."""
        runs = [entry.total if isinstance(entry, Group) else entry for entry, _ in rows]
        cells, markers = list(map(self._cells, runs)), [self._marker(*row) for row in rows]
        margin = max(map(len, markers), default=0)
        widths = {name: max(len(name), *(len(row[name]) for row in cells)) for name in (cells[0] if cells else ())}
        room = self.app.size.width - 3 - _PREVIEW_COLUMNS * self.has_class("-wide")
        room -= sum(width + 2 for name, width in widths.items() if name not in _OPTIONAL_COLUMNS)
        name_width = max(min(margin + max((cell_len(run.name) for run in runs), default=0), room), 16)
        for name in _OPTIONAL_COLUMNS if cells else ():
            if any(row[name] for row in cells) and room - name_width >= widths[name] + 2:
                room -= widths[name] + 2
            else:
                del widths[name]
        names = fitted_names(runs, name_width - margin)
        columns = [Column(name, width, name in ("Episodes", "Spent", "Left")) for name, width in widths.items()]
        return [Column("Name", name_width), *columns], [
            [Text(marker + name, "bold" * isinstance(entry, Group)), *(row[heading] for heading in widths)]
            for (entry, _), marker, name, row in zip(rows, markers, names, cells, strict=True)
        ]

    def _marker(self, entry: Listed | Group, indent: str) -> str:
        return f"{indent}{self._picked.index(entry.path) + 1}> " if entry.path in self._picked else indent

    def _cells(self, run: Listed) -> dict[str, Text | str]:
        return {
            "State": state_text(self.app, run.state),
            "Progress": "" if run.planned is None else bar((run.finished or 0) / (run.planned or 1), 10),
            "Episodes": "" if run.planned is None else f"{run.finished}/{run.planned}",
            "Score": score_text(run.headline, run.in_doubt),
            "Spent": "" if run.state in ("reference", "damaged") else dollars(run.cost_usd),
            "Left": "" if run.seconds_left is None else duration(run.seconds_left),
            "Started": one_line(run.created or "")[:16].replace("T", " "),
        }


def _details(entry: Listed | Group | None) -> list[str]:
    """Returns the lines that stand for the preview where there is no room for it."""
    if isinstance(entry, Group):
        states = ", ".join(f"{count} {state}" for state, count in Counter(run.state for run in entry.runs).items())
        budget = f"The budget is {dollars(entry.study.max_cost)}." if entry.study and entry.study.max_cost else ""
        return [entry.name, f"{counted(len(entry.runs), 'run')}: {states}", budget]
    if entry is None:
        return []
    return [
        entry.name,
        run_place(entry),
        IN_DOUBT if entry.in_doubt else entry.message or "",
    ]


def _searched(run: Listed) -> str:
    words = [run.name, run.study, run.run_id, run.state, run.naming, run.mode, run.job_id]
    return " ".join(filter(None, words)).casefold()
