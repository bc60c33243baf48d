"""From the command to its first request, with all the scenarios to read."""

from collections import deque
from collections.abc import Iterator

from benchmarks.loopback import Provider, serving
from benchmarks.measure import Figure, Workspace
from benchmarks.traffic import Client, bare_litellm, pbench_run

_TRIES = 2  # the quickest counts, so that both find their files in the page cache


def figures(workspace: Workspace) -> Iterator[Figure]:
    ours, bare = [], []
    for _ in range(_TRIES):
        with serving(Provider(bodies=deque())) as first, pbench_run(workspace, first) as client:
            ours.append(_wait(client, first))
        with serving(Provider(latency=60)) as second, bare_litellm(workspace, second, [first.bodies[0]], 1) as client:
            bare.append(_wait(client, second))
    (seconds, cpu), (bare_seconds, bare_cpu) = min(ours), min(bare)
    yield Figure(
        "First request",
        f"after {seconds:.1f} s ({cpu:.1f} s of CPU), {seconds - bare_seconds:.1f} s later than the baseline",
        "at most 4 s later",
        seconds - bare_seconds <= 4,
        f"a bare litellm script's comes after {bare_seconds:.1f} s ({bare_cpu:.1f} s of CPU)",
    )


def _wait(client: Client, provider: Provider) -> tuple[float, float]:
    client.watch_until(lambda: provider.taken)
    return provider.taken[0] - client.began, client.cpu_seconds
