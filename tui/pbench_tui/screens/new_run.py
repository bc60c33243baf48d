"""The form that sets up a run, shows what it would take, and starts it."""

import asyncio
import itertools
import json
import shlex
from collections.abc import Iterable
from typing import Any

from rich.text import Text
from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.geometry import Size
from textual.suggester import Suggester, SuggestFromList
from textual.widget import Widget
from textual.widgets import Checkbox, Input, Label, Select, Static

from pbench.launch.detached import run_pbench
from pbench.models.prices import known_models
from pbench.runner.plan import Check, check_data, check_key
from pbench.runner.settings import Flag, InvalidSettings, RunSettings, run_arguments, run_command, run_flags
from pbench.scoring.published import published_table
from pbench.store.records import SIMULATED
from pbench.text import printable
from pbench_tui import commands, routes
from pbench_tui.dialogs import Message
from pbench_tui.page import BACK, Page
from pbench_tui.widgets.text import Line


class _Tick(Checkbox):
    def render(self) -> Content:
        """Textual's own on and off differ only in colour."""
        return Content("[x] on " if self.value else "[ ] off")

    def get_content_width(self, container: Size, viewport: Size) -> int:
        return 9


class Setting(Vertical):
    def __init__(self, flag: Flag, value: str = "", suggester: Suggester | None = None) -> None:
        super().__init__(id=flag.field)
        self.flag, self.mistake = flag, Line(classes="mistake")
        self.control: Input | Select[str] | Checkbox
        if flag.is_switch:
            self.control = _Tick(compact=True)
        elif flag.choices:
            others = [(choice, choice) for choice in flag.choices if choice != flag.default]
            self.control = Select(others, prompt=flag.default or "off", compact=True)
        else:
            hint = flag.default or (f"{flag.metavar} …" if flag.repeatable else flag.metavar)
            self.control = Input(value, placeholder=hint, suggester=suggester, compact=True)
            self.control.cursor_blink = False  # or an idle screen would keep sending

    def compose(self) -> ComposeResult:
        self.mistake.display = False
        yield Horizontal(Label(self.flag.name), self.control)
        yield self.mistake

    @property
    def value(self) -> Any:
        """None if it is left to its default. Raises ValueError on an open quote."""
        if isinstance(self.control, Select):
            return self.control.selection
        if isinstance(self.control, Checkbox):
            return self.control.value or None
        text = self.control.value.strip()
        return (tuple(shlex.split(text)) if self.flag.repeatable else text) or None

    def show_mistake(self, mistake: str) -> None:
        self.mistake.show(Text(printable(f"✗ {mistake}")))
        self.mistake.display = bool(mistake)


_COMMON = ("model_name", "api_base", "use_benign", "sample", "precision", "max_cost", "input_dir", "container")
_OURS_TO_SET = ("dry_run", "yes", "detach")  # the plan is always shown, and a run always detached and asked about
_PAUSE = 0.4  # seconds without a key, before the plan is worked out
_MODEL_NAMES = [SIMULATED, *(row.model_id for row in published_table().models if row.model_id), *known_models()]


