import csv
import errno
import io
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from run_helpers import entry, invoke, steps, strict_json

from cgtop.core.protocol import events as ev
from cgtop.core.runs import journal
from cgtop.core.runs.folder import Claim
from cgtop.core.runs.journal_reader import final_state
from cgtop.core.runs.serving.host import RunHost

FIXTURE = Path(__file__).parent / "journal-format-1"


def record(*events, name="a", **options):
    host = RunHost(Claim.new(name, reuse=True), **options)
    for event in events:
        host.publish(event)
        host.flush()
    host.close()
    return host.folder


def exported(run="a"):
    return list(csv.DictReader(io.StringIO(invoke("export", run, "--format", "csv").stdout)))


def warnings(folder):
    return [event.text for event in final_state(folder).log if isinstance(event, ev.Message)]


def test_format_1_still_opens():
    state = final_state(FIXTURE)
    assert (state.started.name, state.status.status, state.capture_steps) == ("fixture", "finished", [2])
    assert (state.totals.step, state.findings[0].place, state.validations[0].step) == (2000, "model.py:3", 4)
    result = invoke("export", FIXTURE)
    assert result.stdout.splitlines() == [
        "step,loss,loss_scale,lr,skipped,mode",
        "1,1.0,256.0,0.5,0,eager",
        "2,0.5,256.0,0.5,0,eager",
        "3,-0.3333333432674408,256.0,0.5,0,graph",
        "4,-0.25,256.0,0.5,0,graph",
    ]
    assert "1,996 of 2,000 steps are left out" in result.stderr


def test_a_newer_format_is_refused_and_left_alone():
    folder = record(steps(1, 3))
    newer = (folder / "journal").read_bytes().replace(b"frames 1", b"frames 2")
    (folder / "journal").write_bytes(newer)
    for command in ("export", "logs", "attach"):
        result = invoke(command, "a")
        assert (result.exit_code, "newer cgtop (format 2" in result.stderr) == (1, True)
    with pytest.raises(Exception, match="newer cgtop"):
        record()
    assert (folder / "journal").read_bytes() == newer


def test_every_float32_round_trips():
    bits = np.random.default_rng(0).integers(0, 2**32, (500, 1), "u4").view("f4")
    values = np.r_[bits[np.isfinite(bits)], -0.0, np.nan, np.inf, -np.inf].astype("f4")
    record(ev.Steps.of(1, ("loss",), values[:, None], b"\1" * len(values)))
    lines = strict_json(invoke("export", "a", "--format", "jsonl").stdout)
    for rows in (exported(), lines):
        assert np.array([float(row["loss"]) for row in rows], "f4").tobytes() == values.tobytes()
    assert lines[-1] == {
        "step": len(values),
        "loss": "-inf",
        "loss_scale": None,
        "lr": None,
        "skipped": 0,
        "mode": "eager",
    }


def test_metric_names_stay_text_and_may_come_late():
    names = ("loss", "=cmd|x", "-1", "step", 'a,"b"\x1b[2J\n')
    record(steps(1, 1), ev.Steps.of(2, names, [[1, 2, 3, 4, 5]], b"\2"))
    first, second = exported()
    assert list(first)[6:] == ["'=cmd|x", "'-1", "metric_step", 'a,"b"\\x1b[2J\\n']
    assert list(first.values())[6:] == [""] * 4
    assert list(second.values()) == ["2", "1.0", "", "", "0", "graph", "2.0", "3.0", "4.0", "5.0"]


def test_resumes_void_what_came_after_their_checkpoints():
    record(steps(1, 10))
    record(ev.Rewound(8), steps(9, 20, sign=2))
    record(ev.Rewound(4), steps(5, 12, sign=3))
    rows = exported()
    assert [int(row["step"]) for row in rows] == list(range(1, 13))
    assert [round(float(row["loss"]) * int(row["step"])) for row in rows] == [1] * 4 + [3] * 8


