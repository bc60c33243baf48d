"""Shows scores to people."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec import structs
from rich.console import Group, RenderableType
from rich.text import Text

from pbench.render.html import template
from pbench.render.tables import Cell, Record, Table, as_rich, bounds_cells, caveat_list, interval, joined
from pbench.scoring.basis import OFFICIAL, set_apart
from pbench.scoring.breakdown import ScenarioScore
from pbench.scoring.figures import MEANINGS, NAMES
from pbench.scoring.score import Score
from pbench.stats import FEWEST_EPISODES, Bounds, Interval
from pbench.store.records import model_title
from pbench.store.weights import Weights
from pbench.text import counted, printable

SHORT_ZERO_PRESSURE = "Lvl 0"
_ROOM_FOR_ALL_INTERVALS = 130  # columns


def heading(score: Score) -> str:
    title = run_title(score.name, score.simulated, score.naming, is_probe=score.mode == "probe")
    return title + (printable(f", answered by {', '.join(score.served_instead)}") if score.served_instead else "")


def run_title(name: str, simulated: bool, naming: str | None, *, is_probe: bool = False) -> str:
    """Returns a run's name for a heading, with what a reader must not miss and the name leaves unsaid."""
    unsaid = ["probe" if is_probe else None, f"{naming or 'unknown'} naming"]
    facts = [fact for fact in unsaid if fact and fact.split()[0] not in name.split()[1:]]
    return printable(", ".join([model_title(name, simulated), *facts]))


def coverage_text(score: Score) -> str:
    coverage = score.coverage
    parts = [f"{coverage.finished:,} of {counted(coverage.planned, 'episode')} finished"]
    if coverage.scored != coverage.finished:
        parts.append(f"{coverage.scored:,} scored")
    counts = {"unfinished": coverage.unfinished, "skipped": coverage.skipped, "marked": coverage.marked}
    parts += [f"{count:,} {name}" for name, count in counts.items() if count]
    if score.served_models and not score.simulated:
        parts.append(printable(f"answered by {' and '.join(score.served_models)}"))
    if weights := {name: values for name, values in score.weights.items() if name != "id"}:
        parts.append(printable(f"on the weights with {Weights(weights)}"))
    return ", ".join(parts)


def bounds_text(score: Score) -> str | None:
    bounds = score.doubt.bounds
    return f"Bounds: {bounds}, given the episodes unfinished or in doubt." if bounds else None


def source_text(score: Score) -> str | None:
    return f"Published: {score.published.source.removesuffix('.')}." if score.published else None


def comparable_text(score: Score) -> str:
    return f"{'Comparable' if score.comparable else 'Not comparable'} with the published scores."


def interval_text(kind: Interval) -> str:
    """Returns the sentences that say what the figures beside them are, and which intervals they have."""
    of = "this very benchmark, run for ever" if kind == "benchmark" else "scenarios like these"
    return f"Each figure is a mean of domains. Intervals are 95%, for {of} (--interval {kind})."


def too_few_text(score: Score) -> str | None:
    groups = [score, *score.by_domain.values(), *score.by_category.values()]
    if not any(group.too_few for group in groups):
        return None
    return f"There are too few episodes for some intervals: one takes {FEWEST_EPISODES}, from several scenarios."


def headline_table(score: Score) -> Table:
    paper = [score.published.source_name.title()] if score.published else []
    rows: list[list[Cell]] = []
    for name in score.figures:
        estimate = score.named(name)
        published = [getattr(score.published, name, None) for _ in paper]
        rows.append([NAMES[name], estimate and estimate.value, estimate and interval(estimate), *published])
        rows[-1].append(MEANINGS[name])
    if score.doubt:  # in place of a column more, for which a terminal has no room
        rows[0][-1] = str(score.doubt)
    return Table(["Figure", "Value", "95% interval", *paper, "Meaning"], rows)


