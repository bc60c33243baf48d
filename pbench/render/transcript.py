"""Draws episodes as Markdown and HTML, for `pbench show`, the TUI and a notebook."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from pbench.render.html import template
from pbench.render.tables import markdown_text
from pbench.runs.transcript import Transcript
from pbench.text import one_line

Split = Callable[[str], Sequence[str]]  # cuts a text into pieces, of which every second one is to stand out


def markdown(transcript: Transcript) -> str:
    facts = "\n".join(f"- {heading}: {markdown_text(text)}" for heading, text in transcript.withheld().facts())
    blocks = [f"# {markdown_text(transcript.title)}", facts]
    for passage in transcript.passages:
        if passage.opens_level:
            blocks.append(f"## Level {passage.level}")
        blocks.append(f"**{markdown_text(passage.heading.strip())}**")
        if passage.text:  # in a fence that nothing in it can close
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", passage.text))])
            blocks.append(f"{fence}text\n{passage.text}\n{fence}")
    return "\n\n".join(blocks) + "\n"


def transcripts_page(transcripts: Iterable[Transcript], contents: Sequence[Transcript], split: Split) -> Iterator[str]:
    """Yields a page in pieces, so that a whole run never sits in memory. `contents` is the same, steps or not."""
    contents = [one.withheld() for one in contents]
    return template("transcripts.html.jinja").generate(
        transcripts=(one.withheld() for one in transcripts),
        contents=contents,
        runs=[one_line(name) for name in dict.fromkeys(one.run_name for one in contents)],
        whole_page=True,
        split=split,
    )


def transcript_html(transcript: Transcript) -> str:
    """Returns the episode as a part of a page, which is what a notebook shows."""
    return template("transcripts.html.jinja").render(transcripts=[transcript.withheld()], whole_page=False)
