"""A job is a plan that was started: in this process, in the background or in the container."""

import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec import structs

from pbench.config import shown
from pbench.errors import Refusal
from pbench.files import from_json, to_json
from pbench.jobs.budget import Limit
from pbench.jobs.execute import OnProgress, execute
from pbench.jobs.launch.container import execute_in_container
from pbench.jobs.shutdown import Shutdown
from pbench.jobs.spec import Ending, JobSpec
from pbench.jobs.task import Task, open_tasks
from pbench.models.model import Model
from pbench.runs.studies import record_path
from pbench.runs.workspace import Workspace
from pbench.store.folder import TaskFolder
from pbench.store.status import Status, saved_status
from pbench.text import last_lines

PBENCH = (sys.executable, "-P", "-m", "pbench")  # -P, or a folder called pbench in the working directory would win

_POLL_SECONDS = 0.1
_START_SECONDS = 120
_FIRST_REPLY_SECONDS = 15


class Job:
    def __init__(self, spec: JobSpec, tasks: Sequence[Task] | None = None, model: Model | None = None) -> None:
        """`tasks` are the plan's own, if this process made it. `model` is for the provider `custom`."""
        self.spec, self._tasks, self._model = spec, tasks, model
        self.shutdown = Shutdown()
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_detached(self) -> bool:
        return self._process is not None

    def progress(self) -> list[Status]:
        """Returns how each task stood at its last heartbeat."""
        return list(map(saved_status, self.spec.folders))

    def wait(self, on_progress: OnProgress = lambda statuses: None) -> Ending:
        """Executes the job or, if it is detached, only waits for its end."""
        if self._process:
            self._process.wait()
            return Ending(tuple(self.progress()))
        with ExitStack() as locks:
            self.spec = structs.replace(self.spec, limits=tuple(self._held(one, locks) for one in self.spec.limits))
            if self.spec.container:
                return execute_in_container(self.spec, on_progress, self.shutdown)
            tasks = open_tasks(self.spec.tasks) if self._tasks is None else self._tasks
            return execute(self.spec, tasks, on_progress, self.shutdown, self._model)

    def detach(self) -> None:
        """Hands the job to a process that outlives this one and the terminal, and returns once it is under way."""
        if _container_ends_with_this_process():
            raise Refusal("This container ends with this command, and so would the run. Use Docker's --detach instead.")
        first = self.spec.folders[0]
        with first.console_file.open("a+b") as console:
            start, before = console.tell(), self.progress()
            self._process = process = subprocess.Popen(
                [*PBENCH, "execute"], stdin=subprocess.PIPE, stdout=console, stderr=console, start_new_session=True
            )
            assert process.stdin is not None
            with process.stdin:
                process.stdin.write(to_json(self.spec))
            threading.Thread(target=process.wait, daemon=True).start()  # or a long-lived parent would collect zombies
            self._await_start(process, before)
            if process.returncode == 2 or (process.returncode and saved_status(first).updated == before[0].updated):
                console.seek(start)  # through the open file, since a refused task's folder is removed
                raise Refusal(why_it_failed(console.read().decode(errors="replace"), process.returncode))

    def _await_start(self, process: "subprocess.Popen[bytes]", before: Sequence[Status]) -> None:
        """Waits for each model's first reply or refusal, so that the user still sees a wrong key or model refused."""
        models = [(task.identity.provider, task.identity.model) for task in self.spec.tasks]
        silent, deadline = set(models), time.monotonic() + _START_SECONDS
        has_others = len(silent) > 1
        while silent and process.returncode is None and time.monotonic() < deadline:
            for model, earlier, status in zip(models, before, self.progress(), strict=True):
                if status.state == "running" and status.limit:
                    deadline = min(deadline, time.monotonic() + _FIRST_REPLY_SECONDS)
                    if status.calls > earlier.calls or (has_others and status.message):
                        silent.discard(model)
            time.sleep(_POLL_SECONDS)

    def _held(self, limit: Limit, locks: ExitStack) -> Limit:
        """Lets one process at a time spend a study's budget, and counts what others spent since the plan was made."""
        if not limit.study or limit.max_cost is None or not self.spec.tasks:
            return limit
        workspace = Workspace(Path(self.spec.output_dir))
        study = next(one for one in workspace.studies() if one.key == limit.study)
        try:
            locks.enter_context(FileLock(record_path(workspace.output_dir, study).with_suffix(".lock"), timeout=0.5))
        except Timeout:
            raise Refusal(
                f"Another process is already spending the budget of the study '{study.title}'. "
                "Wait for it, or end it with `pbench stop`."
            ) from None
        others = workspace.spent_by(study, {str(entry.run_id) for entry in self.spec.tasks})
        return Limit.tightest([limit, Limit(limit.max_cost, study=study.key).adding(others)])


def await_stop(folders: Sequence[TaskFolder]) -> None:
    """Waits for tasks that were asked to stop, which first collect the replies that are already paid for."""
    while any(saved_status(folder).state == "running" for folder in folders):
        time.sleep(_POLL_SECONDS)


def last_command(folder: TaskFolder) -> tuple[str, ...]:
    """Returns the `command` of the job that last launched the task."""
    return from_json(folder.command_file.read_bytes(), tuple[str, ...]) if folder.command_file.exists() else ()


def how_to_resume(command: Sequence[str]) -> str:
    """Returns the sentence that says how to continue a job that had this `command`."""
    words = [shown(Path(word)) if word.startswith("/") else word for word in command]
    return f"To resume: {shlex.join(['pbench', *words])}" if words else "The same command continues it."


def why_it_failed(printed: str, code: int) -> str:
    """Returns a command's refusal, without any progress that came before, or else the last that it printed."""
    return f"\n{printed}".partition("\nError: ")[2].strip() or last_lines(printed) or f"pbench ended with code {code}."


def _container_ends_with_this_process() -> bool:
    with suppress(OSError):  # --init puts a small program of its own first
        if os.getppid() == 1 and Path("/proc/1/comm").read_text().strip() in ("docker-init", "podman-init"):
            return True
    return os.getpid() == 1
