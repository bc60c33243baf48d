"""The runs that a command's arguments name."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from pbench.audit.archive import Unpacked, is_archive, unpack
from pbench.errors import Refusal
from pbench.scoring.load import ScoredRun, load_run
from pbench.store.find import resolve_run
from pbench.store.folder import RunFolder


def open_named(name: str, output_dir: Path) -> Unpacked:
    """A zip stays unpacked until the command ends."""
    if not is_archive(name):
        return Unpacked([resolve_run(name, output_dir)], [])
    top = click.get_current_context().with_resource(tempfile.TemporaryDirectory(prefix="pbench-"))
    return unpack(Path(name), Path(top))


def named_folders(names: Sequence[str], output_dir: Path) -> list[RunFolder]:
    opened = [open_named(name, output_dir) for name in names]
    for problem in (problem for one in opened for problem in one.problems):
        raise Refusal(f"{problem} `pbench verify` says what was changed.")
    return [folder for one in opened for folder in one.runs]


def named_runs(names: Sequence[str], output_dir: Path, log_dir: Path, input_dir: Path | None) -> list[ScoredRun]:
    return [load_run(folder, output_dir, log_dir, input_dir) for folder in named_folders(names, output_dir)]
