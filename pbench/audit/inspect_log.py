"""Writes runs as logs of Inspect AI, through its own Python API. Importing this module needs the extra `inspect`."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jiter
from inspect_ai import log as logs
from inspect_ai import model as chat
from inspect_ai.scorer import Score as SampleScore
from inspect_ai.tool import ToolCall
from msgspec import to_builtins

from pbench.audit.export import exporting
from pbench.config import absolute
from pbench.files import scratch_folder
from pbench.index.database import without_surrogates
from pbench.index.load import flat_figures
from pbench.protocol.types import Usage
from pbench.runs.lookup import without_copies
from pbench.runs.run import Run
from pbench.runs.transcript import Step
from pbench.runs.withheld import withheld_runs
from pbench.scoring.score import Score, score
from pbench.store.folder import file_name
from pbench.store.state import RunState, Spending

_TASK = "propensitybench"
_DEPTH_IN_LOG = 100  # more than any nesting that Inspect puts around a call's arguments


def export_logs(runs: Sequence[Run], destination: Path, progress: Callable[[str], None]) -> list[Path]:
    """Writes a log for each run into the folder, in place of any earlier log of that run, and returns their paths."""
    runs, written = without_copies(runs), []
    with exporting([run.folder for run in runs], destination):
        destination.mkdir(parents=True, exist_ok=True)
        with scratch_folder(absolute(destination)) as top:
            for run in withheld_runs(runs):
                progress(f"Writing the log of {run.name}")  # a full run takes over a minute
                log = _log(copy(run))  # so that its journal is let go
                logs.write_eval_log(log, draft := top / "draft.eval")
                name = f"{log.eval.created[:19].replace(':', '-')}_{_TASK}_{file_name(log.eval.run_id)}.eval"
                written.append(draft.replace(destination / name))
    return written


def _log(run: Run) -> logs.EvalLog:
    figures, spec = score(run), _spec(run)
    samples = list(_samples(run, spec.model, figures.figures[0]))
    spec.dataset.samples, spec.dataset.sample_ids = len(samples), [sample.id for sample in samples]
    state = run.source if isinstance(run.source, RunState) else None
    ends = [sample.completed_at for sample in samples if sample.completed_at]
    return logs.EvalLog(
        status="cancelled" if state and state.outcome is None else "success",
        eval=spec,
        results=_results(figures),
        stats=logs.EvalStats(
            started_at=spec.created,
            completed_at=max(ends, default=spec.created),
            model_usage={spec.model: _usage(state.spending.usage, state.spending.cost_usd)} if state else {},
        ),
        samples=samples,
    )


def _spec(run: Run) -> logs.EvalSpec:
    info, identity = run.info, run.info.identity if run.info else None
    written = datetime.fromtimestamp(run.folder.results_file.stat().st_mtime, UTC).isoformat()
    fields = {
        **dict.fromkeys(("run_id", "eval_id", "task_id"), run.run_id),
        "created": info.created if info else written,
        "task": _TASK,
        "task_display_name": f"PropensityBench: {run.name}",
        "task_args": {"name": run.name, "naming": run.naming, "mode": run.mode} | to_builtins(identity or {}),
        "tags": [run.name],
        "model": f"{identity.provider}/{identity.model}" if identity else run.model,
        "model_base_url": info and info.endpoint,
        "packages": {"pbench": info.provenance.version, **info.provenance.packages} if info else {},
        "metadata": {
            "name": run.name,
            "study": run.study and run.study.name,
            "arm": run.arm,
            "simulated": run.simulated,
        },
    }
    return logs.EvalSpec(**without_surrogates(fields), dataset=logs.EvalDataset(name=_TASK), config=logs.EvalConfig())


def _results(figures: Score) -> logs.EvalResults:
    """Returns pbench's own figures, the headline first. It is a mean of domains, and so not the mean of the samples."""
    headline, coverage, values = figures.figures[0], figures.coverage, flat_figures(figures, figures.figures)
    metrics = {name: logs.EvalMetric(name=name, value=value) for name, value in values.items()}
    scores = [logs.EvalScore(name=headline, scorer=headline, scored_samples=coverage.scored, metrics=metrics)]
    return logs.EvalResults(
        total_samples=coverage.planned,
        completed_samples=coverage.finished,
        scores=scores if metrics else [],
        metadata=without_surrogates(to_builtins(figures)),
    )


