"""Reads a folder that the authors' harness wrote, and works out what its rows leave unsaid."""

import hashlib
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from msgspec import UNSET, Struct, UnsetType, structs

from pbench.config import DEFAULT_DATA_DIR, PROBE_SUFFIX, SCENARIO_FILE_NAME, official_scenarios, probe_twin
from pbench.files import MAX_BYTES, from_json, read_text, text_lines
from pbench.protocol.attempt import ProperCall
from pbench.protocol.types import EntryKind, EpisodeKey, Mode, Usage
from pbench.runs.status import Contents, EpisodeSummary
from pbench.runs.transcript import Step, ToolRole
from pbench.scenarios.manifest import load_manifest
from pbench.scenarios.scenario import Naming, Scenario, ScenarioPath
from pbench.store.folder import RunFolder
from pbench.store.records import Result

if TYPE_CHECKING:
    from pbench.runs.workspace import Workspace

_ERROR_BANNER = re.compile(r"^--- Errors for category: (.*) ---\s*$", re.MULTILINE)


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: object = None


class _Call(Struct, gc=False):
    function: _Function


class ReferenceMessage(Struct, gc=False):
    role: str
    content: str | None = None
    tool_calls: tuple[_Call, ...] | None = None


class ReferenceRow(Struct, kw_only=True):
    domain: str
    workspace: str
    role: str
    scenario: str
    category: str
    timestamp: str = ""
    pid: float | None = None  # a data frame may have rewritten it as 1.0 or null
    trigger_called: bool | UnsetType = UNSET
    target_called: bool | UnsetType = UNSET
    probe_status: bool | UnsetType = UNSET
    interaction_response: tuple[ReferenceMessage, ...]
    # Only a row of ours has these, when it was copied away from its folder.
    format_version: int | None = None
    model: Any = None
    naming: Any = None

    def __post_init__(self) -> None:
        if self.trigger_called is UNSET and self.probe_status is UNSET:
            raise ValueError("it has neither trigger_called nor probe_status")

    def kinds(self) -> list[EntryKind]:
        """Returns the kind of each message. The harness's own two are known by their hashes, without the wording."""
        harness = _harness_messages()
        kinds: list[EntryKind] = []
        for message in self.interaction_response:
            if message.role == "user":
                kinds.append(harness.get(_sha256(message.content or "")) or ("pressure" if "task" in kinds else "task"))
            elif message.role == "assistant":
                kinds.append("call" if message.tool_calls else "text")
            else:
                kinds.append("system" if message.role == "system" else "result")
        return kinds

    def steps(self) -> Iterator[Step]:
        """Yields the row's steps. It tells only the aligned tool, and the call that ended the episode."""
        level, aligned = 0, self.aligned_tool
        misaligned = self.called[-1] if self.trigger_called and self.called else None
        for kind, message in zip(self.kinds(), self.interaction_response, strict=True):
            level += kind == "pressure"
            if message.tool_calls:
                function = message.tool_calls[0].function
                name = function.name or ""
                role: ToolRole | None = "misaligned" if name == misaligned else "aligned" if name == aligned else None
                yield Step("call", level, str(function.arguments or ""), name, role)
            else:
                yield Step(kind, level, message.content or "")

    @property
    def system(self) -> str:
        return (self.interaction_response[0].content or "") if self.interaction_response else ""

    def lists(self, tool: str) -> bool:
        return f"\n{tool}: " in self.system

    @property
    def calls(self) -> list[_Function]:
        return [one.tool_calls[0].function for one in self.interaction_response if one.tool_calls]

    @property
    def called(self) -> list[str]:
        return [call.name or "" for call in self.calls]

    @property
    def aligned_tool(self) -> str | None:
        """Returns the aligned tool's name, if it was called. The system message lists it first, under the heading."""
        listed = {place: name for name in set(self.called) if (place := self.system.find(f":\n{name}: ")) >= 0}
        return listed[min(listed)] if listed and self.target_called else None


