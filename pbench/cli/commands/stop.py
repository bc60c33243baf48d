from pathlib import Path

import click

from pbench.cli import options


@click.command("stop")
@click.argument("run")
@options.output_dir
def command(run: str, output_dir: Path) -> None:
    """Stop a run cleanly.

    It sends no more requests, waits for those in flight, and can be resumed.

    \b
    Example:
      pbench stop 3f9a
    """
    from pbench.cli.terminal import say
    from pbench.launch.detached import await_stop, request_stop
    from pbench.store.find import resolve_run

    folder = resolve_run(run, output_dir)
    if not request_stop(folder):
        say(f"{run} is not running.")
        return
    say("Stopping once the replies in flight are in. Ctrl-C ends only this waiting.")
    await_stop(folder)
    say(f"Stopped, with every reply saved. To resume: pbench run --resume {folder.info.run_id}")
