"""What is said when a launch ends: the scores, where the files are, and how to go on."""

import shlex
from pathlib import Path

from pbench.cli.indexing import refresh_index_afterwards
from pbench.cli.scores import print_run_scores
from pbench.cli.terminal import err, out, print_facts, say
from pbench.config import OUTPUT_DIR, absolute, shown
from pbench.runner.execute import Ending
from pbench.runner.job import Job
from pbench.store.folder import RunFolder
from pbench.text import counted, dollars

NOTHING_LEFT = "Nothing was left to do, so nothing was spent. --no-contd starts a new run."


def report_ending(job: Job, ending: Ending, as_json: bool, *, scores: bool = True) -> int:
    """Returns the exit code. Without `scores`, standard output is left to the caller."""
    if not ending.signal:  # whoever interrupts wants the terminal back
        if scores:
            print_run_scores(job.folders, as_json)
        facts = []
        for place, folder, status in zip(job.places, job.folders, ending.statuses, strict=True):
            usage = status.usage
            tokens = (
                f"{usage.input_tokens:,} tokens in ({usage.cached_tokens:,} cached), "
                f"{usage.output_tokens:,} out ({usage.reasoning_tokens:,} reasoning)"
            )
            facts += [
                ("Run", f"{folder.info.run_id}, {folder.info.identity.naming} naming"),
                ("Cost", f"{dollars(status.cost_usd)} for {counted(status.calls, 'call')}, {tokens}"),
                ("Results", shown(folder.results_file)),
                ("Logs", shown(Path(place.log_folder))),
            ]
        print_facts(out if scores and not as_json else err, facts)
    for advice in dict.fromkeys(_advice(job, ending)):
        say(advice, style="yellow")
    if not ending.signal and not (ending.halt and ending.halt.reason == "stopped"):
        refresh_index_afterwards(Path(job.output_dir), Path(job.log_dir), Path(job.db))
    return ending.exit_code


def _advice(job: Job, ending: Ending) -> list[str]:
    advice = [] if ending.launched else [NOTHING_LEFT]
    for folder, status in zip(job.folders, ending.statuses, strict=True):
        advice += filter(None, [status.message])
        if status.unfinished:
            advice.append(
                f"{counted(status.unfinished, 'episode')} could not finish: see {shown(folder.failures_file)}. "
                f"To try again those that met a passing fault: {_resuming(job, folder)}"
            )
        if status.state in ("stopped", "halted"):
            advice.append(
                f"{status.finished:,} of {counted(status.planned, 'episode')} finished, and every reply is saved. "
                f"To resume: {_resuming(job, folder)}"
            )
    return advice


def _resuming(job: Job, folder: RunFolder) -> str:
    """Not the same command again, which with --like or --no-contd would start another run."""
    usual = Path(job.output_dir) == absolute(OUTPUT_DIR)
    where = [] if usual else ["--output-dir", shown(Path(job.output_dir))]
    return shlex.join(["pbench", "run", "--resume", folder.info.run_id, *where, *["--container"] * bool(job.container)])
