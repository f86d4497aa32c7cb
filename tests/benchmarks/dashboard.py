"""The dashboard against its budgets: `cgtop attach` in a pseudo-terminal, on a live run of 10 million steps,
and on eight runs of a million, half of them live.

    python tests/benchmarks/dashboard.py

Each run is a real host, journal and socket, fed made-up steps at a fast GPU's pace. A time is the best of
several tries, and beside it is the CPU time that the viewer spent, which other load changes less. An empty
Textual app is timed as the floor under the first frame. Exit status 1 means that a budget was missed.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

import scripted_run
from terminal import CGTOP, Terminal

from cgtop.core.runs.serving.host import RunHost

LINEAR = Path(__file__).parents[2] / "demo_configs" / "linear.yaml"
STEPS_A_SECOND = 30_000
EMPTY_APP = """
from textual.app import App
from textual.widgets import Static
class Empty(App):
    def compose(self):
        yield Static("quit")
Empty().run()
"""


# A key, and text that its answer puts on screen. Each round ends where it began.
KEYS_OF_ONE = [("m", b"Switching"), ("?", b"Drawing"), ("o", b"follow"), ("q", b"zoom"), ("+", b"last 3,")]
KEYS_OF_ONE += [("0", b"log"), ("a", b"enlarge"), ("q", b"recapture")]
KEYS_OF_EIGHT = [("+", b"last "), ("\x1b[D", b"move"), ("+", b",000 steps"), ("\x1b[F", b"alone")]
KEYS_OF_EIGHT += [
    ("0", "─".encode() * 20),
    ("\t", b"2/4"),
    ("\x1b[Z", b"loss scale"),
    ("2", b"2 m-2"),
    ("1", b"1 m-1"),
]
KEYS_OF_EIGHT += [("a", b"enlarge"), ("q", b"alone")]


def publish(script, host):
    for event in script.poll():
        host.publish(event)
    script.journal.clear()


def made_up(name, steps, **config):
    host = RunHost.create(name)
    script = scripted_run.trained(
        scripted_run.recorded(scripted_run.built(name, total_steps=2 * steps), **config)
    )
    while script.step < steps:
        for _ in range(16):
            publish(script.train(STEPS_A_SECOND // 10), host)
        host.flush()
    return script, host


@contextmanager
def training(runs):
    def keep_training():
        while not done.wait(0.05):
            for script, host in runs:
                publish(script.train(STEPS_A_SECOND // 20), host)

    done, trainer = threading.Event(), threading.Thread(target=keep_training)
    trainer.start()
    try:
        yield
    finally:
        done.set()
        trainer.join()
        for _, host in runs:
            host.close()


def cpu_time(terminal):
    """Of all its threads, past and present."""
    return sum(psutil.Process(terminal.process.pid).cpu_times()[:2])


def until(terminal, text, start, cpu_before=0.0):
    """Seconds, and CPU seconds. Raw bytes are searched: emulating the screen takes longer than drawing it."""
    seen = b""
    while not all(each in seen for each in (text if isinstance(text, list) else [text])):
        assert time.perf_counter() - start < 30, f"no {text!r} in {seen[-2000:]!r}"
        seen += terminal.read(0.005)
    return time.perf_counter() - start, cpu_time(terminal) - cpu_before


def best(tries):
    """The least seconds, and the least CPU seconds."""
    return tuple(map(min, *tries))


def start_up(text, *command):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        with Terminal(*command) as terminal:
            times.append(until(terminal, text, start))
    return best(times)


def new_run_start_up():
    """`cgtop CONFIG`, while its run process imports torch."""
    times = []
    for name in ("first", "second", "third"):
        start = time.perf_counter()
        with Terminal(CGTOP, str(LINEAR), "--name", name) as terminal:
            times.append(until(terminal, b"quit", start))
            until(terminal, b"importing", start)
            terminal.type("qs")
            terminal.wait()
    return best(times)


def idle(terminal, seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        terminal.read()


def pressed(terminal, keys, sign):
    idle(terminal, 0.3)
    cpu, start = cpu_time(terminal), time.perf_counter()
    terminal.type(keys)
    return until(terminal, sign, start, cpu)


def zooming(size):
    """From the whole run to single steps with exact values, in a viewer that has not read the journal yet."""
    times, step, script = [], 123_456, scripted_run.Script()
    script.step = step - 1
    exact = str(script.train(1).poll()[0].rows[0, 0])
    for _ in range(5):
        with Terminal(CGTOP, "attach", "big", size=size) as terminal:
            until(terminal, b"loss scale", time.perf_counter())
            terminal.type(f":{step}")
            times.append(pressed(terminal, "\rz", [b"50 steps", exact.encode()]))
    return best(times)


def in_use(names, drawn, keys, seconds, size):
    """The slowest key, the share of a core, and the peak memory in MB."""
    with Terminal(CGTOP, "attach", *names, size=size) as terminal:
        until(terminal, drawn, time.perf_counter())
        idle(terminal, 2)
        before = cpu_time(terminal)
        idle(terminal, seconds)
        share = (cpu_time(terminal) - before) / seconds * 100
        rounds = [[pressed(terminal, *each) for each in keys] for _ in range(3)]
        for keys in ("x", "x", "n", "+", "[", "+", "[", "z"):  # the journals are read
            terminal.type(keys)
            idle(terminal, 0.5)
        slowest = tuple(map(max, *map(best, zip(*rounds, strict=True))))
        status = Path(f"/proc/{terminal.process.pid}/status").read_text()
        return slowest, share, int(status.split("VmHWM:")[1].split()[0]) / 1024


def one_run(options):
    with training([made_up("big", options.steps)]):
        yield "an empty Textual app", start_up(b"quit", sys.executable, "-c", EMPTY_APP), None
        yield "first frame, attach", start_up(b"quit", CGTOP, "attach", "big"), 1
        yield "first frame, new run", new_run_start_up(), 1
        yield "whole history drawn", start_up(b"loss scale", CGTOP, "attach", "big"), 2
        yield "zoom to single steps", zooming(options.size), 0.5
        key, share, memory = in_use(["big"], b"loss scale", KEYS_OF_ONE, options.seconds, options.size)
        yield from [("slowest key", key, 0.1), ("% of a core", share, 10), ("peak memory, MB", memory, 200)]


def eight_runs(options):
    runs = [made_up(f"m-{k}", options.steps // 10, lr=k / 100, seed=k % 2) for k in range(1, 9)]
    names, drawn = [host.name for _, host in runs], [f"0.0{k} ".encode() for k in range(1, 9)]
    for _, host in runs[4:]:
        host.close()
    with training(runs[:4]):
        yield "eight: all drawn", start_up([*drawn, b"loss scale"], CGTOP, "attach", *names), 2
        key, share, memory = in_use(names, drawn, KEYS_OF_EIGHT, options.seconds, options.size)
        yield from [("eight: slowest key", key, 0.1), ("eight: % of a core", share, 10)]
        yield "eight: peak memory, MB", memory, 200


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--size", type=int, nargs=2, default=(120, 36), metavar=("COLUMNS", "ROWS"))
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as home:
        os.environ["CGTOP_HOME"] = home
        for name, measured, budget in chain(one_run(options), eight_runs(options)):
            value, cpu = measured if isinstance(measured, tuple) else (measured, None)
            shown = f"{value:.3g}" if cpu is None else f"{value:.3f} s ({cpu:.2f} s of CPU)"
            print(f"{name:24} {shown:26} {f'budget {budget}' if budget else ''}", flush=True)
            missed |= bool(budget) and value > budget
    print(
        f"{options.steps:,} steps, size {options.size}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    )
    return missed


if __name__ == "__main__":
    sys.exit(main())
