"""Tells from a key's form who made it, and so where it may go."""

import re
from urllib.parse import urlsplit

from pbench.models import catalog
from pbench.models.providers import maker_of
from pbench.models.target import Target, endpoint, is_self_hosted

# Each maker, with how its keys start and with its hosts. A bare `sk-` names nobody, since many use it.
_MAKERS = {
    "openai": (("sk-proj-", "sk-svcacct-"), r"([\w-]+\.)?api\.openai\.com"),
    "anthropic": (("sk-ant-",), r"api\.anthropic\.com"),
    "openrouter": (("sk-or-",), r"([\w-]+\.)?openrouter\.ai"),
    "gemini": (("AIza",), r"(generativelanguage|([\w-]+-)?aiplatform)\.googleapis\.com"),
}


def maker_of_key(key: str) -> str | None:
    return next((maker for maker, (starts, _) in _MAKERS.items() if key.startswith(starts)), None)


def maker_at(address: str) -> str | None:
    """Returns the maker of keys whose own address this is."""
    host = urlsplit(address).hostname or ""
    return next((maker for maker, (_, hosts) in _MAKERS.items() if re.fullmatch(hosts, host)), None)


def may_go_to(key: str, target: Target) -> bool:
    """Says whether the key names no maker, or would go to its maker's address, or to a gateway with its models."""
    if (maker := maker_of_key(key)) is None:
        return True
    if (address := endpoint(target)) is None:
        return maker == target.provider
    if maker_at(address) or not is_self_hosted(target):
        return maker == maker_at(address)
    if target.provider != maker and not target.traits.lists_models:  # another hosted provider, by a gateway
        return False
    if maker == "openrouter":  # it serves everyone's models
        return target.provider == maker
    name = target.name.removeprefix(f"{maker}/").removeprefix("responses/")
    return maker_of(name) == maker or catalog.entry_for(maker, name) is not None
