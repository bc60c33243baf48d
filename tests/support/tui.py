"""Drive the TUI, and see what a person would."""

import asyncio
import time
from contextlib import asynccontextmanager

from pbench_tui.app import PbenchApp
from pbench_tui.workspace import Workspace

_DEADLINE = 90  # seconds


def screen_text(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def until(pilot, holds, what="It"):
    """Waits for a condition. The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + _DEADLINE
    await pilot.pause()
    while not holds():
        assert time.monotonic() < deadline, f"{what} never appeared on:\n{screen_text(pilot.app)}"
        await asyncio.sleep(0.05)
        await pilot.pause()


async def see(pilot, *texts):
    """Waits for all of `texts` to be on the screen, and returns the screen."""
    await until(pilot, lambda: all(text in " ".join(screen_text(pilot.app).split()) for text in texts), texts)
    return screen_text(pilot.app)


@asynccontextmanager
async def tui(size=(80, 24)):
    async with PbenchApp(Workspace()).run_test(size=size, notifications=True) as pilot:
        yield pilot
