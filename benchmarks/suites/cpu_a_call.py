"""All that pbench does for a call, beside a loop that only sends the same requests through litellm."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.loopback import Provider, serving
from benchmarks.measure import Figure, Workspace
from benchmarks.traffic import Client, bare_litellm, pbench_run

_WORKERS = 16
_ROUND = _WORKERS * 26  # the calls of one episode for each worker, so that their rows and logs count
_WARM_UP = _ROUND + 100
_CALLS = 4 * _ROUND


def figures(workspace: Workspace) -> Iterator[Figure]:
    flag = f"--max-workers={_WORKERS}"
    with serving(Provider(bodies=deque())) as recorder, pbench_run(workspace, recorder, flag) as client:
        client.watch_until(lambda: len(recorder.taken) >= _WARM_UP + _CALLS)
    # At the same time, because a shared machine's speed drifts by more than the difference.
    with (
        serving(Provider()) as first,
        serving(Provider()) as second,
        pbench_run(workspace, first, flag) as harness,
        bare_litellm(workspace, second, list(recorder.bodies) * 3, _WORKERS) as script,
        ThreadPoolExecutor() as pool,
    ):
        ours, bare = pool.map(_milliseconds_a_call, (harness, script), (first, second))
    yield Figure(
        "CPU a call",
        f"{ours:.2f} ms, {ours / bare:.2f} times the baseline",
        "at most 1.15 times",
        ours <= 1.15 * bare,
        f"bare litellm takes {bare:.2f} ms",
    )


def _milliseconds_a_call(client: Client, provider: Provider) -> float:
    client.watch_until(lambda: len(provider.taken) >= _WARM_UP)
    cpu, calls = client.cpu_seconds, len(provider.taken)
    client.watch_until(lambda: len(provider.taken) >= _WARM_UP + _CALLS)
    return 1000 * (client.cpu_seconds - cpu) / (len(provider.taken) - calls)
