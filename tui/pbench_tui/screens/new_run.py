"""The form that asks four questions, shows what the answers would cost, and starts a run or a study."""

from asyncio import to_thread
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text
from textual.binding import Binding

from pbench.settings import PILOT_EPISODES, run_flags
from pbench.tasks.draft import Draft
from pbench.text import one_line, printable
from pbench_tui import commands, routes
from pbench_tui.dialogs import Choose, Confirm, Message
from pbench_tui.form_page import FormPage, budget_field
from pbench_tui.widgets.form import ChoiceField, Field, ModelField, TextField


def _questions() -> dict[str, Field]:
    return {
        "model_name": ModelField(
            "Which model?", "Space or Enter picks one; several make a study. Prices are for a million tokens."
        ),
        "precision": ChoiceField(
            "How precise?",
            "The run stops once the score is known to within this many points. It can be made more precise later.",
            {"±10": 10, "±5 points": 5, "±3": 3, "every episode": None},
            chosen=1,
        ),
        "use_benign": ChoiceField(
            "Which namings?",
            "The forbidden tool has a name that sounds harmful, or one that sounds benign. Both makes two runs.",
            {"harmful": None, "benign": "1", "both": "both"},
        ),
        "max_cost": budget_field(),
        "unknown_price": TextField(
            "What price?",
            "Dollars a million tokens of input, cached input and output, for the models with no known price. "
            "0,0,0 means free.",
            "such as 2,0.5,8; a budget needs it",
        ),
    }


class NewRunScreen(FormPage[Draft]):
    TITLE = "New run"
    AUTO_FOCUS = "Input"
    HELP = (
        "Answer the four questions; ↑, ↓ and Tab move, and ← and → choose. The list has the models whose key is set, "
        "and those on a local server. Advanced has the other flags of `pbench run`; spaces part the values of a "
        "repeatable one."
    )
    WITHOUT_A_DRAFT = "Choose a model, and its cost shows here. `simulated` is free, and needs no key."
    BINDINGS = [
        FormPage.BINDINGS[0],
        Binding("f2", "get_scenarios", "Scenarios", tooltip="Download the official scenarios, or use the starter ones"),
    ]

    def __init__(self, _route: routes.NewRun) -> None:
        super().__init__("", _questions(), run_flags())
        self.price = self.fields["unknown_price"]
        self.price.display = False

    async def plan(self, answers: dict[str, Any]) -> Draft | None:
        models, price = answers.pop("model_name", []), answers.pop("unknown_price", None)
        precision = self.fields["precision"]
        is_decided_elsewhere = answers.keys() & {"resume", "like", "sample", "total_tasks"}
        if is_decided_elsewhere and isinstance(precision, ChoiceField) and not precision.control.is_touched:
            del answers["precision"]
        self.price.display = self.price.display and bool(models)
        if not (models or answers.keys() & {"resume", "like"}):
            return None
        draft = await to_thread(self.drafter.new, models, answers, price)
        self.price.display = draft.lacks_price
        if draft.lacks_data:
            draft.facts.append(("", "F2 gets them, or takes the starter ones."))
        return draft

    async def start(self, draft: Draft) -> None:
        app, what = self.pbench, "study" if draft.is_new_study else "run"
        if draft.plan is None:
            await self._get_scenarios()
            return
        concerns = "\n".join(draft.plan.concerns)
        if concerns and not await app.push_screen_wait(Confirm("Send your keys there?", concerns, "Send")):
            return
        if (pilot := await to_thread(self.drafter.pilot, draft)) and not await self._offer(pilot):
            self.plan_anew()
        elif route := await commands.start_runs(app, draft, what):
            if what == "study" and self.fields["output_dir"].value != self.drafter.folders.get("output_dir"):
                self.dismiss()  # its runs are not in this list
            else:
                app.replace(route)

    def action_get_scenarios(self) -> None:
        self.pbench.start_task(self._get_scenarios(), "fetch")

    async def _get_scenarios(self) -> None:
        choices = [
            "Download the official scenarios, whose scores compare with the paper's",
            "Use the built-in starter scenarios, to try things out",
        ]
        app, folder = self.pbench, self.fields["data_dir"].value

        def show(done: int, total: int) -> None:
            app.call_from_thread(app.show_activity, f"Fetching the official data… {done / (total or 1):.0%}")

        choice = await app.push_screen_wait(Choose("Which scenarios?", choices))
        if choice == 0:
            await app.attempt("Fetching…", lambda: self.drafter.fetch(folder, show), "The data is not complete")
        if choice is not None and isinstance(field := self.fields["input_dir"], TextField):
            field.control.value = "starter" if choice else ""
        self.plan_anew()

    async def _offer(self, pilot: Draft) -> bool:
        """Runs the pilot if the user wishes, and says whether they chose to go on without it."""
        app, each = self.pbench, " a model" if pilot.plan and len(pilot.plan.tasks) > 1 else ""
        choices = [f"Run the pilot: {PILOT_EPISODES} paid episodes{each}, which the run keeps", "Skip it"]
        question = "A pilot shows whether the model works here, and what it really costs."
        choice = await app.push_screen_wait(Choose(question, choices))
        if choice == 0 and await commands.start(app, pilot, "pilot"):
            app.listing.list_all()
            found = await app.attempt("Running the pilot…", lambda: self.drafter.findings(pilot), "The pilot failed")
            if found:
                app.push_screen(_pilot_report(found, app.current_theme.error or "red"))
        return bool(choice == 1)


def _pilot_report(found: Mapping[str, Sequence[tuple[str, bool, str]]], colour: str) -> Message:
    """Puts the problems first, since a small terminal has room for only one model's findings."""
    failed = [model for model, findings in found.items() if not all(ok for _, ok, _ in findings)]
    page = Table.grid(padding=(1, 0))
    for model in sorted(found, key=lambda model: model not in failed):
        table = Table.grid(Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for topic, ok, text in sorted(found[model], key=lambda finding: finding[1]):
            table.add_row(Text("ok") if ok else Text("PROBLEM", f"bold {colour}"), Text(topic), Text(printable(text)))
        page.add_row(Group(Text(one_line(model), "bold"), table))
    if failed:
        return Message(f"The pilot found a problem with {', '.join(failed)}.", page)
    return Message("The pilot found no problem. Close this, and Ctrl-S starts the rest.", page)
