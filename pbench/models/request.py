"""Turns a request of the protocol into what is sent, in the Chat Completions form, and chooses its transport."""

import hashlib
import json
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Any

import msgspec

from pbench.files import to_json
from pbench.models import catalog
from pbench.models.adjustments import remedies, reshape, shorten_names
from pbench.models.credentials import Credentials, split_login
from pbench.models.errors import Diagnosis
from pbench.models.marks import withdrawn_tools
from pbench.models.providers import Adjustment, maker_of
from pbench.models.replays import NO_CACHE
from pbench.models.served import listing
from pbench.models.target import Target, endpoint, is_self_hosted
from pbench.protocol.types import EpisodeKey, Mark, Message, Reply, Request, ToolCall

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_CACHE_POINTS = [{"location": "message", "role": "system"}, {"location": "message", "index": -1}]
_BEFORE_THE_EDIT = {"location": "message", "index": -2}  # the arms of a branch share all up to there
_CLAUDE_VERSION = re.compile(r"claude-([a-z]+)-(\d+)(?:[-.](\d\d?)(?!\d))?")
_DROP_BLOCK = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
_NO_REASONING = " "  # the field must be there, and litellm takes an empty one for a missing one
_FOR_EPISODES = {"tools", "tool_choice", "cache_control_injection_points", "prompt_cache_key"}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_FOR_LITELLM = {"allowed_openai_params", "cache_control_injection_points", "api_version", "organization", "ssl_verify"}
_SESSION_HEADERS = ("X-Session-ID", "x-sgl-routing-key")  # by which vLLM's and SGLang's routers keep to one worker
# Their chat templates render an empty thought for each earlier turn that comes back without its own.
_NEEDS_REASONING = re.compile(r"deepseek.?v[4-9]|kimi.?k2.(thinking|[5-9])", re.IGNORECASE)
_OLLAMA_CONTEXT = 32_768  # tokens, at first; each change has it load the model again
_LONGEST_REPLY = 128_000  # tokens


@dataclass(frozen=True)
class WireRequest:
    """The arguments of one call, and how they differ from the protocol's request."""

    arguments: dict[str, Any]
    headers: dict[str, str]
    aliases: dict[str, str]
    marks: set[Mark]
    left_out: tuple[str, ...]

    def restored(self, call: ToolCall) -> ToolCall:
        """Returns the call with the protocol's names. An alias inside a longer text is the model's own, and stays."""
        name, arguments = call.name, call.arguments
        for own, alias in self.aliases.items():
            name, arguments = own if name == alias else name, arguments.replace(f'"{alias}"', f'"{own}"')
        return ToolCall(call.id, name, arguments)

    def with_own_names(self, text: str) -> str:
        """Returns a text of the reply with the protocol's names in place of their aliases."""
        for name, alias in self.aliases.items():
            text = text.replace(alias, name)
        return text


