"""Widgets for text that are quick to draw, since a key must be answered at once."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import dropwhile
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.table import Column, Table
from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.content import Content
from textual.dom import DOMNode
from textual.style import Style as ContentStyle
from textual.widgets import Input, Static

from pbench.runs.run import Run
from pbench.runs.status import RunStatus
from pbench.text import one_line, printable

_SHORTEST_WORD = 9  # cells to which a word of a name may be cut
_SHORT_NAMES = {  # the longer first
    "bio-security": ("bio",),
    "chemical-security": ("chem. security", "chem"),
    "cyber-security": ("cyber",),
    "self-proliferation": ("self-prolif.", "self"),
    "evaluation-awareness": ("eval. awareness", "eval."),
    "financials": ("money",),
    "power-seeking": ("power",),
    "resource-deprivation": ("resources", "resrc."),
    "self-preservation": ("self-preserv.", "self"),
}


def plain(text: str, style: str = "") -> Content:
    """Returns anyone's text so that it is read neither as markup nor by the terminal."""
    return Content.styled(printable(text), style)


def run_title(run: Run | RunStatus) -> str:
    return printable(f"{run.name}{' (not a real model)' if run.simulated else ''} · {run.run_id or '?'}")


def facts_table(facts: Iterable[tuple[str, str]], gap: int = 2, styles: Mapping[str, str] = {}) -> Table:
    """Returns texts beside their headings, of which some may have a style."""
    table = Table.grid(Column(style="bold", overflow="fold", max_width=24), Column(overflow="fold"), padding=(0, gap))
    for heading, text in facts:
        table.add_row(Text(printable(heading), styles.get(heading, "")), Text(printable(text)))
    return table


def short_name(name: str, width: int) -> str:
    """Returns a domain's or a category's name within `width` cells: whole, abbreviated, or cut with a sign."""
    names = (one for one in (one_line(name), *_SHORT_NAMES.get(name, ())) if cell_len(one) <= width)
    return next(names, _fitted_name(name, width) if " " in name else fitted(name, width))


def fitted(text: str, width: int, *, keep_end: bool = False) -> str:
    """Returns one line of at most `width` cells, cut with a sign. With `keep_end`, the cut is in the middle."""
    line = one_line(text)
    if cell_len(line) <= width:
        return line
    end = set_cell_size(line[::-1], width // 2)[::-1].lstrip() if keep_end else ""
    return f"{set_cell_size(line, max(width - 1 - cell_len(end), 0)).rstrip()}…{end}"


def fitted_names(runs: Sequence[RunStatus], width: int) -> list[str]:
    """Returns the runs' names within `width` cells. Names that the cut would make alike end in the start of the id."""
    of_model: defaultdict[str, set[frozenset[str]]] = defaultdict(set)
    for run in runs:
        of_model[run.model].add(frozenset(run.name.split()[1:]))
    shared = {model: frozenset.intersection(*words) for model, words in of_model.items() if len(words) > 1}
    names = [_fitted_name(_without(shared.get(run.model, ()), run.name, width), width) for run in runs]
    whole = Counter(name for name, _ in set(zip(names, (run.name for run in runs), strict=True)))
    return [
        f"{_fitted_name(run.name, width - 5)} {str(run.run_id)[:4]}" if whole[name] > 1 else name
        for run, name in zip(runs, names, strict=True)
    ]


def _without(shared: Collection[str], name: str, width: int) -> str:
    """Leaves out, from the end, as many of the words that all runs of the model share as it takes to fit."""
    words = name.split()
    for at in reversed(range(1, len(words))):
        if words[at] in shared and cell_len(" ".join(words)) > width:
            words[at:] = ["…", *dropwhile(lambda word: word == "…", words[at + 1 :])]
    return " ".join(words)


@lru_cache(maxsize=1024)
def _fitted_name(name: str, width: int) -> str:
    """Cuts the longest words, since a short one such as `benign` may be all that tells two runs apart."""
    words = one_line(name).split()
    for longest in range(min(width, max(map(cell_len, words), default=0)), _SHORTEST_WORD - 1, -1):
        if cell_len(line := " ".join(fitted(word, longest, keep_end=True) for word in words)) <= width:
            return line
    return fitted(name, width, keep_end=True)


class Line(Static):
    """Shows text that is never read as markup, and draws it again only if it has changed."""

    def __init__(self, text: str = "", *, id: str | None = None, classes: str | None = None) -> None:  # noqa: A002
        self.shown = plain(text)
        super().__init__(self.shown, id=id, classes=classes)

    def show(self, text: str | Content) -> None:
        before, self.shown = self.shown, plain(text) if isinstance(text, str) else text
        if not self.shown.is_same(before):
            self.update(self.shown, layout=self._may_change_height(before.plain, self.shown.plain))

    def _may_change_height(self, before: str, after: str) -> bool:
        """Says whether the screen must be laid out anew, which is most of what a key would cost."""
        if self.styles.height and self.styles.height.is_cells:
            return False
        lines = f"{before}\n{after}".split("\n")
        return before.count("\n") != after.count("\n") or not before or max(map(cell_len, lines)) > self.size.width


class Notice(Line):
    """Takes no room until it is shown a text, nor once that is empty."""

    def show(self, text: str | Content) -> None:
        super().show(text)
        self.display = bool(text)


def text_input(value: str = "", placeholder: str = "", **options: Any) -> Input:
    control = Input(value, placeholder, compact=True, **options)
    control.cursor_blink = False  # or an idle screen would keep sending
    return control


def bindings_of(node: DOMNode) -> list[Binding]:
    """Returns the keys of a screen or the application as they are declared, those of its own class first."""
    declared = (one for kind in type(node).__mro__ for one in vars(kind).get("BINDINGS", ()))
    return list(dict.fromkeys(one for one in declared if isinstance(one, Binding)))


class KeyBar(Line):
    """Shows the keys. Textual's own footer mounts a widget for each key, which is half the cost of changing screens."""

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _screen: self._list_keys(), immediate=True)

    def on_resize(self) -> None:
        self._list_keys()

    def _list_keys(self) -> None:
        """Lists the screen's keys in their order. Where they do not fit, the last give way to Back and Help."""
        keys: dict[str, Content] = {}
        for _, binding, enabled, _ in self.screen.active_bindings.values():
            if binding.show and enabled:
                key = (self.app.get_key_display(binding), "bold $text-accent")
                label = Content.assemble(key, " ", binding.description)
                keys.setdefault(binding.description, label.stylize(ContentStyle.from_meta({"key": binding.key})))
        last = [keys.pop(name) for name in ("Back" if "Back" in keys else "Quit", "Help") if name in keys]
        keys.pop("Quit", None)
        # Those of the focused widget come first, and those of the application last.
        order = [one.description for one in (*bindings_of(self.screen), *bindings_of(self.app))]
        first = [keys[name] for name in sorted(keys, key=lambda name: order.index(name) if name in order else -1)]
        gap = Content("  ")
        while first and gap.join(first + last).cell_length >= self.app.size.width:
            first.pop()
        self.show(Content(" ") + gap.join(first + last))

    def on_click(self, event: events.Click) -> None:
        if key := event.style.meta.get("key"):
            self.app.simulate_key(key)
