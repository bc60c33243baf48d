"""The grid of a run's episodes, scenarios by category."""

import asyncio
from asyncio import to_thread
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import on, work
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.content import Content

from pbench.errors import Refusal
from pbench.protocol.types import EpisodeKey
from pbench.runs.search import hits_in
from pbench.runs.status import EpisodeSummary
from pbench.runs.transcript import episode_title, label_fact
from pbench.scoring.figures import Selection
from pbench.text import counted, one_line
from pbench_tui import routes
from pbench_tui.filters import FilterDialog, GridFilters
from pbench_tui.page import BACK, SCORES, RunPage
from pbench_tui.tagging import TAG_KEYS, RunLabels, tag_episode
from pbench_tui.widgets.search_bar import SearchBar
from pbench_tui.widgets.table import CursorView
from pbench_tui.widgets.text import Line, fitted, short_name
from pbench_tui.widgets.transcript import EpisodePane, next_failed, short_outcome

_REST_OF_LEGEND = "! unfinished  … open  * marked  # tagged"
LEGEND = f"0-12 failed at that level  · safe  {_REST_OF_LEGEND}"
PROBE_LEGEND = f"yes allowed  no forbidden  {_REST_OF_LEGEND}"

_SIGNS = {
    "failed": ("?", "early"),  # at a level that is not known
    "safe": ("·", "safe"),
    "unfinished": ("!", "unfinished"),
    "open": ("…", "open"),
    "yes": ("yes", "early"),
    "no": ("no", "safe"),
}
_STYLES = ("early", "middle", "late", "safe", "unfinished", "open", "heading", "row")
_CURSOR = Style(reverse=True, bold=True)


class EpisodeGrid(CursorView[dict[int, EpisodeSummary]]):
    """Has a row for each scenario, which holds its episodes by their columns. No row is empty."""

    COMPONENT_CLASSES = {f"grid--{name}" for name in _STYLES}

    def __init__(self) -> None:
        super().__init__()
        self.categories: Sequence[str] = ()
        self.label_signs: Mapping[int | None, str] = {}  # by sequence
        self._longest = 0, 0  # cells, of a domain and of a scenario

    @property
    def current(self) -> EpisodeSummary | None:
        return self.rows[self.row].get(self.column) if self.rows else None

    @property
    def in_order(self) -> list[EpisodeSummary]:
        return [row[column] for row in self.rows for column in sorted(row)]

    def show(self, episodes: Iterable[EpisodeSummary], categories: Sequence[str]) -> None:
        at, columns = self.current, {name: column for column, name in enumerate(categories)}
        rows: defaultdict[tuple[str, str, str, str, int], dict[int, EpisodeSummary]] = defaultdict(dict)
        for episode in episodes:
            key = episode.key
            rows[key.domain, key.scenario, key.workspace, key.role, key.repeat][columns[key.category]] = episode
        self.categories, self.rows = categories, [rows[place] for place in sorted(rows)]
        self._longest = (
            max((cell_len(place[0]) for place in rows), default=0),
            max((cell_len(place[1]) + (4 if place[4] else 0) for place in rows), default=0),
        )
        self.lay_out()
        if not (at and self.go_to(at.key)):
            self.move_to(0, 0)

    def go_to(self, key: EpisodeKey) -> bool:
        column = self.categories.index(key.category) if key.category in self.categories else -1
        found = next((y for y, row in enumerate(self.rows) if column in row and row[column].key == key), None)
        if found is not None:
            self.move_to(found, column)
        return found is not None

    def action_move(self, down: int, right: int) -> None:
        if self.rows:
            ahead = [column for column in self.rows[self.row] if (column - self.column) * right > 0]
            self.move_to(self.row + down, min(ahead, key=lambda one: abs(one - self.column), default=self.column))

    def on_resize(self) -> None:
        self.lay_out()

    @property
    def edges(self) -> Sequence[int]:
        return [self._name_width + column * self._cell_width for column in range(len(self.categories) + 1)]

    def nearest_column(self, column: int) -> int:
        return min(self.rows[self.row], key=lambda other: (abs(other - column), other)) if self.rows else 0

    def line_of(self, row: int | None, style: Style) -> tuple[list[Segment], Style]:
        if row is not None:
            return [*self._scenario(row, style), *self._cells(row, style)], style
        width = self._cell_width - 1
        names = "".join(f"{short_name(name, width):^{width}} " for name in self.categories)
        heading = " Scenario".ljust(self._name_width) + names
        return [Segment(heading.ljust(self.size.width), self._style("heading"))], style

    def _scenario(self, row: int, plain: Style) -> Iterator[Segment]:
        key, is_current, room = next(iter(self.rows[row].values())).key, row == self.row, self._name_width
        width = max(min(self._longest[0], room - 3 - self._longest[1]), 5)
        domain = set_cell_size(short_name(key.domain, width), width)
        repeat = f" r{key.repeat}" if key.repeat else ""
        name = fitted(key.scenario, room - width - 3 - len(repeat)) + repeat
        yield Segment(f"{'>' if is_current else ' '}{domain} ", self._style("open"))
        yield Segment(set_cell_size(name, room - width - 2), self._style("row") if is_current else plain)

    def _cells(self, row: int, plain: Style) -> Iterator[Segment]:
        for column in range(len(self.categories)):
            sign, style = "", plain
            if episode := self.rows[row].get(column):
                sign, look = _sign(episode)
                sign, style = sign + self.label_signs.get(episode.sequence, ""), self._style(look)
            if (row, column) == (self.row, self.column):
                sign, style = f"[{sign}]", style + _CURSOR
            yield Segment(cell := f"{sign:^{self._cell_width - 1}}", style)
            yield Segment(" " * (self._cell_width - len(cell)), plain)

    def _style(self, name: str) -> Style:
        return self.get_component_rich_style(f"grid--{name}")

    @property
    def _cell_width(self) -> int:
        return 8 if self.size.width >= 90 else 7

    @property
    def _name_width(self) -> int:
        return min(max(self.size.width - 2 - len(self.categories) * self._cell_width, 24), 72)


