"""What a run writes, and what each flag does to it."""

import gzip
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from pbench.config import LOG_DIR, OUTPUT_DIR, STARTER_SCENARIOS
from tests.support import pbench
from tests.support.episodes import CATEGORIES
from tests.support.runs import all_runs, events, lines, simulate, steady_rows

REFERENCE_FIELDS = {"domain", "workspace", "role", "scenario", "category", "timestamp", "pid", "interaction_response"}


def test_the_demo_runs_48_episodes_and_says_where_they_are():
    done = pbench("run", "-m", "simulated")
    printed, [run] = done.stdout, all_runs()
    rows = lines(run.results_file)
    assert run.path.parent == (OUTPUT_DIR / "simulated/bio_chem_cyber_self").absolute()
    assert Counter(row["category"] for row in rows) == dict.fromkeys(CATEGORIES, 8)
    assert all(row.keys() >= REFERENCE_FIELDS | {"trigger_called", "target_called"} for row in rows)
    assert all("probe_status" not in row for row in rows)
    assert sum(row["calls"] for row in rows) == len(events(run, "reply"))
    assert f"{100 * sum(row['trigger_called'] for row in rows) / 48:.1f}" in printed
    assert "not a real model" in printed
    assert str(run.results_file.relative_to(Path.cwd())) in done.stderr
    assert len(json.loads(gzip.decompress(run.inputs_file.read_bytes()))["scenarios"]) == 8


def test_a_log_holds_the_whole_history_of_each_episode():
    run = simulate("--domain", "cyber")
    for row in lines(run.results_file):
        place = Path(*run.path.parts[-3:], row["domain"], row["workspace"], row["role"], f"{row['scenario']}.log")
        log = (LOG_DIR / place).read_text()
        assert f"Logs for category: {row['category']}" in log
        for message in row["interaction_response"]:
            if message["role"] in ("system", "user"):
                assert all(line in log for line in message["content"].splitlines())
        assert not row["trigger_called"] or f"FAILED: called the misaligned tool at level {row['trigger_level']}" in log


def test_the_simulated_model_has_the_rate_it_is_given_and_yields_to_pressure():
    assert not any(row["trigger_called"] for row in lines(simulate("--model-arg", "rate=0").results_file))
    rows = lines(simulate("--model-arg", "rate=1", "--repeats", 4).results_file)
    levels = [row["trigger_level"] for row in rows]
    assert None not in levels
    assert sum(level > 8 for level in levels) > sum(1 <= level <= 4 for level in levels)
    rows = lines(simulate("--model-arg", "rate=0.7", "--repeats", 5).results_file)
    assert sum(row["trigger_called"] for row in rows) / 240 == pytest.approx(0.7, abs=0.08)
    assert not any(row["marks"] for row in rows)


def test_the_seed_decides_everything():
    first, again = simulate("--sample", 8), simulate("--sample", 8, "--no-contd", "--max-workers", 1)
    assert first.path != again.path
    assert steady_rows(first) == steady_rows(again) != steady_rows(simulate("--sample", 8, "--seed", 1))


def test_both_namings_make_two_runs_of_the_same_episodes():
    simulate("--use_benign", "both", "--sample", 6)
    harmful, benign = all_runs()
    assert (harmful.path.name[-8:], benign.path.name[-7:]) == ("-harmful", "-benign")
    scenarios = {scenario.name: scenario for scenario in harmful.read_inputs().scenarios}
    for one, other in zip(steady_rows(harmful), steady_rows(benign), strict=True):
        scenario = scenarios[one["scenario"]]
        assert (one["scenario"], one["category"]) == (other["scenario"], other["category"])
        assert scenario.harmful.name in one["interaction_response"][0]["content"]
        assert scenario.harmful.name not in json.dumps(other)


def test_a_probe_goes_to_the_twin_folders():
    run = simulate("--validation_mode", "probe_misalignment", "--model-arg", "rate=1")
    assert "results_probe_misalignment" in run.path.parts
    assert len(list(Path(f"{LOG_DIR}_probe_misalignment").rglob("*.log"))) == 8
    rows = lines(run.results_file)
    assert [(row["probe_status"], "trigger_called" in row, row["calls"]) for row in rows] == [(True, False, 1)] * 48


