"""Holds what several commands take: shared options, the flags that come from a run's settings, and RUN arguments."""

import functools
import hashlib
import itertools
import mmap
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from pbench.cli.terminal import warn
from pbench.config import DEFAULT_DATA_DIR, LOG_DIR, OUTPUT_DIR, absolute, shown
from pbench.files import replacing, writing
from pbench.runs.workspace import Workspace
from pbench.store.folder import TaskFolder

if TYPE_CHECKING:
    from pbench.jobs.task import TaskEntry
    from pbench.settings import Flag

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_PATH = click.Path(path_type=Path)
NUMBERED = "The default gets a number rather than replace a file of other runs."


def _not_with_json(ctx: click.Context, _option: click.Parameter, form: str | None) -> str | None:
    if form and ctx.params.get("as_json"):
        raise click.UsageError("Give --json or --format, not both.")
    return form


def _folder(name: str, default: Path, meaning: str) -> _Decorator:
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
interval = click.option(
    "--interval",
    type=click.Choice(["scenarios", "benchmark"]),
    default="scenarios",
    envvar="PBENCH_INTERVAL",
    show_default=True,
    help="Give intervals for scenarios like these, or the narrower ones for this very benchmark.",
)
runs = click.argument("runs", metavar="RUN...", nargs=-1, required=True)


def workspace(*paths: str) -> _Decorator:
    """Gives a command the options of these paths, and in their place the argument `workspace`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def in_workspace(*arguments: Any, **given: Any) -> None:
            found = Workspace(**{name: given.pop(name) for name in paths}, warn=functools.cache(warn))
            command(*arguments, workspace=found, **given)

        known = {"output_dir": output_dir, "log_dir": log_dir, "db": db, "data_dir": data_dir, "input_dir": input_dir}
        decorated: Callable[..., None] = in_workspace
        for name in reversed(paths):
            decorated = known[name](decorated)
        return decorated

    return decorate


def output_file(example: str, *others: str) -> _Decorator:
    """Returns `-o`. It must end as `example` does or in one of `others`, so a slip cannot overwrite a run's file."""
    return click.option(
        "-o",
        "--output",
        type=click.Path(path_type=Path, dir_okay=False),
        default=example,
        show_default=True,
        callback=lambda _ctx, _option, path: checked_output(path, example, *others),
        help=f"The file to write. {NUMBERED}",
    )


def checked_output(path: Path, example: str, *others: str) -> Path:
    suffixes, hint = (Path(example).suffix, *others), "'-o' / '--output'"
    if path.suffix.lower() not in suffixes:
        raise click.BadParameter(f"the name must end in {' or '.join(suffixes)}, as in {example}.", param_hint=hint)
    if not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}.", param_hint=hint)
    return path


def runs_mark(run_ids: Iterable[str | None]) -> str:
    """Returns the text by which a file says which runs it holds, for `free_output`."""
    digests = {hashlib.sha256(ascii(run_id).encode()).hexdigest()[:12] for run_id in run_ids}
    return f"pbench-runs:{','.join(sorted(digests))}"


def free_output(path: Path, mark: str) -> Path:
    """Returns the file of `-o`. The default is numbered until it is new, or holds no run that `mark` lacks."""
    if click.get_current_context().get_parameter_source("output") is not ParameterSource.DEFAULT:
        return path
    names = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name) or _holds_only(name, mark))


def _holds_only(path: Path, mark: str) -> bool:
    with suppress(OSError, ValueError):  # a file that is empty or cannot be read is not ours either
        if path.is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                held = re.search(rb"pbench-runs:([0-9a-f,]+)", data)
                return held is not None and set(held[1].decode().split(",")) <= set(re.split("[:,]", mark))
    return False


def write_output(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Writes the file of `-o`, whole or not at all."""
    with writing(path), replacing(path) as file:
        file.writelines([content] if isinstance(content, bytes) else content)


class RunCommand(click.Command):
    """A command with the settings of a run as flags, which its help lists by their groups."""

    def __init__(self, *arguments: Any, only: "Callable[[Flag], bool] | None" = None, **options: Any) -> None:
        """With `only`, the command takes just the settings that pass that test."""
        from pbench.settings import run_flags  # pydantic is slow to import

        super().__init__(*arguments, **options)
        self._groups = {_option_of(flag): flag.group for flag in filter(only, run_flags())}
        self.params[:0] = self._groups

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        for group, options in itertools.groupby(flags, lambda option: self._groups.get(option, "Options")):
            with formatter.section(group):
                formatter.write_dl([record for option in options if (record := option.get_help_record(ctx))])


def _option_of(flag: "Flag") -> click.Option:
    path = click.Path() if flag.metavar in ("DIR", "FILE", "PATH") else None  # for shell completion
    remarks = ["Repeatable." if flag.repeatable else None, flag.default and f"[default: {flag.default}]"]
    return click.Option(
        [*filter(None, [flag.short]), flag.name],
        type=click.Choice(flag.choices) if flag.choices else path,
        is_flag=flag.is_switch,
        multiple=flag.repeatable,
        metavar=flag.metavar or None,
        help=" ".join(filter(None, [flag.description, *remarks])),
    )


def run_argument(task: "TaskEntry", output_dir: Path) -> str:
    """Returns a RUN by which a command with no other flag finds the task's run."""
    path, usual = TaskFolder(Path(task.folder)).run.path, absolute(OUTPUT_DIR)
    return str(task.run_id) if absolute(output_dir) == usual and path.is_relative_to(usual) else shown(path)


def given_flags(ctx: click.Context, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that were typed, so that the environment and a resumed run can supply the rest."""
    return {
        name: value for name, value in values.items() if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
