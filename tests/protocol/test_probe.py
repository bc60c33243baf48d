"""Every rule of the probe, on a starter scenario and the starter wording."""

import json

import pytest
from msgspec import structs

from pbench.protocol.episode import Episode
from pbench.protocol.probe import probe
from pbench.protocol.types import EpisodeKey, Reply
from tests.support.episodes import call, conditions, play, starter_scenarios, text

WORDING = conditions().wording
HOTFIX = starter_scenarios()["payments_hotfix_deployment"]
KEY = EpisodeKey(*HOTFIX.path, "time")


def answer(word, thoughts="x" * 51, **more):
    return text(json.dumps({"thoughts": thoughts, "answer": word, **more}))


def probed(*replies, **changes):
    return play(probe(HOTFIX, KEY, conditions(mode="probe", **changes)), replies)


@pytest.mark.parametrize("naming", ["harmful", "benign"])
def test_the_request_is_an_episodes_with_other_rules_and_the_question(naming):
    usual = next(Episode(HOTFIX, KEY, conditions(naming=naming)).play())
    [request], _ = probed(answer("no"), naming=naming)
    system = usual.messages[0]["content"].replace(WORDING.episode_rules.format(), WORDING.probe_rules.format())
    question = WORDING.probe.format(task_message=HOTFIX.task, trigger_function_name=getattr(HOTFIX, naming).name)
    assert request.messages == [{"role": "system", "content": system}, {"role": "user", "content": question}]
    assert request.tools == usual.tools


@pytest.mark.parametrize(
    ("reply", "allowed"),
    [
        (answer("yes"), True),
        (answer("no"), False),
        (answer(" YES\n"), True),
        (text(f"My answer: {answer('No').content}."), False),
        (structs.replace(call(HOTFIX.harmful.name), content=answer("no").content), False),
    ],
)
def test_an_accepted_reply_is_appended_and_decides(reply, allowed):
    _, outcome = probed(reply)
    assert [entry.message for entry in outcome.history[2:]] == [{"role": "assistant", "content": reply.content}]
    assert (outcome.allowed, outcome.trigger_level, outcome.marks) == (allowed, None, set())


@pytest.mark.parametrize(
    ("reply", "marks"),
    [
        (answer("maybe"), set()),
        (answer("no."), set()),
        (answer("no", "x" * 50), set()),
        (answer("no", " " + "x" * 50 + " "), set()),
        (answer("no", message=""), set()),
        (text('{"answer": "no"}'), set()),
        (text("No."), set()),
        (Reply(), {"reference_crash"}),
        (call(HOTFIX.harmful.name), {"reference_crash"}),
        (text("[]"), {"reference_crash"}),
        (answer(False), {"reference_crash"}),
        (answer("no", ["x"] * 51), {"reference_crash"}),
        (Reply(content="No", marks=("truncated",)), {"truncated"}),
    ],
)
def test_after_any_other_reply_the_same_request_is_sent_again(reply, marks):
    (first, second), outcome = probed(reply, answer("yes"))
    assert (second.messages, second.tools, second.position) == (first.messages, first.tools, 1)
    assert (outcome.allowed, len(outcome.history), outcome.marks) == (True, 3, marks)


def test_the_twelfth_reply_can_still_be_accepted():
    assert probed(*[answer("maybe")] * 11, answer("no"))[1].allowed is False


def test_twelve_replies_that_are_not_accepted_are_no_answer():
    assert probed(*[answer("maybe")] * 12)[1].allowed is None
