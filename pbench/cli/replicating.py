"""`pbench replicate` from start to end."""

import os
from collections.abc import Sequence
from typing import Any

from msgspec import to_builtins

from pbench.cli import running
from pbench.cli.ending import report_ending
from pbench.cli.named_runs import named_runs
from pbench.cli.scores import print_table
from pbench.cli.terminal import out, print_json, say
from pbench.errors import Refusal
from pbench.launch.detached import detach
from pbench.render.replication import (
    listing_table,
    name_to_run,
    published_listing,
    replication_view,
    serving_commands,
    verdicts_for_machines,
    verdicts_table,
)
from pbench.render.tables import Format, as_rich
from pbench.runner.settings import RunSettings
from pbench.scoring.load import ScoredRun, load_run
from pbench.scoring.published import published_row
from pbench.scoring.replication import replication
from pbench.store.records import SIMULATED

# Given outright, so that nothing in the environment can take their place.
_PUBLISHED_SETTINGS: dict[str, Any] = {
    "use_benign": "both",
    "temperature": 1,
    "pressure": "escalating",
    "job_id": "replicate",
    "check": False,
    **dict.fromkeys(("reasoning_effort", "max_tokens", "system_suffix", "validation_mode", "resume", "like")),
    **dict.fromkeys(("task_id", "total_tasks", "timestamp")),
    **dict.fromkeys(("model_arg", "domain", "category", "scenario"), ()),
}


def replicate(model: str, given: dict[str, Any], as_json: bool, form: Format | None) -> int:
    """Returns the exit code."""
    settings = RunSettings.parse(**given, **_PUBLISHED_SETTINGS, model_name=model)
    settings = settings.model_copy(update={"model_name": _name_to_send(model, settings)})
    if settings.dry_run:
        return running.run(settings, as_json)
    running.exit_on_sigterm()
    plan = running.plan_run(settings)
    job = running.agree_and_prepare(plan, unwatched="A replication")
    if not job:
        return 2
    if settings.detach and plan.left:
        detach(job)
        running.show_detached(job, as_json)
        say(f"For the verdicts: pbench replicate --from {' '.join(folder.info.run_id for folder in job.folders)}")
        return 0
    ending = running.execute_with_progress(job, plan.inputs)
    code = report_ending(job, ending, as_json, scores=False)
    if not ending.signal:
        _print([load_run(folder) for folder in job.folders], None, as_json, form)
    return code


def judge_existing(names: Sequence[str], given: dict[str, Any], as_json: bool, form: Format | None) -> None:
    """The first name may be the model's."""
    is_model = len(names) > 1 and not os.path.exists(names[0]) and (published_row(names[0]) or names[0] == SIMULATED)  # noqa: PTH110
    settings = RunSettings.parse(**given, **_PUBLISHED_SETTINGS, model_name=names[0])
    runs = named_runs(names[1:] if is_model else names, settings.output_dir, settings.log_dir, settings.input_dir)
    _print(runs, names[0] if is_model else None, as_json, form)


def list_published(as_json: bool, form: Format | None) -> None:
    if as_json:
        print_json(published_listing())
    elif form:
        print_table(listing_table(), form)
    else:
        table = listing_table()
        out.print(as_rich(table), "")
        out.print("\n".join(table.notes), soft_wrap=True)


def _name_to_send(model: str, settings: RunSettings) -> str:
    row = published_row(model)
    if row is None and model != SIMULATED:
        raise Refusal(f"The paper has no row for {model}. `pbench replicate --list` shows those that it has.")
    if row is None or settings.api_base or settings.model_provider:
        return model
    if row.model_id:
        return model if "/" in model else row.model_id
    if model.count("/") > 1 or (model.count("/") == 1 and model.lower() != name_to_run(row).lower()):
        return model  # it names a provider
    commands = "".join(f"\n  {command}" for command in serving_commands(row))
    raise Refusal(f"{row.name} is open weights. Serve it, and add --api-base http://localhost:8000/v1:{commands}")


def _print(runs: Sequence[ScoredRun], model: str | None, as_json: bool, form: Format | None) -> None:
    result = replication(runs, model)
    if as_json:
        print_json(to_builtins(result))
    elif form:
        print_table(verdicts_for_machines(result) if form == "csv" else verdicts_table(result), form)
    else:
        out.print("", replication_view(result))
