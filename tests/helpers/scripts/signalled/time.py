"""A project that signals its own process group in a chosen phase.

It is named like a built-in module, so a worker cannot import it by its file's name.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import torch
from torch.utils.data import DataLoader

from cgtop.core.protocol.commands import Command
from cgtop.core.runs.folder import find_run
from cgtop.core.runs.local import LocalFeed
from cgtop.core.runs.summary import read_summary

_reached = set()


def reach(phase):
    if phase in _reached or os.environ.get("RANK", "0") != "0":
        return
    _reached.add(phase)
    wanted, last = os.environ["SIGNAL_AT"].split()
    for number in (signal.SIGHUP, signal.SIGUSR1, *([signal.Signals[last]] if phase == wanted else [])):
        run = psutil.Process(os.getppid() if "RANK" in os.environ else None)
        # Ranks have groups of their own, and Slurm signals every process.
        others = [each.pid for each in run.children(recursive=True)] if "RANK" in os.environ else []
        command = f"kill -{number:d} -{run.pid} {' '.join(map(str, others))}"
        subprocess.run(command, shell=True, start_new_session=True)


def pause():
    while "validating" not in _reached:
        time.sleep(0.01)
    folder = find_run(os.environ["RUN"])
    feed = LocalFeed(folder)
    while read_summary(folder).status != "paused":
        feed.poll()
        feed.send(Command("pause"))
        time.sleep(0.05)
    reach("paused")


class Rows:
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        x = torch.randn(4, generator=torch.Generator().manual_seed(index))
        return x, x[:1]


class Watched(DataLoader):
    """Reaches `phases[n]` with its nth batch, while its workers live."""

    def __iter__(self):
        for number, batch in enumerate(super().__iter__()):
            if phase := self.phases.get(number):
                reach(phase)
            yield batch


def own_loader():
    loader = Watched(Rows(), 4, num_workers=1, persistent_workers=True)
    loader.phases = {0: "building"}
    next(iter(loader))
    loader.phases = {1: "warmup", 12: "training"}
    return loader


def held_out():
    loader = Watched(Rows(), 1000, num_workers=1, multiprocessing_context="fork")
    loader.phases = {1: "validating"}
    return loader


class Net(torch.nn.Linear):
    def __init__(self):
        multiprocessing.set_start_method(os.environ["START_METHOD"], force=True)
        super().__init__(4, 1)


def optimizer(parameters):
    def saving(_):
        frame = sys._getframe()
        while frame and "checkpoint" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame and "validating" in _reached:
            reach("checkpointing")

    made = torch.optim.SGD(parameters, 0.01)
    made.register_state_dict_pre_hook(saving)
    if os.environ["SIGNAL_AT"].startswith("paused"):
        threading.Thread(target=pause, daemon=True).start()
    return made
