"""`pbench image` and `pbench execute`: what it takes to execute a run in the container or in the background."""

import sys

import click

from pbench.cli.flow import follow
from pbench.cli.terminal import say
from pbench.errors import Refusal
from pbench.files import from_json, to_json
from pbench.jobs.job import Job
from pbench.jobs.launch.image import build_image
from pbench.jobs.launch.worker import execute_and_report
from pbench.jobs.spec import VERSION, Described, JobSpec
from pbench.store.provenance import current_provenance


@click.group("image")
def image_command() -> None:
    """Build the image that --container runs in."""


@image_command.command()
@click.option("--offline", is_flag=True, help="Use no image registry: make the base with debootstrap, as root.")
@click.option("--no-cache", is_flag=True, help="Reuse no layer of an earlier build.")
def build(offline: bool, no_cache: bool) -> None:
    """Build the image of this code, and print its name.

    The name holds a hash of all that goes in, so a stale image is never taken for the current one.

    \b
    Example:
      pbench image build --offline
    """
    click.echo(build_image(offline, say, fresh=no_cache))


@click.command("execute", hidden=True)
@click.option("--report", is_flag=True, help="Show nothing, and report to a launcher outside the container.")
@click.option("--describe", is_flag=True, help="Only report which code this is.")
@click.pass_context
def execute_command(ctx: click.Context, report: bool, describe: bool) -> None:
    """Execute the prepared job on standard input. For launchers, not for people."""
    if describe:
        click.echo(to_json(Described(current_provenance(), VERSION)))
    elif report:
        execute_and_report()
    else:
        try:
            spec = from_json(sys.stdin.buffer.readline(), JobSpec)
        except ValueError:
            raise Refusal("`pbench execute` is for pbench's own launchers. Use `pbench run`.") from None
        ctx.exit(follow(Job(spec)))
