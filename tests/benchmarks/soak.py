"""Train for minutes under random commands, with viewers coming and going. No step may be lost, and memory
must stay flat.

python tests/benchmarks/soak.py demo_configs/mlp.yaml 300 [COMMAND TO LEAVE OUT ...]

Exit status 1 means a lost step, a failed command, or memory that grew by over 2% after the first sample.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pynvml

sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))
from terminal import CGTOP, Terminal

ACTIONS = ["eager", "graph", "graph", "recapture", "recapture", "pause", "checkpoint", "verify", "profile"]
SAMPLES = 10
MOST_GROWTH = 1.02


def cgtop(*words):
    return subprocess.run([CGTOP, *words], check=True, capture_output=True, text=True, timeout=120).stdout


def device_users():
    """Bytes of device memory by process id. In a container, the ids are those of the host."""
    try:
        pynvml.nvmlInit()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        users = [each for card in cards for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
    except pynvml.NVMLError:
        return {}
    return {each.pid: each.usedGpuMemory or 0 for each in users}


def run_process(home):
    ours = (
        each for each in psutil.process_iter(["environ"]) if home in (each.info["environ"] or {}).values()
    )
    return max((each for each in ours if each.pid != os.getpid()), key=lambda each: each.memory_info().rss)


def main(config, seconds, actions, home):
    choose, done, viewers, sizes = random.Random(0), Counter(), [], []
    others = set(device_users())
    cgtop(config, "steps=2000000000", "--detach", "--name", "soak")
    try:
        while (entry := json.loads(cgtop("ls", "--json")))["mode"] != "graph" or not entry["step"]:
            if entry["status"] == "failed":
                sys.exit(f"the run did not start: {entry}")
            time.sleep(0.5)
        process, start = run_process(home), time.monotonic()
        ours = set(device_users()) - others
        print(f"process {process.pid} is replaying; the driver knows it as {sorted(ours)}", flush=True)
        for sample in range(1, SAMPLES + 1):
            while time.monotonic() < start + seconds * sample / SAMPLES:
                done[action := choose.choice(actions)] += 1
                try:
                    cgtop("ctl", "soak", action)
                except subprocess.CalledProcessError as error:
                    done["failed"] += 1
                    print(f"{action}: {error.stdout}{error.stderr}".strip())
                if action == "pause":
                    cgtop("ctl", "soak", "resume")
                if len(viewers) > choose.randrange(4):
                    viewers.pop(0).__exit__()  # killed; until then nobody read its screen
                else:
                    viewers.append(Terminal(CGTOP, "attach", "soak"))
                    done["viewers"] += 1
                time.sleep(choose.random())
            cgtop("ctl", "soak", "recapture")  # always measure in the same state
            time.sleep(1)
            host = process.memory_info().rss / 1e6
            device = sum(size for pid, size in device_users().items() if pid in ours) / 1e6
            sizes.append((host, device))
            print(f"{time.monotonic() - start:4.0f} s: host {host:.0f} MB, device {device:.0f} MB")
    finally:
        for viewer in viewers:
            viewer.__exit__()
        cgtop("ctl", "soak", "stop")
    entry = json.loads(cgtop("ls", "--json"))
    steps = [
        int(line.partition(",")[0]) for line in cgtop("export", "soak", "--format", "csv").splitlines()[1:]
    ]
    whole = steps == list(range(1, entry["step"] + 1))
    print(dict(done))
    print(f"{entry['status']} after {entry['step']:,} steps; {'none' if whole else 'SOME'} lost or doubled")
    flat = all(last <= first * MOST_GROWTH for first, last in zip(sizes[0], sizes[-1], strict=True))
    return 0 if whole and flat and not done["failed"] else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CGTOP_HOME"] = folder
        chosen = [action for action in ACTIONS if action not in sys.argv[3:]]
        sys.exit(main(sys.argv[1], float(sys.argv[2]), chosen, folder))
