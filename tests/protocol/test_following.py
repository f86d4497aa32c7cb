"""Which steps were followed, and what findings cost, as viewers learn it."""

import msgspec
import numpy as np
from scripted_run import costly

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.blocks import coalesce, part
from cgtop.core.protocol.frames import Decoder, encode
from cgtop.core.protocol.state import RunState
from cgtop.core.runs.journal_reader import fold
from cgtop.tui.printing.printer import RunPrinter


def blocks(*stretches):
    first = 1
    for way, count in stretches:
        modes = bytes([ev.StepMode.EAGER if way == "eager" else ev.StepMode.GRAPH]) * count
        yield ev.Steps.of(first, ("loss",), np.ones((count, 1)), modes, b"\1" * count * (way == "followed"))
        first += count


def test_followed_steps_are_counted_through_joining_splitting_and_a_late_viewers_replay():
    state, late = RunState(), RunState()
    joined = coalesce(blocks(("eager", 3), ("followed", 7), ("sealed", 300_000), ("followed", 2000)))
    for event in Decoder().events(b"".join(map(encode, joined))):
        fold(state, event)
    for event in Decoder().events(b"".join(map(encode, state.replay()))):
        late.apply(event)
    for totals in (state.totals, late.totals):
        assert (totals.graph_steps, totals.followed_steps, totals.way) == (302_007, 2007, "followed")
    assert part(joined[0], 2, 6).followed == bytes([0, 1, 1, 1])
    state.apply(ev.Rewound(20, 0, 17, 7))
    assert state.totals.followed_steps == 7


def test_a_released_viewer_reads_followed_steps_as_graph_steps():
    class ReleasedSteps(msgspec.Struct):
        first: int
        modes: bytes

    (steps,) = blocks(("followed", 2))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(steps), type=ReleasedSteps).modes == b"\2\2"


def test_a_frame_with_too_few_flags_is_dropped():
    assert Decoder().events(encode(ev.Steps.of(1, ("loss",), [[1], [2]], b"\2\2", b"\1"))) == []


def test_a_new_figure_alone_is_kept_and_not_printed_again(capfd):
    for as_json in (False, True):
        printer = RunPrinter(as_json)
        for findings in (costly(), costly(split=5e-3)[::-1]):
            printer.show([ev.Findings(1, findings).after(printer.state.findings)])
        assert capfd.readouterr().out.count("`item` reads") == len(printer.state.log) == 1
        assert printer.state.findings[-1].seconds == 5e-3
    assert ev.Findings(1, costly(split=1.0)).after(costly()[:2]).new == [costly()[2]]
    assert not ev.Findings(1, costly()[:2]).after(costly()).remeasured
