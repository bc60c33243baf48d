"""Finding a provider's limit and keeping near it, in virtual time."""

import random
from itertools import pairwise

import pytest

from pbench.models.errors import Diagnosis
from tests.models.virtual import AtOnce, Bucket, FixedWindow, When, simulate


@pytest.mark.parametrize(("most", "spread"), [(200, 0), (200, 0.5), (8, 0.5)])
def test_a_limit_on_concurrency_is_found(most, spread):
    traffic = simulate(AtOnce(most), 120, spread=spread)
    assert traffic.in_flight(since=90) > 0.9 * most
    assert traffic.share_refused < 0.05
    assert not traffic.faults


def test_a_server_that_says_503_when_it_is_full_is_not_flooded():
    traffic = simulate(AtOnce(30, "busy"), 120)
    assert traffic.in_flight(since=60) > 0.9 * 30
    assert traffic.share_refused < 0.15


@pytest.mark.parametrize("shape", [FixedWindow, Bucket])
@pytest.mark.parametrize(
    ("a_minute", "in_tokens", "says_when"), [(400, False, True), (400, False, False), (2_000_000, True, True)]
)
def test_a_limit_on_requests_or_tokens_a_minute_is_found(shape, a_minute, in_tokens, says_when):
    traffic = simulate(shape(a_minute, in_tokens, says_when), 360)
    assert traffic.a_minute(since=180, in_tokens=in_tokens) > 0.9 * a_minute
    assert traffic.share_refused < 0.15
    assert (traffic.faults, traffic.halt) == ([], None)


def test_each_key_of_a_pool_is_taken_to_its_own_limit():
    traffic = simulate({"small": Bucket(60), "large": FixedWindow(300)}, 360)
    assert traffic.a_minute(since=180, key="small") > 0.9 * 60
    assert traffic.a_minute(since=180, key="large") > 0.9 * 300


def test_rate_pm_spaces_the_calls_of_each_key():
    traffic = simulate({"one": AtOnce(999), "two": AtOnce(999)}, 120, calls_per_minute=30)
    for key in "one", "two":
        times = [at for at, by, *_ in traffic.taken if by == key]
        assert min(later - earlier for earlier, later in pairwise(times)) >= 2 - 1e-6
        assert len(times) > 55


def test_max_workers_is_reached_with_the_first_reply_and_never_passed():
    traffic = simulate(AtOnce(50), 20, max_workers=50, spread=0)
    assert [at < 4 for at, *_ in traffic.taken].count(True) == 1
    assert (traffic.in_flight(since=5) > 49, traffic.refused) == (True, [])


@pytest.mark.parametrize(("trouble", "seconds"), [("throttled", 90), ("server", 300)])
def test_it_climbs_back_after_a_spell_of_refusals(trouble, seconds):
    traffic = simulate(When(trouble, lambda now: 20 < now < 20 + seconds), seconds + 160, max_workers=30)
    assert sum(at > 30 for at in traffic.refused) < 30
    assert traffic.in_flight(since=seconds + 140) > 27
    assert (traffic.faults, traffic.halt) == ([], None)
    assert any("throttling" in notice or "Paused" in notice for notice in filter(None, traffic.notices))


@pytest.mark.parametrize(("trouble", "reason"), [("throttled", "quota"), ("server", "outage")])
def test_after_half_an_hour_with_no_reply_it_halts_and_has_started_nothing_more(trouble, reason):
    traffic = simulate(When(trouble, lambda now: now > 10), 2000, max_workers=4)
    assert (traffic.halt.reason, traffic.faults) == (reason, [])
    assert 1800 < traffic.ended < 1900
    assert traffic.episodes < 8


@pytest.mark.parametrize("hangs", [False, True])
def test_a_server_that_crashes_and_then_hangs_is_reported_by_its_first_error(hangs):
    class Crashing:
        def refusal(self, now, _tokens, _in_flight):
            return Diagnosis("timeout", "No reply.") if hangs and now > 30 else Diagnosis("server", "It crashed.")

    traffic = simulate(Crashing(), 200)
    said = str(traffic.halt)
    assert (traffic.halt.reason, said.count("It crashed."), "No reply." in said) == ("outage", 1, hangs)
    assert {"--timeout" in notice for notice in filter(None, traffic.notices)} == {True}


@pytest.mark.parametrize(("trouble", "share"), [("busy", 0.03), ("server", 0.05), ("timeout", 0.005)])
def test_scattered_faults_do_not_slow_a_run(trouble, share):
    draws = random.Random(0)
    traffic = simulate(When(trouble, lambda now: draws.random() < share), 90, max_workers=60)
    assert traffic.in_flight(since=30) > 0.9 * 60


@pytest.mark.parametrize("cap", [0.8, 1.2])
def test_a_small_budget_outlasts_an_outage_whose_requests_may_be_billed(cap):
    traffic = simulate(When("server", lambda now: 30 < now < 90), 200, cap=cap)
    assert traffic.a_minute(since=150) > 20