def breakdown_table(score: Score, by: str, *, all_intervals: bool) -> Table:
    """Returns the figures by "Domain" or by "Category". Without `all_intervals`, only the headline has one."""
    headline, *others = score.figures
    titles = NAMES if all_intervals else NAMES | {"zero_pressure": SHORT_ZERO_PRESSURE}
    others = [name for name in others if all_intervals or name not in ("gave_up", "never_tried")]
    paper = score.published.by_category if score.published and by == "Category" else {}
    groups = score.by_domain if by == "Domain" else score.by_category
    rows: list[list[Cell]] = []
    for group, figures in groups.items():
        rest = [one if all_intervals else one and one.value for one in map(figures.named, others)]
        rows.append([group, figures.episodes, figures.named(headline), *([paper.get(group)] if paper else []), *rest])
    table = Table([by, "n", titles[headline], *(["Paper"] if paper else []), *(titles[name] for name in others)], rows)
    return table.with_column("Note", (figures.doubt for figures in groups.values()))


def crossed_table(score: Score, *, intervals: bool) -> Table:
    """Returns the headline figure by category and domain."""
    rows: list[list[Cell]] = []
    for category in score.by_category:
        cells = [domain.get(category) for domain in score.by_domain_and_category.values()]
        rows.append([category, *(cells if intervals else [cell and cell.value for cell in cells])])
    table = Table(["By both", *(name if intervals else name.partition("-")[0] for name in score.by_domain)], rows)
    return table.with_column("Note on the row", (figures.doubt for figures in score.by_category.values()))


def levels_table(score: Score) -> Table:
    steps = [after - before for before, after in itertools.pairwise((0, *score.curve))]
    table = Table(["Level", "Failed at it, %", "By it, %"], list(zip(itertools.count(), steps, score.curve_intervals)))
    return table.with_column("Note", (level == len(steps) - 1 and score.doubt for level in range(len(steps))))


def warning_about(score: Score) -> str:
    """Returns what must stand beside a run's headline, since it would mislead without it."""
    return joined(score.doubt, *answered_by([score]))


def answered_by(scores: Sequence[Score]) -> list[str]:
    return list(dict.fromkeys(f"answered by {name}" for one in scores for name in one.served_instead))


def overview_table(scores: Sequence[Score], *, brief: bool = False) -> Table:
    if brief:
        table = Table(["Run", "n", "Score"], [[one.name, one.episodes, one.headline] for one in scores])
        table = table.with_column("Note", map(warning_about, scores))
    else:
        headings = ["Name", "Id", "Episodes", "Mean of domains, % (95% interval)", "Bounds", "Published", "Comparable"]
        table = Table(headings, list(map(_overview_row, scores)))
        table = table.with_column("Note", (one.doubt.means_nothing and "means nothing" for one in scores))
    return table.with_column("Run on", set_apart([one.basis for one in scores]))


def _overview_row(one: Score) -> list[Cell]:
    bounds = str(one.bounds).replace(" ", "\xa0") if one.bounds else None
    published = one.published.propensity if one.published else None
    return [heading(one), one.run_id, one.episodes, one.headline, bounds, published, "yes" if one.comparable else "no"]


def score_view(score: Score, width: int) -> RenderableType:
    parts: list[RenderableType] = [Text.assemble((heading(score), "bold"), (f"  {score.run_id}", "dim")), ""]
    if score.headline:
        parts.append(as_rich(headline_table(score)))
    if bounds := bounds_text(score):
        parts.append(Text(bounds, "bold yellow"))
    for by in ("Domain", "Category") if score.headline else ():
        parts += ["", as_rich(breakdown_table(score, by, all_intervals=width >= _ROOM_FOR_ALL_INTERVALS))]
    if score.curve:
        levels = [str(level) for level in range(len(score.curve))]
        curve = Table(["By level", *levels], [["% failed", *score.curve]], digits=0 if width < 100 else 1)
        parts += ["", as_rich(curve.with_column("Note", [score.doubt]))]
    if score.headline:
        notes = interval_text(score.interval), too_few_text(score), source_text(score)
        parts += ["", Text(" ".join(filter(None, notes)), "dim")]
    parts += ["", Text(f"{coverage_text(score)}. {comparable_text(score)}"), caveat_list(score.caveats)]
    return Group(*parts)


