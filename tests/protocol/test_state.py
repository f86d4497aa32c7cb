import numpy as np
import pytest
from run_helpers import steps

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.blocks import coalesce
from cgtop.core.protocol.frames import Decoder, encode
from cgtop.core.protocol.history import Series
from cgtop.core.protocol.state import RunState
from cgtop.core.runs.journal_reader import fold


@pytest.mark.parametrize(("first", "width"), [(1, 8), (14, 8), (16, 1), (5, 1 << 31)])
def test_buckets_match_a_plain_loop(first, width):
    rows = np.random.default_rng(0).normal(size=(50, 2)).astype("f4")
    rows[3, 0], rows[16:35, 1] = np.inf, np.nan
    records = Series.coarse(ev.Steps.of(first, ("a", "b"), rows, b"\1\2" * 25), width).records
    assert records["count"].sum() == 50
    assert all((start - 1) % width == 0 for start in records["first"][1:])
    for record in records:
        inside = rows[record["first"] - first :][: record["count"]]
        for column in range(2):
            good = [value for value in inside[:, column] if np.isfinite(value)]
            assert record["bad"][column] == len(inside) - len(good)
            expected = (min(good), max(good), np.mean(good)) if good else (np.nan,) * 3
            found = [record[name][column] for name in ("low", "high", "mean")]
            np.testing.assert_allclose(found, expected, atol=1e-6)


def test_one_spike_and_one_nan_stay_visible_in_a_million_steps():
    state = RunState()
    for first in range(1, 1_000_000, 5000):
        rows = np.ones((5000, 1))
        if first == 5001:
            rows[17], rows[4000] = 99, np.nan
        fold(state, ev.Steps.of(first, ("loss",), rows, b"\2" * 5000))
    records = state.history.series().records
    assert (records["high"].max(), records["bad"].sum(), records["count"].sum()) == (99, 1, 1_000_000)
    assert len(records) < 8000
    assert state.totals.step == state.totals.graph_steps == 1_000_000


def test_coalescing_keeps_every_step_and_never_crosses_a_rewind():
    events = [steps(1, 2), ev.Output("x"), steps(3, 4), ev.Rewound(4), steps(5, 5), steps(9, 200_000)]
    joined = coalesce(events)
    blocks = [each for each in joined if isinstance(each, ev.Steps)]
    assert [(each.first, each.last) for each in blocks[:3]] == [(1, 4), (5, 5), (9, 65_544)]
    assert [type(each) for each in joined[:4]] == [ev.Steps, ev.Output, ev.Rewound, ev.Steps]
    assert b"".join(each.values for each in blocks) == b"".join(getattr(e, "values", b"") for e in events)


def test_a_replay_rebuilds_the_state_over_any_other():
    state, other = RunState(), RunState()
    for event in [
        *(ev.Started("a", "host", 1), ev.Phase("warmup"), ev.Setup("cpu", "x", "cpu tape", "fp32")),
        *(
            steps(1, 3000),
            ev.Captured(3, 9, 0, 0.1),
            ev.Captured(2500, 9, 0, 0.1),
            ev.Validated(9, {"loss": 1}),
        ),
        *(
            ev.StatusChanged("failed"),
            ev.Started("a", "host", 2),
            ev.Rewound(2000, 285, 2000),
            steps(2001, 2100),
        ),
        *(
            ev.Timing(2100, "graph", 0.1),
            ev.Machine(rank=1),
            ev.Phase("training"),
            ev.StatusChanged("paused"),
        ),
    ]:
        state.apply(event)
    other.apply(steps(1, 9))
    other.apply(ev.Output("gone"))
    for event in Decoder().events(b"".join(map(encode, state.replay()))):
        other.apply(event)
    assert other.history.series().records.tobytes() == state.history.series().records.tobytes()
    assert vars(other) | {"history": None} == vars(state) | {"history": None}
    assert (other.capture_steps, other.totals.skipped) == ([3], 300)


def test_a_stall_and_an_unusable_gpu_reach_a_late_viewer_and_end_with_their_process():
    state, late, stall = RunState(), RunState(), ev.Stalled(5, 30.0)
    for event in (ev.GpuUnusable("old driver"), stall, *[ev.Output("x")] * 3000):
        state.apply(event)
    for event in state.replay():
        late.apply(event)
    assert (late.stalled, late.gpu_unusable) == (stall, "old driver")
    late.apply(ev.Stalled(5, 40.0, over=True))
    state.apply(ev.Started("a", "box", 1))
    assert (late.stalled, state.stalled, state.gpu_unusable) == (None, None, "")
