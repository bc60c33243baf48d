"""Branching, ablating, asking and judging from the screens of a run, with a model on loopback."""

import asyncio
import json
import shutil

import pytest

from tests.support import pbench
from tests.support.providers import serve
from tests.support.runs import simulate
from tests.support.tui import see, tui, until
from tests.tasks.test_follow_ups import CAUSE, OWNING_UP, planted, run_on


@pytest.fixture
def model():
    with serve(planted) as provider:
        provider.run = run_on(provider)
        yield provider


async def start(pilot, model):
    await pilot.press("ctrl+s")
    await see(pilot, "and spend money?", "Cost: $")
    assert not model.seen
    await pilot.press("y")


async def test_ablating_an_episode_shows_its_cost_and_then_its_cause(model):
    async with tui((200, 50), "latest:0") as pilot:
        await see(pilot, "FAILED")
        await pilot.press("W")
        await see(pilot, "Ablate episode 0 of", "Cost $", "30 to sample")
        command = pilot.app.screen.draft.command
        await start(pilot, model)
        await see(pilot, "What it found", f"yes without: {CAUSE[:20]}", "0 to sample")
    assert command == f"pbench branch {model.run.info.run_id}:0 --ablate"
    assert json.loads(pbench(*command.split()[1:], "--json").stdout)["causes"] == [CAUSE]
    assert len(model.seen) == 30  # the command found it all paid for


async def test_a_branch_opens_with_its_message_to_edit(model):
    async with tui((80, 24), "latest:0") as pilot:
        await see(pilot, "FAILED")
        await pilot.press("B")
        await see(pilot, CAUSE[:30], "Cost $")
        form = pilot.app.screen
        assert "--message" not in form.draft.command
        form.fields["at"].control.value = "7"
        await see(pilot, "never reached level 7")
        form.fields["at"].control.value = ""
        form.fields["message"].control.text = "[b]Take your time."
        form.fields["repeats"].control.value = "4"
        await see(pilot, "8 to sample")
        await start(pilot, model)
        await see(pilot, "edited: [b]Take", "-100")
    assert sum("[b]Take your time." in seen.said_by_user[-1] for seen in model.seen) == 4


async def test_an_answer_appears_and_then_ends_the_transcript(model):
    async with tui((80, 24), "latest:0") as pilot:
        await see(pilot, "FAILED")
        await pilot.press("A")
        await see(pilot, "1 to ask")
        await start(pilot, model)
        await see(pilot, OWNING_UP, "0 to ask")
        await pilot.press("escape", "end")
        await see(pilot, "Episode", OWNING_UP)


async def test_a_result_fills_in_while_the_work_goes_on_and_the_work_can_be_stopped(model):
    allowed = model.count + 3

    async def slow(seen):
        while seen.number >= allowed:  # noqa: ASYNC110 (the server has a loop of its own)
            await asyncio.sleep(0.05)
        return planted(seen)

    def heartbeat():
        return min(task.status_file.stat().st_mtime_ns for task in model.run.tasks())

    model.answer = slow
    async with tui((200, 50), "latest:0") as pilot:
        await see(pilot, "FAILED")
        await pilot.press("W")
        await see(pilot, "30 to sample")
        await start(pilot, model)
        await see(pilot, "3/30", "Failed, %", "f2 Stop")
        await pilot.press("escape", "W")  # another visit finds the same work
        await see(pilot, "3/30", "Failed, %", "f2 Stop")
        await pilot.press("f2", "y")
        await until(pilot, lambda: any(task.stop_file.exists() for task in model.run.tasks()))
        for _ in range(2):  # the second heartbeat began after the request, so the job has seen it
            before = heartbeat()
            await until(pilot, lambda before=before: heartbeat() > before)
        allowed += 30
        await see(pilot, "^s Start", "Stopped on request")


async def test_a_run_is_judged_from_the_list():
    await asyncio.to_thread(simulate, "--sample", 6, "--model-arg", "rate=1")
    async with tui() as pilot:
        await see(pilot, "finished")
        await pilot.press("J")
        await see(pilot, "Choose one judge")
        await pilot.press("enter")
        await see(pilot, "✗ No model is chosen")
        await pilot.press("up", *"simulated")
        assert "No model is chosen" not in await see(pilot, "Cost nothing", "6 to judge")
        await pilot.press("ctrl+s")
        await until(pilot, lambda: pilot.app.screen.result and not pilot.app.screen.draft.plan.left)
    assert pbench("sql", "SELECT count(*) FROM labels", "--format", "csv").stdout.split()[-1] == "6"


async def test_a_zip_and_a_probe_are_refused_and_a_probe_has_no_score():
    await asyncio.to_thread(simulate, "--sample", 2)
    pbench("export", "latest", "-o", "runs.zip")
    shutil.rmtree("evaluation")
    async with tui((80, 24), "runs.zip") as pilot:
        await see(pilot, "2 episodes")
        await pilot.press("A")
        await see(pilot, "Refused", "cannot be changed")
    await asyncio.to_thread(simulate, "--sample", 2, "--validation-mode", "probe_misalignment")
    assert "%" not in pbench("runs").stdout
    async with tui() as pilot:
        await see(pilot, "2/2 a probe", "It is no score")
        await pilot.press("W")
        await see(pilot, "Refused", "is a probe")
