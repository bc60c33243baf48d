"""The SQL pane: an editor, the tables and their columns, and results that lead to their episodes."""

import time
from asyncio import to_thread
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from threading import Event
from typing import TypeVar

from rich.cells import cell_len
from rich.style import Style
from rich.syntax import Syntax
from rich.text import Span, Text
from textual import events, on, work
from textual.binding import Binding
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.reactive import var
from textual.widgets import TextArea, Tree

from pbench.errors import Refusal
from pbench.sql_console import FirstRows, SqlConsole
from pbench.text import counted, one_line, printable
from pbench_tui import routes
from pbench_tui.dialogs import Ask, Choose, Confirm, Message
from pbench_tui.page import BACK, Page
from pbench_tui.widgets.table import Column, RowTable
from pbench_tui.widgets.text import Line, facts_table, plain

_T = TypeVar("_T")
_WIDEST_COLUMN = 40  # cells; the last column may take the rest of the screen
_PROBLEMS_SHOWN = 3
_ROWS_MEASURED = 200
_WELCOME = """Write a query, and press Ctrl-R, or end it with ; and press Enter.

F2 has examples, such as a leaderboard, the worst categories and your tags.
A row that has a run_id and a sequence opens its episode."""


class Editor(TextArea):
    """Edits SQL. Enter after a closing semicolon runs it, as in a shell."""

    def __init__(self, text: str) -> None:
        super().__init__(text, placeholder="FROM scores;", compact=True, highlight_cursor_line=False)
        self.cursor_blink = False  # or an idle screen would keep sending

    def get_line(self, line_index: int) -> Text:
        line = super().get_line(line_index)
        line.spans = list(_highlights(line.plain[:500], self.app.current_theme.dark))
        return line

    def set_query(self, sql: str) -> None:
        """Replaces the text in a way that Ctrl-Z undoes."""
        self.replace(printable(sql), (0, 0), self.document.end)
        self.move_cursor(self.document.end)
        self.focus()

    async def on_key(self, event: events.Key) -> None:
        if event.key == "enter" and self.cursor_at_end_of_text and self.text.rstrip().endswith(";"):
            event.prevent_default().stop()
            await self.screen.run_action("run")


@lru_cache(maxsize=512)
def _highlights(line: str, is_dark: bool) -> list[Span]:
    """Returns the colours of a line of SQL, without the background that their theme would bring."""
    text = Syntax("", "sql", theme="github-dark" if is_dark else "xcode").highlight(line)
    return [span._replace(style=Style(color=span.style.color)) for span in text.spans if isinstance(span.style, Style)]


class Catalog(Tree[str]):
    """Lists the tables and their columns. A node's data is what it means."""

    BINDINGS = [Binding("right", "unfold(True)", show=False), Binding("left", "unfold(False)", show=False)]

    def __init__(self, console: SqlConsole) -> None:
        super().__init__("")
        self.show_root, self.guide_depth, self.auto_expand = False, 2, False
        for table, about, meanings in console.tables():
            node = self.root.add(Text(table), about)
            for column, meaning in meanings.items():
                node.add_leaf(Text(column), meaning)

    def on_focus(self) -> None:
        self.cursor_line = max(self.cursor_line, 0)

    def action_unfold(self, wanted: bool) -> None:
        if node := self.cursor_node:
            table = node if node.children or node.parent is None else node.parent
            if wanted:
                table.expand()
            else:
                self.move_cursor(table.collapse())


