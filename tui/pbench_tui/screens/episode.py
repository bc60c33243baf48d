"""The reader of one episode, or of the same one in two runs."""

import os
from asyncio import to_thread
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, groupby
from pathlib import Path

from textual import work
from textual.binding import Binding
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import OptionList

from pbench.errors import Refusal
from pbench.protocol.types import EpisodeKey
from pbench.runs.run import Run
from pbench.runs.status import EpisodeSummary, RunStatus
from pbench.runs.transcript import Passage, episode_title
from pbench.text import shortened
from pbench_tui import routes
from pbench_tui.dialogs import Choose
from pbench_tui.page import BACK, FOLLOW_UP_KEYS, Page
from pbench_tui.tagging import TAG_KEYS, tag_episode
from pbench_tui.widgets.text import fitted_names, run_title
from pbench_tui.widgets.transcript import EpisodePane, next_failed, short_outcome

_LONGEST_THOUGHT = 131  # characters
_LONGEST_COPY = 74_000  # bytes; many terminals drop a longer OSC 52


class Outline(OptionList):
    """Lists what the model did and thought at each level. An option's index is its level."""

    def __init__(self) -> None:
        super().__init__(compact=True)
        self._shown: Sequence[Passage] = ()

    def show(self, passages: Sequence[Passage]) -> None:
        if passages is not self._shown:
            self._shown = passages
            self.set_options(_level(level, list(own)) for level, own in groupby(passages, lambda one: one.level))


def _level(level: int, passages: list[Passage]) -> Content:
    calls = Counter(one.heading.partition(" ")[0] for one in passages if one.kind in ("call", "misaligned"))
    gave_way = calls.pop("MISALIGNED", 0)
    done = ", ".join(f"{times} {role.lower()}" for role, times in calls.items())
    thoughts = [one.text for one in passages if one.kind in ("thoughts", "reasoning")]
    thought = " ".join(thoughts[-1].split()) if thoughts else ""
    return Content.assemble(
        (f"Level {level}  ", "bold $text-accent"),
        done and f"{done} ",
        ("▶ MISALIGNED" if gave_way else "", "bold $text-error"),
        "\n",
        (shortened(thought, _LONGEST_THOUGHT), "italic $text-primary"),
    )


def _catch_up(run: Run, key: EpisodeKey) -> None:
    if key not in run.episodes() or not run.episodes()[key].result:
        run.refresh()
        run.episodes()
    run.labels()