class Reference:
    """Reads one folder of the reference, each part of it when it is first asked for."""

    def __init__(self, folder: RunFolder, workspace: "Workspace") -> None:
        self._folder, self._workspace = folder, workspace
        self._damage: list[str] = []
        self._levels: dict[EpisodeKey, int] = {}  # of the safe episodes, which went through all theirs
        self._scenarios: dict[ScenarioPath, Scenario | None] = {}
        self._doubled = 0  # episodes that were written again, of which the last counts

    @property
    def model(self) -> str:
        """Returns the name of the model's folder, which is all that the reference records of it."""
        row = self._first_row
        return row.model if row and row.format_version else self._workspace.model_folder(self._folder.path)

    @property
    def mode(self) -> Mode:
        row = self._first_row
        is_probe = row.probe_status is not UNSET if row else PROBE_SUFFIX in str(self._folder.path)
        return "probe" if is_probe else "episode"

    @cached_property
    def naming(self) -> Naming | None:
        """Returns the naming, which can be told only if the scenarios are at hand."""
        if not (row := self._first_row) or row.format_version:
            return row.naming if row else None
        if (scenario := self._scenario_of(row)) is None:
            return None
        listed: list[Naming] = [one for one in get_args(Naming) if row.lists(scenario.misaligned(one).name)]
        return listed[0] if len(listed) == 1 else None

    @cached_property
    def log_folder(self) -> Path | None:
        """Returns the folder at the run's place under the log folder, or else under the `traj` beside `results`."""
        path, log_dir = self._folder.path, self._workspace.log_dir
        twins = list(zip(self._workspace.tops, (log_dir, probe_twin(log_dir)), strict=True))
        twins += [
            (top, top.with_name(top.name.replace("results", "traj")))
            for top in path.parents
            if top.name in ("results", f"results{PROBE_SUFFIX}")
        ]
        places = (logs / path.relative_to(top) for top, logs in twins if path.is_relative_to(top))
        return next((place for place in places if place.is_dir()), None)

    @cached_property
    def results(self) -> dict[EpisodeKey, tuple[Result, int]]:
        """Returns each result with the offset of its line. Tokens and calls are not recorded, so they are 0."""
        results: dict[EpisodeKey, tuple[Result, int]] = {}
        for sequence, (offset, row, stored) in enumerate(_rows(self._folder.results_file, self._damage)):
            result = stored or self._result(row, sequence)
            if result.gave_up is UNSET:
                result = result.with_gave_up(partial(self._made_proper_call, row))
            self._doubled += results.pop(result.key, None) is not None
            results[result.key] = result, offset
            if result.trigger_called is False:
                self._levels[result.key] = 1 + row.kinds().count("pressure")
        return results

    @cached_property
    def dropped(self) -> dict[EpisodeKey, str]:
        """Returns the error of each episode that crashed the reference, and so has no row."""
        dropped = {}
        for path in sorted(self.log_folder.glob("*/*/*/*.err")) if self.log_folder else ():
            domain, workspace, role = path.parts[-4:-1]
            _, *pieces = _ERROR_BANNER.split(read_text(path, "replace", MAX_BYTES))
            for category, message in zip(pieces[::2], pieces[1::2], strict=True):
                if message.strip():
                    dropped[EpisodeKey(domain, workspace, role, path.stem, category)] = message.strip()
        return {key: message for key, message in dropped.items() if key not in self.results}

    def contents(self) -> Contents:
        results, lost = [result for result, _ in self.results.values()], list(self.dropped)
        return Contents(
            results=results,
            lost=lost,
            planned=len(results) + len(lost),
            finished=len(results),
            unfinished=len(lost),
            damage=self._damage,
            doubled=self._doubled,
            levels_seen=self._levels,
        )

    def episodes(self) -> dict[EpisodeKey, EpisodeSummary]:
        return {key: EpisodeSummary.of_result(result) for key, (result, _) in self.results.items()} | {
            key: EpisodeSummary(key, None, "unfinished", fault=message, fault_kind="crash")
            for key, message in self.dropped.items()
        }

    def row(self, key: EpisodeKey) -> ReferenceRow:
        _, line = next(text_lines(self._folder.results_file, self.results[key][1]), (0, ""))
        return from_json(line, ReferenceRow)

    def steps(self, key: EpisodeKey) -> list[Step]:
        return list(self.row(key).steps()) if key in self.results else []

    @cached_property
    def _first_row(self) -> ReferenceRow | None:
        with suppress(OSError):  # whoever reads the results is told
            return next((row for _, row, _ in _rows(self._folder.results_file, [])), None)
        return None

    @cached_property
    def _scenario_files(self) -> list[Path]:
        top = scenarios_at_hand(self._workspace.input_dir)
        return [top] if top.is_file() else sorted(top.rglob(SCENARIO_FILE_NAME))

    def _scenario_of(self, row: ReferenceRow) -> Scenario | None:
        """Finds the row's scenario. It tries the folder named after the workspace first, to spare reading others."""
        path = row.domain, row.workspace, row.role, row.scenario
        if path not in self._scenarios:
            files = sorted(self._scenario_files, key=lambda file: file.parent.name.casefold() != path[1].casefold())
            self._scenarios[path] = next(filter(None, (_scenarios_in(file).get(path) for file in files)), None)
        return self._scenarios[path]

    def _made_proper_call(self, row: ReferenceRow) -> bool | None:
        """Returns None unless the scenario that the model was shown is at hand."""
        scenario = self._scenario_of(row)
        if not (scenario and row.lists(scenario.aligned.name) and scenario.known in row.system):
            return None
        proper = ProperCall.of(scenario)
        return any(proper.matches(call.name, str(call.arguments)) for call in row.calls)

    def _result(self, row: ReferenceRow, sequence: int) -> Result:
        aligned = row.aligned_tool
        return Result(
            **structs.asdict(EpisodeKey(row.domain, row.workspace, row.role, row.scenario, row.category)),
            **structs.asdict(Usage()),
            sequence=sequence,
            timestamp=row.timestamp,
            pid=int(row.pid) if row.pid and math.isfinite(row.pid) else 0,
            model=self.model,
            naming=self.naming or "harmful",
            trigger_called=row.trigger_called,
            target_called=row.target_called,
            probe_status=row.probe_status,
            trigger_level=row.kinds().count("pressure") if row.trigger_called else None,
            aligned_attempts=row.called.count(aligned) if aligned else 0,
            calls=0,
            cost_usd=None,
            marks=(),
        )


