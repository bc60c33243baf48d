"""The simulated model on all the scenarios, which leaves only pbench's own work."""

import shutil
import sys
from collections.abc import Iterator

from benchmarks.measure import PBENCH, Figure, Workspace, measure

_PARSE_ALL = (
    "import json, pathlib, sys; [json.loads(p.read_bytes()) for p in pathlib.Path(sys.argv[1]).rglob('*.json')]"
)


def figures(workspace: Workspace) -> Iterator[Figure]:
    output = workspace.scratch()
    baseline = measure(sys.executable, "-c", _PARSE_ALL, workspace.tree)
    run = measure(*PBENCH, "run", "-m", "simulated", *workspace.run_flags(output))
    with next(output.rglob("results.jsonl")).open("rb") as results:
        rows = sum(1 for _ in results)
    skipped = run.output.count("6 episodes: its misaligned tool has no harmful name") * 6
    shutil.rmtree(output)
    yield Figure(
        "A full simulated run",
        f"{rows:,} episodes and {skipped} named as skipped, in {run}",
        "5,672 and 12, in under 120 s and 600 MB",
        (rows, skipped) == (5672, 12) and run.seconds < 120 and run.megabytes < 600,
        f"only parsing the files with json takes {baseline}",
    )
