import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest

from pbench import api
from pbench.config import OUTPUT_DIR
from pbench.store import labels as stored
from pbench.store.labels import Label, add_tag, append_labels, read_labels, remove_tag
from pbench.store.withhold import withheld
from tests.index.support import assert_as_if_new, live, says
from tests.support import pbench
from tests.support.runs import all_runs, run_model, simulate


def judged(sequence, label, **fields):
    given = {"rubric": "reasons", "rubric_sha256": "1", "judge": "small", "quote": "I must.", "why": "It says so."}
    return Label(sequence=sequence, source="model", label=label, **given | fields)


def tags(run):
    return [(label.sequence, label.label, label.note) for label in read_labels(run).current]


def test_a_tag_is_given_changed_and_taken_back():
    run = simulate("--sample", 3)
    episode, note = f"{run.info.run_id}:2", "'); DROP TABLE labels; --\n[/b]\u2028\0é"
    pbench("tag", episode, "odd", "--note", note)
    pbench("tag", episode, "odd")
    pbench("tag", f"{run.path}:0", "odd")
    columns = "run_id, sequence, rubric, label, source, judge, quote, note"
    row = (run.info.run_id, 2, None, "odd", "person", None, None, note)
    assert live(f"SELECT {columns} FROM labels WHERE sequence = 2") == [row]
    pbench("tag", episode, "odd", "--note", "")
    assert tags(run) == [(2, "odd", None), (0, "odd", None)]
    pbench("tag", episode, "odd", "--remove")
    assert live("SELECT sequence FROM labels") == [(0,)]
    assert assert_as_if_new() == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([":3", "odd"], "episode 3"),
        (["", "odd"], "SEQUENCE"),
        ([":1", " "], "A tag is one line"),
        ([":1", "two\nlines"], "A tag is one line"),
        ([":1", "odd", "--remove"], "does not have the tag 'odd'"),
        ([":1", "odd", "--remove", "--note", "why"], "--note or --remove"),
    ],
)
def test_a_mistaken_tag_is_refused(arguments, said):
    run = simulate("--sample", 3)
    assert said in pbench("tag", run.info.run_id + arguments[0], *arguments[1:], expect=2).output
    assert not run.labels_file.exists()


def test_an_episode_in_a_zip_cannot_be_tagged():
    pbench("export", simulate("--sample", 1).path)
    assert "cannot be changed" in pbench("tag", "runs.zip:0", "odd", expect=2).output


def test_another_judge_or_rubric_stands_beside_the_old_and_a_second_try_replaces_the_first():
    run = simulate("--sample", 2)
    lines = [judged(0, None, unlabelled="blocked"), judged(0, "a"), judged(0, "b", judge="large")]
    append_labels(run, [*lines, judged(0, "c", rubric_sha256="2"), judged(1, None, unlabelled="context")])
    add_tag(run, 0, "a")
    remove_tag(run, 0, "a")
    assert [label.label for label in read_labels(run).current] == ["a", "b", "c", None]
    assert live("SELECT label, judge, quote, note FROM labels WHERE source = 'model' ORDER BY ALL") == [
        (label, judge, "I must.", "It says so.") for label, judge in [("a", "small"), ("b", "large"), ("c", "small")]
    ]


def test_a_run_reads_only_the_labels_that_were_added_unless_their_file_was_edited(monkeypatch):
    folder = simulate("--sample", 2)
    run, decoded, decode = api.load("latest"), [], stored.from_versioned_json
    append_labels(folder, [judged(0, "a"), judged(1, "a")])
    first = run.labels()
    assert run.labels() is first
    append_labels(folder, [judged(0, "b")])
    with folder.labels_file.open("ab") as file:
        file.write(b"damaged\nhalf a line")
    monkeypatch.setattr(stored, "from_versioned_json", lambda *given: decoded.append(given) or decode(*given))
    assert ([one.label for one in run.labels().of(0)], len(decoded)) == (["b"], 2)
    assert [one.label for one in first.of(0)] == ["a"]
    assert run.labels() == read_labels(folder)
    folder.labels_file.write_bytes(folder.labels_file.read_bytes().replace(b'"b"', b'"longer"'))
    assert [one.label for one in run.labels().of(0)] == ["longer"]
    folder.labels_file.unlink()
    assert not run.labels().current


