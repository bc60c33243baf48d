"""`pbench run` from start to end: show the plan, ask, execute, and say how it went."""

import dataclasses
import signal
import sys
from functools import partial

import click

from pbench.cli.ending import NOTHING_LEFT, report_ending
from pbench.cli.terminal import err, out, print_facts, print_json, print_one_or_all, say
from pbench.config import shown
from pbench.errors import Refusal
from pbench.launch.detached import detach
from pbench.launch.dispatch import Environment, choose_environment, departures, execute_job, require_docker
from pbench.render.pilot import pilot_findings
from pbench.render.plan import basis, plan_facts, plan_json
from pbench.render.progress import show_progress
from pbench.runner.execute import Ending
from pbench.runner.job import Job
from pbench.runner.plan import Plan, make_plan
from pbench.runner.prepare import prepare
from pbench.runner.settings import RunSettings
from pbench.store.folder import Inputs


def run(settings: RunSettings, as_json: bool) -> int:
    """Returns the exit code."""
    exit_on_sigterm()
    plan = plan_run(settings)
    if settings.dry_run:
        _show_dry_run(plan, as_json)
        return 0
    job = agree_and_prepare(plan)
    if not job:
        return 2
    if settings.detach and plan.left:
        detach(job)
    if settings.detach and (plan.left or as_json):
        show_detached(job, as_json, started=bool(plan.left))
        return 0
    ending = execute_with_progress(job, plan.inputs)
    if settings.check and not ending.halt:
        return _show_pilot(plan, job, as_json)
    return report_ending(job, ending, as_json)


def exit_on_sigterm() -> None:
    """Until the run itself takes over the signal. Unwinding leaves no half-made folder."""
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))


def plan_run(settings: RunSettings) -> Plan:
    if not settings.dry_run:
        require_docker(settings)
    return make_plan(settings, partial(_fetch, settings) if settings.fetch else None)


def agree_and_prepare(plan: Plan, unwatched: str | None = None) -> Job | None:
    """Builds the image if need be, and shows the plan. None if the user declines.

    `unwatched` names what may not spend without limit when there is no terminal to ask on.
    """
    credentials = plan.credentials()
    venue = choose_environment(plan, say)
    facts = plan_facts(plan) + ([("Key", credentials.source)] if credentials else [])
    print_facts(err, facts + ([("Runs", venue.title)] if plan.left else []))
    for note in filter(None, (*plan.notes, departures(plan, venue))):
        say(note, style="yellow")
    return prepare(plan, venue.container) if _consents(plan, unwatched) else None


def execute_with_progress(job: Job, inputs: Inputs | None = None) -> Ending:
    """Here or in the container. It prints nothing of how it ended; `Ending.exit_code` says."""
    with show_progress(err, [folder.info.identity for folder in job.folders]) as watch:
        ending = execute_job(job, watch, inputs=inputs)
        watch(ending.statuses)
    return ending


def _consents(plan: Plan, unwatched: str | None) -> bool:
    if not plan.needs_consent:
        return True
    if sys.stdin and sys.stdin.isatty():
        say(basis(plan), style="dim")
        try:
            return click.confirm("There is no budget (--max-cost). Go ahead?", err=True)
        except click.Abort:
            raise KeyboardInterrupt from None
    if who := "--detach" if plan.settings.detach else unwatched:
        raise Refusal(f"{who} would spend money unwatched. Set a budget with --max-cost, or agree with --yes.")
    return True


def _fetch(settings: RunSettings, what: str) -> None:
    from pbench.cli.commands.data import fetch_with_progress

    fetch_with_progress(settings.data_dir, scenarios=what == "scenarios", wording=what == "wording")


def _show_dry_run(plan: Plan, as_json: bool) -> None:
    if as_json:
        print_json(plan_json(plan))
        return
    facts = plan_facts(plan)
    domains = ", ".join(f"{name} {domain.planned:,}" for name, domain in sorted(plan.runs[0].agenda.by_domain.items()))
    facts.insert(3, ("Domains", domains))
    if plan.calls_provider:
        facts.append(("Basis", basis(plan)))
        try:
            credentials = plan.credentials()
            facts.append(("Key", credentials.source if credentials else ""))
        except Refusal as refusal:
            facts.append(("Key", str(refusal)))
    on_host = not (plan.settings.container or plan.settings.prefer_container)  # else it would take a build to know
    notes = filter(None, (*plan.notes, departures(plan, Environment()) if on_host else None))
    print_facts(out, facts + [("Note", note) for note in notes])
    say("This was a dry run: nothing was sent or written.")


def show_detached(job: Job, as_json: bool, *, started: bool = True) -> None:
    runs = [{"run_id": folder.info.run_id, "path": str(folder.path), "started": started} for folder in job.folders]
    if as_json:
        print_one_or_all(runs)
    else:
        print_facts(out, [("Started", f"{folder.info.run_id} in {shown(folder.path)}") for folder in job.folders])
    watch = f"Watch with `pbench runs` or `pbench tui`; end it with `pbench stop {runs[0]['run_id']}`."
    say(watch if started else NOTHING_LEFT)


def _show_pilot(plan: Plan, job: Job, as_json: bool) -> int:
    found = [(folder.info.identity.naming, one) for folder in job.folders for one in pilot_findings(plan, folder)]
    if as_json:
        print_json([{"naming": naming, **dataclasses.asdict(one)} for naming, one in found])
    else:
        for naming in dict.fromkeys(naming for naming, _ in found):
            out.print(f"\nPilot, {naming} naming", style="bold")
            mine = [one for of, one in found if of == naming]
            print_facts(out, [(f"{'ok' if one.ok else 'PROBLEM':8}{one.topic}", one.text) for one in mine])
    say(f"These episodes are kept. To go on from them: pbench run --resume {job.folders[0].info.run_id}")
    return 0 if all(one.ok for _, one in found) else 1
