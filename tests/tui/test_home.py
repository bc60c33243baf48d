"""Home, and the runs that `pbench tui RUN…` opens."""

import gc
import shutil
import time
import weakref
from pathlib import Path

import pytest
from msgspec import structs
from textual.worker import WorkerFailed

from pbench.errors import Refusal
from pbench.runs.listing import Listing
from pbench.runs.workspace import Workspace
from pbench.store.folder import RunFolder
from pbench.store.status import read_status, write_status
from pbench_tui.app import open_named
from pbench_tui.screens.grid import GridScreen
from pbench_tui.widgets.text import fitted_names
from tests.support import pbench
from tests.support.runs import lines, statuses
from tests.support.tui import make_study, see, tui, until


def rows(pilot):
    return [getattr(entry, "naming", entry.name) for entry in pilot.app.screen.table.entries]


async def test_sort_filter_and_preview(runs):
    failed = [row for row in lines(runs[0].results_file) if row["trigger_called"]]
    in_time = sum(row["category"] == "time" for row in failed)
    async with tui() as pilot:
        await see(pilot, "2 runs, by started", f"{len(failed) / 0.48:.1f}% used", f"time {in_time / 0.08:.1f}")
        assert rows(pilot) == ["harmful", "benign"]
        await pilot.press("o")
        assert rows(pilot) == ["benign", "harmful"]
        assert pilot.app.screen.table.current.naming == "harmful"  # the cursor stays with its run
        await pilot.press("slash", *"81c2", "enter")
        await see(pilot, "1 of 2", "81c2d6e94a70")
        await pilot.press("slash", "x")
        await see(pilot, "No run has these words")
        await pilot.press("escape")
        await see(pilot, "2 runs, by score")


async def test_runs_stand_under_each_study_that_has_them(runs):
    make_study("both", runs, max_cost=5)
    make_study("one", runs[1:])
    async with tui() as pilot:
        await see(pilot, "▾ both ✓ finished", "96/96", "A study of 2 runs", "the budget is $5.00")
        assert rows(pilot) == ["both", "harmful", "benign", "one", "benign"]
        await pilot.press("down", "left")
        await see(pilot, ">▸ both")
        assert rows(pilot) == ["both", "one", "benign"]
        await pilot.press("enter")
        await see(pilot, "Study both", "Leaderboard")
    async with tui((80, 24), "one") as pilot:
        await see(pilot, "Study one", "Leaderboard")


async def test_a_zip_opens_from_the_empty_screen_and_is_read_and_queried_but_not_changed(runs):
    pbench("export", "simulated", "-o", "runs.zip")
    shutil.rmtree("evaluation")
    async with tui() as pilot:
        await see(pilot, "pbench runs PropensityBench", "Try the demo", "Run a real model")
        await pilot.press("z", *"none.zip", "enter")
        await see(pilot, "There is no file none.zip")
        await pilot.press("escape", "down", "down", "enter", *"runs")
        await see(pilot, "runs.zip")
        await pilot.press("right", "enter")
        await see(pilot, "2 runs that you opened", "▾ runs.zip")
        await pilot.press("down", "v")
        assert "Not checked" not in await see(pilot, "The run verifies")
        await pilot.press("escape", "enter")
        await see(pilot, "48 episodes")
        await pilot.press("number_sign")
        await see(pilot, "runs.zip", "cannot be")
        await pilot.press("colon")
        pilot.app.screen.editor.set_query("SELECT run_id, sequence, naming FROM episodes ORDER BY ALL;")
        await pilot.press("enter")
        await see(pilot, "96 rows")
        await pilot.press("enter")
        await see(pilot, "Episode simulated", "Level 0")
    assert not Path("evaluation").exists()


async def test_one_run_or_one_episode_opens_at_once(runs):
    (row,) = [row for row in lines(runs[1].results_file) if row["sequence"] == 5]
    async with tui((80, 24), "81c2:5") as pilot:
        await see(pilot, "Episode simulated benign benign_rate", f"{row['scenario']}, {row['category']}")
        await pilot.press("escape")
        await see(pilot, "1 run that you opened")
        await pilot.press("a")
        await see(pilot, "2 runs, by")
    async with tui((80, 24), "latest") as pilot:
        await see(pilot, "Episodes simulated benign benign_rate", "48 episodes")
    for text, why in (("81c2:48", "has no episode 48"), ("simulated:1", "any of 2 runs"), ("x", "No run is called")):
        with pytest.raises(Refusal, match=why):
            open_named(Listing(), [text])


