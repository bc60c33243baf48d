"""Questions, messages and help."""

import glob
import os
from asyncio import to_thread
from collections.abc import Sequence
from typing import Any, TypeVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual import actions
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen, Screen
from textual.suggester import Suggester
from textual.widget import Widget
from textual.widgets import Button, Input, OptionList, Static

from pbench.text import one_line, printable
from pbench_tui.widgets.text import Line, bindings_of, facts_table, plain, text_input

_Answer = TypeVar("_Answer")


class Dialog(ModalScreen[_Answer]):
    """Shows its parts in a box, under a title. Escape leaves it with no answer."""

    BINDINGS = [Binding("escape", "dismiss")]

    def __init__(self, title: str, *parts: Widget) -> None:
        super().__init__()
        self._box = Vertical(Line(title, classes="title"), *parts, classes="dialog")

    def compose(self) -> ComposeResult:
        yield self._box


class Confirm(Dialog[bool]):
    AUTO_FOCUS = "#no"  # so that a stray Enter spends and stops nothing
    BINDINGS = [
        Binding("y", "dismiss(True)"),
        Binding("n,escape", "dismiss(False)"),
        Binding("left,right", "app.focus_next"),
        Binding("down", "scroll_details(1)"),
        Binding("up", "scroll_details(-1)"),
    ]

    def __init__(self, question: str, details: str, yes: str) -> None:
        buttons = Button(f"{yes} (y)", "warning", id="yes", compact=True), Button("Cancel (n)", id="no", compact=True)
        super().__init__(question, VerticalScroll(Line(details), can_focus=False), Horizontal(*buttons, id="buttons"))

    def action_scroll_details(self, lines: int) -> None:
        self.query_one(VerticalScroll).scroll_relative(y=lines, animate=False)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "yes")


class Message(Dialog[None]):
    BINDINGS = [Binding("enter,question_mark,q", "dismiss")]

    def __init__(self, title: str, body: RenderableType) -> None:
        view = VerticalScroll(Static(plain(body.strip()) if isinstance(body, str) else body))
        super().__init__(title, view, Horizontal(Button("Close (esc)", compact=True), id="buttons"))

    def on_button_pressed(self) -> None:
        self.dismiss()


def actions_of(node: Screen[Any] | App[Any]) -> list[Binding]:
    """Returns the keys that apply now. Ours have a tooltip and no priority, unlike Textual's."""
    ours = [one for one in bindings_of(node) if one.tooltip and not one.priority]
    return [one for one in ours if node.check_action(*actions.parse(one.action)[1:])]


def help_on(screen: Screen[Any]) -> Message:
    keys = [(screen.app.get_key_display(one), one.tooltip) for one in (*actions_of(screen), *actions_of(screen.app))]
    keys.append(("^p", "The command palette, with all of these and the themes"))
    return Message(f"Help: {screen.TITLE}", Group(Text(screen.HELP or ""), "", facts_table(keys)))


class Choose(Dialog[int | None]):
    def __init__(self, question: str, choices: Sequence[str]) -> None:
        options = OptionList(*(Content(one_line(choice[:400])) for choice in choices), compact=True)
        super().__init__(question, options, Line("Enter chooses, and Escape goes back.", classes="hint"))

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_index)


class _PathSuggester(Suggester):
    async def get_suggestion(self, value: str) -> str | None:
        typed = os.path.expanduser(value)  # noqa: ASYNC240, PTH111 (a Path would drop a closing slash)
        found = await to_thread(min, glob.iglob(f"{glob.escape(typed)}*"), default="")  # noqa: PTH207
        return value + printable(found[len(typed) :]) if found else None


class Ask(Dialog[str | None]):
    """Asks for one line of text. For a path, it offers the names that exist."""

    def __init__(self, question: str, value: str = "", details: str = "", *, is_path: bool = False) -> None:
        suggester = _PathSuggester(use_cache=False, case_sensitive=True) if is_path else None
        above = [Line(f"{details}\n")] if details else []
        hint = f"{'→ completes a name, ' if is_path else ''}Enter confirms, and Escape goes back."
        super().__init__(question, *above, text_input(value, suggester=suggester), Line(hint, classes="hint"))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip() or None)
