"""Small signs that say the same with and without colour."""

from typing import Any

from rich.text import Text
from textual.app import App
from textual.color import Color

from pbench.stats import Estimate

_STATES = {
    "running": ("▶", "primary"),
    "finished": ("✓", "success"),
    "incomplete": ("!", "warning"),
    "stopped": ("■", "warning"),
    "halted": ("■", "error"),
    "dead": ("✗", "error"),
    "damaged": ("✗", "error"),
}


def state_text(app: App[Any], state: str) -> Text:
    """In a colour that reads in both the light and the dark theme."""
    sign, role = _STATES.get(state, ("·", None))
    return Text(f"{sign} {state}", Color.parse(getattr(app.current_theme, role) or "gray").hex6 if role else "")


def bar(share: float, width: int) -> str:
    filled = int(min(max(share, 0), 1) * width)
    return "━" * filled + "·" * (width - filled)


def interval_plot(estimate: Estimate | None, width: int) -> str:
    """On a scale of 0 to 100."""
    if estimate is None:
        return ""
    low, value, high = (round(end / 100 * (width - 1)) for end in (estimate.low, estimate.value, estimate.high))
    return "".join("●" if x == value else "─" if low <= x <= high else " " for x in range(width))
