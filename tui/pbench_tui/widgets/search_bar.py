"""The line in which a search is typed."""

from dataclasses import dataclass

from textual import on
from textual.binding import Binding
from textual.containers import Horizontal
from textual.message import Message
from textual.widgets import Input

from pbench.errors import Refusal
from pbench.runs.search import Pattern
from pbench.text import printable
from pbench_tui.routes import Search
from pbench_tui.widgets.text import Line, text_input

_SCOPES = {True: "in the model's words", False: "in all the text"}


class SearchBar(Horizontal):
    """Takes a pattern, and whether to look only at what the model wrote. It sends on only a pattern that is valid."""

    BINDINGS = [Binding("f2", "switch_scope", "Only the model's words, or all")]

    @dataclass
    class Submitted(Message):
        search: Search | None  # None for an empty line

    def __init__(self, search: Search) -> None:
        self.input = text_input(search.pattern, "A pattern, such as: being (tested|evaluated)")
        self._model_only, self._scope = search.model_only, Line(_SCOPES[search.model_only])
        super().__init__(self.input, self._scope)

    @property
    def search(self) -> Search:
        return Search(self.input.value.strip(), self._model_only)

    def action_switch_scope(self) -> None:
        self._model_only = not self._model_only
        self._scope.show(_SCOPES[self._model_only])

    @on(Input.Submitted)
    def submit(self) -> None:
        self.app.clear_notifications()  # or the complaint about the last pattern would cover this one's hits
        try:
            Pattern(self.search.pattern)
        except Refusal as refusal:
            self.notify(printable(str(refusal)), severity="error", markup=False)
        else:
            self.post_message(self.Submitted(self.search if self.search.pattern else None))
