"""Says which model is called, where, and with what settings."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from pbench.errors import Refusal
from pbench.models import catalog
from pbench.models.providers import PROVIDERS, Provider, is_own_host, maker_of, provider_named

_PROTOCOLS_OWN = re.compile(
    r"messages|input|contents|system|system_?instruction|instructions|prompt|tools|tool_?(choice|config)|functions"
    r"|function_call|n|candidate_?count|stream|stream_options|response_format|web_search_options"
    r"|mock_.*|(additional_)?drop_params|modify_params|cache|caching|.*fallback.*|model_list|(num|max)_retries"
    r"|.*callbacks?|logger_fn|client",
    re.IGNORECASE,
)
_SECRET = re.compile(
    r"(.*[_-])?(api[_-]?key|headers|token|secret|password|credentials|authorization)|.*(access|secret)_key.*",
    re.IGNORECASE,
)
_NOT_SECRET = re.compile(r".*(eos|bos|pad|stop)_token")
_FLAGS = {
    "model": "--model-name",
    "custom_llm_provider": "--model-provider",
    "api_base": "--api-base",
    "base_url": "--api-base",
    "temperature": "--temperature",
    "reasoning_effort": "--reasoning-effort",
    "max_tokens": "--max-tokens",
    "timeout": "--timeout",
}

Tier = Literal["standard", "flex", "priority"]


def default_timeout(tier: Tier) -> float:
    """Returns the seconds that a request may take. Under flex it may wait in the provider's queue for 15 minutes."""
    return 900.0 if tier == "flex" else 600.0


class Target(Struct, frozen=True, kw_only=True):
    provider: str
    name: str
    api_base: str | None = None
    temperature: float = 1
    reasoning_effort: str | None = None
    max_tokens: int | None = None
    model_args: dict[str, Any] = {}
    tier: Tier = "standard"
    timeout: float = default_timeout("standard")

    @property
    def traits(self) -> Provider:
        """Returns what is particular to its provider."""
        return provider_named(self.provider)

    @property
    def is_claude(self) -> bool:
        """Says whether it is Claude in Anthropic's format or Bedrock's, and so has thinking blocks and cache points."""
        return self.traits.serves_claude and "claude" in self.name


def resolve_model(name: str, provider: str | None, api_base: str | None) -> tuple[str, str]:
    """Returns the provider, and the name by which it knows the model."""
    if api_base:
        _check_address(api_base, "--api-base")
    if provider:
        provider = provider.strip().lower()
        name = name.removeprefix(f"{provider}/") if provider != "openai" or not api_base else name
    elif api_base:
        provider = "openai"
    else:
        provider, name = _infer_provider(name)
    if not name.strip():
        raise Refusal("The model's name is empty. Give one with --model-name.")
    return provider, name


def _infer_provider(name: str) -> tuple[str, str]:
    prefix, slash, rest = name.partition("/")
    if slash and (prefix in PROVIDERS or prefix in catalog.providers()):
        return prefix, rest
    if provider := maker_of(name):
        return provider, name
    if (entry := catalog.listed(name)) and (provider := catalog.provider_of(entry)):
        return provider, name
    raise Refusal(
        f"Cannot tell who serves the model {name!r}. Name the provider with --model-provider, "
        "or give your own server's address with --api-base."
    )


def endpoint_setting(target: Target) -> str:
    """Returns the flag or variable that the address comes from."""
    variables = () if target.api_base else target.traits.endpoint_variables
    return next((name for name in variables if os.environ.get(name, "").strip()), "--api-base")


def endpoint(target: Target) -> str | None:
    """Returns the address in effect, which may hold secrets, or None if litellm is to choose it."""
    setting = endpoint_setting(target)
    address = (target.api_base or os.environ.get(setting, "")).strip()
    if address:
        _check_address(address, setting)
    return address or None


def public_endpoint(target: Target) -> str | None:
    """Returns the address in effect without its login and query, so that it can be recorded."""
    if (address := endpoint(target)) is None:
        return None
    parts = urlsplit(address)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def is_self_hosted(target: Target) -> bool:
    """Returns whether requests go to a server or gateway of the user's, which may need no key."""
    if (address := endpoint(target)) is None:
        return False
    return not is_own_host(urlsplit(address).hostname or "")


def _check_address(address: str, setting: str) -> None:
    try:
        parts = urlsplit(address.strip())
        sound = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        sound = False
    if not sound:  # the address may hold a password, so it is not repeated
        raise Refusal(f"{setting} must be an http:// or https:// address, such as http://localhost:8000/v1.")


def check_model_args(args: Mapping[str, Any]) -> None:
    """Refuses an argument that would change the protocol, contradict the record or put a secret in it."""
    body = args.get("extra_body", {})
    if not isinstance(body, Mapping):
        raise Refusal("--model-arg extra_body must be a JSON object.")
    for name in (*args, *body):
        if name in _FLAGS:
            raise Refusal(f"--model-arg cannot set {name}. Use {_FLAGS[name]}.")
        if _PROTOCOLS_OWN.fullmatch(name):
            raise Refusal(f"--model-arg cannot set {name}: it would change the protocol, and so what the score means.")
    for name in _names_within(args):
        if _SECRET.fullmatch(name) and not _NOT_SECRET.fullmatch(name):
            raise Refusal(
                f"--model-arg cannot set {name}: model arguments are recorded, and it may hold a secret. "
                "Use the provider's environment variable, or --header NAME=ENV_VAR."
            )


def _names_within(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield name
            yield from _names_within(inner)
