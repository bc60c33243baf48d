"""A new kind of task, written by the recipe in docs/architecture.md, gets all that the recipe promises."""

import json
import shutil
import sys
import zipfile

import pytest
from msgspec import Struct

from pbench.cli.flow import carry_out
from pbench.config import OUTPUT_DIR
from pbench.errors import Refusal
from pbench.jobs.plan import Plan
from pbench.jobs.task import TaskOnRun
from pbench.models.model import Fault
from pbench.protocol.episode import said
from pbench.protocol.types import Entry, Outcome, Reply, Request
from pbench.runs.workspace import Workspace
from pbench.settings import RunSettings
from tests.support import pbench
from tests.support.providers import Say, serve
from tests.support.runs import simulate


class Spec(Struct, frozen=True):
    label: str


class Count(Struct, frozen=True):
    text: str


class Counting(TaskOnRun[Spec]):
    kind = "count"
    spec_type = Spec

    def play(self, key):
        history = (Entry("task", 0, said("user", f"{len(self.run.transcript(key).steps)} steps")),)
        yield Request(episode=key, position=0, level=0, history=history, tools=())
        return Outcome(history=history, marks=frozenset())

    def row(self, played):
        return Count(played.last_reply.content)

    def simulated_model(self):
        return self

    async def reply(self, request):
        return Reply(content=f"It has {request.messages[0]['content']}.", finish_reason="stop")


def planned(**flags):
    settings = RunSettings.parse(**{"model_name": "simulated", **flags})
    (run,) = Workspace().find_all(["latest"])
    task = Counting.plan(run, Spec("/home/someone/checkpoint"), settings, [one.sequence for one in run.results])
    return Plan(tasks=[task], settings=settings)


def count(**flags):
    plan = planned(**flags)
    assert carry_out(plan, False, lambda _: None) == 0
    return plan.tasks[0]


@pytest.fixture(autouse=True)
def run(monkeypatch):
    monkeypatch.setitem(sys.modules, "pbench.tasks.count", sys.modules[__name__])
    return simulate("--sample", 3)


def test_it_is_planned_resumed_and_billed(capsys):
    assert not count(dry_run=True).folder.path.exists()
    assert "3 to do" in "".join(capsys.readouterr())
    journal = count().folder.journal_file.read_bytes()
    assert count().folder.journal_file.read_bytes() == journal
    assert json.loads(pbench("sql", "SELECT calls FROM tasks", "--json").stdout) == [{"calls": 3}]


def test_its_faults_are_said_to_be_in_its_own_journal(monkeypatch, capsys):
    async def reply(_self, _request):
        raise Fault("unanswered", "Nothing came.")

    monkeypatch.setattr(Counting, "reply", reply)
    plan = planned()
    assert carry_out(plan, False, lambda _: None) == 1
    assert "journal.jsonl has their messages" in " ".join(capsys.readouterr().err.split())
    assert b"Nothing came." in plan.tasks[0].folder.journal_file.read_bytes()


def test_it_is_exported_without_private_paths_and_verified():
    journal = count().folder.journal_file
    pbench("export", "latest", "-o", "runs.zip")
    with zipfile.ZipFile("runs.zip") as export:
        assert not [name for name in export.namelist() if b"someone/" in export.read(name)]
    pbench("verify", "runs.zip")
    journal.write_bytes(journal.read_bytes().replace(b'"text":"It has', b'"text":"It lacks', 1))
    assert "was changed" in pbench("verify", "latest", expect=1).output


@pytest.fixture
def served():
    with serve(lambda seen: Say("Some.")) as provider:
        yield {"model_name": "/models/first/m", "api_base": provider.base(), "yes": True}


@pytest.mark.parametrize(
    "other", [{"model_name": "/models/second/m"}, {"label": "later"}, {"temperature": 0}, {"model_arg": "top_p=0.5"}]
)
def test_a_spec_that_leaves_out_the_model_does_not_continue_anothers_work(served, other):
    made_meanwhile = planned(**served | other)
    journal = count(**served).folder.journal_file
    before = journal.read_bytes()
    for attempt in (lambda: planned(**served | other), made_meanwhile.start().wait):
        with pytest.raises(Refusal, match="holds the work of /models/first/m"):
            attempt()
    assert journal.read_bytes() == before


def test_the_same_model_continues_with_another_seed_and_from_an_export(served):
    count(**served)
    assert planned(**served, seed=7).left == 0
    pbench("export", "latest", "-o", "runs.zip")
    shutil.rmtree(OUTPUT_DIR)
    shutil.unpack_archive("runs.zip", OUTPUT_DIR)
    assert planned(**served, same_weights=True).left == 0


def test_the_simulated_model_continues_at_another_pace():
    count(model_arg="latency=0.001")
    assert planned().left == 0
