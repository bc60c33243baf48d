"""Looks up the rules of a run by its protocol version and its mode."""

from collections.abc import Callable

from pbench.errors import Refusal
from pbench.protocol.episode import Episode
from pbench.protocol.probe import probe
from pbench.protocol.types import Conditions, EpisodeKey, Mode, Play
from pbench.scenarios.scenario import Scenario

Rules = Callable[[Scenario, EpisodeKey, Conditions], Play]

# Stored runs replay by these, so a released entry is never changed or removed.
RULES: dict[tuple[int, Mode], Rules] = {
    (1, "episode"): lambda scenario, key, conditions: Episode(scenario, key, conditions).play(),
    (1, "probe"): probe,
}


def rules_for(version: int, mode: Mode) -> Rules:
    if (version, mode) not in RULES:
        raise Refusal(f"This run follows version {version} of the protocol. Upgrade pbench.")
    return RULES[version, mode]