class NewRunScreen(Page):
    TITLE = "New run"
    AUTO_FOCUS = "Input"
    HELP = (
        "These are the flags of `pbench run`. → takes the name that is offered; ↑, ↓ and Tab move. "
        "Spaces part the values of a repeatable flag."
    )
    BINDINGS = [
        Binding("ctrl+s", "start", "Start", tooltip="Start it, detached (Enter in a field does too)"),
        Binding("f2", "fetch", "Fetch data", tooltip="Download the official scenarios and wording"),
        Binding("f3", "copy", "Copy command", tooltip="Copy the equivalent command"),
        Binding("f1", "app.help", "Help"),
        Binding("down", "move(1)", show=False, priority=True),
        Binding("up", "move(-1)", show=False, priority=True),
        BACK,
    ]

    def __init__(self, _route: routes.NewRun) -> None:
        super().__init__()
        suggesters: dict[str, Suggester] = {
            "model_name": SuggestFromList(_MODEL_NAMES),
            "input_dir": SuggestFromList(["starter"]),
        }
        self.fields = {
            flag.field: Setting(flag, self.workspace.settings.get(flag.field, ""), suggesters.get(flag.field))
            for flag in run_flags()
            if flag.field not in _OURS_TO_SET
        }
        self.about, self.summary = Line(id="about"), Line()
        self.settings: RunSettings | None = None
        self.plan: dict[str, Any] | None = None
        self._checks: dict[str, Check] = {}
        self._planned = asyncio.Event()

    def compose_body(self) -> Iterable[Widget]:
        form: list[Widget] = [self.fields[name] for name in _COMMON]
        others = (field for name, field in self.fields.items() if name not in _COMMON)
        for group, fields in itertools.groupby(others, lambda field: field.flag.group):
            form += [Static(group, classes="section"), *fields]
        summary = VerticalScroll(self.summary, id="summary", can_focus=False)
        summary.border_title = "What it would do"
        return [Container(VerticalScroll(*form, id="form", can_focus=False), summary, id="body"), self.about]

    def on_mount(self) -> None:
        self._review()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        for field in (node for node in event.widget.ancestors if isinstance(node, Setting)):
            self.about.show(Text(field.flag.description))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "move" or not any(select.expanded for select in self.query(Select))

    def action_move(self, step: int) -> None:
        (self.focus_next if step > 0 else self.focus_previous)()

    @on(Input.Submitted)
    def action_start(self) -> None:
        self.pbench.start_task(self._start, "start")

    def action_fetch(self) -> None:
        self.pbench.start_task(self._fetch, "fetch")

    def action_copy(self) -> None:
        if self.settings:
            self.app.copy_to_clipboard(run_command(self.settings))
            self.pbench.tell("Sent to your terminal's clipboard.")

    @on(Input.Changed)
    @on(Select.Changed)
    @on(Checkbox.Changed)
    def _review(self) -> None:
        self.settings, mistakes = self._read_form()
        self.plan = None
        self._planned.clear()
        for name, field in self.fields.items():
            field.show_mistake(mistakes.get(name, ""))
        self._checks = {"Key": check_key(self.settings), "Data": check_data(self.settings)} if self.settings else {}
        self._work_out_plan(
            "\n".join(why if not name else f"--{name.replace('_', '-')}: {why}" for name, why in mistakes.items())
        )

    def _read_form(self) -> tuple[RunSettings | None, dict[str, str]]:
        given, mistakes = {}, {}
        for name, field in self.fields.items():
            try:
                given[name] = field.value
            except ValueError as error:
                mistakes[name] = f"{error}."
        try:
            settings = RunSettings.parse(**{name: value for name, value in given.items() if value is not None})
        except InvalidSettings as invalid:
            return None, mistakes | invalid.mistakes
        return None if mistakes else settings, mistakes

    @work(exclusive=True, group="plan")
    async def _work_out_plan(self, mistakes: str) -> None:
        if self.settings is None:
            self._show([("", mistakes)])
        elif not self._checks["Data"].ok:
            self._show([])
        else:
            self._show([("Episodes", "working it out…")])
            await asyncio.sleep(_PAUSE)
            flags, environment = run_arguments(self.settings)
            ended = await run_pbench(
                ["run", *(one for one in flags if one != "--fetch"), "--dry-run", "--json"], environment
            )
            if ended.code:
                if (name := ended.refusal.setting) in self.fields:
                    self.fields[str(name)].show_mistake(ended.error)
                self._show([("Refused", ended.error)] if self._checks["Key"].ok or name else [])
            else:
                self.plan = plan = json.loads(ended.output)
                self._show([*plan["summary"], *(("Note", note) for note in plan["notes"])])
        self._planned.set()

    def _show(self, facts: list[tuple[str, str]]) -> None:
        lines = []
        for heading, check in self._checks.items():
            advice = "; F2 fetches them" if heading == "Data" and not check.ok else ""
            text = printable(f"{'✓' if check.ok else '✗'} {check.text}{advice}")
            lines.append(
                Content.assemble((heading.ljust(10), "bold"), (text, "$text-success" if check.ok else "$text-error"))
            )
        facts += [("Command", run_command(self.settings))] if self.settings else []
        lines += [
            Content.assemble((heading.ljust(10) if heading else "", "bold"), printable(text)) for heading, text in facts
        ]
        self.summary.show(Content("\n").join(lines))

    async def _start(self) -> None:
        self.pbench.show_activity("Working out the plan…")
        await self._planned.wait()
        self.pbench.show_activity("")
        settings, plan = self.settings, self.plan
        if not self.is_active:
            return
        if settings is None or plan is None or not self._checks["Key"].ok:
            self.pbench.tell("It cannot start yet: see what is marked.", "warning")
        elif await commands.agrees_to_spend(self.pbench, plan, "Start"):
            flags, environment = run_arguments(settings)
            if settings.check:
                self.pbench.show_activity("Running the pilot…")
                ended = await run_pbench(["run", *flags], environment, outlives=True)
                self.pbench.show_activity("")
                self.app.push_screen(Message("Pilot", ended.output or ended.error))
            elif run := await commands.start(self.pbench, flags, environment):
                self.pbench.replace(routes.Monitor(run))

    async def _fetch(self) -> None:
        folder = self.settings.data_dir if self.settings else self.workspace.data_dir
        show = self.pbench.show_activity
        show("Fetching the official data…")
        ended = await run_pbench(["data", "fetch", f"--data-dir={folder}"], on_line=show, outlives=True)
        show("")
        if ended.code:
            self.app.push_screen(Message("The data is not complete", ended.error))
        if self.is_attached:
            self._review()
