"""What watching the layers costs a healthy run, and what a model of 2,000 modules costs a viewer.

    python tests/benchmarks/layers.py [mlp gpt viewer]

Each demo trains once. Watching is off, on, and on with the layers page open, in turns of 0.1 s, and each
ratio is of all those turns, with its standard error. Exit status 1 means that a budget was missed.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

from dashboard import best, idle, pressed, until
from terminal import CGTOP, Terminal

from cgtop.core import Engine
from cgtop.core.config.loader import load_config
from cgtop.core.control import reporter
from cgtop.core.control.background import Background
from cgtop.core.control.devices import working_on
from cgtop.core.launch.assembly import begin
from cgtop.core.launch.from_config import assembled
from cgtop.core.layers import sampler
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.frames import encode
from cgtop.core.runs.serving.host import RunHost
from cgtop.core.stepping import sealed_step

DEMOS = Path(__file__).parents[2] / "demo_configs"
TURN, FEW_STEPS = 0.1, reporter.FEW_STEPS
KEYS = [("t", b"params"), ("s", b"by params"), ("s", b"by gradient"), ("S", b"lowest"), ("\r", b"fold")]
KEYS += [("+", b"2,001 rows"), ("-", b"501 rows"), ("q", b"findings")]


def turn(loop, control, way, number, seconds=TURN):
    """Samples come as often in a way's own time as they would in a run."""
    layers = control.layers
    layers.on = layers.batches.enabled = way != "off"
    reporter.FEW_STEPS = 10**6 if way == "off" else FEW_STEPS
    if way != "off" and number % round(sampler.SECONDS[way == "open"] / TURN) == 0:
        layers.sampler.next_step = 0
    start, first = time.perf_counter(), control.position
    while time.perf_counter() - start < seconds:
        loop.round()
    control.rows.finish()
    return time.perf_counter() - start, control.position - first


def slowdown(turns, usual):
    """In percent, with its standard error."""
    turns, usual = np.array(turns), np.array(usual)
    ratios = np.divide(*turns.T) / np.divide(*usual.T)
    return (np.divide(*turns.sum(0)) / np.divide(*usual.sum(0)) - 1) * 100, ratios.std() / len(
        ratios
    ) ** 0.5 * 100


def used_memory(state):
    if state.on_tape:
        return psutil.Process().memory_info().rss
    command = [
        "nvidia-smi",
        "-i",
        state.setup.gpu_uuid,
        "--query-gpu=memory.used",
        "--format=csv,noheader,nounits",
    ]
    return int(subprocess.check_output(command)) << 20


def cost(demo, options):
    config, host = load_config(DEMOS / f"{demo}.yaml", options.set), RunHost.create(demo)
    control = Background(lambda: "finished", host).new_control(wants_graph=True)
    device, model = begin(config, control)
    sealed_step.SPOT_CHECK_SECONDS = (3600.0, 3600.0)  # it comes with or without watching, and fills a turn
    turns = {"off": [], "on": [], "open": []}
    with working_on(device), assembled(config, model, device, control) as loop:
        turn(loop, control, "on", 0, 2)
        for number in range(options.turns):
            for way in random.Random(number).sample(list(turns), 3):
                turns[way].append(turn(loop, control, way, number))
        control.layers.on = True
        control.layers.show_interest("memory")
        host.flush()
        split, used = host.state.memory, used_memory(host.state)
        loop.close()
    host.close()
    seconds, steps = np.sum(turns["off"], 0)
    print(f"{demo} on {host.state.setup.device_name}: {seconds / steps * 1e6:.1f} µs a step")
    print({name: size >> 20 for name, size in split.parts.items()}, f"MB; nvidia-smi counts {used >> 20}")
    for way, each in turns.items():
        paces = np.divide(*np.transpose(each)) * 1e6
        print(f"{way}: median {np.median(paces):.1f} µs; slowest {paces.max():.1f}, in turn {paces.argmax()}")
    for way, budget in (("on", 1), ("open", 3)):
        percent, error = slowdown(turns[way], turns["off"])
        yield f"{demo}, {way}: % more time, ±{error:.1f}", percent, budget
    counted = sum(split.parts.values()) - split.parts.get("driver", 0)
    yield f"{demo}: % off nvidia-smi's memory", abs(counted / used - 1) * 100, 5


def viewer(options):
    torch.set_num_threads(1)  # more would only wait for each other
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)) for _ in range(500))
    model, host, sent = nn.Sequential(*blocks), RunHost.create("huge"), []
    publish = host.publish
    host.publish = lambda event: (publish(event), sent.append(event))
    optimizer, data = torch.optim.SGD(model.parameters(), 1e-4), [(torch.randn(2, 4),) * 2]
    engine = Engine(model, optimizer, data, loss=nn.MSELoss(), sink=host, steps=10**9).start()
    host.on_command = engine.send
    while host.state.totals.graph_steps < 10:
        time.sleep(0.1)
    with Terminal(CGTOP, "attach", "huge", size=(120, 36)) as terminal:
        until(terminal, b"loss", time.perf_counter())
        terminal.type("t")
        before = len(sent)
        idle(terminal, 15)
        events = sent[before:]
        terminal.type("q ")  # a pause leaves the cores to the viewer
        idle(terminal, 2)
        rounds = [[pressed(terminal, *each) for each in KEYS] for _ in range(3)]
        terminal.type("qs")
        engine.join()
    host.close()
    assert any(isinstance(each, ev.LayerSample) for each in events)
    yield (
        "2,000 modules: slowest key, ms",
        max(best(each)[0] for each in zip(*rounds, strict=True)) * 1e3,
        100,
    )
    yield "2,000 modules: kB/s to a viewer", sum(len(encode(each)) for each in events) / 15e3, 20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["mlp", "gpt", "viewer"])
    parser.add_argument("--turns", type=int, default=100, help="of each way")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as os.environ["CGTOP_HOME"]:
        for name in options.names:
            for what, value, budget in viewer(options) if name == "viewer" else cost(name, options):
                print(f"{what:36} {value:7.2f}   budget {budget}", flush=True)
                missed |= value > budget
    return missed


if __name__ == "__main__":
    sys.exit(main())
