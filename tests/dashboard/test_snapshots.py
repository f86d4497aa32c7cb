import numpy as np
import pytest
import scripted_run as runs
from piloting import assert_snapshot, comparing, piloted, watching

from cgtop.core.protocol import events as ev
from cgtop.core.runs.feed import Link

WIDE, NARROW = (120, 36), (80, 24)


def importing():
    script = runs.starting()
    script.now += 7.3
    return script


def validated():
    script = runs.trained(
        grad_norm=lambda n, noise: (1 + noise) / (1 + n / 5000),
        accuracy=lambda n, noise: n / (n + 3000) - noise / 50,
    )
    for step in range(4000, script.step, 4000):
        script.add(ev.Validated, step, {"loss": 0.02 + 200 / step, "accuracy": step / (step + 4000)})
    return script


def crashed():
    cause = "model.py:52: RuntimeError: CUDA out of memory."
    traceback = (
        'Traceback (most recent call last):\n  File "model.py", line 52, in forward\nRuntimeError: ...'
    )
    script = runs.trained(runs.built(link=Link("ended"))).add(ev.Checkpointed, 40_000, "step-40000.pt")
    return script.add(ev.StatusChanged, "failed", cause, traceback)


def own_loop():
    return runs.built(total_steps=None, parameters=0).steps(reward=np.sqrt(np.arange(500.0)), after=3)


def both_profiles():
    return runs.profiled(runs.profiled(runs.trained(), "eager"), "graph")


CASES = {
    "wide": (runs.trained, WIDE, []),
    "narrow": (runs.trained, NARROW, []),
    "tiny": (runs.trained, (20, 5), []),
    "importing": (importing, NARROW, []),
    "cpu_tape": (lambda: runs.trained(runs.on_cpu()), (100, 28), []),
    "zoomed_linear": (runs.trained, NARROW, ["plus", "plus", "plus", "plus", "minus"]),
    "validated": (validated, WIDE, []),
    "accuracy": (validated, NARROW, ["tab", "tab"]),
    "own_loop": (own_loop, NARROW, []),
    "ranks": (lambda: runs.ranked(8), WIDE, []),
    "fallback": (runs.fallen_back, NARROW, []),
    "findings": (runs.fallen_back, (100, 28), ["d"]),
    "profile": (both_profiles, (120, 24), ["p"]),
    "crashed": (crashed, NARROW, []),
    "traceback": (crashed, NARROW, ["o"]),
    "help": (runs.trained, NARROW, ["question_mark"]),
    "quit": (runs.trained, NARROW, ["q"]),
    "about": (lambda: runs.recorded(runs.trained(), seed=3), NARROW, ["i"]),
    "lr": (runs.trained, NARROW, [*"L3e"]),
}
AT_BOTH_SIZES = {
    "followed": (lambda: [runs.followed()], []),
    "overflow": (lambda: [runs.overflowed()], []),
    "layers": (lambda: [runs.overflowed()], ["t"]),
    "layers_by_time": (lambda: [runs.profiled_by_module()], ["t", "shift+tab"]),
    "module_times": (lambda: [runs.profiled_by_module()], ["p"]),
    "memory": (lambda: [runs.with_layers()], ["u"]),
    "costs": (lambda: [runs.followed()], ["d"]),
    "edited": (lambda: [runs.edited()], []),
    "cursor": (lambda: [validated()], [*":20k", "enter", "right"]),
    "single_steps": (lambda: [runs.trained()], [*"ffnnz"]),
    "by_time": (lambda: [runs.trained()], [*"xs"]),
    "many_metrics": (lambda: [runs.with_many_metrics()], []),
    "all_metrics": (lambda: [runs.with_many_metrics()], ["a", "down"]),
    "compared": (runs.sweep, []),
    "compared_eight": (lambda: runs.sweep(8), ["3", "tab", "x", "left", "shift+left", "shift+left"]),
}


@pytest.mark.parametrize("name", CASES)
@piloted
async def test_screen(name):
    script, size, keys = CASES[name]
    async with watching(script(), size) as user:
        assert_snapshot(name, await user.press(*keys))


@pytest.mark.parametrize("size", [NARROW, WIDE], ids=["narrow", "wide"])
@pytest.mark.parametrize("name", AT_BOTH_SIZES)
@piloted
async def test_screen_without_colour(name, size, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    scripts, keys = AT_BOTH_SIZES[name]
    async with comparing(scripts(), size) as user:
        assert_snapshot(f"{name}_{size[0]}", await user.press(*keys))


@piloted
async def test_ascii_fallback(monkeypatch):
    monkeypatch.setenv("CGTOP_ASCII", "1")
    async with watching(runs.trained(runs.built("naïve 模型")), NARROW) as user:
        assert_snapshot("ascii", user.text)
        for key in "?dgoiaz":
            assert (await user.press(key)).isascii()


@piloted
async def test_resizing_gives_the_screen_of_that_size():
    async with watching(runs.trained(), WIDE) as user:
        for name, size in (("tiny", (20, 5)), ("narrow", NARROW), ("wide", WIDE)):
            await user.pilot.resize_terminal(*size)
            await user.pilot.pause()
            assert_snapshot(name, user.text)
