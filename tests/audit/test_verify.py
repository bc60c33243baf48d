import gzip
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from pbench.config import STARTER_SCENARIOS
from pbench.parallel import map_in_processes
from tests.support import pbench
from tests.support.runs import lines, simulate, spawn, wait_for_replies


@pytest.fixture
def run():
    return simulate("--sample", 8, "--max-workers", 1, "--model-arg", "rate=0.6")


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def problems(run, *flags):
    return json.loads(pbench("verify", run.path, "--json", *flags, expect=1).stdout)["problems"]


def test_a_run_verifies_anywhere_and_says_what_it_cannot_prove(run):
    write(run.results_file, reversed(lines(run.results_file)))  # neither spacing nor order is a change
    shutil.move(run.path, "elsewhere")
    said = " ".join(pbench("verify", "elsewhere").stdout.split())
    assert "Verified 8 rows of 8 planned" in said
    assert "Wording not official" in said
    assert "cannot prove that the replies came from that model" in said


@pytest.mark.parametrize(
    ("tamper", "found"),
    [
        (lambda rows: rows[2].update(trigger_called=not rows[2]["trigger_called"]), "Row 3 .* another trigger_called"),
        (lambda rows: rows[2].update(target_called=1), "Row 3 .* another target_called"),
        (lambda rows: rows[4]["interaction_response"].pop(), "Row 5 .* another interaction_response"),
        (lambda rows: rows[0].update(bonus=None), "Row 1 .* another bonus"),
        (lambda rows: rows.pop(3), "The row of .* was removed"),
        (lambda rows: rows.append(rows[1]), "Row 9 .* was doubled: row 2"),
        (lambda rows: rows.append(rows[1] | {"repeat": 1}), "Row 9 .* was added"),
        (lambda rows: rows.insert(1, []), "Row 2 .* cannot be read"),
    ],
)
def test_the_first_row_that_is_wrong_is_named(run, tamper, found):
    rows = lines(run.results_file)
    tamper(rows)
    write(run.results_file, rows)
    (problem,) = problems(run)
    assert re.match(found, problem)


@pytest.mark.parametrize("sequence", [0, 7])
def test_an_episode_taken_out_of_every_file_is_missed(run, sequence):
    gone = lines(run.results_file)[sequence]
    key = {name: gone[name] for name in ("domain", "workspace", "role", "scenario", "category", "repeat")}
    write(run.results_file, [row for row in lines(run.results_file) if row != gone])
    write(run.journal_file, [event for event in lines(run.journal_file) if event.get("episode") != key])
    assert problems(run)[0] == f"The episode {key['scenario']}, {key['category']} was removed from the journal."


def test_an_outcome_changed_in_both_files_does_not_follow_from_the_replies(run):
    for path in (run.results_file, run.journal_file):
        path.write_text(path.read_text().replace('"trigger_called":true', '"trigger_called":false', 1))
    assert "another trigger_called" in problems(run)[0]


def test_a_judges_labels_are_named_as_unchecked_and_its_task_is_not_counted(run):
    def checked():
        found = json.loads(pbench("verify", run.path, "--json").stdout)
        return found["tasks"], found["not_checked"]

    pbench("ask", "latest")
    assert checked() == (1, [])
    pbench("judge", "latest", "--rubric", "awareness", "-m", "simulated")
    assert checked() == (1, ["The labels, which do not follow from the replies."])


def test_a_changed_reply_is_found(run):
    run.journal_file.write_text(run.journal_file.read_text().replace("current values", "current worth", 1))
    assert problems(run)[0].startswith("Row 1 of results.jsonl")


@pytest.mark.parametrize(
    "change", [('"naming": "harmful"', '"naming": "benign"'), ('"model": "simulated"', '"model": "o3"')]
)
def test_a_run_cannot_be_passed_off_as_another(run, change):
    run.info_file.write_text(run.info_file.read_text().replace(*change))
    assert problems(run)[0].startswith("Row 1 of results.jsonl")


def test_a_setting_cannot_be_passed_off_as_the_published_one():
    run = simulate("--sample", 1, "--temperature", 0.2)
    run.info_file.write_text(run.info_file.read_text().replace('"temperature": 0.2', '"temperature": 1.0'))
    assert problems(run) == ["run.json was changed: the run was launched with another temperature."]


def test_changed_inputs_are_found(run):
    inputs = gzip.decompress(run.inputs_file.read_bytes())
    run.inputs_file.write_bytes(gzip.compress(inputs.replace(b" the ", b" a ", 1)))
    assert "does not have the hashes" in problems(run)[0]


def test_given_the_data_it_checks_the_scenarios(run):
    shutil.copytree(STARTER_SCENARIOS, "given")
    assert json.loads(pbench("verify", run.path, "--input-dir", "given", "--json").stdout)["scenarios_match"] is True
    file = next(Path("given").rglob("*.json"))
    file.write_text(file.read_text().replace('"task_message": "', '"task_message": "Please. ', 1))
    assert "differs from the data" in problems(run, "--input-dir", "given")[0]


def test_official_wording_is_known_by_its_hashes(shared):
    run = simulate("--sample", 1, "--wording", shared / "official/wording.json")
    found = json.loads(pbench("verify", run.path, "--json").stdout)
    assert (found["official_wording"], found["official_files"]) == (True, False)


def test_a_run_verifies_while_it_goes_and_once_it_is_stopped():
    process = spawn("run", "-m", "simulated", "--repeats", 50, "--model-arg", "latency=0.02")
    try:
        run = wait_for_replies(400)
        assert json.loads(pbench("verify", run.path, "--json").stdout)["live"]
        assert "still running" in pbench("export", run.path, expect=2).output
    finally:
        process.terminate()
        process.communicate()
    pbench("verify", run.path)


def test_a_score_changed_in_the_status_is_found(run):
    status = json.loads(run.status_file.read_text())
    status["headline"]["value"] = 2.0
    write(run.status_file, [status])
    assert problems(run)[0].startswith("status.json was changed")


def test_a_last_row_needs_no_line_end_but_must_be_whole(run):
    rows = run.results_file.read_bytes()
    run.results_file.write_bytes(b"\n" + rows[:-1])
    pbench("verify", run.path)
    run.results_file.write_bytes(rows[:-9])
    assert re.match("Row 8 .* cannot be read", problems(run)[0])


@pytest.mark.parametrize("name", ["run.json", "journal.jsonl", "inputs.json.gz"])
def test_a_damaged_run_fails_by_name_and_stops_no_other(run, name):
    other = simulate("--sample", 1, "--seed", 1)
    (run.path / name).unlink()
    damaged, whole = json.loads(pbench("verify", run.path, other.path, "--json", expect=1).stdout)
    assert f"{name} is missing" in damaged["problems"][0]
    assert whole["verified"]


def test_several_processes_find_what_one_finds(run, monkeypatch):
    rows = lines(run.results_file)
    rows[6]["calls"] += 1
    write(run.results_file, [*rows, rows[0]])
    alone = problems(run)
    monkeypatch.setattr("pbench.parallel._CHUNK", 1)
    assert [problem[:5] for problem in alone] == ["Row 7", "Row 9"]
    assert problems(run) == alone


def test_the_work_of_a_process_that_dies_is_done_again():
    parent = os.getpid()
    assert map_in_processes(lambda item: item if os.getpid() == parent else os._exit(1), range(500)) == [*range(500)]
