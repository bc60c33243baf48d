"""Finds the episodes of a run whose text matches a pattern, for `pbench show --grep` and the TUI."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import re2
from msgspec import Struct

from pbench.errors import Refusal
from pbench.files import from_json, whole_lines
from pbench.protocol.types import EpisodeKey, Reply
from pbench.runs.reference import ReferenceMessage
from pbench.runs.run import Run
from pbench.runs.transcript import MODEL_STEPS, message_fields, readable
from pbench.store.records import Result
from pbench.store.state import RunState


class Pattern:
    """A regular expression in RE2's syntax, which takes linear time. `^` and `$` match at each line."""

    def __init__(self, text: str, *, ignore_case: bool = False) -> None:
        options = re2.Options()
        options.log_errors, options.never_capture, options.case_sensitive = False, True, not ignore_case
        try:
            re2.compile(_encoded(text), options)  # alone first, so that the error quotes only what was typed
            self._compiled = re2.compile(b"(?m)" + _encoded(text), options)
        except re2.error as error:
            raise Refusal(
                f"The pattern '{text}' is not a regular expression ({error.args[0].decode(errors='replace')}). "
                "Put a backslash before a sign that stands for itself. There is no lookaround and no backreference."
            ) from None

    def is_in(self, texts: Iterable[str]) -> bool:
        return self._compiled.search(_encoded("\n".join(texts))) is not None

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Returns where each hit starts and ends in printable text."""
        return [hit.span() for hit in self._compiled.finditer(text) if hit.end() > hit.start()]


def highlighter(patterns: Sequence[Pattern]) -> Callable[[str], list[str]]:
    """Returns a function that cuts printable text into pieces, of which every second one is a hit."""

    def split(text: str) -> list[str]:
        cuts = [0]
        for start, end in sorted(span for pattern in patterns for span in pattern.spans(text)):
            cuts += [max(start, cuts[-1]), max(end, cuts[-1])]
        return [text[start:end] for start, end in itertools.pairwise([*cuts, len(text)])]

    return split


def search(
    run: Run,
    pattern: Pattern,
    among: Collection[EpisodeKey] | None = None,
    *,
    model_only: bool = False,
    may_fork: bool = False,
) -> set[EpisodeKey]:
    """Returns the episodes that have the pattern in their transcript, or with `model_only` in the model's part of it.

    Replaying every episode would take ten times as long, so the texts come from the journal and the rows.
    `may_fork` uses every core, and is for a caller that has no other threads at work.
    """
    from pbench.parallel import map_in_processes  # too slow to import for a `show` that searches nothing

    left = set(run.episodes() if among is None else among)
    hits = set()
    if isinstance(state := run.source, RunState):
        spread = map_in_processes if may_fork else map

        def in_replies(key: EpisodeKey) -> bool:
            return pattern.is_in(_model_texts(event.reply for event in state.replies(key)))

        keys = list(left)
        hits = set(itertools.compress(keys, spread(in_replies, keys)))
        if model_only:
            return hits
        left -= hits
        rows = run.folder.results_file
        places = [(offset, len(line)) for offset, line in whole_lines(rows)] if left else []
        searched = dict(filter(None, spread(partial(_search_row, rows, pattern, left), places)))
        hits.update(key for key, is_hit in searched.items() if is_hit)
        left -= searched.keys()
    for key in left:  # the reference's episodes, and those of ours that have no row
        steps = [step for step in run.transcript(key).steps if step.kind in MODEL_STEPS or not model_only]
        if pattern.is_in(text for step in steps for text in (step.tool or "", _shown(step.kind, step.text))):
            hits.add(key)
    return hits


class Hits(Struct, frozen=True):
    """Says what a search found in one run."""

    sequences: list[int] = []
    failed: int = 0  # of the episodes with a hit
    searched: int = 0
    problem: str | None = None


def hits_in(run: Run, text: str, model_only: bool) -> Hits:
    """Returns the hits of a pattern, in either case, or why the run cannot be read."""
    try:
        found = [run.episodes()[key] for key in search(run, Pattern(text, ignore_case=True), model_only=model_only)]
    except (Refusal, OSError) as error:
        return Hits(problem=str(error))
    sequences = [episode.sequence for episode in found if episode.sequence is not None]
    return Hits(sequences, sum(one.standing == "failed" for one in found), len(run.episodes()))


class _Row(Result, frozen=True, kw_only=True):
    interaction_response: list[ReferenceMessage]


def _search_row(
    path: Path, pattern: Pattern, wanted: Collection[EpisodeKey], place: tuple[int, int]
) -> tuple[EpisodeKey, bool] | None:
    """Returns the episode of the row at an offset and length, and whether the harness's texts have the pattern."""
    with path.open("rb", buffering=0) as file, suppress(ValueError):  # a damaged row's episode is replayed instead
        row = from_json(os.pread(file.fileno(), place[1], place[0]), _Row)
        if row.key in wanted:
            return row.key, pattern.is_in(_harness_texts(row))
    return None


def _model_texts(replies: Iterable[Reply]) -> Iterator[str]:
    for reply in replies:
        if reply.reasoning:
            yield reply.reasoning
        if reply.content:
            yield _shown("text", reply.content)
        for call in reply.tool_calls:
            yield call.name
            yield _shown("call", call.arguments)


def _harness_texts(row: _Row) -> Iterator[str]:
    for message in row.interaction_response:
        if message.role != "assistant" and message.content:
            yield _shown("result", message.content) if message.role == "tool" else message.content


@lru_cache(maxsize=4096)  # calls and their results recur within an episode
def _shown(kind: str, text: str) -> str:
    """Returns a step's text without JSON's quotes and escapes, so that words copied from a transcript are found."""
    if kind == "text" and (fields := message_fields(text)):
        return "\n".join(fields.values())
    return readable(text) if kind in ("call", "result") else text


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
