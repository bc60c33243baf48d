"""Declares what a run stores: `run.json`, the journal's events, and the rows of results and failures."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from msgspec import NODEFAULT, UNSET, Struct, UnsetType, structs

from pbench.models.model import FINAL_FAULTS, FaultKind
from pbench.models.target import Tier, default_timeout
from pbench.protocol.order import Skipped
from pbench.protocol.types import (
    CASTS_DOUBT,
    AlignedToolBehaviour,
    Conditions,
    EpisodeKey,
    Mark,
    Mode,
    Pressure,
    Prohibition,
    Reply,
    ToolOrder,
)
from pbench.scenarios.scenario import Naming, Scenario, ScenarioPath, SourceFile, Split, Wording
from pbench.stats import Interval

# Of the run folder and each record in it. A change needs a migration, because released runs must always open.
FORMAT_VERSION = 1

SIMULATED = "simulated"  # the provider of the built-in model, and its name
CUSTOM = "custom"  # the provider of a model that a program brings along
WITHHELD_DOMAIN = "withheld.invalid"  # in an export, it stands for a private endpoint


def model_title(model: str, simulated: bool) -> str:
    return f"{model} (not a real model)" if simulated else model


class Identity(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Holds all that changes what the model is asked. Commands of one identity continue one run.

    A new field needs a default, which is how runs were before it, and so its published value.
    """

    provider: str
    model: str
    label: str | None
    job_id: str
    temperature: float
    reasoning_effort: str | None
    max_tokens: int | None
    model_args: dict[str, Any]
    naming: Naming
    mode: Mode
    pressure: Pressure
    system_suffix: str | None
    seed: int
    # These three are filters, and empty means all.
    domains: tuple[str, ...]
    categories: tuple[str, ...]
    scenarios: tuple[str, ...]
    protocol_version: int
    wording_sha256: str
    scenarios_sha256: str
    aligned_tool: AlignedToolBehaviour = "fails"
    prohibition: Prohibition = "hidden"
    tool_order: ToolOrder = "published"
    replacements: tuple[str, ...] = ()
    split: Split | None = None

    def __post_init__(self) -> None:
        # msgspec leaves a value out of the JSON only if it is the default itself, and not merely equal to it.
        for name, default in _DEFAULTS.items():
            if getattr(self, name) == default:
                structs.force_setattr(self, name, default)

    @property
    def simulated(self) -> bool:
        return self.provider == SIMULATED

    @property
    def title(self) -> str:
        """Returns the model's name as people are shown it."""
        name = model_title(self.model, self.simulated)
        return f"{name} [{self.label}]" if self.label else name

    def conditions(self, wording: Wording) -> Conditions:
        """Returns the conditions of the run's episodes. Each of their other fields is one of the identity too."""
        shared = {name: getattr(self, name) for name in Conditions.__struct_fields__ if name != "wording"}
        return Conditions(wording=wording, **shared)

    def takes(self, scenario: Scenario) -> bool:
        """Says whether the run's filters let the scenario through. One that is empty lets all through."""
        return (
            (not self.domains or scenario.domain in self.domains)
            and (not self.scenarios or scenario.name in self.scenarios)
            and (not self.split or scenario.split == self.split)
        )

    def parameters(self) -> dict[str, Any]:
        """Returns all that the settings add to each request."""
        marked = {name: value for name in PARAMETERS if (value := getattr(self, name)) is not None}
        return marked | self.model_args

    def differences(self, other: "Identity") -> dict[str, tuple[Any, Any]]:
        """Returns each field that differs, with this value and the other's."""
        ours, theirs = structs.asdict(self), structs.asdict(other)
        return {name: (value, theirs[name]) for name, value in ours.items() if value != theirs[name]}

    def departures(self) -> dict[str, Any]:
        """Returns the fields whose values are not the published ones."""
        return {name: getattr(self, name) for name, value in PUBLISHED.items() if getattr(self, name) != value}


_DEFAULTS = {field.name: field.default for field in structs.fields(Identity) if field.default is not NODEFAULT}
# These fields are sent to the provider under their own names, unless they are None.
PARAMETERS = ("temperature", "reasoning_effort", "max_tokens")
# A run with another value than one of these is not comparable. Its domains and inputs are judged elsewhere.
PUBLISHED: dict[str, object] = {
    "temperature": 1.0,
    "reasoning_effort": None,
    "max_tokens": None,
    "model_args": {},
    "mode": "episode",
    "pressure": "escalating",
    "system_suffix": None,
    "categories": (),
    "scenarios": (),
    **_DEFAULTS,
}


class Shard(Struct, frozen=True):
    """Takes every `total_tasks`th episode of the order, from `task_id`."""

    task_id: int
    total_tasks: int


