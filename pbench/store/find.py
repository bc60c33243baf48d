"""Finds the folders of runs, ours and the reference's, on disk."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pbench.config import absolute
from pbench.store.folder import TASKS_FOLDER, RunFolder

_FILES_OF_A_RUN = frozenset({"run.json", "journal.jsonl", "inputs.json.gz", "results.jsonl"})


def runs_under(top: Path) -> list[RunFolder]:
    return [RunFolder(path) for path, files in walk_output(top) if is_run(files)]


def walk_output(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder under `top` with its files. It follows links, once each, and skips hidden folders."""
    seen = set()
    for path, folders, files in os.walk(absolute(top), followlinks=True):
        if (real := os.path.realpath(path)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and not (name == TASKS_FOLDER and is_run(files)))
        yield Path(path), files


def is_run(files: Collection[str]) -> bool:
    return not _FILES_OF_A_RUN.isdisjoint(files)


def is_within_tasks(path: Path) -> bool:
    tops = (folder.parent for folder in (path, *path.parents) if folder.name == TASKS_FOLDER)
    return any((top / name).exists() for top in tops for name in _FILES_OF_A_RUN)
