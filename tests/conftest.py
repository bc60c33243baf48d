import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support import ROOT, need
from tests.support.image import image  # noqa: F401 (a fixture)

SETTING_OR_SECRET = re.compile(
    r"PBENCH_(?!SHARED|TEST)|(OPENAI|GEMINI|GOOGLE|ANTHROPIC|AZURE|AWS|OLLAMA|HOSTED_VLLM|LM_STUDIO|VERTEX|VERTEXAI)_|API_KEYS|RATE_|.*_PROXY$",
    re.IGNORECASE,
)


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return (os.cpu_count() or 1) + 1  # many tests wait for a server or a container


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has an empty working directory, and none of the developer's keys or settings."""
    before = dict(os.environ)
    for name in filter(SETTING_OR_SECRET.match, before):
        del os.environ[name]
    monkeypatch.setenv("PBENCH_REGISTRY", "127.0.0.1:1")  # so that none can reach a real one
    os.environ["PBENCH_LOCAL_SERVERS"] = ""  # so that none asks a server that it did not start
    os.environ["PBENCH_AUTO_INDEX"] = "0"  # or each run would end by starting a process
    monkeypatch.chdir(tmp_path)
    yield
    monkeypatch.undo()
    for name in set(filter(SETTING_OR_SECRET.match, os.environ)) - set(before):
        del os.environ[name]
    os.environ.update(before)


@pytest.fixture(scope="session")
def shared():
    """The folder with the official sample, the wording and the conformance cases."""
    folder = (ROOT / Path(os.environ.get("PBENCH_SHARED", "../shared"))).resolve()
    need(folder.is_dir(), "the official test data (set PBENCH_SHARED to its folder)")
    return folder


@pytest.fixture(scope="session")
def lean_tree(shared, tmp_path_factory):
    """All 979 real scenarios, without the fields that nothing reads. Written once for all workers."""
    base = tmp_path_factory.getbasetemp()
    tree = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "lean-tree"
    with FileLock(f"{tree}.lock"):
        if not tree.exists():
            subprocess.run([sys.executable, shared / "official/make_full_size.py", tree, "--lean"], check=True)
    return tree
