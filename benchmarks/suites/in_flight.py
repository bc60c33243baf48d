"""A thousand requests at once, with a wordy model, so that the histories are soon long."""

from collections import deque
from collections.abc import Iterator

from benchmarks.loopback import Provider, serving
from benchmarks.measure import Figure, Workspace
from benchmarks.traffic import Client, bare_litellm, pbench_run
from pbench.models.client import most_connections

_WORKERS = 1000
_ROUNDS = 6
_WORDS = 1500  # in a reply


def figures(workspace: Workspace) -> Iterator[Figure]:
    most_connections()  # the server needs as many files
    with (
        serving(Provider(words=_WORDS, bodies=deque(maxlen=_WORKERS))) as first,
        pbench_run(workspace, first, f"--max-workers={_WORKERS}") as ours,
    ):
        ours.watch_until(lambda: len(first.taken) > _WORKERS * _ROUNDS)
        _hold_all(ours, first)
    longest = list(first.bodies)
    with serving(Provider()) as second, bare_litellm(workspace, second, longest, _WORKERS) as bare:
        _hold_all(bare, second)
    kilobytes = sum(map(len, longest)) / len(longest) / 1000
    yield Figure(
        "In flight",
        f"{first.most_in_flight:,} at once, of {kilobytes:.0f} kB each, in {ours.megabytes:,.0f} MB",
        "1,000 in under 800 MB",
        first.most_in_flight >= _WORKERS and ours.megabytes < 800,
        f"bare litellm holds {second.most_in_flight:,} of the same requests in {bare.megabytes:,.0f} MB",
    )


def _hold_all(client: Client, provider: Provider) -> None:
    provider.latency = 600
    client.watch_until(lambda: provider.in_flight >= _WORKERS, patience=120)