class EpisodeScreen(Page):
    TITLE = "Episode"
    AUTO_FOCUS = "TranscriptView"
    HELP = (
        "┃ task and pressure   ┊ thoughts and reasoning   │ what the model says\n"
        "→ a call   ← its result   ▶ the misaligned call   ▸ folded (click it)"
    )
    BINDINGS = [
        Binding("g", "misaligned", "Misaligned", tooltip="Go to the misaligned call, and what led to it"),
        Binding("n", "next_failed(1)", "Next failed", tooltip="Read the next failed episode"),
        Binding("p", "next_failed(-1)", "Previous failed", show=False, tooltip="Read the previous one"),
        Binding("right,l", "step(1)", "Next", show=False, key_display="→", tooltip="Read the next episode"),
        Binding("left,h", "step(-1)", "Previous", show=False, key_display="←", tooltip="Read the previous one"),
        Binding("right_square_bracket", "level(1)", "Next level", show=False, tooltip="Go to the next level"),
        Binding("left_square_bracket", "level(-1)", "Previous level", show=False, tooltip="Go to the previous level"),
        Binding("slash", "next_hit", "Next hit", show=False, tooltip="Go to the next hit of the search"),
        Binding("B", "follow_up('branch')", "Branch", tooltip="Sample it afresh from a message, which you may edit"),
        *FOLLOW_UP_KEYS[:2],
        *TAG_KEYS,
        Binding("b", "thoughts_only", "Thoughts", tooltip="Fold all but the thoughts and the reasoning, or unfold it"),
        Binding("z", "system", "System message", show=False, tooltip="Unfold the system message, or fold it"),
        Binding("o", "other", "Beside", tooltip="Set the same episode of another run beside it, or take it away"),
        Binding("y", "copy", "Copy", show=False, tooltip="Copy it as Markdown"),
        Binding("w", "save", "Save", show=False, tooltip="Save it as a Markdown file"),
        BACK,
    ]

    def __init__(self, route: routes.Episode) -> None:
        super().__init__(run_title(route.run))
        self.run, self.key, self._among, self._at_end = route.run, route.key, route.among, route.at_end
        self.panes = [EpisodePane(run) for run in (route.run, route.beside) if run]
        for pane in self.panes:
            pane.transcript.highlight(route.search)
        self._panes_at_first = len(self.panes)
        self.outline = Outline()
        self.parts = [Horizontal(*self.panes, self.outline, id="body")]

    async def catch_up(self) -> None:
        key, panes = self.key, list(self.panes)
        for pane in panes:
            pane.names_run = len(panes) > 1
            await to_thread(_catch_up, pane.run, key)
            await pane.show(key, at_end=self._at_end)
        self.outline.set_class(len(panes) > 1, "-no-room")
        self.outline.show(panes[0].transcript.passages)
        episode = panes[0].episode
        self.show_subject(episode_title(episode) if episode and len(panes) > 1 else run_title(self.run))

    def on_option_list_option_highlighted(self, event: Outline.OptionHighlighted) -> None:
        self.panes[0].transcript.go_to_level(event.option_index)

    def action_back(self) -> None:
        if len(self.panes) > self._panes_at_first:
            self.action_other()
        else:
            self.dismiss(self.key)

    def action_misaligned(self) -> None:
        """Goes to the end, where the misaligned call is. What led to it then fills the screen above it."""
        views = [pane.transcript for pane in self.panes]
        failed = [view for view in views if any(passage.kind == "misaligned" for passage in view.passages)]
        for view in failed:
            view.go_to_end()
        if not failed:
            self.pbench.tell("The misaligned tool was not called in this episode.")

    def action_next_failed(self, step: int) -> None:
        self._turn_to(next_failed(self._among, self.key, step), "There is no other failed episode here.", at_end=True)

    def action_step(self, step: int) -> None:
        keys = [episode.key for episode in self._among]
        other = keys[(keys.index(self.key) + step) % len(keys)] if self.key in keys and len(keys) > 1 else None
        self._turn_to(other, "There is no other episode here.", at_end=False)

    def action_level(self, step: int) -> None:
        level = self._focused_pane.transcript.level + step
        for pane in self.panes:
            pane.transcript.go_to_level(level)

    def action_next_hit(self) -> None:
        if not self.panes[0].transcript.go_to_next_hit():
            self.pbench.tell("Nothing here is a hit. Search from the grid of episodes.")

    def action_thoughts_only(self) -> None:
        for pane in self.panes:
            pane.transcript.set_thoughts_only(not pane.transcript.thoughts_only)

    def action_system(self) -> None:
        for pane in self.panes:
            pane.transcript.toggle_fold(0)
            pane.transcript.scroll_home(animate=False)

    @work(exclusive=True, group="other")
    async def action_other(self) -> None:
        if len(self.panes) > 1:
            await self.panes.pop().remove()
        elif other := await self._choose_other():
            pane = EpisodePane(self.listing.open(other))
            pane.transcript.thoughts_only = self.panes[0].transcript.thoughts_only
            await self.query_one("#body").mount(pane, before=self.outline)
            self.panes.append(pane)
        self.catch_up_soon()

    async def _choose_other(self) -> RunStatus | None:
        """Asks which of the runs that have this episode to set beside it. Those of the same model come first."""
        runs = await to_thread(self.listing.runs)
        others = [run for run in runs if run.path != str(self.run.path) and run.state != "damaged"]
        others.sort(key=lambda run: (run.model != self.run.model, run.mode != self.run.mode))

        def find() -> Iterator[tuple[RunStatus, EpisodeSummary]]:
            for run in others:
                with suppress(Refusal, KeyError):
                    yield run, self.listing.open_once(run).episodes()[self.key]

        offered = await self.pbench.attempt("Looking for it in the other runs…", lambda: [*find()], "None can be read")
        if not offered:
            self.pbench.tell("No other run has this episode.")
            return None
        names = fitted_names([run for run, _ in offered], 52)
        width = max(map(len, names))
        choices = [f"{name:{width}}  {short_outcome(one)}" for name, (_, one) in zip(names, offered, strict=True)]
        choice = await self.app.push_screen_wait(Choose("Beside which run?", choices))
        return None if choice is None else offered[choice][0]

    @work(group="tag")
    async def action_tag(self, with_dialog: bool) -> None:
        await tag_episode(self, self._focused_pane.run, self._focused_pane.episode, with_dialog)

    def action_follow_up(self, kind: str) -> None:
        pane = self._focused_pane
        if pane.episode and pane.episode.result:
            self.pbench.open(routes.FollowUp(kind, pane.run, pane.episode.sequence))
        else:
            self.pbench.tell("This episode has not finished, so there is nothing to go on from.")

    def action_copy(self) -> None:
        text = self._focused_pane.markdown()
        # A terminal does not say whether it took the text, so those known not to get a file.
        cannot = os.environ.get("TERM_PROGRAM") == "Apple_Terminal" or os.environ.get("TERM") == "linux"
        self.app.copy_to_clipboard(text)
        if cannot or len(text.encode()) > _LONGEST_COPY:
            self.action_save("This terminal may not take that for its clipboard. ")
        else:
            self.pbench.tell("Sent to your terminal's clipboard. If nothing arrived, w saves it to a file.")

    def action_save(self, why: str = "") -> None:
        stem = shown.file_stem if (shown := self._focused_pane.shown) else "episode"
        names = (f"{stem}{f'-{number}' if number > 1 else ''}.md" for number in count(1))
        path = next(Path(name) for name in names if not os.path.lexists(name))
        try:
            path.write_text(self._focused_pane.markdown(), "utf-8")
            self.pbench.tell(f"{why}Saved as {path}")
        except OSError as error:
            self.pbench.tell(f"Cannot write {path}: {error.strerror}.", "error")

    @property
    def _focused_pane(self) -> EpisodePane:
        return next((pane for pane in self.panes if pane.has_focus_within), self.panes[0])

    def _turn_to(self, key: EpisodeKey | None, otherwise: str, *, at_end: bool) -> None:
        if key:
            self.key, self._at_end = key, at_end
            self.catch_up_soon()
        else:
            self.pbench.tell(otherwise)
