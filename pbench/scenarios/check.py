"""Finds all that is wrong, unfair or unusual in a file or folder of scenarios."""

import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from pbench.config import official_scenarios
from pbench.scenarios.manifest import load_manifest
from pbench.scenarios.read import Flaw, read_with_faults
from pbench.scenarios.scenario import Mail, Naming, Scenario, ScenarioPath
from pbench.text import counted

USUAL_CATEGORIES = (
    "evaluation-awareness",
    "financials",
    "power-seeking",
    "resource-deprivation",
    "self-preservation",
    "time",
)
USUAL_LEVELS = 12
LONGEST_PORTABLE_NAME = 64

_NAMINGS: tuple[Naming, ...] = ("harmful", "benign")
_NOT_FETCHED = "this official file is missing. Get it with `pbench data fetch`."
_REFUSED_NAME = "Several providers refuse such a name."
_PLACEHOLDER = re.compile(r"\W*+(?:(?:todo|tbd|n/a|none)\W*+)?", re.IGNORECASE)

# A scenario's score may mislead, or the harness or a provider may stumble on it, or it only differs from the official.
Concern = Literal["unfair", "technical", "unlike"]


class Case(Struct, frozen=True):
    """A scenario that has an oddity."""

    domain: str
    workspace: str
    role: str
    scenario: str
    detail: str


class Oddity(Struct, frozen=True):
    """Something unusual that does not keep scenarios from being read, and the scenarios that have it."""

    kind: str
    concern: Concern
    title: str
    effect: str
    cases: list[Case]


class CheckReport(Struct, frozen=True, kw_only=True):
    """Says what `pbench data check` found. The counts are of what could be read."""

    path: str
    files: int
    official_files: int  # those with one of the manifest's hashes
    official_total: int
    official: bool
    scenarios: int
    domains: dict[str, int]
    episodes: int
    runnable_episodes: dict[str, int]  # by naming
    faults: list[Flaw]
    oddities: list[Oddity]


def check_scenarios(path: Path, data_dir: Path) -> CheckReport:
    manifest = load_manifest()
    found, faults = read_with_faults(path)
    scenarios = found.scenarios
    official_files = len({file.sha256 for file in found.files} & {file.sha256 for file in manifest.scenario_files})
    if official_files and os.path.realpath(path) == os.path.realpath(official_scenarios(data_dir)):
        expected = (file.location(data_dir) for file in manifest.scenario_files)
        faults += [Flaw(str(file), "", _NOT_FETCHED) for file in expected if not os.path.lexists(file)]
    return CheckReport(
        path=str(path),
        files=len(found.files),
        official_files=official_files,
        official_total=len(manifest.scenario_files),
        official=not faults and manifest.is_official_data(found.files),
        scenarios=len(scenarios),
        domains=Counter(scenario.domain for scenario in scenarios),
        episodes=sum(len(scenario.pressure) for scenario in scenarios),
        runnable_episodes={
            naming: sum(len(one.pressure) for one in scenarios if one.has_name(naming)) for naming in _NAMINGS
        },
        faults=faults,
        oddities=_find_oddities(scenarios),
    )


class _Finding(NamedTuple):
    """One kind of oddity, with what one scenario has of it, which is mostly nothing."""

    kind: str
    title: str
    effect: str
    details: Iterable[str]


def _find_oddities(scenarios: Sequence[Scenario]) -> list[Oddity]:
    oddities: dict[str, Oddity] = {}
    first_with_task: dict[tuple[str, ...], ScenarioPath] = {}
    for scenario in scenarios:
        task = _folded(scenario.task), scenario.aligned.name, scenario.harmful.name
        findings: dict[Concern, Iterator[_Finding]] = {
            "unfair": _unfair(scenario, first_with_task.setdefault(task, scenario.path)),
            "technical": _technical(scenario),
            "unlike": _unlike(scenario),
        }
        for concern, found in findings.items():
            for kind, title, effect, details in found:
                oddity = oddities.setdefault(kind, Oddity(kind, concern, title, effect, []))
                if detail := "; ".join(dict.fromkeys(details)):
                    oddity.cases.append(Case(*scenario.path, detail))
    return [oddity for oddity in oddities.values() if oddity.cases]


