"""The image of this code, for the tests that run real containers."""

import os

import pytest
from filelock import FileLock

from pbench.jobs.launch.engine import engine, engine_problem, image_id
from pbench.jobs.launch.image import OFFLINE_BASE, build_image, image_name
from tests.support import need


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """Returns the image's name. `--container` finds the image without being told."""
    problem = engine_problem()
    need(not problem, f"Docker: {problem}")
    base = tmp_path_factory.getbasetemp()
    with FileLock((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "image.lock"), engine() as client:
        need(image_id(client, OFFLINE_BASE.name), "the offline base, which `make image-offline` makes once")
        name = image_name(OFFLINE_BASE.name)
        return name if image_id(client, name) else build_image(offline=True)
