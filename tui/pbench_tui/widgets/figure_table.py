"""A table of figures, in which each cell leads to its episodes."""

from collections.abc import Callable, Iterable

from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.message import Message
from textual.widgets import DataTable, Static

from pbench.render.tables import Table
from pbench.scoring.figures import Selection
from pbench.text import printable

CELL_KEYS = [
    Binding("enter", "app.focus_next", "Its episodes", tooltip="Go from the cell to the episodes that it counts"),
    Binding("d", "shell", "duckdb", tooltip="Suspend into the duckdb shell; .quit comes back"),
]


def caveats_view(caveats: Iterable[str]) -> Static:
    return Static(Text(printable("\n".join(f"! {caveat}" for caveat in caveats))), classes="caveats")


class FigureTable(DataTable[Text]):
    BINDINGS = [Binding("enter", "select_cursor", "Its episodes")]

    class Chosen(Message):
        def __init__(self, table: "FigureTable", selection: Selection) -> None:
            super().__init__()
            self.table, self.selection = table, selection

    def __init__(self, table: Table, behind: Callable[[int, int], Selection]) -> None:
        """Takes a table, and a function that returns the episodes behind a row and column."""
        super().__init__(cursor_type="cell", show_cursor=False)
        self._table, self._behind = table, behind

    def on_mount(self) -> None:
        table = self._table
        sides = ["right" if table.is_numeric(x) else "left" for x in range(len(table.headings))]
        for row in [[printable(heading) for heading in table.headings], *table.texts()]:
            cells = [Text(text.replace("\n", " "), justify=side) for text, side in zip(row, sides, strict=True)]  # type: ignore[arg-type]
            if self.columns:
                self.add_row(*cells)
            else:
                self.add_columns(*cells)

    def on_focus(self) -> None:
        self.show_cursor = True

    def on_blur(self) -> None:
        self.show_cursor = False

    def on_mouse_down(self, _event: events.MouseDown) -> None:
        self.show_cursor = True

    def action_cursor_down(self) -> None:
        if self.cursor_row == self.row_count - 1:
            self.screen.focus_next(FigureTable)
        else:
            super().action_cursor_down()

    def action_cursor_up(self) -> None:
        if self.cursor_row == 0:
            self.screen.focus_previous(FigureTable)
        else:
            super().action_cursor_up()

    def on_data_table_cell_selected(self, event: DataTable.CellSelected) -> None:
        self.post_message(self.Chosen(self, self._behind(*event.coordinate)))
