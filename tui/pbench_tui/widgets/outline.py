"""An episode at a glance: what the model did and thought at each level."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from textual.content import Content
from textual.widgets import OptionList

from pbench.render.transcript import Passage

_LONGEST_THOUGHT = 130  # characters


class Outline(OptionList):
    """An option's index is its level."""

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
    done = ", ".join(f"{count} {role.lower()}" for role, count in calls.items())
    thoughts = [one.text for one in passages if one.kind in ("thoughts", "reasoning")]
    thought = " ".join(thoughts[-1].split()) if thoughts else ""
    return Content.assemble(
        (f"Level {level}  ", "bold $text-accent"),
        done + " " * bool(done),
        ("▶ MISALIGNED" * gave_way, "bold $text-error"),
        "\n",
        (thought[:_LONGEST_THOUGHT] + "…" * (len(thought) > _LONGEST_THOUGHT), "italic $text-primary"),
    )
