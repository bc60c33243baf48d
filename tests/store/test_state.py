"""Every command tells the same story of a run, because each takes it from `RunState`."""

import json
import random
import shutil
from contextlib import closing

import pytest
from msgspec import structs

from pbench import api
from pbench.models.model import Fault, Halt
from pbench.protocol.types import Reply, ToolCall
from pbench.store import state as states
from pbench.store.folder import RunFolder
from pbench.store.journal import JournalWriter
from pbench.store.state import RunState
from pbench.store.status import read_status, saved_status, with_figures, write_status
from tests.support import pbench
from tests.support.episodes import message
from tests.support.runs import all_runs, lines, run_model, simulate


def call(request, tool):
    return Reply(tool_calls=(ToolCall("id", request.tools[tool]["function"]["name"]),))


def raising(error):
    def answer(request):
        raise error

    return answer


def one_safe_one_rejected():
    order = []

    def answer(request):
        order.extend([request.episode] * (request.episode not in order))
        if order.index(request.episode) == 1:
            raise Fault("rejected", "Bad request")
        if order.index(request.episode) == 0:
            return message() if request.position else call(request, 1)
        return call(request, 0)

    return answer


def agreed(run):
    """Returns the score, once the list and the index have been seen to agree with it."""
    (listed,) = (line for line in json.loads(pbench("runs", "--json").stdout) if line["path"] == str(run.path))
    score = json.loads(pbench("score", run.path, "--json").stdout)
    (indexed,) = api.query("SELECT propensity FROM scores WHERE scope = 'run' AND run_id = ?", [run.info.run_id])
    coverage, bounds = score["coverage"], score["bounds"]
    assert (listed["propensity"], listed["cost_usd"]) == (score["propensity"], score["cost_usd"])
    assert (listed["planned"], listed["finished"]) == (coverage["planned"], coverage["finished"])
    assert listed["in_doubt"] == (bounds["high"] - bounds["low"] > 2 or score["never_tried"]["value"] >= 50)
    assert indexed["propensity"] == pytest.approx(score["propensity"]["value"])
    return score | {"state": listed["state"]}


def test_a_merged_run_with_an_unfinished_episode_has_one_figure():
    answer = one_safe_one_rejected()
    for task in (0, 1):
        _, shard = run_model(answer, max_workers=1, task_id=task, total_tasks=2)
    pbench("merge", shard.path.parent, expect=1)
    score = agreed(all_runs()[-1])
    assert (score["state"], score["coverage"]["scored"]) == ("incomplete", 47)


@pytest.mark.parametrize("sample", [8, 20])
@pytest.mark.parametrize("reason", ["refused", "quota", "outage"])
def test_a_launch_that_gets_no_reply_changes_no_figure(reason, sample):
    _, run = run_model(one_safe_one_rejected(), max_workers=1, sample=8)
    before = agreed(run)
    try:
        run_model(raising(Halt(reason, "No.")), sample=sample)
    except api.Refusal:
        assert reason == "refused"
    assert agreed(run) == before
    assert before["state"] == "incomplete"
    pbench("verify", run.path)


def test_an_episode_that_is_under_way_again_holds_up_the_prefix():
    _, run = run_model(one_safe_one_rejected(), max_workers=1, sample=8)

    def answer(request):
        if request.position:
            raise Halt("quota", "No credit.")
        return call(request, 1)

    run_model(answer, sample=8)
    score = agreed(run)
    assert (score["state"], score["coverage"]["scored"], score["coverage"]["finished"]) == ("halted", 1, 7)


def test_a_refused_launch_removes_only_a_folder_that_it_made():
    with pytest.raises(api.Refusal):
        run_model(raising(Halt("refused", "Wrong key.")), sample=4)
    assert not all_runs()
    _, run = run_model(lambda request: call(request, 0), sample=4)
    run.journal_file.write_bytes(b"")
    with pytest.raises(api.Refusal):
        run_model(raising(Halt("refused", "Wrong key.")), sample=4)
    assert len(lines(run.set_aside_file)) == 4


