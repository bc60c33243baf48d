"""Chooses episodes across runs: by outcome, by tag, by a condition in SQL and by a pattern in their text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pbench.config import absolute, probe_twin
from pbench.errors import Refusal
from pbench.files import scratch_folder
from pbench.index.paths import IndexPaths
from pbench.store.find import run_id
from pbench.store.folder import RunFolder, file_name
from pbench.store.labels import Label, read_labels
from pbench.store.names import NamedRun
from pbench.store.reader import EpisodeSummary, RunReader
from pbench.store.resolve import resolve_run, resolve_runs, split_episode
from pbench.store.search import Pattern, search
from pbench.text import shortened

Warn = Callable[[str], None]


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
    run: NamedRun
    reader: RunReader
    summary: EpisodeSummary
    labels: Sequence[Label]


def choose_episodes(texts: Sequence[str], filters: Filters, paths: IndexPaths, warn: Warn) -> Iterator[Chosen]:
    """Yields the episodes of each RUN[:SEQUENCE] in turn, once each. A run is not read before its turn."""
    asked = _resolve(texts, paths.output_dir)
    runs = list({run.folder.path: run for run, _ in asked}.values())
    allowed = None if filters.where is None else _sequences_where(filters.where, runs, paths, warn)
    readers: dict[Path, tuple[RunReader, dict[int, list[Label]]]] = {}
    seen = set()
    for run, sequence in asked:
        if run.folder.path not in readers:
            readers[run.folder.path] = _open(run, paths, warn)
        reader, labels = readers[run.folder.path]
        chosen = [
            Chosen(run, reader, one, () if one.sequence is None else labels.get(one.sequence, ()))
            for one in (reader.in_order() if sequence is None else [reader.episode(sequence, run.name)])
            if (run.run_id, one.key) not in seen
            and (one.standing == "failed" or not filters.failed)
            and (allowed is None or one.sequence in allowed[run.folder.path])
        ]
        for tag in filters.tags:
            chosen = [one for one in chosen if any(label.label == tag.strip() for label in one.labels)]
        for pattern in filters.patterns:
            hits = search(
                reader, pattern, [one.summary.key for one in chosen], model_only=filters.model_only, may_fork=True
            )
            chosen = [one for one in chosen if one.summary.key in hits]
        seen |= {(run.run_id, one.summary.key) for one in chosen}
        yield from chosen
    given = {str(one.label) for _, labels in readers.values() for each in labels.values() for one in each}
    for tag in (tag for tag in filters.tags if tag.strip() not in given):
        others = f" These were given: {shortened(', '.join(sorted(given)), 300)}." if given else ""
        warn(f"No episode has the tag '{tag}'.{others}")


def _resolve(texts: Sequence[str], output_dir: Path) -> list[tuple[NamedRun, int | None]]:
    """Returns each run with the sequence that was asked for, if any. All are named together, so no two look alike."""
    parts = [split_episode(text, output_dir) for text in texts]
    named = {run.folder.path: run for run in resolve_runs([text for text, _ in parts], output_dir)}
    if len(parts) == 1 and (parts[0][1] is None or len(named) == 1):
        return [(run, parts[0][1]) for run in named.values()]
    return [
        (named[run.folder.path], sequence)
        for text, sequence in parts
        for run in (resolve_runs([text], output_dir) if sequence is None else [resolve_run(text, output_dir)])
    ]


def _open(run: NamedRun, paths: IndexPaths, warn: Warn) -> tuple[RunReader, dict[int, list[Label]]]:
    reader, labels = RunReader(run.folder, paths.output_dir, paths.log_dir), read_labels(run.folder)
    reader.catch_up()
    assert reader.source is not None
    for problem in (*reader.source.damage, *labels.damage):
        warn(f"In {run.name}, {problem}.")
    return reader, labels.by_sequence()


def _sequences_where(condition: str, runs: Sequence[NamedRun], paths: IndexPaths, warn: Warn) -> dict[Path, set[int]]:
    """Returns the sequences that meet the condition, by folder. Runs that the index lacks get one for the moment."""
    from pbench.index.query import check_condition, episodes_where, query  # DuckDB is slow to import

    def ask(index: IndexPaths, ids: dict[Path, str]) -> dict[Path, set[int]]:
        answer = episodes_where(index, condition, ids.values())
        for problem in answer.problems:
            warn(problem)
        return {path: {sequence for run, sequence in answer.rows if run == id_} for path, id_ in ids.items()}

    check_condition(condition)
    for run in (run for run in runs if run.run_id is None):
        raise Refusal(f"{run.name} is damaged. `pbench runs` says how.")
    ids = {run.folder.path: str(run.run_id) for run in runs}
    tops = (paths.output_dir, probe_twin(paths.output_dir))
    if all(any(map(path.is_relative_to, tops)) for path in ids):
        indexed = {absolute(paths.output_dir.parent / path) for (path,) in query(paths, "SELECT path FROM runs").rows}
        if indexed >= ids.keys():
            return ask(paths, ids)
    with scratch_folder() as folder:
        scratch = IndexPaths(Path(folder, "results"), Path(folder, "traj"))
        for number, run in enumerate(runs):
            link = scratch.output_dir / file_name(run.model) / str(number)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(run.folder.path)
            ids[run.folder.path] = run_id(RunFolder(link), scratch.output_dir)
        return ask(scratch, ids)
