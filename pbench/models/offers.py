"""Lists the models that a user can run now: those whose key is present, and those on a server of their own."""

import asyncio
import os
import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from urllib.parse import urlsplit

import httpx

from pbench.models import catalog
from pbench.models.prices import find_price
from pbench.models.providers import maker_of
from pbench.models.served import retirement, without_snapshot
from pbench.models.target import Target

# Where Ollama, vLLM, llama.cpp, LM Studio and SGLang listen unless told otherwise.
_USUAL_SERVERS = " ".join(f"http://localhost:{port}" for port in (11434, 8000, 8080, 1234, 30000))
_SERVER_VARIABLES = ("PBENCH_API_BASE", "OLLAMA_API_BASE", "HOSTED_VLLM_API_BASE", "LM_STUDIO_API_BASE")
_SECONDS_TO_ANSWER = 2
_MOST_LISTED = 1000  # models of one server


@dataclass(frozen=True)
class Offer:
    name: str  # as it is typed to choose it
    about: str
    settings: dict[str, str]  # those of `pbench run` that select it
    is_ready: bool = True  # nothing is missing to call it
    is_retired: bool = False


SIMULATED_OFFER = Offer("simulated", "free, and not a real model", {"model_name": "simulated"})


def hosted_offers() -> list[Offer]:
    """Returns every chat model of litellm's table that calls tools, with the ready and newest ones first."""
    offers = []
    for name, target in _tool_calling_models().items():
        variables = target.traits.key_variables
        key = next((variable for variable in variables if os.environ.get(variable, "").strip()), None)
        price, is_retired = find_price(target), retirement(target) is not None
        about = [
            "retired" if is_retired else "",
            f"${price.input:g} in, ${price.output:g} out" if price else "",
            f"needs {variables[0]}" if variables and not key else "",
        ]
        offers.append(Offer(name, " · ".join(filter(None, about)), {"model_name": name}, bool(key), is_retired))
    return sorted(offers, key=_rank)


async def local_offers(*also: str) -> list[Offer]:
    """Asks the usual local addresses, those in the environment and `also` for their models. No key is sent."""
    usual = os.environ.get("PBENCH_LOCAL_SERVERS", _USUAL_SERVERS).replace(",", " ").split()
    addresses = [*also, *filter(None, map(os.environ.get, _SERVER_VARIABLES)), *usual]
    async with httpx.AsyncClient(trust_env=False) as client:
        found = await asyncio.gather(*(_served_at(client, address) for address in dict.fromkeys(map(_root, addresses))))
    named: dict[str, Offer] = {}
    for offer in chain.from_iterable(found):  # two servers may have one name
        name = f"{offer.name}@{_host(offer.settings['api_base'])}" if offer.name in named else offer.name
        named[name] = replace(offer, name=name)
    return list(named.values())


async def _served_at(client: httpx.AsyncClient, root: str) -> list[Offer]:
    try:
        async with asyncio.timeout(_SECONDS_TO_ANSWER):
            listed = (await client.get(f"{root}/v1/models")).json()["data"][:_MOST_LISTED]
        # Ollama has a route of its own, and gives itself away by this owner.
        is_ollama = any(model.get("owned_by") == "library" for model in listed)
        where = {"model_provider": "ollama", "api_base": root} if is_ollama else {"api_base": f"{root}/v1"}
        names = [model["id"].removesuffix(":latest") for model in listed]
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, LookupError, TypeError, AttributeError):
        return []  # most of these addresses have no server, or another program's
    return [Offer(name, f"on {_host(root)}", {"model_name": name, **where}) for name in names]


def _root(address: str) -> str:
    return address.strip().rstrip("/").removesuffix("/v1")


def _host(address: str) -> str:
    return urlsplit(address).netloc.rpartition("@")[2]


@cache
def _tool_calling_models() -> dict[str, Target]:
    """Returns the models by the name that --model-name takes."""
    models = {}
    for listed, entry in catalog.all_listed().items():
        if entry.get("mode") in ("chat", "responses") and entry.get("supports_function_calling"):
            provider = catalog.provider_of(entry)
            name = listed.removeprefix(f"{provider}/")
            models[name if maker_of(name) == provider else f"{provider}/{name}"] = Target(provider=provider, name=name)
    return models


def _rank(offer: Offer) -> tuple[object, ...]:
    """Puts a maker's own models before those of hosts, and a family's highest version and plainest name first."""
    name = offer.name
    stem = without_snapshot(name)
    version = re.search(r"\d+([.-]\d\b)?", stem.rpartition("/")[2])
    number = float(version[0].replace("-", ".")) if version else 0
    return not offer.is_ready, offer.is_retired, maker_of(name) is None, stem != name, -number, name