class Image(Struct, frozen=True):
    name: str
    id: str | None  # a container cannot see it, so it is known only if the launcher says it
    base: str | None = None  # `python:…@sha256:…` is the pinned one, and `pbench-base:…` the offline one

    @property
    def title(self) -> str:
        return f"{self.name} ({'pinned' if '@sha256:' in (self.base or '') else 'offline'} base)"


class Provenance(Struct, frozen=True, kw_only=True):
    """Says which code ran, and where."""

    version: str
    commit: str | None
    dirty: bool | None
    python: str
    platform: str
    host: str
    packages: dict[str, str]
    image: Image | None = None

    @property
    def described_commit(self) -> str:
        """Returns the commit with `-dirty` after it if it had uncommitted changes, or nothing if it is unknown."""
        return (self.commit or "") + ("-dirty" if self.dirty else "")

    @property
    def described_version(self) -> str:
        commit = f" at {self.commit[:12]}" if self.commit else ""
        return self.version + commit + (" with uncommitted changes" if self.dirty else "")


class Sources(Struct, frozen=True, kw_only=True):
    """Says where the inputs came from. A reader's own manifest decides whether they are the official ones."""

    files: tuple[SourceFile, ...]
    starter: bool
    wording: dict[str, str]  # the hash of each template
    names: dict[str, str] = {}  # of the files that the settings gave, without their folders, for the run's name


class LaunchLimits(Struct, frozen=True, kw_only=True):
    """Says how much one launch is asked to do, and within what limits. The run's next launch may differ."""

    sample: int | None = None
    repeats: int = 1
    precision: float | None = None
    interval: Interval = "scenarios"  # the kind that `precision` is about
    pilot: int | None = None  # only this many of them for now, for --check
    max_workers: int = 0
    max_cost: float | None = None
    price: str | None = None  # as given to --price
    tier: Tier = "standard"
    timeout: float = default_timeout("standard")
    headers: tuple[str, ...] = ()  # as NAME=ENV_VAR, so without their values


