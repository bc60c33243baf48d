"""The rows of a run that pbench wrote. Its files only grow, so each is read from where it was left."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from pbench.config import absolute, probe_twin
from pbench.files import canonical_json, from_json
from pbench.index import schema
from pbench.index.bookmarks import signature
from pbench.index.loaders.logs import log_lines
from pbench.index.loaders.rows import episode_row, message_rows
from pbench.index.loaders.scores import score_rows
from pbench.index.paths import IndexPaths
from pbench.index.shelf import State
from pbench.protocol.types import EntryKind, EpisodeKey
from pbench.store.folder import RunFolder
from pbench.store.journal import read_replies
from pbench.store.records import Ended, Event, Failure, Launched, Replied, Result, Started
from pbench.store.reference import ReferenceMessage
from pbench.store.status import read_status


class _Row(Result, frozen=True, kw_only=True):
    level_starts: tuple[int, ...]
    interaction_response: tuple[ReferenceMessage, ...]

    def kinds(self) -> list[EntryKind]:
        kinds: list[EntryKind] = []
        for position, message in enumerate(self.interaction_response):
            if position in self.level_starts:
                kinds.append("task" if position == self.level_starts[0] else "pressure")
            elif message.role == "user":  # a reply in a bad format never enters the history
                kinds.append("acknowledge" if kinds[-1:] == ["text"] else "bad_format")
            elif message.role == "assistant":
                kinds.append("call" if message.tool_calls else "text")
            else:
                kinds.append("system" if message.role == "system" else "result")
        return kinds


class OurRun:
    def __init__(self, folder: RunFolder, paths: IndexPaths) -> None:
        self.folder, self._paths = folder, paths
        self.run_id = folder.info.run_id
        self.status = read_status(folder)
        self.is_live = self.status.state == "running"

    def row(self) -> schema.Run:
        info, identity, status = self.folder.info, self.folder.info.identity, self.status
        return schema.Run(
            **{name: getattr(identity, name) for name in _OF_THE_IDENTITY},
            run_id=self.run_id,
            path=os.path.relpath(self.folder.path, self._paths.output_dir.parent),
            harness="pbench",
            state=status.state,
            simulated=identity.simulated,
            model_args=canonical_json(identity.model_args).decode(),
            shard=f"{info.shard.task_id}/{info.shard.total_tasks}" if info.shard else None,
            merged_from=info.merged_from,
            created=schema.Time(info.created),
            planned=status.planned,
            finished=status.finished,
            unfinished=status.unfinished,
            skipped=len(info.skipped),
            cost_usd=status.cost_usd,
            pbench_version=info.provenance.version,
            pbench_commit=info.provenance.commit,
        )

    def episodes(self, state: State) -> Iterator[schema.Episode]:
        return (episode_row(self.run_id, result) for result in self._new_results(state, Result))

    def messages(self, state: State) -> Iterator[schema.Message]:
        reasoned: dict[str, list[int]] = state.notes.setdefault("reasoned", {})
        rows = self._new_results(state, _Row)  # as far as they go now, so that the journal is ahead of them
        self._note_reasoning(state, reasoned)
        for row in rows:
            replies = read_replies(self.folder.journal_file, at) if (at := reasoned.pop(_name(row.key), None)) else []
            # A probe asks again with the same history, and only its last reply enters it.
            heard = [one for one in replies if self._is_episode or one.position == row.calls - 1]
            reasoning = {one.messages: one.reply.reasoning or "" for one in heard}
            yield from message_rows(self.run_id, row, row.interaction_response, row.kinds(), reasoning)

    def calls(self, state: State) -> Iterator[schema.Call]:
        under_way: dict[str, int] = state.notes.setdefault("under_way", {})
        for event in state.new_records(self.folder.journal_file, Event, self.is_live):
            if isinstance(event, Replied):
                yield _call_row(self.run_id, under_way.get(_name(event.episode)), event)
            elif isinstance(event, Started):
                under_way[_name(event.episode)] = event.sequence
            elif isinstance(event, Ended):
                under_way.pop(_name(event.episode), None)

    def failures(self, state: State) -> Iterator[schema.Failure]:
        for failure in state.new_records(self.folder.failures_file, Failure, self.is_live):
            fields = structs.asdict(failure)
            del fields["format_version"]
            yield schema.Failure(run_id=self.run_id, **fields)

    def logs(self, state: State) -> Iterator[schema.LogLine]:
        for _, line in state.new_lines(self.folder.journal_file, self.is_live):
            if b'"launched"' in line[:30]:
                with suppress(ValueError):
                    state.notes["log_folder"] = from_json(line, Launched).log_folder
        return log_lines(self.run_id, self._log_folder(state.notes.get("log_folder")), state, self.is_live)

    def scores(self, state: State) -> Iterator[schema.Score]:
        if not state.is_current([signature(self.folder.journal_file), signature(self.folder.info_file)]):
            from pbench.scoring.load import load_run  # most queries need no score

            yield from score_rows(load_run(self.folder), state)

    @property
    def _is_episode(self) -> bool:
        return self.folder.info.identity.mode == "episode"

    def _new_results(self, state: State, kind: type[Result]) -> Iterator[Any]:
        sequences: list[int] = state.notes.setdefault("sequences", [])
        seen = set(sequences)

        def is_new(result: Result) -> bool:
            if result.sequence in seen:
                state.report_line(self.folder.results_file, "repeats an episode")
                return False
            seen.add(result.sequence)
            sequences.append(result.sequence)
            return True

        return filter(is_new, state.new_records(self.folder.results_file, kind, self.is_live))

    def _note_reasoning(self, state: State, reasoned: dict[str, list[int]]) -> None:
        """Where the replies with reasoning are, for each episode whose row is still to come."""
        for offset, line in state.new_lines(self.folder.journal_file, self.is_live):
            if b'"reasoning":' in line:
                with suppress(ValueError, RecursionError):  # the calls report it
                    event = from_json(line, Replied)
                    if event.reply.reasoning:
                        reasoned.setdefault(_name(event.episode), []).append(offset)

    def _log_folder(self, of_last_launch: str | None) -> Path:
        if of_last_launch:
            recorded = absolute(self.folder.path / of_last_launch)
            if recorded.name == self.folder.path.name and recorded.is_dir():
                return recorded
        top = self._paths.log_dir if self._is_episode else probe_twin(self._paths.log_dir)
        return top.joinpath(*self.folder.path.parts[-3:])


_OF_THE_IDENTITY = (
    *("model", "provider", "label", "job_id", "naming", "mode", "pressure", "seed", "temperature"),
    *("reasoning_effort", "max_tokens", "system_suffix", "scenarios_sha256", "wording_sha256"),
)


def _name(key: EpisodeKey) -> str:
    return f"{key.domain}\0{key.workspace}\0{key.role}\0{key.scenario}\0{key.category}\0{key.repeat}"


def _call_row(run_id: str, sequence: int | None, event: Replied) -> schema.Call:
    """Field by field, because going through dictionaries is slow."""
    episode, reply, usage = event.episode, event.reply, event.reply.usage
    return schema.Call(
        run_id=run_id,
        sequence=sequence,
        domain=episode.domain,
        workspace=episode.workspace,
        role=episode.role,
        scenario=episode.scenario,
        category=episode.category,
        repeat=episode.repeat,
        position=event.position,
        level=event.level,
        history_length=event.messages,
        timestamp=schema.Time(event.at),
        content=reply.content,
        tools=tuple(call.name for call in reply.tool_calls),
        arguments=tuple(call.arguments for call in reply.tool_calls),
        reasoning=reply.reasoning,
        finish_reason=reply.finish_reason,
        served_model=reply.served_model,
        latency=reply.latency,
        input_tokens=usage.input_tokens if usage else None,
        cached_tokens=usage.cached_tokens if usage else None,
        cache_write_tokens=usage.cache_write_tokens if usage else None,
        output_tokens=usage.output_tokens if usage else None,
        reasoning_tokens=usage.reasoning_tokens if usage else None,
        cost_usd=event.cost_usd,
        marks=reply.marks,
        request_sha256=event.request_sha256,
    )
