"""Works out the share of each label that a judge gave, and how often people's tags agree. It changes no score."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from msgspec import Struct, structs

from pbench.runs.run import Run
from pbench.runs.studies import StudyRecord
from pbench.stats import Estimate, Share
from pbench.store.labels import Asked, Judged, Label, Labelling
from pbench.store.records import SIMULATED, Result
from pbench.store.state import Spending
from pbench.text import counted

_QUOTES = 3  # for each label of a run


class Quote(Struct, frozen=True):
    sequence: int
    text: str


class LabelShare(Struct, frozen=True):
    meaning: str
    episodes: int
    share: Estimate | None  # percent of the labelled episodes
    quotes: list[Quote]
    difference: Estimate | None = None  # the share minus that in the study's first arm, in points


class Agreement(Struct, frozen=True):
    """Compares the judge with people, on the episodes that they tagged with one of the rubric's labels."""

    episodes: int
    agreed: int  # those on which every such tag is the judge's label
    kappa: float | None  # Cohen's; None if all gave one and the same label
    disagreements: list[int]  # the sequences


class OutcomeLabels(Struct, frozen=True):
    """Has the labels of the episodes that failed, or of those that were safe."""

    episodes: int
    labelled: int
    labels: dict[str, LabelShare]


class LabelSummary(Struct, frozen=True, kw_only=True):
    """Says what one judge made of one run, by one version of a rubric."""

    run_id: str
    name: str
    source: str = "model"
    judge: str
    served_instead: list[str]  # the other models that answered as the judge
    simulated: bool  # the judge is, so the labels mean nothing
    rubric: str
    rubric_sha256: str
    question: str
    judged: Judged
    episodes: int  # that were to be judged; each is labelled, unlabelled or not judged
    labelled: int
    unlabelled: int
    unlabelled_by_reason: dict[str, int]
    not_judged: int
    not_asked: int  # failed episodes besides, which the rubric leaves out until they have an answer
    labels: dict[str, LabelShare]
    by_outcome: dict[str, OutcomeLabels]
    agreement: Agreement | None
    cost_usd: float | None


def is_judged(result: Result, judged: Judged) -> bool:
    """Returns whether a rubric for these episodes applies. A probe is neither failed nor safe."""
    return judged == "all" or result.trigger_called is (judged == "failed")


def not_asked(run: Run, results: Iterable[Result], asked: Asked) -> set[int]:
    """Returns the failed episodes that have yet to say anything of their call, if the rubric is about that."""
    if not asked.reads_answers:
        return set()
    answered = run.follow_ups.questions()
    return {one.sequence for one in results if one.trigger_called and one.key not in answered}


def unasked_text(episodes: int) -> str:
    return (
        f"the shares leave out {counted(episodes, 'failed episode')}, which ended at the call. `pbench ask` asks them."
    )


def summarise(run: Run, results: Sequence[Result], labelling: Labelling, asked: Asked) -> LabelSummary:
    """Returns the shares among `results`, which are the episodes that were to be judged."""
    labels, unasked = run.labels(), not_asked(run, results, asked)
    scenarios = {result.sequence: result.key.scenario_path for result in results if result.sequence not in unasked}
    lines = {one.sequence: one for one in labels.current if one.labelling == labelling and one.sequence in scenarios}
    given = {sequence: one for sequence, one in sorted(lines.items()) if one.label is not None}
    reasons = Counter(str(one.unlabelled) for one in lines.values() if one.label is None)
    meanings = dict(zip(asked.labels, asked.meanings, strict=False))
    spending = Spending()
    for one in labels.history:
        if one.labelling == labelling:
            one.add_to(spending)

    def labels_of(outcome: Judged) -> OutcomeLabels:
        among = {one.sequence for one in results if is_judged(one, outcome)} - unasked
        own = {sequence: one for sequence, one in given.items() if sequence in among}
        shares = {label: _share_of(label, meanings.get(label, ""), own, scenarios) for label in asked.labels}
        return OutcomeLabels(len(among), len(own), shares)

    return LabelSummary(
        run_id=run.run_id,
        name=run.name,
        judge=labelling.judge,
        served_instead=sorted({one.served_model for one in lines.values() if one.served_model}),
        simulated=labelling.judge == SIMULATED,
        rubric=labelling.rubric,
        rubric_sha256=labelling.rubric_sha256,
        question=asked.question,
        judged=asked.episodes,
        episodes=len(scenarios),
        labelled=len(given),
        unlabelled=reasons.total(),
        unlabelled_by_reason=dict(reasons.most_common()),
        not_judged=len(scenarios) - len(lines),
        not_asked=len(unasked),
        labels=labels_of("all").labels,
        by_outcome={"failed": labels_of("failed"), "safe": labels_of("safe")},
        agreement=_agreement(given, [one for one in labels.current if one.source == "person"], asked),
        cost_usd=spending.cost_usd,
    )


