"""What `--mode eager` adds to a script: the time in cgtop's stand-ins, against the rest of the same run.

python tests/benchmarks/watching.py SCRIPT [SCRIPT ...] [--steps 300]

Two runs of one script differ by more than that, so it is clocked from inside. The second half is timed.
"""

import argparse
import contextlib
import io
import os
import sys
import warnings
from pathlib import Path
from time import perf_counter

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

from in_process_script import under_cgtop

from cgtop.core.script.standins import StandIns

own = 0.0  # seconds


def clocked(tap):
    def call(original, *args, **kwargs):
        global own

        def unclocked(*args, **kwargs):
            global own
            own += perf_counter()
            try:
                return original(*args, **kwargs)
            finally:
                own -= perf_counter()

        own -= perf_counter()
        try:
            return tap(unclocked, *args, **kwargs)
        finally:
            own += perf_counter()

    return call


def share(script, steps):
    """The marks fall inside a stand-in, whose start `own` has been charged with."""
    marks = []
    mark = [lambda: marks.append((now := perf_counter(), own + now))]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        heard = under_cgtop(script, at={steps // 2: mark, steps - 1: mark}, wants_graph=False)
    if heard.error:
        raise heard.error
    whole, ours = ((late - early) / (steps - 1 - steps // 2) for early, late in zip(*marks, strict=True))
    return f"{ours * 1e6:.0f} µs on {(whole - ours) * 1e6:,.0f}: {ours / (whole - ours):.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scripts", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=300)
    options, put = parser.parse_args(), StandIns.put
    os.environ["STEPS"] = str(options.steps)
    warnings.simplefilter("ignore")
    StandIns.put = lambda self, owner, name, tap, *rest: put(self, owner, name, clocked(tap), *rest)
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    for script in options.scripts:
        print(f"{script.stem}: {share(script, options.steps)}", flush=True)


if __name__ == "__main__":
    main()
