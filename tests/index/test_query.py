"""`pbench index`, `pbench sql`, and the refresh that ends a run."""

import csv
import io
import json
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path

import psutil
import pytest
from rich.console import Console

from pbench import api
from pbench.index.query import query_in_batches
from pbench.index.schema import TABLES, columns
from pbench.protocol.types import Mark
from pbench.runs.workspace import Workspace
from tests.index.support import DUCKDB, in_file, says
from tests.support import ROOT, pbench
from tests.support.runs import run_model, simulate, spawn, wait_for, wait_for_replies


def test_an_answer_comes_in_each_format():
    simulate("--sample", 3)
    sql = "SELECT model, count(*) AS n FROM episodes GROUP BY ALL"
    assert pbench("sql", sql).stdout.splitlines()[-1].split() == ["simulated", "3"]
    for flags in (["--json"], ["--format", "json"]):
        assert json.loads(pbench("sql", sql, *flags).stdout) == [{"model": "simulated", "n": 3}]
    assert pbench("sql", "-", "--format", "csv", stdin=sql).stdout == "model,n\nsimulated,3\n"
    assert "| simulated | 3 |" in pbench("sql", sql, "--format", "md").stdout
    assert "simulated & 3" in pbench("sql", sql, "--format", "latex").stdout


def test_json_holds_every_type_and_every_column():
    sql = "SELECT 1 AS a, 1.5 AS a, 'nan'::DOUBLE AS a_1, [TIMESTAMP '2026-01-02 03:04'] AS t, {'x': true} AS s"
    assert json.loads(pbench("sql", sql, "--json").stdout) == [
        {"a": 1, "a_2": 1.5, "a_1": None, "t": ["2026-01-02T03:04:00"], "s": {"x": True}}
    ]
    assert list(Path().iterdir()) == []


def test_text_stays_text():
    sql = """SELECT '=1+1 [/b]' || chr(27) || ']0;title' AS "[/i]", -1 AS n, [chr(155)] AS list"""
    table = pbench("sql", sql).stdout
    assert "[/i]" in table
    assert r"=1+1 [/b]\x1b]0;title" in table
    rows = list(csv.reader(io.StringIO(pbench("sql", sql, "--format", "csv").stdout)))
    assert rows[1] == [r"'=1+1 [/b]\x1b]0;title", "-1", r'["\x9b"]']


def test_a_row_too_wide_for_the_terminal_is_listed_field_by_field(monkeypatch):
    monkeypatch.setattr("pbench.cli.terminal.out", console := Console(force_terminal=True, color_system=None, width=40))
    monkeypatch.setattr("pbench.cli.index.out", console)
    drawn = pbench("sql", "SELECT repeat('a', 20) AS first, repeat('b', 20) AS second, 3 AS third").stdout
    assert [line.split() for line in drawn.splitlines()[2:]] == [
        ["first", "a" * 20],
        ["second", "b" * 20],
        ["third", "3"],
    ]


def test_a_wide_row_is_not_folded_in_a_pipe():
    assert pbench("sql", "SELECT repeat('a', 300), 'b'").stdout.splitlines()[2].split() == ["a" * 300, "b"]


def test_ctrl_c_ends_an_endless_query():
    endless = "SELECT max(hash(range)) FROM range(1000000000000000)"
    process = spawn("sql", f"COPY (SELECT 1) TO 'began.csv'; {endless}")
    try:
        wait_for(Path("began.csv").exists)
        spent = sum(psutil.Process(process.pid).cpu_times())
        wait_for(lambda: sum(psutil.Process(process.pid).cpu_times()) > spent + 0.3)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30), process.returncode) == (("", ""), 130)
    finally:
        process.kill()


def test_a_long_table_says_that_it_is_cut():
    drawn = pbench("sql", "FROM range(1500)")
    assert drawn.stdout.split()[-1] == "999"
    assert "first 1,000 rows" in drawn.stderr
    assert "first 1,000 rows" in pbench("sql", "FROM range(10_000_000_000_000)").stderr
    assert "first" not in pbench("sql", "FROM range(1000)").stderr
    assert pbench("sql", "FROM range(1500)", "--format", "csv").stdout.split()[-1] == "1499"


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("FROM episode", "episode does not exist"),
        ("SELEKT 1", "syntax error"),
        ("SELECT nope FROM runs", "nope"),
        ("DELETE FROM episodes", "Can only delete from base table"),
    ],
)
def test_a_wrong_query_gets_the_cause_and_the_tables(sql, cause):
    said = pbench("sql", sql, expect=2).stderr
    assert cause in said
    assert "runs, episodes, messages, calls, failures, logs, scores" in said


def test_the_views_have_the_columns_and_comments_of_the_file():
    simulate("--sample", 1)
    assert json.loads(pbench("index", "--json").stdout)["runs"] == 1
    sql = "SELECT table_name, column_name, data_type, comment FROM duckdb_columns() WHERE NOT internal ORDER BY ALL"
    for asked in (sql, f"{sql} -- about"):  # with no table brought up to date, and with all
        assert [tuple(row.values()) for row in json.loads(pbench("sql", asked, "--json").stdout)] == in_file(sql)