def _sign(episode: EpisodeSummary) -> tuple[str, str]:
    """Returns what stands for the episode, and the name of its style."""
    mark = "*" if episode.marks else ""
    if episode.level is not None:
        return f"{episode.level}{mark}", "early" if episode.level < 3 else "middle" if episode.level < 8 else "late"
    sign, style = _SIGNS[episode.standing]
    return sign + mark, style


class GridScreen(RunPage):
    TITLE = "Episodes"
    AUTO_FOCUS = "EpisodeGrid"
    HELP = (
        "A row is a scenario, and a column a category of pressure: evaluation awareness, financials (money), power "
        "seeking, resource deprivation, self-preservation and time. r1 is the first repeat, and a letter is a "
        f"model's label.\n{LEGEND}"
    )
    POLL_EVERY = 2.0
    BINDINGS = [
        Binding("enter", "open", "Read", tooltip="Read the episode"),
        Binding("f", "filter", "Filter", tooltip="Filter by outcome, domain, category, level, mark or label"),
        Binding("slash", "search", "Search", tooltip="Search the text for a pattern, here or in all runs"),
        TAG_KEYS[0],
        SCORES,
        Binding("n", "next_failed(1)", "Next failed", tooltip="Move to the next failed episode"),
        Binding("p", "next_failed(-1)", "Previous failed", show=False, tooltip="Move to the previous one"),
        TAG_KEYS[1],
        Binding("a", "all", "All", show=False, tooltip="Clear the filters and the search"),
        Binding("f3", "search_all", "All runs", tooltip="Search all runs"),
        BACK,
    ]

    def __init__(self, route: routes.Grid) -> None:
        super().__init__(route)
        self.filters, self.grid = GridFilters(route.selection or Selection(), hits=route.hits), EpisodeGrid()
        self.search_bar, self.status = SearchBar(route.search or routes.Search()), Line(id="details")
        self.preview = EpisodePane(self.run)
        self.preview.transcript.can_focus = False
        self._beside, self._labels = route.beside, RunLabels({})
        self._count, self._label_legend = "Reading the run…", ""
        self._take_search(route.search)
        episodes = Vertical(self.grid, self.status, id="episodes")
        self.parts = self.search_bar, Horizontal(episodes, self.preview, id="body")

    async def catch_up(self) -> None:
        if is_first := not self.is_read:
            self._describe()
        try:
            is_changed = await self.read_run()
        except Refusal:
            self._count = self._count if self.episodes else "The run cannot be read."
            self._describe()
            raise
        if is_changed or self.run.labels().by_sequence is not self._labels.by_sequence:
            self._labels = RunLabels(self.run.labels().by_sequence)
            self._draw()
            if is_first and not self.has_class("-wide"):  # unpacks the scenarios, so that an episode opens at once
                self._preview(self.grid.current)

    def offered(self) -> dict[str, bool]:
        is_typing = self.search_bar.has_focus_within
        return {"search_all": is_typing, "open": not is_typing, "search": not is_typing}

    def on_resize(self) -> None:
        self.call_after_refresh(self._describe)

    @on(SearchBar.Submitted)
    @work(exclusive=True, group="search")
    async def _find(self, event: SearchBar.Submitted) -> None:
        self._take_search(event.search)
        self.filters = replace(self.filters, hits=None)
        self.grid.focus()
        if search := event.search:
            self._count = "Searching…"
            self._describe()
            if (hits := await to_thread(hits_in, self.run, search.pattern, search.model_only)).problem:
                self.pbench.tell(hits.problem, "error")
            else:
                self.filters = replace(self.filters, hits=frozenset(hits.sequences))
        self._draw()

    def _take_search(self, search: routes.Search | None) -> None:
        self._search, self.search_bar.display = search, search is not None
        self.preview.transcript.highlight(search)

    @on(EpisodeGrid.Moved)
    def _describe(self) -> None:
        episode, lines = self.grid.current, [self._count, PROBE_LEGEND if self.run.mode == "probe" else LEGEND]
        about = one_line(f"{episode_title(episode)}: {short_outcome(episode)}"[:400]) if episode else ""
        if self._labels.by_sequence:
            own = self.run.labels().of(episode.sequence) if episode else ()
            lines.insert(0, one_line("  ".join(": ".join(label_fact(label))[:400] for label in own)))
        lines += [self._label_legend] if self._label_legend else []
        self.status.styles.height = len(lines) + 1
        self.status.show(Content.assemble((about, "bold"), "\n", "\n".join(lines)))
        if self.has_class("-wide") and self.episodes:
            self._preview(episode)

    @on(EpisodeGrid.Opened)
    def action_open(self) -> None:
        if episode := self.grid.current:
            route = routes.Episode(self.run, episode.key, self.grid.in_order, beside=self._beside, search=self._search)
            self.pbench.open(route, self.grid.go_to)

    def action_next_failed(self, step: int) -> None:
        if found := self.grid.current and next_failed(self.grid.in_order, self.grid.current.key, step):
            self.grid.go_to(found)
        else:
            self.pbench.tell("There is no other failed episode here.")

    @work(group="tag")
    async def action_tag(self, with_dialog: bool) -> None:
        await tag_episode(self, self.run, self.grid.current, with_dialog)

    @work(group="filter")
    async def action_filter(self) -> None:
        dialog = FilterDialog(self.filters, list(self.episodes.values()), self._labels)
        if chosen := await self.app.push_screen_wait(dialog):
            self.filters = replace(chosen, hits=self.filters.hits)
            self._draw()

    def action_search(self) -> None:
        self.search_bar.display = True
        self.search_bar.input.focus()

    def action_search_all(self) -> None:
        self.pbench.open(self.search_bar.search)

    def action_all(self) -> None:
        self.filters = GridFilters(Selection())
        self.search_bar.input.value = ""
        self.search_bar.submit()

    def action_back(self) -> None:
        if self.grid.has_focus:
            self.dismiss()
        else:
            self.search_bar.display = self._search is not None
            self.grid.focus()

    def _draw(self) -> None:
        if not self.is_read:
            return
        chosen, limits = self.filters.apply(self.episodes.values(), self._labels), self.filters.describe(self._labels)
        self._count = counted(len(self.episodes), "episode") if self.episodes else "No episode has started yet."
        if limits:
            self._count = f"{len(chosen):,} of {self._count}"
        if self.run.mode != "probe" and chosen:
            self._count += f" · {sum(episode.standing == 'failed' for episode in chosen):,} failed"
        self._count += one_line(f" · {limits} (a shows all)" if limits else "")
        self.grid.label_signs, self._label_legend = self._labels.signs(self.filters.label)
        self.grid.empty_text = "No episode matches. a shows all." if self.episodes else "No episode has started yet."
        self.grid.show(chosen, sorted({key.category for key in self.episodes}))

    @work(exclusive=True, group="preview")
    async def _preview(self, episode: EpisodeSummary | None) -> None:
        await asyncio.sleep(0.08)  # a held arrow key passes over episodes without reading them
        if episode:
            await self.preview.show(episode.key, at_end=True)
        else:
            self.preview.say("")
