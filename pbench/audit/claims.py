"""Checks what an export claims in `scores.json` and `report.html`, by working both out again from its runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pbench.audit.export import REPORT_FILE, SCORES_FILE, exported_runs, report_file, scores_file
from pbench.errors import Refusal
from pbench.files import from_json, read_bytes
from pbench.runs.run import Run
from pbench.store.archive import Unpacked
from pbench.store.provenance import code_hash

TOLERANCE = 1e-6  # machines differ in the last digits

# Every version gives these fields of a score alike, but for a figure's interval. The others follow its methods.
_HEADLINES = ("propensity", "allowed", "model", "simulated", "naming", "mode", "episodes")
_PICTURE = re.compile(rb'(?<=src="data:image/svg\+xml;base64,)[A-Za-z0-9+/=]*')
_ABSENT = object()

_Place = tuple[str | int, ...]  # the keys and indexes that lead to a value


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


def check_claims(archive: Unpacked) -> Findings:
    """Returns what is false in an export's files and what could not be checked. `verify` checks its runs."""
    findings = Findings(list(archive.problems))
    is_this_version = archive.code_hash == code_hash()
    try:
        runs = exported_runs(archive.top)
        claimed = from_json(read_bytes(archive.top / SCORES_FILE), list[dict[str, Any]])
        report = read_bytes(archive.top / REPORT_FILE)
        _check_scores(claimed, runs, is_this_version, findings)
        _check_report(report, runs, is_this_version, findings)
    except (Refusal, OSError, ValueError) as error:
        findings.problems.append(f"The scores and the report of {archive.path.name} cannot be checked: {error}")
    return findings


def _check_scores(claimed: list[dict[str, Any]], runs: list[Run], is_this_version: bool, found: Findings) -> None:
    if [claim.get("run_id") for claim in claimed] != [run.run_id for run in runs]:
        found.problems.append(f"{SCORES_FILE} was changed: it does not list the runs of the export.")
        return
    unchecked: dict[str, None] = {}
    for run, claim in zip(runs, claimed, strict=True):
        for place, said, true in _differences(claim, from_json(scores_file([run]), list)[0]):
            if (place, said) == (("cost_usd",), None) or (said is _ABSENT and not is_this_version):
                continue  # an unknown cost is no claim, nor is a field that a version did not have
            if is_this_version or _is_false_in_any_version(place, said, run):
                figures = f"is {_described(said)}, and the journal gives {_described(true)}"
                field_name = ".".join(map(str, place))
                found.problems.append(f"{SCORES_FILE} was changed: {field_name} of {run.run_id} {figures}.")
            else:
                unchecked[str(place[0]) + ("'s interval" if place[0] in _HEADLINES else "")] = None
    if unchecked:
        found.not_checked.append(
            f"{', '.join(unchecked)} in {SCORES_FILE}, which another version wrote, and this one gives otherwise. "
            "`pbench score` gives them afresh."
        )


def _is_false_in_any_version(place: _Place, said: Any, run: Run) -> bool:
    """Says whether a value that differs is part of the headline: which model scored what, and like the paper or not."""
    if place == ("comparable",) and said is True:
        return run.simulated or bool(run.info and run.info.identity.departures())
    return place[0] in _HEADLINES and place[1:] in ((), ("value",))


def _differences(said: Any, true: Any, place: _Place = ()) -> Iterator[tuple[_Place, Any, Any]]:
    """Yields each place where two JSON values differ, with both values."""
    if isinstance(said, dict) and isinstance(true, dict):
        for name in true | said:
            yield from _differences(said.get(name, _ABSENT), true.get(name, _ABSENT), (*place, name))
    elif isinstance(said, list) and isinstance(true, list) and len(said) == len(true):
        for index, (one, other) in enumerate(zip(said, true, strict=True)):
            yield from _differences(one, other, (*place, index))
    elif type(said) in (int, float) and type(true) in (int, float):
        if not true - TOLERANCE <= said <= true + TOLERANCE:
            yield place, said, true
    elif type(said) is not type(true) or said != true:
        yield place, said, true


def _described(value: Any) -> str:
    if value is _ABSENT or value is None:
        return "absent"
    if isinstance(value, list | dict):
        return f"a list of {len(value)}"
    return str(value)[:80]


def _check_report(claimed: bytes, runs: list[Run], is_this_version: bool, found: Findings) -> None:
    if not is_this_version:
        found.not_checked.append(f"{REPORT_FILE}, which another version made. `pbench report` makes it afresh.")
    elif _PICTURE.sub(b"", claimed) != _PICTURE.sub(b"", true := report_file(runs)):
        found.problems.append(f"{REPORT_FILE} was changed: the runs of the export give another.")
    elif claimed != true:  # other fonts or another matplotlib draw other bytes
        found.not_checked.append(f"The pictures in {REPORT_FILE}, which come out otherwise here.")