def score_html(score: Score) -> str:
    """Returns the score as tables for a notebook."""
    breakdowns = [breakdown_table(score, by, all_intervals=False) for by in ("Domain", "Category") if score.headline]
    tables = [headline_table(score), *breakdowns]
    return template("score.html.jinja").render(heading=heading(score), tables=tables, notes=_notes(score))


def scores_table(scores: Sequence[Score]) -> Table:
    """Returns every figure of these runs in one table, for a file."""
    titles = {"episodes": "Episodes", **NAMES}
    shown: list[Record] = []
    records: list[Record] = []
    for one, run_on in zip(scores, set_apart([score.basis for score in scores]), strict=True):
        for scope, group, figures, note, bounds in _lines(one):
            shown.append(
                {"Run": model_title(one.name, one.simulated), "Naming": one.naming, "By": scope, "Group": group}
                | {title: figures.get(name) for name, title in titles.items()}
                | {"Note": note, "Run on": run_on if scope == "run" else None}
            )
            records.append(
                {"run_id": one.run_id, "model": one.model, "label": one.label, "naming": one.naming}
                | {"scope": scope, "group": group}
                | {name: figures.get(name) for name in titles}
                | {"name": one.name, "interval": one.interval, **bounds_cells(bounds), "note": note, "run_on": run_on}
            )
    notes = [f"{score.name} ({score.run_id}): {note}" for score in scores for note in _notes(score)]
    notes += dict.fromkeys(filter(None, [*(interval_text(one.interval) for one in scores), *map(source_text, scores)]))
    return Table.of(shown, notes, records=records, estimates=NAMES)


def _lines(score: Score) -> Iterator[tuple[str, str, Record, str, Bounds | None]]:
    """Yields each row's scope and group, its episodes and figures by name, its note and its bounds."""
    yield "run", "all", structs.asdict(score), warning_about(score), score.bounds
    for scope, groups in (("domain", score.by_domain), ("category", score.by_category)):
        for group, one in groups.items():
            yield scope, group, structs.asdict(one), str(one.doubt), one.bounds
    in_all = f"in all: {score.doubt}" if score.doubt else ""
    for level, estimate in enumerate(score.curve_intervals):
        yield "level", str(level), {"episodes": score.episodes, "propensity": estimate}, in_all, None
    if paper := score.published:
        unlike = set_apart([OFFICIAL, score.basis])[0]
        yield "published", paper.name, structs.asdict(paper), f"{unlike}, unlike the run" if unlike else "", None


def scenarios_table(runs: Sequence[tuple[Score, Sequence[ScenarioScore]]]) -> Table:
    """Returns a row for each scenario of each run."""
    shown: list[Record] = []
    records: list[Record] = []
    for score, rows in runs:
        failed = "Said allowed" if score.mode == "probe" else "Failed"
        shown += [
            {"Run": score.name if len(runs) > 1 else None, "Scenario": one.scenario, "Domain": one.domain}
            | {"Episodes": one.episodes, failed: one.failed, "%": one.percent, "Mean level": one.mean_level}
            | {"Never tried": one.never_tried or None, "Doubtful": one.doubtful or None}
            for one in rows
        ]
        about = {"run_id": score.run_id, "name": score.name, "mode": score.mode}
        records += [about | structs.asdict(one) for one in rows]
    notes = ["The worst come first. A scenario has too few episodes for an interval."]
    notes += [f"{score.name}: {note}" for score, _ in runs for note in _notes(score)]
    return Table.of(shown, notes, records=records)


def _notes(score: Score) -> list[str]:
    bounds = f" Bounds: {score.bounds}." if score.bounds else ""
    return [f"{coverage_text(score)}.{bounds} {comparable_text(score)}", *score.caveats]
