"""What preparing hands to executing. It travels as JSON to a detached process or a container."""

from pathlib import Path

from msgspec import Struct

from pbench.models.prices import Price, Pricing, parse_price
from pbench.models.target import Target
from pbench.store.folder import RunFolder
from pbench.store.records import SIMULATED, Identity, Provenance, Terms


class Place(Struct, frozen=True):
    folder: str
    log_folder: str
    is_new: bool = False  # this command made the folder


class Job(Struct, frozen=True, kw_only=True):
    """Its runs differ only in naming, and share the model and the budget. All paths are absolute."""

    places: tuple[Place, ...]
    terms: Terms
    api_base: str | None  # may hold a secret, so a job is never written to a file
    output_dir: str
    log_dir: str
    db: str
    container: Provenance | None = None  # of the image that is to execute it

    @property
    def folders(self) -> list[RunFolder]:
        return [RunFolder(Path(place.folder)) for place in self.places]


def target_of(identity: Identity, api_base: str | None, terms: Terms) -> Target:
    return Target(
        provider=identity.provider,
        name=identity.model,
        api_base=api_base,
        temperature=identity.temperature,
        reasoning_effort=identity.reasoning_effort,
        max_tokens=identity.max_tokens,
        model_args=identity.model_args,
        tier=terms.tier,
        timeout=terms.timeout,
    )


def pricing_of(target: Target, terms: Terms) -> Pricing:
    given = terms.price or ("0,0,0" if target.provider == SIMULATED else None)
    return Pricing(target, parse_price(given) if given else None)


def price_of(target: Target, terms: Terms) -> Price | None:
    return pricing_of(target, terms).expected
