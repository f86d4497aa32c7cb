"""Compares many random programs with plain PyTorch. `--show` prints each one's source."""

import argparse
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

from program_runs import compare
from programs import program


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="start no program after this long"
    )
    parser.add_argument("--show", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    start, ways, different = time.monotonic(), Counter[str](), 0
    for seed in range(options.first, options.first + options.count):
        if time.monotonic() - start > options.seconds:
            break
        if options.show:
            print(program(seed, smooth=options.device != "cpu").source)
        try:
            difference, way = compare(seed, options.device)
        except Exception:
            difference, way = traceback.format_exc(limit=-4), "crashed"
        ways[way] += 1
        if difference:
            different += 1
            print(f"seed {seed} ({way}): {difference}", flush=True)
    mostly = ", ".join(f"{way} {ways[way]}" for way in ("sealed", "followed", "eager"))
    ran = f"{ways.total()} programs from seed {options.first} on {options.device}"
    print(f"{ran} in {time.monotonic() - start:.0f} s: {different} differ; mostly {mostly}")
    return int(different > 0)


if __name__ == "__main__":
    sys.exit(main())
