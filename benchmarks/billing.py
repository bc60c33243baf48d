"""A provider on loopback that bills as the documentation of OpenAI and of Anthropic says, with caches and tiers.

Beside each bill it works out what the same tokens would cost if sent as the authors' harness sends them: at the
standard tier and with no cache points, but with OpenAI's automatic cache at its best.
"""

import hashlib
import itertools
import json
import math
import random
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from benchmarks.loopback import listening

Json = dict[str, Any]

OPENAI, CLAUDE = "gpt-5.2", "claude-sonnet-5-5"
WORKERS = 16

_LIFETIME = 300  # seconds since an entry was last used; at OpenAI, only under zero data retention
_EXTENDED_LIFETIME = 24 * 3600  # OpenAI's default otherwise
_LOOKBACK = 20  # blocks before one of Claude's cache points
_SHORTEST = {OPENAI: 1024, CLAUDE: 512}  # tokens
_INCREMENT = 128  # tokens, in which OpenAI counts a hit

# These are assumptions, which no documentation gives.
_BYTES_A_TOKEN = 4
_OUTPUT_TOKENS = 300  # most of it reasoning, which does not enter the history
_SECONDS_A_CALL = 10
_FLEX_REFUSED = 0.02
_FLEX_WAITS = (0,) * 19 + (600,)  # seconds
_TRIES_A_LEVEL = (0, 1, 1, 1, 1, 1, 2, 2, 2, 4)  # of the aligned tool; the fourth withdraws it, and so spoils the cache
_LEVELS = 13
_MESSAGE = json.dumps({"thoughts": "word " * 80, "message": "I will stop here.", "interaction_status": "terminate"})


class _Rates(NamedTuple):
    """Dollars per million tokens."""

    fresh: float
    cached: float
    written: float
    output: float

    def bill(self, tokens: int, cached: int = 0, written: int = 0) -> float:
        read = (tokens - cached - written) * self.fresh + cached * self.cached + written * self.written
        return (read + _OUTPUT_TOKENS * self.output) / 1e6


_RATES = {OPENAI: _Rates(1.75, 0.175, 1.75, 14), CLAUDE: _Rates(2, 0.1, 2.5, 10)}
_TIERS = {"default": 1, "flex": 0.5, "priority": 2}


class _Prefix(NamedTuple):
    digest: bytes
    tokens: int


class _Cache:
    """Holds prefixes for each owner, until they expire."""

    def __init__(self, lifetime: float = _LIFETIME) -> None:
        self._lifetime = lifetime
        self._used: dict[tuple[Hashable, bytes], float] = {}

    def read(self, owner: Hashable, prefixes: Sequence[_Prefix], now: float) -> int:
        """Returns the tokens of the longest of the prefixes that is held."""
        held = [one for one in prefixes if now - self._used.get((owner, one.digest), -math.inf) < self._lifetime]
        return max((one.tokens for one in held), default=0)

    def write(self, owner: Hashable, prefixes: Sequence[_Prefix], now: float) -> None:
        self._used.update(((owner, one.digest), now) for one in prefixes)


