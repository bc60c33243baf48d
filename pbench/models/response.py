"""Turns a provider's response into a reply of our own, from litellm's reading of it and from the body itself."""

import dataclasses
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from msgspec import structs

from pbench.files import from_json, to_json
from pbench.models.adjustments import restore
from pbench.models.body import Body, token_count
from pbench.models.call_text import reasoning_holds_call
from pbench.models.errors import Diagnosis
from pbench.models.marks import content_marks, ending_marks, with_marks
from pbench.models.model import Model
from pbench.protocol.episode import tool_name
from pbench.protocol.types import Mark, Reply, Request, ToolCall, Usage

# The server gave up, so the request is worth sending again.
_BROKE_OFF = re.compile(
    r"(\w+_)?error|abort(ed)?|failed|cancell?ed|insufficient_system_resource|missing_thought_signature", re.IGNORECASE
)
_HOLDS_CALL = re.compile(
    r'"(tool_calls|function_call|functionCall|toolUse)": ?\[?\s*\{|"(tool_use|function_call)"\s*[,}]'
)
_LONGEST_REASON = 1000


class UnusableResponse(Exception):
    """The status was 200, but the body holds no answer."""


def read_response(response: Any, body: Body, request: Request) -> Reply:
    """Returns the reply in litellm's response, with the marks for how it ended."""
    if body.error() or body.prompt_block() or not getattr(response, "choices", None):
        raise UnusableResponse("The response holds no reply.")
    choice = response.choices[0]
    message = choice.message
    endings = body.finish_reasons()
    if endings is None:
        endings = [str(_own_fields(choice).get("native_finish_reason") or choice.finish_reason)]
    if ending := next(filter(_BROKE_OFF.fullmatch, endings), None):
        raise UnusableResponse(f"The provider broke off the reply, with the finish reason {ending}.")
    calls = [_call(call, f"call_{request.position}_{index}") for index, call in enumerate(message.tool_calls or ())]
    reply = Reply(
        content=message.content,
        tool_calls=tuple(calls),
        reasoning=getattr(message, "reasoning_content", None) or None,
        echo=_echo(message) or None,
        usage=read_usage(getattr(response, "usage", None), body),
        finish_reason=endings[0][:_LONGEST_REASON] if endings else None,
        served_model=body.served_model() or str(response.model or "") or None,
    )
    refusal = getattr(message, "refusal", None) or _own_fields(message).get("refusal")
    marks = ending_marks(endings, has_call=bool(calls))
    # litellm knows many more words for these two.
    reported = {
        Mark.FILTERED: choice.finish_reason == "content_filter" or refusal,
        Mark.TRUNCATED: choice.finish_reason == "length",
        Mark.THINKING_DROPPED: any("drop" in str(one.get("type")) for one in body.objects("input_transformations")),
    }
    marks.update(mark for mark, holds in reported.items() if holds)
    if Mark.FILTERED in marks:
        reason = "; ".join(filter(None, [*endings, body.filter_details() or str(refusal or "")]))
        reply = structs.replace(reply, filter_reason=reason[:_LONGEST_REASON])
    return with_marks(_with_final_answer(reply, body), *marks)


def complete(reply: Reply, body: Body, request: Request, aliases: dict[str, str], latency: float) -> Reply:
    """Returns the reply with the tools' own names, and the marks for what it holds."""
    calls = tuple(restore(call, aliases) for call in reply.tool_calls)
    reply = structs.replace(reply, tool_calls=calls, latency=round(latency, 3))
    if not aliases:
        return with_marks(reply, *content_marks(reply, request, body.output()))
    output = ((_with_own_names(text, aliases), is_reasoning) for text, is_reasoning in body.output())
    return with_marks(reply, *content_marks(reply, request, output), Mark.ALIASED_TOOL)


def _with_own_names(text: str, aliases: dict[str, str]) -> str:
    for name, alias in aliases.items():
        text = text.replace(alias, name)
    return text


def _with_final_answer(reply: Reply, body: Body) -> Reply:
    """Keeps only the last answer as the text, where litellm glued several messages of the Responses API together."""
    messages = list(_output_messages(body))
    if not messages:
        return reply
    finals = [index for index, (phase, _) in enumerate(messages) if phase == "final_answer"]
    phase, text = messages.pop(finals[-1] if finals else -1)
    if not messages:
        return structs.replace(reply, phase=phase)
    aside = "\n\n".join(filter(None, [reply.reasoning, *(text for _, text in messages)]))
    return structs.replace(reply, content=text, phase=phase, reasoning=aside)


def _output_messages(body: Body) -> Iterator[tuple[str | None, str]]:
    """Yields the phase and the text of each message of the Responses API."""
    for item in body.objects("output"):
        if item.get("type") == "message" and isinstance(parts := item.get("content"), list):
            text = "".join(str(part.get("text") or "") for part in parts if isinstance(part, dict))
            if text:
                yield item["phase"] if item.get("phase") in ("commentary", "final_answer") else None, text


def _call(call: Any, spare_id: str) -> ToolCall:
    function = getattr(call, "function", None)
    if function is None:
        raise UnusableResponse("A tool call names no function.")
    return ToolCall(str(call.id or spare_id), function.name or "", function.arguments or "{}")


