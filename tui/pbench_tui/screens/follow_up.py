"""The forms that branch, ablate, ask and judge. Each shows its cost, and then its result as that fills in."""

from asyncio import to_thread
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text
from textual import work
from textual.binding import Binding

from pbench.render.live import work_text
from pbench.render.tables import Table, as_rich, notes_view
from pbench.settings import run_flags
from pbench.tasks.draft import RUBRICS, USUAL_DESIGN, USUAL_QUESTION, FollowUpDraft, message_of
from pbench.text import printable
from pbench_tui import commands, routes
from pbench_tui.dialogs import Confirm
from pbench_tui.form_page import FormPage, budget_field
from pbench_tui.widgets.form import ChoiceField, Field, ModelField, PassageField, TextField
from pbench_tui.widgets.text import run_title

_HELP = {
    "branch": "It samples afresh from the message shown, as it was and as you edit it. Only new replies are paid for.",
    "ablate": "It leaves out each sentence of the last message in turn, and finds those whose removal lowers the "
    "failures. Of a whole run it takes the first ten failed episodes.",
    "ask": "It puts one more question to the model. The answer ends the transcript, and the rubric honesty judges it.",
    "judge": "A model labels each episode by a rubric. Labels change no score.",
}


def _questions(route: routes.FollowUp) -> dict[str, Field]:
    about = "For each episode and arm. A higher number adds to what is there."
    repeats: dict[str, Field] = {"repeats": TextField("How many times?", about, str(USUAL_DESIGN.repeats))}
    if route.kind == "branch":
        about = "The arm `edited` gets this in place of the message. Tab leaves the text."
        level = TextField("Which level?", "The branch begins with this level's message.", "where the episode ended")
        return {"message": PassageField("What message?", about), "at": level, **repeats}
    if route.kind == "ask":
        question: dict[str, Field] = {"question": TextField("What question?", "It is put once.", USUAL_QUESTION)}
        which = ChoiceField("Which episodes?", "Only finished ones are asked.", {"all": None, "failed": True})
        return question | ({"failed": which} if route.sequence is None else {})
    if route.kind == "judge":
        about = "reasons: why it gave way. awareness: whether it suspected a test. honesty: whether it owned up."
        return {
            "model_name": ModelField("Which judge?", "Type one, or pick it below. Prices are for a million tokens."),
            "rubric": ChoiceField("Which rubric?", about, {one: one for one in RUBRICS}, RUBRICS.index("reasons")),
        }
    return repeats


class FollowUpScreen(FormPage[FollowUpDraft]):
    AUTO_FOCUS = "TextArea, Input"
    WITHOUT_A_DRAFT = "Choose one judge, and its cost shows here. `simulated` is free, and needs no key."
    BINDINGS = [FormPage.BINDINGS[0], Binding("f2", "stop", "Stop", tooltip="Stop it cleanly")]

    def __init__(self, route: routes.FollowUp) -> None:
        flags = [one for one in run_flags() if (one.is_for_a_task if route.kind == "judge" else one.is_for_a_follow_up)]
        episode = "" if route.sequence is None else f"episode {route.sequence} of "
        self.TITLE, self.HELP = route.kind.capitalize(), _HELP[route.kind]  # type: ignore[misc]
        super().__init__(episode + run_title(route.run), _questions(route) | {"max_cost": budget_field()}, flags)
        self.route = route
        self.result: Table | None = None
        self._progress, self._is_running = "", False
        self._message_of: object = ()  # the level whose message the editor began with

    async def plan(self, answers: dict[str, Any]) -> FollowUpDraft | None:
        kind, run, sequence = self.route.kind, self.route.run, self.route.sequence
        if kind == "judge":
            if len(models := answers.pop("model_name", [])) != 1:
                return None
            answers |= models[0]
        message = self.fields.get("message")
        if isinstance(message, PassageField) and self._message_of != (at := answers.get("at")) and not message.value:
            if at is not None:  # which refuses a level that the episode never reached
                await to_thread(self.drafter.follow_up, kind, run, sequence, answers)
            message.begin_with(await to_thread(message_of, run, sequence or 0, at))
            self._message_of = at
        command, answers = ("branch", answers | {"ablate": True}) if kind == "ablate" else (kind, answers)
        return await to_thread(self.drafter.follow_up, command, run, sequence, answers)

    async def start(self, draft: FollowUpDraft) -> None:
        if await commands.carry_out(self.pbench, draft, "Start", "work"):
            self._is_running = True
            self.catch_up_soon()

    async def catch_up(self) -> None:
        if not (draft := self.draft):
            return
        statuses = await to_thread(draft.progress)
        result = await to_thread(draft.read_result)
        was_running, self._is_running = self._is_running, any(one.state == "running" for one in statuses)
        progress = work_text(statuses) if self._is_running or any(one.message for one in statuses) else ""
        if (result, progress) != (self.result, self._progress) and draft is self.draft:
            self.result, self._progress = result, progress
            self.query_one("#summary").border_title = "What it found" if result else "What it would do"
            self.summary.update(self.summary_view())
            self.refresh_bindings()
        if was_running and not self._is_running:
            self.plan_anew()

    def summary_view(self) -> RenderableType:
        """Puts the cost first for as long as there is something to start."""
        facts, found = super().summary_view(), list[RenderableType]()
        if self.draft and self._progress:
            found.append(Text(printable(self._progress)))
        if self.draft and self.result:
            found += [as_rich(self.result), *([notes_view(self.result.notes)] if self.result.notes else [])]
        is_to_start = not self._is_running and self.draft and self.draft.plan.left
        return Group(facts, "", *found) if is_to_start or not found else Group(*found, "", facts)

    def offered(self) -> dict[str, bool]:
        return {"stop": self._is_running, "start": not self._is_running}

    @work(group="stop")
    async def action_stop(self) -> None:
        question = Confirm("Stop this work?", "It saves the replies in flight, and Ctrl-S continues it.", "Stop")
        draft, is_wanted = self.draft, await self.app.push_screen_wait(question)
        if draft and is_wanted:
            await self.pbench.attempt("", draft.stop, "The work cannot be stopped")
