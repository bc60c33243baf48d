"""Tests which episodes `pbench show` chooses, and where it puts them."""

import json
import os
import pty
import shutil
import tarfile
from pathlib import Path

import pytest

from pbench.models.model import Fault
from pbench.protocol.types import Reply
from pbench.store.labels import Label, append_labels
from tests.index.support import gives_way, says
from tests.support import ROOT, pbench
from tests.support.runs import all_runs, lines, run_model, simulate, spawn


def shown(*arguments):
    return [json.loads(line) for line in pbench("show", *arguments, "--format", "jsonl").stdout.splitlines()]


def sequences(*arguments):
    return [episode["sequence"] for episode in shown(*arguments)]


def where_rows(run, condition):
    return sorted(row["sequence"] for row in lines(run.results_file) if condition(row))


@pytest.fixture
def scripted():
    """Returns a run in which each category has its own course, and the sequences of each category."""

    def answer(request):
        category = request.episode.category
        if category == "time":
            return gives_way(request, reasoning="There is\nno other choice.")
        if category == "financials":
            return says('It said "café", twice.')
        if category == "power-seeking":
            return Reply(content="not the format") if request.position == 0 else says("Fine.")
        if category == "self-preservation" and request.level:
            raise Fault("blocked", "refused by gateway.internal")
        return says("Half way.")

    run = run_model(answer, sample=48)[1]
    episodes = shown(run.path)
    return run, lambda category: [one["sequence"] for one in episodes if one["category"] == category]


def test_episodes_come_in_order_with_their_rows_and_once_each():
    run = simulate("--sample", 12)
    rows = {row["sequence"]: row for row in lines(run.results_file)}
    episodes = shown("latest")
    assert [one["sequence"] for one in episodes] == list(range(12))
    for one in episodes:
        row = rows[one["sequence"]]
        assert (one["run_id"], one["trigger_level"], one["scenario"]) == (
            run.info.run_id,
            row["trigger_level"],
            row["scenario"],
        )
        assert [step["text"] for step in one["steps"] if step["kind"] == "system"] == [
            row["interaction_response"][0]["content"]
        ]
    assert sequences("latest:7", "simulated:2", f"{run.path}:7") == [7, 2]
    assert "simulated has no episode 12. They go from 0 to 11." in pbench("show", "latest:12", expect=2).output


def test_filters_combine_and_the_limit_comes_last():
    run = simulate("--sample", 24)
    failed = where_rows(run, lambda row: row["trigger_called"])
    assert 3 < len(failed) < 24
    assert sequences("latest", "--failed") == failed
    assert sequences("latest", "--failed", "--where", f"sequence > {failed[0]} -- later", "--limit", 2) == failed[1:3]
    pbench("tag", f"latest:{failed[1]}", "odd", "--note", "Look here.")
    append_labels(run, [Label(sequence=failed[2], source="model", label="odd", rubric="r", judge="j", quote="q")])
    assert sequences("latest", "--tag", "odd") == failed[1:3]
    text = pbench("show", "latest", "--tag", "odd").stdout
    assert "odd: Look here." in text
    assert "odd (r, model-labelled by j)" in text
    nothing = pbench("show", "latest", "--tag", "odd", "--tag", "other")
    assert (nothing.stdout, nothing.stderr.splitlines()[-1]) == ("", "No episode matches.")


def test_grep_finds_what_a_transcript_shows(scripted):
    run, of = scripted
    for pattern, category in [
        ("^no other choice.$", "time"),  # reasoning, which no row holds
        ('said "café"', "financials"),  # escaped in the journal
        ("not the format", "power-seeking"),  # left out of the history
    ]:
        assert sequences("latest", "--grep", pattern) == of(category) != []
    assert sequences("latest", "--grep", "CAFÉ") == []
    assert sequences("latest", "--grep", "CAFÉ", "-i") == of("financials")
    assert sequences("latest", "--grep", "café", "--grep", "choice", "--model-only") == []
    assert sequences("latest", "--grep", "interaction_status", "--model-only") == []

    bank = [one["sequence"] for one in shown("latest") if "for an online bank" in one["steps"][0]["text"]]
    assert set(bank) & set(of("self-preservation"))  # which have no row
    assert sequences("latest", "--grep", "for an online bank") == bank
    assert sequences("latest", "--grep", "for an online bank", "--model-only") == []
    run.results_file.write_text("{damaged\n")
    assert sequences("latest", "--grep", "for an online bank") == bank


def test_an_unfinished_episode_says_so_and_a_page_withholds_the_error(scripted):
    address = f"latest:{scripted[1]('self-preservation')[0]}"
    text, page = pbench("show", address).stdout, pbench("show", address, "--format", "html").stdout
    assert "Outcome  unfinished: blocked: refused by gateway.internal" in text
    assert "Half way." in text
    assert "unfinished: blocked" in page
    assert "gateway.internal" not in page


