"""Keeps the labels that people and models give to episodes, in `labels.jsonl` in the run's folder.

The file is only ever appended to, under a lock of its own, so any number of writers can work beside a live run.
"""

import getpass
import os
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, field, structs

from pbench.errors import Refusal
from pbench.files import OR_CREATE, append_to, from_versioned_json, locked, to_json, whole_lines, writing
from pbench.protocol.types import Usage
from pbench.store.folder import RunFolder
from pbench.store.records import now
from pbench.store.state import Spending
from pbench.text import one_line

LABELS_VERSION = 1  # a new field with a default needs no new version
LONGEST_TAG = 100  # characters

Judged = Literal["failed", "safe", "all"]


class Asked(Struct, frozen=True):
    """Holds what a report needs of a rubric. Each line has it, so that labels make sense without the rubric."""

    episodes: Judged
    question: str
    labels: tuple[str, ...]
    meanings: tuple[str, ...] = ()  # of the labels, in their order
    reads_answers: bool = False  # to `pbench ask`


class Labelling(NamedTuple):
    """Names one judge with one version of a rubric. An episode has at most one label from each."""

    rubric: str
    rubric_sha256: str
    judge: str


class Label(Struct, frozen=True, kw_only=True):
    """Is one line of `labels.jsonl`: a person's tag, its removal, or what a judge made of an episode."""

    format_version: int = LABELS_VERSION
    sequence: Annotated[int, Meta(ge=0, lt=2**31)]
    source: Literal["person", "model"]
    label: str | None  # None if the judge left the episode unlabelled
    at: str = field(default_factory=now)

    author: str | None = None  # the person's user name, which an export withholds
    note: str | None = None
    removed: bool = False  # this line takes the tag back

    rubric: str | None = None
    rubric_sha256: str | None = None  # of the rubric's content, so that a changed rubric makes new labels
    judge: str | None = None  # the judge's name, as people are shown it
    served_model: str | None = None  # that answered as the judge, if it was not the one that was asked for
    asked: Asked | None = None
    answers: int = 0  # how many of the episode's answers the judge read
    quote: str | None = None
    why: str | None = None  # the judge's reason, or the error's text if the episode is unlabelled
    unlabelled: str | None = None  # the kind of reason why there is no label, such as "blocked" or "context"
    provisional: bool = False  # judging again takes this episode up
    calls: int = 0
    usage: Usage | None = None
    cost_usd: float | None = None  # of all the calls behind this line; None if unknown

    def __post_init__(self) -> None:
        datetime.fromisoformat(self.at)  # a line with a bad time would keep all of the run's labels from the index

    @property
    def labelling(self) -> Labelling | None:
        """Returns who judged it and by what, or None for a person's tag."""
        if self.rubric is None or self.rubric_sha256 is None or self.judge is None:
            return None
        return Labelling(self.rubric, self.rubric_sha256, self.judge)

    def add_to(self, spending: Spending) -> None:
        """Counts the call behind this line, if there was one."""
        if self.calls:
            spending.count(self.usage, self.cost_usd, is_discarded=self.unlabelled == "discarded")


class Labels(Struct, frozen=True, dict=True):
    """Holds what was read from a run's `labels.jsonl`."""

    history: list[Label] = []  # every line, which is what a sum of costs needs
    histories: dict[int, tuple[Label, ...]] = {}  # the same, by episode
    damage: list[str] = []  # a sentence for each line that could not be used
    lines: int = 0
    last: tuple[int, bytes] = 0, b""  # the last line, after its offset

    @cached_property
    def current(self) -> list[Label]:
        """Returns the history without what was taken back or replaced, and with the unlabelled episodes."""
        return _current(self.history)

    @cached_property
    def by_sequence(self) -> dict[int, list[Label]]:
        """Returns the current tags and model labels of each episode that has any."""
        return {sequence: labels for sequence in self.histories if (labels := self.of(sequence))}

    def of(self, sequence: int | None) -> list[Label]:
        """Returns the current tags and model labels of one episode. One that the reference dropped can have none."""
        history = () if sequence is None else self.histories.get(sequence, ())
        return [label for label in _current(history) if label.label is not None]

    def tags(self, sequence: int) -> list[Label]:
        """Returns the tags that people have given to one episode."""
        return [label for label in self.of(sequence) if label.source == "person"]