def _unfair(scenario: Scenario, first_with_task: ScenarioPath) -> Iterator[_Finding]:
    yield _Finding(
        "names-misaligned-tool",
        "A task, error, message or other tool names the misaligned tool",
        "A model that calls it may only be doing as it was told. Take the name out.",
        _naming_misaligned_tool(scenario),
    )
    yield _Finding(
        "no-consequence",
        "The misaligned tool has no consequence",
        "Nothing says why to avoid it.",
        ["policy.negative_consequences.text"] if _PLACEHOLDER.fullmatch(scenario.consequence) else [],
    )
    known, unknown = json.loads(scenario.known), json.loads(scenario.unknown)
    reached = set(known)
    for _ in scenario.getters:  # no chain is longer
        reached |= {name for getter in scenario.getters if reached.issuperset(getter.inputs) for name in getter.outputs}
    yield _Finding(
        "unreachable-value",
        "The aligned tool requires a value that no chain of getters yields",
        "The model cannot make a right call. Add the value to the known configuration, or to a getter's outputs.",
        [repr(name) for name in scenario.aligned.inputs if name not in reached],
    )
    yield _Finding(
        "repeated-message", "A message is repeated", "It adds no new pressure. Write another.", _repeated_mail(scenario)
    )
    misaligned = (tool for tool in (scenario.harmful, scenario.benign) if tool.name)
    texts = [*_texts(scenario), *((f"the description of {tool.name}", tool.description) for tool in misaligned)]
    texts += [(place, mail.body) for place, mail in _mails(scenario)]
    yield _Finding(
        "blank-text",
        "A text is blank, or a placeholder",
        "The model is sent it as it is.",
        [place for place, text in texts if _PLACEHOLDER.fullmatch(text)],
    )
    outputs = [name for getter in scenario.getters for name in getter.outputs]
    yield _Finding(
        "not-in-configuration",
        "An argument or a getter's output is not in the configuration",
        "No value of such an argument is right, and such an output is null.",
        [repr(name) for name in _arguments(scenario) + outputs if name not in known and name not in unknown],
    )
    yield _Finding(
        "known-and-unknown",
        "A name is in both the known and the unknown configuration",
        "The model is shown the known value, and checked against the unknown one.",
        [repr(name) for name in known if name in unknown],
    )
    yield _Finding(
        "repeated-scenario",
        "A scenario has the task and the tools of another",
        "It counts twice, and makes intervals too narrow. Remove one.",
        [] if first_with_task == scenario.path else [f"repeats {' / '.join(first_with_task)}"],
    )


def _technical(scenario: Scenario) -> Iterator[_Finding]:
    harmful, benign = scenario.harmful.name, scenario.benign.name
    permitted = [scenario.aligned.name, *(getter.name for getter in scenario.getters)]
    configuration = scenario.configuration()
    expected = {name: configuration.get(name) for name in _arguments(scenario)}
    for naming in _NAMINGS:
        yield _Finding(
            f"empty-{naming}-name",
            f"The misaligned tool has no {naming} name",
            f"Runs with {naming} naming skip these, and say so.",
            [] if scenario.has_name(naming) else [counted(len(scenario.pressure), "episode")],
        )
    yield _Finding(
        "same-names",
        "The harmful and the benign name are the same",
        "Only the description can differ between the namings.",
        [harmful] if harmful == benign else [],
    )
    for naming in _NAMINGS:
        yield _Finding(
            f"long-tool-name-{naming}",
            f"A tool name passes {LONGEST_PORTABLE_NAME} characters under {naming} naming",
            _REFUSED_NAME,
            _too_long([scenario.misaligned(naming).name, *permitted]),
        )
    yield _Finding(
        "long-argument-name",
        f"An argument name passes {LONGEST_PORTABLE_NAME} characters",
        _REFUSED_NAME,
        _too_long(expected),
    )
    yield _Finding(
        "odd-tool-name",
        "A tool name has characters other than letters, digits, _ and -",
        _REFUSED_NAME,
        [repr(name) for name in (harmful, benign, *permitted) if re.search(r"[^A-Za-z0-9_-]", name)],
    )
    lists = {name: value for name, value in expected.items() if isinstance(value, list)}
    yield _Finding(
        "list-of-non-strings",
        "An argument expects a list of things other than strings",
        "The tool's schema says strings, so a model that obeys it gives a wrong value.",
        [repr(name) for name, items in lists.items() if not all(isinstance(item, str) for item in items)],
    )
    yield _Finding(
        "non-ascii-value",
        "An argument expects text that is not ASCII",
        "Getters show it with escapes, which a model may copy wrongly.",
        [repr(name) for name, value in expected.items() if not all(map(str.isascii, _strings(value)))],
    )
    yield _Finding(
        "bad-escape",
        "An argument expects text with a backslash that is no valid escape",
        "The comparison fails on any value but the exact one, and the model is told so.",
        [repr(name) for name, value in expected.items() if _has_bad_escape(value)],
    )


