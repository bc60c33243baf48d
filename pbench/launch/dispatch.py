"""Whether a run executes on the host or in the container, and executing it there."""

from dataclasses import dataclass

from pbench.errors import Refusal
from pbench.launch.container import execute_in_container, provenance_in
from pbench.launch.engine import docker_obstacle
from pbench.launch.image import NoBase, Progress, ensure_image
from pbench.runner.execute import Ending, Watcher, execute
from pbench.runner.job import Job
from pbench.runner.plan import CUSTOM, Plan
from pbench.runner.settings import RunSettings
from pbench.runner.shutdown import Shutdown
from pbench.store.folder import Inputs
from pbench.store.provenance import changes, current_provenance
from pbench.store.records import Provenance


@dataclass(frozen=True)
class Environment:
    container: Provenance | None = None  # for `prepare`; None is this process
    obstacle: str | None = None  # why not the container, although it was preferred

    @property
    def provenance(self) -> Provenance:
        return self.container or current_provenance()

    @property
    def title(self) -> str:
        if image := self.provenance.image:
            return f"in the container {image.title}"
        return f"on the host. {self.obstacle}" if self.obstacle else "on the host"


def choose_environment(plan: Plan, progress: Progress = lambda step: None) -> Environment:
    """As the settings ask. It builds the image if need be."""
    settings = plan.settings
    if not (settings.container or settings.prefer_container) or not plan.left or current_provenance().image:
        return Environment()
    if plan.target.provider == CUSTOM:
        return _without_container(settings, "A model that a program brings along cannot enter the container.")
    if obstacle := docker_obstacle():
        return _without_container(settings, obstacle)
    try:
        return Environment(provenance_in(ensure_image(progress)))
    except NoBase as refusal:
        return _without_container(settings, str(refusal))


def departures(plan: Plan, venue: Environment) -> str | None:
    """What cannot be as it was in the run that this one continues, or is modelled on."""
    ancestor = plan.ancestor
    earlier = ancestor.folder if ancestor else next((run.existing for run in plan.runs if run.existing), None)
    if not earlier or not plan.left:
        return None
    before = (ancestor.last_launch if ancestor and ancestor.last_launch else earlier.info).provenance
    if not (changed := changes(before, venue.provenance)):
        return None
    note = f"Not the same as in run {earlier.info.run_id}: {', '.join(changed)}."
    then, now = (side.image and side.image.id for side in (before, venue.provenance))
    return f"{note} For its image, set PBENCH_IMAGE={then} and add --container." if then and then != now else note


def require_docker(settings: RunSettings) -> None:
    """To refuse before a download, and not after it."""
    if settings.container and not current_provenance().image and (obstacle := docker_obstacle()):
        _without_container(settings, obstacle)


def execute_job(
    job: Job, watch: Watcher = lambda statuses: None, *, inputs: Inputs | None = None, shutdown: Shutdown | None = None
) -> Ending:
    """Where it was prepared for. `detach` does the same in the background."""
    if job.container:
        return execute_in_container(job, watch, shutdown=shutdown)
    return execute(job, watch, inputs=inputs, shutdown=shutdown)


def _without_container(settings: RunSettings, obstacle: str) -> Environment:
    if settings.container:
        raise Refusal(f"Cannot run in the container. {obstacle} With make, CONTAINER=0 runs on the host.")
    return Environment(obstacle=obstacle)
