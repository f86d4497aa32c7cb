"""What a long, fast run costs its process and its viewers: python tests/benchmarks/runs.py

This process is the run process. Steps are made up, so no GPU is needed.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import psutil

from cgtop.core.protocol import events as ev
from cgtop.core.runs.serving.host import RunHost

CGTOP = [sys.executable, "-m", "cgtop.tui"]
RATE, SECONDS = 50_000, 10


class Source:
    def __init__(self, host):
        self.host, self.step = host, 0
        self.rows = np.random.default_rng(0).random((5000, 4), "f4")
        self.rows[:, 3] = self.rows[:, 3] < 0.005

    def publish(self, count):
        self.host.publish(ev.Steps.of(self.step + 1, ev.STEP_COLUMNS, self.rows[:count], b"\2" * count))
        self.step += count

    def rush_to(self, step):
        """In the blocks that a tick brings at RATE, without the waits between them."""
        while self.step < step:
            self.publish(min(RATE // 10, step - self.step))
            self.host.flush()

    def train(self, block):
        """The share of a core that the publishing thread takes at RATE."""
        (thread,) = [each for each in threading.enumerate() if each.name == "cgtop-publisher"]
        clock = time.pthread_getcpuclockid(thread.ident)
        used, begun, first, timed = time.clock_gettime(clock), time.monotonic(), self.step, 0
        while (passed := time.monotonic() - begun) < SECONDS:
            while self.step - first < passed * RATE:
                self.publish(block)
            if passed > timed:
                self.host.publish(ev.Timing(self.step, "graph", 1 / RATE, 1 / RATE, 0, 0))
                timed += 0.25
            time.sleep(0.002)
        return (time.clock_gettime(clock) - used) / SECONDS


def seconds_to_attach(step):
    """From starting the command to its first line that holds the last step."""
    begun = time.monotonic()
    with subprocess.Popen([*CGTOP, "attach", "long", "--json"], stdout=subprocess.PIPE, text=True) as viewer:
        next(line for line in viewer.stdout if f": {step}," in line)
        seconds = time.monotonic() - begun
        viewer.terminate()
    return seconds


def main():
    host = RunHost.create("long")
    host.publish(ev.StatusChanged("running"))
    source, process = Source(host), psutil.Process()
    for millions in (1, 5, 10):
        source.rush_to(millions * 1_000_000)
        print(f"run process at {millions:2} million steps: {process.memory_info().rss / 1e6:.1f} MB")
    print(f"journal: {(host.folder / 'journal').stat().st_size / source.step:.2f} bytes a step")
    print(f"attach to the live run: {seconds_to_attach(source.step):.2f} s")

    for block in (1, 500):
        print(f"publisher, {block} steps an event, no viewer: {source.train(block):.2%} of a core")
    # The relay is a viewer to the run, and its output is what ssh carries, before compression.
    with tempfile.TemporaryFile() as stream:
        with subprocess.Popen([*CGTOP, "relay", "long"], stdin=subprocess.PIPE, stdout=stream):
            time.sleep(3)
            history = os.fstat(stream.fileno()).st_size
            print(f"publisher, 500 steps an event, one viewer: {source.train(500):.2%} of a core")
            rate = (os.fstat(stream.fileno()).st_size - history) / SECONDS
        print(f"remote viewer: {history / 1e3:.0f} kB of history, then {rate / 1e3:.1f} kB/s")

    host.close()
    print(f"attach to the ended run: {seconds_to_attach(source.step):.2f} s")
    (host.folder / "state").unlink()
    print(f"the same without its state file: {seconds_to_attach(source.step):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["CGTOP_HOME"] = home
        main()
