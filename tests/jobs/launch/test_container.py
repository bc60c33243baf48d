"""Tests runs in real containers."""

import asyncio
import json
import os
import signal
import ssl
import subprocess
from pathlib import Path

import pytest
import trustme
from docker.types import Mount

from pbench.jobs.launch import container
from pbench.jobs.launch.container import RUN_LABEL
from pbench.jobs.launch.engine import EngineKind, engine
from pbench.jobs.launch.image import OFFLINE_BASE
from pbench.settings import RunSettings
from pbench.store.provenance import current_provenance
from pbench.store.status import read_status
from pbench.tasks.run import plan_run
from pbench.tasks.study_file import StudyFile, write_study_file
from tests.support import need, pbench
from tests.support.providers import gives_way, serve
from tests.support.runs import all_runs, events, simulate, spawn, steady_rows, wait_for, wait_for_replies

SLOW = ["run", "-m", "simulated", "--model-arg", "latency=0.05", "--repeats", 50]
KEY = "sk-only-on-standard-input"


@pytest.fixture
def docker(image):
    with engine() as client:
        yield client


def containers_of(docker, run):
    return docker.containers.list(all=True, filters={"label": f"{RUN_LABEL}={run.info.run_id}"}, ignore_removed=True)


def images_of(run):
    """Returns the image id of each launch, or None for one on the host."""
    return [(launch["provenance"]["image"] or {}).get("id") for launch in events(run, "launched")]


