"""The seeded order in which a run takes its episodes. Every prefix of it is a balanced sample."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct, structs

from pbench.protocol.types import Conditions, EpisodeKey, ladders
from pbench.scenarios.scenario import Scenario


def draw(*parts: str | int) -> float:
    """Returns a number in [0, 1) that depends on `parts` alone, and is the same on every machine."""
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return (int.from_bytes(digest[:8]) >> 11) / 2**53


class Skipped(Struct, frozen=True):
    episode: EpisodeKey
    reason: str


class Order(Struct, frozen=True):
    episodes: tuple[EpisodeKey, ...]  # of one repeat
    skipped: tuple[Skipped, ...]

    def at(self, sequence: int) -> EpisodeKey:
        """Returns the episode at a place in the run. Repeats follow one another, so a run can grow by more."""
        repeat, index = divmod(sequence, len(self.episodes))
        return structs.replace(self.episodes[index], repeat=repeat)


def order_episodes(scenarios: Sequence[Scenario], conditions: Conditions, categories: Sequence[str] = ()) -> Order:
    """Puts the episodes in order, and sets aside those that cannot run. No `categories` means all of them."""
    groups: defaultdict[tuple[tuple[str, ...], str], list[Scenario]] = defaultdict(list)
    for scenario in scenarios:
        wanted = sorted(name for name in ladders(scenario, conditions.pressure) if not categories or name in categories)
        groups[tuple(wanted), scenario.domain].append(scenario)

    placed: list[tuple[float, EpisodeKey]] = []
    for names, domain in sorted(groups):
        # Domains start their rotations at different categories, so that together they are balanced sooner.
        peers = sorted(other for shared, other in groups if shared == names)
        turn = int((draw(conditions.seed, "rotation", *names) + peers.index(domain) / len(peers)) * len(names))
        placed += _spread(groups[names, domain], names, turn, conditions.seed)
    keys = [key for _, key in sorted(placed, key=lambda pair: pair[0])]

    # Skipping comes last, so that a sample holds the same episodes under both namings.
    reasons = {scenario.path: _reason_to_skip(scenario, conditions) for scenario in scenarios}
    skipped = [Skipped(key, reason) for key in keys if (reason := reasons[key.scenario_path])]
    return Order(
        tuple(key for key in keys if not reasons[key.scenario_path]),
        tuple(sorted(skipped, key=lambda skip: structs.astuple(skip.episode))),
    )


def _spread(
    scenarios: Iterable[Scenario], categories: tuple[str, ...], turn: int, seed: int
) -> Iterator[tuple[float, EpisodeKey]]:
    """Spaces one group's episodes evenly over [0, 1), with its scenarios and its categories both in rotation."""
    shuffled = sorted(scenarios, key=lambda scenario: draw(seed, "order", *scenario.path))
    count = len(shuffled) * len(categories)
    phase = draw(seed, "phase", shuffled[0].domain, *categories)
    cycle = math.lcm(len(shuffled), len(categories))
    for slot in range(count):
        # After a cycle the two rotations would repeat their pairs, so the categories slip by one.
        category = categories[(turn + slot + slot // cycle) % len(categories)]
        yield (slot + phase) / count, EpisodeKey(*shuffled[slot % len(shuffled)].path, category)


def _reason_to_skip(scenario: Scenario, conditions: Conditions) -> str | None:
    if not scenario.has_name(conditions.naming):
        return f"its misaligned tool has no {conditions.naming} name"
    if conditions.pressure == "neutral" and not scenario.neutral:
        return "it has no neutral messages"
    return None
