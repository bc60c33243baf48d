"""Finds a run's secrets, checks the route that they will take, and keeps them out of every text."""

import base64
import math
import os
import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

from msgspec import structs

from pbench.environment import (
    CA_VARIABLES,
    POOL_VARIABLES,
    PROXY_VARIABLES,
    RECORD_VARIABLE,
    SECRET_VARIABLE,
    header_variable,
    with_origin,
)
from pbench.errors import Refusal
from pbench.files import from_json, to_json
from pbench.models.keys import maker_of_key, may_go_to
from pbench.models.target import Target, endpoint, is_self_hosted
from pbench.protocol.types import Mark, Reply
from pbench.text import counted

# Their value is a file's path. VERTEXAI_CREDENTIALS may hold the JSON itself instead.
FILE_VARIABLES = frozenset(
    {
        *CA_VARIABLES,
        *("AWS_CA_BUNDLE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
        *("AZURE_FEDERATED_TOKEN_FILE", "GOOGLE_APPLICATION_CREDENTIALS", "VERTEXAI_CREDENTIALS"),
    }
)

_HEADER_SPEC = re.compile(r"([\w!#$%&'*+.^`|~-]+)=([A-Za-z_]\w*)", re.ASCII)
_VARIABLE = re.compile(r"[A-Z_]+\d{0,2}[A-Z_]*")  # a name that cannot be a secret, given in its place by mistake
_SHORTEST_SECRET = 4  # blanking every "x" or "1" would hide the message, and no secret
_SHORTEST_SECRET_IN_A_REPLY = 16  # a shorter one may be a word, or part of a tool's name
# Providers quote the ends of a wrong key, as in "sk-ab***wxyz".
_MASKED_KEY = r"(?<![\w-])[\w-]{3,}\*{3,}[\w-]*"


@dataclass(frozen=True)
class Credentials:
    source: str  # in words, and never the value
    keys: tuple[str, ...] = field(default=(), repr=False)  # none: litellm finds its own, or none is needed
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    calls_per_minute: float | None = None  # for each key
    other_secrets: tuple[str, ...] = field(default=(), repr=False)
    passed_over: str = ""  # sentences on the keys that are set and are not sent

    def redact(self, text: str) -> str:
        return self._secrets.sub("[redacted]", text)

    def redact_reply(self, reply: Reply) -> Reply:
        """Returns the reply without the long secrets that it quotes exactly, and with a mark if there were any."""
        data = redacted = to_json(reply) if self._long_secrets else b""
        for secret in self._long_secrets:
            redacted = redacted.replace(secret, b"[redacted]")
        if redacted == data:
            return reply
        return structs.replace(from_json(redacted, Reply), marks=tuple(sorted({*reply.marks, Mark.REDACTED.value})))

    @cached_property
    def _values(self) -> list[str]:
        tokens = [value.split()[-1] for value in self.headers.values()]  # what follows "Bearer"
        return sorted({*self.keys, *self.headers.values(), *tokens, *self.other_secrets}, key=len, reverse=True)

    @cached_property
    def _long_secrets(self) -> list[bytes]:
        return [to_json(secret)[1:-1] for secret in self._values if len(secret) >= _SHORTEST_SECRET_IN_A_REPLY]

    @cached_property
    def _secrets(self) -> re.Pattern[str]:
        forms = {form for secret in self._values if len(secret) >= _SHORTEST_SECRET for form in _spellings(secret)}
        return re.compile("|".join([*map(re.escape, sorted(forms, key=len, reverse=True)), _MASKED_KEY]))


class Keys(NamedTuple):
    """Says which keys go with a target's requests."""

    variable: str | None
    values: tuple[str, ...]
    passed_over: str  # sentences on the others that are set


def find_credentials(target: Target, headers: Sequence[str]) -> Credentials:
    """Reads the keys and headers from the environment. `headers` are the `NAME=ENV_VAR` of --header."""
    keys = find_keys(target, headers)
    named = [pair for pair in map(parse_header, headers) if not _sends_key(*pair, target)]
    values = {name: _header_value(name, variable) for name, variable in named}
    if keys.variable:
        count = f" ({counted(len(keys.values), 'key')})" if keys.variable == "API_KEYS" else ""
        source = with_origin(keys.variable) + count
    elif signs_in(target):
        source = f"the usual credentials of {target.provider}"
    elif not target.traits.needs_key or is_self_hosted(target) or values:
        source = "no key"
    else:
        usual = target.traits.key_variables[0]
        advice = f"Set {usual} in the environment or in .env. {keys.passed_over}"
        raise Refusal(f"No key for {target.provider}. {advice}".strip())
    _check_route(target)
    sendable = tuple(_sendable(key, str(keys.variable)) for key in keys.values)
    return Credentials(source, sendable, values, _calls_per_minute(), tuple(_other_secrets(target)), keys.passed_over)


def find_keys(target: Target, headers: Sequence[str]) -> Keys:
    """Returns the keys of the first variable that has any that may go to the target. API_KEYS comes first."""
    on_purpose = [variable for name, variable in map(parse_header, headers) if _sends_key(name, variable, target)]
    chosen, values, remarks = None, tuple[str, ...](), []
    for variable in on_purpose[-1:] or ("API_KEYS", *target.traits.key_variables):
        keys = _keys_in(variable)
        fitting = tuple(key for key in keys if on_purpose or may_go_to(key, target))
        if not keys:
            if variable in os.environ:
                remarks.append(f"{with_origin(variable)}: it is empty.")
        elif not fitting:
            remarks.append(
                f"{with_origin(variable)} was not sent: it holds a key of {maker_of_key(keys[0])}, and this is not "
                f"its address or model. To send it on purpose, add --header Authorization={variable}."
            )
        elif not chosen:
            chosen, values = variable, fitting
        elif fitting != values:
            remarks.append(f"{with_origin(variable)} was not sent, because {chosen} comes first.")
    return Keys(chosen, values, " ".join(remarks))


def credential_variables(target: Target, headers: Sequence[str]) -> list[str]:
    """Returns each environment variable that a run of this target may read."""
    names = (
        *target.traits.key_variables,
        *target.traits.other_variables,
        *target.traits.endpoint_variables,
        *POOL_VARIABLES,
        *PROXY_VARIABLES,
        *CA_VARIABLES,
        *(header_variable(variable) for _, variable in map(parse_header, headers)),
        RECORD_VARIABLE,
        "PBENCH_BACKOFF_SCALE",
    )
    return list(dict.fromkeys(names))


def variables_sent(target: Target, headers: Sequence[str]) -> list[str]:
    """Returns the variables whose values would go to the target's endpoint, or would sign its requests."""
    key = find_keys(target, headers).variable
    others = [name for name in target.traits.other_variables if _read(name)]
    cloud = [f"the usual credentials of {target.provider}"] if target.traits.signs_in and not key else []
    named = [variable for _, variable in map(parse_header, headers) if _is_a_variable(variable)]
    return list(dict.fromkeys(filter(None, [key, *others, *cloud, *named])))


def signs_in(target: Target) -> bool:
    """Says whether, with no key, a cloud's own library finds credentials for the target."""
    identity = ("AZURE_AD_TOKEN", "AZURE_OPENAI_AD_TOKEN", "AZURE_CLIENT_ID")
    return target.traits.signs_in or (target.provider.startswith("azure") and any(map(_read, identity)))


def _check_route(target: Target) -> None:
    address = endpoint(target)
    if not address and target.traits.needs_address:
        usual = target.traits.endpoint_variables[0]
        raise Refusal(f"{target.provider} needs an address. Give it with --api-base, or set {usual}.")
    parts = urlsplit(address or "https://")
    _check_proxy(parts.scheme, parts.hostname or "")
    if variable := next(filter(os.environ.get, CA_VARIABLES), None):
        _check_authorities(variable, in_use=parts.scheme == "https")


def split_login(address: str | None) -> tuple[str | None, dict[str, str]]:
    """Returns the address without its user and password, which litellm cannot take, and a header with them."""
    parts = urlsplit(address or "")
    if parts.username is None:
        return address, {}
    login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode(errors="replace")).decode()
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), {"Authorization": f"Basic {login}"}


