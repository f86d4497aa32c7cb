"""Which rows call for a look, and how that reaches the user."""

import numpy as np
import pytest

from cgtop.core.layers.trouble import TroubleWatch
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.alerts import AlertRule


def scaled_run(limits, scale=65536.0, interval=50):
    """A step overflows if its loss scale is above its limit."""
    rows, streak = [], 0
    for limit in limits:
        rows.append((1.0, scale, scale > limit))
        streak = 0 if scale > limit else streak + 1
        scale *= 0.5 if not streak else 2 if streak % interval == 0 else 1
    return ev.Steps.of(1, ("loss", "loss_scale", "skipped"), rows, bytes([ev.StepMode.GRAPH]) * len(rows))


def trouble_in(steps):
    (watch := TroubleWatch()).watch(steps)
    return watch.found


@pytest.mark.parametrize("interval", [2, 20, 200, 2000])
@pytest.mark.parametrize("seed", range(3))
def test_a_scale_that_hovers_at_a_noisy_limit_is_no_trouble(seed, interval):
    limits = 4096 * 2 ** np.random.default_rng(seed).normal(0, 0.5, 6000)
    assert trouble_in(scaled_run(limits, interval=interval)) is None


def test_a_sudden_fall_is_trouble_within_a_few_steps():
    trouble = trouble_in(scaled_run([1e9] * 40 + [1] * 30, 1024))
    assert (trouble.since, trouble.step, trouble.scale) == (41, 44, 1024)


@pytest.mark.parametrize("interval", [20, 2000])
def test_a_steady_decline_is_trouble_too(interval):
    assert trouble_in(scaled_run(65536 * 0.99 ** np.arange(1000), interval=interval)).step < 600


def test_a_collapse_gives_one_alert_with_its_layer_or_else_its_scale():
    def alerts(*later):
        rule, steps = AlertRule(), scaled_run([1e9] * 10 + [0] * 20)
        events = [ev.Layers(("",), (-1,), ("Net",), (1,)), steps, *later, ev.Machine(time=steps.time + 10)]
        return [alert.message for each in events for alert in rule.see(each)]

    assert alerts(ev.Overflow(15, "hot", "forward", "It is `hot`.")) == ["It is `hot`."]
    (unnamed,) = alerts()
    assert "loss scale" in unnamed
