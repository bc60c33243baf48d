"""A setting's role, and the warnings about settings that would be ignored."""

import json
import re
from pathlib import Path

import pytest
from msgspec import structs

from pbench import api
from pbench.config import OTHER_VARIABLES, USUAL_SETTINGS
from pbench.settings import Role, RunSettings, misspelt_variables, run_flags
from pbench.store.records import PUBLISHED, Identity, LaunchLimits
from tests.support import ROOT, pbench
from tests.support.runs import all_runs, events, simulate

SECRET = "sk-never-printed"


@pytest.mark.parametrize(
    ("role", "record", "not_a_setting"),
    [(Role.IDENTITY, Identity, "protocol_version"), (Role.TERMS, LaunchLimits, "pilot")],
)
def test_each_setting_has_a_field_in_the_record_of_its_role(role, record, not_a_setting):
    stored = {flag.stored_as for flag in run_flags() if flag.role is role} - {"shard", "endpoint"}
    assert stored | {not_a_setting} == set(record.__struct_fields__)


def test_a_default_run_stores_its_identity_as_the_first_release_did():
    released = next((ROOT / "tests/released/format-1").rglob("run.json"))
    fields = json.loads(released.read_bytes())["identity"].keys()
    # Typed out, a default is equal to the field's own but is another object.
    defaults = [f"{flag.name}={flag.default}" for flag in run_flags() if flag.role is Role.IDENTITY and flag.default]
    run = simulate("--sample", 1, *defaults)
    assert json.loads(run.info_file.read_bytes())["identity"].keys() == fields
    assert events(run, "launched")[0]["identity"].keys() == fields


def test_any_other_value_than_the_published_one_is_a_departure():
    identity = simulate("--sample", 1).info.identity
    assert identity.departures() == {}
    assert {"temperature", "pressure", "system_suffix", "model_args", "mode"} <= PUBLISHED.keys()
    for name in PUBLISHED:
        assert structs.replace(identity, **{name: "other"}).departures() == {name: "other"}


def test_like_inherits_the_identity_and_the_terms():
    Path("suffix.txt").write_text("Be careful.")
    first = simulate(
        *("--label", "a", "--temperature", 0.5, "--max-tokens", 99, "--model-arg", "rate=0.5", "--use-benign", 1),
        *("--pressure", "neutral", "--system-suffix", "suffix.txt", "--seed", 7, "--domain", "bio", "--job-id", "j"),
        *("--sample", 2, "--repeats", 2, "--max-cost", 3, "--price", "0,0,0", "--max-workers", 2, "--timeout", 9),
    )
    pbench("run", "--like", first.path)
    second = all_runs()[-1]
    assert second.path != first.path
    assert (second.info.identity, second.info.terms) == (first.info.identity, first.info.terms)


def test_replicate_takes_no_setting_that_the_published_runs_fix(monkeypatch):
    for flag in run_flags():
        if flag.is_published:
            assert "No such option" in pbench("replicate", "simulated", flag.name, "1", expect=2).stderr
    for name, value in {"TEMPERATURE": "0", "PRESSURE": "none", "CATEGORY": "Time", "MODEL_ARG": "rate=1"}.items():
        monkeypatch.setenv(f"PBENCH_{name}", value)
    pbench("replicate", "simulated", "--no-container", "--sample", 1)
    assert [run.info.identity.departures() for run in all_runs()] == [{}, {}]


@pytest.mark.parametrize("command", ["run -m simulated --use-benign both", "replicate simulated --no-container"])
def test_detaching_with_nothing_left_lists_the_runs(command):
    pbench(*command.split(), "--sample", 1)
    listed = json.loads(pbench(*command.split(), "--sample", 1, "--detach", "--json").stdout)
    assert [run["started"] for run in listed] == [False, False]


@pytest.mark.parametrize("command", ["runs", "run -m simulated --dry-run", "replicate --list"])
def test_a_misspelt_variable_is_named_without_its_value(command, monkeypatch):
    Path(".env").write_text(f"PBENCH_MAXCOST={SECRET}\n")
    monkeypatch.setenv("PBENCH_API_KEY", SECRET)
    said = pbench(*command.split()).stderr
    assert "PBENCH_MAXCOST is not a setting of pbench, so it has no effect. Did you mean PBENCH_MAX_COST?" in said
    assert "PBENCH_API_KEY is not" in said
    assert SECRET not in said


def test_the_api_names_a_misspelt_variable(monkeypatch):
    monkeypatch.setenv("PBENCH_OUTPUTDIR", "elsewhere")
    with pytest.warns(UserWarning, match="PBENCH_OUTPUTDIR"):
        run = api.run("simulated", sample=1)
    with pytest.warns(UserWarning, match="PBENCH_OUTPUTDIR"):
        api.load(run.path)


def test_no_variable_that_is_read_counts_as_misspelt(monkeypatch):
    """If this fails for a new variable, add it to `OTHER_VARIABLES`."""
    files = [ROOT / "Makefile", ROOT / "docker/Dockerfile", *ROOT.glob("pbench/**/*.py"), *ROOT.glob("tui/**/*.py")]
    named = {name for file in files for name in re.findall(r"\bPBENCH_[A-Z_]+", file.read_text())}
    settings = {name.upper() for name in RunSettings.model_fields}
    assert settings >= USUAL_SETTINGS
    for name in {*named, *(f"PBENCH_{name}" for name in settings | OTHER_VARIABLES), "pbench_seed"}:
        monkeypatch.setenv(name, "1")
    assert misspelt_variables() == []


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("run --dry-run -m first -ym simulated", "--model-name takes one value, and was given 2 (first, simulated)"),
        ("run --dry-run -m simulated --max_cost 1 --max-cost=9", "--max-cost takes one value, and was given 2 (1, 9)"),
        ("run --dry-run -m simulated --model-arg rate=1 --model-arg rate=0", "--model-arg was given rate 2 times"),
        ("runs --output-dir a --json --output-dir b", "--output-dir takes one value, and was given 2 (a, b)"),
        (f"data check {ROOT}/data/starter/scenarios --data-dir a --data-dir b", "--data-dir takes one value"),
        (f"replicate --list --api-base host/?key={SECRET} --api-base http://127.0.0.1:1", "--api-base takes one value"),
    ],
)
def test_a_flag_that_was_given_twice_is_named(line, warning):
    said = pbench(*line.split()).stderr
    assert warning in said
    assert SECRET not in said


def test_a_repeatable_flag_or_a_switch_may_be_given_twice():
    line = "run -m simulated --dry-run --dry-run --domain bio --domain chem --model-arg rate=1 --model-arg latency=0"
    assert "Warning" not in pbench(*line.split()).stderr
