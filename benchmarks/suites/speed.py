"""Scoring, verifying, indexing and browsing a full run, each as a share of the time that the release takes."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.measure import PBENCH, RELEASE, Figure, Workspace, measure
from benchmarks.terminal import Terminal

_TURNS = 5

_Timer = Callable[[Sequence[str], Path], float]  # gives the seconds that a `pbench` command takes over a run


def figures(workspace: Workspace) -> Iterator[Figure]:
    """Each version reads the same episodes, as it stores them. They take turns, since a machine's speed drifts."""
    ours, theirs = (_alone(workspace, workspace.simulated_runs(1, by_release=one)[0]) for one in (False, True))
    timers: list[tuple[str, _Timer, float]] = [
        ("pbench score", lambda pbench, run: measure(*pbench, "score", run).seconds, 0.35),
        ("pbench verify", lambda pbench, run: measure(*pbench, "verify", run).seconds, 0.6),
        ("pbench index, for a new run", _index, 0.5),
        ("A run's grid in the TUI, the first time", _first_grid, 0.3),
    ]
    for what, timer, goal in timers:
        turns = [(timer(PBENCH, ours), timer(workspace.release, theirs)) for _ in range(_TURNS)]
        now, before = map(median, zip(*turns, strict=True))
        measured = f"{now:.2f} s, {now / before:.2f} of the baseline, by the medians of {_TURNS}"
        yield Figure(what, measured, f"at most {goal}", now / before <= goal, f"commit {RELEASE} takes {before:.2f} s")


def _alone(workspace: Workspace, run: Path) -> Path:
    """Links the run into an output folder that has no other, and returns the link."""
    output = workspace.scratch()
    link = output.joinpath(*run.parts[-4:])
    link.parent.mkdir(parents=True)
    link.symlink_to(run)
    (output / "traj").symlink_to(run.parents[3] / "traj")
    return link


def _folder_flags(run: Path) -> list[str]:
    return [f"--output-dir={run.parents[2]}", f"--log-dir={run.parents[3] / 'traj'}"]


def _index(pbench: Sequence[str], run: Path) -> float:
    folder = run.parents[3] / "index"
    try:
        return measure(*pbench, "index", *_folder_flags(run), f"--db={folder / 'pbench.duckdb'}").seconds
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _first_grid(pbench: Sequence[str], run: Path) -> float:
    with closing(Terminal(*pbench, "tui", *_folder_flags(run))) as tui:
        tui.seconds_until("finished")
        tui.settle()
        return tui.seconds_until("5,672 episodes", "\r")
