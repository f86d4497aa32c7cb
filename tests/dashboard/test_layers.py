"""The layers page, the memory view and the overflow's banner."""

import re

import scripted_run as runs
from piloting import piloted, watching

from cgtop.core.protocol import events as ev


def row(text, name):
    return next(each for each in text.splitlines() if name in each)


@piloted
async def test_a_folded_module_sums_its_parts_and_unfolds():
    async with watching(runs.with_layers()) as user:
        text = await user.press("t", "down", "down", "left")
        assert "LayerNorm" not in text and "▸ blocks" in text
        assert re.search(rf"2.1M .* {22 * 12**0.5:.3g} .* 3 ", row(text, "▸ blocks"))
        assert (await user.press("right")).count("LayerNorm") == 4
        assert "LayerNorm" not in await user.press("minus")
        assert "LayerNorm" in await user.press("plus")


@piloted
async def test_sorting_and_filtering_find_a_layer_among_thousands():
    async with watching(runs.with_layers(blocks=400), (80, 24)) as user:
        assert "blocks.1.up" in row(await user.press("t", "s", "s"), "▶")
        assert "blocks.0.down" in row(await user.press("s", "s", "s"), "▶")
        assert "blocks.399.norm" in row(await user.press("slash", *"399.n", "enter"), "▶")
        text = await user.press("enter")
        assert "norm LayerNorm" in row(text, "▶") and "▾ 399" in text


@piloted
async def test_an_open_page_keeps_asking_for_its_figures_and_a_closed_one_stops():
    script = runs.with_layers()
    async with watching(script) as user:
        await user.press("t", "down", "down")
        script.now += 20
        user.look()
        await user.press("u", "escape")
        script.now += 60
        user.look()
        assert script.sent == ["layers", "layers", "memory"]


@piloted
async def test_the_banner_leads_to_the_layer_and_goes_once_the_run_has_recovered():
    script = runs.overflowed()
    async with watching(script) as user:
        assert "Overflow in blocks.1.up" in user.text
        assert "overflowed in 3 of 24 samples" in await user.press("t")
        await user.press("escape")
        script.train(500).now += 60
        assert "Overflow in" not in user.look()


@piloted
async def test_running_out_of_memory_shows_the_advice_and_the_split():
    script = runs.trained()
    script.add(ev.MemorySplit, 9, {"optimizer": 60 * runs.GB}, 79 * runs.GB, 80 * runs.GB, True, "Shard it.")
    async with watching(script.add(ev.StatusChanged, "failed", "OutOfMemoryError")) as user:
        assert "Out of memory" in user.text and "Shard it." in user.text
        assert "60 GB" in row(await user.press("u"), "optimizer state")


@piloted
async def test_odd_runs_and_sizes_break_no_page():
    odd = runs.trained().add(ev.Layers, ("[/x]\x1b[2J",), (-1,), ("模型\n",), (3,))
    for script in (runs.trained(), odd.add(ev.LayerSample, 1, b"")):
        async with watching(script, (30, 6)) as user:
            keys = [
                "t",
                "end",
                "left",
                "plus",
                "minus",
                "minus",
                "s",
                "S",
                "enter",
                "slash",
                "z",
                "enter",
                "down",
            ]
            assert "\x1b" not in await user.press(*keys) + await user.press("u")
