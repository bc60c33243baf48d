"""An episode as people read it: its facts, then its passages, as text or as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct, structs, to_builtins

from pbench.runs.episodes import EpisodeSummary
from pbench.runs.follow_ups import Answer, Branch
from pbench.store.folder import file_name
from pbench.store.labels import Label
from pbench.store.transcript import MODEL_STEPS, Step, answer_steps, message_fields, readable
from pbench.store.withhold import withheld
from pbench.text import counted, dollars, one_line, printable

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
