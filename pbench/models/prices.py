"""Works out what a model costs. An unknown price is None, never zero."""

import math
from functools import cache, partial
from typing import get_args

from msgspec import Struct

from pbench.errors import Refusal
from pbench.models import catalog
from pbench.models.served import is_alias, is_same_model, listing, unprefixed, without_snapshot
from pbench.models.target import Target, Tier
from pbench.protocol.types import Reply, Usage

_MILLION = 1_000_000
_SHORTEST_CACHED = 1024  # tokens, unless the table says otherwise


class Price(Struct, frozen=True, omit_defaults=True):
    """Dollars per million tokens."""

    input: float
    cached: float
    output: float
    cache_write: float

    def cost(self, usage: Usage) -> float:
        fresh = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        return (
            fresh * self.input
            + usage.cached_tokens * self.cached
            + usage.cache_write_tokens * self.cache_write
            + usage.output_tokens * self.output
        ) / _MILLION


class Pricing:
    """Prices the replies of one model: by the provider's stated bill, else by --price, else as litellm does."""

    def __init__(self, target: Target, given: Price | None = None) -> None:
        self.target, self._given = target, given
        self.expected = given or find_price(target)  # before any reply
        self._price_as_served = cache(partial(find_price, target))
        # A server of the user's may cache and report no hits.
        entry = listing(target)
        self._shortest_cached = entry.get("prompt_cache_min_tokens", _SHORTEST_CACHED) if entry else math.inf

    @property
    def is_free(self) -> bool:
        return self.expected is not None and not (self.expected.input or self.expected.output)

    def cost(self, reply: Reply) -> float | None:
        if reply.billed_usd is not None or not reply.usage:
            return reply.billed_usd
        if self._given:
            return self._given.cost(reply.usage)
        price = self._price_as_served(reply.served_model, reply.tier)
        # With no price for the model that served, litellm would take that of the one that was asked for.
        return None if price is None else reply.listed_usd or price.cost(reply.usage)

    def is_cacheable(self, tokens: int) -> bool:
        """Returns whether a prompt of that length would be cheaper the second time."""
        return bool(self.expected and self.expected.cached < self.expected.input and tokens >= self._shortest_cached)


def parse_price(text: str) -> Price:
    try:
        rates = [float(part) for part in text.split(",")]
    except ValueError:
        rates = []
    if len(rates) not in (3, 4) or not all(0 <= rate < math.inf for rate in rates):
        raise Refusal(
            f"--price takes IN,CACHED,OUT[,WRITE] in dollars per million tokens, as in 2,0.5,8; not {text!r}."
        )
    return Price(rates[0], rates[1], rates[2], rates[3] if len(rates) == 4 else rates[0])


def find_price(target: Target, served: str | None = None, tier: str | None = None) -> Price | None:
    """Returns the price in litellm's table, of the model and the tier that served if a reply has named them."""
    names = [target.name]
    if served and not is_same_model(target.name, served):
        served = unprefixed(target.provider, served)
        names = [served, without_snapshot(served), *filter(is_alias, names)]
    entries = filter(None, (catalog.entry_for(target.provider, name) for name in names))
    return next(filter(None, (_price_in(entry, tier or target.tier) for entry in entries)), None)


def has_tier(target: Target, tier: str) -> bool | None:
    """Returns whether the model is served at that tier, or None if the table lacks it and only its provider knows."""
    if tier == "standard":
        return True
    entry = listing(target)
    if not entry and "claude" not in target.name:
        return None
    return f"input_cost_per_token_{tier}" in entry


def check_tier(target: Target) -> None:
    """Refuses a tier that the model lacks."""
    if target.tier != "standard" and "service_tier" in {*target.model_args, *target.model_args.get("extra_body", ())}:
        raise Refusal("--tier and --model-arg service_tier both name a tier. Leave out the --model-arg.")
    if has_tier(target, target.tier) is False:
        offered = " and ".join(tier for tier in get_args(Tier) if has_tier(target, tier))
        raise Refusal(f"{target.name} has no {target.tier} tier at {target.provider}, only {offered}. Change --tier.")


def _price_in(entry: catalog.ModelEntry, tier: str) -> Price | None:
    """Returns the rates for a short prompt: the tier's where the entry has them, and else the plain ones."""
    suffix = f"_{tier}" if f"input_cost_per_token_{tier}" in entry else ""
    rates = entry if suffix else entry | (entry.get("tiered_pricing") or [{}])[0]

    def rate(name: str, otherwise: float = 0) -> float:
        found = (rates[one] for one in (name + suffix, name) if rates.get(one) is not None)
        return next((round(float(per_token) * _MILLION, 9) for per_token in found), otherwise)

    fresh, output = rate("input_cost_per_token"), rate("output_cost_per_token")
    if not fresh and not output:  # the table also writes 0 for models that are paid for in some other way
        return None
    return Price(
        fresh, rate("cache_read_input_token_cost", fresh), output, rate("cache_creation_input_token_cost", fresh)
    )
