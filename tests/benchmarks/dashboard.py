"""The dashboard against its budgets: `cgtop attach` in a pseudo-terminal, on a live run of 10 million steps.

    python tests/benchmarks/dashboard.py

The run is a real host, journal and socket, fed made-up steps at a fast GPU's pace. An empty Textual app
is timed beside it, as the floor under the first frame. Exit status 1 means that a budget was missed.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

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


def publish(script, host):
    for event in script.poll():
        host.publish(event)


def keep_training(script, host, done):
    while not done.wait(0.02):
        publish(script.train(STEPS_A_SECOND // 50), host)


def seconds_until(terminal, text, start):
    """Raw bytes are searched, as emulating the screen would take longer than drawing it."""
    seen = b""
    while text not in seen:
        assert time.perf_counter() - start < 30, f"no {text!r} in {seen[-2000:]!r}"
        seen += terminal.read(0.005)
    return time.perf_counter() - start


def start_up(text, *command):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        with Terminal(*command) as terminal:
            times.append(seconds_until(terminal, text, start))
    return median(times)


def new_run_start_up():
    """`cgtop CONFIG`, while its run process imports torch."""
    times = []
    for name in ("first", "second", "third"):
        start = time.perf_counter()
        with Terminal(CGTOP, str(LINEAR), "--name", name) as terminal:
            times.append(seconds_until(terminal, b"quit", start))
            seconds_until(terminal, b"importing", start)
            terminal.type("qs")
            terminal.wait()
    return median(times)


def idle(terminal, seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        terminal.read()


def in_use(seconds, size):
    """The slowest key, the share of a core, and the peak memory in MB."""
    with Terminal(CGTOP, "attach", "big", size=size) as terminal:
        seconds_until(terminal, b"loss scale", time.perf_counter())
        idle(terminal, 1)
        viewer = psutil.Process(terminal.process.pid)
        viewer.cpu_percent()
        idle(terminal, seconds)
        cpu = viewer.cpu_percent()
        keys = [("m", b"Switching"), ("?", b"Marks"), ("o", b"follow"), ("q", b"zoom"), ("+", b"last 3,")]
        latencies = []
        for key, sign in [*keys, ("0", b"log")] * 3:
            idle(terminal, 0.3)
            start = time.perf_counter()
            terminal.type(key)
            latencies.append(seconds_until(terminal, sign, start))
        status = Path(f"/proc/{viewer.pid}/status").read_text()
        return max(latencies), cpu, int(status.split("VmHWM:")[1].split()[0]) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--size", type=int, nargs=2, default=(120, 36), metavar=("COLUMNS", "ROWS"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["CGTOP_HOME"] = home
        host, done = RunHost.create("big"), threading.Event()
        script = scripted_run.trained(scripted_run.built("big", total_steps=2 * options.steps))
        while script.step < options.steps:
            publish(script.train(50_000), host)
            host.flush()
        trainer = threading.Thread(target=keep_training, args=(script, host, done))
        trainer.start()
        try:
            floor = start_up(b"quit", sys.executable, "-c", EMPTY_APP)
            first = start_up(b"quit", CGTOP, "attach", "big")
            fresh = new_run_start_up()
            history = start_up(b"loss scale", CGTOP, "attach", "big")
            key, cpu, memory = in_use(options.seconds, options.size)
        finally:
            done.set()
            trainer.join()
            host.close()
    figures = [
        ("first frame, attach", first, 1, "s"),
        ("first frame, new run", fresh, 1, "s"),
        ("whole history drawn", history, 2, "s"),
        ("slowest key", key * 1000, 250, "ms"),
        ("share of a core", cpu, 10, "%"),
        ("peak memory", memory, 150, "MB"),
    ]
    print(
        f"{options.steps:,} steps, size {options.size}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    )
    for name, value, budget, unit in figures:
        print(f"{name:20} {value:7.3g} {unit:2}  {value / budget:.2f} of the budget of {budget} {unit}")
    print(f"Attach's first frame takes {first / floor:.2f} times an empty Textual app's {floor:.2f} s.")
    return any(value > budget for _, value, budget, _ in figures)


if __name__ == "__main__":
    sys.exit(main())
