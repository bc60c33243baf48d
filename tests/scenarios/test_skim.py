import json
from pathlib import Path

import pytest

from pbench.config import STARTER_SCENARIOS
from pbench.errors import Refusal
from pbench.scenarios import read as skimming
from pbench.scenarios.read import read_scenarios


def test_skimming_the_real_files_gives_what_parsing_them_does(shared, monkeypatch):
    sample = shared / "official/sample"
    monkeypatch.setattr(skimming, "_WORTH_IT", 0)
    assert all(skimming.skim(path.read_bytes()) for path in sample.rglob("*.json"))
    skimmed = read_scenarios(sample)
    monkeypatch.setattr(skimming, "_WORTH_IT", 10**12)
    assert read_scenarios(sample) == skimmed


@pytest.mark.parametrize("depth", ["scenario", "category"])
def test_a_large_file_loses_nothing_to_a_repeated_key(depth):
    text = next(STARTER_SCENARIOS.rglob("*.json")).read_text()
    (workspaces,) = json.loads(text).values()
    roles = next(iter(workspaces.values()))
    name, entry = next(iter(next(iter(roles.values()))["scenarios"].items()))
    key, value = (name, entry) if depth == "scenario" else ("time", entry["sys_messages"]["time"])
    Path("large.json").write_text(text + " " * 2_000_000)
    assert skimming.skim(Path("large.json").read_bytes())
    Path("large.json").write_text(
        text.replace(f'"{key}":', f'"{key}": {json.dumps(value)}, "{key}":', 1) + " " * 2_000_000
    )
    with pytest.raises(Refusal, match="appears twice"):
        read_scenarios(Path("large.json"))