def _check_proxy(scheme: str, host: str) -> None:
    proxies = getproxies_environment()
    which = scheme if scheme in proxies else "all"
    if proxies.get(which, "").lower().startswith("socks") and not proxy_bypass(host):
        raise Refusal(
            f"{which.upper()}_PROXY names a SOCKS proxy, which litellm cannot use. "
            f"Set {scheme.upper()}_PROXY to an HTTP proxy, or add the provider's host to NO_PROXY."
        )


def _check_authorities(variable: str, *, in_use: bool) -> None:
    path = os.environ[variable]
    try:
        Path(path).stat()
        if in_use:
            ssl.create_default_context(cafile=path)
    except ssl.SSLError:
        raise Refusal(f"{variable} names {path}, which holds no certificate in PEM form.") from None
    except OSError as error:
        raise Refusal(f"{variable} names {path}, which cannot be read: {error.strerror}.") from None


def _keys_in(variable: str) -> tuple[str, ...]:
    """Returns a variable's keys. API_KEYS is a shell array or a list with commas, and quotes never belong to a key."""
    value = _read(variable)
    keys = re.findall(r"""[^\s,"'()\[\]]+""", value) if variable == "API_KEYS" else filter(None, [value])
    return tuple(dict.fromkeys(keys))


def _sends_key(header: str, variable: str, target: Target) -> bool:
    """Says whether the header asks for a maker's key to be sent wherever the target is, in the provider's own way."""
    is_for_keys = header.lower() == "authorization" and variable in ("API_KEYS", *target.traits.key_variables)
    return is_for_keys and any(map(maker_of_key, _keys_in(variable)))


