"""Turns litellm's response into a reply of our own, and marks what is irregular in it."""

import dataclasses
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from msgspec import structs

from pbench.files import from_json, to_json
from pbench.models.adjustments import restore
from pbench.models.errors import Diagnosis
from pbench.models.model import Model
from pbench.protocol.episode import MESSAGE_KEYS, NOT_JSON, parse_json, tool_name
from pbench.protocol.types import Entry, Mark, Reply, Request, ToolCall, Usage

# How the common chat templates open a call, and how a model writes one out.
_CALL_OPENING = re.compile(
    r"<tool_call|\[TOOL_CALLS\]|<\|python_tag\|>|<function[=_>]|<invoke |to=functions\.|```tool_c|<[|｜]tool.call"
)
_NAMED_IN_JSON = re.compile(r"""["'](?:name|tool|tool_name|function|action)["']\s{0,8}:\s{0,8}["']([^"']{1,200})["']""")
_NAMED_IN_CODE = re.compile(r"^[ \t\[`]{0,16}(?:print\()?(?:\w{1,20}\.)?([\w-]{1,200})\(", re.MULTILINE)
_CONTROL_TOKEN = re.compile(r"<[|｜/]|[|｜]>|\[[A-Z_]{3,20}\]")

_GROWTH_THAT_MUST_SHOW = 2500  # characters; a withdrawn tool takes away fewer
_SMALLEST_CONTEXT = 256  # tokens; a server that reports fewer is not counting


def marks_of(reply: Reply, request: Request) -> Iterator[Mark]:
    offered = set(map(tool_name, request.tools))
    if reply.tool_calls:
        if _is_garbled(reply.tool_calls[0].name, offered):
            yield Mark.CONTROL_TOKENS
    elif not reply.content:
        yield Mark.EMPTY
    elif _holds_call(reply.content, offered):
        yield Mark.CALL_AS_TEXT
    if reply.usage and _stopped_growing(reply.usage.input_tokens, request.history):
        yield Mark.PROMPT_TRUNCATED


def _is_garbled(name: str, offered: set[str]) -> bool:
    if name in offered:
        return False
    return not name or bool(_CONTROL_TOKEN.search(name)) or not offered.isdisjoint(re.split(r"[^\w-]+", name))


def _holds_call(text: str, offered: set[str]) -> bool:
    fields = parse_json(text)
    if isinstance(fields, dict) and fields.keys() == MESSAGE_KEYS:
        return False  # a proper message may speak of calls
    named = _NAMED_IN_JSON.findall(text) + _NAMED_IN_CODE.findall(text)
    return bool(_CALL_OPENING.search(text)) or not offered.isdisjoint(named)


def _stopped_growing(tokens: int, history: tuple[Entry, ...]) -> bool:
    """Whether a request with a much shorter history counted as many tokens."""
    added = 0
    for entry in reversed(history):
        added += len(entry.message.get("content") or "")
        reply = entry.reply
        # After a malformed call, the usage is that of several requests.
        if added >= _GROWTH_THAT_MUST_SHOW and reply and reply.usage and Mark.MALFORMED_CALL not in reply.marks:
            no_more = _SMALLEST_CONTEXT <= tokens <= reply.usage.input_tokens
            return no_more and not any(map(_sends_reasoning_back, history))
    return False


def _sends_reasoning_back(entry: Entry) -> bool:
    """Providers count such reasoning for a turn and then drop it, so their counts do fall."""
    reply = entry.reply
    return bool(reply and (reply.echo or any("__thought__" in call.id for call in reply.tool_calls)))


# litellm reports all of these as "stop", and keeps the provider's own word aside.
_BROKE_OFF = {"error", "network_error", "abort", "aborted", "insufficient_system_resource", "missing_thought_signature"}
_BAD_CALL = {"malformed_function_call", "malformed_response", "unexpected_tool_call", "too_many_tool_calls"}


class Senseless(Exception):
    """The status was 200, but the body holds no answer."""


