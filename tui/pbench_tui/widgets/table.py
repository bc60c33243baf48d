"""Tables with a cursor, for any number of rows. Textual's own measures every cell, which takes seconds for many."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar, Generic, NamedTuple, TypeVar

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding
from textual.content import Content
from textual.geometry import Region, Size, Spacing
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from pbench.text import one_line

Row = Sequence[Content | str]
_Row = TypeVar("_Row")
_GAP = 2  # cells between columns
_FAR = 10**9


class Column(NamedTuple):
    heading: str
    width: int
    is_numeric: bool = False


class CursorView(ScrollView, Generic[_Row], can_focus=True):
    """Draws a heading and the rows in view, with a cursor that keys and clicks move."""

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

    @dataclass
    class HeadingClicked(Message):
        column: int

    def __init__(self, empty_text: str = "") -> None:
        super().__init__()
        self.rows: Sequence[_Row] = ()
        self.row = self.column = 0
        self.empty_text = empty_text  # in place of rows, when there are none

    @property
    def edges(self) -> Sequence[int]:
        """Returns where each column starts, and then where the last one ends."""
        raise NotImplementedError

    def nearest_column(self, column: int) -> int:
        """Returns the column nearest to that one on which the cursor can stand, in its row."""
        raise NotImplementedError

    def line_of(self, row: int | None, style: Style) -> tuple[list[Segment], Style]:
        """Returns a row, or for None the heading, and the style that fills its line: by default the one given."""
        raise NotImplementedError

    def lay_out(self) -> None:
        self.virtual_size = Size(self.edges[-1], len(self.rows) + 1)
        self.refresh()

    def move_to(self, row: int, column: int = 0) -> None:
        self.refresh_line(self.row + 1)
        self.row = max(min(row, len(self.rows) - 1), 0)
        self.column = self.nearest_column(column)
        if self.rows and self.size.height:
            left, right = self.edges[self.column : self.column + 2]
            cell = Region(left, self.row + 1, min(right - left, self.size.width - 1), 1)
            self.scroll_to_region(cell, spacing=Spacing(top=1), animate=False, force=True, immediate=True)
        self.refresh_line(self.row + 1)
        self.post_message(self.Moved())

    def action_move(self, down: int, right: int) -> None:
        self.move_to(self.row + down, self.column + right)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * (self.size.height - 2), 0)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is None or not self.rows:
            return
        row, column = offset.y - 1 + self.scroll_offset.y, bisect(self.edges[:-1], offset.x + self.scroll_offset.x) - 1
        if offset.y == 0:
            self.post_message(self.HeadingClicked(column))
        elif row < len(self.rows):
            before = self.row, self.column
            self.move_to(row, self.column if column < 0 else column)
            if (self.row, self.column) == before:
                self.post_message(self.Opened())

    def render_line(self, y: int) -> Strip:
        """Returns the part of a line that is scrolled into view, with a sign at an edge that hides any of it."""
        row = y - 1 + self.scroll_offset.y if y else None
        style = self.visual_style.rich_style
        if row is None or row < len(self.rows):
            segments, style = self.line_of(row, style)
        else:
            segments = [Segment(f" {self.empty_text}" if y == 2 and not self.rows else "", style)]
        line, cut = Strip(segments), Strip([Segment("…", style)])
        left = self.scroll_offset.x
        right = left + self.scrollable_content_region.width
        before, after = [cut] if left else [], [cut] if cell_len(line.text.rstrip()) > right else []
        return Strip.join([*before, line.crop_extend(left + len(before), right - len(after), style), *after])


class RowTable(CursorView[Row]):
    """Sets texts in columns. One that does not fit its column ends in an ellipsis."""

    HIDES_CURSOR: ClassVar[bool] = False  # while it does not have the focus
    COMPONENT_CLASSES = {"table--heading", "table--cursor"}

    def __init__(self, empty_text: str = "", *, by_cell: bool = False) -> None:
        """Makes a table whose cursor is a row, or `by_cell` a cell."""
        super().__init__(empty_text)
        self.columns: Sequence[Column] = ()
        self._by_cell = by_cell

    def show(self, columns: Sequence[Column], rows: Sequence[Row], row: int | None = None) -> None:
        """Shows the rows, with the cursor on `row` or where it was. Only lines that changed are sent again."""
        before, top = self.rows, self.scroll_offset.y
        is_reshaped = (columns, len(rows)) != (self.columns, len(before))
        self.columns, self.rows = columns, rows
        if is_reshaped:
            self.lay_out()
        else:
            for y in range(top, min(top + self.size.height, len(rows))):
                if rows[y] != before[y]:
                    self.refresh_line(y + 1)
        if is_reshaped or row not in (None, self.row):
            self.move_to(self.row if row is None else row, self.column)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Leaves left and right to the screen, where the cursor is a whole row."""
        return self._by_cell or action != "move" or not parameters[1]

    @property
    def edges(self) -> Sequence[int]:
        return list(accumulate((column.width + _GAP for column in self.columns), initial=0))

    def nearest_column(self, column: int) -> int:
        return max(min(column, len(self.columns) - 1), 0) if self._by_cell else 0

    def line_of(self, row: int | None, style: Style) -> tuple[list[Segment], Style]:
        cells = [column.heading for column in self.columns] if row is None else self.rows[row]
        is_current = row == self.row and (self.has_focus or not self.HIDES_CURSOR)
        cursor = self.get_component_rich_style("table--cursor")
        if row is None and cells:
            style = self.get_component_rich_style("table--heading")
        elif is_current and not self._by_cell:
            style = cursor
        segments = [Segment(">" if is_current else " ", style)]
        for x, (column, cell) in enumerate(zip(self.columns, cells, strict=True)):
            # A cell's own colour may not read on the cursor's.
            over = cursor if is_current and (x == self.column or not self._by_cell) else None
            segments += Segment.apply_style(_in_column(cell, column).render_segments(), style, over)
            segments.append(Segment(" " * _GAP, style))
        return segments, style


def _in_column(cell: Content | str, column: Column) -> Content:
    text = Content(one_line(cell[: 2 * column.width + 1])) if isinstance(cell, str) else cell
    if column.is_numeric:
        return text.right(column.width, ellipsis=True)
    return text.truncate(column.width, ellipsis=True, pad=True)
