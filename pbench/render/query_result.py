"""Turns the rows of a query into JSON, cells and text."""

import json
import math
from collections.abc import Sequence
from datetime import date, time
from decimal import Decimal
from typing import Any

from pbench.render.tables import Cell
from pbench.text import one_line

_LONGEST_TEXT = 400  # characters of a cell that a screen could show


def plain_value(value: Any) -> Any:
    """Turns a value from DuckDB into one that JSON can hold."""
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else None
        case Decimal():
            return float(value)
        case list() | tuple():
            return [plain_value(item) for item in value]
        case dict():
            return {str(name): plain_value(item) for name, item in value.items()}
        case date() | time():
            return value.isoformat()
        case bytes():
            return value.decode(errors="backslashreplace")
    return str(value)


def cell_value(value: Any) -> Cell:
    """Turns a value from DuckDB into the cell of a table."""
    plain = value if isinstance(value, float) else plain_value(value)
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, bool | list | dict) else plain


def column_texts(column: Sequence[Cell]) -> list[str]:
    """Returns a column as text. Its fractions get the same number of digits, so that their points line up."""
    short = [f"{cell:.4g}" if abs(cell) < 1 else f"{round(cell, 3):.12g}" for cell in column if isinstance(cell, float)]
    digits = max((len(text.partition(".")[2]) for text in short), default=0)
    form = ".6g" if any("e" in text for text in short) else f".{digits}f"

    def as_text(cell: Cell) -> str:
        if cell is None:
            return "NULL"
        return format(cell, form) if isinstance(cell, float) else one_line(str(cell)[:_LONGEST_TEXT])

    return list(map(as_text, column))
