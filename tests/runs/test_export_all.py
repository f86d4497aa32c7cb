"""`export --all`, and the time of each step."""

import csv
import itertools
import time

import numpy as np
import pytest
from msgspec.structs import replace
from run_helpers import invoke, steps, strict_json
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cgtop.core import watch
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.frames import PREAMBLE, encode
from cgtop.core.runs.folder import JOURNAL, Claim

STARTED = ev.Started("a", "here", 1)


def journal(*events):
    claim = Claim.new("a")
    (claim.folder / JOURNAL).write_bytes(PREAMBLE + b"".join(map(encode, events)))
    claim.release()


def all_rows():
    return strict_json(invoke("export", "a", "--all", "--format", "jsonl").stdout)


def board_times(folder):
    invoke("export", "a", "--format", "tensorboard", "-o", folder)
    return [each.wall_time for each in EventAccumulator(str(folder)).Reload().Scalars("loss")]


def test_validations_that_stand_get_columns_and_rows():
    journal(
        *(STARTED, ev.Validated(0, {"loss": 9}), steps(1, 4), ev.Validated(2, {"loss": 2})),
        *(ev.Validated(2, {"=acc": float("nan")}), ev.Validated(4, {"loss": 7, "void": 1})),
        *(STARTED, ev.Rewound(3), ev.Steps.of(4, ("time", "val/loss"), [[5, 6]], b"\1")),
    )
    rows = all_rows()
    assert list(rows[0])[6:] == ["metric_time", "metric_val/loss", "time", "val/loss", "val/=acc"]
    assert [(row["step"], row["val/loss"], row["val/=acc"]) for row in rows] == [
        (0, 9, None), (1, None, None), (2, 2, "nan"), (3, None, None), (4, None, None)
    ]  # fmt: skip
    plain = list(csv.reader(invoke("export", "a").stdout.splitlines()))
    assert (plain[0][6:], len(plain)) == (["time", "val/loss"], 5)


@pytest.mark.parametrize("block", [1, 10, 1000])
def test_a_blocks_steps_share_its_time_and_a_pause_stays_a_pause(tmp_path, block):
    true = 1e9 + 0.01 * np.arange(1, 8 * block + 1)
    true[4 * block :] += 3600
    ends = range(block, 8 * block + 1, block)
    engine = [ev.Timing(0, "graph", 0.01, host=0.001)] * (block == 1000)
    journal(
        STARTED, *engine, *(replace(steps(end - block + 1, end), time=true[end - 1].item()) for end in ends)
    )
    for found in ([row["time"] for row in all_rows()], board_times(tmp_path / "board")):
        np.testing.assert_allclose(found[block - 1 :], true[block - 1 :], rtol=0, atol=1e-4)
        assert (np.diff(found) > 0).all()


def test_a_scripts_step_has_the_time_at_which_it_logged(monkeypatch):
    true = list(itertools.accumulate([1e9, 0.001, 0.001, 50, 0.001, 7, 7, 0.001]))
    with watch("a") as run, monkeypatch.context() as patch:
        for now in true:
            patch.setattr(time, "time", lambda now=now: now)
            run.log(loss=1)
    np.testing.assert_allclose([row["time"] for row in all_rows()], true, rtol=0, atol=0.125)


def test_steps_from_before_the_run_are_not_missing_but_those_that_a_resume_lacks_are(cgtop_home):
    journal(STARTED, ev.Rewound(100), steps(101, 110), STARTED, ev.Rewound(115), steps(116, 120))
    assert "5 of 20 steps are left out" in invoke("export", "a").stderr
