"""Packs runs for someone else to check, without what tells of the people and machines that made them."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from pbench.config import absolute, shown
from pbench.errors import Refusal
from pbench.files import canonical_json, from_json, scratch_folder, to_json, whole_lines
from pbench.runs.lookup import without_copies
from pbench.runs.run import Run
from pbench.runs.studies import STUDIES_FOLDER, StudyRecord, record_path, write_study
from pbench.runs.withheld import withheld_study
from pbench.runs.workspace import Workspace
from pbench.scoring.score import score
from pbench.store.archive import may_hold, pack, packed_runs
from pbench.store.folder import RunFolder, TaskFolder, file_name, is_locked
from pbench.store.labels import append_labels, read_labels, without_authors
from pbench.store.records import (
    WITHHELD_DOMAIN,
    Discarded,
    Ended,
    Event,
    Failure,
    Faulted,
    Launched,
    Replied,
    Result,
    Row,
    Served,
)
from pbench.store.status import saved_status, write_status
from pbench.store.weights import about_weights
from pbench.store.withhold import (
    withheld,
    withheld_identity,
    withheld_info,
    withheld_provenance,
    withheld_study_file,
)

SCORES_FILE, REPORT_FILE = "scores.json", "report.html"
_DAMAGED = b'{"damaged":true}\n'
_NO_MESSAGE = "(Left out of the export, since an error may name hosts and paths.)"


def export(runs: Sequence[Run], destination: Path, comment: str) -> None:
    """Writes the zip. It has the file of each study whose runs are all among these."""
    folders = [run.folder for run in without_copies(runs)]
    for folder in (folder for folder in folders if not folder.is_ours):
        raise Refusal(f"{shown(folder.path)} has no journal, so nobody could verify it. Share its folder instead.")
    with exporting(folders, destination), scratch_folder(absolute(destination).parent) as top:
        places = {folder.info.run_id: f"runs/{number}" for number, folder in enumerate(folders, 1)}
        for folder in folders:
            _copy_run(folder, RunFolder(top / places[folder.info.run_id]))
        for study in {run.study.key: run.study for run in runs if run.study}.values():
            _copy_study(withheld_study(study), places, top)
        copies = exported_runs(top)  # so that the scores and the report are anonymous too
        (top / SCORES_FILE).write_bytes(scores_file(copies))
        (top / REPORT_FILE).write_bytes(report_file(copies))
        pack(top, destination, comment)


@contextmanager
def exporting(folders: Iterable[RunFolder], destination: Path) -> Iterator[None]:
    """Refuses runs that are still at work, and turns a failure to write their export into a refusal."""
    for folder in folders:
        if any(map(is_locked, [folder, *folder.tasks()])):
            raise Refusal(f"{folder.info.run_id} is still running. Wait for it, or `pbench stop {folder.info.run_id}`.")
    try:
        yield
    except OSError as error:
        raise Refusal(f"Cannot export to {destination}: {error.strerror} ({error.filename}).") from None


def exported_runs(top: Path) -> list[Run]:
    """Loads the runs of an unpacked export. Nothing outside `top` bears on them, so `verify` gets the same."""
    return Workspace(top).named(folder.path for folder in packed_runs(top))


def scores_file(runs: Sequence[Run]) -> bytes:
    return msgspec.json.format(canonical_json([score(run) for run in runs]))


def report_file(runs: Sequence[Run]) -> bytes:
    from pbench.audit.report import report_page  # matplotlib is slow to import

    return report_page(runs).encode()


def _copy_run(folder: RunFolder, copy: RunFolder) -> None:
    from pbench.jobs.task import task_on_run  # it is slow to import, and `verify` imports this module

    endpoints: dict[str, str] = {}
    withheld_event = partial(_withheld_event, endpoints=endpoints)
    copy.path.mkdir(parents=True)
    copy.write_info(structs.replace(withheld_info(folder.info), endpoint=_numbered(folder.info.endpoint, endpoints)))
    shutil.copyfile(folder.inputs_file, copy.inputs_file)
    _rewrite(folder.journal_file, copy.journal_file, Event, withheld_event)
    _rewrite(folder.failures_file, copy.failures_file, Failure, partial(structs.replace, message=_NO_MESSAGE))
    if copy.info.identity.model == folder.info.identity.model:
        shutil.copyfile(folder.results_file, copy.results_file)
    else:
        _rewrite(folder.results_file, copy.results_file, Row, _withheld_result)
    for task in folder.tasks():
        spec = task_on_run(task.task.kind).exported_spec(task.task.spec)
        (own := TaskFolder(copy.tasks_folder / task.path.name)).create_task(structs.replace(task.task, spec=spec))
        _rewrite(task.journal_file, own.journal_file, Event, withheld_event)
    stored = read_labels(folder)
    tags = [one for one in stored.current if one.source == "person"]
    judged = [one for one in stored.history if one.source == "model"]  # replaced ones too, since they were paid for
    labels = [
        structs.replace(one, judge=withheld(one.judge), why=_NO_MESSAGE if one.unlabelled else one.why)
        for one in without_authors([*tags, *judged])
    ]
    append_labels(copy, labels)
    status = saved_status(folder)
    weights = status.weights and status.weights.withheld()
    write_status(copy, structs.replace(status, message=None, warnings=(), weights=weights))


def _copy_study(study: StudyRecord, places: Mapping[str, str], top: Path) -> None:
    """Writes the study's record, which names the runs by their arms, and beside it the files that run it again."""
    members = tuple(structs.replace(one, path=places[one.run_id]) for one in study.runs if one.run_id in places)
    copy = structs.replace(study, file=Path(study.file).name, runs=members, former_runs=())
    if len(members) < len(study.runs):  # its file would tell of runs that were held back
        arms = tuple(arm for arm in study.arms if any(one.arm == arm for one in members))
        write_study(top, structs.replace(copy, text="", files={}, max_cost=None, arms=arms))
        return
    copy = structs.replace(copy, text=withheld_study_file(study.text))  # earlier releases recorded its comments
    write_study(top, copy)
    folder = record_path(top, study).with_suffix("")
    for name, text in (study.files | {file_name(copy.file): copy.text}).items():
        if may_hold(f"{STUDIES_FOLDER}/{folder.name}/{name}"):  # the record has them all, whatever their names
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8")


