import pytest
from msgspec import structs

from pbench.errors import Refusal
from pbench.store.study import (
    StudyRecord,
    StudyRun,
    list_studies,
    record_path,
    studies_by_run,
    study_of_file,
    write_study,
)

RUNS = tuple(
    StudyRun(run_id=f"{arm}{cell}", path=f"m/j/{arm}{cell}", arm=arm, cell=cell)
    for cell in (0, 1)
    for arm in ("base", "warned")
)
RECORD = StudyRecord(
    name="../a/b", created="1", updated="1", file="s.toml", text="", arms=("base", "warned"), runs=RUNS
)


def test_a_study_file_leads_to_its_record_inside_the_output_folder(tmp_path):
    file = tmp_path / "s.toml"
    file.write_text('name = "../a/b"\r\n', encoding="utf-16")
    with pytest.raises(Refusal, match="has no runs"):
        study_of_file(file, tmp_path / "out")
    write_study(tmp_path / "out", RECORD)
    assert study_of_file(file, tmp_path / "out") == RECORD
    assert [path.parent for path in tmp_path.rglob("*.json")] == [tmp_path / "out/studies"]


def test_each_later_arm_is_paired_with_the_first_of_its_cell():
    assert [(base.run_id, run.run_id) for base, run in RECORD.pairs()] == [("base0", "warned0"), ("base1", "warned1")]


def test_a_damaged_or_newer_record_is_named_and_hides_no_other(tmp_path):
    write_study(tmp_path, RECORD)
    write_study(tmp_path, structs.replace(RECORD, name="later", updated="2", runs=RUNS[:1]))
    write_study(tmp_path, structs.replace(RECORD, name="newer", format_version=2))
    record_path(tmp_path, "cut").write_text("{")
    records, problems = list_studies(tmp_path)
    assert [record.name for record in records] == ["later", "../a/b"]
    assert "cut.json" in problems[0]
    assert "newer pbench" in problems[1]
    assert [studies_by_run(tmp_path)[run_id][0].name for run_id in ("base0", "base1")] == ["later", "../a/b"]
