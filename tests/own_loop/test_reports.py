"""What a watched script's prints and losses tell its run."""

import logging
import os
import sys

import pytest
from own_loops import messages_of, state_of
from tqdm import tqdm

from cgtop.core import watch
from cgtop.core.protocol import events as ev


def printed():
    return [(each.stream, each.text) for each in state_of("run").log if isinstance(each, ev.Output)]


def test_prints_are_copied_and_the_streams_stay_as_they_were(capsys):
    stdout, attributes = sys.stdout, dict(vars(sys.stdout))
    logger = logging.Logger("made before the block")
    logger.addHandler(logging.StreamHandler(sys.stderr))
    with watch("run"):
        assert sys.stdout is stdout
        print("one", 2)
        logger.warning("logged")
        for _ in tqdm(range(3), bar_format="{n} of {total}", mininterval=0):
            pass
        print("no newline", end="")
    print("\nafterwards")
    assert vars(stdout) == attributes
    assert capsys.readouterr() == (
        "one 2\nno newline\nafterwards\n",
        "logged\n\r0 of 3\r1 of 3\r2 of 3\r3 of 3\r3 of 3\n",
    )
    assert printed() == [
        ("stdout", "one 2"),
        ("stderr", "logged"),
        ("stderr", "3 of 3"),
        ("stdout", "no newline"),
    ]


def test_a_terminal_stays_one_and_a_fork_still_prints_to_it(monkeypatch):
    screen, line = os.openpty()
    with open(screen, "rb", 0) as screen, open(line, "w", 1) as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        with watch("run"):
            if not (child := os.fork()):
                try:
                    print("child", sys.stdout.isatty())
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
            print("parent", sys.stdout.isatty())
        assert [screen.readline(), screen.readline()] == [b"child True\r\n", b"parent True\r\n"]
    assert printed() == [("stdout", "parent True")]


@pytest.mark.parametrize(("name", "every"), [("loss", 1), ("train/loss", 1), ("loss", 10)])
def test_a_nan_loss_is_warned_of_and_never_ends_the_loop(name, every):
    with watch("run") as run:
        for step in range(1, 2201):
            loss = {name: 1.0 if step < 30 else float("nan")} if step % every == 0 else {}
            run.log(loss, seen=step)
    assert messages_of("run").count("The loss has not been finite since step 30.") == 1
    assert (state_of("run").status.status, state_of("run").totals.step) == ("finished", 2200)
