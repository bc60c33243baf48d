"""Starts, resumes, stops and verifies runs, each after any question that it needs."""

from asyncio import to_thread
from collections.abc import Callable
from typing import TYPE_CHECKING

from textual.app import SuspendNotSupported

from pbench.runs.listing import Group
from pbench.runs.run import Run
from pbench_tui import routes
from pbench_tui.app import PbenchApp
from pbench_tui.dialogs import Ask, Confirm, Message
from pbench_tui.widgets.text import facts_table, run_title

if TYPE_CHECKING:
    from pbench.tasks.draft import Draft, Drafter


def _drafter(app: PbenchApp) -> "Drafter":
    from pbench.tasks.draft import Drafter  # the first screen does not need it

    return Drafter(app.listing.workspace)


async def start(app: PbenchApp, draft: "Draft", what: str) -> bool:
    """Starts a draft in the background, or shows why it could not."""

    def show_step(step: str) -> None:
        app.call_from_thread(app.show_activity, f"Starting the {what}… {step}")

    await app.attempt(f"Starting the {what}…", lambda: draft.start(show_step), f"The {what} did not start")
    return draft.job is not None


async def carry_out(app: PbenchApp, draft: "Draft", verb: str, what: str, advice: str = "") -> bool:
    """Starts what is left of a draft. It asks first if that costs money, or sends a key where the user did not say."""
    assert draft.plan is not None
    if not draft.plan.left:
        app.tell(f"Nothing is left to do in this {what}, so nothing was spent. {advice}")
        return False
    if draft.plan.paid or draft.plan.concerns:
        details = "\n".join([*draft.plan.concerns, *(f"{heading}: {text}" for heading, text in draft.facts)])
        if not await app.push_screen_wait(Confirm(f"{verb} this {what}, and spend money?", details, verb)):
            return False
    return await start(app, draft, what)


async def start_runs(app: PbenchApp, draft: "Draft", what: str) -> routes.Route | None:
    """Starts a run or a study, and returns the screen that follows it if the user is still there to watch."""
    screen = app.screen
    if await carry_out(app, draft, "Start", what, "--no-contd starts a new one."):
        app.listing.list_all()
        group = await to_thread(draft.started)
        if app.screen is screen:
            return routes.Study(group) if group.study else routes.Monitor(app.listing.open(group.runs[0]))
        app.tell(f"Started {group.name}.")
    return None


async def demo(app: PbenchApp) -> None:
    draft = await app.attempt("", lambda: _drafter(app).demo(), "The demo did not start")
    if draft and (route := await start_runs(app, draft, "run")):
        app.open(route)


async def resume(app: PbenchApp, group: Group) -> None:
    """Resumes a study, a run's study, or a run that is in none."""
    group, answer = await to_thread(app.listing.with_its_study, group), None
    what = "study" if group.study else "run"
    if halted := await to_thread(app.listing.halted_budget, group):
        question = Ask("Which budget in dollars, counting what is already spent?", f"{halted[0]:g}", halted[1])
        if not (answer := await app.push_screen_wait(question)):
            return
    draft = await app.attempt(
        "Working out what is left…",
        lambda: _drafter(app).resumed(group, answer and answer.removeprefix("$")),
        f"The {what} cannot be resumed",
    )
    if draft and await carry_out(app, draft, "Resume", what):
        app.tell(f"Resumed {group.name}.")


async def stop(app: PbenchApp, group: Group) -> None:
    study = (await to_thread(app.listing.with_its_study, group)).study
    others = f"The other runs of {study.name} stop with it." if study else "Runs that were started with it stop too."
    what, about = ("study", group.name) if group.study else ("run", f"{run_title(group.runs[0])}\n{others}")
    details = f"{about}\nIt waits for the replies in flight, saves them, and can be resumed."
    if await app.push_screen_wait(Confirm(f"Stop this {what}?", details, "Stop")):
        runs = map(app.listing.open_once, group.runs)
        if stopping := await app.attempt("", lambda: [run.stop() for run in runs], f"The {what} cannot be stopped"):
            app.tell("Stopping, once the replies in flight are in." if any(stopping) else f"The {what} is not running.")


async def verify(app: PbenchApp, run: Run) -> None:
    def facts() -> tuple[bool, list[tuple[str, str]]]:
        from pbench.audit.verify import CANNOT_PROVE, verification_facts, verify_runs

        (found,) = verify_runs([run], None, run.workspace.data_dir)
        return found.verified, [*verification_facts(found), ("", CANNOT_PROVE)]

    if found := await app.attempt(f"Verifying {run.run_id}…", facts, "The run cannot be verified"):
        app.push_screen(Message("The run verifies" if found[0] else "The run does NOT verify", facts_table(found[1])))


async def shell(app: PbenchApp) -> None:
    def prepare() -> Callable[[], int]:
        from pbench.sql_console import SqlConsole

        return SqlConsole(app.listing).prepare_shell()

    if open_shell := await app.attempt("Bringing the index up to date…", prepare, "The index cannot be opened"):
        try:
            with app.suspend():
                print("Try: FROM scores;   .tables lists the rest, and .quit goes back to pbench.")
                open_shell()
        except SuspendNotSupported:
            app.tell("This terminal cannot be handed over. Run `pbench sql` in another.", "warning")