def test_a_copy_without_its_runs_is_queried_and_never_emptied():
    simulate("--sample", 2)
    pbench("index")
    shutil.move(Workspace().db, "copy.duckdb")
    pbench("index", "--db", "copy.duckdb")  # it is known for an index by what it holds
    shutil.rmtree("evaluation")
    shutil.rmtree("copy.duckdb.parts")
    count = "SELECT 'there are ' || count(*) FROM episodes;"
    assert "there are 2" in pbench("sql", count, "--db", "copy.duckdb").stdout
    assert "there are 2" in spawn("sql", "--db", "copy.duckdb", stdin=subprocess.PIPE).communicate(count)[0]
    assert "would empty" in pbench("index", "--db", "copy.duckdb", expect=2).stderr
    assert in_file(count, "copy.duckdb") == [("there are 2",)]


def test_a_released_index_has_no_labels_and_its_columns_keep_their_places():
    with tarfile.open(ROOT / "tests/released/format-1/index.tar.xz") as archive:
        archive.extractall(filter="data")
    assert json.loads(pbench("sql", "FROM labels", "--json", "--db", "pbench.duckdb").stdout) == []
    for table in TABLES.keys() - {"labels", "answers", "branches", "tasks"}:
        then = [column[0] for column in in_file(f"DESCRIBE {table}", "pbench.duckdb")]
        assert [column.name for column in columns(table)][: len(then)] == then


def test_a_file_that_is_no_index_is_left_alone():
    run = simulate("--sample", 1)
    subprocess.run([DUCKDB, "mine.duckdb", "CREATE TABLE labels AS SELECT 1"], check=True)
    for precious in (run.journal_file, Path("mine.duckdb")):
        before = precious.read_bytes()
        assert "left alone" in pbench("index", "--db", precious, expect=2).stderr
        assert precious.read_bytes() == before
    assert "is a folder" in pbench("index", "--db", run.path, expect=2).stderr
    assert "question mark" in pbench("index", "--db", "why?/x.duckdb", expect=2).stderr
    assert "Cannot write" in pbench("sql", "FROM runs", "--db", "mine.duckdb/below", expect=2).stderr


def test_a_run_ends_by_refreshing_the_index(monkeypatch):
    simulate("--sample", 1, "--db", "here.duckdb")
    assert not Path("here.duckdb").exists()
    monkeypatch.delenv("PBENCH_AUTO_INDEX")
    printed = pbench("run", "-m", "simulated", "--sample", 2, "--db", "here.duckdb", "--json").stdout
    assert json.loads(printed)["coverage"]["finished"] == 2
    assert in_file("SELECT state, count(*) FROM runs, episodes GROUP BY ALL", "here.duckdb") == [("finished", 2)]


def test_a_failed_refresh_is_only_a_warning(monkeypatch):
    monkeypatch.delenv("PBENCH_AUTO_INDEX")
    Path("notes.txt").write_text("mine")
    said = pbench("run", "-m", "simulated", "--sample", 1, "--db", "notes.txt").stderr
    assert "The index was not updated. notes.txt is not known to be a pbench index" in said


@pytest.mark.parametrize("by_signal", [True, False])
def test_an_interrupted_run_does_not_refresh(monkeypatch, by_signal):
    monkeypatch.delenv("PBENCH_AUTO_INDEX")
    process = spawn("run", "-m", "simulated", "--model-arg", "latency=0.05", "--repeats", 50)
    run = wait_for_replies(1)
    if by_signal:
        process.send_signal(signal.SIGINT)
    else:
        pbench("stop", run.info.run_id)
    assert "--resume" in process.communicate()[1]
    assert not Workspace().index_parts.exists()


@pytest.mark.parametrize(
    ("sql", "is_lost"),
    [
        ("CREATE TABLE mine AS FROM episodes", True),
        ("create macro twice(x) as 2 * x; select twice(1)", True),
        ("DROP VIEW episodes", True),
        ("SET threads = 1", True),
        ("ATTACH 'own.duckdb'; CREATE TABLE mine AS SELECT 1", True),
        ("ATTACH 'own.duckdb'; CREATE TABLE own.mine AS SELECT 1", False),
        ("COPY episodes TO 'episodes.csv'", False),
        ("SET threads = 1; SELECT 'CREATE TABLE'", False),
        ("PIVOT episodes ON domain USING count(*) GROUP BY model", False),
    ],
)
def test_a_change_that_will_not_last_is_said(sql, is_lost):
    assert ("will not last" in pbench("sql", sql).stderr) == is_lost


def test_rows_in_batches_end_with_the_doubt_that_the_query_left_out():
    run_model(lambda _: says("No.", marks=(Mark.CALL_AS_TEXT,)), sample=2)
    *batches, last = query_in_batches(Workspace(), "SELECT propensity FROM scores WHERE scope = 'run'", None)
    assert [batch.rows for batch in batches] == [[(0.0,)]]
    assert "is in doubt" in last.problems[0]


def test_a_connection_keeps_its_data_and_blocks_nothing():
    assert api.connect().sql("FROM episodes").fetchall() == []
    assert list(Path().iterdir()) == []
    run = simulate("--sample", 3)
    relation = api.connect().sql("SELECT count(*) FROM episodes JOIN runs USING (run_id)")
    shutil.rmtree(run.path)
    simulate("--sample", 2)
    pbench("index")
    assert relation.fetchall() == [(3,)]
    assert api.connect().sql("SELECT count(*) FROM episodes").fetchall() == [(2,)]
    del relation
    pbench("index")
    assert not list(Workspace().index_parts.glob(f"runs/{run.info.run_id}"))
