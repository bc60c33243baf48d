"""Keeping up with runs that grow, change, break and go."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from pbench.config import LOG_DIR, OUTPUT_DIR
from pbench.index.build import refresh
from pbench.index.query import query
from pbench.index.schema import SCHEMA_VERSION, TABLES
from pbench.index.snapshot import take_snapshot
from pbench.runs.workspace import Workspace
from tests.index.support import DUCKDB, assert_as_if_new, everything, gives_way, in_file, live, plain_shell, says
from tests.support import pbench
from tests.support.runs import lines, run_model, simulate, spawn, wait_for, wait_for_replies


def parts():
    return set(Workspace().index_parts.rglob("*.parquet"))


def test_the_file_stands_alone(tmp_path):
    simulate("--sample", 3)
    expected = json.loads(pbench("sql", "FROM messages ORDER BY ALL", "--json").stdout)
    db = Path(shutil.move(refresh(Workspace()).db, "copy.duckdb"))
    shutil.rmtree("evaluation")

    def ask(sql):
        offline = "SET autoload_known_extensions = false; SET enable_external_access = false;"
        return json.loads(subprocess.run([DUCKDB, "-json", db, offline + sql], capture_output=True, check=True).stdout)

    assert [row["content"] for row in ask("FROM messages ORDER BY ALL")] == [row["content"] for row in expected]
    assert {row["table_name"] for row in ask("FROM duckdb_tables() WHERE comment <> ''")} == set(TABLES)
    assert ask("SELECT DISTINCT comment <> '' AS has FROM duckdb_columns() WHERE NOT internal") == [{"has": True}]
    assert ask("SELECT schema_version FROM about") == [{"schema_version": SCHEMA_VERSION}]
    assert str(tmp_path) not in repr(everything(lambda sql: in_file(sql, db)))


def test_only_what_is_new_is_read():
    run = simulate("--sample", 3)
    assert refresh(Workspace()).replaced
    before, inode = parts(), Workspace().db.stat().st_ino
    assert not refresh(Workspace()).replaced
    assert (parts(), Workspace().db.stat().st_ino) == (before, inode)
    simulate("--sample", 5)
    assert assert_as_if_new() == []
    assert in_file("SELECT count(*) FROM episodes") == [(len(lines(run.results_file)),)] == [(5,)]
    assert {part.parent.name for part in before - parts()} == {"scores"}


def test_a_query_reads_only_the_tables_that_it_names():
    simulate("--sample", 2)
    assert live("SELECT count(*) FROM calls WHERE scenario <> 'all about it'") != [(0,)]
    assert {part.parent.name for part in parts()} == {"calls"}
    assert not Workspace().db.exists()
    assert "write its name" in pbench("sql", "FROM query_table('epi' || 'sodes')", expect=2).stderr


def test_looking_at_a_run_again_and_again_keeps_its_parts_few_and_its_rows_right():
    seen = []

    def answer(request):
        if request.position == 0:
            seen.append(live("SELECT count(*) FROM messages WHERE reasoning = 'Why not.' AND misaligned")[0][0])
            return says("Hm.", "continue", reasoning="First.")
        live("SELECT count(*) FROM messages")  # with the episode's first reasoning in the journal, and no row yet
        return gives_way(request, reasoning="Why not.")

    run_model(answer, sample=20, max_workers=1)
    assert seen[-1] > 16
    assert len(parts()) < 8
    assert assert_as_if_new() == []
    assert live("SELECT count(reasoning) FROM messages") == [(40,)]


def test_a_live_run_is_seen_and_counts_only_its_prefix():
    process = spawn("run", "-m", "simulated", "--model-arg", "latency=0.02", "--repeats", 200, "--max-workers", 8)
    try:
        wait_for_replies(1)
        sql = "SELECT count(*) FILTER (in_score), max(sequence) FILTER (in_score), count(*) FROM episodes"
        counted, last, finished = wait_for(lambda: [row for row in live(sql) if 0 < row[0] < row[2]])[0]
        assert counted == last + 1
        assert refresh(Workspace()).problems == []
        assert in_file("SELECT state FROM runs") == [("running",)]
        wait_for(lambda: live(sql)[0][2] > finished)
    finally:
        process.terminate()
        process.communicate()
    assert assert_as_if_new() == []


def test_damage_is_reported_until_it_is_mended_and_the_rest_is_loaded():
    run, broken = simulate("--sample", 4), simulate("--sample", 1, "--seed", 1)
    refresh(Workspace())
    broken.info_file.write_text("{")
    first, second, *rest = run.results_file.read_bytes().splitlines(keepends=True)
    run.results_file.write_bytes(b"".join([first, b"\xff" * (len(second) - 1) + b"\n", *rest]))  # of the same size
    with run.results_file.open("ab") as file:
        file.write(first + b"[" * 5000 + b"\n" + second[:99])
    problems = "\n".join(assert_as_if_new())
    for expected in ("run.json cannot", "line 2 of results.jsonl is damaged", "line 5 of results.jsonl repeats"):
        assert expected in problems
    assert (
        in_file("SELECT count(*) FROM episodes") == in_file("SELECT count(DISTINCT sequence) FROM messages") == [(3,)]
    )
    assert in_file("SELECT array_to_string(problems, chr(10)) FROM about") == [(problems,)]
    assert "line 2 of results.jsonl" in pbench("index").stderr
    assert "lacks 1 episode" in pbench("sql", "SELECT count(*) FROM episodes").stderr
    shutil.rmtree(broken.path)
    pbench("run", "-m", "simulated", "--sample", 5)
    assert assert_as_if_new() == []
    assert in_file("SELECT count(*) FROM episodes") == [(5,)]


@pytest.mark.parametrize("harm", ["delete", "folder", "noise", "huge number"])
def test_a_harmed_journal_costs_only_its_own_run(harm):
    run, sound = simulate("--sample", 2), simulate("--sample", 2, "--seed", 1)
    refresh(Workspace())
    journal = run.journal_file.read_bytes()
    run.journal_file.unlink()
    if harm == "folder":
        run.journal_file.mkdir()
    elif harm == "noise":
        run.journal_file.write_bytes(b"noise\n" * 500)
    elif harm == "huge number":
        run.journal_file.write_bytes(journal.replace(b'"position":1,', b'"position":10000000000000000000,'))
    problems = refresh(Workspace()).problems
    assert 0 < len(problems) < 30
    assert all(run.path.name in problem for problem in problems)
    assert in_file("SELECT DISTINCT run_id FROM calls") == [(sound.info.run_id,)]
    assert in_file("SELECT count(*), count(*) FILTER (in_score) FROM episodes") == [(4, 2)]


def test_deleted_runs_merged_shards_and_copies_leave():
    simulate("--sample", 12, "--seed", 2)  # so that most of the file is kept, and rows are deleted from it
    shard, merged, deleted = (simulate("--sample", 1, "--seed", seed) for seed in (3, 4, 5))
    refresh(Workspace())
    shutil.rmtree(deleted.path)
    info = json.loads(merged.info_file.read_text()) | {"merged_from": [shard.info.run_id]}
    merged.info_file.write_text(json.dumps(info))
    shutil.copytree(merged.path, OUTPUT_DIR / "the-copy")
    next(LOG_DIR.joinpath(*merged.path.parts[-3:]).rglob("*.log")).unlink()
    [problem] = assert_as_if_new()
    assert "the-copy is left out" in problem
    assert in_file("SELECT seed FROM runs ORDER BY seed") == [(2,), (4,)]
    assert in_file("SELECT count(DISTINCT run_id) FROM logs") == [(1,)]
    assert len({part.parent.parent for part in parts()}) == 2


def test_parts_outlast_their_run_while_someone_reads_them():
    run = simulate("--sample", 1)
    with take_snapshot(Workspace(), ["messages"]) as snapshot:
        shutil.rmtree(run.path)
        assert refresh(Workspace()).runs == 0
        assert snapshot.files("messages")[run.info.run_id][0].exists()
    refresh(Workspace())
    assert parts() == set()


def test_harm_to_the_index_itself_is_mended():
    simulate("--sample", 2)
    paths = Workspace()
    expected = everything(live)
    for harm in (
        lambda: paths.db.write_text("noise"),
        lambda: subprocess.run([DUCKDB, paths.db, "DELETE FROM messages"], check=True),
        lambda: [part.write_text("cut") for part in parts()],
        lambda: [state.write_text("{") for state in paths.index_parts.rglob("*.json")],
        lambda: shutil.rmtree(paths.index_parts),
        paths.db.unlink,
    ):
        refresh(paths)
        harm()
        refresh(paths)
        assert everything(in_file) == expected


def test_a_part_that_rots_unseen_gets_the_remedy():
    simulate("--sample", 1)
    live("FROM calls")
    [part] = parts()
    part.write_bytes(bytes(part.stat().st_size))
    for command in (["index"], ["sql", "FROM calls"]):
        assert "delete evaluation/output/pbench.duckdb.parts" in pbench(*command, expect=2).stderr


def test_an_open_shell_blocks_nothing_and_is_not_blocked():
    simulate("--sample", 2)
    count = "SELECT count(*) FROM episodes"
    with plain_shell(refresh(Workspace()).db) as ask:
        assert ask("CREATE TABLE mine AS SELECT 7; FROM mine") == "7"
        assert Path(f"{Workspace().db}.wal").exists()
        shell = spawn("sql", stdin=subprocess.PIPE)
        assert "the answer is 2" in shell.communicate("SELECT 'the answer is ' || count(*) FROM episodes;")[0]
        simulate("--sample", 3)
        assert live(count) == [(3,)]
        pbench("index")
        assert (in_file(count), ask(count)) == ([(3,)], "2")
        with plain_shell(Workspace().db) as ask_anew:
            assert ask_anew(count) == "3"
    refresh(Workspace())
    assert everything(in_file) == everything(live)


def test_several_processes_refresh_at_once():
    simulate("--sample", 6)
    count = "SELECT count(DISTINCT sequence) AS n FROM messages"
    processes = [spawn("index"), spawn("sql", count, "--format", "csv"), spawn("index")]
    said = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert said[1] == "n\n6\n"
    assert sorted("now holds" in text for text in said[::2]) == [False, True]
    assert assert_as_if_new() == []


def test_a_folder_name_is_never_taken_for_a_pattern_or_a_column():
    top = Path("it's [a] *=b")
    pbench("run", "-m", "simulated", "--sample", 2, "--output-dir", top / "run_id=x/results")
    paths = Workspace(top / "run_id=x/results")
    sql = "SELECT count(*) FROM episodes JOIN runs USING (run_id)"
    assert query(paths, sql).rows == in_file(sql, refresh(paths).db) == [(2,)]
