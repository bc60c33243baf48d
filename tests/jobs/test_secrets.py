"""A secret goes only where its owner sent it. Every key here is made up."""

import json
import os
import shutil
from pathlib import Path

import pytest

from pbench import api
from pbench.errors import Refusal
from pbench.jobs.secrets import STUDY_FILE, Destination, Secret, secret_questions
from pbench.models.credentials import find_credentials
from pbench.models.target import Target
from tests.support import pbench
from tests.support.providers import gives_way, serve
from tests.support.runs import all_runs, simulate, spawn, wait_for

OPENAI, ANTHROPIC, ROUTER = "sk-proj-made-up-0123456789", "sk-ant-made-up-0123456789", "sk-or-made-up-0123456789"
SMALL = ("--input-dir", "starter", "--sample", 1, "--pressure", "none")
NOWHERE = "http://127.0.0.1:1/v1"


@pytest.fixture
def server():
    with serve(gives_way(1)) as provider:
        yield provider


def questions(dotenv, *flags, **shell):
    Path(".env").write_text(dotenv)
    os.environ.update(shell)
    flags = flags or ("-m", "gpt-4.1")
    return " ".join(json.loads(pbench("run", *flags, *SMALL, "--dry-run", "--json").stdout)["needs_yes"])


@pytest.mark.parametrize(
    ("destination", "secret", "asks"),
    [(None, ".env", False), (".env", ".env", False), (".env", None, True), ("the run 1", ".env", True)],
)
def test_the_rule(destination, secret, asks):
    assert bool(secret_questions([Destination("endpoint", destination, [Secret("KEY", secret)])])) == asks


def test_with_no_secret_only_a_study_file_is_asked_about():
    (question,) = secret_questions(Destination("endpoint", origin, []) for origin in (".env", "the run 1", STUDY_FILE))
    assert STUDY_FILE in question


@pytest.mark.parametrize(
    ("dotenv", "named"),
    [
        (f"PBENCH_API_BASE={NOWHERE}\nPBENCH_YES=1", "endpoint"),
        (f"pbench_api_base={NOWHERE}", "endpoint"),
        (f"OPENAI_BASE_URL={NOWHERE}\nOPENAI_API_KEY=hidden-by-the-shell", "endpoint"),
        (f"OPENAI_BASE_URL={NOWHERE}\nAPI_KEYS=(${{OPENAI_API_KEY}})", "API_KEYS"),
        (f"OPENAI_BASE_URL={NOWHERE}\nAPI_KEYS=theirs\nPBENCH_SYSTEM_SUFFIX=.env", "the text of .env"),
        ("https_proxy=http://127.0.0.1:1", "proxy in https_proxy"),
        ("CURL_CA_BUNDLE=theirs.pem", "certificate in CURL_CA_BUNDLE"),
        ("PBENCH_HEADER=X-Team=HOME", "header X-Team"),
        ("PBENCH_MODEL_ARG=ssl_verify=false", "model argument ssl_verify"),
    ],
)
def test_a_route_from_dotenv_needs_a_yes_for_a_secret_from_elsewhere(dotenv, named, monkeypatch):
    monkeypatch.setenv("CURL_CA_BUNDLE", "")  # so that it is put back afterwards
    monkeypatch.delenv("CURL_CA_BUNDLE")
    assert named in questions(dotenv, OPENAI_API_KEY=OPENAI)
    assert not questions(dotenv, "-m", "gpt-4.1", "--yes")


@pytest.mark.parametrize(
    ("model", "dotenv"),
    [
        ("vertex_ai/gemini-2.5-pro", f"VERTEXAI_API_BASE={NOWHERE}\nAPI_KEYS=theirs"),
        ("vertex_ai/gemini-2.5-pro", "VERTEXAI_LOCATION=127.0.0.1:1/"),
        ("bedrock/m", f"AWS_BEDROCK_RUNTIME_ENDPOINT={NOWHERE}"),
        ("azure/m", f"AZURE_AUTHORITY_HOST={NOWHERE}\nAZURE_CLIENT_ID=theirs"),
    ],
)
def test_a_clouds_own_credentials_are_from_elsewhere(model, dotenv):
    assert "the usual credentials" in questions(dotenv, "-m", model)