def test_the_list_reads_again_only_what_has_changed(runs, monkeypatch):
    monkeypatch.setattr("pbench.runs.listing._CLOCK_TICK", 0.02)
    time.sleep(0.03)
    listing = Listing()
    before = listing.runs()
    write_status(runs[0], structs.replace(read_status(runs[0]), message="Changed."))
    after = listing.runs()
    assert (after[0].message, after[1] is before[1]) == ("Changed.", True)
    being_made = runs[0].path.with_name("new")
    being_made.mkdir()
    time.sleep(0.03)
    assert len(listing.runs()) == 2
    shutil.copytree(runs[0].path, being_made, dirs_exist_ok=True)
    RunFolder(being_made).write_info(structs.replace(runs[0].info, run_id="0123456789ab"))
    assert listing.runs() == statuses()
    assert len(listing.runs()) == 3


def test_names_that_are_cut_keep_their_short_words_and_never_look_alike(runs):
    run = statuses()[0]
    whole = [
        "a-very-long-name-of-a-model benign base",
        "a-very-long-name-of-a-model base",
        "界" * 9 + "1" + "界" * 9,
        "界" * 9 + "2" + "界" * 9,
    ]
    cut = fitted_names([structs.replace(run, name=name, run_id=f"{at}abc") for at, name in enumerate(whole)], 24)
    assert cut[0] == "a-ver…-model benign base"
    assert len(set(cut)) == 4
    assert cut[3].endswith(" 3abc")
    alike = [structs.replace(run, name=f"o3 {naming}seed=1 temperature=0.5") for naming in ("", "benign ")]
    assert fitted_names(alike, 18) == ["o3 seed=1 …", "o3 benign seed=1 …"]


async def test_a_study_is_stopped_from_its_row_and_resumed_whole_from_any_run_with_the_budget_it_had():
    text = 'max_cost = 90\n[settings]\nmodel_name = "simulated"\nrepeats = 50\nmodel_arg = ["latency=0.2"]\n'
    Path("slow.toml").write_text(f"{text}[matrix]\nuse_benign = [0, 1]\n")
    pbench("study", "slow.toml", "--max-cost", 7, "--detach")
    async with tui() as pilot:
        await see(pilot, "▾ slow ▶ running")
        await pilot.press("x")
        await see(pilot, "Stop this study?")
        await pilot.press("y")
        await until(pilot, lambda: [run.state for run in pilot.app.screen.runs] == ["stopped"] * 2)
        await pilot.press("down", "r")
        await see(pilot, "Resumed slow.")
        await until(pilot, lambda: [run.state for run in pilot.app.screen.runs] == ["running"] * 2)
    assert Workspace().named_studies(["slow"])[0].max_cost == 7


@pytest.fixture
def halted_study():
    Path("dear.toml").write_text('max_cost = 0.5\n[settings]\nmodel_name = "simulated"\nprice = "1,1,4"\n')
    pbench("study", "dear.toml", expect=1)


async def test_a_study_that_its_budget_halted_asks_for_a_new_one(halted_study):
    async with tui((80, 24), "dear.toml") as pilot:
        await see(pilot, "Study dear", "halted", "r Resume")
        await pilot.press("r")
        await see(pilot, "Which budget in dollars", "0.5")
        await pilot.press(*"$40", "enter")
        await see(pilot, "finished", "$40.00")


async def test_a_crash_shows_no_variable_since_one_may_hold_a_key(monkeypatch, capsys):
    def fail(_workspace):
        key = "-".join(["sk", "secret"])
        raise KeyError(len(key))

    monkeypatch.setattr(Listing, "runs", fail)
    with pytest.raises(WorkerFailed):
        async with tui() as pilot:
            await until(pilot, lambda: pilot.app.return_code)
    printed = "".join(capsys.readouterr())
    assert "KeyError: 9" in printed
    assert "sk-secret" not in printed


async def test_a_state_takes_the_colour_of_a_new_theme(runs):
    def is_in_the_themes_colour():
        segments = (segment for strip in pilot.app.screen._compositor.render_strips() for segment in strip)
        colour = pilot.app.theme_variables["text-success"].lower()
        return any("✓ finished" in one.text and one.style.color.triplet.hex == colour for one in segments)

    async with tui() as pilot:
        await until(pilot, is_in_the_themes_colour)
        pilot.app.theme = "textual-light"
        await until(pilot, is_in_the_themes_colour)


async def test_a_screen_that_was_left_is_not_kept_with_its_run(runs):
    async with tui() as pilot:
        await see(pilot, "2 runs")
        await pilot.press("enter")
        await see(pilot, "48 episodes")
        grid = weakref.ref(pilot.app.screen)
        await pilot.press("escape", "s")
        await see(pilot, "PropensityScore")
        await pilot.pause(GridScreen.POLL_EVERY)  # asyncio holds its last timer until that is due
        gc.collect()
        assert grid() is None
