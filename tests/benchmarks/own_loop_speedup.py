"""The nanoGPT-style demo script against itself without its cgtop lines.

python tests/benchmarks/own_loop_speedup.py [options of demo_configs/own_loop.py]
"""

import os
import re
import runpy
import sys
import tempfile
import time
from pathlib import Path

import torch

from cgtop.core.runs.folder import find_run
from cgtop.core.runs.journal_reader import read_state

SCRIPT = Path(__file__).parents[2] / "demo_configs" / "own_loop.py"
WARMUP, STEPS = 20, 320


def run(source, path):
    """Seconds a step after the warmup, and the last loss."""
    marks = []

    def timed(steps):
        for step in range(steps + 1):
            if step in (WARMUP, steps):
                if torch.cuda.is_available():
                    torch.cuda.synchronize()
                marks.append(time.perf_counter())
            if step < steps:
                yield step

    path.write_text(source.replace("in range(args.steps)", "in timed(args.steps)"))
    script = runpy.run_path(str(path), {"timed": timed}, "__main__")
    return (marks[1] - marks[0]) / (script["args"].steps - WARMUP), script["loss"].item()


def main(folder):
    sys.argv[1:1] = ["--steps", str(STEPS)]
    source = SCRIPT.read_text()
    stripped = re.sub(r"(?m)^(with)?.*# cgtop$", lambda line: "if True:" if line[1] else "", source)
    (plain, expected), (graphed, loss) = (
        run(stripped, folder / "plain.py"),
        run(source, folder / "graphed.py"),
    )
    state = read_state(find_run("own-loop"))[0]
    print(
        f"{state.setup.device_name}: plain {plain * 1e6:.0f} µs, graphed {graphed * 1e6:.0f} µs, "
        f"{plain / graphed:.1f}x, {state.totals.graph_steps / state.totals.step:.1%} replayed; "
        f"last loss {expected:.4f} and {loss:.4f}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CGTOP_HOME"]:
        main(Path(os.environ["CGTOP_HOME"]))
