import sys

import click


@click.command("execute", hidden=True)
@click.option("--report", is_flag=True, help="Show nothing, and report to a launcher outside the container.")
@click.option("--describe", is_flag=True, help="Only report which code this is.")
@click.option("--json", "as_json", is_flag=True)
@click.pass_context
def command(ctx: click.Context, report: bool, describe: bool, as_json: bool) -> None:
    """Execute the prepared job on standard input. For launchers, not for people."""
    from pbench.launch.worker import describe_self, execute_and_report

    if describe:
        describe_self()
    elif report:
        execute_and_report()
    else:
        ctx.exit(_execute_and_show(as_json))


def _execute_and_show(as_json: bool) -> int:
    from pbench.cli.ending import report_ending
    from pbench.cli.running import execute_with_progress, exit_on_sigterm
    from pbench.errors import Refusal
    from pbench.files import from_json
    from pbench.launch.messages import Handover

    exit_on_sigterm()
    try:
        job = from_json(sys.stdin.buffer.readline(), Handover).job
    except ValueError:
        raise Refusal("`pbench execute` is for pbench's own launchers. Use `pbench run`.") from None
    return report_ending(job, execute_with_progress(job), as_json)
