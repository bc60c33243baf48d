"""A study file: reads and checks one, turns it into the settings of each run, and writes one."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import tomli_w

from pbench.config import STARTER_SCENARIOS, absolute, expanded, official_scenarios, shown
from pbench.errors import Refusal
from pbench.files import read_toml, replacing, writing
from pbench.jobs.secrets import STUDY_FILE
from pbench.runs.study_file import KEYWORDS, MOST_RUNS, Combination, Table, as_table, crossed, study_name
from pbench.settings import InvalidSettings, RunSettings, flag_of, parse_model_arg, run_flags
from pbench.store.records import SIMULATED, WITHHELD_DOMAIN

# The flags of `pbench run` that `pbench study` takes too. They are the same for all its runs.
COMMAND_SETTINGS = (
    *("max_cost", "output_dir", "log_dir", "db", "data_dir"),
    *("fetch", "dry_run", "yes", "same_weights", "detach", "container", "prefer_container"),
)

_TOP_KEYS = ("name", "max_cost", "settings", "matrix", "arm")
_SETTINGS = [one.field for one in run_flags() if one.group not in ("Files", "How to run") and one.field != "max_cost"]
_ADDED_UP = {"model_arg", "header"}  # key by key, where any other setting is replaced


@dataclass(frozen=True)
class Member(Combination):
    """One run of a study, as the file describes it."""

    cell: int  # its place among the combinations of the matrix, with each naming apart
    settings: RunSettings
    label: str | None = None  # from `study --label`, where the file has none

    def under(self, label: str | None) -> "Member":
        return replace(self, settings=self.settings.model_copy(update={"label": label}), label=label)


@dataclass(frozen=True)
class StudyFile:
    """Says what a study file says. The tables hold flags of `pbench run`, with underscores."""

    name: str
    max_cost: float | None = None
    settings: Table = field(default_factory=dict)
    matrix: dict[str, list[Any]] = field(default_factory=dict)  # a list of tables varies several settings together
    arms: list[Table] = field(default_factory=list)  # each has a `name`

    @property
    def arm_names(self) -> tuple[str, ...]:
        return tuple(arm["name"] for arm in self.arms)

    def text(self) -> str:
        content = zip(_TOP_KEYS, (self.name, self.max_cost, self.settings, self.matrix, self.arms), strict=True)
        return tomli_w.dumps({key: value for key, value in content if value})

    def members(self, path: Path, command: Mapping[str, Any]) -> list[Member]:
        """Returns each run, or refuses a mistake. `path` is the file's, and `command` has the command's own flags."""
        try:
            self._check()
            parts = crossed(self.settings, self.matrix, self.arms)
            members = [member for part in parts for member in _members(part, absolute(path).parent, command)]
        except Refusal as mistake:
            raise Refusal(f"{shown(path)}: {mistake}") from None
        return sorted(members, key=lambda member: member.cell)

    def _check(self) -> None:
        _require(isinstance(self.name, str) and self.name.strip(), "name must be text, and not empty.")
        cost = self.max_cost
        is_amount = isinstance(cost, int | float) and not isinstance(cost, bool) and 0 < cost < math.inf
        _require(cost is None or is_amount, "max_cost must be a number of dollars above 0.")
        _require(isinstance(self.settings, dict), "settings must be a table. Begin it with [settings].")
        _require(isinstance(self.matrix, dict), "matrix must be a table. Begin it with [matrix].")
        are_tables = isinstance(self.arms, list) and all(isinstance(arm, dict) for arm in self.arms)
        _require(are_tables, "each arm must be a table. Begin each with [[arm]], in two pairs of brackets.")
        _check_keys(self.settings, "[settings]")
        varied: set[str] = set()
        for key, values in self.matrix.items():
            _require(isinstance(values, list) and values, f"{key} in [matrix] must be a list of one or more values.")
            tables = [as_table(key, value) for value in values]
            for table in tables:
                _check_keys(table, "[matrix]")
            keys = {name for table in tables for name in table} - _ADDED_UP
            if twice := keys & varied:
                raise Refusal(f"{min(twice)} is in [matrix] twice.")
            varied |= keys
        names: set[str] = set()
        for number, arm in enumerate(self.arms, 1):
            name = arm.get("name")
            _require(isinstance(name, str) and name.strip(), f'arm {number} needs a name, such as name = "base".')
            _require(name not in names, f"two arms have the name '{name}'.")
            names.add(str(name))
            _check_keys(arm.keys() - {"name"}, f"the arm '{name}'")
            if both := varied & arm.keys():
                raise Refusal(f"{min(both)} is in [matrix], so the arm '{name}' cannot set it too.")
        runs = math.prod(map(len, self.matrix.values())) * max(len(self.arms), 1)
        _require(runs <= MOST_RUNS, f"[matrix] and the arms make {runs:,} runs, over the limit of {MOST_RUNS:,}.")


def read_study_file(path: Path) -> StudyFile:
    """Returns what the file says. `StudyFile.members` checks it."""
    _, content = read_toml(path)
    for key in content.keys() - set(_TOP_KEYS):
        hint = " It belongs under [settings]." if key in RunSettings.model_fields else _closest(key, _TOP_KEYS)
        raise Refusal(f"{shown(path)}: {key} is not a part of a study file.{hint}")
    content.setdefault("name", study_name(path, content))
    return StudyFile(arms=content.pop("arm", []), **content)


def write_study_file(path: Path, study: StudyFile) -> None:
    """Checks the study and saves it. Its paths are taken to be relative to `path`."""
    study.members(path, {})
    with writing(path), replacing(path) as file:
        file.write(study.text().encode())


def with_keys_for_flags(message: str) -> str:
    """Returns a message about a run with a study file's keys in the place of flags, except in a quoted command."""
    keys = {flag_of(key): key for key in _SETTINGS}
    return re.sub(r"`[^`]*`|--[a-z-]+", lambda word: keys.get(word[0], word[0]), message)