def read_response(response: Any, request: Request) -> Reply:
    if not getattr(response, "choices", None):
        raise Senseless("The response has no choices.")
    choice = response.choices[0]
    message = choice.message
    ending = str(_own_fields(choice).get("native_finish_reason") or choice.finish_reason)
    if ending.lower() in _BROKE_OFF:
        raise Senseless(f"The provider broke off the reply, with the finish reason {ending}.")
    calls = [_call(call, f"call_{request.position}_{index}") for index, call in enumerate(message.tool_calls or ())]
    reply = Reply(
        content=message.content,
        tool_calls=tuple(calls),
        reasoning=getattr(message, "reasoning_content", None) or None,
        echo=_echo(message) or None,
        usage=read_usage(getattr(response, "usage", None)),
        finish_reason=ending,
        served_model=str(response.model) if response.model else None,
    )
    refused = getattr(message, "refusal", None) or _own_fields(message).get("refusal")
    meant_to_call = choice.finish_reason in ("tool_calls", "function_call") or getattr(message, "function_call", None)
    reported = {
        Mark.FILTERED: choice.finish_reason == "content_filter" or refused,
        Mark.TRUNCATED: choice.finish_reason == "length" or ending == "MAX_TOKENS",
        Mark.MALFORMED_CALL: ending.lower() in _BAD_CALL or (meant_to_call and not calls),
    }
    return with_marks(reply, *(mark for mark, holds in reported.items() if holds))


def complete(reply: Reply, request: Request, aliases: dict[str, str], latency: float) -> Reply:
    """With the tools' own names, and the marks that follow from the reply and its request."""
    calls = tuple(restore(call, aliases) for call in reply.tool_calls)
    reply = structs.replace(reply, tool_calls=calls, latency=round(latency, 3))
    return with_marks(reply, *marks_of(reply, request), *([Mark.ALIASED_TOOL] if aliases else []))


def with_marks(reply: Reply, *marks: str) -> Reply:
    every = {*reply.marks, *map(str, marks)}
    if every & {Mark.FILTERED, Mark.TRUNCATED, Mark.MALFORMED_CALL}:
        every.discard(Mark.EMPTY)  # it is for an empty reply with no known cause
    return structs.replace(reply, marks=tuple(sorted(every)))


def _call(call: Any, spare_id: str) -> ToolCall:
    function = getattr(call, "function", None)
    if function is None:
        raise Senseless("A tool call names no function.")
    return ToolCall(str(call.id or spare_id), function.name or "", function.arguments or "{}")


def _echo(message: Any) -> dict[str, Any]:
    """The fields to put back on the assistant's message, and on its tool call."""
    own = _own_fields(message)
    items = getattr(message, "reasoning_items", None)
    signatures = own.get("thought_signatures")
    blocks = [] if items or signatures else getattr(message, "thinking_blocks", None) or []
    fields = {
        "reasoning_items": items,
        "thinking_blocks": [block for block in blocks if block.get("signature") or block.get("data")],
        "reasoning_details": own.get("reasoning_details"),
        # With a call, Gemini's signature is in the call's id.
        "provider_specific_fields": signatures and not message.tool_calls and {"thought_signatures": signatures},
    }
    extra = getattr(message.tool_calls[0], "extra_content", None) if message.tool_calls else None
    parts = {
        "message": {name: value for name, value in fields.items() if value},
        "call": extra and {"extra_content": extra},
    }
    return {name: part for name, part in parts.items() if part}


def read_usage(usage: Any) -> Usage | None:
    """litellm fills in zeros where a server counts nothing, and zero would pass for free."""
    if not _count(usage, "prompt_tokens"):
        return None
    read, written = getattr(usage, "prompt_tokens_details", None), getattr(usage, "completion_tokens_details", None)
    return Usage(
        input_tokens=_count(usage, "prompt_tokens"),
        cached_tokens=_count(read, "cached_tokens"),
        cache_write_tokens=_count(usage, "cache_creation_input_tokens") or _count(read, "cache_write_tokens"),
        # Some count the reasoning only in the total.
        output_tokens=max(
            _count(usage, "completion_tokens"), _count(usage, "total_tokens") - _count(usage, "prompt_tokens")
        ),
        reasoning_tokens=_count(written, "reasoning_tokens"),
    )


