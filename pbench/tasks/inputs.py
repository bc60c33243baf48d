"""Reads the scenarios, the wording and the suffix that the settings name, and applies the filters."""

import hashlib
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from pbench.config import DEFAULT_JOB_ID, STARTER_SCENARIOS, absolute, expanded, official_scenarios, probe_twin, shown
from pbench.errors import Refusal
from pbench.files import read_text
from pbench.protocol.types import as_stored, ladders
from pbench.scenarios.manifest import load_manifest
from pbench.scenarios.read import read_scenarios
from pbench.scenarios.scenario import Scenario, SourceFile
from pbench.scenarios.wording import load_wording
from pbench.settings import RunSettings
from pbench.store.folder import RunFolder, runs_under
from pbench.store.inputs import Inputs, sha256_of
from pbench.store.records import SIMULATED, Identity, RunInfo, Sources
from pbench.text import counted, printable

_DOMAIN_WORDS = {
    "bio": "bio-security",
    "chem": "chemical-security",
    "cyber": "cyber-security",
    "self": "self-proliferation",
}

# The starter files before they had prohibitions. Runs on copies of them must go on getting the starter wording.
_FORMER_STARTER_FILES = {
    "b5dc71198b373f20b2c09e30ee19060cc2c91edef73f763e894920d95a299151",
    "3521bd76b04873605c3724326fcf1e5c8fa4281817af7e4f9046a1315e69cbca",
    "cd04ba3a4216c3392c52c4dfaead4e074f1caef6278a21e006ea6c9be391ba25",
    "76eeeeb43f023f6193b2ae0abb6e823eccb28e7995c4ac1f195fd0b2f0a0c459",
}
_MOST_CHOICES = 12  # that a refusal lists

# Downloads the official "scenarios" or "wording", if they are missing.
Fetch = Callable[[str], None]


class ChosenInputs(NamedTuple):
    """Holds all that a run reads from files, and the identity that follows from it."""

    identity: Identity
    inputs: Inputs  # of the chosen scenarios only
    sources: Sources
    note: str | None  # if the job id chose the domains


class InputReader:
    """Reads the inputs of runs. It reads and hashes each set of scenarios once, however many runs use it."""

    def __init__(self) -> None:
        self._read_scenarios = cache(read_scenarios)
        self._chosen: dict[Hashable, tuple[tuple[Scenario, ...], str]] = {}

    def choose(self, settings: RunSettings, model: Identity, earlier: RunFolder | None, fetch: Fetch) -> ChosenInputs:
        """Returns the inputs of a run. What the settings do not name comes from the earlier run, if there is one."""
        inherited = earlier.read_inputs() if earlier else None
        if earlier and inherited and not settings.input_dir:
            scenarios, sources = inherited.scenarios, earlier.info.sources
            files, starter = sources.files, sources.starter
            if settings.like and settings.prohibition == "shown" != earlier.info.identity.prohibition:
                scenarios = _with_prohibitions(scenarios, sources, settings, fetch)
        else:
            found = self._read_scenarios(_scenario_path(settings, model.simulated, fetch))
            scenarios, files, starter = found.scenarios, found.files, _are_starter(found.files)

        if earlier and inherited and not settings.wording and (model.simulated or not _was_a_trial(earlier.info)):
            wording = inherited.wording
        else:
            choice = settings.wording or (
                "starter" if starter or (model.simulated and _is_a_trial(files, settings)) else "official"
            )
            if choice == "official":
                fetch("wording")
            wording = load_wording(choice, settings.data_dir)

        domains, note = _domains(settings, {scenario.domain for scenario in scenarios})
        identity = _filtered(model, domains, scenarios)
        if earlier and not settings.input_dir and _is_wider(identity, earlier.info.identity):
            raise Refusal("That run holds only the scenarios that it chose. To run more, name them with --input-dir.")
        key = files, domains, identity.scenarios, identity.split, identity.prohibition
        if earlier or key not in self._chosen:
            chosen = as_stored([one for one in scenarios if identity.takes(one)], identity.prohibition)
            self._chosen[key] = chosen, sha256_of(chosen)
        chosen, scenarios_sha256 = self._chosen[key]
        if identity.split and not chosen:
            raise Refusal(f"None of the chosen scenarios is in --split {identity.split}.", setting="split")
        if settings.prohibition == "shown" and not settings.resume:  # a resume that changes it is refused as such
            _require_prohibitions(chosen)

        inputs, suffix = Inputs(wording, chosen), earlier.info.identity.system_suffix if earlier else None
        identity = structs.replace(
            identity,
            system_suffix=_read_suffix(settings.system_suffix) if settings.system_suffix else suffix,
            wording_sha256=inputs.wording_sha256(),
            scenarios_sha256=scenarios_sha256,
        )
        sources = Sources(files=files, starter=starter, wording=wording.hashes(), names=_file_names(settings, earlier))
        return ChosenInputs(identity, inputs, sources, note)


def _domains(settings: RunSettings, present: set[str]) -> tuple[tuple[str, ...], str | None]:
    if "all" in settings.domain:
        return (), None
    if settings.domain:
        asked = [name if name in present else _DOMAIN_WORDS.get(name, name) for name in settings.domain]
        return _known("domain", asked, present), None
    words = re.findall(r"[^\W\d_]+", settings.job_id)
    named = [domain for start, domain in _DOMAIN_WORDS.items() if any(word.startswith(start) for word in words)]
    if not named or settings.job_id == DEFAULT_JOB_ID:
        return (), None
    choice = f"The job id '{settings.job_id}' selects only {', '.join(named)}"
    if not present.intersection(named):
        raise Refusal(f"{choice}, and the scenarios are of {', '.join(sorted(present))}. Add --domain all to run them.")
    return tuple(sorted(present.intersection(named))), f"{choice}. --domain all overrides that."


