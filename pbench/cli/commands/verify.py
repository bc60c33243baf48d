from pathlib import Path

import click

from pbench.cli import options


@click.command("verify")
@options.runs
@click.option(
    "--input-dir",
    type=click.Path(path_type=Path, exists=True),
    metavar="PATH",
    help="Scenario files to check the run's own against. For an official run, by default those that were fetched.",
)
@options.data_dir
@options.output_dir
@options.as_json
@click.pass_context
def command(
    ctx: click.Context, runs: tuple[str, ...], input_dir: Path | None, data_dir: Path, output_dir: Path, as_json: bool
) -> None:
    """Replay a run's journal, and confirm every row.

    It needs no key, model or data. Exits with 1, naming it, if a row was changed, removed, doubled or added.

    \b
    Examples:
      pbench verify 3f9a
      pbench verify runs.zip
    """
    from msgspec import to_builtins

    from pbench.audit.verify import CANNOT_PROVE, data_to_check, verification_facts, verify
    from pbench.cli.named_runs import open_named
    from pbench.cli.terminal import out, print_facts, print_one_or_all

    found = []
    for name in runs:
        opened = open_named(name, output_dir)
        for folder in opened.runs:
            found.append(verify(folder, data_to_check(folder, input_dir, data_dir)).with_problems(opened.problems))
            if not as_json:
                print_facts(out, verification_facts(found[-1]))
                out.print()
    if as_json:
        print_one_or_all([to_builtins(one) | {"cannot_prove": CANNOT_PROVE} for one in found])
    else:
        out.print(CANNOT_PROVE)
    ctx.exit(0 if all(one.verified for one in found) else 1)
