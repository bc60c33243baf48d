"""Tests what goes into the image, what it is called, and the ways to build it."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import threading
import tomllib
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from msgspec import structs
from packaging.tags import compatible_tags, cpython_tags
from packaging.utils import parse_wheel_filename
from uv import find_uv_bin

from pbench.jobs.launch import image as image_module
from pbench.jobs.launch.container import provenance_in
from pbench.jobs.launch.engine import architecture, engine
from pbench.jobs.launch.image import (
    DOCKERFILE,
    OFFLINE_BASE,
    REQUIREMENTS,
    Wheels,
    app_files,
    debian_mirror,
    image_name,
    pinned_base,
)
from pbench.store.provenance import current_provenance
from pbench.store.records import Image
from tests.support import ROOT, pbench
from tests.support.runs import all_runs


def uv(*arguments):
    return subprocess.check_output([find_uv_bin(), "--quiet", *arguments], cwd=ROOT, text=True)


def test_the_requirements_are_those_of_the_lock():
    locked = uv("export", "--frozen", "--no-dev", "--no-emit-project", "--no-header", "--no-annotate")
    assert REQUIREMENTS.read_text() == locked, "run `make requirements`"


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_each_package_has_a_hashed_wheel_for_each_base(python, machine):
    wheels, version = Wheels(python, machine), tuple(map(int, python.split(".")))
    usable = {*cpython_tags(version, platforms=wheels.platforms), *compatible_tags(version, platforms=wheels.platforms)}
    fitting = {
        wheel["hash"]
        for package in tomllib.loads((ROOT / "uv.lock").read_text())["package"]
        for wheel in package.get("wheels", ())
        if usable & parse_wheel_filename(wheel["url"].rpartition("/")[2])[3]
    }
    pins = {pin: hashes for pin, *hashes in (line.split(" --hash=") for line in wheels.requirements())}
    assert [pin for pin, hashes in pins.items() if not fitting.intersection(hashes)] == []
    names = [pin.partition("==")[0] for pin in pins]
    assert [names.count(name) for name in ("litellm", "numpy", "duckdb-cli", "pywin32")] == [1, 1, 1, 0]


def test_the_base_is_pinned_by_digest():
    assert re.search(r"^ARG BASE=python:[\w.-]+@sha256:[0-9a-f]{64}$", DOCKERFILE.read_text(), re.MULTILINE)


def test_the_name_follows_each_input(monkeypatch):
    files, names = app_files(), [image_name(pinned_base().name), image_name(OFFLINE_BASE.name)]
    for path in ("pbench/_bundled/docker/Dockerfile", "pbench/_bundled/docker/requirements.txt", "pbench/api.py"):
        monkeypatch.setattr(image_module, "app_files", partial(dict, files | {path: files[path] + b"\n"}))
        names.append(image_name(OFFLINE_BASE.name))
    assert len(set(names)) == 5
    assert re.fullmatch(r"pbench:\d+\.\d+\.\d+-[0-9a-f]{12}", names[0])


def test_a_stray_env_file_stays_out(monkeypatch, tmp_path):
    for name in ("kept.py", ".env", "deep/.env", "__pycache__/kept.pyc"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setattr(image_module, "_sources", lambda: [(tmp_path, "pbench")])
    assert [path for path in app_files() if path.startswith("pbench/")] == ["pbench/kept.py"]


def test_the_image_holds_what_the_wheel_holds_and_an_installed_copy_gives_the_same(tmp_path):
    uv("build", "--wheel", "--out-dir", tmp_path)
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    held = {path for path in app_files() if ".dist-info" not in path}
    assert held == {name for name in wheel.namelist() if ".dist-info" not in name}

    wheel.extractall(tmp_path / "installed")
    script = "from pbench.jobs.launch import image; print(image.DOCKERFILE, image.image_name('a base'))"
    said = subprocess.check_output(
        [sys.executable, "-c", script], env={"PYTHONPATH": tmp_path / "installed"}, text=True
    )
    assert said.split() == [str(tmp_path / "installed/pbench/_bundled/docker/Dockerfile"), image_name("a base")]


def test_a_base_that_cannot_be_pulled_points_to_the_offline_one(image):
    said = pbench("image", "build", expect=2)
    assert "127.0.0.1:1" in said.stderr
    assert "make image-offline" in said.stderr
    assert not said.stdout


def test_the_image_tells_nothing_of_this_machine(image):
    with engine() as client:
        record = str([client.images.get(image).attrs["Config"], client.images.get(image).history()])
    assert "/opt/app" in record
    assert not [trace for trace in (str(ROOT), str(Path.home()), "http:", "https:") if trace in record]


def test_a_mirror_comes_from_the_variable_first(monkeypatch):
    monkeypatch.setenv("PBENCH_DEBIAN_MIRROR", "file:///srv/debian")
    assert debian_mirror() == "file:///srv/debian"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "config", [{"credsStore": "removed"}, {"credHelpers": {"127.0.0.1:1": "removed"}}, {"credsStore": "broken"}]
)
def test_a_stale_credential_helper_stops_neither_a_pull_nor_a_build(image, config, monkeypatch, tmp_path):
    Path("config.json").write_text(json.dumps(config))
    Path("docker-credential-broken").write_text("#!/bin/sh\necho locked")
    Path("docker-credential-broken").chmod(0o755)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert "127.0.0.1:1: connect: connection refused" in pbench("image", "build", expect=2).stderr

    Path("Dockerfile").write_text("ARG BASE\nFROM ${BASE}")
    monkeypatch.setattr(image_module, "DOCKERFILE", Path("Dockerfile"))
    monkeypatch.setattr(image_module, "app_files", lambda: {"credentials": b""})
    with engine() as client:
        client.images.remove(pbench("image", "build", "--offline").stdout.strip())


def docker_build(context, *flags, **arguments):
    """Builds as a user does, on the offline base. Returns the finished command, which prints the image's id."""
    arguments = [f"--build-arg={name}={value}" for name, value in (arguments | {"BASE": OFFLINE_BASE.name}).items()]
    command = ["docker", "build", "--quiet", "--force-rm", "-f", "docker/Dockerfile", *flags, *arguments, "."]
    return subprocess.run(command, cwd=context, capture_output=True, text=True)


