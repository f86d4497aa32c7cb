"""From measurements to verdicts, ratios, the table and the advice."""

import json
import math

import pytest

from cgtop.core.bench.advice import advise
from cgtop.core.bench.results import BenchReport, Card, Prepared, Result, RowTotals, loss_difference
from cgtop.core.bench.rounds import compare_losses
from cgtop.core.bench.rows import ROWS
from cgtop.tui.cli.bench import to_json, to_lines


def report_of(micros, losses=(), totals=None, draws_random=False, precision="fp16"):
    results = {
        name: Result(
            name,
            ROWS[name].label,
            samples=[time * 1e-6 * factor for factor in (0.98, 1.0, 1.06)],
            prepared=Prepared(dict(losses).get(name, (4.0, 2.0)), draws_random),
            totals=totals if totals and ROWS[name].engine else RowTotals(3 << 20),
            kernels=12.0,
        )
        for name, time in micros.items()
    }
    report = BenchReport("a/model.yaml", precision, results, Card("cuda:0", "Some Card", "2.11"))
    compare_losses(report)
    return report


@pytest.mark.parametrize(
    ("losses", "reference", "difference"),
    [
        ((4.0, 2.3), (4.0, 2.0), 0.05),
        ((math.inf, 3.0), (math.nan, 2.0), 0.5),
        ((math.nan, 2.0), (4.0, 2.0), math.inf),
        ((math.nan,), (math.nan,), math.inf),
        ((0.0,), (0.0,), 0.0),
    ],
)
def test_loss_difference(losses, reference, difference):
    assert loss_difference(losses, reference) == pytest.approx(difference)


def test_ratios_and_spread():
    report = report_of({"eager": 1200, "reduce-overhead": 900, "bare": 40, "cgtop": 30})
    row = to_json(report)["rows"][-1]
    ratios = ("us_per_step", "spread", "speedup_over_eager", "speedup_over_reduce_overhead", "time_over_bare")
    assert [row[key] for key in ratios] == pytest.approx([30, 0.04, 40, 30, 0.75])
    lines = to_lines(report)
    assert lines[0] == "model.yaml, Some Card, torch 2.11, fp16"
    assert lines[6].split() == ["cgtop", "30.0", "±4.0%", "40.00x", "0.750x", "12", "3", "MB"]


@pytest.mark.parametrize("losses", [(4.0, 4.0), (math.nan, 2.0)])
def test_a_row_that_trains_differently_gets_no_ratio(losses):
    report = report_of({"eager": 1200, "bare": 40, "cgtop": 30}, {"cgtop": losses})
    result = json.loads(json.dumps(to_json(report), allow_nan=False))
    assert [row["speedup_over_eager"] for row in result["rows"]] == [1, pytest.approx(30), None]
    assert result["losses_agree"] is False
    assert result["advice"].startswith("The losses of cgtop differ")


FALLING = tuple(4 - step / 8 for step in range(16))
JITTERING = tuple(loss + 0.3 * (-1) ** step for step, loss in enumerate(FALLING))


@pytest.mark.parametrize(
    ("row", "losses", "draws_random", "agree"),
    [
        ("cgtop-compile", JITTERING, True, True),
        ("cgtop-compile", (4.0,) * 16, True, False),
        ("cgtop-compile", JITTERING, False, False),
        ("cgtop", JITTERING, True, False),
    ],
)
def test_only_compiled_dropout_may_stray_and_only_by_chance(row, losses, draws_random, agree):
    report = report_of({"eager": 9, row: 3}, {"eager": FALLING, row: losses}, draws_random=draws_random)
    assert report.losses_agree is agree


def test_the_engines_eager_mode_stands_in_for_a_plain_loop():
    assert report_of({"cgtop": 30, "cgtop-eager": 600}).speedup("cgtop") == pytest.approx(20)


def test_a_graph_is_not_compared_with_itself():
    assert report_of({"graph": 9, "bare": 3}).losses_agree is None


@pytest.mark.parametrize(
    ("micros", "totals", "words"),
    [
        (
            {"eager": 1000, "cgtop": 100, "cgtop-compile": 50},
            None,
            "10.0x as fast as eager, and compiling makes",
        ),
        ({"eager": 1000, "cgtop": 100, "cgtop-compile": 98}, None, "leave `compile` off"),
        ({"eager": 1000, "cgtop": 970}, None, "the GPU is busy already"),
        ({"eager": 1000, "cgtop": 900}, RowTotals(replayed=0.0), "replayed only 0%"),
        ({"eager": 1000, "cgtop": 500}, RowTotals(replayed=1.0, data_wait=450e-6), "waits for data"),
        ({"eager": 1000, "graph": 100}, None, "fastest of these rows is hand-written graph"),
    ],
)
def test_advice(micros, totals, words):
    assert words in advise(report_of(micros, totals=totals))
