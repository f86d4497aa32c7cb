"""What the charts show, read back from the dots on screen."""

from itertools import pairwise

import numpy as np
import pytest
import scripted_run as runs
from scripted_run import EAGER

from cgtop.core.protocol import events as ev
from cgtop.tui.dashboard.board import Board
from cgtop.tui.dashboard.panels.overview import overview

MILLION = 1_000_000


def screen(script, size=(80, 22), span=None):
    board = Board([script], script.clock)
    board.receive()
    board.viewport.span = span
    return ["".join(part.text for part in row) for row in overview(board, *size)]


def chart(rows):
    """The large chart's rows without their labels, and its timeline."""
    start = max(y for y, row in enumerate(rows) if row.startswith("╭─ loss"))
    end = next(y for y, row in enumerate(rows) if y > start and row.startswith("╰"))
    timeline = rows[end - 1][1:-2]
    gutter = len(timeline) - len(timeline.lstrip()) + 1
    return [row[gutter:-2] for row in rows[start + 1 : end - 1]], timeline.lstrip()


def inked(row):
    return [x for x, cell in enumerate(row) if cell != " "]


def streamed(loss):
    script = runs.built()
    for block in np.array_split(loss, 100):
        script.steps(loss=block)
    return script


@pytest.mark.parametrize("step", [1, 123_457, 999_999])
@pytest.mark.parametrize("value", [5.0, np.nan, np.inf])
def test_one_odd_step_in_a_million_shows_where_it_happened(step, value):
    loss = np.linspace(1, 1.1, MILLION) if value == 5 else np.ones(MILLION)
    loss[step - 1] = value
    rows, timeline = chart(screen(streamed(loss)))
    (x,) = inked(rows[0])
    assert abs(x - step / MILLION * len(timeline)) <= 1
    assert (rows[0][x] == "!") == (value != 5)


def test_one_eager_step_and_one_skip_in_a_million_show():
    script = runs.built().steps(loss=np.ones(250_000), skipped=0).steps(EAGER, loss=[1], skipped=1)
    rows = screen(script.steps(loss=np.ones(749_999), skipped=0))
    (timeline,) = [row[1:-2].lstrip() for row in rows if "━ graph ━" in row]
    assert timeline.count("╍") == 1 and abs(timeline.index("╍") - len(timeline) / 4) <= 1
    skips = next(y for y, row in enumerate(rows) if "skipped 1 " in row)
    (x,) = inked(rows[skips + 1][8:-2])
    assert abs(x - len(rows[skips + 1][8:-2]) / 4) <= 1


def test_a_stretch_of_nan_is_a_gap_and_a_sparse_metric_is_joined():
    rows, _ = chart(screen(streamed(np.r_[np.ones(400), np.full(200, np.nan), np.ones(400)])))
    (curve,) = [row for row in rows[1:] if row.strip()]
    assert inked(rows[0]) and set(inked(rows[0])[1:-1]).isdisjoint(inked(curve))

    script = runs.built().steps(loss=[1]).steps(other=np.ones(998)).steps(loss=[1])
    (curve,) = [row for row in chart(screen(script))[0] if row.strip()]
    assert " " not in curve


def test_a_ramp_runs_from_corner_to_corner_and_zoom_shows_its_end():
    rows, _ = chart(screen(streamed(np.linspace(100, 110, 1001))))
    assert inked(rows[-1])[0] == 0 and inked(rows[0])[-1] == len(rows[0]) - 1
    assert all(inked(upper)[0] > inked(lower)[0] for upper, lower in pairwise(rows))
    labels = [row.split()[1] for row in screen(streamed(np.arange(1.0, 1001)), span=100) if row[0] == "│"]
    assert all(901 <= int(label) <= 1000 for label in labels if label.isdigit()) and "1000" in labels


def test_validation_is_drawn_at_its_step_and_value():
    rows, timeline = chart(screen(streamed(np.ones(1000)).add(ev.Validated, 500, {"loss": 2.0})))
    assert rows[0].strip() == "◆" and abs(rows[0].index("◆") - len(timeline) / 2) <= 1


def test_a_loss_that_stays_nan_is_called_out():
    assert "The loss is" not in "".join(screen(streamed(np.r_[np.ones(990), np.full(10, np.nan)])))
    text = "".join(screen(streamed(np.r_[np.ones(700), np.full(300, np.nan)])))
    assert "The loss is nan" in text and "last 300 steps" in text and "! 300 not finite" in text
    assert "last 500 steps" in "".join(screen(streamed(np.full(500, np.nan))))


def test_a_run_that_skips_every_step_is_called_out():
    script = runs.built().steps(loss=np.ones(100), skipped=0).steps(loss=np.ones(80), skipped=1)
    assert "last 80 steps overflowed" in "".join(screen(script))


def test_gpu_fields_degrade_one_by_one():
    gpu = runs.h100(utilization=None, power_limit=None, temperature=None)
    text = "\n".join(screen(runs.trained().add(ev.Machine, (gpu,), rss=runs.GB), (120, 33)))
    assert "1.2/80 GB" in text and "212 W" in text and "RSS" in text
    assert not any(field in text for field in ("load", "°C", "CPU", "None"))
    script = runs.trained().add(ev.Machine, gpu_problem="NVML is not installed")
    assert "NVML is not installed" in "\n".join(screen(script, (120, 33)))
