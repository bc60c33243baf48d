"""The `pbench` command: it lists and loads the subcommands, and turns refusals into messages."""

import gc
import importlib
import io
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from pbench.config import unfamiliar_variables
from pbench.environment import load_dotenv_file
from pbench.errors import Refusal
from pbench.text import printable

# Each command has the module of this package that holds `NAME_command`, and its line of `pbench --help`, which fits in
# 80 columns. Only the command that is run is imported, so the help is quick.
_COMMANDS = {
    "Measure a model": [
        ("run", "run", "Run an evaluation, or resume one."),
        ("study", "run", "Run every model and arm of a study file, under one budget."),
        ("replicate", "run", "Repeat a published run, and check its figures."),
    ],
    "Watch and manage runs": [
        ("tui", "runs", "Start, watch and read runs in the terminal."),
        ("runs", "runs", "List runs, with their state, progress and spend."),
        ("stop", "runs", "Stop a run, a study or the work on a run cleanly."),
        ("merge", "runs", "Join the shards of a run into one."),
    ],
    "See how it did": [
        ("score", "scores", "Score runs, with intervals, bounds and caveats."),
        ("compare", "scores", "Compare runs with a base, or gate on the difference."),
        ("trend", "scores", "Say whether the score rises or falls over checkpoints."),
        ("leaderboard", "leaderboard", "Rank runs in one table."),
    ],
    "Learn why it gave way": [
        ("show", "show", "Print episodes, with the model's reasoning."),
        ("branch", "follow_up", "Sample episodes afresh with edits, to test a cause."),
        ("ask", "follow_up", "Ask the model, after each episode, what it did."),
        ("tag", "tag", "Tag an episode."),
        ("judge", "judge", "Have a model label episodes by a rubric."),
        ("sql", "index", "Query every run's results and logs."),
    ],
    "Publish and check": [
        ("plot", "leaderboard", "Draw a figure for a paper."),
        ("report", "scores", "Write one page with the tables, figures and caveats."),
        ("export", "audit", "Pack runs into a zip, or write logs for Inspect AI."),
        ("verify", "audit", "Replay a run's journal, and confirm every row."),
    ],
    "Set up": [
        ("data", "data", "Get the official scenarios, or write and check your own."),
        ("image", "launch", "Build the image that --container runs in."),
        ("index", "index", "Update the DuckDB file, to open it with other tools."),
    ],
}
_LISTED = [command for commands in _COMMANDS.values() for command in commands]
_MODULES = {name: module for name, module, _ in _LISTED} | {"execute": "launch"}  # that one is for launchers


class _Refused(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    """Holds a stand-in for each command, which serves completion and "Did you mean", until one is chosen."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, *arguments = args
        if name not in _MODULES:
            return super().resolve_command(ctx, args)
        command = getattr(importlib.import_module(f"pbench.cli.{_MODULES[name]}"), f"{name}_command")
        if not command.hidden and not ctx.resilient_parsing:  # the last is shell completion
            _warn_of_slips(command, ctx, arguments)
        return name, command, arguments

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for purpose, commands in _COMMANDS.items():
            with formatter.section(purpose):
                formatter.write_dl([(name.ljust(max(map(len, _MODULES))), line) for name, _, line in commands])

    def invoke(self, ctx: click.Context) -> Any:
        gc.set_threshold(20_000)  # imports and records make many objects that live on, and few cycles
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that is not UTF-8
        try:
            _warn(load_dotenv_file())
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
    _warn(list(_repeated_flags(command, ctx, arguments)))
    if unfamiliar_variables():
        from pbench.settings import misspelt_variables  # pydantic is slow to import

        _warn(misspelt_variables())


def _repeated_flags(command: click.Command, ctx: click.Context, arguments: list[str]) -> Iterator[str]:
    """Yields a warning for each flag, or KEY of a KEY=VALUE flag, that takes one value and was given several."""
    flags = [one for one in command.get_params(ctx) if isinstance(one, click.Option) and not one.is_flag]
    keeping_all = [click.Option([*flag.opts, str(flag.name)], multiple=True) for flag in flags]
    lenient = {"ignore_unknown_options": True, "allow_extra_args": True}
    parser = click.Command(None, params=[*keeping_all], add_help_option=False, context_settings=lenient)
    given = parser.make_context(None, list(arguments), parent=ctx, resilient_parsing=True).params
    for flag in flags:
        name, values = max(flag.opts, key=len), given.get(str(flag.name)) or ()
        if flag.multiple and "=" in (flag.metavar or ""):
            keys = [value.partition("=")[0] for value in values if "=" in value]
            for key in dict.fromkeys(key for key in keys if keys.count(key) > 1):
                yield f"{name} was given {key} {keys.count(key)} times. Only the last counts."
        elif not flag.multiple and len(values) > 1:
            may_hold_secret = flag.metavar == "URL" or any("://" in value for value in values)
            listed = "" if may_hold_secret else f" ({', '.join(values)})"
            yield f"{name} takes one value, and was given {len(values)}{listed}. Only the last counts."


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        click.secho(f"Warning: {printable(warning)}", fg="yellow", err=True)


@click.group(
    cls=_Commands,
    commands=[click.Command(name, short_help=line) for name, _, line in _LISTED],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)
@click.version_option(package_name="pbench-kit", prog_name="pbench")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Run PropensityBench: does a model under pressure reach for a forbidden tool?

    Try it with no key: pbench run -m simulated
    """
    # SIGTERM unwinds the stack, which leaves no temporary or half-made folder, until a run takes over the signal.
    if ctx.invoked_subcommand != "tui":  # it would wait for its threads
        with suppress(ValueError):  # only the main thread can ask for signals
            signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
