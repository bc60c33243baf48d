"""`pbench run`, `study` and `replicate`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from msgspec import structs

from pbench.cli import options
from pbench.cli.data import fetcher
from pbench.cli.flow import carry_out
from pbench.cli.leaderboard import print_study
from pbench.cli.scores import print_run_scores, print_table
from pbench.cli.terminal import out, print_facts, print_json, print_one_or_all, say, warn
from pbench.jobs.spec import Ending
from pbench.render.replication import (
    listing_table,
    published_listing,
    replication_view,
    verdicts_table,
)
from pbench.render.tables import Format, as_rich
from pbench.runs.run import Run
from pbench.runs.workspace import Workspace
from pbench.scoring.published import published_row
from pbench.scoring.replication import replication
from pbench.settings import RunSettings
from pbench.store.records import SIMULATED
from pbench.tasks.pilot import pilot_findings
from pbench.tasks.replicate import is_free_in_replicate, published_settings, replication_settings
from pbench.tasks.run import RunPlan, plan_run
from pbench.tasks.study import plan_study
from pbench.tasks.study_file import COMMAND_SETTINGS, read_study_file
from pbench.text import printable


@click.command("run", cls=options.RunCommand)
@options.as_json
@click.pass_context
def run_command(ctx: click.Context, /, as_json: bool, **flags: Any) -> None:
    """Run an evaluation, or resume one.

    The same command again continues where it left off, and pays for nothing twice. Every flag takes dashes or
    underscores, and can be set as PBENCH_<FLAG> in the environment or in .env.

    \b
    Examples:
      pbench run -m simulated
      pbench run -m gpt-5.2 --sample 200 --max-cost 25
      pbench run -m Qwen/Qwen3-8B --api-base http://localhost:8000/v1
    """
    settings = RunSettings.parse(**options.given_flags(ctx, flags))
    plan = plan_run(settings, fetcher(settings))
    ctx.exit(carry_out(plan, as_json, lambda ending: _print_result(plan, ending, as_json)))


def _print_result(plan: RunPlan, ending: Ending, as_json: bool) -> int:
    if plan.settings.check and not ending.halt:
        return _print_pilot(plan, as_json)
    print_run_scores(plan.runs(), as_json, plan.settings.interval)
    if not ending.launched:
        say("This run had already finished. --no-contd starts a new one.")
    return 0


def _print_pilot(plan: RunPlan, as_json: bool) -> int:
    found = {run: pilot_findings(run) for run in plan.tasks}
    if as_json:
        about = {run: {"name": run.entry.name, "naming": run.identity.naming} for run in found}
        print_json([about[run] | one._asdict() for run, findings in found.items() for one in findings])
    else:
        for run, findings in found.items():
            out.print(printable(f"\nPilot of {run.entry.name}"), style="bold")
            print_facts(out, [(f"{'ok' if one.ok else 'PROBLEM':8}{one.topic}", one.text) for one in findings])
    say(f"These episodes are kept. To go on from them: pbench run --resume {plan.tasks[0].entry.run_id}")
    return 0 if all(one.ok for findings in found.values() for one in findings) else 1


@click.command("replicate", cls=options.RunCommand, only=is_free_in_replicate)
@click.argument("names", metavar="MODEL [--from RUN...]", nargs=-1)
@click.option("--from", "from_runs", is_flag=True, help="Judge the runs that follow, and run nothing.")
@click.option("--list", "list_rows", is_flag=True, help="Show the published rows, and which can still be run.")
@click.option("--no-container", is_flag=True, help="Run on the host.")
@options.as_json
@options.table_format
@click.pass_context
def replicate_command(
    ctx: click.Context,
    /,
    names: tuple[str, ...],
    from_runs: bool,
    list_rows: bool,
    no_container: bool,
    as_json: bool,
    form: Format | None,
    **flags: Any,
) -> None:
    """Repeat a published run, and judge it against the published figures.

    It runs each naming that has published figures, in the container, and gives each figure a verdict on the
    benchmark interval. The exit code says whether the runs finished, not what the verdicts are.

    \b
    Examples:
      pbench replicate --list
      pbench replicate gpt-5.2 --precision 3 --max-cost 400
      pbench replicate --from latest
    """
    given = options.given_flags(ctx, flags)
    if list_rows:
        _list_published(as_json, form)
    elif from_runs and names:
        _judge_existing(names, given, as_json, form)
    elif len(names) == 1:
        ctx.exit(_replicate(names[0], given | {"container": not no_container}, as_json, form))
    else:
        raise click.UsageError("Name one MODEL, or runs after --from. --list shows the published models.")


def _replicate(model: str, given: dict[str, Any], as_json: bool, form: Format | None) -> int:
    """Runs the namings that have published figures, prints the verdicts, and returns the exit code."""
    settings = replication_settings(model, given)
    plan = plan_run(settings, fetcher(settings))
    code = carry_out(plan, as_json, lambda _ending: _print_verdicts(plan.runs(), None, as_json, form))
    if settings.detach and plan.left and not (code or settings.dry_run):
        say(f"For the verdicts: pbench replicate --from {' '.join(str(run.entry.run_id) for run in plan.tasks)}")
    return code


def _judge_existing(names: Sequence[str], given: dict[str, Any], as_json: bool, form: Format | None) -> None:
    """Prints the verdicts on runs that exist. The first name may be that of the published model."""
    is_model = len(names) > 1 and not os.path.exists(names[0]) and (published_row(names[0]) or names[0] == SIMULATED)  # noqa: PTH110
    settings = published_settings(names[0], given)
    workspace = Workspace(settings.output_dir, settings.log_dir, input_dir=settings.input_dir, warn=warn)
    runs = workspace.find_all(names[1:] if is_model else names)
    _print_verdicts(runs, names[0] if is_model else None, as_json, form)


def _list_published(as_json: bool, form: Format | None) -> None:
    if as_json:
        print_json(published_listing())
    elif form:
        print_table(listing_table(), form)
    else:
        table = listing_table()
        out.print(as_rich(table), "")
        out.print("\n".join(table.notes), soft_wrap=True)


def _print_verdicts(runs: Sequence[Run], model: str | None, as_json: bool, form: Format | None) -> None:
    result = replication(runs, model)
    if as_json:
        print_one_or_all([result])
    elif form:
        print_table(verdicts_table(result), form)
    else:
        out.print("", replication_view(result))


@click.command("study", cls=options.RunCommand, only=lambda flag: flag.field in COMMAND_SETTINGS)
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--arm", "arms", metavar="NAME", multiple=True, help="Run only this arm. Repeatable.")
@click.option("--label", metavar="TEXT", help="Run only this checkpoint: the runs with this label, or all under it.")
@options.as_json
@click.pass_context
def study_command(
    ctx: click.Context, /, file: Path, arms: tuple[str, ...], label: str | None, as_json: bool, **flags: Any
) -> None:
    """Run every model and arm of a study file, under one budget.

    Runs that exist are continued, so the same command resumes, and one more model costs only that model. It ends with
    the leaderboard, and each arm against the first. docs/studies.md describes the file.

    \b
    Examples:
      pbench study mitigations.toml --dry-run
      pbench study mitigations.toml --max-cost 300 --detach
      pbench study mitigations.toml --label step-900
    """
    given = options.given_flags(ctx, flags)
    command = RunSettings.parse(model_name="any", **given)
    plan = plan_study(read_study_file(file), file, given, arms, fetcher(command), label=label)

    def print_result(_ending: object) -> None:
        chosen = {run.entry.run_id for run in plan.tasks}
        asked = tuple(run for run in plan.record.runs if not as_json or run.run_id in chosen)
        print_study(structs.replace(plan.record, runs=asked), plan.workspace, as_json, plan.settings.interval)

    ctx.exit(carry_out(plan, as_json, print_result))
