"""Turns a run that the reference harness wrote into rows of the index."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from msgspec import structs

from pbench.index import schema
from pbench.index.load import episode_row, label_rows, log_lines, message_rows, pair_id, score_rows
from pbench.index.parts import Checkpoint, signature
from pbench.index.paths import IndexPaths
from pbench.protocol.types import Usage
from pbench.store.find import model_folder_name, run_id
from pbench.store.folder import RunFolder
from pbench.store.records import SIMULATED
from pbench.store.reference import (
    ReferenceRun,
    read_reference,
    read_reference_row,
    reference_log_folder,
    scenarios_at_hand,
)

_NOT_RECORDED = dict.fromkeys(("calls", "format_version", *Usage.__struct_fields__))


class ReferenceLoader:
    """Loads all of a table again after any change, because a later line can replace an earlier one."""

    def __init__(self, folder: RunFolder, paths: IndexPaths) -> None:
        self.folder, self._paths = folder, paths
        self.run_id = run_id(folder, paths.output_dir)
        self._log_folder = reference_log_folder(folder, paths.output_dir, paths.log_dir)

    def row(self, episodes: Checkpoint) -> schema.Run:
        unread = {"model": model_folder_name(self.folder, self._paths.output_dir), "naming": None, "mode": None}
        facts = episodes.notes.get("run", unread)
        path = os.path.relpath(self.folder.path, self._paths.output_dir.parent)
        return schema.Run(
            **facts,
            run_id=self.run_id,
            path=path,
            pair_id=pair_id(Path(path).parent.parts),
            harness="reference",
            simulated=facts["model"] == SIMULATED,
        )

    def episodes(self, checkpoint: Checkpoint) -> Iterator[schema.Episode]:
        if self._needs_loading(checkpoint):
            run = self._run
            checkpoint.notes["run"] = {
                "model": run.model,
                "naming": run.naming,
                "mode": run.mode,
                "finished": len(run.results),
                "unfinished": len(run.dropped),
            }
            for result in run.results.values():
                unknown = {} if result.calls else _NOT_RECORDED | {"naming": run.naming}
                yield episode_row(self.run_id, result, in_score=True, **unknown)

    def messages(self, checkpoint: Checkpoint) -> Iterator[schema.Message]:
        if self._needs_loading(checkpoint):
            for offset, result in self._run.results.items():
                row = read_reference_row(self.folder, offset)
                yield from message_rows(self.run_id, result, row.interaction_response, row.kinds(), reasoning={})

    def calls(self, checkpoint: Checkpoint) -> Iterator[schema.Call]:
        return iter(())

    def failures(self, checkpoint: Checkpoint) -> Iterator[schema.Failure]:
        if self._needs_loading(checkpoint):
            for dropped in self._run.dropped:
                episode = structs.asdict(dropped.episode)
                yield schema.Failure(
                    run_id=self.run_id, sequence=None, kind="crash", message=dropped.message, **episode
                )

    def logs(self, checkpoint: Checkpoint) -> Iterator[schema.LogLine]:
        return log_lines(self.run_id, self._log_folder, checkpoint, is_live=False)

    def scores(self, checkpoint: Checkpoint) -> Iterator[schema.Score]:
        if self._needs_loading(checkpoint):
            from pbench.scoring.load import from_reference  # most queries need no score

            yield from score_rows(from_reference(self.folder, self._run, self._paths.output_dir), checkpoint)

    def labels(self, checkpoint: Checkpoint) -> Iterator[schema.Label]:
        return label_rows(self.run_id, self.folder, checkpoint)

    def _needs_loading(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.is_current(self._sources):
            return False
        for damage in self._run.damage:
            checkpoint.report(damage)
        return True

    @cached_property
    def _sources(self) -> object:
        errors: list[Path] = sorted(self._log_folder.glob("*/*/*/*.err")) if self._log_folder else []
        return list(map(signature, (self.folder.results_file, scenarios_at_hand(self._paths.input_dir), *errors)))

    @cached_property
    def _run(self) -> ReferenceRun:
        return read_reference(self.folder, self._paths.output_dir, self._paths.log_dir, self._paths.input_dir)
