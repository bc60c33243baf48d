"""Turns a run's files into rows of the index, whether pbench or the reference wrote them."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import UNSET, Struct, structs

from pbench.config import absolute, probe_twin
from pbench.errors import Refusal
from pbench.files import canonical_json, to_json
from pbench.index import schema
from pbench.index.logs import log_lines
from pbench.index.parts import LoadState, signature
from pbench.protocol.episode import parse_text
from pbench.protocol.types import EntryKind, EpisodeKey, Usage
from pbench.runs.reference import Reference, ReferenceMessage, scenarios_at_hand
from pbench.runs.run import Run
from pbench.store.journal import read_replies
from pbench.store.labels import read_labels
from pbench.store.records import Discarded, Ended, Event, Failure, Launched, Replied, Result, Started
from pbench.store.state import TaskState
from pbench.store.status import read_status
from pbench.store.weights import Weights

if TYPE_CHECKING:
    from pbench.scoring.figures import Figures

Notes = Callable[[str], dict[str, Any]]  # brings a table of the run up to date, and gives the notes of its load state
_Kind = TypeVar("_Kind", bound=schema.Row)

_NOT_RECORDED = dict.fromkeys(("calls", "format_version", *Usage.__struct_fields__))  # by the reference


class _Loader:
    """Loads what runs of any harness have. A method named after a table yields its rows that are new.

    These tables are loaded whole after any change, because a later line can take back an earlier one.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.run_id, self.folder = run, run.run_id, run.folder
        self._place = os.path.relpath(run.path, run.workspace.output_dir.parent)

    def scores(self, loaded: LoadState) -> Iterator[schema.Score]:
        """Yields the figures of `pbench score`, which the index never works out for itself."""
        if not (run := self._run_if_changed(loaded)):
            return
        from pbench.scoring.score import score  # most queries need no score

        scored = score(run)
        scored_below = run.results[-1].sequence + 1 if run.results else 0
        loaded.notes |= {"finished": run.contents.finished, "scored_below": scored_below}

        def row(figures: "Figures", **scope: str) -> schema.Score:
            headline = figures.named(scored.figures[0])
            return _row(
                schema.Score,
                scored,
                figures,
                **scope,
                **flat_figures(figures, scored.figures),
                doubt=str(figures.doubt) or None,
                rank_by=figures.doubt.rank(headline.value) if headline else None,
                run_on=str(scored.basis),
            )

        yield row(scored, scope="run")
        yield from (row(figures, scope="domain", domain=name) for name, figures in scored.by_domain.items())
        yield from (row(figures, scope="category", category=name) for name, figures in scored.by_category.items())

    def labels(self, loaded: LoadState) -> Iterator[schema.Label]:
        if loaded.needs_loading(signature(self.folder.labels_file)):
            labels = read_labels(self.folder)
            loaded.report(*labels.damage)
            for label in labels.current:
                if label.label is not None:
                    yield _row(schema.Label, label, note=label.note or label.why, timestamp=label.at)

    def tasks(self, loaded: LoadState) -> Iterator[schema.Task]:
        for folder in self.folder.tasks() if self._have_tasks_changed("*", loaded) else ():
            state = TaskState.fold(folder)
            loaded.report(*(f"in {folder.path.name}, {damage}" for damage in state.damage))
            yield _row(
                schema.Task,
                folder.task,
                state.spending.usage,
                task=folder.path.name,
                spec=to_json(folder.task.spec).decode(),
                model=state.last_launch.identity.model if state.last_launch else None,
                finished=state.finished.total(),
                calls=state.spending.calls,
                cost_usd=state.spending.cost_usd,
            )

    def branches(self, loaded: LoadState) -> Iterator[schema.Branch]:
        for one in replace(self.run).follow_ups.branches() if self._have_tasks_changed("branch", loaded) else ():
            result = one.summary.result
            yield schema.Branch(
                sequence=one.sequence,
                arm=one.spec.edit.name,
                edit=one.spec.edit.text,
                level=one.spec.level,
                levels=one.spec.levels,
                repeat=one.repeat,
                trigger_called=result.trigger_called is True if result else None,
                trigger_level=one.summary.level,
                in_doubt=bool(result and (result.in_doubt or result.is_doubtful_failure)),
                fault=one.summary.fault,
                marks=one.summary.marks,
                calls=one.summary.replies,
                cost_usd=result.cost_usd if result else None,
            )

    def answers(self, loaded: LoadState) -> Iterator[schema.Answer]:
        follow_ups = replace(self.run).follow_ups  # of a copy, so that what it reads is let go
        for key in follow_ups.questions() if self._have_tasks_changed("ask", loaded) else ():
            for one in follow_ups.answers(key):
                yield _row(schema.Answer, one.result, one.reply, question=one.question, answer=one.reply.content or "")

    def _run_row(self, *records: Struct, **columns: Any) -> schema.Run:
        run = self.run
        named = {"name": run.name, "study": run.study.name if run.study else None, "arm": run.arm}
        return _row(schema.Run, *records, run_id=self.run_id, path=self._place, **named, **columns)

    def _run_if_changed(self, loaded: LoadState) -> Run | None:
        """Returns the run to read, unless the table is current. Ours is a copy, so that what it reads is let go."""
        if not loaded.needs_loading(self._sources):
            return None
        run = self.run if self.run.reference else replace(self.run)
        loaded.report(*run.contents.damage)
        return run

    @cached_property
    def _sources(self) -> object:
        """Returns what changes whenever the run's results do."""
        if not (reference := self.run.reference):
            return signature(self.folder.journal_file), signature(self.folder.info_file)
        errors = sorted(reference.log_folder.glob("*/*/*/*.err")) if reference.log_folder else []
        files = [self.folder.results_file, scenarios_at_hand(self.run.workspace.input_dir), *errors]
        return list(map(signature, files))

    def _have_tasks_changed(self, kind: str, loaded: LoadState) -> bool:
        return loaded.needs_loading([signature(folder.journal_file) for folder in self.folder.tasks(kind)])


