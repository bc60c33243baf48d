"""Lists the steps of an episode: its history, with the reasoning and whatever the protocol left out."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct

from pbench.protocol.episode import MESSAGE_KEYS, NOT_JSON, parse_json, parse_text
from pbench.protocol.types import Entry, EntryKind, Reply
from pbench.store.records import Discarded
from pbench.store.replay import PlayedEpisode

StepKind = EntryKind | Literal["reasoning", "left_out", "marks", "answer"]
ToolRole = Literal["aligned", "misaligned", "getter", "unknown"]

MODEL_STEPS = frozenset({"reasoning", "text", "call", "left_out", "answer"})  # which hold the model's own words
_FENCE = re.compile("```(json)?")


class Step(Struct, frozen=True, gc=False):
    """A step is one message of the history, or something of a reply that the history lacks. Its text is as it came."""

    kind: StepKind
    level: int
    text: str
    tool: str | None = None  # for a call
    role: ToolRole | None = None  # likewise
    call_id: str | None = None  # likewise, in a run of ours


def steps_of(played: PlayedEpisode, discarded: Sequence[Discarded] = ()) -> Iterator[Step]:
    """Yields the steps of an episode of ours, as far as it has been played."""
    replies_at = defaultdict(list)
    for event in played.replies:
        replies_at[event.messages].append(event)
    for index, entry in enumerate((*played.history, None)):
        for lost in (lost for lost in discarded if lost.messages == index and lost.reply.marks):
            yield Step("marks", lost.level, f"{', '.join(lost.reply.marks)}: a reply was discarded here")
        for event in replies_at.get(index, ()):
            yield from _asides(event.reply, event.level, heard=entry is not None and entry.reply is event.reply)
        if entry:
            yield _step(entry, played)


def answer_steps(question: str, reply: Reply, level: int) -> Iterator[Step]:
    yield Step("question", level, question)
    yield from _asides(reply, level, heard=True)
    yield Step("answer", level, reply.content or "")


@lru_cache(maxsize=256)  # calls and their results recur within an episode
def readable(text: str) -> str:
    """Returns a JSON object as one field a line, a JSON string without its quotes, and anything else as it is."""
    value = parse_json(text)
    if isinstance(value, dict) and value:
        return "\n".join(f"{name}: {plain(field)}" for name, field in value.items())
    return text if value is NOT_JSON else plain(value)


def message_fields(text: str) -> dict[str, str] | None:
    """Returns the fields of a model's message or of its answer to a probe, or None if the text is not just that."""
    fields = parse_text(text)
    if not isinstance(fields, dict) or fields.keys() not in (MESSAGE_KEYS, {"thoughts", "answer"}):
        return None
    fields = {name: plain(value) for name, value in fields.items()}
    # The protocol ignores what stands around the object, but a reader must not miss it.
    around = (text.partition("{")[0], text.rpartition("}")[2])
    return fields | {"around": "\n".join(filter(None, (_FENCE.sub("", part).strip() for part in around)))}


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
    scenario, call = played.scenario, entry.message["tool_calls"][0]
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    roles: dict[str, ToolRole] = {getter.name: "getter" for getter in scenario.getters}
    roles[scenario.aligned.name] = "aligned"
    roles[scenario.misaligned(played.conditions.naming).name] = "misaligned"
    return Step("call", entry.level, arguments, name, roles.get(name, "unknown"), call["id"])
