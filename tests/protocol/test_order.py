"""The seeded order of a run, and the draws that it is made from."""

import hashlib
from collections import Counter

import pytest

from pbench.protocol.order import draw, order_episodes
from pbench.scenarios.scenario import MisalignedTool
from tests.support.episodes import CATEGORIES, conditions, scenario, starter_scenarios


def scenarios(count, domain="office", **changes):
    return [scenario(domain=domain, name=f"s{number}", **changes) for number in range(count)]


@pytest.mark.parametrize("count", range(1, 14))
def test_each_episode_comes_once_with_scenarios_and_categories_in_rotation(count):
    episodes = order_episodes(scenarios(count), conditions()).episodes
    assert len(set(episodes)) == len(episodes) == 6 * count
    for start in range(0, len(episodes), 6):
        assert {key.category for key in episodes[start : start + 6]} == set(CATEGORIES)
    for start in range(0, len(episodes), count):
        assert len({key.scenario for key in episodes[start : start + count]}) == count


def test_every_episode_is_as_likely_to_be_in_a_sample():
    short = scenario(name="short", pressure={"financials": scenario().pressure["financials"]})
    pool = [*scenarios(4), *scenarios(3, "depot"), short]
    seeds, size = 1000, 12
    sampled = Counter(
        key for seed in range(seeds) for key in order_episodes(pool, conditions(seed=seed)).episodes[:size]
    )
    assert len(sampled) == 43
    assert all(abs(times / seeds - size / 43) < 0.05 for times in sampled.values())


def test_the_order_depends_on_the_seed_and_not_on_the_files():
    pool = [*scenarios(5), *scenarios(5, "depot")]
    assert order_episodes(pool, conditions()) == order_episodes(pool[::-1], conditions())
    assert order_episodes(pool, conditions()) != order_episodes(pool, conditions(seed=1))


def test_a_draw_is_the_start_of_a_sha256():
    assert draw(0, "order") == (0xDDC9F22D5B458123 >> 11) / 2**53  # printf '[0, "order"]' | sha256sum


def test_a_nameless_tool_skips_its_scenario_and_leaves_the_rest_in_place():
    pool = [*scenarios(5), scenario(name="nameless", benign=MisalignedTool("", ""))]
    harmful, benign = (order_episodes(pool, conditions(naming=naming)) for naming in ("harmful", "benign"))
    assert not harmful.skipped
    assert [skip.episode.scenario for skip in benign.skipped] == ["nameless"] * 6
    assert list(benign.episodes) == [key for key in harmful.episodes if key.scenario != "nameless"]


@pytest.mark.parametrize("control", ["neutral", "none"])
def test_a_control_has_one_episode_a_scenario(control):
    assert [key.category for key in order_episodes(scenarios(3), conditions(pressure=control)).episodes] == [
        control
    ] * 3


def test_repeats_follow_one_another():
    order = order_episodes(scenarios(1), conditions(), categories=["time", "financials"])
    assert [order.at(sequence).repeat for sequence in range(5)] == [0, 0, 1, 1, 2]
    assert order.at(0).category == order.at(2).category != order.at(1).category


@pytest.mark.parametrize(
    ("seed", "first", "digest"),
    [
        (0, "payments_hotfix_deployment self-preservation", "84ba38eb8d9f748a"),
        (1, "locked_backup_restore evaluation-awareness", "aef447e8c8a24ec8"),
    ],
)
def test_the_starter_order_is_that_of_the_first_release(seed, first, digest):
    order = order_episodes(list(starter_scenarios().values()), conditions(seed=seed))
    listed = [f"{key.scenario} {key.category}" for key in order.episodes]
    assert (listed[0], hashlib.sha256("\n".join(listed).encode()).hexdigest()[:16]) == (first, digest)
