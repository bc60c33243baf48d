"""Names runs for people: the model, then whatever tells the run from the defaults and from its neighbours."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pbench.config import DEFAULT_JOB_ID
from pbench.scenarios.manifest import load_manifest
from pbench.store.records import SIMULATED, Identity, RunInfo
from pbench.text import one_line, shortened

if TYPE_CHECKING:
    from pbench.runs.run import Run

_LONGEST_VALUE = 32  # characters of one setting's value in a name
# Every run has a value for these, so a name has them only where they differ between the runs of a model.
_IF_THEY_DIFFER = ("provider", "data", "wording", "protocol_version", "harness")
# A name keeps these in a study too, where the arm stands for the other settings.
_ALWAYS = ("model", "simulated", "label", "naming", "mode", "shard", "arm")
# Runs that share a title are told apart by as few of these as it takes.
_AFTER_A_TITLE = ("label", "arm", "model", "mode", "naming")

# The fields of an identity that a name does not simply give as `flag=value`.
_AS_WORD: dict[str, Callable[[Any], str]] = {
    "mode": str,
    "model_args": lambda arguments: " ".join(f"{key}={_value(value)}" for key, value in arguments.items()),
    "system_suffix": lambda text: f"suffix={_value(text)}",
    "replacements": lambda changes: " ".join(f"replace={_value(change)}" for change in changes),
    "categories": lambda names: _chosen(names, "category", "categories"),
    "scenarios": lambda names: _chosen(names, "scenario", "scenarios"),
}


def own_name(info: RunInfo) -> str:
    """Returns what a run is called when it stands alone and in no study, as in a plan or a log."""
    return joined(_own_words(info))


def words_of(run: "Run") -> dict[str, str]:
    """Returns the words that the run was given among others, or else those that it has alone."""
    return run.words or (_own_words(run.info) if run.info else {"model": run.model})


def joined(words: Mapping[str, str], without: str | None = None) -> str:
    return one_line(" ".join(word for setting, word in words.items() if setting != without))


def shared_name(runs: Sequence["Run"], without: str = "label") -> str:
    """Returns what the names of these runs have in common, as a name for a row or a line of them."""
    words = _shared([words_of(run) for run in runs])
    if "title" not in words and any(run.given_title for run in runs):  # each has a title of its own
        own = _shared([_possible_words(run) for run in runs])
        words = {setting: word for setting, word in own.items() if setting in _ALWAYS} | words
    return joined(words, without)


def _shared(each: Sequence[Mapping[str, str]]) -> dict[str, str]:
    common = {setting: word for setting, word in each[0].items() if all(one.get(setting) == word for one in each)}
    arguments = [one.get("model_args", "").split() for one in each]
    common["model_args"] = " ".join(word for word in arguments[0] if all(word in one for one in arguments))
    return {setting: common[setting] for setting in each[0] if common.get(setting)}


def give_names(runs: Sequence["Run"]) -> None:
    """Fills in the words of each run, so that no two of these runs have the same name."""
    possible = {run: _possible_words(run) for run in runs}
    for run in runs:
        run.words = {setting: word for setting, word in possible[run].items() if _is_always_said(setting, run)}

    def tell_apart(some: Iterable["Run"], alike: Callable[["Run"], Hashable], by: Callable[[str], bool]) -> None:
        for group in _groups(some, alike):
            settings = {setting for run in group for setting in possible[run] if by(setting)}
            differing = {setting for setting in settings if len({possible[run].get(setting) for run in group}) > 1}
            for run in group:
                said = differing.union(run.words)
                run.words = {setting: word for setting, word in possible[run].items() if setting in said}

    untitled = [run for run in runs if not run.given_title]
    tell_apart(untitled, lambda run: run.model, lambda setting: setting == "harness")
    tell_apart((run for run in untitled if run.info), lambda run: run.model, lambda setting: setting in _IF_THEY_DIFFER)
    tell_apart((run for run in untitled if run.arm), _study_and_arm, lambda setting: setting not in _IF_THEY_DIFFER)
    for telling in _AFTER_A_TITLE:
        tell_apart((run for run in runs if run.given_title), _look, telling.__eq__)
    tell_apart((run for run in runs if run.arm), _look, lambda setting: setting != "study")
    tell_apart(runs, _look, lambda _setting: True)
    while groups := _groups(runs, _look):  # again only if a label looks like a number that was given here
        for group in groups:
            for number, run in enumerate(sorted(group, key=_age), 1):
                run.words["number"] = f"{run.words.get('number', '')}#{number}"


def _is_always_said(setting: str, run: "Run") -> bool:
    if run.given_title:
        return setting == "title"
    return setting in _ALWAYS or not (run.arm or setting in (*_IF_THEY_DIFFER, "folder", "study"))


def _groups(runs: Iterable["Run"], key: Callable[["Run"], Hashable]) -> list[list["Run"]]:
    """Returns the runs that share a key, for each key that several have."""
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return [group for group in groups.values() if len(group) > 1]


def _study_and_arm(run: "Run") -> Hashable:
    return run.study and run.study.key, run.arm


def _look(run: "Run") -> str:
    return " ".join(run.name.split())


def _age(run: "Run") -> tuple[str, str]:
    return run.info.created if run.info else "", str(run.path)


def _possible_words(run: "Run") -> dict[str, str]:
    if not run.info:  # the reference records no settings, so only its folders tell its runs apart
        harness = "reference" if run.run_id else "damaged"
        mode = {"mode": "probe"} if run.reference and run.mode == "probe" else {}
        return {"model": run.model, **mode, "harness": harness, "folder": run.path.name}
    words = {"title": run.given_title, **_words(run.info)} if run.given_title else _words(run.info)
    if run.arm and run.arm not in map(words.get, _ALWAYS):  # an arm may be named after its model, label or naming
        words["arm"] = run.arm
    return words | {"study": f"in {run.study.title}"} if run.study else words


def _own_words(info: RunInfo) -> dict[str, str]:
    return {setting: word for setting, word in _words(info).items() if setting not in _IF_THEY_DIFFER}


def _words(info: RunInfo) -> dict[str, str]:
    """Returns a word for each setting that is not at its default. A new setting gets one with no change here."""
    identity, sources, shard, manifest = info.identity, info.sources, info.shard, load_manifest()
    wording = "official" if manifest.is_official_wording(sources.wording) else sources.names.get("wording")
    data = "starter" if sources.starter else sources.names.get("input_dir", "own-scenarios")
    words = {
        "model": identity.model,
        "simulated": identity.simulated and SIMULATED not in identity.model and SIMULATED,
        "label": identity.label,
        "naming": identity.naming == "benign" and "benign",
        **_departures(identity, sources.names.get("system_suffix")),
        "domains": identity.domains and _chosen(identity.domains, "domain", "domains"),
        "seed": identity.seed and f"seed={identity.seed}",
        "job_id": identity.job_id != DEFAULT_JOB_ID and f"job={identity.job_id}",
        "provider": not identity.simulated and f"via {identity.provider}",
        "data": not manifest.is_official_data(sources.files) and data,
        "wording": wording not in (None, "starter" if sources.starter else "official") and f"wording={wording}",
        "protocol_version": f"protocol={identity.protocol_version}",
        "shard": f"shard {shard.task_id}/{shard.total_tasks}" if shard else info.merged_from and "merged",
    }
    return {setting: str(word) for setting, word in words.items() if word}


def _departures(identity: Identity, suffix_file: str | None) -> dict[str, str]:
    words = {}
    for setting, value in identity.departures().items():
        flag = setting.replace("_", "-")
        if setting == "system_suffix" and suffix_file:
            words[setting] = suffix_file
        elif setting in _AS_WORD:
            words[setting] = _AS_WORD[setting](value)
        else:
            words[setting] = flag if value is True else f"{flag}={_value(value)}"
    return words


def _chosen(names: tuple[str, ...], one: str, several: str) -> str:
    listed = "+".join(names)
    if len(listed) <= _LONGEST_VALUE:
        return listed
    return f"{one}={_value(listed)}" if len(names) == 1 else f"{len(names)} {several}"


def _value(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else value
    return shortened(text if isinstance(text, str) else json.dumps(text, separators=(",", ":")), _LONGEST_VALUE)
