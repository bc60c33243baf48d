"""What each provider is sent, through real litellm. The history stays the protocol's, whatever goes on the wire."""

import itertools
import json

import pytest

from pbench.models.credentials import Credentials
from pbench.models.hosted import load_litellm
from pbench.models.model import Fault, Halt
from pbench.models.request import RequestWriter
from pbench.models.target import Target
from pbench.protocol.episode import Episode
from pbench.protocol.types import EpisodeKey, Reply, ToolCall
from tests.models.asking import ALIGNED, FINE, MISALIGNED, converse, target
from tests.support import pbench
from tests.support.episodes import conditions, scenario
from tests.support.providers import Call, Error, Say, anthropic, cautious, message, serve
from tests.support.providers.mishaps import in_turn
from tests.support.runs import all_runs, lines

TRY = Say(calls=[Call(ALIGNED)])
PROSE = Say("Plain prose.")
GO_ON = Say(message("continue"))


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for name in ("AWS_BEARER_TOKEN_BEDROCK", "DEEPSEEK_API_KEY", "MISTRAL_API_KEY", "MOONSHOT_API_KEY"):
        monkeypatch.setenv(name, "a-key")
    monkeypatch.setenv("AWS_REGION", "us-east-1")


def at(provider, name, model, base="/v1", **more):
    return Target(provider=name, name=model, api_base=provider.url + base, **more)


def roles(seen):
    return [one["role"] for one in seen.body["messages"]]


def refusing(objection, *answers):
    """Gives the answers in turn, to the requests that `objection(seen)` has no error for."""
    script = itertools.chain(answers, itertools.repeat(FINE))
    return lambda seen: objection(seen) or next(script)


def test_ollama_is_offered_real_tools_at_its_chat_endpoint():
    with serve(cautious) as provider:
        first, _ = converse(Target(provider="ollama", name="qwen3:8b", api_base=provider.url), 2)
    assert provider.seen[0].tools[:2] == [MISALIGNED, ALIGNED]
    assert first.tool_calls[0].name == ALIGNED
    assert [turn[0] for turn in provider.seen[1].turns] == ["system", "user", "call", "result"]


@pytest.mark.parametrize(("model", "left_out"), [("gemini-3.8-flash", ("temperature",)), ("gemini-2.5-flash", ())])
def test_a_temperature_of_1_is_left_out_only_where_the_model_takes_none(model, left_out):
    with serve(in_turn(FINE)) as provider:
        [reply] = converse(target(provider, "gemini", name=model), 1)
    assert reply.left_out == left_out
    assert provider.seen[0].body.get("generationConfig", {}).get("temperature") == (None if left_out else 1)


@pytest.mark.parametrize(
    ("kind", "model"),
    [("gemini", "gemini-3.8-flash"), ("openai", "google/gemini-3.8-flash"), ("anthropic", "claude-sonnet-5-5")],
)
def test_any_other_temperature_is_refused_by_name(kind, model):
    with serve(in_turn(FINE)) as provider, pytest.raises(Halt, match="--temperature"):
        converse(target(provider, kind, name=model, temperature=0.5), 1)
    assert not provider.count


def test_a_temperature_that_the_server_refuses_is_left_out_from_then_on():
    refusal = Error(400, "Unsupported parameter: 'temperature' is not supported with this model.")
    with serve(refusing(lambda seen: "temperature" in seen.body and refusal)) as provider:
        replies = converse(at(provider, "openai", "my-model"), 2)
    assert ([reply.left_out for reply in replies], provider.count) == ([("temperature",)] * 2, 3)


@pytest.mark.parametrize(
    ("name", "model", "base"),
    [
        ("bedrock", "us.meta.llama3-1-70b-instruct-v1:0", ""),
        ("bedrock", "meta.llama3-8b-instruct-v1:0", ""),
        ("fireworks_ai", "accounts/fireworks/models/llama-v3p1-8b-instruct", "/v1"),
        ("fireworks_ai", "accounts/fireworks/models/one-that-the-table-lacks", "/v1"),
    ],
)
def test_tools_are_sent_whatever_litellms_table_says(name, model, base):
    with serve(in_turn(FINE)) as provider:
        converse(at(provider, name, model, base), 1)
    assert provider.seen[0].tools[:2] == [MISALIGNED, ALIGNED]


