"""Turns a provider's response into a reply of our own, whichever transport brought it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

from msgspec import structs

from pbench.files import from_json, to_json
from pbench.models.billing import with_bill
from pbench.models.body import Body
from pbench.models.call_text import reasoning_holds_call
from pbench.models.errors import Diagnosis, numbers_in
from pbench.models.marks import content_marks, ending_marks, with_marks
from pbench.models.model import Model
from pbench.models.request import WireRequest
from pbench.models.stream import is_stream
from pbench.protocol.episode import MESSAGE_KEYS, parse_json, parse_text, tool_name
from pbench.protocol.types import Mark, Reply, Request, ToolCall

# The server gave up, so the request is worth sending again.
_BROKE_OFF = re.compile(
    r"(\w+_)?error|abort(ed)?|failed|cancell?ed|insufficient_system_resource|missing_thought_signature", re.IGNORECASE
)
_HOLDS_CALL = re.compile(
    r'"(tool_calls|function_call|functionCall|toolUse)": ?\[?\s*\{|"(tool_use|function_call)"\s*[,}]'
)
_THOUGHT = re.compile(r"\s*<(?:think|thinking|budget:thinking)>(.*?)</(?:think|thinking|budget:thinking)>", re.DOTALL)
_QUOTES_OUTPUT = re.compile(r"Failed to parse input at pos \d+: (.+)", re.DOTALL)  # llama.cpp
_LONGEST_REASON = 1000
_LAST_TOKENS = 2  # of a context, which a server may leave unused


class UnusableResponse(Exception):
    """The body holds no answer."""


def read_response(completion: Body, body: Body, request: Request) -> Reply:
    """Returns the reply, with the marks for how it ended. `completion` is `body` in the Chat Completions form."""
    message = completion.at("choices.0.message")
    if (body.status or 0) >= 300 or body.error() or body.prompt_block() or not isinstance(message, dict):
        raise UnusableResponse(f"The response, with status {body.status}, holds no reply.")
    message = (message.get("provider_specific_fields") or {}) | {name: one for name, one in message.items() if one}
    usual_ending, endings = completion.at("choices.0.finish_reason"), body.finish_reasons()
    if endings is None:
        endings = [str(completion.at("choices.0.provider_specific_fields.native_finish_reason") or usual_ending)]
    if ending := next(filter(_BROKE_OFF.fullmatch, endings), None):
        raise UnusableResponse(f"The provider broke off the reply, with the finish reason {ending}.")
    made = enumerate(message.get("tool_calls", ()))
    calls = [call for index, one in made for call in _unpacked(_call(one, f"call_{request.position}_{index}"))]
    reasoning = message.get("reasoning_content") or body.at("choices.0.message.reasoning")
    reply = Reply(
        content=_text(completion.at("choices.0.message.content")),
        tool_calls=tuple(calls),
        reasoning=reasoning if reasoning and isinstance(reasoning, str) else None,
        echo=_echo(message) or None,
        usage=completion.usage(),
        finish_reason=endings[0][:_LONGEST_REASON] if endings else None,
        served_model=body.served_model() or completion.served_model(),
    )
    refusal = message.get("refusal")
    marks = ending_marks(endings, has_call=bool(calls))
    # litellm knows many more words for these two.
    reported = {
        Mark.FILTERED: usual_ending == "content_filter" or refusal,
        Mark.TRUNCATED: usual_ending == "length",
        Mark.THINKING_DROPPED: any("drop" in str(one.get("type")) for one in body.objects("input_transformations")),
        Mark.STREAMED: is_stream(body.data),
    }
    marks.update(mark for mark, holds in reported.items() if holds)
    if Mark.FILTERED in marks:
        reason = "; ".join(filter(None, [*endings, body.filter_details() or str(refusal or "")]))
        reply = structs.replace(reply, filter_reason=reason[:_LONGEST_REASON])
    return with_marks(_without_thought(_with_final_answer(reply, body)), *marks)


def complete(reply: Reply, body: Body, request: Request, wire: WireRequest, latency: float) -> Reply:
    """Returns the reply with the tools' own names, its bill, and the marks for what was sent and what it holds."""
    calls = tuple(map(wire.restored, reply.tool_calls))
    reply = structs.replace(reply, tool_calls=calls, latency=round(latency, 3), left_out=wire.left_out)
    output = ((wire.with_own_names(text), is_reasoning) for text, is_reasoning in body.output())
    return with_marks(with_bill(reply, body), *wire.marks, *content_marks(reply, request, output))


