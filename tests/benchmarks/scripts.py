"""A folder of training scripts: each plain, under cgtop, with `--mode eager`, and as ported by hand.

python tests/benchmarks/scripts.py FOLDER [--only gpt,ppo] [--ways cgtop,port] [--steps 300] [--at-once 4]

A script takes its length from STEPS in the environment, and ends by printing one JSON line: `losses`, a sum
of its `weights`, and `seconds_per_step`. FOLDER/ported may hold the same scripts, edited to use cgtop.
`loader_bound`, beside this file, is run too, and is no part of the means.

Imports take longer than training, so --jobs processes import together and then wait for their turns.
"""

import argparse
import ast
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LOADER_BOUND = Path(__file__).resolve().with_name("loader_bound.py")
CGTOP = ["-m", "cgtop.tui", "--json"]
WAYS = {"plain": [], "cgtop": CGTOP, "eager": [*CGTOP, "--mode", "eager"], "port": []}
READY = "ready to train"
GPU_ROUNDING = 0.02


def wait_then_run(path):
    """In the script's process."""
    sys.argv[:], sys.path[0] = [path], str(Path(path).parent)
    imports = [
        n for n in ast.parse(Path(path).read_bytes()).body if isinstance(n, ast.Import | ast.ImportFrom)
    ]
    exec(compile(ast.Module(imports, []), path, "exec"), {})
    import torch._dynamo  # which the first optimizer would import

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    if card != "CPU":
        ones = torch.ones(4, 4, 4, 4, device="cuda")
        torch.nn.functional.conv2d(ones @ ones, ones).sum().item()
    print(f"{READY}: {card}, torch {torch.__version__}", flush=True)
    input()
    runpy.run_path(path, run_name="__main__")


