from pathlib import Path

import scripted_run as runs
from piloting import assert_snapshot, piloted, using

from cgtop.core.runs.listing import RunEntry
from cgtop.tui.dashboard.picker import Picker

GPUS = (runs.h100(0), runs.h100(1, utilization=0.0, power=71.0), runs.h100(2, utilization=None))


def entry(name, status, step, mode="graph", backend="cuda", age=0):
    return RunEntry(name, status, step, mode, 300_000, 0.0113, "gpu17", runs.START - age, Path(name), backend)


RUNS = [
    entry("gpt", "running", 41_230),
    entry("linear", "finished", 300_000, backend="cpu tape", age=4000),
    entry("[/x]\x1b[2J", "failed", 12, "eager", age=200_000),
]


def picker(list_runs, gpus=GPUS, problem=""):
    return Picker(list_runs, lambda: (gpus, problem), lambda: runs.START)


@piloted
async def test_runs_are_listed_beside_every_gpu_and_enter_picks_one():
    async with using(picker(lambda: RUNS), (124, 14)) as user:
        await user.until("H100")
        assert_snapshot("picker_wide", await user.press("down"))
        await user.pilot.resize_terminal(80, 14)
        assert_snapshot("picker_narrow", await user.press("down", "down", "up"))
        await user.pilot.press("enter")
    assert user.app.return_value == RUNS[1]


@piloted
async def test_the_cursor_stays_on_its_run_when_the_list_changes():
    listed = list(RUNS)
    async with using(picker(listed.copy), (20, 5)) as user:
        await user.until("gpt")
        listed.insert(0, entry("new", "starting", 0))
        await user.until("new")
        await user.pilot.press("enter")
    assert user.app.return_value == RUNS[0]


@piloted
async def test_with_no_runs_it_says_how_to_start_one():
    async with using(picker(list, (), "no NVIDIA driver"), (80, 24)) as user:
        await user.until("no NVIDIA driver")
        assert "cgtop demo" in await user.press("down", "enter")
        await user.pilot.press("q")
    assert user.app.return_code == 0 and user.app.return_value is None


@piloted
async def test_a_runs_folder_that_cannot_be_read_is_explained():
    def unreadable():
        raise PermissionError(13, "Permission denied", "/runs")

    async with using(picker(unreadable)) as user:
        await user.until("Permission denied: '/runs'")
