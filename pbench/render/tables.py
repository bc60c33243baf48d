"""Writes a table for a terminal, a paper or a spreadsheet. In each of them text stays text."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.text import Text

from pbench.render.latex import latex_text
from pbench.stats import Bounds, Estimate
from pbench.text import one_line, printable

Format = Literal["md", "csv", "latex"]
Cell = str | int | float | Estimate | None
Record = dict[str, Cell]  # a row, by its headings

_GAP = 2  # cells between a terminal's columns
_MOST_INTERVALS_ABREAST = 2  # in LaTeX; with more columns of them, each goes under its value, so that a page holds it


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()  # beneath it, where the format has room for them
    digits: int | None = 1  # after the point, for people; None leaves numbers as they are
    estimates: Collection[str] = ()  # the headings that take three columns in CSV, even where no row has a value
    numbers: Collection[str] = ()  # the headings of texts that are set as numbers are, such as "$1.20"
    breaks: Collection[int] = ()  # the rows above which a line is drawn
    records: Sequence[Record] = ()  # the rows of its CSV, if programs are given more than people

    @classmethod
    def of(cls, shown: Sequence[Record], notes: Sequence[str] = (), **more: Any) -> "Table":
        """Returns a table of these rows. A column that is empty throughout is left out."""
        found = dict.fromkeys(heading for row in shown for heading in row)
        headings = [name for name in found if any(row.get(name) not in (None, "") for row in shown)]
        return cls(headings, [[row.get(name) for name in headings] for row in shown], notes, **more)

    def with_column(self, heading: str, texts: Iterable[object]) -> "Table":
        """Returns the table with a last column of these texts, unless all are empty."""
        cells = [str(text) if text else None for text in texts]
        rows = [[*row, cell] for row, cell in zip(self.rows, cells, strict=True)]
        return replace(self, headings=[*self.headings, heading], rows=rows) if any(cells) else self

    def is_numeric(self, column: int) -> bool:
        return self.headings[column] in self.numbers or not any(isinstance(row[column], str) for row in self.rows)

    def texts(self) -> list[list[str]]:
        return [[cell_text(cell, self.digits) for cell in row] for row in self.rows]


def cell_text(cell: Cell, digits: int | None = 1) -> str:
    if isinstance(cell, Estimate):
        return f"{cell_text(cell.value, digits)} ({interval(cell, digits)})"
    if isinstance(cell, float) and digits is not None:
        return f"{cell:z.{digits}f}"
    return "" if cell is None else printable(str(cell))


def interval(estimate: Estimate, digits: int | None = 1) -> str:
    if estimate.too_few:
        return "too few"
    return f"{cell_text(float(estimate.low), digits)} to {cell_text(float(estimate.high), digits)}"


def bounds_cells(bounds: Bounds | None) -> Record:
    """Returns the two cells that bounds take in CSV."""
    return {"bounds_low": bounds.low if bounds else None, "bounds_high": bounds.high if bounds else None}


def joined(*notes: object) -> str:
    """Returns the notes that are not empty, for one cell."""
    return "; ".join(str(note) for note in notes if note)


def as_rich(table: Table, styles: Mapping[tuple[str, Cell], str] | None = None) -> RenderableType:
    """Returns the table for a terminal. `styles` are those of cells, by their heading and their text."""
    return _Fitted(table, styles or {})


@dataclass(frozen=True)
class _Fitted:
    """Fits a table to its room. It wraps texts, then puts intervals under their values, and only then cuts a word."""

    table: Table
    styles: Mapping[tuple[str, Cell], str]

    def __rich_console__(self, _console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        table, room = self.table, options.max_width - _GAP * (len(self.table.headings) - 1)
        numeric = [table.is_numeric(at) for at in range(len(table.headings))]
        headings = [Text(printable(heading)) for heading in table.headings]
        for joint in " \n":
            rows = [[self._text(*pair, joint) for pair in zip(table.headings, row, strict=True)] for row in table.rows]
            columns = [[text.plain for text in column] for column in zip(headings, *rows, strict=True)]
            widths = [_widest(column, "\n") for column in columns]
            least = [
                max(_widest(column[:1], None), _widest(column[1:], "\n" if is_numeric else None))
                for column, is_numeric in zip(columns, numeric, strict=True)
            ]
            if sum(least) <= room:
                break
        widths = [min(width, max(room, 1)) for width in widths]
        for _ in range(sum(widths) - room):
            at = max(range(len(widths)), key=lambda at: (max(widths[at] - least[at], 0), not numeric[at], widths[at]))
            widths[at] = max(widths[at] - 1, 1)
        drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0))
        for heading, width, is_numeric in zip(headings, widths, numeric, strict=True):
            drawn.add_column(heading, width=width, justify="right" if is_numeric else "left", overflow="fold")
        for at, row in enumerate(rows, 1):
            drawn.add_row(*row, end_section=at in table.breaks)
        yield drawn

    def _text(self, heading: str, cell: Cell, joint: str) -> Text:
        digits = self.table.digits
        if isinstance(cell, Estimate):
            return Text.assemble(cell_text(cell.value, digits), (f"{joint}({interval(cell, digits)})", "dim"))
        return Text(cell_text(cell, digits).expandtabs(), self.styles.get((heading, cell), ""))


def _widest(texts: Iterable[str], separator: str | None) -> int:
    return max((cell_len(part) for text in texts for part in text.split(separator)), default=1)


def caveat_list(caveats: Sequence[str]) -> RenderableType:
    grid = rich.table.Table.grid("", rich.table.Column(overflow="fold"), padding=(0, 1))
    for caveat in caveats:
        grid.add_row("-", Text(printable(caveat)), style="yellow")
    return grid if caveats else Group()


def notes_view(notes: Sequence[str]) -> RenderableType:
    """Returns a table's first note, which says what its figures are, and under it the others as caveats."""
    return Group(*(Text(printable(note), "dim") for note in notes[:1]), caveat_list(notes[1:]))


