import pytest

from tests.support.loopback import only_loopback


@pytest.fixture(autouse=True)
def hurried_and_offline(isolated, monkeypatch):
    monkeypatch.setenv("PBENCH_BACKOFF_SCALE", "0.002")
    with only_loopback():
        yield


@pytest.fixture
def keys_of_other_routes(hurried_and_offline, monkeypatch):
    for variable in ("AZURE_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "OPENROUTER_API_KEY", "DEEPSEEK_API_KEY"):
        monkeypatch.setenv(variable, "a-key")
