"""A follow-up asks a run's own model for more, with the run's settings and price. `ask` and `branch` are such tasks."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec import Struct, structs

from pbench.errors import Refusal
from pbench.files import canonical_json
from pbench.index.selection import Chosen, Filters, choose_episodes
from pbench.jobs.task import TaskOnRun
from pbench.models.model import Model
from pbench.models.simulated import SimulatedModel, Temperament
from pbench.models.target import public_endpoint
from pbench.runs.run import Run
from pbench.runs.workspace import Workspace
from pbench.settings import RunSettings
from pbench.store.records import Identity
from pbench.store.replay import Conversation
from pbench.store.state import RunState
from pbench.store.weights import Weights
from pbench.tasks.resume import EarlierRun

_Spec = TypeVar("_Spec", bound=Struct)


class FollowUp(TaskOnRun[_Spec]):
    @classmethod
    def model_asked(cls, run: Run, settings: RunSettings) -> Identity:
        return run.folder.info.identity

    @classmethod
    def exported_spec(cls, spec: dict[str, Any]) -> dict[str, Any]:
        return spec  # the model was told all of it, so a replay needs it whole

    @property
    def weights(self) -> Weights:
        return self.run.contents.weights

    def require_free(self) -> None:
        if not self.settings.same_weights and (moved := _state_of(self.run).moved_to(public_endpoint(self.target))):
            raise Refusal(f"{self.run.name} {moved}. If the model is the same, add --same-weights.")
        super().require_free()

    def row(self, played: Conversation) -> dict[str, str]:
        """Returns a hash of the whole history, since no later request vouches for the last reply."""
        return {"history_sha256": hashlib.sha256(canonical_json([one.message for one in played.history])).hexdigest()}

    def simulated_model(self) -> Model:
        keys = {key.scenario_path: key for key in map(self.key, self.sequences())}
        replayers = [self.run.replayer(key) for key in keys.values()]
        seed = zlib.crc32(canonical_json([self.identity.seed, self.spec]))  # or all arms would have the same luck
        scenarios = [scenario for one in replayers for scenario in one.scenarios.values()]
        conditions = structs.replace(replayers[0].conditions, seed=seed)
        return SimulatedModel(scenarios, conditions, Temperament.from_args(self.identity.model_args))


def episodes_to_follow_up(texts: Sequence[str], filters: Filters, workspace: Workspace) -> list[Chosen]:
    """Returns the chosen episodes that have a result, and refuses a run that cannot be followed up."""
    for run in workspace.find_all(workspace.split_episode(text)[0] for text in texts):
        if run.reference:
            raise Refusal(f"{run.name} was written by the reference harness, which records no settings or replies.")
        run.require_changeable()
        if run.mode == "probe":
            raise Refusal(f"{run.name} is a probe, which has no episode to go on from.")
    chosen = list(choose_episodes(texts, filters, workspace))
    if finished := [one for one in chosen if one.summary.result]:
        return finished
    for one in chosen[:1]:
        raise Refusal(f"Episode {one.summary.sequence} of {one.run.name} has not finished. Resume the run first.")
    raise Refusal("No episode matches, so there is nothing to go on from.")


def settings_of_run(run: Run, command: RunSettings) -> RunSettings:
    """Returns the run's own settings, but for those of the command."""
    identity = run.folder.info.identity
    given = command.model_copy(update={"model_name": identity.model, "model_provider": identity.provider})
    # The run's budget and size were for its episodes.
    fresh = {"max_cost": command.max_cost, "sample": None, "precision": None, "repeats": 1, "resume": None}
    return EarlierRun(run, _state_of(run)).inherited_by(given).model_copy(update=fresh)


def _state_of(run: Run) -> RunState:
    assert isinstance(run.source, RunState)  # `episodes_to_follow_up` refuses the reference's runs
    return run.source
