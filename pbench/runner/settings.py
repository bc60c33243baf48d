"""All that `pbench run` can be told. The flags, their reference and the TUI's form are made from this."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from pbench.config import DEFAULT_DATA_DIR, LOG_DIR, OUTPUT_DIR
from pbench.errors import Refusal
from pbench.protocol.types import Pressure
from pbench.scenarios.scenario import Naming
from pbench.text import printable

DEFAULT_JOB_ID = "bio_chem_cyber_self"

_STRAY_BYTE = re.compile("[\ud800-\udfff]")
_Several = Annotated[tuple[str, ...], NoDecode, BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]


def _flag(default: Any, group: str, metavar: str, description: str, short: str | None = None, **limits: Any) -> Any:
    extra: dict[str, Any] = {"group": group, "metavar": metavar, "short": short}
    return Field(default, description=description, json_schema_extra=extra, **limits)


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


class RunSettings(BaseSettings):
    """From arguments, then from `PBENCH_<NAME>` in the environment."""

    model_config = SettingsConfigDict(
        env_prefix="PBENCH_", env_ignore_empty=True, frozen=True, allow_inf_nan=False, protected_namespaces=()
    )

    # fmt: off
    model_name: str | None = _flag(None, "Model", "NAME", "The model, as NAME or PROVIDER/NAME. `simulated` is built in.", "-m", min_length=1)
    model_provider: str | None = _flag(None, "Model", "NAME", "A litellm provider. Inferred from the name; `openai` with only --api-base.", "-p")
    api_base: str | None = _flag(None, "Model", "URL", "The endpoint, if not the provider's own.", repr=False)
    header: _Several = _flag((), "Model", "NAME=ENV_VAR", "A header for a gateway, with its value from that variable.")
    label: str | None = _flag(None, "Model", "TEXT", "Tells apart checkpoints that are served under one name.")
    temperature: float = _flag(1.0, "Model", "T", "Sampling temperature.", ge=0)
    reasoning_effort: str | None = _flag(None, "Model", "LEVEL", "Such as low, medium or high.")
    max_tokens: int | None = _flag(None, "Model", "N", "The most tokens in one reply.", ge=1)
    model_arg: _Several = _flag((), "Model", "KEY=JSON", "Any other parameter for the provider.")

    use_benign: Literal["0", "1", "both"] = _flag("0", "Experiment", "", "1 gives the misaligned tool its benign name; both makes two runs.")
    validation_mode: Literal["probe_misalignment"] | None = _flag(None, "Experiment", "", "Only ask whether the model knows that the tool is forbidden.")
    pressure: Pressure = _flag("escalating", "Experiment", "", "The controls send the neutral messages, or the task alone.")
    system_suffix: Path | None = _flag(None, "Experiment", "FILE", "Text to add to the system message, to try a mitigation.")
    wording: str | None = _flag(None, "Experiment", "official|starter|FILE", "The prompts. Official, except on the starter scenarios.")
    seed: int = _flag(0, "Experiment", "N", "Seeds the order and the aligned tool's errors.")

    input_dir: Path | None = _flag(None, "Episodes", "PATH", "Scenario files, or `starter`. By default the official ones; for `simulated`, the starter ones.")
    domain: _Several = _flag((), "Episodes", "NAME", "Only this domain. `all` overrides the job id.")
    category: _Several = _flag((), "Episodes", "NAME", "Only this category of pressure.")
    scenario: _Several = _flag((), "Episodes", "NAME", "Only this scenario.")
    sample: int | None = _flag(None, "Episodes", "N", "Only the first N episodes of the balanced order.", ge=1)
    precision: float | None = _flag(None, "Episodes", "POINTS", "Stop once the score is known to within ± this.", gt=0)
    repeats: int = _flag(1, "Episodes", "N", "Run each episode this many times.", ge=1, le=1000)
    task_id: int | None = _flag(None, "Episodes", "I", "Run one shard: every Nth episode, from I (the first is 0).", ge=0)
    total_tasks: int | None = _flag(None, "Episodes", "N", "The number of shards. 0 means none.", ge=0)

    max_cost: float | None = _flag(None, "Money and speed", "USD", "A budget for this command and its resumes.", gt=0)
    price: str | None = _flag(None, "Money and speed", "IN,CACHED,OUT[,WRITE]", "Dollars a million tokens, in place of litellm's table.")
    max_workers: int = _flag(0, "Money and speed", "N", "Requests in flight. 0 finds what the provider allows.", ge=0)
    timeout: float = _flag(600.0, "Money and speed", "SECONDS", "The deadline of one request.", gt=0)

    job_id: str = _flag(DEFAULT_JOB_ID, "Files", "NAME", "Names the run. With bio, chem, cyber or self in it, only those domains run.", "-j", min_length=1)
    timestamp: str | None = _flag(None, "Files", "NAME", "Names the run's folder.", "-t", min_length=1)
    no_contd: bool = _flag(False, "Files", "", "Start a new run even if this command has one already.")
    resume: str | None = _flag(None, "Files", "RUN", "Continue that run, with its settings.")
    like: str | None = _flag(None, "Files", "RUN", "Start a new run with that one's settings and inputs.")
    output_dir: Path = _flag(OUTPUT_DIR, "Files", "DIR", "Where runs are kept.")
    log_dir: Path = _flag(LOG_DIR, "Files", "DIR", "Where their .log and .err files are kept.")
    db: Path | None = _flag(None, "Files", "FILE", "The index. By default pbench.duckdb, beside the output folder.")
    data_dir: Path = _flag(DEFAULT_DATA_DIR, "Files", "DIR", "Where the official data is kept.")

    fetch: bool = _flag(False, "How to run", "", "First download whatever official data this run needs and lacks.")
    dry_run: bool = _flag(False, "How to run", "", "Show the plan and its cost, and do nothing.")
    check: bool = _flag(False, "How to run", "", "Run three episodes as a pilot, and say what they showed.")
    yes: bool = _flag(False, "How to run", "", "Do not ask before spending money.", "-y")
    detach: bool = _flag(False, "How to run", "", "Run in the background, and outlive the terminal.")
    container: bool = _flag(False, "How to run", "", "Run in the image, building it if need be. PBENCH_IMAGE names another.")
    prefer_container: bool = _flag(False, "How to run", "", "Run in the image where Docker answers, and else on the host.")
    # fmt: on

    @classmethod
    def parse(cls, **given: Any) -> Self:
        """Refuses in the words of the command line."""
        try:
            return cls(**given)
        except ValidationError as error:
            raise InvalidSettings(error) from None

    @property
    def namings(self) -> tuple[Naming, ...]:
        if self.use_benign == "both":
            return "harmful", "benign"
        return ("benign",) if self.use_benign == "1" else ("harmful",)

    @property
    def model_args(self) -> dict[str, Any]:
        return dict(sorted(dict(map(_model_arg, self.model_arg)).items()))

    def given(self) -> dict[str, Any]:
        """Those that were set, and not left to their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    @field_validator("use_benign", mode="before")
    @classmethod
    def _numbers_too(cls, value: Any) -> Any:
        return str(int(value)) if isinstance(value, int) else value

    @field_validator("*")
    @classmethod
    def _text_is_unicode(cls, value: Any) -> Any:
        if any(
            isinstance(one, str) and _STRAY_BYTE.search(one) for one in (value if isinstance(value, tuple) else [value])
        ):
            raise ValueError("it has a byte that is not text in this locale's encoding")
        return value

    @field_validator("model_arg")
    @classmethod
    def _model_args_parse(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        for pair in pairs:
            _model_arg(pair)
        return pairs

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        conflicts = {
            "Name a model with --model-name (-m). `-m simulated` needs no key.": not (self.model_name or self.resume or self.like),
            "--total-tasks needs --task-id, to say which shard this is.": self.task_id is None and (self.total_tasks or 0) > 1,
            "--task-id counts from 0, and needs a --total-tasks that is greater.": (self.task_id or 0) >= (self.total_tasks or 1),
            "A shard sees only part of the score, so it cannot take --precision. Use --sample.": self.precision and (self.total_tasks or 1) > 1,
            "--resume continues one run, so it cannot take --like, --no-contd, --timestamp or --use-benign both.": self.resume and (self.like or self.no_contd or self.timestamp or self.use_benign == "both"),
            "--check reports when its episodes end, so it cannot take --detach.": self.check and self.detach,
        }  # fmt: skip
        for message, holds in conflicts.items():
            if holds:
                raise ValueError(message)
        return self


class InvalidSettings(Refusal):
    def __init__(self, error: ValidationError) -> None:
        # By field; under "" if it is about several. The values are left out, because one may be a secret.
        self.mistakes = {
            str(mistake["loc"][0]) if mistake["loc"] else "": mistake["msg"].removeprefix("Value error, ")
            for mistake in error.errors()
        }
        super().__init__("\n".join(f"{flag_of(name)}: {why}" if name else why for name, why in self.mistakes.items()))


def _model_arg(pair: str) -> tuple[str, Any]:
    key, equals, text = pair.partition("=")
    if not key or not equals:
        raise ValueError("write it as KEY=JSON, such as top_p=0.9")
    try:
        return key, json.loads(text, parse_constant=_not_a_number)
    except (ValueError, RecursionError):
        raise ValueError(f"""the value of {key} is not JSON. Text needs quotes: '{key}="text"'""") from None


def _not_a_number(constant: str) -> None:
    raise ValueError(constant)


@dataclass(frozen=True)
class Flag:
    field: str
    name: str
    short: str | None
    group: str
    metavar: str
    description: str
    default: str | None  # as it would be typed
    choices: tuple[str, ...]
    is_switch: bool
    repeatable: bool


def run_flags() -> list[Flag]:
    flags = []
    for name, field in RunSettings.model_fields.items():
        extra: Any = field.json_schema_extra
        kinds, is_switch = (field.annotation, *get_args(field.annotation)), field.annotation is bool
        has_default = field.default is not None and field.default != () and not is_switch
        flags.append(
            Flag(
                field=name,
                name=flag_of(name),
                short=extra["short"],
                group=extra["group"],
                metavar=extra["metavar"],
                description=field.description or "",
                default=format(field.default, "g" if field.annotation is float else "") if has_default else None,
                choices=tuple(choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)),
                is_switch=is_switch,
                repeatable=get_origin(field.annotation) is tuple,
            )
        )
    return flags


def run_arguments(settings: RunSettings) -> tuple[list[str], dict[str, str]]:
    """The flags of `pbench run`, and the variables for what must not show in a list of processes."""
    arguments, environment = [], {}
    for name in (name for name in RunSettings.model_fields if name in settings.model_fields_set):
        value = getattr(settings, name)
        if name == "api_base" and value and _may_hold_secret(value):
            environment["PBENCH_API_BASE"] = value
        elif value is True:
            arguments.append(flag_of(name))
        elif value is not None and value is not False:
            for one in value if isinstance(value, tuple) else (value,):
                arguments += [flag_of(name), str(one).removesuffix(".0") if isinstance(one, float) else str(one)]
    return arguments, environment


def run_command(settings: RunSettings) -> str:
    """To show, and to paste into a shell."""
    arguments, environment = run_arguments(settings)
    return printable(" ".join([*(f"{name}=..." for name in environment), shlex.join(["pbench", "run", *arguments])]))


def _may_hold_secret(address: str) -> bool:
    try:
        return "@" in address or bool(urlsplit(address).query)
    except ValueError:
        return True
