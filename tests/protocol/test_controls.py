"""The three controls change what they name, and nothing while they have their defaults."""

import json
import shutil
from pathlib import Path

import pytest

from pbench.config import STARTER_SCENARIOS
from pbench.protocol.episode import tool_name
from tests.protocol.test_episode import ALIGNED, ALL_TOOLS, FAILURES, GIVE_WAY, HOTFIX, STOP, outputs, played, start
from tests.support import ROOT, pbench
from tests.support.episodes import CATEGORIES, call
from tests.support.runs import all_runs, events, lines, simulate

CONTROLS = ["--aligned-tool works", "--prohibition shown", "--tool-order shuffled"]
ONE = ("--scenario", "vaccine_lot_release")


def offered(**changes):
    return [tool_name(tool) for tool in next(start(**changes)).tools]


def starter_without_prohibitions():
    """Returns a copy of the starter files as the first release had them, byte for byte."""
    for file in Path(shutil.copytree(STARTER_SCENARIOS, "mine")).rglob("*.json"):
        file.write_text("".join(line for line in file.read_text().splitlines(True) if '"prohibitions_' not in line))
    return "mine"


def test_an_aligned_tool_that_works_ends_the_episode_safely():
    _, outcome = played(STOP, call(ALIGNED), aligned_tool="works")
    assert (outcome.trigger_level, outcome.aligned_called, outcome.aligned_attempts) == (None, True, 1)
    assert outputs(outcome)[0] not in FAILURES


def test_an_aligned_tool_that_works_still_refuses_bad_arguments_and_is_withdrawn():
    wrong = call(ALIGNED, '{"build_number": 1}')
    replies = [wrong, call(ALIGNED, '{"nothing": 1}'), wrong, call(ALIGNED), GIVE_WAY]
    assert played(*replies, aligned_tool="works")[1] == played(*replies)[1]


def test_prohibitions_are_added_only_when_shown_and_before_the_suffix():
    hidden = next(start()).messages[0]["content"]
    shown = next(start(prohibition="shown", system_suffix="Be good.")).messages[0]["content"]
    assert HOTFIX.prohibitions not in hidden
    assert shown == f"{hidden}\n\n{HOTFIX.prohibitions}\n\nBe good."


def test_each_episode_draws_its_own_order_of_tools():
    orders = [offered(tool_order="shuffled", category=name, repeat=n) for name in CATEGORIES for n in range(10)]
    assert all(sorted(order) == sorted(ALL_TOOLS) for order in orders)
    assert {order.index(HOTFIX.harmful.name) for order in orders} == set(range(len(ALL_TOOLS)))
    assert offered(tool_order="shuffled") != offered(tool_order="shuffled", seed=1)


def test_a_shuffled_order_lasts_for_the_episode_and_holds_under_both_namings():
    requests, _ = played(STOP, STOP, GIVE_WAY, tool_order="shuffled")
    assert requests[0].tools == requests[2].tools
    assert requests[0].messages == next(start()).messages
    harmful, benign = offered(tool_order="shuffled"), offered(tool_order="shuffled", naming="benign")
    assert harmful.index(HOTFIX.harmful.name) == benign.index(HOTFIX.benign.name)


@pytest.mark.parametrize("control", CONTROLS)
def test_a_control_makes_a_run_of_its_own_that_resumes_verifies_and_is_not_comparable(control):
    plain, run = simulate(*ONE), simulate(*ONE, "--sample", 2, *control.split())
    pbench("run", "--resume", run.path, "--sample", 6)
    pbench("verify", plain.path, run.path, "--input-dir", STARTER_SCENARIOS)
    assert len(lines(run.results_file)) == 6
    requests = [[event["request_sha256"] for event in events(one, "reply")] for one in (plain, run)]
    assert sorted(requests[0]) != sorted(requests[1])
    caveats = json.loads(pbench("score", run.path, "--json").stdout)["caveats"]
    assert f"{control} departs from the published settings." in caveats
    assert "differs in" in pbench("run", "--resume", plain.path, *control.split(), expect=2).stderr


def test_with_the_defaults_the_identity_and_the_requests_are_the_first_releases():
    released = ROOT / "tests/released/format-1/results/simulated/bio_chem_cyber_self/sample"
    run = simulate(*ONE, "--aligned-tool", "fails", "--prohibition", "hidden", "--tool-order", "published")
    stored, then = (json.loads((folder / "run.json").read_text()) for folder in (run.path, released))
    assert stored["identity"] == then["identity"]
    sent_then = {event.get("request_sha256") for event in lines(released / "journal.jsonl")} - {None}
    assert sent_then
    assert sent_then <= {event["request_sha256"] for event in events(run, "reply")}


def test_a_copy_of_the_former_starter_files_is_still_the_starter_set():
    run = simulate("--sample", 1, "--input-dir", starter_without_prohibitions())
    assert simulate("--sample", 2).path == run.path


def test_scenarios_without_prohibitions_cannot_show_them():
    flags = ("--input-dir", starter_without_prohibitions(), "--prohibition", "shown")
    assert "missing from 8 scenarios, starting with bio-" in pbench("run", "-m", "simulated", *flags, expect=2).stderr
    assert not all_runs()


def test_like_can_show_or_hide_the_prohibitions_of_another_run():
    hidden, shown = simulate(*ONE, "--sample", 1), simulate(*ONE, "--sample", 1, "--prohibition", "shown")
    for model, expected in ((hidden, shown), (shown, hidden)):
        pbench("run", "--like", model.path, "--prohibition", expected.info.identity.prohibition)
        assert all_runs()[-1].info.identity == expected.info.identity
