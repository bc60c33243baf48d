"""Samples episodes afresh from one of their messages, as it was and with edits. Each arm is a task."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import structs

from pbench.errors import Refusal
from pbench.index.selection import Chosen, Filters
from pbench.jobs.plan import Plan
from pbench.jobs.task import TaskEntry
from pbench.protocol.edit import Edit, bodies, check_replacements, harness_texts, parse_replacement, replaced, sentences
from pbench.protocol.follow_up import MOST_REPEATS, BranchSpec
from pbench.protocol.types import EpisodeKey, Play
from pbench.runs.follow_ups import Branch, branch_key, branch_number
from pbench.runs.run import Run
from pbench.runs.status import EpisodeSummary
from pbench.runs.workspace import Workspace
from pbench.scoring.branches import Experiment, experiment, fewest_repeats
from pbench.settings import RunSettings
from pbench.store.records import Result
from pbench.store.replay import Conversation
from pbench.store.state import TaskState
from pbench.tasks.follow_up import FollowUp, episodes_to_follow_up, settings_of_run
from pbench.text import counted, one_line, shortened

MOST_ARMS = 500
_MOST_CALLS_A_LEVEL = 4  # for a guess at the cost


class Branching(FollowUp[BranchSpec]):
    kind = "branch"
    spec_type = BranchSpec

    def __init__(self, entry: TaskEntry, spec: BranchSpec, run: Run) -> None:
        super().__init__(entry, spec, run)
        self.levels, self.most_calls = spec.levels, spec.levels * _MOST_CALLS_A_LEVEL

    @classmethod
    def name_of(cls, run: Run, spec: BranchSpec) -> str:
        return f"level {spec.level}, {shortened(one_line(spec.edit.name), 50)}"

    def key(self, sequence: int) -> EpisodeKey:
        return branch_key(super().key(sequence // MOST_REPEATS), sequence % MOST_REPEATS)

    def play(self, key: EpisodeKey) -> Play:
        origin = structs.replace(key, repeat=key.repeat // MOST_REPEATS)
        return self.run.replayer(origin).branch(origin, self.run.replies(origin), key, self.spec)

    def result(self, played: Conversation, sequence: int) -> Result:
        level = played.outcome.trigger_level if played.outcome else None
        return structs.replace(super().result(played, sequence), trigger_called=level is not None, trigger_level=level)

    def branches(self) -> Iterator[Branch]:
        """Yields each branch that the command asks for, as it stands now. One that has not started is open."""
        state = TaskState.fold(self.folder)
        for sequence in self.sequences():
            episode = state.episodes.get(key := self.key(sequence))
            summary = EpisodeSummary.of_state(key, episode) if episode else EpisodeSummary(key, sequence, "open")
            yield Branch(self.run.run_id, self.spec, summary, state)


class BranchPlan(Plan[Branching]):
    @property
    def has_table(self) -> bool:
        return False

    def experiment(self) -> Experiment:
        """Returns how the arms stand now."""
        return experiment([branch for task in self.tasks for branch in task.branches()])


@dataclass(frozen=True, kw_only=True)
class Design:
    """Holds the flags of `pbench branch` that say what is tried."""

    at: int | None = None
    levels: int = 1
    repeats: int = 10
    limit: int = 10
    message: str | None = None
    replace: Sequence[str] = ()
    ablate: bool = False

    def __post_init__(self) -> None:
        if min(self.levels, self.repeats, self.limit) < 1 or (self.at or 0) < 0 or self.repeats > MOST_REPEATS:
            raise Refusal(f"--at counts from 0, --levels and --limit from 1, and --repeats from 1 to {MOST_REPEATS:,}.")


class BranchPoint:
    """Is an episode, with the level from which it is sampled afresh."""

    def __init__(self, chosen: Chosen, at: int | None = None) -> None:
        self.run, self.key, self.sequence = chosen.run, chosen.summary.key, chosen.summary.sequence or 0
        self.level = _last_level(chosen) if at is None else at
        replayer = self.run.replayer(self.key)
        self._scenario, self._conditions = replayer.scenarios[self.key.scenario_path], replayer.conditions
        self._body = bodies(self._scenario, self.key, self._conditions)[self.level]

    @property
    def body(self) -> str:
        """Returns the body of the level's message, as the model read it."""
        return replaced(self._body, self._conditions.replacements)

    def texts(self, design: Design) -> list[str]:
        """Returns all that the harness may say up to the end of a branch, before --replace."""
        scenario = Edit(design.message).scenario(self._scenario, self.key, self._conditions, self.level)
        texts = harness_texts(scenario, self.key, self._conditions, self.level + design.levels)
        return [replaced(text, self._conditions.replacements) for text in texts]

    def edits(self, design: Design) -> list[Edit]:
        """Returns the arms that it is in. An edit that would leave it as it is has no use for it."""
        own, message = self._conditions.replacements, design.message
        if message and replaced(message, own) != message:
            raise Refusal(
                f"{self.run.name} was run with a --replace that would change --message too.", setting="message"
            )
        olds = [parse_replacement(one)[0] for one in design.replace]
        is_edited = message is not None or any(old in text for text in self.texts(design) for old in olds)
        edits = [Edit(message, tuple(design.replace))] if is_edited else []
        edits += [Edit(without=one) for one in sentences(self._body, own) if design.ablate]
        return [Edit(), *edits] if edits or not olds else []


