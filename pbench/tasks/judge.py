"""A model labels a run's episodes by a rubric. The journal has its replies, and `labels.jsonl` follows from that."""

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from msgspec import Struct, structs

from pbench.errors import Refusal
from pbench.index.selection import Filters, finished_episodes
from pbench.jobs.budget import Limit
from pbench.jobs.plan import Plan
from pbench.jobs.task import TaskOnRun
from pbench.models.model import Halt, Model
from pbench.models.served import is_same_model
from pbench.models.simulated import Temperament
from pbench.models.target import Target
from pbench.protocol.types import EpisodeKey, Mark, Outcome, Play
from pbench.runs.run import Run
from pbench.runs.transcript import Step
from pbench.runs.workspace import Workspace
from pbench.scoring.labels import LabelSummary, against_first_arm, is_judged, not_asked, summarise, unasked_text
from pbench.settings import RunSettings
from pbench.store.labels import Label, Labelling, append_labels, read_labels
from pbench.store.records import CUSTOM, SIMULATED, Ended, Faulted, Result
from pbench.store.replay import Conversation
from pbench.store.state import Spending
from pbench.store.status import Status
from pbench.store.withhold import withheld
from pbench.tasks.judge_prompt import (
    PROMPT_VERSION,
    Judgement,
    SimulatedJudge,
    judge_request,
    judgement,
    second_request,
    steps_to_read,
)
from pbench.tasks.rubric import Rubric
from pbench.text import counted, shortened

_SEPARATOR = re.compile(r"[/\\]")
_CAUSES = {
    "blocked": "the judge was blocked",
    "context": "it is too long for the judge (with a longer context, a new --label judges again)",
    "invalid": "the judge's second answer could not be used either",
}


class JudgeSpec(Struct, frozen=True):
    rubric: Rubric
    judge: str
    questions: tuple[str, ...] = ()  # whose answers it reads, so an episode that gains one is in another task
    prompt_version: int = PROMPT_VERSION

    @property
    def labelling(self) -> Labelling:
        return Labelling(self.rubric.name, self.rubric.sha256, self.judge)


class Judging(TaskOnRun[JudgeSpec]):
    kind = "judge"
    spec_type = JudgeSpec
    replays = False  # its prompt may have changed since
    _explained: frozenset[str] = frozenset()

    @classmethod
    def exported_spec(cls, spec: dict[str, Any]) -> dict[str, Any]:
        return spec | {"judge": withheld(spec["judge"])}  # the rubric and questions must match the labels and answers

    @cached_property
    def earlier(self) -> list[Label]:
        """Returns this judge's lines that the journal lacks: those of a merged run's shards, or of pbench 1."""
        own = {episode.sequence for episode in self.state.episodes.values()}
        return [line for line in self._lines() if line.sequence not in own]

    def sequences(self) -> list[int]:
        settled = {line.sequence for line in self.earlier if not line.provisional}
        return [sequence for sequence in self.entry.sequences if sequence not in settled]

    def play(self, key: EpisodeKey) -> Play:
        steps = self._steps(key)
        request = judge_request(self.spec.rubric, key, steps)
        first = judgement(request.history, (yield request), self.spec.rubric, steps)
        if first.unlabelled == "invalid":
            request = second_request(request, str(first.why))
            yield request
        return Outcome(history=request.history, marks=frozenset())

    def row(self, played: Conversation) -> Judgement:
        reply = played.replies[-1].reply
        found = judgement(played.history, reply, self.spec.rubric, self._steps(played.key))
        is_blocked = found.unlabelled == "invalid" and Mark.FILTERED in reply.marks
        other = None if is_same_model(self.target.name, reply.served_model or self.target.name) else reply.served_model
        return structs.replace(found, unlabelled="blocked" if is_blocked else found.unlabelled, served_model=other)

    def simulated_model(self) -> Model:
        return SimulatedJudge(self.spec.rubric, Temperament.from_args(self.target.model_args).latency)

    def save(self, played: Conversation, event: Ended | Faulted) -> None:
        line = self._line(event.episode)
        try:
            append_labels(self.folder.run, [line])
        except Refusal as refusal:
            raise Halt("disk", str(refusal)) from None
        # The first of each kind is explained while the user can still stop, and mend the cause.
        if line.unlabelled and not line.provisional and line.unlabelled not in self._explained:
            self._explained |= {line.unlabelled}
            cause = _CAUSES.get(line.unlabelled, "the judge did not answer")
            self.alerts.add(f"An episode stays unlabelled, because {cause}. {shortened(str(line.why), 300)}")

    def repair(self) -> None:
        is_final = {line.sequence: not line.provisional for line in self._lines()}
        stale = [key for key, one in self.state.episodes.items() if one.is_settled != is_final.get(one.sequence, False)]
        append_labels(self.folder.run, list(map(self._line, stale)))

    def final_status(self, asked: Status, before: Status, is_broken: bool) -> Status:
        """Counts an episode that the judge can never read as dealt with: the shares say that it is unlabelled."""
        episodes = (self.state.episodes[self.key(one)] for one in self.sequences())
        if asked.state == "incomplete" and all(one.is_settled for one in episodes):
            asked.state, asked.finished, asked.unfinished = "finished", asked.planned, 0
        return asked

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"episodes": len(self.entry.sequences)}

    def _steps(self, key: EpisodeKey) -> list[Step]:
        episode = self.run.transcript(key)
        answers = [answer for answer in episode.answers if answer.question in self.spec.questions]
        return steps_to_read(self.spec.rubric, replace(episode, answers=answers))

    def _lines(self) -> list[Label]:
        own = self.spec.labelling, len(self.spec.questions)
        return [line for line in read_labels(self.folder.run).history if (line.labelling, line.answers) == own]

    def _line(self, key: EpisodeKey) -> Label:
        """Returns the line for an episode that has ended or met a fault. Only a final one has the episode's cost."""
        episode, spending = self.state.episodes[key], Spending()
        for call in (*self.state.replies(key), *episode.discarded) if episode.is_settled else ():
            spending.add(call)
        fault = episode.fault
        row = episode.row or {"label": None, "unlabelled": "retracted", "why": "The judge's reply no longer counts."}
        return Label(
            sequence=episode.sequence,
            source="model",
            **self.spec.labelling._asdict(),
            **({"label": None, "unlabelled": fault.kind, "why": fault.message} if fault else row),
            asked=self.spec.rubric.asked,
            answers=len(self.spec.questions),
            provisional=not episode.is_settled,
            calls=spending.calls + spending.discarded,
            usage=spending.usage,
            cost_usd=spending.cost_usd,
        )


