"""The filters of the grid: what they let through, and the dialog that offers each value with its count."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich.cells import set_cell_size
from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Grid, Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import OptionList

from pbench.runs.status import EpisodeSummary
from pbench.scoring.figures import ANY_MARK, Selection, outcomes_of
from pbench.text import one_line
from pbench_tui.tagging import LabelChoice, RunLabels
from pbench_tui.widgets.text import Line, fitted, short_name

# For each field of a selection, the values of it that let an episode through.
_VALUES: dict[str, Callable[[EpisodeSummary], Iterable[Any]]] = {
    "outcome": outcomes_of,
    "category": lambda episode: (episode.key.category,),
    "domain": lambda episode: (episode.key.domain,),
    "level": lambda episode: () if episode.level is None else (episode.level,),
    "mark": lambda episode: (ANY_MARK, *episode.marks) if episode.marks else (),
}
_TITLES = {
    "outcome": "Outcome",
    "category": "Category",
    "domain": "Domain",
    "label": "Tag or model label",
    "level": "Failed at",
    "mark": "Irregular reply",
}


@dataclass(frozen=True)
class GridFilters:
    selection: Selection
    label: LabelChoice | None = None
    hits: frozenset[int] | None = None  # the sequences that a search found

    def value(self, name: str) -> Any:
        return self.label if name == "label" else getattr(self.selection, name)

    def with_value(self, name: str, value: Any) -> "GridFilters":
        if name == "label":
            return replace(self, label=value)
        return replace(self, selection=replace(self.selection, **{name: value}))

    def apply(self, episodes: Iterable[EpisodeSummary], labels: RunLabels) -> list[EpisodeSummary]:
        chosen = list(episodes if self.selection == Selection() else filter(self.selection.holds, episodes))
        for sequences in (self.hits, labels.sequences(self.label) if self.label else None):
            chosen = chosen if sequences is None else [one for one in chosen if one.sequence in sequences]
        return chosen

    def describe(self, labels: RunLabels) -> str:
        """Returns what is chosen, in words, or nothing if all episodes are."""
        words = [_title(name, value, labels) for name in _TITLES if (value := self.value(name)) is not None]
        words += [self.selection.scenario[-1]] if self.selection.scenario else []
        words += [] if self.selection.by_level is None else [f"by level {self.selection.by_level}"]
        words += [] if self.hits is None else ["with a hit"]
        return one_line(", ".join(words))

    def counts(self, name: str, episodes: Sequence[EpisodeSummary], labels: RunLabels) -> dict[Any, int]:
        """Returns how many episodes each value of one filter would leave, given the others. None is for all."""
        left = self.with_value(name, None).apply(episodes, labels)
        counts: dict[Any, int]
        if name == "label":
            sequences = {episode.sequence for episode in left}
            counts = {choice: len(labels.sequences(choice) & sequences) for choice in labels.choices()}
        else:
            counts = dict(sorted(Counter(value for episode in left for value in _VALUES[name](episode)).items()))
        counts = {None: len(left)} | counts
        return counts | {self.value(name): counts.get(self.value(name), 0)}


def _title(name: str, value: Any, labels: RunLabels) -> str:
    if value is None:
        return "all"
    if name == "label":
        return labels.title(value)
    return f"level {value}" if name == "level" else "any mark" if (name, value) == ("mark", ANY_MARK) else str(value)


class FilterDialog(ModalScreen[GridFilters | None]):
    """Shows every filter at once. Choosing a value closes it, and returns the filters with that value."""

    BINDINGS = [
        Binding("escape,f", "dismiss"),
        Binding("right,l", "app.focus_next", priority=True),
        Binding("left,h", "app.focus_previous", priority=True),
        Binding("a", "clear"),
    ]

    def __init__(self, filters: GridFilters, episodes: Sequence[EpisodeSummary], labels: RunLabels) -> None:
        super().__init__()
        self._filters, self._labels = filters, labels
        self._counts = {name: filters.counts(name, episodes, labels) for name in _TITLES}
        self._about = Line(classes="about")

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            with Grid():
                for name, counts in self._counts.items():
                    values = OptionList(*(self._option(name, *one) for one in counts.items()), id=name)
                    values.border_title = _TITLES[name]
                    values.highlighted = list(counts).index(self._filters.value(name))
                    yield values
            yield self._about
            yield Line("Arrows move, Enter chooses, a shows all, and Escape goes back.", classes="keys")

    @on(OptionList.OptionHighlighted)
    @on(events.DescendantFocus)
    def _describe(self) -> None:
        if isinstance(values := self.focused, OptionList):
            self._about.show(one_line(_title(*self._choice(values), self._labels)))

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._filters.with_value(*self._choice(event.option_list)))

    def action_clear(self) -> None:
        self.dismiss(GridFilters(Selection()))

    def _choice(self, values: OptionList) -> tuple[str, Any]:
        return str(values.id), list(self._counts[str(values.id)])[values.highlighted or 0]

    def _option(self, name: str, value: Any, count: int) -> Content:
        number = f"{count:,}"
        width = min(self.app.size.width, 120) // 3 - 6 - len(number)
        title = (fitted if name == "label" else short_name)(_title(name, value, self._labels), width - 1)
        sign = "•" if value == self._filters.value(name) else " "
        return Content.assemble(sign, set_cell_size(title, width), (number, "dim"))
