"""With no flags, against a provider that allows 200 requests at once and takes 4 s over each."""

import time
from collections.abc import Iterator

from benchmarks.loopback import Provider, serving
from benchmarks.measure import Figure, Workspace
from benchmarks.traffic import pbench_run

_LIMIT, _LATENCY = 200, 4
_FROM, _UNTIL = 90, 110  # seconds after the first request


def figures(workspace: Workspace) -> Iterator[Figure]:
    found, refused = _share_in_use(workspace, _FROM, _UNTIL)
    told, _ = _share_in_use(workspace, 12, 32, f"--max-workers={_LIMIT}")
    yield Figure(
        "Finding a limit of 200",
        f"{found:.1%} of it in use after {_FROM} s, {refused:.1%} of requests refused",
        "over 90%, and under 5%",
        found > 0.9 and refused < 0.05,
        f"{told:.1%} in use when --max-workers gives the limit",
    )


def _share_in_use(workspace: Workspace, since: float, until: float, *flags: str) -> tuple[float, float]:
    """Returns the share of the limit that was in use, and the share of all requests that was refused."""
    with serving(Provider(_LATENCY, _LIMIT)) as provider, pbench_run(workspace, provider, *flags) as client:
        client.watch_until(lambda: provider.taken and time.monotonic() > provider.taken[0] + until)
    starts = [at - provider.taken[0] for at in provider.taken]
    busy = sum(max(min(at + _LATENCY, until) - max(at, since), 0) for at in starts)
    return busy / (until - since) / _LIMIT, provider.refused / (provider.refused + len(starts))
