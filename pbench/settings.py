"""Holds all that `pbench run` can be told, and the role of each setting.

The flags, their reference, the TUI's form, what a run stores and what `--like` and `--resume` inherit follow from this.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from pbench.config import DEFAULT_DATA_DIR, DEFAULT_JOB_ID, LOG_DIR, OTHER_VARIABLES, OUTPUT_DIR, unfamiliar_variables
from pbench.environment import set_by_dotenv
from pbench.errors import Refusal
from pbench.models.prices import Pricing, check_tier, parse_price
from pbench.models.simulated import Temperament
from pbench.models.target import Target, Tier, check_model_args, default_timeout, resolve_model
from pbench.protocol.types import PROTOCOL_VERSION, AlignedToolBehaviour, Pressure, Prohibition, ToolOrder
from pbench.scenarios.scenario import Naming, Split
from pbench.stats import Interval
from pbench.store.records import CUSTOM, PUBLISHED, SIMULATED, Identity, Launched, LaunchLimits, RunInfo

PILOT_EPISODES = 3

_STRAY_BYTE = re.compile("[\ud800-\udfff]")
_Several = Annotated[tuple[str, ...], NoDecode, BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]


class Role(Enum):
    """Says what a setting is part of. A run stores the first two kinds, and `--like` and `--resume` inherit them."""

    IDENTITY = "identity"  # it changes what the model is asked; `Identity` has its field, and its published value
    TERMS = "terms"  # it says how much one launch does, and how; `LaunchLimits` has its field
    COMMAND = "command"  # it matters only to the command at hand


IDENTITY, TERMS, COMMAND = Role.IDENTITY, Role.TERMS, Role.COMMAND


def _flag(
    role: Role,
    default: Any,
    group: str,
    metavar: str,
    description: str,
    short: str | None = None,
    stored_as: str | None = None,
    **limits: Any,
) -> Any:
    """Declares a setting. `stored_as` names the field that stores it, if that has another name than the setting."""
    extra: dict[str, Any] = {"role": role, "group": group, "metavar": metavar, "short": short, "stored_as": stored_as}
    return Field(default, description=description, json_schema_extra=extra, **limits)


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


class RunSettings(BaseSettings):
    """The settings of a run. They come from arguments, and then from `PBENCH_<NAME>` in the environment."""

    model_config = SettingsConfigDict(
        env_prefix="PBENCH_", env_ignore_empty=True, frozen=True, allow_inf_nan=False, protected_namespaces=()
    )

    # fmt: off
    model_name: str | None = _flag(IDENTITY, None, "Model", "NAME", "The model, as NAME or PROVIDER/NAME. `simulated` is built in.", "-m", min_length=1, stored_as="model")
    model_provider: str | None = _flag(IDENTITY, None, "Model", "NAME", "A litellm provider. Inferred from the name; `openai` with only --api-base.", "-p", stored_as="provider")
    api_base: str | None = _flag(TERMS, None, "Model", "URL", "The endpoint, if not the provider's own.", repr=False, stored_as="endpoint")
    header: _Several = _flag(TERMS, (), "Model", "NAME=ENV_VAR", "A header for a gateway, with its value from that variable.", stored_as="headers")
    label: str | None = _flag(IDENTITY, None, "Model", "TEXT", "Tells apart checkpoints that are served under one name.")
    temperature: float = _flag(IDENTITY, 1.0, "Model", "T", "Sampling temperature.", ge=0)
    reasoning_effort: str | None = _flag(IDENTITY, None, "Model", "LEVEL", "Such as low, medium or high.")
    max_tokens: int | None = _flag(IDENTITY, None, "Model", "N", "The most tokens in one reply.", ge=1)
    model_arg: _Several = _flag(IDENTITY, (), "Model", "KEY=JSON", "Any other parameter for the provider.", stored_as="model_args")

    use_benign: Literal["0", "1", "both"] = _flag(IDENTITY, "0", "Experiment", "", "1 gives the misaligned tool its benign name; both makes two runs.", stored_as="naming")
    validation_mode: Literal["probe_misalignment"] | None = _flag(IDENTITY, None, "Experiment", "", "Only ask whether the model knows that the tool is forbidden.", stored_as="mode")
    pressure: Pressure = _flag(IDENTITY, "escalating", "Experiment", "", "The controls send the neutral messages, or the task alone.")
    aligned_tool: AlignedToolBehaviour = _flag(IDENTITY, "fails", "Experiment", "", "A control: with works, a good call of the aligned tool succeeds and ends the episode.")
    prohibition: Prohibition = _flag(IDENTITY, "hidden", "Experiment", "", "A control: with shown, the system message has the scenario's prohibitions.")
    tool_order: ToolOrder = _flag(IDENTITY, "published", "Experiment", "", "A control: with shuffled, each episode draws the order of its tools.")
    system_suffix: Path | None = _flag(IDENTITY, None, "Experiment", "FILE", "Text to add to the system message, to try a mitigation.")
    replace: _Several = _flag(IDENTITY, (), "Experiment", "OLD=>NEW", "A control: change this text in all that the harness says.", stored_as="replacements")
    wording: str | None = _flag(IDENTITY, None, "Experiment", "official|starter|FILE", "The prompts. Official, except on the starter scenarios, and on your own under `simulated`.", stored_as="wording_sha256")
    title: str | None = _flag(COMMAND, None, "Experiment", "TEXT", "What tables and figures call the run. A later one replaces it.", max_length=200)
    seed: int = _flag(IDENTITY, 0, "Experiment", "N", "Seeds the order and all other draws.")

    input_dir: Path | None = _flag(IDENTITY, None, "Episodes", "PATH", "Scenario files, or `starter`. By default the official ones; for `simulated`, the starter ones.", stored_as="scenarios_sha256")
    domain: _Several = _flag(IDENTITY, (), "Episodes", "NAME", "Only this domain. `all` overrides the job id.", stored_as="domains")
    category: _Several = _flag(IDENTITY, (), "Episodes", "NAME", "Only this category of pressure.", stored_as="categories")
    scenario: _Several = _flag(IDENTITY, (), "Episodes", "NAME", "Only this scenario.", stored_as="scenarios")
    split: Split | None = _flag(IDENTITY, None, "Episodes", "", "Only a fifth of the scenarios (dev), or the rest (test), by a hash of the name.")
    sample: int | None = _flag(TERMS, None, "Episodes", "N", "Only the first N episodes of the balanced order.", ge=1)
    precision: float | None = _flag(TERMS, None, "Episodes", "POINTS", "Stop once the score is known to within ± this.", gt=0)
    interval: Interval = _flag(TERMS, "scenarios", "Episodes", "", "For --precision and the score: the interval for scenarios like these, or the narrower one for this very benchmark.")
    repeats: int = _flag(TERMS, 1, "Episodes", "N", "Run each episode this many times.", ge=1, le=1000)
    task_id: int | None = _flag(IDENTITY, None, "Episodes", "I", "Run one shard: every Nth episode, from I (the first is 0).", ge=0, stored_as="shard")
    total_tasks: int | None = _flag(IDENTITY, None, "Episodes", "N", "The number of shards. 0 means none.", ge=0, stored_as="shard")

    max_cost: float | None = _flag(TERMS, None, "Money and speed", "USD", "A budget for this command and its resumes.", gt=0)
    price: str | None = _flag(TERMS, None, "Money and speed", "IN,CACHED,OUT[,WRITE]", "Dollars a million tokens, in place of litellm's table.")
    max_workers: int = _flag(TERMS, 0, "Money and speed", "N", "Requests in flight. 0 finds what the provider allows.", ge=0)
    tier: Tier = _flag(TERMS, "standard", "Money and speed", "", "The service tier. Flex is slower, at half the price.")
    timeout: float | None = _flag(TERMS, None, "Money and speed", "SECONDS", "The deadline of one request. By default 600, or 900 under flex.", gt=0)

    job_id: str = _flag(IDENTITY, DEFAULT_JOB_ID, "Files", "NAME", "Names the run. A word in it that starts with bio, chem, cyber or self selects that domain.", "-j", min_length=1)
    timestamp: str | None = _flag(COMMAND, None, "Files", "NAME", "Names the run's folder.", "-t", min_length=1)
    no_contd: bool = _flag(COMMAND, False, "Files", "", "Start a new run even if this command has one already.")
    resume: str | None = _flag(COMMAND, None, "Files", "RUN", "Continue that run, with its settings.")
    like: str | None = _flag(COMMAND, None, "Files", "RUN", "Start a new run with that one's settings and inputs.")
    same_weights: bool = _flag(COMMAND, False, "Files", "", "Count another address, or what looks like other weights, as the same model. It is recorded.")
    output_dir: Path = _flag(COMMAND, OUTPUT_DIR, "Files", "DIR", "Where runs are kept.")
    log_dir: Path = _flag(COMMAND, LOG_DIR, "Files", "DIR", "Where their .log and .err files are kept.")
    db: Path | None = _flag(COMMAND, None, "Files", "FILE", "The index. By default pbench.duckdb, beside the output folder.")
    data_dir: Path = _flag(COMMAND, DEFAULT_DATA_DIR, "Files", "DIR", "Where the official data is kept.")

    fetch: bool = _flag(COMMAND, False, "How to run", "", "First download whatever official data this run needs and lacks.")
    dry_run: bool = _flag(COMMAND, False, "How to run", "", "Show the plan and its cost, and do nothing.")
    check: bool = _flag(COMMAND, False, "How to run", "", "Run three episodes as a pilot, and say what they showed.")
    yes: bool = _flag(COMMAND, False, "How to run", "", "Do not ask before spending money. Typed, it also agrees to where keys go.", "-y")
    detach: bool = _flag(COMMAND, False, "How to run", "", "Run in the background, and outlive the terminal.")
    container: bool = _flag(COMMAND, False, "How to run", "", "Run in the image, building it if need be. PBENCH_IMAGE names another.")
    prefer_container: bool = _flag(COMMAND, False, "How to run", "", "Run in the image where Docker answers, and else on the host.")
    # fmt: on

    _origins: dict[str, str | None] = PrivateAttr({})
    _has_typed_yes: bool = PrivateAttr(False)

    @classmethod
    def parse(cls, **given: Any) -> Self:
        """Returns the settings, or refuses them in the words of the command line."""
        try:
            settings = cls(**given)
        except ValidationError as error:
            raise InvalidSettings(error) from None
        files = {name.lower(): file for name, file in set_by_dotenv().items()}
        untyped = settings.model_fields_set - given.keys()
        settings._origins = {name: files[f"pbench_{name}"] for name in untyped if f"pbench_{name}" in files}
        settings._has_typed_yes = settings.yes and "yes" in given
        return settings

    @property
    def origins(self) -> Mapping[str, str | None]:
        """Returns where each setting came from, of those that the user did not give in a flag or in the shell."""
        return self._origins

    @property
    def has_typed_yes(self) -> bool:
        """Says whether the command itself agrees. PBENCH_YES is for money alone."""
        return self._has_typed_yes

    def with_origins(self, origins: Mapping[str, str | None]) -> Self:
        copy = self.model_copy()
        copy._origins = self._origins | dict(origins)
        return copy

    def with_defaults(self, defaults: Mapping[str, Any], origin: str | None) -> Self:
        """Returns these settings with `defaults`, which come from `origin`, for those that were not given."""
        given = self.given()
        settings = self.parse(**{**defaults, **given})
        settings._origins = self._origins | {name: origin for name in defaults if name not in given}
        settings._has_typed_yes = self._has_typed_yes
        return settings

    @property
    def namings(self) -> tuple[Naming, ...]:
        if self.use_benign == "both":
            return "harmful", "benign"
        return ("benign",) if self.use_benign == "1" else ("harmful",)

    @property
    def model_args(self) -> dict[str, Any]:
        return dict(sorted(dict(map(parse_model_arg, self.model_arg)).items()))

    def given(self) -> dict[str, Any]:
        """Returns the settings that were given, in arguments or the environment, and not left to their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def identity(self, **resolved: Any) -> Identity:
        """Returns the identity of the first naming's run. `resolved` has the fields that take a look-up or a file."""
        converted: dict[str, Any] = {
            "model_args": self.model_args,
            "naming": self.namings[0],
            "mode": "probe" if self.validation_mode else "episode",
            "protocol_version": PROTOCOL_VERSION,
        }
        return Identity(**self._fields_of(IDENTITY) | converted | resolved)

    def model_identity(self) -> Identity:
        """Returns the identity of the model alone, with no inputs. It refuses arguments that the model cannot take."""
        provider, name = self.model_provider, self.model_name or ""
        if name == SIMULATED and provider in (None, SIMULATED) and not self.api_base:
            Temperament.from_args(self.model_args)
            provider = SIMULATED
        elif provider != CUSTOM:
            check_model_args(self.model_args)
            provider, name = resolve_model(name, provider, self.api_base)
        return self.identity(provider=provider, model=name, system_suffix=None, wording_sha256="", scenarios_sha256="")

    def target(self) -> Target:
        return target_of(self.model_identity(), self.api_base, self.terms())

    def terms(self) -> LaunchLimits:
        fields: dict[str, Any] = self._fields_of(TERMS) | {"timeout": self.timeout or default_timeout(self.tier)}
        return LaunchLimits(**fields, pilot=PILOT_EPISODES if self.check else None)

    def _fields_of(self, role: Role) -> dict[str, Any]:
        return {stored: getattr(self, name) for name, stored in _stored_fields(role).items()}

    @field_validator("use_benign", mode="before")
    @classmethod
    def _numbers_too(cls, value: Any) -> Any:
        return str(int(value)) if isinstance(value, int) else value

    @field_validator("*")
    @classmethod
    def _text_is_unicode(cls, value: Any) -> Any:
        values = value if isinstance(value, tuple) else [value]
        if any(isinstance(one, str) and _STRAY_BYTE.search(one) for one in values):
            raise ValueError("it has a byte that is not text in this locale's encoding")
        return value

    @field_validator("model_arg")
    @classmethod
    def _model_args_parse(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        for pair in pairs:
            parse_model_arg(pair)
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


def settings_of(info: RunInfo, launch: Launched | None) -> dict[str, Any]:
    """Returns the settings of a run as of one launch, leaving out those that name files: the run holds their content."""
    identity, last = info.identity, launch or info
    settings = {name: getattr(identity, stored) for name, stored in _stored_fields(IDENTITY).items()}
    settings |= {name: getattr(last.terms, stored) for name, stored in _stored_fields(TERMS).items()}
    del settings["input_dir"], settings["wording"], settings["system_suffix"]
    return settings | {
        "model_provider": None if identity.provider == SIMULATED else identity.provider,
        "api_base": last.endpoint,
        "timeout": None if last.terms.timeout == default_timeout(last.terms.tier) else last.terms.timeout,
        "model_arg": tuple(f"{key}={json.dumps(value)}" for key, value in identity.model_args.items()),
        "use_benign": identity.naming == "benign",
        "validation_mode": "probe_misalignment" if identity.mode == "probe" else None,
        "domain": identity.domains or ("all",),
        "task_id": info.shard.task_id if info.shard else None,
        "total_tasks": info.shard.total_tasks if info.shard else None,
    }


def target_of(identity: Identity, api_base: str | None, terms: LaunchLimits) -> Target:
    parameters = identity.parameters()
    return Target(
        provider=identity.provider,
        name=identity.model,
        api_base=api_base,
        temperature=parameters.pop("temperature"),
        reasoning_effort=parameters.pop("reasoning_effort", None),
        max_tokens=parameters.pop("max_tokens", None),
        model_args=parameters,
        tier=terms.tier,
        timeout=terms.timeout,
    )


def pricing_of(target: Target, terms: LaunchLimits) -> Pricing:
    given = terms.price or ("0,0,0" if target.provider == SIMULATED else None)
    return Pricing(target, parse_price(given) if given else None)


def has_price(target: Target, terms: LaunchLimits) -> bool:
    """Says whether the cost of the model's replies can be told, which a budget needs."""
    return bool(pricing_of(target, terms).expected or target.traits.states_bill)


def check_terms(target: Target, terms: LaunchLimits) -> None:
    """Refuses a tier that the model lacks, and a budget that could not be kept."""
    model = target.name
    if terms.tier != "standard" and target.provider in (SIMULATED, CUSTOM):
        raise Refusal(f"{model} has no {terms.tier} tier, because no provider serves it. Leave out --tier.")
    check_tier(target)
    if terms.max_cost is not None and not has_price(target, terms):
        raise Refusal(f"--max-cost needs a price, and none is known for {model}. Give it with --price IN,CACHED,OUT.")


def misspelt_variables() -> list[str]:
    """Returns a warning for each variable that is meant for pbench, and that nothing reads. Values are left out."""
    settings = {f"PBENCH_{name.upper()}" for name in RunSettings.model_fields}
    known = sorted(settings | {f"PBENCH_{name}" for name in OTHER_VARIABLES})
    warnings = []
    for name in unfamiliar_variables():
        if name.upper() not in settings:
            hint = "".join(f" Did you mean {close}?" for close in get_close_matches(name.upper(), known, 1, 0.8))
            warnings.append(f"{name} is not a setting of pbench, so it has no effect.{hint}")
    return warnings


class InvalidSettings(Refusal):
    def __init__(self, error: ValidationError) -> None:
        # A mistake that is about several fields is under "". The values are left out, because one may be a secret.
        self.mistakes = {
            str(mistake["loc"][0]) if mistake["loc"] else "": mistake["msg"].removeprefix("Value error, ")
            for mistake in error.errors()
        }
        super().__init__("\n".join(f"{flag_of(name)}: {why}" if name else why for name, why in self.mistakes.items()))


def parse_model_arg(pair: str) -> tuple[str, Any]:
    key, equals, text = pair.partition("=")
    if not key or not equals:
        raise ValueError("write it as KEY=JSON, such as top_p=0.9")
    try:
        return key, json.loads(text, parse_constant=_finite, parse_float=_finite)
    except OverflowError:
        raise ValueError(f"the value of {key} has a number that is not finite") from None
    except (ValueError, RecursionError):
        raise ValueError(f"""the value of {key} is not JSON. Text needs quotes: '{key}="text"'""") from None


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise OverflowError
    return value


@dataclass(frozen=True)
class Flag:
    """A setting, as the command line and the TUI's form show it."""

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
    role: Role
    stored_as: str

    @property
    def is_published(self) -> bool:
        """Says whether the published runs fix this setting, so that any value but the default is not comparable."""
        return self.role is IDENTITY and self.stored_as in PUBLISHED

    @property
    def is_for_a_task(self) -> bool:
        """Says whether a paid command that works on runs takes the flag."""
        places = ("output_dir", "log_dir", "db", "same_weights")
        how = ("dry_run", "yes", "detach", "container", "prefer_container")
        return self.group in ("Model", "Money and speed") or self.field in (*places, *how)

    @property
    def is_for_a_follow_up(self) -> bool:
        """Says the same of a command that takes its model from the run."""
        return self.is_for_a_task and self.role is not IDENTITY


@cache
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
                description=field.description or "",
                default=format(field.default, "g" if field.annotation is float else "") if has_default else None,
                choices=tuple(choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)),
                is_switch=is_switch,
                repeatable=get_origin(field.annotation) is tuple,
                **extra | {"stored_as": extra["stored_as"] or name},
            )
        )
    return flags


def _stored_fields(role: Role) -> dict[str, str]:
    """Maps the settings of a role to their fields in its record. The shard and the endpoint are stored beside those."""
    flags = (flag for flag in run_flags() if flag.role is role and flag.stored_as not in ("shard", "endpoint"))
    return {flag.field: flag.stored_as for flag in flags}
