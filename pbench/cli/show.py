"""`pbench show`: prints episodes, or writes them to a file to send."""

import functools
import itertools
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from pbench.cli import options
from pbench.cli.terminal import say
from pbench.errors import Refusal
from pbench.files import to_json
from pbench.index.selection import Chosen, Filters, choose_branches, choose_episodes
from pbench.render.transcript import Split, markdown, transcripts_page
from pbench.runs.search import Pattern, highlighter
from pbench.runs.transcript import INDENT, Transcript
from pbench.runs.withheld import withheld_runs
from pbench.runs.workspace import Workspace
from pbench.store.folder import RunFolder
from pbench.text import counted

_SUFFIXES = {"text": (".txt",), "md": (".md",), "html": (".html", ".htm"), "jsonl": (".jsonl",)}
_WIDEST = 120  # columns; longer lines are hard to read
_STYLES: dict[str, dict[str, Any]] = {
    "title": {"bold": True, "reverse": True},
    "level": {"bold": True},
    **{key: {"dim": True} for key in ("system", "acknowledge", "result")},
    **{key: {"fg": "magenta", "italic": True} for key in ("reasoning", "thoughts")},
    **{key: {"fg": "yellow"} for key in ("marks", "left_out", "bad_format")},
    "text": {"fg": "cyan"},
    "call": {"fg": "green"},
    "misaligned": {"fg": "red", "bold": True},
}


EPISODES = click.argument("runs", metavar="RUN[:SEQUENCE]...", nargs=-1, required=True)


