"""The dashboard in a real pseudo-terminal."""

import os
import random
import re
import signal
import sys

import pytest
from paths import HELPERS
from piloting import SNAPSHOTS
from terminal import Terminal

PROGRAM = """
import sys, scripted_run
from cgtop.tui.dashboard.app import run_dashboard
script = scripted_run.fallen_back(file=sys.argv[1])
outcome = run_dashboard(script)
print("left running", not outcome.state.ended, "signal", outcome.signal, "torch", "torch" in sys.modules)
"""
STREAMED = """
import scripted_run
from cgtop.tui.dashboard.app import Dashboard
script = scripted_run.trained()
events = script.poll()
script.poll = lambda: [events.pop(0) for _ in events[:2]]
Dashboard(script, clock=script.clock).take_terminal()
"""


def dashboard(file="model.py", **options):
    return Terminal(sys.executable, "-c", PROGRAM, str(file), cwd=HELPERS, **options)


def test_partial_repaints_add_up_to_the_whole_screen():
    whole = (SNAPSHOTS / "wide.txt").read_text(encoding="utf-8")
    with Terminal(sys.executable, "-c", STREAMED, cwd=HELPERS) as terminal:
        terminal.expect(" *\n".join(map(re.escape, whole.splitlines())))


def test_sigterm_restores_the_terminal():
    with dashboard() as terminal:
        terminal.expect("EAGER")
        assert not terminal.restored
        terminal.process.send_signal(signal.SIGTERM)
        assert terminal.wait() == 0 and terminal.restored
        assert b"left running True signal 15 torch False" in terminal.written


@pytest.mark.parametrize("keys", ["\x1a", ""], ids=["ctrl-z", "sigstop"])
def test_a_frozen_viewer_comes_back_whole_and_still_restores_the_terminal(keys):
    with dashboard() as terminal:
        terminal.expect("q quit")
        terminal.type(keys) if keys else terminal.process.send_signal(signal.SIGSTOP)
        while not os.waitpid(terminal.process.pid, os.WUNTRACED | os.WNOHANG)[0]:
            terminal.read()
        terminal.read()
        assert terminal.restored == bool(keys)
        terminal.screen.reset()
        terminal.process.send_signal(signal.SIGCONT)
        terminal.expect(r"EAGER[\s\S]*q quit")
        while terminal.written.count(b"\x1b[?1049h") < 2:  # keys typed before that are dropped
            terminal.read()
        terminal.type("ql")
        assert terminal.wait() == 0 and terminal.restored


@pytest.mark.parametrize("controlling", [True, False], ids=["sighup", "no signal"])
def test_a_hang_up_ends_the_viewer(controlling):
    with dashboard(controlling=controlling) as terminal:
        terminal.expect("EAGER")
        terminal.hang_up()
        assert terminal.wait() in (0, 128 + signal.SIGHUP)


def test_e_hands_the_terminal_to_the_editor_and_takes_it_back(tmp_path):
    source, editor = tmp_path / "my model.py", tmp_path / "editor"
    source.touch()
    editor.write_text('#!/bin/sh\necho "editing at $1"; read typed; echo "$typed" > "$2"\n')
    editor.chmod(0o755)
    with dashboard(source, EDITOR=str(editor)) as terminal:
        terminal.expect("EAGER")
        terminal.type("dje")
        terminal.expect(r"editing at \+44")
        assert terminal.restored
        terminal.type("fixed\n")
        terminal.expect("Press r to load the edit")
        assert source.read_text() == "fixed\n"
        terminal.type("e")
        terminal.expect(r"editing at \+44")
        terminal.type("\x03")
        terminal.expect("ended with status")
        terminal.type("qql")
        assert terminal.wait() == 0 and terminal.restored


def test_mashing_and_resizing_in_an_ascii_locale():
    with dashboard(LC_ALL="C", size=(20, 5)) as terminal:
        terminal.expect("EAGER")
        terminal.type("".join(random.Random(0).choices("mrcvpedogl0hjk+-? \t", k=200)) + "do")
        terminal.resize(80, 24)
        terminal.expect(r"\+- events and output -")
        terminal.type("qql")
        assert terminal.wait() == 0 and terminal.restored
        assert terminal.written.isascii() and b"left running True signal None" in terminal.written


ALERTING = """
import sys, numpy, scripted_run
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.state import RunState
from cgtop.tui.dashboard.app import run_dashboard
script, past = scripted_run.built("a\\x07\\x1b]2;b").steps(loss=[numpy.nan]), RunState()
script.steps(loss=numpy.ones(500)).add(ev.Stalled, 9, 30).add(ev.Stalled, 9, 40, over=True)
for event in script.poll():
    past.apply(event)
script._events = past.replay()
news = [
    lambda: script.steps(loss=[numpy.nan, numpy.nan], after=100),
    lambda: script.add(ev.Stalled, 503, 30),
    lambda: script.add(ev.StatusChanged, "failed", "out of memory"),
]
script.send = lambda command: news.pop(0)()
run_dashboard(script)
"""


def test_bell_and_title_tell_of_news_but_not_of_history_and_the_title_is_given_back():
    name = r"a\x07\x1b]2;b"
    with Terminal(sys.executable, "-c", ALERTING, cwd=HELPERS) as terminal:

        def await_title(title):
            while f"\x1b]2;{title}\x1b\\".encode() != re.findall(rb"\x1b]2;.*?\x1b\\", terminal.written)[-1]:
                assert terminal.process.poll() is None
                terminal.read()

        def bells():
            return re.sub(rb"\x1b]22;\w+\a", b"", terminal.written).count(b"\a")  # Textual sets the pointer

        terminal.expect("not finite")
        await_title(f"cgtop {name}")
        assert bells() == 0
        for rings, (key, word) in enumerate(zip("crm", ("NaN", "STALLED", "FAILED"), strict=True), 1):
            terminal.type(key)
            await_title(f"{word}: {name} - cgtop")
            assert bells() == rings
        terminal.type("l")
        await_title(f"cgtop {name}")
        terminal.type("q")
        assert terminal.wait() == 0 and terminal.restored
