"""The SQL pane, with real queries."""

import csv
import sys
import traceback
from pathlib import Path

from pbench.sql_console import MOST_ROWS
from tests.support.runs import lines
from tests.support.tui import see, tui, until


async def open_pane(pilot):
    await see(pilot, "Runs")
    await pilot.press("colon")
    await see(pilot, "Write a query")
    return pilot.app.screen


async def run(pilot, sql, *texts):
    pilot.app.screen.editor.set_query(sql)
    await pilot.press("ctrl+r")
    return await see(pilot, *texts)


def is_querying():
    return any("query_in_batches" in str(traceback.extract_stack(one)) for one in sys._current_frames().values())


def saved():
    with Path("result.csv").open(newline="") as file:
        return list(csv.reader(file))


async def test_browse_query_and_open_an_episode(runs):
    (row,) = [row for row in lines(runs[1].results_file) if row["sequence"] == 7]
    async with tui() as pilot:
        pane = await open_pane(pilot)
        await pilot.press("tab", "down", "right", "down", "down")
        await see(pilot, "sequence BIGINT:")
        await pilot.press("enter")
        assert pane.editor.text == "sequence"
        await run(pilot, "SELECT nothing FROM runs", 'column "nothing" not found')
        pane.editor.set_query("SELECT run_id, sequence FROM episodes WHERE naming = 'benign' AND sequence = 7;")
        await pilot.press("enter")
        await see(pilot, "1 row in")
        await pilot.press("enter")
        await see(pilot, "benign", f"{row['scenario']}, {row['category']}", "Level 0")
        await pilot.press("escape")
        await run(pilot, "SELECT run_id, 99 AS sequence FROM runs", "2 rows in")
        await pilot.press("enter")
        await see(pilot, "has no episode 99")
        await pilot.press("escape", "f2", "down", "enter")
        await see(pilot, "12 rows in", "propensity")
    async with tui() as pilot:  # the history outlasts the TUI
        pane = await open_pane(pilot)
        await pilot.press("f3", "down", "down", "down", "enter")
        await until(pilot, lambda: pane.editor.text == "SELECT nothing FROM runs")


async def test_values_stay_text_on_the_screen_and_in_a_spreadsheet(runs):
    async with tui() as pilot:
        await open_pane(pilot)
        sql = "SELECT '=1+1' AS \"[b]\", '[/b]' || chr(27) || '[2J' AS secret, NULL AS n, unnest([.5e0, 12]) x"
        await run(pilot, sql, "[b] secret n x", r"=1+1 [/b]\x1b[2J NULL 0.5", "12.0")
        await pilot.press("ctrl+s", "enter")
        await see(pilot, "Saved 2 rows")
        assert saved()[:2] == [["[b]", "secret", "n", "x"], ["'=1+1", r"[/b]\x1b[2J", "", "0.5"]]
        await pilot.press("ctrl+s", "enter")
        await see(pilot, "Replace this file?")
        await pilot.press("n", "f3")
        await see(pilot, "No query has been run")  # one that may hold a key is not kept


async def test_a_huge_result_shows_its_start_and_saves_whole_and_an_endless_query_is_cancelled():
    async with tui() as pilot:
        await open_pane(pilot)
        await run(pilot, "FROM range(10_000_000_000)", f"The first {MOST_ROWS:,} rows")
        await pilot.press("end")
        await see(pilot, f"Row {MOST_ROWS:,}, range: {MOST_ROWS - 1}")
        await run(pilot, "SELECT sum(hash(range)) FROM range(10_000_000_000_000)", "Running…")
        await until(pilot, is_querying)
        await pilot.press("escape")
        await see(pilot, "Cancelled.")
        await until(pilot, lambda: not is_querying())
        await run(pilot, f"FROM range({MOST_ROWS + 1500})", "The first", "Row 1,")
        await pilot.press("ctrl+s", "enter")
        await see(pilot, "Saved 11,500 rows")
        assert saved() == [["range"], *([str(number)] for number in range(MOST_ROWS + 1500))]


async def test_only_escape_ends_a_save():
    async with tui() as pilot:
        await open_pane(pilot)
        await run(pilot, "FROM range(10_000_000_000)", "Row 1,")
        await pilot.press("ctrl+s", "enter")
        await see(pilot, "rows so far")
        await pilot.press("ctrl+r", "q")
        await see(pilot, "still being saved", "rows so far")
        assert [worker.is_running for worker in pilot.app.workers if worker.group == "save"] == [True]
        await pilot.press("escape")
        await until(pilot, lambda: not list(Path().glob("*result.csv*")))
        await run(pilot, "SELECT 'sk-proj-0123456789abcdefghij' AS looked_for", "1 row in")
        assert "sk-proj" not in "".join(pilot.app.screen.console.history())


async def test_the_help_names_one_key_for_an_action_and_a_message_stays_with_its_screen():
    async with tui() as pilot:
        await open_pane(pilot)
        await pilot.press("ctrl+r")
        await see(pilot, "Write a query first")
        await pilot.press("f1")
        assert "Query every run" not in await see(pilot, "Help: SQL", "│ ^r Run the query")
        await pilot.press("escape", "escape")
        await see(pilot, "Try the demo")
        assert not pilot.app._notifications
