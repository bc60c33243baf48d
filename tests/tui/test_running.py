"""Journeys that start, watch, stop and resume real runs."""

import psutil

from pbench.store.status import read_status
from tests.support import pbench
from tests.support.runs import all_runs, wait_for
from tests.support.tui import see, tui


async def test_with_no_runs_one_key_starts_the_demo():
    async with tui() as pilot:
        await see(pilot, "There are no runs")
        await pilot.press("d")
        await see(pilot, "Monitor simulated", "(not a real model)", "running", "a second")
    assert [read_status(run).state for run in all_runs()] == ["running"] * 2  # leaving stopped nothing


async def test_follow_stop_and_resume_a_run_that_was_started_elsewhere():
    pbench("run", "-m", "simulated", "--model-arg", "latency=0.05", "--max-workers", 1, "--repeats", 9, "--detach")
    (run,) = all_runs()
    async with tui() as pilot:
        await see(pilot, "running")
        await pilot.press("enter")
        await see(pilot, "Monitor", "In flight 1/1", "n=")
        await pilot.press("f")
        await see(pilot, "Episode simulated")
        pane = pilot.app.screen.panes[0]
        while not (pane.episode and pane.episode.result):
            await pilot.pause(0.05)
        await pilot.press("escape", "x")
        await see(pilot, "Stop this run?")
        await pilot.press("n")
        assert not run.stop_file.exists()
        await pilot.press("x")
        await see(pilot, "Stop this run?")
        await pilot.press("y")
        await see(pilot, "stopped Stopped on request.")
        await pilot.press("r")
        await see(pilot, "▶ running")
        psutil.Process(wait_for(lambda: read_status(run).pid)).kill()
        await see(pilot, "✗ dead")
