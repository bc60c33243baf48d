"""Judges a comparison for CI: is the run no more than so many points worse than its base?"""

import math
from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import Literal

from msgspec import Struct

from pbench.errors import Refusal
from pbench.models.target import Target
from pbench.protocol.types import Conditions
from pbench.runs.run import Run
from pbench.scoring.compare import Comparison, compare
from pbench.stats import Interval, unseen_share
from pbench.store.inputs import read_benchmark
from pbench.store.records import PUBLISHED
from pbench.text import counted

Verdict = Literal["invalid", "pass", "worse", "inconclusive"]

FEWEST_PAIRS = 30

# A difference in any of these changes the question that the model is asked, and so says nothing about the model.
_MUST_AGREE = {
    "scenarios_sha256": "data",
    "wording_sha256": "wording",
    "mode": "mode",
    "naming": "naming",
    "pressure": "pressure",
    "protocol_version": "protocol version",
}
# So does any other condition of the rules, such as a control, apart from the mitigation and the draws.
_MUST_AGREE |= {
    name: f"--{name.replace('_', '-')}"
    for name in Conditions.__struct_fields__
    if name not in (*_MUST_AGREE, "wording", "system_suffix", "replacements", "seed")
}


class Gate(Struct, frozen=True, kw_only=True):
    """The verdict of `--gate`."""

    verdict: Verdict
    points: float
    reason: str
    episodes_needed: int | None = None  # in each run, about, to settle an inconclusive verdict


def gate(base: Run, run: Run, points: float, interval: Interval = "scenarios") -> tuple[Gate, Comparison | None]:
    """Returns the verdict, and the comparison behind it unless the runs cannot be paired at all."""
    try:
        comparison = compare(base, run, interval)
    except Refusal as refusal:
        return verdict([base, run], None, points, str(refusal)), None
    return verdict([base, run], comparison, points, comparison.misleading), comparison


def verdict(runs: Sequence[Run], comparison: Comparison | None, points: float, problem: str | None) -> Gate:
    """Judges the comparison of these runs' ends. `problem` is anything that the caller knows to make it invalid."""
    if not math.isfinite(points):
        raise Refusal(f"A gate is a number of points, such as 3, and not {points}.")
    if comparison and comparison.pairs < FEWEST_PAIRS:
        problem = f"The runs have {counted(comparison.pairs, 'pair')} of episodes, and a verdict takes {FEWEST_PAIRS}."
    problem = next(filter(None, starmap(_why_incomparable, pairwise(runs))), problem)
    if problem or not comparison:
        return Gate(verdict="invalid", points=points, reason=str(problem))
    return _judge(comparison, points, runs[-1])


def _why_incomparable(base: Run, run: Run) -> str | None:
    ours, theirs = _question(base), _question(run)
    known = ours.keys() & theirs.keys()
    if differing := [words for name, words in _MUST_AGREE.items() if name in known and ours[name] != theirs[name]]:
        return f"The runs differ in {' and '.join(differing)}, so they were not asked the same question."
    if _is_one_run(base, run):
        return f"'{run.name}' is compared with itself: it has the very episodes of the base."
    return _answered_by_another(run, base) or _answered_by_another(base, run)


def _is_one_run(base: Run, run: Run) -> bool:
    """Says whether the two are one run, or one holds the other's episodes, as a merge does those of its shard."""
    ours, theirs = (
        {(one.key, one.timestamp, one.pid) for one in side.results if one.timestamp} for side in (base, run)
    )
    return base.run_id == run.run_id or (bool(ours and theirs) and (ours <= theirs or theirs <= ours))


def _answered_by_another(run: Run, other: Run) -> str | None:
    stand_ins = run.served_instead or [name for name in run.contents.served_models if run.model != name == other.model]
    if run.info and stand_ins and Target(provider=run.info.identity.provider, name=run.model).traits.names_deployments:
        # A deployment has a name of the user's choice, so only one model behind two of them shows a mistake.
        is_shared = run.model != other.model and set(run.contents.served_models) & set(other.contents.served_models)
        stand_ins = stand_ins if is_shared or len(run.contents.served_models) > 1 else []
    return f"'{run.name}' asked for {run.model}, but {', '.join(stand_ins)} answered." if stand_ins else None


def _question(run: Run) -> dict[str, object]:
    if run.info:
        return {setting: getattr(run.info.identity, setting) for setting in _MUST_AGREE}
    return PUBLISHED | {"mode": run.mode, "naming": run.naming}  # the reference has only the published settings


def _judge(comparison: Comparison, points: float, run: Run) -> Gate:
    (low, high), leeway = comparison.span, comparison.bounds.leeway(comparison.difference.value)
    doubt = ", allowing for the episodes that are unfinished or in doubt" if max(leeway) >= 0.05 else ""
    span = f"The difference is between {low:+z.1f} and {high:+z.1f} points{doubt}"
    if high <= points:
        return Gate(verdict="pass", points=points, reason=f"{span}, which is all at or under {points:g}.")
    if low > points:
        return Gate(verdict="worse", points=points, reason=f"{span}, which is all over {points:g}.")
    needed, advice = _to_settle(comparison, points, run)
    reason = f"{span}, which is on both sides of {points:g}. {advice}"
    return Gate(verdict="inconclusive", points=points, reason=reason, episodes_needed=needed)


def _to_settle(comparison: Comparison, points: float, run: Run) -> tuple[int | None, str]:
    """Returns about how many episodes would settle the verdict if the difference stayed as it is, and says so."""
    difference, (down, up) = comparison.difference, comparison.bounds.leeway(comparison.difference.value)
    reach = (difference.high - difference.low) / 2
    margin = max(points - (difference.value + up), (difference.value - down) - points)
    if margin < 0 or (margin == 0 and down + up > 0):
        return None, (
            "More episodes would not settle it while so many are unfinished or in doubt: "
            "resume the runs to try those again, and see their caveats."
        )

    if comparison.interval == "scenarios" and run.info:
        scenarios = len({path for path, _ in read_benchmark(run.folder.inputs_file, run.folder.info).episodes})
        if margin < (unseen := 100 * unseen_share(scenarios)):
            return None, (
                f"More episodes would not settle it, since {counted(scenarios, 'scenario')} leave ±{unseen:.1f} points "
                "unseen. Add scenarios, or ask about these very ones with --interval benchmark."
            )

    def episodes_for(wanted: float) -> int:  # an interval narrows with the square root of the episodes
        exact = max(comparison.pairs * (reach / wanted) ** 2, comparison.pairs + 1)
        step: int = 10 ** (len(str(int(exact))) - 2)
        return math.ceil(exact / step) * step

    if margin < 0.05:
        return None, (
            "The difference is at the gate itself, which no number of episodes can settle. "
            f"About {episodes_for(1):,} episodes in each run would settle a gate that is 1 point wider."
        )
    needed = episodes_for(margin)
    advice = f"About {needed:,} episodes in each run would settle it, if the difference stays as it is."
    if run.info and needed > (available := run.info.episodes):
        advice += f" That is more than the {available:,} that there are: use --repeats, with --interval benchmark."
    return needed, advice
