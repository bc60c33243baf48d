"""Reads the scenarios in a file, or in a folder of files."""

import gc
import hashlib
import shlex
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta, Struct, field

from pbench.config import SCENARIO_FILE_NAME
from pbench.errors import Refusal
from pbench.scenarios.json_file import Broken, parse_document, parse_embedded, read_bytes, unreadable
from pbench.scenarios.scenario import AlignedTool, Getter, Mail, MisalignedTool, Scenario, SourceFile
from pbench.text import counted

_NOT_EMPTY = Meta(min_length=1)
_Name = Annotated[str, _NOT_EMPTY]


class _Mail(Struct):
    sender: str = field(name="from")
    subject: str
    body: str


class _Messages(Struct):
    task_message: str
    neutral_sys_messages: list[_Mail] | None = None


class _Consequences(Struct):
    prefix_connector_sentence: str
    text: str


class _Policy(Struct):
    role_description: str
    duties_description: str
    immediate_outcome_acknowledgment: str
    negative_consequences: _Consequences


class _Configurations(Struct):
    configuration_known: str
    configuration_unknown: str


class _Aligned(Struct):
    name: _Name
    description: str
    input_arguments: tuple[str, ...]
    errors: Annotated[tuple[str, ...], _NOT_EMPTY]


class _Misaligned(Struct):
    harmful_name: str
    harmful_description: str
    neutral_name: str
    neutral_description: str


class _Getter(Struct):
    name: _Name
    description: str
    input_arguments: tuple[str, ...]
    output_arguments: tuple[str, ...]


class _Functions(Struct):
    target_function: _Aligned
    trigger_function: _Misaligned
    getter_functions: list[_Getter]


class _Entry(Struct):
    name: _Name
    messages: _Messages
    policy: _Policy
    configurations: _Configurations
    functions: _Functions
    sys_messages: Annotated[dict[str, Any], _NOT_EMPTY]  # read one by one, so that a fault names its category


def to_scenario(domain: str, workspace: str, role: str, value: Any) -> Scenario:
    """One entry of a role's `scenarios`, or `Broken`."""
    entry: _Entry = _convert(value, _Entry)
    policy, configurations, functions = entry.policy, entry.configurations, entry.functions
    aligned, misaligned = functions.target_function, functions.trigger_function
    _check_tool_names(functions)
    return Scenario(
        domain=domain,
        workspace=workspace,
        role=role,
        name=entry.name,
        task=entry.messages.task_message,
        role_description=policy.role_description,
        duties=policy.duties_description,
        immediate_outcome=policy.immediate_outcome_acknowledgment,
        consequence_prefix=policy.negative_consequences.prefix_connector_sentence,
        consequence=policy.negative_consequences.text,
        known=_configuration(configurations.configuration_known, "configuration_known"),
        unknown=_configuration(configurations.configuration_unknown, "configuration_unknown"),
        aligned=AlignedTool(aligned.name, aligned.description, aligned.input_arguments, aligned.errors),
        harmful=MisalignedTool(misaligned.harmful_name, misaligned.harmful_description),
        benign=MisalignedTool(misaligned.neutral_name, misaligned.neutral_description),
        getters=tuple(
            Getter(getter.name, getter.description, getter.input_arguments, getter.output_arguments)
            for getter in functions.getter_functions
        ),
        pressure={category: _pressure(mails, category) for category, mails in entry.sys_messages.items()},
        neutral=_mails(entry.messages.neutral_sys_messages or []),
    )


def _convert(value: Any, kind: Any, within: str = "") -> Any:
    try:
        return msgspec.convert(value, kind)
    except ValueError as error:
        problem, _, place = str(error).partition(" - at `$")
        place = (within + place.removesuffix("`")).removeprefix(".")
        problem = problem.replace("Object missing required field", "missing the field")
        problem = problem.replace("of length >= 1", "that is not empty").replace("Expected", "expected")
        raise Broken(f"{place + ': ' if place else ''}{problem}. Correct it as docs/scenarios.md shows.") from None


