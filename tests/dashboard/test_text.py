import pytest

from cgtop.core.protocol import events as ev
from cgtop.tui import text


@pytest.mark.parametrize(
    ("spell", "value", "expected"),
    [
        (text.number, 0.0104231, "0.01042"),
        (text.number, 1.6e-5, "1.6e-5"),
        (text.number, 65536.0, "65536"),
        (text.number, -3.2e9, "-3.2e9"),
        (text.number, float("-inf"), "-inf"),
        (text.seconds, 34.2e-6, "34.2 µs"),
        (text.seconds, 0.9999e-3, "1 ms"),
        (text.seconds, 59.99, "1m00s"),
        (text.seconds, 11_100, "3h05m"),
        (text.seconds, 200_000, "2d07h"),
        (lambda step: text.share_done(step, 10_000), 39, "0.3%"),
        (lambda step: text.share_done(step, 10_000), 9999, "99%"),
        (lambda step: text.share_done(step, 10), 600, "100%"),
        (text.size, 512, "512 B"),
        (text.size, 1023 * 1024, "1 MB"),
        (text.size, 1.4 * 2**30, "1.4 GB"),
        (text.plain, "\x1b[31mred\x1b[0m\r\n[b]é", "red\n[b]é"),
        (text.plain, "\x1b[2J\x07\x9b\r\ud800\u202e", r"\x1b[2J\x07\x9b\r\ud800\u202e"),
        (text.plain, "\x1b\x1b[0m[2J", r"\x1b[2J"),
    ],
)
def test_spelling(spell, value, expected):
    assert spell(value) == expected


def test_only_notable_events_get_a_line():
    assert text.describe(ev.Timing(1, "graph", 1.0)) is None
    assert text.describe(ev.Findings(1, ())) is None
    assert text.describe(ev.Output("")) == ""
    assert text.describe(ev.StatusChanged("failed", "a.py:3: \x1bc")) == r"failed: a.py:3: \x1bc"
