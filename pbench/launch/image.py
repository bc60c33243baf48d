"""Build the image, or find the one that is built already."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pbench.errors import Refusal
from pbench.files import to_json
from pbench.launch import offline_base
from pbench.launch.engine import engine, image_id
from pbench.launch.image_files import DOCKERFILE, Files, build_context, image_files, name_for
from pbench.launch.wheels import Wheels
from pbench.store.provenance import STAMP_NAME, Stamp, current_provenance
from pbench.text import last_lines

if TYPE_CHECKING:
    from docker import DockerClient

Progress = Callable[[str], None]  # is told of each slow step as it begins


class NoBase(Refusal):
    """The pinned base cannot be pulled."""


@dataclass(frozen=True)
class Base:
    name: str
    python: str
    offline: bool


def build_image(offline: bool = False, progress: Progress = lambda step: None, *, fresh: bool = False) -> str:
    """Returns its name. `fresh` reuses no layer of an earlier build."""
    with engine() as client:
        return _build(client, image_files(), _base(offline), progress, fresh)


def ensure_image(progress: Progress = lambda step: None) -> str:
    """The name of the image to run in: PBENCH_IMAGE's, or else that of this very code, built if need be."""
    with engine() as client:
        if named := os.environ.get("PBENCH_IMAGE"):
            if not image_id(client, named):
                raise Refusal(
                    f"PBENCH_IMAGE names the image {named}, which is not on this machine. "
                    "Get it with `docker pull` or `docker load`, or unset the variable to build one."
                )
            return named
        files, bases = image_files(), (_base(offline=False), _base(offline=True))
        for name in (name_for(files, base.name) for base in bases):
            if image_id(client, name):
                return name
        at_hand = [base for base in bases if image_id(client, _source_of(base))]
        return _build(client, files, (at_hand or bases)[0], progress, fresh=False)


def image_name(offline: bool) -> str:
    """What this code's image is called on that base, built or not."""
    return name_for(image_files(), _base(offline).name)


def _base(offline: bool) -> Base:
    if offline:
        return Base(offline_base.NAME, offline_base.PYTHON, offline=True)
    pinned = re.search(r"^ARG BASE=(python:(\d+\.\d+)\S+)", DOCKERFILE.read_text(), re.MULTILINE)
    assert pinned is not None
    return Base(pinned[1], pinned[2], offline=False)


def _source_of(base: Base) -> str:
    """A mirror can stand in for the registry, because the digest fixes what it may serve."""
    mirror = os.environ.get("PBENCH_REGISTRY", "").rstrip("/")
    return f"{mirror}/{base.name}" if mirror and not base.offline else base.name


def _build(client: "DockerClient", files: Files, base: Base, progress: Progress, fresh: bool) -> str:
    name, ours = name_for(files, base.name), current_provenance()
    if not image_id(client, _source_of(base)):
        _get_base(client, base, progress)
    wheels = Wheels(base.python, client.info()["Architecture"])
    if first := not image_id(client, wheels.name):
        progress(f"Downloading {len(wheels.requirements())} packages")
        wheels.download(client)
    progress(f"Building {name}" + (", which takes a few minutes this once" if first or fresh else ""))
    stamp = Stamp(image=name, base=base.name, commit=ours.commit, dirty=ours.dirty)
    said = ""
    for event in client.api.build(
        fileobj=build_context(files | {f"app/{STAMP_NAME}": to_json(stamp)}),
        custom_context=True,
        tag=name,
        buildargs={"BASE": _source_of(base), "WHEELS": wheels.name},
        network_mode="none",
        use_config_proxy=False,
        nocache=fresh,
        forcerm=True,
        rm=True,
        decode=True,
    ):
        said += re.sub(r"\x1b\[\d+m", "", event.get("stream", "") + event.get("error", ""))
        if "error" in event:
            raise Refusal(f"Could not build the image:\n{last_lines(said)}")
    return name


def _get_base(client: "DockerClient", base: Base, progress: Progress) -> None:
    from docker.errors import APIError

    if base.offline:
        progress("Making the base with debootstrap, which takes a few minutes, once")
        offline_base.make_offline_base(client)
        return
    progress(f"Pulling the base, {_source_of(base).partition('@')[0]}")
    try:
        events = client.api.pull(_source_of(base), stream=True, decode=True)
        failure = next((event["error"] for event in events if "error" in event), None)
    except APIError as error:
        failure = error.explanation or str(error)
    if failure:
        raise NoBase(
            f"The image is not built, and its base cannot be pulled ({failure}). "
            "With no image registry, build it with `make image-offline` (`pbench image build --offline`)."
        )
