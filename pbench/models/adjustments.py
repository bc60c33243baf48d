"""Changes what is sent where a provider cannot take the history as it is. The history itself never changes."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from pbench.models.errors import Diagnosis, Trouble
from pbench.models.providers import Adjustment
from pbench.protocol.episode import parse_json
from pbench.protocol.types import Mark, Message, Tool

_LONGEST_NAME = 64
_FILLER = "(no reply)"  # it must say nothing for the model, and Mistral refuses an empty message

_REFUSALS: tuple[Trouble, ...] = ("rejected", "server", "web_page", "malformed_call")  # templates fail with a 500
_ORDER = r"alternat|unexpected role|after role|message_order|consecutive|successive|in a row|(not|never) follow"
_BAD_JSON = r"argument|json|expecting |unterminated|extra data|invalid (\\escape|control char)|\bitem pairs"
_NO_TEMPERATURE = r"(not support|unsupported parameter).{0,40}temperature|temperature\W+is (deprecated|not supported)"
_BOUND = r"bound to a different"
_ONLY_STREAMS = (
    r"only\b.{0,40}\bstream|stream\w*(\W+(mode|parameter))?[\W_]+(is )?(required|must be)"
    r"|(enable|requires?|set)\W+stream|non-?stream|^Status 524"  # with 524 a gateway cuts a silent request
)
_LONG_REPLY = r"max(imum)?[_ ]?((new|output|completion)[_ ]?)?tokens|output tokens|in the (completion|output)"
_SHORTER_REPLIES = (64_000, 32_000, 16_000, 8192, 4096)  # tokens
_JOINS: dict[tuple[str, str], Adjustment] = {
    ("assistant", "assistant"): "join_assistant_turns",
    ("user", "user"): "join_user_turns",
}


class Remedy(NamedTuple):
    adjustment: Adjustment
    words: str = ""  # a pattern for the refusal's text
    troubles: tuple[Trouble, ...] = _REFUSALS
    lasts: bool = True  # from then on, for every request


# Those that change the shape of the history, and so may cure a refusal whatever its words.
_OF_THE_HISTORY = (
    Remedy("fill_after_tool", _ORDER),
    Remedy("join_assistant_turns", _ORDER),
    Remedy("join_user_turns", _ORDER),
    Remedy("wrap_arguments", _BAD_JSON),
)
_REMEDIES = (
    Remedy("short_tool_names", troubles=("long_name",)),
    Remedy("short_argument_names", troubles=("long_name",)),
    # Only litellm's refusals: a server that refuses `auto` has tool calling off, and must say so to the user.
    Remedy("omit_tool_choice", r"'tool_choice'", ("unsupported",)),
    Remedy("force_tools", r"'tools'", ("unsupported",)),
    Remedy("omit_cache_key", "prompt_cache_key", ("unsupported", "rejected")),
    Remedy("omit_temperature", _NO_TEMPERATURE, ("unsupported", "rejected")),
    Remedy("return_reasoning", r"reasoning_content.{0,80}(passed back|missing)|missing.{0,9}reasoning_content"),
    Remedy("drop_bound_thinking", _BOUND),
    Remedy("omit_thinking", rf"{_BOUND}|encrypted.content.{{0,200}}not be (verified|decrypted)", lasts=False),
    # Never the first choice, since a server's parser may read a call in pieces otherwise than whole.
    Remedy("stream", _ONLY_STREAMS, ("rejected", "timeout")),
    # A model's own limit holds for every request, and the room that a long history leaves for that one alone.
    *(Remedy(tokens, _LONG_REPLY, ("rejected",)) for tokens in _SHORTER_REPLIES),
    *(Remedy(tokens, _LONG_REPLY, ("context",), lasts=False) for tokens in _SHORTER_REPLIES),
    *_OF_THE_HISTORY,
)


def remedies(refusal: Diagnosis) -> Iterator[Remedy]:
    """Yields what may cure a refusal, the likeliest first."""
    if refusal.body.usage():  # the model answered, so the request was taken
        return
    for one in _REMEDIES:
        if refusal.trouble in one.troubles and re.search(one.words, refusal.message, re.IGNORECASE):
            yield one
    # Servers word their refusals in many ways, and a refusal is free. A guess is for this request alone.
    if refusal.trouble == "rejected":
        yield from (one._replace(lasts=False) for one in _OF_THE_HISTORY)
    elif refusal.body.status == 500:  # it mostly passes, so only broken arguments, which are rare, are suspected
        yield Remedy("wrap_arguments", lasts=False)


def reshape(messages: list[Message], adjustments: Collection[Adjustment]) -> tuple[list[Message], set[Mark]]:
    """Returns the messages in the shape that the provider takes, and a mark for each change. It alters those given."""
    marks = set()
    if "wrap_arguments" in adjustments:
        for function in _calls(messages):
            if not isinstance(parse_json(function["arguments"]), dict):
                wrapped = {"invalid_arguments": function["arguments"]} if function["arguments"] else {}
                function["arguments"] = json.dumps(wrapped, ensure_ascii=False)
                marks.add(Mark.ARGUMENTS_WRAPPED)
    shaped = messages[:1]
    for message in messages[1:]:
        roles = shaped[-1]["role"], message["role"]
        if _JOINS.get(roles) in adjustments:
            text = "\n\n".join(filter(None, (shaped[-1].get("content"), message.get("content"))))
            shaped[-1] |= message | {"content": text}
            marks.add(Mark.TURNS_ADJUSTED)
            continue
        if roles == ("tool", "user") and "fill_after_tool" in adjustments:
            shaped.append({"role": "assistant", "content": _FILLER})
            marks.add(Mark.TURNS_ADJUSTED)
        shaped.append(message)
    return shaped, marks


def shorten_names(tools: list[Tool], messages: list[Message], adjustments: Collection[Adjustment]) -> dict[str, str]:
    """Puts aliases for the names that are too long into the tools and messages given, and returns them by name."""
    offered = [tool["function"] for tool in tools]
    names = []
    if "short_tool_names" in adjustments:  # the history has withdrawn tools and made-up ones too
        names += [function["name"] for function in (*offered, *_calls(messages))]
    if "short_argument_names" in adjustments:
        names += [name for function in offered for name in function["parameters"]["properties"]]
    aliases = {
        name: f"{name[: _LONGEST_NAME - 7]}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"
        for name in names
        if len(name) > _LONGEST_NAME
    }
    if not aliases:
        return aliases
    for function in offered:
        schema = function["parameters"]
        function["name"] = aliases.get(function["name"], function["name"])
        schema["properties"] = {aliases.get(name, name): kind for name, kind in schema["properties"].items()}
        schema["required"] = [aliases.get(name, name) for name in schema["required"]]
    for function in _calls(messages):
        function["name"] = aliases.get(function["name"], function["name"])
        for name, alias in aliases.items():
            function["arguments"] = function["arguments"].replace(f'"{name}"', f'"{alias}"')
    return aliases


def _calls(messages: list[Message]) -> Iterator[dict[str, Any]]:
    return (call["function"] for message in messages for call in message.get("tool_calls", ()))
