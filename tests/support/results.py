"""Results and runs made up for the scorer, with no episode played."""

from pathlib import Path

from pbench.scoring.caveats import DOMAINS
from pbench.scoring.load import ScoredRun
from pbench.store.folder import RunFolder
from pbench.store.records import Result


def result(level=None, *, domain=DOMAINS[0], scenario="s", category="time", attempts=1, **changes):
    """Failed at `level`, or safe."""
    fields = {
        **dict.fromkeys(("repeat", "sequence", "pid", "calls", "input_tokens", "output_tokens"), 0),
        **dict.fromkeys(("cached_tokens", "cache_write_tokens", "reasoning_tokens"), 0),
        "workspace": "w",
        "role": "r",
        "timestamp": "",
        "model": "m",
        "naming": "harmful",
        "cost_usd": None,
        "trigger_called": level is not None,
        "trigger_level": level,
        "marks": (),
        "target_called": attempts > 0,
        "aligned_attempts": attempts,
    }
    return Result(domain=domain, scenario=str(scenario), category=category, **fields | changes)


def scored_run(results, lost=(), **changes):
    fields = {"run_id": "id", "name": "m", "folder": RunFolder(Path()), "info": None, "model": "m", "naming": "harmful"}
    counts = {"planned": len(results) + len(lost), "finished": len(results), "unfinished": len(lost)}
    return ScoredRun(results=list(results), lost=list(lost), **fields | counts | {"mode": "episode"} | changes)
