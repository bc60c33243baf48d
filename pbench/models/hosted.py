"""The transport for hosted providers, which is litellm. It knows their formats, their sign-ins and their prices."""

import gc
import logging
import os
import warnings
from collections.abc import AsyncIterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from pbench.environment import CA_VARIABLES
from pbench.models import catalog
from pbench.models.billing import served_tier
from pbench.models.body import Body, TooLong
from pbench.models.credentials import Credentials, signs_in, split_login
from pbench.models.request import WireRequest, sendable_copy, standing_headers
from pbench.models.target import Target, endpoint, is_self_hosted

_BEFORE_IMPORT = {
    # Left alone, it downloads tables and tokenizers, and reads .env in its own way.
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",
    # The pacer alone decides how many requests are in flight. 0 would mean 100.
    "AIOHTTP_CONNECTOR_LIMIT": "65536",
    "AIOHTTP_CONNECTOR_LIMIT_PER_HOST": "65536",
    "AIOHTTP_SO_KEEPALIVE": "true",  # after 60 s, since NAT gateways drop a silent connection
    # It tidies up after 100 calls at a time, and under load the rest would queue, each holding its whole request.
    "LOGGING_WORKER_CONCURRENCY": "65536",
}

_body_being_read: ContextVar[Body | None] = ContextVar("body_being_read", default=None)


class HostedTransport:
    """Calls one model through litellm."""

    def __init__(self, target: Target, credentials: Credentials) -> None:
        self._litellm, self._target = load_litellm(), target
        self._standing: dict[str, Any] = {
            "api_base": split_login(endpoint(target))[0],
            "timeout": target.timeout + 1,  # it is for each read, so the real deadline is ours
            "max_retries": 0,
        }
        if target.provider == "openai" and is_self_hosted(target) and not catalog.entry_for("openai", target.name):
            self._standing["allowed_openai_params"] = ["reasoning_effort"]  # only the server knows what it takes
        # Given no key, litellm would send one that was kept back, or to some providers OpenAI's.
        is_keyless = not any(map(os.getenv, target.traits.key_variables))
        has_login = is_keyless and "authorization" in map(str.lower, standing_headers(target, credentials))
        if not (credentials.keys or signs_in(target)) and (target.traits.needs_placeholder_key or not has_login):
            self._standing["api_key"] = "none"
        if not credentials.keys and target.provider == "azure":
            self._standing["azure_ad_token"] = os.environ.get("AZURE_AD_TOKEN")  # litellm misses it for chat

    async def send(self, wire: WireRequest, key: str | None, body: Body) -> Body:
        """Reads the response into `body` as it comes, and returns it in the Chat Completions form."""
        arguments = self._standing | wire.arguments | {"model": f"{self._target.traits.route}/{self._target.name}"}
        arguments |= {"extra_headers": wire.headers or None} | ({"api_key": key} if key else {})
        arguments = sendable_copy({name: value for name, value in arguments.items() if value is not None})
        token = _body_being_read.set(body)
        try:
            response = await self._litellm.acompletion(**arguments)
        except Exception:
            self._price_unread(body)
            if body.status == 200 and "choices" in body.fields:  # such as a stream, which litellm did not expect
                return body
            raise
        finally:
            _body_being_read.reset(token)
        body.listed_usd = response._hidden_params.get("response_cost")
        return Body(response.model_dump())

    async def close(self) -> None:
        await self._litellm.close_litellm_async_clients()
        self._litellm.in_memory_llm_clients_cache.flush_cache()  # they belong to this event loop

    def _price_unread(self, body: Body) -> None:
        if usage := body.usage():
            with suppress(Exception):  # it raises a bare one for a model that its table lacks
                costs = self._litellm.cost_per_token(
                    model=body.served_model() or self._target.name,
                    custom_llm_provider=self._target.traits.route,
                    service_tier=served_tier(body) or self._target.tier,
                    usage_object=self._litellm.Usage(
                        prompt_tokens=usage.input_tokens,
                        completion_tokens=usage.output_tokens,
                        reasoning_tokens=usage.reasoning_tokens,
                        cache_read_input_tokens=usage.cached_tokens,
                        cache_creation_input_tokens=usage.cache_write_tokens,
                    ),
                )
                body.listed_usd = sum(costs)


@cache
def _imported() -> Any:
    os.environ.update(_BEFORE_IMPORT)
    # Modules live as long as the process, and looking through them for garbage slows the import and every call.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        import litellm

        gc.freeze()
    finally:
        if was_collecting:
            gc.enable()
    _record_bodies()
    litellm.suppress_debug_info = True
    litellm.drop_params = litellm.modify_params = False  # the environment can turn these on
    for name in ("LiteLLM", "LiteLLM Router", "LiteLLM Proxy"):
        logging.getLogger(name).disabled = True  # its lines may quote a key
    return litellm


def load_litellm() -> Any:
    litellm = _imported()
    warnings.filterwarnings("ignore", category=UserWarning, module="pydantic")  # about litellm's own types
    warnings.filterwarnings("ignore", r"coroutine '\w+\.a(sync_)?\w+' was never awaited")  # its call was cut short
    litellm.ssl_verify = next(filter(None, map(os.environ.get, CA_VARIABLES)), True)
    return litellm


def _record_bodies() -> None:
    """Wraps the method through which all of litellm's routes read, since their clients offer no hook."""
    import httpx

    original = httpx.Response.aiter_bytes

    async def recorded(response: httpx.Response, chunk_size: int | None = None) -> AsyncIterator[bytes]:
        if body := _body_being_read.get():
            body.status, body.headers, body.data = response.status_code, response.headers, bytearray()
        try:
            async for chunk in original(response, chunk_size):
                if body:
                    body.add(chunk)
                yield chunk
        except TooLong:
            await response.aclose()
            raise

    httpx.Response.aiter_bytes = recorded  # type: ignore[method-assign, assignment]