class SqlScreen(Page):
    TITLE = "SQL"
    AUTO_FOCUS = "Editor"
    HELP = (
        "Queries are DuckDB's, over every run as it is now. Tab moves between the editor, the tables and the results. "
        "In the tables, → lists the columns and Enter writes the name."
    )
    BINDINGS = [
        Binding("ctrl+r,ctrl+j,ctrl+enter,f5", "run", "Run", tooltip="Run the query, or the part that is selected"),
        Binding("escape", "cancel", "Cancel", tooltip="Cancel the query"),
        Binding("enter", "open", "Open", tooltip="Read the row's episode, or else all of the row"),
        Binding("v", "view", "View row", show=False, tooltip="Read all of the row"),
        Binding("f2", "examples", "Examples", tooltip="Take one of the manual's queries"),
        Binding("f3", "history", "History", tooltip="Take a query that you ran before"),
        Binding("ctrl+s", "save", "CSV", tooltip="Save all rows of the result as CSV"),
        Binding("f4", "shell", "duckdb", show=False, tooltip="Suspend into the duckdb shell; .quit comes back"),
        Binding("f1", "app.help", "Help"),
        BACK,
    ]

    progress = var("", init=False, bindings=True)  # of the query or the saving that is under way, if any is

    def __init__(self, _route: routes.Sql) -> None:
        super().__init__()
        self.show_subject(f"over {self.listing.indexed}")
        self.console = SqlConsole(self.listing)
        self.editor, self.catalog = Editor(self.pbench.sql), Catalog(self.console)
        self.editor.border_title, self.catalog.border_title = "Query", "Tables"
        self.table, self.notice, self.status = RowTable(by_cell=True), Line(_WELCOME), Line(id="status")
        self.table.display = False
        self.result: FirstRows | None = None
        self._notice_box = VerticalScroll(self.notice, id="notice")
        self._summary = ""  # of the last query
        self.parts = Horizontal(self.editor, self.catalog, id="editing"), self.table, self._notice_box, self.status

    def offered(self) -> dict[str, bool]:
        return {
            "cancel": bool(self.progress),
            "back": not self.progress,
            "open": self.table.has_focus,
            "view": self.table.has_focus,
            "save": self.result is not None and not self.progress,
        }

    def watch_progress(self) -> None:
        self._describe()

    def on_text_area_changed(self) -> None:
        self.pbench.sql = self.editor.text

    def on_tree_node_selected(self, event: Tree.NodeSelected[str]) -> None:
        name = str(event.node.label)
        self.editor.insert(f"FROM {name};" if event.node.children and not self.editor.text.strip() else name)
        self.editor.focus()

    @on(Tree.NodeHighlighted)
    @on(RowTable.Moved)
    @on(events.DescendantFocus)
    def _describe(self) -> None:
        lines = [self.progress or self._summary]
        if self.catalog.has_focus and self.catalog.cursor_node:
            lines = [str(self.catalog.cursor_node.data)]
        elif self.result and self.result.rows and self.table.display:
            y, x = self.table.row, self.table.column
            lines.append(one_line(f"Row {y + 1:,}, {self.result.columns[x]}: {self.table.rows[y][x]}"[:400]))
        self.status.set_class(len(lines) == 1, "-wraps")
        self.status.show("\n".join(lines))

    def action_run(self) -> None:
        if not (sql := (self.editor.selected_text or self.editor.text).strip()):
            self.pbench.tell("Write a query first, or take an example with F2.")
        elif not self.pbench.waits_for_saving():
            self._run_query(sql)

    @work(exclusive=True, group="query")
    async def _run_query(self, sql: str) -> None:
        self.progress = "Running… Escape cancels. The first query of a new run has to read all of it."
        began = time.monotonic()
        try:
            result = await _cancellable(partial(self.console.fetch, sql))
        except Refusal as refusal:
            self.result, self._summary = None, "The query failed."
            self._show_notice(plain(str(refusal), "$text-error"))
        else:
            self._show_result(result, time.monotonic() - began)
        self.progress = ""

    def action_cancel(self) -> None:
        self.workers.cancel_node(self)
        self._summary, self.progress = "Cancelled.", ""

    @work(exclusive=True, group="choice")
    async def action_examples(self) -> None:
        examples = self.console.examples
        choice = await self.app.push_screen_wait(Choose("Example queries", [one.title for one in examples]))
        if choice is not None:
            self.editor.set_query(examples[choice].sql)
            self.action_run()

    @work(exclusive=True, group="choice")
    async def action_history(self) -> None:
        earlier = self.console.history()
        if not earlier:
            self.pbench.tell("No query has been run here yet.")
            return
        choice = await self.app.push_screen_wait(Choose("History", [" ".join(sql.split()) for sql in earlier]))
        if choice is not None:
            self.editor.set_query(earlier[choice])

    @on(RowTable.Opened)
    @work(exclusive=True, group="open")
    async def action_open(self) -> None:
        places = self.result.episodes() if self.result else []
        if not places or (place := places[self.table.row]) is None:
            self.action_view()
        elif route := await self.pbench.attempt("", partial(self._route_to, *place, places), "It did not open"):
            self.pbench.open(route)

    def action_view(self) -> None:
        if self.result and self.result.rows:
            fields = zip(self.result.columns, self.result.rows[self.table.row], strict=True)
            facts = [(one_line(name), "NULL" if cell is None else _shortened(str(cell))) for name, cell in fields]
            self.app.push_screen(Message(f"Row {self.table.row + 1:,}", facts_table(facts)))

    @work(exclusive=True, group="choice")
    async def action_save(self) -> None:
        result = self.result
        name = await self.app.push_screen_wait(Ask("Save the result as CSV", "result.csv", is_path=True))
        if not (name and result):
            return
        exists = await to_thread(self.console.would_replace, name)
        if not exists or await self.app.push_screen_wait(Confirm("Replace this file?", name, "Replace")):
            self._save(result, name)

    @work(group="save")
    async def _save(self, result: FirstRows, name: str) -> None:
        def show(rows: int) -> None:
            if self.progress.startswith("Saving"):  # or it was cancelled meanwhile
                self.progress = f"Saving: {counted(rows, 'row')} so far… Escape cancels."

        self.progress, on_rows = "Saving… Escape cancels.", partial(self.app.call_from_thread, show)
        try:
            rows = await _cancellable(partial(self.console.save, result, name, on_rows))
            self.pbench.tell(f"Saved {counted(rows, 'row')} as {name}")
        except Refusal as refusal:
            self.pbench.tell(str(refusal), "error")
        self.progress = ""

    def _show_result(self, result: FirstRows, seconds: float) -> None:
        self.result = result if result.columns else None
        summary = f"{counted(len(result.rows), 'row')} in {seconds:.1f} s"
        summary = summary if result.is_whole else f"The first {summary}; Ctrl-S saves all"
        if result.rows:
            self.table.display, self._notice_box.display = True, False
            self.table.show(self._columns(result), result.texts)
            self.table.move_to(0, 0)
            self.table.focus()
            summary += ". Enter opens a row's episode" if any(result.episodes()) else ""
        else:
            has_runs = self.listing.index.has_output
            self._show_notice(Content("No rows." if has_runs else "No rows, since there are no runs yet."))
        if result.problems:
            others = len(result.problems) - _PROBLEMS_SHOWN
            more = f"\nAnd {others:,} more, which `pbench sql` prints with this query." if others > 0 else ""
            self.pbench.tell("\n".join(result.problems[:_PROBLEMS_SHOWN]) + more, "warning")
            summary += f". {counted(len(result.problems), 'warning')}"
        self._summary = f"{summary}."

    def _columns(self, result: FirstRows) -> list[Column]:
        found: list[Column] = []
        for x, name in enumerate(result.columns):
            is_numeric = not any(isinstance(row[x], str) for row in result.rows[:_ROWS_MEASURED])
            texts = [row[x] for row in (result.texts if is_numeric else result.texts[:_ROWS_MEASURED])]
            width = max(map(len if is_numeric else cell_len, texts))
            room = self.size.width - sum(column.width + 2 for column in found) - 3
            most = max(room, _WIDEST_COLUMN) if x == len(result.columns) - 1 else _WIDEST_COLUMN
            found.append(Column(name, min(max(width, cell_len(name)), most), is_numeric))
        return found

    def _show_notice(self, notice: Content) -> None:
        self.notice.show(notice)
        if self.table.has_focus:
            self.editor.focus()
        self.table.display, self._notice_box.display = False, True

    def _route_to(self, run_id: str, sequence: int, places: Iterable[tuple[str, int] | None]) -> routes.Episode:
        """Returns the way to an episode, among the others of its run that the result has."""
        listed = next((run for run in self.listing.runs() if run.run_id == run_id), None)
        run = self.listing.open(listed) if listed else self.listing.index.find(run_id)
        run.refresh()
        episodes = {(run_id, one.sequence): one for one in run.episodes().values()}
        among = [episodes[place] for place in dict.fromkeys(places) if place in episodes]
        return routes.Episode(run, run.summary(sequence).key, among)


async def _cancellable(work: Callable[[Event], _T]) -> _T:
    """Runs the work in a thread, and sets its event if the wait for it is cancelled."""
    cancelled = Event()
    try:
        return await to_thread(work, cancelled)
    finally:
        cancelled.set()


def _shortened(text: str, most: int = 20_000) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text):,} characters in all)"