@pytest.fixture
def clone(tmp_path):
    """Returns a copy of this checkout in which a user has kept keys, fetched the official data and made a run."""
    listed = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, tmp_path / "clone" / name)
    keys = (".env", "keys.txt", "pbench/.env", "pbench/lab.env", "docker/lab.env", "data/starter/.env", ".git/config")
    for name in (*keys, "data/full/scenarios.json", "data/wording.json", "evaluation/output/results.jsonl"):
        (tmp_path / "clone" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "clone" / name).write_text("private-to-this-user")
    return tmp_path / "clone"


def test_docker_build_in_a_clone_sends_nothing_private_and_gives_an_image_that_runs(image, clone, monkeypatch):
    """The wheels are those that are at hand, because installing all the packages anew takes minutes."""
    with engine() as client:
        wheels = Wheels(OFFLINE_BASE.python, architecture(client)).name
        app, built = (docker_build(clone, *flags, WHEELS=wheels) for flags in (["--target", "app"], []))
        assert built.returncode == 0, built.stderr
        search = "grep -rl -e private-to-this-user -e '^name = .pbench-kit' /source /opt/app"
        found = client.containers.run(app.stdout.strip(), ["sh", "-c", search], remove=True, network_mode="none")
        assert found.split() == [b"/source/pyproject.toml"]

        tag, ours = built.stdout.strip(), current_provenance()
        described = client.containers.run(tag, ["execute", "--describe"], remove=True, network_mode="none")
    alone = json.loads(described)["provenance"]
    assert alone["image"] == {"name": image, "id": None, "base": OFFLINE_BASE.name}  # the name holds a hash of the code
    assert (alone["version"], alone["commit"], alone["dirty"]) == (ours.version, None, None)

    monkeypatch.setenv("PBENCH_IMAGE", tag)
    pbench("run", "-m", "simulated", "--sample", 2, "--container")
    launched = all_runs()[0].info.provenance
    assert (launched.image, launched.commit) == (Image(tag, tag, OFFLINE_BASE.name), ours.commit)


def test_an_image_of_other_code_is_not_given_the_launchers_commit(image, monkeypatch):
    ours = structs.replace(current_provenance(), commit="new", dirty=False)
    monkeypatch.setattr("pbench.jobs.launch.container.current_provenance", lambda: ours)
    assert provenance_in(image).commit == "new"
    monkeypatch.setattr(image_module, "app_files", dict)
    assert provenance_in(image).commit != "new"


def test_an_image_of_another_version_is_refused_with_the_way_to_run_it(image, monkeypatch):
    ours = structs.replace(current_provenance(), version="99.0.0")
    monkeypatch.setattr("pbench.jobs.launch.container.current_provenance", lambda: ours)
    monkeypatch.setenv("PBENCH_IMAGE", image)
    said = pbench("run", "-m", "simulated", "--container", expect=2).stderr
    assert ("docker run" in said, f"{image} run" in said, all_runs()) == (True, True, [])


def test_docker_build_downloads_the_packages_itself_and_checks_their_hashes(image, tmp_path):
    Path("index/tiny").mkdir(parents=True)
    with zipfile.ZipFile(wheel := Path("index/tiny/tiny-1-py3-none-any.whl"), "w") as archive:
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    shutil.copytree(DOCKERFILE.parent, "docker")

    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()

        def build(digest):
            Path("docker/requirements.txt").write_text(f"tiny==1 --hash=sha256:{digest}")
            address = f"http://127.0.0.1:{index.server_port}"
            return docker_build(".", "--target", "packages", "--network", "host", PIP_INDEX_URL=address)

        right, wrong = build(hashlib.sha256(wheel.read_bytes()).hexdigest()), build("0" * 64)
        index.shutdown()
    assert right.returncode == 0, right.stderr
    assert "DO NOT MATCH THE HASHES" in wrong.stderr
