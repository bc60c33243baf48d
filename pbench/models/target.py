"""Which model is called, where, and with what settings."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from pbench.errors import Refusal
from pbench.models import catalog

POOL_VARIABLES = ("API_KEYS", "RATE_LIMIT", "RATE_PM")
PROXY_VARIABLES = (
    *("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("https_proxy", "http_proxy", "all_proxy", "no_proxy"),
)
CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
KEYLESS_PROVIDERS = frozenset({"hosted_vllm", "llamafile", "lm_studio", "ollama", "ollama_chat", "sagemaker"})

_AZURE = (
    *("AZURE_API_VERSION", "AZURE_AD_TOKEN", "AZURE_OPENAI_AD_TOKEN", "AZURE_TENANT_ID", "AZURE_CLIENT_ID"),
    *("AZURE_CLIENT_SECRET", "AZURE_AUTHORITY_HOST", "AZURE_SCOPE", "AZURE_FEDERATED_TOKEN_FILE"),
)
_AWS = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_REGION_NAME"),
    *("AWS_DEFAULT_REGION", "AWS_PROFILE", "AWS_ROLE_ARN", "AWS_ROLE_SESSION_NAME", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_CA_BUNDLE", "AWS_EC2_METADATA_DISABLED"),
)
# What litellm and the clouds' own libraries read, beside a key.
CLOUD_VARIABLES: dict[str, tuple[str, ...]] = {
    "openai": ("OPENAI_ORGANIZATION", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"),
    "azure": _AZURE,
    "azure_ai": _AZURE,
    "bedrock": _AWS,
    "sagemaker": _AWS,
    "vertex_ai": (
        *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_PROJECT"),
        *("VERTEXAI_CREDENTIALS", "VERTEXAI_PROJECT", "VERTEXAI_LOCATION"),
    ),
}

# Their value is a file's path. VERTEXAI_CREDENTIALS may hold the JSON itself instead.
FILE_VARIABLES = frozenset(
    {
        *CA_VARIABLES,
        *("AWS_CA_BUNDLE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
        *("AZURE_FEDERATED_TOKEN_FILE", "GOOGLE_APPLICATION_CREDENTIALS", "VERTEXAI_CREDENTIALS"),
    }
)

_KEY_VARIABLES = {
    "azure": ("AZURE_API_KEY", "AZURE_OPENAI_API_KEY"),
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK",),
    "cohere_chat": ("COHERE_API_KEY",),
    "fireworks_ai": ("FIREWORKS_AI_API_KEY", "FIREWORKS_API_KEY"),
    "gemini": ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "huggingface": ("HF_TOKEN", "HUGGINGFACE_API_KEY"),
    "meta_llama": ("LLAMA_API_KEY",),
    "ollama_chat": ("OLLAMA_API_KEY",),
    "perplexity": ("PERPLEXITYAI_API_KEY", "PERPLEXITY_API_KEY"),
    "together_ai": ("TOGETHER_API_KEY", "TOGETHERAI_API_KEY", "TOGETHER_AI_API_KEY"),
    "vertex_ai": (),
}


def key_variables(provider: str) -> tuple[str, ...]:
    """Where the provider's key may be, the usual place first."""
    return _KEY_VARIABLES.get(provider, (f"{provider.upper().replace('-', '_')}_API_KEY",))


class Target(Struct, frozen=True, kw_only=True):
    provider: str
    name: str
    api_base: str | None = None
    temperature: float = 1
    reasoning_effort: str | None = None
    max_tokens: int | None = None
    model_args: dict[str, Any] = {}
    timeout: float = 600


# litellm would take a bare Gemini name for Vertex AI, and search for Google Cloud credentials.
_FAMILIES = {
    "gemini": re.compile(r"gemini-[^/]+"),
    "anthropic": re.compile(r"claude-[^/@]+"),
    "openai": re.compile(r"(gpt-(?!oss)|chatgpt-|ft:|o\d+(-|$))[^/]*"),
}
# litellm serves these, but they have no models in its table.
_UNLISTED_PROVIDERS = frozenset(
    {"hosted_vllm", "huggingface", "litellm_proxy", "llamafile", "lm_studio", "ollama_chat", "openai_like"}
)
_ENDPOINT_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
    "azure": ("AZURE_API_BASE", "AZURE_OPENAI_ENDPOINT"),
    "bedrock": ("AWS_BEDROCK_RUNTIME_ENDPOINT",),
    "ollama_chat": ("OLLAMA_API_BASE",),
    "vertex_ai": ("VERTEXAI_API_BASE",),
}
_PROVIDERS_OWN_HOST = re.compile(
    r"(.+\.)?(api\.openai\.com|api\.anthropic\.com|generativelanguage\.googleapis\.com|openai\.azure\.com)"
)


def resolve_model(name: str, provider: str | None, api_base: str | None) -> tuple[str, str]:
    """The provider, and the name that it is sent."""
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
    if slash and (prefix in _FAMILIES or prefix in _UNLISTED_PROVIDERS or prefix in catalog.providers()):
        return prefix, rest
    for provider, pattern in _FAMILIES.items():
        if pattern.fullmatch(name):
            return provider, name
    if (entry := catalog.listed(name)) and (provider := catalog.provider_of(entry)):
        return provider, name
    raise Refusal(
        f"Cannot tell who serves the model {name!r}. Name the provider with --model-provider, "
        "or give your own server's address with --api-base."
    )


def endpoint_variables(provider: str) -> tuple[str, ...]:
    return _ENDPOINT_VARIABLES.get(provider, (f"{provider.upper()}_API_BASE",))


def endpoint_setting(target: Target) -> str:
    """The flag or variable that the address comes from."""
    variables = () if target.api_base else endpoint_variables(target.provider)
    return next((name for name in variables if os.environ.get(name, "").strip()), "--api-base")


def endpoint(target: Target) -> str | None:
    """The address in effect, which may hold secrets. None leaves it to litellm."""
    setting = endpoint_setting(target)
    address = (target.api_base or os.environ.get(setting, "")).strip()
    if address:
        _check_address(address, setting)
    return address or None


def public_endpoint(target: Target) -> str | None:
    """The address in effect, fit to be recorded."""
    if (address := endpoint(target)) is None:
        return None
    parts = urlsplit(address)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def is_self_hosted(target: Target) -> bool:
    """Whether requests go to a server or gateway of the user's, which may need no key."""
    if (address := endpoint(target)) is None:
        return False
    return not _PROVIDERS_OWN_HOST.fullmatch(urlsplit(address).hostname or "")


def _check_address(address: str, setting: str) -> None:
    try:
        parts = urlsplit(address.strip())
        sound = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        sound = False
    if not sound:  # the address may hold a password, so it is not repeated
        raise Refusal(f"{setting} must be an http:// or https:// address, such as http://localhost:8000/v1.")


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


def check_model_args(args: Mapping[str, Any]) -> None:
    """Refuse an argument that would change the protocol, contradict the record or put a secret in it."""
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
