"""Neither the size of a text nor the number of metrics costs an event."""

import csv
import io
import re
import traceback
from contextlib import closing

import pytest
from run_helpers import invoke

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.findings import Finding
from cgtop.core.protocol.frames import Decoder, encode
from cgtop.core.protocol.state import RunState
from cgtop.core.runs.folder import Claim
from cgtop.core.runs.journal_reader import final_state
from cgtop.core.runs.serving.host import RunHost

HUGE = "first" + "é" * 20_000_000 + "last"


def record(*events):
    with closing(RunHost.create("a")) as host:
        for event in events:
            host.publish(event)
    return host.folder


def received(*events):
    return Decoder().events(b"".join(map(encode, events)))


def assert_both_ends_of_huge(text):
    head, count, tail = re.search(r"(firsté*) \[shortened: ([\d,]+) char[^]]*\] (é*last)", text).groups()
    assert len(head) + int(count.replace(",", "")) + len(tail) == len(HUGE) and len(text) <= 32_000


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (ev.Message, lambda event: event.text),
        (ev.Output, lambda event: event.text),
        (lambda text: ev.ModeChanged(1, "graph", text), lambda event: event.fallback),
        (
            lambda text: ev.Findings(1, (Finding("error", "x", text),)),
            lambda event: event.findings[0].message,
        ),
        (lambda text: ev.Validated(1, {text: 1.0}), lambda event: next(iter(event.metrics))),
        (lambda text: ev.Steps.of(1, (text,), [[1]], b"\1"), lambda event: event.names[0]),
    ],
)
def test_a_huge_text_arrives_with_both_ends(make, read):
    (event,) = received(make(HUGE))
    assert_both_ends_of_huge(read(event))
    assert received(event) == [event]


def test_a_huge_exception_keeps_its_cause_and_every_frame():
    frames = "".join(traceback.format_stack())
    folder = record(ev.StatusChanged("failed", f"model.py:3: {HUGE}", f"{frames}ValueError: {HUGE}"))
    for _ in ("from the state file", "from the journal"):
        status = final_state(folder).status
        assert status.cause.startswith("model.py:3: first") and status.traceback.startswith(frames)
        assert_both_ends_of_huge(status.cause)
        (folder / "state").unlink(missing_ok=True)


def test_many_long_texts_in_one_event_fit_a_frame():
    message = "first" + "\n" * 100_000 + "last"
    (event,) = received(ev.Findings(1, (Finding("error", "x", message),) * 600))
    assert [each.message.split()[::6] for each in event.findings] == [["first", "last"]] * 600


def test_a_crash_with_a_huge_message_is_not_blamed_on_kill():
    (claim := Claim.new("a")).release()
    (claim.folder / "last-words").write_text(f"Fatal Python error: Aborted\n{HUGE[:100_000]}last")
    status = final_state(claim.folder).status
    assert "crashed: Aborted" in status.cause and status.traceback.endswith("last")


def test_long_metric_names_that_differ_only_in_the_gap_stay_apart():
    names = tuple("x" * 50_000 + middle + "x" * 50_000 for middle in "ab")
    folder = record(ev.Steps.of(1, names, [[1, 2]], b"\1"))
    header, row = csv.reader(io.StringIO(invoke("export", "a").stdout))
    assert final_state(folder).totals.latest == {header[-2]: 1, header[-1]: 2} and row[-2:] == ["1.0", "2.0"]


def test_a_new_metric_at_every_step_is_bounded_in_the_state_and_whole_in_the_export():
    numbers = range(1, 601)
    folder = record(
        *(ev.Steps.of(step, (f"m{step}",), [[step]], b"\1") for step in numbers),
        ev.Steps.of(601, ("loss", "m1", "m600"), [[0.5, 7, 8]], b"\1"),
    )
    state = final_state(folder)
    series = state.history.series()
    assert series.names == (*(f"m{step}" for step in range(1, 101)), "loss")
    assert series.records["high"][:100].diagonal().tolist() == list(range(1, 101))
    assert (folder / "state").stat().st_size < 601 * 101 * 21 and len(state.totals.latest) <= 105
    assert [state.totals.latest[name] for name in ("loss", "m1", "m600")] == [0.5, 7, 8]
    assert invoke("logs", "a").stdout.count("only the first 100 are charted") == 1
    rows = list(csv.DictReader(io.StringIO(invoke("export", "a").stdout)))
    assert [float(rows[step - 1][f"m{step}"]) for step in numbers] == list(numbers)


def test_many_wide_validations_still_reach_a_late_viewer():
    state, metrics = RunState(), {f"accuracy of class {number:0180}": 0.5 for number in range(100)}
    for step in range(1, 1001):
        state.apply(ev.Validated(step, metrics))
    (standing,) = received(state.replay()[-1])
    first, *_, last = standing.validations
    assert (first.step, last.step, last.metrics) == (1, 1000, metrics)


def test_an_exception_that_cannot_be_printed_is_still_named():
    from cgtop.core.stepping.failure import describe_failure

    class Odd(Exception):
        def __str__(self):
            return self.missing

    assert describe_failure(Odd()) == "Odd"