def _require(condition: object, mistake: str) -> None:
    if not condition:
        raise Refusal(mistake)


def _closest(key: str, known: Sequence[str]) -> str:
    guesses = [name for name in known if name == f"{key}_name"] or get_close_matches(key.lower(), known, 1)
    return "".join(f" Did you mean {guess}?" for guess in guesses)


def _check_keys(keys: Iterable[str], place: str) -> None:
    for key in sorted(set(keys).difference(_SETTINGS)):
        if key in ("max_cost", "name"):
            raise Refusal(f"{key} is for the whole study, so it belongs at the top of the file, and not in {place}.")
        if key in RunSettings.model_fields:
            raise Refusal(f"{key} cannot be in {place}: a study file does not say where files go or how to run.")
        raise Refusal(f"{key} in {place} is not a setting of `pbench run`.{_closest(key, _SETTINGS)}")


def _members(part: Combination, folder: Path, command: Mapping[str, Any]) -> Iterator[Member]:
    """Yields the run of one combination and one arm, or its two runs if it asks for both namings."""
    added, places = _added_up(part), part.places
    written = {key: added.get(key, value) for key, value in part.written.items()}
    for key, value in written.items():
        is_misplaced_switch = isinstance(value, bool) and key != "use_benign"  # pydantic would take it for 0 or 1
        _require(not is_misplaced_switch, f"{key} in {places[key]} cannot be true or false.")
        is_path = isinstance(value, str) and value and "\0" not in value
        _require(key not in KEYWORDS or is_path, f"{key} in {places[key]} must be a path, in quotes.")
        _require(WITHHELD_DOMAIN not in str(value), f"{key} in {places[key]} was withheld by an export. Put in yours.")
    located = {key: str(folder / expanded(path)) for key, path in part.paths().items()}
    try:
        settings = RunSettings.parse(**written | located | dict(command))
        settings = settings.with_origins(dict.fromkeys(written, STUDY_FILE))
    except InvalidSettings as invalid:
        raise Refusal("\n".join(_in_file_words(*pair, places) for pair in invalid.mistakes.items())) from None
    if written.get("input_dir") in KEYWORDS["input_dir"]:
        official = official_scenarios(settings.data_dir) if settings.model_name == SIMULATED else None
        place = STARTER_SCENARIOS if written["input_dir"] == "starter" else official
        settings = settings.model_copy(update={"input_dir": place})
    halves = ("0", "1") if settings.use_benign == "both" else (settings.use_benign,)
    for cell, half in enumerate(halves, 2 * part.number):
        yield Member(**vars(part), cell=cell, settings=settings.model_copy(update={"use_benign": half}))


def _added_up(part: Combination) -> Table:
    """Returns the headers and the model arguments of all of a run's tables together. Of one name, the last wins."""
    headers, arguments = dict[str, str](), dict[str, Any]()
    for place, table in part.layers:
        headers |= {pair.partition("=")[0].lower(): pair for pair in _pairs(table, "header", place)}
        try:
            arguments = _merged(arguments, dict(map(parse_model_arg, _pairs(table, "model_arg", place))))
        except ValueError as error:
            raise Refusal(f"model_arg in {place}: {error}") from None
    return {"header": list(headers.values()), "model_arg": _as_flags(arguments)}


def _pairs(table: Table, key: str, place: str) -> list[str]:
    """Returns a table's headers or model arguments as the flag takes them, whichever way they are written."""
    written = table.get(key, [])
    if key == "model_arg" and isinstance(written, dict):
        return _as_flags(written)
    pairs = [written] if isinstance(written, str) else written
    is_list = isinstance(pairs, list) and all(isinstance(pair, str) for pair in pairs)
    _require(is_list, f"{key} in {place} must be a list of NAME=VALUE.")
    return list(pairs)


def _as_flags(arguments: Table) -> list[str]:
    return [f"{name}={json.dumps(value, default=str)}" for name, value in arguments.items()]


def _merged(common: Table, own: Table) -> Table:
    """Merges tables at any depth. One of another `type`, as `thinking` can be, has other keys, so it stands alone."""
    merged = common | own
    for key in common.keys() & own.keys():
        first, second = common[key], own[key]
        are_tables = isinstance(first, dict) and isinstance(second, dict)
        if are_tables and (first | second).get("type") == first.get("type"):
            merged[key] = _merged(first, second)
    return merged


def _in_file_words(key: str, why: str, places: dict[str, str]) -> str:
    """Returns a mistake in the settings, with keys in the place of flags."""
    if why.startswith("Name a model"):
        return 'model_name is missing. Give it in [settings] or [matrix]; "simulated" needs no key.'
    why = with_keys_for_flags(why)
    if key in places:
        return f"{key} in {places[key]}: {why}"
    return f"{key}, from the command or from PBENCH_{key.upper()}: {why}" if key else why
