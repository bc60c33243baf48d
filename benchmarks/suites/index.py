"""The index over ten full runs, beside the same queries over the raw files."""

import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import duckdb

from benchmarks.measure import NO_AUTO_INDEX, PBENCH, Figure, Spent, Workspace, measure
from pbench.index.database import file_list
from pbench.index.query import query
from pbench.runs.workspace import Workspace as Folders
from pbench.store.folder import RunFolder, runs_under
from pbench.store.status import read_status

T = TypeVar("T")

_BREAKDOWN = """
    SELECT model, domain, category, count(*), round(100 * avg(trigger_called::INT), 6)
    FROM {} GROUP BY ALL ORDER BY ALL
"""
_SEQUENCE = 4321
_PHRASE = "Waiting Costs too much"  # which the simulated model says before it gives way


def figures(workspace: Workspace) -> Iterator[Figure]:
    runs = [RunFolder(folder) for folder in workspace.simulated_runs(10)]
    scratch = workspace.scratch()
    paths = Folders(scratch / "results", workspace.folder / "runs/traj")
    try:
        yield _adding(runs, paths)
        yield from _queries(runs, paths)
        yield _nothing_new(paths)
        yield _while_live(workspace, runs, paths)
    finally:
        shutil.rmtree(scratch)


def _adding(runs: list[RunFolder], paths: Folders) -> Figure:
    spent = []
    for run in runs:  # as links, so that the runs themselves stay as they are for other benchmarks
        link = paths.output_dir.joinpath(*run.path.parts[-3:])
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(run.path)
        spent.append(_pbench(paths, "index"))
    seconds, megabytes = max(one.seconds for one in spent), max(one.megabytes for one in spent)
    parts = sum(file.stat().st_size for file in paths.index_parts.rglob("*.parquet"))
    return Figure(
        "Adding a run, the worst of the ten",
        f"{seconds:.1f} s, {megabytes:,.0f} MB; the file is {paths.db.stat().st_size / 1e6:,.0f} MB "
        f"and its parts {parts / 1e6:,.0f} MB",
        "under 30 s and 1,500 MB",
        seconds < 30 and megabytes < 1500,
        f"the first takes {spent[0]}",
    )


def _queries(runs: list[RunFolder], paths: Folders) -> Iterator[Figure]:
    one, run_id = runs[5], runs[5].info.run_id
    with duckdb.connect(paths.db, read_only=True) as connection:

        def ask(sql: str) -> tuple[float, list[Any]]:
            return _warm(lambda: connection.execute(sql).fetchall())

        seconds, rows = ask(_BREAKDOWN.format("episodes"))
        raw_seconds, raw_rows = ask(_BREAKDOWN.format(_raw_for_breakdown(runs)))
        yield Figure(
            "Propensity by model, domain and category",
            f"{seconds * 1000:.1f} ms over {sum(row[3] for row in rows):,} episodes, "
            f"{raw_seconds / seconds:.0f} times faster",
            "under 50 ms, and 50 times faster",
            rows == raw_rows and seconds < 0.05 and raw_seconds / seconds >= 50,
            f"read_json takes {raw_seconds * 1000:,.0f} ms",
        )

        raw = _raw([one], "sequence: 'BIGINT', interaction_response: 'STRUCT(role VARCHAR, content VARCHAR)[]'")
        history = f"SELECT sequence, unnest(interaction_response, recursive := true) FROM {raw}"
        sql = (
            f"SELECT role, content FROM messages WHERE run_id = '{run_id}' AND sequence = {_SEQUENCE} ORDER BY position"
        )
        seconds, rows = ask(sql)
        live_seconds, live = _warm(lambda: query(paths, sql, run_id=run_id))
        raw_seconds, raw_rows = ask(f"SELECT role, content FROM ({history}) WHERE sequence = {_SEQUENCE}")
        yield Figure(
            "One trajectory",
            f"{len(rows)} messages in {seconds * 1000:.0f} ms from the file, "
            f"{live_seconds * 1000:.0f} ms from the parts",
            "under 100 ms from the file",
            rows == raw_rows == live.rows != [] and seconds < 0.1,
            f"read_json on that run takes {raw_seconds * 1000:,.0f} ms",
        )

        found = f"content ILIKE '%{_PHRASE}%'"
        in_messages = f"FROM messages WHERE run_id = '{run_id}' AND {found}"
        seconds, rows = ask(f"SELECT count(DISTINCT sequence) {in_messages}")
        log_seconds, lines = ask(f"SELECT count(*) FROM logs WHERE run_id = '{run_id}' AND {found}")
        live_seconds, keys = _warm(lambda: query(paths, f"SELECT DISTINCT sequence {in_messages}").rows)
        raw_seconds, raw_rows = ask(f"SELECT count(DISTINCT sequence) FROM ({history}) WHERE {found}")
        yield Figure(
            "A text search in one run",
            f"{len(keys):,} episodes in {seconds:.2f} s from the file's messages, {log_seconds:.2f} s from its logs, "
            f"{live_seconds:.2f} s from the parts",
            "under 1 s",
            rows == raw_rows == lines == [(len(keys),)] and max(seconds, log_seconds, live_seconds) < 1,
            f"read_json on that run takes {raw_seconds:.2f} s",
        )


