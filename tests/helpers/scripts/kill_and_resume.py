"""Trains CONFIG as `whole`, then as `killed` through KILLS kill -9s, printing how each process ended.

Every run is a fork of this process, so torch is imported once.
"""

import os
import random
import signal
import sys
import threading
import time
from itertools import count

import torch._dynamo  # noqa: F401 (each run would import it again)

from cgtop.core.checkpoints import files as checkpoint_files
from cgtop.core.launch import from_config as launch  # noqa: F401
from cgtop.core.runs.folder import runs_home
from cgtop.core.runs.journal_reader import final_state
from cgtop.tui.cli import main

rng = random.Random(0)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_inside_a_checkpoint():
    write, calls, fatal = checkpoint_files.torch.save, count(), rng.randrange(2)

    def torn(content, file):
        write(content, file)
        if next(calls) == fatal:
            file.truncate(file.tell() // 2)
            die()

    checkpoint_files.torch.save = torn


def die_after_a_checkpoint():
    """However fast the machine is, the kill comes before the checkpoint after that."""
    write, calls, delay = checkpoint_files.torch.save, count(), rng.uniform(0, 0.05)

    def timed(content, file):
        if next(calls):
            time.sleep(60)
        threading.Timer(delay, die).start()
        write(content, file)

    checkpoint_files.torch.save = timed


def die_at_any_time():
    threading.Timer(rng.uniform(0, 0.3), die).start()
    die_after_a_checkpoint()


def train(name, fate=None):
    rng.random()
    if (child := os.fork()) == 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if fate:
            fate()
        try:
            main([sys.argv[1], "--headless", "--resume", "--name", name])
        except SystemExit as exit:
            os._exit(exit.code)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    folder = runs_home() / name
    print(
        status, final_state(folder).status.status if (folder / "journal").exists() else "failed", flush=True
    )


train("whole")
for fate in [die_after_a_checkpoint, die_inside_a_checkpoint, die_after_a_checkpoint, die_at_any_time] * (
    int(sys.argv[2]) // 4
):
    train("killed", fate)
train("killed")
