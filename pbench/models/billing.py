"""Reads from a provider's response what was billed, whether or not the reply can be used."""

from contextlib import suppress

from msgspec import structs

from pbench.models.body import LONGEST_NAME, Body
from pbench.models.errors import Diagnosis
from pbench.protocol.types import Reply

# Paths into the bodies of OpenAI, Anthropic, Bedrock, Gemini and Vertex AI.
_TIER_FIELDS = (
    "service_tier",
    "usage.service_tier",
    "serviceTier.type",
    "usageMetadata.serviceTier",
    "usageMetadata.trafficType",
)
_TIER_HEADERS = ("x-gemini-service-tier", "x-amzn-bedrock-service-tier")
_TIER_NAMES = {"default": "standard", "on_demand": "standard", "fast": "priority", "auto": None, "unspecified": None}
_TICKS_A_DOLLAR = 1e10  # xAI's unit
_MOST = 1e15


def with_bill(reply: Reply, body: Body) -> Reply:
    """Returns the reply with its id, the host and tier that served it, and what it cost, where the response tells."""
    return structs.replace(
        reply,
        response_id=body.response_id(),
        host=body.name("provider"),
        tier=served_tier(body),
        billed_usd=_stated_bill(body),
        listed_usd=_amount(body.listed_usd) or None,  # litellm says 0 for a model that it has no price for
    )


def discarded_reply(diagnosis: Diagnosis) -> Reply | None:
    """Returns what is known of a failed request that was billed or may have been, or None if it cost nothing."""
    body = diagnosis.body
    reply = with_bill(Reply(usage=body.usage(), served_model=body.served_model(), marks=diagnosis.marks), body)
    # An error status says that no work was done, except a gateway's timeout and a call that could not be parsed.
    may_have_run = diagnosis.trouble in ("timeout", "server") and body.status in (None, 200, 504, 524)
    return reply if reply.usage or reply.billed_usd or may_have_run or reply.marks else None


def without_output(reply: Reply) -> Reply:
    """Returns the record of a reply that must enter no episode."""
    return structs.replace(reply, content=None, tool_calls=(), reasoning=None, echo=None, marks=())


def served_tier(body: Body) -> str | None:
    if not (named := next(filter(None, map(body.headers.get, _TIER_HEADERS)), None) or body.name(*_TIER_FIELDS)):
        return None
    name = named[:LONGEST_NAME].lower().removeprefix("service_tier_").removeprefix("on_demand_")
    return _TIER_NAMES.get(name, name)


def _stated_bill(body: Body) -> float | None:
    """Returns the dollars that OpenRouter, Perplexity, DeepInfra, xAI or a LiteLLM proxy says that the request cost."""
    if (cost := _amount(body.at("usage.cost.total_cost") or body.at("usage.cost"))) is not None:
        # With the user's own key at the host, OpenRouter's cost is only its fee.
        upstream = _amount(body.at("usage.cost_details.upstream_inference_cost")) if body.at("usage.is_byok") else 0
        return None if upstream is None else cost + upstream
    if cost := _amount(body.at("usage.estimated_cost")):
        return cost
    if ticks := _amount(body.at("usage.cost_in_usd_ticks")):
        return ticks / _TICKS_A_DOLLAR
    with suppress(ValueError):  # the proxy says 0 for a model that it has no price for
        return _amount(float(body.headers.get("x-litellm-response-cost", ""))) or None
    return None


def _amount(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 <= value < _MOST else None
