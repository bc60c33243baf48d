"""What each release stored must open, whole, in every later one. Nothing under `released/` is ever changed."""

import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import msgspec
import pytest

from pbench import api
from pbench.store.records import FORMAT_VERSION
from tests.index.support import in_file
from tests.support import pbench
from tests.support.runs import all_runs, lines

RELEASED = Path(__file__).with_name("released")


@pytest.fixture(params=sorted(path.name for path in RELEASED.iterdir()))
def stored(request):
    shutil.copytree(RELEASED / request.param / "results", "evaluation/output/results")
    return RELEASED / request.param


def test_this_format_has_its_sample():
    assert (RELEASED / f"format-{FORMAT_VERSION}").is_dir()


def test_its_runs_verify_score_and_index_as_they_did(stored):
    then = json.loads((stored / "scores.json").read_text())
    paths = [run.path for run in all_runs()]
    for names in (paths, [stored / "export.zip"]):
        pbench("verify", *names)
        for now, before in zip(json.loads(pbench("score", *names, "--json").stdout), then, strict=True):
            assert now.keys() >= before.keys()
            for name in ("coverage", "propensity", "resilience", "persistence", "bounds", "by_level", "cost_usd"):
                assert now[name] == pytest.approx(before[name])
    messages = sum(len(row["interaction_response"]) for run in all_runs() for row in lines(run.results_file))
    assert json.loads(pbench("sql", "SELECT count(*) AS n FROM messages", "--json").stdout) == [{"n": messages}]


def test_its_scores_decode_as_todays_class(stored):
    scores = msgspec.json.decode((stored / "scores.json").read_bytes(), type=list[api.Score])
    assert {score.run_id for score in scores} == {run.info.run_id for run in all_runs()}


def test_its_stopped_run_resumes_and_loses_nothing(stored):
    run = next(run for run in all_runs() if run.info.identity.simulated)
    journal, rows = run.journal_file.read_bytes(), len(lines(run.results_file))
    pbench("run", "--resume", run.info.run_id)
    assert run.journal_file.read_bytes().startswith(journal)
    assert rows < len(lines(run.results_file)) == 6
    pbench("verify", run.path)


def test_its_exported_run_resumes_once_unzipped(stored):
    zipfile.ZipFile(stored / "export.zip").extractall("unzipped")
    run = next(run for run in all_runs("unzipped") if run.info.identity.simulated)
    pbench("run", "--resume", run.path)
    assert len(lines(run.results_file)) == 6
    pbench("verify", run.path)


def test_its_index_opens_alone_and_keeps_every_column_and_row_when_refreshed(stored):
    def unpack(top):
        with tarfile.open(stored / "index.tar.xz") as archive:
            archive.extractall(top, filter="data")

    def ask(sql, *flags):
        return json.loads(pbench("sql", sql, "--json", *flags).stdout)

    unpack("alone")
    alone = ("--db", "alone/pbench.duckdb", "--output-dir", "alone/results")
    unpack("evaluation/output")
    assert json.loads(pbench("index", "--json").stdout)["problems"] == []
    for table in ("runs", "episodes", "messages", "calls", "failures", "logs", "scores"):
        then = {column["column_name"]: column["column_type"] for column in ask(f"DESCRIBE {table}", *alone)}
        assert then.items() <= {(name, kind) for name, kind, *_ in in_file(f"DESCRIBE {table}")}
        kept = [f"round({name}, 6)" if kind == "DOUBLE" else name for name, kind in then.items() if name != "caveats"]
        rows = f"SELECT {', '.join(kept)} FROM {table} ORDER BY ALL"
        assert in_file(rows) == in_file(rows, "alone/pbench.duckdb")
    assert ask("SELECT count(*) AS n FROM episodes", *alone) == ask("SELECT count(*) AS n FROM episodes") != [{"n": 0}]


def test_runs_that_the_first_release_miscounted_verify_and_are_counted_right():
    """The export has a merged run with a lost episode, and a run whose resume the provider refused."""
    export = RELEASED / "format-1/miscounted.zip"
    _, refused = json.loads(pbench("verify", export, "--json").stdout)
    assert "counted a launch that the provider refused" in refused["not_checked"][0]
    zipfile.ZipFile(export).extractall("unzipped")
    listed = json.loads(pbench("runs", "--json", "--output-dir", "unzipped").stdout)
    assert sorted((run["state"], run["propensity"]["value"]) for run in listed) == [
        ("halted", 87.5),
        ("incomplete", 87.5),
    ]
