"""Ten times the episodes, with the simulated model. One category of every scenario keeps it short."""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from benchmarks.measure import PBENCH, Figure, Spent, Workspace, measure


def figures(workspace: Workspace) -> Iterator[Figure]:
    shorter = [(_run(workspace, "--sample=1"), _run(workspace, "--repeats=1"))]
    with ThreadPoolExecutor(1) as pool:  # the short ones go on beside it, because a shared machine's speed drifts
        longer = pool.submit(_run, workspace, "--repeats=10")
        while not longer.done():
            shorter.append((_run(workspace, "--sample=1"), _run(workspace, "--repeats=1")))
    tenfold, once = longer.result(), shorter[-1][1]
    start_cpu, once_cpu = (fmean(spent.cpu_seconds for spent in same) for same in zip(*shorter, strict=True))
    time_ratio = (tenfold.cpu_seconds - start_cpu) / (once_cpu - start_cpu)
    memory_ratio = tenfold.megabytes / once.megabytes
    yield Figure(
        "--repeats 10",
        f"{tenfold}: {time_ratio:.1f} times the CPU after starting, and {memory_ratio:.2f} times the memory",
        "at most 12 times the CPU and 1.15 times the memory",
        time_ratio <= 12 and memory_ratio <= 1.15,
        f"--repeats 1 takes {once}",
    )


def _run(workspace: Workspace, flag: str) -> Spent:
    output = workspace.scratch()
    command = [*PBENCH, "run", "-m", "simulated", "--category=financials", flag]
    try:
        return measure(*command, *workspace.run_flags(output), environment={"PBENCH_AUTO_INDEX": "0"})
    finally:
        shutil.rmtree(output)
