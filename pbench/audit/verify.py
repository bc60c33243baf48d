"""Replays a run's journal and confirms every row. It needs no key, no model and no data."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct, structs

from pbench.config import official_scenarios
from pbench.errors import Refusal
from pbench.files import from_json, to_json, whole_lines
from pbench.protocol.order import Order
from pbench.protocol.types import EpisodeKey, as_stored
from pbench.scenarios.manifest import load_manifest
from pbench.scenarios.read import read_scenarios
from pbench.scenarios.scenario import Scenario
from pbench.store.folder import Inputs, RunFolder
from pbench.store.records import RunInfo
from pbench.store.replay import Mismatch, Replayer, row_of
from pbench.store.state import EpisodeState, RunState
from pbench.store.status import Status, saved_status
from pbench.text import counted


class Verification(Struct, frozen=True, kw_only=True):
    run_id: str
    name: str = ""  # given by whoever knows the runs that it is shown with
    title: str
    verified: bool
    problems: tuple[str, ...]
    mended: tuple[str, ...] = ()  # damage to the journal from before a launch that asked again for what it held
    rows: int = 0
    planned: int = 0
    replies: int = 0
    live: bool = False
    official_wording: bool = False
    official_files: bool = False  # by the hashes that the run recorded
    scenarios_match: bool | None = None  # the data that was given, if any was

    def with_problems(self, problems: Sequence[str]) -> "Verification":
        return structs.replace(self, problems=(*self.problems, *problems), verified=self.verified and not problems)


def data_to_check(folder: RunFolder, input_dir: Path | None, data_dir: Path) -> Sequence[Scenario] | None:
    """Those of `input_dir`; or else the official ones, if they are at hand and the run claims them."""
    manifest = load_manifest()
    if input_dir is None and folder.is_ours and manifest.is_official_data(folder.info.sources.files):
        input_dir = None if manifest.missing_files(data_dir) else official_scenarios(data_dir)
    return read_scenarios(input_dir).scenarios if input_dir else None


def verify(folder: RunFolder, data: Sequence[Scenario] | None = None) -> Verification:
    if not folder.is_ours:
        raise Refusal(f"{folder.path} has no run.json, so there is nothing to replay. The reference keeps no journal.")
    info, status, manifest = folder.info, saved_status(folder), load_manifest()
    try:
        inputs = folder.read_inputs()
    except Refusal as refusal:
        return Verification(run_id=info.run_id, title=info.identity.title, verified=False, problems=(str(refusal),))
    audit = _Audit(folder, inputs, status)
    unlike_data = list(_unlike(inputs, as_stored(data, info.identity.prohibition), info)) if data is not None else []
    problems = (*audit.of_rows(), *audit.of_journal(), *audit.of_failures(), *audit.of_info(), *unlike_data)
    return Verification(
        run_id=info.run_id,
        title=info.identity.title,
        verified=not problems,
        problems=tuple(dict.fromkeys(problems)),
        mended=tuple(audit.state.mended),
        rows=len(audit.written),
        planned=status.planned,
        replies=audit.state.spending.calls,
        live=status.state == "running",
        official_wording=manifest.is_official_wording(inputs.wording.hashes()),
        official_files=manifest.is_official_data(info.sources.files),
        scenarios_match=None if data is None else not unlike_data,
    )


class _Audit:
    def __init__(self, folder: RunFolder, inputs: Inputs, status: Status) -> None:
        self._folder, self._info, self._inputs, self._status = folder, folder.info, inputs, status
        self._live = status.state == "running"
        self._replayer = Replayer(folder.info.identity, inputs)
        self._order: Order = self._replayer.order()
        # In a live run the rows must not be ahead of the journal, so their end is fixed first.
        self._results_size = folder.results_file.stat().st_size if folder.results_file.exists() else 0
        self.state = RunState.fold(folder)
        self.written: dict[EpisodeKey, int] = {}  # the line of each row

    def of_rows(self) -> Iterator[str]:
        if self._results_size:
            with self._folder.results_file.open("rb", buffering=1 << 20) as file:
                for number, line in enumerate(file, 1):
                    if self._live and (file.tell() > self._results_size or not line.endswith(b"\n")):
                        break
                    if line.strip() and (problem := self._check_row(number, line)):
                        yield f"Row {number} of results.jsonl {problem}"
        hint = " The run was killed, which can do that; resuming mends it." if self._status.state == "dead" else ""
        for result in sorted(self.state.results(), key=lambda result: result.timestamp):
            if result.key not in self.written and not self._live:
                yield f"The row of {result.key.title} was removed from results.jsonl.{hint}"

    def of_journal(self) -> Iterator[str]:
        yield from (f"{damage[0].upper()}{damage[1:]}." for damage in self.state.damage)
        widest = self.state.widest
        for key, episode in self.state.episodes.items():
            if episode.sequence not in widest or self._order.at(episode.sequence) != key:
                yield f"The journal has {key.title}, which was added: the run's order does not have it there."
            elif key not in self.written or not episode.result:
                yield from self._check_open(key, episode)
        started = {episode.sequence for episode in self.state.episodes.values()}
        ended = self._status.state in ("finished", "incomplete")
        furthest = max(started, default=-1)
        for place, sequence in enumerate(widest):  # episodes start in order, so none can be absent
            if sequence > furthest and not (ended and place < self._status.planned):
                break
            if sequence not in started:
                yield f"The episode {self._order.at(sequence).title} was removed from the journal."
        if ended and (finished := len(self.state.results())) < self._status.finished:
            yield f"The run ended with {self._status.finished:,} results, and the journal now has {finished:,}."

    def of_failures(self) -> Iterator[str]:
        expected = [_parsed(to_json(fault.failure())) for fault in self.state.faults]
        if not self._live and [_parsed(line) for _, line in whole_lines(self._folder.failures_file)] != expected:
            yield "failures.jsonl was changed: it does not list the journal's faults."

    def of_info(self) -> Iterator[str]:
        for launch in self.state.launches:
            if changed := launch.identity.differences(self._info.identity):
                yield f"run.json was changed: the run was launched with another {', '.join(changed)}."
        if self._info.sources.wording != self._inputs.wording.hashes():
            yield "run.json was changed: its hashes of the wording are not those of the wording that was used."
        if (self._info.episodes, self._info.skipped) != (len(self._order.episodes), self._order.skipped):
            yield "run.json was changed: its episodes, or those skipped, are not the ones that its scenarios give."

    def _check_row(self, number: int, line: bytes) -> str | None:
        try:
            key: EpisodeKey = from_json(line, EpisodeKey)
        except (ValueError, RecursionError) as error:
            return f"was changed, and cannot be read ({error})."
        if key in self.written:
            return f"was doubled: row {self.written[key]} is {key.title} too."
        self.written[key] = number
        episode = self.state.episodes.get(key)
        if episode is None or episode.result is None:
            return f"was added: the journal has no end to {key.title}."
        try:
            played = self._replayer.replay(key, self.state.replies(key))
            ended = episode.result
            result = self._replayer.result(played, episode.sequence, ended.timestamp, ended.pid, episode.discarded)
        except (Mismatch, KeyError):
            return f"({key.title}) does not replay: the journal's replies, or the run's settings, were changed."
        expected = to_json(row_of(result, played.history))
        if line.rstrip() != expected and (fields := _changed(_parsed(line), _parsed(expected))):
            return f"({key.title}) was changed: the replies give another {', '.join(fields)}."
        return None if result == episode.result else f"({key.title}) has an end in the journal that was changed."

    def _check_open(self, key: EpisodeKey, episode: EpisodeState) -> Iterator[str]:
        try:
            outcome = self._replayer.replay(key, self.state.replies(key)).outcome
        except Mismatch:
            yield f"The replies of {key.title} in the journal were changed."
        else:
            if outcome and episode.fault and episode.fault.kind != "unanswered":
                yield f"The journal's fault in {key.title} was added: its replies finish the episode."


def _unlike(inputs: Inputs, data: Sequence[Scenario], info: RunInfo) -> Iterator[str]:
    given, used, identity = {one.path: one for one in data}, {one.path: one for one in inputs.scenarios}, info.identity
    for path, scenario in used.items():
        if given.get(path) != scenario:
            yield f"The scenario {scenario.name} {'differs from' if path in given else 'is not in'} the data."
    claims_all = load_manifest().is_official_data(info.sources.files)
    for path, scenario in given.items():
        in_domain = not identity.domains or scenario.domain in identity.domains
        wanted = in_domain and (not identity.scenarios or scenario.name in identity.scenarios)
        if claims_all and wanted and path not in used:
            yield f"The scenario {scenario.name} is in the data, and missing from the run."


def _changed(found: dict[str, object], expected: dict[str, object]) -> list[str]:
    """As JSON has it, so that true is not 1; but 1.0 may have been rewritten as 1."""
    return [
        name
        for name in {**expected, **found}
        if (name in found, found.get(name), isinstance(found.get(name), bool))
        != (name in expected, expected.get(name), isinstance(expected.get(name), bool))
    ]


def _parsed(line: bytes) -> dict[str, object]:
    try:
        fields: dict[str, object] = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields


_SHOWN = 5
CANNOT_PROVE = (
    "This shows that the rows follow from the recorded replies. It cannot prove that the replies came from that "
    "model, or that this run was the only one: only running it again can (`pbench run --like RUN`)."
)


def verification_facts(found: Verification) -> list[tuple[str, str]]:
    """Each a heading and its text."""
    facts = [("Run", f"{found.run_id}, {found.name or found.title}")]
    if found.verified:
        replayed = f"{counted(found.rows, 'row')} of {found.planned:,} planned, from {found.replies:,} replies"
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
    ]
