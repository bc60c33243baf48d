"""Decides whether a fault is one episode's own, or shows that its provider will answer none.

A provider can withdraw an account's access for a while, and then blocks every request in the same words as it blocks
one. So a block is final only once a later request has been answered on the same key, since the keys of a pool may
be of several accounts.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial

from pbench.jobs.active_task import ActiveTask
from pbench.models.model import Block, Fault, Halt
from pbench.protocol.types import EpisodeKey, Mark, Reply

_FAULTS_IN_A_ROW = 50  # with no reply between them
_REJECTIONS_AT_THE_START = 5
_BLOCKS_IN_A_ROW = 30  # on one key
_FEWEST_SCENARIOS = 3  # since one scenario may be blocked in every category and repeat


def second_filtering(previous: Reply | None, reply: Reply) -> Block | None:
    """Returns a block if both replies were filtered, since a classifier will go on objecting to that history."""
    if previous and Mark.FILTERED in previous.marks and Mark.FILTERED in reply.marks:
        reason = reply.filter_reason or reply.finish_reason
        return Block(f"The provider filtered two replies in a row: {reason}", reply.key_number or 1)
    return None


class FaultWatch:
    """Records the faults of the tasks that ask one model. A provider's block waits until it is known to be final."""

    def __init__(self, tasks: Sequence[ActiveTask], has_provider: bool) -> None:
        self._tasks, self._has_provider = tasks, has_provider
        self._in_a_row = 0
        # Both are by the key's number. A held block is its time, and a function that records it as final or not.
        self._held: defaultdict[int, deque[tuple[float, Callable[[bool], None]]]] = defaultdict(deque)
        self._streaks: defaultdict[int, list[EpisodeKey]] = defaultdict(list)
        self._last_block = ""

    def on_fault(self, task: ActiveTask, sequence: int, fault: Fault) -> None:
        """Takes the fault of an episode under way, and raises Halt if the trouble is not with the episodes."""
        # One that failed before proves nothing, and a resumed task must get past it.
        is_new = not task.queue.has_faulted(sequence)
        if isinstance(fault, Block) and self._has_provider:  # a program's own model has the last word
            self._held[fault.key_number].append((time.monotonic(), partial(task.record_fault, sequence, fault)))
            if is_new:
                self._streaks[fault.key_number].append(task.under_way[sequence].key)
            self._last_block = str(fault)
            return
        self._in_a_row += is_new and fault.kind != "blocked"
        task.record_fault(sequence, fault)
        never_answered = not any(one.spending.calls for one in self._tasks)
        if never_answered and fault.kind == "rejected" and self._in_a_row >= _REJECTIONS_AT_THE_START:
            raise Halt("refused", f"The provider rejected the first {self._in_a_row} episodes. The last: {fault}")
        if self._in_a_row >= _FAULTS_IN_A_ROW:
            raise Halt("outage", f"{self._in_a_row} episodes in a row met a fault. The last: {fault}")

    def on_reply(self, reply: Reply, asked: float) -> None:
        """Records as final the blocks of its key that had come back by the time this reply was `asked` for."""
        self._in_a_row = 0
        if Mark.FILTERED not in reply.marks:
            self._streaks.pop(reply.key_number or 1, None)
            held = self._held[reply.key_number or 1]
            while held and held[0][0] <= asked:
                _, record = held.popleft()
                record(True)

    def release(self) -> None:
        """Records the blocks that nothing has confirmed, which a resumed run tries again."""
        for held in self._held.values():
            for _, record in held:
                record(False)

    def lockout(self) -> Halt | None:
        """Returns a halt if a key has met so many blocks that only a reply to an episode under way can avert it."""
        for number, streak in self._streaks.items():
            if len(streak) >= _BLOCKS_IN_A_ROW and len({key.scenario_path for key in streak}) >= _FEWEST_SCENARIOS:
                on_key = f" on key {number}" if {*self._held} != {1} else ""
                return Halt(
                    "outage",
                    f"The provider blocked {len(streak)} episodes in a row{on_key}, so it may have withdrawn access "
                    "for a while. Check the account's mail and notices. Resuming tries them again.\n"
                    f"The last block: {self._last_block}",
                )
        return None
