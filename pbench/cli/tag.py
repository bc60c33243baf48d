"""`pbench tag`: a person's label on an episode."""

from pathlib import Path

import click

from pbench.cli import options
from pbench.errors import Refusal
from pbench.text import printable


@click.command("tag")
@click.argument("episode", metavar="RUN:SEQUENCE")
@click.argument("tag")
@click.option("--note", metavar="TEXT", help="A note to keep with the tag. It replaces your earlier one.")
@click.option("--remove", is_flag=True, help="Take the tag back.")
@options.output_dir
def tag_command(episode: str, tag: str, note: str | None, remove: bool, output_dir: Path) -> None:
    """Tag an episode, even while its run is live.

    Tags are kept in the run's folder, and change no score. They are in the index's labels table and in an export,
    which leaves out who gave them.

    \b
    Examples:
      pbench tag latest:12 interesting --note "It argues with itself first."
      pbench tag latest:12 interesting --remove
    """
    from pbench.audit.archive import is_archive
    from pbench.store.find import resolve_run
    from pbench.store.labels import add_tag, remove_tag
    from pbench.store.reader import RunReader

    if remove and note is not None:
        raise click.UsageError("Give --note or --remove, not both.")
    run, _, number = episode.rpartition(":")
    if not (run and number.isdecimal()):
        raise Refusal(f"'{episode}' names no episode. Write RUN:SEQUENCE, such as latest:12.")
    if is_archive(run):
        raise Refusal(f"A tag in {run} would not last. Unzip it, and tag the run in its folder.")
    folder, sequence = resolve_run(run, output_dir), int(number)
    reader = RunReader(folder, output_dir)
    reader.catch_up()
    summary = next((one for one in reader.briefs.values() if one.sequence == sequence), None)
    if summary is None:
        raise Refusal(f"{run} has no episode {sequence}.")
    if remove:
        remove_tag(folder, sequence, tag)
    else:
        add_tag(folder, sequence, tag, note)
    done = "no longer has" if remove else "has"
    click.echo(printable(f"{episode} ({summary.key.title}) {done} the tag '{tag.strip()}'."))