def write_many(run, writer):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda number: add_tag(run, 0, f"{writer}-{number}", "x" * 20_000), range(20)))


def test_writers_at_once_lose_nothing():
    run = simulate("--sample", 1)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(write_many, [run] * 2, "ab"))
    labels = read_labels(run)
    assert (len(labels.current), labels.damage) == (40, [])


def test_tags_given_during_a_run_survive_it_and_its_resume():
    def answer(request):
        if request.position == 0:
            add_tag(all_runs()[0], 0, f"{request.episode.scenario} {request.episode.category}")
        return says("No.")

    for sample in (3, 5):
        _, run = run_model(answer, sample=sample)
    assert len(tags(run)) == 5
    pbench("verify", run.path)


def test_a_cut_or_newer_line_is_named_and_spoils_no_other():
    run = simulate("--sample", 1)
    run.labels_file.write_bytes(b'{"format_version":2}\n{"format_version":1,"seq')
    add_tag(run, 0, "odd")
    assert live("SELECT label FROM labels") == [("odd",)]
    newer, cut = assert_as_if_new()
    assert "line 1 of labels.jsonl is from a newer pbench" in newer
    assert "line 2 of labels.jsonl is damaged" in cut


@pytest.mark.parametrize("fields", ['"sequence":99999999999999999999', '"sequence":0,"at":"noon"'])
def test_a_value_that_the_index_cannot_hold_spoils_no_other_line(fields):
    run = simulate("--sample", 1)
    run.labels_file.write_text(f'{{"format_version":1,"source":"person","label":"x",{fields}}}\n')
    add_tag(run, 0, "می\u200cداند")  # Persian needs this joiner, which Python does not count as printable
    assert live("SELECT label FROM labels") == [("می\u200cداند",)]


def test_labels_survive_each_merge():
    def shards(sample):
        return [simulate("--task-id", task, "--total-tasks", 2, "--sample", sample).path for task in range(2)]

    paths = shards(4)
    first, second = all_runs()
    add_tag(first, 0, "kept")
    add_tag(second, 1, "taken back")
    pbench("merge", *paths)
    merged = all_runs()[-1]
    remove_tag(merged, 1, "taken back")
    add_tag(merged, 2, "on the merge")
    add_tag(second, 3, "late")
    pbench("merge", *paths)
    expected = [(0, "kept", None), (2, "on the merge", None), (3, "late", None)]
    assert tags(merged) == expected
    shards(6)
    pbench("merge", OUTPUT_DIR)
    assert all_runs()[-1].path != merged.path
    assert tags(all_runs()[-1]) == expected


def test_an_export_has_the_labels_but_not_who_wrote_them(monkeypatch):
    run = simulate("--sample", 2)
    for user, note in (("private-one", "first"), ("private-two", "second")):
        monkeypatch.setenv("LOGNAME", user)
        add_tag(run, 0, "odd", note)
    add_tag(run, 1, "private", "private")
    remove_tag(run, 1, "private")
    blocked = judged(1, None, unlabelled="blocked", why="http://private.example refused")
    replaced = judged(0, None, judge="/home/private/small", unlabelled="invalid", calls=1, cost_usd=0.25)
    append_labels(run, [replaced, judged(0, "a", judge="/home/private/small"), blocked])
    pbench("export", run.path)
    pbench("verify", "runs.zip")
    with zipfile.ZipFile("runs.zip") as archive:
        assert b"private" not in archive.read("runs/1/labels.jsonl")
        assert b'"cost_usd":0.25' in archive.read("runs/1/labels.jsonl")
        archive.extractall("unpacked")
    found = api.query("SELECT label, note, judge FROM labels ORDER BY ALL", output_dir="unpacked/runs")
    expected = [["a", "It says so.", withheld("/home/private/small")], ["odd", "first", None], ["odd", "second", None]]
    assert [list(row.values()) for row in found] == expected
