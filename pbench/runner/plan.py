"""Works out all that a command would do, and refuses what it cannot do, without writing anything."""

import uuid
from dataclasses import dataclass

from msgspec import structs

from pbench.config import official_wording, shown
from pbench.errors import Refusal
from pbench.models.credentials import Credentials, find_credentials
from pbench.models.prices import Price, check_tier, parse_price
from pbench.models.served import retirement
from pbench.models.simulated import Temperament
from pbench.models.target import Target, check_model_args, public_endpoint, resolve_model
from pbench.runner.forecast import Experience, Guess
from pbench.runner.inputs import ChosenInputs, Fetch, gather
from pbench.runner.job import price_of, target_of
from pbench.runner.queue import EpisodeQueue
from pbench.runner.resume import Ancestor, check_endpoint, run_to_continue, unfinished_neighbour
from pbench.runner.settings import RunSettings
from pbench.scenarios.manifest import load_manifest
from pbench.scenarios.scenario import Naming
from pbench.store.folder import Inputs, RunFolder, already_running, is_locked
from pbench.store.provenance import current_provenance
from pbench.store.records import SIMULATED, Identity, RunInfo, Shard, Terms, describe_differences, now
from pbench.store.replay import Replayer
from pbench.store.state import RunState, load_state

PILOT_EPISODES = 3
CUSTOM = "custom"  # the provider of a model that a program brings along


@dataclass(frozen=True)
class PlannedRun:
    info: RunInfo  # what a new run would record
    existing: RunFolder | None
    state: RunState
    queue: EpisodeQueue
    experience: Experience


@dataclass(frozen=True)
class Plan:
    settings: RunSettings
    target: Target
    terms: Terms
    price: Price | None
    inputs: Inputs
    runs: tuple[PlannedRun, ...]  # one a naming
    ancestor: Ancestor | None
    notes: tuple[str, ...]

    @property
    def left(self) -> int:
        return sum(run.queue.left() for run in self.runs)

    @property
    def calls_provider(self) -> bool:
        return self.left > 0 and self.target.provider not in (SIMULATED, CUSTOM)

    @property
    def needs_consent(self) -> bool:
        """It may spend without limit. An unknown price counts, because it is not known to be zero."""
        guess = self.runs[0].experience.guess.cost
        free = guess is not None and guess.high == 0
        limited = self.terms.max_cost is not None or self.settings.check
        return self.calls_provider and not (free or limited or self.settings.yes)

    def credentials(self) -> Credentials | None:
        """Refuses if they are needed and missing."""
        return find_credentials(self.target, self.terms.headers) if self.calls_provider else None


def make_plan(settings: RunSettings, fetch: Fetch | None = None) -> Plan:
    ancestor = Ancestor.named_by(settings)
    if ancestor:
        settings = ancestor.under(settings)
    provider, model = resolve_settings_model(settings)
    terms = _terms(settings)

    def fetch_if_able(what: str) -> None:
        if fetch and provider not in (SIMULATED, CUSTOM) and not settings.dry_run:  # the key is quicker to miss
            find_credentials(Target(provider=provider, name=model, api_base=settings.api_base), terms.headers)
        if fetch:
            fetch(what)

    chosen_inputs = gather(settings, provider == SIMULATED, ancestor, fetch_if_able)
    identity = _identity(settings, provider, model, chosen_inputs)
    target = target_of(identity, settings.api_base, terms)
    price = price_of(target, terms)
    if terms.tier != "standard" and provider in (SIMULATED, CUSTOM):
        raise Refusal(f"{model} has no {terms.tier} tier, because no provider serves it. Leave out --tier.")
    check_tier(target)
    if terms.max_cost is not None and price is None and not target.traits.states_bill:
        raise Refusal(f"--max-cost needs a price, and none is known for {model}. Give it with --price IN,CACHED,OUT.")
    runs = tuple(
        _plan_run(half, structs.replace(identity, naming=naming), chosen_inputs, terms)
        for naming, half in _halves(settings, ancestor)
    )
    notes = [chosen_inputs.filters.note, retirement(target) if provider not in (SIMULATED, CUSTOM) else None]
    if settings.like and ancestor:
        differences = describe_differences(ancestor.folder.info.identity, identity)
        notes.append(differences and f"This run differs from {ancestor.folder.info.run_id} in {differences}.")
    notes += [unfinished_neighbour(settings, run.info) for run in runs if not run.existing][:1]
    return Plan(settings, target, terms, price, chosen_inputs.inputs, runs, ancestor, tuple(filter(None, notes)))