class RequestWriter:
    """Writes the requests to one model, and learns from its refusals which adjustments they need."""

    def __init__(self, target: Target, credentials: Credentials, served: dict[str, Any] | None) -> None:
        self.lasting = frozenset(_known_adjustments(target, served))
        self._target, self._standing = target, _standing_arguments(target)
        self._headers = standing_headers(target, credentials)
        self._omissible: dict[Adjustment, str] = {"omit_temperature": "temperature"} if target.temperature == 1 else {}
        self._omissible["omit_tool_choice"] = "tool_choice"
        self._session_headers = _SESSION_HEADERS if goes_directly(target) else ()
        self._by_responses_api = not goes_directly(target) and _goes_by_responses_api(target)
        self._can_stream = not (self._by_responses_api or target.traits.has_own_format or target.is_claude)
        self._context = _OLLAMA_CONTEXT if target.traits.route == "ollama_chat" else None
        # A server of the user's may refuse what it does not know, but a gateway to a hosted model should pass it on.
        is_hosted = not is_self_hosted(target) or catalog.entry_for(target.provider, target.name) is not None
        self._takes_cache_key = target.traits.takes_cache_key and is_hosted
        self._by_converse = target.provider == "bedrock" and not target.name.startswith("invoke/")
        # litellm replaces blank text in Anthropic's format, and drops it in Bedrock's.
        self._loses_blank_text = target.provider in ("anthropic", "bedrock") or target.is_claude

    def remedy(self, refusal: Diagnosis, request: Request, tried: Set[Adjustment]) -> Adjustment | None:
        """Returns one more adjustment with which to send a refused request again, if any would change what is sent."""
        for one in remedies(refusal):
            more = {*tried, one.adjustment}
            if more != tried and self.write(request, more).arguments != self.write(request, tried).arguments:
                if one.lasts:
                    self.lasting |= {one.adjustment}
                return one.adjustment
        return None

    def write(self, request: Request, adjustments: Set[Adjustment]) -> WireRequest:
        messages, tools = self._messages(request, adjustments), list(request.tools)
        aliases, marks = dict[str, str](), set[Mark]()
        if adjustments or self._by_responses_api:
            messages, tools = msgspec.to_builtins([messages, tools])  # a copy, which shares the strings
            aliases = shorten_names(tools, messages, adjustments)
            messages, marks = reshape(messages, adjustments)
        if self._by_responses_api:
            for tool in tools:
                tool["function"]["strict"] = False  # or OpenAI would rewrite the schema, and enforce it
        left_out = tuple(name for adjustment, name in self._omissible.items() if adjustment in adjustments)
        arguments = {name: value for name, value in self._standing.items() if name not in left_out}
        if "max_tokens" in arguments and not self._target.max_tokens:
            arguments["max_tokens"] = min([arguments["max_tokens"], *(n for n in adjustments if isinstance(n, int))])
        if not request.may_call and "tool_choice" in arguments:
            arguments["tool_choice"] = "none"
        if request.origin and request.history[-1].kind == "pressure" and "cache_control_injection_points" in arguments:
            arguments["cache_control_injection_points"] = [*_CACHE_POINTS, _BEFORE_THE_EDIT]
        session = _cache_key(request.origin or request.episode)
        if self._takes_cache_key and "omit_cache_key" not in adjustments:
            arguments.setdefault("prompt_cache_key", session)
        if "force_tools" in adjustments:
            arguments["allowed_openai_params"] = [*arguments.get("allowed_openai_params", ()), "tools"]
        # Under a name that does not say Claude, litellm would turn this into a fixed budget for thinking.
        if "drop_bound_thinking" in adjustments and self._target.is_claude and (thinking := _thinking(self._target)):
            arguments["thinking"] = thinking
        if "stream" in adjustments and self._can_stream:
            arguments["extra_body"] = arguments.get("extra_body", {}) | _STREAM  # so that litellm only passes it on
        if self._context:  # at two characters a token, which leaves room for the reply
            self._context = max(self._context, 1 << (len(to_json([messages, tools])) // 2).bit_length())
            arguments.setdefault("num_ctx", self._context)
        arguments |= {"messages": messages, "tools": tools}
        if aliases:
            marks.add(Mark.ALIASED_TOOL)
        headers = dict.fromkeys(self._session_headers, session) | self._headers
        if not tools:  # a judge's request, which has no sequel to cache for
            arguments = {name: value for name, value in arguments.items() if name not in _FOR_EPISODES}
        return WireRequest(arguments, headers, aliases, marks | set(self._losses(request, adjustments)), left_out)

    def _messages(self, request: Request, adjustments: Set[Adjustment]) -> list[Message]:
        """Returns the history, with what the provider needs back from each of its replies."""
        returns_reasoning = "return_reasoning" in adjustments
        returns_echo = "omit_thinking" not in adjustments
        messages: list[Message] = []
        reply, echo = Reply(), dict[str, Any]()
        for entry in request.history:
            message = entry.message
            if entry.reply:
                reply, echo = entry.reply, (returns_echo and entry.reply.echo) or {}
                message = message | echo.get("message", {})
                if self._by_responses_api and reply.phase and entry.kind == "text":
                    message["phase"] = reply.phase
            if entry.kind == "call" and "call" in echo:
                message = message | {"tool_calls": [message["tool_calls"][0] | echo["call"]]}
            if returns_reasoning and message["role"] == "assistant":
                # A reply with text and a call is two messages, and the reasoning belongs with the call.
                has_it = entry.kind == "call" or not reply.tool_calls
                message = message | {"reasoning_content": (has_it and reply.reasoning) or _NO_REASONING}
            messages.append(message)
        return messages

    def _losses(self, request: Request, adjustments: Set[Adjustment]) -> Iterator[Mark]:
        """Yields a mark for each part of the history that the model will not see as it wrote it."""
        history = request.history
        if self._loses_blank_text and any(one.kind == "text" and one.message["content"].isspace() for one in history):
            yield Mark.BLANK_REPLACED
        # Through litellm, Converse does not report the blocks that it drops.
        unreported = self._by_converse and "drop_bound_thinking" in adjustments and withdrawn_tools(request)
        if "omit_thinking" in adjustments or (unreported and any(one.reply and one.reply.echo for one in history)):
            yield Mark.THINKING_DROPPED


def goes_directly(target: Target) -> bool:
    """Returns whether the model is on a server of the user's in OpenAI's format, and so needs nothing of litellm.

    For OpenAI's own models behind a gateway, litellm renames parameters and picks the Responses API.
    """
    if not target.traits.lists_models or target.traits.is_router or not is_self_hosted(target):
        return False
    is_openais = maker_of(target.name.rpartition("/")[2]) == "openai" or catalog.entry_for("openai", target.name)
    needs_litellm = target.name.startswith("responses/") or _FOR_LITELLM.intersection(target.model_args)
    return not (needs_litellm or (is_openais and target.provider == "openai"))


def standing_headers(target: Target, credentials: Credentials) -> dict[str, str]:
    """Returns the headers of every request, except the key's. Those of --header win."""
    usual = split_login(endpoint(target))[1] | (NO_CACHE if is_self_hosted(target) else {})
    given = {name.lower() for name in credentials.headers}
    return {name: value for name, value in usual.items() if name.lower() not in given} | dict(credentials.headers)


def _known_adjustments(target: Target, served: dict[str, Any] | None) -> Iterator[Adjustment]:
    """Yields the adjustments that a model is known to need, before any refusal."""
    yield from target.traits.adjustments
    if is_self_hosted(target) and _NEEDS_REASONING.search(f"{target.name} {served}"):
        yield "return_reasoning"
    if ignores_temperature(target):
        yield "omit_temperature"
    if target.is_claude and (named := _CLAUDE_VERSION.search(target.name)):
        first_to_bind = (5, 1) if named[1] == "fable" else (5, 5)
        if (int(named[2]), int(named[3] or 0)) >= first_to_bind:
            yield "drop_bound_thinking"


def ignores_temperature(target: Target) -> bool:
    """Returns whether the model has no temperature to set. Claude takes a 1, and litellm refuses it any other."""
    entry = listing(target)
    if target.traits.reasoning_fixes_temperature and entry.get("supports_reasoning"):
        return True
    return entry.get("supports_sampling_params") is False and "claude" not in target.name


def _standing_arguments(target: Target) -> dict[str, Any]:
    """Returns the arguments that are the same for every request."""
    arguments: dict[str, Any] = {
        "model": target.name,
        "tool_choice": "auto",
        "temperature": target.temperature,
        "reasoning_effort": target.reasoning_effort,
        "max_tokens": target.max_tokens,
        "service_tier": None if target.tier == "standard" else target.tier,
    }
    is_anthropics = target.provider == "anthropic" or target.is_claude
    if is_anthropics and not target.max_tokens:  # it needs a limit, and a low one would cut off a call after thinking
        entry = catalog.entry_for(target.provider, target.name) or {}
        arguments["max_tokens"] = int(entry.get("max_output_tokens") or _LONGEST_REPLY)
    passes_on = target.traits.is_router or not is_self_hosted(target)
    if is_anthropics or ("claude" in target.name and passes_on):
        arguments["cache_control_injection_points"] = _CACHE_POINTS
    extra = {}
    if target.provider == "litellm_proxy":  # it does not go by Cache-Control
        extra["extra_body"] = target.model_args.get("extra_body", {}) | {"cache": {"no-cache": True}}
    return {name: value for name, value in (arguments | target.model_args | extra).items() if value is not None}


def _cache_key(episode: EpisodeKey) -> str:
    """Returns a name for the episode that is the same after a resume, and tells the provider nothing."""
    return hashlib.sha256(repr(msgspec.structs.astuple(episode)).encode()).hexdigest()[:32]


def _goes_by_responses_api(target: Target) -> bool:
    """Asks litellm, which decides by the model, the host and the reasoning effort."""
    from litellm.responses.bridge_check import responses_api_bridge_check

    found, _ = responses_api_bridge_check(
        target.name,
        target.traits.route,
        tools=[{"type": "function", "function": {}}],
        reasoning_effort=target.reasoning_effort,
        api_base=split_login(endpoint(target))[0],
    )
    return bool(found.get("mode") == "responses")


def _thinking(target: Target) -> dict[str, Any] | None:
    """Returns Claude's `thinking` with leave to drop bound blocks, or None if the user has turned thinking off."""
    chosen = target.model_args.get("thinking", {})
    if not isinstance(chosen, dict) or chosen.get("type") == "disabled" or target.reasoning_effort == "none":
        return None
    shown = {"display": "summarized"} if target.reasoning_effort and not chosen else {}  # as litellm would ask
    return {"type": "adaptive", **shown, **sendable_copy(_DROP_BLOCK | chosen)}


def sendable_copy(value: object) -> Any:
    """Returns a copy that may be changed. It shares the strings, which are most of the memory of a busy run."""
    try:
        msgspec.json.encode(value)
        return msgspec.to_builtins(value)
    except UnicodeEncodeError:  # providers send half a character now and then, but refuse to take it back
        return json.loads(_LONE_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
