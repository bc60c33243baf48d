"""A run's episodes, as a grid."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from rich.text import Text
from textual import on, work
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.widget import Widget
from textual.widgets import Input, Select

from pbench.errors import Refusal
from pbench.protocol.types import EpisodeKey
from pbench.render.transcript import episode_title
from pbench.scoring.figures import Selection
from pbench.store.find import Listed
from pbench.store.reader import EpisodeSummary
from pbench.text import counted, printable
from pbench_tui.background import in_background
from pbench_tui.screens.base import BACK, RunPage, run_title
from pbench_tui.screens.episode import EpisodeScreen, next_failed
from pbench_tui.widgets.episode_pane import EpisodePane
from pbench_tui.widgets.filters import Filters
from pbench_tui.widgets.grid import LEGEND, PROBE_LEGEND, EpisodeGrid
from pbench_tui.widgets.line import Line


class TrajectoriesScreen(RunPage):
    TITLE = "Trajectories"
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

    def __init__(self, run: Listed, selection: Selection | None = None, beside: Listed | None = None) -> None:
        """With `beside`, each episode opens next to that run's."""
        super().__init__(run)
        self.filters, self.grid, self.status = Filters(selection or Selection()), EpisodeGrid(), Line(id="details")
        self.search = Input(placeholder="Search the text, and press Enter", compact=True)
        self.preview = EpisodePane(self.reader, run_title(run))
        self._beside = beside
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
        if self.reader.briefs is not self._drawn:
            first, self._drawn = self._drawn is None, self.reader.briefs
            self.filters.offer(self._drawn.values())
            self._draw()
            if first and self._drawn:  # unpacks the scenarios now, so that the first episode opens at once
                await in_background(lambda: self.reader.steps(next(iter(self.reader.briefs))))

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
        brief = self.grid.current
        about = printable(f"{episode_title(brief)}: {brief.verdict}").partition("\n")[0] if brief else ""
        legend = PROBE_LEGEND if self.run.mode == "probe" else LEGEND
        self.status.show(Text.assemble((about, "bold"), f"\n{self._count}\n{legend}"))
        if self.has_class("-wide") and self._drawn is not None:
            self._preview(brief)

    @on(EpisodeGrid.Opened)
    def action_open(self) -> None:
        if brief := self.grid.current:
            sought = self.preview.transcript.sought
            screen = EpisodeScreen(self.run, brief.key, self.grid.in_order, beside=self._beside, sought=sought)
            self.app.push_screen(screen, self._come_back)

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
        chosen = [brief for brief in self._drawn.values() if selection.holds(brief)]
        self._count = counted(len(self._drawn), "episode")
        if selection != Selection():
            self._count = f"{len(chosen):,} of {self._count}; a shows all"
        if self.run.mode != "probe":
            self._count += f" · {sum(brief.standing == 'failed' for brief in chosen):,} failed"
        self.grid.show(chosen, sorted({key.category for key in self._drawn}))

    @work(exclusive=True, group="preview")
    async def _preview(self, brief: EpisodeSummary | None) -> None:
        await asyncio.sleep(0.08)  # a held arrow key passes over episodes without reading them
        transcript = self.preview.transcript
        if brief is None:
            self.preview.say("No episode matches.")
        elif await self.preview.show(brief.key) and not transcript.go_to_hit():
            transcript.go_to_end()