class Job:
    def __init__(self, script, way):
        self.name, self.way = script.stem, way
        self._path = script.parent / "ported" / script.name if way == "port" else script
        self.result, self.summary, self.card, self.said, self.findings, self.lines = None, {}, "", [], [], []

    def start(self, folder, steps):
        folder = tempfile.mkdtemp(dir=folder)
        self._process = subprocess.Popen(
            [sys.executable, *WAYS[self.way], os.path.abspath(__file__), "--child", self._path],
            cwd=folder,
            env={"OMP_NUM_THREADS": "1", **os.environ, "STEPS": str(steps), "CGTOP_HOME": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def wait_until_ready(self):
        self._read(lambda: self.card)

    def train(self, patience):
        with ThreadPoolExecutor(1) as pool:
            if self.card:
                print(file=self._process.stdin, flush=True)
            try:
                pool.submit(self._read, lambda: self.result).result(patience)
            except TimeoutError:
                self.lines.append(f"killed after {patience} s")
                self._process.kill()

    def finish(self):
        self._read(lambda: False)
        if self._process.wait():
            self.result = None

    def _read(self, done):
        while not done() and (line := self._process.stdout.readline()):
            self._take(line.rstrip())

    def _take(self, line):
        found = json.loads(line) if line.startswith('{"') and line.endswith("}") else {}
        match found.get("type"):
            case "output":
                self._take(found["text"])
                return
            case "summary":
                self.summary = found
            case "findings":
                self.findings = found["findings"]
            case "message" if found["level"] != "info":
                self.said.append(found["text"])
            case "mode_changed" if found.get("fallback"):
                self.said.append(f"step {found['step']}: {found['fallback']}")
            case None if "seconds_per_step" in found:
                self.result = found
            case None if line.startswith(READY):
                self.card = line.partition(": ")[2]
        self.lines.append(line)


def gap(result, plain):
    """The mean gap of the losses, and that of the weights, as shares of plain's."""
    if len(result["losses"]) != len(plain["losses"]):
        return float("inf"), float("inf")
    apart = sum(abs(a - b) for a, b in zip(result["losses"], plain["losses"], strict=True))
    return apart / (sum(map(abs, plain["losses"])) or 1), abs(result["weights"] / plain["weights"] - 1)


def report(jobs, names):
    """Prints the table. False if a run failed, or trained otherwise than plain."""
    card = next((job.card for job in jobs if job.card), "")
    tolerance = 0 if card.startswith("CPU") else GPU_ROUNDING
    sound, ratios = all(job.result for job in jobs), {"cgtop": [], "port": []}
    row = "{:16} {:>9} {:>7} {:>7} {:>9} {:>8} {:>8} {:>7} {:>7}".format
    print(card)
    print(row("", "plain µs", "cgtop", "port", "replayed", "losses", "weights", "agree", "eager"))
    for name in names:
        done = {way: [j for j in jobs if (j.name, j.way) == (name, way) and j.result] for way in WAYS}
        took = {way: min(j.result["seconds_per_step"] for j in each) for way, each in done.items() if each}
        if "plain" not in took:
            continue
        cells = [f"{took['plain'] / took[way]:.2f}x" if way in took else "" for way in ratios]
        for way in ratios.keys() & took.keys() if name != LOADER_BOUND.stem else ():
            ratios[way].append(took["plain"] / took[way])
        shares = [job.summary["graph_steps"] / max(job.summary["steps"], 1) for job in done["cgtop"]]
        cells.append(f"{min(shares):.0%}" if shares else "")
        gaps = [gap(job.result, done["plain"][0].result) for job in done["cgtop"] + done["eager"]]
        agree = all(each <= tolerance for pair in gaps for each in pair)
        sound &= agree
        worst = [f"{max(each):.1e}" if any(each) else "exact" for each in zip(*gaps, strict=True)]
        cells += [*worst, "yes" if agree else "NO"] if gaps else [""] * 3
        cells.append(f"{took['eager'] / took['plain'] - 1:+.1%}" if "eager" in took else "")
        print(row(name, f"{took['plain'] * 1e6:,.0f}", *cells))
    means = [f"{statistics.geometric_mean(each):.2f}x" if each else "" for each in ratios.values()]
    print(row("geometric mean", "", *means, *[""] * 5).rstrip())
    return sound


def explain(job, verbose):
    lines = job.said if job.result else ["failed:", *job.lines[-12:]]
    if verbose:
        lines += [
            f"{one.get('file')}:{one.get('line')} [{one['code']}] {one['message']}" for one in job.findings
        ]
    for line in lines:
        print(f"{job.name}, {job.way}: {line[:300]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", help="names of scripts, with commas")
    parser.add_argument("--ways", default="cgtop,port,eager", help="beside plain")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=1, help="the fastest counts")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)) * 2, help="processes alive")
    parser.add_argument("--at-once", type=int, default=1, help="that train; more than one share the GPU")
    parser.add_argument("--patience", type=float, default=120, help="seconds for one script to train")
    parser.add_argument("--findings", action="store_true", help="print cgtop's")
    parser.add_argument("--logs", type=Path, help="a folder for all that each run printed")
    args = parser.parse_args()
    scripts = [*sorted(args.folder.resolve().glob("*.py")), LOADER_BOUND]
    scripts = [each for each in scripts if not args.only or each.stem in args.only.split(",")]
    ways = dict.fromkeys(["plain", *args.ways.split(",")])
    if not scripts or ways.keys() - WAYS.keys():
        parser.error("no such script or way")
    jobs = [
        Job(script, way)
        for script in scripts
        for _ in range(args.repeats)
        for way in ways
        if way != "port" or (script.parent / "ported" / script.name).exists()
    ]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.at_once) as turns:
        waves = -(-len(jobs) // args.jobs)
        for number in range(waves):
            wave = jobs[number * len(jobs) // waves : (number + 1) * len(jobs) // waves]
            for job in wave:
                job.start(folder, args.steps)
            for job in wave:
                job.wait_until_ready()
            list(turns.map(lambda job: job.train(args.patience), wave))
            for job in wave:
                job.finish()
                explain(job, args.findings)
                if args.logs:
                    args.logs.mkdir(parents=True, exist_ok=True)
                    (args.logs / f"{job.name}-{job.way}.txt").write_text("\n".join(job.lines))
    sound = report(jobs, [each.stem for each in scripts])
    print(f"{args.steps} steps, {args.at_once} training at once, {time.monotonic() - began:.0f} s in all")
    sys.exit(not sound)


if __name__ == "__main__":
    wait_then_run(sys.argv[2]) if sys.argv[1:2] == ["--child"] else main()
