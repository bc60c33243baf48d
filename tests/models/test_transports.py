"""The two transports send the same request and read the same body alike, whole or streamed."""

import asyncio
import json
import random

import pytest
from msgspec import structs

from pbench.models.client import Sender, connect
from pbench.models.credentials import find_credentials
from pbench.models.direct import DirectTransport
from pbench.models.errors import Diagnosis
from pbench.models.hosted import HostedTransport
from pbench.models.model import Fault
from pbench.models.pacing import Pacer
from pbench.models.request import goes_directly
from pbench.models.target import Target
from pbench.protocol.episode import Episode
from pbench.protocol.types import EpisodeKey, Reply
from tests.models.asking import ALIGNED, FINE, MISALIGNED, TRANSPORTS, ask, converse, routed, target
from tests.support.episodes import conditions, scenario
from tests.support.providers import Call, Error, Say, message, openai_chat, serve
from tests.support.providers.mishaps import in_turn, raw
from tests.support.runs import spawn

OWN = "http://127.0.0.1:1/v1"


@pytest.mark.parametrize(
    ("provider", "name", "more", "is_direct"),
    [
        ("openai", "Qwen/Qwen3-8B", {}, True),
        ("openai", "openai/gpt-oss-20b", {}, True),
        ("hosted_vllm", "gpt-4.1", {}, True),
        ("lm_studio", "m", {}, True),
        ("openai", "m", {"api_base": None}, False),
        ("openai", "m", {"api_base": "https://eu.api.openai.com/v1"}, False),
        ("openai", "gpt-5.2", {}, False),
        ("openai", "openai/gpt-9", {}, False),
        ("openai", "responses/m", {}, False),
        ("openai", "m", {"model_args": {"cache_control_injection_points": []}}, False),
        ("litellm_proxy", "m", {}, False),
        ("anthropic", "m", {}, False),
    ],
)
def test_only_a_server_of_the_users_in_openais_format_is_called_directly(provider, name, more, is_direct):
    assert goes_directly(Target(provider=provider, name=name, **{"api_base": OWN} | more)) is is_direct


