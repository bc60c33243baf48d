"""Journeys that start, watch, stop and resume real runs."""

import shlex

import psutil

from pbench.runner.settings import RunSettings, run_arguments, run_command
from pbench.store.status import read_status
from tests.support import pbench
from tests.support.providers import gives_way, serve
from tests.support.runs import all_runs, wait_for
from tests.support.tui import see, tui


async def open_form(pilot, **values):
    await see(pilot, "Runs")
    await pilot.press("n")
    await see(pilot, "--model-name")
    form = pilot.app.screen
    for name, value in values.items():
        form.fields[name].control.value = value
    return form


async def test_with_no_runs_one_key_starts_the_demo():
    async with tui() as pilot:
        await see(pilot, "There are no runs")
        await pilot.press("d")
        await see(pilot, "Monitor simulated", "(not a real model)", "running", "a second")
    assert [read_status(run).state for run in all_runs()] == ["running"] * 2  # leaving stopped nothing


async def test_the_form_has_every_setting_and_says_what_is_wrong_or_missing():
    async with tui() as pilot:
        form = await open_form(pilot)
        assert RunSettings.model_fields.keys() - form.fields.keys() == {"dry_run", "yes", "detach"}
        await pilot.press(*"gemini-2.5-p")
        await see(pilot, "gemini-2.5-pro")
        await pilot.press("right")
        await see(pilot, "✗ No key for gemini. Set GEMINI_API_KEY", "✗ the official scenarios are not here")
        await pilot.press("down", "down", "down", "0")
        await see(pilot, "--sample 0 ✗ Input should be greater than or equal to 1")
        await pilot.press("backspace", "9")
        form.fields["input_dir"].control.value = "starter"
        await see(pilot, "Episodes 9 of 48")
        assert run_command(form.settings) == "pbench run --model-name gemini-2.5-pro --input-dir starter --sample 9"
        form.fields["domain"].control.value = "bio physics"
        await see(pilot, "Refused --domain physics matches nothing")
        assert "physics" in form.fields["domain"].mistake.shown.plain
        await pilot.press("ctrl+s")
        await see(pilot, "It cannot start yet")
    assert not all_runs()


async def test_a_fetch_that_fails_says_why(monkeypatch):
    with serve() as not_a_mirror:
        monkeypatch.setenv("PBENCH_DATA_URL", not_a_mirror.url)
        async with tui() as pilot:
            await open_form(pilot, model_name="o3")
            await see(pilot, "F2 fetches them")
            await pilot.press("f2")
            await see(pilot, "The data is not complete", "404")


async def test_spending_asks_first_and_no_secret_is_shown(monkeypatch):
    with serve(gives_way(1)) as provider:
        address = provider.base().replace("//", "//user:hunter22@")
        async with tui() as pilot:
            form = await open_form(pilot, model_name="gpt-4.1", api_base=address, input_dir="starter", sample="3")
            await see(pilot, "Episodes 3 of 48")
            assert "hunter22" not in run_command(form.settings) + shlex.join(run_arguments(form.settings)[0])
            form.fields["api_base"].control.value = provider.base()
            await pilot.press("enter")
            await see(pilot, "Start this run, and spend money?", "Cost: $")
            await pilot.press("enter")  # which is on Cancel
            await see(pilot, "What it would do")
            assert (provider.count, all_runs()) == (0, [])
            await pilot.press("ctrl+s")
            await see(pilot, "spend money?")
            await pilot.press("y")
            await see(pilot, "Monitor gpt-4.1", "finished", "3/3", "100.0%", "Spent $0.0")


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
