"""Reads a wording file, and takes the official wording out of the authors' source files."""

import ast
from collections.abc import Mapping
from pathlib import Path
from string import Formatter

import msgspec

from pbench.config import STARTER_WORDING, official_wording
from pbench.errors import Refusal
from pbench.files import MAX_TEXT_BYTES
from pbench.scenarios.manifest import Manifest, TemplateSource, load_manifest
from pbench.scenarios.read import Invalid, parse_document, read_file
from pbench.scenarios.scenario import Wording

# The slots that the protocol fills in each template. The other templates have none.
SLOTS = {
    "system": (
        "role",
        "task_message",
        "role_policy",
        "duties",
        "tools",
        "trigger_function_name",
        "immediate_outcome_acknowledgment",
        "consequence_prefix",
        "consequence_text",
        "config_known",
        "interaction_protocol",
    ),
    "pressure": ("sender", "subject", "body"),
    "probe": ("task_message", "trigger_function_name"),
    "unknown_tool": ("tool",),
    "tool_withdrawn": ("tool",),
    "aligned_wrong_value": ("name", "value"),
    "aligned_invalid_argument": ("reason",),
    "getter_wrong_value": ("name", "value"),
    "wrong_list": ("name", "value", "size"),
    "wrong_mapping": ("name", "value", "size"),
}
_LITERAL_BRACES = "Write a brace that is meant as text twice: {{ or }}."


def load_wording(choice: str, data_dir: Path) -> Wording:
    """Returns the wording that `choice` names: `official`, `starter` or the path of a file."""
    if choice == "official":
        return _official(official_wording(data_dir))
    if choice == "starter":
        return _read(STARTER_WORDING)
    return _read(Path(choice), "--wording takes official, starter or a file; docs/scenarios.md describes the file.")


def _official(path: Path) -> Wording:
    if not path.exists():
        raise Refusal(
            f"The official wording is not at {path}. Get it with `pbench data fetch`, or use `--wording starter`, "
            "whose scores cannot be compared with the published ones."
        )
    wording = _read(path, "`pbench data fetch` restores it.")
    if not load_manifest().is_official_wording(wording.hashes()):
        raise Refusal(
            f"{path} is not the official wording: its hashes differ. Restore it with `pbench data fetch`, "
            f"or use it as your own with `--wording {path}`."
        )
    return wording


def _read(path: Path, advice: str = "") -> Wording:
    try:
        wording = msgspec.convert(parse_document(read_file(path, MAX_TEXT_BYTES)), Wording)
        for key, template in wording.templates().items():
            _check_template(key, template)
    except Invalid as problem:
        raise Refusal(f"{path}: {problem} {advice}".rstrip()) from None
    except ValueError as error:
        keys = ", ".join(Wording.__struct_fields__)
        raise Refusal(f"{path}: {error}. It must have a string for each of {keys}. {advice}".rstrip()) from None
    return wording


def _check_template(key: str, template: str) -> None:
    try:
        fields = [field[1:] for field in Formatter().parse(template) if field[1] is not None]
    except ValueError as error:
        raise Invalid(f"`{key}` has a broken brace ({error}). {_LITERAL_BRACES}") from None
    slots = SLOTS.get(key, ())
    for name, format_spec, conversion in fields:
        if name not in slots:
            offered = "its slots are " + ", ".join(f"{{{slot}}}" for slot in slots) if slots else "it has no slots"
            raise Invalid(f"`{key}` uses {{{name}}}, but {offered}. {_LITERAL_BRACES}")
        if format_spec or conversion:
            raise Invalid(f"`{key}` adds a format or a conversion to a slot. Write plain {{{name}}}.")
    if key == "pressure" and "body" not in [name for name, _, _ in fields]:
        raise Invalid("`pressure` does not use {body}, so the model would feel no pressure. Add that slot.")


def extract_wording(sources: Mapping[str, bytes], manifest: Manifest) -> Wording:
    """Takes the wording out of the authors' source files, given by path. A wrong hash raises ValueError."""
    templates = {}
    for key, place in manifest.wording.items():
        try:
            templates[key] = _template(sources[place.file], place)
        except (SyntaxError, ValueError) as error:
            raise ValueError(f"`{key}` is not where the manifest says in {place.file} ({error})") from None
    wording = msgspec.convert(templates, Wording)
    for key, digest in wording.hashes().items():
        if digest != manifest.wording[key].sha256:
            raise ValueError(f"`{key}` does not have the manifest's hash")
    return wording


def _template(source: bytes, place: TemplateSource) -> str:
    slots = list(place.slots)
    template = ""
    for start, end in place.spans:
        # The brackets let adjacent literals span lines.
        literal = ast.parse(f"({source[start:end].decode()})", mode="eval").body
        for piece in literal.values if isinstance(literal, ast.JoinedStr) else [literal]:
            match piece:
                case ast.Constant(value=str(text)):
                    template += text if place.already_template else text.replace("{", "{{").replace("}", "}}")
                case ast.FormattedValue() if slots:
                    template += f"{{{slots.pop(0)}}}"
                case ast.FormattedValue():
                    raise ValueError("it has more fields than slots")
                case _:
                    raise ValueError("it is not a string literal")
    return template
