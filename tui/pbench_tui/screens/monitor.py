"""The monitor of a run's progress, wherever it was started."""

from asyncio import to_thread
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content

from pbench.protocol.types import EpisodeKey
from pbench.render.live import bar, progress_facts, progress_warnings
from pbench.runs.listing import Group
from pbench.runs.status import EpisodeSummary
from pbench.runs.transcript import episode_title
from pbench.scoring.figures import pressure_curve
from pbench.text import printable
from pbench_tui import routes
from pbench_tui.page import BACK, JobPage, RunPage
from pbench_tui.widgets.charts import Curve, state_text
from pbench_tui.widgets.text import Line, plain, short_name
from pbench_tui.widgets.transcript import EpisodePane

_FAULTS_SHOWN = 50
_NARROWEST_BAR = 6  # cells
_ROOM_FOR_BOTH = 32  # lines; with fewer, faults take the place of the curve


class MonitorScreen(RunPage, JobPage):
    TITLE = "Monitor"
    AUTO_FOCUS = "#faults"
    HELP = (
        "The score is a mean of domains. It and the curve are of the first episodes of the run's order that have all "
        "ended. Failed episodes end sooner, so all those that have ended would overstate it."
    )
    BINDINGS = [
        Binding("f,enter", "follow", "Follow", key_display="f", tooltip="Follow an episode as it happens"),
        Binding("x", "stop", "Stop", tooltip="Stop the run cleanly"),
        Binding("r", "resume", "Resume", tooltip="Resume the run"),
        BACK,
    ]

    def __init__(self, route: routes.Monitor) -> None:
        super().__init__(route)
        self.state, self.progress, self.facts = Line(id="state"), Line(id="progress"), Line(id="facts")
        self.curve, self.faults = Curve(), Line()
        self.followed = EpisodePane(self.run)
        self._group = Group("")
        faults = VerticalScroll(self.faults, id="faults")
        faults.border_title, self.progress.border_title = "Warnings and faults", "Episodes"
        self.facts.border_title = "Now"
        self.curve.display = self.run.mode != "probe"
        self.followed.transcript.can_focus = False
        panels = Vertical(self.state, Horizontal(self.progress, self.facts, id="panels"), self.curve, faults)
        self.parts = [Horizontal(panels, self.followed, id="body")]

    @property
    def group(self) -> Group:
        return self._group

    async def catch_up(self) -> None:
        status = await to_thread(self.run.progress)
        if status.state not in [run.state for run in self._group.runs]:
            self._group = Group.of(await to_thread(self.run.status))
            self.refresh_bindings()
        message = plain((status.message or "").partition("\n")[0])
        self.state.show(Content.assemble(state_text(status.state), "  ", message))
        parts = {"all": status, **dict(list(status.by_domain.items())[:12])}
        counts = [(name, one.finished, one.unfinished, one.planned) for name, one in parts.items()]
        self.progress.show(self._bars(counts))
        facts = progress_facts(status, self.run.mode == "probe").items()
        self.facts.show(Content("\n").join(Content.assemble((name.ljust(10), "bold"), text) for name, text in facts))
        if await self.read_run():
            self.curve.show(await to_thread(lambda: pressure_curve(self.run.results)))
        faults = _faults(progress_warnings(status), self.episodes.values())
        self.faults.show(Content("\n").join(faults) if faults else Content.styled("None.", "$text-muted"))
        self.curve.display = self.run.mode != "probe" and not (faults and self.app.size.height < _ROOM_FOR_BOTH)
        if self.has_class("-wide") and (key := self._to_follow()):
            await self.followed.show(key, at_end=True)

    def action_follow(self) -> None:
        if key := self._to_follow():
            self.pbench.open(routes.Episode(self.run, key, list(self.episodes.values()), at_end=True))
        else:
            self.pbench.tell("No episode has started yet.")

    def _to_follow(self) -> EpisodeKey | None:
        """Returns the episode on show until its end has been seen, and then the newest that is open."""
        episodes, shown = self.episodes, self.followed.episode
        if shown and shown.standing == "open":
            return shown.key
        newest_open = next((key for key in reversed(episodes) if episodes[key].standing == "open"), None)
        return newest_open or (shown.key if shown else next(reversed(episodes), None))

    def _bars(self, counts: Sequence[tuple[str, int, int, int]]) -> Content:
        """Draws each name's episodes, from how many are finished, unfinished and planned."""
        digits, room = len(f"{counts[0][3]:,}"), self.progress.size.width
        longest = max(cell_len(name) for name, *_ in counts)
        name_width = longest if room - longest - 2 * digits - 3 >= _NARROWEST_BAR else 6
        width = max(room - name_width - 2 * digits - 3, 4)
        return Content("\n").join(
            Content.assemble(
                set_cell_size(short_name(name, name_width), name_width) + " ",
                (bar((finished + unfinished) / (planned or 1), width), "$text-primary"),
                f" {finished:>{digits},}/{planned:,}",
            )
            for name, finished, unfinished, planned in counts
        )


def _faults(warnings: Sequence[str], episodes: Iterable[EpisodeSummary]) -> list[Content]:
    faulted = [episode for episode in episodes if episode.fault]
    lines = [plain(warning, "$text-warning") for warning in warnings]
    for episode in faulted[: -_FAULTS_SHOWN - 1 : -1]:
        fault = " ".join(printable(episode.fault or "").split())[:300]
        lines.append(Content.assemble((f"{episode_title(episode)}: ", "$text-error"), fault))
    if len(faulted) > _FAULTS_SHOWN:
        lines.append(Content(f"And {len(faulted) - _FAULTS_SHOWN:,} more, in failures.jsonl."))
    return lines