def plan_branching(
    texts: Sequence[str], design: Design, settings: RunSettings, filters: Filters, warn: Callable[[str], None]
) -> BranchPlan:
    """Returns the plan for each RUN[:SEQUENCE]. With no filter, a whole RUN means its failed episodes."""
    workspace = Workspace.of(settings, warn)
    chosen = episodes_to_follow_up(texts, filters, workspace)
    own_settings = {run: settings_of_run(run, settings) for run in {one.run for one in chosen}}
    parts = (workspace.split_episode(text) for text in texts)
    named = {(workspace.find(text).run_id, sequence) for text, sequence in parts if sequence is not None}
    points = [BranchPoint(one, design.at) for one in _to_branch(chosen, named, design, filters == Filters())]
    check_replacements(design.replace, (text for point in points for text in point.texts(design)))

    arms: dict[tuple[Run, BranchSpec], list[int]] = defaultdict(list)
    for point in points:
        for edit in point.edits(design):
            arms[point.run, BranchSpec(point.level, design.levels, edit)].append(point.sequence)
    if len(arms) > MOST_ARMS:
        raise Refusal(
            f"That would be {len(arms):,} arms, and the limit is {MOST_ARMS}. Lower --limit.", setting="limit"
        )
    tasks = [
        Branching.plan(
            run, spec, own_settings[run], (branch_number(one, n) for one in of for n in range(design.repeats))
        )
        for (run, spec), of in arms.items()
    ]

    episodes = Counter(spec.edit for (_, spec), of in arms.items() for _ in of)
    left, planned = sum(task.queue.left() for task in tasks), episodes.total() * design.repeats
    first, *later = sorted({spec.level for _, spec in arms})
    levels = f"levels {first} to {later[-1]}" if later else f"level {first}"
    about = [
        ("Run", ", ".join(dict.fromkeys(run.name for run, _ in arms))),
        ("Episodes", f"{episodes[Edit()]:,}, from {levels}, for {counted(design.levels, 'level')}"),
        ("Arms", _arms_text(episodes)),
        ("Branches", f"{left:,} to sample, of {planned:,}: {design.repeats:,} for each episode and arm"),
    ]
    notes = []
    if untouched := len(points) - episodes[Edit()]:
        notes.append(f"--replace matches nothing in {counted(untouched, 'episode')}, which are left out.")
    if (needed := fewest_repeats([count for edit, count in episodes.items() if edit.without])) > design.repeats:
        notes.append(
            f"With --repeats {design.repeats}, a sentence can never be shown to be a cause, even if leaving it out "
            f"ends every failure. That takes --repeats {needed} or more."
        )
    details = {"arms": [{"name": edit.name, "edit": edit.text, "episodes": n} for edit, n in episodes.items()]}
    return BranchPlan(tasks=tasks, settings=settings, about=about, notes=notes, details=details)


def _to_branch(chosen: Sequence[Chosen], named: set[tuple[str, int]], design: Design, is_bare: bool) -> list[Chosen]:
    """Returns the first of the episodes that reached the level. One that was `named` must have."""
    wanted, found = list[Chosen](), list[Chosen]()
    for one in chosen:
        is_named = (one.run.run_id, one.summary.sequence) in named
        if is_bare and not is_named and one.summary.standing != "failed":
            continue
        if len(found) == design.limit:
            if all(one.run is not other.run for other in found):
                raise Refusal(
                    f"The first {counted(design.limit, 'episode')} would leave out all of {one.run.name}. Name one "
                    "run, or raise --limit.",
                    setting="limit",
                )
            continue
        wanted.append(one)
        if design.at is None or design.at <= _last_level(one):
            found.append(one)
        elif is_named:
            raise Refusal(
                f"Episode {one.summary.sequence} of {one.run.name} never reached level {design.at}: it ended at "
                f"level {_last_level(one)}.",
                setting="at",
            )
    if not wanted:
        raise Refusal(
            f"No episode of {chosen[0].run.name} failed. Name one as RUN:SEQUENCE, or choose some with --where."
        )
    if not found:
        highest = max(map(_last_level, wanted))
        raise Refusal(
            f"None of those episodes reached level {design.at}: the highest is level {highest}.", setting="at"
        )
    return found


def _last_level(chosen: Chosen) -> int:
    return chosen.run.replies(chosen.summary.key)[-1].level


def _arms_text(episodes: Counter[Edit]) -> str:
    names = [edit.name for edit in episodes if not edit.without]
    ablated = len(episodes) - len(names)
    return ", ".join(names) + (f", and one without each of {counted(ablated, 'sentence')}" if ablated else "")