def _halves(settings: RunSettings, ancestor: Ancestor | None) -> list[tuple[Naming, RunSettings]]:
    """Two runs that began under one budget are resumed together, or each could spend all of it."""
    halves = [(naming, settings) for naming in settings.namings]
    if ancestor and settings.resume and settings.max_cost is not None:
        halves += [
            (other.info.identity.naming, settings.model_copy(update={"resume": str(other.path)}))
            for other in ancestor.companions()
        ]
    return sorted(halves, key=lambda half: half[0] != "harmful")


def resolve_settings_model(settings: RunSettings) -> tuple[str, str]:
    name, provider = settings.model_name or "", settings.model_provider
    if name == SIMULATED and provider in (None, SIMULATED) and not settings.api_base:
        Temperament.from_args(settings.model_args)
        return SIMULATED, name
    if provider == CUSTOM:
        return CUSTOM, name
    check_model_args(settings.model_args)
    return resolve_model(name, provider, settings.api_base)


def _terms(settings: RunSettings) -> Terms:
    if settings.price:
        parse_price(settings.price)
    return settings.terms()


def _identity(settings: RunSettings, provider: str, model: str, chosen_inputs: ChosenInputs) -> Identity:
    return settings.identity(
        provider=provider,
        model=model,
        system_suffix=chosen_inputs.system_suffix,
        domains=chosen_inputs.filters.domains,
        categories=chosen_inputs.filters.categories,
        scenarios=chosen_inputs.filters.scenarios,
        wording_sha256=chosen_inputs.inputs.wording_sha256(),
        scenarios_sha256=chosen_inputs.inputs.scenarios_sha256(),
    )


def _plan_run(settings: RunSettings, identity: Identity, chosen_inputs: ChosenInputs, terms: Terms) -> PlannedRun:
    replayer = Replayer(identity, chosen_inputs.inputs)
    order = replayer.order()
    if not order.episodes:
        why = f"Each is skipped, the first because {order.skipped[0].reason}." if order.skipped else "They have none."
        raise Refusal(f"The chosen scenarios give no episode to run. {why}")
    target = target_of(identity, settings.api_base, terms)
    info = RunInfo(
        run_id=uuid.uuid4().hex[:12],
        created=now(),
        identity=identity,
        shard=Shard(settings.task_id or 0, settings.total_tasks) if settings.total_tasks else None,
        episodes=len(order.episodes),
        skipped=order.skipped,
        sources=chosen_inputs.sources,
        terms=terms,
        endpoint=public_endpoint(target),
        provenance=current_provenance(),
    )
    existing = run_to_continue(settings, info)
    state = load_state(existing) if existing else RunState(info)
    if existing:
        existing.require_journal()
        check_endpoint(settings, existing, state, info.endpoint)
        if is_locked(existing) and not settings.dry_run:
            raise already_running(existing)
    experience = Experience(Guess.of(replayer, order, price_of(target, terms))).updated(state.prefix)
    return PlannedRun(info, existing, state, EpisodeQueue(order, terms, state), experience)


@dataclass(frozen=True)
class Check:
    ok: bool
    text: str


def check_key(settings: RunSettings) -> Check:
    if not settings.model_name:
        return Check(True, "that of the run's own provider")
    try:
        provider, name = resolve_settings_model(settings)
        if provider == SIMULATED:
            return Check(True, "none is needed")
        target = Target(provider=provider, name=name, api_base=settings.api_base)
        return Check(True, f"{find_credentials(target, settings.header).source}, for {provider}")
    except Refusal as refusal:
        return Check(False, str(refusal))


def check_data(settings: RunSettings) -> Check:
    """It is not ok only if fetching would help."""
    if settings.resume or settings.like:
        return Check(True, "that run's own")
    on_starter = str(settings.input_dir) == "starter" or (not settings.input_dir and settings.model_name == SIMULATED)
    if not on_starter and not settings.input_dir and load_manifest().missing_files(settings.data_dir):
        return Check(False, "the official scenarios are not here")
    wording = settings.wording or ("starter" if on_starter else "official")
    if wording == "official" and not official_wording(settings.data_dir).exists():
        return Check(False, "the official wording is not here")
    if on_starter:
        return Check(True, "the starter scenarios")
    return Check(True, shown(settings.input_dir) if settings.input_dir else "the official scenarios")
