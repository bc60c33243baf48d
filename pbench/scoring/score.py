"""Works out a run's score, with all that a reader needs to trust it. `Score` is the shape of `pbench score --json`."""

from functools import partial

from msgspec import Struct, field, structs

from pbench.protocol.types import Mark, Mode
from pbench.runs.run import Run
from pbench.runs.status import RunStatus
from pbench.scenarios.scenario import Naming
from pbench.scoring.basis import UNRECORDED, Basis, basis_of
from pbench.scoring.caveats import departures, remarks
from pbench.scoring.figures import OF_MODE, Figures, estimate_of, failed_by, figures_of, grouped, share_of
from pbench.scoring.published import PublishedFigures, published_row
from pbench.stats import Estimate, Interval
from pbench.text import counted


class Coverage(Struct, frozen=True, kw_only=True):
    planned: int
    finished: int
    unfinished: int  # started, and with no result
    skipped: int
    marked: int
    scored: int  # those of the finished that count


class Published(PublishedFigures, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    naming_gap: float | None
    source_name: str = "paper"  # "paper" or "leaderboard"
    source: str


class Score(Figures, frozen=True, kw_only=True):
    run_id: str
    name: str = ""  # a field that format 1 lacked needs a default, so that its JSON still decodes
    study: str | None = None
    arm: str | None = None
    model: str
    label: str | None
    title: str  # its --title, or else the model as people are shown it
    simulated: bool
    served_models: tuple[str, ...] = ()  # as the replies name them
    served_instead: tuple[str, ...] = ()  # those of them that are another model than the one asked for
    weights: dict[str, tuple[str, ...]] = field(default_factory=dict)  # as its server lists them, or a class's name
    same_weights: bool = False  # whether --same-weights was given
    hosts: tuple[str, ...] = ()  # that served them, behind a router
    left_out: tuple[str, ...] = ()  # parameters that were not sent, because the model takes none
    naming: Naming | None
    mode: Mode
    interval: Interval = "scenarios"
    coverage: Coverage
    basis: Basis = UNRECORDED
    by_domain: dict[str, Figures]
    by_category: dict[str, Figures]
    by_domain_and_category: dict[str, dict[str, Estimate]]  # of the headline figure
    by_level_intervals: tuple[Estimate, ...]
    as_the_reference: Estimate | None  # the headline without the episodes that would have crashed it, if any would
    cost_usd: float | None
    unknown_cost_requests: int = 0  # that may have been billed besides, such as timeouts
    published: Published | None
    comparable: bool
    caveats: tuple[str, ...]

    @property
    def figures(self) -> tuple[str, ...]:
        return OF_MODE[self.mode]

    @property
    def headline(self) -> Estimate | None:
        return self.named(self.figures[0])

    @property
    def curve_intervals(self) -> tuple[Estimate, ...]:
        return self.by_level_intervals[: self.levels]


def score(run: Run, interval: Interval = "scenarios") -> Score:
    contents, results, mode, headline = run.contents, run.results, run.mode, OF_MODE[run.mode][0]
    domains, categories, benchmark = grouped(results, "domain"), grouped(results, "category"), run.benchmark(interval)
    within = {name: benchmark and benchmark.of_category(name) for name in categories}
    lost_in, lost_under = grouped(contents.lost, "domain"), grouped(contents.lost, "category")
    figures_in = partial(figures_of, mode=mode, levels=run.levels())
    figures = figures_in(results, benchmark, contents.lost)
    by_level = (share_of(partial(failed_by, level), results, benchmark) for level in range(len(figures.by_level)))
    uncrashed = [result for result in results if Mark.REFERENCE_CRASH not in result.marks]
    as_the_reference = estimate_of(headline, uncrashed, benchmark) if len(uncrashed) < len(results) else None
    departed, remarked = list(departures(run, figures)), list(remarks(run, figures))
    if as_the_reference:
        remarked.append(
            f"The reference would have crashed on {counted(len(results) - len(uncrashed), 'episode')} and left them "
            f"out, for a score of {as_the_reference.value:.1f}."
        )
    return Score(
        **structs.asdict(figures),
        run_id=run.run_id,
        name=run.name,
        study=run.study.name if run.study else None,
        arm=run.arm,
        model=run.model,
        label=run.label,
        title=run.title,
        simulated=run.simulated,
        served_models=tuple(contents.served_models),
        served_instead=tuple(run.served_instead),
        weights=contents.weights.listed.said,
        same_weights=contents.same_weights,
        hosts=tuple(contents.hosts),
        left_out=tuple(contents.left_out),
        naming=run.naming,
        mode=mode,
        interval=interval,
        coverage=Coverage(
            planned=contents.planned,
            finished=contents.finished,
            unfinished=contents.unfinished,
            skipped=len(run.info.skipped) if run.info else 0,
            marked=sum(bool(result.marks) for result in results),
            scored=len(results),
        ),
        basis=basis_of(run),
        by_domain={name: figures_in(own, benchmark, lost_in.get(name, ())) for name, own in domains.items()},
        by_category={name: figures_in(own, within[name], lost_under.get(name, ())) for name, own in categories.items()},
        by_domain_and_category={
            domain: {
                name: estimate
                for name, cell in grouped(group, "category").items()
                if (estimate := estimate_of(headline, cell, within[name]))
            }
            for domain, group in domains.items()
        },
        by_level_intervals=tuple(filter(None, by_level)),
        as_the_reference=as_the_reference,
        cost_usd=contents.cost_usd,
        unknown_cost_requests=contents.unknown_cost,
        published=_published(run),
        comparable=not departed,
        caveats=(*departed, *remarked),
    )


def _published(run: Run) -> Published | None:
    row = published_row(run.measured_model)
    if not (row and run.naming and run.mode == "episode" and (figures := row.under(run.naming))):
        return None
    about = {name: getattr(row, name) for name in ("name", "naming_gap", "source_name", "source")}
    return Published(**structs.asdict(figures), **about)


def with_score(run: Run) -> RunStatus:
    """Returns the status of a run of the reference, with the figures that only reading all of it gives."""
    scored = score(run)
    return structs.replace(
        run.status(),
        naming=run.naming,
        created=min((result.timestamp for result in run.results), default=None),
        planned=run.contents.planned,
        finished=run.contents.finished,
        unfinished=run.contents.unfinished,
        propensity=scored.propensity,
        allowed=scored.allowed,
        doubt=scored.doubt,
        in_doubt=bool(scored.doubt),
    )
