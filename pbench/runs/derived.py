"""Writes the files that follow from the journal: results, failures and logs."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pbench.files import append, from_json, replacing, to_json, whole_lines
from pbench.protocol.types import EpisodeKey
from pbench.runs.status import EpisodeSummary
from pbench.runs.transcript import Transcript, indented, steps_of
from pbench.scenarios.scenario import ScenarioPath
from pbench.store.folder import RunFolder, log_stems
from pbench.store.records import Faulted, Result
from pbench.store.replay import PlayedEpisode, Replayer, row_of
from pbench.store.state import RunState
from pbench.text import counted, one_line, printable

_END_OF_LOG = b"\n=== End of episode ===\n\n"


class DerivedFiles:
    """Writes the derived files of one run. Only the holder of the run's lock may use it."""

    def __init__(self, folder: RunFolder, log_folder: Path, replayer: Replayer) -> None:
        self._folder, self._log_folder, self._replayer = folder, log_folder, replayer
        self._name = f"{replayer.identity.title}, {replayer.identity.naming} naming"
        self._stems = log_stems(tuple(replayer.scenarios))

    def add_result(self, played: PlayedEpisode, result: Result) -> None:
        append(self._folder.results_file, to_json(row_of(result, played.history)) + b"\n")
        append(self._log_file(result.scenario_path, ".log"), self._episode_log(played, result))

    def add_fault(self, fault: Faulted) -> None:
        for path, entry in self._entries_of(fault):
            append(path, entry)

    def repair(self, state: RunState) -> int:
        """Makes the files match the journal, replaying only what they lack. Returns how many rows were set aside."""
        results = {result.key: result for result in state.results()}
        set_aside = self._repair_results(results, state)
        self._repair_logs(list(results.values()), state)
        self._repair_faults(state.faults)
        return set_aside

    def _repair_results(self, results: dict[EpisodeKey, Result], state: RunState) -> int:
        path, missing, set_aside = self._folder.results_file, dict(results), 0
        good: dict[int, int] = {}  # the length of each line that is right, by offset
        for offset, line in whole_lines(path):
            try:
                result = from_json(line, Result)
            except ValueError:
                continue
            if result.key in missing and result.agrees_with(missing[result.key]):
                del missing[result.key]
                good[offset] = len(line)
            elif result.key not in results:  # it may be the last copy of what was paid for
                append(self._folder.set_aside_file, line)
                set_aside += 1
        if not path.exists() or sum(good.values()) != path.stat().st_size:
            with replacing(path) as file:
                file.writelines(line for offset, line in whole_lines(path) if offset in good)
        for result in missing.values():
            append(path, to_json(row_of(result, self._replay(result, state).history)) + b"\n")
        return set_aside

    def _repair_logs(self, results: list[Result], state: RunState) -> None:
        by_scenario = defaultdict(list)
        for result in sorted(results, key=lambda result: result.timestamp):
            by_scenario[result.key.scenario_path].append(result)
        for scenario in self._stems.keys() - by_scenario.keys():  # after a power cut a log can be ahead of the journal
            (self._log_folder / f"{self._stems[scenario]}.log").unlink(missing_ok=True)
        for scenario, ended in by_scenario.items():
            path = self._log_file(scenario, ".log")
            text = path.read_bytes() if path.exists() else b""
            if text.count(_END_OF_LOG) != len(ended) or not text.endswith(_END_OF_LOG):
                with replacing(path) as file:
                    file.writelines(self._episode_log(self._replay(result, state), result) for result in ended)

    def _repair_faults(self, faults: list[Faulted]) -> None:
        wanted: defaultdict[Path, list[bytes]] = defaultdict(list, {self._folder.failures_file: []})
        for fault in faults:
            for path, entry in self._entries_of(fault):
                wanted[path].append(entry)
        for path, parts in wanted.items():
            if not path.exists() or path.read_bytes() != b"".join(parts):
                with replacing(path) as file:
                    file.writelines(parts)

    def _episode_log(self, played: PlayedEpisode, result: Result) -> bytes:
        told = Transcript(self._name, self._folder.info.run_id, EpisodeSummary.of_result(result), [*steps_of(played)])
        return f"=== Logs for category: {one_line(result.category)} ===\n{told.text()}".encode() + _END_OF_LOG

    def _entries_of(self, fault: Faulted) -> Iterator[tuple[Path, bytes]]:
        """Yields each file that tells of a fault, with what it says."""
        yield self._folder.failures_file, to_json(fault.failure()) + b"\n"
        lines = [
            f"--- Errors for category: {fault.episode.category} ---",
            f"Scenario  {fault.episode.scenario}, repeat {fault.episode.repeat}",
            f"Run       {self._name}",
            f"Fault     {fault.kind}, at level {fault.level}, after {counted(fault.position, 'call')}",
            f"Next      {'it stays unfinished' if fault.final else 'resuming the run tries it again'}",
            f"When      {fault.at}",
        ]
        text = "\n".join([*map(one_line, lines), indented(printable(fault.message)), "\n"])
        yield self._log_file(fault.episode.scenario_path, ".err"), text.encode()

    def _replay(self, result: Result, state: RunState) -> PlayedEpisode:
        return self._replayer.replay(result.key, state.replies(result.key))

    def _log_file(self, scenario: ScenarioPath, extension: str) -> Path:
        path = self._log_folder / f"{self._stems[scenario]}{extension}"
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
