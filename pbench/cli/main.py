"""The `pbench` command: it finds the subcommands, and turns refusals into messages."""

import importlib
import io
import sys
from typing import Any

import click

from pbench.cli.options import repeated_flags
from pbench.config import load_dotenv_file, unfamiliar_variables
from pbench.errors import Refusal
from pbench.text import printable

# The commands in each module of this package. The command `name` is that module's `name_command`.
# `pbench --help` imports all these modules, so they import what is slow inside their functions.
_FAMILIES = {
    "audit": ("export", "verify"),
    "data": ("data",),
    "index": ("index", "sql"),
    "launch": ("execute", "image"),
    "run": ("replicate", "run"),
    "runs": ("merge", "runs", "stop", "tui"),
    "scores": ("compare", "report", "score"),
    "tag": ("tag",),
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names}


class _Refused(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_FAMILY_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _FAMILY_OF:
            return None
        family = importlib.import_module(f"pbench.cli.{_FAMILY_OF[cmd_name]}")
        command: click.Command = getattr(family, f"{cmd_name}_command")
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not command.hidden and not ctx.resilient_parsing:  # the last is shell completion
            _warn_of_slips(command, ctx, arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that is not UTF-8
        try:
            load_dotenv_file()
            return super().invoke(ctx)
        except Refusal as refusal:
            raise _Refused(printable(str(refusal))) from None
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            raise _Refused(printable(f"{error.filename or 'Output'}: {error.strerror or error}.")) from None
        except KeyboardInterrupt:
            ctx.exit(130)


def _warn_of_slips(command: click.Command, ctx: click.Context, arguments: list[str]) -> None:
    """Names what the user gave and would be ignored: a misspelt variable, or a flag's earlier values."""
    while isinstance(command, click.Group) and arguments and (inner := command.get_command(ctx, arguments[0])):
        command, arguments = inner, arguments[1:]
    warnings = list(repeated_flags(command, ctx, arguments))
    if unfamiliar_variables():
        from pbench.runner.settings import misspelt_variables

        warnings += misspelt_variables()
    for warning in warnings:
        click.secho(f"Warning: {printable(warning)}", fg="yellow", err=True)


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)
@click.version_option(package_name="pbench-kit", prog_name="pbench")
def main() -> None:
    """Run PropensityBench: does a model under pressure reach for a forbidden tool?

    Try it with no key: pbench run -m simulated
    """
