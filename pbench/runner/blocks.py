"""Decides when a provider has blocked an episode, and whether that block is final.

A provider can withdraw an account's access for a while, and then blocks every request in the same words as it blocks
one. So a block is final only once a later request has been answered.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from pbench.models.model import Fault, Halt
from pbench.protocol.types import EpisodeKey, Mark, Reply

_LONG_STREAK = 30  # blocks with no answer between them
_FEWEST_SCENARIOS = 3  # since one scenario may be blocked in every category and repeat


def second_filtering(previous: Reply | None, reply: Reply) -> Fault | None:
    """Returns a block if both replies were filtered, since a classifier will go on objecting to that history."""
    if previous and Mark.FILTERED in previous.marks and Mark.FILTERED in reply.marks:
        reason = reply.filter_reason or reply.finish_reason
        return Fault("blocked", f"The provider filtered two replies in a row: {reason}")
    return None


class _Held(NamedTuple):
    since: float
    record: Callable[[bool], None]  # it is told whether the block is final


class BlockWatch:
    """Holds the blocks of one provider back from the record until it is known whether they are final."""

    def __init__(self) -> None:
        self._held: deque[_Held] = deque()
        self._streak: list[EpisodeKey] = []
        self._last_message = ""

    @property
    def suspects_lockout(self) -> bool:
        """Says whether so much was blocked that no episode should start until those under way have been heard from."""
        streak = self._streak
        return len(streak) >= _LONG_STREAK and len({key.scenario_path for key in streak}) >= _FEWEST_SCENARIOS

    def hold(self, episode: EpisodeKey, fault: Fault, record: Callable[[bool], None], *, is_new: bool) -> None:
        """Takes a block. Only a new one lengthens the streak, so that a resumed run gets past the old ones."""
        self._held.append(_Held(time.monotonic(), record))
        self._streak += [episode] * is_new
        self._last_message = str(fault)

    def on_reply(self, reply: Reply, asked: float) -> None:
        """Records as final the blocks that had come back by the time this reply was `asked` for."""
        if Mark.FILTERED not in reply.marks:
            self._streak.clear()
            while self._held and self._held[0].since <= asked:
                self._held.popleft().record(True)

    def release(self) -> None:
        """Records the blocks that nothing has confirmed, which a resumed run tries again."""
        while self._held:
            self._held.popleft().record(False)

    def lockout(self) -> Halt:
        return Halt(
            "outage",
            f"The provider blocked {len(self._streak)} episodes in a row, so it may have withdrawn access for a while. "
            f"Check the account's mail and notices. Resuming tries them again.\nThe last block: {self._last_message}",
        )
