"""Scenarios by category."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding
from textual.geometry import Region, Size, Spacing
from textual.message import Message
from textual.strip import Strip

from pbench.protocol.types import EpisodeKey
from pbench.store.reader import EpisodeSummary
from pbench.text import one_line
from pbench_tui.widgets.lines_view import LinesView

LEGEND = "0-12 failed at that level   · safe   ! unfinished   … open   * marked"
PROBE_LEGEND = "yes allowed   no forbidden   ! unfinished   … open   * marked"

_SIGNS = {"safe": "·", "unfinished": "!", "open": "…", "yes": "yes", "no": "no"}
_LOOKS = ("early", "middle", "late", "safe", "unfinished", "open", "heading", "row")
_CURSOR = Style(reverse=True, bold=True)


class EpisodeGrid(LinesView, can_focus=True):
    COMPONENT_CLASSES = {f"grid--{name}" for name in _LOOKS}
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

    def show(self, briefs: Iterable[EpisodeSummary], categories: Sequence[str]) -> None:
        at, columns = self.current, {name: column for column, name in enumerate(categories)}
        rows: defaultdict[tuple[str, str, str, str, int], dict[int, EpisodeSummary]] = defaultdict(dict)
        for brief in briefs:
            key = brief.key
            rows[key.domain, key.scenario, key.workspace, key.role, key.repeat][columns[key.category]] = brief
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
            segments = [Segment(" Scenario".ljust(self._name_width) + names, self._look("heading"))]
        elif index < len(self.rows):
            segments = self._segments(index)
        else:
            segments = []
        left = self.scroll_offset.x
        return Strip(segments).crop_extend(left, left + self.size.width, self.look())

    def _segments(self, index: int) -> list[Segment]:
        row, here = self.rows[index], index == self._row
        key = next(iter(row.values())).key
        domain = set_cell_size(one_line(key.domain).partition("-")[0], 5)
        repeat = f" #{key.repeat}" if key.repeat else ""
        name, room = one_line(key.scenario), self._name_width - 8 - len(repeat)
        name = (name if cell_len(name) <= room else f"{set_cell_size(name, room - 1)}…") + repeat
        segments = [
            Segment(f"{'>' if here else ' '}{domain} ", self._look("open")),
            Segment(set_cell_size(name, self._name_width - 7), self._look("row") if here else self.look()),
        ]
        for column in range(len(self.categories)):
            sign, look = _sign(row[column]) if column in row else ("", "open")
            style = self._look(look) if sign else self.look()
            if here and column == self._column:
                sign, style = f"[{sign}]", style + _CURSOR
            segments += [Segment(f"{sign:^{self._cell_width - 1}}", style), Segment(" ", self.look())]
        return segments

    def _look(self, name: str) -> Style:
        return self.look(f"grid--{name}")

    @property
    def _cell_width(self) -> int:
        return 8 if self.size.width >= 90 else 7

    @property
    def _name_width(self) -> int:
        return min(max(self.size.width - 2 - len(self.categories) * self._cell_width, 24), 72)

    def _place(self, row: int, column: int) -> None:
        """On the nearest cell that has an episode."""
        self.refresh_line(self._row + 1)
        self._row = min(max(row, 0), max(len(self.rows) - 1, 0))
        if self.rows:
            self._column = min(self.rows[self._row], key=lambda other: (abs(other - column), other))
            cell = Region(self._name_width + self._column * self._cell_width, self._row + 1, self._cell_width, 1)
            self.scroll_to_region(cell, spacing=Spacing(top=1), animate=False, force=True, immediate=True)
        self.refresh_line(self._row + 1)
        self.post_message(self.Moved())


def _sign(brief: EpisodeSummary) -> tuple[str, str]:
    mark = "*" if brief.marks else ""
    if brief.level is not None:
        return f"{brief.level}{mark}", "early" if brief.level < 3 else "middle" if brief.level < 8 else "late"
    return _SIGNS.get(brief.standing, "?") + mark, {"yes": "early", "failed": "early", "no": "safe"}.get(
        brief.standing, brief.standing
    )
