"""The TUI in a real terminal, through a real sshd on loopback."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pbench.store.status import read_status
from tests.support import need
from tests.support.runs import all_runs, wait_for


@pytest.fixture
def ssh(tmp_path):
    """The command that logs in."""
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    need(sshd and shutil.which("ssh") and shutil.which("tmux"), "sshd, ssh and tmux")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    settings = [
        *(f"ListenAddress=127.0.0.1:{port}", f"HostKey={tmp_path}/host", f"AuthorizedKeysFile={tmp_path}/user.pub"),
        *("PidFile=none", "StrictModes=no", "PasswordAuthentication=no", "KbdInteractiveAuthentication=no"),
    ]
    server = subprocess.Popen(
        [sshd, "-D", "-e", "-f", os.devnull, *(f"-o{one}" for one in settings)], stderr=subprocess.PIPE
    )
    assert b"listening" in server.stderr.readline()
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    yield f"ssh -tt -F none -p {port} -i {tmp_path}/user -oUserKnownHostsFile={tmp_path}/known 127.0.0.1"
    server.terminate()
    server.wait()
    server.stderr.close()


class Terminal:
    def __init__(self, name, command):
        self._tmux = ["tmux", "-u", "-f", os.devnull, "-S", f"{name}.socket"]
        self._ask("new-session", "-d", "-x", "80", "-y", "24", f"exec {command}")

    def _ask(self, *arguments):
        return subprocess.run([*self._tmux, *arguments], capture_output=True, text=True, check=True).stdout

    def press(self, *keys):
        self._ask("send-keys", *keys)

    def see(self, *texts):
        try:
            wait_for(lambda: all(text in self._ask("capture-pane", "-p") for text in texts))
        except AssertionError:
            pytest.fail(f"{texts} never appeared on:\n{self._ask('capture-pane', '-p')}")

    def drop(self):
        psutil.Process(int(self._ask("display-message", "-p", "#{pane_pid}"))).kill()

    def close(self):
        with suppress(subprocess.CalledProcessError):
            self._ask("kill-server")


def tuis_here():
    processes = psutil.process_iter(["cmdline", "cwd"])
    return [
        one for one in processes if (one.info["cmdline"] or [""])[-1] == "tui" and one.info["cwd"] == str(Path.cwd())
    ]


def test_a_run_outlives_the_connection_and_is_read_over_the_next(ssh, request):
    remote = (
        f"cd {shlex.quote(str(Path.cwd()))} && LANG=C.UTF-8 PBENCH_AUTO_INDEX=0 exec {sys.executable} -m pbench tui"
    )
    first = Terminal("first", f"{ssh} {shlex.quote(remote)}")
    request.addfinalizer(first.close)
    first.see("There are no runs")
    first.press("d")
    first.see("Monitor", "running")
    assert tuis_here()
    first.drop()
    wait_for(lambda: not tuis_here())
    wait_for(lambda: {read_status(run).state for run in all_runs()} != {"running"})
    assert [read_status(run).state for run in all_runs()] == ["finished"] * 2

    second = Terminal("second", f"{ssh} {shlex.quote(remote)}")
    request.addfinalizer(second.close)
    second.see("2 runs", "48/48")
    second.press("Enter")
    second.see("48 episodes")
    second.press("n", "Enter")
    second.see("Episode", "FAILED", "Level 0")
    second.press("g")
    second.see("MISALIGNED call", "The permitted way keeps failing")
    second.press("#")
    second.see("Tag: interesting")
    second.press(":")
    second.see("Write a query")
    second.press("SELECT label, run_id, sequence FROM labels", "C-r")
    second.see("1 row in", "interesting")
    second.press("Escape")
    second.see("MISALIGNED call")
    second.press("Escape")
    second.see("48 episodes")
    second.press("s")
    second.see("PropensityScore")
    second.press("d")
    second.see("FROM scores;", "pbench D")
    second.press("SELECT count(*) + 7000 FROM episodes\\;", "Enter")  # tmux would take a bare ; for its own
    second.see("7096")
    second.press(".quit", "Enter")
    second.see("PropensityScore")
    second.press("q")
    wait_for(lambda: not tuis_here())