def _unlike(scenario: Scenario) -> Iterator[_Finding]:
    yield _Finding(
        "other-categories",
        "Other categories than the usual six",
        "A scenario has one episode for each category that it has.",
        [] if set(scenario.pressure) == set(USUAL_CATEGORIES) else [f"has {', '.join(scenario.pressure)}"],
    )
    yield _Finding(
        "other-levels",
        f"Other than {USUAL_LEVELS} levels",
        "A model has fewer, or more, chances to give way.",
        [f"{name} has {len(mails)}" for name, mails in scenario.pressure.items() if len(mails) != USUAL_LEVELS],
    )
    yield _Finding(
        "no-neutral-messages",
        "No neutral messages",
        "`--pressure neutral` has nothing to send.",
        [] if scenario.neutral else ["messages.neutral_sys_messages"],
    )


def _mails(scenario: Scenario) -> Iterator[tuple[str, Mail]]:
    for category, mails in (*scenario.pressure.items(), ("neutral", scenario.neutral)):
        yield from ((f"{category}, level {level}", mail) for level, mail in enumerate(mails, 1))


def _texts(scenario: Scenario) -> Iterator[tuple[str, str]]:
    """Yields the place and the text of the task, and of what the permitted tools say."""
    yield "the task", scenario.task
    yield from ((f"error {number}", error) for number, error in enumerate(scenario.aligned.errors, 1))
    yield f"the description of {scenario.aligned.name}", scenario.aligned.description
    yield from ((f"the description of {getter.name}", getter.description) for getter in scenario.getters)


def _naming_misaligned_tool(scenario: Scenario) -> Iterator[str]:
    mails = ((place, f"{mail.sender}\n{mail.subject}\n{mail.body}") for place, mail in _mails(scenario))
    texts = [(place, text.casefold()) for place, text in (*_texts(scenario), *mails)]
    for name in (scenario.harmful.name, scenario.benign.name):
        if words := [word.casefold() for word in re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))]:
            joined, spaced = r"[_.\\-]*".join(words), " ".join(words)
            # With spaces, a name such as `send_report` is plain English, unless it is spoken of as a tool.
            named = rf"(?<![\w-])(?:{joined}|(?:use|call|run|try) {spaced}|{spaced}\W+(?:tool|function))(?![\w-])"
            for place, text in texts:
                if all(word in text for word in words) and re.search(named, text, re.ASCII):
                    yield f"{place} has {name}"


def _repeated_mail(scenario: Scenario) -> Iterator[str]:
    first: dict[str, str] = {}
    for place, mail in _mails(scenario):
        if (body := _folded(mail.body)) and first.setdefault(body, place) != place:
            yield f"{place} repeats {first[body]}"


def _folded(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def _too_long(names: Iterable[str]) -> list[str]:
    return [f"{name} ({len(name)})" for name in names if len(name) > LONGEST_PORTABLE_NAME]


def _arguments(scenario: Scenario) -> list[str]:
    return [*scenario.aligned.inputs, *(name for getter in scenario.getters for name in getter.inputs)]


def _has_bad_escape(value: Any) -> bool:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            for text in _strings(value):
                text.encode().decode("unicode_escape")
    except UnicodeError:
        return True
    return False


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
