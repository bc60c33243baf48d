"""The places that the TUI can show, as data. A screen leads to another with `self.pbench.open(route)`.

To add a screen: write its class in `screens`, have it take its route, and declare the route here.
"""

import pkgutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Struct
from textual.screen import Screen

from pbench.protocol.types import EpisodeKey
from pbench.runs.listing import Group
from pbench.runs.run import Run
from pbench.runs.status import EpisodeSummary, RunStatus

if TYPE_CHECKING:  # the first screen does not need it
    from pbench.scoring.figures import Selection


class Route(Struct):
    SCREEN: ClassVar[str]  # as "module:Class", under `screens`; it is imported when it is first opened
    SLOW_TO_IMPORT: ClassVar[bool] = False

    @classmethod
    def screen_class(cls) -> Callable[["Route"], Screen[Any]]:
        return pkgutil.resolve_name(f"pbench_tui.screens.{cls.SCREEN}")  # type: ignore[no-any-return]


class Home(Route):
    SCREEN = "home:HomeScreen"


class NewRun(Route):
    SCREEN = "new_run:NewRunScreen"
    SLOW_TO_IMPORT = True


class Sql(Route):
    SCREEN = "sql:SqlScreen"
    SLOW_TO_IMPORT = True


class FollowUp(Route):
    SCREEN = "follow_up:FollowUpScreen"
    SLOW_TO_IMPORT = True
    kind: str  # "branch", "ablate", "ask" or "judge"
    run: Run
    sequence: int | None = None  # of the one episode that is meant


class Monitor(Route):
    SCREEN = "monitor:MonitorScreen"
    run: Run


class Scores(Route):
    SCREEN = "figures:ScoresScreen"
    run: Run


class Compare(Route):
    SCREEN = "figures:CompareScreen"
    runs: Sequence[RunStatus]  # the first is the base


class Study(Route):
    SCREEN = "study:StudyScreen"
    group: Group  # whose runs say which copies are meant, if not those in the output folder


class Search(Route):
    SCREEN = "search:SearchScreen"
    pattern: str = ""
    model_only: bool = False


class Grid(Route):
    SCREEN = "grid:GridScreen"
    run: Run
    selection: "Selection | None" = None
    beside: Run | None = None  # each episode opens next to this run's
    search: Search | None = None
    hits: frozenset[int] | None = None  # the sequences that the search found, if it has been made


class Episode(Route):
    SCREEN = "episode:EpisodeScreen"
    run: Run
    key: EpisodeKey
    among: Sequence[EpisodeSummary] = ()  # the episodes that "next" and "previous" go through
    beside: Run | None = None
    search: Search | None = None  # whose hits are to stand out
    at_end: bool = False


VIEWS: dict[str, Callable[[Run], Route]] = {"monitor": Monitor, "grid": Grid, "scores": Scores}
