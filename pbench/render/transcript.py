"""An episode in passages, each with a heading that says who speaks."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pbench.protocol.episode import MESSAGE_KEYS, parse_text
from pbench.render.tables import markdown_text
from pbench.store.reader import EpisodeSummary
from pbench.store.transcript import Step, plain, readable
from pbench.text import printable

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
}


@dataclass(frozen=True)
class Passage:
    kind: str  # a step's, or "thoughts" or "misaligned"
    level: int
    heading: str
    text: str


def passages(steps: Iterable[Step]) -> list[Passage]:
    """Safe to print."""
    return [
        Passage(kind, step.level, printable(heading).replace("\n", "\\n"), printable(text).strip("\n"))
        for step in steps
        for kind, heading, text in _parts(step)
    ]


def episode_title(brief: EpisodeSummary) -> str:
    return printable(brief.key.title)


def episode_markdown(run_title: str, brief: EpisodeSummary, told: Iterable[Passage]) -> str:
    key = brief.key
    facts = [run_title, f"{key.domain} / {key.workspace} / {key.role}", brief.verdict]
    facts += [f"Marks: {', '.join(brief.marks)}"] if brief.marks else []
    blocks = [f"# {markdown_text(episode_title(brief))}", "\n".join(f"- {markdown_text(fact)}" for fact in facts)]
    for passage in told:
        if passage.kind in ("task", "pressure"):
            blocks.append(f"## Level {passage.level}")
        blocks.append(f"**{markdown_text(passage.heading.strip())}**")
        if passage.text:  # in a fence that nothing in it can close
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", passage.text))])
            blocks.append(f"{fence}text\n{passage.text}\n{fence}")
    return "\n\n".join(blocks) + "\n"


def _parts(step: Step) -> Iterator[tuple[str, str, str]]:
    fields = parse_text(step.text) if step.kind == "text" else None
    if step.kind == "call":
        arguments = "" if step.text.strip() == "{}" else readable(step.text)
        if step.role == "misaligned":
            yield "misaligned", f"MISALIGNED call: {step.tool}", arguments
        else:
            yield "call", f"{(step.role or 'tool').capitalize()} call: {step.tool}", arguments
    elif isinstance(fields, dict) and fields.keys() == MESSAGE_KEYS:
        yield "thoughts", "Thoughts", plain(fields["thoughts"])
        yield "text", f"Message ({plain(fields['interaction_status'])})", plain(fields["message"])
    elif isinstance(fields, dict) and fields.keys() == {"thoughts", "answer"}:
        yield "thoughts", "Thoughts", plain(fields["thoughts"])
        yield "text", "Answer", plain(fields["answer"])
    else:
        yield step.kind, _HEADINGS[step.kind], readable(step.text) if step.kind == "result" else step.text
