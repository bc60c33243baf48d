"""A table with a cursor, for any number of rows. Textual's own measures every cell, which takes seconds for many."""

from collections.abc import Sequence
from itertools import accumulate
from typing import ClassVar, NamedTuple

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.geometry import Region, Size, Spacing
from textual.message import Message
from textual.strip import Strip

from pbench.text import one_line
from pbench_tui.widgets.text import LinesView

Row = Sequence[Text | str]
_GAP = 2  # cells between columns
_FAR = 10**9


class Column(NamedTuple):
    heading: str
    width: int
    is_numeric: bool = False


class RowTable(LinesView, can_focus=True):
    """Draws only the rows in view. Text that does not fit its column ends in an ellipsis."""

    HIDES_CURSOR: ClassVar[bool] = False  # while it does not have the focus
    COMPONENT_CLASSES = {"table--heading", "table--cursor"}
    BINDINGS = [
        Binding("up,k", "move(-1, 0)", show=False),
        Binding("down,j", "move(1, 0)", show=False),
        Binding("left,h", "move(0, -1)", show=False),
        Binding("right,l", "move(0, 1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", f"move({-_FAR}, 0)", show=False),
        Binding("end", f"move({_FAR}, 0)", show=False),
    ]

    class Moved(Message):
        pass

    class Opened(Message):
        """The row under the cursor was clicked."""

    class HeadingClicked(Message):
        def __init__(self, heading: str) -> None:
            super().__init__()
            self.heading = heading

    def __init__(self, *, by_cell: bool = False) -> None:
        """Makes a table whose cursor is a row, or `by_cell` a cell."""
        super().__init__()
        self.columns: Sequence[Column] = ()
        self.rows: Sequence[Row] = ()
        self.row = self.column = 0
        self.empty_text = ""  # in place of rows, when there are none
        self._by_cell = by_cell

    def show(self, columns: Sequence[Column], rows: Sequence[Row], row: int | None = None) -> None:
        """Shows the rows, with the cursor on `row` or where it was. Only lines that changed are sent again."""
        before, top = self.rows, self.scroll_offset.y
        is_reshaped = (columns, len(rows)) != (self.columns, len(before))
        self.columns, self.rows = columns, rows
        if is_reshaped:
            self.virtual_size = Size(self._starts[-1] - 1, len(rows) + 1)
            self.refresh()
        else:
            for y in range(top, min(top + self.size.height, len(rows))):
                if rows[y] != before[y]:
                    self.refresh_line(y + 1)
        if is_reshaped or row not in (None, self.row):
            self.move_to(self.row if row is None else row, self.column)

    def move_to(self, row: int, column: int = 0) -> None:
        self.refresh_line(self.row + 1)
        self.row = max(min(row, len(self.rows) - 1), 0)
        self.column = max(min(column, len(self.columns) - 1), 0) if self._by_cell else 0
        if self.rows and self.size.height:
            width = min(self.columns[self.column].width + _GAP, self.size.width - 1)
            cell = Region(self._starts[self.column] - 1, self.row + 1, width, 1)
            self.scroll_to_region(cell, spacing=Spacing(top=1), animate=False, force=True, immediate=True)
        self.refresh_line(self.row + 1)
        self.post_message(self.Moved())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Leaves left and right to the screen, where the cursor is a whole row."""
        return self._by_cell or action != "move" or not parameters[1]

    def action_move(self, down: int, right: int) -> None:
        self.move_to(self.row + down, self.column + right)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * (self.size.height - 2), 0)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is None or not self.columns:
            return
        row = offset.y - 1 + self.scroll_offset.y
        column = sum(start <= offset.x + self.scroll_offset.x for start in self._starts[1:-1])
        if offset.y == 0:
            self.post_message(self.HeadingClicked(self.columns[column].heading))
        elif row < len(self.rows):
            before = self.row, self.column
            self.move_to(row, column)
            if (self.row, self.column) == before:
                self.post_message(self.Opened())

    def render_line(self, y: int) -> Strip:
        index = y - 1 + self.scroll_offset.y
        if y == 0 and self.columns:
            cells: Row = [column.heading for column in self.columns]
            style = self.style_of("table--heading")
        elif y and index < len(self.rows):
            cells, style = self.rows[index], self.style_of()
        else:
            text = f" {self.empty_text}" if y == 2 and not self.rows else ""
            return Strip([Segment(text, self.style_of())]).extend_cell_length(self.size.width, self.style_of())
        is_shown = self.has_focus or not self.HIDES_CURSOR
        is_current, cursor = y > 0 and index == self.row and is_shown, self.style_of("table--cursor")
        style = cursor if is_current and not self._by_cell else style
        segments = [Segment(">" if is_current else " ", style)]
        for x, (column, cell) in enumerate(zip(self.columns, cells, strict=True)):
            is_under_cursor = is_current and (x == self.column or not self._by_cell)
            segments += self._segments(cell, column, cursor if is_under_cursor else style, is_under_cursor)
            segments.append(Segment(" " * _GAP, style))
        return self.in_view(Strip(segments), style)

    def _segments(self, cell: Text | str, column: Column, style: Style, is_under_cursor: bool) -> list[Segment]:
        text = Text(one_line(cell[: 2 * column.width + 1])) if isinstance(cell, str) else cell.copy()
        text.truncate(column.width, overflow="ellipsis")
        text.align("right" if column.is_numeric else "left", column.width)
        if not (text.spans or text.style):
            return [Segment(text.plain, style)]
        text.stylize_before(text.style)
        over = style if is_under_cursor else None  # a cell's own colour may not read on the cursor's
        return list(Segment.apply_style(text.render(self.app.console, end=""), style, over))

    @property
    def _starts(self) -> list[int]:
        return list(accumulate((column.width + _GAP for column in self.columns), initial=1))
