"""Runs each named script in a fork, and prints how it ended. Each gets its signal after 25 steps."""

import ctypes
import os
import signal
import sys
import threading
import time

import lightning
import torch
import torch._dynamo

from cgtop.core import graphed, watch
from cgtop.core.lightning import GraphCallback
from cgtop.core.protocol.commands import Command
from cgtop.core.system import fatal_signals


def terminate(*_):
    os.kill(os.getpid(), signal.SIGTERM)


def loop(name, then, going=lambda: True):
    with watch(name, steps=1000) as run:
        for step in range(1, 1001):
            run.log(loss=1 / step)
            if step == 25:
                then(run)
            if not going():
                break


def plain():
    loop("plain", terminate)


def hung_up():
    loop("hung_up", lambda _: os.kill(os.getpid(), signal.SIGHUP))


def inside_a_step():
    loop("inside_a_step", lambda _: graphed(lambda x: terminate() or x + 1)(torch.ones(1)))


def paused():
    def pause(run):
        run.control.commands.append(Command("pause"))
        threading.Timer(0.2, terminate).start()

    loop("paused", pause)


def stuck():
    def deadlock(run):
        run.log(other=0)
        threading.Timer(0.2, terminate).start()
        mutex, lock = ctypes.create_string_buffer(64), ctypes.CDLL(None).pthread_mutex_lock
        lock(mutex)
        lock(mutex)

    fatal_signals._GRACE = 0.1
    loop("stuck", deadlock)


def handler_exits():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    loop("handler_exits", terminate)


def handler_sets_a_flag():
    heard = []
    signal.signal(signal.SIGTERM, handler := lambda *_: heard.append(1))
    loop("handler_sets_a_flag", terminate, lambda: not heard)
    sys.exit(8 if signal.getsignal(signal.SIGTERM) is handler else 1)


def child_terminated():
    def fork(_):
        if (child := os.fork()) == 0:
            with watch("child") as run:
                for _ in range(25):
                    run.log(loss=1)
                terminate()
                time.sleep(60)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM

    loop("child_terminated", fork)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def on_train_batch_end(self, *_):
        if self.global_step == 25:
            terminate()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(*callbacks):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=100, callbacks=list(callbacks), **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(400, 2), 4))
    sys.exit(9)


def fit_with_callback():
    fit(GraphCallback("fit_with_callback", mode="eager"))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if (pid := os.fork()) == 0:
            os.dup2(2, 1)
            sys.exit(globals()[name]())
        print(name, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