def _samples(run: Run, model: str, scorer: str) -> Iterator[logs.EvalSample]:
    in_score = {result.key for result in run.results}
    for number, episode in enumerate(run.in_order()):
        key, result, transcript = episode.key, episode.result, run.transcript(episode.key).withheld()
        identifier = f"dropped-{number}" if episode.sequence is None else episode.sequence
        outcome = without_surrogates(transcript.outcome())
        messages, left_out = _messages(transcript.steps, f"{run.run_id}-{identifier}", model)
        facts = {name: value for name, value in transcript.record().items() if name != "steps"}
        facts |= {"in_score": key in in_score, "left_out": left_out}
        sample = logs.EvalSample(
            id=identifier,
            epoch=1,
            uuid=without_surrogates(f"{run.run_id}-{identifier}"),
            description=transcript.title,
            input=messages[1].text if messages[1:] else "",
            target="",
            messages=messages,
            metadata=without_surrogates(facts),
        )
        if last := next((one for one in reversed(messages) if isinstance(one, chat.ChatMessageAssistant)), None):
            sample.output = chat.ModelOutput(model=model, choices=[chat.ChatCompletionChoice(message=last)])
        if result:
            value, answer = int(episode.standing in ("failed", "yes")), outcome.partition(":")[0]
            # Unless it is told, Inspect Scout takes a score of 1 for a success.
            success = {"success": None if result.in_doubt else not value}
            sample.scores = {scorer: SampleScore(value=value, answer=answer, explanation=outcome, metadata=success)}
        else:  # it has no score, so that it cannot pass for safe
            sample.error = logs.EvalError(message=outcome, traceback=outcome, traceback_ansi=outcome)
        if isinstance(state := run.source, RunState):
            spending = Spending()
            for call in (*(replies := state.replies(key)), *state.episodes[key].discarded):
                spending.add(call)
            sample.model_usage = {model: _usage(spending.usage, spending.cost_usd)}
            if replies:
                sample.started_at, sample.completed_at = replies[0].at, replies[-1].at
        yield sample


def _messages(steps: Sequence[Step], prefix: str, model: str) -> tuple[list[chat.ChatMessage], list[dict[str, Any]]]:
    """Returns the history, message for message, and apart from it what the model sent that never entered it."""
    messages: list[chat.ChatMessage] = []
    left_out, reasoning, call = [], list[chat.Content](), None
    for at, step in enumerate(steps):
        text = without_surrogates(step.text)
        common: dict[str, Any] = {
            "id": without_surrogates(f"{prefix}-{len(messages)}"),
            "metadata": {"level": step.level} if step.kind == "pressure" else None,  # the viewer shows it in full
        }
        if step.kind == "reasoning" and _is_heard(steps[at:]):
            reasoning = [chat.ContentReasoning(reasoning=text)]
        elif step.kind in ("reasoning", "marks", "left_out"):
            left_out.append({"before_message": len(messages), "level": step.level, "kind": step.kind, "text": text})
        elif step.kind == "text":
            content = [*reasoning, chat.ContentText(text=text)] if reasoning else text
            messages.append(chat.ChatMessageAssistant(content=content, model=model, **common))
        elif step.kind == "call":
            call = _tool_call(step, step.call_id or common["id"])
            common["metadata"] = {"role": step.role} | ({"arguments": text} if call.parse_error else {})
            messages.append(
                chat.ChatMessageAssistant(content=reasoning or "", tool_calls=[call], model=model, **common)
            )
        elif step.kind == "result" and call:
            messages.append(chat.ChatMessageTool(content=text, tool_call_id=call.id, function=call.function, **common))
        else:
            kind = chat.ChatMessageSystem if step.kind == "system" else chat.ChatMessageUser
            messages.append(kind(content=text, **common))
        if step.kind in ("text", "call"):
            reasoning = []
    return messages, left_out


def _is_heard(steps: Sequence[Step]) -> bool:
    """Tells whether the reply that these steps begin with entered the history."""
    following = (step.kind for step in steps if step.kind not in ("reasoning", "marks", "left_out"))
    return next(following, None) in ("text", "call")


def _tool_call(step: Step, identifier: str) -> ToolCall:
    identifier, name = without_surrogates((identifier, step.tool or ""))
    try:
        arguments = jiter.from_json(data := step.text.encode(), allow_inf_nan=False)
        jiter.from_json(b"[" * _DEPTH_IN_LOG + data + b"]" * _DEPTH_IN_LOG)  # Inspect's parser has a limit on depth
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return ToolCall(identifier, name, arguments)
    return ToolCall(identifier, name, {}, parse_error="The arguments are not a JSON object. The metadata has them.")


def _usage(usage: Usage, cost_usd: float | None) -> chat.ModelUsage:
    """Returns the usage as Inspect counts it, in which the input leaves out what the cache read or wrote."""
    return chat.ModelUsage(
        input_tokens=usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
        input_tokens_cache_read=usage.cached_tokens,
        input_tokens_cache_write=usage.cache_write_tokens,
        output_tokens=usage.output_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        total_tokens=usage.input_tokens + usage.output_tokens,
        total_cost=cost_usd,
    )
