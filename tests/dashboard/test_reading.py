"""The cursor, zoom, jumps and axes, against the numbers that the run was given."""

import re

import numpy as np
import pytest
import scripted_run as runs
from piloting import piloted, watching

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.excerpts import Excerpt

NARROW = (80, 24)
STEPS = np.arange(1, 200_001)
LOSS = (0.1 + 3 / (1 + STEPS / 300) + np.random.default_rng(0).normal(0, 0.005, len(STEPS))).astype("f4")


def long_run(changes=(), **columns):
    loss, script = LOSS.copy(), runs.built()
    for step, value in dict(changes).items():
        loss[step - 1] = value
    for at in range(0, len(loss), 20_000):
        script.steps(
            loss=loss[at : at + 20_000], **{k: v[at : at + 20_000] for k, v in columns.items()}, after=1
        )
    return script


def cursor(text):
    return int(re.search(r"[─╰] step ([\d,]+) ", text)[1].replace(",", ""))


def value(text, name="loss"):
    return np.float32(re.search(rf"╭─ (?:▶ )?{name} (\S+)", text)[1])


def go_to(step):
    return [":", *str(step), "enter"]


@piloted
async def test_the_cursor_gives_every_charts_exact_value_at_any_zoom():
    async with watching(long_run(lr=STEPS / 1e6, grad_norm=LOSS * 3)) as user:
        assert cursor(await user.press("left")) == 200_000
        for keys in (["left"], ["shift+left"], go_to(1234), ["plus"] * 3, ["right"], ["z", "left"], ["home"]):
            step = cursor(text := await user.press(*keys))
            assert value(text) == LOSS[step - 1] and value(text, "grad norm") == (LOSS * 3)[step - 1]
            assert value(text, "lr") == np.float32(step / 1e6)
        assert step == 1 and "┊" in text and "┊" not in await user.press("escape")


@piloted
async def test_zoom_keeps_the_cursor_and_pans_to_both_ends():
    script = long_run()
    async with watching(script, NARROW) as user:
        whole = user.text
        assert "The whole run is shown" in await user.press("right_square_bracket")
        text = await user.press(*go_to("2.5k"), "z")
        assert cursor(text) == 2500 and "50 steps" in text and "─ 2,480 ─" in text
        assert cursor(await user.press("right", "right")) == 2502
        assert cursor(await user.press("right_square_bracket")) == 2527
        assert cursor(await user.press("minus", "minus")) == 2527 and "300 steps" in user.text
        assert cursor(await user.press("home", "left_square_bracket", "left")) == 1
        assert "last 300" in await user.press("end")
        script.now += 5
        assert (await user.press("0")).splitlines()[2:] == whole.splitlines()[2:]


@piloted
async def test_a_window_that_was_moved_stands_still_while_the_run_goes_on():
    script = runs.trained()
    async with watching(script, NARROW) as user:
        ruler = (await user.press("plus", "left_square_bracket")).splitlines()[11]
        script.train(5000)
        assert user.look().splitlines()[11] == ruler and "─ 30k ─" in ruler


@piloted
async def test_n_finds_each_spike_at_its_step_though_the_history_has_only_buckets():
    spikes = {40: 3.2, 900: 1.1, 77_777: 0.3, 77_800: 0.4, 199_990: 5.0}
    async with watching(long_run(spikes), NARROW) as user:
        for step, height in spikes.items():
            text = await user.press("n")
            assert (cursor(text), value(text)) == (step, np.float32(height))
        assert "No later spike of loss" in await user.press("n")
        assert cursor(await user.press("N", "N", "N")) == 900
        assert cursor(await user.press("z", "n")) == 77_777 and "50 steps" in user.text


@piloted
async def test_f_chooses_nan_skips_or_captures_and_a_stretch_counts_once():
    broken = {5: np.inf} | dict.fromkeys(range(50_001, 53_000), np.nan) | {53_010: np.nan}
    script = long_run(broken, skipped=np.isin(STEPS, [300, 301, 302, 120_000]))
    script.add(ev.Captured, 3, 9, 0, 0.1).add(ev.Captured, 90_000, 9, 0, 0.1)
    async with watching(script, NARROW) as user:
        for target, steps in (
            ("NaN", [5, 50_001, 53_010]),
            ("skip", [300, 120_000]),
            ("capture", [4, 90_001]),
        ):
            assert f"n goes to the next {target}" in await user.press("f", "escape")
            assert [cursor(await user.press("n")) for _ in steps] == steps
            assert f"No later {target}" in await user.press("n")
            assert cursor(await user.press("N")) == steps[-2]
        assert "loss not finite" in await user.press(*go_to(51_000))


@piloted
async def test_without_the_journal_values_are_marked_as_rough_and_the_reason_is_given():
    script = long_run({77_777: 9})
    script.ask = lambda query: script.add(Excerpt, query, problem="cgtop on box is too old")
    async with watching(script, NARROW) as user:
        text = await user.press("n")
        assert 77_777 - 256 < cursor(text) <= 77_777 and "≈" in text and "too old" in text
        assert "steps a point" in await user.press("z")
        assert "No times: cgtop on box is too old" in await user.press("0", "x") and "─ 150k ─" in user.text


