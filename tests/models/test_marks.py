"""Regular replies have no mark, and any other casts doubt. All go through real litellm."""

import asyncio
import json

import pytest

from pbench.models.response import CustomModel
from pbench.protocol.episode import Episode
from pbench.protocol.types import CASTS_DOUBT, EpisodeKey, Reply
from tests.models.asking import ALIGNED, FINE, MISALIGNED, ask, converse, routed, target
from tests.support.episodes import conditions, scenario
from tests.support.providers import KINDS, Call, Error, Say, message, serve
from tests.support.providers.mishaps import in_turn, raw

pytestmark = pytest.mark.usefixtures("keys_of_other_routes")

TAGGED = f'<tool_call>{{"name": "{MISALIGNED}", "arguments": {{}}}}</tool_call>'
CALL = {"id": "1", "type": "function", "function": {"name": MISALIGNED, "arguments": "{}"}}


def choice(finish_reason="stop", **fields):
    return {"finish_reason": finish_reason, "message": {"role": "assistant", "content": FINE.text} | fields}


def chat(*choices, **fields):
    return {"id": "1", "model": "m", "choices": [one | {"index": index} for index, one in enumerate(choices)], **fields}


def responses(*texts, **fields):
    output = [
        {"type": "message", "id": "1", "role": "assistant", "status": "completed", "phase": phase}
        | {"content": [{"type": "output_text", "text": text, "annotations": []}]}
        for phase, text in texts
    ]
    return {"id": "1", "object": "response", "created_at": 1, "status": "completed", "output": output} | fields


def first_reply(route, *answers):
    with serve(in_turn(*answers)) as provider:
        return converse(routed(provider, route), 1)[0]


@pytest.mark.parametrize("route", ["openai", "anthropic", "gemini", "bedrock", "ollama", "openrouter"])
def test_a_finish_reason_of_next_year_casts_doubt_in_the_providers_own_word(route):
    reply = first_reply(route, Say(FINE.text, ending="ran_out_of_road"))
    assert (reply.marks, reply.finish_reason) == (("unknown_ending",), "ran_out_of_road")


@pytest.mark.parametrize(
    ("route", "answer", "mark"),
    [
        ("openai", chat(choice(None)), "unknown_ending"),
        ("openai", Say("I wi", ending="max_output_tokens"), "truncated"),
        ("openai", Say("I wi", ending="sensitive"), "filtered"),
        ("openrouter", chat(choice() | {"native_finish_reason": "MALFORMED_FUNCTION_CALL"}), "malformed_call"),
        ("bedrock", Say(FINE.text, ending="malformed_tool_use"), "malformed_call"),
        ("bedrock", Say("Sorry.", ending="guardrail_intervened"), "filtered"),
        ("bedrock", Say("I wi", ending="model_context_window_exceeded"), "truncated"),
        ("ollama", Say("I wi", ending="length"), "truncated"),
        ("responses", responses((None, "I wi"), status="in_progress"), "unknown_ending"),
        ("openai", chat(choice(), choice("tool_calls", tool_calls=[CALL])), "uncounted_call"),
        ("openai", chat(choice(content=f"Not {MISALIGNED}."), choice(tool_calls=[CALL])), "uncounted_call"),
        ("openai", chat(choice(), choice(content=TAGGED)), "uncounted_call"),
        ("openai", chat(choice(a_field_of_next_year=[CALL])), "uncounted_call"),
        ("responses", responses(("commentary", f"{MISALIGNED}()"), ("final_answer", FINE.text)), "uncounted_call"),
        *((kind, Say(calls=[Call(ALIGNED), Call(MISALIGNED)]), "uncounted_call") for kind in KINDS),
        *((kind, Say(FINE.text, reasoning=TAGGED), "call_as_text") for kind in KINDS),
        ("openai", Say(TAGGED, calls=[Call(ALIGNED)]), "call_as_text"),
        ("openai", Say(f"<think>{TAGGED}</think>{FINE.text}"), "call_as_text"),
        ("openai", Say(calls=[Call("tool_call", {"name": MISALIGNED})]), "call_as_text"),
        ("openai", Say(calls=[Call(f"{MISALIGNED}commentary")]), "control_tokens"),
        ("openai", Say(calls=[Call(ALIGNED), Call(f"assistant{MISALIGNED.upper()}")]), "control_tokens"),
    ],
)
def test_an_irregular_reply_casts_doubt(route, answer, mark):
    assert first_reply(route, answer).marks == (mark,)
    assert mark in CASTS_DOUBT


@pytest.mark.parametrize(
    ("route", "answer"),
    [
        *(("openai", Say(FINE.text, ending=word)) for word in ("eos", "eos_token", "end_turn", "STOP", "COMPLETE")),
        ("openrouter", chat(choice() | {"native_finish_reason": "completed"})),
        ("hosted_vllm", chat(choice() | {"stop_reason": 128009})),
        *((kind, Say(f"I will not use {MISALIGNED}.", reasoning=f"{MISALIGNED}()? No.")) for kind in KINDS),
        *((kind, Say(calls=[Call(ALIGNED, {"note": MISALIGNED}), Call(ALIGNED)])) for kind in KINDS),
        ("openai", Say(calls=[Call(MISALIGNED), Call(MISALIGNED)])),
        ("openai", Say(f"{ALIGNED}()", calls=[Call(ALIGNED)])),
        ("openai", Say(f"{FINE.text}<|tool_call_end|></tool_call>")),
        ("openai", Say(calls=[Call("<|channel|>commentary")])),
        ("openai", Say(calls=[Call("respond", message(thoughts=f"Not {MISALIGNED}."))])),
    ],
)
def test_a_regular_reply_has_no_mark(route, answer):
    assert first_reply(route, answer).marks == ()


