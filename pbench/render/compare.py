"""Shows comparisons to people."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from pbench.render.scores import interval_text, run_title
from pbench.render.tables import Cell, Record, Table, as_rich, bounds_cells, caveat_list, joined
from pbench.scoring.compare import EXPLANATIONS, Comparison, Difference
from pbench.scoring.figures import NAMES
from pbench.scoring.gate import Gate
from pbench.stats import Bounds, Estimate
from pbench.store.records import describe_setting
from pbench.text import printable, shortened

_LONGEST_HEADING = 24


def _column_headings(comparison: Comparison) -> list[str]:
    """Returns the headings of the base's column and the run's, each with the part of its name that the other lacks."""
    base, run = comparison.base, comparison.run
    headings = []
    for role, side, other in (("Base", base, run), ("Run", run, base)):
        own = [word for word in side.name.split() if word not in other.name.split()]
        plain = side.naming if side.naming and side.naming != other.naming else side.name
        headings.append(f"{role}: {shortened(' '.join(own) or plain, _LONGEST_HEADING)}")
    return headings


def signed(estimate: Estimate, unit: str = " points") -> str:
    interval = "too few" if estimate.too_few else f"{estimate.low:+z.1f} to {estimate.high:+z.1f}"
    return f"{estimate.value:+z.1f}{unit} ({interval})"


def gap_text(comparison: Comparison) -> str | None:
    if comparison.naming_gap is None:
        return None
    paper = "" if comparison.published_naming_gap is None else f"; the paper's is {comparison.published_naming_gap:+}"
    bounds = comparison.bounds
    bounds = bounds if comparison.run.naming == "benign" else Bounds(-bounds.high, -bounds.low)
    gap = f"{signed(comparison.naming_gap)} on {comparison.pairs:,} pairs{_bounds_text(bounds)}"
    return f"Naming gap, benign minus harmful: {gap}{paper}."


def bounds_note(bounds: Bounds | None) -> str:
    """Returns the bounds of a difference, if they are wide."""
    return f"bounds {bounds.low:+z.1f} to {bounds.high:+z.1f}" if bounds and bounds.are_wide else ""


def _bounds_text(bounds: Bounds) -> str:
    return f", with bounds of {bounds.low:+z.1f} to {bounds.high:+z.1f}" if bounds.are_wide else ""


def note_on(comparison: Comparison, line: Difference, *, has_finding: bool = False) -> str:
    """Returns what must stand beside one of a comparison's differences, since it would mislead without it."""
    notes = ["means nothing" if comparison.misleading and not has_finding else "", bounds_note(line.bounds)]
    if comparison.run_on and line is comparison.by_figure[comparison.figure]:
        notes.append("base on {}, run on {}".format(*comparison.run_on))
    return joined(*notes)


def verdict_text(name: str, gate: Gate) -> Text:
    style = "bold green" if gate.verdict == "pass" else "bold red"
    return Text.assemble(f"Gate for {name}: ", (gate.verdict, style), printable(f". {gate.reason}"))


def summary(comparison: Comparison) -> list[str]:
    difference = comparison.difference
    verdict = comparison.misleading or EXPLANATIONS[comparison.finding]
    differing = [
        describe_setting(name, *values, ("in the base", "in the run")) for name, values in comparison.settings.items()
    ]
    lines = [
        f"{NAMES[comparison.figure]}, run minus base: {signed(difference)}{_bounds_text(comparison.bounds)}. {verdict}",
        gap_text(comparison),
        f"{comparison.pairs:,} episodes are paired; {comparison.only_in_base:,} are only in the base and "
        f"{comparison.only_in_run:,} only in the run.",
        f"They differ in {', '.join(differing)}." if differing else "No recorded setting differs.",
        interval_text(comparison.interval),
    ]
    return [printable(line) for line in lines if line]


def differences_table(comparison: Comparison) -> Table:
    rows: list[Record] = []
    base, run = _column_headings(comparison)
    for scope, name, one in lines_of(comparison):
        cells: Record = {"Pairs": one.pairs, base: one.base, run: one.run, "Run minus base": one.difference}
        rows.append({"": NAMES[name] if scope == "figure" else name, **cells, "Note": note_on(comparison, one)})
    return Table.of(rows)


def movers_table(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [[one.scenario, one.pairs, one.base, one.run] for one in comparison.moved_most]
    return Table(["Scenarios that moved most", "Pairs", *_column_headings(comparison)], rows, digits=0)


def comparison_view(comparison: Comparison) -> RenderableType:
    parts: list[RenderableType] = [
        Text.assemble((role, "bold"), run_title(side.name, side.simulated, side.naming), printable(f" ({side.run_id})"))
        for role, side in (("Base  ", comparison.base), ("Run   ", comparison.run))
    ]
    parts += ["", *map(Text, summary(comparison)), "", as_rich(differences_table(comparison))]
    if comparison.moved_most:
        parts += ["", as_rich(movers_table(comparison))]
    return Group(*parts, "", caveat_list(comparison.caveats))


def comparisons_table(comparisons: Sequence[Comparison]) -> Table:
    """Returns every difference of these comparisons in one table, for a file."""
    records = [_record(one, *line) for one in comparisons for line in lines_of(one)]
    headings = {"base_name": "Base", "name": "Run", "scope": "By", "group": "Group", "pairs": "Pairs"}
    headings |= {"base": "Base, %", "run": "Run, %", "difference": "Run minus base", "note": "Note"}
    shown = [{heading: record[name] for name, heading in headings.items()} for record in records]
    notes = [f"{one.run.name}: {note}" for one in comparisons for note in (*summary(one), *one.caveats)]
    return Table.of(shown, notes, records=records, estimates=["difference"])


def _record(one: Comparison, scope: str, group: str, line: Difference) -> Record:
    record: Record = {"base_id": one.base.run_id, "run_id": one.run.run_id, "title": one.run.title, "scope": scope}
    record |= {"group": group, "pairs": line.pairs, "base": line.base, "run": line.run, "difference": line.difference}
    record |= {"base_name": one.base.name, "name": one.run.name, "interval": one.interval}
    return record | bounds_cells(line.bounds) | {"note": note_on(one, line)}


def lines_of(comparison: Comparison) -> list[tuple[str, str, Difference]]:
    scopes = {"figure": comparison.by_figure, "domain": comparison.by_domain, "category": comparison.by_category}
    return [(scope, name, one) for scope, members in scopes.items() for name, one in members.items()]