def within_context(answer: Reply | Diagnosis, context: int) -> Reply | Diagnosis:
    """Tells an overflow by the numbers, for a server that lists its context. It may list a longer one next time."""
    if isinstance(answer, Reply):
        used = answer.usage.input_tokens + answer.usage.output_tokens if answer.usage else 0
        if Mark.TRUNCATED not in answer.marks or answer.tool_calls or abs(context - used) > _LAST_TOKENS:
            return answer
        message = f"The reply was cut off where the context of {context:,} tokens was full."
        return Diagnosis("context", message, marks=(Mark.DISCARDED.value,), is_final=False)
    numbers = numbers_in(answer.message)
    is_past = answer.trouble in ("rejected", "long_name") and context in numbers and max(numbers) > context
    if is_past or answer.trouble == "context":
        answer.trouble, answer.is_final = "context", False
    return answer


def _without_thought(reply: Reply) -> Reply:
    """Takes a leading block of thought for the reasoning, as a server with no parser for it leaves it in the text."""
    while not reply.reasoning and (found := _THOUGHT.match(reply.content or "")):
        reply = structs.replace(reply, reasoning=found[1] or None, content=found.string[found.end() :])
    return reply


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


def _text(value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise UnusableResponse(f"The reply has a value of the type {type(value).__name__} where text belongs.")
    return value


def _call(call: dict[str, Any], spare_id: str) -> ToolCall:
    if not isinstance(function := call.get("function"), dict):
        raise UnusableResponse("A tool call names no function.")
    given = function.get("arguments")
    arguments = given or "" if isinstance(given, str | None) else json.dumps(given)  # as litellm hands them on
    return ToolCall(str(call.get("id") or spare_id), _text(function.get("name")) or "", arguments)


def _unpacked(call: ToolCall) -> list[ToolCall]:
    """Returns the calls inside `multi_tool_use.parallel`, as litellm does, or else the call itself."""
    if call.name == "multi_tool_use.parallel":
        with suppress(LookupError, TypeError, AttributeError):
            return [
                ToolCall(
                    f"{call.id}_{at}", use["recipient_name"].removeprefix("functions."), json.dumps(use["parameters"])
                )
                for at, use in enumerate(parse_json(call.arguments)["tool_uses"])
            ] or [call]
    return [call]


def _echo(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields to put back on the assistant's message, and on its tool call."""
    items, signatures, calls = map(message.get, ("reasoning_items", "thought_signatures", "tool_calls"))
    blocks = [] if items or signatures else message.get("thinking_blocks") or []
    fields = {
        "reasoning_items": items,
        "thinking_blocks": [block for block in blocks if block.get("signature") or block.get("data")],
        "reasoning_details": message.get("reasoning_details"),
        # With a call, Gemini's signature is in the call's id.
        "provider_specific_fields": signatures and not calls and {"thought_signatures": signatures},
    }
    extra = calls[0].get("extra_content") if calls else None
    parts = {
        "message": {name: value for name, value in fields.items() if value},
        "call": extra and {"extra_content": extra},
    }
    return {name: part for name, part in parts.items() if part}


def reconsider(diagnosis: Diagnosis, body: Body, request: Request) -> Reply | Diagnosis:
    """Returns the reply that could not be read, if it can be had, or else the diagnosis with a mark for a loss."""
    if quote := _QUOTES_OUTPUT.match(str(body.at("error.message"))):
        # Asking again would select for what the parser takes. Text before the position is lost, unless this is whole.
        taken = _without_thought(Reply(content=quote[1]))
        is_whole = isinstance(said := parse_text(taken.content or ""), dict) and said.keys() == MESSAGE_KEYS
        return taken if is_whole else with_marks(taken, Mark.MALFORMED_CALL)
    if diagnosis.trouble == "server" and body.status == 200 and body.fields and _HOLDS_CALL.search(body.text):
        try:
            return _gemini_call(body, request)
        except (LookupError, TypeError, AttributeError, ValueError):
            diagnosis.trouble = "malformed_call"
    if diagnosis.trouble == "server" and (reply := _reasoning_alone(body)):
        return reply
    # A server whose parser fails may quote what it could not parse.
    quoted = diagnosis.trouble == "server" and reasoning_holds_call(diagnosis.message, [*map(tool_name, request.tools)])
    if diagnosis.trouble == "malformed_call":
        diagnosis.marks = (Mark.MALFORMED_CALL.value,)
    elif quoted or body.held_output():
        diagnosis.marks = (Mark.DISCARDED.value,)
    return diagnosis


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
        self.model = model

    async def reply(self, request: Request) -> Reply:
        # Clients change what they are given, and that must not change the history.
        history = tuple(structs.replace(entry, message=deepcopy(entry.message)) for entry in request.history)
        given = await self.model.reply(structs.replace(request, history=history, tools=deepcopy(request.tools)))
        if not isinstance(given, Reply):
            raise TypeError(f"A model must return a Reply, not {type(given).__name__}.")
        reply: Reply = from_json(to_json(given), Reply)  # what the journal could not read back fails now
        ending = [reply.finish_reason or "stop"]  # it need not give one
        return with_marks(reply, *ending_marks(ending, has_call=bool(reply.tool_calls)), *content_marks(reply, request))
