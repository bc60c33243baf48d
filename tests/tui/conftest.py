import shutil
from pathlib import Path

import pytest

from pbench.jobs.job import await_stop
from pbench.runs.workspace import Workspace
from pbench.store.folder import is_locked
from pbench.store.status import request_stop
from tests.support import working_in
from tests.support.runs import all_runs, steady_runs


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steady")
    with working_in(folder):
        steady_runs()
    return folder


@pytest.fixture
def runs(made_once):
    """The harmful one, which is the newer, and the benign one."""
    shutil.copytree(made_once, Path(), dirs_exist_ok=True)
    return all_runs()[::-1]


@pytest.fixture(autouse=True)
def no_run_is_left_going(isolated, monkeypatch):
    for name in ("NO_COLOR", "TERM_PROGRAM"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")
    yield
    for run in Workspace().folders():
        if run.info and is_locked(run.folder) and request_stop([run.folder]):
            await_stop([run.folder])
