"""Stretches of steps read back from real journals, against the numbers that went in."""

from contextlib import closing

import numpy as np
import pytest
from run_helpers import Viewer
from scripted_run import answered

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.excerpts import MOST_BUCKETS, Excerpt, Query
from cgtop.core.protocol.frames import PREAMBLE, encode
from cgtop.core.runs.folder import JOURNAL
from cgtop.core.runs.journal_search import JournalSearch
from cgtop.core.runs.local import LocalFeed
from cgtop.core.runs.serving.host import RunHost

NOISE = np.random.default_rng(0).normal(size=300_001).astype("f4")  # by step


def block(first, last, time=0.0, shift=0, **others):
    rows = np.column_stack(np.broadcast_arrays(NOISE[first : last + 1] + shift, *others.values()))
    return ev.Steps(first, ("loss", *others), rows.astype("<f4").tobytes(), b"\2" * len(rows), time=time)


def blocks(first, last, size, began=0.0, shift=0):
    """A step takes a hundredth of a second."""
    for start in range(first, last + 1, size):
        end = min(start + size - 1, last)
        yield block(start, end, began + (end - first + 1) / 100, shift)
        yield ev.Output("type rewound " * 5)


def journal(folder, events):
    (folder / JOURNAL).write_bytes(PREAMBLE + b"".join(map(encode, events)))
    return JournalSearch(folder)


def answer(search, *query):
    return answered(search, Query(*query))


@pytest.mark.parametrize("size", [37, 5000, 200_000])
def test_any_stretch_comes_back_exactly_and_wide_ones_as_buckets(tmp_path, size):
    search = journal(tmp_path, blocks(1, 300_000, size))
    for first, last in ((1, 1), (1, 90), (4990, 5010), (199_999, 200_002), (299_900, 300_000)):
        records = answer(search, "window", first, last).series.records
        assert records["first"].tolist() == list(range(first, last + 1))
        assert (records["mean"][:, 0] == NOISE[first : last + 1]).all()
    records = answer(search, "window", 1001, 250_000, 1000).series.records
    assert (records["high"][:, 0] == NOISE[1001:250_001].reshape(-1, 1000).max(axis=1)).all()
    assert set(records["count"]) == {1000}
    assert len(answer(search, "window", 1, 300_000).series) <= MOST_BUCKETS + 1
    assert len(answer(search, "window", 300_001, 300_100).series) == 0


def test_what_a_resume_made_void_is_left_out_and_so_is_the_time_between(tmp_path):
    events = [ev.Started("a", "box", 1, time=1000), *blocks(1, 9000, 70, 1000)]
    search = journal(tmp_path, events)
    assert answer(search, "window", 8000, 8000).series.records["mean"] == NOISE[8000]
    events += [ev.Rewound(6000, time=5000), *blocks(6001, 8000, 70, 5000, shift=10)]
    events += [ev.Rewound(4000, time=7000), *blocks(4001, 5000, 70, 7000, shift=20)]
    journal(tmp_path, [*events, ev.Rewound(4500, time=9000), *blocks(4501, 4600, 70, 9000, shift=30)])
    records = answer(search, "window", 3990, 5990).series.records
    shifts = np.repeat(np.float32([0, 20, 30]), [11, 500, 100])
    assert (records["mean"][:, 0] == NOISE[3990:4601] + shifts).all()
    excerpt = answer(search, "clock", 1, 4600)
    steps, seconds = excerpt.times.T
    assert steps[-1] == 4600 and len(steps) > 20 and seconds == pytest.approx(steps / 100)
    assert excerpt.origin == pytest.approx(9000 - 45)


def test_a_pause_is_found_at_its_step_by_a_close_look(tmp_path):
    events = [ev.Started("a", "box", 1, time=1), *blocks(1, 150_000, 50, 1)]
    search = journal(tmp_path, [*events, *blocks(150_001, 300_000, 50, 2101)])
    times = answer(search, "clock", 149_000, 151_000).times.T
    assert np.interp([150_000, 150_050, 300_000], *times) == pytest.approx([1500, 2100.5, 3600])


def test_metrics_at_different_rates_keep_their_own_steps(tmp_path):
    events = [
        each
        for at in range(0, 9000, 10)
        for each in (block(at + 1, at + 9), block(at + 10, at + 10, rare=at))
    ]
    search = journal(tmp_path, events)
    series = answer(search, "window", 4001, 4030).series
    rare = series.records[series.records["finite"][:, series.names.index("rare")] > 0]
    assert rare["first"].tolist() == [4010, 4020, 4030] and not series.records["bad"].any()
    records = answer(search, "window", 1, 9000, 100).series.records
    assert records["first"].tolist() == list(range(1, 9000, 100)) and (records["finite"] == [100, 10]).all()


def test_damage_costs_only_its_own_steps(tmp_path):
    search = journal(tmp_path, blocks(1, 100_000, 100))
    data = bytearray((tmp_path / JOURNAL).read_bytes())
    data[len(data) // 2 - 500 : len(data) // 2 + 500] = bytes(1000)
    (tmp_path / JOURNAL).write_bytes(data[:-50])
    records = answer(search, "window", 49_001, 51_000).series.records
    assert 1700 <= len(records) < 2000 and (records["mean"][:, 0] == NOISE[records["first"]]).all()


def test_a_feed_answers_with_buckets_past_the_size_limit_and_says_when_the_journal_is_gone(cgtop_home):
    with closing(RunHost.create("a", max_mb=0.1)) as host:
        host.publish(block(1, 100_000))
    with closing(LocalFeed(host.folder)) as feed:
        viewer = Viewer(feed)

        def asked(*query):
            feed.ask(Query(*query))
            viewer.until(lambda _: getattr(viewer.events[-1], "query", None) == Query(*query))
            assert isinstance(viewer.events[-1], Excerpt)
            return viewer.events[-1]

        viewer.until_link("ended")
        assert asked("cursor", 500, 500).series.records["mean"] == NOISE[500]
        (bucket,) = asked("cursor", 90_000, 90_010).series.records
        assert bucket["count"] > 70_000 and bucket["high"] == NOISE[bucket["first"] : 100_001].max()
        (host.folder / JOURNAL).unlink()
        assert "No such file" in asked("window", 1, 10).problem
