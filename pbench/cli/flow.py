"""Takes every paid command along one path: shows the plan, asks, starts the job, and says how it went."""

import json
import os
import shlex
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pbench.cli.options import run_argument
from pbench.cli.terminal import can_ask, confirm, err, out, print_facts, print_json, say, warn
from pbench.config import shown
from pbench.jobs.job import PBENCH, Job, how_to_resume, why_it_failed
from pbench.jobs.launch.environment import Environment
from pbench.jobs.plan import Plan
from pbench.jobs.spec import Ending, JobSpec
from pbench.jobs.task import Task
from pbench.render.progress import Watched, show_progress, spending_text
from pbench.render.runs import bill_text
from pbench.render.tables import as_rich
from pbench.store.folder import TaskFolder
from pbench.store.status import Status
from pbench.text import counted, dollars

_NOTHING_LEFT = "Nothing was left to do, so nothing was spent."
_MOST_NAMED = 4


def carry_out(plan: Plan[Task], as_json: bool, print_result: Callable[[Ending], int | None]) -> int:
    """Takes a plan to its result, and returns the exit code. `print_result` may give a worse one."""
    settings = plan.settings
    if settings.dry_run:
        _show_dry_run(plan, as_json)
        return 0
    plan.check_credentials()
    environment = plan.environment(say)
    _show_plan(plan, [("Runs", environment.title)] if plan.left else [], environment)
    is_asked = bool(plan.questions) and can_ask()
    if is_asked:
        say(plan.estimate.assumptions, style="dim")
        if not confirm(" ".join([*plan.questions, "Go ahead?"])):
            return 2
    job = plan.start(agreed=is_asked, detach=settings.detach)
    if job.spec.limit.is_default:
        say(f"With no terminal, --max-cost or --yes, the budget is {dollars(job.spec.limit.max_cost)}.", style="yellow")
    if job.is_detached or (settings.detach and as_json):
        return _show_detached(plan, job, as_json)
    return follow(job, print_result)


def follow(job: Job, print_result: Callable[[Ending], int | None] = lambda ending: None) -> int:
    """Shows the job's progress until it ends, then its result, its bill and how to go on. Returns the exit code."""
    spec = job.spec
    watched = [Watched(task.name, task.identity.mode == "probe", task.identity.simulated) for task in spec.tasks]
    with show_progress(err, watched, spec.limit.elsewhere) as watch:
        ending = job.wait(watch)
        watch(ending.statuses)
    code = None if ending.signal else print_result(ending)  # whoever interrupts wants the terminal back
    if facts := list(_bill(spec, ending)):
        print_facts(err, facts)
    for advice in _advice(spec, ending):
        say(advice, style="yellow")
    if not ending.signal and ending.halt != "stopped":
        refresh_index_afterwards(Path(spec.output_dir), Path(spec.log_dir), Path(spec.db))
    return ending.exit_code or code or 0


def refresh_index_afterwards(output_dir: Path, log_dir: Path, db: Path) -> None:
    """Updates the index in a child process, to keep DuckDB's memory and faults from the run. It only ever warns."""
    if os.environ.get("PBENCH_AUTO_INDEX", "").strip().lower() in ("0", "false", "no", "off"):
        return
    command = [*PBENCH, "index", "--json", f"--output-dir={output_dir}", f"--log-dir={log_dir}", f"--db={db}"]
    try:
        with err.status("Updating the index"):
            child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        cause = why_it_failed(child.stderr, child.returncode) if child.returncode else None
    except (KeyboardInterrupt, OSError) as error:
        cause = f"{error}." if isinstance(error, OSError) else "It was interrupted."
    if cause:
        warn(f"The index was not updated. {cause} The results are safe, and `pbench index` tries again.")
        return
    for problem in json.loads(child.stdout)["problems"]:
        warn(problem)


def _show_plan(plan: Plan[Task], more: list[tuple[str, str]], environment: Environment | None) -> None:
    console = out if plan.settings.dry_run else err
    if plan.has_table:
        console.print(as_rich(plan.table()), "")
    print_facts(console, plan.facts() + more)
    for note in filter(None, (*plan.notes, plan.departures(environment) if environment else None)):
        if plan.settings.dry_run:
            print_facts(out, [("Note", note)])
        else:
            say(note, style="yellow")