def as_text(table: Table, form: Format) -> str:
    return {"md": _markdown, "csv": _csv, "latex": _latex}[form](table)


def markdown_text(text: str) -> str:
    """Returns the text on one line, and with nothing that Markdown or HTML would act on."""
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", printable(text)).replace("\n", " ")


def _markdown(table: Table) -> str:
    rule = ["---:" if table.is_numeric(index) else "---" for index in range(len(table.headings))]
    heading, *rows = ([markdown_text(text) for text in row] for row in (table.headings, *table.texts()))
    lines = [f"| {' | '.join(row)} |" for row in (heading, rule, *rows)]
    notes = [f"- {markdown_text(note)}" for note in table.notes]
    return "\n".join([*lines, *([""] if notes else []), *notes, ""])


def _latex(table: Table) -> str:
    def line(row: Sequence[str]) -> str:
        return " & ".join(map(latex_text, row)) + r" \\"

    alignment = "".join("r" if table.is_numeric(index) else "l" for index in range(len(table.headings)))
    lines = [f"\\begin{{tabular}}{{{alignment}}}", r"\hline", line(table.headings), r"\hline"]
    is_stacked = any(sum(isinstance(cell, Estimate) for cell in row) > _MOST_INTERVALS_ABREAST for row in table.rows)
    for at, (row, texts) in enumerate(zip(table.rows, table.texts(), strict=True)):
        if at in table.breaks:
            lines.append(r"\hline")
        if is_stacked and any(under := [isinstance(cell, Estimate) and interval(cell, table.digits) for cell in row]):
            values = [cell.value if isinstance(cell, Estimate) else cell for cell in row]
            lines.append(line([cell_text(value, table.digits) for value in values]))
            lines.append(" & ".join(f"{{\\scriptsize ({text})}}" if text else "" for text in under) + r" \\")
        else:
            lines.append(line(texts))
    lines += [r"\hline", r"\end{tabular}"]
    lines += ["% " + one_line(note).replace("^^", "^ ^") for note in table.notes]
    return "\n".join([*lines, ""])


def _csv(table: Table) -> str:
    """Returns the table as CSV, in which an estimate takes three columns and numbers keep all their digits."""
    if table.records:
        table = replace(table, headings=list(table.records[0]), rows=[list(one.values()) for one in table.records])
    wide = [heading in table.estimates for heading in table.headings]
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(
        _not_a_formula(heading + ending)
        for heading, is_wide in zip(table.headings, wide, strict=True)
        for ending in (("", "_low", "_high") if is_wide else ("",))
    )
    for row in table.rows:
        writer.writerow(part for cell, is_wide in zip(row, wide, strict=True) for part in _parts(cell, is_wide))
    return file.getvalue()


def _parts(cell: Cell, is_wide: bool) -> Sequence[Cell]:
    if isinstance(cell, Estimate):
        return cell.value, cell.low, cell.high
    plain = _not_a_formula(cell) if isinstance(cell, str) else cell
    return (plain, None, None) if is_wide else (plain,)


def _not_a_formula(text: str) -> str:
    """Returns the text so that a spreadsheet does not run it as a formula."""
    return f"'{printable(text)}" if text.lstrip().startswith(("=", "+", "-", "@")) else printable(text)
