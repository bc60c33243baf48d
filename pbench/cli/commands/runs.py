from pathlib import Path

import click

from pbench.cli import options


@click.command("runs")
@options.output_dir
@options.as_json
def command(output_dir: Path, as_json: bool) -> None:
    """List runs, with their state, progress, spend and time left.

    \b
    Example:
      pbench runs --json
    """
    from msgspec import to_builtins

    from pbench.cli.terminal import out, print_json, say, warn
    from pbench.config import shown
    from pbench.render.runs import IN_DOUBT, runs_table
    from pbench.store.find import list_runs

    runs = list_runs(output_dir)
    if as_json:
        print_json(to_builtins(runs))
    elif runs:
        out.print(runs_table(runs), width=None if out.is_terminal else 1000, crop=False)
        if any(run.in_doubt for run in runs):
            out.print(IN_DOUBT, soft_wrap=True)
    else:
        say(f"There are no runs in {shown(output_dir)}. Try: pbench run -m simulated")
    for run in runs:
        if run.state == "damaged":
            warn(str(run.message))
