"""Find or create the folders that a plan needs."""

from dataclasses import replace
from pathlib import Path

from msgspec import structs

from pbench.config import absolute, index_file
from pbench.errors import Refusal
from pbench.runner.job import Job, Place
from pbench.runner.plan import Plan, PlannedRun
from pbench.runner.resume import for_mode, new_path, run_to_continue
from pbench.store.folder import RunFolder, waiting_lock
from pbench.store.provenance import current_provenance
from pbench.store.records import Provenance


def prepare(plan: Plan, container: Provenance | None = None) -> Job:
    """`container` is from `choose_environment`. A new run records it in place of this process."""
    settings = plan.settings
    if settings.container and plan.left and not (container or current_provenance().image):
        raise ValueError("a run that asks for the container must be prepared with one; see `choose_environment`")
    runs = plan.runs
    if container:
        runs = tuple(replace(run, info=structs.replace(run.info, provenance=container)) for run in runs)
    try:
        places = tuple(_place(plan, run) for run in runs)
    except OSError as error:
        raise Refusal(
            f"Cannot write {error.filename or settings.output_dir}: {error.strerror}. "
            "Make room or allow it, or choose another --output-dir and --log-dir."
        ) from None
    return Job(
        places=places,
        terms=plan.terms,
        api_base=settings.api_base,
        output_dir=str(absolute(settings.output_dir)),
        log_dir=str(absolute(settings.log_dir)),
        db=str(absolute(settings.db or index_file(settings.output_dir))),
        container=container,
    )


def _place(plan: Plan, run: PlannedRun) -> Place:
    folder = run.existing or _find_or_create(plan, run)
    log_folder = _log_folder(plan, folder)
    log_folder.mkdir(parents=True, exist_ok=True)
    return Place(str(folder.path), str(log_folder), is_new=folder.info.run_id == run.info.run_id)


def _find_or_create(plan: Plan, run: PlannedRun) -> RunFolder:
    """Looks again under the lock, because the same command may have been started twice."""
    top = for_mode(plan.settings.output_dir, run.info.identity)
    for needed in (top, for_mode(plan.settings.log_dir, run.info.identity)):
        needed.mkdir(parents=True, exist_ok=True)
    with waiting_lock(top / ".lock"):
        found = run_to_continue(plan.settings, run.info)
        return found or RunFolder.create(new_path(plan.settings, run.info), run.info, plan.inputs)


def _log_folder(plan: Plan, folder: RunFolder) -> Path:
    last = plan.ancestor.last_launch if plan.ancestor and plan.settings.resume else None
    if last and "log_dir" not in plan.settings.model_fields_set:
        before = absolute(folder.path / last.log_folder).with_name(folder.path.name)
        if before.is_dir():
            return before
    return for_mode(plan.settings.log_dir, folder.info.identity).joinpath(*folder.path.parts[-3:])
