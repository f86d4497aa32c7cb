"""What diagnosis adds to the start of a config, and what a snapshot and the guard cost.

Run it as `python tests/benchmarks/doctor.py demo_configs/gpt.yaml [KEY=VALUE ...]`.
"""

import sys
import time
import timeit
from pathlib import Path
from unittest import mock

from cgtop.core.config.loader import load_config
from cgtop.core.doctor.forecast.doctor import Doctor
from cgtop.core.launch.checking import check
from cgtop.core.purity.snapshot import Snapshot


class TimedDoctor(Doctor):
    def __init__(self, subject):
        super().__init__(subject)
        self.subject = subject

    def watch(self, call):
        start = time.perf_counter()
        result = super().watch(call)
        print(f"watched step   {time.perf_counter() - start:8.3f} s")
        return result

    def examine(self, call, inputs):
        start = time.perf_counter()
        diagnosis = super().examine(call, inputs)
        print(f"examination    {time.perf_counter() - start:8.3f} s")
        for name, work in (("snapshot", lambda: Snapshot(self.subject)), ("taking a guard", self.guard)):
            print(f"{name:14} {min(timeit.repeat(work, number=1, repeat=9)) * 1e3:8.3f} ms")
        print(f"guard's check  {min(timeit.repeat(self.guard().changed, number=100)) * 1e4:8.3f} µs")
        return diagnosis


if __name__ == "__main__":
    with mock.patch("cgtop.core.follow.graphed_step.Doctor", TimedDoctor):
        check(load_config(Path(sys.argv[1]), sys.argv[2:]))
