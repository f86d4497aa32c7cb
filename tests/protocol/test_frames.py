import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from run_helpers import steps

from cgtop.core.protocol import events as ev
from cgtop.core.protocol import frames
from cgtop.core.protocol.commands import Command
from cgtop.core.protocol.frames import Decoder, encode
from cgtop.core.protocol.history import Buckets

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)

SENT = [
    ev.Started("a", "host", 1),
    steps(1, 5),
    ev.Output("héllo"),
    Command("lr", 0.5),
    steps(6, 9),
    ev.StatusChanged("finished"),
]
ENCODED = [encode(frame) for frame in SENT]
STREAM = b"".join(ENCODED)
ENDS = np.cumsum([len(each) for each in ENCODED]).tolist()


def decode_in_pieces(data, size):
    decoder = Decoder()
    return [frame for at in range(0, len(data), size) for frame in decoder.feed(data[at : at + size])]


@pytest.mark.parametrize("size", [1, 2, 13, 10_000])
def test_frames_survive_any_split(size):
    assert decode_in_pieces(STREAM, size) == SENT


@pytest.mark.parametrize("tail", [b"", bytes(4096)])
def test_every_truncation_gives_the_whole_frames_before_it(tail):
    for cut in range(len(STREAM)):
        decoder, data = Decoder(), STREAM[:cut] + tail
        whole = sum(data[:end] == STREAM[:end] for end in ENDS)
        assert decoder.feed(data) == SENT[:whole]
        assert decoder.intact == [0, *ENDS][whole]


@seeded
@given(st.integers(0, len(STREAM) - 1), st.binary(min_size=1, max_size=80), st.integers(1, 200))
def test_damage_costs_only_the_frames_it_touches(at, noise, size):
    data = STREAM[:at] + noise + STREAM[at + len(noise) :]
    untouched = [
        frame
        for frame, raw, end in zip(SENT, ENCODED, ENDS, strict=True)
        if data[end - len(raw) : end] == raw
    ]
    assert decode_in_pieces(data, size) == untouched


@seeded
@given(st.lists(st.binary(max_size=40) | st.just(ENCODED[0][:2]), max_size=8).map(b"".join))
def test_frames_are_found_after_garbage(garbage):
    assert Decoder().feed(garbage + STREAM) == SENT


@seeded
@given(st.binary(max_size=60) | st.just(b"\x82\xa4type\xa6future\xa1x\x01"))
def test_a_checked_frame_of_nonsense_is_stepped_over(payload):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "_encode", lambda frame: payload)
        nonsense = encode(SENT[0])
    assert Decoder().feed(nonsense + STREAM) == SENT


@pytest.mark.parametrize(
    "frame",
    [
        ev.Steps(1, ("loss",), bytes(3), b"\1"),
        ev.Steps(1, ("loss",), b"", b""),
        ev.Steps(1, ("loss",), bytes(4), b"\7"),
        ev.Steps(0, ("loss",), bytes(4), b"\1"),
        ev.Steps(2**63, ("loss",), bytes(4), b"\1"),
        Buckets(("loss",), bytes(5)),
    ],
)
def test_arrays_of_the_wrong_shape_are_dropped(frame):
    assert Decoder().feed(encode(frame) + STREAM) == SENT


def test_awkward_values_are_encoded():
    sent = [ev.Validated(np.int64(3), {"a\udcff": np.float32("nan")}), ev.Checkpointed(1, Path("/x"))]
    validated, checkpointed = Decoder().feed(b"".join(map(encode, sent)))
    assert (validated.step, checkpointed.path) == (3, "/x")
    assert math.isnan(validated.metrics["a\\udcff"])


def test_the_preamble_is_found_after_text_and_carries_the_version():
    assert frames.after_preamble(b"Welcome!\n") is None
    assert frames.after_preamble(b"Welcome!\n" + frames.PREAMBLE + b"x") == 9 + len(frames.PREAMBLE)
    with pytest.raises(frames.VersionError, match=r"newer cgtop \(format 99"):
        frames.after_preamble(b"\0cgtop frames 99\n")
