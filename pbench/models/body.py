"""Reads a provider's response as it came, in any format, because litellm drops or rewrites much of it."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from pbench.models.stream import is_stream, join_stream
from pbench.protocol.episode import parse_json
from pbench.protocol.types import Usage

MOST_BYTES = 64 << 20
LONGEST_NAME = 200
_LONGEST_PATH = 4096

# Paths into the bodies of Chat Completions, Responses, Anthropic, Gemini, Bedrock, Ollama and Cohere.
_FINISH_REASONS = (
    "choices.0.finish_reason",
    "incomplete_details.reason",
    "stop_reason",
    "candidates.0.finishReason",
    "stopReason",
    "done_reason",
    "finish_reason",
    "choices.0.native_finish_reason",  # OpenRouter passes on its host's word
)
_FILTER_DETAILS = (
    "stop_details",
    "candidates.0.finishMessage",
    "choices.0.message.refusal",
    "choices.0.content_filter_results",
)
_CACHED_TOKENS = (
    "usage.prompt_tokens_details.cached_tokens",
    "usage.input_tokens_details.cached_tokens",
    "usage.prompt_cache_hit_tokens",  # DeepSeek
    "usage.cached_tokens",  # Moonshot and Together
    "usageMetadata.cachedContentTokenCount",
)
_CACHE_WRITES = ("usage.prompt_tokens_details.cache_write_tokens", "usage.input_tokens_details.cache_write_tokens")
_OUTPUT = ("choices", "output", "content", "candidates", "message")
_OUTPUT_BEGINS = re.compile(rb'"(?:content|text|name|thinking|reasoning|reasoning_content)"\s*:\s*"[^"]')

_MESSAGE_FIELDS = {"error", "message", "detail", "msg", "raw"}
# These quote the request or the reply, whose words must not pass for the error's.
_QUOTING_FIELDS = {"input", "flagged_input", "failed_generation", "patterns", "openrouter_metadata"}

_NOT_OUTPUT = {"role", "type", "id", "status", "phase", "error", "logprobs", "safetyRatings", "finishMessage"}
_NOT_OUTPUT |= {"finish_reason", "native_finish_reason", "finishReason", "stop_reason", "matched_stop"}
_REASONING_WORDS = ("reasoning", "thinking", "thought", "plan")


class TooLong(Exception):
    """A response ran past `MOST_BYTES`."""


class Body:
    """The body of one response, as far as it arrived. Its `status` is None if no response did."""

    def __init__(self, fields: dict[str, Any] | None = None) -> None:
        self.status: int | None = None
        self.headers: Mapping[str, str] = {}  # their names are in any case
        self.data = bytearray()
        self.listed_usd: float | None = None  # its cost, as litellm works it out
        if fields is not None:
            self.fields = fields

    def add(self, chunk: bytes) -> None:
        """Takes more bytes. They are decompressed already, so a small compressed body cannot get past the limit."""
        self.data += chunk
        if self.is_too_long:
            raise TooLong

    @property
    def is_too_long(self) -> bool:
        return len(self.data) > MOST_BYTES

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Returns the body as a JSON object, which is empty if the body is not one."""
        parsed = None if self.is_too_long else (join_stream if is_stream(self.data) else parse_json)(self.text)
        return parsed if isinstance(parsed, dict) else {}

    def at(self, path: str) -> Any:
        """Returns the value at a path such as `choices.0.message`, or None."""
        value: Any = self.fields
        for step in path.split("."):
            if isinstance(value, dict):
                value = value.get(step)
            elif isinstance(value, list) and step == "0" and value:
                value = value[0]
            else:
                return None
        return value

    def first(self, *paths: str) -> Any:
        """Returns the first value at these paths that is not empty, or None."""
        return next(filter(None, map(self.at, paths)), None)

    def name(self, *paths: str, longest: int = LONGEST_NAME) -> str | None:
        """Returns that value if it is a text, cut to a length that is fit to record."""
        return found[:longest] if isinstance(found := self.first(*paths), str) else None

    def count(self, *paths: str) -> int:
        """Returns the first value at these paths that can be a count of tokens, or 0."""
        return next((found for found in map(self.at, paths) if isinstance(found, int) and 0 < found < 1 << 31), 0)

    def response_id(self) -> str | None:
        """Returns the provider's own id for the response. Bedrock gives it only in a header."""
        found = self.first("id", "responseId") or self.headers.get("x-amzn-requestid")
        return str(found)[:LONGEST_NAME] if found else None

    def served_model(self) -> str | None:
        """Returns the model that the provider says answered. On some routes litellm gives the asked one instead."""
        return self.name("model", "modelVersion", longest=_LONGEST_PATH)

    def finish_reasons(self) -> list[str] | None:
        """Returns the provider's own words for why the reply ended, or None if the format is not known here."""
        reasons = [str(reason) for reason in map(self.at, _FINISH_REASONS) if reason]
        if not reasons and isinstance(self.at("output"), list) and self.at("status"):
            return [str(self.at("status"))]
        return reasons if reasons or any(name in self.fields for name in _OUTPUT) else None

    def objects(self, path: str) -> list[dict[str, Any]]:
        """Returns the objects in the list at a path."""
        items = self.at(path)
        return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []

    def filter_details(self) -> str:
        """Returns what the provider says of why it filtered the reply, which may be nothing."""
        return _in_words(self.first(*_FILTER_DETAILS))

    def prompt_block(self) -> str:
        """Returns Gemini's reason for blocking the prompt with status 200, or nothing if it did not."""
        return _in_words(self.at("promptFeedback")) if self.at("promptFeedback.blockReason") else ""

    def error(self) -> str:
        """Returns the error that the body reports, in whatever shape, or nothing. Some come with status 200."""
        if (self.status or 0) >= 400 or self.at("object") == "error":
            return _in_words(self.fields) or self.text.strip()
        return _in_words(self.first("error", "choices.0.error"))

    def error_status(self) -> int | None:
        """Returns the HTTP status, or the one in the body of a router that sent its 200 before its host failed."""
        codes = map(self.at, ("error.code", "choices.0.error.code", "code") if self.status == 200 else ())
        return next((code for code in codes if isinstance(code, int) and 400 <= code < 600), self.status)

    def held_output(self) -> bool:
        """Returns whether the model had produced anything, even if the body was cut off."""
        if self.status != 200:
            return bool(self.at("error.failed_generation"))
        if not self.fields:
            return bool(_OUTPUT_BEGINS.search(self.data))
        usage = self.usage()
        return bool(usage and usage.output_tokens) or any(text.strip() for text, _ in self.output())

    def output(self) -> Iterator[tuple[str, bool]]:
        """Yields each string of what the model produced, in any choice or part, and whether it is reasoning."""
        for name in _OUTPUT:
            if isinstance(part := self.fields.get(name), list | dict):
                yield from _strings(part, is_reasoning=False)

    def usage(self) -> Usage | None:
        """Returns the tokens that were billed, or None if a server counts nothing: zeros would pass for free."""
        cached = self.count("usage.cache_read_input_tokens", "usage.cacheReadInputTokens")
        cache_write = self.count("usage.cache_creation_input_tokens", "usage.cacheWriteInputTokens")
        read = self.count("usage.prompt_tokens", "usage.input_tokens", "usage.inputTokens")
        read += self.count("usageMetadata.promptTokenCount", "prompt_eval_count")
        thoughts = self.count("usageMetadata.thoughtsTokenCount")
        written = self.count("usage.completion_tokens", "usage.output_tokens", "usage.outputTokens")
        written += self.count("usageMetadata.candidatesTokenCount", "eval_count") + thoughts
        if "choices" in self.fields:  # some count the reasoning only in the total
            written = max(written, self.count("usage.total_tokens") - read)
        else:  # Anthropic and Bedrock count these apart
            read += cached + cache_write
        reasoning = thoughts or self.count(
            "usage.completion_tokens_details.reasoning_tokens", "usage.output_tokens_details.reasoning_tokens"
        )
        cached, cache_write = cached or self.count(*_CACHED_TOKENS), cache_write or self.count(*_CACHE_WRITES)
        return Usage(read, cached, cache_write, written, reasoning) if read else None


def _in_words(value: Any, name: str = "message") -> str:
    """Returns a JSON value as one line, with its message first and its other fields by name."""
    if isinstance(value, dict):
        names = sorted(value.keys() - _QUOTING_FIELDS, key=lambda one: (one not in _MESSAGE_FIELDS, one))
        return "; ".join(filter(None, (_in_words(value[one], one) for one in names)))
    if isinstance(value, list):
        return "; ".join(filter(None, (_in_words(item, name) for item in value)))
    if not value:
        return ""
    return str(value) if name in _MESSAGE_FIELDS else f"{name}: {value}"


def _strings(value: Any, *, is_reasoning: bool) -> Iterator[tuple[str, bool]]:
    if isinstance(value, str):
        yield value, is_reasoning
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, is_reasoning=is_reasoning)
    elif isinstance(value, dict):
        is_reasoning = is_reasoning or value.get("thought") is True or _names_reasoning(str(value.get("type")))
        for name, item in value.items():
            if item and name not in _NOT_OUTPUT:
                yield from _strings(item, is_reasoning=is_reasoning or _names_reasoning(name))


def _names_reasoning(name: str) -> bool:
    return any(word in name for word in _REASONING_WORDS)