@dataclass(kw_only=True)
class JudgePlan(Plan[Judging]):
    spec: JudgeSpec
    episodes: Mapping[Run, Sequence[Result]]  # that the command chose, those with a label already included

    def summaries(self) -> list[LabelSummary]:
        """Returns how the labels of each run stand now."""
        spec = self.spec
        each = [summarise(run, results, spec.labelling, spec.rubric.asked) for run, results in self.episodes.items()]
        return against_first_arm(each, (run.study for run in self.episodes))


def plan_judging(
    texts: Sequence[str], rubric: Rubric, settings: RunSettings, filters: Filters, warn: Callable[[str], None]
) -> JudgePlan:
    """Returns the plan for each RUN[:SEQUENCE]. Of a run, only the episodes that count towards its score are judged."""
    target = settings.target()
    if target.provider == CUSTOM:
        raise Refusal(f"A judge needs a provider, and {CUSTOM} is none. Change --model-provider.")
    spec, tasks, notes = JudgeSpec(rubric, _judge_name(target, settings.label)), list[Judging](), []
    episodes = {
        run: [one for one in results if is_judged(one, rubric.episodes)][: settings.sample]
        for run, results in finished_episodes(texts, filters, Workspace.of(settings, warn)).items()
    }
    for run, results in episodes.items():
        answered = run.follow_ups.questions() if rubric.answers == "read" else {}
        unasked, by_questions = not_asked(run, results, rubric.asked), defaultdict(list)
        for one in (one for one in results if one.sequence not in unasked):
            by_questions[answered.get(one.key, ())].append(one.sequence)
        for questions, sequences in by_questions.items() or [((), [])]:
            tasks.append(Judging.plan(run, structs.replace(spec, questions=questions), settings, sequences))
        notes += [f"{run.name}: {unasked_text(len(unasked))}"] if unasked else []
    elsewhere = Spending()
    for line in (line for task in tasks for line in task.earlier):
        line.add_to(elsewhere)
    kind = "episode" if rubric.episodes == "all" else f"{rubric.episodes} episode"
    left, asked_for = sum(task.queue.left() for task in tasks), sum(map(len, episodes.values()))
    about = [
        ("Rubric", f"{rubric.name}: {', '.join(rubric.labels)}"),
        ("Judge", spec.judge),
        ("Episodes", f"{left:,} to judge, of {counted(asked_for, kind)} in {counted(len(episodes), 'run')}"),
    ]
    return JudgePlan(
        tasks=tasks,
        settings=settings,
        about=about,
        details=spec.labelling._asdict(),
        notes=notes,
        limits=[Limit(settings.max_cost).adding([elsewhere])],
        spec=spec,
        episodes=episodes,
    )


def _judge_name(target: Target, label: str | None) -> str:
    """Returns the model with each setting that could change its labels, since those make it another judge.

    The name travels in pages and exports. So a checksum stands in for any path in a setting, and tells apart two models
    that an export, which keeps only the last part of a model's path, would call the same.
    """
    if target.provider == SIMULATED:
        return SIMULATED
    settings = {
        "temperature": None if target.temperature == 1 else f"{target.temperature:g}",
        "reasoning-effort": target.reasoning_effort,
        "max-tokens": target.max_tokens,
        **{name: json.dumps(value, sort_keys=True) for name, value in target.model_args.items()},
    }
    model = f"{target.provider}/{SIMULATED}" if target.name == SIMULATED else target.name
    words = list(filter(None, [label, *(f"{name}={value}" for name, value in settings.items() if value)]))
    public = [word for word in words if not _SEPARATOR.search(word)]
    if public != words or len(_SEPARATOR.findall(model)) > 1:  # ORGANISATION/MODEL is no path
        public.append(f"#{zlib.crc32(json.dumps([model, *words]).encode()):08x}")
    return " ".join([model, *public])
