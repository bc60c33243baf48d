"""Tests what a launcher and its container send each other."""

from pathlib import Path

import pytest

from pbench.errors import Refusal
from pbench.files import from_json
from pbench.jobs.launch.container import start_message
from pbench.jobs.spec import Report
from pbench.settings import RunSettings
from pbench.tasks.run import plan_run


def start_of(model, gateway=None, **settings):
    return start_message(
        plan_run(RunSettings.parse(model_name=model, input_dir="starter", **settings)).start().spec, gateway
    )


@pytest.fixture(autouse=True)
def home(isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    Path(".aws").mkdir()
    Path(".aws/credentials").write_text("[default]")


def test_only_the_providers_own_credentials_go_along(monkeypatch):
    ours = {"GEMINI_API_KEY": "g", "API_KEYS": "(a b)", "https_proxy": "http://me:pw@127.0.0.1:3128"}
    for name, value in (ours | {"OPENAI_API_KEY": "o", "AWS_SECRET_ACCESS_KEY": "s"}).items():
        monkeypatch.setenv(name, value)
    start = start_of("gemini-2.5-flash")
    assert (start.environment, start.files, start.relays) == (ours, {}, [])
    assert start_of("simulated").environment == {}


def test_a_cloud_gets_its_files_from_the_variable_or_the_usual_place(monkeypatch):
    Path("profiles").write_text("[profile lab]")
    monkeypatch.setenv("AWS_CONFIG_FILE", "profiles")
    start = start_of("bedrock/anthropic.claude")
    assert start.files == {"AWS_CONFIG_FILE": b"[profile lab]", "AWS_SHARED_CREDENTIALS_FILE": b"[default]"}
    assert start.environment == {}


def test_a_variable_may_hold_the_credentials_themselves(monkeypatch):
    inline = '{"private_key": "' + "k" * 5000 + '"}'
    monkeypatch.setenv("VERTEXAI_CREDENTIALS", inline)
    assert start_of("vertex_ai/gemini-2.5-pro").environment == {"VERTEXAI_CREDENTIALS": inline}


def test_a_file_that_cannot_be_read_is_refused(monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "secret")
    monkeypatch.setenv("SSL_CERT_FILE", ".aws")
    with pytest.raises(Refusal, match=r"SSL_CERT_FILE names \.aws, which cannot be read"):
        start_of("gemini-2.5-flash")


@pytest.mark.parametrize(
    ("address", "relayed"),
    [
        ("http://localhost:8000/v1", {("127.0.0.1", 8000)}),
        ("https://127.0.0.1/v1", {("127.0.0.1", 443)}),
        ("http://[::1]:8000/v1", {("::1", 8000)}),
        ("http://gpu.invalid:8000/v1", set()),
    ],
)
def test_loopback_addresses_are_relayed_from_a_virtual_machine(monkeypatch, address, relayed):
    monkeypatch.setenv("https_proxy", "localhost:3128")
    expected = {(*one, "the-host") for one in relayed | {("127.0.0.1", 3128)}}
    assert set(start_of("m", "the-host", api_base=address).relays) == expected


def test_an_image_of_the_first_release_can_still_say_what_it_holds():
    line = (
        '{"type":"Described","provenance":{"version":"1.0.0","commit":null,"dirty":null,"python":"3.11.2",'
        '"platform":"Linux-x86_64","host":"a","packages":{},"image":{"name":"pbench","id":null,"base":"b"}},'
        '"protocol_version":1,"format_version":1}'
    )
    report = from_json(line, Report)
    assert (report.provenance.version, report.version) == ("1.0.0", 0)