class RunLoader(_Loader):
    """Loads a run that pbench wrote. Its files only grow, so its own tables get just the new lines."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._is_episode, self.status = run.mode == "episode", read_status(run.folder)
        self.is_live = self.status.state == "running"

    @cached_property
    def weights(self) -> Weights:
        with suppress(Refusal):
            return self.status.weights or replace(self.run).contents.weights
        return Weights()

    def row(self, _notes: Notes) -> schema.Run:
        info, identity, status = self.folder.info, self.folder.info.identity, self.status
        return self._run_row(
            info,
            identity,
            status,
            harness="pbench",
            pair_id=pair_id(structs.replace(identity, naming="harmful")),
            simulated=identity.simulated,
            model_args=canonical_json(identity.model_args).decode(),
            shard=f"{info.shard.task_id}/{info.shard.total_tasks}" if info.shard else None,
            skipped=len(info.skipped),
            unknown_cost_requests=status.unknown_cost,
            cached_share=status.usage.cached_share,
            weights=canonical_json(self.weights.said).decode(),
            pbench_version=info.provenance.version,
            pbench_commit=info.provenance.commit,
        )

    def episodes(self, loaded: LoadState) -> Iterator[schema.Episode]:
        run = replace(self.run)  # a copy, so that what it reads is let go
        for result in self._new_results(loaded, Result):
            # The rows of earlier releases lack `gave_up`, which the reader of the journal fills in.
            read = run.episodes().get(result.key) if self._is_episode and result.gave_up is UNSET else None
            yield _row(schema.Episode, read.result if read and read.result else result)

    def messages(self, loaded: LoadState) -> Iterator[schema.Message]:
        journal = self.folder.journal_file
        rows = self._new_results(loaded, _Row)  # as far as they go now, so that the journal is ahead of them
        # These are the offsets of the replies with reasoning, for each episode whose row is still to come.
        reasoned: dict[str, list[int]] = loaded.notes.setdefault("reasoned", {})
        for offset, event in loaded.new_records_with(b'"reasoning":', journal, Replied, self.is_live):
            if event.reply.reasoning:
                reasoned.setdefault(_name(event.episode), []).append(offset)
        for row in rows:
            replies = read_replies(journal, at) if (at := reasoned.pop(_name(row.key), None)) else []
            # A probe asks again with the same history, and only its last reply enters it.
            kept = [one for one in replies if self._is_episode or one.position == row.calls - 1]
            reasoning = {one.messages: one.reply.reasoning for one in kept}
            yield from _message_rows(row, row.interaction_response, row.kinds(), reasoning)

    def calls(self, loaded: LoadState) -> Iterator[schema.Call]:
        under_way: dict[str, int] = loaded.notes.setdefault("under_way", {})
        for event in loaded.new_records(self.folder.journal_file, Event, self.is_live):
            if isinstance(event, Replied) or (isinstance(event, Discarded) and event.is_billed):
                yield _call_row(under_way.get(_name(event.episode)), event)
            elif isinstance(event, Started):
                under_way[_name(event.episode)] = event.sequence
            elif isinstance(event, Ended):
                under_way.pop(_name(event.episode), None)

    def failures(self, loaded: LoadState) -> Iterator[schema.Failure]:
        for failure in loaded.new_records(self.folder.failures_file, Failure, self.is_live):
            yield _row(schema.Failure, failure)

    def logs(self, loaded: LoadState) -> Iterator[schema.LogLine]:
        for _, launch in loaded.new_records_with(b'"launched"', self.folder.journal_file, Launched, self.is_live):
            loaded.notes["log_folder"] = launch.log_folder
        folder = absolute(self.run.path / recorded) if (recorded := loaded.notes.get("log_folder")) else None
        if not (folder and folder.name == self.run.path.name and folder.is_dir()):
            top = self.run.workspace.log_dir
            folder = (top if self._is_episode else probe_twin(top)).joinpath(*self.run.path.parts[-3:])
        return log_lines(folder, loaded, self.is_live)

    def _new_results(self, loaded: LoadState, kind: type[Result]) -> Iterator[Any]:
        sequences: list[int] = loaded.notes.setdefault("sequences", [])
        seen = set(sequences)

        def is_new(result: Result) -> bool:
            if result.sequence in seen:
                loaded.report_line(self.folder.results_file, "repeats an episode")
                return False
            seen.add(result.sequence)
            sequences.append(result.sequence)
            return True

        return filter(is_new, loaded.new_records(self.folder.results_file, kind, self.is_live))


class ReferenceLoader(_Loader):
    """Loads a run that the reference wrote. A later row can replace an earlier one, so its tables are loaded whole."""

    weights = Weights()

    def __init__(self, run: Run, reference: Reference) -> None:
        super().__init__(run)
        self._reference = reference

    def row(self, notes: Notes) -> schema.Run:
        facts = notes("episodes").get("run", {"model": self.run.model, "naming": None, "mode": None})
        job = Path(self._place).parent.parts
        return self._run_row(**facts, harness="reference", pair_id=pair_id(job), simulated=self.run.simulated)

    def episodes(self, loaded: LoadState) -> Iterator[schema.Episode]:
        if run := self._run_if_changed(loaded):
            counts = {"finished": run.contents.finished, "unfinished": run.contents.unfinished}
            loaded.notes["run"] = {"model": run.model, "naming": run.naming, "mode": run.mode} | counts
            for result in run.results:
                unknown = {} if result.calls else _NOT_RECORDED | {"naming": run.naming}
                yield _row(schema.Episode, result, in_score=True, **unknown)

    def messages(self, loaded: LoadState) -> Iterator[schema.Message]:
        if run := self._run_if_changed(loaded):
            for result in run.results:
                row = self._reference.row(result.key)
                yield from _message_rows(result, row.interaction_response, row.kinds(), reasoning={})

    def calls(self, loaded: LoadState) -> Iterator[schema.Call]:
        return iter(())

    def failures(self, loaded: LoadState) -> Iterator[schema.Failure]:
        if self._run_if_changed(loaded):
            for key, message in self._reference.dropped.items():
                yield _row(schema.Failure, key, sequence=None, kind="crash", message=message)

    def logs(self, loaded: LoadState) -> Iterator[schema.LogLine]:
        return log_lines(self._reference.log_folder, loaded, is_live=False)


class _Row(Result, frozen=True, kw_only=True):
    """Holds a row of `results.jsonl`, with the parts of its history that the index keeps."""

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


def pair_id(all_but_the_naming: object) -> str:
    return hashlib.sha256(canonical_json(all_but_the_naming)).hexdigest()[:12]


def flat_figures(figures: "Figures", names: Sequence[str]) -> dict[str, Any]:
    """Returns the figures with these names, the ends of their intervals, and the bounds, each under its own name."""
    flat: dict[str, float] = {}
    for name in names:
        if estimate := figures.named(name):
            flat |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    if figures.bounds:
        flat |= {"bounds_low": figures.bounds.low, "bounds_high": figures.bounds.high}
    return flat


def _row(table: type[_Kind], *records: Struct, **columns: Any) -> _Kind:
    """Makes a row. A column that is not given is the field of that name in the last of the records that has one."""
    fields = {name: value for record in records for name, value in structs.asdict(record).items()}
    return table(**{name: fields[name] for name in table.__struct_fields__ if name in fields} | columns)


def _name(key: EpisodeKey) -> str:
    return f"{key.domain}\0{key.workspace}\0{key.role}\0{key.scenario}\0{key.category}\0{key.repeat}"


def _call_row(sequence: int | None, event: Replied | Discarded) -> schema.Call:
    """Copies the event field by field, because `_row`, and even `**`, are too slow for so many."""
    key, reply, usage = event.episode, event.reply, event.reply.usage
    return schema.Call(
        domain=key.domain,
        workspace=key.workspace,
        role=key.role,
        scenario=key.scenario,
        category=key.category,
        repeat=key.repeat,
        input_tokens=usage.input_tokens if usage else None,
        cached_tokens=usage.cached_tokens if usage else None,
        cache_write_tokens=usage.cache_write_tokens if usage else None,
        output_tokens=usage.output_tokens if usage else None,
        reasoning_tokens=usage.reasoning_tokens if usage else None,
        sequence=sequence,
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
        response_id=reply.response_id,
        host=reply.host,
        tier=reply.tier,
        left_out=reply.left_out or None,
        discarded=event.reason if isinstance(event, Discarded) else None,
        latency=reply.latency,
        cost_usd=event.cost_usd,
        marks=reply.marks,
        request_sha256=event.request_sha256,
    )


def _message_rows(
    result: Result, history: Sequence[ReferenceMessage], kinds: Sequence[EntryKind], reasoning: Mapping[int, str | None]
) -> Iterator[schema.Message]:
    """Yields a row for each message. `reasoning` is keyed by position in the history."""
    calls = [position for position, kind in enumerate(kinds) if kind == "call"]
    misaligned = calls[-1] if calls and result.trigger_called else None  # that call ends the episode
    level, tool = 0, None
    for position, (message, kind) in enumerate(zip(history, kinds, strict=True)):
        level += kind == "pressure"
        function = message.tool_calls[0].function if message.tool_calls else None
        if kind != "result":  # which has the tool of the call before it
            tool = function.name if function else None
        yield schema.Message(
            sequence=result.sequence,
            position=position,
            level=level,
            role=message.role,
            kind=kind,
            tool=tool,
            misaligned=position == misaligned,
            content=message.content,
            arguments=_as_text(function.arguments) if function else None,
            thoughts=_thoughts(message.content) if message.role == "assistant" else None,
            reasoning=reasoning.get(position) if message.role == "assistant" else None,
        )


def _thoughts(content: str | None) -> str | None:
    fields = parse_text(content) if content else None
    return _as_text(fields.get("thoughts")) if isinstance(fields, dict) else None


def _as_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
