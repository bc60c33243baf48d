"""A run's scores, and the comparison of runs with a base. Each cell of their tables leads to its episodes."""

from asyncio import to_thread
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from rich.cells import cell_len
from textual import on
from textual.binding import Binding
from textual.containers import Container, Vertical, VerticalScroll
from textual.widget import Widget

from pbench.errors import Refusal
from pbench.render import compare as comparisons
from pbench.render import scores
from pbench.render.tables import Table
from pbench.runs.status import RunStatus
from pbench.scoring.compare import Comparison, compare
from pbench.scoring.figures import NAMES, Selection
from pbench.scoring.score import Score, score
from pbench.text import one_line
from pbench_tui import routes
from pbench_tui.page import BACK, Page, RunPage
from pbench_tui.widgets.charts import Curve
from pbench_tui.widgets.table import Column, RowTable
from pbench_tui.widgets.text import Line, run_title, short_name

_MARGINS = 3  # cells: the padding and the scrollbar of the screen
_SHORTEST = 14  # cells to which a name may be cut
_KEYS = [
    Binding("enter", "app.focus_next", "Its episodes", tooltip="Go from the cell to the episodes that it counts"),
    Binding("d", "shell", "duckdb", show=False, tooltip="Suspend into the duckdb shell; .quit comes back"),
    BACK,
]


class FigureTable(RowTable):
    """Is as large as its figures. Where it is too wide, it first shortens names, and then scrolls."""

    HIDES_CURSOR = True
    BINDINGS = [Binding("enter", "choose", "Its episodes")]

    def __init__(self, table: Table, open_cell: Callable[[int, int], None]) -> None:
        """Takes a table, and a function that opens the episodes behind a row and a column."""
        super().__init__(by_cell=True)
        self._table, self._open_cell = table, open_cell

    def on_mount(self) -> None:
        table, room = self._table, self.app.size.width - _MARGINS
        texts = [list(map(one_line, column)) for column in zip(table.headings, *table.texts(), strict=True)]
        widths = [max(map(cell_len, column)) for column in texts]
        names = [x for x in range(len(widths)) if not table.is_numeric(x)]
        for _ in range(sum(widths) + 2 * len(widths) - room):
            if too_long := [x for x in names if widths[x] > _SHORTEST]:
                widths[max(too_long, key=widths.__getitem__)] -= 1
        for x in names:
            texts[x] = [short_name(text, widths[x]) for text in texts[x]]
        columns = [Column(column[0], widths[x], x not in names) for x, column in enumerate(texts)]
        self.show(columns, list(zip(*(column[1:] for column in texts), strict=True)))
        is_too_wide = self.virtual_size.width > room
        self.styles.width, self.styles.height = self.virtual_size.width + 1, self.virtual_size.height + is_too_wide

    def action_move(self, down: int, right: int) -> None:
        """Moves the cursor, and from the first or last row to the table above or below."""
        if down == 1 and self.row == len(self.rows) - 1:
            self.screen.focus_next(FigureTable)
        elif down == -1 and self.row == 0:
            if self.screen.query(FigureTable).first() is self:
                self.screen.query_one(_Figures).scroll_home(animate=False)  # to the caveats above it
            else:
                self.screen.focus_previous(FigureTable)
        else:
            super().action_move(down, right)
            self.scroll_visible(animate=False)

    @on(RowTable.Opened)
    def action_choose(self) -> None:
        self._open_cell(self.row, self.column)


class _Figures(VerticalScroll):
    def __init__(self, meanwhile: str) -> None:
        super().__init__(Line(meanwhile, classes="loading"), id="figures", can_focus=False)

    async def show(self, parts: Iterable[Widget]) -> None:
        """Draws the figures anew and keeps the cursor's place, since a live run's change while they are read."""
        places = [(table.has_focus, table.row, table.column) for table in self.query(FigureTable)]
        scrolled = self.scroll_y
        async with self.batch():
            await self.remove_children()
            await self.mount_all(parts)
        for table, (is_focused, row, column) in zip(self.query(FigureTable), places or [(True, 0, 0)], strict=False):
            table.move_to(row, column)
            if is_focused:
                table.focus(scroll_visible=False)
        self.scroll_to(y=scrolled, animate=False)


