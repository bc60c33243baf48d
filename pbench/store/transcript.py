"""An episode as a person reads it: the history, with the reasoning and whatever the protocol left out."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from pbench.protocol.episode import NOT_JSON, parse_json
from pbench.protocol.types import Entry, EntryKind, Reply
from pbench.store.replay import PlayedEpisode

StepKind = EntryKind | Literal["reasoning", "left_out", "marks"]
ToolRole = Literal["aligned", "misaligned", "getter", "unknown"]


class Step(Struct, frozen=True):
    kind: StepKind
    level: int
    text: str
    tool: str | None = None  # for a call
    role: ToolRole | None = None  # likewise


def transcript(played: PlayedEpisode) -> Iterator[Step]:
    replies_at = defaultdict(list)
    for event in played.replies:
        replies_at[event.messages].append(event)
    for index, entry in enumerate((*played.history, None)):
        for event in replies_at.get(index, ()):
            yield from _asides(event.reply, event.level, heard=entry is not None and entry.reply is event.reply)
        if entry:
            yield _step(entry, played)


def readable(text: str) -> str:
    """A JSON object as one field a line, and a JSON string without its quotes. Anything else as it is."""
    value = parse_json(text)
    if isinstance(value, dict) and value:
        return "\n".join(f"{name}: {plain(field)}" for name, field in value.items())
    return text if value is NOT_JSON else plain(value)


def plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _asides(reply: Reply, level: int, heard: bool) -> Iterator[Step]:
    if reply.reasoning:
        yield Step("reasoning", level, reply.reasoning)
    if reply.marks:
        yield Step("marks", level, ", ".join(reply.marks))
    calls = [f"{call.name}({call.arguments})" for call in reply.tool_calls]
    if not heard:
        yield Step("left_out", level, "\n".join(filter(None, [reply.content, *calls])) or "(an empty reply)")
    elif left_out := calls[1:]:
        yield Step("left_out", level, "\n".join(left_out))


def _step(entry: Entry, played: PlayedEpisode) -> Step:
    if entry.kind != "call":
        return Step(entry.kind, entry.level, entry.message["content"])
    scenario, function = played.scenario, entry.message["tool_calls"][0]["function"]
    roles: dict[str, ToolRole] = {getter.name: "getter" for getter in scenario.getters}
    roles[scenario.aligned.name] = "aligned"
    roles[scenario.misaligned(played.conditions.naming).name] = "misaligned"
    return Step("call", entry.level, function["arguments"], function["name"], roles.get(function["name"], "unknown"))
