from pathlib import Path

import click

from pbench.cli import options


@click.command("export")
@options.runs
@options.output_file("runs.zip")
@options.output_dir
def command(runs: tuple[str, ...], output: Path, output_dir: Path) -> None:
    """Pack runs into a zip that someone else can verify.

    It has their scores, a report and checksums too. Host names, user names, local paths, private endpoints and the
    texts of errors are left out. The scenarios and the wording that the runs used are in it.

    \b
    Example:
      pbench export 3f9a 81c2 -o runs.zip
    """
    from pbench.audit.export import export
    from pbench.cli.named_runs import named_folders
    from pbench.cli.terminal import say

    export(named_folders(runs, output_dir), output)
    say(f"Wrote {output} ({output.stat().st_size / 1e6:,.1f} MB). `pbench verify` and `pbench score` take it as it is.")