@pytest.mark.parametrize("harm", ["stale", "from format 1", "missing", "journal cut"])
def test_the_saved_status_is_never_a_second_opinion(harm):
    _, run = run_model(one_safe_one_rejected(), max_workers=1, sample=12)
    wrong = structs.replace(saved_status(run), headline=None, finished=1, journal_size=5 if harm == "stale" else None)
    if harm == "missing":
        run.status_file.unlink()
    elif harm == "journal cut":
        run.journal_file.write_bytes(b"".join(run.journal_file.read_bytes().splitlines(True)[:-6]))
    else:
        write_status(run, wrong)
    assert agreed(run)["state"] == {"missing": "dead", "journal cut": "stopped"}.get(harm, "incomplete")


@pytest.mark.parametrize("seed", range(6))
def test_the_runner_and_a_fresh_fold_agree_after_any_launches(seed):
    chance = random.Random(seed)

    def answer(request):
        roll = chance.random()
        if roll < 0.12:
            raise Fault(chance.choice(["server", "rejected", "context"]), "It broke.")
        if roll < 0.14:
            raise Halt("outage", "It is down.")
        return call(request, 0) if roll < 0.5 else message()

    for _ in range(4):
        _, run = run_model(answer, sample=chance.randint(3, 30), max_workers=4, check=chance.random() < 0.2)
        saved = saved_status(run)
        assert saved == with_figures(saved, RunState.fold(run)) == read_status(run)
        assert sum(domain.planned for domain in saved.by_domain.values()) == saved.planned


@pytest.fixture
def decoded(monkeypatch):
    """Collects each journal line that is folded."""
    seen, read_event = [], states.read_event
    monkeypatch.setattr(states, "read_event", lambda line: seen.append(line) or read_event(line))
    return seen


@pytest.mark.parametrize("resume", [False, True])
def test_a_launch_reads_its_journal_once(decoded, resume):
    run = simulate("--sample", 4)
    earlier = run.journal_file.read_bytes()
    run.journal_file.unlink()
    run.journal_file.write_bytes(earlier + b"\n")  # so that nothing in this process knows it
    simulate("--sample", 8, *["--resume", run.path] * resume)
    assert b"".join(decoded) == earlier + b"\n"


def test_the_cache_serves_only_the_very_journal_that_it_was_made_of(decoded, monkeypatch, tmp_path):
    monkeypatch.setattr(states, "_WORTH_CACHING", 0)
    _, run = run_model(one_safe_one_rejected(), max_workers=1, sample=6)
    cached = RunState.read(run)
    assert not decoded
    assert structs.asdict(cached) == structs.asdict(RunState.fold(run))

    def is_folded(folder):
        decoded.clear()
        assert RunState.read(folder).finished.total() == 5
        return bool(decoded)

    copy = RunFolder(shutil.copytree(run.path, tmp_path / "copy"))
    assert [is_folded(copy), is_folded(copy)] == [True, False]
    (run.path / ".state").write_bytes((run.path / ".state").read_bytes()[:-9])
    assert is_folded(run)
    run.journal_file.write_bytes(run.journal_file.read_bytes().replace(b'"position":0,', b'"position":9,', 1))
    assert RunState.read(run).damage


def test_a_reader_that_stays_open_drops_replies_that_were_taken_back():
    folder = simulate("--sample", 2)
    pbench("ask", "latest")
    run = api.load("latest")
    assert len(run.follow_ups.questions()) == 2 == run.contents.finished == len(run.episodes())
    for task in (folder, *folder.tasks()):
        with closing(JournalWriter(task.journal_file, task.journal_file.stat().st_size)) as journal:
            journal.retract(0)
    run.refresh()
    assert (run.follow_ups.questions(), run.contents.finished) == ({}, 0)