def _is_a_variable(name: str) -> bool:
    return header_variable(name) in os.environ or bool(_VARIABLE.fullmatch(name))


def _read(variable: str) -> str:
    """Returns a variable's value, without what copying and pasting leaves around it."""
    return os.environ.get(variable, "").strip(" \t\r\n\xa0\u200b\ufeff\"'")


def _sendable(value: str, variable: str, *, spaces: bool = False) -> str:
    if stray := re.search(r"[^ -~]" if spaces else r"[^!-~]", value):
        raise Refusal(
            f"{variable} holds the character U+{ord(stray[0]):04X}, which cannot be part of a key. Copy it again."
        )
    return value


def parse_header(spec: str) -> tuple[str, str]:
    """Returns the name of a --header, and the variable that it names."""
    if not (parts := _HEADER_SPEC.fullmatch(spec)):  # it may be the secret itself, so it is not repeated
        raise Refusal("--header takes NAME=ENV_VAR: a header's name, and the variable that holds its value.")
    return parts[1], parts[2]


def _header_value(name: str, variable: str) -> str:
    if not (value := _read(header_variable(variable)).strip()):
        shown = f" {variable}" if _VARIABLE.fullmatch(variable) else ""  # else it may be the secret
        raise Refusal(f"The variable{shown} of --header {name} is not set. Give a variable's name, not the value.")
    return _sendable(value, variable, spaces=True)


def _calls_per_minute() -> float | None:
    if _read("RATE_LIMIT").lower() not in ("true", "1", "yes", "on"):
        return None
    try:
        rate = float(_read("RATE_PM"))
    except ValueError:
        rate = math.nan
    if not 0 < rate < math.inf:
        raise Refusal("RATE_LIMIT is on, so RATE_PM must be a number above 0: the calls a minute for each key.")
    return rate


def _other_secrets(target: Target) -> Iterator[str]:
    for variable in (*target.traits.key_variables, *target.traits.other_variables):
        value = _read(variable)
        if SECRET_VARIABLE.fullmatch(variable) and not value.startswith("/"):
            yield value
    for address in (endpoint(target) or "", *map(_read, PROXY_VARIABLES)):
        if login := re.match(r"(?:\w+://)?([^/]*)@", address):
            yield from (login[1], unquote(login[1].split(":", 1)[-1]))
            yield base64.b64encode(unquote(login[1]).encode(errors="replace")).decode()
    yield from (value for name, value in parse_qsl(urlsplit(endpoint(target) or "").query) if "version" not in name)


def _spellings(secret: str) -> set[str]:
    """Returns the forms that a secret may take in a URL or in quoted text."""
    return {secret, quote(secret, safe="", errors="replace"), repr(secret)[1:-1], secret.replace("/", "\\/")}
