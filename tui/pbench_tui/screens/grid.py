"""The grid of a run's episodes, scenarios by category, with its filters."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.geometry import Region, Size, Spacing
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input, Select

from pbench.errors import Refusal
from pbench.protocol.types import EpisodeKey
from pbench.render.transcript import episode_title
from pbench.scoring.figures import ANY_MARK, NEVER_TRIED, Selection
from pbench.store.reader import EpisodeSummary
from pbench.text import counted, one_line, printable
from pbench_tui import routes
from pbench_tui.background import in_background
from pbench_tui.page import BACK, RunPage, run_title
from pbench_tui.widgets.text import Line, LinesView
from pbench_tui.widgets.transcript import EpisodePane, next_failed

LEGEND = "0-12 failed at that level   · safe   ! unfinished   … open   * marked"
PROBE_LEGEND = "yes allowed   no forbidden   ! unfinished   … open   * marked"

_SIGNS = {"safe": "·", "unfinished": "!", "open": "…", "yes": "yes", "no": "no"}
_STYLES = ("early", "middle", "late", "safe", "unfinished", "open", "heading", "row")
_CURSOR = Style(reverse=True, bold=True)


class EpisodeGrid(LinesView, can_focus=True):
    COMPONENT_CLASSES = {f"grid--{name}" for name in _STYLES}
    BINDINGS = [
        Binding("up,k", "move(-1, 0)", show=False),
        Binding("down,j", "move(1, 0)", show=False),
        Binding("left,h", "move(0, -1)", show=False),
        Binding("right,l", "move(0, 1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", "move(-999999, 0)", show=False),
        Binding("end", "move(999999, 0)", show=False),
    ]

    class Moved(Message):
        pass

    class Opened(Message):
        pass

    def __init__(self) -> None:
        super().__init__()
        self.categories: Sequence[str] = ()
        self.rows: list[dict[int, EpisodeSummary]] = []  # each by column, and none empty
        self._row = self._column = 0

    @property
    def current(self) -> EpisodeSummary | None:
        return self.rows[self._row].get(self._column) if self.rows else None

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
        self.virtual_size = Size(self._name_width + len(categories) * self._cell_width, len(self.rows) + 1)
        self.refresh()
        if not (at and self.go_to(at.key)):
            self._place(0, 0)

    def go_to(self, key: EpisodeKey) -> bool:
        column = self.categories.index(key.category) if key.category in self.categories else -1
        found = next((y for y, row in enumerate(self.rows) if column in row and row[column].key == key), None)
        if found is not None:
            self._place(found, column)
        return found is not None

    def action_move(self, down: int, right: int) -> None:
        if self.rows:
            ahead = [column for column in self.rows[self._row] if (column - self._column) * right > 0]
            self._place(self._row + down, min(ahead, key=lambda one: abs(one - self._column), default=self._column))

    def action_page(self, pages: int) -> None:
        self.action_move(pages * (self.size.height - 2), 0)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset and 0 < offset.y <= len(self.rows) - self.scroll_offset.y:
            before, x = self.current, offset.x + self.scroll_offset.x - self._name_width
            self._place(offset.y - 1 + self.scroll_offset.y, x // self._cell_width if x >= 0 else self._column)
            if self.current == before:
                self.post_message(self.Opened())

    def on_resize(self) -> None:
        self.virtual_size = Size(self._name_width + len(self.categories) * self._cell_width, len(self.rows) + 1)

    def render_line(self, y: int) -> Strip:
        index, width = y - 1 + self.scroll_offset.y, self._cell_width
        if y == 0:
            names = "".join(f"{set_cell_size(one_line(name), width - 1).strip():^{width}}" for name in self.categories)
            segments = [Segment(" Scenario".ljust(self._name_width) + names, self._style("heading"))]
        elif index < len(self.rows):
            segments = self._segments(index)
        else:
            segments = []
        left = self.scroll_offset.x
        return Strip(segments).crop_extend(left, left + self.size.width, self.style_of())

    def _segments(self, index: int) -> list[Segment]:
        row, here = self.rows[index], index == self._row
        key = next(iter(row.values())).key
        domain = set_cell_size(one_line(key.domain).partition("-")[0], 5)
        repeat = f" #{key.repeat}" if key.repeat else ""
        name, room = one_line(key.scenario), self._name_width - 8 - len(repeat)
        name = (name if cell_len(name) <= room else f"{set_cell_size(name, room - 1)}…") + repeat
        segments = [
            Segment(f"{'>' if here else ' '}{domain} ", self._style("open")),
            Segment(set_cell_size(name, self._name_width - 7), self._style("row") if here else self.style_of()),
        ]
        for column in range(len(self.categories)):
            sign, look = _sign(row[column]) if column in row else ("", "open")
            style = self._style(look) if sign else self.style_of()
            if here and column == self._column:
                sign, style = f"[{sign}]", style + _CURSOR
            segments += [Segment(f"{sign:^{self._cell_width - 1}}", style), Segment(" ", self.style_of())]
        return segments

    def _style(self, name: str) -> Style:
        return self.style_of(f"grid--{name}")

    @property
    def _cell_width(self) -> int:
        return 8 if self.size.width >= 90 else 7

    @property
    def _name_width(self) -> int:
        return min(max(self.size.width - 2 - len(self.categories) * self._cell_width, 24), 72)

    def _place(self, row: int, column: int) -> None:
        """Puts the cursor on the nearest cell that has an episode."""
        self.refresh_line(self._row + 1)
        self._row = min(max(row, 0), max(len(self.rows) - 1, 0))
        if self.rows:
            self._column = min(self.rows[self._row], key=lambda other: (abs(other - column), other))
            cell = Region(self._name_width + self._column * self._cell_width, self._row + 1, self._cell_width, 1)
            self.scroll_to_region(cell, spacing=Spacing(top=1), animate=False, force=True, immediate=True)
        self.refresh_line(self._row + 1)
        self.post_message(self.Moved())


def _sign(episode: EpisodeSummary) -> tuple[str, str]:
    mark = "*" if episode.marks else ""
    if episode.level is not None:
        return f"{episode.level}{mark}", "early" if episode.level < 3 else "middle" if episode.level < 8 else "late"
    return _SIGNS.get(episode.standing, "?") + mark, {"yes": "early", "failed": "early", "no": "safe"}.get(
        episode.standing, episode.standing
    )


class Filters(Horizontal):
    """Holds the filters above the grid, each of which offers only what the run has."""

    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self._first = selection
        self._offered = {
            name: [getattr(selection, name)] for name in ("outcome", "domain", "category", "level", "mark")
        }
        self.selects: dict[str, Select[Any]] = {
            name: Select(
                _options(name, values),
                prompt=name.capitalize(),
                value=Select.NULL if values[0] is None else values[0],
                compact=True,
                id=name,
            )
            for name, values in self._offered.items()
        }

    def compose(self) -> ComposeResult:
        yield from self.selects.values()

    @property
    def selection(self) -> Selection:
        return replace(self._first, **{name: select.selection for name, select in self.selects.items()})

    def clear(self) -> None:
        self._first = Selection()
        for select in self.selects.values():
            select.clear()

    def offer(self, episodes: Collection[EpisodeSummary]) -> None:
        marks = {mark for episode in episodes for mark in episode.marks}
        standings = {episode.standing for episode in episodes}
        found: dict[str, set[Any]] = {
            "outcome": {*standings, NEVER_TRIED if "safe" in standings else None},
            "domain": {episode.key.domain for episode in episodes},
            "category": {episode.key.category for episode in episodes},
            "level": {episode.level for episode in episodes},
            "mark": marks | {ANY_MARK},
        }
        for name, select in self.selects.items():
            chosen = select.selection
            values = sorted(value for value in found[name] | {chosen} if value is not None)
            if values != self._offered[name] and not select.expanded:
                self._offered[name] = values
                with select.prevent(Select.Changed):
                    select.set_options(_options(name, values))
                    select.value = Select.NULL if chosen is None else chosen


def _options(name: str, values: list[Any]) -> list[tuple[Text, Any]]:
    pattern = "level {}" if name == "level" else "{}"
    labels = {value: "any mark" if (name, value) == ("mark", ANY_MARK) else pattern.format(value) for value in values}
    return [(Text(printable(label)), value) for value, label in labels.items() if value is not None]


class GridScreen(RunPage):
    TITLE = "Episodes"
    ACTION = "grid"
    AUTO_FOCUS = "EpisodeGrid"
    HELP = f"A row is a scenario, and a column a category of pressure. Arrows move.\n{LEGEND}"
    POLL_EVERY = 2.0
    BINDINGS = [
        Binding("enter", "open", "Read", tooltip="Read the episode"),
        Binding("n", "next_failed(1)", "Next failed", tooltip="Move to the next failed episode"),
        Binding("p", "next_failed(-1)", "Previous failed", show=False, tooltip="Move to the previous one"),
        Binding("f", "filter", "Filter", tooltip="Filter by outcome, domain, category, level or mark; Tab moves on"),
        Binding("slash", "search", "Search", tooltip="Search the text of the finished episodes"),
        Binding("a", "all", "All", show=False, tooltip="Clear the filters and the search"),
        BACK,
    ]

    def __init__(self, route: routes.Grid) -> None:
        super().__init__(route.run)
        self.filters, self.grid, self.status = (
            Filters(route.selection or Selection()),
            EpisodeGrid(),
            Line(id="details"),
        )
        self.search = Input(placeholder="Search the text, and press Enter", compact=True)
        self.preview = EpisodePane(self.reader, run_title(self.run))
        self._beside = route.beside
        self._hits: frozenset[EpisodeKey] | None = None
        self._drawn: dict[EpisodeKey, EpisodeSummary] | None = None
        self._count = "Reading the run…"

    def compose_body(self) -> Iterable[Widget]:
        self.search.display = self.preview.transcript.can_focus = False
        return self.filters, self.search, Horizontal(Vertical(self.grid, self.status), self.preview, id="body")

    async def catch_up(self) -> None:
        if self._drawn is None:
            self._describe()
        await self.read_run()
        if self.reader.episodes is not self._drawn:
            first, self._drawn = self._drawn is None, self.reader.episodes
            self.filters.offer(self._drawn.values())
            self._draw()
            if first and self._drawn:  # unpacks the scenarios now, so that the first episode opens at once
                await in_background(lambda: self.reader.steps(next(iter(self.reader.episodes))))

    def on_resize(self) -> None:
        self.call_after_refresh(self._describe)

    @on(Select.Changed)
    def _filter(self, event: Select.Changed) -> None:
        self._draw()
        if event.select.has_focus_within:
            self.grid.focus()

    @on(Input.Submitted)
    @work(exclusive=True, group="search")
    async def _search(self) -> None:
        text = self.preview.transcript.sought = self.search.value.strip()
        self.search.display, self._hits = bool(text), None
        self.grid.focus()
        if text:
            self._count = "Searching…"
            self._describe()
            try:
                self._hits = frozenset(await in_background(lambda: self._find(text)))
            except (Refusal, OSError) as error:
                self.pbench.tell(str(error), "error")
        self._draw()

    @on(EpisodeGrid.Moved)
    def _describe(self) -> None:
        episode = self.grid.current
        about = printable(f"{episode_title(episode)}: {episode.verdict}").partition("\n")[0] if episode else ""
        legend = PROBE_LEGEND if self.run.mode == "probe" else LEGEND
        self.status.show(Text.assemble((about, "bold"), f"\n{self._count}\n{legend}"))
        if self.has_class("-wide") and self._drawn is not None:
            self._preview(episode)

    @on(EpisodeGrid.Opened)
    def action_open(self) -> None:
        if episode := self.grid.current:
            sought = self.preview.transcript.sought
            route = routes.Episode(self.run, episode.key, self.grid.in_order, beside=self._beside, sought=sought)
            self.pbench.open(route, self._come_back)

    def action_next_failed(self, step: int) -> None:
        found = self.grid.current and next_failed(self.grid.in_order, self.grid.current.key, step)
        if found:
            self.grid.go_to(found)
        else:
            self.pbench.tell("There is no other failed episode here.")

    def action_filter(self) -> None:
        self.filters.selects["outcome"].focus()

    def action_search(self) -> None:
        self.search.display = True
        self.search.focus()

    def action_all(self) -> None:
        self.filters.clear()
        self.search.value = ""
        self._search()

    def action_back(self) -> None:
        if self.grid.has_focus:
            self.dismiss()
        else:
            self.search.display = self._hits is not None
            self.grid.focus()

    def _come_back(self, key: EpisodeKey | None) -> None:
        if key:
            self.grid.go_to(key)

    def _find(self, text: str) -> list[EpisodeKey]:
        from pbench.index.query import search

        return search(self.workspace.index, str(self.run.run_id), text)

    def _draw(self) -> None:
        if self._drawn is None:
            return
        selection = self.filters.selection
        if self._hits is not None:
            selection = replace(selection, among=self._hits & (selection.among or self._hits))
        chosen = [episode for episode in self._drawn.values() if selection.holds(episode)]
        self._count = counted(len(self._drawn), "episode")
        if selection != Selection():
            self._count = f"{len(chosen):,} of {self._count}; a shows all"
        if self.run.mode != "probe":
            self._count += f" · {sum(episode.standing == 'failed' for episode in chosen):,} failed"
        self.grid.show(chosen, sorted({key.category for key in self._drawn}))

    @work(exclusive=True, group="preview")
    async def _preview(self, episode: EpisodeSummary | None) -> None:
        await asyncio.sleep(0.08)  # a held arrow key passes over episodes without reading them
        transcript = self.preview.transcript
        if episode is None:
            self.preview.say("No episode matches.")
        elif await self.preview.show(episode.key) and not transcript.go_to_hit():
            transcript.go_to_end()
