"""Sorts runs into series of checkpoints, and reads each checkpoint's step from its label."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import attrgetter

from msgspec import structs

from pbench.errors import Refusal
from pbench.files import canonical_json
from pbench.runs.lookup import time_created, without_copies, without_merged_shards
from pbench.runs.names import shared_name
from pbench.runs.run import Run
from pbench.scoring.figures import groups
from pbench.store.weights import by_weights
from pbench.text import NUMBER, natural_order, value_of

# Words that come before the number which counts the training, the finer ones first.
_COUNTERS = [re.compile(rf"(?:{words})s?[-_=/:. ]?$") for words in ("step|iter|iteration", "ckpt|checkpoint", "epoch")]
_UNTRAINED = re.compile(r"(?<![a-z])(base|baseline|init|initial|start)$")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_without_numbers = partial(NUMBER.sub, "0")


@dataclass(frozen=True)
class Point:
    """Is a run at its place in a series."""

    run: Run
    label: str
    step: float | None  # None if the label does not say, as `final` does not
    stem: str  # the label without its step


@dataclass(frozen=True)
class Series:
    name: str
    points: list[Point]  # in the order of their steps

    @property
    def is_evident(self) -> bool:
        """Says whether two labels differ only in their step, so that a trend is worth showing unasked."""
        stems = [point.stem for point in self.points if point.step is not None]
        return len(set(stems)) < len(stems)


def series_of(runs: Sequence[Run]) -> list[Series]:
    """Returns each series of two or more checkpoints, in the order of a study's arms and then of their names."""
    episodes = [run for run in without_merged_shards(without_copies(runs)) if run.mode == "episode"]
    lines = (line for alike in groups(episodes, _question).values() for line in _told_apart(_points(alike)))
    found = [sorted(line, key=_place) for line in lines if len(line) > 1]
    # A lone `base` is often another model, and must not take the model's name out of that of the series.
    names = [shared_name([one.run for one in line if NUMBER.search(one.label)] or [line[0].run]) for line in found]
    series = [
        Series(name if name and names.count(name) == 1 else f"{name} {line[0].label} to {line[-1].label}".strip(), line)
        for name, line in zip(names, found, strict=True)
    ]
    return sorted(series, key=lambda one: (one.points[-1].run.place_of_arm, natural_order(one.name)))


def _question(run: Run) -> Hashable:
    """Returns all of a run's settings but those that may go with a checkpoint."""
    if not run.info:
        return run.naming
    others = structs.replace(run.info.identity, label=None, provider="", model="", model_args={}, job_id="")
    return canonical_json(others), run.simulated, run.info.shard


def _points(runs: Sequence[Run]) -> list[Point]:
    """Names each checkpoint by its label. Where those are all alike, it takes the arms or the models that count."""
    labels = [run.label for run in runs]
    others = [names for names in ([run.arm for run in runs], [run.model for run in runs]) if len(set(names)) > 1]
    counting = [names for names in others if len({_without_numbers(name or "") for name in names}) < len(set(names))]
    names = labels if len(set(labels)) > 1 else next(iter(counting + others), [])
    named = {run: name for run, name in zip(runs, names, strict=False) if name}
    folded = {name.casefold() for name in named.values()}
    return [Point(run, name, *_step(name.casefold(), folded)) for run, name in named.items()]


def _step(label: str, others: Iterable[str]) -> tuple[float | None, str]:
    """Returns a label's step and stem. The step follows a word such as `step`, or is the last number that varies."""
    numbers = list(NUMBER.finditer(label))
    counted = [one for word in _COUNTERS for one in reversed(numbers) if word.search(label[: one.start()])]
    if not counted and _UNTRAINED.search(label):
        return 0, label
    alike = [NUMBER.findall(one) for one in others if _without_numbers(one) == _without_numbers(label)]
    varying = [one for at, one in enumerate(numbers) if len({other[at] for other in alike}) > 1]
    number = counted[0] if counted else (varying or numbers)[-1] if numbers and not _DATE.search(label) else None
    if not number or number["version"] or not math.isfinite(step := value_of(number)[0]):
        return None, label
    return int(step) if step.is_integer() else step, f"{label[: number.start()]}0{label[number.end() :]}"


def _told_apart(points: list[Point]) -> Iterator[list[Point]]:
    """Yields the series among runs that were asked the same: they part where they would otherwise overlap."""
    has_twins = len({one.label for one in points}) < len(points)
    for key in _ways_to_part(points, has_twins):
        parts = list(groups(points, key).values())
        lines = [part for part in parts if len({one.label for one in part}) > 1]
        if len(parts) > 1 and lines and _overlap(parts if has_twins else lines):
            bases = [part[0] for part in parts if len(part) == 1 and _UNTRAINED.search(part[0].stem)]
            for line in (line for part in lines for line in _told_apart(part)):
                # A lone `base` is where each of the lines starts.
                yield line + bases if len(bases) == 1 and all(one.step != 0 for one in line) else line
            return
    yield [_newest(twins) for twins in groups(points, attrgetter("label")).values()]


def _ways_to_part(points: Sequence[Point], has_twins: bool) -> Iterator[Callable[[Point], Hashable]]:
    """Yields what may tell one series from another. Only runs that share a label are parted by more than names."""
    yield from (attrgetter("run.arm"), attrgetter("stem"))
    yield lambda one: _without_numbers(one.run.model.replace(one.label, "0"))
    yield attrgetter("run.model")
    yield lambda one: one.run.model.replace(str(one.step), "0")
    if has_twins:
        yield from (lambda one: one.run.study and one.run.study.key, attrgetter("run.given_title"))
        yield lambda one: one.run.info and (one.run.info.identity.provider, one.run.info.identity.job_id)
        for name in sorted({name for one in points if one.run.info for name in one.run.info.identity.model_args}):
            yield partial(_argument, name)


def _argument(name: str, point: Point) -> bytes:
    return canonical_json(point.run.info and point.run.info.identity.model_args.get(name))


def _overlap(parts: Sequence[Sequence[Point]]) -> bool:
    """Says whether two of the parts have a label in common, or steps that lie among the other's."""
    labels = [label for part in parts for label in {one.label for one in part}]
    steps = filter(None, ([one.step for one in part if one.step is not None] for part in parts))
    spans = sorted((min(each), max(each)) for each in steps)
    return len(set(labels)) < len(labels) or any(before[1] >= after[0] for before, after in pairwise(spans))


def _newest(twins: list[Point]) -> Point:
    """Returns the last run of a checkpoint that was run again, and refuses runs that merely share its label."""
    if len(twins) == 1:
        return twins[0]
    settings = {canonical_json(one.run.info.identity if one.run.info else one.run.model) for one in twins}
    if len(settings) > 1 or len(by_weights(twins, lambda one: one.run.contents.weights)) > 1:
        names = " and ".join(f"'{one.run.name}'" for one in twins)
        raise Refusal(
            f"{names} are each the checkpoint {twins[0].label}, with other settings or weights, and nothing says "
            "which series each is in. Name the runs of one series, or give each series its own --title."
        )
    return max(twins, key=lambda one: time_created(one.run))


def _place(point: Point) -> tuple[object, ...]:
    """Puts a checkpoint with no step before the others, or after them if it is called such as `final`."""
    order = natural_order(point.label)
    return point.step if point.step is not None else math.inf if any(order[:2]) else -math.inf, order
