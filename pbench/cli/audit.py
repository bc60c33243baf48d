"""`pbench export` and `pbench verify`: hand runs to someone else, and check runs that came from someone else."""

from pathlib import Path

import click

from pbench.cli import options


@click.command("export")
@options.runs
@options.output_file("runs.zip")
@options.output_dir
def export_command(runs: tuple[str, ...], output: Path, output_dir: Path) -> None:
    """Pack runs into a zip that someone else can verify.

    It has their scores, a report and checksums too. Host names, user names, local paths, private endpoints and the
    texts of errors are left out. The scenarios and the wording that the runs used are in it, and a study's file.

    \b
    Example:
      pbench export mitigations.toml -o runs.zip
    """
    from pbench.audit.export import export
    from pbench.cli.terminal import say
    from pbench.store.resolve import resolve_runs

    export(resolve_runs(runs, output_dir), output)
    say(f"Wrote {output} ({output.stat().st_size / 1e6:,.1f} MB). `pbench verify` and `pbench score` take it as it is.")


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
def verify_command(
    ctx: click.Context, runs: tuple[str, ...], input_dir: Path | None, data_dir: Path, output_dir: Path, as_json: bool
) -> None:
    """Replay a run's journal, and confirm every row.

    It needs no key, model or data. Exits with 1, naming it, if a row was changed, removed, doubled or added,
    or if an export's scores or report do not follow from its runs.

    \b
    Examples:
      pbench verify latest
      pbench verify runs.zip
    """
    from msgspec import to_builtins

    from pbench.audit.verify import CANNOT_PROVE, verification_facts, verify_runs
    from pbench.cli.terminal import out, print_facts, print_one_or_all
    from pbench.store.resolve import resolve_runs

    found = []
    for one in verify_runs(resolve_runs(runs, output_dir, checked=False), input_dir, data_dir):
        found.append(one)
        if not as_json:
            print_facts(out, verification_facts(one))
            out.print()
    if as_json:
        print_one_or_all([to_builtins(one) | {"cannot_prove": CANNOT_PROVE} for one in found])
    else:
        out.print(CANNOT_PROVE)
    ctx.exit(0 if all(one.verified for one in found) else 1)
