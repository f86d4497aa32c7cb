import numpy as np
import pytest
import scripted_run as runs

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.alerts import AlertRule
from cgtop.core.protocol.state import RunState
from cgtop.core.runs.journal_reader import fold


def raised(events, rule=None):
    rule = rule or AlertRule()
    return [(alert.kind, alert.step) for event in events for alert in rule.see(event)]


def folded(script, state=None):
    state = state or RunState()
    for event in script.poll():
        fold(state, event)
    return state


def test_a_healthy_run_raises_only_its_end():
    script = runs.built().steps(loss=1, loss_scale=2.0 ** np.arange(24, 7, -1), skipped=1)
    assert raised(runs.trained(script).add(ev.StatusChanged, "finished").poll()) == [("finished", 41_247)]


@pytest.mark.parametrize("name", ["loss", "train/Loss"])
def test_nan_is_raised_once_at_its_step_and_again_after_a_calm(name):
    script = runs.built().steps(**{name: [1, 1, np.nan, 1, np.inf], "grad_norm": np.inf})
    script.steps(**{name: np.full(500, np.nan)}, after=100).steps(**{name: np.ones(200)})
    script.steps(**{name: [np.nan]}, after=1).steps(**{name: np.ones(200)})
    assert raised(script.steps(**{name: [np.nan]}, after=100).poll()) == [("nan", 3), ("nan", 907)]


@pytest.mark.parametrize(
    ("scales", "skipped", "step"),
    [
        (2.0 ** np.r_[16, 16, np.arange(16, 0, -1)], [0, 0] + [1] * 16, 13),
        (2.0 ** np.arange(4, -4, -1), 1, 6),
        (np.full(70, 128), 1, 50),
    ],
    ids=["from a working scale", "below one", "at its floor"],
)
@pytest.mark.parametrize("size", [1, 100])
def test_a_collapsing_scale_is_raised_once(scales, skipped, step, size):
    script, skipped = runs.built(), np.broadcast_to(skipped, len(scales))
    for at in range(0, len(scales), size):
        script.steps(loss=1, loss_scale=scales[at : at + size], skipped=skipped[at : at + size])
    assert raised(script.poll()) == [("overflow", step)]


def test_a_stall_is_raised_once_and_a_failure_gives_its_cause():
    script = runs.built().steps(loss=np.ones(9)).add(ev.Stalled, 9, 30).add(ev.Stalled, 9, 60)
    script.add(ev.Stalled, 9, 61, over=True).add(ev.Stalled, 9, 30).add(ev.StatusChanged, "failed", "no GPU")
    rule = AlertRule()
    alerts = [alert for event in script.poll() for alert in rule.see(event)]
    assert [alert.kind for alert in alerts] == ["stalled", "stalled", "failed"]
    assert alerts[-1].message == "Failed after step 9: no GPU"


def test_the_first_history_is_silent_and_a_later_one_raises_what_it_adds():
    script, rule = runs.built().steps(loss=[1, np.nan]).add(ev.StatusChanged, "failed"), AlertRule()
    state = folded(script)
    assert raised(state.replay(), rule) == raised(state.replay(), rule) == []
    script.add(ev.Started, "again", "box", 1).add(ev.StatusChanged, "running").steps(loss=np.ones(200))
    assert raised(folded(script, state).replay(), rule) == []
    script.steps(loss=[1, np.inf], after=100).add(ev.StatusChanged, "failed", "killed")
    assert raised(folded(script, state).replay(), rule) == [("nan", 204), ("failed", 204)]
    assert raised(state.replay(), rule) == []