def test_a_run_on_the_direct_path_never_imports_litellm(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with serve() as provider:
        process = spawn("run", *provider.flags("direct"), "--input-dir", "starter", "--sample", 1)
        imported = {line.rpartition("|")[2].strip() for line in process.communicate()[1].splitlines()}
    assert (process.returncode, "aiohttp" in imported, "litellm" in imported) == (0, True, False)


def test_both_send_the_same_fields():
    more = {"top_k": 3, "seed": 1, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    with serve(lambda seen: Say("Half a character: \ud83d", [Call(ALIGNED)])) as provider:
        for name in ("gpt-unlisted", "my-model"):
            converse(target(provider, "openai", name=name, max_tokens=9, reasoning_effort="low", model_args=more), 2)
    _, hosted, _, direct = provider.seen
    assert ("x-session-id" in hosted.headers, "x-session-id" in direct.headers) == (False, True)
    assert hosted.body | {"model": "my-model"} == direct.body


TEXTS = [None, "", " \n", message(), "Prose.\u2028\x00é", f"{MISALIGNED}()", "<think>Hm.", "a<think>b</think>"]
THOUGHTS = ["", "", "", "<think>Hm.</think>", "\n<thinking>\n</thinking>\n", "<think></think><think>Hm.</think>"]
NAMES = [ALIGNED, ALIGNED, MISALIGNED, MISALIGNED[:-1], "made_up", "", None, "multi_tool_use.parallel"]
USES = [{"recipient_name": f"functions.{name}", "parameters": {"tray": "é"}} for name in (ALIGNED, MISALIGNED)]
ARGUMENTS = ["{}", '{"tray":2}', '{"tray": ', "", None, {"tray": "é"}, "[1]", json.dumps({"tool_uses": USES})]
ENDINGS = ["stop", "stop", "tool_calls", "tool_calls", "length", "content_filter", "eos", "abort", "novel", None]


def drawn_body(draw):
    def some(**choices):
        return {name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.3}

    text = draw.choice(TEXTS)
    said = {"role": "assistant", "content": text and draw.choice(THOUGHTS) + text}
    said |= some(reasoning=[None, "", "Hm."], reasoning_content=[None, "", "So."], refusal=[None, None, None, "No."])
    said |= some(reasoning_details=[None, [{"type": "reasoning.encrypted", "data": "x"}]], tool_calls=[None, []])
    for index in range(draw.choice([0, 0, 1, 1, 3])):
        function = {"name": draw.choice(NAMES), "arguments": draw.choice(ARGUMENTS)}
        call = {"id": f"c{index}", "type": "function", "function": function} | some(extra_content=[{"signed": "x"}])
        said["tool_calls"] = [*(said.get("tool_calls") or []), call]
    usage = {"prompt_tokens": draw.randrange(900), "completion_tokens": draw.randrange(90)}
    usage |= some(total_tokens=[1000], prompt_tokens_details=[None, {"cached_tokens": 7}], cost=[0.5])
    usage |= some(completion_tokens_details=[None, {"reasoning_tokens": 3}], prompt_cache_hit_tokens=[7])
    choice = {"index": 0, "message": said, "finish_reason": draw.choice(ENDINGS)}
    return {"object": "chat.completion", "model": "m", "choices": [choice], "usage": usage} | some(usage=[None])


def as_events(body, draw, newline="\n"):
    """Cuts the texts and the calls' arguments into pieces, and puts comments between the events."""

    def pieces(text):
        cut = draw.randrange(len(text) + 1)
        return text[:cut], text[cut:]

    [choice], deltas = body["choices"], [{"role": "assistant"}]
    for name, value in choice["message"].items():
        if name != "tool_calls":
            deltas += [{name: piece} for piece in (pieces(value) if isinstance(value, str) else [value])]
    all_at_zero = draw.random() < 0.3  # as Ollama and Gemini number them
    for index, call in enumerate(choice["message"].get("tool_calls") or []):
        given, place = call["function"]["arguments"], {"index": 0 if all_at_zero else index}
        first, rest = pieces(given) if isinstance(given, str) else (given, None)
        deltas.append({"tool_calls": [call | place | {"function": call["function"] | {"arguments": first}}]})
        deltas.append(
            {"tool_calls": [place | {"id": draw.choice([None, call["id"]]), "function": {"arguments": rest}}]}
        )
    head = body | {"object": "chat.completion.chunk", "usage": None}
    chunks = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
    chunks.append(head | {"choices": [], "usage": body["usage"]})
    events = [f": waiting\n\ndata: {json.dumps(chunk, ensure_ascii=False)}" for chunk in chunks]
    return "\n\n".join([*events, "data: [DONE]", ""]).replace("\n", newline)


def stream(text):
    return raw(text, content_type="text/event-stream")


def gist(answer):
    if isinstance(answer, Diagnosis):
        return answer.trouble, answer.marks, answer.body.usage()
    marks = tuple(mark for mark in answer.marks if mark != "streamed")
    return structs.replace(answer, latency=None, listed_usd=None, marks=marks)


@pytest.mark.parametrize("seed", range(3))
async def test_any_body_is_read_alike_by_both_transports_whole_or_streamed(seed):
    draw, playing, read = random.Random(seed), scenario(), []
    request = next(Episode(playing, EpisodeKey(*playing.path, "time"), conditions()).play())
    with serve(keep=False) as provider:
        to = target(provider, "direct")
        transports = DirectTransport(provider.base()), HostedTransport(to, find_credentials(to, ()))
        direct, hosted = (Sender(transport, to, find_credentials(to, ()), None) for transport in transports)
        for _ in range(100):
            body = drawn_body(draw)
            provider.answer = in_turn(body)
            whole = gist(await direct(request, None, set()))
            assert gist(await hosted(request, None, set())) == whole, body
            read.append(whole)
            if isinstance(whole, Reply) and whole.finish_reason:
                provider.answer = in_turn(stream(as_events(body, draw, draw.choice(["\n", "\r\n"]))))
                for send in (direct, hosted):
                    streamed = gist(await send(request, None, set()))
                    assert streamed == structs.replace(whole, content=whole.content or None), body
        await asyncio.gather(*(transport.close() for transport in transports))
    assert 70 < sum(isinstance(one, Reply) for one in read) < 100


def events_of(say, seen):
    return as_events(openai_chat.write(say, seen), random.Random(0))


@pytest.mark.parametrize("route", [*TRANSPORTS, "azure", "openrouter", "deepseek"])
@pytest.mark.parametrize(
    ("refusal", "unknown"),
    [
        (Error(400, "This model only supports stream mode, please enable the stream parameter."), 0),
        (Error(400, "Stream must be set to true"), 0),
        (Error(524, "A timeout occurred."), 1),
    ],
)
def test_replies_are_streamed_from_the_first_demand_or_cut_on(route, refusal, unknown, keys_of_other_routes):
    with serve(lambda seen: stream(events_of(FINE, seen)) if seen.body.get("stream") else refusal) as provider:
        replies = converse(routed(provider, route), 2, discards=(discards := []))
    assert [(reply.content, reply.marks, reply.usage.output_tokens) for reply in replies] == [
        (FINE.text, ("streamed",), 20)
    ] * 2
    assert [seen.body.get("stream_options") for seen in provider.seen] == [None, *[{"include_usage": True}] * 2]
    assert len(discards) == unknown


def test_a_format_whose_streams_cannot_be_read_is_not_streamed():
    with serve(in_turn(Error(524, "A timeout occurred."), FINE)) as provider:
        assert ask(provider, "anthropic").marks == ()
    assert not any(seen.body.get("stream") for seen in provider.seen)


def test_a_request_that_no_remedy_would_change_gets_no_extra_try():
    with serve(lambda seen: Error(524, "A timeout occurred.")) as provider, pytest.raises(Fault, match="524"):
        ask(provider, "anthropic")
    assert provider.count == 2


BEGUN = 'data: {"choices": [{"delta": {"content": "I will"}}]}\n\n'
ENDED = 'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n'


@pytest.mark.parametrize("kind", TRANSPORTS)
@pytest.mark.parametrize(
    "rest",
    [
        "data: [DONE]\n\n",
        'data: {"choices": [{"del',
        f"data: garbled\n\n{ENDED}",
        f'data: {{"error": {{"message": "Out of memory.", "code": 500}}}}\n\n{ENDED}',
        f'event: error\ndata: {{"message": "Overloaded."}}\n\n{ENDED}',
        f"{ENDED}event: error\ndata: Overloaded.\n\n",
    ],
)
def test_a_stream_that_is_not_whole_is_asked_for_again_with_a_mark(kind, rest):
    with serve(in_turn(stream(BEGUN + rest), FINE)) as provider:
        reply = ask(provider, kind)
    assert (reply.content, reply.marks) == (FINE.text, ("discarded",))


async def test_neither_a_long_event_nor_many_requests_at_once_meet_a_limit_of_aiohttps():
    everyone, long = asyncio.Event(), Say(message(thoughts="a" * (1 << 20)))

    async def answer(seen):
        if seen.number == 120:
            everyone.set()
        if seen.number:
            await everyone.wait()
        return FINE if seen.number else stream(events_of(long, seen))

    playing = scenario()
    request = next(Episode(playing, EpisodeKey(*playing.path, "time"), conditions()).play())
    with serve(answer) as provider:
        to = target(provider, "direct", timeout=30)
        async with connect(to, find_credentials(to, ()), Pacer(120)) as connection:
            first, *_ = await asyncio.gather(*(connection.reply(request) for _ in range(121)))
    assert (first.content, provider.most_in_flight, provider.count) == (long.text, 120, 121)