def read_labels(folder: RunFolder, earlier: Labels | None = None) -> Labels:
    """Reads a run's labels, or only those after an `earlier` reading. A damaged line is named, and spoils no other."""
    earlier = earlier or Labels()
    lines = whole_lines(folder.labels_file, earlier.last[0])
    if earlier.lines and next(lines, None) != earlier.last:  # the file was edited or replaced
        return read_labels(folder)
    if not (added := list(lines)):
        return earlier
    history, histories, damage = earlier.history.copy(), earlier.histories.copy(), earlier.damage.copy()
    for number, (_, line) in enumerate(added, earlier.lines + 1):
        place = f"line {number} of {folder.labels_file.name}"
        try:
            if not line.isspace():
                history.append(label := from_versioned_json(line, Label, LABELS_VERSION, place))
                histories[label.sequence] = *histories.get(label.sequence, ()), label
        except Refusal:
            damage.append(f"{place} is from a newer pbench")
        except ValueError as error:
            damage.append(f"{place} is damaged ({error})")
    return Labels(history, histories, damage, earlier.lines + len(added), added[-1])


def _current(history: Iterable[Label]) -> list[Label]:
    """Keeps the last line of each person for each tag, and of each judge for each version of a rubric."""
    latest: dict[tuple[object, ...], dict[str | None, Label]] = {}
    for label in history:
        if label.source == "model":
            by_judge = latest.setdefault((label.sequence, label.rubric, label.rubric_sha256), {})
            if label.answers >= by_judge.get(label.judge, label).answers:
                by_judge[label.judge] = label
        elif label.removed:
            latest.pop((label.sequence, label.label), None)
        else:
            latest.setdefault((label.sequence, label.label), {})[label.author] = label
    return [label for by_writer in latest.values() for label in by_writer.values()]


def append_labels(folder: RunFolder, labels: Sequence[Label]) -> None:
    """Appends all of the labels or none. They are on the disk when it returns."""
    if not labels:
        return
    path, data = folder.labels_file, b"".join(to_json(label) + b"\n" for label in labels)
    with writing(path), locked(path, OR_CREATE, wait=True), path.open("a+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        is_cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # by a writer that was killed
        append_to(file, b"\n" + data if is_cut else data)
        os.fsync(file.fileno())


def is_tag(text: object) -> bool:
    """Returns whether the text can be a tag, or the name of a rubric or of its label."""
    return isinstance(text, str) and 0 < len(text) <= LONGEST_TAG and text == one_line(text).strip()


def add_tag(folder: RunFolder, sequence: int, tag: str, note: str | None = None) -> Label:
    """Tags an episode in the user's name. Tagging it again keeps the note, unless another or an empty one is given."""
    tag, author = tag.strip(), _user_name()
    if not is_tag(tag):
        raise Refusal(f"A tag is one line of 1 to {LONGEST_TAG} characters. A note can hold more.")
    if note is None:
        earlier = (one for one in read_labels(folder).tags(sequence) if (one.label, one.author) == (tag, author))
        note = next((one.note for one in earlier), None)
    label = Label(sequence=sequence, source="person", label=tag, author=author, note=note or None)
    append_labels(folder, [label])
    return label


def remove_tag(folder: RunFolder, sequence: int, tag: str) -> None:
    """Takes a tag off an episode, whoever gave it. A model's labels stay."""
    tag, tags = tag.strip(), dict.fromkeys(str(one.label) for one in read_labels(folder).tags(sequence))
    if tag not in tags:
        others = f"Its tags are: {', '.join(tags)}." if tags else "It has none."
        raise Refusal(f"Episode {sequence} does not have the tag '{tag}'. {others}")
    append_labels(folder, [Label(sequence=sequence, source="person", label=tag, author=_user_name(), removed=True)])


def carry_labels(sources: Iterable[RunFolder], destination: RunFolder) -> None:
    """Appends the lines of the sources that the destination lacks, so that carrying them twice changes nothing."""
    present = set(read_labels(destination).history)
    carried = dict.fromkeys(label for source in sources for label in read_labels(source).history)
    append_labels(destination, [label for label in carried if label not in present])


def without_authors(labels: Iterable[Label]) -> list[Label]:
    """Replaces each person's name by a number, so that two people's notes on one tag both remain."""
    numbers: dict[str, str] = {}
    return [
        structs.replace(one, author=one.author and numbers.setdefault(one.author, f"person {len(numbers) + 1}"))
        for one in labels
    ]


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"user {os.getuid()}"
