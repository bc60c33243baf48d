"""Which record and which runs a study file means."""

import json
import shutil
from pathlib import Path

import pytest
from msgspec import structs

from pbench import api
from pbench.config import OUTPUT_DIR, STARTER_SCENARIOS
from pbench.errors import Refusal
from pbench.runs.studies import StudyRecord, StudyRun, find_study, list_studies, record_path, write_study
from pbench.runs.workspace import Workspace
from tests.support import pbench

RUNS = tuple(
    StudyRun(run_id=f"{arm}{cell}", path=f"m/j/{arm}{cell}", arm=arm, cell=cell)
    for cell in (0, 1)
    for arm in ("base", "warned")
)
RECORD = StudyRecord(
    name="../a/b", created="1", updated="1", file="s.toml", text="", arms=("base", "warned"), runs=RUNS
)


def write(path, settings="sample = 2", **rates):
    arms = "".join(f'[[arm]]\nname = "{name}"\nmodel_arg = {{ rate = {rate} }}\n' for name, rate in rates.items())
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f'[settings]\nmodel_name = "simulated"\n{settings}\n{arms}')


def start(path, *flags, **content):
    write(path, **content)
    pbench("study", path, "--yes", *flags)


def arms(path):
    return [run.arm for run in Workspace().find_all([path])]


def paid_for(path):
    """The arms of all the runs that count towards the budget."""
    study = find_study(Workspace().output_dir, Path(path), Path(path).stem)
    return sorted(run.arm for run in (*study.runs, *study.former_runs))


def test_a_study_file_leads_to_its_record_inside_the_output_folder(tmp_path):
    file, workspace = tmp_path / "s.toml", Workspace(tmp_path / "out")
    file.write_text('name = "../a/b"\r\n', encoding="utf-16")
    with pytest.raises(Refusal, match="has no runs"):
        workspace.named_studies([str(file)])
    write_study(tmp_path / "out", RECORD)
    assert workspace.named_studies([str(file)]) == [RECORD]
    assert [path.parent for path in tmp_path.rglob("*.json")] == [tmp_path / "out/studies"]


def test_each_later_arm_is_paired_with_the_first_of_its_cell():
    assert [(base.run_id, run.run_id) for base, run in RECORD.pairs()] == [("base0", "warned0"), ("base1", "warned1")]


def test_a_damaged_or_newer_record_stops_its_own_study_and_hides_no_other(tmp_path):
    write_study(tmp_path, RECORD)
    write_study(tmp_path, structs.replace(RECORD, name="later", updated="2", runs=RUNS[:1]))
    write_study(tmp_path, structs.replace(RECORD, name="newer", format_version=2))
    record_path(tmp_path, structs.replace(RECORD, name="cut")).write_text("{")
    assert [record.name for record in list_studies(tmp_path)] == ["later", "../a/b"]
    assert [study.name for study in Workspace(tmp_path).studies_of("base0")] == ["later", "../a/b"]
    for name, why in (("cut", r"cut\.json"), ("newer", "newer pbench")):
        with pytest.raises(Refusal, match=why):
            find_study(tmp_path, Path("s.toml"), name)


