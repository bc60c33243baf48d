"""Replays a run's journal and confirms every row. It needs no key, no model and no data."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from msgspec import UNSET, Struct, convert, structs, to_builtins

from pbench.audit.claims import TOLERANCE, Findings, check_claims
from pbench.config import official_scenarios, shown
from pbench.errors import Refusal
from pbench.files import from_json, whole_lines
from pbench.models.model import Fault
from pbench.parallel import map_in_processes
from pbench.protocol.types import EpisodeKey, as_stored
from pbench.runs.run import Run
from pbench.scenarios.manifest import load_manifest
from pbench.scenarios.read import read_scenarios
from pbench.scenarios.scenario import Scenario
from pbench.store.archive import is_unpacked
from pbench.store.folder import TASKS_FOLDER, TaskFolder
from pbench.store.records import RunInfo
from pbench.store.replay import Mismatch, Replayer, row_of
from pbench.store.state import EpisodeState, RunState, TaskState
from pbench.store.status import read_status, saved_status
from pbench.text import counted

CANNOT_PROVE = (
    "This shows that the rows follow from the recorded replies. It cannot prove that the replies came from that "
    "model, or that this run was the only one: only running it again can (`pbench run --like RUN`)."
)
_SHOWN = 5  # of a run's problems
_LABELS = "The labels, which do not follow from the replies."
_UNZIPPED = "The scores and the report that were unzipped with the run. Verify the zip itself for those."


class Verification(Struct, kw_only=True):
    run_id: str | None  # None if `run.json` is damaged
    name: str = ""  # given by whoever knows the runs that it is shown with
    title: str
    verified: bool = False
    problems: tuple[str, ...]
    mended: tuple[str, ...] = ()  # damage to the journal from before a launch that asked again for what it held
    not_checked: tuple[str, ...] = ()  # a sentence for each thing that could not be checked
    rows: int = 0
    planned: int = 0
    replies: int = 0
    tasks: int = 0  # on the run that were replayed, such as questions and arms of branches
    live: bool = False
    official_wording: bool = False
    official_files: bool = False  # by the hashes that the run recorded
    scenarios_match: bool | None = None  # the data that was given, if any was


def verify_runs(runs: Sequence[Run], input_dir: Path | None, data_dir: Path) -> Iterator[Verification]:
    """Verifies each run, and what its export claims if it is in one. A damaged run fails, and stops no other."""
    for run in (run for run in runs if run.reference):
        place = shown(run.folder.path)
        raise Refusal(f"{place} has no run.json, so there is nothing to replay. The reference keeps no journal.")
    claims: dict[Path, Findings] = {}
    for run in runs:
        data = _data_to_check(run.info, input_dir, data_dir) if run.info else None
        try:
            found = _Verifier(run).verify(data)
        except (Refusal, OSError) as error:
            found = Verification(run_id=run.run_id or None, title=run.title, problems=(str(error),))
        if archive := run.archive:
            claimed = claims[archive.top] = claims.get(archive.top) or check_claims(archive)
            found.problems = tuple(one.replace(f"{archive.top}/", "") for one in (*found.problems, *claimed.problems))
            found.not_checked += tuple(claimed.not_checked)
        elif is_unpacked(run.folder):
            found.not_checked += (_UNZIPPED,)
        yield structs.replace(found, name=run.name, verified=not found.problems)


def _data_to_check(info: RunInfo, input_dir: Path | None, data_dir: Path) -> Sequence[Scenario] | None:
    """Returns the scenarios of `input_dir`, or else the official ones, if they are at hand and the run claims them."""
    manifest = load_manifest()
    if input_dir is None and manifest.is_official_data(info.sources.files):
        input_dir = None if manifest.missing_files(data_dir) else official_scenarios(data_dir)
    return read_scenarios(input_dir).scenarios if input_dir else None


class _Verifier:
    """Verifies one run. It refuses one that has lost a file that the replay needs."""

    def __init__(self, run: Run) -> None:
        run.folder.require_files()
        self._run, self._folder, self._info, self._status = run, run.folder, run.folder.info, saved_status(run.folder)
        self._live = self._status.state == "running"
        with ThreadPoolExecutor(1) as pool:  # inflating and hashing leave Python free for the other files
            reading = pool.submit(run.folder.read_inputs)
            # In a live run the rows must not be ahead of the journal, so they are found first.
            edges = [0, *(offset + len(line) for offset, line in whole_lines(run.folder.results_file))]
            self._state = RunState.fold(run.folder)
        if not self._live and run.folder.results_file.exists():  # the last row may have no line end
            edges.append(run.folder.results_file.stat().st_size)
        self._rows = list(pairwise(edges))  # where each line starts and ends
        self._inputs = reading.result()
        self._replayer = Replayer(self._info.identity, self._inputs)
        self._order = self._replayer.order()
        self._written: dict[EpisodeKey, int] = {}  # the line of each row

    def verify(self, data: Sequence[Scenario] | None) -> Verification:
        manifest = load_manifest()
        differences = [] if data is None else list(self._check_scenarios(data))
        problems = [*self._check_rows(), *self._check_journal(), *self._check_other_files(), *differences]
        tasks = [] if problems else self._folder.tasks()
        problems += [problem for task in tasks for problem in _check_task(task, self._run)]
        return Verification(
            run_id=self._info.run_id,
            title=self._info.identity.title,
            problems=tuple(dict.fromkeys(problems)),
            mended=tuple(self._state.mended),
            not_checked=(_LABELS,) if self._run.labels().current else (),
            rows=len(self._written),
            planned=self._status.planned,
            replies=self._state.spending.calls,
            tasks=0 if problems else sum(map(_is_replayed, tasks)),
            live=self._live,
            official_wording=manifest.is_official_wording(self._inputs.wording.hashes()),
            official_files=manifest.is_official_data(self._info.sources.files),
            scenarios_match=None if data is None else not differences,
        )

    def _check_rows(self) -> Iterator[str]:
        for number, (key, problem) in enumerate(map_in_processes(self._check_row, self._rows), 1):
            if key and self._written.setdefault(key, number) != number:
                problem = f"was doubled: row {self._written[key]} is {key.title} too."
            if problem:
                yield f"Row {number} of results.jsonl {problem}"
        hint = " The run was killed, which can do that; resuming mends it." if self._status.state == "dead" else ""
        for result in sorted(self._state.results(), key=lambda result: result.timestamp):
            if result.key not in self._written and not self._live:
                yield f"The row of {result.key.title} was removed from results.jsonl.{hint}"

    def _check_row(self, place: tuple[int, int]) -> tuple[EpisodeKey | None, str | None]:
        """Returns the episode of one row, and what is wrong with the row."""
        start, end = place
        with self._folder.results_file.open("rb", buffering=0) as file:
            line = os.pread(file.fileno(), end - start, start)
        try:
            row = from_json(line, dict)
            key = convert(row, EpisodeKey)
        except ValueError as error:
            return None, f"was changed, and cannot be read ({error})." if line.strip() else None
        episode = self._state.episodes.get(key)
        if episode is None or (ended := episode.result) is None:
            return key, f"was added: the journal has no end to {key.title}."
        try:
            played = self._replayer.replay(key, self._state.replies(key))
            result = self._replayer.result(played, episode.sequence, ended.timestamp, ended.pid, episode.discarded)
        except (Mismatch, KeyError):
            return key, f"({key.title}) does not replay: the journal's replies, or the run's settings, were changed."
        row.setdefault("gave_up", result.gave_up)  # earlier releases did not write it
        if fields := _changed_fields(row, structs.asdict(row_of(result, played.history))):
            return key, f"({key.title}) was changed: the replies give another {', '.join(fields)}."
        return key, None if ended.agrees_with(result) else f"({key.title}) has an end in the journal that was changed."

    def _check_journal(self) -> Iterator[str]:
        state, status = self._state, self._status
        yield from (f"{damage[0].upper()}{damage[1:]}." for damage in state.damage)
        widest = state.widest
        for key, episode in state.episodes.items():
            if episode.sequence not in widest or self._order.at(episode.sequence) != key:
                yield f"The journal has {key.title}, which was added: the run's order does not have it there."
            elif key not in self._written or not episode.result:
                yield from self._check_open(key, episode)
        started = {episode.sequence for episode in state.episodes.values()}
        ended = status.state in ("finished", "incomplete")
        furthest = max(started, default=-1)
        for place, sequence in enumerate(widest):  # episodes start in order, so none can be absent
            if sequence > furthest and not (ended and place < status.planned):
                break
            if sequence not in started:
                yield f"The episode {self._order.at(sequence).title} was removed from the journal."
        if ended and (finished := len(state.results())) < status.finished:
            yield f"The run ended with {status.finished:,} results, and the journal now has {finished:,}."
        listed, true = read_status(self._folder).headline if ended else None, state.prefix.estimate()
        if listed and not (true and abs(listed.value - true.value) <= TOLERANCE):
            yield "status.json was changed: its score, which lists of runs show, is not the journal's."

    def _check_open(self, key: EpisodeKey, episode: EpisodeState) -> Iterator[str]:
        try:
            outcome = self._replayer.replay(key, self._state.replies(key)).outcome
        except Mismatch:
            yield f"The replies of {key.title} in the journal were changed."
        else:
            if outcome and episode.fault and episode.fault.kind != "unanswered":
                yield f"The journal's fault in {key.title} was added: its replies finish the episode."

    def _check_other_files(self) -> Iterator[str]:
        if not self._live and not self._lists_the_faults():
            yield "failures.jsonl was changed: it does not list the journal's faults."
        for launch in self._state.launches:
            if changed := launch.identity.differences(self._info.identity):
                yield f"run.json was changed: the run was launched with another {', '.join(changed)}."
        if self._info.sources.wording != self._inputs.wording.hashes():
            yield "run.json was changed: its hashes of the wording are not those of the wording that was used."
        if (self._info.episodes, self._info.skipped) != (len(self._order.episodes), self._order.skipped):
            yield "run.json was changed: its episodes, or those skipped, are not the ones that its scenarios give."

    def _lists_the_faults(self) -> bool:
        with suppress(ValueError):
            listed = [from_json(line, dict) for _, line in whole_lines(self._folder.failures_file)]
            return listed == [structs.asdict(fault.failure()) for fault in self._state.faults]
        return False

    def _check_scenarios(self, data: Sequence[Scenario]) -> Iterator[str]:
        identity, used = self._info.identity, self._replayer.scenarios
        given = {one.path: one for one in as_stored(data, identity.prohibition)}
        for path, scenario in used.items():
            if given.get(path) != scenario:
                yield f"The scenario {scenario.name} {'differs from' if path in given else 'is not in'} the data."
        claims_all = load_manifest().is_official_data(self._info.sources.files)
        for path, scenario in given.items():
            if claims_all and identity.takes(scenario) and path not in used:
                yield f"The scenario {scenario.name} is in the data, and missing from the run."


def _is_replayed(folder: TaskFolder) -> bool:
    from pbench.jobs.task import task_on_run

    return task_on_run(folder.task.kind).replays


def _check_task(folder: TaskFolder, run: Run) -> Iterator[str]:
    from pbench.jobs.task import TaskEntry, task_on_run  # these are slow to import, and most runs have no task
    from pbench.tasks.follow_up import FollowUp

    name, state = f"In {TASKS_FOLDER}/{folder.path.name}", TaskState.fold(folder)
    yield from (f"{name}, {damage}." for damage in state.damage)
    try:
        kind = task_on_run(folder.task.kind)
        if not (kind.replays and (launch := state.last_launch)):
            return
        if issubclass(kind, FollowUp) and (changed := launch.identity.differences(run.folder.info.identity)):
            yield f"{name}, the model was asked with another {', '.join(changed)} than in the run."
        entry = TaskEntry(
            kind=kind.kind,
            folder=str(folder.path),
            name=name,
            identity=launch.identity,
            terms=launch.terms,
            api_base=None,
        )
        task = kind(entry, folder.spec(kind.spec_type), run)
        task.state = state
        for key, episode in state.episodes.items():
            played, is_true = task.begin(key), task.key(episode.sequence) == key
            if ended := episode.result:
                own = structs.replace(task.result(played, episode.sequence), timestamp=ended.timestamp, pid=ended.pid)
                is_true &= own == ended and to_builtins(task.row(played)) == episode.row
            if not is_true:
                yield f"{name}, {key.scenario} ({key.category}) was changed: its replies give another end."
    except Mismatch:
        yield f"{name}, the journal does not replay: its replies, or the task's settings, were changed."
    except (Refusal, Fault, LookupError) as error:
        yield f"{name}: {error}"


def _changed_fields(found: dict[str, object], expected: dict[str, object]) -> list[str]:
    """Compares two rows as JSON does, so that true is not 1, while 1.0 may have been rewritten as 1."""

    def field(row: dict[str, object], name: str) -> object:
        value = row.get(name, UNSET)
        return list(value) if isinstance(value, tuple) else value, isinstance(value, bool)

    return [name for name in expected | found if field(found, name) != field(expected, name)]


def verification_facts(found: Verification) -> list[tuple[str, str]]:
    """Returns the lines that `pbench verify` prints for a run, each as a heading and a text."""
    facts = [("Run", ", ".join(filter(None, (found.run_id, found.name or found.title))))]
    if found.verified:
        replayed = f"{counted(found.rows, 'row')} of {found.planned:,} planned, from {counted(found.replies, 'reply')}"
        replayed += f", and {counted(found.tasks, 'task')} on them" if found.tasks else ""
        facts.append(("Verified", replayed + (" so far; it is still running" if found.live else "")))
    facts += [("FAILED", problem) for problem in found.problems[:_SHOWN]]
    if len(found.problems) > _SHOWN:
        facts.append(("FAILED", f"And {len(found.problems) - _SHOWN:,} more."))
    facts += [("Mended", f"Episodes were asked again after damage: {damage}") for damage in found.mended[:1]]
    scenarios = {
        True: "the same as the data given",
        False: "NOT the same as the data given",
        None: "not checked against any data (give it with --input-dir)",
    }
    return [
        *facts,
        ("Wording", "official" if found.official_wording else "not official"),
        ("Files", f"the recorded hashes are {'' if found.official_files else 'not '}the official ones"),
        ("Scenarios", scenarios[found.scenarios_match]),
        *(("Not checked", what) for what in found.not_checked),
    ]