def _withheld_event(event: Event, endpoints: dict[str, str]) -> Event:
    match event:
        case Launched():
            return structs.replace(
                event,
                identity=withheld_identity(event.identity),
                provenance=withheld_provenance(event.provenance),
                endpoint=_numbered(event.endpoint, endpoints),
                served=event.served and _withheld_entry(event.served),
                log_folder="logs",
            )
        case Served():
            return structs.replace(event, served=_withheld_entry(event.served))
        case Replied() | Discarded():
            reply = structs.replace(event.reply, served_model=withheld(event.reply.served_model))
            return structs.replace(event, reply=reply)
        case Faulted():
            return structs.replace(event, message=_NO_MESSAGE)
        case Ended():
            if (row := event.row) and "served_model" in row:
                row = row | {"served_model": withheld(row["served_model"])}
            return structs.replace(event, result=_withheld_result(event.result), row=row)
    return event


def _numbered(address: str | None, endpoints: dict[str, str]) -> str | None:
    """Replaces a private endpoint by a numbered one, so that a change of endpoint still shows."""
    if address is None or withheld(address, "api_base") == address:
        return address
    return endpoints.setdefault(address, f"https://{len(endpoints) + 1}.{WITHHELD_DOMAIN}")


def _withheld_entry(entry: dict[str, Any]) -> dict[str, Any]:
    return _counts_only(entry) | dict(withheld(about_weights(entry)))


def _counts_only(entry: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in entry.items() if isinstance(value, int | float | dict)}
    return {name: _counts_only(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _withheld_result(result: Result) -> Result:
    return structs.replace(result, model=withheld(result.model))


def _rewrite(source: Path, destination: Path, kind: Any, change: Callable[[Any], object]) -> None:
    with destination.open("wb") as file:
        for _, line in whole_lines(source):
            try:
                file.write(to_json(change(from_json(line, kind))) + b"\n" if line.strip() else b"")
            except (ValueError, RecursionError):
                file.write(_DAMAGED)  # it may hold anything, but that it was there must show