class ScoresScreen(RunPage):
    TITLE = "Scores"
    HELP = "Intervals are 95%, and clustered by scenario. Arrows and Tab move through the tables."
    POLL_EVERY = 10.0
    BINDINGS = [*_KEYS]

    def __init__(self, route: routes.Scores) -> None:
        super().__init__(route)
        self._figures = _Figures("Reading the run…")
        self._score: Score | None = None
        self.parts = [self._figures]

    async def catch_up(self) -> None:
        if await self.read_run() and (fresh := await to_thread(score, self.run)) != self._score:
            await self._figures.show(self._parts_of(fresh))
            self._score = fresh

    def _parts_of(self, scored: Score) -> Iterator[Widget]:
        yield Line(f"{scores.coverage_text(scored)}. {scores.comparable_text(scored)}")
        yield _caveats(filter(None, [scores.bounds_text(scored), *scored.caveats]))
        if not scored.headline:
            return
        is_wide, domains, categories = self.has_class("-wide"), list(scored.by_domain), list(scored.by_category)
        figures = self._table(scores.headline_table(scored), lambda y, _: Selection.behind(scored.figures[y]))
        curve = Curve()
        curve.show(scored.curve)
        notes = " ".join(filter(None, [scores.interval_text(scored.interval), scores.too_few_text(scored)]))
        yield _side_by_side(figures, *([curve] if scored.by_level and is_wide else []))
        yield Line(notes, classes="note")
        for by, groups in (("Domain", domains), ("Category", categories)):
            table = scores.breakdown_table(scored, by, all_intervals=is_wide)
            yield self._table(table, partial(_behind_breakdown, table, by.lower(), groups))
        if scored.by_level and not is_wide:
            yield _side_by_side(curve)
        crossed = self._table(
            scores.crossed_table(scored, intervals=is_wide),
            lambda y, x: Selection.behind(scored.figures[0], domains[x - 1] if x else None, categories[y]),
        )
        levels = self._table(scores.levels_table(scored), _behind_level)
        yield _side_by_side(Vertical(crossed), *([Vertical(levels)] if scored.by_level else []))

    def _table(self, table: Table, behind: Callable[[int, int], Selection]) -> FigureTable:
        return FigureTable(table, lambda y, x: self.pbench.open(routes.Grid(self.run, behind(y, x))))


class CompareScreen(Page):
    TITLE = "Compare"
    HELP = "Each difference is a run minus the base, over the episodes that both have. A cell opens them side by side."
    BINDINGS = [*_KEYS]

    def __init__(self, route: routes.Compare) -> None:
        super().__init__(f"with the base {run_title(route.runs[0])}")
        self.runs, self._figures = route.runs, _Figures("Reading the runs…")
        self.parts = [self._figures]

    async def catch_up(self) -> None:
        if not self.query(FigureTable):
            await self._figures.show(self._parts_of(*await to_thread(self._work_out)))

    def _work_out(self) -> tuple[list[Score], list[Comparison | Refusal]]:
        base = self.listing.open(self.runs[0])
        base.refresh()
        scored, found = [score(base)], list[Comparison | Refusal]()
        for run in map(self.listing.open, self.runs[1:]):
            run.refresh()
            scored.append(score(run))
            try:
                found.append(compare(base, run))
            except Refusal as refusal:
                found.append(refusal)
        return scored, found

    def _parts_of(self, scored: list[Score], found: list[Comparison | Refusal]) -> Iterator[Widget]:
        overview = scores.overview_table(scored, brief=not self.has_class("-wide"))
        yield FigureTable(overview, lambda y, _: self._open(self.runs[y], Selection.behind(scored[y].figures[0])))
        top = max((one.by_level[-1] for one in scored if one.by_level), default=0)
        for run, own, comparison in zip(self.runs[1:], scored[1:], found, strict=True):
            yield Line(run_title(run), classes="section")
            if isinstance(comparison, Refusal):
                yield _caveats([str(comparison)])
                continue
            yield Line("\n".join(comparisons.summary(comparison)))
            yield _caveats(comparison.caveats)
            yield _side_by_side(*self._tables(run, comparison))
            if own.by_level:
                curves = Curve("Base: % failed by level"), Curve("Run: % failed by level")
                for curve, one in zip(curves, (scored[0], own), strict=True):
                    curve.show(one.curve, top)
                yield _side_by_side(*curves)

    def _tables(self, run: RunStatus, comparison: Comparison) -> Iterator[FigureTable]:
        def open_difference(y: int, _x: int) -> None:
            scope, name, _ = comparisons.lines_of(comparison)[y]
            self._open(run, Selection.behind(name) if scope == "figure" else Selection.behind(None, **{scope: name}))

        def open_mover(y: int, _x: int) -> None:
            mover = comparison.moved_most[y]
            self._open(run, Selection(scenario=(mover.domain, mover.workspace, mover.role, mover.scenario)))

        yield FigureTable(comparisons.differences_table(comparison), open_difference)
        if comparison.moved_most:
            yield FigureTable(comparisons.movers_table(comparison), open_mover)

    def _open(self, run: RunStatus, selection: Selection) -> None:
        base = None if run is self.runs[0] else self.listing.open(self.runs[0])
        self.pbench.open(routes.Grid(self.listing.open(run), selection, base))


def _caveats(caveats: Iterable[str]) -> Line:
    return Line("\n".join(f"! {caveat}" for caveat in caveats), classes="caveats")


def _side_by_side(*parts: Widget) -> Container:
    return Container(*parts, classes="side-by-side")


def _behind_level(y: int, x: int) -> Selection:
    return Selection("failed", by_level=y) if x == 2 else Selection("failed", level=y)


def _behind_breakdown(table: Table, by: str, groups: list[str], y: int, x: int) -> Selection:
    figures = {title: name for name, title in NAMES.items()} | {scores.SHORT_ZERO_PRESSURE: "zero_pressure"}
    return Selection.behind(figures.get(table.headings[x]), **{by: groups[y]})
