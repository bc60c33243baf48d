"""`pbench runs`, `stop`, `merge` and `tui`: watch and manage the runs in the output folder."""

import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

import click

from pbench.cli import options
from pbench.config import index_file, shown
from pbench.errors import Refusal


@click.command("runs")
@options.output_dir
@options.as_json
def runs_command(output_dir: Path, as_json: bool) -> None:
    """List runs, with their state, progress, spend and time left.

    \b
    Example:
      pbench runs --json
    """
    from msgspec import to_builtins

    from pbench.cli.terminal import out, print_json, print_wide, say, warn
    from pbench.render.runs import IN_DOUBT, runs_table
    from pbench.store.find import list_runs

    runs = list_runs(output_dir)
    if as_json:
        print_json(to_builtins(runs))
    elif runs:
        print_wide(lambda _width: runs_table(runs))
        if any(run.in_doubt for run in runs):
            out.print(IN_DOUBT, soft_wrap=True)
    else:
        say(f"There are no runs in {shown(output_dir)}. Try: pbench run -m simulated")
    for run in runs:
        if run.state == "damaged":
            warn(str(run.message))


@click.command("stop")
@click.argument("run")
@options.output_dir
def stop_command(run: str, output_dir: Path) -> None:
    """Stop a run or a study cleanly.

    It sends no more requests, waits for those in flight, and can be resumed. Runs that were started together stop
    together.

    \b
    Examples:
      pbench stop latest
      pbench stop mitigations.toml
    """
    from pbench.cli.terminal import say
    from pbench.config import shown
    from pbench.launch.detached import await_stop, request_stop
    from pbench.store.resolve import named_studies, resolve_run, resolve_runs
    from pbench.store.study import studies_by_run

    runs, studies = resolve_runs([run], output_dir), studies_by_run(output_dir)
    homes = {home[0].name if (home := studies.get(str(one.run_id))) else None for one in runs}
    if len(runs) > 1 and (None in homes or len(homes) > 1) and not named_studies([run], output_dir):
        runs = [resolve_run(run, output_dir)]
    running = [one for one in runs if request_stop(one.folder)]
    if not running:
        say(f"{run} is not running.")
        return
    say("Stopping once the replies in flight are in. Ctrl-C ends only this waiting.")
    for one in running:
        await_stop(one.folder)
    study, _ = studies.get(str(running[0].run_id), (None, None))
    resume = ["study", shown(Path(study.file))] if study else ["run", "--resume", str(running[0].run_id)]
    say(f"Stopped, with every reply saved. To resume: {shlex.join(['pbench', *resume])}")


@click.command("merge")
@options.runs
@options.output_dir
@options.log_dir
@options.db
@options.as_json
@click.pass_context
def merge_command(
    ctx: click.Context, runs: tuple[str, ...], output_dir: Path, log_dir: Path, db: Path | None, as_json: bool
) -> None:
    """Join the shards of a run into one.

    RUN may also be a folder, which stands for the shards under it. The shards are left as they are.

    \b
    Example:
      pbench merge evaluation/output/results/Qwen-Qwen3-8B/my-job
    """
    from pbench.cli.index import refresh_index_afterwards
    from pbench.cli.scores import print_run_scores
    from pbench.cli.terminal import err, out, print_facts
    from pbench.runner.merge import merge, shards_named
    from pbench.store.status import read_status

    merged = merge(shards_named(runs, output_dir), output_dir, log_dir)
    print_run_scores([merged], output_dir, as_json)
    print_facts(err if as_json else out, [("Run", merged.info.run_id), ("Results", shown(merged.results_file))])
    refresh_index_afterwards(output_dir, log_dir, db or index_file(output_dir))
    ctx.exit(0 if read_status(merged).state == "finished" else 1)


@click.command("tui")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@options.output_dir
@options.log_dir
@options.db
@options.data_dir
def tui_command(runs: tuple[str, ...], output_dir: Path, log_dir: Path, db: Path | None, data_dir: Path) -> None:
    """Start, watch and read runs in the terminal. Leaving it never stops a run.

    With RUN, it opens on those runs, that study, that zip or, as RUN:SEQUENCE, that episode.

    \b
    Examples:
      pbench tui runs.zip
      ssh -t lab-machine pbench tui
    """
    from pbench.cli.terminal import err
    from pbench_tui.app import PbenchApp, open_named
    from pbench_tui.workspace import Workspace

    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Refusal("The TUI needs a terminal. Over SSH, use `ssh -t`; in a container, `docker run -it`.")
    workspace = Workspace(output_dir, log_dir, db, data_dir)
    with err.status("Opening the runs") if runs else nullcontext():
        first = open_named(workspace, runs) if runs else None
    app = PbenchApp(workspace, first)
    app.run_alone()
    sys.exit(app.return_code)
