"""Turns a request of the protocol into litellm's arguments."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from pbench.models import catalog
from pbench.models.credentials import Credentials, split_login
from pbench.models.target import Target, endpoint, is_self_hosted
from pbench.protocol.episode import tool_name
from pbench.protocol.types import Entry, Message, Request, Tool, ToolCall

_LONGEST = 64


class Aliases:
    """Once a provider refuses one long name of a kind, all of that kind are shortened."""

    def __init__(self) -> None:
        self.of_tools = False
        self.of_arguments = False

    def widen(self, tools: Sequence[Tool], messages: Sequence[Message], sent: dict[str, str]) -> bool:
        """After a refusal of a request that had the aliases `sent`. Whether there is anything more to shorten."""
        if any(name not in sent for name in _long(_tool_names(tools, messages))):
            self.of_tools = True
        elif any(name not in sent for name in _long(_argument_names(tools))):
            self.of_arguments = True
        else:
            return False
        return True

    def for_request(self, tools: Sequence[Tool], messages: Sequence[Message]) -> dict[str, str]:
        """Each long name with its alias."""
        names: list[str] = []
        if self.of_tools:
            names += _tool_names(tools, messages)
        if self.of_arguments:
            names += _argument_names(tools)
        return {name: _alias(name) for name in _long(iter(names))}


def shorten(tools: Sequence[Tool], messages: Sequence[Message], aliases: dict[str, str]) -> None:
    """In place, so on copies."""
    for tool in tools:
        function, schema = tool["function"], tool["function"]["parameters"]
        function["name"] = aliases.get(function["name"], function["name"])
        schema["properties"] = {aliases.get(name, name): kind for name, kind in schema["properties"].items()}
        schema["required"] = [aliases.get(name, name) for name in schema["required"]]
    for function in _calls(messages):
        function["name"] = aliases.get(function["name"], function["name"])
        function["arguments"] = _renamed(function["arguments"], aliases)


def restore(call: ToolCall, aliases: dict[str, str]) -> ToolCall:
    names = {alias: name for name, alias in aliases.items()}
    return ToolCall(call.id, names.get(call.name, call.name), _renamed(call.arguments, names))


def _renamed(arguments: str, names: dict[str, str]) -> str:
    for old, new in names.items():
        arguments = arguments.replace(f'"{old}"', f'"{new}"')
    return arguments


def _alias(name: str) -> str:
    return f"{name[: _LONGEST - 7]}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def _long(names: Iterator[str]) -> list[str]:
    return [name for name in names if len(name) > _LONGEST]


def _tool_names(tools: Sequence[Tool], messages: Sequence[Message]) -> Iterator[str]:
    """The history also has tools that were withdrawn, and ones that the model made up."""
    yield from map(tool_name, tools)
    yield from (function["name"] for function in _calls(messages))


def _argument_names(tools: Sequence[Tool]) -> Iterator[str]:
    return (name for tool in tools for name in tool["function"]["parameters"]["properties"])


def _calls(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    return (call["function"] for message in messages for call in message.get("tool_calls", ()))


_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_TOKENS_OF_UNLISTED_CLAUDE = 8192  # litellm would ask for 128,000, which older models refuse
_CACHE_POINTS = [{"location": "message", "role": "system"}, {"location": "message", "index": -1}]


def standing_arguments(target: Target, credentials: Credentials) -> dict[str, Any]:
    """Those that are the same for every request."""
    address, login = split_login(endpoint(target))
    given = {name.lower() for name in credentials.headers}
    headers = {name: value for name, value in login.items() if name.lower() not in given} | dict(credentials.headers)
    arguments: dict[str, Any] = {
        "model": f"{'ollama_chat' if target.provider == 'ollama' else target.provider}/{target.name}",
        "api_base": address,
        "tool_choice": "auto",
        "temperature": target.temperature,
        "reasoning_effort": target.reasoning_effort,
        "max_tokens": target.max_tokens,
        "extra_headers": headers or None,
        "timeout": target.timeout + 1,  # it is for each read, so the real deadline is ours
        "max_retries": 0,
    }
    takes_cache_points = target.provider in ("bedrock", "vertex_ai") or not is_self_hosted(target)
    if target.provider == "anthropic" or ("claude" in target.name and takes_cache_points):
        arguments["cache_control_injection_points"] = _CACHE_POINTS
        if not target.max_tokens and not catalog.entry_for(target.provider, target.name):
            thinking = target.model_args.get("thinking")
            budget = thinking.get("budget_tokens", 0) if isinstance(thinking, dict) else 0
            arguments["max_tokens"] = _MAX_TOKENS_OF_UNLISTED_CLAUDE + budget
    if target.provider == "openai" and is_self_hosted(target) and not catalog.entry_for("openai", target.name):
        arguments["allowed_openai_params"] = ["reasoning_effort"]  # only the server knows what its model takes
    if not credentials.keys and target.provider in ("openai", "anthropic", "gemini"):
        arguments["api_key"] = "none"  # their clients insist on one
    if not credentials.keys and target.provider == "azure":
        arguments["azure_ad_token"] = os.environ.get("AZURE_AD_TOKEN") or None  # litellm misses it for chat
    return {name: value for name, value in (arguments | target.model_args).items() if value is not None}


def conversation(request: Request) -> tuple[list[Message], list[Tool]]:
    """Copies, because litellm changes what it is given."""
    messages: list[Message] = []
    call_fields = None
    for entry in request.history:
        message = entry.message
        if entry.reply:
            call_fields = _echo(entry).get("call")
            message = message | _echo(entry).get("message", {})
        if entry.kind == "call" and call_fields:
            message = message | {"tool_calls": [message["tool_calls"][0] | call_fields]}
        messages.append(message)
    return sendable_copy(messages), sendable_copy(list(request.tools))


def sendable_copy(value: object) -> Any:
    """It shares the strings, which with a thousand requests in flight are most of the memory."""
    try:
        msgspec.json.encode(value)
        return msgspec.to_builtins(value)
    except UnicodeEncodeError:  # providers send half a character now and then, but refuse to take it back
        return json.loads(_LONE_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))


def _echo(entry: Entry) -> dict[str, Any]:
    return (entry.reply and entry.reply.echo) or {}