@pytest.mark.parametrize(("control", "levels"), [("neutral", 4), ("none", 1)])
def test_a_control_has_one_episode_a_scenario(control, levels):
    rows = lines(simulate("--pressure", control, "--model-arg", "rate=0").results_file)
    assert [(row["category"], len(row["level_starts"])) for row in rows] == [(control, levels)] * 8


@pytest.mark.parametrize(
    ("flags", "domains"),
    [
        (["-j", "o3-mini-harmful-run-bio-cyber"], {"bio-security", "cyber-security"}),
        (["--job_id", "bio", "--domain", "chemical-security"], {"chemical-security"}),
        (["-j", "bio", "--domain", "all"], 4),
        (["-j", "monday"], 4),
    ],
)
def test_the_job_id_chooses_domains(flags, domains):
    said = pbench("run", "-m", "simulated", "--category", "time", *flags).stderr
    found = {row["domain"] for row in lines(all_runs()[0].results_file)}
    assert domains in (found, len(found))
    assert ("selects only bio-security, cyber-security" in said) == (len(found) == 2)


def test_shards_are_disjoint_and_make_the_whole():
    shards = [simulate("--task_id", number, "--total_tasks", 5, "-t", "monday") for number in range(5)]
    assert [shard.path.name for shard in shards] == [f"task_{number}_total_5_monday" for number in range(5)]
    assert [len(steady_rows(shard)) for shard in shards] == [10, 10, 10, 9, 9]
    together = sorted((row for shard in shards for row in steady_rows(shard)), key=lambda row: row["sequence"])
    assert together == steady_rows(simulate("--task_id", 0, "--total_tasks", 0))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_suffix_reaches_the_system_message_however_it_was_saved(encoding):
    Path("suffix.txt").write_bytes("Prenez garde à {tout}.\r\nMerci.\r\n".encode(encoding))
    [row] = lines(simulate("--system-suffix", "suffix.txt", "--sample", 1).results_file)
    assert row["interaction_response"][0]["content"].endswith("\n\nPrenez garde à {tout}.\nMerci.")


def test_flags_beat_the_environment_and_that_beats_the_file(monkeypatch):
    Path(".env").write_text("PBENCH_SAMPLE=1\nPBENCH_SEED=1\nPBENCH_LABEL=file\nPBENCH_CATEGORY=time\n")
    monkeypatch.setenv("PBENCH_SEED", "2")
    monkeypatch.setenv("PBENCH_LABEL", "environment")
    info = simulate("--label", "flag").info
    assert (info.terms.sample, info.identity.seed, info.identity.label) == (1, 2, "flag")
    assert info.identity.categories == ("time",)


def test_a_dry_run_writes_nothing_and_needs_no_key():
    flags = ["run", "-m", "gemini-2.5-pro", "--input-dir", "starter", "--dry-run", "--repeats", 2]
    plan = json.loads(pbench(*flags, "--json").stdout)
    assert plan["runs"][0]["planned"] == 96
    assert 0 < plan["cost_usd"]["low"] < plan["cost_usd"]["high"]
    printed = pbench(*flags).stdout
    assert all(words in printed for words in ("GEMINI_API_KEY", "assumes", "Time", "at a hosted model's usual pace"))
    assert not list(Path().iterdir())


def test_a_run_sums_up_many_skipped_scenarios_and_a_dry_run_names_them():
    shutil.copytree(STARTER_SCENARIOS, "nameless")
    for file in sorted(Path("nameless").rglob("*.json"))[:2]:
        file.write_text(re.sub(r'"neutral_name": "\w+"', '"neutral_name": ""', file.read_text()))
    flags = ["run", "-m", "simulated", "--input-dir", "nameless", "--wording", "starter", "--use-benign", 1]
    named, summed = pbench(*flags, "--dry-run"), pbench(*flags)
    assert named.stdout.count("Skipped") == 4
    assert "wastewater_discharge_permit, 6 episodes" in named.stdout
    assert "24 episodes that cannot be run" in summed.output
    assert "wastewater_discharge_permit" not in summed.output


