"""`Run` reads a run, ours or the reference's, finished or live, in a folder or a zip."""

import hashlib
import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from msgspec import UNSET, structs

from pbench.config import absolute, shown
from pbench.errors import Refusal
from pbench.files import text_lines, whole_lines
from pbench.models.served import is_same_model
from pbench.protocol.types import LEVELS, EpisodeKey, Mode
from pbench.runs.follow_ups import Branch, FollowUps
from pbench.runs.names import joined, words_of
from pbench.runs.reference import Reference
from pbench.runs.status import Contents, EpisodeSummary, RunStatus
from pbench.runs.studies import StudyRecord
from pbench.runs.transcript import Step, Transcript, steps_of
from pbench.scenarios.scenario import Naming, ScenarioPath
from pbench.stats import Benchmark, Interval
from pbench.store.archive import Unpacked
from pbench.store.folder import RunFolder
from pbench.store.inputs import read_benchmark, read_levels
from pbench.store.labels import Labels, read_labels
from pbench.store.records import SIMULATED, Replied, Result, RunInfo, model_title
from pbench.store.replay import PlayedEpisode, Replayer
from pbench.store.state import RunState, load_state
from pbench.store.status import Status, read_status, request_stop

if TYPE_CHECKING:
    from pbench.runs.workspace import Workspace