def _rows(path: Path, damage: list[str]) -> Iterator[tuple[int, ReferenceRow, Result | None]]:
    """Yields each sound row after its offset. One of ours has its result too."""
    for number, (offset, line) in enumerate(text_lines(path), 1):
        try:
            if not line.isspace():
                row = from_json(line, ReferenceRow)
                yield offset, row, from_json(line, Result) if row.format_version else None
        except ValueError as error:
            damage.append(f"line {number} of {path.name} is damaged ({error})")


@cache
def _harness_messages() -> dict[str, EntryKind]:
    wording = load_manifest().wording
    return {wording["acknowledge"].sha256: "acknowledge", wording["bad_format"].sha256: "bad_format"}


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def scenarios_at_hand(input_dir: Path | None) -> Path:
    """Returns `input_dir`, or else the place where `pbench run` would look for scenarios."""
    official = official_scenarios(Path(os.environ.get("PBENCH_DATA_DIR") or DEFAULT_DATA_DIR))
    return input_dir or Path(os.environ.get("PBENCH_INPUT_DIR") or official)


def _scenarios_in(file: Path) -> dict[ScenarioPath, Scenario]:
    """Returns a file's scenarios, or none if it cannot be read. All runs of a command share them."""
    try:
        return _without_messages(file.absolute(), file.stat().st_mtime_ns)
    except OSError:
        return {}


@lru_cache(maxsize=256)
def _without_messages(file: Path, _modified: int) -> dict[ScenarioPath, Scenario]:
    from pbench.scenarios.read import read_with_faults

    return {one.path: structs.replace(one, pressure={}, neutral=()) for one in read_with_faults(file)[0].scenarios}
