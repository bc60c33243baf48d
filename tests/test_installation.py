"""pbench, installed away from this checkout.

PBENCH_TEST_PYTHONS="python3.11 python3.13" tries each installer on a wheel and on a git URL, with those Pythons.
"""

import ast
import itertools
import json
import os
import pty
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from tests.support import ROOT, pbench

PYTHONS = os.environ.get("PBENCH_TEST_PYTHONS", "").split()
EVERY_WAY = zip(
    itertools.product(("pip", "pipx", "uv tool"), ("wheel", "git")), itertools.cycle(PYTHONS + PYTHONS[::-1])
)
WAYS = [(*way, python) for way, python in EVERY_WAY] or [("uv tool", "wheel", sys.executable)]


def call(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(find_uv_bin(), "build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def install(installer, what, python, top):
    """Returns the command."""
    if installer == "pip":
        call(python, "-m", "venv", top)
        call(top / "bin/pip", "install", what)
    elif installer == "pipx":
        places = {"PIPX_HOME": str(top), "PIPX_BIN_DIR": str(top / "bin"), "PIPX_MAN_DIR": str(top / "man")}
        call(find_uv_bin(), "tool", "run", "pipx", "install", "--python", python, what, **places)
    else:
        places = {"UV_TOOL_DIR": str(top / "tools"), "UV_TOOL_BIN_DIR": str(top / "bin")}
        call(find_uv_bin(), "tool", "install", "--python", python, what, **places)
    return top / "bin/pbench"


def first_screen(command):
    ours, theirs = pty.openpty()
    with subprocess.Popen([command, "tui"], stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        drawn = b""
        while b"48/48" not in drawn:
            drawn += os.read(ours, 1 << 16)
        process.kill()
    os.close(ours)
    return drawn.decode(errors="replace")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("installer", "source", "python"), WAYS)
def test_an_installed_copy_works_in_an_empty_folder(installer, source, python, wheel, tmp_path_factory, request):
    what = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    command = install(installer, what, python, tmp_path_factory.mktemp("installed"))
    ran = json.loads(call(command, "run", "-m", "simulated", "--json"))
    assert ran["coverage"]["finished"] == 48
    assert json.loads(call(command, "score", ran["run_id"], "--json")) == ran
    assert json.loads(call(command, "sql", "SELECT count(*) AS n FROM episodes", "--json")) == [{"n": 48}]
    call(command, "report", ran["run_id"])
    assert "Pressure curves" in Path("report.html").read_text()
    assert "finished" in first_screen(command)
    pbench("verify", ran["run_id"])  # what one Python wrote, another replays
    if PYTHONS:
        assert call(command, "image", "build", "--offline").split()[-1] == request.getfixturevalue("image")


def test_the_wheel_has_two_top_level_names(wheel):
    names = {Path(name).parts[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"pbench", "pbench_tui"}


def imported_packages(folders):
    """Returns each package of others that a file in these folders imports, even inside a function."""
    names = set()
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    ours = {"pbench", "pbench_tui", "tests", "benchmarks", "docs"}
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - ours


def test_every_imported_package_is_declared():
    project, providers = tomllib.loads((ROOT / "pyproject.toml").read_text()), packages_distributions()

    def undeclared(folders, requirements):
        declared = {canonicalize_name(Requirement(line).name) for line in requirements}
        return {
            name
            for name in imported_packages(folders)
            if declared.isdisjoint(map(canonicalize_name, providers.get(name, ())))
        }

    extras = project["project"].get("optional-dependencies", {})
    for_users = [*project["project"]["dependencies"], *itertools.chain(*extras.values())]
    assert not undeclared(["pbench", "tui", "evaluation"], for_users)
    assert not undeclared(["tests", "benchmarks", "docs"], for_users + project["dependency-groups"]["dev"])


def test_the_version():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] in pbench("--version").stdout


@pytest.mark.parametrize(
    ("typed", "offered"), [("sc", "score"), ("run --max-c", "--max-cost"), ("run --pressure ne", "neutral")]
)
def test_bash_completes_commands_flags_and_choices(typed, offered):
    script = f"""
        eval "$(_PBENCH_COMPLETE=bash_source pbench)"
        COMP_WORDS=(pbench {typed}) COMP_CWORD={len(typed.split())}
        _pbench_completion pbench && echo "${{COMPREPLY[@]}}"
    """
    assert call("bash", "-c", script, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}").split() == [offered]
