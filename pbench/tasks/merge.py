"""Joins shards into one run, which is then like any other."""

import itertools
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from msgspec import structs

from pbench.config import shown
from pbench.errors import Refusal
from pbench.files import to_json, whole_lines
from pbench.jobs.task import TaskEntry
from pbench.runs.workspace import Workspace
from pbench.store.folder import RunFolder, TaskFolder, run_lock, runs_under
from pbench.store.journal import JournalWriter, read_event
from pbench.store.labels import carry_labels
from pbench.store.provenance import current_provenance
from pbench.store.records import Launched, LaunchLimits, RunInfo, Served, describe_differences, now
from pbench.store.state import RunState, TaskState, load_state
from pbench.store.status import Status, read_status, write_status
from pbench.tasks.evaluate import Evaluation
from pbench.tasks.resume import for_mode, free_path, job_folder


def shards_named(names: Sequence[str], workspace: Workspace) -> list[RunFolder]:
    """Returns the runs that RUN arguments name. One that means several runs stands for the shards among them."""
    shards = []
    for name in names:
        runs = workspace.find_all([name], with_shards=True)
        shards += [run.folder for run in runs if (run.info and run.info.shard) or not run.run_id] or [runs[0].folder]
    return shards


def merge(shards: Sequence[RunFolder], output_dir: Path, log_dir: Path, same_weights: bool = False) -> RunFolder:
    """Joins shards into one run, and leaves them as they are. Merging again gives that run, unless they went on."""
    shards = _one_of_each(shards)
    identity = shards[0].info.identity
    parent = job_folder(output_dir, identity)
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as locks:
            locks.enter_context(FileLock(parent / ".merge.lock"))
            for left in parent.glob(".*.merging"):  # by a merge that was killed
                shutil.rmtree(left, ignore_errors=True)
            for shard in shards:
                locks.enter_context(run_lock(shard))
            states = list(map(load_state, shards))
            terms = _common_terms(shards, states)
            earlier = _earlier_merges(shards, parent)
            if earlier and _events(earlier[-1]) >= sum(map(_events, shards)):
                _carry_work(shards, earlier[-1])
                return earlier[-1]
            if not same_weights:
                _require_one_checkpoint(states)
            path = free_path(parent, f"merged_{datetime.now(UTC):%Y-%m-%d-%H-%M-%S}")
            info = structs.replace(
                shards[0].info,
                run_id=uuid.uuid4().hex[:12],
                created=now(),
                shard=None,
                terms=terms,
                provenance=current_provenance(),
                same_weights=same_weights,
                merged_from=tuple(folder.info.run_id for folder in (*shards, *earlier)),
            )
            return _join(shards, earlier, info, path, for_mode(log_dir, identity).joinpath(*path.parts[-3:]))
    except OSError as error:
        raise Refusal(f"Cannot write {error.filename or parent}: {error.strerror}. The shards are unharmed.") from None


def _one_of_each(shards: Sequence[RunFolder]) -> list[RunFolder]:
    """Returns the shards in order, or refuses them unless they are all of one run's, each once, and have ended."""
    by_task, first = defaultdict(list), shards[0]
    for folder in shards:
        if not folder.is_ours or folder.info.shard is None:
            raise Refusal(f"{shown(folder.path)} is not a shard: pbench did not run it with --total-tasks.")
        assert first.info.shard is not None
        total = folder.info.shard.total_tasks
        differences = describe_differences(first.info.identity, folder.info.identity)
        if differences or total != first.info.shard.total_tasks:
            raise Refusal(
                f"{shown(folder.path)} is of another run than {shown(first.path)}: "
                f"it differs in {differences or 'the number of shards'}."
            )
        by_task[folder.info.shard.task_id].append(folder)
    for task, folders in by_task.items():
        if len(folders) > 1:
            raise Refusal(f"Shard {task} is doubled: {' and '.join(shown(one.path) for one in folders)}. Name one.")
    if missing := [str(task) for task in range(total) if task not in by_task]:
        which = f"Shard {missing[0]} of {total} is" if len(missing) == 1 else f"Shards {', '.join(missing)} are"
        raise Refusal(f"{which} missing. Run with --task-id {missing[0]} --total-tasks {total}, and merge again.")
    shards = [by_task[task][0] for task in range(total)]
    for task, shard in enumerate(shards):
        state = read_status(shard).state
        if state not in ("finished", "incomplete"):
            remedy = "Wait for it." if state == "running" else f"Resume it: pbench run --resume {shard.info.run_id}"
            raise Refusal(f"Shard {task} has not ended: it is {state}. {remedy}")
    return shards


