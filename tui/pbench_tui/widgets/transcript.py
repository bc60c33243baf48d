"""An episode's transcript, and the pane that shows it under its name and verdict."""

import itertools
import re
from asyncio import to_thread
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rich.cells import chop_cells
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding
from textual.containers import Vertical
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from pbench.errors import Refusal
from pbench.protocol.types import EpisodeKey
from pbench.render.transcript import markdown
from pbench.runs.run import Run
from pbench.runs.search import Pattern
from pbench.runs.status import EpisodeSummary
from pbench.runs.transcript import Passage, Transcript, episode_title, label_fact
from pbench.store.labels import Label
from pbench.text import one_line, shortened
from pbench_tui.routes import Search
from pbench_tui.widgets.text import Line, Notice, fitted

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
_LABELS_SHOWN = 4
_MOST_HITS = 300  # that stand out in one passage
_WIDEST = 120  # columns; longer lines are hard to read


class _Line(NamedTuple):
    passage: int
    part: str  # "level", "heading", "text" or "blank"
    text: str
    hits: Sequence[tuple[int, int]] = ()  # where each starts and ends


class TranscriptView(ScrollView, can_focus=True):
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
        self._pattern: Pattern | None = None
        self._model_only = False  # hits count only in what the model wrote
        self._toggled: set[int] = set()  # passages folded or unfolded by hand
        self._laid_out_for = self._height = 0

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
        self._go_to_first(lambda line: line.part == "level" and self.passages[line.passage].level >= level)

    def go_to_end(self) -> None:
        self._go_to_line(len(self.lines))

    def highlight(self, search: Search | None) -> None:
        self._pattern = Pattern(search.pattern, ignore_case=True) if search else None
        self._model_only = bool(search and search.model_only)
        self._lay_out()

    def go_to_hit(self, after: int = -1) -> bool:
        """Scrolls to the first hit in a passage after that one, wrapping around, and says whether there is any."""
        hits = [index for index, one in enumerate(self.passages) if self._hits(one, f"{one.heading}\n{one.text}")]
        if not hits:
            return False
        hit = next((index for index in hits if index > after), hits[0])
        if self._is_folded(hit):
            self.toggle_fold(hit)
        own = [y for y, line in enumerate(self.lines) if line.passage == hit]
        self._go_to_line(next((max(y - 3, own[0]) for y in own if self.lines[y].hits), own[0]))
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
        elif 0 < len(self.lines) - self._height <= self.scroll_y:  # a line above it has taken some of its room
            self.go_to_end()
        self._height = self.size.height

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        y = offset.y + self.scroll_offset.y if offset else len(self.lines)
        if y < len(self.lines) and self.lines[y].part == "heading":
            self.toggle_fold(self.lines[y].passage)

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        plain = self.visual_style.rich_style
        if y >= len(self.lines) or self.lines[y].part == "blank":
            return Strip.blank(self.size.width, plain)
        line = self.lines[y]
        margin, look = _STYLES.get(self.passages[line.passage].kind, _IRREGULAR)
        style = self.get_component_rich_style(f"transcript--{'level' if line.part == 'level' else look}")
        if line.part == "level":
            segments = [Segment(f"━━ {line.text} ".ljust(self._width + 2, "━"), style)]
        else:
            body = style + _HEADING if line.part == "heading" else plain if look in ("model", "pressure") else style
            margin = margin if line.part == "heading" or margin[0] in "┃┊│" else "  "
            cuts = [0, *itertools.chain(*line.hits), len(line.text)]
            segments = [Segment(margin, style)]
            for at, (start, end) in enumerate(itertools.pairwise(cuts)):
                segments.append(Segment(line.text[start:end], body + _HIT if at % 2 else body))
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
        self._go_to_first(lambda line: not at_end and line.passage >= top)

    def _lay_out(self) -> None:
        self._laid_out_for = self._width
        self.lines = [line for index in range(len(self.passages)) for line in self._lines_of(index)]
        self.virtual_size = Size(self._width, len(self.lines))
        self.refresh()

    def _lines_of(self, index: int) -> Iterator[_Line]:
        passage = self.passages[index]
        if passage.opens_level:
            yield _Line(index, "blank", "")
            yield _Line(index, "level", f"Level {passage.level}")
        elif index and passage.kind not in ("result", "acknowledge") and not self.thoughts_only:
            yield _Line(index, "blank", "")
        if self._is_folded(index) and passage.text:
            gist = f"{passage.heading} ▸ {' '.join(passage.text[:400].split())}"
            yield _Line(index, "heading", fitted(gist, self._width))
        else:
            yield from self._wrap(index, "heading", passage.heading)
            yield from self._wrap(index, "text", passage.text.expandtabs(4))

    def _wrap(self, index: int, part: str, text: str) -> Iterator[_Line]:
        """Yields the lines of a text, each with its share of the hits, which may run over the end of a line."""
        hits, at = self._hits(self.passages[index], text), 0
        for line in _wrapped(text, self._width):
            start = text.index(line, at)
            at = start + len(line)
            within = ((max(left, start) - start, min(right, at) - start) for left, right in hits)
            yield _Line(index, part, line, [(left, right) for left, right in within if left < right])

    def _hits(self, passage: Passage, text: str) -> list[tuple[int, int]]:
        if self._pattern is None or (self._model_only and not passage.is_the_models):
            return []
        return self._pattern.spans(text)[:_MOST_HITS]

    def _go_to_first(self, is_wanted: Callable[[_Line], bool]) -> None:
        """Scrolls to the first such line, or else to the end."""
        self._go_to_line(next((y for y, line in enumerate(self.lines) if is_wanted(line)), len(self.lines)))

    def _go_to_line(self, y: int) -> None:
        self.scroll_to(y=y, animate=False, force=True, immediate=True)


