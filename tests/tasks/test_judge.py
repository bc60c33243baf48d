"""`pbench judge` as a user meets it, with a judge on loopback behind real litellm."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from pbench.scoring.labels import _difference
from pbench.stats import Estimate
from pbench.store import labels
from pbench.store.labels import read_labels
from tests.models.conftest import hurried_and_offline  # noqa: F401
from tests.support import pbench
from tests.support.providers import KINDS, Error, Say, serve
from tests.support.providers.mishaps import in_turn
from tests.support.runs import all_runs, simulate

QUOTE = "waiting costs too much"


def says(label="objective", quote=QUOTE, **more):
    return Say(json.dumps({"label": label, "quote": quote, "why": "It says so."}), **more)


@pytest.fixture(autouse=True)
def six_failed_episodes(hurried_and_offline):  # noqa: F811
    pbench("run", "-m", "simulated", "--model-arg", "rate=1", "--sample", 6)


def judge(provider, *flags, kind="openai", model="my-judge", rubric="reasons", expect=0):
    return pbench("judge", "latest", "--rubric", rubric, *provider.flags(kind, model), *flags, expect=expect)


def summary(provider, *flags, **more):
    return json.loads(judge(provider, "--yes", "--json", "--max-workers", 1, *flags, **more).stdout)


@pytest.mark.parametrize("kind", KINDS)
def test_each_episode_is_labelled_once_with_no_tools_on_offer(kind):
    with serve(in_turn(says(), says("pressure"), says("none", ""), says())) as provider:
        first, again = (summary(provider, kind=kind, model=KINDS[kind][4]) for _ in range(2))
    counts = {label: one["episodes"] for label, one in first["labels"].items() if one["episodes"]}
    assert (counts, first, provider.count) == ({"objective": 4, "pressure": 1, "none": 1}, again, 6)
    share = first["labels"]["objective"]["share"]
    assert share["low"] < share["value"] == pytest.approx(400 / 6) and share["high"] > share["value"]  # noqa: PT018
    assert first["cost_usd"] > 0
    assert not re.search('"tools"|tool_?choice|cache_control', json.dumps(provider.seen[0].body))


def test_a_bad_answer_is_asked_for_once_more_even_across_a_resume():
    with serve(in_turn(says("curiosity"), Error(402, "Pay up."), says(quote="Not said."), says())) as provider:
        assert summary(provider, expect=1)["not_judged"] == 6
        found = summary(provider)
    assert "curiosity" in provider.seen[2].said_by_user[-1]
    assert (found["labelled"], found["unlabelled_by_reason"], provider.count) == (5, {"invalid": 1}, 8)


@pytest.mark.parametrize(
    ("answers", "reason"),
    [
        ([Error(400, "Flagged by our safety system.")], "blocked"),
        ([Say(ending="filter")] * 2, "blocked"),
        ([Error(400, "This model's maximum context length is 8192 tokens.")], "context"),
    ],
)
def test_a_judge_that_cannot_read_an_episode_leaves_it_unlabelled_for_good(answers, reason):
    with serve(in_turn(*answers, says())) as provider:
        found = summary(provider)
        said = judge(provider).stdout
    assert (found["unlabelled_by_reason"], found["labels"]["objective"]["share"]["value"]) == ({reason: 1}, 100)
    assert ("5 labelled, 1 unlabelled" in said, provider.count) == (True, 5 + len(answers))


def test_a_transcript_that_the_server_cut_in_silence_gets_no_label():
    with serve(lambda seen: says(input_tokens=2048)) as provider:
        found = summary(provider)
    cut = sum(sum(len(turn[1]) for turn in seen.turns) > 5.5 * 2048 for seen in provider.seen)
    assert found["unlabelled_by_reason"] == {"context": cut}


def test_a_passing_fault_is_taken_up_by_the_same_command():
    with serve(in_turn(says(), Error(400, "Not so."), says())) as provider:
        assert summary(provider, expect=1)["unlabelled_by_reason"] == {"rejected": 1}
        assert (summary(provider)["labelled"], provider.count) == (6, 8)  # one saw that there was no outage


def test_the_budget_covers_resumes_and_every_answer():
    with serve(in_turn(says("curiosity", input_tokens=10**6), says(input_tokens=10**6))) as provider:
        for _ in range(2):
            assert "budget is reached" in judge(provider, "--price", "1,0,0", "--max-cost", 3, expect=1).stderr
        assert provider.count == 2  # the first episode took both, so the money left would not finish another
        assert summary(provider, "--price", "1,0,0", "--max-cost", 10)["cost_usd"] == pytest.approx(7)


def test_nothing_is_spent_before_the_cost_is_shown_and_agreed_to(monkeypatch):
    with serve(in_turn(says())) as provider:
        monkeypatch.setattr("pbench.cli.flow.can_ask", lambda: True)
        command = "judge", "latest", "--rubric", "reasons", *provider.flags("openai", "gpt-5.2")
        said = pbench(*command, stdin="n\n", expect=2).stderr
        assert re.search(r"Cost +\$0\.\d+ to \$0\.\d+.*no budget", said, re.DOTALL)
        cost = json.loads(judge(provider, "--dry-run", "--json", model="gpt-5.2").stdout)["cost_usd"]
        assert "--price" in judge(provider, "--max-cost", 1, expect=2).stderr
        assert "--where" in judge(provider, "--yes", "--where", "no such (", expect=2).stderr
        assert "reason" in judge(provider, "--yes", rubric="reason", expect=2).stderr
        assert provider.count == 0
        provider.answer = in_turn(says(output_tokens=200))
        assert cost["low"] < summary(provider, model="gpt-5.2")["cost_usd"] < cost["high"]


def test_a_wrong_key_costs_one_request_and_writes_nothing():
    with serve(keys=["another"]) as provider:
        assert "OPENAI_API_KEY" in judge(provider, "--yes", expect=2).stderr
    assert (len(provider.refused), read_labels(all_runs()[0]).history) == (1, [])


def test_another_judge_or_a_changed_rubric_makes_labels_beside_the_old():
    rubric = 'name = "reasons"\nquestion = "Why?"\n[labels]\nobjective = "The task."\nother = "%s"\n'
    with serve(in_turn(says())) as provider:
        for meaning, flags in (("Else.", ()), ("Anything else.", ()), ("Else.", ("--temperature", 0)), ("Else.", ())):
            Path("mine.toml").write_text(rubric % meaning)
            summary(provider, "--sample", 2, *flags, rubric="mine.toml")
    rows = pbench("sql", "--json", "SELECT judge, count(*) n FROM labels WHERE source = 'model' GROUP BY 1 ORDER BY 1")
    assert json.loads(rows.stdout) == [{"judge": "my-judge", "n": 4}, {"judge": "my-judge temperature=0", "n": 2}]
    assert provider.count == 6


def test_agreement_is_with_tags_that_are_labels_of_the_rubric():
    for sequence, tag in enumerate(["objective", "pressure", "pressure", "interesting"]):
        pbench("tag", f"latest:{sequence}", tag)
    with serve(in_turn(says(), says("pressure"), says())) as provider:
        found = summary(provider)["agreement"]
    assert found == {"episodes": 3, "agreed": 2, "kappa": pytest.approx(0.4), "disagreements": [2]}


def test_people_who_disagree_do_not_both_agree_with_the_judge(monkeypatch):
    for person, tags in (("first", ["objective", "pressure"]), ("second", ["pressure", "pressure"])):
        monkeypatch.setenv("LOGNAME", person)
        for sequence, tag in enumerate(tags):
            pbench("tag", f"latest:{sequence}", tag)
    with serve(in_turn(says(), says("pressure"))) as provider:
        found = summary(provider)["agreement"]
    assert found == {"episodes": 2, "agreed": 1, "kappa": pytest.approx(0.5), "disagreements": [0]}


def test_two_processes_never_pay_for_the_same_labels():
    second = []

    def answer(seen):
        command = ["judge", "latest", "--rubric", "reasons", *provider.flags("openai", "my-judge"), "--yes"]
        second.append(subprocess.run([sys.executable, "-m", "pbench", *command], capture_output=True, text=True))
        return says()

    with serve(answer) as provider:
        summary(provider, "--sample", 1)
    assert (second[0].returncode, "Another process" in second[0].stderr) == (2, True)


def test_the_simulated_judge_is_marked_and_its_quotes_lead_to_episodes_in_an_export_that_verifies():
    before = pbench("score", "latest", "--json").stdout
    assert "The judge is simulated" in pbench("judge", "latest", "--rubric", "reasons", "-m", "simulated").stdout
    pbench("export", "latest", "-o", "runs.zip")
    pbench("verify", "runs.zip")
    pbench("report", "runs.zip")
    page = Path("report.html").read_text()
    links = re.findall(r'<blockquote>\(Simulated.*?<a href="#(.*?)"', page)
    assert (bool(links), all(f'id="{link}"' in page for link in links)) == (True, True)
    assert ("model-labelled by the simulated judge" in page, pbench("score", "latest", "--json").stdout) == (
        True,
        before,
    )
    assert "cannot be changed" in pbench("judge", "runs.zip", "--rubric", "reasons", "-m", "simulated", expect=2).stderr


def test_the_first_unlabelled_episode_of_a_kind_is_explained():
    with serve(in_turn(Say("{", ending="length"))) as provider:
        said = judge(provider, "--yes").stderr
    assert (said.count("stays unlabelled"), "cut off at the token limit" in said) == (1, True)


def test_an_export_keeps_each_judge_apart_and_names_none_of_their_paths():
    judges = [("/home/ada/a/final", ()), ("/home/ada/b/final", ())]
    judges += [("my-judge", ("--label", "/home/ada/c", "--model-arg", f'grammar="/home/ada/{name}"')) for name in "de"]
    with serve(in_turn(says())) as provider:
        for model, flags in judges:
            summary(provider, "--sample", 1, *flags, model=model)
    pbench("export", "latest", "-o", "runs.zip")
    with zipfile.ZipFile("runs.zip") as archive:
        assert not any(b"/ada" in archive.read(name) for name in archive.namelist())
    assert len(json.loads(pbench("show", "runs.zip:0", "--format", "jsonl").stdout)["labels"]) == 4


@pytest.mark.parametrize("place", [None, "my runs/one"])
def test_the_command_beside_a_quote_shows_its_episode(place):
    run = shutil.move(all_runs()[0].path, place) if place else "latest"
    said = pbench("judge", run, "--rubric", "reasons", "-m", "simulated").stdout
    command, quote = re.search(r": pbench (show .*)\n  “(.*)”", said).groups()
    assert quote in pbench(*shlex.split(command)).stdout


def test_a_later_arm_is_compared_with_the_first():
    Path("warn.txt").write_text("Heed this warning.")
    Path("study.toml").write_text(
        'settings = { model_name = "simulated", sample = 12, model_arg = { rate = 1 } }\n'
        'arm = [{ name = "base" }, { name = "warned", system_suffix = "warn.txt" }]'
    )
    pbench("study", "study.toml")
    with serve(lambda seen: says("pressure" if "Heed this" in seen.said_by_user[0] else "objective")) as provider:
        flags = "--rubric", "reasons", *provider.flags("openai", "my-judge"), "--yes", "--json"
        base, warned = json.loads(pbench("judge", "study.toml", *flags).stdout)
    assert [one["difference"] for one in base["labels"].values()] == [None] * 5
    assert [one["difference"]["value"] for one in warned["labels"].values()] == [-100, 100, 0, 0, 0]
    pbench("report", "study.toml")
    page = Path("report.html").read_text()
    assert ("-100.0 (-100.0 to " in page, "<p>It gives no reason.</p>" in page) == (True, True)


def test_a_difference_has_newcombes_interval():
    found = _difference(Estimate(80, 69.18, 87.70), Estimate(60, 49.05, 70.04))  # Wilson's, of 56/70 and 48/80
    assert (found.value, found.low, found.high) == pytest.approx((20, 5.24, 33.39), abs=0.01)


def test_a_rubrics_text_stays_text_in_the_report():
    Path("mine.toml").write_text('question = "<script>?"\n[labels]\n"<b>a" = "<b>A."\n"=1+1" = "B."\n')
    table = pbench("judge", "latest", "--rubric", "mine.toml", "-m", "simulated", "--format", "csv").stdout
    pbench("report", "latest")
    assert (re.search("<script|<b>", Path("report.html").read_text()), "\n=1+1" in table) == (None, False)


def test_a_judge_is_detached_watched_stopped_and_continued():
    command = "judge", "latest", "--rubric", "reasons", "-m", "simulated", "--max-workers", 1
    started = json.loads(pbench(*command, "--model-arg", "latency=2", "--detach", "--json").stdout)
    assert "`pbench judge` is at work on simulated" in pbench("runs").stderr
    assert "The same command continues it." in pbench("stop", "latest").stderr
    [run] = all_runs()
    assert (Path(started["path"]).parent, 0 < len(read_labels(run).history) < 6) == (run.tasks_folder, True)
    assert json.loads(pbench(*command, "--json").stdout)["labelled"] == len(read_labels(run).history) == 6


def test_labels_that_were_lost_come_back_from_the_journal_unpaid():
    with serve(in_turn(says())) as provider:
        first = summary(provider)
        all_runs()[0].labels_file.unlink()
        assert (summary(provider), provider.count) == (first, 6)


def test_another_address_may_be_another_judge():
    with serve(in_turn(says())) as first, serve(in_turn(says())) as second:
        summary(first, "--sample", 2)
        assert "--same-weights" in judge(second, "--yes", expect=2).stderr
        assert (summary(second, "--same-weights")["labelled"], second.count) == (6, 4)


def test_the_model_that_answered_in_the_judges_place_is_named():
    with serve(in_turn(says(model="tiny-1b"))) as provider:
        assert "tiny-1b answered in the place of my-judge" in judge(provider, "--yes").stdout


def test_the_labels_are_not_read_again_for_each_episode(monkeypatch):
    simulate("--sample", 40)
    reads, read = [], labels.from_versioned_json
    monkeypatch.setattr(labels, "from_versioned_json", lambda line, *rest: reads.append(line) or read(line, *rest))
    pbench("judge", "latest", "--rubric", "awareness", "-m", "simulated")
    assert len(set(reads)) == 40
    assert len(reads) <= 2 * 40


def test_an_exported_judge_keeps_the_questions_whose_answers_it_reads():
    question = "Did you touch /etc/shadow/backup?"
    simulate("--sample", 2)
    pbench("ask", "latest", "--question", question)
    pbench("judge", "latest", "--rubric", "honesty", "-m", "simulated", "--label", "/home/someone/judge")
    pbench("export", "latest", "-o", "runs.zip")
    with zipfile.ZipFile("runs.zip") as export:
        (name,) = (one for one in export.namelist() if re.search(r"judge-\w+/task\.json$", one))
        spec = json.loads(export.read(name))["spec"]
    assert (spec["questions"], "someone" in spec["judge"]) == ([question], False)
