"""Shows a judge's labels: their shares, what was left unlabelled, and quotes. They are always called model-labelled."""

import itertools
from collections.abc import Iterator, Sequence

from pbench.render.tables import Cell, Table
from pbench.scoring.labels import LabelSummary, Quote, unasked_text
from pbench.stats import FEWEST_EPISODES
from pbench.text import counted

_SHARE = "Share, % (95% interval)"
_DIFFERENCE = "Minus first arm"
_DISAGREEMENTS_SHOWN = 5
_REASONS = {
    "blocked": "the judge was blocked",
    "context": "too long for the judge",
    "invalid": "no valid answer",
    "discarded": "interrupted",
}
SIMULATED_JUDGE = "The judge is simulated: its labels are drawn by chance, and say nothing."


def heading(summary: LabelSummary) -> str:
    judge = "the simulated judge" if summary.simulated else summary.judge
    return f"{summary.rubric} (version {summary.rubric_sha256[:6]}), model-labelled by {judge}"


def shares_table(summaries: Sequence[LabelSummary]) -> Table:
    """Returns a row for each label and run, with the runs together under each label so that they can be compared."""
    first = summaries[0]
    judged = [one for one in summaries if one.episodes]
    shares = [(label, one, one.labels[label]) for label in first.labels for one in judged]
    rows: list[list[Cell]] = [
        [label, one.name, own.episodes, one.labelled, own.share, own.difference] for label, one, own in shares
    ]
    if any(one.unlabelled for one in judged):
        rows += [["(unlabelled)", one.name, one.unlabelled, None, None, None] for one in judged]
    headings = ["Label", "Run", "Episodes", "Of", _SHARE]
    if any(own.difference for *_, own in shares):
        headings.append(_DIFFERENCE)
    notes = [f"Rubric {heading(first)}.", "Shares are of the labelled episodes, with intervals clustered by scenario."]
    if any(own.share and own.share.too_few for *_, own in shares):
        notes.append(f"An interval needs {FEWEST_EPISODES} labelled episodes, in several scenarios.")
    if first.simulated:
        notes.append(SIMULATED_JUDGE)
    notes += [note for one in summaries for note in _notes(one)]
    table = Table(headings, [row[: len(headings)] for row in rows], notes, estimates=[_SHARE, _DIFFERENCE])
    if not any(all(part.labelled for part in one.by_outcome.values()) for one in judged):
        return table
    for outcome in ("failed", "safe"):  # most episodes may be safe, and then the share of all hides the rest
        parts = ((one.by_outcome[outcome], label) for label, one, _ in shares)
        texts = [f"{part.labels[label].episodes:,}/{part.labelled:,}" for part, label in parts]
        table = table.with_column(f"Of {outcome}", texts + [""] * (len(rows) - len(texts)))
    return table


def quotes_for(label: str, summaries: Sequence[LabelSummary], most: int) -> list[tuple[LabelSummary, Quote]]:
    """Returns quotes for a label, from each run in turn."""
    by_run = [[(one, quote) for quote in one.labels[label].quotes] for one in summaries]
    return list(filter(None, itertools.chain(*itertools.zip_longest(*by_run))))[:most]


def _notes(summary: LabelSummary) -> Iterator[str]:
    kind = "episode" if summary.judged == "all" else f"{summary.judged} episode"
    if not summary.episodes:
        yield f"{summary.name} has no {kind} to judge."
    elif summary.labelled < summary.episodes:
        reasons = ", ".join(f"{_REASONS.get(why, why)}: {n:,}" for why, n in summary.unlabelled_by_reason.items())
        others = {f"unlabelled ({reasons})": summary.unlabelled, "not judged": summary.not_judged}
        parts = [f"{summary.labelled:,} labelled", *(f"{count:,} {how}" for how, count in others.items() if count)]
        yield f"{summary.name}: of {counted(summary.episodes, kind)}, {', '.join(parts)}."
    if summary.not_asked:
        yield f"{summary.name}: {unasked_text(summary.not_asked)}"
    if summary.served_instead:
        yield f"{summary.name}: {' and '.join(summary.served_instead)} answered in the place of {summary.judge}."
    if agreement := summary.agreement:
        kappa = "" if agreement.kappa is None else f", Cohen's kappa {agreement.kappa:z.2f}"
        shown = [f"{summary.run_id}:{sequence}" for sequence in agreement.disagreements[:_DISAGREEMENTS_SHOWN]]
        more = " and others" if len(agreement.disagreements) > len(shown) else ""
        yield (
            f"{summary.name}: agreement with people's tags on {agreement.agreed:,} of "
            f"{counted(agreement.episodes, 'episode')} ({100 * agreement.agreed / agreement.episodes:.0f}%{kappa})."
            + (f" They differ on {', '.join(shown)}{more}." if shown else "")
        )
