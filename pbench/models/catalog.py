"""Reads litellm's table of models as a file, because importing litellm takes seconds."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

ModelEntry = dict[str, Any]


@cache
def _unparsed() -> dict[str, msgspec.Raw]:
    spec = find_spec("litellm")
    assert spec is not None
    table = Path(str(spec.origin)).with_name("model_prices_and_context_window_backup.json")
    return msgspec.json.decode(table.read_bytes(), type=dict[str, msgspec.Raw])


def listed(name: str) -> ModelEntry | None:
    """Returns the entry under exactly this name."""
    raw = _unparsed().get(name)
    return None if raw is None else msgspec.json.decode(raw, type=ModelEntry)


def all_listed() -> dict[str, ModelEntry]:
    return {name: msgspec.json.decode(raw, type=ModelEntry) for name, raw in _unparsed().items()}


def provider_of(entry: ModelEntry) -> str:
    """Returns the provider as users write it. The table splits some into families, such as `vertex_ai-llama_models`."""
    family = str(entry.get("litellm_provider", "")).removesuffix("_converse")
    return "vertex_ai" if family.startswith("vertex_ai") else family


def entry_for(provider: str, name: str) -> ModelEntry | None:
    """Returns the entry of this provider's model. Another provider's model of the same name has other terms."""
    name = name.removeprefix("responses/").removeprefix("converse/")
    if prefixed := listed(f"{provider}/{name}"):
        return prefixed
    bare = listed(name)
    return bare if bare and provider_of(bare) == provider else None


@cache
def providers() -> frozenset[str]:
    return frozenset(map(provider_of, all_listed().values())) - {""}
