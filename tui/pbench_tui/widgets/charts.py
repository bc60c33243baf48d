"""States and charts of columns. Each says the same with and without colour."""

import math
from collections.abc import Sequence

from textual.content import Content
from textual.widget import Widget

from pbench.render.live import EIGHTHS
from pbench.text import one_line

_STATES = {
    "running": ("▶", "$text-primary"),
    "finished": ("✓", "$text-success"),
    "incomplete": ("!", "$text-warning"),
    "stopped": ("■", "$text-warning"),
    "halted": ("■", "$text-error"),
    "dead": ("✗", "$text-error"),
    "damaged": ("✗", "$text-error"),
}


def state_text(state: str) -> Content:
    """Returns a run's state with its sign."""
    sign, style = _STATES.get(state, ("·", ""))
    return Content.styled(f"{sign} {state}", style)


class Curve(Widget):
    """Draws percentages as columns, in whatever room it is given."""

    def __init__(self, title: str = "% failed by level") -> None:
        super().__init__()
        self.border_title = Content(title)
        self._values: Sequence[float] = ()
        self._top: float | None = None
        self._labels: Sequence[str] = ()

    def show(self, values: Sequence[float], top: float | None = None, labels: Sequence[str] = ()) -> None:
        """Shows a value for each label, by default each level. Curves that stand side by side need one `top`."""
        labels = labels or [str(level) for level in range(len(values))]
        if (values, top, labels) != (self._values, self._top, self._labels):
            self._values, self._top, self._labels = values, top, labels
            self.refresh()

    def render(self) -> Content:
        if not self._values:
            return Content.styled("No episode is scored yet.", "$text-muted")
        step = min(max(self.size.width // len(self._values), 2), max(8, *(len(one) + 1 for one in self._labels)))
        rows = max(self.size.height - 2, 1)
        top = max(self._top or max(self._values), 10)
        eighths = [math.ceil(value / top * rows * 8 - 0.01) for value in self._values]
        lines = [
            Content("").join(
                self._piece(value, filled - 8 * row, row, step)
                for value, filled in zip(self._values, eighths, strict=True)
            )
            for row in range(rows, -1, -1)
        ]
        labels = "".join(f"{one_line(one)[-max(step - 1, 2) :]:^{step - 1}}".ljust(step) for one in self._labels)
        return Content("\n").join([*lines, Content.styled(labels, "$text-muted")])

    @staticmethod
    def _piece(value: float, left: int, row: int, step: int) -> Content:
        """Returns one row of one column, whose value stands on top of it."""
        if left > 0:
            return Content.styled(EIGHTHS[min(left, 8)] * (step - 1) + " ", "$text-error")
        label = f"{value:.{1 if step > 5 else 0}f}" if left > -8 else ""
        return Content(f"{label:^{step - 1}}".ljust(step)[:step])
