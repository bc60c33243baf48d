"""Holds what is particular to each provider. One that is not listed here gets the defaults, which suit most."""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

# A change to what is sent, which is made after a refusal that calls for it.
Adjustment = (
    Literal[
        "short_tool_names",
        "short_argument_names",
        "wrap_arguments",  # those of an earlier call that are not a JSON object
        "join_assistant_turns",
        "join_user_turns",
        "fill_after_tool",  # with an assistant's message, where a user's would follow
        "return_reasoning",  # as `reasoning_content`
        "drop_bound_thinking",  # Claude is asked to drop the blocks that no longer fit
        "omit_thinking",  # no signed or encrypted reasoning is sent back
        "omit_temperature",
        "omit_tool_choice",
        "omit_cache_key",
        "force_tools",  # though litellm's table says that the model takes none
        "stream",
    ]
    | int  # the most tokens to ask for in a reply, where the user set no limit
)


@dataclass(frozen=True, kw_only=True)
class Provider:
    route: str = ""  # litellm's name for it; by default the user's
    key_variables: tuple[str, ...] = ()  # the usual one first; by default NAME_API_KEY
    endpoint_variables: tuple[str, ...] = ()  # by default NAME_API_BASE
    other_variables: tuple[str, ...] = ()  # what litellm and a cloud's own library read
    bare_names: str = ""  # a pattern for the models that go here when no provider is named
    own_host: str = ""  # a pattern; any other address is a server or gateway of the user's
    takes_key: bool = True
    needs_key: bool = True
    needs_placeholder_key: bool = False  # its client insists on a key, even for a server that wants none
    needs_address: bool = False
    signs_in: bool = False  # without a key, its own library finds credentials
    lists_models: bool = False  # at /v1/models
    has_own_format: bool = False  # and not OpenAI's Chat Completions
    serves_claude: bool = False  # in Anthropic's format or Bedrock's, so with thinking blocks and cache points
    names_deployments: bool = False  # a model's name is the user's choice, and need not say what it is
    states_bill: bool = False  # in every response, so that a budget needs no price
    is_router: bool = False  # it passes requests on to a model's maker, with their tier and cache points
    takes_cache_key: bool = False  # `prompt_cache_key`, by which it sends an episode's requests to one cache
    reasoning_fixes_temperature: bool = False  # for its reasoning models, litellm drops the temperature in silence
    adjustments: tuple[Adjustment, ...] = ()  # those that it is known to need


_AZURE = Provider(
    other_variables=(
        *("AZURE_API_VERSION", "AZURE_AD_TOKEN", "AZURE_OPENAI_AD_TOKEN", "AZURE_TENANT_ID", "AZURE_CLIENT_ID"),
        *("AZURE_CLIENT_SECRET", "AZURE_AUTHORITY_HOST", "AZURE_SCOPE", "AZURE_FEDERATED_TOKEN_FILE"),
    ),
    needs_address=True,
    names_deployments=True,
)
_AWS_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_REGION_NAME"),
    *("AWS_DEFAULT_REGION", "AWS_PROFILE", "AWS_ROLE_ARN", "AWS_ROLE_SESSION_NAME", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_CA_BUNDLE", "AWS_EC2_METADATA_DISABLED"),
)
# litellm's own `ollama` route uses /api/generate, which has no tools.
_OLLAMA = Provider(
    route="ollama_chat",
    has_own_format=True,
    key_variables=("OLLAMA_API_KEY",),
    endpoint_variables=("OLLAMA_API_BASE",),
    needs_key=False,
)

