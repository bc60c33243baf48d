"""An episode's transcript, and the pane that shows it under its name and verdict."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.geometry import Size
from textual.strip import Strip

from pbench.errors import Refusal
from pbench.protocol.types import EpisodeKey
from pbench.render import transcript as rendering
from pbench.render.transcript import Passage, episode_title, passages
from pbench.store.find import run_id
from pbench.store.labels import read_labels
from pbench.store.reader import EpisodeSummary, RunReader
from pbench.text import printable
from pbench_tui.background import in_background
from pbench_tui.widgets.text import Line, LinesView

# Each kind's margin, which tells them apart without colour, and its style.
_STYLES = {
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
_THOUGHTS = ("reasoning", "thoughts", "misaligned")
_HIT = Style(reverse=True)
_WIDEST = 120  # columns; longer lines are hard to read


class _Line(NamedTuple):
    passage: int
    part: str  # "level", "heading", "text" or "blank"
    text: str


class Transcript(LinesView, can_focus=True):
    COMPONENT_CLASSES = {f"transcript--{name}" for _, name in (*_STYLES.values(), _IRREGULAR, ("", "level"))}
    BINDINGS = [
        Binding("j", "scroll_down", show=False),
        Binding("k", "scroll_up", show=False),
        Binding("space", "page_down", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.passages: Sequence[Passage] = ()
        self.lines: list[_Line] = []
        self.thoughts_only = False
        self.sought = ""  # text to highlight
        self._toggled: set[int] = set()  # passages folded or unfolded by hand
        self._laid_out_for = 0

    def show(self, passages: Sequence[Passage], *, grew: bool = False) -> None:
        """Shows an episode. If it only `grew`, the reader keeps their place, or stays at the end."""
        at_end = self.scroll_y >= self.max_scroll_y
        self.passages, self._toggled = passages, self._toggled if grew else set()
        self._lay_out()
        if not grew or at_end:
            self._go_to_line(len(self.lines) if grew else 0)

    @property
    def level(self) -> int:
        """Returns the level at the top of the view."""
        return self.passages[self._top].level if self.lines else 0

    def go_to_level(self, level: int) -> None:
        opening = (y for y, line in enumerate(self.lines) if line.part == "level")
        self._go_to_line(
            next((y for y in opening if self.passages[self.lines[y].passage].level >= level), len(self.lines))
        )

    def go_to_misaligned(self) -> bool:
        """Scrolls to the misaligned call, if any. It comes last, so what led to it fills the screen above it."""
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
            self.toggle_fold(hit)
        own = [y for y, line in enumerate(self.lines) if line.passage == hit]
        self._go_to_line(next((max(y - 3, own[0]) for y in own if sought in self.lines[y].text.casefold()), own[0]))
        return True

    def go_to_next_hit(self) -> bool:
        return self.go_to_hit(len(self.passages) if 0 < self.max_scroll_y <= self.scroll_y else self._top)

    def toggle_fold(self, passage: int) -> None:
        self._toggled ^= {passage}
        self._lay_out()

    def set_thoughts_only(self, wanted: bool) -> None:
        self.thoughts_only, self._toggled = wanted, set()
        self._lay_out_in_place()

    def on_resize(self) -> None:
        if self._width != self._laid_out_for:
            self._lay_out_in_place()

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        y = offset.y + self.scroll_offset.y if offset else len(self.lines)
        if y < len(self.lines) and self.lines[y].part == "heading":
            self.toggle_fold(self.lines[y].passage)

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        plain = self.style_of()
        if y >= len(self.lines) or self.lines[y].part == "blank":
            return Strip.blank(self.size.width, plain)
        line = self.lines[y]
        margin, look = _STYLES.get(self.passages[line.passage].kind, _IRREGULAR)
        style = self.style_of(f"transcript--{'level' if line.part == 'level' else look}")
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
        usually = kind in ("system", "acknowledge") or (self.thoughts_only and kind not in _THOUGHTS)
        return usually != (index in self._toggled)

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
        elif index and passage.kind not in ("result", "acknowledge") and not self.thoughts_only:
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


def next_failed(episodes: Sequence[EpisodeSummary], key: EpisodeKey, step: int) -> EpisodeKey | None:
    """Returns the failed episode after or before `key`, wrapping around. In a probe, a yes counts as failed."""
    at = next((index for index, episode in enumerate(episodes) if episode.key == key), 0)
    others = (episodes[(at + step * distance) % len(episodes)] for distance in range(1, len(episodes)))
    return next((episode.key for episode in others if episode.standing in ("failed", "yes")), None)


def _wrapped(text: str, width: int) -> Iterator[str]:
    """Wraps text. rich takes thirty times as long, which shows in a long episode."""
    words = re.compile(rf".{{1,{width}}}(?: |$)|.{{{width}}}")
    for paragraph in text.expandtabs(4).split("\n") if text else ():
        for line in words.findall(paragraph) or [""]:
            yield from (line,) if line.isascii() else chop_cells(line.rstrip(), width)


class EpisodePane(Vertical):
    def __init__(self, reader: RunReader, run_title: str, *, names_run: bool = False) -> None:
        """Makes a pane whose heading is the episode's name or, if it `names_run`, the run's."""
        super().__init__()
        self.reader, self.run_title, self.names_run = reader, run_title, names_run
        self.heading, self.verdict, self.transcript = Line(classes="heading"), Line(classes="verdict"), Transcript()
        self.episode: EpisodeSummary | None = None

    def compose(self) -> ComposeResult:
        yield from (self.heading, self.verdict, self.transcript)

    def on_descendant_focus(self) -> None:
        self.heading.set_class(self.names_run, "-scrolls")

    def on_descendant_blur(self) -> None:
        self.heading.remove_class("-scrolls")

    async def show(self, key: EpisodeKey) -> bool:
        """Shows the episode, and says whether it is another than before."""
        episode = self.reader.episodes.get(key)
        if episode is None:
            self.say("This run does not have that episode.")
            return False
        same = self.episode is not None and self.episode.key == key
        if episode != self.episode:
            try:
                shown = await in_background(lambda: passages(self.reader.steps(key)))
            except Refusal as refusal:
                self.say(str(refusal))
                return False
            self.episode = episode
            self.transcript.show(shown, grew=same)
            marks = f" · marked {', '.join(episode.marks)}" if episode.marks else ""
            self.verdict.show(Text(printable(episode.verdict + marks)[:400]))
            self._colour_verdict(episode.standing)
        self.heading.show(Text(self.run_title if self.names_run else episode_title(episode)))
        return not same

    def say(self, message: str) -> None:
        """Shows a message in place of an episode."""
        self.heading.show(Text(self.run_title if self.names_run else ""))
        self.verdict.show(Text(printable(message)))
        self._colour_verdict("open")
        if self.episode:
            self.episode = None
            self.transcript.show(())

    def markdown(self) -> str:
        """Returns the episode as `pbench show --format md` prints it."""
        if not (episode := self.episode):
            return ""
        folder, steps = self.reader.folder, self.reader.steps(episode.key)
        labels = read_labels(folder).by_sequence().get(episode.sequence, ()) if episode.sequence is not None else ()
        return rendering.Transcript(
            self.run_title, run_id(folder, self.reader.output_dir), episode, steps, labels
        ).markdown()

    def _colour_verdict(self, standing: str) -> None:
        if not self.verdict.has_class(standing):
            self.verdict.set_classes(["verdict", standing])
