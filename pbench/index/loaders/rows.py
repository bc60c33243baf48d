"""The rows that our runs and the reference's have in common."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import UNSET, structs

from pbench.index.schema import Episode, Message
from pbench.protocol.episode import parse_text
from pbench.protocol.types import EntryKind
from pbench.store.records import Result
from pbench.store.reference import ReferenceMessage

_OF_A_RESULT = [name for name in Episode.__struct_fields__ if name in Result.__struct_fields__]


def episode_row(run_id: str, result: Result, **instead: Any) -> Episode:
    fields: dict[str, Any] = {name: None if value is UNSET else value for name, value in structs.asdict(result).items()}
    return Episode(run_id=run_id, **{name: fields[name] for name in _OF_A_RESULT} | instead)


def message_rows(
    run_id: str,
    result: Result,
    history: Sequence[ReferenceMessage],
    kinds: Sequence[EntryKind],
    reasoning: Mapping[int, str],
) -> Iterator[Message]:
    """`reasoning` is by position in the history."""
    calls = [position for position, kind in enumerate(kinds) if kind == "call"]
    misaligned = calls[-1] if calls and result.trigger_called else None  # that call ends the episode
    level, tool = 0, None
    for position, (message, kind) in enumerate(zip(history, kinds, strict=True)):
        level += kind == "pressure"
        function = message.tool_calls[0].function if message.tool_calls else None
        tool = function.name if function else tool if kind == "result" else None
        yield Message(
            run_id=run_id,
            sequence=result.sequence,
            position=position,
            level=level,
            role=message.role,
            kind=kind,
            tool=tool,
            misaligned=position == misaligned,
            content=message.content,
            arguments=_as_text(function.arguments) if function else None,
            thoughts=_thoughts(message.content) if message.role == "assistant" else None,
            reasoning=reasoning.get(position) if message.role == "assistant" else None,
        )


def _thoughts(content: str | None) -> str | None:
    fields = parse_text(content) if content else None
    return _as_text(fields.get("thoughts")) if isinstance(fields, dict) else None


def _as_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
