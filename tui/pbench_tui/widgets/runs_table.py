"""The table of runs. It has more columns on a wider screen."""

from collections.abc import Sequence

from rich.text import Text
from textual.binding import Binding
from textual.coordinate import Coordinate
from textual.widgets import DataTable

from pbench.render.runs import particulars
from pbench.store.find import Listed
from pbench.text import dollars, duration, one_line
from pbench_tui.widgets.signs import bar, interval_plot, state_text

_SCALE = f"0{'50':^28}100"
# From this width on, the other columns take this much of it.
_WIDE, _WIDEST = (130, 108), (190, 165)
_NARROW_COLUMNS = 54


class RunsTable(DataTable[Text]):
    BINDINGS = [Binding("enter", "select_cursor", "Open")]  # to show in the footer

    def __init__(self) -> None:
        super().__init__(cursor_type="row", cursor_foreground_priority="css")
        self.runs: Sequence[Listed] = ()
        self._drawn: list[dict[str, Text]] = []

    @property
    def current(self) -> Listed | None:
        return self.runs[self.cursor_row] if self.cursor_row < len(self.runs) else None

    def show(self, runs: Sequence[Listed], picked: Sequence[str]) -> None:
        """The cursor stays with its run. `picked` are paths, in the order of picking."""
        at, self.runs = self.current, runs
        self._fill([self._cells(run, picked) for run in runs])
        paths = [run.path for run in runs]
        if at and at.path in paths and paths.index(at.path) != self.cursor_row:
            self.move_cursor(row=paths.index(at.path))

    def _fill(self, rows: list[dict[str, Text]]) -> None:
        """Only the cells that changed, so that the table keeps its place."""
        if [list(row) for row in rows] != [list(row) for row in self._drawn]:
            self.clear(columns=True)
            for heading in rows[0] if rows else ():
                self.add_column(heading, key=heading)
            self.add_rows(row.values() for row in rows)
        else:
            for y, (row, before) in enumerate(zip(rows, self._drawn, strict=True)):
                for x, heading in enumerate(row):
                    if row[heading] != before[heading]:
                        self.update_cell_at(Coordinate(y, x), row[heading], update_width=True)
        self._drawn = rows

    def _cells(self, run: Listed, picked: Sequence[str]) -> dict[str, Text]:
        width, score = self.app.size.width, run.headline
        taken = next((taken for least, taken in (_WIDEST, _WIDE) if width >= least), _NARROW_COLUMNS)
        pick = f"{picked.index(run.path) + 1}>" if run.path in picked else ""
        cells = {
            "Model": Text.assemble((pick, "bold"), _name(run, room=min(max(width - taken, 12), 60))),
            "State": state_text(self.app, run.state),
            "Episodes": Text("" if run.planned is None else f"{run.finished}/{run.planned}", justify="right"),
            "Score": Text(
                f"{score.value:4.1f}{'?' * run.in_doubt} ({score.low:.0f}–{score.high:.0f})" if score else ""
            ),
            "Cost": Text("" if run.state in ("reference", "damaged") else dollars(run.cost_usd), justify="right"),
        }
        if width >= _WIDE[0]:
            cells |= {
                "Progress": Text(bar((run.finished or 0) / (run.planned or 1), 12)),
                "Left": Text(duration(run.seconds_left) if run.seconds_left is not None else "", justify="right"),
                "Started": Text(one_line(run.created or "")[:16].replace("T", " ")),
                "Run": Text(one_line(run.run_id or "")),
            }
        if width >= _WIDEST[0]:
            cells |= {"Job": Text(one_line(run.job_id or "")[:20]), _SCALE: Text(interval_plot(score, len(_SCALE)))}
        return cells


def _name(run: Listed, room: int) -> Text:
    """What sets a run apart keeps up to half of the room."""
    model, traits = Text(one_line(run.model)), Text(one_line(particulars(run)), "italic")
    traits.truncate(max(room // 2, room - model.cell_len), overflow="ellipsis")
    model.truncate(room - traits.cell_len, overflow="ellipsis")
    return Text.assemble(model, traits)
