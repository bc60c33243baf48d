"""What a key can set going. The heavy ones are the CLI's own commands, each in a process of its own."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pbench.errors import Refusal
from pbench.launch.detached import request_stop, run_pbench
from pbench.store.find import Listed, list_run
from pbench.store.folder import RunFolder
from pbench_tui.background import in_background
from pbench_tui.screens.base import run_title, view_of
from pbench_tui.screens.dialogs import Confirm, Message

if TYPE_CHECKING:
    from pbench_tui.app import PbenchApp


async def start(app: "PbenchApp", flags: Sequence[str], environment: Mapping[str, str] | None = None) -> Listed | None:
    """Detached. The first of the runs that it began, or None once the user has been told why there is none."""
    home = app.screen
    ended = await run_pbench(
        ["run", *flags, "--detach", "--yes", "--json"],
        environment,
        on_line=lambda line: app.show_errand(f"Starting: {line}"),
        outlives=True,
    )
    app.show_errand("")
    if ended.code:
        app.push_screen(Message("It did not start", ended.error))
        return None
    answer = json.loads(ended.output)
    first = answer[0] if isinstance(answer, list) else answer
    if not first["started"]:
        app.tell("Nothing was left to do: this run has already finished. --no-contd starts a new one.")
        return None
    run = await in_background(lambda: list_run(RunFolder(Path(first["path"])), app.workspace.output_dir))
    if app.screen is not home:  # they have gone on to something else, and must not be pulled away
        app.tell(f"Started {run_title(run)}.")
        return None
    return run


async def agrees_to_spend(app: "PbenchApp", plan: dict[str, Any], verb: str) -> bool:
    if plan["runs"][0]["identity"]["provider"] == "simulated" or not any(run["left"] for run in plan["runs"]):
        return True
    facts = [f"{heading}: {text}" for heading, text in plan["summary"] if heading != "Skipped"]
    details = "\n".join([*facts, *plan["notes"]])
    return bool(await app.push_screen_wait(Confirm(f"{verb} this run, and spend money?", details, verb)))


async def demo(app: "PbenchApp") -> None:
    app.show_errand("Starting the simulated demo…")
    flags = ["-m", "simulated", "--input-dir", "starter", "--use-benign", "both", "--model-arg", "latency=0.08"]
    if run := await start(app, [*flags, "--no-contd", *app.workspace.flags]):
        app.push_screen(view_of(run, "monitor"))


async def resume(app: "PbenchApp", run: Listed) -> None:
    app.show_errand("Working out what is left…")
    flags = ["--resume", run.path, *app.workspace.flags]
    planned = await run_pbench(["run", *flags, "--dry-run", "--json"])
    app.show_errand("")
    if planned.code:
        app.push_screen(Message("It cannot be resumed", planned.error))
    elif await agrees_to_spend(app, json.loads(planned.output), "Resume"):
        began_in_container = RunFolder(Path(run.path)).info.provenance.image is not None
        if await start(app, flags + ["--prefer-container"] * began_in_container):
            app.tell(f"Resumed {run_title(run)}.")


async def stop(app: "PbenchApp", run: Listed) -> None:
    details = f"{run_title(run)}\nIt waits for the replies in flight, saves them, and can be resumed."
    if run.state == "running" and not await app.push_screen_wait(Confirm("Stop this run?", details, "Stop")):
        return
    try:
        stopping = run.state == "running" and request_stop(RunFolder(Path(run.path)))
        app.tell("Stopping, once the replies in flight are in." if stopping else "It is not running.")
    except Refusal as refusal:
        app.tell(str(refusal), "error")


async def verify(app: "PbenchApp", run: Listed) -> None:
    app.show_errand(f"Verifying {run.run_id}…")
    ended = await run_pbench(["verify", f"--data-dir={app.workspace.data_dir}", run.path], {"COLUMNS": "1000"})
    app.show_errand("")
    title = {0: "Verified", 1: "It does NOT verify"}.get(ended.code, "It cannot be verified")
    app.push_screen(Message(title, ended.output or ended.error))


async def shell(app: "PbenchApp") -> None:
    from textual.app import SuspendNotSupported

    from pbench.index.query import open_shell

    app.show_errand("Bringing the index up to date…")
    flags = [flag for flag in app.workspace.flags if not flag.startswith("--data-dir")]
    ended = await run_pbench(["index", *flags], outlives=True)
    app.show_errand("")
    if ended.code not in (0, 1):
        app.push_screen(Message("The index cannot be opened", ended.error))
        return
    try:
        with app.suspend():
            print("Try: FROM scores;   .tables lists the rest, and .quit goes back to pbench.")
            open_shell(app.workspace.index)
    except SuspendNotSupported:
        app.tell("This terminal cannot be handed over. Run `pbench sql` in another.", "warning")
