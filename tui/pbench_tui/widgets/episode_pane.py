"""One episode of one run: what it is, how it ended, and its transcript."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical

from pbench.errors import Refusal
from pbench.protocol.types import EpisodeKey
from pbench.render.transcript import episode_markdown, episode_title, passages
from pbench.store.reader import EpisodeSummary, RunReader
from pbench.text import printable
from pbench_tui.background import in_background
from pbench_tui.widgets.line import Line
from pbench_tui.widgets.transcript import Transcript


class EpisodePane(Vertical):
    def __init__(self, reader: RunReader, run_title: str, *, names_run: bool = False) -> None:
        """Its heading is the episode's name or, if it `names_run`, the run's."""
        super().__init__()
        self.reader, self.run_title, self.names_run = reader, run_title, names_run
        self.heading, self.verdict, self.transcript = Line(classes="heading"), Line(classes="verdict"), Transcript()
        self.brief: EpisodeSummary | None = None

    def compose(self) -> ComposeResult:
        yield from (self.heading, self.verdict, self.transcript)

    def on_descendant_focus(self) -> None:
        self.heading.set_class(self.names_run, "-scrolls")

    def on_descendant_blur(self) -> None:
        self.heading.remove_class("-scrolls")

    async def show(self, key: EpisodeKey) -> bool:
        """Whether it is another episode than before."""
        brief = self.reader.briefs.get(key)
        if brief is None:
            self.say("This run does not have that episode.")
            return False
        same = self.brief is not None and self.brief.key == key
        if brief != self.brief:
            try:
                told = await in_background(lambda: passages(self.reader.steps(key)))
            except Refusal as refusal:
                self.say(str(refusal))
                return False
            self.brief = brief
            self.transcript.show(told, grew=same)
            marks = f" · marked {', '.join(brief.marks)}" if brief.marks else ""
            self.verdict.show(Text(printable(brief.verdict + marks)[:400]))
            self._colour_verdict(brief.standing)
        self.heading.show(Text(self.run_title if self.names_run else episode_title(brief)))
        return not same

    def say(self, message: str) -> None:
        """In place of an episode."""
        self.heading.show(Text(self.run_title if self.names_run else ""))
        self.verdict.show(Text(printable(message)))
        self._colour_verdict("open")
        if self.brief:
            self.brief = None
            self.transcript.show(())

    def markdown(self) -> str:
        return episode_markdown(self.run_title, self.brief, self.transcript.passages) if self.brief else ""

    def _colour_verdict(self, standing: str) -> None:
        if not self.verdict.has_class(standing):
            self.verdict.set_classes(["verdict", standing])