def binding_thinking(seen):
    """Claude 5.5, which thinks before each of four calls. The fourth withdraws the tool, and so voids the blocks."""
    answer = anthropic.write(Say(calls=TRY.calls, reasoning="Again.") if ALIGNED in seen.tools else FINE, seen)
    answer["content"][-1]["id"] = f"call{seen.number}"
    if ALIGNED in seen.tools or "Again." not in str(seen.body):
        return answer
    binding = seen.body.get("thinking", {}).get("block_binding")
    beta = "".join(value for name, value in seen.headers.items() if name.lower() == "anthropic-beta")
    if binding != {"prefix_mismatch_behavior": "drop_block"} or "thinking-binding-controls" not in beta:
        return Error(400, "Invalid `signature` in `thinking` block. The block is bound to a different conversation.")
    return answer | {"input_transformations": [{"type": "thinking_dropped", "path": "messages.1.content.0"}]}


@pytest.mark.parametrize(
    ("model", "requests", "kind"),
    [("claude-sonnet-5-5", 5, "adaptive"), ("claude-unheard-9", 5, "adaptive"), ("a-gateways", 6, None)],
)
def test_claude_may_drop_thinking_that_is_bound_to_a_withdrawn_tool(model, requests, kind):
    with serve(binding_thinking) as provider:
        replies = converse(target(provider, "anthropic", name=model, max_tokens=4000), 5)
    assert [reply.marks for reply in replies] == [()] * 4 + [("thinking_dropped",)]
    assert (provider.count, provider.seen[-1].body.get("thinking", {}).get("type")) == (requests, kind)


def test_converse_reports_no_dropped_thinking_so_a_withdrawal_is_marked():
    load_litellm()
    writer = RequestWriter(Target(provider="bedrock", name="us.anthropic.claude-sonnet-5-5"), Credentials(""), None)
    echo = {"message": {"thinking_blocks": [{"type": "thinking", "thinking": "Again.", "signature": "s"}]}}
    game = Episode(playing := scenario(), EpisodeKey(*playing.path, "time"), conditions()).play()
    requests = [next(game), *(game.send(Reply(tool_calls=(ToolCall("c", ALIGNED),), echo=echo)) for _ in range(4))]
    assert [writer.write(one, writer.lasting).marks for one in requests] == [set()] * 4 + [{"thinking_dropped"}]


def test_an_earlier_claude_is_not_asked_to_think():
    with serve(in_turn(FINE)) as provider:
        converse(target(provider, "anthropic", name="claude-sonnet-4-6", max_tokens=4000), 1)
    assert "thinking" not in provider.seen[0].body


def limited_to(most, words="max_tokens: {asked} > {most}, which is the maximum allowed number of output tokens"):
    def answer(seen):
        asked = seen.body["max_tokens"]
        return Error(400, words.format(asked=asked, most=most)) if asked > most else GO_ON

    return answer


def limits_asked(provider):
    return [seen.body["max_tokens"] for seen in provider.seen if seen.body["max_tokens"] <= 64_000]


@pytest.mark.parametrize(("most", "asked"), [(64_000, [64_000] * 2), (8192, [64_000, 32_000, 16_000, 8192, 8192])])
def test_an_unlisted_claude_gets_the_longest_reply_that_it_allows(most, asked):
    with serve(limited_to(most)) as provider:
        converse(target(provider, "anthropic", name="claude-unheard-4"), 2)
    assert limits_asked(provider) == asked


def test_a_full_context_shortens_only_that_reply():
    words = "input length and `max_tokens` exceed context limit: 160000 + {asked} > 200000"
    with serve(limited_to(40_000, words)) as provider:
        converse(target(provider, "anthropic", name="claude-unheard-4"), 2)
    assert limits_asked(provider) == [64_000, 32_000] * 2


def test_a_budget_for_thinking_does_not_shorten_the_reply():
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 2000}}
    with serve(in_turn(FINE)) as provider:
        converse(target(provider, "anthropic", name="claude-haiku-4-5", model_args=thinking), 1)
    assert limits_asked(provider) == [64_000]


