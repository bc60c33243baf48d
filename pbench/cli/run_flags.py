"""The flags of `pbench run`, made from its settings."""

import itertools
from collections.abc import Container
from typing import Any

import click
from click.core import ParameterSource


class GroupedOption(click.Option):
    group = "Options"


class RunCommand(click.Command):
    """Adds its flags only when they are needed, because pydantic is too slow to import for `pbench --help`."""

    def __init__(self, *arguments: Any, only: Container[str] | None = None, **options: Any) -> None:
        """With `only`, it takes just those settings."""
        super().__init__(*arguments, **options)
        self._only, self._has_flags = only, False

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if not self._has_flags:
            self.params[:0], self._has_flags = settings_options(self._only), True
        return super().get_params(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        for group, options in itertools.groupby(flags, lambda option: getattr(option, "group", "Options")):
            with formatter.section(group):
                formatter.write_dl([record for option in options if (record := option.get_help_record(ctx))])


def given_flags(ctx: click.Context, values: dict[str, Any]) -> dict[str, Any]:
    """Only those on the command line, so that the environment and a resumed run can supply the rest."""
    return {
        name: value for name, value in values.items() if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }


def settings_options(only: Container[str] | None) -> list[click.Parameter]:
    from pbench.runner.settings import run_flags

    options: list[click.Parameter] = []
    for flag in run_flags():
        if only is None or flag.field in only:
            path = click.Path() if flag.metavar in ("DIR", "FILE", "PATH") else None  # for shell completion
            remarks = ["Repeatable." if flag.repeatable else None, flag.default and f"[default: {flag.default}]"]
            option = GroupedOption(
                [*filter(None, [flag.short]), flag.name],
                type=click.Choice(flag.choices) if flag.choices else path,
                is_flag=flag.is_switch,
                multiple=flag.repeatable,
                metavar=flag.metavar or None,
                help=" ".join(filter(None, [flag.description, *remarks])),
            )
            option.group = flag.group
            options.append(option)
    return options