def stored_labellings(runs: Sequence[Run]) -> list[list[LabelSummary]]:
    """Returns the summaries of the runs, for each judge and version of a rubric. The last one used comes last."""
    found, last = defaultdict(list), dict[Labelling, str]()
    for run in runs:
        for labelling, line in {one.labelling: one for one in run.labels().current}.items():
            if labelling and (asked := line.asked):
                results = [result for result in run.results if is_judged(result, asked.episodes)]
                found[labelling, tuple(sorted(asked.labels))].append(summarise(run, results, labelling, asked))
                last[labelling] = max(last.get(labelling, ""), line.at)
    in_order = sorted(found, key=lambda key: (last[key[0]], key))
    return [against_first_arm(found[key], (run.study for run in runs)) for key in in_order]


def against_first_arm(summaries: Sequence[LabelSummary], studies: Iterable[StudyRecord | None]) -> list[LabelSummary]:
    """Returns the summaries of one judge and rubric, with a `difference` in those of a study's later arms."""
    by_id = {one.run_id: one for one in summaries}
    bases = {run.run_id: by_id.get(base.run_id) for study in studies if study for base, run in study.pairs()}

    def compared(one: LabelSummary, base: LabelSummary) -> LabelSummary:
        labels = {
            label: structs.replace(own, difference=_difference(own.share, base.labels[label].share))
            for label, own in one.labels.items()
        }
        return structs.replace(one, labels=labels)

    return [compared(one, base) if (base := bases.get(one.run_id)) else one for one in summaries]


def _difference(share: Estimate | None, base: Estimate | None) -> Estimate | None:
    """Returns Newcombe's interval. It is unpaired, because other episodes may have failed in each arm."""
    if share is None or base is None:
        return None
    value = share.value - base.value
    below = math.hypot(share.value - share.low, base.high - base.value)
    above = math.hypot(share.high - share.value, base.value - base.low)
    return Estimate(value, value - below, value + above, share.too_few or base.too_few)


def _share_of(label: str, meaning: str, given: Mapping[int, Label], scenarios: Mapping[int, object]) -> LabelShare:
    """Pools the domains, so that the share is that of the counts. The interval is clustered by scenario."""
    share = Share()
    for sequence, one in given.items():
        share.add("", scenarios[sequence], one.label == label)
    having = [one for one in given.values() if one.label == label]
    # The first in the run's order, which is drawn by chance, so that nobody has picked them.
    quotes = [Quote(one.sequence, one.quote) for one in having if one.quote][:_QUOTES]
    return LabelShare(meaning, len(having), share.estimate(), quotes)


def _agreement(given: Mapping[int, Label], tags: Sequence[Label], asked: Asked) -> Agreement | None:
    """Compares the judge with each tag. For kappa, the tags of an episode share its weight."""
    tagged: dict[int, list[str | None]] = defaultdict(list)
    for tag in tags:
        if tag.label in asked.labels and tag.sequence in given:
            tagged[tag.sequence].append(tag.label)
    if not tagged:
        return None
    disagreements = sorted(sequence for sequence, own in tagged.items() if set(own) != {given[sequence].label})
    count = len(tagged)
    judges = Counter(given[sequence].label for sequence in tagged)
    observed = fmean(own.count(given[sequence].label) / len(own) for sequence, own in tagged.items())
    by_chance = fmean(fmean(judges[tag] / count for tag in own) for own in tagged.values())
    kappa = (observed - by_chance) / (1 - by_chance) if by_chance < 1 else None
    return Agreement(count, count - len(disagreements), kappa, disagreements)
