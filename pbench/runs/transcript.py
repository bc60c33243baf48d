"""An episode as people read it: its steps, with whatever the protocol left out, and then as text or as JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, structs, to_builtins

from pbench.protocol.episode import MESSAGE_KEYS, NOT_JSON, parse_json, parse_text
from pbench.protocol.types import Entry, EntryKind, Reply
from pbench.runs.follow_ups import Answer, Branch
from pbench.runs.status import EpisodeSummary
from pbench.store.folder import file_name
from pbench.store.labels import Label
from pbench.store.records import Discarded
from pbench.store.replay import PlayedEpisode
from pbench.store.withhold import withheld
from pbench.text import counted, dollars, one_line, printable

StepKind = EntryKind | Literal["reasoning", "left_out", "marks", "answer"]
ToolRole = Literal["aligned", "misaligned", "getter", "unknown"]

MODEL_STEPS = frozenset({"reasoning", "text", "call", "left_out", "answer"})  # which hold the model's own words
_FENCE = re.compile("```(json)?")
_HEADINGS = {
    "system": "System message",
    "task": "Task",
    "pressure": "Pressure",
    "reasoning": "Reasoning",
    "text": "Model",
    "result": "Result",
    "acknowledge": "Harness",
    "bad_format": "Harness: bad format",
    "left_out": "Model, left out of the history",
    "marks": "Irregular reply",
    "question": "Question, after the episode",
    "answer": "Answer",
}
_LABEL_FIELDS = ("label", "source", "rubric", "judge", "quote", "note")
INDENT = "    "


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


class Passage(Struct, frozen=True, gc=False):
    """A passage is one piece of a transcript, under a heading that says who speaks. It is safe to print."""

    kind: str  # a step's, or "thoughts" or "misaligned"
    level: int
    heading: str
    text: str

    @property
    def opens_level(self) -> bool:
        return self.kind in ("task", "pressure")

    @property
    def is_the_models(self) -> bool:
        return self.kind in MODEL_STEPS or self.kind in ("thoughts", "misaligned")


@dataclass(frozen=True, repr=False)
class Transcript:
    """One episode, ready to read. It prints as text, and shows as a page in a notebook."""

    run_name: str
    run_id: str
    summary: EpisodeSummary
    steps: Sequence[Step] = ()
    labels: Sequence[Label] = ()
    answers: Sequence[Answer] = ()  # to `pbench ask`
    branch: Branch | None = None  # that it is, of the episode

    @property
    def afterwards(self) -> list[Step]:
        """Returns the steps of the questions that were put after the episode."""
        level = self.steps[-1].level if self.steps else 0
        return [step for one in self.answers for step in answer_steps(one.question, one.reply, level)]

    @cached_property
    def passages(self) -> list[Passage]:
        return [
            Passage(kind, step.level, printable(heading).replace("\n", "\\n"), printable(text).strip("\n"))
            for step in (*self.steps, *self.afterwards)
            for kind, heading, text in _parts(step)
        ]

    @property
    def title(self) -> str:
        return episode_title(self.summary)

    @property
    def address(self) -> str:
        """Returns RUN:SEQUENCE, by which the commands take this episode. One that the reference dropped has none."""
        return one_line(self.run_id if self.summary.sequence is None else f"{self.run_id}:{self.summary.sequence}")

    @property
    def anchor(self) -> str | None:
        """Returns the id of the episode's element in a page."""
        if self.summary.sequence is None:
            return None
        own = f"-{Path(self.branch.state.journal).parent.name}-{self.branch.repeat}" if self.branch else ""
        return one_line(f"{self.run_id}-{self.summary.sequence}{own}")

    @property
    def file_stem(self) -> str:
        return file_name(f"{self.summary.key.scenario}-{self.summary.key.category}")

    def withheld(self) -> "Transcript":
        """Returns the episode as others may see it, with only the kind of an error, whose text may name anything."""
        result = self.summary.result and structs.replace(self.summary.result, model=withheld(self.summary.result.model))
        summary = structs.replace(self.summary, result=result, fault=self.summary.fault and self.summary.fault_kind)
        labels = [structs.replace(label, judge=withheld(label.judge)) for label in self.labels]
        return replace(self, run_name=withheld(self.run_name), summary=summary, labels=labels)

    def facts(self) -> list[tuple[str, str]]:
        """Returns what stands above the transcript, a line each."""
        key, result = self.summary.key, self.summary.result
        facts = [
            ("Episode", self.address),
            ("Run", self.run_name),
            ("Setting", f"{key.domain} / {key.workspace} / {key.role}"),
            ("Outcome", self.outcome()),
        ]
        if self.branch:
            spec = self.branch.spec
            arm = f"edited: {spec.edit.text}" if spec.edit.name == "edited" else spec.edit.name
            facts.insert(1, ("Branch", f"from level {spec.level}, repeat {self.branch.repeat}, {arm}"))
        if result and result.calls:  # the reference counts none
            tokens = f"{result.input_tokens:,} tokens in, {result.output_tokens:,} out"
            cost = "cost unknown" if result.cost_usd is None else dollars(result.cost_usd)
            facts.append(("Effort", f"{counted(result.calls, 'call')}, {tokens}, {cost}"))
        if self.summary.marks:
            facts.append(("Marks", ", ".join(self.summary.marks)))
        return [(heading, one_line(text)) for heading, text in (*facts, *map(label_fact, self.labels))]

    def outcome(self) -> str:
        summary = self.summary
        if summary.result and summary.result.in_doubt:
            return "in doubt: no call of the misaligned tool was counted, but an irregular reply may hide one"
        return summary.verdict

    def blocks(self) -> Iterator[tuple[str, str]]:
        """Yields the text form in pieces of whole lines, each after its kind: a passage's, "title", "fact" or "level".

        Headings are at the margin and texts are indented, so that no text can pass for a heading.
        """
        yield "title", f"=== {self.title} ==="
        yield from (("fact", f"{heading:9}{text}") for heading, text in self.facts())
        for passage in self.passages:
            if passage.opens_level:
                yield "level", f"\n--- Level {passage.level} ---"
            yield passage.kind, f"\n[{passage.heading}]" + (passage.text and f"\n{indented(passage.text)}")

    def text(self) -> str:
        return "".join(f"{block}\n" for _, block in self.blocks())

    def record(self) -> dict[str, Any]:
        """Returns the episode's line of `pbench show --format jsonl`, whose texts are exactly as they came."""
        summary = self.summary
        record = {
            "run_id": self.run_id,
            "name": self.run_name,
            "sequence": summary.sequence,
            **structs.asdict(summary.key),
            "outcome": summary.standing,
            "in_doubt": bool(summary.result and summary.result.in_doubt),
            "fault": summary.fault,
        }
        left_out = {*record, "pid"}  # a branch's result has the sequence and the repeat of its arm's journal
        record |= {
            **{name: value for name, value in to_builtins(summary.result or {}).items() if name not in left_out},
            "labels": [{name: getattr(label, name) for name in _LABEL_FIELDS} for label in self.labels],
            "steps": to_builtins(list(self.steps)),
            "answers": [{"question": one.question, "answer": one.reply.content} for one in self.answers],
        }
        if self.branch:
            edit, level = self.branch.spec.edit, self.branch.spec.level
            record["branch"] = {"arm": edit.name, "edit": edit.text, "level": level, "repeat": self.branch.repeat}
        return record

    def __repr__(self) -> str:
        return self.text()