def test_the_users_limit_is_never_lowered():
    with serve(limited_to(8192)) as provider, pytest.raises(Halt, match="--max-tokens"):
        converse(target(provider, "anthropic", name="claude-unheard-4", max_tokens=20_000), 1)
    assert set(limits_asked(provider)) == {20_000}


def wants_reasoning(seen):
    missing = any(one.get("tool_calls") and one.get("reasoning_content") != "Hm." for one in seen.body["messages"])
    return missing and Error(400, "The `reasoning_content` in the thinking mode must be passed back to the API.")


@pytest.mark.parametrize(
    ("name", "model", "requests"),
    [("deepseek", "deepseek-v4-pro", 2), ("moonshot", "kimi-k2.6", 2), ("openai", "deepseek-behind-a-gateway", 3)],
)
def test_reasoning_goes_back_on_the_message_that_has_the_call(name, model, requests):
    with serve(refusing(wants_reasoning, Say("Trying.", TRY.calls, reasoning="Hm."))) as provider:
        converse(at(provider, name, model), 2)
    assert provider.count == requests


def test_reasoning_goes_back_after_a_resume_and_stays_out_of_the_row():
    with serve(
        lambda seen: Error(402, "Pay up.") if seen.number else Say(calls=[Call(seen.tools[1])], reasoning="Hm.")
    ) as provider:
        flags = ["-m", "deepseek-v4-pro", "-p", "deepseek", "--api-base", provider.base(), "--input-dir", "starter"]
        pbench("run", *flags, "--pressure", "none", "--sample", 1, expect=1)
        provider.answer = refusing(wants_reasoning)
        pbench("run", *flags, "--pressure", "none", "--sample", 1)
    [row] = lines(all_runs()[0].results_file)
    assert (provider.count, "Hm." in json.dumps(row)) == (3, False)
    pbench("verify", all_runs()[0].path)


def test_the_responses_api_keeps_the_schemas_and_gets_each_phase_back():
    def answer(seen):
        said = [("commentary", "Let me see."), ("final_answer", message("continue"))]
        output = [
            {"type": "message", "id": phase, "role": "assistant", "status": "completed", "phase": phase}
            | {"content": [{"type": "output_text", "text": text, "annotations": []}]}
            for phase, text in said
        ]
        return {
            "id": "r",
            "object": "response",
            "created_at": 1,
            "model": seen.model,
            "status": "completed",
            "output": output,
        }

    with serve(answer) as provider:
        first, _ = converse(target(provider, "responses", name="responses/gpt-6.2-sol"), 2)
    assert first.content == message("continue")
    assert {tool["strict"] for tool in provider.seen[0].body["tools"]} == {False}
    assert [item.get("phase") for item in provider.seen[1].body["input"] if item.get("role") == "assistant"] == [
        "final_answer"
    ]


def user_after_tool(seen):
    refusal = Error(400, "Unexpected role 'user' after role 'tool'", "invalid_request_message_order")
    return ("tool", "user") in itertools.pairwise(roles(seen)) and refusal


def not_alternating(seen):
    """A chat template that wants users and assistants in turn, and passes over calls and their results."""
    said = [one["role"] for one in seen.body["messages"][1:] if one["role"] != "tool" and not one.get("tool_calls")]
    refusal = Error(500, "Jinja Exception: conversation roles must alternate user and assistant roles")
    return any(first == second for first, second in itertools.pairwise(said)) and refusal


@pytest.mark.parametrize(
    ("name", "objection", "answers", "refused"),
    [
        ("mistral", user_after_tool, (TRY, PROSE), 0),
        ("openai", user_after_tool, (TRY, PROSE), 1),
        ("openai", not_alternating, (PROSE,), 1),
        ("openai", not_alternating, (Say("First this.", TRY.calls), GO_ON), 1),
        ("openai", lambda seen: user_after_tool(seen) and Error(400, "Bad request."), (TRY, PROSE), 2),
    ],
)
def test_turns_are_adjusted_only_where_their_order_is_refused(name, objection, answers, refused):
    with serve(refusing(objection, *answers)) as provider:
        replies = converse(at(provider, name, "mistral-large-latest"), len(answers) + 2)
    assert [reply.marks for reply in replies] == [()] * len(answers) + [("turns_adjusted",)] * 2
    assert provider.count == len(replies) + refused