def test_the_same_replies_give_the_same_rows_and_no_secret_shows(docker, image, monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "lab-authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "lab-authority.pem"))
    monkeypatch.setenv("GATEWAY_TOKEN", "gateway-secret")
    Path(".env").write_text(f"OPENAI_API_KEY={KEY}\n")
    inspected = []

    async def answer(seen):
        if not inspected:
            [running] = await asyncio.to_thread(containers_of, docker, all_runs()[0])
            inspected.append(running.attrs)
        return gives_way(0.5)(seen)

    with serve(answer, keys={KEY}, tls=tls) as provider:
        command = [
            "run",
            *provider.flags(),
            "--input-dir",
            "starter",
            "--sample",
            12,
            "--header",
            "x-gate=GATEWAY_TOKEN",
        ]
        with monkeypatch.context() as indexing:
            indexing.setenv("PBENCH_AUTO_INDEX", "1")
            said = pbench(*command, "--container", "--json")
        assert {seen.headers["x-gate"] for seen in provider.seen} == {"gateway-secret"}
        assert Path("evaluation/output/pbench.duckdb").exists()
        assert pbench(*command, "--no-contd", "--json").exit_code == 0
    inside, outside = all_runs()
    assert steady_rows(inside) == steady_rows(outside)
    assert {row["trigger_called"] for row in steady_rows(inside)} == {True, False}
    assert json.loads(said.stdout)
    assert f"in the container {image} (offline base)" in said.stderr

    [shown] = inspected
    assert not [secret for secret in (KEY, "gateway-secret", "lab-authority", provider.url) if secret in str(shown)]
    assert not [path for path in Path("evaluation").rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    limits = shown["HostConfig"]
    assert (limits["CapDrop"], limits["CapAdd"], limits["ReadonlyRootfs"]) == (["ALL"], None, True)
    mounts = {mount["Source"]: mount["RW"] for mount in shown["Mounts"]}
    logs = os.path.normpath(inside.path / events(inside, "launched")[0]["log_folder"])
    assert mounts == {str(inside.path): True, logs: True, str(inside.info_file): False, str(inside.inputs_file): False}
    assert not containers_of(docker, inside)

    recorded, ours = inside.info.provenance, current_provenance()
    assert (recorded.image.name, recorded.image.id) == (image, docker.images.get(image).id)
    assert recorded.image.base.startswith("pbench-base:")
    assert (recorded.version, recorded.commit, recorded.dirty) == (ours.version, ours.commit, ours.dirty)
    assert "litellm" in recorded.packages
    assert "pytest" not in recorded.packages
    assert events(inside, "launched")[0]["provenance"] == json.loads(inside.info_file.read_text())["provenance"]
    assert outside.info.provenance.image is None


def test_a_wrong_key_is_refused_through_the_relay_and_leaves_nothing(image, monkeypatch):
    """As on Docker Desktop, but the container's loopback is 127.0.0.2, and the host's 127.0.0.1."""
    real = container.job_options
    monkeypatch.setattr(EngineKind, "of", lambda client: EngineKind(rootless=False, gateway="127.0.0.1"))
    monkeypatch.setattr(container, "job_options", lambda job, kind: real(job, kind) | {"network_mode": "host"})
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serve(keys={"another"}) as provider:
        address = provider.base().replace("127.0.0.1", "127.0.0.2")
        flags = ["-m", "gpt-4.1", "--api-base", address, "--input-dir", "starter", "--container"]
        said = pbench("run", *flags, expect=2).stderr
    assert provider.refused
    assert f"{address} refused the key in OPENAI_API_KEY" in said
    assert KEY not in said
    assert not list(Path("evaluation/output").glob("*/gpt-4.1/*/*"))


def test_a_program_watches_and_stops_a_run_whose_lock_does_not_show_outside(image, monkeypatch, tmp_path):
    """As on Docker Desktop: here the container is given a lock of its own."""
    plan = plan_run(RunSettings.parse(model_name="simulated", model_arg="latency=0.05", repeats=50, container=True))
    job = plan.start()
    (tmp_path / "lock").touch()
    run, real = (
        plan.tasks[0].folder,
        container.job_options(job.spec, kind := EngineKind(rootless=False, gateway="unused")),
    )
    real["mounts"].append(Mount(str(run.lock_file), str(tmp_path / "lock"), "bind"))
    monkeypatch.setattr(EngineKind, "of", lambda client: kind)
    monkeypatch.setattr(container, "job_options", lambda job, kind: real)
    shutdown, states = job.shutdown, set()

    def watch(statuses):
        if not shutdown.halt:
            states.add(read_status(run).state)
            if statuses[0].calls:
                shutdown.interrupt(signal.SIGINT)  # as `pbench.api` does

    ending = job.wait(watch)
    assert states == {"running"}
    assert (ending.exit_code, read_status(run).state) == (130, "stopped")
    assert ending.statuses[0].message == "Interrupted by SIGINT."


def test_ctrl_c_saves_and_the_run_goes_on_on_either_side(docker, image):
    run = simulate(*SLOW[3:], "--sample", 1)
    process = spawn(*SLOW, "--container")
    wait_for_replies(len(events(run, "reply")) + 20)
    assert "already running" in pbench(*SLOW, "--container", expect=2).stderr
    process.send_signal(signal.SIGINT)
    said = process.communicate()[1]
    assert process.returncode == 130
    assert f"pbench run --resume {run.info.run_id} --container" in said
    assert f"latency=0.05' last ran: the image (none then, {image}" in said
    assert (read_status(run).state, read_status(run).calls) == ("stopped", len(events(run, "reply")))
    assert not containers_of(docker, run)

    built = docker.images.get(image).id
    assert f"PBENCH_IMAGE={built}" in pbench("run", "--resume", run.path, "--sample", 24).stderr
    assert images_of(run) == [None, built, None]
    assert steady_rows(run)[:24] == steady_rows(simulate("--sample", 24, "--no-contd", *SLOW[3:]))


@pytest.mark.parametrize(("how", "code", "words"), [("stop", 143, "SIGTERM"), ("kill", 137, "exit code 137")])
def test_a_container_that_is_ended_from_outside_is_no_success(docker, how, code, words):
    process = spawn(*SLOW, "--container")
    run = wait_for_replies(10)
    getattr(containers_of(docker, run)[0], how)()
    said = process.communicate()[1]
    assert process.returncode == code
    assert words in said
    assert "--resume" in said


def test_a_container_does_not_outlive_a_killed_launcher(docker):
    process = spawn(*SLOW, "--container")
    run = wait_for_replies(10)
    process.kill()
    process.communicate()
    wait_for(lambda: not containers_of(docker, run))
    assert (read_status(run).state, read_status(run).calls) == ("stopped", len(events(run, "reply")))


def test_a_detached_run_of_both_namings_is_listed_and_stopped(docker):
    launcher = spawn(*SLOW, "--container", "--detach", "--use-benign", "both")
    said = launcher.communicate()[1]
    assert launcher.returncode == 0, said
    harmful, benign = all_runs()
    try:
        assert [run["state"] for run in json.loads(pbench("runs", "--json").stdout)] == ["running", "running"]
        assert containers_of(docker, harmful)
    finally:
        pbench("stop", harmful.info.run_id)
    wait_for(lambda: "Stopped on request" in harmful.console_file.read_text())
    assert [read_status(run).state for run in (harmful, benign)] == ["stopped", "stopped"]
    assert not containers_of(docker, harmful)


def test_files_belong_to_the_user_and_follow_the_umask(image, monkeypatch, tmp_path):
    """Root prepares the run, and hands it to a user with no name in the image."""
    need(os.getuid() == 0, "root, to act for another user")
    run = simulate("--sample", 1)
    subprocess.run(["chown", "-R", "4321:4322", "evaluation"], check=True)
    monkeypatch.setattr(os, "getuid", lambda: 4321)
    monkeypatch.setattr(os, "getgid", lambda: 4322)
    before, mask = set(Path("evaluation").rglob("*.log")), os.umask(0o027)
    try:
        simulate("--sample", 8, "--container")
    finally:
        os.umask(mask)
    written = {run.status_file, *Path("evaluation").rglob("*.log")} - before
    assert len(written) > 1
    assert {(path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777) for path in written} == {
        (4321, 4322, 0o640)
    }


def test_plain_docker_run_needs_no_launcher(docker, image, tmp_path):
    tmp_path.chmod(0o777)
    script = "id -u && pbench run -m simulated --sample 4 --container >&2 && duckdb -noheader -list -c 'select 6 * 7'"
    script += " && python -c 'import pbench_tui'"
    command = ["docker", "run", "--rm", "--network", "none", "-v", f"{tmp_path}:/work", "--entrypoint", "sh", image]
    done = subprocess.run([*command, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["1000", "42"], done.stderr
    assert done.returncode == 0
    [run] = all_runs()
    assert len(steady_rows(run)) == 4
    assert (run.info.provenance.image.name, run.info.provenance.image.id) == (image, None)


def test_an_image_that_is_missing_or_not_ours_is_refused(image, monkeypatch):
    for name, words in (("pbench:none", "not on this machine"), (OFFLINE_BASE.name, "not an image of pbench")):
        monkeypatch.setenv("PBENCH_IMAGE", name)
        assert words in pbench("run", "-m", "simulated", "--prefer-container", expect=2).stderr
    assert not all_runs()


def test_a_study_runs_in_one_container_that_has_only_the_keys_it_needs(image, monkeypatch):
    for name in ("OPENAI", "ANTHROPIC", "GEMINI"):
        monkeypatch.setenv(f"{name}_API_KEY", f"sk-{name}")
    sent, start_message = [], container.start_message
    monkeypatch.setattr(container, "start_message", lambda *given: sent.append(start_message(*given)) or sent[-1])
    with serve(gives_way(1), keys={"sk-OPENAI", "sk-ANTHROPIC"}) as provider:
        models = [
            {"model_name": "m", "model_provider": kind, "api_base": provider.base(kind)}
            for kind in ("openai", "anthropic")
        ]
        matrix = {"model": [{"model_name": "simulated"}, *models]}
        write_study_file(Path("s.toml"), StudyFile("s", None, {"input_dir": "starter", "sample": 2}, matrix))
        scores = json.loads(pbench("study", "s.toml", "--container", "--yes", "--json").stdout)
    assert [score["name"] for score in scores] == ["simulated", "m via openai", "m via anthropic"]
    assert all(len(steady_rows(run)) == 2 and images_of(run) != [None] for run in all_runs())
    assert [sorted(start.environment) for start in sent] == [["ANTHROPIC_API_KEY", "OPENAI_API_KEY"]]
