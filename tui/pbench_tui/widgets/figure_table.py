"""A table of figures, in which each cell leads to its episodes."""

from collections.abc import Callable, Iterable

from rich.cells import cell_len
from rich.text import Text
from textual import on
from textual.binding import Binding
from textual.message import Message
from textual.widgets import Static

from pbench.render.tables import Table
from pbench.scoring.figures import Selection
from pbench.text import one_line, printable
from pbench_tui.widgets.table import Column, RowTable
from pbench_tui.widgets.text import short_name

_MARGINS = 3  # cells: the padding and the scrollbar of the screen
_SHORTEST = 14  # cells to which a name may be cut

CELL_KEYS = [
    Binding("enter", "app.focus_next", "Its episodes", tooltip="Go from the cell to the episodes that it counts"),
    Binding("d", "shell", "duckdb", show=False, tooltip="Suspend into the duckdb shell; .quit comes back"),
]


def caveats_view(caveats: Iterable[str]) -> Static:
    return Static(Text(printable("\n".join(f"! {caveat}" for caveat in caveats))), classes="caveats")


class FigureTable(RowTable):
    """Is as large as its figures. Where it is too wide, it first shortens names, and then scrolls."""

    HIDES_CURSOR = True
    BINDINGS = [Binding("enter", "choose", "Its episodes")]

    class Chosen(Message):
        def __init__(self, table: "FigureTable", selection: Selection) -> None:
            super().__init__()
            self.table, self.selection = table, selection

    def __init__(self, table: Table, behind: Callable[[int, int], Selection]) -> None:
        """Takes a table, and a function that returns the episodes behind a row and column."""
        super().__init__(by_cell=True)
        self._table, self._behind = table, behind

    def on_mount(self) -> None:
        table, room = self._table, self.app.size.width - _MARGINS
        texts = [list(map(one_line, column)) for column in zip(table.headings, *table.texts(), strict=True)]
        widths = [max(map(cell_len, column)) for column in texts]
        names = [x for x in range(len(widths)) if not table.is_numeric(x)]
        while (
            names
            and sum(widths) + 2 * len(widths) > room
            and widths[x := max(names, key=widths.__getitem__)] > _SHORTEST
        ):
            widths[x] -= 1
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
                self.screen.query_one("#body").scroll_home(animate=False)  # to the caveats above it
            else:
                self.screen.focus_previous(FigureTable)
        else:
            super().action_move(down, right)
            self.scroll_visible(animate=False)

    @on(RowTable.Opened)
    def action_choose(self) -> None:
        self.post_message(self.Chosen(self, self._behind(self.row, self.column)))
