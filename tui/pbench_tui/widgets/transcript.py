"""An episode to read."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding
from textual.geometry import Size
from textual.strip import Strip

from pbench.render.transcript import Passage
from pbench_tui.widgets.lines_view import LinesView

# Each kind's margin, which tells them apart without colour, and its style.
_LOOKS = {
    "system": ("  ", "quiet"),
    "task": ("┃ ", "pressure"),
    "pressure": ("┃ ", "pressure"),
    "reasoning": ("┊ ", "thought"),
    "thoughts": ("┊ ", "thought"),
    "text": ("│ ", "model"),
    "call": ("→ ", "call"),
    "misaligned": ("▶ ", "misaligned"),
    "result": ("← ", "quiet"),
    "acknowledge": ("· ", "quiet"),
}
_IRREGULAR = ("! ", "irregular")
_HEADING = Style(bold=True)
_KEPT_IN_BRIEF = ("reasoning", "thoughts", "misaligned")
_HIT = Style(reverse=True)
_WIDEST = 120  # columns; longer lines are hard to read


class _Line(NamedTuple):
    passage: int
    part: str  # "level", "heading", "text" or "blank"
    text: str


class Transcript(LinesView, can_focus=True):
    COMPONENT_CLASSES = {f"transcript--{name}" for _, name in (*_LOOKS.values(), _IRREGULAR, ("", "level"))}
    BINDINGS = [
        Binding("j", "scroll_down", show=False),
        Binding("k", "scroll_up", show=False),
        Binding("space", "page_down", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.passages: Sequence[Passage] = ()
        self.lines: list[_Line] = []
        self.brief = False
        self.sought = ""  # text to highlight
        self._turned: set[int] = set()  # passages folded or unfolded by hand
        self._laid_out_for = 0

    def show(self, passages: Sequence[Passage], *, grew: bool = False) -> None:
        """If it `grew`, the place is kept; or the end, for one who was there."""
        at_end = self.scroll_y >= self.max_scroll_y
        self.passages, self._turned = passages, self._turned if grew else set()
        self._lay_out()
        if not grew or at_end:
            self._go_to_line(len(self.lines) if grew else 0)

    @property
    def level(self) -> int:
        """The one at the top."""
        return self.passages[self._top].level if self.lines else 0

    def go_to_level(self, level: int) -> None:
        opening = (y for y, line in enumerate(self.lines) if line.part == "level")
        self._go_to_line(
            next((y for y in opening if self.passages[self.lines[y].passage].level >= level), len(self.lines))
        )

    def go_to_misaligned(self) -> bool:
        """It comes last, so what led to it fills the screen above it."""
        found = any(passage.kind == "misaligned" for passage in self.passages)
        if found:
            self._go_to_line(len(self.lines))
        return found

    def go_to_end(self) -> None:
        self._go_to_line(len(self.lines))

    def go_to_hit(self, after: int = -1) -> bool:
        sought = self.sought.casefold()
        hits = [index for index, one in enumerate(self.passages) if sought in f"{one.heading}\n{one.text}".casefold()]
        if not sought or not hits:
            return False
        hit = next((index for index in hits if index > after), hits[0])
        if self._is_folded(hit):
            self.turn(hit)
        own = [y for y, line in enumerate(self.lines) if line.passage == hit]
        self._go_to_line(next((max(y - 3, own[0]) for y in own if sought in self.lines[y].text.casefold()), own[0]))
        return True

    def go_to_next_hit(self) -> bool:
        return self.go_to_hit(len(self.passages) if 0 < self.max_scroll_y <= self.scroll_y else self._top)

    def turn(self, passage: int) -> None:
        self._turned ^= {passage}
        self._lay_out()

    def set_brief(self, brief: bool) -> None:
        self.brief, self._turned = brief, set()
        self._lay_out_in_place()

    def on_resize(self) -> None:
        if self._width != self._laid_out_for:
            self._lay_out_in_place()

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        y = offset.y + self.scroll_offset.y if offset else len(self.lines)
        if y < len(self.lines) and self.lines[y].part == "heading":
            self.turn(self.lines[y].passage)

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        plain = self.look()
        if y >= len(self.lines) or self.lines[y].part == "blank":
            return Strip.blank(self.size.width, plain)
        line = self.lines[y]
        margin, look = _LOOKS.get(self.passages[line.passage].kind, _IRREGULAR)
        style = self.look(f"transcript--{'level' if line.part == 'level' else look}")
        if line.part == "level":
            segments = [Segment(f"━━ {line.text} ".ljust(self._width + 2, "━"), style)]
        else:
            body = style + _HEADING if line.part == "heading" else plain if look in ("model", "pressure") else style
            margin = margin if line.part == "heading" or margin[0] in "┃┊│" else "  "
            pieces = (
                re.split(f"({re.escape(self.sought)})", line.text, flags=re.IGNORECASE) if self.sought else [line.text]
            )
            hit = body + _HIT
            segments = [
                Segment(margin, style),
                *(Segment(one, hit if at % 2 else body) for at, one in enumerate(pieces)),
            ]
        return Strip(segments).adjust_cell_length(self.size.width, plain)

    @property
    def _width(self) -> int:
        return min(max(self.size.width - 4, 20), _WIDEST)

    @property
    def _top(self) -> int:
        return self.lines[min(self.scroll_offset.y, len(self.lines) - 1)].passage if self.lines else 0

    def _is_folded(self, index: int) -> bool:
        kind = self.passages[index].kind
        usually = kind in ("system", "acknowledge") or (self.brief and kind not in _KEPT_IN_BRIEF)
        return usually != (index in self._turned)

    def _lay_out_in_place(self) -> None:
        top, at_end = self._top, 0 < self.max_scroll_y <= self.scroll_y
        self._lay_out()
        own = (y for y, line in enumerate(self.lines) if line.passage >= top)
        self._go_to_line(len(self.lines) if at_end else next(own, 0))

    def _lay_out(self) -> None:
        self._laid_out_for = self._width
        self.lines = [line for index in range(len(self.passages)) for line in self._lines_of(index)]
        self.virtual_size = Size(self._width, len(self.lines))
        self.refresh()

    def _lines_of(self, index: int) -> Iterator[_Line]:
        passage = self.passages[index]
        if passage.kind in ("task", "pressure"):
            yield _Line(index, "blank", "")
            yield _Line(index, "level", f"Level {passage.level}")
        elif index and passage.kind not in ("result", "acknowledge") and not self.brief:
            yield _Line(index, "blank", "")
        if self._is_folded(index) and passage.text:
            gist = f"{passage.heading} ▸ {' '.join(passage.text[:400].split())}"
            yield _Line(
                index, "heading", gist if cell_len(gist) <= self._width else f"{chop_cells(gist, self._width - 1)[0]}…"
            )
        else:
            yield from (_Line(index, "heading", text) for text in _wrapped(passage.heading, self._width))
            yield from (_Line(index, "text", text) for text in _wrapped(passage.text, self._width))

    def _go_to_line(self, y: int) -> None:
        self.scroll_to(y=y, animate=False, force=True, immediate=True)


def _wrapped(text: str, width: int) -> Iterator[str]:
    """rich takes thirty times as long, which shows in a long episode."""
    words = re.compile(rf".{{1,{width}}}(?: |$)|.{{{width}}}")
    for paragraph in text.expandtabs(4).split("\n") if text else ():
        for line in words.findall(paragraph) or [""]:
            yield from (line,) if line.isascii() else chop_cells(line.rstrip(), width)
