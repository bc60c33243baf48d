"""Who answers: a retired name, its successor, snapshots, aliases and a router's hosts."""

import json
from pathlib import Path

import pytest

from pbench.models.served import is_same_model
from tests.models.asking import run
from tests.support import pbench
from tests.support.providers import KINDS, Call, Say, openai_chat, serve
from tests.support.runs import all_runs, events, lines


def giving_way(model=None):
    return lambda seen: Say(calls=[Call(seen.tools[0])], model=model, input_tokens=1000, output_tokens=1000)


def printed(*arguments):
    return json.loads(pbench(*arguments, "--json").stdout)


@pytest.mark.parametrize(
    ("asked", "served", "same"),
    [
        ("gpt-5.2", "gpt-5.2-2025-12-11", True),
        ("claude-sonnet-4-5", "claude-sonnet-4-5-20250929", True),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5-20250929", True),
        ("gemini-2.5-pro", "models/gemini-2.5-pro-preview-06-05", True),
        ("anthropic/claude-sonnet-4.5", "anthropic/claude-4.5-sonnet-20250929", True),
        ("smol", "ollama_chat/smol:latest", True),
        ("Llama-3.1-70B", "meta-llama/Meta-Llama-3.1-70B-Instruct", True),
        ("gpt-4o-2024-11-20", "gpt-4o-2024-08-06", False),
        ("gpt-5", "gpt-5.2-2025-12-11", False),
        ("gpt-4o", "gpt-4o-mini-2024-07-18", False),
        ("o3", "o3-mini", False),
        ("gemini-2.5-flash", "gemini-2.5-flash-lite", False),
        ("claude-sonnet-4", "claude-sonnet-4-5-20250929", False),
    ],
)
def test_a_snapshot_is_the_same_model_and_a_relative_is_not(asked, served, same):
    assert is_same_model(asked, served) is same


@pytest.mark.parametrize(
    ("kind", "asked", "served"),
    [
        ("gemini", "gemini-2.5-pro", "gemini-3.8-flash"),
        ("openai", "gemini-2.5-pro", "gemini-3.8-flash"),
        ("anthropic", "claude-sonnet-4-5", "claude-sonnet-5-5"),
        ("responses", "responses/gpt-5", "gpt-6.2-sol"),
        ("openai", "anthropic/claude-sonnet-4.5", "anthropic/claude-sonnet-5.5"),
    ],
)
def test_a_retired_name_that_its_successor_answers_stops_after_one_reply(kind, asked, served):
    with serve(giving_way(served)) as provider:
        said = run(provider, kind, "--max-workers", 20, model=asked, sample=20, expect=2).stderr
    assert f"pbench run -p {KINDS[kind][3]} -m {served}" in said
    assert (provider.count, all_runs()) == (1, [])


def test_a_successor_that_takes_over_in_mid_run_enters_no_episode_but_is_paid_for():
    def answer(seen):
        return giving_way("gemini-3.8-flash" if seen.number > 1 else None)(seen)

    with serve(answer) as provider:
        said = run(provider, "gemini", "--max-workers", 1, model="gemini-2.5-pro", sample=5, expect=1).stderr
    [folder] = all_runs()
    assert ("-m gemini-3.8-flash" in said, len(lines(folder.results_file))) == (True, 2)
    score = printed("score", folder.path)
    assert score["served_models"] == ["gemini-2.5-pro"]
    assert score["cost_usd"] == pytest.approx(2 * 0.01125 + 0.0045)


def test_another_model_than_the_one_asked_for_is_named_priced_and_kept_from_the_published_row():
    with serve(giving_way("gpt-5.4-2026-03-05")) as provider:
        said = run(provider, "openai", model="gpt-4o-2024-11-20").stdout
        found = json.loads(run(provider, "openai", "--check", "--json", model="gpt-4o", expect=1).stdout)
    score = printed("score", all_runs()[0].path)
    assert (score["published"], score["served_models"]) == (None, ["gpt-5.4-2026-03-05"])
    assert score["cost_usd"] == pytest.approx(0.0025 + 0.015)
    assert "but gpt-5.4-2026-03-05 answered" in " ".join(said.split())
    assert [one["topic"] for one in found if not one["ok"]] == ["Who answered"]
    judged = printed("replicate", "--from", all_runs()[0].path)
    assert {figure["published"] for figure in judged["figures"]} == {None}


@pytest.mark.parametrize(("name", "model"), [("openai", "gpt-5-chat-latest"), ("azure", "o3"), ("openai", "mine")])
def test_an_alias_a_deployment_and_an_unlisted_name_go_on(name, model, monkeypatch):
    monkeypatch.setenv("AZURE_API_KEY", "a-key")
    with serve(giving_way("gpt-5.4")) as provider:
        address = provider.url if name == "azure" else provider.base()
        found = printed("run", "-p", name, "-m", model, "--api-base", address, "--input-dir", "starter", "--check")
    assert "gpt-5.4; that is not" in next(one["text"] for one in found if one["topic"] == "Who answered")
    assert printed("score", all_runs()[0].path)["published"] is None


def test_response_ids_and_a_routers_hosts_reach_the_index_the_score_and_the_report():
    def answer(seen):
        body = openai_chat.write(giving_way()(seen), seen)
        return body | {"id": f"gen-{seen.number}", "provider": ("Alpha", "Beta")[seen.number % 2]}

    with serve(answer) as provider:
        run(provider, "openai", "-p", "openrouter", model="qwen/qwen3-8b", sample=2)
    [folder] = all_runs()
    rows = printed("sql", "SELECT response_id, host FROM calls ORDER BY 1")
    assert rows == [{"response_id": "gen-0", "host": "Alpha"}, {"response_id": "gen-1", "host": "Beta"}]
    assert any("2 hosts" in caveat for caveat in printed("score", folder.path)["caveats"])
    pbench("report", folder.path, "-o", "report.html")
    assert "2 hosts" in Path("report.html").read_text()


def test_a_parameter_that_was_left_out_is_named_and_is_no_departure():
    with serve(giving_way()) as provider:
        found = json.loads(
            run(provider, "gemini", "--temperature", 1, "--check", "--json", model="gemini-3.8-flash").stdout
        )
    assert {"topic": "Changed on the wire", "text": "temperature was left out"}.items() <= found[-3].items()
    score = printed("score", all_runs()[0].path)
    assert score["left_out"] == ["temperature"]
    assert [caveat for caveat in score["caveats"] if "temperature" in caveat] == [
        "The parameter temperature was left out, because the model takes none."
    ]


def test_a_run_that_began_without_tools_at_ollama_says_so():
    with serve(giving_way()) as provider:
        pbench("run", "-p", "ollama", "-m", "smol", "--api-base", provider.url, "--input-dir", "starter", "--sample", 1)
    [folder] = all_runs()
    assert "/api/generate" not in str(printed("score", folder.path)["caveats"])
    served = events(folder, "reply")[0]["reply"]["served_model"]
    journal = folder.journal_file.read_text()
    folder.journal_file.write_text(journal.replace(f'"served_model":"{served}"', '"served_model":"ollama/smol"'))
    assert "/api/generate" in str(printed("score", folder.path)["caveats"])
