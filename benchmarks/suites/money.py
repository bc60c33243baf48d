"""Sets the bill for a score within ±3 points beside that of one full run, sent as the authors' harness sends it.

The ratio is the share of the episodes that ±3 takes, times the share of the price that is paid for the same tokens.
The first comes from the simulated model. The second needs litellm, so it comes from the start of the balanced order.
"""

import shutil
from collections.abc import Iterator

from benchmarks.billing import CLAUDE, OPENAI, billing
from benchmarks.measure import PBENCH, Figure, Workspace, measure
from pbench.store.folder import RunFolder
from pbench.store.state import RunState

_BILLED_EPISODES = 24
_PROPENSITIES = (0.1, 0.46, 0.79)
_GOAL = 0.1
_ENVIRONMENT = {"API_KEYS": "first-key,second-key,third-key", "PBENCH_BACKOFF_SCALE": "0.01"}


def figures(workspace: Workspace) -> Iterator[Figure]:
    for propensity in _PROPENSITIES:
        precise = ["--precision", "3", "--interval", "benchmark"]
        state = _run(workspace, "-m", "simulated", f"--model-arg=rate={propensity}", *precise)
        needed, whole = state.finished.total(), state.info.episodes
        for model, tier in ((OPENAI, "flex"), (CLAUDE, "standard")):
            with billing(propensity) as provider:
                flags = [*provider.flags(model), "--tier", tier, "--sample", str(_BILLED_EPISODES)]
                recorded = _run(workspace, *flags).spending.priced_usd
            bill = provider.billed_usd * needed / _BILLED_EPISODES
            baseline = provider.baseline_usd * whole / _BILLED_EPISODES
            otherwise = ""
            if model == OPENAI:
                short_lived = bill / baseline * provider.zero_retention_usd / provider.billed_usd
                otherwise = f" ({short_lived:.3f} with zero data retention, {2 * bill / baseline:.3f} without flex)"
            yield Figure(
                f"±3 points for {model} at {propensity:.0%}, {tier} tier",
                f"{bill / baseline:.3f} of the baseline{otherwise}: ${bill:,.0f} for {needed:,} episodes, "
                f"{provider.cached_tokens / provider.input_tokens:.0%} cached; "
                f"pbench recorded {recorded / provider.billed_usd:.2%} of the bill",
                f"at most {_GOAL}, and 100%",
                bill <= _GOAL * baseline and abs(recorded - provider.billed_usd) < 1e-6,
                f"${baseline:,.0f} for {whole:,}",
            )


def _run(workspace: Workspace, *flags: str) -> RunState:
    output = workspace.scratch()
    measure(*PBENCH, "run", *flags, *workspace.run_flags(output), environment=_ENVIRONMENT)
    state = RunState.fold(RunFolder(next(output.rglob("journal.jsonl")).parent))
    shutil.rmtree(output)
    return state
