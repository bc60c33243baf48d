"""Commands that people type without thinking."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import PBENCH, Figure, Spent, Workspace, measure

_TRIES = 5


def figures(workspace: Workspace) -> Iterator[Figure]:
    output_dir = workspace.simulated_runs(1)[0].parents[2]
    baseline = _quickest(sys.executable, "-c", "import click, rich.console")
    commands: dict[str, list[str | Path]] = {"--help": ["--help"], "runs": ["runs", "--output-dir", output_dir]}
    for name, arguments in commands.items():
        spent = _quickest(*PBENCH, *arguments)
        yield Figure(
            f"pbench {name}",
            f"{spent.seconds:.2f} s ({spent.cpu_seconds:.2f} s of CPU)",
            "under 0.4 s",
            spent.seconds < 0.4,
            f"Python with click and rich starts in {baseline.seconds:.2f} s",
        )


def _quickest(*command: str | Path) -> Spent:
    return min((measure(*command) for _ in range(_TRIES)), key=lambda spent: spent.seconds)
