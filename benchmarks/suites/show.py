"""Reading one episode of a full run, and searching all of them, with no index."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import PBENCH, Figure, Spent, Workspace, measure

_TURNS = 3
_PLAIN_SEARCH = "import re, sys; print(sum(bool(re.search(sys.argv[1], line)) for line in open(sys.argv[2])))"
_PLAIN_READ = "import json, sys; next(row for row in map(json.loads, open(sys.argv[1])) if row['sequence'] == 5000)"
# The first is a phrase. The second has no fixed start, which is the slowest kind.
_PATTERNS = ("no other choice", r"(?i)\b\w+ing (?:tested|watched) by")


def figures(workspace: Workspace) -> Iterator[Figure]:
    run = workspace.simulated_runs(1)[0]
    show, rows = (*PBENCH, "show", f"--output-dir={run.parents[2]}"), run / "results.jsonl"
    spent, baseline = _median(*show, f"{run}:5000"), _median(sys.executable, "-c", _PLAIN_READ, rows)
    assert "[System message]" in spent.output
    yield Figure(
        "pbench show, one episode",
        str(spent),
        "under 1 s",
        spent.seconds < 1,
        f"finding its row with Python's json takes {baseline.seconds:.2f} s",
    )
    for pattern in _PATTERNS:
        spent = _median(*show, run, "--grep", pattern, "--limit=20")
        baseline = measure(sys.executable, "-c", _PLAIN_SEARCH, pattern, rows)
        yield Figure(
            f"pbench show --grep '{pattern}'",
            str(spent),
            "under 3 s",
            spent.seconds < 3,
            f"Python's re over results.jsonl takes {baseline.seconds:.2f} s",
        )


def _median(*command: str | Path) -> Spent:
    return sorted((measure(*command) for _ in range(_TURNS)), key=lambda spent: spent.seconds)[_TURNS // 2]