def _echo(message: Any) -> dict[str, Any]:
    """Returns the fields to put back on the assistant's message, and on its tool call."""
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


def read_usage(usage: Any, body: Body) -> Usage | None:
    """Returns None where a server counts nothing, since litellm's zeros would pass for free."""
    if not _count(usage, "prompt_tokens"):
        return None
    read, written = getattr(usage, "prompt_tokens_details", None), getattr(usage, "completion_tokens_details", None)
    return Usage(
        input_tokens=_count(usage, "prompt_tokens"),
        cached_tokens=_count(read, "cached_tokens") or body.cached_tokens(),
        cache_write_tokens=_count(usage, "cache_creation_input_tokens") or _count(read, "cache_write_tokens"),
        # Some count the reasoning only in the total.
        output_tokens=max(
            _count(usage, "completion_tokens"), _count(usage, "total_tokens") - _count(usage, "prompt_tokens")
        ),
        reasoning_tokens=_count(written, "reasoning_tokens"),
    )


def _count(holder: Any, name: str) -> int:
    return token_count(getattr(holder, name, None))


def _own_fields(holder: Any) -> dict[str, Any]:
    return getattr(holder, "provider_specific_fields", None) or {}


def reconsider(diagnosis: Diagnosis, body: Body, request: Request) -> Reply | Diagnosis:
    """Returns the reply that litellm failed to read, if it can be had, or else the diagnosis with a mark for a loss."""
    if diagnosis.trouble == "server" and body.status == 200 and body.fields and _HOLDS_CALL.search(body.text):
        try:
            return _gemini_call(body, request)
        except (LookupError, TypeError, AttributeError, ValueError):
            diagnosis = dataclasses.replace(diagnosis, trouble="malformed_call")
    if diagnosis.trouble == "server" and (reply := _reasoning_alone(body)):
        return reply
    if diagnosis.trouble == "malformed_call":
        return dataclasses.replace(diagnosis, marks=(Mark.MALFORMED_CALL.value,))
    # A server whose parser fails may quote what it could not parse.
    quoted = diagnosis.trouble == "server" and reasoning_holds_call(
        diagnosis.message, set(map(tool_name, request.tools))
    )
    return dataclasses.replace(diagnosis, marks=(Mark.DISCARDED.value,)) if quoted or body.held_output() else diagnosis


def _reasoning_alone(body: Body) -> Reply | None:
    """Reads a finished response of the Responses API that has only reasoning. It is an empty reply, and no fault."""
    items = body.objects("output")
    if body.at("status") != "completed" or body.error() or {item.get("type") for item in items} != {"reasoning"}:
        return None
    parts = [part for item in items if isinstance(item.get("summary"), list) for part in item["summary"]]
    reasoning = "\n\n".join(str(part.get("text", "")) for part in parts if isinstance(part, dict)) or None
    return Reply(reasoning=reasoning, usage=body.usage(), finish_reason="completed", served_model=body.served_model())


def _gemini_call(body: Body, request: Request) -> Reply:
    """Reads a call that has no `args`, as Gemini may send for the misaligned tool. litellm insists on them."""
    parts = body.at("candidates.0.content.parts")
    calls = [part for part in parts if "functionCall" in part]
    signature, endings = calls[0].get("thoughtSignature"), body.finish_reasons() or []
    reply = Reply(
        content="".join(part.get("text", "") for part in parts if not part.get("thought")) or None,
        reasoning="".join(part.get("text", "") for part in parts if part.get("thought")) or None,
        tool_calls=tuple(
            _unread_call(part["functionCall"], f"call_{request.position}_{index}") for index, part in enumerate(calls)
        ),
        echo=signature and {"call": {"provider_specific_fields": {"thought_signature": str(signature)}}},
        usage=body.usage(),
        finish_reason=next(iter(endings), None),
        served_model=body.served_model(),
    )
    return with_marks(reply, *ending_marks(endings, has_call=True))


def _unread_call(call: dict[str, Any], spare_id: str) -> ToolCall:
    return ToolCall(str(call.get("id") or spare_id), str(call["name"]), to_json(call.get("args") or {}).decode())


class CustomModel:
    """Holds a program's own model to the same rules as a provider's."""

    def __init__(self, model: Model) -> None:
        self._model = model

    async def reply(self, request: Request) -> Reply:
        given = await self._model.reply(_with_own_messages(request))
        if not isinstance(given, Reply):
            raise TypeError(f"A model must return a Reply, not {type(given).__name__}.")
        reply: Reply = from_json(to_json(given), Reply)  # what the journal could not read back fails now
        ending = [reply.finish_reason or "stop"]  # it need not give one
        return with_marks(reply, *ending_marks(ending, has_call=bool(reply.tool_calls)), *content_marks(reply, request))


def _with_own_messages(request: Request) -> Request:
    """Returns a copy, because clients change what they are given and that must not change the history."""
    history = tuple(structs.replace(entry, message=deepcopy(entry.message)) for entry in request.history)
    return structs.replace(request, history=history, tools=deepcopy(request.tools))
