"""`pbench runs`, `stop`, `merge` and `tui`: watch and manage the runs in the output folder."""

import sys

import click

from pbench.cli import options
from pbench.cli.terminal import err, out, print_facts, print_json, print_wide, say, warn
from pbench.config import shown
from pbench.errors import Refusal
from pbench.render.progress import episode_count
from pbench.render.runs import IN_DOUBT, runs_table
from pbench.runs.workspace import Workspace
from pbench.store.status import read_status, request_stop, saved_status


@click.command("runs")
@options.workspace("output_dir")
@options.as_json
def runs_command(workspace: Workspace, as_json: bool) -> None:
    """List runs, with their state, progress, spend and time left.

    \b
    Example:
      pbench runs --json
    """
    runs = workspace.runs()
    statuses = sorted((run.status() for run in runs), key=lambda status: status.created or "", reverse=True)
    if as_json:
        print_json(statuses)
    elif statuses:
        print_wide(lambda _width: runs_table(statuses))
        if any(status.in_doubt for status in statuses):
            out.print(IN_DOUBT, soft_wrap=True)
    else:
        say(f"There are no runs in {shown(workspace.output_dir)}. Try: pbench run -m simulated")
    for damaged in (status for status in statuses if status.state == "damaged"):
        warn(str(damaged.message))
    for run in runs:
        for task in run.folder.tasks():
            if (status := saved_status(task)).state == "running":
                say(f"`pbench {task.task.kind}` is at work on {run.name}: {episode_count(status)}.")


@click.command("stop")
@click.argument("run")
@options.workspace("output_dir")
def stop_command(run: str, workspace: Workspace) -> None:
    """Stop a run, a study or a judge cleanly.

    It sends no more requests, waits for those in flight, and can be resumed. Runs that were started together stop
    together.

    \b
    Examples:
      pbench stop latest
      pbench stop mitigations.toml
    """
    from pbench.jobs.job import await_stop, how_to_resume, last_command

    studies = workspace.named_studies([run])  # as it was started, whatever its file says by now
    runs = [one for study in studies for one in workspace.runs_of(study)] or workspace.find_all([run], with_shards=True)
    homes = {one.study and one.study.key for one in runs}
    if len(runs) > 1 and (None in homes or len(homes) > 1) and not studies:
        runs = [workspace.find(run)]
    running = request_stop([task for one in runs if one.run_id for task in (one.folder, *one.folder.tasks())])
    if not running:
        say(f"{run} is not running.")
        return
    say("Stopping once the replies in flight are in. Ctrl-C ends only this waiting.")
    await_stop(running)
    for advice in dict.fromkeys(how_to_resume(last_command(folder)) for folder in running):
        say(f"Stopped, with every reply saved. {advice}")


@click.command("merge")
@options.runs
@click.option("--same-weights", is_flag=True, help="Join shards whose servers name the same weights differently.")
@options.workspace("output_dir", "log_dir", "db")
@options.as_json
@click.pass_context
def merge_command(
    ctx: click.Context, runs: tuple[str, ...], same_weights: bool, workspace: Workspace, as_json: bool
) -> None:
    """Join the shards of a run into one.

    RUN may also be a folder, which stands for the shards under it. The shards are left as they are.

    \b
    Example:
      pbench merge evaluation/output/results/Qwen-Qwen3-8B/my-job
    """
    from pbench.cli.flow import refresh_index_afterwards
    from pbench.cli.scores import print_run_scores
    from pbench.tasks.merge import merge, shards_named

    merged = merge(shards_named(runs, workspace), workspace.output_dir, workspace.log_dir, same_weights)
    print_run_scores(workspace.named([merged.path]), as_json)
    print_facts(err if as_json else out, [("Run", merged.info.run_id), ("Results", shown(merged.results_file))])
    refresh_index_afterwards(workspace.output_dir, workspace.log_dir, workspace.db)
    ctx.exit(0 if read_status(merged).state == "finished" else 1)


@click.command("tui")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@options.workspace("output_dir", "log_dir", "db", "data_dir")
def tui_command(runs: tuple[str, ...], workspace: Workspace) -> None:
    """Start, watch and read runs in the terminal. Leaving it never stops a run.

    With RUN, it opens on those runs, that study, that zip or, as RUN:SEQUENCE, that episode.

    \b
    Examples:
      pbench tui runs.zip
      ssh -t lab-machine pbench tui
    """
    from pbench.runs.listing import Listing
    from pbench_tui.app import PbenchApp, open_named

    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Refusal("The TUI needs a terminal. Over SSH, use `ssh -t`; in a container, `docker run -it`.")
    workspace.warn = lambda _warning: None  # it would be written across the screen
    listing, first = Listing(workspace), None
    if runs:
        with err.status("Opening the runs"):
            first = open_named(listing, runs)
    PbenchApp(listing, first).run_alone()
