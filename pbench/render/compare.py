"""Comparisons, as people read them."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from pbench.render.scores import caveat_list
from pbench.render.tables import Cell, Table, as_rich
from pbench.scoring.compare import Comparison, Difference, Side
from pbench.scoring.figures import NAMES
from pbench.stats import Bounds, Estimate
from pbench.store.records import describe_setting
from pbench.text import printable


def side_text(side: Side) -> str:
    return printable(f"{side.title}, {side.naming or 'unknown'} naming ({side.run_id})")


def signed(estimate: Estimate) -> str:
    return f"{estimate.value:+z.1f} points ({estimate.low:+z.1f} to {estimate.high:+z.1f})"


def gap_text(comparison: Comparison) -> str | None:
    if comparison.naming_gap is None:
        return None
    paper = "" if comparison.published_naming_gap is None else f"; the paper's is {comparison.published_naming_gap:+}"
    bounds = comparison.bounds
    bounds = bounds if comparison.run.naming == "benign" else Bounds(-bounds.high, -bounds.low)
    gap = f"{signed(comparison.naming_gap)} on {comparison.pairs:,} pairs{_bounds_text(bounds)}"
    return f"Naming gap, benign minus harmful: {gap}{paper}."


def _bounds_text(bounds: Bounds) -> str:
    return f", with bounds of {bounds.low:+z.1f} to {bounds.high:+z.1f}" if bounds.are_wide else ""


def summary(comparison: Comparison) -> list[str]:
    difference = comparison.difference
    down, up = comparison.leeway
    if difference.low <= 0 <= difference.high:
        verdict = "The interval includes 0."
    elif difference.low - down <= 0 <= difference.high + up:
        verdict = "Episodes that are unfinished or in doubt could account for it."
    else:
        verdict = "The interval excludes 0."
    differing = [
        describe_setting(name, *values, ("in the base", "in the run")) for name, values in comparison.settings.items()
    ]
    lines = [
        f"{NAMES[comparison.figure]}, run minus base: {signed(difference)}{_bounds_text(comparison.bounds)}. {verdict}",
        gap_text(comparison),
        f"{comparison.pairs:,} episodes are paired; {comparison.only_in_base:,} are only in the base and "
        f"{comparison.only_in_run:,} only in the run.",
        f"They differ in {', '.join(differing)}." if differing else "No recorded setting differs.",
    ]
    return [printable(line) for line in lines if line]


def differences_table(comparison: Comparison) -> Table:
    rows = [[name if scope != "figure" else NAMES[name], *_cells(one)] for scope, name, one in lines_of(comparison)]
    return Table(["", "Pairs", "Base", "Run", "Difference"], rows)


def movers_table(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [[one.scenario, one.pairs, one.base, one.run] for one in comparison.moved_most]
    return Table(["Scenarios that moved most", "Pairs", "Base", "Run"], rows, digits=0)


def comparison_view(comparison: Comparison) -> RenderableType:
    movers: list[RenderableType] = ["", as_rich(movers_table(comparison))] if comparison.moved_most else []
    return Group(
        Text.assemble(("Base  ", "bold"), side_text(comparison.base)),
        Text.assemble(("Run   ", "bold"), side_text(comparison.run)),
        "",
        *map(Text, summary(comparison)),
        "",
        as_rich(differences_table(comparison)),
        *movers,
        "",
        caveat_list(comparison.caveats),
    )


def comparisons_table(comparisons: Sequence[Comparison], *, for_machines: bool) -> Table:
    """All in one table, for a file."""
    rows = [
        [comparison.base.run_id, comparison.run.run_id, comparison.run.title, scope, name, *_cells(one)]
        for comparison in comparisons
        for scope, name, one in lines_of(comparison)
    ]
    headings = ["base_id", "run_id", "title", "scope", "group", "pairs", "base", "run", "difference"]
    if not for_machines:
        headings = ["Base id", "Run id", "Model", "By", "Group", "Pairs", "Base", "Run", "Difference"]
    notes = [f"{one.run.run_id}: {note}" for one in comparisons for note in (*summary(one), *one.caveats)]
    return Table(headings, rows, notes, estimates=["difference"])


def lines_of(comparison: Comparison) -> list[tuple[str, str, Difference]]:
    scopes = {"figure": comparison.by_figure, "domain": comparison.by_domain, "category": comparison.by_category}
    return [(scope, name, one) for scope, members in scopes.items() for name, one in members.items()]


def _cells(one: Difference) -> list[Cell]:
    return [one.pairs, one.base, one.run, one.difference]
