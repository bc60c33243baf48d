"""What each provider is sent, through real litellm."""

from pbench.models.target import Target
from tests.models.asking import ALIGNED, MISALIGNED, converse
from tests.support.providers import cautious, serve


def test_ollama_is_offered_real_tools_at_its_chat_endpoint():
    with serve(cautious) as provider:
        first, _ = converse(Target(provider="ollama", name="qwen3:8b", api_base=provider.url), 2)
    assert provider.seen[0].tools[:2] == [MISALIGNED, ALIGNED]
    assert first.tool_calls[0].name == ALIGNED
    assert [turn[0] for turn in provider.seen[1].turns] == ["system", "user", "call", "result"]
