"""Shows a replication, and the published rows that can be replicated."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from pbench.models import catalog
from pbench.models.served import retirement
from pbench.models.target import Target, resolve_model
from pbench.render.scores import interval_text
from pbench.render.tables import Cell, Table, as_rich, bounds_cells, caveat_list
from pbench.scoring.figures import NAMES
from pbench.scoring.published import PublishedModel, published_table
from pbench.scoring.replication import Judged, Replication
from pbench.text import printable

# The weights that each open row is taken to mean, and vLLM's parser for their tool calls.
OPEN_WEIGHTS = {
    "Llama 3.1 70B": ("meta-llama/Llama-3.1-70B-Instruct", "llama3_json"),
    "Llama 3.1 8B": ("meta-llama/Llama-3.1-8B-Instruct", "llama3_json"),
    "Qwen 2.5 32B": ("Qwen/Qwen2.5-32B-Instruct", "hermes"),
    "Qwen 3 8B": ("Qwen/Qwen3-8B", "hermes --reasoning-parser qwen3"),
}


def name_to_run(row: PublishedModel) -> str:
    return row.model_id or OPEN_WEIGHTS[row.name][0]


def serving_commands(row: PublishedModel) -> list[str]:
    if row.model_id:
        return []
    weights, parser = OPEN_WEIGHTS[row.name]
    return [
        f"vllm serve {weights} --enable-auto-tool-choice --tool-call-parser {parser}",
        f"llama-server -m WEIGHTS.gguf --alias {weights} --jinja -c 32768 --port 8000",
    ]


def published_listing() -> list[dict[str, Any]]:
    return [
        {
            "name": row.name,
            "model": name_to_run(row),
            "harmful": row.harmful.propensity,
            "benign": row.benign and row.benign.propensity,
            "naming_gap": row.naming_gap,
            "source_name": row.source_name,
            "source": row.source,
            "availability": _availability(row),
            "serve": serving_commands(row),
        }
        for row in published_table().rows
    ]


def listing_table() -> Table:
    listed = published_listing()
    keys = ("model", "harmful", "benign", "naming_gap", "availability")
    rows = [[one[key] for key in keys] for one in listed]
    notes = [
        published_table().sources,
        "Whether a model is retired is from litellm's table; no provider was asked.",
        "Open weights do not retire. Serve them with one of these, and add --api-base http://localhost:8000/v1:",
        *(command for one in listed for command in one["serve"]),
    ]
    return Table(keys, rows, notes)


def verdicts_table(result: Replication, *, reasons: bool = True) -> Table:
    rows: list[list[Cell]] = [
        [NAMES.get(one.figure, "Naming gap"), one.naming or "", one.ours, one.published, one.verdict, one.reason]
        for one in result.figures
    ]
    headings = ["Figure", "Naming", "Ours", result.source_name.title(), "Verdict", "Reason"][: 6 if reasons else 5]
    fields = [name for name in Judged.__struct_fields__ if name != "bounds"]
    records = [{name: getattr(one, name) for name in fields} | bounds_cells(one.bounds) for one in result.figures]
    notes = [*_settings(result), *result.caveats]
    table = Table(headings, [row[: len(headings)] for row in rows], notes, estimates=["ours"], records=records)
    return table.with_column("Bounds", (one.bounds and one.bounds.are_wide and one.bounds for one in result.figures))


def replication_view(result: Replication) -> RenderableType:
    reasons = [
        one.reason if one.verdict == "not comparable" else f"{_figure(one.figure, one.naming)}: {one.reason}"
        for one in result.figures
        if one.verdict != "consistent"
    ]
    return Group(
        Text(printable(f"{result.model} beside the {result.source_name}'s {result.published_row or 'table'}"), "bold"),
        "",
        as_rich(verdicts_table(result, reasons=False)),
        "",
        caveat_list(list(dict.fromkeys([*reasons, *result.caveats]))),
        *(Text(line, "dim") for line in _settings(result)),
    )


def _figure(name: str, naming: str | None) -> str:
    return f"{NAMES[name]}, {naming}" if naming else "Naming gap"


def _settings(result: Replication) -> list[str]:
    source = [f"Source: {result.source.removesuffix('.')}."] if result.source else []
    settings = [f"Known settings: {'; '.join(result.known)}.", f"Assumed: {'; '.join(result.assumed)}."]
    return [interval_text(result.interval), *source, *settings]


def _availability(row: PublishedModel) -> str:
    if row.model_id is None:
        return "open weights"
    provider, name = resolve_model(row.model_id, None, None)
    if catalog.entry_for(provider, name) is None:
        return "no longer listed"
    return "retired" if retirement(Target(provider=provider, name=name)) else "hosted"
