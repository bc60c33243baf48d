import gzip
import hashlib
import json
import platform
import re
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from pbench.errors import Refusal
from pbench.store import archive
from pbench.store.provenance import current_provenance
from tests.support import pbench, working_in
from tests.support.providers import Error, gives_way, serve
from tests.support.runs import all_runs, simulate


def contents(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def rewrite(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, data in members.items():
            file.writestr(name, data)


def test_an_export_scores_and_verifies_like_its_runs():
    simulate("--use-benign", "both", "--sample", 8)
    paths = [run.path for run in all_runs()]
    pbench("export", *paths, "-o", "out.zip")
    members = contents("out.zip")
    scores = json.loads(pbench("score", *paths, "--json").stdout)
    assert json.loads(pbench("score", "out.zip", "--json").stdout) == scores == json.loads(members["scores.json"])
    assert pbench("verify", "out.zip").stdout.count("Verified") == 2
    assert b"Naming gap, benign minus harmful" in members["report.html"]
    sums = {f"{hashlib.sha256(data).hexdigest()}  {name}" for name, data in members.items() if name != "SHA256SUMS"}
    assert set(members["SHA256SUMS"].decode().splitlines()) == sums


def test_an_export_names_no_host_user_path_or_private_endpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "lab-node-17")
    current_provenance.cache_clear()
    weights = "/home/somebody/checkpoints/step-900"

    def answer(seen):
        return Error(400, f"Flagged by lab-node-17 in {weights}") if seen.number == 3 else gives_way(1)(seen)

    with serve(answer) as provider:
        provider.models = [{"id": weights, "root": weights, "owned_by": "somebody", "max_model_len": 8192}]
        pbench("run", *provider.flags(model=weights), "--input-dir", "starter", "--sample", 4, expect=1)
    current_provenance.cache_clear()
    (run,) = all_runs()
    pbench("export", run.path)
    members = contents("runs.zip")
    members["inputs"] = gzip.decompress(members["runs/1/inputs.json.gz"])
    everything = b"".join([*members.values(), *map(str.encode, members)]).decode(errors="replace")
    for private in ("lab-node-17", "somebody", "127.0.0.1"):
        assert private in run.journal_file.read_text()
        assert private not in everything
    assert str(tmp_path) not in everything
    assert '"max_model_len":8192' in everything
    pbench("verify", "runs.zip")
    score = json.loads(pbench("score", "runs.zip", "--json").stdout)
    assert re.fullmatch("withheld-[a-p]{8}/step-900", score["model"])
    assert (score["coverage"]["unfinished"], score["served_instead"]) == (1, [])
    pbench("score", "runs.zip/step-900")
    zipfile.ZipFile("runs.zip").extractall("unzipped")
    assert "Give yours with --api-base" in pbench("run", "--like", "unzipped/runs/1", expect=2).output


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A folder with a run and its export, which takes seconds to draw."""
    top = tmp_path_factory.mktemp("exported")
    with working_in(top):
        pbench("export", simulate("--sample", 3).path)
    return top


@pytest.fixture
def members(exported):
    shutil.copytree(exported, ".", dirs_exist_ok=True)
    return contents("runs.zip")


def test_a_changed_export_is_not_scored_and_its_row_is_named(members):
    name = "runs/1/results.jsonl"
    rewrite("runs.zip", members | {name: members[name].replace(b'"calls":', b'"calls":1', 1)})
    assert "does not match its checksum" in pbench("score", "runs.zip", expect=2).output
    said = pbench("verify", "runs.zip", expect=1).stdout
    assert said.index("Row 1 of results.jsonl") < said.index("checksum")


@pytest.mark.parametrize("name", ["../escaped", "{here}/escaped", "runs/1/../../../escaped", "runs/1/run.json\n"])
def test_no_name_leads_out_of_the_folder(members, name, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    rewrite("runs.zip", members | {name.format(here=tmp_path): b"x"})
    assert "which no export of pbench does" in pbench("verify", "runs.zip", expect=2).output
    assert {path.name for path in tmp_path.iterdir()} == {"evaluation", "runs.zip"}


def test_the_size_limit_holds(members, monkeypatch):
    monkeypatch.setattr(archive, "LARGEST_UNPACKED", 10**7)
    pbench("verify", "runs.zip")
    rewrite("runs.zip", members | {"report.html": bytes(10**7)})
    assert "The limit is 0.01 GB" in pbench("verify", "runs.zip", expect=2).output


@pytest.mark.parametrize(
    ("limit", "value", "said"),
    [
        ("pbench.store.archive.MOST_FILES", 9, "in 10 files"),
        ("pbench.store.archive.MAX_BYTES", 1000, "report.html in runs.zip has"),
        ("pbench.store.archive._LARGEST_LIST", 100, "SHA256SUMS in runs.zip has"),
        ("shutil.disk_usage", lambda path: SimpleNamespace(free=1000), "Set TMPDIR"),
    ],
)
def test_sizes_are_checked_before_anything_is_unpacked(members, monkeypatch, limit, value, said):
    monkeypatch.setattr(limit, value)
    (top := Path("top")).mkdir()
    with pytest.raises(Refusal, match=said):
        archive.unpack(Path("runs.zip"), top)
    assert not any(top.iterdir())


def test_stored_inputs_that_state_too_large_a_size_are_not_inflated():
    run = simulate("--sample", 1)
    run.inputs_file.write_bytes(run.inputs_file.read_bytes()[:-4] + (3 * 10**9).to_bytes(4, "little"))
    assert "holds over 2 GB" in pbench("verify", run.path, expect=1).output


def test_no_export_is_written_that_would_be_refused(members, monkeypatch):
    monkeypatch.setattr(archive, "MOST_FILES", 9)
    assert "export fewer runs" in pbench("export", "latest", "-o", "more.zip", expect=2).output
    assert not Path("more.zip").exists()


def test_a_broken_or_newer_zip_is_refused(members):
    Path("cut.zip").write_bytes(Path("runs.zip").read_bytes()[:5000])
    assert "cannot be unpacked" in pbench("score", "cut.zip", expect=2).output
    rewrite("runs.zip", members | {"export.json": b'{"format_version": 99}'})
    assert "newer pbench" in pbench("score", "runs.zip", expect=2).output
