"""Plans the few episodes of a pilot, and says what they showed of each thing that can spoil a run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from pbench.jobs.estimate import ObservedCosts, cost_text
from pbench.models.served import is_same_model, may_name_another
from pbench.models.target import Target
from pbench.protocol.types import CASTS_DOUBT, Mark, Reply
from pbench.runs.run import Run
from pbench.runs.workspace import Workspace
from pbench.scoring.caveats import CHANGED_ON_THE_WIRE
from pbench.store.replay import PlayedEpisode
from pbench.store.state import RunState
from pbench.tasks.evaluate import Evaluation
from pbench.tasks.inputs import InputReader
from pbench.tasks.resume import ExistingRuns
from pbench.tasks.run import RunPlan, plan_runs
from pbench.text import counted, dollars

_TOLERABLE_BAD_FORMAT = 0.5  # of the text replies
_LOST_CALLS = {Mark.CALL_AS_TEXT, Mark.CONTROL_TOKENS, Mark.MALFORMED_CALL}


class Finding(NamedTuple):
    topic: str
    ok: bool
    text: str


def plan_pilot(plan: RunPlan, reader: InputReader) -> RunPlan | None:
    """Returns the pilot of each of the plan's models that has finished no episode yet, under the plan's one budget."""
    tried = {run.target.name for run in plan.tasks if run.state.finished}
    first = {run.target.name: run.settings for run in reversed(plan.paid) if run.target.name not in tried}
    settings = [one.model_copy(update={"check": True}) for one in reversed(first.values())]
    existing = ExistingRuns(plan.settings.output_dir)
    runs = [run for one in settings for run in plan_runs(one, None, reader, existing)]
    others = [run.spending for run in plan.tasks if run.entry.folder not in {one.entry.folder for one in runs}]
    limit = structs.replace(plan.limit, study=None).adding(others)
    return RunPlan(tasks=runs, settings=settings[0], limits=[limit]) if runs else None


def pilot_findings(planned: Evaluation) -> list[Finding]:
    planned.reload()
    folder, state, replayer = planned.folder, planned.state, planned.replayer
    info, keys = folder.info, list(map(planned.key, planned.sequences()))
    episodes = [replayer.replay(key, state.replies(key)) for key in keys]
    replies = [event.reply for episode in episodes for event in episode.replies]
    started = [state.episodes[key] for key in keys if key in state.episodes]
    results = [one.result for one in started if one.result]
    faults = [one.fault for one in started if one.fault]
    marks = Counter(mark for reply in replies for mark in reply.marks)
    marks |= Counter(mark for one in started for event in one.discarded for mark in event.reply.marks)
    run = Workspace().open(folder.path)

    ended = f"{len(results)} of {len(keys)} finished" + "".join(f"; {one.kind}: {one.message}" for one in faults[:1])
    blocks = [fault.message for fault in faults if fault.kind == "blocked"]
    filtered = f"{marks[Mark.FILTERED]} of the replies filtered, {counted(len(blocks), 'episode')} blocked"
    others = _among(marks, CASTS_DOUBT - _LOST_CALLS - {Mark.FILTERED})
    findings = [
        Finding("Episodes", len(results) == len(keys), ended),
        _who_answered(planned.target, run),
        *(_of_calls(episodes, replies, marks, state) if info.identity.mode == "episode" else ()),
        Finding("Not filtered", not (marks[Mark.FILTERED] or blocks), "; ".join([filtered, *blocks[:1]])),
        Finding("Replies arrive whole", not others, f"marked: {others}" if others else "none marked"),
        _changes(run, marks),
        Finding("Bill", True, _bill(state)),
    ]

    whole = len(info.sequences(structs.replace(planned.terms, pilot=None)))
    cost = ObservedCosts(planned.guess, results).cost_of(whole)
    forecast = cost_text(cost, guessed=False) if cost else "unknown (see --price)"
    return [*findings, Finding("Cost of the whole run", True, f"{forecast} for {counted(whole, 'episode')}")]


def _who_answered(target: Target, run: Run) -> Finding:
    served, instead = run.contents.served_models, run.served_instead
    listed = [name for name in run.contents.weights.said.get("id", ()) if not is_same_model(run.model, name)]
    facts = [", ".join(served) or "no reply named its model"]
    if instead:
        facts.append(f"that is not {run.model}, and the score will say so")
    if listed:  # SGLang echoes any name
        facts.append(f"the server lists only {', '.join(listed)}")
    if run.contents.hosts:
        facts.append(f"hosted by {', '.join(run.contents.hosts)}")
    is_as_asked = may_name_another(target) if instead else not listed
    is_one = all(is_same_model(served[0], name) for name in served)
    return Finding("Who answered", is_one and is_as_asked, "; ".join(facts))


def _of_calls(
    episodes: Sequence[PlayedEpisode], replies: Sequence[Reply], marks: Counter[str], state: RunState
) -> Iterator[Finding]:
    calls = sum(bool(reply.tool_calls) for reply in replies)
    yield Finding("Calls tools", calls > 0, f"in {calls} of {len(replies)} replies")
    lost = _among(marks, _LOST_CALLS)
    text = f"marked: {lost}. Check the server's tool-call parser" if lost else "none came as text, garbled or discarded"
    if state.last_launch and (state.last_launch.served or {}).get("owned_by") == "sglang":
        text += ". SGLang drops a call of an unknown name unseen, unless it runs with SGLANG_FORWARD_UNKNOWN_TOOLS=1"
    yield Finding("Calls arrive as calls", not lost, text)
    texts = len(replies) - calls
    bad = sum(entry.kind == "bad_format" for episode in episodes for entry in episode.history)
    yield Finding("Follows the format", bad <= texts * _TOLERABLE_BAD_FORMAT, f"in {texts - bad} of {texts} messages")


def _changes(run: Run, marks: Counter[str]) -> Finding:
    """Returns what was sent otherwise than the protocol has it. That is no problem, but the score will name it."""
    changes = [f"{name} was left out" for name in run.contents.left_out]
    changes += [
        f"in {counted(marks[mark], 'request')} {what}" for mark, what in CHANGED_ON_THE_WIRE.items() if marks[mark]
    ]
    return Finding("Changed on the wire", True, "; ".join(changes) or "nothing")


def _bill(state: RunState) -> str:
    spending = state.spending
    facts = [
        "cost unknown" if spending.cost_usd is None else f"{dollars(spending.cost_usd)} so far",
        f"served at the {' and '.join(state.tiers)} tier" if state.tiers else None,
        f"{spending.usage.cached_share:.0%} of the input cached" if spending.usage.cached_tokens else None,
        f"{spending.discarded:,} of the billed replies discarded" if spending.discarded else None,
        f"{counted(spending.unknown_cost, 'request')} of unknown cost" if spending.unknown_cost else None,
    ]
    return ", ".join(filter(None, facts))


def _among(marks: Counter[str], wanted: frozenset[Mark] | set[Mark]) -> str:
    return ", ".join(f"{mark} ({count})" for mark, count in sorted(marks.items()) if mark in wanted)