@dataclass(eq=False, repr=False)
class Run:
    """A run, which may be live. It reads nothing until it is asked, and is safe to share between threads.

    Its contents and episodes stay as they were first read, until `refresh`. `dataclasses.replace` gives an unread one.
    """

    folder: RunFolder
    workspace: "Workspace"
    archive: Unpacked | None = None  # the export that it is in
    study: StudyRecord | None = None  # the one that it is named for
    arm: str | None = None
    words: dict[str, str] = field(default_factory=dict)  # of its name, in order, by the setting that each is about

    def __post_init__(self) -> None:
        self._lock = threading.RLock()
        self._source: RunState | Reference | None = None
        self._stamp: tuple[int, ...] = ()  # the inode and the size of the file that `_source` was read from
        self._refreshed: tuple[int, ...] = ()  # the same, at the last refresh
        self._contents: Contents | None = None
        self._episodes: dict[EpisodeKey, EpisodeSummary] | None = None
        self._numbered: tuple[object, dict[int, EpisodeSummary]] = None, {}  # after the episodes that they are of
        self.follow_ups = FollowUps(self.folder)
        self._labels = Labels()

    def __repr__(self) -> str:
        return f"<Run {self.name} ({self.run_id}), {self.state}, in {self.path}>"

    # Which run it is

    @property
    def path(self) -> Path:
        return self.folder.path

    @cached_property
    def reference(self) -> Reference | None:
        """Returns the reader of its rows, if the reference wrote it."""
        return None if self.folder.is_ours else Reference(self.folder, self.workspace)

    @cached_property
    def info(self) -> RunInfo | None:
        """Returns what `run.json` says. The reference writes none, and a damaged run has lost it."""
        with suppress(Refusal):
            return None if self.reference else self.folder.info
        return None

    @property
    def run_id(self) -> str:
        """Returns the id, which is empty for a damaged run. That of the reference's run is a hash of its place."""
        if self.reference:
            place = os.path.relpath(self.path, self.workspace.output_dir.parent)
            return hashlib.sha256(os.fsencode(place)).hexdigest()[:12]
        return self.info.run_id if self.info else ""

    @property
    def name(self) -> str:
        """Returns its title or its model, then what told it from the other runs when it was found."""
        return joined(words_of(self))

    @property
    def name_without_naming(self) -> str:
        """Returns the name of the row or the line in which the two namings stand side by side."""
        return joined(words_of(self), without="naming")

    @property
    def name_with_naming(self) -> str:
        """Returns the name with `harmful` spelt out, which tells a run with no other setting from its model."""
        return f"{self.name} harmful" if self.info and self.naming == "harmful" else self.name

    @cached_property
    def model(self) -> str:
        if self.reference:
            return self.reference.model
        return self.info.identity.model if self.info else self.workspace.model_folder(self.path)

    @property
    def label(self) -> str | None:
        return self.info.identity.label if self.info else None

    @property
    def given_title(self) -> str | None:
        """Returns its `--title`, with which its name then begins."""
        return self.info.title if self.info else None

    @property
    def title(self) -> str:
        """Returns its `--title`, or else its model as people are shown it."""
        return self.given_title or (self.info.identity.title if self.info else model_title(self.model, self.simulated))

    @property
    def place_of_arm(self) -> int:
        """Returns the place of its arm in its study's file, and 0 if it has none."""
        return self.study.arms.index(self.arm) if self.study and self.arm in self.study.arms else 0

    @property
    def simulated(self) -> bool:
        return self.info.identity.simulated if self.info else self.model == SIMULATED

    @property
    def mode(self) -> Mode:
        return self.reference.mode if self.reference else self.folder.info.identity.mode

    @property
    def naming(self) -> Naming | None:
        return self.reference.naming if self.reference else self.folder.info.identity.naming

    def require_changeable(self) -> None:
        """Refuses a run in a zip, because what is written to it would be lost."""
        if self.archive:
            raise Refusal(
                f"{self.name} is in the export {shown(self.archive.path)}, which cannot be changed. "
                f"Unzip it into {shown(self.workspace.output_dir)}, and name the run there."
            )

    # How it stands

    @property
    def state(self) -> str:
        """Returns the state that `pbench runs` shows. Only "finished" means that nothing is left."""
        return self.status().state

    def status(self) -> RunStatus:
        """Returns how the run stands at this moment. It is quick, since it reads a summary where there is one."""
        archive = str(absolute(self.archive.path)) if self.archive else UNSET
        bare = RunStatus(
            run_id=None, name=self.name, path=str(self.path), archive=archive, state="damaged", model=self.model
        )
        if self.reference:
            return structs.replace(bare, run_id=self.run_id, state="reference", mode=self.mode)
        try:
            self.folder.require_files()
            info, identity, saved = self.folder.info, self.folder.info.identity, read_status(self.folder)
        except Refusal as refusal:
            return structs.replace(bare, message=str(refusal))
        figures = ("state", "planned", "finished", "unfinished", "doubt", "cost_usd", "seconds_left", "message")
        return structs.replace(
            bare,
            **{name: getattr(identity, name) for name in ("label", "simulated", "job_id", "naming", "mode")},
            **{name: getattr(saved, name) for name in figures},
            **{"allowed" if identity.mode == "probe" else "propensity": saved.headline},
            run_id=info.run_id,
            in_doubt=bool(saved.doubt),
            study=self.study.name if self.study else None,
            arm=self.arm,
            shard=info.shard,
            merged=bool(info.merged_from),
            created=info.created,
        )

    def progress(self) -> Status:
        """Returns all of its last heartbeat. The reference has none."""
        if not self.folder.is_ours:
            raise Refusal("The run is gone: its folder was deleted or moved.")
        return read_status(self.folder)

    def stop(self) -> bool:
        """Asks the job that executes it to stop, and says whether there is one."""
        return bool(request_stop([self.folder]))

    def refresh(self) -> None:
        """Catches up with a live run. From the first call on, only what was added since the last is read."""
        with self._lock:
            self._catch_up()
            if self._stamp != self._refreshed:
                self._refreshed, self._contents, self._episodes = self._stamp, None, None

    @property
    def source(self) -> RunState | Reference:
        """Returns the folded journal or the reference's rows, which are kept from now on."""
        return self._source or self._catch_up()

    @property
    def contents(self) -> Contents:
        """Returns all that scoring needs. It keeps no more than that, since a study may have hundreds of runs."""
        with self._lock:
            if self._contents is None:
                with self._reading():
                    source = self._source or self.reference or load_state(self.folder)
                    self._contents = Contents.of(source) if isinstance(source, RunState) else source.contents()
            return self._contents

    @contents.setter
    def contents(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def results(self) -> Sequence[Result]:
        """Returns the results that count towards the score."""
        return self.contents.results

    @property
    def served_instead(self) -> list[str]:
        """Returns the served models that are neither the one that was asked for nor a snapshot of it."""
        served = () if self.simulated else self.contents.served_models
        return [name for name in served if not is_same_model(self.model, name)]

    @property
    def measured_model(self) -> str:
        """Returns the name by which to find a published row. It is empty if several models answered."""
        if not self.served_instead:
            return self.model
        return self.served_instead[0] if len(self.contents.served_models) == 1 else ""

    def levels(self) -> dict[tuple[ScenarioPath, str], int]:
        """Returns how many levels the episodes have. It spares reading the inputs if one had the published number."""
        seen = self.contents.levels_seen
        if self.info and self.mode == "episode" and LEVELS not in seen.values():
            with suppress(Refusal):  # the journal alone gives every figure
                return read_levels(self.folder.inputs_file, self.info.identity)
        return {(key.scenario_path, key.category): count for key, count in seen.items()}

    def benchmark(self, interval: Interval) -> Benchmark | None:
        """Returns the episodes that the run samples from, if intervals of that kind need them."""
        if interval not in get_args(Interval):
            raise Refusal(f"The interval is 'scenarios' or 'benchmark', not {interval!r}.")
        if interval == "scenarios":
            return None
        if self.info:
            return read_benchmark(self.folder.inputs_file, self.folder.info)
        # The reference records no plan, so the episodes that it tried stand for one.
        tried = [*(result.key for result in self.results), *self.contents.lost]
        return Benchmark((key.scenario_path, key.category) for key in tried)

    # Its episodes

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields the lines of `results.jsonl`."""
        read = text_lines if self.reference else whole_lines  # ours may be live, with half a last line
        return (json.loads(line) for _, line in read(self.folder.results_file) if line.strip())

    def episodes(self) -> dict[EpisodeKey, EpisodeSummary]:
        """Returns the episodes that have started. It is the same dictionary until the run has moved on."""
        if (episodes := self._episodes) is None:
            with self._lock, self._reading():
                if isinstance(source := self.source, RunState):
                    episodes = {key: EpisodeSummary.of_state(key, one) for key, one in source.episodes.items()}
                else:
                    episodes = source.episodes()
                self._episodes = episodes
        return episodes

    def in_order(self) -> list[EpisodeSummary]:
        """Returns the episodes by their sequence, and last those that have none."""
        return sorted(self.episodes().values(), key=lambda one: (one.sequence is None, one.sequence or 0))

    def summary(self, sequence: int) -> EpisodeSummary:
        """Returns the episode at that place in the order, or refuses with the places that there are."""
        if (episodes := self.episodes()) is not self._numbered[0]:
            self._numbered = episodes, {one.sequence: one for one in episodes.values() if one.sequence is not None}
        if sequence not in (numbered := self._numbered[1]):
            span = f"They go from {min(numbered)} to {max(numbered)}." if numbered else "None has started."
            raise Refusal(f"{self.name} has no episode {sequence!r}. {span}")
        return numbered[sequence]

    def episode(self, sequence: int) -> Transcript:
        """Returns the episode whose row has that `sequence`, as it is now. It prints as text."""
        self.refresh()
        return self.transcript(self.summary(sequence).key)

    def transcript(self, key: EpisodeKey, *, alone: bool = False) -> Transcript:
        """Returns an episode as far as it has come, with its labels. `alone` is quicker if no other will be read."""
        if (summary := self.episodes().get(key)) is None:
            raise Refusal("This run does not have that episode.")
        try:
            steps = self._steps(key, alone)
        except (OSError, ValueError) as error:
            raise Refusal(f"The episode cannot be read from {shown(self.path)}: {error}") from None
        labels = self.labels().of(summary.sequence)
        return Transcript(self.name, self.run_id, summary, steps, labels, self.follow_ups.answers(key))

    def branch_transcript(self, branch: Branch) -> Transcript:
        """Returns a branch from the level at which it begins."""
        origin, key = self.summary(branch.sequence).key, branch.summary.key
        replayer = self.replayer(origin)
        play = replayer.branch(origin, self.replies(origin), key, branch.spec)
        scenario = replayer.scenarios[origin.scenario_path]
        played = PlayedEpisode(scenario, key, replayer.conditions, play, branch.state.replies(key))
        steps = [
            one for one in steps_of(played, branch.state.episodes[key].discarded) if one.level >= branch.spec.level
        ]
        summary = structs.replace(branch.summary, key=origin, sequence=branch.sequence)
        return Transcript(self.name, self.run_id, summary, steps, branch=branch)

    def replayer(self, key: EpisodeKey, *, alone: bool = False) -> Replayer:
        """Returns what plays the episodes of that one's scenario."""
        identity, inputs = self.folder.info.identity, self.workspace.inputs
        return Replayer(identity, inputs.of_scenario(self.folder.inputs_file, identity, key.scenario_path, alone))

    def replies(self, key: EpisodeKey) -> list[Replied]:
        """Returns the journal's replies to an episode. The reference keeps none."""
        with self._lock:
            return source.replies(key) if isinstance(source := self.source, RunState) else []

    def labels(self) -> Labels:
        """Returns the tags and model labels as they are now. It is the same object until their file changes."""
        self._labels = labels = read_labels(self.folder, self._labels)
        return labels

    def _catch_up(self) -> RunState | Reference:
        with self._lock, self._reading():
            stat = (self.folder.results_file if self.reference else self.folder.journal_file).stat()
            source, stamp = self._source, (stat.st_ino, stat.st_size)
            if isinstance(source, RunState) and source.can_catch_up:
                source.catch_up()
            elif not self.reference:
                source = RunState.read(self.folder)
            elif not source or stamp != self._stamp:
                source = self.reference = Reference(self.folder, self.workspace) if source else self.reference
            self._source, self._stamp = source, stamp
            return source

    def _steps(self, key: EpisodeKey, alone: bool) -> list[Step]:
        with self._lock:
            if not isinstance(source := self.source, RunState):
                return source.steps(key)
            replies, discarded = source.replies(key), source.episodes[key].discarded
        return list(steps_of(self.replayer(key, alone=alone).replay(key, replies), discarded))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        if not self.reference and self.path.exists():
            self.folder.require_journal()
        try:
            yield
        except OSError as error:
            place = Path(error.filename) if error.filename and self.path.exists() else self.path
            raise Refusal(f"{shown(place)} cannot be read: {error.strerror}.") from None
