import compileall
import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path

import click

from benchmarks import suites
from benchmarks.measure import ROOT, Workspace

NAMES = sorted(module.name for module in pkgutil.iter_modules(suites.__path__))


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--keep-in", type=click.Path(path_type=Path), help="Keep the data and runs here, to use them again.")
def main(names: tuple[str, ...], keep_in: Path | None) -> None:
    """Run these benchmarks, or all. Exits with 1 if a target is missed."""
    for package in ("pbench", "tui"):
        compileall.compile_dir(ROOT / package, quiet=1)  # as installing would
    missed = False
    with tempfile.TemporaryDirectory() as temporary:
        workspace = Workspace((keep_in or Path(temporary)).absolute())
        workspace.folder.mkdir(parents=True, exist_ok=True)
        for name in names or NAMES:
            click.secho(f"\n{name}", bold=True)
            for figure in importlib.import_module(f"{suites.__name__}.{name}").figures(workspace):
                missed |= not figure.holds
                baseline = f"; baseline: {figure.baseline}" if figure.baseline else ""
                verdict = "ok" if figure.holds else "MISSED"
                click.echo(f"{verdict:7}{figure.what}: {figure.measured} (target: {figure.target}{baseline})")
    sys.exit(missed)


main()