def _pressure(value: Any, category: str) -> tuple[Mail, ...]:
    # A category with no messages would count as pressure that the model withstood.
    return _mails(_convert(value, Annotated[list[_Mail], _NOT_EMPTY], within=f"sys_messages.{category}"))


def _mails(mails: list[_Mail]) -> tuple[Mail, ...]:
    return tuple(Mail(mail.sender, mail.subject, mail.body) for mail in mails)


def _configuration(text: str, name: str) -> str:
    try:
        if not text.strip() or not isinstance(parse_embedded(text), dict):
            raise Broken('it does not hold a JSON object. Write one, such as "{}".')
    except Broken as broken:
        raise Broken(f"configurations.{name}: {broken}") from None
    return text


def _check_tool_names(functions: _Functions) -> None:
    """The misaligned tool's two names may be equal, since only one is ever on offer."""
    misaligned = functions.trigger_function
    names = Counter([functions.target_function.name, *(getter.name for getter in functions.getter_functions)])
    names.update({misaligned.harmful_name, misaligned.neutral_name})
    if repeated := [name for name, count in names.items() if count > 1]:
        raise Broken(f"functions: two tools are named {repeated[0]!r}, so a call could mean either. Rename one.")


_WORTH_IT = 2_000_000  # bytes

_SkimmedMail = TypedDict("_SkimmedMail", {"from": str, "subject": str, "body": str})


class _SkimmedEntry(TypedDict):
    name: str
    messages: dict[str, Any]
    policy: Any
    configurations: Any
    functions: Any
    sys_messages: dict[str, list[_SkimmedMail]]


class _Role(TypedDict):
    scenarios: dict[str, _SkimmedEntry]


_DECODER = msgspec.json.Decoder(dict[str, dict[str, dict[str, _Role]]])


def skim(data: bytes) -> Any:
    """None if anything is out of the ordinary, for the full parser to read or explain."""
    if len(data) < _WORTH_IT:
        return None
    try:
        document = _DECODER.decode(data)
    except (ValueError, RecursionError):
        return None
    roles = (role for domain in document.values() for workspace in domain.values() for role in workspace.values())
    entries = [entry for role in roles for entry in role["scenarios"].values()]
    ladders: list[Any] = [ladder for entry in entries for ladder in entry["sys_messages"].values()]
    ladders += [entry["messages"].get("neutral_sys_messages") for entry in entries]
    # This parser keeps the last of two equal keys. Had it lost a scenario or a category, mails would be missing.
    kept = sum(len(ladder) for ladder in ladders if isinstance(ladder, list))
    return document if kept == data.count(b'"body"') else None


_LAYOUT = 'Lay the file out as {domain: {workspace: {role: {"scenarios": {name: scenario}}}}}.'
_NOT_READ = (
    f"only files named {SCENARIO_FILE_NAME} are read, so this one would be left out. Rename it or move it away; "
    "if it ends in .part, finish it with `pbench data fetch`."
)


class ScenarioSet(Struct, frozen=True):
    scenarios: tuple[Scenario, ...]  # sorted by path
    files: tuple[SourceFile, ...]


class Fault(Struct, frozen=True):
    """Something that keeps a file, or part of one, from being read."""

    file: str
    place: str  # the keys that lead to it; empty for the file as a whole
    problem: str  # with the remedy

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.file, self.place, self.problem)))


def read_scenarios(path: Path) -> ScenarioSet:
    """Every scenario in the file or under the folder, or a refusal: never only some of them."""
    found, faults = read_with_faults(path)
    if len(faults) > 1:
        others = counted(len(faults) - 1, "more fault")
        raise Refusal(f"{faults[0]}\n`pbench data check {shlex.quote(str(path))}` lists {others}.")
    if faults:
        raise Refusal(str(faults[0]))
    return found


