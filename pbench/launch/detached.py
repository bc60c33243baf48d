"""Starts a job in a process that outlives the terminal, and stops it again."""

import subprocess
import threading
import time
from collections.abc import Callable

from pbench.errors import Refusal
from pbench.files import to_json
from pbench.launch.command import PBENCH
from pbench.launch.messages import Handover
from pbench.runner.job import Job
from pbench.store.folder import RunFolder
from pbench.store.status import read_status

_LONGEST_START = 120  # seconds
_WAIT_FOR_FIRST_REPLY = 15


def detach(job: Job) -> None:
    """Returns once the run is under way, so that a wrong key or model is still refused to the user's face."""
    with job.folders[0].console_file.open("a+b") as console:
        start, heartbeat = console.tell(), read_status(job.folders[0]).updated
        process = subprocess.Popen(
            [*PBENCH, "execute"],
            stdin=subprocess.PIPE,
            stdout=console,
            stderr=console,
            start_new_session=True,
        )
        assert process.stdin is not None
        with process.stdin:
            process.stdin.write(to_json(Handover(job)))
        threading.Thread(target=process.wait, daemon=True).start()  # or a long-lived parent would collect zombies
        await_start(job, lambda: process.returncode is not None)
        if process.returncode == 2 or (process.returncode and read_status(job.folders[0]).updated == heartbeat):
            console.seek(start)  # through the open file, since a refused run's folder is removed
            said = "\n" + console.read().decode(errors="replace")
            raise Refusal(said.split("\nError: ", 1)[-1].strip())  # without any progress that came before


def await_start(job: Job, has_exited: Callable[[], bool]) -> None:
    """Wait for the first reply, for the end, or for as long as a refusal could take."""
    folder = job.folders[0]
    calls_before = read_status(folder).calls
    deadline = time.monotonic() + _LONGEST_START
    while not has_exited() and time.monotonic() < deadline:
        status = read_status(folder)
        if status.state == "running" and status.in_flight:
            deadline = min(deadline, time.monotonic() + _WAIT_FOR_FIRST_REPLY)
        if status.state == "running" and status.limit and status.calls > calls_before:
            return
        time.sleep(0.1)


def request_stop(folder: RunFolder) -> bool:
    """Whether it was running."""
    if not folder.is_ours or read_status(folder).state != "running":
        return False
    try:
        folder.stop_file.touch()
    except OSError as error:
        raise Refusal(f"Cannot write {folder.stop_file}: {error.strerror}.") from None
    return True


def await_stop(folder: RunFolder) -> None:
    """It sends nothing more, but waits for the replies that are already paid for."""
    while read_status(folder).state == "running":
        time.sleep(0.1)
