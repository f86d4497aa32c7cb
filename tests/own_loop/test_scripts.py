"""The demo scripts, against the same scripts without cgtop."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from own_loops import assert_same, rows_of, state_of

DEMOS = Path(__file__).parents[2] / "demo_configs"


@pytest.fixture
def run_script(tmp_path, monkeypatch, device):
    def run(name, source, *arguments):
        (path := tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setattr(sys, "argv", [str(path), "--device", device, *map(str, arguments)])
        return runpy.run_path(str(path), run_name="__main__")

    return run


def test_the_nanogpt_script_matches_its_plain_form(run_script, device):
    source = (DEMOS / "own_loop.py").read_text()
    stripped, changed = re.subn(r"(?m)^(with)?.*# cgtop$", lambda line: "if True:" if line[1] else "", source)
    assert changed <= 5
    assert "graphed" not in stripped
    sizes = ("--steps", 40, "--width", 16, "--depth", 1, "--context", 8, "--batch", 2)
    expected, actual = run_script("plain", stripped, *sizes), run_script("graphed", source, *sizes)
    assert_same(actual["loss"], expected["loss"], device, loose=True)
    # The keys' bias has no gradient but rounding noise, which Adam blows up: compare the matrices.
    assert_same(actual["groups"][0]["params"], expected["groups"][0]["params"], device, loose=True)
    assert actual["scaler"].get_scale() == expected["scaler"].get_scale()
    assert [row["lr"] for row in rows_of("own-loop")] == pytest.approx(list(map(actual["get_lr"], range(40))))
    assert state_of("own-loop").totals.graph_steps > 36


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_the_cond_script_matches_a_python_if(run_script, precision):
    source = (DEMOS / "conditional.py").read_text()
    stripped = source.replace("@graphed\n", "").replace('"conditional"', '"plain"')
    stripped = stripped.replace("cond(finite, update, back_off)", "update() if finite else back_off()")
    assert "cond(" not in stripped
    for name, text in (("plain", stripped), ("graphed", source)):
        run_script(name, text, "--steps", 150, "--precision", precision)
    expected, actual = rows_of("plain"), rows_of("conditional")
    assert [row | {"mode": ""} for row in actual] == [row | {"mode": ""} for row in expected]
    totals = state_of("conditional").totals
    assert totals.graph_steps >= 146
    assert (0 < totals.skipped < 100) if precision == "fp16" else totals.latest["loss_scale"] == 2**32
    assert totals.latest["lr"] == pytest.approx(0.1 * 0.99999 ** (150 - totals.skipped), rel=1e-4)
