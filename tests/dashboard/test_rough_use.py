"""Odd text, odd numbers, odd sizes and mashed keys."""

import random

import numpy as np
import pytest
import scripted_run as runs
from hypothesis import given, settings
from hypothesis import strategies as st
from piloting import piloted, watching
from rich.cells import cell_len

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.findings import Finding, StackFrame
from cgtop.tui.dashboard.board import Board
from cgtop.tui.dashboard.pages import sheets
from cgtop.tui.dashboard.pages.charts import MetricsPage, Overview
from cgtop.tui.dashboard.pages.page import Quit

ODD = "[/x] x[idx] \x1b[2J\x1b]0;title\x07\r\n模型\t\x9b"
SHEETS = [sheets.FindingsPage, sheets.OutputPage, sheets.Profile, sheets.Gauges, sheets.Help, sheets.About]


def odd_everywhere():
    script = runs.built(ODD, device_name=ODD, precision=ODD, ranks=2).steps(**{ODD: np.ones(9), "loss": 1})
    stack = (StackFrame(ODD, 1, ODD, ODD),)
    finding = Finding("error", ODD, ODD, ODD, ODD, 1, ODD, ODD, stack, ((ODD, ODD),), ODD, 1)
    script.add(ev.Findings, 9, (finding,)).add(ev.ModeChanged, 9, "graph", ODD).add(ev.Phase, ODD, ODD)
    script.add(ev.Profiled, 9, "graph", 1, 1.0, 1, None, (ev.Kernel(ODD, 1.0, 1),), ODD)
    script.add(ev.Machine, (ev.Gpu(0, name=ODD),), ODD).add(ev.Validated, 9, {ODD: 1.0})
    script.add(ev.Provenance, (ODD,), ODD, {ODD: ODD}, ev.Git(ODD), {ODD: ODD}, {ODD: ODD})
    return script.add(ev.Verified, 9, False, ODD).add(ev.Message, ODD, "error").add(ev.Output, ODD)


def draw_every_page(scripts, size, metric=0, log=None, cursor=False, by_time=False):
    board = Board(scripts, scripts[0].clock)
    board.by_time = by_time
    board.receive()
    board.next_metric(metric)
    if log is not None:
        board.log_axes[board.metric] = log
    if cursor:
        board.viewport.move(-1)
        board.jump(forward=False)
    board.ask_for_detail()
    board.receive()
    board.view.hush()
    for page in (Overview, MetricsPage, *SHEETS, Quit):
        rows = ["".join(part.text for part in row) for row in page(board, {}).draw(*size)]
        assert all(row.isprintable() for row in rows)
        if size[0] >= 20 and size[1] >= 5:
            assert len(rows) == size[1] and {cell_len(row) for row in rows[:-1]} == {size[0]}
            assert rows[-1].rstrip().endswith(("quit", "back", "stay")) and cell_len(rows[-1]) <= size[0]
            # A frame that was cut short means that the panels did not add up.
            assert (
                page is Quit or "".join(rows).count("╭") == "".join(rows).count("╯") or page is sheets.Gauges
            )


@piloted
async def test_markup_stays_text_and_controls_never_reach_the_terminal():
    async with watching(odd_everywhere()) as user:
        for key in ("tab", "e", "d", "o", "p", "g", "i", "a"):
            text = await user.press(key)
            assert text.replace("\n", "").isprintable()
            assert text.count(r"[/x] x[idx] \x1b[2J") >= 2


KINDS = [runs.Script, runs.starting, runs.built, runs.fallen_back, odd_everywhere]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(KINDS), min_size=1, max_size=3),
    st.tuples(st.integers(1, 130), st.integers(1, 45))
    | st.sampled_from([(20, 5), (50, 12), (50, 16), (400, 100)]),
    st.booleans(),
    st.booleans(),
)
def test_every_page_fits_any_terminal(scripts, size, cursor, by_time):
    draw_every_page([script() for script in scripts], size, cursor=cursor, by_time=by_time)


@pytest.mark.filterwarnings("error")
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.floats(width=32), min_size=1, max_size=30),
    st.floats(),
    st.integers(0, 3),
    st.sampled_from([None, True, False]),
    st.booleans(),
    st.booleans(),
)
def test_any_numbers_can_be_drawn(values, other, metric, log, cursor, compared):
    script = runs.built().steps(loss=values, loss_scale=values, lr=values, skipped=np.array(values) > 0)
    script.add(ev.Validated, 1, {"loss": other}).add(ev.Timing, 1, "graph", other, other, other, other)
    draw_every_page([script, runs.fallen_back()][: 1 + compared], (110, 34), metric, log, cursor)


@piloted
async def test_no_color_leaves_no_colour(monkeypatch):
    async with watching(runs.trained()) as user:
        coloured, text = (
            {part.style.color.name for row in user.rows for part in row if part.style.color},
            user.text,
        )
    monkeypatch.setenv("NO_COLOR", "1")
    async with watching(runs.trained()) as user:
        plain = {part.style.color.name for row in user.rows for part in row if part.style.color}
        assert user.text == text
    assert plain == {"default"} and {"green", "cyan"} < coloured


@piloted
async def test_the_terminal_keeps_its_own_background_and_palette():
    async with watching(runs.fallen_back()) as user:
        for key in ("escape", "d"):
            await user.press(key)
            styles = {part.style for row in user.rows for part in row}
            assert all(style.bgcolor is None or style.bgcolor.is_default for style in styles)
            assert all(style.color is None or style.color.is_system_defined for style in styles)


@piloted
async def test_mashed_keys_leave_the_dashboard_working():
    script = runs.fallen_back().add(ev.Phase, "capturing")
    keys = [
        *"mrcvpedogl0hjk+-?x ainNfsz[]12",
        "tab",
        "escape",
        "up",
        "down",
        "pagedown",
        "end",
        "enter",
        "left",
    ]
    async with watching(script, (80, 24)) as user:
        await user.press(*random.Random(0).choices(keys, k=50))
        assert "Not captured" in await user.press("escape")
        assert len(user.app.screen_stack) == 1 and "stop" not in script.sent
