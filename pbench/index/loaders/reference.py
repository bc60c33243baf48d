"""The rows of a run that the reference wrote. A later line can replace an earlier one, so a change reloads it."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from msgspec import structs

from pbench.index import schema
from pbench.index.bookmarks import signature
from pbench.index.loaders.logs import log_lines
from pbench.index.loaders.rows import episode_row, message_rows
from pbench.index.loaders.scores import score_rows
from pbench.index.paths import IndexPaths
from pbench.index.shelf import State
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


class TheirRun:
    def __init__(self, folder: RunFolder, paths: IndexPaths) -> None:
        self.folder, self._paths = folder, paths
        self.run_id = run_id(folder, paths.output_dir)
        self._log_folder = reference_log_folder(folder, paths.output_dir, paths.log_dir)

    def row(self, episodes: State) -> schema.Run:
        unread = {"model": model_folder_name(self.folder, self._paths.output_dir), "naming": None, "mode": None}
        facts = episodes.notes.get("run", unread)
        return schema.Run(
            **facts,
            run_id=self.run_id,
            path=os.path.relpath(self.folder.path, self._paths.output_dir.parent),
            harness="reference",
            simulated=facts["model"] == SIMULATED,
        )

    def episodes(self, state: State) -> Iterator[schema.Episode]:
        if self._needs_loading(state):
            run = self._run
            state.notes["run"] = {
                "model": run.model,
                "naming": run.naming,
                "mode": run.mode,
                "finished": len(run.results),
                "unfinished": len(run.dropped),
            }
            for result in run.results.values():
                unknown = {} if result.calls else _NOT_RECORDED | {"naming": run.naming}
                yield episode_row(self.run_id, result, in_score=True, **unknown)

    def messages(self, state: State) -> Iterator[schema.Message]:
        if self._needs_loading(state):
            for offset, result in self._run.results.items():
                row = read_reference_row(self.folder, offset)
                yield from message_rows(self.run_id, result, row.interaction_response, row.kinds(), reasoning={})

    def calls(self, state: State) -> Iterator[schema.Call]:
        return iter(())

    def failures(self, state: State) -> Iterator[schema.Failure]:
        if self._needs_loading(state):
            for dropped in self._run.dropped:
                episode = structs.asdict(dropped.episode)
                yield schema.Failure(
                    run_id=self.run_id, sequence=None, kind="crash", message=dropped.message, **episode
                )

    def logs(self, state: State) -> Iterator[schema.LogLine]:
        return log_lines(self.run_id, self._log_folder, state, is_live=False)

    def scores(self, state: State) -> Iterator[schema.Score]:
        if self._needs_loading(state):
            from pbench.scoring.load import from_reference  # most queries need no score

            yield from score_rows(from_reference(self.folder, self._run, self._paths.output_dir), state)

    def _needs_loading(self, state: State) -> bool:
        if state.is_current(self._sources):
            return False
        for damage in self._run.damage:
            state.report(damage)
        return True

    @cached_property
    def _sources(self) -> object:
        errors: list[Path] = sorted(self._log_folder.glob("*/*/*/*.err")) if self._log_folder else []
        return list(map(signature, (self.folder.results_file, scenarios_at_hand(self._paths.input_dir), *errors)))

    @cached_property
    def _run(self) -> ReferenceRun:
        return read_reference(self.folder, self._paths.output_dir, self._paths.log_dir, self._paths.input_dir)
