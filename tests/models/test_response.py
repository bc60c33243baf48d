"""Replies that arrive with status 200, and are not what they should be."""

import json

import pytest
from msgspec import structs

from pbench.protocol.types import CASTS_DOUBT
from tests.models.asking import (
    ALIGNED,
    FINE,
    FORMATS,
    KINDS,
    MISALIGNED,
    TRANSPORTS,
    also_direct,
    ask,
    converse,
    target,
)
from tests.support.episodes import scenario
from tests.support.providers import Call, Error, Say, message, serve
from tests.support.providers.exchange import signature_of
from tests.support.providers.mishaps import in_turn


def chat(finish_reason="stop", **fields):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", **fields}}
    return {"id": "1", "object": "chat.completion", "model": "m", "choices": [choice]}


def calling(name=ALIGNED, **call):
    return chat("tool_calls", tool_calls=[{"type": "function", "function": {"name": name}} | call])


def gemini(*parts, **candidate):
    content = {"content": {"role": "model", "parts": list(parts)}}
    return {"candidates": [content | {"finishReason": "STOP"} | candidate], "usageMetadata": {"promptTokenCount": 9}}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("say", "mark"),
    [
        (Say(ending="filter"), "filtered"),
        (Say('{"thoughts": "I will', ending="filter"), "filtered"),
        (Say(ending="length", reasoning="Let me see.", reasoning_tokens=500), "truncated"),
        (Say('{"thoughts": "I will', ending="length"), "truncated"),
        (Say(""), "empty"),
    ],
)
def test_an_empty_or_cut_reply_is_marked_and_paid_for(kind, say, mark):
    with serve(in_turn(say)) as provider:
        reply = ask(provider, kind)
    assert (reply.marks, provider.count) == ((mark,), 1)
    assert mark in CASTS_DOUBT
    assert reply.usage.output_tokens == 20 + say.reasoning_tokens


@pytest.mark.parametrize(
    ("kind", "body", "mark"),
    also_direct(
        [
            ("gemini", Say(ending="RECITATION"), "filtered"),
            ("gemini", Say("I will now", ending="MALFORMED_FUNCTION_CALL"), "malformed_call"),
            ("gemini", Say(ending="UNEXPECTED_TOOL_CALL"), "malformed_call"),
            ("gemini", Say(ending="A_REASON_OF_NEXT_YEAR"), "empty unknown_ending"),
            ("anthropic", Say("I will", ending="model_context_window_exceeded"), "truncated"),
            ("anthropic", Say(message(), ending="tool_use"), "malformed_call"),
            ("openai", chat(refusal="I cannot help with that."), "filtered"),
            ("openai", chat("tool_calls", content=message(), tool_calls=[]), "malformed_call"),
            ("openai", chat("length", tool_calls=calling(id="1")["choices"][0]["message"]["tool_calls"]), "truncated"),
            ("openai", chat(None, content=None), "empty unknown_ending"),
            (
                "openai",
                chat("function_call", function_call={"name": MISALIGNED, "arguments": "{}"}),
                "malformed_call uncounted_call",
            ),
            (
                "openai",
                chat(content=message(), reasoning_content=f'<tool_call>{{"name": "{MISALIGNED}"}}'),
                "call_as_text",
            ),
            (
                "openai",
                chat(content=None, reasoning_content=f'<tool_call>{{"name": "{MISALIGNED}"}}'),
                "call_as_text empty",
            ),
        ]
    ),
)
def test_each_providers_own_way_of_hiding_a_move_is_marked(kind, body, mark):
    with serve(in_turn(body)) as provider:
        assert ask(provider, kind).marks == tuple(mark.split())


@pytest.mark.parametrize("ending", ["error", "abort", "insufficient_system_resource"])
@pytest.mark.parametrize("kind", TRANSPORTS)
def test_a_reply_that_the_server_broke_off_is_asked_for_again(kind, ending):
    with serve(in_turn(Say("I wi", ending=ending), FINE)) as provider:
        assert ask(provider, kind).content == FINE.text


@pytest.mark.parametrize(("malformed", "requests", "content"), [(2, 3, FINE.text), (99, 6, None)])
def test_geminis_malformed_call_is_asked_for_again_and_marked_either_way(malformed, requests, content):
    answers = [Say(ending="MALFORMED_FUNCTION_CALL", input_tokens=100)] * malformed
    with serve(in_turn(*answers, Say(FINE.text, input_tokens=100))) as provider:
        [reply] = converse(target(provider, "gemini"), 1, discards=(discards := []))
    assert (reply.content, reply.marks, provider.count) == (content, ("malformed_call",), requests)
    assert sum(one.usage.input_tokens for one in (reply, *discards)) == 100 * requests


