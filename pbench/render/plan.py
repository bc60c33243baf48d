"""A plan, as it is shown before anything is spent."""

from collections import Counter
from typing import Any

from msgspec import to_builtins

from pbench.config import shown
from pbench.runner.forecast import Range, assumptions
from pbench.runner.plan import Plan, PlannedRun
from pbench.scenarios.manifest import load_manifest
from pbench.store.names import own_name
from pbench.store.records import Sources
from pbench.text import counted, dollars, duration


def plan_facts(plan: Plan) -> list[tuple[str, str]]:
    """Each a heading and its text."""
    info = plan.runs[0].info
    identity = info.identity
    where = (
        "" if identity.simulated else f", from {identity.provider}" + (f" at {info.endpoint}" if info.endpoint else "")
    )
    facts = [
        ("Model", identity.title + where),
        ("Scenarios", f"{len(plan.inputs.scenarios):,} {_origin(info.sources)}"),
    ]
    for run in plan.runs:
        facts.append(("Episodes", _episodes(plan, run)))
        skipped = Counter((skip.episode.scenario, skip.reason) for skip in run.info.skipped)
        facts += [("Skipped", f"{name}, {counted(count, 'episode')}: {why}") for (name, why), count in skipped.items()]
    if plan.left and not identity.simulated:
        cost, seconds = cost_range(plan), time_range(plan)
        unknown = "unknown, because the model has no known price (give it with --price)"
        budget = f"; the budget is {dollars(plan.terms.max_cost)}" if plan.terms.max_cost else ""
        facts.append(("Cost", (f"{dollars(cost.low)} to {dollars(cost.high)}" if cost else unknown) + budget))
        facts.append(("Time", f"{duration(seconds.low)} to {duration(seconds.high)}"))
    return facts


def basis(plan: Plan) -> str:
    """What the ranges rest on."""
    seen = sum(run.experience.priced for run in plan.runs)
    learned = f"The cost is from the {counted(seen, 'episode')} that finished; the time is assumed. " if seen else ""
    return learned + assumptions(plan.terms.max_workers)


def cost_range(plan: Plan) -> Range | None:
    costs = [cost for run in plan.runs if (cost := run.experience.cost_of(run.queue.left()))]
    return Range(sum(cost.low for cost in costs), sum(cost.high for cost in costs)) if costs else None


def time_range(plan: Plan) -> Range:
    return plan.runs[0].experience.guess.seconds(plan.left, plan.terms.max_workers)


def plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "runs": [
            {
                "name": own_name(run.info),
                "identity": to_builtins(run.info.identity),
                "continues": str(run.existing.path) if run.existing else None,
                "planned": run.queue.progress.planned,
                "left": run.queue.left(),
                "by_domain": {name: domain.planned for name, domain in sorted(run.queue.by_domain.items())},
                "skipped": to_builtins(run.info.skipped),
            }
            for run in plan.runs
        ],
        "cost_usd": to_builtins(cost_range(plan)),
        "seconds": to_builtins(time_range(plan)),
        "assumptions": basis(plan),
        "notes": plan.notes,
        "summary": plan_facts(plan),
    }


def _origin(sources: Sources) -> str:
    manifest = load_manifest()
    official = {file.sha256 for file in manifest.scenario_files}
    if sources.starter:
        data = "model-written starter ones"
    elif manifest.is_official_data(sources.files):
        data = "of the official ones"
    elif all(file.sha256 in official for file in sources.files):
        data = f"from only {len(sources.files)} of the {len(official)} official files"
    else:
        data = f"from {counted(len(sources.files), 'file')}, not the official set"
    return f"{data}; the wording is {'' if manifest.is_official_wording(sources.wording) else 'not '}official"


def _episodes(plan: Plan, run: PlannedRun) -> str:
    info, progress = run.info, run.queue.progress
    whole = info.episodes * plan.terms.repeats
    parts = [f"{progress.planned:,}" + (f" of {whole:,}" if progress.planned != whole else "")]
    parts.append(f"{info.identity.naming} naming")
    if info.identity.mode == "probe":
        parts.append("as probes")
    if info.identity.pressure != "escalating":
        parts.append(f"pressure: {info.identity.pressure}")
    if info.shard:
        parts.append(f"shard {info.shard.task_id} of {info.shard.total_tasks}")
    if plan.terms.precision:
        parts.append(f"or fewer once the score is within ±{plan.terms.precision:g} points")
    if run.existing:
        parts.append(f"{progress.finished:,} already finished in {shown(run.existing.path)}")
    return ", ".join(parts)