def _require_one_checkpoint(states: Sequence[RunState]) -> None:
    for (first, one), (second, other) in itertools.combinations(enumerate(state.weights for state in states), 2):
        if change := one.conflict_with(other):
            raise Refusal(
                f"Shard {second} is of another checkpoint than shard {first}: {change}. "
                "If they are the same weights, add --same-weights."
            )


def _common_terms(shards: Sequence[RunFolder], states: Sequence[RunState]) -> LaunchLimits:
    """Returns the terms of the widest launch. Every shard must have tried all of its share of them."""
    whole = structs.replace(shards[0].info, shard=None)
    terms = max((one for state in states for one in state.terms()), key=lambda one: len(whole.sequences(one)))
    for task, (shard, state) in enumerate(zip(shards, states, strict=True)):
        tried = {one.sequence for one in state.episodes.values() if one.result or one.fault}
        if untried := set(shard.info.sequences(terms)) - tried:
            raise Refusal(
                f"Shard {task} ({shown(shard.path)}) lacks {len(untried):,} of its episodes. "
                "Resume it with the --sample and --repeats of the others."
            )
    return terms


def _earlier_merges(shards: Sequence[RunFolder], parent: Path) -> list[RunFolder]:
    """Returns the runs that were merged from these shards before, oldest first."""
    ids = {shard.info.run_id for shard in shards}
    merged = [folder for folder in runs_under(parent) if folder.path.name.startswith("merged_") and folder.is_ours]
    return sorted((one for one in merged if ids <= set(one.info.merged_from)), key=lambda one: one.info.created)


def _events(folder: RunFolder) -> int:
    return sum(1 for _ in whole_lines(folder.journal_file))


def _join(
    shards: Sequence[RunFolder], earlier: Sequence[RunFolder], info: RunInfo, path: Path, log_folder: Path
) -> RunFolder:
    inputs, hidden = shards[0].read_inputs(), path.with_name(f".{info.run_id}.merging")
    try:
        draft = RunFolder.create(hidden, info, inputs)
        logs = os.path.relpath(log_folder, path)
        with draft.journal_file.open("wb") as journal:
            journal.writelines(_moved(line, logs) for shard in shards for _, line in whole_lines(shard.journal_file))
            journal.flush()
            os.fsync(journal.fileno())
        entry = TaskEntry(
            kind=Evaluation.kind,
            folder=str(draft.path),
            name="",
            identity=info.identity,
            terms=info.terms,
            api_base=None,
            log_folder=str(log_folder),
        )
        run = Evaluation(entry, info, inputs)
        run.repair()  # which derives all else by replay
        write_status(draft, run.whole_status(Status(state=run.state.outcome or "stopped", updated=now())))
        _carry_work([*earlier, *shards], draft)
        hidden.rename(path)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
    return RunFolder(path)


def _carry_work(sources: Sequence[RunFolder], merged: RunFolder) -> None:
    """Adds the sources' labels, and the episodes of their tasks that the merged run lacks."""
    carry_labels(sources, merged)
    for task in (task for source in sources for task in source.tasks()):
        (own := TaskFolder(merged.tasks_folder / task.path.name)).create_task(task.task)
        with run_lock(own):
            state = TaskState.fold(own)
            if lacking := TaskState.fold(task).episodes.keys() - state.episodes.keys():
                with closing(JournalWriter(own.journal_file, state.size)) as journal:
                    for _, line in whole_lines(task.journal_file):
                        with suppress(ValueError):  # its episode stays open, and is asked again
                            if isinstance(event := read_event(line), Launched | Served) or event.episode in lacking:
                                journal.write(event)
                    journal.sync()


def _moved(line: bytes, log_folder: str) -> bytes:
    if line.startswith(b'{"event":"launched"') and isinstance(event := read_event(line), Launched):
        return to_json(structs.replace(event, log_folder=log_folder)) + b"\n"
    return line