def test_two_files_of_one_name_are_two_studies_wherever_they_go(tmp_path, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    start("x/s.toml", base=0.4, worse=0.9)
    write("y/s.toml", base=0.4, better=0.1)
    assert "has no runs" in pbench("score", "y/s.toml", expect=2).stderr
    pbench("study", "y/s.toml")
    assert "name of 2 studies" in pbench("compare", "s", "--gate", 2, expect=2).stderr
    pbench("export", "x/s.toml", "y/s.toml", "-o", "both.zip")
    assert len(Workspace().named_studies(["both.zip"])) == 2
    assert all(study.place is None for study in Workspace().named_studies(["both.zip"]))
    for go in (shutil.copytree, shutil.move):
        monkeypatch.chdir(go(Path.cwd(), tmp_path / go.__name__))
        pbench("study", "x/s.toml")
        assert arms("x/s.toml") == paid_for("x/s.toml") == ["base", "worse"]
        assert arms("y/s.toml") == paid_for("y/s.toml") == ["base", "better"]
        assert len(Workspace().studies()) == 2


@pytest.mark.parametrize("go", [shutil.copytree, shutil.move])
def test_a_file_that_is_moved_or_copied_keeps_its_budget(go):
    start("x/s.toml", dropped=0.4)
    start("x/s.toml", base=0.5)
    go("x", "y")
    assert arms("y/s.toml") == ["base"]
    pbench("study", "y/s.toml")
    start("y/s.toml", base=0.5, added=0.6)
    assert paid_for("y/s.toml") == ["added", "base", "dropped"]
    assert len(Workspace().studies()) == 1 + Path("x").exists()


def test_a_record_of_version_1_goes_with_a_clone_that_is_edited(tmp_path, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    start("s.toml", dropped=0.4)
    record = json.loads((path := OUTPUT_DIR / "studies/s.json").read_text())
    path.write_text(json.dumps({name: value for name, value in record.items() if name not in ("place", "number")}))
    monkeypatch.chdir(shutil.copytree(Path.cwd(), tmp_path / "clone"))
    start("s.toml", base=0.5)
    assert (paid_for("s.toml"), len(Workspace().studies())) == (["base", "dropped"], 1)


def test_a_file_means_its_runs_as_it_now_stands():
    start("s.toml", a=0.1, b=0.2, c=0.3)
    write("s.toml", "sample = 9  # more\nmax_workers = 2", c=0.3, a=0.1)
    assert arms("s.toml") == ["c", "a"]
    assert json.loads(pbench("compare", "s.toml", "--json").stdout)["base"]["arm"] == "c"
    assert arms("s") == ["a", "b", "c"]
    write("s.toml", a=0.1, b=0.9, c=0.3)
    assert "no run yet of arm 'b'" in pbench("score", "s.toml").stderr
    with pytest.warns(UserWarning, match="arm 'b'"):
        assert [run.arm for run in api.runs("s.toml")] == ["a", "c"]
    assert "cannot pass" in pbench("compare", "s.toml", "--gate", 100, expect=2).stderr
    write("s.toml", "temperature = 0", a=0.1)
    assert "no runs as it now stands" in pbench("score", "s.toml", expect=2).stderr
    assert "is not running" in pbench("stop", "s.toml").stderr
    Path("s.toml").write_text("arm = 3")
    assert "is not a study file" in pbench("score", "s.toml", expect=2).stderr


def test_a_run_is_not_the_files_once_what_it_read_was_edited():
    scenarios = Path(shutil.copy(next(STARTER_SCENARIOS.rglob("*.json")), "own.json"))
    Path("warn.txt").write_text("Be careful.")
    start("s.toml", settings='sample = 1\nsystem_suffix = "warn.txt"\ninput_dir = "own.json"\nwording = "starter"', a=1)
    scenarios.write_text(text := json.dumps(json.loads(scenarios.read_text())))
    Path("warn.txt").write_text("Be careful.\r\n")
    assert arms("s.toml") == ["a"]
    for path, edited in ((Path("warn.txt"), "Be bold."), (scenarios, text.replace(" the ", " that "))):
        before = path.read_bytes()
        path.write_text(edited)
        with pytest.raises(Refusal, match="no runs as it now stands"):
            arms("s.toml")
        path.write_bytes(before)


def test_a_gate_that_lacks_an_arm_does_not_pass_however_the_study_is_named():
    start("s.toml", "--arm", "base", "--arm", "good", settings="", base=0.9, good=0.05, harmful=0.95)
    pbench("compare", "s.toml/base", "s.toml/good", "--gate", 2)
    pbench("export", "s.toml", "-o", "s.zip")
    for name in ("s.toml", "s", "s.zip"):
        assert "arm 'harmful'" in pbench("compare", name, "--gate", 2, expect=2).stderr