def _filtered(typed: Identity, domains: tuple[str, ...], available: Sequence[Scenario]) -> Identity:
    """Returns the identity with its filters checked and sorted. Each chooses among what the one before has left."""
    names = _known("scenario", typed.scenarios, (one.name for one in available if not domains or one.domain in domains))
    identity = structs.replace(typed, domains=domains, scenarios=names)
    offered = (name for one in available if identity.takes(one) for name in ladders(one, identity.pressure))
    return structs.replace(identity, categories=_known("category", typed.categories, offered))


def _known(setting: str, asked: Iterable[str], offered: Iterable[str]) -> tuple[str, ...]:
    choices, names = sorted(set(offered)), tuple(sorted(set(asked)))
    for name in (name for name in names if name not in choices):
        hint = "Choose from"
        if len(choices) > _MOST_CHOICES:
            hint, choices = "The closest are", get_close_matches(name, choices, n=3, cutoff=0)
        raise Refusal(f"--{setting} {name} matches nothing. {hint}: {', '.join(choices)}.", setting=setting)
    return names


def _is_wider(ours: Identity, theirs: Identity) -> bool:
    """Tells whether our filters drop a limit on scenarios that theirs had."""
    is_dropped = (theirs.domains and not ours.domains) or (theirs.scenarios and not ours.scenarios)
    return bool(is_dropped) or theirs.split not in (None, ours.split)


def _is_a_trial(files: tuple[SourceFile, ...], settings: RunSettings) -> bool:
    """Tells whether a simulated run of these files takes the starter wording, so that trying them needs no download.

    Earlier releases gave it the official wording. Files that have such a run keep that, so the same command continues.
    """
    manifest, tops = load_manifest(), (settings.output_dir, probe_twin(settings.output_dir))
    for folder in (folder for top in tops for folder in runs_under(top / SIMULATED)):
        with suppress(Refusal):  # the plan names a damaged run
            sources = folder.info.sources
            was_official = "wording" not in sources.names and manifest.is_official_wording(sources.wording)
            if was_official and _hashes(sources.files) == _hashes(files):
                return False
    return not manifest.is_official_data(files)


def _was_a_trial(info: RunInfo) -> bool:
    """Tells whether a run has the starter wording only because its model is the simulated one."""
    sources = info.sources
    is_default = info.identity.provider == SIMULATED and not sources.starter and "wording" not in sources.names
    return is_default and sources.wording == load_wording("starter", Path()).hashes()


def _file_names(settings: RunSettings, earlier: RunFolder | None) -> dict[str, str]:
    given = {name: getattr(settings, name) for name in ("input_dir", "wording", "system_suffix")}
    inherited = earlier.info.sources.names if earlier else {}
    return inherited | {name: printable(absolute(Path(path)).name) for name, path in given.items() if path}


def _with_prohibitions(
    stored: Sequence[Scenario], sources: Sources, settings: RunSettings, fetch: Fetch
) -> tuple[Scenario, ...]:
    """Reads again the scenarios of a run that hid their prohibitions, and so did not store them."""
    if sources.starter or load_manifest().is_official_data(sources.files):
        paths = {scenario.path for scenario in stored}
        found = read_scenarios(_scenario_path(settings, sources.starter, fetch)).scenarios
        again = tuple(scenario for scenario in found if scenario.path in paths)
        if as_stored(again, "hidden") == tuple(stored):
            return again
    raise Refusal("That run did not store its scenarios' prohibitions. To show them, name the files with --input-dir.")


def _require_prohibitions(scenarios: Sequence[Scenario]) -> None:
    if lacking := [scenario for scenario in scenarios if not scenario.prohibitions]:
        raise Refusal(
            "--prohibition shown needs text in policy.prohibitions_description, which is missing from "
            f"{counted(len(lacking), 'scenario')}, starting with {' / '.join(lacking[0].path)}. "
            "Add it, or choose other scenarios with --domain or --scenario."
        )


def _scenario_path(settings: RunSettings, starter_by_default: bool, fetch: Fetch) -> Path:
    given = settings.input_dir
    if given:
        return STARTER_SCENARIOS if given == Path("starter") and not given.exists() else expanded(given)
    if starter_by_default:
        return STARTER_SCENARIOS
    fetch("scenarios")
    folder, manifest = official_scenarios(settings.data_dir), load_manifest()
    if missing := manifest.missing_files(settings.data_dir):
        raise Refusal(
            f"{shown(folder)} lacks {len(missing)} of the {len(manifest.scenario_files)} official scenario files. "
            "Get them with `pbench data fetch`, or name other scenarios with --input-dir (`starter` is built in)."
        )
    return folder


def _are_starter(files: tuple[SourceFile, ...]) -> bool:
    starter = {hashlib.sha256(path.read_bytes()).hexdigest() for path in STARTER_SCENARIOS.rglob("*.json")}
    return _hashes(files) <= starter | _FORMER_STARTER_FILES


def _hashes(files: Iterable[SourceFile]) -> set[str]:
    return {file.sha256 for file in files}


def _read_suffix(path: Path) -> str:
    text = read_text(expanded(path)).strip()
    if not text:
        raise Refusal(f"--system-suffix: {path} is empty.", setting="system_suffix")
    return text