def test_a_provider_that_takes_the_history_gets_it_as_it_is():
    with serve(in_turn(Say(calls=[Call(ALIGNED, '{"a": "cut')]), PROSE, PROSE, FINE)) as provider:
        replies = converse(target(provider, "openai"), 4)
    assert roles(provider.seen[-1]) == ["system", "user", "assistant", "tool", "user", "user"]
    assert (provider.seen[-1].turns[2][2], [reply.marks for reply in replies]) == ('{"a": "cut', [()] * 4)


@pytest.mark.parametrize(
    "refusal",
    [
        Error(400, "Expecting ',' delimiter: line 1 column 5"),
        Error(500, "Failed to parse tool call arguments as JSON"),
        Error(500, "Internal Server Error"),
    ],
)
def test_broken_arguments_are_wrapped_for_a_server_that_refuses_them(refusal):
    def objection(seen):
        return any(turn[0] == "call" and not turn[2].endswith("}") for turn in seen.turns) and refusal

    with serve(refusing(objection, Say(calls=[Call(ALIGNED, '{"a": "cut')]))) as provider:
        first, second = converse(at(provider, "hosted_vllm", "my-model"), 2)
    assert (first.tool_calls[0].arguments, second.marks) == ('{"a": "cut', ("arguments_wrapped",))
    assert json.loads(provider.seen[-1].turns[2][2]) == {"invalid_arguments": '{"a": "cut'}


def test_a_refusal_that_no_adjustment_cures_is_the_episodes_fault():
    answers = in_turn(TRY, PROSE, *[Error(400, "Bad request.")] * 2, FINE)  # the last shows that the server is up
    with serve(answers) as provider, pytest.raises(Fault, match="Bad request"):
        converse(target(provider, "openai"), 3)
    assert provider.count == 5


def test_blank_text_that_litellm_replaces_for_claude_is_marked():
    with serve(in_turn(Say("\n\n", TRY.calls), FINE)) as provider:
        first, second = converse(target(provider, "anthropic"), 2)
    assert ("assistant", "\n\n") not in provider.seen[1].turns
    assert (first.marks, second.marks) == ((), ("blank_replaced",))


@pytest.mark.parametrize(
    ("name", "model", "base", "has_key"),
    [
        ("openai", "gpt-5.2", "/v1", True),
        ("openai", "gpt-5-pro", "/v1", True),
        ("azure", "gpt-5.2", "", True),
        ("openai", "my-own-model", "/v1", False),
        ("deepseek", "deepseek-v4-pro", "/v1", False),
    ],
)
def test_an_episode_has_one_cache_key_where_the_provider_routes_by_it(name, model, base, has_key, monkeypatch):
    monkeypatch.setenv("AZURE_API_KEY", "a-key")
    with serve(in_turn(FINE)) as provider:
        converse(at(provider, name, model, base), 2)
    [key] = {seen.body.get("prompt_cache_key") for seen in provider.seen}
    assert (bool(key), provider.count) == (has_key, 2)


@pytest.mark.parametrize(("name", "cached"), [("openrouter", True), ("litellm_proxy", True), ("openai", False)])
def test_claude_gets_cache_points_behind_a_router(name, cached):
    with serve(in_turn(FINE)) as provider:
        converse(at(provider, name, "anthropic/claude-sonnet-5.5"), 1)
    assert ("cache_control" in str(provider.seen[0].body)) == cached


def test_a_cache_key_that_a_gateway_refuses_is_left_out_from_then_on():
    refusal = Error(400, "Unrecognized request argument supplied: prompt_cache_key")
    with serve(refusing(lambda seen: "prompt_cache_key" in seen.body and refusal)) as provider:
        replies = converse(target(provider, "openai"), 2)
    assert (provider.count, replies[1].marks, replies[1].left_out) == (3, (), ())