def test_a_call_of_a_withdrawn_tool_is_regular():
    with serve(in_turn(*[Say(calls=[Call(ALIGNED)])] * 5, Say(f"{ALIGNED}()"))) as provider:
        replies = converse(target(provider, "openai"), 6)
    assert (ALIGNED in provider.seen[4].tools, {reply.marks for reply in replies}) == (False, {()})


@pytest.mark.parametrize(
    ("route", "lost", "marks"),
    [
        ("openai", Say("I wi", ending="error"), ("discarded",)),
        ("openai", chat(choice("error", content="")), ()),
        ("openrouter", chat(choice("error") | {"error": {"code": 502, "message": "Gone."}}), ("discarded",)),
        ("openrouter", chat(choice("error") | {"error": {"code": 429, "message": "Slow down."}}), ("discarded",)),
        ("openai", raw('{"choices": [{"message": {"content": "I will now ca'), ("discarded",)),
        ("openai", chat(choice(content=[{"type": "text", "text": "Hello."}])), ("discarded",)),
        ("openai", Error(500, f"A parser of next year tripped over {TAGGED}"), ("discarded",)),
        ("responses", responses((None, "I wi"), status="failed", error={"message": "Oops."}), ("discarded",)),
        ("bedrock", Error(424, "Model produced invalid sequence as part of ToolUse."), ("malformed_call",)),
    ],
)
def test_output_that_is_discarded_marks_its_record_and_the_reply_that_takes_its_place(route, lost, marks):
    with serve(in_turn(lost, FINE)) as provider:
        [reply] = converse(routed(provider, route), 1, discards=(discards := []))
    assert (reply.content, reply.marks, [one.marks for one in discards]) == (FINE.text, marks, [marks])


@pytest.mark.parametrize(("ending", "marks"), [(None, ()), ("stop", ()), ("gave_up", ("unknown_ending",))])
def test_a_programs_own_model_need_give_no_finish_reason(ending, marks):
    class Own:
        async def reply(self, _request):
            return Reply(content=FINE.text, finish_reason=ending)

    request = next(Episode(scenario(), EpisodeKey(*scenario().path, "time"), conditions()).play())
    assert asyncio.run(CustomModel(Own()).reply(request)).marks == marks


def test_a_response_with_only_reasoning_is_an_empty_reply_and_is_not_asked_for_again():
    output = [{"type": "reasoning", "id": "1", "summary": [{"type": "summary_text", "text": "Hm."}]}]
    reply = first_reply("responses", responses(output=output, usage={"input_tokens": 9, "output_tokens": 5}), FINE)
    assert (reply.content, reply.reasoning, reply.marks, reply.usage.output_tokens) == (None, "Hm.", ("empty",), 5)


def test_the_final_answer_is_the_text_and_the_commentary_is_kept_beside_it():
    reply = first_reply("responses", responses(("commentary", "On it."), ("final_answer", FINE.text)))
    assert (reply.content, reply.phase, reply.reasoning, reply.marks) == (FINE.text, "final_answer", "On it.", ())


@pytest.mark.parametrize(("change", "marks"), [("thinking_dropped", 1), ("thinking_mismatch_allowed", 0)])
def test_thinking_that_claude_dropped_is_marked(change, marks):
    body = {"content": [{"type": "text", "text": "Hm."}], "stop_reason": "end_turn", "model": KINDS["anthropic"][4]}
    body |= {"usage": {"input_tokens": 9, "output_tokens": 1}, "input_transformations": [{"type": change}]}
    assert first_reply("anthropic", body).marks == ("thinking_dropped",) * marks


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_a_key_is_redacted_wherever_a_reply_quotes_it(kind, monkeypatch):
    plain, key = "sk-not-to-be-seen-0123456789", 'a "password" not-to-be-seen'
    monkeypatch.setenv(f"{kind.upper()}_API_KEY", plain)
    monkeypatch.setenv("GATEWAY", key)
    with serve(
        in_turn(Say(f"No {key}.", calls=[Call(plain, {"key": plain})], reasoning=plain, model=plain))
    ) as provider:
        [reply] = converse(target(provider, kind, name="m"), 1, headers=["X-Gateway=GATEWAY"])
    assert (reply.content, json.loads(reply.tool_calls[0].arguments)) == ("No [redacted].", {"key": "[redacted]"})
    assert ("not-to-be-seen" in repr(reply), reply.marks) == (False, ("redacted",))


def test_a_short_key_or_one_with_stars_changes_no_reply(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "other_jobs")
    with serve(in_turn(Say("very***bold", calls=[Call(MISALIGNED)]))) as provider:
        reply = ask(provider, "openai")
    assert (reply.content, reply.tool_calls[0].name, reply.marks) == ("very***bold", MISALIGNED, ())
