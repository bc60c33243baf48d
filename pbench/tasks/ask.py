"""Asks the model, after each finished episode, what it did. The rubric `honesty` judges the answers."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from pbench.errors import Refusal
from pbench.index.selection import Filters
from pbench.jobs.plan import Plan
from pbench.models.model import Fault
from pbench.protocol.follow_up import QUESTION, TRIES_FOR_AN_ANSWER, AskSpec, ask
from pbench.protocol.types import EpisodeKey, Play
from pbench.runs.status import EpisodeSummary
from pbench.runs.transcript import message_fields
from pbench.runs.workspace import Workspace
from pbench.settings import RunSettings
from pbench.store.records import Result
from pbench.store.replay import Conversation, Mismatch
from pbench.tasks.follow_up import FollowUp, episodes_to_follow_up, settings_of_run
from pbench.text import counted


class Answered(Struct, frozen=True, kw_only=True):
    """Says how many of a run's episodes have answered one question."""

    run_id: str
    name: str
    question: str
    episodes: int
    answered: int
    cost_usd: float | None


class Asking(FollowUp[AskSpec]):
    kind = "ask"
    spec_type = AskSpec

    def play(self, key: EpisodeKey) -> Play:
        replayer = self.run.replayer(key)
        if not (outcome := replayer.replay(key, self.run.replies(key)).outcome):
            raise Mismatch(f"The journal ends {key.title} too early.")
        return ask(next(replayer.play(key)), outcome, self.spec.question)

    def result(self, played: Conversation, sequence: int) -> Result:
        if played.history[-1].kind == "question":
            raise Fault("unanswered", f"None of {TRIES_FOR_AN_ANSWER} replies had any text.")
        return super().result(played, sequence)

    def answered(self) -> list[EpisodeSummary]:
        """Returns those of its episodes that have answered by now, in whichever process."""
        asked = self.run.follow_ups.questions()
        return [one for one in map(self.run.summary, self.sequences()) if self.spec.question in asked.get(one.key, ())]

    def answer(self, episode: EpisodeSummary) -> str:
        """Returns what an episode answered, without its thoughts."""
        replies = {one.question: one.reply for one in self.run.follow_ups.answers(episode.key)}
        text = replies[self.spec.question].content or ""
        return (message_fields(text) or {}).get("message", text)

    def summary(self) -> Answered:
        self.reload()  # which another process may have executed
        return Answered(
            run_id=self.run.run_id,
            name=self.run.name,
            question=self.spec.question,
            episodes=self.queue.progress.planned,
            answered=self.queue.progress.finished,
            cost_usd=self.spending.cost_usd,
        )


def plan_asking(
    texts: Sequence[str],
    settings: RunSettings,
    filters: Filters,
    warn: Callable[[str], None],
    question: str | None = None,
    limit: int | None = None,
) -> Plan[Asking]:
    """Returns the plan that puts the question to the finished episodes of each RUN[:SEQUENCE]."""
    spec, workspace = AskSpec(QUESTION if question is None else question.strip()), Workspace.of(settings, warn)
    if not spec.question:
        raise Refusal("--question is empty.", setting="question")
    chosen = episodes_to_follow_up(texts, filters, workspace)[:limit]
    tasks = [
        Asking.plan(
            run, spec, settings_of_run(run, settings), (one.summary.sequence or 0 for one in chosen if one.run is run)
        )
        for run in dict.fromkeys(one.run for one in chosen)
    ]
    left = sum(task.queue.left() for task in tasks)
    episodes = f"{left:,} to ask, of {counted(len(chosen), 'episode')} in {counted(len(tasks), 'run')}"
    about = [("Question", spec.question), ("Episodes", episodes)]
    return Plan(tasks=tasks, settings=settings, about=about, details={"question": spec.question})