PROVIDERS = {
    "anthropic": Provider(
        has_own_format=True,
        endpoint_variables=("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
        bare_names=r"claude-[^/@]+",
        own_host=r"api\.anthropic\.com",
        needs_placeholder_key=True,
        serves_claude=True,
    ),
    "azure": replace(
        _AZURE,
        key_variables=("AZURE_API_KEY", "AZURE_OPENAI_API_KEY"),
        endpoint_variables=("AZURE_API_BASE", "AZURE_OPENAI_ENDPOINT"),
        own_host=r"openai\.azure\.com",
        takes_cache_key=True,
    ),
    "azure_ai": replace(_AZURE, serves_claude=True),
    "bedrock": Provider(
        has_own_format=True,
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        endpoint_variables=("AWS_BEDROCK_RUNTIME_ENDPOINT",),
        other_variables=_AWS_VARIABLES,
        signs_in=True,
        serves_claude=True,
    ),
    "cohere_chat": Provider(has_own_format=True, key_variables=("COHERE_API_KEY",)),
    "deepseek": Provider(adjustments=("return_reasoning",)),
    "fireworks_ai": Provider(
        key_variables=("FIREWORKS_AI_API_KEY", "FIREWORKS_API_KEY"), needs_placeholder_key=True, takes_cache_key=True
    ),
    "gemini": Provider(
        has_own_format=True,
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        bare_names=r"gemini-[^/]+",  # litellm would take these for Vertex AI, and search for Google Cloud credentials
        own_host=r"generativelanguage\.googleapis\.com",
        needs_placeholder_key=True,
    ),
    "hosted_vllm": Provider(needs_key=False, needs_address=True, lists_models=True),
    "huggingface": Provider(key_variables=("HF_TOKEN", "HUGGINGFACE_API_KEY")),
    "litellm_proxy": Provider(is_router=True, needs_placeholder_key=True, needs_address=True, lists_models=True),
    "llamafile": Provider(needs_key=False, lists_models=True),
    "lm_studio": Provider(needs_key=False, lists_models=True),
    "meta_llama": Provider(key_variables=("LLAMA_API_KEY",)),
    "mistral": Provider(takes_cache_key=True, adjustments=("fill_after_tool",)),
    "moonshot": Provider(reasoning_fixes_temperature=True, adjustments=("return_reasoning",)),
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
    "openai": Provider(
        endpoint_variables=("OPENAI_BASE_URL", "OPENAI_API_BASE"),
        other_variables=("OPENAI_ORGANIZATION", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"),
        bare_names=r"(gpt-(?!oss)|chatgpt-|ft:|o\d+(-|$))[^/]*",
        own_host=r"api\.openai\.com",
        needs_placeholder_key=True,
        lists_models=True,
        takes_cache_key=True,
    ),
    "openai_like": Provider(needs_address=True, lists_models=True),
    "openrouter": Provider(states_bill=True, is_router=True),
    "perplexity": Provider(key_variables=("PERPLEXITYAI_API_KEY", "PERPLEXITY_API_KEY")),
    "sagemaker": Provider(has_own_format=True, other_variables=_AWS_VARIABLES, takes_key=False, signs_in=True),
    "together_ai": Provider(key_variables=("TOGETHER_API_KEY", "TOGETHERAI_API_KEY", "TOGETHER_AI_API_KEY")),
    "vertex_ai": Provider(
        has_own_format=True,
        endpoint_variables=("VERTEXAI_API_BASE",),
        other_variables=(
            *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_PROJECT"),
            *("VERTEXAI_CREDENTIALS", "VERTEXAI_PROJECT", "VERTEXAI_LOCATION"),
        ),
        takes_key=False,
        signs_in=True,
        serves_claude=True,
    ),
}


@cache
def provider_named(name: str) -> Provider:
    """Returns the provider's entry, with the defaults that follow from its name filled in."""
    listed, stem = PROVIDERS.get(name, Provider()), name.upper().replace("-", "_")
    return replace(
        listed,
        route=listed.route or name,
        key_variables=(listed.key_variables or (f"{stem}_API_KEY",)) if listed.takes_key else (),
        endpoint_variables=listed.endpoint_variables or (f"{stem}_API_BASE",),
    )


def maker_of(model: str) -> str | None:
    """Returns the provider that a bare name such as `gemini-3.8-flash` belongs to, if its form tells."""
    return next(
        (name for name, one in PROVIDERS.items() if one.bare_names and re.fullmatch(one.bare_names, model)), None
    )


def is_own_host(host: str) -> bool:
    """Returns whether the host is that of a hosted provider."""
    return any(re.fullmatch(rf"(.+\.)?{one.own_host}", host) for one in PROVIDERS.values() if one.own_host)
