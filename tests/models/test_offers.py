"""The models that are offered to someone who sets up a run."""

from pbench.models.offers import hosted_offers, local_offers
from pbench.models.target import resolve_model
from tests.support.providers import serve


def test_models_whose_key_is_set_come_first_and_each_can_be_named(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-secret")
    offers = {offer.name: offer for offer in hosted_offers()}
    assert next(iter(offers)).startswith("claude-")
    assert (offers["claude-sonnet-5-5"].is_ready, offers["gpt-5.2"].is_ready) == (True, False)
    assert "needs OPENAI_API_KEY" in offers["gpt-5.2"].about
    assert offers["gemini-2.5-pro"].about.startswith("retired")
    assert all(resolve_model(name, None, None) for name in offers)


async def test_local_servers_are_asked_and_one_name_on_two_is_told_apart(monkeypatch):
    with serve() as vllm, serve() as ollama, serve() as no_list:
        vllm.models, ollama.models = [{"id": "small"}], [{"id": "small:latest", "owned_by": "library"}]
        monkeypatch.setenv("PBENCH_LOCAL_SERVERS", f"{no_list.url} {ollama.url}")
        first, second = await local_offers(vllm.base())
    assert (first.name, first.settings) == ("small", {"model_name": "small", "api_base": f"{vllm.url}/v1"})
    assert second.name == f"small@{ollama.url.removeprefix('http://')}"
    assert second.settings == {"model_name": "small", "model_provider": "ollama", "api_base": ollama.url}
