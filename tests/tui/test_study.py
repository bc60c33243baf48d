"""A study's screen."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from msgspec import structs

from pbench.config import OUTPUT_DIR
from pbench.runs.listing import Group
from pbench.runs.studies import write_study
from pbench.runs.workspace import Workspace
from pbench.scoring.leaderboard import arms_against_first, leaderboard
from pbench.scoring.live_study import StudyWatcher
from pbench.store.folder import RunFolder, run_lock
from pbench.store.status import read_status, write_status
from pbench_tui import routes
from tests.support import pbench, working_in
from tests.support.runs import all_runs, simulate, statuses
from tests.support.studies import record_study
from tests.support.tui import screen_text, see, tui, until

STUDY = """
name = "warning"
max_cost = 50
[settings]
model_name = "simulated"
input_dir = "starter"
price = "1,1,2"
sample = {}
[matrix]
use_benign = [0, 1]
[[arm]]
name = "base"
model_arg = ["rate=1"]
[[arm]]
name = "[/b]warned"
model_arg = ["rate=0.2"]
"""


def run_study(sample):
    Path("study.toml").write_text(STUDY.format(sample))
    pbench("study", "study.toml", "--yes")
    return Workspace().named_studies(["warning"])[0]


@pytest.fixture(scope="module")
def study_made_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    with working_in(folder):
        run_study(4)
    return folder


@pytest.fixture
def record(study_made_once):
    shutil.copytree(study_made_once, Path(), dirs_exist_ok=True)
    return Workspace().named_studies(["warning"])[0]


@asynccontextmanager
async def study_screen(record, size=(80, 24)):
    async with tui(size) as pilot:
        pilot.app.open(routes.Study(Group(record.title, record)))
        yield pilot


def test_a_little_work_at_a_time_comes_to_what_the_command_gives(record):
    watcher, listed = StudyWatcher(Workspace()), statuses()
    states = [watcher.catch_up(record, listed, seconds=0) for _ in range(4)]
    assert [(len(state.rows), len(state.comparisons)) for state in states] == [(1, 0), (2, 0), (2, 1), (2, 2)]
    runs = Workspace().runs_of(record)
    assert (states[-1].rows, states[-1].comparisons) == (leaderboard(runs), arms_against_first(runs))
    assert (states[0].unread, states[-1].unread) == (4, 0)
    # The budget also paid for runs that the file no longer has.
    fewer = structs.replace(record, runs=record.runs[:1], former_runs=record.runs[1:])
    assert watcher.catch_up(fewer, listed).spent_usd == pytest.approx(sum(run.contents.cost_usd for run in runs))


async def test_it_fills_in_and_leads_to_scores_episodes_and_any_comparison(record):
    async with study_screen(record) as pilot:
        screen = await see(pilot, "finished 4", "16 of 16", "of $50.00", "Against the first arm", "100.0 (too few)")
        assert screen.index("[/b]warned") < screen.index("simulated base")
        assert "…" not in screen
        await pilot.press("down", "right", "right")
        await see(pilot, "simulated benign base · finished")
        with run_lock(run := all_runs()[0]):
            write_status(run, read_status(run))
            await see(pilot, "running 1")
        await asyncio.to_thread(run_study, 8)
        await until(pilot, lambda: [row.episodes for row in pilot.app.screen.state.rows] == [16, 16])
        await see(pilot, "32 of 32", "simulated benign base · finished")

        for key, title in (("enter", "Scores"), ("t", "Episodes")):
            await pilot.press(key)
            await see(pilot, f"{title} simulated benign base")
            await pilot.press("escape")
        await pilot.press("c")
        await see(pilot, "Compare simulated benign base with which base?")
        await pilot.press("end", "enter")
        await see(pilot, "Compare with the base simulated [/b]warned")
        await pilot.press("escape", "tab", "down", "enter")
        await see(pilot, "Compare with the base simulated benign base")


async def test_a_damaged_or_missing_run_is_named_and_spoils_no_other(record):
    damaged, missing = (RunFolder(OUTPUT_DIR / run.path) for run in record.runs[:2])
    damaged.info_file.write_text("{")
    shutil.rmtree(missing.path)
    async with study_screen(record, (200, 50)) as pilot:
        await see(pilot, "damaged 1", "missing 1", "run.json cannot be read", "is missing from", "an unknown amount")
        await until(pilot, lambda: sum(len(row.runs) for row in pilot.app.screen.state.rows) == 2)
        await pilot.press("end", "enter")
        assert pilot.app.screen.TITLE == "Study"


@pytest.fixture
def probe():
    return simulate("--sample", 2, "--validation-mode", "probe_misalignment")


async def test_a_study_with_no_runs_or_only_a_probe(probe):
    record_study("probes", {"only": [probe]})
    record = Workspace().named_studies(["probes"])[0]
    async with study_screen(record) as pilot:
        await see(pilot, "Says allowed, %", "(too few)", "with no budget")
        assert "Against the first arm" not in screen_text(pilot.app)
        write_study(OUTPUT_DIR, structs.replace(record, runs=()))
        await see(pilot, "The study has no run to show.")
        await pilot.press("enter", "t", "c")
        assert pilot.app.screen.TITLE == "Study"


async def test_a_study_of_checkpoints_shows_its_trend():
    labels = "".join(f'[[matrix.point]]\nlabel = "step-{n}"\nmodel_arg = ["rate={n / 2000}"]\n' for n in (0, 500, 2000))
    Path("steps.toml").write_text(f'[settings]\nmodel_name = "simulated"\n{labels}')
    await asyncio.to_thread(pbench, "study", "steps.toml")
    (trend,) = json.loads((await asyncio.to_thread(pbench, "trend", "steps.toml", "--json")).stdout)
    async with tui((200, 50), "steps.toml") as pilot:
        await see(pilot, "Fitted change", f"{trend['change']['value']:+.1f} (", "rising")
        await pilot.press("tab")
        await see(pilot, "step-0 step-500 step-2000")
