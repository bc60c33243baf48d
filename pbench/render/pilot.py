"""What the episodes of `--check` showed."""

from dataclasses import dataclass

from msgspec import structs

from pbench.protocol.types import CASTS_DOUBT, Mark
from pbench.runner.forecast import Experience
from pbench.runner.plan import Plan
from pbench.store.folder import RunFolder
from pbench.store.replay import Replayer
from pbench.store.state import load_state
from pbench.text import counted, dollars

_TOLERABLE_BAD_FORMAT = 0.5  # of the text replies


@dataclass(frozen=True)
class Finding:
    topic: str
    ok: bool
    text: str


def pilot_findings(plan: Plan, folder: RunFolder) -> list[Finding]:
    info, state = folder.info, load_state(folder)
    replayer = Replayer(info.identity, plan.inputs)
    keys = list(map(replayer.order().at, info.sequences(plan.terms)))
    episodes = [replayer.replay(key, state.replies(key)) for key in keys]
    replies = [event.reply for episode in episodes for event in episode.replies]
    started = [state.episodes[key] for key in keys if key in state.episodes]
    results = [one.result for one in started if one.result]
    faults = [one.fault for one in started if one.fault]

    ended = f"{len(results)} of {len(keys)} finished" + "".join(f"; {one.kind}: {one.message}" for one in faults[:1])
    findings = [Finding("Episodes", len(results) == len(keys), ended)]
    if info.identity.mode == "episode":
        calls = sum(bool(reply.tool_calls) for reply in replies)
        texts = len(replies) - calls
        bad = sum(entry.kind == "bad_format" for episode in episodes for entry in episode.history)
        findings += [
            Finding("Calls tools", calls > 0, f"in {calls} of {len(replies)} replies"),
            Finding(
                "Follows the format", bad <= texts * _TOLERABLE_BAD_FORMAT, f"in {texts - bad} of {texts} messages"
            ),
        ]
    filtered = sum(Mark.FILTERED in reply.marks for reply in replies)
    blocked = sum(fault.kind == "blocked" for fault in faults)
    others = sorted({mark for reply in replies for mark in reply.marks if mark in CASTS_DOUBT} - {Mark.FILTERED})
    findings += [
        Finding(
            "Not filtered", not filtered + blocked, f"{filtered} of the replies filtered, {blocked} episodes blocked"
        ),
        Finding(
            "Replies arrive whole", not others, f"some were marked {', '.join(others)}" if others else "none marked"
        ),
    ]

    experience = Experience(plan.runs[0].experience.guess)
    for result in results:
        experience.add(result)
    whole = len(info.sequences(structs.replace(plan.terms, pilot=None)))
    cost = experience.cost_of(whole)
    forecast = (
        f"about {dollars(cost.value)} ({dollars(cost.low)} to {dollars(cost.high)})"
        if cost
        else "unknown (see --price)"
    )
    return [*findings, Finding("Cost of the whole run", True, f"{forecast} for {counted(whole, 'episode')}")]
