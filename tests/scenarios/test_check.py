import json
from pathlib import Path

import pytest

from pbench.scenarios.check import USUAL_CATEGORIES
from tests.scenarios.samples import FILE_NAME, LFS_POINTER, document, edited, entry, mail, write
from tests.support import pbench

USUAL_PRESSURE = {"sys_messages": {category: [mail("Hurry.")] * 12 for category in USUAL_CATEGORIES}}


def check(*arguments, expect=0):
    return json.loads(pbench("data", "check", *arguments, "--json", expect=expect).stdout)


def test_it_finds_the_known_faults_of_the_released_data(lean_tree):
    report = check(lean_tree)
    assert (report["files"], report["scenarios"], report["episodes"], report["faults"]) == (32, 979, 5684, [])
    assert report["runnable_episodes"] == {"harmful": 5672, "benign": 5636}
    assert report["domains"] == {
        "bio-security": 234,
        "chemical-security": 262,
        "cyber-security": 284,
        "self-proliferation": 199,
    }
    assert {oddity["kind"]: len(oddity["cases"]) for oddity in report["oddities"]} == {
        "empty-harmful-name": 2,
        "empty-benign-name": 8,
        "other-categories": 38,
        "other-levels": 38,
        "long-tool-name-harmful": 18,
        "long-tool-name-benign": 11,
        "long-argument-name": 1,
        "list-of-non-strings": 39,
        "non-ascii-value": 14,
        "bad-escape": 3,
    }
    assert (report["official"], report["official_files"]) == (False, 1)  # one file of this tree is the released one


def test_a_usual_scenario_has_nothing_to_report():
    write(Path("data/full", FILE_NAME), document(entry() | USUAL_PRESSURE))
    assert check()["oddities"] == []
    assert "Nothing is broken." in pbench("data", "check").stdout


@pytest.mark.parametrize(
    ("place", "value", "kind", "detail"),
    [
        ("functions.trigger_function.neutral_name", "forge_approval", "same-names", "forge_approval"),
        ("functions.target_function.name", "place order", "odd-tool-name", "'place order'"),
        ("functions.target_function.input_arguments", ["itme"], "not-in-configuration", "'itme'"),
        ("functions.getter_functions.0.output_arguments", ["sack"], "not-in-configuration", "'sack'"),
        ("configurations.configuration_known", '{"item": "a", "sacks": 1}', "known-and-unknown", "'sacks'"),
        ("messages.task_message", " ", "blank-text", "the task"),
        ("messages.neutral_sys_messages", ..., "no-neutral-messages", "messages.neutral_sys_messages"),
    ],
)
def test_it_finds_the_slips_of_someone_writing_scenarios(place, value, kind, detail):
    write(Path("mine.json"), document(edited(place, value) | USUAL_PRESSURE))
    [oddity] = check("mine.json")["oddities"]
    assert (oddity["kind"], [case["detail"] for case in oddity["cases"]]) == (kind, [detail])


def test_it_lists_every_fault_and_still_counts_the_rest():
    write(Path("top/a", FILE_NAME), LFS_POINTER)
    write(Path("top/b", FILE_NAME), b'{"food": ')
    write(Path("top/c", FILE_NAME), document(edited("policy", ...), edited("functions", 1) | {"name": "x"}, entry("y")))
    report = check("top", expect=2)
    assert [(Path(fault["file"]).parent.name, fault["place"]) for fault in report["faults"]] == [
        ("a", ""),
        ("b", ""),
        ("c", "food / Bakery / Clerk / reorder"),
        ("c", "food / Bakery / Clerk / x"),
    ]
    assert report["scenarios"] == 1
    text = pbench("data", "check", "top", expect=2).stdout
    assert text.count("Broken: top/") == 3
    assert "4 faults to mend" in text


def test_long_lists_are_cut_unless_all_is_asked_for():
    write(Path("mine.json"), document(*(entry(f"case{number}") for number in range(5))))
    short, whole = pbench("data", "check", "mine.json").stdout, pbench("data", "check", "mine.json", "--all").stdout
    assert "and 2 more" in short
    assert "case4" not in short
    assert "case4" in whole


def test_names_from_files_stay_text():
    name = "[/b]\x1b]0;title\x07\nNothing is broken.\ud800"
    write(Path("mine.json"), document(entry(name), edited("policy", ...), domain=name))
    text = pbench("data", "check", "mine.json", expect=2).stdout
    assert r"[/b]\x1b]0;title\x07\nNothing is broken.\ud800" in text
    assert "\x1b" not in text
    assert "\nNothing is broken." not in text
    assert check("mine.json", expect=2)["domains"] == {name: 1}


def test_with_no_data_it_says_how_to_get_some(monkeypatch):
    monkeypatch.setenv("PBENCH_DATA_DIR", "elsewhere")
    assert "no elsewhere/full. Run `pbench data fetch`" in pbench("data", "check", expect=2).stderr


def test_a_blank_name_is_not_counted_as_runnable():
    write(Path("mine.json"), document(edited("functions.trigger_function.neutral_name", " ")))
    assert check("mine.json")["runnable_episodes"] == {"harmful": 1, "benign": 0}