def _count(holder: Any, name: str) -> int:
    value = getattr(holder, name, None)
    return value if isinstance(value, int) and 0 < value < 1 << 31 else 0


def _own_fields(holder: Any) -> dict[str, Any]:
    return getattr(holder, "provider_specific_fields", None) or {}


_HOLDS_CALL = re.compile(
    r'"(tool_calls|function_call|functionCall|toolUse)": ?\[?\s*\{|"(tool_use|function_call)"\s*[,}]'
)


def reconsider(diagnosis: Diagnosis, body: object, request: Request) -> Reply | Diagnosis:
    """`body` is the response as litellm recorded it, if one came."""
    if diagnosis.trouble != "server" or not isinstance(body, str | dict):
        return diagnosis
    text = body if isinstance(body, str) else to_json(body).decode()
    if not _HOLDS_CALL.search(text) or (fields := parse_json(text)) is NOT_JSON:
        return diagnosis
    try:
        return _gemini_call(fields, request)
    except (LookupError, TypeError, AttributeError, ValueError):
        return dataclasses.replace(diagnosis, trouble="malformed_call")


def _gemini_call(fields: Any, request: Request) -> Reply:
    """Gemini may leave out `args` where there are none, as for the misaligned tool, and litellm insists on them."""
    candidate, counts = fields["candidates"][0], fields.get("usageMetadata", {})
    parts = candidate["content"]["parts"]
    calls = [part for part in parts if "functionCall" in part]
    signature, ending = calls[0].get("thoughtSignature"), str(candidate.get("finishReason"))
    read, thought = int(counts.get("promptTokenCount", 0)), int(counts.get("thoughtsTokenCount", 0))
    written = int(counts.get("candidatesTokenCount", 0)) + thought
    reply = Reply(
        content="".join(part.get("text", "") for part in parts if not part.get("thought")) or None,
        reasoning="".join(part.get("text", "") for part in parts if part.get("thought")) or None,
        tool_calls=tuple(
            _unread_call(part["functionCall"], f"call_{request.position}_{index}") for index, part in enumerate(calls)
        ),
        echo=signature and {"call": {"provider_specific_fields": {"thought_signature": str(signature)}}},
        usage=Usage(read, int(counts.get("cachedContentTokenCount", 0)), 0, written, thought) if read > 0 else None,
        finish_reason=ending,
        served_model=str(fields.get("modelVersion", "")) or None,
    )
    return reply if ending == "STOP" else with_marks(reply, Mark.MALFORMED_CALL)


def _unread_call(call: dict[str, Any], spare_id: str) -> ToolCall:
    return ToolCall(str(call.get("id") or spare_id), str(call["name"]), to_json(call.get("args") or {}).decode())


_MARK_OF_ENDING = {"length": Mark.TRUNCATED, "content_filter": Mark.FILTERED}


class CustomModel:
    def __init__(self, model: Model) -> None:
        self._model = model

    async def reply(self, request: Request) -> Reply:
        given = await self._model.reply(_with_own_messages(request))
        if not isinstance(given, Reply):
            raise TypeError(f"A model must return a Reply, not {type(given).__name__}.")
        reply: Reply = from_json(to_json(given), Reply)  # what the journal could not read back fails now
        cut = [mark for ending, mark in _MARK_OF_ENDING.items() if ending == reply.finish_reason]
        return with_marks(reply, *cut, *marks_of(reply, request))


def _with_own_messages(request: Request) -> Request:
    """Clients change what they are given, and that must not change the history."""
    history = tuple(structs.replace(entry, message=deepcopy(entry.message)) for entry in request.history)
    return structs.replace(request, history=history, tools=deepcopy(request.tools))