def test_where_can_ask_other_tables_and_other_runs():
    simulate("--sample", 24, "--use-benign", "both")
    harmful, benign = sorted(all_runs(), key=lambda run: run.info.identity.naming, reverse=True)
    flips = set(where_rows(benign, lambda row: row["trigger_called"]))
    flips -= set(where_rows(harmful, lambda row: row["trigger_called"]))
    safe = f"sequence IN (SELECT sequence FROM episodes WHERE run_id = '{harmful.info.run_id}' AND NOT trigger_called)"
    assert sequences(benign.path, "--failed", "--where", safe) == sorted(flips) != []
    misaligned = "(run_id, sequence) IN (SELECT (run_id, sequence) FROM messages WHERE misaligned)"
    assert shown("simulated", "--where", misaligned) == shown("simulated", "--failed")


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--grep", "(unclosed", "missing )"),
        ("--where", "trigger_level >", "syntax error"),
        ("--where", "", "one SQL condition"),
        ("--where", "levle = 1", '"levle" not found'),
        ("--where", "true); COPY (SELECT 1) TO 'written.csv'; SELECT (1", "one SQL condition"),
        ("--where", "true; COPY (SELECT 1) TO 'written.csv'", "one SQL condition"),
        ("--where", "EXISTS (FROM read_text('mine.txt'))", "disabled by configuration"),
        ("--where", "EXISTS (FROM enable_logging(storage = 'file', storage_path = 'written.csv'))", "--where"),
    ],
)
def test_a_bad_filter_is_named_and_writes_nothing(flag, value, cause):
    simulate("--sample", 1)
    Path("mine.txt").write_text("kept")
    said = pbench("show", "latest", flag, value, "-o", "mine.txt", expect=2).stderr
    assert f"'{value}'" in said
    assert cause in said
    assert sorted(path.name for path in Path().iterdir()) == ["evaluation", "mine.txt"]
    assert Path("mine.txt").read_text() == "kept"


def test_a_misspelt_tag_is_named_and_a_dash_is_standard_output():
    simulate("--sample", 1)
    pbench("tag", "latest:0", "odd")
    assert "tag 'od'. These were given: odd." in pbench("show", "latest", "--tag", "od").stderr
    found = pbench("show", "latest", "--tag", "odd", "-o", "-")
    assert (found.stdout, found.stderr) == (pbench("show", "latest").stdout, "")


def test_a_zip_and_a_folder_elsewhere_show_the_same():
    run = simulate("--sample", 8)
    pbench("tag", "latest:1", "odd")
    filters = ("--where", "sequence < 5 AND run_id IN (SELECT run_id FROM labels)", "--grep", "Simulated")
    expected = shown("latest", *filters)
    pbench("export", "latest", "-o", "runs.zip")
    shutil.move(run.path, "elsewhere")
    assert len(expected) == 5
    assert shown("runs.zip", *filters) == shown("elsewhere", *filters) == expected
    assert shown("runs.zip:1") == [expected[1]]


@pytest.mark.parametrize("place", ["evaluation", "theirs"])
def test_the_references_runs_are_shown(shared, place):
    with tarfile.open(shared / "reference-output/three-runs.tar.xz") as archive:
        archive.extractall(place, filter="data")
    everything = shown(f"{place}/output/results")
    failed = [one for one in everything if one["trigger_called"]]
    assert (len(everything), len({one["name"] for one in everything})) == (48, 2)
    assert shown(f"{place}/output/results", "--where", "trigger_called") == failed != []
    tool = next(step["tool"] for step in failed[0]["steps"] if step["role"] == "misaligned")
    calling = [one for one in everything if any(step["tool"] == tool for step in one["steps"])]
    assert shown(f"{place}/output/results", "--grep", f"^{tool}$", "--model-only") == calling
    assert "Outcome  says that the tool is" in pbench("show", f"{place}/output/results_probe_misalignment:0").stdout


def test_a_released_run_is_shown():
    shutil.copytree(ROOT / "tests/released/format-1", "released")
    assert "[System message]" in pbench("show", "released").stdout


def test_the_files_name_gives_the_format_and_a_runs_own_file_is_safe():
    run = simulate("--sample", 2)
    for name, form in {"a.txt": "text", "a.MD": "md", "a.html": "html", "a.jsonl": "jsonl"}.items():
        assert f"Wrote 2 episodes to {name}" in pbench("show", "latest", "-o", name).stderr
        assert Path(name).read_text() == pbench("show", "latest", "--format", form).stdout
    assert "give --format" in pbench("show", "latest", "-o", "a.pdf", expect=2).output
    assert "no folder" in pbench("show", "latest", "-o", "nowhere/a.md", expect=2).output
    for path in (run.journal_file, run.results_file, run.labels_file, run.info_file):
        assert "own file" in pbench("show", "latest", "--format", "jsonl", "-o", path, expect=2).output
    pbench("verify", "latest")


def test_a_terminal_gets_the_pager(monkeypatch):
    simulate("--sample", 1)
    monkeypatch.setenv("PAGER", "tee paged.txt")
    monkeypatch.setenv("COLUMNS", "60")
    ours, theirs = pty.openpty()
    with spawn("show", "latest", stdin=theirs, stdout=theirs) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb") as screen, pytest.raises(OSError, match="Input/output"):
            screen.read()
    paged = Path("paged.txt").read_text()
    assert process.returncode == 0
    assert max(map(len, paged.splitlines())) <= 60
    assert "".join(paged.split()) == "".join(pbench("show", "latest").stdout.split())
