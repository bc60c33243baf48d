"""One setting of `pbench run`, with room for its mistake."""

import shlex
from typing import Any

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.geometry import Size
from textual.suggester import Suggester
from textual.widgets import Checkbox, Input, Label, Select

from pbench.runner.settings import Flag
from pbench.text import printable
from pbench_tui.widgets.line import Line


class _Tick(Checkbox):
    def render(self) -> Content:
        """Textual's own on and off differ only in colour."""
        return Content("[x] on " if self.value else "[ ] off")

    def get_content_width(self, container: Size, viewport: Size) -> int:
        return 9


class Setting(Vertical):
    def __init__(self, flag: Flag, value: str = "", suggester: Suggester | None = None) -> None:
        super().__init__(id=flag.field)
        self.flag, self.mistake = flag, Line(classes="mistake")
        self.control: Input | Select[str] | Checkbox
        if flag.is_switch:
            self.control = _Tick(compact=True)
        elif flag.choices:
            others = [(choice, choice) for choice in flag.choices if choice != flag.default]
            self.control = Select(others, prompt=flag.default or "off", compact=True)
        else:
            hint = flag.default or (f"{flag.metavar} …" if flag.repeatable else flag.metavar)
            self.control = Input(value, placeholder=hint, suggester=suggester, compact=True)
            self.control.cursor_blink = False  # or an idle screen would keep sending

    def compose(self) -> ComposeResult:
        self.mistake.display = False
        yield Horizontal(Label(self.flag.name), self.control)
        yield self.mistake

    @property
    def value(self) -> Any:
        """None if it is left to its default. Raises ValueError on an open quote."""
        if isinstance(self.control, Select):
            return self.control.selection
        if isinstance(self.control, Checkbox):
            return self.control.value or None
        text = self.control.value.strip()
        return (tuple(shlex.split(text)) if self.flag.repeatable else text) or None

    def show_mistake(self, mistake: str) -> None:
        self.mistake.show(Text(printable(f"✗ {mistake}")))
        self.mistake.display = bool(mistake)
