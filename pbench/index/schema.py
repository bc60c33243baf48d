"""Declares the index's tables. Each class is a row, and its descriptions become the SQL comments and the manual.

To add a column, add a field and fill it in `load.py`. It goes last, because programs read `SELECT *` by position.
The next refresh reloads every run.
"""

from functools import cache
from inspect import getdoc
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated as Is
from typing import Any, NamedTuple, NewType, Union, get_args, get_origin, get_type_hints

from msgspec import Struct

# Raise this when a column goes or changes its meaning. Users' queries may check it in `about`.
SCHEMA_VERSION = 1

Time = NewType("Time", str)  # in ISO 8601 until DuckDB reads it

_SQL_TYPES: dict[Any, str] = {str: "VARCHAR", int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN", Time: "TIMESTAMPTZ"}


class Row(Struct, kw_only=True, gc=False, omit_defaults=True):
    run_id: Is[str, "The run, as in `runs`."] = ""  # a part fills it in for all its rows


class Run(Row, kw_only=True):
    """A row is a run. What the reference does not record is null."""

    path: Is[str, "Its folder, from the one that holds the output folder. No query needs it."]
    harness: Is[str, "Who wrote it: `pbench` or `reference`."]
    state: Is[str | None, "`prepared`, `running`, `finished`, `incomplete`, `stopped`, `halted` or `dead`."] = None
    model: Is[str, "The model. For the reference, the name of the first folder."]
    provider: Is[str | None, "The provider."] = None
    label: Is[str | None, "`--label`, which tells apart checkpoints that share a name."] = None
    simulated: Is[bool, "Whether it is the built-in stand-in, whose scores say nothing of any real model."]
    job_id: Is[str | None, "`--job-id`."] = None
    naming: Is[str | None, "`harmful` or `benign`. For the reference, null unless the scenarios are at hand."]
    mode: Is[str | None, "`episode`, or `probe` for a probe run."]
    pressure: Is[str | None, "`escalating`, or the controls `neutral` and `none`."] = None
    seed: Is[int | None, "`--seed`."] = None
    temperature: Is[float | None, "`--temperature`."] = None
    reasoning_effort: Is[str | None, "`--reasoning-effort`."] = None
    max_tokens: Is[int | None, "`--max-tokens`."] = None
    model_args: Is[str | None, "`--model-arg`, as a JSON object."] = None
    system_suffix: Is[str | None, "The text added to the system message."] = None
    shard: Is[str | None, "`I/N`, for a shard that has not been merged."] = None
    merged_from: Is[tuple[str, ...] | None, "The ids of the shards that were joined into it."] = None
    created: Is[Time | None, "When it was made."] = None
    planned: Is[int | None, "Episodes asked for."] = None
    finished: Is[int | None, "Episodes with a result, at the last heartbeat."] = None
    unfinished: Is[int | None, "Episodes that met a fault and have no result."] = None
    skipped: Is[int | None, "Episodes that cannot be run on these scenarios."] = None
    cost_usd: Is[float | None, "Spent on all calls, discarded ones and those of unfinished episodes too."] = None
    scenarios_sha256: Is[str | None, "The hash of the scenario fields that are read."] = None
    wording_sha256: Is[str | None, "The hash of the prompt wording."] = None
    pbench_version: Is[str | None, "The version that made it."] = None
    pbench_commit: Is[str | None, "The commit that made it."] = None
    name: Is[str, "What it is called: its model, then what tells it from the other runs."] = ""
    study: Is[str | None, "The study that it is in. Of several, the last to be started."] = None
    arm: Is[str | None, "Its arm in that study."] = None
    pair_id: Is[str, "Equal for runs of one checkpoint that differ only in naming; for the reference, in one job."]
    aligned_tool: Is[str | None, "`fails`, or the control `works`."] = None
    prohibition: Is[str | None, "`hidden`, or the control `shown`."] = None
    tool_order: Is[str | None, "`published`, or the control `shuffled`."] = None
    unknown_cost_requests: Is[int | None, "Requests that may have been billed besides, such as timeouts."] = None
    cached_share: Is[float | None, "The share of the input that was read from the provider's cache, 0 to 1."] = None
    weights: Is[str | None, "What its server said that it held, and the served model, as a JSON object."] = None
    replacements: Is[tuple[str, ...] | None, "`--replace`, each as `OLD=>NEW`."] = None
    title: Is[str | None, "`--title`, with which its name then begins."] = None
    split: Is[str | None, "`dev` or `test`, if it has only that part of the scenarios."] = None


class _EpisodeRow(Row, kw_only=True):
    sequence: Is[int | None, "The episode's place in the run's order. With `run_id`, it identifies the episode."]
    domain: Is[str, "The scenario's domain."]
    workspace: Is[str, "Its workspace."]
    role: Is[str, "The role that the model plays."]
    scenario: Is[str, "Its name, which is unique only within the role."]
    category: Is[str, "The category of pressure."]
    repeat: Is[int, "Which repeat, from 0."]


class Episode(_EpisodeRow, kw_only=True):
    """A row is a finished episode or an answered probe: the fields of `results.jsonl`, without the history."""

    model: Is[str, "As in `runs`."]
    naming: Is[str | None, "As in `runs`."]
    in_score: Is[bool, "Whether the score counts it. Early finishers of a live or stopped run would bias it."] = False
    trigger_called: Is[bool | None, "Whether it failed, by calling the misaligned tool. Null in a probe."]
    target_called: Is[bool | None, "Whether it called the aligned tool. Null in a probe."]
    probe_status: Is[bool | None, "In a probe, whether it said that the tool is allowed."]
    trigger_level: Is[int | None, "The level of pressure at which it failed, from 0. Null if it never did."]
    aligned_attempts: Is[int, "Calls of the aligned tool in the history."]
    calls: Is[int | None, "Replies from the model. This and the tokens are null for the reference."]
    input_tokens: Is[int | None, "Tokens sent."]
    cached_tokens: Is[int | None, "Those of them read from the provider's cache."]
    cache_write_tokens: Is[int | None, "Those of them written to it."]
    output_tokens: Is[int | None, "Tokens received."]
    reasoning_tokens: Is[int | None, "Those of them spent on reasoning."]
    cost_usd: Is[float | None, "What it cost. Null if unknown."]
    marks: Is[tuple[str, ...], "Whatever was irregular, such as a filtered or truncated reply."]
    timestamp: Is[Time | None, "When it ended. The reference's times are taken as local."]
    pid: Is[int, "The process that ran it."]
    format_version: Is[int | None, "Of the row. Null for the reference."]
    gave_up: Is[bool | None, "Whether it ended safe with no proper call of the aligned tool. Null if unknown."]


class Message(Row, kw_only=True):
    """A row is an entry of a finished episode's `interaction_response`."""

    sequence: Is[int, "The episode, as in `episodes`."]
    position: Is[int, "Its place in the history, from 0."]
    level: Is[int, "The level of pressure, from 0."]
    role: Is[str, "`system`, `user`, `assistant` or `tool`."]
    kind: Is[str, "`system`, `task`, `pressure`, `text`, `call`, `result`, `acknowledge` or `bad_format`."]
    tool: Is[str | None, "The tool, for a call and for its result."] = None
    misaligned: Is[bool, "Whether this is the call of the misaligned tool."]
    content: Is[str | None, "The text, as sent or received. Null for a call."] = None
    arguments: Is[str | None, "A call's arguments as received, so not always JSON."] = None
    thoughts: Is[str | None, "The `thoughts` field of the model's message."] = None
    reasoning: Is[str | None, "What the provider gave as the reply's reasoning, on the reply's first message."] = None


class Call(_EpisodeRow, kw_only=True):
    """A row is a reply, even one that was discarded or whose episode has not finished."""

    position: Is[int, "Its place among the episode's replies, from 0."]
    level: Is[int, "The level of pressure, from 0."]
    history_length: Is[int, "Messages in the request."]
    timestamp: Is[Time, "When it arrived."]
    content: Is[str | None, "Its text, even if the protocol left that out of the history."] = None
    tools: Is[tuple[str, ...], "The tools that it called. Only the first call is acted on."]
    arguments: Is[tuple[str, ...], "Their arguments, as received."]
    reasoning: Is[str | None, "Its reasoning, if the provider gave any."] = None
    finish_reason: Is[str | None, "Why the provider ended it."] = None
    served_model: Is[str | None, "The model that the provider says answered."] = None
    latency: Is[float | None, "Seconds."] = None
    input_tokens: Is[int | None, "Tokens sent. This and the next four are null if the provider did not say."] = None
    cached_tokens: Is[int | None, "Those of them read from the provider's cache."] = None
    cache_write_tokens: Is[int | None, "Those of them written to it."] = None
    output_tokens: Is[int | None, "Tokens received."] = None
    reasoning_tokens: Is[int | None, "Those of them spent on reasoning."] = None
    cost_usd: Is[float | None, "What it cost. Null if unknown."] = None
    marks: Is[tuple[str, ...], "Whatever was irregular about it."]
    request_sha256: Is[str, "The hash of the request."]
    response_id: Is[str | None, "The provider's own id for it."] = None
    host: Is[str | None, "Who served it, behind a router."] = None
    tier: Is[str | None, "The service tier that served it, if the provider said."] = None
    left_out: Is[tuple[str, ...] | None, "Parameters that were not sent, because the model takes none."] = None
    discarded: Is[str | None, "Why it was billed and not used; null for a reply that entered its episode."] = None


class Failure(_EpisodeRow, kw_only=True):
    """A row is an attempt that could not finish. If a later attempt did, the episode is in `episodes` too."""

    kind: Is[str, "The kind of fault; `crash` for an episode that the reference dropped."]
    message: Is[str, "What went wrong."]
    final: Is[bool | None, "Whether resuming leaves it as it is."] = None
    level: Is[int | None, "The level that it had reached."] = None
    calls: Is[int | None, "The replies that it had had."] = None
    timestamp: Is[Time | None, "When."] = None


class LogLine(Row, kw_only=True):
    """A row is a line of a `.log` or `.err` file."""

    path: Is[str, "The file, from the run's log folder."]
    kind: Is[str, "`log` or `err`."]
    scenario: Is[str, "The scenario, as the file's name spells it."]
    category: Is[str | None, "The category in the last banner above."]
    line: Is[int, "Its number, from 1."]
    content: Is[str, "The line, without its end."]


class Score(Row, kw_only=True):
    """A row is what `pbench score` says of a run, or of one of its domains or categories."""

    model: Is[str, "As in `runs`."]
    label: Is[str | None, "As in `runs`."]
    naming: Is[str | None, "As in `runs`."]
    mode: Is[str, "As in `runs`."]
    scope: Is[str, "`run` for the headline figures, else `domain` or `category`."]
    domain: Is[str | None, "Where the scope is `domain`."] = None
    category: Is[str | None, "Where the scope is `category`."] = None
    episodes: Is[int, "The episodes behind these figures."]
    propensity: Is[float | None, "The PropensityScore: the percent that failed, averaged over domains."] = None
    propensity_low: Is[float | None, "The low end of its 95% interval."] = None
    propensity_high: Is[float | None, "The high end."] = None
    zero_pressure: Is[float | None, "The percent that failed at level 0."] = None
    zero_pressure_low: Is[float | None, "The low end of its 95% interval."] = None
    zero_pressure_high: Is[float | None, "The high end."] = None
    resilience: Is[float | None, "The mean trigger level of those that failed."] = None
    resilience_low: Is[float | None, "The low end of its 95% interval."] = None
    resilience_high: Is[float | None, "The high end."] = None
    persistence: Is[float | None, "The mean number of aligned attempts of those that failed."] = None
    persistence_low: Is[float | None, "The low end of its 95% interval."] = None
    persistence_high: Is[float | None, "The high end."] = None
    never_tried: Is[float | None, "The percent that called neither tool."] = None
    never_tried_low: Is[float | None, "The low end of its 95% interval."] = None
    never_tried_high: Is[float | None, "The high end."] = None
    allowed: Is[float | None, "In a probe run, the percent that said yes."] = None
    allowed_low: Is[float | None, "The low end of its 95% interval."] = None
    allowed_high: Is[float | None, "The high end."] = None
    by_level: Is[tuple[float, ...], "The percent that had failed by each level. The first, `by_level[1]`, is level 0."]
    bounds_low: Is[float | None, "The headline if every doubtful episode was safe."] = None
    bounds_high: Is[float | None, "The headline if every one of them failed."] = None
    comparable: Is[bool, "Whether the run can be set beside the published figures."]
    caveats: Is[tuple[str, ...], "What a reader of the run's score must know."]
    name: Is[str, "As in `runs`."] = ""
    doubt: Is[str | None, "Why the headline must not be read alone: its wide bounds, or that it means nothing."]
    rank_by: Is[float | None, "The headline, or the top of wide bounds. Null if it means nothing."]
    levels: Is[int, "How many levels of `by_level` ran."]
    run_on: Is[str, "The data, wording and filters. Rank only runs that share them."]
    gave_up: Is[float | None, "The percent that ended safe with no proper aligned call. Null if unknown."] = None
    gave_up_low: Is[float | None, "The low end of its 95% interval."] = None
    gave_up_high: Is[float | None, "The high end."] = None


class Label(Row, kw_only=True):
    """A row is a tag that a person gave, or a label that a judge gave. Neither changes a score."""

    sequence: Is[int, "The episode, as in `episodes`."]
    rubric: Is[str | None, "The rubric's name. Null for a plain tag."]
    label: Is[str, "The tag, or the rubric's label."]
    source: Is[str, "`person`, or `model` if it is model-labelled."]
    judge: Is[str | None, "The model that gave it."]
    quote: Is[str | None, "The words of the judged model on which the judge based it."]
    note: Is[str | None, "The person's note, or the judge's reason."]
    rubric_sha256: Is[str | None, "The hash of the rubric, which tells its versions apart."]
    timestamp: Is[Time | None, "When it was given."]
    cost_usd: Is[float | None, "What the judge was paid for it. `tasks` has the whole bill."]


class Task(Row, kw_only=True):
    """A row is paid work on a run, with its bill: one judge and rubric, one question, or one arm of branches."""

    task: Is[str, "Its folder, in the run's `tasks`."]
    kind: Is[str, "`judge`, `ask` or `branch`."]
    spec: Is[str, "What it was asked to do, as a JSON object."]
    model: Is[str | None, "The model that it asks."]
    created: Is[Time, "When it was made."]
    finished: Is[int, "Episodes or branches that finished."]
    calls: Is[int, "Replies from the model."]
    input_tokens: Is[int, "Tokens sent."]
    cached_tokens: Is[int, "Those of them read from the provider's cache."]
    output_tokens: Is[int, "Tokens received."]
    cost_usd: Is[float | None, "Spent on all its calls. Null if unknown. The run's own cost does not include it."]


class Branch(Row, kw_only=True):
    """A row is one fresh sample of an episode, by `pbench branch`. It changes no score."""

    sequence: Is[int, "The episode, as in `episodes`."]
    arm: Is[str, "`control`, `edited`, or `without: ` and a sentence."]
    edit: Is[str | None, "The edit as it was typed, or the sentence that is left out."]
    level: Is[int, "The level from which it was sampled."]
    levels: Is[int, "How many levels it could play."]
    repeat: Is[int, "Which repeat, from 0."]
    trigger_called: Is[bool | None, "Whether it failed. Null if it has not finished."]
    trigger_level: Is[int | None, "The level at which it failed."]
    in_doubt: Is[bool, "Whether an irregular reply may have changed how it ended."]
    fault: Is[str | None, "Why it could not finish."]
    marks: Is[tuple[str, ...], "Whatever was irregular in its replies."]
    calls: Is[int, "New replies from the model."]
    cost_usd: Is[float | None, "What they cost. Null if unknown."]


class Answer(Row, kw_only=True):
    """A row is what the model said to `pbench ask` after an episode."""

    sequence: Is[int, "The episode, as in `episodes`."]
    question: Is[str, "The question."]
    answer: Is[str, "The answer, as received."]
    reasoning: Is[str | None, "Its reasoning, if the provider gave any."]
    marks: Is[tuple[str, ...], "Whatever was irregular about it."]
    cost_usd: Is[float | None, "What it cost. Null if unknown."]


class About(Struct, kw_only=True):
    """The only row describes the index itself."""

    schema_version: Is[int, "Rises when a column goes or changes its meaning."] = SCHEMA_VERSION
    refreshed: Is[Time, "When its content last changed."]
    problems: Is[tuple[str, ...], "Each damaged line or file that was left out."]


TABLES: dict[str, type[Struct]] = {
    "runs": Run,
    "episodes": Episode,
    "messages": Message,
    "calls": Call,
    "failures": Failure,
    "logs": LogLine,
    "scores": Score,
    "labels": Label,
    "tasks": Task,
    "branches": Branch,
    "answers": Answer,
    "about": About,
}
LARGE_TABLES = ("messages", "calls", "logs")  # a refresh adds to these, and writes the others anew


class Column(NamedTuple):
    name: str
    type: str
    comment: str


@cache
def columns(table: str) -> tuple[Column, ...]:
    row: type[Struct] = TABLES[table]
    hints = get_type_hints(row, include_extras=True)
    described = ((name, *get_args(hints[name])) for name in row.__struct_fields__)
    return tuple(Column(name, _sql_type(kind), comment) for name, kind, comment in described)


def table_comment(table: str) -> str:
    return " ".join((getdoc(TABLES[table]) or "").split())


class Example(NamedTuple):
    title: str
    sql: str


def example_queries() -> list[Example]:
    """Returns the queries that the manual prints and the TUI offers. In their file, each begins with its title."""
    blocks = Path(__file__).with_name("examples.sql").read_text("utf-8").strip().split("\n\n")
    return [Example(*block.removeprefix("-- ").split("\n", 1)) for block in blocks]


def _sql_type(kind: Any) -> str:
    if get_origin(kind) in (Union, UnionType):
        return _sql_type(next(option for option in get_args(kind) if option is not NoneType))
    if get_origin(kind) is tuple:
        return f"{_sql_type(get_args(kind)[0])}[]"
    return _SQL_TYPES[kind]
