"""Works out what a model costs. An unknown price is None, never zero."""

import math
import re

from msgspec import Struct, structs

from pbench.errors import Refusal
from pbench.models import catalog
from pbench.models.served import is_alias, is_same_model, unprefixed
from pbench.models.served import retirement as retirement
from pbench.models.target import Target
from pbench.protocol.types import Usage

_MILLION = 1_000_000
_LONG_PROMPT_RATE = re.compile(r"input_cost_per_token(_above_(\d+)k_tokens)")


class Price(Struct, frozen=True, omit_defaults=True):
    """Dollars per million tokens."""

    input: float
    cached: float
    output: float
    cache_write: float
    tiers: tuple[tuple[int, "Price"], ...] = ()  # the price of a call with more input tokens than this; ascending

    def cost(self, usage: Usage) -> float:
        """Returns the dollars for one call. A sum of calls would pass for one long prompt: see `flat`."""
        price = next((tier for above, tier in reversed(self.tiers) if usage.input_tokens > above), self)
        fresh = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        return (
            fresh * price.input
            + usage.cached_tokens * price.cached
            + usage.cache_write_tokens * price.cache_write
            + usage.output_tokens * price.output
        ) / _MILLION

    @property
    def flat(self) -> "Price":
        """The price without the long-context tiers, for estimates from the tokens of many calls."""
        return structs.replace(self, tiers=())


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


def find_price(target: Target, served: str | None = None) -> Price | None:
    """Returns the price in litellm's table. If another model was `served` than the target's, it is that one's."""
    if served and not is_same_model(target.name, served):
        price = find_price(structs.replace(target, name=unprefixed(target, served)))
        return price or (find_price(target) if is_alias(target.name) else None)
    entry = catalog.entry_for(target.provider, target.name) or {}
    ranges = entry.get("tiered_pricing", ())
    tiers = [(int(tier["range"][0]), _rates(tier)) for tier in ranges[1:] if "range" in tier]
    tiers += [(int(rate[2]) * 1000, _rates(entry, rate[1])) for rate in map(_LONG_PROMPT_RATE.fullmatch, entry) if rate]
    if (base := _rates(ranges[0] if ranges else entry) or _rates(entry)) is None:
        return None
    known = {above: price for above, price in tiers if price}
    return structs.replace(base, tiers=tuple(sorted(known.items())))


def _rates(entry: catalog.ModelEntry, tier: str = "") -> Price | None:
    def rate(name: str, otherwise: float = 0) -> float:
        per_token = entry.get(name + tier, entry.get(name))
        return otherwise if per_token is None else round(float(per_token) * _MILLION, 9)

    fresh, output = rate("input_cost_per_token"), rate("output_cost_per_token")
    if not fresh and not output:  # the table also writes 0 for models that are paid for in some other way
        return None
    return Price(
        fresh, rate("cache_read_input_token_cost", fresh), output, rate("cache_creation_input_token_cost", fresh)
    )


def known_models() -> list[str]:
    """Returns the chat models that call tools, as --model-name takes them."""
    names = set()
    for name, entry in catalog.all_listed().items():
        if entry.get("mode") in ("chat", "responses") and entry.get("supports_function_calling"):
            provider = catalog.provider_of(entry)
            name = name.removeprefix(f"{provider}/")
            bare = provider in ("openai", "anthropic", "gemini") and re.match(r"gpt-(?!oss)|o\d|claude-|gemini-", name)
            names.add(name if bare and "/" not in name else f"{provider}/{name}")
    return sorted(names)