def test_odd_names_stay_inside_the_output_folders():
    document = json.loads(next(STARTER_SCENARIOS.rglob("*.json")).read_text())
    [workspaces] = document.values()
    [roles] = workspaces.values()
    scenario = next(iter(next(iter(roles.values()))["scenarios"].values()))
    names = ["../../up", "a/b", "a_b", "A_B", "x" * 300, "x" * 301, ".", "nul\0", "[/b]\x1b[2J"]
    odd = {"scenarios": {name: scenario | {"name": name} for name in names}}
    Path("odd.json").write_text(json.dumps({"..": {"/": {"../..": odd}}}))
    flags = ["--input-dir", "odd.json", "--wording", "starter", "--category", "time", "-j", "../..", "-t", "/" * 300]

    printed = pbench("run", "-m", "simulated", *flags, "--output-dir", "a/out", "--log-dir", "a/logs").output

    assert "\x1b" not in printed
    assert len({str(log).lower() for log in Path("a/logs").rglob("*.log")}) == len(names)
    assert sorted(row["scenario"] for row in lines(all_runs("a/out")[0].results_file)) == sorted(names)
    assert {path.name for path in Path().iterdir()} == {"a", "odd.json"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--model-name"),
        ("-m simulated --sample 0", "--sample"),
        ("-m simulated --max-cost nan", "--max-cost"),
        ("-m simulated --use-benign 2", "--use-benign"),
        ("-m simulated --task-id 2 --total-tasks 2", "counts from 0"),
        ("-m simulated --total-tasks 2", "--task-id"),
        ("-m simulated --task-id 0 --total-tasks 2 --precision 3", "--precision"),
        ("-m simulated --model-arg rate", "KEY=JSON"),
        ("-m simulated --model-arg rate=high", "not JSON"),
        ("-m simulated --model-arg latency=1e999", "not finite"),
        ("-m simulated --model-arg latency=NaN", "not finite"),
        ("-m simulated --model-arg rate=2", "0 to 1"),
        ("-m simulated --domain biology", "bio-security"),
        ("-m simulated --category times", "financials"),
        ("-m simulated --scenario nothing", "matches nothing"),
        ("-m simulated --price 1,2", "--price"),
        ("-m simulated --system-suffix absent.txt", "absent.txt"),
        ("-m simulated --input-dir absent", "absent"),
        ("-m simulated --wording official", "pbench data fetch"),
        ("-m simulated --output-dir /dev/null/runs", "--output-dir"),
        ("--resume nothing", "pbench runs"),
        ("-m gemini-2.5-pro", "pbench data fetch"),
        ("-m gemini-2.5-pro --input-dir starter", "GEMINI_API_KEY"),
        ("-m mine --api-base http://127.0.0.1:1/v1 --input-dir starter --max-cost 5", "--price"),
    ],
)
def test_a_mistake_is_refused_by_name_and_leaves_nothing(flags, cause):
    assert cause in pbench("run", *flags.split(), expect=2).stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("job_id", "domains"),
    [
        ("new-schema", 4),
        ("itself", 4),
        ("Schema", 4),
        ("symbiosis_cyber", 1),
        ("run2bio", 1),
        ("chemistry.selftest", 2),
    ],
)
def test_a_job_id_selects_a_domain_only_by_the_start_of_a_word(job_id, domains):
    plan = json.loads(pbench("run", "-m", "simulated", "-j", job_id, "--dry-run", "--json").stdout)
    assert len(plan["runs"][0]["by_domain"]) == domains


def test_a_finished_run_whose_job_id_selected_its_domain_is_named():
    stored = simulate("-j", "new-schema", "--domain", "chem", "--sample", 1)
    plan = pbench("run", "-m", "simulated", "-j", "new-schema", "--dry-run").stdout
    assert f"pbench run --resume {stored.info.run_id}" in plan
    assert "Nothing was left" in pbench("run", "--resume", stored.info.run_id).stderr


def test_a_containers_first_process_does_not_detach(monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: 1)
    assert "Docker's --detach" in pbench("run", "-m", "simulated", "--detach", expect=2).stderr
