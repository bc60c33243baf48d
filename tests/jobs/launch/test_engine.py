"""Tests what is made of the engines that people have."""

import socket
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import docker
import pytest

from pbench.files import to_json
from pbench.jobs.launch.engine import AttachedContainer, architecture, engine_problem
from pbench.jobs.spec import Refused


@pytest.mark.parametrize(
    ("named", "expected"), [("x86_64", "x86_64"), ("amd64", "x86_64"), ("aarch64", "aarch64"), ("arm64", "aarch64")]
)
def test_dockers_and_podmans_names_of_an_architecture_mean_the_same(named, expected):
    assert architecture(SimpleNamespace(info=lambda: {"Architecture": named})) == expected


def test_a_user_with_only_podman_is_told_how_to_use_it(monkeypatch, tmp_path):
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.setattr(docker, "from_env", lambda timeout: docker.DockerClient(f"unix://{tmp_path}/absent"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert engine_problem() == "Docker is not installed."
    Path("podman").touch(0o755)
    assert "podman.socket" in engine_problem()


@pytest.mark.parametrize("named_by", ["DOCKER_HOST", "DOCKER_CONTEXT", "currentContext"])
@pytest.mark.parametrize(
    ("address", "is_remote"),
    [
        ("ssh://me@engine.invalid", True),
        ("tcp://engine.invalid:2376", True),
        ("tcp://127.0.0.1.invalid:2375", True),
        ("tcp://localhost:2375", False),
        ("unix:///absent.sock", False),
    ],
)
def test_an_engine_elsewhere_is_refused_before_any_connection(monkeypatch, tmp_path, named_by, address, is_remote):
    connections = []

    def connect(timeout):
        connections.append(address)
        raise docker.errors.DockerException("not tried")

    monkeypatch.setattr(docker, "from_env", connect)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    for variable in ("DOCKER_HOST", "DOCKER_CONTEXT"):
        monkeypatch.delenv(variable, raising=False)
    (tmp_path / "config.json").write_text('{"currentContext": "lab"}' if named_by == "currentContext" else "{}")
    docker.ContextAPI.create_context("lab", host=address)
    if named_by != "currentContext":
        monkeypatch.setenv(named_by, address if named_by == "DOCKER_HOST" else "lab")

    blamed = "DOCKER_HOST" if named_by == "DOCKER_HOST" else "The Docker context 'lab'"
    assert engine_problem().startswith(f"{blamed} names another machine") == is_remote
    assert connections == ([] if is_remote else [address])


def test_no_permission_is_told_apart(tmp_path):
    script = "from pbench.jobs.launch.engine import engine_problem as why; import os; why()"
    script += "; os.getuid() or os.setuid(65534); print(why())"  # root may open anything
    closed = tmp_path / "closed"
    with socket.socket(socket.AF_UNIX) as ours:
        ours.bind(closed.name)
        closed.chmod(0)
        said = subprocess.check_output(
            [sys.executable, "-c", script], env={"DOCKER_HOST": f"unix://{closed}"}, text=True
        )
    assert "no permission" in said


def test_a_container_is_not_held_up_while_nobody_takes_its_reports():
    ours, theirs = socket.socketpair()
    line = to_json(Refused("x" * 1000)) + b"\n"
    with ours, theirs:
        container = AttachedContainer(ours)
        theirs.settimeout(60)
        theirs.sendall((struct.pack(">BxxxL", 1, len(line)) + line) * 5000)  # far more than a socket holds
        theirs.shutdown(socket.SHUT_WR)
        assert list(container.reports()) == [Refused("x" * 1000)] * 5000
