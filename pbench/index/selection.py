"""Chooses episodes across runs: by outcome, by tag, by a condition in SQL and by a pattern in their text."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from pbench.errors import Refusal
from pbench.files import scratch_folder
from pbench.runs.follow_ups import Branch
from pbench.runs.lookup import without_copies, without_merged_shards
from pbench.runs.run import Run
from pbench.runs.search import Pattern, search
from pbench.runs.status import EpisodeSummary
from pbench.runs.workspace import Workspace
from pbench.store.records import Result
from pbench.text import shortened


@dataclass(frozen=True, kw_only=True)
class Filters:
    """An episode is chosen if it passes all of these."""

    failed: bool = False
    tags: Sequence[str] = ()  # a person's tags or a model's labels
    where: str | None = None
    patterns: Sequence[Pattern] = ()
    model_only: bool = False  # the patterns must be in the model's own words


@dataclass(frozen=True)
class Chosen:
    run: Run
    summary: EpisodeSummary
    branch: Branch | None = None  # of that episode


def choose_episodes(texts: Sequence[str], filters: Filters, workspace: Workspace) -> Iterator[Chosen]:
    """Yields the episodes of each RUN[:SEQUENCE] in turn, once each. A run is not read before its turn."""
    asked = _asked(texts, workspace)
    allowed = None if filters.where is None else _meeting(filters.where, list(dict(asked)), workspace)
    seen = set()
    for run, sequence in asked:
        run.refresh()
        labels = run.labels()
        for problem in (*run.contents.damage, *labels.damage):
            workspace.warn(f"In {run.name}, {problem}.")
        chosen = [
            one
            for one in (run.in_order() if sequence is None else [run.summary(sequence)])
            if (run.run_id, one.key) not in seen
            and (one.standing == "failed" or not filters.failed)
            and (allowed is None or (run, one.sequence) in allowed)
            and all(any(label.label == tag.strip() for label in labels.of(one.sequence)) for tag in filters.tags)
        ]
        for pattern in filters.patterns:
            hits = search(run, pattern, [one.key for one in chosen], model_only=filters.model_only, may_fork=True)
            chosen = [one for one in chosen if one.key in hits]
        seen |= {(run.run_id, one.key) for one in chosen}
        yield from (Chosen(run, one) for one in chosen)
    given = {one.label for run, _ in asked for one in run.labels().current if one.label}
    for tag in (tag for tag in filters.tags if tag.strip() not in given):
        others = f" These were given: {shortened(', '.join(sorted(given)), 300)}." if given else ""
        workspace.warn(f"No episode has the tag '{tag}'.{others}")


def choose_branches(texts: Sequence[str], filters: Filters, workspace: Workspace) -> Iterator[Chosen]:
    """Yields the branches of the episodes that pass the filters, of which `failed` is about the branch itself."""
    for run, chosen in itertools.groupby(
        choose_episodes(texts, replace(filters, failed=False), workspace), lambda one: one.run
    ):
        episodes = {one.summary.sequence: one.summary for one in chosen}
        for branch in run.follow_ups.branches():
            if branch.sequence in episodes and (branch.summary.standing == "failed" or not filters.failed):
                yield Chosen(run, episodes[branch.sequence], branch)


def finished_episodes(texts: Sequence[str], filters: Filters, workspace: Workspace) -> dict[Run, list[Result]]:
    """Returns each run that is named, with the results of its chosen episodes that count towards its score."""
    chosen = list(choose_episodes(texts, filters, workspace))
    runs = {run.run_id: run for run, _ in _asked(texts, workspace)} | {one.run.run_id: one.run for one in chosen}
    keys = {(one.run.run_id, one.summary.key) for one in chosen}
    return {run: [one for one in run.results if (run.run_id, one.key) in keys] for run in runs.values()}


def _asked(texts: Sequence[str], workspace: Workspace) -> list[tuple[Run, int | None]]:
    """Returns each run with the sequence that was asked for, if any. All are named together, so no two look alike."""
    parts = [workspace.split_episode(text) for text in texts]
    named = {run.path: run for run in workspace.find_all(text for text, _ in parts)}
    if len(parts) == 1 and (parts[0][1] is None or len(named) == 1):
        return [(run, parts[0][1]) for run in named.values()]
    return [
        (named[run.path], sequence)
        for text, sequence in parts
        for run in (workspace.find_all([text]) if sequence is None else [workspace.find(text)])
    ]


def _meeting(condition: str, runs: Sequence[Run], workspace: Workspace) -> set[tuple[Run, int]]:
    """Returns the run and the sequence of each episode that meets the condition."""
    from pbench.index.query import episodes_where  # DuckDB is slow to import

    for run in (run for run in runs if not run.run_id):
        raise Refusal(f"{run.name} is damaged. `pbench runs` says how.")
    index, ids = workspace, {run.path: run.run_id for run in without_merged_shards(without_copies(workspace.folders()))}
    with ExitStack() as held:
        if not all(run.path in ids for run in runs):  # the index lacks some, so they get one for the moment
            index = workspace.linked(runs, (), held.enter_context(scratch_folder()))
            ids = {link.path.readlink(): link.run_id for link in index.folders()}  # the reference's go by their place
        answer = episodes_where(index, condition, [ids[run.path] for run in runs])
    for problem in answer.problems:
        workspace.warn(problem)
    return {(run, sequence) for run in runs for run_id, sequence in answer.rows if run_id == ids[run.path]}
