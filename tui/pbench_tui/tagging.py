"""Tags and model labels in the TUI: the keys and the dialog that give them, and their signs and filters in the grid."""

import string
from asyncio import to_thread
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from textual.binding import Binding
from textual.containers import Horizontal
from textual.suggester import SuggestFromList
from textual.widgets import Input

from pbench.errors import Refusal
from pbench.runs.run import Run
from pbench.runs.status import EpisodeSummary
from pbench.store.labels import Label, add_tag, remove_tag
from pbench.text import natural_order, one_line
from pbench_tui.dialogs import Confirm, Dialog
from pbench_tui.page import Page
from pbench_tui.widgets.text import Line, text_input

TAG_KEYS = [
    Binding("#", "tag(False)", "Tag", tooltip="Give the last tag that you used, or remove it"),
    Binding("e", "tag(True)", "Note", tooltip="Choose a tag, and write a note with it"),
]


class _Judging(NamedTuple):
    """Tells apart the sets of model labels that a run may have."""

    rubric: str | None
    version: str | None
    judge: str | None

    @classmethod
    def of(cls, label: Label) -> "_Judging | None":
        return cls(label.rubric, label.rubric_sha256, label.judge) if label.source == "model" else None


class LabelChoice(NamedTuple):
    judging: _Judging | None  # None for a person's tag
    label: str | None  # None for any


_ANY_TAG = LabelChoice(None, None)


class RunLabels:
    """Works out what the grid shows and offers of a run's tags and model labels."""

    def __init__(self, by_sequence: Mapping[int, Sequence[Label]]) -> None:
        self.by_sequence = by_sequence
        self._sequences: dict[LabelChoice, set[int]] = {}
        labels = list(chain(*by_sequence.values()))
        for label in labels:
            self._sequences.setdefault(LabelChoice(_Judging.of(label), label.label), set()).add(label.sequence)
        self._sequences[_ANY_TAG] = {one.sequence for one in labels if one.source == "person"}
        self._latest = max((one for one in labels if one.source == "model"), key=lambda one: one.at, default=None)

    def sequences(self, choice: LabelChoice) -> set[int]:
        return self._sequences.get(choice, set())

    def choices(self) -> list[LabelChoice]:
        """Returns the tags and labels to filter by, tags first."""
        return sorted(self._sequences, key=lambda one: (tuple(map(str, one.judging or ())), one.label or ""))

    def signs(self, chosen: LabelChoice | None) -> tuple[dict[int | None, str], str]:
        """Returns each episode's signs, and their legend. Letters are of the chosen rubric, or else of the latest."""
        signs: dict[int | None, str] = dict.fromkeys(self.sequences(_ANY_TAG), "#")
        judging = (chosen and chosen.judging) or (self._latest and _Judging.of(self._latest))
        if not judging:
            return signs, ""
        letters: dict[str, str] = {}
        for label in sorted(str(one.label) for one in self._sequences if one.judging == judging):
            candidates = (one for one in label.lower() + string.ascii_letters if one in string.ascii_letters)
            letter = next((one for one in candidates if one not in letters), "?")
            letters[letter] = label
            for sequence in self.sequences(LabelChoice(judging, label)):
                signs[sequence] = signs.get(sequence, "") + letter
        legend = "  ".join(f"{letter} {label}" for letter, label in letters.items())
        return signs, one_line(f"Model-labelled: {legend}  ({self._name(judging)})")

    def title(self, choice: LabelChoice) -> str:
        if choice.judging:
            return f"{choice.label} (model-labelled: {self._name(choice.judging)})"
        return f"#{choice.label}" if choice.label else "any tag"

    def _name(self, judging: _Judging) -> str:
        judgings = {one.judging for one in self._sequences if one.judging}
        has_versions = any(one.rubric == judging.rubric and one.version != judging.version for one in judgings)
        return f"{judging.rubric}{f' {str(judging.version)[:6]}' if has_versions else ''} by {judging.judge}"


class TagDialog(Dialog[tuple[str, str | None] | None]):
    """Asks for a tag and a note. It returns them, with None for the note if the tag is to be removed."""

    AUTO_FOCUS = "#note"
    BINDINGS = [Binding("up,down", "app.focus_next"), Binding("ctrl+r", "remove")]

    def __init__(self, title: str, tag: str, notes: Mapping[str, str], known: Sequence[str]) -> None:
        """Takes the tag to offer, the episode's own tags with their notes, and all the tags of its run."""
        self._tag = text_input(one_line(tag), suggester=SuggestFromList(known))
        self._note = text_input(one_line(notes.get(tag, "")), id="note", select_on_focus=False)
        self._notes, self._offered_note = notes, self._note.value
        super().__init__(
            one_line(title),
            Line(one_line(f"Its tags: {', '.join(notes) or 'none yet'}")),
            Horizontal(Line("Tag"), self._tag, classes="field"),
            Horizontal(Line("Note"), self._note, classes="field"),
            Line("Enter saves, Tab switches, Ctrl-R removes the tag, Escape goes back.", classes="hint"),
        )

    def on_input_changed(self, event: Input.Changed) -> None:
        if event.input is self._tag and self._note.value == self._offered_note:  # what was typed there stays
            self._note.value = self._offered_note = one_line(self._notes.get(event.value.strip(), ""))

    def on_input_submitted(self) -> None:
        tag, note = self._tag.value.strip(), self._note.value
        if not tag:
            self._tag.focus()
        else:  # a note that was not edited keeps its line breaks
            self.dismiss((tag, self._notes.get(tag, "") if note == self._offered_note else note.strip()))

    def action_remove(self) -> None:
        self.dismiss((self._tag.value.strip(), None))


async def tag_episode(page: Page, run: Run, episode: EpisodeSummary | None, with_dialog: bool) -> None:
    """Gives or removes a tag: the last one used, or the one that a dialog asks for."""
    if episode is None:
        return
    try:
        run.require_changeable()
        if episode.sequence is None:
            raise Refusal("The reference dropped this episode, so it has no row to tag.")
        match await _ask(page, run, episode, with_dialog):
            case str(tag), None:
                await to_thread(remove_tag, run.folder, episode.sequence, tag)
            case str(tag), str(note):
                await to_thread(add_tag, run.folder, episode.sequence, tag, note)
                page.pbench.tag = tag
    except (Refusal, OSError) as error:
        page.pbench.tell(str(error), "error")
    page.catch_up_soon()


async def _ask(page: Page, run: Run, episode: EpisodeSummary, with_dialog: bool) -> tuple[str, str | None] | None:
    app, tag = page.app, page.pbench.tag
    notes = {str(one.label): one.note or "" for one in run.labels().of(episode.sequence) if one.source == "person"}
    if with_dialog:
        known = {one_line(str(one.label)) for one in run.labels().current if one.source == "person"}
        offered = tag if tag in notes else next(iter(notes), tag)
        dialog = TagDialog(episode.key.title, offered, notes, sorted(known, key=natural_order))
        return await app.push_screen_wait(dialog)
    if tag not in notes:
        return tag, ""
    if notes[tag] and not await app.push_screen_wait(Confirm(f"Remove '{tag}' and its note?", notes[tag], "Remove")):
        return None
    return tag, None
