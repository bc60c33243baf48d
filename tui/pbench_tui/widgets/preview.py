"""The preview of a run or a study, beside a list of them."""

import asyncio
from asyncio import to_thread
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size
from textual import events, on, work
from textual.containers import Vertical
from textual.content import Content

from pbench.errors import Refusal
from pbench.render.live import Plotted, group_text, interval_plot, run_facts, scale, score_text
from pbench.runs.listing import Group, Listing
from pbench.runs.status import RunStatus
from pbench.text import natural_order, one_line, shortened
from pbench_tui.widgets.charts import Curve
from pbench_tui.widgets.text import Line, fitted, fitted_names

if TYPE_CHECKING:
    from pbench.scoring.score import Score

_PAUSE = 0.5  # seconds on a run before it is read, so that moving through the list reads none
_LIVE_EVERY = 5.0  # seconds between two scorings of a live run

_FIGURE_WIDTH, _NARROWEST_PLOT = 20, 12  # cells


def _score(listing: Listing, listed: RunStatus) -> "Score | str":
    """Returns the run's score, or why it cannot be read."""
    from pbench.scoring.score import score  # the first screen does not need it

    try:
        run = listing.open(listed)
        run.refresh()
        return score(run)
    except (Refusal, OSError) as error:
        return str(error)


class Preview(Vertical):
    """Shows what the list already knows at once, and the breakdown of the score once the run has been read."""

    def __init__(self, listing: Listing) -> None:
        self._text, self._curve = Line(), Curve()
        super().__init__(self._text, self._curve)
        self._listing = listing
        self._entry: RunStatus | Group | None = None
        self._scores: dict[str, tuple[RunStatus, Score | str]] = {}  # by path: of what, and it or why there is none

    def show(self, entry: RunStatus | Group) -> None:
        before, self._entry = self._entry, entry
        self._draw()
        if before is None or before.path != entry.path:
            self._keep_scored()

    @work(exclusive=True)
    async def _keep_scored(self) -> None:
        await asyncio.sleep(_PAUSE)
        while isinstance(run := self._entry, RunStatus):
            is_due = run.path not in self._scores or self._scores[run.path][0] != run
            if is_due and run.headline and self.display and self.screen.is_current:
                self._scores[run.path] = run, await to_thread(_score, self._listing, run)
                self._draw()
                await asyncio.sleep(_LIVE_EVERY if run.state == "running" else 0)
            await asyncio.sleep(_PAUSE)

    @on(events.Resize)
    def _draw(self) -> None:
        if entry := self._entry:
            lines, curve = (self._group_lines(entry), ()) if isinstance(entry, Group) else self._run_lines(entry)
            self._text.show(Content("\n").join(lines))
            self._curve.display = bool(curve) and self.size.height >= len(lines) + 12
            self._curve.show(curve)

    def _run_lines(self, run: RunStatus) -> tuple[list[Content], Sequence[float]]:
        """Returns the lines on a run, and its curve."""
        _, scored = self._scores.get(run.path, (None, None))
        not_real = " (not a real model)" if run.simulated else ""
        lines = [Content.assemble((one_line(run.name), "bold"), not_real), *self._facts(run)]
        if scored is None:
            return lines, ()
        if isinstance(scored, str):
            return [*lines, Content.styled(shortened(scored, 300), "$text-error")], ()
        groups = [("Category", scored.by_category), ("Domain", scored.by_domain)]
        for heading, group in groups if self.size.height >= 30 else groups[:1]:
            figure = scored.figures[0]
            rows = [(fitted(name, self._name_room), one.named(figure), one.doubt) for name, one in group.items()]
            lines += self._plot(heading, sorted(rows, key=lambda row: -row[1].value if row[1] else 0))
        return lines, scored.curve

    def _facts(self, run: RunStatus) -> Iterator[Content]:
        for name, text in run_facts(run).items():
            if name in ("In doubt", "Message"):
                yield Content.styled(shortened(text, 240), "$text-warning")
            else:
                yield Content.assemble((f"{name:10}", "$text-muted"), fitted(text, self._room - 10, keep_end=True))

    def _group_lines(self, group: Group) -> list[Content]:
        listed = sorted(group.runs, key=lambda run: natural_order(run.name))  # a list cannot tell which runs are alike
        room, names = max(self.size.height - 5, 1), fitted_names(listed, self._name_room)
        rows = [(name, run.propensity, run.doubt) for name, run in zip(names, listed, strict=True)]
        rows = rows if len(rows) <= room + 1 else rows[:room]  # the line on the rest takes a row too
        lines = [Content.styled(one_line(group.name), "bold"), Content(group_text(group)), *self._plot("Run", rows)]
        more = len(listed) - len(rows)
        return [*lines, Content.styled(f"And {more:,} more.", "$text-muted")] if more else lines

    def _plot(self, heading: str, rows: Sequence[Plotted]) -> list[Content]:
        """Returns a line for each figure, with its interval drawn on a scale of 0 to 100."""
        name_width = max([20, *(cell_len(name) for name, *_ in rows)])
        figure_width = max([_FIGURE_WIDTH, *(len(score_text(figure, doubt)) + 3 for _, figure, doubt in rows)])
        width = min(self._room - name_width - figure_width, 41)
        return [
            Content(""),
            Content.styled(f"{heading:{name_width + figure_width}}{scale(width)}", "$text-muted"),
            *(
                Content.assemble(
                    f"{set_cell_size(name, name_width)}  {score_text(figure, doubt):{figure_width - 2}}",
                    (interval_plot(figure, width), "$text-primary"),
                )
                for name, figure, doubt in rows
            ),
        ]

    @property
    def _room(self) -> int:
        return max(self.size.width, 56)

    @property
    def _name_room(self) -> int:
        return self._room - _FIGURE_WIDTH - _NARROWEST_PLOT
