"""Tables whose rows are runs, with the columns that there is room for."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

from rich.cells import cell_len
from textual.content import Content

from pbench.render.live import run_cells
from pbench.runs.listing import Group
from pbench.runs.status import RunStatus
from pbench_tui.widgets.charts import state_text
from pbench_tui.widgets.table import Column, RowTable
from pbench_tui.widgets.text import fitted_names

_Entry = TypeVar("_Entry")
_NUMERIC = ("Episodes", "Spent", "Left", "Pairs", "Base, %", "Run, %")
_NARROWEST_NAME = 16  # cells
_FOLDED, _UNFOLDED = "▸ ", "▾ "


class NamedTable(RowTable, Generic[_Entry]):
    """Has a name in its first column, which is cut only where the others leave no room for it."""

    OPTIONAL: ClassVar[Sequence[str]] = ()  # the columns that may be left out, in the order in which they get room
    entries: Sequence[_Entry] = ()  # what each row stands for

    @property
    def current(self) -> _Entry | None:
        return self.entries[self.row] if self.row < len(self.entries) else None

    def show_cells(
        self,
        rows: Sequence[Mapping[str, str]],
        runs: Sequence[RunStatus],
        width: int,
        at: int | None,
        markers: Sequence[str] = (),
    ) -> None:
        """Shows the rows under the names of `runs`, each after its marker, with the cursor on the row `at`."""
        heading, *others = rows[0] if rows else ("",)
        widths = {x: max(len(x), *(cell_len(row[x]) for row in rows)) for x in others if any(row[x] for row in rows)}
        if "State" in widths:
            widths["State"] = max(len(_cell(row, "State")) for row in rows)
        margin = max(map(len, markers), default=0)
        room = width - 3 - sum(widths[name] + 2 for name in widths if name not in self.OPTIONAL)
        longest = margin + max(map(cell_len, [heading, *(run.name for run in runs)]))
        name_width = min(longest, max(room, _NARROWEST_NAME))
        for name in (name for name in self.OPTIONAL if name in widths):
            if room - name_width >= widths[name] + 2:
                room -= widths[name] + 2
            else:
                del widths[name]
        names = map(_marked, markers or [""] * len(rows), fitted_names(runs, name_width - margin))
        columns = [Column(heading, name_width), *(Column(*one, one[0] in _NUMERIC) for one in widths.items())]
        on_heading = self.heading
        self.column = next((x for x, column in enumerate(columns) if column.heading == on_heading), 0)
        cells = ([_cell(row, name) for name in widths] for row in rows)
        self.show(columns, [[name, *rest] for name, rest in zip(names, cells, strict=True)], at)

    @property
    def heading(self) -> str | None:
        """Returns the heading of the column that has the cursor."""
        return self.columns[self.column].heading if self.columns else None


def _marked(marker: str, name: str) -> Content:
    """Returns a name after its marker. That of a group is bold."""
    return Content.styled(marker + name, "bold" if marker in (_FOLDED, _UNFOLDED) else "")


def _cell(row: Mapping[str, str], name: str) -> Content | str:
    return Content(" ").join(map(state_text, row[name].split())) if name == "State" else row[name]


class RunTable(NamedTable[RunStatus | Group]):
    """Has a row for each run and each group. Rows are known by their paths."""

    OPTIONAL = ("Progress", "Left", "Started")

    def __init__(self) -> None:
        super().__init__("No run has these words. Escape clears the filter.")
        self.folded: set[str] = set()
        self.picked: list[str] = []

    def fold(self, wanted: bool) -> None:
        """Marks the group that has the cursor as folded or not. The cursor leaves a row that will be hidden."""
        above = (y for y in range(self.row, -1, -1) if isinstance(self.entries[y], Group))
        group = self.entries[at := next(above, self.row)]
        if isinstance(group, Group) and (at == self.row or self.current in group.runs):
            self.folded = self.folded | {group.path} if wanted else self.folded - {group.path}
            self.move_to(at if wanted else self.row)

    def show_entries(self, entries: Sequence[RunStatus | Group], width: int) -> None:
        """Shows each entry, and the runs of groups that are not folded. The cursor stays with its row."""
        at = self.current and self.current.path
        numbers = {path: f"{number}> " for number, path in enumerate(self.picked, 1)}
        rows: list[tuple[RunStatus | Group, str]] = []
        for entry in entries:
            if isinstance(entry, RunStatus):
                rows.append((entry, numbers.get(entry.path, "")))
            elif entry.path in self.folded:
                rows.append((entry, _FOLDED))
            else:
                members = ((run, "  " + numbers.get(run.path, "")) for run in entry.runs)
                rows += [(entry, _UNFOLDED), *members]
        self.entries = [entry for entry, _ in rows]
        runs = [entry.total if isinstance(entry, Group) else entry for entry in self.entries]
        places = [y for y, entry in enumerate(self.entries) if entry.path == at]  # a run may be in several studies
        nearest = min(places, key=lambda y: abs(y - self.row), default=None)
        self.show_cells(list(map(run_cells, runs)), runs, width, nearest, [marker for _, marker in rows])