def test_tensorboard_reads_the_export(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    record(steps(1, 4), ev.Validated(4, {"loss": 9.0}))
    record(ev.Rewound(2), steps(3, 4, sign=-1), ev.Validated(4, {"loss": 2.0}))
    for _ in range(2):
        assert invoke("export", "a", "--format", "tensorboard", "-o", tmp_path / "board").exit_code == 0
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [each.value for each in board.Scalars("loss")] == pytest.approx([1, 1 / 2, -1 / 3, -1 / 4])
    assert [(each.step, each.value) for each in board.Scalars("val/loss")] == [(4, 2.0)]


def test_a_missing_extra_names_its_install_command(monkeypatch):
    record()
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    result = invoke("export", "a", "--format", "tensorboard")
    assert result.exit_code == 1 and "pip install 'cgtop[tensorboard]'" in result.stderr


def test_an_export_cannot_replace_the_journal_and_names_a_bad_path(tmp_path):
    folder = record(steps(1, 3))
    assert invoke("export", "a", "-o", folder / "journal").exit_code == 2
    assert len(exported()) == 3
    assert "No such file or directory" in invoke("export", "a", "-o", tmp_path / "no" / "a.csv").stderr


def test_past_its_limit_the_journal_keeps_buckets_and_says_so():
    spike = ev.Steps.of(50_001, ev.STEP_COLUMNS, [[99, 1, 1, 0]], b"\2")
    folder = record(steps(1, 50_000), spike, ev.Output("lost"), steps(50_002, 90_000), max_mb=0.1)
    assert (folder / "journal").stat().st_size < 105_000
    (folder / "state").unlink()
    state = final_state(folder)
    records = state.history.series().records
    assert (state.totals.step, records["count"].sum(), records["high"][:, 0].max()) == (90_000, 90_000, 99)
    assert ["size limit of 0.1 MB" in text for text in warnings(folder)] == [True]
    rows = exported()
    assert len(rows) > 5000 and [int(row["step"]) for row in rows] == list(range(1, len(rows) + 1))
    assert f"{90_000 - len(rows):,} of 90,000 steps are left out" in invoke("export", "a").stderr


@pytest.fixture
def disk(monkeypatch):
    """Journals can grow to `disk["size"]` bytes: a short write, then ENOSPC."""
    disk, pwrite = {"size": 1000}, os.pwrite

    def limited(file, data, at):
        if at >= disk["size"]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(file, data[: disk["size"] - at], at)

    monkeypatch.setattr(os, "pwrite", limited)
    return disk


@pytest.mark.parametrize(("backlog", "exact"), [(1 << 20, 500), (1000, 200)])
def test_a_full_disk_warns_once_and_the_journal_catches_up(disk, monkeypatch, backlog, exact):
    monkeypatch.setattr(journal, "_BACKLOG_LIMIT", backlog)
    host = RunHost.create("a")
    for first in (1, 101, 201, 301):
        host.publish(steps(first, first + 99))
        disk["size"] = 1 << 30 if first == 301 else 1000
        host.flush()
    host.publish(steps(401, 500))
    host.close()
    (host.folder / "state").unlink()
    assert ["No space left on device" in text for text in warnings(host.folder)] == [True]
    assert final_state(host.folder).history.series().records["count"].sum() == 500
    assert len(exported()) == exact


def test_a_disk_that_stays_full_still_gives_the_true_status(disk):
    folder = record(steps(1, 500), ev.StatusChanged("finished"))
    assert entry("a").status == final_state(folder).status.status == "finished"
    assert "500 of 500 steps are left out" in invoke("export", "a").stderr


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_run_opens_exports_and_resumes(seed, cgtop_home):
    rng = random.Random(seed)
    folder = record(*(steps(first, first + 9) for first in range(1, 50, 10)))
    for path in map(folder.joinpath, ("journal", "state", "summary.json")):
        data = path.read_bytes()
        at, count = rng.randrange(len(data)), rng.randrange(1, 300)
        tails = (b"", bytes(len(data) - at), rng.randbytes(count) + data[at + count :])
        path.write_bytes(data[:at] + tails[seed % 3])
    assert entry("a").status in ev.ENDED and invoke("logs", "a").exit_code == 0
    assert all(float(row["loss"]) == np.float32(1 / int(row["step"])) for row in exported())
    record(ev.Rewound(0), steps(1, 60, sign=-1))
    assert [float(row["loss"]) for row in exported()] == [np.float32(-1 / step) for step in range(1, 61)]
    assert final_state(folder).totals.step == 60


def test_the_state_file_and_the_journal_agree(monkeypatch, tmp_path):
    monkeypatch.setattr(journal, "_STATE_EVERY", 20_000)
    host = RunHost.create("a")
    for first in range(1, 4000, 500):
        host.publish(steps(first, first + 499))
        host.publish(ev.Captured(first, 1, 1, 0.1))
        host.flush()
    copy = shutil.copytree(host.folder, tmp_path / "killed", ignore=shutil.ignore_patterns("socket"))
    host.close()
    quick = final_state(copy)
    (copy / "state").unlink()
    slow = final_state(copy)
    assert (quick.totals, quick.capture_steps, quick.log) == (slow.totals, slow.capture_steps, slow.log)
    assert (quick.totals.step, quick.status.status) == (4000, "failed")
