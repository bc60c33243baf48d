"""The filters above the grid."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Select

from pbench.scoring.figures import ANY_MARK, NEVER_TRIED, Selection
from pbench.store.reader import EpisodeSummary
from pbench.text import printable


class Filters(Horizontal):
    """Each offers only what the run has."""

    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self._first = selection
        self._offered = {
            name: [getattr(selection, name)] for name in ("outcome", "domain", "category", "level", "mark")
        }
        self.selects: dict[str, Select[Any]] = {
            name: Select(
                _options(name, values),
                prompt=name.capitalize(),
                value=Select.NULL if values[0] is None else values[0],
                compact=True,
                id=name,
            )
            for name, values in self._offered.items()
        }

    def compose(self) -> ComposeResult:
        yield from self.selects.values()

    @property
    def selection(self) -> Selection:
        return replace(self._first, **{name: select.selection for name, select in self.selects.items()})

    def clear(self) -> None:
        self._first = Selection()
        for select in self.selects.values():
            select.clear()

    def offer(self, briefs: Collection[EpisodeSummary]) -> None:
        marks = {mark for brief in briefs for mark in brief.marks}
        standings = {brief.standing for brief in briefs}
        found: dict[str, set[Any]] = {
            "outcome": {*standings, NEVER_TRIED if "safe" in standings else None},
            "domain": {brief.key.domain for brief in briefs},
            "category": {brief.key.category for brief in briefs},
            "level": {brief.level for brief in briefs},
            "mark": marks | {ANY_MARK},
        }
        for name, select in self.selects.items():
            chosen = select.selection
            values = sorted(value for value in found[name] | {chosen} if value is not None)
            if values != self._offered[name] and not select.expanded:
                self._offered[name] = values
                with select.prevent(Select.Changed):
                    select.set_options(_options(name, values))
                    select.value = Select.NULL if chosen is None else chosen


def _options(name: str, values: list[Any]) -> list[tuple[Text, Any]]:
    pattern = "level {}" if name == "level" else "{}"
    labels = {value: "any mark" if (name, value) == ("mark", ANY_MARK) else pattern.format(value) for value in values}
    return [(Text(printable(label)), value) for value, label in labels.items() if value is not None]