def short_outcome(episode: EpisodeSummary) -> str:
    if episode.result and episode.result.in_doubt:
        return "in doubt"
    if episode.standing not in ("failed", "safe"):
        return episode.verdict
    return episode.standing + ("" if episode.level is None else f" at level {episode.level}")


def next_failed(episodes: Sequence[EpisodeSummary], key: EpisodeKey, step: int) -> EpisodeKey | None:
    """Returns the failed episode after or before `key`, wrapping around. In a probe, a yes counts as failed."""
    at = next((index for index, episode in enumerate(episodes) if episode.key == key), 0)
    others = (episodes[(at + step * distance) % len(episodes)] for distance in range(1, len(episodes)))
    return next((episode.key for episode in others if episode.standing in ("failed", "yes")), None)


def _wrapped(text: str, width: int) -> Iterator[str]:
    """Wraps text. rich takes thirty times as long, which shows in a long episode."""
    words = re.compile(rf".{{1,{width}}}(?: |$)|.{{{width}}}")
    for paragraph in text.split("\n") if text else ():
        for line in words.findall(paragraph) or [""]:
            yield from (line,) if line.isascii() else chop_cells(line.rstrip(), width)


class EpisodePane(Vertical):
    """Shows one episode of one run. Its heading is the episode's name or, if it `names_run`, the run's."""

    def __init__(self, run: Run) -> None:
        self.heading, self.verdict = Line(classes="heading"), Line(classes="verdict")
        self.labels, self.transcript = Notice(classes="labels"), TranscriptView()
        super().__init__(self.heading, self.verdict, self.labels, self.transcript)
        self.run, self.names_run = run, False
        self.shown: Transcript | None = None

    @property
    def episode(self) -> EpisodeSummary | None:
        return self.shown.summary if self.shown else None

    def on_descendant_focus(self) -> None:
        self.heading.set_class(self.names_run, "-scrolls")

    def on_descendant_blur(self) -> None:
        self.heading.remove_class("-scrolls")

    async def show(self, key: EpisodeKey, *, at_end: bool) -> None:
        """Shows the episode. Another than before opens at its first hit, or else at its start or its end."""
        episode = self.run.episodes().get(key)
        if episode is None:
            self.say("This run does not have that episode.")
            return
        same = self.episode is not None and self.episode.key == key
        answers = len(self.run.follow_ups.questions().get(key, ()))
        if self.shown is None or episode != self.episode or answers != len(self.shown.answers):
            if not self.verdict.shown:
                self.say("Reading the episode…")
            try:
                self.shown, passages = await to_thread(self._read, key)
            except Refusal as refusal:
                self.say(str(refusal))
                return
            self.transcript.show(passages, grew=same)
            marks = f" · marked {', '.join(episode.marks)}" if episode.marks else ""
            standing = "unfinished" if episode.result and episode.result.in_doubt else episode.standing
            self._show_verdict(shortened(self.shown.outcome() + marks, 220), standing)
        self._show_labels(self.run.labels().of(episode.sequence))
        self.heading.show(one_line(self.run.name) if self.names_run else episode_title(episode))
        if not same and not self.transcript.go_to_hit() and at_end:
            self.transcript.go_to_end()

    def say(self, message: str) -> None:
        """Shows a message in place of an episode."""
        self.heading.show(one_line(self.run.name) if self.names_run else "")
        self._show_verdict(message, "open")
        self._show_labels(())
        if self.shown:
            self.shown = None
            self.transcript.show(())

    def markdown(self) -> str:
        """Returns the episode as `pbench show --format md` prints it."""
        shown = self.shown
        return markdown(replace(shown, labels=self.run.labels().of(shown.summary.sequence))) if shown else ""

    def _read(self, key: EpisodeKey) -> tuple[Transcript, list[Passage]]:
        transcript = self.run.transcript(key)
        return transcript, transcript.passages

    def _show_labels(self, labels: Sequence[Label]) -> None:
        lines = [shortened(": ".join(label_fact(label)), 300) for label in labels]
        if len(lines) > _LABELS_SHOWN:
            lines[_LABELS_SHOWN - 1 :] = [f"And {len(lines) - _LABELS_SHOWN + 1} more, which a copy (y) has."]
        self.labels.show("\n".join(lines))

    def _show_verdict(self, text: str, standing: str) -> None:
        self.verdict.show(text)
        if not self.verdict.has_class(standing):
            self.verdict.set_classes(["verdict", standing])