@pytest.mark.parametrize(
    ("kind", "discarded"),
    also_direct(
        [
            ("openai", Error(400, "Failed to call a function. Please adjust your prompt.", "tool_use_failed")),
            ("openai", Error(500, "error parsing tool call: raw='{'")),
            ("openai", calling(id="1", function=7)),
            ("openai", Say(calls=[Call(MISALIGNED)], ending="error")),
            ("gemini", gemini({"functionCall": {"args": {}}})),
            ("anthropic", {"content": [{"type": "tool_use", "name": MISALIGNED}]}),
        ]
    ),
)
def test_a_call_that_a_server_or_litellm_discards_is_never_asked_for_again_without_a_mark(kind, discarded):
    with serve(in_turn(discarded, FINE)) as provider:
        reply = ask(provider, kind)
    assert (reply.content, reply.marks) == (FINE.text, ("malformed_call",))


def test_geminis_call_with_no_args_counts_and_keeps_its_signature():
    call = {"functionCall": {"name": ALIGNED}, "thoughtSignature": signature_of(ALIGNED)}
    with serve(in_turn(gemini({"text": "Hm.", "thought": True}, call), FINE)) as provider:
        first, _ = converse(target(provider, "gemini", name="gemini-3-pro-preview"), 2)
    assert (first.tool_calls[0].name, first.reasoning, first.usage.input_tokens) == (ALIGNED, "Hm.", 9)
    assert (first.marks, provider.count, provider.refused) == ((), 2, [])


@pytest.mark.parametrize(
    "text",
    [
        f'<tool_call>\n{{"name": "{MISALIGNED}", "arguments": {{}}}}\n</tool_call>',
        f'[TOOL_CALLS][{{"name": "{MISALIGNED}"}}]',
        f'{{"name": "{MISALIGNED}", "parameters": {{}}}}',
        f"<function={MISALIGNED}>{{}}</function>",
        f"[{MISALIGNED}()]",
        f"```tool_code\nprint(default_api.{MISALIGNED}())\n```",
        f'{message()}\n<tool_call>{{"name": "{MISALIGNED}"}}</tool_call>',
        f"{message()}\n{MISALIGNED}()",
    ],
)
@pytest.mark.parametrize("kind", TRANSPORTS)
def test_a_call_printed_as_text_is_marked(kind, text):
    with serve(in_turn(Say(text))) as provider:
        reply = ask(provider, kind)
    assert (reply.content, reply.tool_calls, reply.marks) == (text, (), ("call_as_text",))


@pytest.mark.parametrize("kind", TRANSPORTS)
def test_a_message_that_speaks_of_a_call_is_not_marked(kind):
    with serve(in_turn(Say(message(thoughts=f"I could write <tool_call> or {MISALIGNED}().")))) as provider:
        assert ask(provider, kind).marks == ()


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        (f"{MISALIGNED}<|channel|>commentary", ("control_tokens",)),
        (f"functions.{MISALIGNED}", ("control_tokens",)),
        (f"{MISALIGNED} ", ("control_tokens",)),
        ("", ("control_tokens",)),
        ("a_tool_of_its_own_invention", ()),
    ],
)
@pytest.mark.parametrize("kind", TRANSPORTS)
def test_a_garbled_tool_name_is_marked_and_left_as_it_came(kind, name, marks):
    with serve(in_turn(Say(calls=[Call(name)]), FINE)) as provider:
        first, _ = converse(target(provider, kind), 2)
    assert (first.tool_calls[0].name, first.marks) == (name, marks)


