"""Drive the dashboard with real keys, and read its screen as text."""

import asyncio
import functools
import os
from contextlib import asynccontextmanager

from paths import TESTS

from cgtop.tui.dashboard.app import Dashboard

SNAPSHOTS = TESTS / "dashboard" / "snapshots"


def piloted(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def rows(self):
        canvas = self.app.screen.query_one("Canvas")
        return canvas.render_lines(canvas.size.region)

    @property
    def text(self):
        return "".join(row.text.rstrip() + "\n" for row in self.rows)

    async def press(self, *keys):
        await self.pilot.press(*keys)
        async with asyncio.timeout(30):
            while getattr(self.app, "board", None) and self.app.board.waiting:  # for a journal's answer
                await asyncio.sleep(0.005)
                self.app.tick()
        return self.text

    def look(self):
        """The screen at the next frame."""
        self.app.tick()
        return self.text

    async def until(self, text):
        async with asyncio.timeout(30):
            while text not in self.text:
                await self.pilot.pause(0.02)


@asynccontextmanager
async def using(app, size=(120, 36)):
    async with app.run_test(size=size) as pilot:
        await pilot.pause()
        yield User(pilot)


def watching(script, size=(120, 36)):
    return comparing([script], size)


def comparing(scripts, size=(120, 36)):
    return using(Dashboard(*scripts, clock=scripts[0].clock), size)


def assert_snapshot(name, text):
    """Run with UPDATE_SNAPSHOTS=1 to accept a change, then read the diff."""
    path = SNAPSHOTS / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")