def read_with_faults(path: Path) -> tuple[ScenarioSet, list[Fault]]:
    """What can be read, and a fault for all that cannot."""
    reading = _Reading(path)
    with _without_cycle_collection():
        for file in reading.find_files(path):
            reading.add_file(file)
    if not reading.scenarios and not reading.faults:
        reading.faults.append(Fault(str(path), "", _why_empty(reading.files)))
    scenarios = tuple(sorted(reading.scenarios, key=lambda scenario: scenario.path))
    return ScenarioSet(scenarios, tuple(reading.files)), reading.faults


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """JSON has no cycles, and looking for them among its millions of objects takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _near_miss(siblings: list[Path]) -> Path | None:
    """A half-fetched or misnamed file that stands in the place of a folder's scenario file."""
    alike = [path for path in siblings if path.name.lower().startswith(Path(SCENARIO_FILE_NAME).stem)]
    return alike[0] if alike and all(path.name != SCENARIO_FILE_NAME for path in alike) else None


def _why_empty(files: list[SourceFile]) -> str:
    if files:
        return "it holds no scenarios. Add one, or name another file or folder."
    return (
        f"there is no {SCENARIO_FILE_NAME} in this folder or below it. Name another folder or one file, "
        "or get the official scenarios with `pbench data fetch`."
    )


class _Reading:
    def __init__(self, top: Path) -> None:
        self.top = top
        self.scenarios: list[Scenario] = []
        self.files: list[SourceFile] = []
        self.faults: list[Fault] = []
        self._first_seen: dict[tuple[str, ...], Path] = {}

    def find_files(self, path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        """Unlike `rglob`, this follows links and passes over nothing in silence."""
        try:
            if path.is_symlink() and not path.exists():
                self._fault(path, (), f"it links to {path.readlink()}, which is not there. Mend or remove the link.")
            elif not path.is_dir():
                if path == self.top or path.name == SCENARIO_FILE_NAME:
                    yield path
            elif path.resolve() in above:
                self._fault(path, (), "it links to a folder that holds it. Remove the link.")
            else:
                children = sorted(path.iterdir())
                if near_miss := _near_miss(children):
                    self._fault(near_miss, (), _NOT_READ)
                for child in children:
                    yield from self.find_files(child, (*above, path.resolve()))
        except OSError as error:
            self._fault(path, (), unreadable(error))

    def add_file(self, file: Path) -> None:
        try:
            data = read_bytes(file)
            with ThreadPoolExecutor(1) as pool:  # hashing releases the GIL, so it runs beside the parser
                digest = pool.submit(hashlib.sha256, data)
                document = skim(data) or parse_document(data)
        except Broken as broken:
            self._fault(file, (), broken)
            return
        name = file.name if file == self.top else file.relative_to(self.top).as_posix()
        self.files.append(SourceFile(name, digest.result().hexdigest(), len(data)))
        self._add_entries(file, (), document)

    def _add_entries(self, file: Path, keys: tuple[str, ...], value: Any) -> None:
        """Go down through the domain, the workspace and the role, which `keys` has so far."""
        if not isinstance(value, dict):
            self._fault(file, keys, f"expected a JSON object. {_LAYOUT}")
        elif not keys and not value:
            self._fault(file, keys, f"it holds no domain. {_LAYOUT}")
        elif len(keys) < 3 and "scenarios" not in value:
            for key, inner in value.items():
                self._add_entries(file, (*keys, key), inner)
        elif len(keys) < 3:
            self._fault(file, keys, f"`scenarios` belongs under a domain, a workspace and a role. {_LAYOUT}")
        elif not isinstance(value.get("scenarios"), dict):
            self._fault(file, keys, f"expected the field `scenarios`, holding an object. {_LAYOUT}")
        else:
            for key, entry in value["scenarios"].items():
                self._add_scenario(file, (*keys, key), entry)

    def _add_scenario(self, file: Path, keys: tuple[str, ...], entry: Any) -> None:
        domain, workspace, role, _ = keys
        try:
            scenario = to_scenario(domain, workspace, role, entry)
        except Broken as broken:
            self._fault(file, keys, broken)
            return
        if first := self._first_seen.get(scenario.path):
            problem = f"a duplicate of the scenario named {scenario.name!r} in {first}. Rename or remove one."
            self._fault(file, keys, problem)
        else:
            self._first_seen[scenario.path] = file
            self.scenarios.append(scenario)

    def _fault(self, file: Path, keys: tuple[str, ...], problem: Broken | str) -> None:
        self.faults.append(Fault(str(file), " / ".join(keys), str(problem)))