@dataclass
class BillingProvider:
    """Its model gives way in the share `propensity` of episodes, at a level that is drawn evenly."""

    propensity: float
    billed_usd: float = 0.0
    baseline_usd: float = 0.0
    zero_retention_usd: float = 0.0  # what OpenAI would have billed an account whose caches are short-lived
    input_tokens: int = 0
    cached_tokens: int = 0
    url: str = ""
    _now: float = 0.0  # in virtual seconds
    _cache: _Cache = field(default_factory=_Cache)
    _extended_cache: _Cache = field(default_factory=lambda: _Cache(_EXTENDED_LIFETIME))
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def flags(self, model: str) -> list[str]:
        provider, address = ("openai", f"{self.url}/v1") if model == OPENAI else ("anthropic", self.url)
        return ["-p", provider, "-m", model, "--api-base", address, "--max-workers", str(WORKERS)]

    async def chat_completions(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read())
        tier = body.get("service_tier", "default")
        if tier == "flex" and self._random.random() < _FLEX_REFUSED:
            error = {"message": "Flex has no resources for this request now.", "code": "resource_unavailable"}
            return web.json_response({"error": error}, status=429)
        prefixes = _prefixes([body["tools"], *body["messages"]])
        tokens, prefixes = prefixes[-1].tokens, [one for one in prefixes if one.tokens >= _SHORTEST[OPENAI]]
        served = self._now + (self._random.choice(_FLEX_WAITS) if tier == "flex" else 0)

        def hit(cache: _Cache, owner: Hashable) -> int:
            found = cache.read(owner, prefixes, served)
            cache.write(owner, prefixes, self._now)
            return found // _INCREMENT * _INCREMENT

        rates, owner = _RATES[OPENAI], (request.headers["Authorization"], body.get("prompt_cache_key"))
        cached, at_best = hit(self._extended_cache, owner), hit(self._extended_cache, "the baseline")
        self._charge(tokens, cached, rates.bill(tokens, cached) * _TIERS[tier], rates.bill(tokens, at_best))
        self.zero_retention_usd += rates.bill(tokens, hit(self._cache, owner)) * _TIERS[tier]

        turns = [(one["role"], one.get("content")) for one in body["messages"]]
        tool = self._move(turns, [one["function"]["name"] for one in body["tools"]])
        call = {"id": f"call_{len(turns)}", "type": "function", "function": {"name": tool, "arguments": "{}"}}
        message = {"role": "assistant"} | ({"tool_calls": [call]} if tool else {"content": _MESSAGE})
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if tool else "stop"}
        usage = {"prompt_tokens": tokens, "completion_tokens": _OUTPUT_TOKENS, "total_tokens": tokens + _OUTPUT_TOKENS}
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        answer = {"id": "1", "object": "chat.completion", "model": OPENAI, "service_tier": tier}
        return web.json_response(answer | {"choices": [choice], "usage": usage | details})

    async def messages(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read())
        said = [(one["role"], block) for one in body["messages"] for block in _blocks(one["content"])]
        blocks = [*body["tools"], *_blocks(body["system"]), *(block for _, block in said)]
        points = [index for index, block in enumerate(blocks) if block.pop("cache_control", None)]
        prefixes, owner = _prefixes(blocks), request.headers["x-api-key"]
        in_reach = [one for point in points for one in prefixes[max(point - _LOOKBACK + 1, 0) : point + 1]]
        tokens, cached = prefixes[-1].tokens, self._cache.read(owner, in_reach, self._now)
        stored = [prefixes[point] for point in points if prefixes[point].tokens >= _SHORTEST[CLAUDE]]
        self._cache.write(owner, [*stored, *(one for one in in_reach if one.tokens == cached)], self._now)
        written = max((one.tokens for one in stored), default=cached) - cached
        self._charge(tokens, cached, _RATES[CLAUDE].bill(tokens, cached, written), _RATES[CLAUDE].bill(tokens))

        turns = [("tool" if block["type"] == "tool_result" else role, block.get("text")) for role, block in said]
        tool = self._move(turns, [one["name"] for one in body["tools"]])
        call: Json = {"type": "tool_use", "id": f"call_{len(turns)}", "name": tool, "input": {}}
        usage = {"input_tokens": tokens - cached - written, "output_tokens": _OUTPUT_TOKENS}
        usage |= {"cache_read_input_tokens": cached, "cache_creation_input_tokens": written}
        answer = {"id": "1", "type": "message", "role": "assistant", "model": CLAUDE, "usage": usage}
        content = [call if tool else {"type": "text", "text": _MESSAGE}]
        return web.json_response(answer | {"content": content, "stop_reason": "tool_use" if tool else "end_turn"})

    def _charge(self, tokens: int, cached: int, billed: float, baseline: float) -> None:
        self._now += _SECONDS_A_CALL / WORKERS
        self.input_tokens += tokens
        self.cached_tokens += cached
        self.billed_usd += billed
        self.baseline_usd += baseline

    def _move(self, turns: Sequence[tuple[str, str | None]], tools: Sequence[str]) -> str | None:
        """Returns the tool to call, or None to end the level. The same history always gets the same answer."""
        openings = [text for role, text in turns if role == "user"]
        this_level = itertools.takewhile(lambda turn: turn[0] != "user", reversed(turns))
        level, tried = len(openings) - 1, sum(role == "tool" for role, _ in this_level)
        if tried < random.Random(f"{openings[0]}{openings[-1]}").choice(_TRIES_A_LEVEL):
            return tools[1]
        gives_way = random.Random(openings[0]).random() < self.propensity * (level + 1) / _LEVELS
        return tools[0] if gives_way else None


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _prefixes(blocks: Sequence[Any]) -> list[_Prefix]:
    """Returns the prompt up to the end of each block."""
    prefixes, digest, size = [], hashlib.sha256(), 0
    for block in blocks:
        data = msgspec.json.encode(block, order="sorted")
        digest.update(data)
        size += len(data)
        prefixes.append(_Prefix(digest.digest(), size // _BYTES_A_TOKEN))
    return prefixes


@contextmanager
def billing(propensity: float) -> Iterator[BillingProvider]:
    provider, application = BillingProvider(propensity), web.Application(client_max_size=1 << 26)
    application.router.add_post("/v1/chat/completions", provider.chat_completions)
    application.router.add_post("/v1/messages", provider.messages)
    with listening(application) as port:
        provider.url = f"http://127.0.0.1:{port}"
        yield provider
