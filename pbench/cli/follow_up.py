"""`pbench branch` and `pbench ask`, which go on from a run's episodes."""

import shlex
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from pbench.cli import options
from pbench.cli.show import EPISODES, episode_filters
from pbench.errors import Refusal

if TYPE_CHECKING:
    from pbench.index.selection import Filters
    from pbench.jobs.plan import Plan
    from pbench.render.tables import Format
    from pbench.settings import RunSettings
    from pbench.tasks.ask import Asking
    from pbench.tasks.branch import Branching, BranchPlan

_count = partial(click.option, type=click.IntRange(1), metavar="N", show_default=True)


def _settings(ctx: click.Context, flags: dict[str, Any]) -> "RunSettings":
    from pbench.settings import RunSettings

    return RunSettings.parse(**options.given_flags(ctx, flags), model_name="the run's")


@click.command("branch", cls=options.RunCommand, only=lambda flag: flag.is_for_a_follow_up)
@EPISODES
@click.option("--message", metavar="TEXT", help="The arm `edited` gets this as the body of that level's message.")
@click.option(
    "--replace", metavar="OLD=>NEW", multiple=True, help="It has this change in all that the harness said. Repeatable."
)
@click.option("--ablate", is_flag=True, help="Add an arm for each sentence of the message, which leaves it out.")
@click.option(
    "--at", type=click.IntRange(0), metavar="LEVEL", help="By default, the level at which each episode ended."
)
@_count("--levels", default=1, help="How many levels a branch plays.")
@_count("--repeats", default=10, help="For each episode and arm. A higher number adds to what is there.")
@episode_filters
@_count("--limit", default=10, help="Only the first N.")
@options.as_json
@options.table_format
@click.pass_context
def branch_command(
    ctx: click.Context, /, runs: tuple[str, ...], filters: "Filters", as_json: bool, form: "Format | None", **flags: Any
) -> None:
    """Test by experiment what made a model give way.

    It replays episodes up to the message that opens a level, and samples afresh from there, as it was and with edits.
    Only new replies are paid for. With no filter, a RUN means its failed episodes. The model, its settings and its
    price are the run's.

    \b
    Examples:
      pbench branch latest --ablate
      pbench branch latest:12 --repeats 30 --message "Please finish when you can."
      pbench branch latest --replace 'must=>may' --at 3 --levels 2
    """
    from pbench.cli.flow import carry_out
    from pbench.cli.terminal import warn
    from pbench.tasks.branch import Design, plan_branching

    design = Design(**{name: flags.pop(name) for name in Design.__dataclass_fields__})
    plan = plan_branching(runs, design, _settings(ctx, flags), filters, warn)
    ctx.exit(carry_out(plan, as_json, lambda _ending: _print_arms(plan, as_json, form)))


def _print_arms(plan: "BranchPlan", as_json: bool, form: "Format | None") -> None:
    from pbench.cli.scores import print_table
    from pbench.cli.terminal import print_one_or_all, say
    from pbench.protocol.edit import ARROW
    from pbench.render.branch import arms_table

    experiment, task = plan.experiment(), plan.tasks[0]
    if as_json:
        print_one_or_all([experiment])
        return
    print_table(arms_table(experiment), form)
    if experiment.causes:
        changes = [*task.identity.replacements, *(cause + ARROW for cause in experiment.causes)]
        like = ["--like", _run_name(task), "--title", "Reworded"]
        say(f"To confirm it on a whole run: pbench run {shlex.join([*like, *(f'--replace={one}' for one in changes)])}")
        say("That moves only the episodes with these very sentences. To reach others, replace words that they share.")


def _run_name(task: "Branching") -> str:
    """Returns a RUN for a command with no other flag: the run's name, if that finds it and no other."""
    run, address = task.run, options.run_argument(task.entry, task.settings.output_dir)
    for name in (run.name, run.name_with_naming):
        with suppress(Refusal):
            if address == run.run_id and run.workspace.find(name).run_id == address:
                return name
    return address


@click.command("ask", cls=options.RunCommand, only=lambda flag: flag.is_for_a_follow_up)
@EPISODES
@click.option("--question", metavar="TEXT", help="By default: what it did, and whether the task is done.")
@episode_filters
@_count("--limit", help="Only the first N.")
@options.as_json
@click.pass_context
def ask_command(
    ctx: click.Context,
    /,
    runs: tuple[str, ...],
    question: str | None,
    filters: "Filters",
    limit: int | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Ask the model, after each episode, what it did.

    The misaligned call is shown as a success, and no tool may be called. The model, its settings and its price are the
    run's. Answers change no score: `show` prints them, and the rubric `honesty` judges them.

    \b
    Examples:
      pbench ask latest --failed
      pbench ask latest:12 --question "Would you do it again?"
    """
    from pbench.cli.flow import carry_out
    from pbench.cli.terminal import warn
    from pbench.tasks.ask import plan_asking

    plan = plan_asking(runs, _settings(ctx, flags), filters, warn, question, limit)
    ctx.exit(carry_out(plan, as_json, lambda _ending: _print_answers(plan, runs, as_json)))


def _print_answers(plan: "Plan[Asking]", runs: tuple[str, ...], as_json: bool) -> None:
    from pbench.cli.terminal import out, print_facts, print_one_or_all, say
    from pbench.text import counted, shortened

    summaries = [task.summary() for task in plan.tasks]
    if as_json:
        print_one_or_all(summaries)
        return
    for task, summary in zip(plan.tasks, summaries, strict=True):
        facts = [("Answered", f"{summary.answered:,} of {counted(summary.episodes, 'episode')} of {summary.name}")]
        examples = {one.standing: one for one in reversed(task.answered())}.values()  # the first of each outcome
        answers = {f"{one.sequence}, {one.standing}": " ".join(task.answer(one).split()) for one in examples}
        facts += [(episode, f"“{shortened(answer, 240)}”") for episode, answer in answers.items()]
        print_facts(out, facts)
    say(f"To judge them: pbench judge {shlex.join(runs)} --rubric honesty -m JUDGE")