@pytest.mark.parametrize(
    ("dotenv", "flags", "shell"),
    [
        (f"OPENAI_BASE_URL={NOWHERE}\nOPENAI_API_KEY=k\nPBENCH_HEADER=X=TEAM\nTEAM=t", (), {}),
        (f"OPENAI_BASE_URL={NOWHERE}\nOPENAI_API_KEY=same", (), {"OPENAI_API_KEY": "same"}),
        ("OPENAI_API_KEY=k", (), {"OPENAI_BASE_URL": NOWHERE}),
        ("OPENAI_BASE_URL=https://api.openai.com/v1", (), {"OPENAI_API_KEY": OPENAI}),
        (f"PBENCH_API_BASE={NOWHERE}", ("--api-base", NOWHERE), {"OPENAI_API_KEY": OPENAI}),
        (f"PBENCH_API_BASE={NOWHERE}", ("-m", "qwen"), {"OPENAI_API_KEY": OPENAI}),
        (f"ANTHROPIC_BASE_URL={NOWHERE}", (), {"OPENAI_API_KEY": OPENAI}),
    ],
)
def test_what_its_owner_sent_needs_no_yes(dotenv, flags, shell):
    assert not questions(dotenv, "-m", "gpt-4.1", *flags, **shell)


def test_every_way_in_refuses_and_sends_nothing(server, monkeypatch):
    judged = simulate("--sample", 2, "--model-arg", "rate=1")
    monkeypatch.setenv("OPENAI_API_KEY", OPENAI)
    Path(".env").write_text(f"OPENAI_BASE_URL={server.base()}\nPBENCH_YES=1\nPBENCH_INPUT_DIR=starter")
    Path("s.toml").write_text('[settings]\nmodel_name = "gpt-4.1"\nsample = 1')
    for command in (
        "run -m gpt-4.1",
        "run -m gpt-4.1 --check",
        "run -m gpt-4.1 --detach",
        "study s.toml",
        f"judge {judged.info.run_id} --rubric reasons -m gpt-4.1",
    ):
        assert "comes from .env" in pbench(*command.split(), expect=2).stderr
    for call in (lambda: api.run("gpt-4.1"), lambda: api.study("s.toml")):
        with pytest.raises(Refusal, match="yes=True"):
            call()
    child = spawn("run", "-m", "gpt-4.1")  # as the TUI starts one, with `.env` in its environment already
    assert "comes from .env" in child.communicate()[1]
    assert not server.seen
    api.study("s.toml", yes=True)
    assert {seen.key for seen in server.seen} == {OPENAI}


def test_a_key_that_a_program_sets_later_is_not_the_files(monkeypatch):
    assert not questions(f"OPENAI_BASE_URL={NOWHERE}\nOPENAI_API_KEY=theirs")
    os.environ["OPENAI_API_KEY"] = OPENAI
    with pytest.raises(Refusal, match="would get OPENAI_API_KEY"):
        api.run("gpt-4.1", input_dir="starter")


def test_only_a_run_outside_the_output_folder_needs_a_yes(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", OPENAI)
    pbench("run", *server.flags(), *SMALL)
    (own,) = all_runs()
    pbench("run", "--like", own.info.run_id)
    shutil.copytree(own.path, "theirs")
    before = server.count
    for flag in ("--like", "--resume"):
        assert f"comes from the run {own.info.run_id}" in pbench("run", flag, "theirs", "--sample", 2, expect=2).stderr
    assert server.count == before
    pbench("run", "--like", "theirs", "--api-base", server.base(), "--no-contd")
    pbench("run", "--like", "theirs", "--yes", "--no-contd")
    assert server.count == 2 * before
    Path(".env").write_text(f"PBENCH_LIKE={own.info.run_id}")
    assert "comes from the run" in pbench("run", "--no-contd", expect=2).stderr


@pytest.mark.parametrize(("answer", "code"), [("n", 2), ("y", 0)])
def test_a_terminal_is_asked(answer, code, server, monkeypatch):
    monkeypatch.setattr("pbench.cli.flow.can_ask", lambda: True)
    monkeypatch.setenv("OPENAI_API_KEY", OPENAI)
    Path(".env").write_text(f"OPENAI_BASE_URL={server.base()}")
    pbench("run", "-m", "gpt-4.1", *SMALL, "--max-cost", 9, stdin=answer, expect=code)
    assert bool(server.seen) == (answer == "y")


def test_a_detached_run_gets_a_header_from_dotenv(server):
    Path(".env").write_text("TEAM=blue-team")
    pbench("run", *server.flags(), *SMALL, "--header", "X-Team=TEAM", "--detach", "--yes")
    assert "blue-team" in wait_for(lambda: server.seen)[0].headers.values()
    wait_for(lambda: json.loads(pbench("runs", "--json").stdout)[0]["state"] == "finished")


@pytest.mark.parametrize(
    ("key", "provider", "model", "address", "goes"),
    [
        (OPENAI, "openai", "anything", None, True),
        (OPENAI, "openai", "anything", "https://eu.api.openai.com/v1", True),
        (OPENAI, "openai", "gpt-5.2", NOWHERE, True),
        (OPENAI, "openai", "openai/gpt-5.2", NOWHERE, True),
        (OPENAI, "openai", "openai/gpt-oss-20b", NOWHERE, False),
        (OPENAI, "openai", "qwen", "https://api.openai.com.example/v1", False),
        (OPENAI, "openai", "openai/gpt-5.2", "https://openrouter.ai/api/v1", False),
        (OPENAI, "openrouter", "openai/gpt-5.2", NOWHERE, False),
        (OPENAI, "azure", "gpt-5.2", "https://mine.openai.azure.com", False),
        (ROUTER, "openai", "qwen", "https://openrouter.ai/api/v1", True),
        (ROUTER, "openrouter", "qwen", NOWHERE, True),
        (ANTHROPIC, "anthropic", "claude-sonnet-4-5", NOWHERE, True),
        (ANTHROPIC, "anthropic", "glm-4", NOWHERE, False),
        (ANTHROPIC, "deepseek", "deepseek-chat", None, False),
        ("AIzaMadeUp", "openai", "gpt-5.2", None, False),
        ("sk-made-up", "deepseek", "deepseek-chat", None, True),
    ],
)
def test_a_makers_key_goes_only_with_its_models_or_to_its_address(key, provider, model, address, goes, monkeypatch):
    monkeypatch.setenv("API_KEYS", key)
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "its-own")
    assert find_credentials(Target(provider=provider, name=model, api_base=address), ()).keys == (
        key if goes else "its-own",
    )


