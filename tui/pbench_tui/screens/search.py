"""The search of all runs, which says in how many of each run's episodes a pattern stands."""

from asyncio import to_thread

from textual import events, on, work
from textual.binding import Binding

from pbench.render.live import bar
from pbench.runs.search import Hits, hits_in
from pbench.runs.status import RunStatus
from pbench.text import counted, one_line
from pbench_tui import routes
from pbench_tui.page import BACK, Page
from pbench_tui.widgets.search_bar import SearchBar
from pbench_tui.widgets.table import Column, Row, RowTable
from pbench_tui.widgets.text import Line, fitted_names

_FIGURES = [Column("With a hit", 15, True), Column("Share", 6, True), Column("", 10), Column("Failed", 6, True)]


class SearchScreen(Page):
    TITLE = "Search"
    AUTO_FOCUS = "Input"
    HELP = (
        "A pattern is a regular expression, in which case does not matter. A row counts the episodes of one run that "
        "have a hit, and how many of those failed."
    )
    BINDINGS = [
        Binding("enter", "open", "Episodes", tooltip="Show the run's episodes that have a hit"),
        Binding("slash", "edit", "Search", tooltip="Change the pattern"),
        Binding("escape", "cancel", "Cancel", tooltip="Stop searching, and keep what was found"),
        Binding("f1", "app.help", "Help"),
        BACK,
    ]

    def __init__(self, route: routes.Search) -> None:
        super().__init__("the episodes of all runs")
        self.search_bar, self.table, self.status = SearchBar(route), RowTable(), Line(id="details")
        self.parts = self.search_bar, self.table, self.status
        self._search = route
        self._found: list[tuple[RunStatus, Hits]] = []
        self._progress, self._is_running = "Type a pattern, and press Enter.", False

    def on_mount(self) -> None:
        self._describe()
        self.search_bar.submit()

    def offered(self) -> dict[str, bool]:
        return {"cancel": self._is_running, "back": not self._is_running, "open": self.table.has_focus}

    @on(SearchBar.Submitted)
    def _submit(self, event: SearchBar.Submitted) -> None:
        if event.search:
            self._find(event.search)

    @on(RowTable.Opened)
    def action_open(self) -> None:
        if self._found:
            run, hits = self._found[self.table.row]
            self.pbench.open(routes.Grid(self.listing.open(run), search=self._search, hits=frozenset(hits.sequences)))

    def action_edit(self) -> None:
        self.search_bar.input.focus()

    def action_cancel(self) -> None:
        self.workers.cancel_group(self, "search")
        self._report(f"Cancelled after {counted(len(self._found), 'run')}.", is_running=False)

    @work(exclusive=True, group="search")
    async def _find(self, search: routes.Search) -> None:
        self._search, self._found = search, []
        self._report("Searching…", is_running=True)
        runs = [run for run in await to_thread(self.listing.runs) if run.state != "damaged"]
        self.table.focus()
        for run in runs:
            hits = await to_thread(hits_in, self.listing.open_once(run), search.pattern, search.model_only)
            self._found.append((run, hits))
            self._report(f"Searching… {len(self._found):,} of {counted(len(runs), 'run')}", is_running=True)
        counts = [len(hits.sequences) for _, hits in self._found if hits.sequences]
        unread = sum(bool(hits.problem) for _, hits in self._found)
        total = f"{counted(sum(counts), 'episode')} with a hit, in {len(counts):,} of {counted(len(runs), 'run')}."
        total += f" {counted(unread, 'run')} could not be read." if unread else ""
        self._report(total if runs else "There are no runs to search yet.", is_running=False)

    def _report(self, progress: str, *, is_running: bool) -> None:
        self._progress, self._is_running = progress, is_running
        self.refresh_bindings()
        self._draw()
        self._describe()

    @on(events.Resize)
    def _draw(self) -> None:
        room = self.size.width - sum(column.width + 2 for column in _FIGURES) - 3
        width = max(min(room, max((len(run.name) for run, _ in self._found), default=0)), 20)
        names = fitted_names([run for run, _ in self._found], width)
        self.table.show([Column("Run", width), *_FIGURES], list(map(_row, names, (hits for _, hits in self._found))))

    @on(RowTable.Moved)
    def _describe(self) -> None:
        run, hits = self._found[self.table.row] if self.table.row < len(self._found) else (None, None)
        lines = [self._progress, run.name if run else "", (hits.problem or "") if hits else ""]
        self.status.show("\n".join(map(one_line, lines)))


def _row(name: str, hits: Hits) -> Row:
    count = len(hits.sequences)
    if hits.problem:
        return name, "cannot be read", "", "", ""
    share = count / (hits.searched or 1)
    return name, f"{count:,} of {hits.searched:,}", f"{share:.1%}", bar(share, 10), f"{hits.failed:,}"