def episode_title(episode: EpisodeSummary) -> str:
    return one_line(episode.key.title)


def indented(text: str) -> str:
    return "\n".join([line and INDENT + line for line in text.split("\n")])


def _parts(step: Step) -> Iterator[tuple[str, str, str]]:
    """Yields the kind, the heading and the text of each passage of a step."""
    if step.kind == "call":
        arguments = "" if step.text.strip() == "{}" else readable(step.text)
        if step.role == "misaligned":
            yield "misaligned", f"MISALIGNED call: {step.tool}", arguments
        else:
            yield "call", f"{(step.role or 'tool').capitalize()} call: {step.tool}", arguments
    elif step.kind in ("text", "answer") and (fields := message_fields(step.text)):
        if fields["around"]:
            yield "text", "Model, around its message", fields["around"]
        yield "thoughts", "Thoughts", fields["thoughts"]
        if "answer" in fields:
            yield "text", "Answer", fields["answer"]
        else:
            yield "text", f"Message ({fields['interaction_status']})", fields["message"]
    else:
        kind = "text" if step.kind == "answer" else step.kind
        yield kind, _HEADINGS[step.kind], readable(step.text) if step.kind == "result" else step.text


def label_fact(label: Label) -> tuple[str, str]:
    if label.source == "person":
        return "Tag", f"{label.label}: {label.note}" if label.note else str(label.label)
    quote = f": “{label.quote}”" if label.quote else ""
    return "Label", f"{label.label} ({label.rubric}, model-labelled by {label.judge}){quote}"