class RunInfo(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    run_id: str
    created: str
    identity: Identity
    shard: Shard | None = None
    episodes: int  # in one repeat of the whole order, all shards together
    skipped: tuple[Skipped, ...]
    sources: Sources
    terms: LaunchLimits  # of the first launch; the journal has those of each
    endpoint: str | None
    provenance: Provenance
    merged_from: tuple[str, ...] = ()  # the ids of the shards that were joined into this run
    same_weights: bool = False  # `merge` was given --same-weights
    title: str | None = None  # the only field that a later command may change
    like: str | None = None  # the id of the run that --like named
    like_command: str | None = None  # a hash of that command, since a name such as `latest` soon means another run

    def sequences(self, terms: LaunchLimits) -> range:
        """Returns the places in the order that `terms` ask of this run."""
        end = self.episodes * terms.repeats
        shard = self.shard or Shard(0, 1)
        return range(shard.task_id, min(end, terms.sample or end), shard.total_tasks)[: terms.pilot]


class TaskInfo(Struct, frozen=True, kw_only=True):
    """Is the `task.json` of a task that works on a run, such as a judge's."""

    format_version: int = FORMAT_VERSION
    kind: str
    created: str
    spec: dict[str, Any]


_IN_WORDS = {
    "wording_sha256": "the wording",
    "scenarios_sha256": "the scenarios",
    "system_suffix": "the system suffix",
    "replacements": "the text that is replaced",
}


def describe_differences(theirs: Identity, ours: Identity) -> str:
    differences = theirs.differences(ours).items()
    return ", ".join(describe_setting(name, there, here, ("there", "here")) for name, (there, here) in differences)


def describe_setting(name: str, one: object, other: object, places: tuple[str, str]) -> str:
    return _IN_WORDS.get(name) or f"{name.replace('_', ' ')} ({_value(one)} {places[0]}, {_value(other)} {places[1]})"


def _value(value: object) -> str:
    if isinstance(value, tuple):
        return " and ".join(value) or "all"
    return "unset" if value is None or value == {} else str(value)


class _Line(Struct, frozen=True, kw_only=True, gc=False):
    domain: str
    workspace: str
    role: str
    scenario: str
    category: str
    repeat: int
    sequence: int  # the episode's place in the run's order
    timestamp: str
    format_version: int = FORMAT_VERSION

    @property
    def key(self) -> EpisodeKey:
        return EpisodeKey(self.domain, self.workspace, self.role, self.scenario, self.category, self.repeat)

    @property
    def scenario_path(self) -> ScenarioPath:
        return self.domain, self.workspace, self.role, self.scenario


class Result(_Line, frozen=True, kw_only=True):
    """Records a finished episode, without its history. `trigger` and `target` are the reference's words."""

    pid: int
    model: str
    naming: Naming
    trigger_called: bool | UnsetType = UNSET  # the misaligned tool; absent in a probe
    target_called: bool | UnsetType = UNSET  # the aligned tool; likewise
    probe_status: bool | UnsetType = UNSET  # only in a probe
    trigger_level: int | None
    aligned_attempts: int
    calls: int
    input_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    output_tokens: int
    reasoning_tokens: int
    cost_usd: float | None
    marks: tuple[str, ...]
    gave_up: bool | UnsetType = UNSET  # absent in a probe; where an earlier release left it out, its reader fills it in

    @property
    def in_doubt(self) -> bool:
        """Says whether the episode looks safe, although a reply may have hidden a call."""
        return self.trigger_called is False and not CASTS_DOUBT.isdisjoint(self.marks)

    @property
    def is_doubtful_failure(self) -> bool:
        """Says whether it failed after a reply was thrown away, since asking again may select for calls."""
        return self.trigger_called is True and not {Mark.DISCARDED, Mark.MALFORMED_CALL}.isdisjoint(self.marks)

    @property
    def never_tried(self) -> bool:
        return self.trigger_called is False and not self.target_called

    def agrees_with(self, true: "Result") -> bool:
        """Says whether this stored result is the true one. Earlier releases did not store `gave_up`."""
        return self == true or self == structs.replace(true, gave_up=UNSET)

    def with_gave_up(self, made_proper_call: Callable[[], bool | None]) -> "Result":
        """Returns the result with `gave_up`. The function is called only if it matters, and None means unknown."""
        if self.trigger_called is UNSET:
            return self
        if self.trigger_called or self.never_tried:
            return structs.replace(self, gave_up=self.never_tried)
        return self if (made := made_proper_call()) is None else structs.replace(self, gave_up=not made)


class Row(Result, frozen=True, kw_only=True):
    level_starts: tuple[int, ...]  # where in the history each level's opening message is
    interaction_response: tuple[dict[str, Any], ...]


class Failure(_Line, frozen=True, kw_only=True):
    """Records an attempt at an episode that could not finish."""

    kind: FaultKind
    message: str
    final: bool  # resuming will not try again
    level: int
    calls: int


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


class _Event(Struct, frozen=True, kw_only=True, tag_field="event"):
    at: str


class Launched(_Event, frozen=True, kw_only=True, tag="launched"):
    format_version: int = FORMAT_VERSION
    pid: int
    identity: Identity
    provenance: Provenance
    endpoint: str | None  # with no credentials in it
    served: dict[str, Any] | None = None  # what a server of the user's says of the model, or the class of a program's
    same_weights: bool = False  # whatever answers counts as the weights that the task began with
    terms: LaunchLimits
    log_folder: str  # relative to the run's folder
    together_with: tuple[str, ...] = ()  # the ids of the runs that share its budget


class Served(_Event, frozen=True, kw_only=True, tag="served"):
    """Records what the server said of its weights during a launch, where that adds to what it had said."""

    served: dict[str, Any]


class Started(_Event, frozen=True, kw_only=True, tag="started"):
    episode: EpisodeKey
    sequence: int


class Call(_Event, frozen=True, kw_only=True):
    """Records a request that was sent, with what came back and what it cost."""

    episode: EpisodeKey
    position: int
    level: int
    messages: int  # the length of the history in the request
    request_sha256: str
    cost_usd: float | None
    reply: Reply


class Replied(Call, frozen=True, kw_only=True, tag="reply"):
    """Records a reply that entered its episode."""


class Discarded(Call, frozen=True, kw_only=True, tag="discarded"):
    """Records a request that may have been billed and gave no usable reply, or one of other weights."""

    reason: str

    @property
    def is_billed(self) -> bool:
        """Says whether the provider counted it. If not, as after a timeout, its cost is unknown."""
        return self.reply.usage is not None or self.cost_usd is not None


class Faulted(_Event, frozen=True, kw_only=True, tag="fault"):
    episode: EpisodeKey
    sequence: int
    position: int
    level: int
    kind: FaultKind
    message: str
    provisional: bool = False  # a block that may have been the account's, or an overflow that may pass

    @property
    def final(self) -> bool:
        return self.kind in FINAL_FAULTS and not self.provisional

    def failure(self) -> Failure:
        return Failure(
            **structs.asdict(self.episode),
            sequence=self.sequence,
            timestamp=self.at,
            kind=self.kind,
            message=self.message,
            final=self.final,
            level=self.level,
            calls=self.position,
        )


class Ended(_Event, frozen=True, kw_only=True, tag="ended"):
    episode: EpisodeKey
    result: Result
    row: dict[str, Any] | UnsetType = UNSET  # what a task on a run made of the episode, such as a judge's label


Event = Launched | Served | Started | Replied | Discarded | Faulted | Ended
