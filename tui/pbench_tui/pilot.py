"""Offers a pilot of each untried model, runs them, and shows what they found."""

from collections.abc import Sequence

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from pbench.files import from_json
from pbench.launch.detached import run_pbench
from pbench.render.pilot import Finding
from pbench.runner.settings import PILOT_EPISODES, RunSettings, run_arguments
from pbench.text import one_line, printable
from pbench_tui.base_app import BaseApp
from pbench_tui.dialogs import Choose, Message


async def offer_pilots(app: BaseApp, pilots: Sequence[RunSettings]) -> bool:
    """Runs the pilots if the user wishes, and says whether they chose to go on without them."""
    episodes = f"{PILOT_EPISODES} paid episodes{' a model' * (len(pilots) > 1)}"
    choices = [f"Run the pilot: {episodes}, which the run keeps", "Skip it"]
    question = "A pilot shows whether the model works here, and what it really costs."
    choice = await app.push_screen_wait(Choose(question, choices))
    if choice == 0:
        found = []
        for number, settings in enumerate(pilots, 1):
            of = f" ({number} of {len(pilots)})" * (len(pilots) > 1)
            app.show_activity(f"Running the pilot of {settings.model_name}{of}…")
            found.append((one_line(settings.model_name or ""), await _findings(settings)))
        app.show_activity("")
        app.push_screen(_report(found, app.current_theme.error or "red"))
    return bool(choice == 1)


async def _findings(settings: RunSettings) -> list[Finding]:
    given = {name: value for name, value in settings.given().items() if value is not None}
    flags, environment = run_arguments(RunSettings.parse(**given | {"check": True}))
    ended = await run_pbench(["run", *flags, "--json"], environment, outlives=True)
    try:
        findings: list[Finding] = from_json(ended.output, list[Finding])
    except ValueError:  # it was refused, or it halted
        findings = []
    return findings or [Finding("Did not finish", False, ended.error)]


def _report(found: Sequence[tuple[str, list[Finding]]], colour: str) -> Message:
    """Puts the problems first, since a small terminal has room for only one model's findings."""
    failed = [model for model, findings in found if not all(one.ok for one in findings)]
    page = Table.grid(padding=(1, 0))
    for model, findings in sorted(found, key=lambda one: one[0] not in failed):
        table = Table.grid(Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for one in sorted(findings, key=lambda one: one.ok):
            verdict = Text("ok") if one.ok else Text("PROBLEM", f"bold {colour}")
            table.add_row(verdict, Text(one.topic), Text(printable(one.text)))
        page.add_row(Group(Text(model, "bold"), table))
    if failed:
        return Message(f"The pilot found a problem with {', '.join(failed)}.", page)
    return Message("The pilot found no problem. Close this, and Ctrl-S starts the rest.", page)
