"""How long `cgtop check` probes a config.

Run it as `python tests/benchmarks/doctor.py demo_configs/gpt.yaml [KEY=VALUE ...]`.
"""

import sys
import time
from pathlib import Path
from unittest import mock

from cgtop.core.config.loader import load_config
from cgtop.core.doctor.forecast.doctor import Doctor
from cgtop.core.launch.checking import check


class TimedDoctor(Doctor):
    def watch(self, call):
        start = time.perf_counter()
        result = super().watch(call)
        print(f"watched step   {time.perf_counter() - start:8.3f} s")
        return result

    def examine(self, call, inputs):
        start = time.perf_counter()
        findings = super().examine(call, inputs)
        print(f"examination    {time.perf_counter() - start:8.3f} s")
        return findings


if __name__ == "__main__":
    with mock.patch("cgtop.core.launch.forecast_step.Doctor", TimedDoctor):
        check(load_config(Path(sys.argv[1]), sys.argv[2:]))
