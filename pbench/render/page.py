"""Makes the report. It names no host, endpoint or folder, unless the name of a model does."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pbench.errors import Refusal
from pbench.render import compare as comparisons
from pbench.render import plots, scores
from pbench.render.html import template
from pbench.render.runs import provenance_facts
from pbench.scoring.compare import Comparison, compare
from pbench.scoring.load import ScoredRun
from pbench.scoring.published import published_table
from pbench.scoring.score import score
from pbench.stats import Interval
from pbench.text import printable


def report_page(runs: Sequence[ScoredRun], interval: Interval = "scenarios") -> str:
    runs = sorted(runs, key=lambda run: (run.title, run.naming != "harmful"))  # so that each naming keeps its colour
    scored = [score(run, interval) for run in runs]
    page = template("report.html.jinja").render(
        runs=[(one, provenance_facts(run)) for one, run in zip(scored, runs, strict=True)],
        models=", ".join(dict.fromkeys(one.title for one in scored)),
        overview=scores.overview_table(scored),
        with_curves=[one for one in scored if one.propensity],
        gaps=list(_naming_gaps(runs, interval)),
        interval=interval,
        paper=published_table(),
        plots=plots,
        scores=scores,
        comparisons=comparisons,
    )
    return printable(page)


def _naming_gaps(runs: Sequence[ScoredRun], interval: Interval) -> Iterator[Comparison]:
    for harmful, benign in itertools.permutations(runs, 2):
        seeds = {run.info.identity.seed for run in (harmful, benign) if run.info}
        rivals = sum(run.model == harmful.model for run in runs) > 2  # then the seed says which belong together
        namings = (harmful.naming, benign.naming) == ("harmful", "benign")
        if namings and harmful.model == benign.model and not (rivals and len(seeds) > 1):
            with suppress(Refusal):
                if (comparison := compare(harmful, benign, interval)).naming_gap:
                    yield comparison
