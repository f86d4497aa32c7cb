"""Several runs in one dashboard."""

import numpy as np
import scripted_run as runs
from piloting import comparing, piloted

from cgtop.core.protocol import events as ev
from cgtop.core.runs.feed import Link

NARROW = (80, 24)


def legend(text):
    rows = text.splitlines()[2:]
    return [
        row.replace("▶", "").split() for row in rows[: next(y for y, r in enumerate(rows) if r[0] == "╭")]
    ]


def level(name, loss, steps=1000, seconds=1.0, **config):
    script = runs.recorded(runs.built(name), **config) if config else runs.built(name)
    return script.steps(loss=np.full(steps, loss), after=seconds)


def rows_of(text, mark):
    chart = text[text.index("╭─ loss") :].splitlines()[1:]
    return {y: row.rindex(mark) for y, row in enumerate(chart) if row[0] == "│" and mark in row[9:]}


@piloted
async def test_each_curve_carries_its_mark_and_ends_where_its_run_does():
    scripts = [level("high", 30, seconds=4), level("middle", 20, 500, seconds=8), level("low", 10, seconds=2)]
    async with comparing(scripts, NARROW) as user:
        (high,), (middle,), (low,) = (rows_of(user.text, mark).items() for mark in "123")
        assert high[0] < middle[0] < low[0] and abs(middle[1] - 43) <= 1
        (high,), (low,) = (rows_of(await user.press("x"), "1").values(), rows_of(user.text, "3").values())
        assert abs(high - 43) <= 1 and abs(low - 26) <= 1


@piloted
async def test_the_legend_has_only_the_settings_that_differ_and_counts_those_without_room():
    scripts = [level("a", 1, lr=0.1, seed=1), level("b", 1, lr=0.2, seed=1), level("old", 1)]
    async with comparing(scripts, NARROW) as user:
        heading, *rows = legend(user.text)
        assert heading[:3] == ["run", "lr", "loss"] and [row[3] for row in rows] == ["0.1", "0.2", "?"]
    scripts = [level(name, 1, **{f"setting_{k}": name for k in range(9)}) for name in "ab"]
    async with comparing(scripts, NARROW) as user:
        heading = legend(user.text)[0]
        assert f"+{9 - sum(word.startswith('setting') for word in heading)}" in heading
        assert "setting_8" in await user.press("i", "pagedown") and "1 a · 2 b" in user.text


@piloted
async def test_the_cursor_reads_every_run_and_validation_has_its_own_chart():
    scripts = runs.sweep()
    losses = [np.concatenate([e.rows[:, 0] for e in s.journal if isinstance(e, ev.Steps)]) for s in scripts]
    async with comparing(scripts) as user:
        rows = legend(await user.press(*":1234", "enter"))[1:]
        assert [np.float32(row[5]) for row in rows] == [loss[1233] for loss in losses]
        assert ["*" in row for row in rows] == [False, False, True]
        rows = legend(await user.press("x", "3"))[1:]  # 1.234 s into each run
        assert [int(row[-2].replace(",", "")) for row in rows] == [1233, 616, 411]
        assert "╭─ val loss ─" in await user.press("x", "escape", "tab")
        assert [row[5] for row in legend(user.text)[1:]] == ["0.76", "0.65", "0.56"]


@piloted
async def test_keys_steer_only_the_marked_run_and_say_which():
    first, finished, third = scripts = runs.sweep()
    async with comparing(scripts, NARROW) as user:
        assert "m-1: Switching to eager" in await user.press("m")
        assert "m-2: The run has ended" in await user.press("down", "c")
        assert (await user.press("o", "3", "space")).startswith(" ▶ 3 m-3") and "m-3: Pausing" in user.text
        assert "New lr for m-3 (now 0.03)" in await user.press("escape", "L")
        assert "m-1" not in await user.press("1", "enter", "enter") and "━ graph ━" in user.text
        assert "m-1" in await user.press("escape")
        assert "Stop m-3" in await user.press("q") and "The other runs go on" in user.text
        await user.press("s")
        assert user.app.return_code is None
        third.add(ev.StatusChanged, "stopped")
        user.app.tick()
        assert user.app.return_code == 0
    assert (first.sent, finished.sent, third.sent) == (["eager"], [], ["pause", "lr", "stop"])


@piloted
async def test_trouble_in_one_run_shows_in_the_legend_and_closes_nothing():
    scripts = [
        *runs.sweep(2),
        runs.starting("bad").add(ev.StatusChanged, "failed", "no class", bad_config=True),
    ]
    scripts[0].link = Link("reconnecting", host="box")
    async with comparing(scripts, NARROW) as user:
        assert [row[1:3] for row in legend(await user.press("2"))[1:]] == [
            ["box:m-1", "reconnecting"],
            ["m-2", "finished"],
            ["bad", "failed"],
        ]
        assert "no class" in await user.press("3", "x", "n", "z") and user.app.return_code is None


@piloted
async def test_more_runs_than_rows_are_counted_and_reached():
    async with comparing([level(f"run{k}", k) for k in range(14)], NARROW) as user:
        assert (
            "1-8 of 14" in user.text and "7-14 of 14" in await user.press("up") and "▶ E run13" in user.text
        )
