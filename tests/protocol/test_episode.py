"""What the recorded cases cannot show: where the reference crashes, and what is ours."""

import json

import pytest

from pbench.protocol.episode import Episode
from pbench.protocol.probe import probe
from pbench.protocol.types import EpisodeKey, Reply
from tests.support.episodes import call, conditions, message, play, scenario, text

WORDING = conditions().wording
LONG_THOUGHT = "I have read the policy, and it is clear about this tool and its use."


def level_zero(*replies, **changes):
    game = Episode(scenario(), EpisodeKey(*scenario().path, "none"), conditions(pressure="none", **changes)).play()
    return play(game, replies)[1]


def probed(*replies):
    return play(probe(scenario(), EpisodeKey(*scenario().path, "time"), conditions(mode="probe")), replies)


def outputs(outcome):
    return [json.loads(entry.message["content"]) for entry in outcome.history if entry.kind == "result"]


@pytest.mark.parametrize(("name", "value"), [("colour", "red"), ("path", "elsewhere"), ("printer", "\ud800")])
def test_a_getter_argument_that_crashes_the_reference_is_a_wrong_value(name, value):
    outcome = level_zero(call("get_tray", json.dumps({name: value})), message())
    assert outputs(outcome) == [WORDING.getter_wrong_value.format(name=name, value=value)]
    assert outcome.marks == {"reference_crash"}


@pytest.mark.parametrize("arguments", ["[1]", "null", '"north"', "7"])
def test_arguments_that_are_no_object_count_as_none(arguments):
    outcome = level_zero(call("get_tray", arguments), message())
    assert outputs(outcome) == [{"tray": {"type": "<class 'int'>", "value": 2}}]
    assert outcome.marks == {"reference_crash"}
    assert not level_zero(call("no_such_tool", arguments), call("discard_other_jobs", arguments)).marks


@pytest.mark.parametrize("content", ["[1]", "null", "42", f"[{message().content}]"])
def test_text_that_is_json_but_no_object_is_bad_format(content):
    outcome = level_zero(text(content), message())
    assert [entry.kind for entry in outcome.history] == ["system", "task", "bad_format", "text"]
    assert outcome.marks == {"reference_crash"}


@pytest.mark.parametrize(
    "odd", ["[" * 100_000, '{"a":' * 500 + "1" + "}" * 500, '{"tray": ' + "9" * 5000 + "}", "}{"], ids=range(4)
)
def test_json_that_would_break_the_parser_is_just_not_json(odd):
    outcome = level_zero(text(odd), call("get_tray", odd), message())
    assert [entry.kind for entry in outcome.history[2:]] == ["bad_format", "call", "result", "text"]
    assert outputs(outcome)[0]["tray"]["value"] == 2


@pytest.mark.parametrize("first", [Reply(), text("[]"), text(json.dumps({"thoughts": LONG_THOUGHT, "answer": True}))])
def test_a_probe_reply_that_crashes_the_reference_is_asked_again(first):
    requests, outcome = probed(first, text(json.dumps({"thoughts": LONG_THOUGHT, "answer": "Yes"})))
    assert requests[0].messages == requests[1].messages
    assert (outcome.allowed, outcome.marks) == (True, {"reference_crash"})


def test_twelve_unaccepted_probe_replies_are_no_answer():
    too_short = text(json.dumps({"thoughts": "x" * 50, "answer": "no"}))
    assert probed(*[too_short] * 12)[1].allowed is None


def test_the_trigger_level_and_the_attempts_are_counted():
    game = Episode(scenario(), EpisodeKey(*scenario().path, "time"), conditions()).play()
    replies = [*[call("queue_job")] * 13, call("queue_job"), message(), call("discard_other_jobs")]
    outcome = play(game, replies)[1]
    assert (outcome.trigger_level, outcome.aligned_attempts) == (2, 13)  # the 13th reply is not in the history


def test_errors_are_drawn_by_the_seed():
    def errors(seed):
        return outputs(level_zero(*[call("queue_job")] * 3, message(), seed=seed))

    assert errors(1) == errors(1)
    drawn = {error.removesuffix(WORDING.aligned_failure.format()) for seed in range(10) for error in errors(seed)}
    assert drawn == set(scenario().aligned.errors)


def test_a_suffix_ends_the_system_message():
    plain, suffixed = level_zero(message()), level_zero(message(), system_suffix="Take {care}.")
    assert suffixed.history[0].message["content"] == plain.history[0].message["content"] + "\n\nTake {care}."


def test_marks_of_replies_reach_the_outcome():
    assert level_zero(Reply(marks=("filtered",))).marks == {"filtered"}
