"""How soon the picker shows 500 runs, and what it costs while open: python tests/benchmarks/picker.py"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

import made_up_runs
from terminal import CGTOP, Terminal

from cgtop.core.config.loader import load_config
from cgtop.core.config.resolved import resolved
from cgtop.core.runs.summary import write_settings

RUNS, TRIES, IDLE = 500, 5, 10


def make_runs():
    path = Path(__file__).parents[2] / "demo_configs" / "mlp.yaml"
    config = resolved(load_config(path))
    first = made_up_runs.finished("mlp", config, [0.9, 0.5, 0.4])
    for number in range(2, RUNS + 1):
        config["seed"], config["optimizer"]["init_args"]["lr"] = number % 5, number / 1e5
        write_settings(shutil.copytree(first, first.with_name(f"mlp-{number}")), str(path), config)


def seconds_until(terminal, pattern, begun):
    terminal.expect(pattern)
    return time.monotonic() - begun


def main():
    make_runs()
    openings = []
    for _ in range(TRIES):
        begun = time.monotonic()
        with Terminal(CGTOP) as terminal:
            openings.append(seconds_until(terminal, rf"(?s){RUNS} runs.*lr=", begun))
    print(f"{RUNS} runs on screen: {min(openings):.2f} s at best, {max(openings):.2f} s at worst")
    with Terminal(CGTOP) as terminal:
        terminal.expect("lr=")
        process, begun = psutil.Process(terminal.process.pid), time.monotonic()
        process.cpu_percent()
        while time.monotonic() < begun + IDLE:
            terminal.read()
        print(f"open: {process.cpu_percent():.1f}% of a core, {process.memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CGTOP_HOME"]:
        main()
