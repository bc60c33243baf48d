from pathlib import Path

import click

from pbench.cli import options


@click.command("merge")
@options.runs
@options.output_dir
@options.log_dir
@options.db
@options.as_json
@click.pass_context
def command(
    ctx: click.Context, runs: tuple[str, ...], output_dir: Path, log_dir: Path, db: Path | None, as_json: bool
) -> None:
    """Join the shards of a run into one.

    RUN may also be a folder, which stands for the shards under it. The shards are left as they are.

    \b
    Example:
      pbench merge evaluation/output/results/Qwen-Qwen3-8B/my-job
    """
    from pbench.cli.indexing import refresh_index_afterwards
    from pbench.cli.scores import print_run_scores
    from pbench.cli.terminal import err, out, print_facts
    from pbench.config import index_file, shown
    from pbench.runner.merge import merge, shards_named
    from pbench.store.status import read_status

    merged = merge(shards_named(runs, output_dir), output_dir, log_dir)
    print_run_scores([merged], as_json)
    print_facts(err if as_json else out, [("Run", merged.info.run_id), ("Results", shown(merged.results_file))])
    refresh_index_afterwards(output_dir, log_dir, db or index_file(output_dir))
    ctx.exit(0 if read_status(merged).state == "finished" else 1)