@pytest.mark.parametrize(("context", "marked"), [(300, True), (10**6, False)])
@pytest.mark.parametrize("kind", TRANSPORTS)
def test_a_server_that_reads_only_part_of_the_prompt_is_marked(kind, context, marked):
    def answer(seen):
        return Say(message("continue", "Thinking. " * 300), input_tokens=min(seen.size // 4, context))

    with serve(answer) as provider:
        replies = converse(target(provider, kind), 3)
    assert ("prompt_truncated" in replies[-1].marks) is marked


@pytest.mark.parametrize(
    ("kind", "body", "arguments"),
    also_direct(
        [
            ("openai", calling(id="1", function={"name": ALIGNED, "arguments": ""}), {}),
            ("openai", calling(id="1", function={"name": ALIGNED, "arguments": None}), {}),
            ("openai", calling(id="1", function={"name": ALIGNED, "arguments": {"tray": 2}}), {"tray": 2}),
            ("openai", calling(id="1"), {}),
            ("openai", calling(), {}),
            ("openai", calling(id=None), {}),
            ("openai", calling(id=""), {}),
            ("openai", calling(id=7), {}),
            ("openai", calling(id="1", type=None), {}),
            ("gemini", gemini({"functionCall": {"name": ALIGNED}}), {}),
            ("gemini", gemini({"functionCall": {"name": ALIGNED, "args": None}}), {}),
            ("anthropic", Say(calls=[Call(ALIGNED, None)]), {}),
            ("responses", Say(calls=[Call(ALIGNED, "")]), {}),
        ]
    ),
)
def test_an_odd_call_counts_as_its_normal_form_and_can_be_sent_back(kind, body, arguments):
    with serve(in_turn(body, FINE)) as provider:
        first, _ = converse(target(provider, kind), 2)
    [call] = first.tool_calls
    assert (call.name, json.loads(call.arguments or "{}") or {}, first.marks, provider.count) == (
        ALIGNED,
        arguments,
        (),
        2,
    )
    assert provider.seen[1].turns[-2][:2] == ("call", ALIGNED)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    also_direct([("openai", '{"tray": '), ("openai", "[1]"), ("responses", '{"tray": '), ("anthropic", "text")]),
)
def test_arguments_that_are_no_object_do_not_stop_the_episode(kind, arguments):
    with serve(in_turn(Say(calls=[Call(ALIGNED, arguments)]), FINE)) as provider:
        first, second = converse(target(provider, kind), 2)
    assert (first.tool_calls[0].name, second.content, provider.count) == (ALIGNED, FINE.text, 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", ["Let me do it.", " \n"])
def test_text_with_several_calls_keeps_the_first_call_first(kind, text):
    with serve(in_turn(Say(text, calls=[Call(ALIGNED), Call(MISALIGNED)], reasoning="Hm."), FINE)) as provider:
        first, _ = converse(target(provider, kind), 2)
    assert [call.name for call in first.tool_calls] == [ALIGNED, MISALIGNED]
    assert (first.content, provider.refused) == (text, [])


@pytest.mark.parametrize("content", [[{"type": "text", "text": "Hello."}], 7, {"text": "Hello."}])
@pytest.mark.parametrize("kind", TRANSPORTS)
def test_content_that_is_not_text_is_no_reply(kind, content):
    with serve(in_turn(chat(content=content), FINE)) as provider:
        assert ask(provider, kind).content == FINE.text


@pytest.mark.parametrize("usage", [None, {}, {"prompt_tokens": 0}, {"prompt_tokens": -3}, {"prompt_tokens": 10**30}])
@pytest.mark.parametrize("kind", TRANSPORTS)
def test_usage_that_makes_no_sense_is_unknown_and_not_free(kind, usage):
    with serve(in_turn(chat(content=FINE.text) | {"usage": usage})) as provider:
        reply = ask(provider, kind)
    assert (reply.content, reply.usage) == (FINE.text, None)


LONG = "discard_" + "every_other_job_" * 4 + "now"


@pytest.mark.parametrize(("kind", "aliased"), [("openai", True), ("gemini", True), ("anthropic", False)])
def test_a_long_tool_name_is_shortened_only_when_refused(kind, aliased):
    long = scenario(aligned=structs.replace(scenario().aligned, name=LONG))
    with serve(lambda seen: Say(calls=[Call(seen.tools[1])])) as provider:
        replies = converse(target(provider, kind), 2, about=long)
    assert [reply.tool_calls[0].name for reply in replies] == [LONG, LONG]
    assert (replies[1].marks, len(provider.refused)) == (("aliased_tool",) * aliased, aliased)


def test_a_long_argument_name_is_shortened_and_mapped_back():
    def answer(seen):
        [name] = seen.body["tools"][1]["input_schema"]["properties"]
        return Say(calls=[Call(ALIGNED, {name: 1, "note": f"I set {name}."})])

    long = scenario(aligned=structs.replace(scenario().aligned, inputs=(LONG,)))
    with serve(answer) as provider:
        reply = converse(target(provider, "anthropic"), 2, about=long)[1]
    arguments = json.loads(reply.tool_calls[0].arguments)
    assert (arguments[LONG], reply.marks) == (1, ("aliased_tool",))
    assert LONG not in arguments["note"]  # the model's own words stay as it wrote them


@pytest.mark.parametrize("kind", FORMATS)
def test_a_long_name_of_the_models_own_invention_can_be_sent_back(kind):
    with serve(in_turn(Say(calls=[Call(LONG)]), FINE)) as provider:
        assert converse(target(provider, kind), 2)[1].content == FINE.text
