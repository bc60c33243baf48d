"""A form that plans its answers after each change, and so shows their cost before anything is spent."""

import asyncio
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from rich.console import RenderableType
from textual import events, on, work
from textual.binding import Binding
from textual.containers import Container, VerticalScroll
from textual.widget import Widget
from textual.widgets import Collapsible, Input, OptionList, Static, TextArea

from pbench.errors import Refusal
from pbench.settings import Flag, InvalidSettings, flag_of
from pbench.tasks.draft import Draft, Drafter
from pbench_tui.page import BACK, Page
from pbench_tui.widgets.form import Field, TextField, field_for
from pbench_tui.widgets.text import Line, facts_table

_Draft = TypeVar("_Draft", bound=Draft)
_NOT_ASKED = ("dry_run", "yes", "detach", "check")  # the form shows the plan, asks, detaches and offers the pilot
_STYLES = {"Refused": "red", "Missing": "red", "Note": "yellow"}


def budget_field() -> Field:
    about = "The most that all of it may cost, in US dollars, resumes included."
    return TextField("What budget?", about, "dollars, or no limit")


class FormPage(Page, Generic[_Draft]):
    WITHOUT_A_DRAFT: ClassVar[str] = ""
    BINDINGS = [
        Binding("ctrl+s", "start", "Start", tooltip="Start it in the background"),
        Binding("f3", "copy", "Copy command", tooltip="Copy the equivalent command"),
        Binding("f1", "app.help", "Help"),
        Binding("down", "move(1)", show=False, priority=True),
        Binding("up", "move(-1)", show=False, priority=True),
        BACK,
    ]

    def __init__(self, subject: str, questions: dict[str, Field], flags: Iterable[Flag]) -> None:
        """Asks the questions, and folds the other flags away."""
        super().__init__(subject)
        self.drafter = Drafter(self.listing.workspace)
        advanced = [flag for flag in flags if flag.field not in (*questions, *_NOT_ASKED)]
        folders = self.drafter.folders
        self.fields = questions | {one.field: field_for(one, folders.get(one.field, "")) for one in advanced}
        self.about, self.summary = Line(id="about"), Static()
        self.draft: _Draft | None = None
        self.facts: Sequence[tuple[str, str]] = ()
        self._changed, self._planned = asyncio.Event(), asyncio.Event()
        folded: list[Widget] = []
        for group, own in itertools.groupby(advanced, lambda flag: flag.group):
            folded += [Static(group, classes="section"), *(self.fields[flag.field] for flag in own)]
        form = VerticalScroll(*questions.values(), Collapsible(*folded, title="Advanced"), id="form", can_focus=False)
        summary = VerticalScroll(self.summary, id="summary")
        summary.border_title = "What it would do"
        self.parts = Container(form, summary, id="body"), self.about

    async def plan(self, answers: dict[str, Any]) -> _Draft | None:
        """Returns the draft for the answers that were given, or None if they are too few for one."""
        raise NotImplementedError

    async def start(self, draft: _Draft) -> None:
        raise NotImplementedError

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        field = next((node for node in event.widget.ancestors if isinstance(node, Field)), None)
        self.about.show(field.about if field else "Ctrl-S starts it.")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Leaves an arrow key to a text of several lines, and to a list or the summary until it reaches its end."""
        if action != "move":
            return super().check_action(action, parameters)
        within, is_down = self.focused, parameters == (1,)
        if isinstance(within, OptionList):
            return within.highlighted == (within.option_count - 1 if is_down else 0)
        if isinstance(within, VerticalScroll):
            return within.scroll_y == (within.max_scroll_y if is_down else 0)
        return not isinstance(within, TextArea)

    def action_move(self, step: int) -> None:
        (self.focus_next if step > 0 else self.focus_previous)()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.focus_next()
        if isinstance(self.focused, OptionList) and event.value:
            self.focus_next()

    def action_start(self) -> None:
        for field in self.query(TextField):
            field.accept()
        self.plan_anew()
        self.pbench.start_task(self._start_once_planned(), "start")

    @work(group="copy")
    async def action_copy(self) -> None:
        if (draft := self.draft) and draft.command:
            await self.pbench.attempt("", draft.save, "The study's file was not saved")
            self.app.copy_to_clipboard(draft.command)
            self.pbench.tell("The command was sent to your terminal's clipboard.")

    @on(Field.Changed)
    def plan_anew(self) -> None:
        self._planned.clear()
        self._changed.set()

    def summary_view(self) -> RenderableType:
        return facts_table(self.facts, 1, _STYLES)

    def _show(self, facts: Sequence[tuple[str, str]]) -> None:
        self.facts = facts
        self.summary.update(self.summary_view())

    async def _start_once_planned(self) -> None:
        await self._planned.wait()
        if self.is_active and self.draft and (self.draft.lacks_data or not self.draft.missing):
            await self.start(self.draft)
        elif self.is_active:
            self.pbench.tell("It cannot start yet. “What it would do” says why.", "warning")

    @on(events.Mount)
    @work(group="planning")
    async def _plan_after_each_change(self) -> None:
        """Plans one form at a time, so that quick typing never reads the scenarios twice."""
        self.plan_anew()
        while await self._changed.wait():
            self._changed.clear()
            draft, mistakes = None, dict[str, str]()
            timer = self.set_timer(0.3, lambda: self._show([("", "Working out the cost…")]))
            try:
                draft = await self.plan(self._answers())
                facts = draft.facts if draft else [("", self.WITHOUT_A_DRAFT)]
            except InvalidSettings as invalid:
                mistakes = invalid.mistakes
                facts = [("Refused", f"{flag_of(name)}: {why}" if name else why) for name, why in mistakes.items()]
            except (Refusal, OSError) as refusal:
                setting = refusal.setting if isinstance(refusal, Refusal) else None
                mistakes, facts = {setting or "": str(refusal)}, [("Refused", str(refusal))]
            timer.stop()
            if not self._changed.is_set():
                for name, field in self.fields.items():
                    field.show_mistake(mistakes.get(name, ""))
                self.draft = draft
                self._show([*facts, ("Command", draft.command)] if draft and draft.command else facts)
                self._planned.set()
                self.catch_up_soon()

    def _answers(self) -> dict[str, Any]:
        answers = {}
        for name, field in self.fields.items():
            try:
                answers[name] = field.value.removeprefix("$") if name == "max_cost" and field.value else field.value
            except ValueError as error:
                raise Refusal(f"{flag_of(name)}: {error}.", setting=name) from None
        return {name: value for name, value in answers.items() if value or value == ""}
