"""The picker and the hosts screen, with real keys."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import scripted_run as runs
from piloting import assert_snapshot, piloted, using

from cgtop.core.runs.listing import RunEntry
from cgtop.core.runs.sifting import Sieve
from cgtop.core.runs.watching import HostReport, LocalWatcher
from cgtop.tui.dashboard.picker import Picker

GPUS = (runs.h100(0), runs.h100(1, utilization=0.0, power=71.0), runs.h100(2, utilization=None))
SIZES = {"narrow": (80, 24), "wide": (120, 36)}


def entry(name, status, step, lr=None, best=None, age=0, remote="", **fields):
    settings = lr and {"model.class_path": "nets.GPT", "optimizer.init_args.lr": lr}
    usual = RunEntry(
        name, status, step, "graph", 300_000, 0.0113, "gpu17", runs.START - age, Path(name), "cuda"
    )
    figures = {
        "best_validation": best,
        "last_validation": best and best + 0.1,
        "steps_per_second": lr and 812.0,
    }
    return replace(usual, criterion="loss", settings=settings, remote=remote, **figures | fields)


RUNS = (
    entry("gpt", "running", 41_230, 3e-4, 0.52),
    entry("gpt-2", "finished", 300_000, 1e-3, 0.31, age=4000),
    entry("gpt-3", "stopped", 9_000, 0.01, 0.77, age=9000),
    entry("linear", "finished", 300_000, backend="cpu tape", age=90_000),
    entry("[/x]\x1b[2J", "failed", 12, mode="eager", age=200_000),
)
HERE = HostReport("", "live", "", RUNS, GPUS)
HOSTS = (
    HostReport(
        "gpu1",
        "live",
        "",
        (entry("gpt", "running", 41_230, 3e-4, 0.52, remote="gpu1"),),
        tuple(map(runs.h100, range(8))),
    ),
    HostReport(
        "gpu2", "slow", "no answer for 7 s", (entry("gpt", "running", 800, 0.01, 0.9, 7, "gpu2"),), GPUS
    ),
    HostReport(
        "gpu3", "down", "cannot reach gpu3: ssh: connect to host gpu3 port 22: \x1b[2JNo route to host"
    ),
    HostReport(
        "gpu4", "live", "", (entry("old", "finished", 300_000, age=500, remote="gpu4"),), GPUS[:2], "", True
    ),
)


def picker(*reports):
    watchers = [SimpleNamespace(report=report) for report in reports]
    return Picker(watchers, Sieve(), lambda: runs.START), watchers


@pytest.mark.parametrize("colour", [True, False])
@pytest.mark.parametrize("size", SIZES)
@piloted
async def test_runs_are_sorted_filtered_marked_and_picked(size, colour, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1") if not colour else None
    async with using(picker(HERE)[0], SIZES[size]) as user:
        assert_snapshot(f"picker_{size}", await user.press("s", "space", "down"))
        assert_snapshot(f"picker_filter_{size}", await user.press(*"/lr=1e-2q", "backspace"))
        await user.press("enter", "space")
        await user.pilot.press("enter")
    assert user.app.return_value == [RUNS[1], RUNS[2]]


@pytest.mark.parametrize("colour", [True, False])
@pytest.mark.parametrize("size", SIZES)
@piloted
async def test_hosts_show_their_state_gpus_and_runs(size, colour, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1") if not colour else None
    async with using(picker(*HOSTS)[0], SIZES[size]) as user:
        assert_snapshot(f"hosts_{size}", await user.press("down"))
        assert "gpu2 does not answer" in await user.press("enter")
        await user.pilot.press("down", "enter")
    assert user.app.return_value == [HOSTS[3].runs[0]]


@piloted
async def test_hosts_that_do_not_fit_are_counted_and_can_be_scrolled_to():
    many = [replace(HOSTS[0], host=f"box{number}", runs=()) for number in range(20)]
    async with using(picker(*many)[0], (80, 24)) as user:
        assert "11 more rows" in user.text and "box19" not in user.text
        assert "box19" in await user.press("g", "end")
        assert "have no runs" in await user.press("escape")


@piloted
async def test_the_order_turns_round_and_escape_undoes_one_thing_at_a_time():
    async with using(picker(HERE)[0], (80, 24)) as user:
        screen = await user.press("s", "r")
        assert screen.index("gpt-3") < screen.index("gpt-2") < screen.index("linear")
        assert "3 of 5 runs · /gpt · 3 marked" in await user.press(*"/gpt", "enter", "a")
        assert "No run matches" in await user.press(*"/zz", "enter")
        assert "5 runs · 3 marked" in await user.press("escape")
        assert "marked" not in await user.press("escape")
        await user.pilot.press("escape")
    assert user.app.return_code == 0 and user.app.return_value is None


@piloted
async def test_the_cursor_stays_on_its_run_when_the_list_changes():
    app, (watcher,) = picker(HERE)
    async with using(app, (20, 5)) as user:
        watcher.report = replace(HERE, runs=(entry("new", "starting", 0), *RUNS))
        await user.until("new")
        await user.pilot.press("enter")
    assert user.app.return_value == [RUNS[0]]


@piloted
async def test_with_no_runs_it_says_how_to_start_one():
    async with using(picker(HostReport("", "live", gpu_problem="no NVIDIA driver"))[0], (80, 24)) as user:
        screen = await user.press("down", "space", "a", "enter")
        assert "cgtop demo" in screen and "no NVIDIA driver" in screen
        await user.pilot.press("q")
    assert user.app.return_code == 0 and user.app.return_value is None


@piloted
async def test_a_runs_folder_that_cannot_be_read_is_explained(cgtop_home):
    cgtop_home.touch()
    watcher = LocalWatcher(once=True)
    async with using(Picker([watcher], Sieve())) as user:
        await user.until("cannot list")
