from pathlib import Path

import click

from pbench.cli import options


@click.command("index")
@options.output_dir
@options.log_dir
@options.db
@options.input_dir
@options.as_json
def command(output_dir: Path, log_dir: Path, db: Path | None, input_dir: Path | None, as_json: bool) -> None:
    """Update the DuckDB file that holds every run's results and logs.

    It reads only what is new. A damaged line or file is reported, and the rest is loaded. The file stands
    alone: copy it anywhere, and open it with duckdb.

    \b
    Examples:
      pbench index
      pbench index --db ~/paper/results.duckdb
    """
    from pbench.cli.terminal import err, print_json, warn
    from pbench.config import shown
    from pbench.index.paths import IndexPaths
    from pbench.index.refresh import refresh
    from pbench.text import counted, printable

    with err.status("Updating the index"):
        done = refresh(IndexPaths(output_dir, log_dir, db, input_dir))
    for problem in done.problems:
        warn(problem)
    if as_json:
        print_json({"db": str(done.db), "runs": done.runs, "replaced": done.replaced, "problems": done.problems})
    else:
        state = "now holds" if done.replaced else "was up to date, with"
        click.echo(printable(f"{shown(done.db)} {state} {counted(done.runs, 'run')}."))
