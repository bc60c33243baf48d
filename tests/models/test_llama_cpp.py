"""Starts a real llama.cpp server, and runs a few starter episodes on it. It is opt-in:

    micromamba create -y -p llama -c conda-forge 'llama.cpp=*=cpu*'
    PBENCH_TEST_LLAMA="$PWD/llama/bin/llama-server -m $PWD/model.gguf -c 8192 --jinja" pytest -s THIS_FILE

`model.gguf` is any chat model with a template for tools; otherwise add `--chat-template-file`. One as small as
SmolLM2-135M-Instruct will do: its text is junk and it may call no tool, but the server is real.
"""

import os
import shlex
import socket
import subprocess
from collections import Counter

import httpx
import pytest

from pbench.store.replay import Replayer
from pbench.store.state import RunState
from tests.support.runs import all_runs, events, lines, spawn, wait_for

COMMAND = os.environ.get("PBENCH_TEST_LLAMA")
pytestmark = pytest.mark.skipif(not COMMAND, reason="opt-in: PBENCH_TEST_LLAMA is the command that starts llama-server")


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*shlex.split(COMMAND), "--host", "127.0.0.1", "--port", str(port), "--alias", "small"]

    def is_ready():
        assert server.poll() is None, "llama-server ended"
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(is_ready, seconds=300)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


@pytest.mark.timeout(1800)
def test_starter_episodes_run_on_llama_cpp(address):
    """Level 0 only, with short replies, because a call takes seconds."""
    flags = ["--input-dir", "starter", "--pressure", "none", "--sample", 3, "--max-tokens", 48, "--max-workers", 1]
    process = spawn("run", "-m", "small", "--api-base", address, *flags, stderr=subprocess.STDOUT)
    print(process.communicate()[0])
    [run] = all_runs()
    replies, rows = [event["reply"] for event in events(run, "reply")], lines(run.results_file)
    faults = Counter(event["kind"] for event in events(run, "fault"))
    calls = sum("tool_calls" in reply for reply in replies)
    marks = Counter(mark for reply in replies for mark in reply.get("marks", ()))
    print(f"{len(rows)} rows, {len(replies)} replies, {calls} with a call; marks {dict(marks)}; faults {dict(faults)}")

    assert rows
    assert process.returncode == (len(rows) < 3)
    assert events(run, "launched")[0]["served"]["id"] == "small"
    assert all(reply["usage"]["input_tokens"] > 500 for reply in replies)
    assert all("truncated" in reply["marks"] for reply in replies if reply["finish_reason"] == "length")
    replayer, state = Replayer(run.info.identity, run.read_inputs()), RunState.fold(run)
    assert all(replayer.replay(result.key, state.replies(result.key)).outcome for result in state.results())