@piloted
async def test_a_metric_logged_now_and_then_is_read_at_its_own_step_and_has_no_gaps():
    script = runs.built()
    for _ in range(60):
        script.steps(loss=LOSS[script.step : script.step + 99]).steps(loss=[1], rare=(script.step + 1) / 7)
    async with watching(script, NARROW) as user:
        text = await user.press("tab", *go_to(1250))
        assert value(text, "rare") == np.float32(1200 / 7) and "at 1,200" in text
        assert "!" not in text and "finite" not in text
        rows = [row[7:-2] for row in (await user.press("escape")).splitlines()[3:10]]
        assert all(any(row[x] != " " for row in rows) for x in range(2, len(rows[0])))
        assert " at " not in (await user.press(*go_to(1300))).splitlines()[2]


@piloted
async def test_steps_whose_numbers_leave_gaps_are_found_and_read():
    script = runs.built()
    for at in range(1, 5000):
        script.step = at * 20 - 1
        script.steps(loss=[9 if at == 1003 else LOSS[at]])
    async with watching(script, NARROW) as user:
        assert (cursor(await user.press("n")), value(user.text)) == (20_060, 9)
        assert value(await user.press(*go_to(3050))) == LOSS[152] and "at 3,040" in user.text


@piloted
async def test_smoothing_has_four_levels_and_changes_no_value():
    async with watching(runs.built().steps(loss=np.tile([1, 2], 40)), NARROW) as user:
        screens = [await user.press("left", "s"), await user.press("s"), await user.press("s")]
        assert [re.search(r"smoothing (\w+)", each)[1] for each in screens] == ["medium", "heavy", "off"]
        assert {value(each) for each in screens} == {2} and len(
            {each.splitlines()[6] for each in screens}
        ) > 1
        assert "smoothing" not in await user.press("s")


@piloted
async def test_by_time_a_slow_stretch_is_as_wide_as_it_was_long():
    script = runs.built()
    for _ in range(10):
        script.steps(loss=LOSS[:900], after=1)
    for _ in range(10):
        script.steps(runs.EAGER, loss=LOSS[:100], after=3)

    def eager_share(text):
        timeline = next(row for row in text.splitlines() if "━ graph ━" in row).strip("│ ")
        return 1 - timeline.rindex("━") / len(timeline)

    async with watching(script, NARROW) as user:
        assert eager_share(user.text) == pytest.approx(0.1, abs=0.03)
        assert eager_share(await user.press("x")) == pytest.approx(0.75, abs=0.03) and "─ 30s ─" in user.text
        assert "step 9,500 · 25 s" in await user.press(*go_to(9500))


@piloted
async def test_a_resume_replaces_the_steps_that_were_read_closely():
    script = long_run()
    async with watching(script, NARROW) as user:
        assert value(await user.press(*go_to(5000), "z")) == LOSS[4999]
        script.step = 4000
        script.add(ev.Rewound, 4000).steps(loss=LOSS[4000:50_000] + 1)
        user.look()
        assert value(await user.press()) == LOSS[4999] + 1


@piloted
async def test_flat_metrics_give_their_room_away_and_hidden_ones_are_counted():
    async with watching(runs.built().steps(loss=LOSS[:99], lr=0.5, skipped=0), NARROW) as user:
        assert "╭─ lr" not in user.text and " lr 0.5 · skipped 0" in user.text
    async with watching(runs.with_many_metrics(), NARROW) as user:
        assert user.text.count("╭─ ") == 5 and "momentum 0.9" in user.text and "a 14 more" in user.text


@piloted
async def test_the_metrics_page_filters_pages_and_enlarges():
    script = runs.with_many_metrics()
    async with watching(script, NARROW) as user:
        assert "charts 13-18 of 18" in await user.press("a", "pagedown", "pagedown")
        text = await user.press("escape", "slash", *"LAYER1 m", "enter")
        assert "5 of 19 metrics match" in text and re.findall(r"layer\d+", text) == [
            f"layer{k}" for k in (1, 10, 11, 12, 13)
        ]
        assert (await user.press("down", "enter")).splitlines()[2].startswith("╭─ layer10/norm")
        assert "0 of 19 metrics" in await user.press("slash", *"qq")
        assert "19 metrics ·" in await user.press("escape")
    assert script.sent == []


@piloted
async def test_a_key_sets_the_learning_rate_and_bad_text_sends_nothing():
    script = runs.trained()
    async with watching(script, NARROW) as user:
        for typed in ("", "-1", "nan", "m"):
            assert "a number from 0 up" in await user.press("L", *typed, "enter")
            await user.press("escape")
        assert "Setting the learning rate" in await user.press("L", *"3e-44", "backspace", "enter")
        script.add(ev.Message, "The learning rate is now 0.0003.")
        assert "Setting" not in user.look() and "now 0.0003" in user.text
        await user.press("o", "L", "0", "enter")
        assert "the last step is 41,230" in await user.press("escape", *go_to(50_000))
        script.add(ev.StatusChanged, "finished")
        assert "The run has ended" in await user.press("escape", "L")
    assert (script.sent, script.values) == (["lr", "lr"], [3e-4, 0])


@piloted
async def test_a_run_without_a_record_shows_what_it_has():
    async with watching(runs.trained(), NARROW) as user:
        text = await user.press("i")
        assert "linear.yaml" in text and "H100 80GB HBM3 (cuda:0), fp16" in text and "has no record" in text
