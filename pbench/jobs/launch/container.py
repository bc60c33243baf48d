"""Executes a job in the container. This is the launcher's half, and `worker` is the container's."""

import ipaddress
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import structs

from pbench.config import expanded
from pbench.errors import Refusal
from pbench.files import MAX_TEXT_BYTES, read_bytes
from pbench.jobs.execute import OnProgress, remove_new
from pbench.jobs.launch.engine import AttachedContainer, EngineKind, engine, image_id, isolation_options, run_attached
from pbench.jobs.launch.image import image_name
from pbench.jobs.shutdown import Shutdown
from pbench.jobs.spec import VERSION, Described, Ending, JobSpec, Refused, Start
from pbench.models.credentials import FILE_VARIABLES, credential_variables
from pbench.models.model import Halt
from pbench.models.target import Target, endpoint
from pbench.settings import target_of
from pbench.store.folder import already_running, is_locked, run_lock
from pbench.store.provenance import current_provenance
from pbench.store.records import Provenance
from pbench.store.status import saved_status

RUN_LABEL = "pbench.run"

# The clouds' libraries look here when the variable is not set.
_USUAL_FILES = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json",
}
_PROXIES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY")


def execute_in_container(job: JobSpec, on_progress: OnProgress, shutdown: Shutdown) -> Ending:
    """Does what `execute` does, in the image that the job was prepared for."""
    image = job.container.image if job.container else None
    assert image is not None
    for folder in filter(is_locked, job.folders):
        raise already_running(folder)
    with engine() as client, shutdown.on_signals(), ExitStack() as locks:
        kind = EngineKind.of(client)
        start = start_message(job, kind.gateway)
        with run_attached(client, image.id or image.name, ["execute", "--report"], job_options(job, kind)) as container:
            container.send(start)
            early, shutdown.pass_on = shutdown.signal, container.send
            if early:  # it came while the container was starting
                container.send(early)
            last = None
            for report in container.reports():
                if isinstance(report, list):
                    if kind.gateway and last is None:
                        _hold_locks(job, locks)
                    on_progress(report)
                last = report
    if isinstance(last, Refused):
        for task in (task for task in job.tasks if not Path(task.folder, "journal.jsonl").exists()):
            remove_new(task)  # the container emptied the folder, but cannot remove a mount
        raise Refusal(last.message)
    return last if isinstance(last, Ending) else _unreported_ending(job, container, shutdown.signal)


def _hold_locks(job: JobSpec, locks: ExitStack) -> None:
    """Takes the runs' locks, since a lock in a virtual machine may not show outside, and the run would seem dead."""
    for folder in job.folders:
        if not is_locked(folder):
            locks.enter_context(run_lock(folder))


def _unreported_ending(job: JobSpec, container: AttachedContainer, signal: int | None) -> Ending:
    """Returns the ending of a container that exited without a last report, which is never a success."""
    code = container.exit_code
    if signal:
        halt = Halt("stopped", "Interrupted.")
    else:
        how = "was lost, since Docker stopped answering" if code is None else f"ended with exit code {code}"
        halt = Halt("bug", f"The container {how} before the run was over.\n{container.output_tail}".strip())
        signal = code - 128 if code and 128 < code < 160 else None
    statuses = tuple(
        structs.replace(saved_status(folder), state="stopped" if signal else "halted", message=str(halt))
        for folder in job.folders
    )
    return Ending(statuses, True, halt.reason, signal)


