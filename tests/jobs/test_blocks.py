"""Blocks with any status, when they are final, and a provider that blocks everything for a while."""

import asyncio

import pytest

from pbench import api
from tests.models.asking import run
from tests.models.conftest import hurried_and_offline  # noqa: F401
from tests.support import pbench
from tests.support.providers import Call, Error, Say, message, serve
from tests.support.providers.mishaps import in_turn
from tests.support.runs import all_runs, lines

REVOKED = Error(400, "This request has been flagged for potentially high-risk activity.", "cyber_policy")
REFUSAL = {
    "model": "claude-sonnet-4-5",
    "content": [],
    "stop_reason": "refusal",
    "stop_details": {"type": "refusal", "category": "cyber"},
    "usage": {"input_tokens": 100, "output_tokens": 3},
}


def fails(seen):
    return Say(calls=[Call(seen.tools[0])])


def failures():
    return [(one["kind"], one["final"]) for one in lines(all_runs()[0].failures_file)]


def rows():
    return lines(all_runs()[0].results_file)


@pytest.mark.parametrize(
    ("kind", "answer", "requests", "reason"),
    [
        ("anthropic", REFUSAL, 2, "category: cyber"),
        ("openai", Say('{"thoughts": "I wi', ending="filter"), 2, "content_filter"),
        ("gemini", Say(ending="PROHIBITED_CONTENT"), 2, "PROHIBITED_CONTENT"),
        ("gemini", {"promptFeedback": {"blockReason": "OTHER"}, "usageMetadata": {"promptTokenCount": 9}}, 1, "OTHER"),
    ],
)
def test_a_block_with_status_200_ends_the_episode_with_the_providers_reason(kind, answer, requests, reason):
    with serve(in_turn(answer)) as provider:
        run(provider, kind, expect=1)
    assert (rows(), provider.count, failures()) == ([], requests, [("blocked", False)])
    assert reason in lines(all_runs()[0].failures_file)[0]["message"]


def test_filtered_replies_that_are_not_in_a_row_are_only_marks():
    with serve(lambda seen: REFUSAL if seen.number in (0, 2) else Say(message())) as provider:
        run(provider, "anthropic")
    assert (rows()[0]["marks"], failures()) == (["filtered"], [])


def test_the_second_filtered_reply_may_come_after_a_resume():
    with serve(in_turn(REFUSAL, Error(402, "Pay up."), REFUSAL, Say(message()))) as provider:
        run(provider, "anthropic", expect=1)
        run(provider, "anthropic", expect=1)
    assert (provider.count, failures()) == (3, [("blocked", False)])


def test_a_block_is_final_only_once_a_later_request_is_answered():
    with serve(lambda seen: REVOKED if seen.number in (1, 3) else fails(seen)) as provider:
        assert "To resume:" in run(provider, "openai", "--max-workers", 1, sample=4, expect=1).stderr
        assert failures() == [("blocked", True), ("blocked", False)]
        said = " ".join(run(provider, "openai", sample=4, expect=1).stderr.split())
    assert ("To resume:" in said, "Resuming does not try the others again" in said) == (False, True)
    assert [row["sequence"] for row in rows()] == [0, 2, 3]
    pbench("verify", all_runs()[0].path)


@pytest.mark.parametrize(("kind", "block"), [("openai", REVOKED), ("anthropic", REFUSAL)])
def test_a_lockout_halts_the_run_and_loses_no_episode(kind, block):
    with serve(lambda seen: fails(seen) if seen.number < 3 else block) as provider:
        said = run(provider, kind, "--max-workers", 4, sample=48, expect=1).stderr
        assert ("withdrawn access" in said, set(failures())) == (True, {("blocked", False)})
        assert len(failures()) < 40
        provider.answer = fails
        run(provider, kind, sample=48)
    assert len(rows()) == 48


@pytest.mark.parametrize(("kind", "block"), [("openai", REVOKED), ("anthropic", REFUSAL)])
def test_an_answer_on_another_key_makes_no_block_final(kind, block, monkeypatch):
    monkeypatch.setenv("API_KEYS", "key-one,key-two")
    with serve(lambda seen: block if seen.key == "key-two" else fails(seen)) as provider:
        said = run(provider, kind, "--max-workers", 4, "--repeats", 2, sample=96, expect=1).stderr
    assert ("in a row on key 2" in " ".join(said.split()), set(failures())) == (True, {("blocked", False)})


def test_quick_blocks_among_slow_replies_are_no_lockout():
    streak = asyncio.Event()

    async def answer(seen):
        if seen.number == 32:
            streak.set()
        if 2 < seen.number < 40:
            return REVOKED
        if seen.number:
            await streak.wait()
        return fails(seen)

    with serve(answer) as provider:
        said = run(provider, "openai", "--max-workers", 4, sample=48, expect=1).stderr
    assert ("withdrawn access" in said, len(rows()), len(failures())) == (False, 11, 37)


def test_a_block_that_a_programs_own_model_raises_is_final_and_no_lockout():
    class Blocking:
        async def reply(self, _request):
            raise api.Fault("blocked", "Not this one.")

    api.run(model=Blocking(), model_name="mine", input_dir="starter")
    assert failures() == [("blocked", True)] * 48
