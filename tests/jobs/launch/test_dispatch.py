"""Tests where a run executes when Docker or the image is not to be had."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pbench.jobs.launch import image as image_module
from tests.support import ROOT, pbench
from tests.support.runs import all_runs, simulate

BRIEF = ["run", "-m", "simulated", "--sample", 1]


@pytest.fixture
def no_docker(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")


def test_without_docker_the_container_is_refused_and_nothing_is_written(no_docker):
    assert "Docker does not answer" in pbench(*BRIEF, "--container", expect=2).stderr
    assert not all_runs()


def test_without_docker_a_preference_gives_way_and_says_so(no_docker):
    assert "on the host. Docker does not answer" in pbench(*BRIEF, "--prefer-container").stderr
    assert all_runs()[0].info.provenance.image is None


def without_a_base(monkeypatch):
    monkeypatch.setattr(image_module, "OFFLINE_BASE", image_module.Base("never-made", "never-made", "3.11"))


def without_packages(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(image_module.Wheels, "requirements", lambda wheels: [f"absent==1 --hash=sha256:{'0' * 64}"])


def without_room(monkeypatch):
    def download(wheels, client):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    without_packages(monkeypatch)
    monkeypatch.setattr(image_module.Wheels, "download", download)


def with_a_failing_step(monkeypatch):
    Path("Dockerfile").write_text("ARG BASE=python:3.12-unused\nFROM ${BASE}\nRUN echo $((6 * 7)) errors && false")
    monkeypatch.setattr(image_module, "DOCKERFILE", Path("Dockerfile"))


@pytest.mark.parametrize(
    ("break_build", "cause"),
    [
        (without_a_base, "make image-offline"),
        (without_packages, "Could not download the image's packages"),
        (without_room, "No space left on device"),
        (with_a_failing_step, "42 errors"),
    ],
)
def test_a_failed_build_refuses_the_container_and_a_preference_gives_way(image, monkeypatch, break_build, cause):
    monkeypatch.setattr(image_module, "app_files", dict)  # code that no image was built of
    break_build(monkeypatch)
    assert cause in pbench(*BRIEF, "--container", expect=2).stderr
    assert not all_runs()
    assert cause in " ".join(pbench(*BRIEF, "--prefer-container").stderr.split()).partition("on the host.")[2]
    assert all_runs()[0].info.provenance.image is None


def test_variables_cannot_pass_the_host_off_as_a_container():
    script = "from pbench.store.provenance import current_provenance as here; print(here().image)"
    claims = {"PBENCH_IMAGE": "pbench:1", "PBENCH_IMAGE_ID": "sha256:1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=claims, text=True) == "None\n"


def test_like_names_what_cannot_be_the_same():
    run = simulate("--sample", 1)
    assert "software has changed" not in pbench("run", "--like", run.path).stderr
    now = run.info.provenance.packages["litellm"]
    run.journal_file.write_text(run.journal_file.read_text().replace(f'"litellm":"{now}"', '"litellm":"1.0.0"'))
    for flags in (["--dry-run"], []):
        said = pbench("run", "--like", run.path, "--no-contd", *flags).output
        assert f"{run.info.run_id}' last ran: litellm (1.0.0 then, {now} now)." in said


@pytest.mark.parametrize(
    ("variables", "settings"),
    [
        ([], ""),
        (["MODEL=o3"], "PBENCH_PREFER_CONTAINER=1"),
        (["ARGS=--resume 1a"], "PBENCH_PREFER_CONTAINER=1"),
        (["MODEL=o3", "CONTAINER=0"], "PBENCH_CONTAINER=0 PBENCH_PREFER_CONTAINER=0"),
        (["CONTAINER=1"], "PBENCH_CONTAINER=1 PBENCH_PREFER_CONTAINER=0"),
    ],
)
def test_make_says_where(variables, settings):
    command = ["make", "--dry-run", "--silent", "run", *variables]
    said = subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    assert said.splitlines()[-1].partition(".venv")[0].strip() == settings