def _show_dry_run(plan: Plan[Task], as_json: bool) -> None:
    if as_json:
        print_json(plan.as_json())
        return
    more = [("Basis", plan.estimate.assumptions)] if plan.paid else []
    on_host = not (plan.settings.container or plan.settings.prefer_container)  # else it would take a build to know
    _show_plan(plan, more + [("Needs a yes", one) for one in plan.concerns], Environment() if on_host else None)
    say("This was a dry run: nothing was sent or written.")


def _show_detached(plan: Plan[Task], job: Job, as_json: bool) -> int:
    """Says what was started, and which models were refused at once, and returns the exit code."""
    if as_json:
        print_json(plan.started_json(job))
    if not job.is_detached:
        say(_NOTHING_LEFT)
        return 0
    spec, statuses = job.spec, job.progress()
    if not as_json:
        places = {TaskFolder(Path(one.folder)).run.path: one for one in spec.tasks}
        print_facts(out, [("Started", f"{one.run_id}, {one.name}, in {shown(path)}") for path, one in places.items()])
    for message in _grouped(spec, statuses, lambda status: [status.message]):
        say(message, style="yellow")
    if all(status.state == "halted" for status in statuses):
        return 1
    stop = run_argument(spec.tasks[0], Path(spec.output_dir))
    say(f"Watch with `pbench runs` or `pbench tui`; end it with `pbench stop {shlex.quote(stop)}`.")
    return 0


def _bill(spec: JobSpec, ending: Ending) -> Iterator[tuple[str, str]]:
    """Yields what was spent and, unless the tasks are many, where their files are."""
    for task, status in zip(spec.tasks, ending.statuses, strict=True) if len(spec.tasks) <= 2 else ():
        yield from [("Run", f"{task.run_id}, {task.name}"), ("Cost", bill_text(status))]
        if task.log_folder:
            yield from [("Results", shown(Path(task.folder, "results.jsonl"))), ("Logs", shown(Path(task.log_folder)))]
    elsewhere = spec.limit.elsewhere
    if (len(spec.tasks) > 1 or elsewhere.cost_usd) and (spent := spending_text([elsewhere, *ending.statuses])):
        yield "In all", spent


def _advice(spec: JobSpec, ending: Ending) -> Iterator[str]:
    statuses = ending.statuses
    if not ending.launched:
        yield _NOTHING_LEFT
    if len(statuses) > 2 and not ending.signal:  # they have scrolled away, and were given for one task only
        yield from _grouped(spec, statuses, lambda status: status.warnings)
    yield from _grouped(spec, statuses, lambda status: [status.message])
    for task, status in zip(spec.tasks, statuses, strict=True):
        if status.unfinished:
            lost = f"{counted(status.unfinished, 'episode')} of {task.name} could not finish"
            yield f"{lost}: see {shown(task.faults_file)}."
    if any(status.state != "finished" for status in statuses):
        finished, planned = sum(one.finished for one in statuses), sum(one.planned for one in statuses)
        saved = "" if ending.halt == "disk" else ", and every reply is saved"
        way_on = "Resuming does not try the others again." if ending.is_final else how_to_resume(spec.command)
        yield f"{finished:,} of {counted(planned, 'episode')} finished{saved}. {way_on}"


def _grouped(
    spec: JobSpec, statuses: Sequence[Status], messages_of: Callable[[Status], Sequence[str | None]]
) -> Iterator[str]:
    """Yields each message once, after the names of the tasks that it is about, unless that is all of them."""
    about: dict[str, list[str]] = {}
    for task, status in zip(spec.tasks, statuses, strict=True):
        for message in filter(None, messages_of(status)):
            about.setdefault(message, []).append(task.name)
    for message, names in about.items():
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        yield message if len(names) == len(statuses) else f"{', '.join(names[:_MOST_NAMED])}{more}: {message}"
