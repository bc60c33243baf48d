"""Says which run is meant: of copies the furthest, of shards their merge, and of all runs those that a name finds."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from difflib import get_close_matches

from pbench.config import shown
from pbench.errors import Refusal
from pbench.runs.run import Run
from pbench.runs.studies import StudyRecord
from pbench.store.folder import RunFolder, file_name, is_locked
from pbench.store.journal import last_launch
from pbench.store.status import read_status
from pbench.store.withhold import was_withheld

LATEST = "latest"


def furthest_copy(copies: Sequence[RunFolder]) -> RunFolder:
    """Returns the copy of a run that is running, or else the one with the most replies, and then the most labels.

    Of equals it is the one that lies where pbench made it, and then the first.
    """

    def progress(folder: RunFolder) -> tuple[int, ...]:
        status, identity = read_status(folder), folder.info.identity
        labels = folder.labels_file.stat().st_size if folder.labels_file.exists() else 0
        is_whole = folder.journal_file.exists() and folder.inputs_file.exists()
        is_in_place = folder.path.parts[-3:-1] == (
            file_name(identity.model.replace("/", "-")),
            file_name(identity.job_id),
        )
        replies = status.calls if folder.journal_file.exists() else -1
        return is_locked(folder), replies, status.finished, is_whole, labels, is_in_place, -len(folder.path.parts)

    return max(copies, key=progress) if len(copies) > 1 and copies[0].is_ours else copies[0]


def without_copies(runs: Iterable[Run]) -> list[Run]:
    """Returns the furthest copy of each run, where its first copy stood."""
    copies: defaultdict[object, dict[RunFolder, Run]] = defaultdict(dict)
    for run in runs:
        copies[run.run_id if run.info else run.path][run.folder] = run
    return [alike[furthest_copy(list(alike))] for alike in copies.values()]


def without_merged_shards(runs: Sequence[Run]) -> list[Run]:
    """Leaves out the runs that another of these was merged from."""
    merged = {run_id for run in runs if run.info for run_id in run.info.merged_from}
    return [run for run in runs if run.run_id not in merged]


class UnknownRun(Refusal):
    """No run has the name that was given."""


def runs_called(text: str, runs: Sequence[Run], studies: Sequence[StudyRecord], where: str) -> list[Run]:
    """Returns the runs that have `text` as a name of any kind, the oldest first, or else the one whose id starts so."""
    runs = sorted((run for run in runs if run.run_id), key=time_created)  # a damaged run must not hide the others
    words = {run: _shared_names(run, studies) for run in runs}
    if runs and text == LATEST:
        words[_latest(runs)].add(LATEST)
    named = [run for run in runs if text in words[run]]
    named = named or [run for run in runs if text == run.name]
    named = named or [run for run in runs if text == run.name_with_naming]
    named = named or [run for run in runs if _has_all_words(run, text, words[run])]
    by_id = [run for run in runs if text and run.run_id.startswith(text)]
    if named and (others := [run for run in by_id if run not in named]):
        raise Refusal(
            f"'{text}' is both a name and the start of another run's id. Name one by its whole id:"
            + "".join(f"\n  {run.run_id}  {run.name}" for run in (*named, *others))
        )
    if not named and len(by_id) > 1:
        raise ambiguous(text, by_id)
    if named or by_id:
        return named or by_id
    if text.lower().endswith((".zip", ".toml")):
        raise UnknownRun(f"There is no file {text}, and no run is called that.")
    known = {word for each in words.values() for word in each} | {run.name for run in runs} | {LATEST}
    hint = "".join(f" Did you mean '{close}'?" for close in get_close_matches(text[:200], known - {text}, 1, 0.75))
    raise UnknownRun(f"No run is called '{text}' in {where}.{hint} `pbench runs` lists them.")


def ambiguous(text: str, runs: Sequence[Run]) -> Refusal:
    lines = []
    for run in runs:
        name = run.name_with_naming if run.name in _shared_names(run, ()) else run.name
        if run.archive:
            lines.append(f"{run.run_id}  {shlex.quote(f'{shown(run.archive.path)}/{name}')}")
        else:
            lines.append(f"{run.run_id or '?'}  {shlex.quote(name)}  {shown(run.path)}")
    return Refusal(f"'{text}' could be any of {len(runs)} runs. Name one:" + "".join(f"\n  {line}" for line in lines))


def time_created(run: Run) -> float:
    return datetime.fromisoformat(run.info.created).timestamp() if run.info else run.folder.results_file.stat().st_mtime


def _latest(runs: Sequence[Run]) -> Run:
    """Returns the run that was launched or made last, given the oldest first. It searches few journals, if any."""
    *older, newest = runs
    since = time_created(newest) - 600  # a file's time is coarser than the clock, and a file server's may be behind
    journals = {run: run.folder.journal_file for run in reversed(older)}
    rivals = [run for run, journal in journals.items() if journal.exists() and journal.stat().st_mtime >= since]
    return max([newest, *rivals], key=_time_launched) if rivals else newest


def _time_launched(run: Run) -> float:
    launch = last_launch(run.folder.journal_file)
    return max(time_created(run), datetime.fromisoformat(launch.at).timestamp() if launch else 0)


def _shared_names(run: Run, studies: Sequence[StudyRecord]) -> set[str]:
    """Returns the names that a run may share with others: its model, label, title, arms and studies."""
    words: set[str | None] = {run.model}
    if run.info:
        words |= {run.info.identity.label, run.info.title, f"{run.info.identity.provider}/{run.model}"}
    words |= {word.rpartition("/")[2] for word in words if word and was_withheld(word)}
    for study in studies:
        words.update(word for one in study.runs if one.run_id == run.run_id for word in (study.name, one.arm))
    return set(filter(None, words))


def _has_all_words(run: Run, text: str, shared: set[str]) -> bool:
    own = {part for word in (run.name_with_naming, *shared) for part in word.split()}
    return bool(text.split()) and own.issuperset(text.split())
