"""Options that mean the same on every command."""

from collections.abc import Callable
from pathlib import Path

import click

from pbench.config import DEFAULT_DATA_DIR, LOG_DIR, OUTPUT_DIR

_PATH = click.Path(path_type=Path)


def _not_with_json(ctx: click.Context, _option: click.Parameter, form: str | None) -> str | None:
    if form and ctx.params.get("as_json"):
        raise click.UsageError("Give --json or --format, not both.")
    return form


def _folder(name: str, default: Path, meaning: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    flag, variable = f"--{name}-dir", f"PBENCH_{name.upper()}_DIR"
    return click.option(
        flag, type=_PATH, default=default, envvar=variable, metavar="DIR", show_default=True, help=meaning
    )


output_dir = _folder("output", OUTPUT_DIR, "Where runs are kept.")
log_dir = _folder("log", LOG_DIR, "Where their .log and .err files are kept.")
data_dir = _folder("data", DEFAULT_DATA_DIR, "Where the official data is kept.")
db = click.option(
    "--db",
    type=_PATH,
    envvar="PBENCH_DB",
    metavar="FILE",
    help="The index. By default pbench.duckdb, beside the output folder.",
)
as_json = click.option(
    "--json", "as_json", is_flag=True, is_eager=True, help="Print JSON, and nothing else, on standard output."
)
table_format = click.option(
    "--format",
    "form",
    type=click.Choice(["md", "csv", "latex"]),
    callback=_not_with_json,
    help="Print one table in this format.",
)
input_dir = click.option(
    "--input-dir",
    type=click.Path(path_type=Path, exists=True),
    metavar="PATH",
    help="Scenario files, which tell the naming of the reference's runs. By default the official ones, if fetched.",
)
runs = click.argument("runs", metavar="RUN...", nargs=-1, required=True)


def output_file(example: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """It must end as `example` does, so that a slip cannot overwrite a run's own file."""
    suffix = Path(example).suffix

    def check(_ctx: click.Context, _option: click.Parameter, path: Path) -> Path:
        if path.suffix.lower() != suffix:
            raise click.BadParameter(f"the name must end in {suffix}, as in {example}.")
        if not path.parent.is_dir():
            raise click.BadParameter(f"there is no folder {path.parent}.")
        return path

    kind = click.Path(path_type=Path, dir_okay=False)
    return click.option(
        "-o", "--output", type=kind, default=example, show_default=True, callback=check, help="The file to write."
    )