def provenance_in(image: str) -> Provenance:
    """Returns what a run in that image will record. Refuses an image that cannot execute this code's runs."""
    with engine() as client:
        if not (found := image_id(client, image)):
            raise Refusal(
                f"The image {image} is not on this machine. "
                "Get it with `docker pull` or `docker load`, or unset PBENCH_IMAGE to build one."
            )
        options = isolation_options(EngineKind.of(client))
        try:
            with run_attached(client, found, ["execute", "--describe"], options) as container:
                answer = next((report for report in container.reports() if isinstance(report, Described)), None)
        except OSError as error:
            raise Refusal(f"The image {image} does not start: {getattr(error, 'explanation', error)}") from None
    if not answer or not (built := answer.provenance.image):
        raise Refusal(
            f"{image} is not an image of pbench. Build one with `make image`.\n{container.output_tail}".strip()
        )
    ours = current_provenance()
    if (answer.version, answer.provenance.version) != (VERSION, ours.version):
        raise Refusal(
            f"{image} holds pbench {answer.provenance.version}, and this is {ours.version}. Unset PBENCH_IMAGE, or run "
            f'it directly:\n  docker run --rm -it --init --user "$(id -u):$(id -g)" --network host -v "$PWD:/work" '
            f"{image} run ..."
        )
    theirs = structs.replace(answer.provenance, image=structs.replace(built, name=image, id=found))
    same_code = ours.commit and built.name == image_name(built.base or "")  # whatever the image was tagged as
    return structs.replace(theirs, commit=ours.commit, dirty=ours.dirty) if same_code else theirs


def job_options(job: JobSpec, kind: EngineKind) -> dict[str, Any]:
    """Returns the container's options. Folders keep their paths, so that messages read the same on both sides."""
    from docker.types import Mount

    assert job.container is not None
    image, commit = job.container.image, job.container.described_commit
    assert image is not None
    runs = [folder.run for folder in job.folders]
    writable = [*(run.path for run in runs), *(Path(task.log_folder) for task in job.tasks if task.log_folder)]
    inputs = [path for run in runs for path in (run.info_file, run.inputs_file) if path.exists()]
    mounts = [Mount(str(path), str(path), "bind", path in inputs) for path in dict.fromkeys(writable + inputs)]
    network = "none" if all(task.identity.simulated for task in job.tasks) else "bridge" if kind.gateway else "host"
    return isolation_options(kind) | {
        "mounts": mounts,
        "network_mode": network,
        "working_dir": str(Path.cwd()),
        "environment": {"PBENCH_IMAGE": image.name, "PBENCH_IMAGE_ID": image.id or "", "PBENCH_IMAGE_COMMIT": commit},
        "labels": {RUN_LABEL: job.tasks[0].run_id},
    }


def start_message(job: JobSpec, gateway: str | None) -> Start:
    """Returns the job with its credentials. `gateway` is this machine's name, for a container with its own loopback."""
    real = [task for task in job.tasks if not task.identity.simulated]
    asked = [(target_of(task.identity, task.api_base, task.terms), task.terms.headers) for task in real]
    variables = dict.fromkeys(name for target, headers in asked for name in credential_variables(target, headers))
    contents = {name: _credential_file(name) for name in variables if name in FILE_VARIABLES}
    files = {name: content for name, content in contents.items() if content is not None}
    environment = {name: os.environ[name] for name in variables if name in os.environ and name not in files}
    addresses = {address for target, _ in asked for address in _loopback_addresses(target)}
    umask = os.umask(0o077)  # it can be read only by setting it
    os.umask(umask)
    return Start(job, environment, files, umask, [(*address, gateway) for address in addresses if gateway])


def _credential_file(variable: str) -> bytes | None:
    """Returns the file that the variable names, or else the usual one. A variable may hold the credentials instead."""
    named = os.environ.get(variable)
    place = named or _USUAL_FILES.get(variable)
    if not place or not os.access(path := expanded(place), os.F_OK if named else os.R_OK):
        return None
    try:
        return read_bytes(path, MAX_TEXT_BYTES)
    except OSError as error:
        raise Refusal(f"{path} cannot be handed to the container: {error.strerror}. Name one readable file.") from None


def _loopback_addresses(target: Target) -> Iterator[tuple[str, int]]:
    proxies = [value for name, value in os.environ.items() if name.upper() in _PROXIES]
    usual = "http://localhost:11434" if target.provider.startswith("ollama") else ""
    for address in (endpoint(target) or usual, *proxies):
        with suppress(ValueError):  # a name, and so not a loopback address
            parts = urlsplit(address if "://" in address else f"http://{address}")
            host = "127.0.0.1" if parts.hostname in ("localhost", "0.0.0.0") else parts.hostname or ""
            if ipaddress.ip_address(host).is_loopback:
                yield host, parts.port or (443 if parts.scheme == "https" else 80)