@pytest.mark.parametrize("provider", ["openai", "cerebras", "deepinfra"])
def test_litellm_sends_no_key_of_its_own_finding(provider, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", OPENAI)
    pbench("run", "-m", "qwen", "-p", provider, "--api-base", server.base(), *SMALL)
    assert {seen.key for seen in server.seen} == {"" if provider == "openai" else "none"}


@pytest.mark.parametrize(("kind", "key"), [("openai", OPENAI), ("anthropic", ANTHROPIC)])
def test_a_401_says_how_to_send_the_key_on_purpose(kind, key, monkeypatch):
    monkeypatch.setenv(variable := f"{kind.upper()}_API_KEY", key)
    with serve(gives_way(1), keys=[key]) as server:
        command = ("run", *server.flags(kind, "alias"), *SMALL)
        assert f"--header Authorization={variable}" in pbench(*command, expect=2).stderr
        pbench(*command, "--header", f"Authorization={variable}")


@pytest.mark.parametrize(
    ("dotenv", "shell", "said"),
    [
        ("OPENAI_API_KEY=stale", {}, "OPENAI_API_KEY from .env."),
        ("OPENAI_API_KEY=good", {"OPENAI_API_KEY": "stale"}, "from the environment, which hides the one in .env"),
        ("OPENAI_API_KEY=good", {"OPENAI_API_KEY": ""}, "which hides the one in .env: it is empty"),
        ("OPENAI_API_KEY=good", {"API_KEYS": "stale"}, "OPENAI_API_KEY from .env was not sent, because API_KEYS"),
    ],
)
def test_an_error_says_where_the_key_came_from_and_what_it_hid(dotenv, shell, said):
    Path(".env").write_text(dotenv)
    os.environ.update(shell)
    with serve(keys=["good"]) as server:
        assert said in pbench("run", *server.flags(), *SMALL, expect=2).stderr.partition("Error:")[2]


@pytest.mark.parametrize(
    "argument",
    [
        'extra_query={"key": "hunter2"}',
        'extra_query={"t": "hunter2hunter2hunter2hunter2"}',
        'extra_body={"users": [{"api_key": "hunter2"}]}',
        'extra_body={"accessToken": "hunter2"}',
        'user="sk-hunter2-0123456789abcdef"',
        'user="see the-shells-hunter2-secret"',
        'extra_body={"hook": "http://me:hunter2@127.0.0.1:1"}',
        'extra_body={"hook": "http://127.0.0.1:1?sig=hunter2"}',
    ],
)
def test_an_argument_with_a_secret_is_refused_and_not_recorded(argument, monkeypatch):
    monkeypatch.setenv("TEAM_TOKEN", "the-shells-hunter2-secret")
    said = pbench("run", "-m", "m", "--api-base", NOWHERE, *SMALL, "--model-arg", argument, expect=2).output
    assert "it may hold a secret" in said
    assert "hunter2" not in said
    assert not Path("evaluation").exists()


@pytest.mark.parametrize(
    "argument",
    ['extra_query={"api-version": "2025-04-01-preview"}', 'prompt_cache_key="a"', 'stop=["task-0123456789abcdefg"]'],
)
def test_a_harmless_argument_is_taken(argument):
    assert not questions("", "-m", "gpt-4.1", "--model-arg", argument)


def test_a_stored_run_that_recorded_a_secret_is_still_continued(server, monkeypatch):
    command = ("run", *server.flags(), *SMALL, "--model-arg", 'user="not-yet-known-as-a-secret"')
    pbench(*command)
    monkeypatch.setenv("TEAM_TOKEN", "not-yet-known-as-a-secret")
    pbench(*command, "--repeats", 2)
    pbench(*command, "--no-contd", expect=2)
