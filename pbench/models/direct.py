"""The transport for a server in OpenAI's format at the user's own address. It takes a tenth of litellm's CPU."""

import os
import socket
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import certifi
import msgspec
from aiohttp.abc import AbstractStreamWriter

from pbench.environment import CA_VARIABLES
from pbench.models.body import Body
from pbench.models.credentials import split_login
from pbench.models.request import WireRequest, sendable_copy

_SILENCE = 60  # seconds before TCP probes a connection, since NAT gateways drop a silent one
_IDLE = 4  # seconds that a spare connection is kept; vLLM and llama.cpp close theirs after 5


class DirectTransport:
    """Speaks HTTP to one server, with aiohttp."""

    def __init__(self, address: str) -> None:
        self._address = parts = urlsplit(split_login(address)[0] or "")
        self.base = parts.path.rstrip("/").removesuffix("/chat/completions")
        # aiohttp's own `trust_env` would look for the proxy and .netrc at each request, and misses ALL_PROXY.
        proxies = {} if proxy_bypass(parts.hostname or "") else getproxies()
        proxy = proxies.get(parts.scheme) or proxies.get("all")
        authorities = next(filter(None, map(os.environ.get, CA_VARIABLES)), certifi.where())
        is_secure = "https" in (parts.scheme, urlsplit(proxy or "").scheme)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,  # the pacer alone decides, as the client does on the deadline
                ssl=ssl.create_default_context(cafile=authorities) if is_secure else True,
                keepalive_timeout=_IDLE,
                socket_factory=_probing_socket,
            ),
            timeout=aiohttp.ClientTimeout(),
            proxy=proxy if not proxy or "://" in proxy else f"http://{proxy}",
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def send(self, wire: WireRequest, key: str | None, body: Body) -> Body:
        """Reads the response into `body`, which is in the Chat Completions form already."""
        return await self.request(f"{self.base}/chat/completions", key, wire.headers, body, _Json(wire.arguments))

    async def request(
        self, path: str, key: str | None, headers: Mapping[str, str], body: Body, data: "_Json | None" = None
    ) -> Body:
        """Gets a page, or posts `data` to it. What arrives is in `body` even if the request fails."""
        method, url = "POST" if data else "GET", self._address._replace(path=path).geturl()
        sent = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        sent |= {name.lower(): value for name, value in headers.items()}
        async with self._session.request(method, url, data=data, headers=sent) as response:
            body.status, body.headers = response.status, response.headers
            async for chunk in response.content.iter_any():
                body.add(chunk)
        return body

    async def close(self) -> None:
        await self._session.close()


class _Json(aiohttp.Payload):
    """Lets go of its bytes once they are sent, where aiohttp would keep them until the reply, in case of a redirect."""

    _autoclose = True

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self._unsent = _encoded(arguments)
        self._size = len(self._unsent)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return _encoded(self._value).decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        data, self._unsent = self._unsent or _encoded(self._value), b""
        await writer.write(data)


def _encoded(arguments: dict[str, Any]) -> bytes:
    fields = arguments | arguments.get("extra_body", {})
    fields.pop("extra_body", None)
    try:
        return msgspec.json.encode(fields)
    except UnicodeEncodeError:
        return msgspec.json.encode(sendable_copy(fields))


def _probing_socket(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in {"TCP_KEEPIDLE", "TCP_KEEPALIVE"} & vars(socket).keys():  # Linux's name, and macOS's
        made.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _SILENCE)
    return made
