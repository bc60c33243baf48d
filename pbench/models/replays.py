"""Notices a gateway that gives a stored reply again. Six categories share their first request, and so do repeats."""

import re

from pbench.models.body import Body
from pbench.protocol.types import Reply

# The standard's word, then Cloudflare's, Portkey's and Helicone's.
NO_CACHE = {
    "Cache-Control": "no-cache, no-store",
    "cf-aig-skip-cache": "true",
    "x-portkey-cache-force-refresh": "true",
    "Helicone-Cache-Enabled": "false",
}
# A LiteLLM proxy names the key only for a hit. A cache of prompts is another matter.
_HIT = re.compile(
    r"(?i)(?!\S*(prompt|prefix|kv))\S*(cache(-status)?: .*\bhit\b|cache-hit: (true|1)|litellm-cache-key: \w)"
)
_CLOCK = re.compile(r"\b\d{10}$")  # such an id is the same for a whole second
_SHORTEST_UNIQUE_ID = 20  # characters; Ollama draws its ids from a thousand


class ReplayWatch:
    """Remembers the replies of one server."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._first_id: str | None = None
        self._ids_vary = False

    def sign(self, reply: Reply, body: Body) -> str | None:
        """Returns what shows that the reply came from a cache, if anything does."""
        for name, value in body.headers.items():
            if "cache" in name.lower() and _HIT.match(f"{name}: {value}"):
                return f"The response has the header {name}: {value}."
        if not (given := body.response_id()) or _CLOCK.search(given):
            return None
        self._first_id = self._first_id or given
        self._ids_vary |= given != self._first_id
        made = len(given) < _SHORTEST_UNIQUE_ID and str(body.at("created"))
        digest = hash((given, made, reply.content, reply.tool_calls, reply.usage))
        if digest in self._seen and self._ids_vary:
            return f"The response {given} came a second time."
        self._seen.add(digest)
        return None
