from pathlib import Path

import click

from pbench.cli import options


@click.command("report")
@options.runs
@options.output_file("report.html")
@options.output_dir
@options.log_dir
@options.input_dir
def command(runs: tuple[str, ...], output: Path, output_dir: Path, log_dir: Path, input_dir: Path | None) -> None:
    """Write a page with plots, caveats and provenance. It works offline.

    \b
    Example:
      pbench report 3f9a 81c2 -o report.html
    """
    from pbench.cli.named_runs import named_runs
    from pbench.cli.terminal import say
    from pbench.errors import Refusal
    from pbench.files import replacing
    from pbench.render.page import report_page

    page = report_page(named_runs(runs, output_dir, log_dir, input_dir))
    try:
        with replacing(output) as file:
            file.write(page.encode())
    except OSError as error:
        raise Refusal(f"Cannot write {output}: {error.strerror}.") from None
    say(f"Wrote {output}")
