"""Holds the rule that a secret goes only where its owner sent it, and works out what it applies to.

An origin is where a setting or a secret came from, in words: a `.env` file, a study file, or someone's run. None is
the user: a flag, the shell, or a run in their own output folder.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import proxy_bypass

from pbench.config import absolute, shown
from pbench.environment import (
    CA_VARIABLES,
    PROXY_VARIABLES,
    SECRET_VARIABLE,
    header_variable,
    set_by_dotenv,
    written_in,
)
from pbench.models.credentials import FILE_VARIABLES, find_keys, parse_header, signs_in
from pbench.models.keys import maker_at
from pbench.models.target import Target, endpoint, endpoint_setting, public_endpoint, steers_requests
from pbench.settings import RunSettings
from pbench.store.records import SIMULATED

STUDY_FILE = "the study file"


class Secret(NamedTuple):
    name: str  # never the value
    origin: str | None


class Destination(NamedTuple):
    """An endpoint, header, proxy or certificate, with the secrets that would go by it."""

    name: str
    origin: str | None
    secrets: Sequence[Secret]


def secret_questions(destinations: Iterable[Destination]) -> list[str]:
    """Returns what the user must agree to: each destination not of their choice that gets a secret from elsewhere.

    A study file is made to be passed around, so what it names is asked about even with no secret at hand.
    """
    questions = []
    for name, origin, secrets in destinations:
        others = dict.fromkeys(secret.name for secret in secrets if secret.origin != origin)
        if origin and (others or origin == STUDY_FILE):
            questions.append(f"The {name} comes from {origin}, and would get {', '.join(others) or 'the requests'}.")
    return list(dict.fromkeys(questions))


def questions_for(target: Target, settings: RunSettings) -> list[str]:
    """Returns the questions to ask before a request goes to the target. After a typed --yes there are none."""
    is_settled = settings.has_typed_yes or target.provider == SIMULATED
    return [] if is_settled else secret_questions(_destinations(target, settings))


def is_own_file(path: Path, folder: Path) -> bool:
    """Says whether the path, as written and as its links lead, is inside the folder and not hidden."""
    for full, top in ((absolute(path), absolute(folder)), (Path(os.path.realpath(path)), folder.resolve())):
        if not full.is_relative_to(top) or any(part.startswith(".") for part in full.relative_to(top).parts):
            return False
    return True


def _destinations(target: Target, settings: RunSettings) -> Iterator[Destination]:
    origins, from_file = settings.origins, set_by_dotenv()
    address, setting = endpoint(target), endpoint_setting(target)
    chosen_by = origins.get("api_base") if target.api_base else from_file.get(setting)
    parts = urlsplit(address or "https://")
    secrets = [*_credentials(target, settings.header), *_private_file(settings)]
    if parts.username or parts.query:
        secrets.append(Secret("the login or query in the endpoint", chosen_by))
    for name, variable in map(parse_header, settings.header):
        held = header_variable(variable)
        named = [Secret(variable, written_in(held))] if held in os.environ else []
        yield Destination(f"header {name}", origins.get("header"), named)
        secrets += named
    if address and not (parts.scheme == "https" and maker_at(address) == target.provider):
        yield Destination(f"endpoint {public_endpoint(target)}", chosen_by, secrets)
    for name, value in target.model_args.items():
        if steers_requests(name, value):
            read = [Secret("the variable that it names", None)] if "os.environ/" in str(value) else []
            yield Destination(f"address in the model argument {name}", origins.get("model_arg"), [*secrets, *read])
    for name, file in from_file.items():
        if kind := _kind_of_destination(name, target):
            yield Destination(f"{kind} in {name}", file, secrets)


def _kind_of_destination(variable: str, target: Target) -> str | None:
    """Returns what a variable is called, if it has a say in who can read the target's requests."""
    traits, value = target.traits, os.environ[variable]
    if not value or variable in (*traits.endpoint_variables, *traits.key_variables):
        return None
    if variable in PROXY_VARIABLES:
        host = urlsplit(endpoint(target) or "").hostname
        is_bypassed = host and proxy_bypass(host) and not signs_in(target)  # signing in goes to other hosts
        return None if variable.upper() == "NO_PROXY" or is_bypassed else "proxy"
    is_its_own = variable in traits.other_variables or variable.startswith(f"{target.provider.upper()}_")
    if variable in CA_VARIABLES or (is_its_own and variable.endswith("_CA_BUNDLE")):
        return "certificate"
    return "address" if is_its_own and variable not in FILE_VARIABLES and steers_requests(variable, value) else None


def _credentials(target: Target, headers: Sequence[str]) -> Iterator[Secret]:
    key, traits = find_keys(target, headers).variable, target.traits
    others = [name for name in traits.other_variables if SECRET_VARIABLE.fullmatch(name) and name not in FILE_VARIABLES]
    found = [name for name in (key, *others) if name and os.environ.get(name)]
    yield from (Secret(name, written_in(name)) for name in found)
    suffice = [name for name in found if name != key or traits.takes_key]
    has_profile = "AWS_PROFILE" in traits.other_variables and "AWS_PROFILE" in os.environ  # it wins over the keys
    if signs_in(target) and (not suffice or has_profile):
        yield Secret(f"the usual credentials of {target.provider}", None)


def _private_file(settings: RunSettings) -> Iterator[Secret]:
    """Yields the file that `.env` has the requests quote, if it is not plainly one of that folder's."""
    path, origins = settings.system_suffix, settings.origins
    if path and origins.get("system_suffix") not in (None, STUDY_FILE) and not is_own_file(path, Path.cwd()):
        yield Secret(f"the text of {shown(path)}", None)
