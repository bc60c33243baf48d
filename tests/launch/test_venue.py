"""Where a run executes, when Docker or the image is not to be had."""

import os
import socket
import subprocess
import sys

import pytest

from pbench.launch import offline_base
from pbench.runner.plan import make_plan
from pbench.runner.prepare import prepare
from pbench.runner.settings import RunSettings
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


def test_no_permission_is_told_apart(tmp_path):
    script = "from pbench.launch.engine import docker_obstacle as why; import os; why()"
    script += "; os.getuid() or os.setuid(65534); print(why())"  # root may open anything
    closed = tmp_path / "closed"
    with socket.socket(socket.AF_UNIX) as ours:
        ours.bind(closed.name)
        closed.chmod(0)
        said = subprocess.check_output(
            [sys.executable, "-c", script], env={"DOCKER_HOST": f"unix://{closed}"}, text=True
        )
    assert "no permission" in said


def test_with_no_base_to_be_had_only_a_preference_gives_way(image, monkeypatch):
    monkeypatch.setattr(offline_base, "NAME", "pbench-base:never-made")
    monkeypatch.setattr("pbench.launch.image.image_files", dict)  # code that no image was built of
    assert "make image-offline" in pbench(*BRIEF, "--container", expect=2).stderr
    assert not all_runs()
    assert "on the host. The image is not built" in pbench(*BRIEF, "--prefer-container").stderr


def test_a_run_that_asks_for_the_container_is_never_prepared_for_the_host():
    with pytest.raises(ValueError, match="choose_environment"):
        prepare(make_plan(RunSettings.parse(model_name="simulated", container=True)))


def test_variables_cannot_pass_the_host_off_as_a_container():
    script = "from pbench.store.provenance import current_provenance as here; print(here().image)"
    claims = {"PBENCH_IMAGE": "pbench:1", "PBENCH_IMAGE_ID": "sha256:1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=claims, text=True) == "None\n"


def test_like_names_what_cannot_be_the_same():
    run = simulate("--sample", 1)
    assert "Not the same" not in pbench("run", "--like", run.path).stderr
    now = run.info.provenance.packages["litellm"]
    run.journal_file.write_text(run.journal_file.read_text().replace(f'"litellm":"{now}"', '"litellm":"1.0.0"'))
    for flags in (["--dry-run"], []):
        said = pbench("run", "--like", run.path, *flags).output
        assert f"{run.info.run_id}: litellm (1.0.0 then, {now} now)." in said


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
