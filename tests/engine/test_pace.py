import pytest

from cgtop.core.engine.pace import Pace


def settled(step_seconds, launch_seconds=300e-6, limit=None, row_bytes=1024):
    """The unroll for a device that takes `step_seconds` a step and a host that takes `launch_seconds`."""
    pace, replayed = Pace("auto", cuda=True, ranks=1), 0
    pace.limit(limit)
    for _ in range(100):
        pace.fetched(pace.unroll, 1e-6 * pace.unroll, row_bytes)
        replayed += pace.unroll
        if unroll := pace.proposal(replayed, max(step_seconds, launch_seconds / pace.unroll)):
            pace.adopt(unroll, replayed)
    return pace.unroll


@pytest.mark.parametrize(
    ("seconds", "unroll"), [(2e-6, 128), (24e-6, 128), (180e-6, 16), (1.2e-3, 4), (0.1, 1)]
)
def test_auto_aims_at_three_milliseconds_a_launch(seconds, unroll):
    assert settled(seconds) == unroll


def test_single_launches_share_a_fetch_only_if_it_runs_no_code_of_the_users():
    pace = Pace(1, cuda=True, ranks=1)
    assert pace.round_steps(100e-6, replayed=1000, only_data=True) == 32
    assert pace.round_steps(100e-6, replayed=1000, only_data=False) == 1
    assert pace.round_steps(100e-6, replayed=10, only_data=True) == 1


def test_a_launch_fits_between_two_stops_and_into_a_block():
    assert settled(24e-6, limit=50) == 50
    assert settled(24e-6, row_bytes=8 << 20) == 4