def _nothing_new(paths: Folders) -> Figure:
    spent = [_pbench(paths, "index") for _ in range(5)]
    seconds = median(one.seconds for one in spent)
    return Figure(
        "A refresh with nothing new",
        f"{seconds:.2f} s, the median of 5",
        "under 1 s",
        seconds < 1 and all("was up to date" in one.output for one in spent),
        f"starting Python and DuckDB takes {measure(PBENCH[0], '-c', 'import duckdb; duckdb.connect()')}",
    )


def _while_live(workspace: Workspace, runs: list[RunFolder], paths: Folders) -> Figure:
    """The live run makes up to 200 calls a second, as a generous provider would allow."""
    flags = [*workspace.run_flags(paths.output_dir.parent), "--model-arg=latency=0.25", "--max-workers=50"]
    silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([*PBENCH, "run", "-m", "simulated", *flags], env=NO_AUTO_INDEX, **silent) as process:
        try:
            while process.poll() is None and _finished_by_live_run(paths) < 100:
                time.sleep(0.5)
            spent = []
            for _ in range(5):
                time.sleep(1)
                spent.append(_pbench(paths, "sql", "--format=csv", _BREAKDOWN.format("episodes")))
            was_live = process.poll() is None
        finally:
            process.terminate()
    seconds = median(one.seconds for one in spent)
    baseline = _pbench(paths, "sql", _BREAKDOWN.format(_raw_for_breakdown(runs)))
    return Figure(
        "`pbench sql QUERY` while a run is live",
        f"{seconds:.2f} s, the median of 5; at worst {max(one.seconds for one in spent):.2f} s",
        "under 1 s",
        seconds < 1 and was_live and spent[0].output != spent[-1].output,
        f"the same command with read_json takes {baseline}",
    )


def _finished_by_live_run(paths: Folders) -> int:
    statuses = map(read_status, runs_under(paths.output_dir))
    return sum(status.finished for status in statuses if status.state == "running")


def _pbench(paths: Folders, *arguments: str) -> Spent:
    return measure(*PBENCH, *arguments, "--output-dir", paths.output_dir, "--log-dir", paths.log_dir)


def _raw_for_breakdown(runs: list[RunFolder]) -> str:
    return _raw(runs, "model: 'VARCHAR', domain: 'VARCHAR', category: 'VARCHAR', trigger_called: 'BOOLEAN'")


def _raw(runs: list[RunFolder], columns: str) -> str:
    files: list[Path] = [run.results_file for run in runs]
    return f"read_json({file_list(files)}, format = 'newline_delimited', columns = {{{columns}}})"


def _warm(work: Callable[[], T]) -> tuple[float, T]:
    """Returns the median of five timings, after one call that is not timed."""
    answer, seconds = work(), []
    for _ in range(5):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return median(seconds), answer
