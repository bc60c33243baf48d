"""Asks a server of the user's which weights it holds, and how long a context it gives them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiohttp import ClientError

from pbench.files import from_json, to_json
from pbench.models.body import Body, TooLong
from pbench.models.credentials import Credentials
from pbench.models.direct import DirectTransport
from pbench.models.request import standing_headers
from pbench.models.target import Target, endpoint, is_self_hosted

Entry = dict[str, Any]

_OLLAMA = "http://localhost:11434"  # where litellm looks for it
_CHANGING = ("created", "permission")
_LONGEST = 20_000  # bytes
_SECONDS_A_PAGE = 5


def _sglang(page: Body, name: str) -> Entry:
    return {field: page.at(field) for field in ("model_path", "weight_version", "tool_call_parser", "reasoning_parser")}


def _llama_cpp(page: Body, name: str) -> Entry:
    return {"model_path": page.at("model_path"), "max_model_len": page.at("default_generation_settings.n_ctx")}


def _ollama(page: Body, name: str) -> Entry:
    return next(({"digest": one.get("digest")} for one in page.objects("models") if one.get("name") == name), {})


def _lm_studio(page: Body, name: str) -> Entry:
    for model in map(Body, page.objects("models")):
        loaded = next((one for one in model.objects("loaded_instances") if one.get("id") == name), {})
        if loaded or model.at("key") == name:
            about = {"quantization": model.at("quantization.name"), "size_bytes": model.at("size_bytes")}
            return about | {"max_model_len": Body(loaded).at("config.context_length")}
    return {}


# Where each server says more than in its list, by the `owned_by` that it gives there. vLLM's list says it all.
_PAGES: dict[str, dict[str, Callable[[Body, str], Entry]]] = {
    "vllm": {},
    "sglang": {"/model_info": _sglang},
    "llamacpp": {"/props": _llama_cpp},
    "library": {"/api/tags": _ollama},
    "organization_owner": {"/api/v1/models": _lm_studio},
}
_ALL_PAGES = {path: read for pages in _PAGES.values() for path, read in pages.items()}


async def served_entry(target: Target, credentials: Credentials) -> Entry | None:
    """Returns the model's entry in its server's list, with what the server's own pages add, or None if it has none.

    A page that fails adds nothing. `store/weights.py` compares two entries.
    """
    is_ollama = target.traits.route == "ollama_chat"
    if not is_ollama and not (target.traits.lists_models and is_self_hosted(target)):
        return None
    server, headers = DirectTransport(endpoint(target) or _OLLAMA), standing_headers(target, credentials)
    root = server.base.removesuffix("/api/chat").removesuffix("/v1")

    async def page(path: str) -> Body:
        with suppress(ClientError, OSError, TooLong, ValueError):
            async with asyncio.timeout(_SECONDS_A_PAGE):
                return await server.request(path, next(iter(credentials.keys), None), headers, Body())
        return Body()

    try:
        listed = (await page(f"{root}/v1/models" if is_ollama else f"{server.base}/models")).objects("data")
        named = [one for one in listed if one.get("id") in (target.name, f"{target.name}:latest")]
        if not named and len(listed) != 1:  # a server with one model may answer to any name
            return None
        entry = {field: value for field, value in (named or listed)[0].items() if field not in _CHANGING}
        pages = _PAGES.get(str(entry.get("owned_by")), _ALL_PAGES)
        for read, body in zip(pages.values(), await asyncio.gather(*(page(root + one) for one in pages)), strict=True):
            entry |= {field: value for field, value in read(body, str(entry.get("id"))).items() if value}
    finally:
        await server.close()
    text = to_json(entry).decode()
    with suppress(ValueError):
        return from_json(credentials.redact(text), Entry) if len(text) < _LONGEST else None
    return None


def context_length(entry: Entry | None) -> int | None:
    """Returns how many tokens a prompt and its reply may have together, if the server says."""
    return Body(entry).count("max_model_len", "meta.n_ctx") or None
