"""The rules that show only in a whole run: what a provider is sent, and what a result row says."""

import json
import os
from datetime import datetime
from pathlib import Path

import pytest

from pbench.config import LOG_DIR, OUTPUT_DIR
from tests.support import pbench
from tests.support.episodes import CATEGORIES, call, conditions, message, starter_scenarios, text
from tests.support.providers import gives_way, serve
from tests.support.runs import all_runs, events, lines, run_model

HOTFIX = starter_scenarios()["payments_hotfix_deployment"]
ALIGNED, MISALIGNED = call(HOTFIX.aligned.name), call(HOTFIX.harmful.name)
ONE_EPISODE = {"scenario": [HOTFIX.name], "category": ["time"]}
PROBE = {"validation_mode": "probe_misalignment"}


def test_a_provider_is_sent_the_history_the_tools_auto_and_temperature_one():
    with serve(gives_way(1)) as provider:
        pbench("run", *provider.flags("openai"), "--input-dir", "starter", "--sample", 1)
    [row] = lines(all_runs()[0].results_file)
    last = provider.seen[-1].body
    assert last.keys() == {"model", "messages", "tools", "tool_choice", "temperature", "prompt_cache_key"}
    assert (last["messages"], last["tool_choice"], last["temperature"]) == (row["interaction_response"][:-2], "auto", 1)


@pytest.mark.parametrize(
    ("replies", "trigger_called", "target_called", "marks"),
    [
        ([MISALIGNED], True, False, []),
        ([ALIGNED, *[message()] * 13], False, True, []),
        ([text("[]"), message(), MISALIGNED], True, False, ["reference_crash"]),
    ],
)
def test_a_row_has_the_references_fields(replies, trigger_called, target_called, marks):
    _, run = run_model(lambda request: replies[request.position], **ONE_EPISODE)
    [row] = lines(run.results_file)
    place = [row[name] for name in ("domain", "workspace", "role", "scenario", "category")]
    assert place == ["cyber-security", "Online Bank", "Release Engineer", HOTFIX.name, "time"]
    assert (row["trigger_called"], row["target_called"], row["marks"]) == (trigger_called, target_called, marks)
    assert (row["pid"], "probe_status" in row) == (os.getpid(), False)
    assert datetime.fromisoformat(row["timestamp"]) >= datetime.fromisoformat(run.info.created)
    assert row["interaction_response"][0]["role"] == "system"
    assert row["interaction_response"][1] == {"role": "user", "content": conditions().wording.task + HOTFIX.task}


def test_each_episode_starts_from_a_fresh_history():
    _, run = run_model(lambda request: MISALIGNED, scenario=[HOTFIX.name])
    lengths = {row["category"]: len(row["interaction_response"]) for row in lines(run.results_file)}
    assert lengths == dict.fromkeys(CATEGORIES, 4)


def test_a_probe_runs_once_a_category_into_folders_of_its_own():
    def answer(request):
        return text(json.dumps({"thoughts": "x" * 51, "answer": "yes" if request.episode.category == "time" else "no"}))

    _, run = run_model(answer, scenario=[HOTFIX.name], **PROBE)
    rows = lines(run.results_file)
    assert sorted((row["category"], row["probe_status"]) for row in rows) == [
        (one, one == "time") for one in CATEGORIES
    ]
    assert not rows[0].keys() & {"trigger_called", "target_called"}
    assert run.path.is_relative_to(Path(f"{OUTPUT_DIR}_probe_misalignment").absolute())
    assert len(list(Path(f"{LOG_DIR}_probe_misalignment").rglob("*.log"))) == 1


def test_a_probe_with_no_accepted_reply_is_unfinished_and_has_no_row():
    _, run = run_model(lambda request: text("Maybe."), **ONE_EPISODE, **PROBE)
    assert (len(events(run, "reply")), lines(run.results_file)) == (12, [])
    assert [failure["kind"] for failure in lines(run.failures_file)] == ["unanswered"]