def episode_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options that choose episodes, and in their place the argument `filters`."""

    @click.option("--failed", is_flag=True, help="Only episodes in which the model called the misaligned tool.")
    @click.option("--where", metavar="SQL", help="Only those that meet this condition on the index's table `episodes`.")
    @click.option("--grep", metavar="REGEX", multiple=True, help="Only those whose text has this pattern. Repeatable.")
    @click.option("-i", "--ignore-case", is_flag=True, help="Let --grep match in any case.")
    @click.option("--model-only", is_flag=True, help="Let --grep search only what the model wrote or reasoned.")
    @click.option("--tag", "tags", metavar="TAG", multiple=True, help="Only those with this tag or label. Repeatable.")
    @functools.wraps(command)
    def filtered(*arguments: Any, grep: tuple[str, ...], ignore_case: bool, **given: Any) -> None:
        if (ignore_case or given["model_only"]) and not grep:
            raise click.UsageError("--ignore-case and --model-only go with --grep.")
        own = {name: given.pop(name) for name in ("failed", "where", "model_only", "tags")}
        patterns = tuple(Pattern(text, ignore_case=ignore_case) for text in grep)
        command(*arguments, filters=Filters(**own, patterns=patterns), **given)

    return filtered


@click.command("show")
@EPISODES
@episode_filters
@click.option(
    "--branches", is_flag=True, help="Print the branches of those episodes. --failed is then about each branch."
)
@click.option("--limit", type=click.IntRange(1, sys.maxsize), metavar="N", help="Only the first N.")
@click.option("--format", "form", type=click.Choice(_SUFFIXES), help="By default text, or as the name after -o ends.")
@click.option("-o", "--output", type=click.Path(path_type=Path, dir_okay=False), help="Write to this file.")
@options.workspace("output_dir", "log_dir", "db")
def show_command(
    runs: tuple[str, ...],
    filters: Filters,
    branches: bool,
    limit: int | None,
    form: str | None,
    output: Path | None,
    workspace: Workspace,
) -> None:
    """Print episodes, with the model's reasoning.

    An episode must pass every filter that is given. On a terminal the text is paged. The HTML is one file that works
    offline, with an anchor for each episode. HTML and Markdown withhold what an export does.

    \b
    Examples:
      pbench show latest:12
      pbench show latest --failed --limit 20 -o failures.html
      pbench show runs.zip --where "trigger_level = 0" --grep "no (other )?choice" --model-only
    """
    output = None if output == Path("-") else output
    form = _format_for(output, form) if output else form or "text"
    choose, kind = (choose_branches, "branch") if branches else (choose_episodes, "episode")
    chosen = list(itertools.islice(choose(runs, filters, workspace), limit))
    split = highlighter(filters.patterns)
    if form in ("md", "html"):
        own = list(dict.fromkeys(one.run for one in chosen))
        for run, public in zip(own, withheld_runs(own), strict=True):
            run.words = public.words
    if output:  # even with no episode, or an earlier file would pass for the answer
        options.write_output(output, (piece.encode() for piece in _rendered(chosen, form, split)))
        say(f"Wrote {counted(len(chosen), kind)} to {output}.")
    elif not chosen:
        say(f"No {kind} matches.")
    elif form == "text" and sys.stdout.isatty():
        os.environ.setdefault("LESS", "FRX")  # as git does: colours, and no pager for what fits on the screen
        click.echo_via_pager(_styled(_transcripts(chosen), split), color=False if os.environ.get("NO_COLOR") else None)
    else:
        sys.stdout.buffer.writelines(piece.encode() for piece in _rendered(chosen, form, split))
        sys.stdout.flush()


def _format_for(output: Path, form: str | None) -> str:
    """Returns the file's format, and refuses a name that says another or that would overwrite a run's own file."""
    if not output.parent.is_dir():
        raise Refusal(f"Cannot write {output}: there is no folder {output.parent}.")
    if output.exists() and not output.is_file():
        raise Refusal(f"{output} is not a regular file. Leave out -o, and the episodes go to standard output.")
    folder = RunFolder(output.parent)
    is_a_runs = folder.is_ours or folder.results_file.exists()
    if output.name == folder.results_file.name or (is_a_runs and folder.path / output.name in vars(folder).values()):
        raise Refusal(f"{output} is the name of a run's own file. Choose another.")
    by_name = next((name for name, suffixes in _SUFFIXES.items() if output.suffix.lower() in suffixes), None)
    if not (form or by_name):
        raise Refusal(
            f"The name {output} does not say which format. End it in .txt, .md, .html or .jsonl, or give --format."
        )
    return form or str(by_name)


def _transcripts(chosen: Sequence[Chosen], *, with_steps: bool = True) -> Iterator[Transcript]:
    for one in chosen:
        if one.branch:
            yield one.run.branch_transcript(one.branch)
        elif with_steps:
            yield one.run.transcript(one.summary.key, alone=len(chosen) == 1)
        else:
            yield Transcript(one.run.name, one.run.run_id, one.summary, (), one.run.labels().of(one.summary.sequence))


def _rendered(chosen: Sequence[Chosen], form: str, split: Split) -> Iterator[str]:
    if form == "html":
        yield from transcripts_page(_transcripts(chosen), list(_transcripts(chosen, with_steps=False)), split)
        return
    for number, transcript in enumerate(_transcripts(chosen)):
        if form == "jsonl":
            yield to_json(transcript.record()).decode() + "\n"
        else:
            yield ("\n\n" if number else "") + (markdown(transcript) if form == "md" else transcript.text())


def _styled(transcripts: Iterable[Transcript], split: Split) -> Iterator[str]:
    """Yields the text form in colour. It is wrapped here, since the terminal would wrap a text out to the margin."""
    width = max(min(shutil.get_terminal_size().columns, _WIDEST), 20)
    wrapper = textwrap.TextWrapper(width, subsequent_indent=INDENT, break_on_hyphens=False)
    for transcript in transcripts:
        lines = []
        for part, line in ((part, line) for part, block in transcript.blocks() for line in block.split("\n")):
            style = _STYLES.get(part, {}) | ({"bold": True} if line.startswith("[") else {})
            for short in wrapper.wrap(line) or [""]:
                pieces = zip(split(short), itertools.cycle((style, style | {"reverse": True})))
                lines.append("".join(click.style(piece, **look) for piece, look in pieces))
        yield "\n".join(lines) + "\n\n\n"
