"""With this folder on PYTHONPATH, cgtop's processes train with a scripted driver and never import torch.

The config's `model.init_args` are the script: see `Scripted`.
"""

import ctypes
import os
import queue
import subprocess
import sys
import threading
import time
import types


def wait_for_file(path):
    while path and not os.path.exists(path):
        time.sleep(0.01)


class Scripted:
    """Reports `block` steps every `pause` seconds, with loss 1/step, after running `act`."""

    def __init__(self, config, sink, resume, block=10, pause=0.005, act=None, importing=None, building=None):
        self.config, self.sink, self.resume = config, sink, resume
        self.block, self.pause, self.act, self.building = block, pause, act, building
        self.commands = queue.SimpleQueue()
        self.send = self.commands.put
        self.step, self.mode, self.lr = 0, config.mode, 0.5
        self.thread = threading.Thread(target=self.train, daemon=True)
        self.start = self.thread.start
        wait_for_file(importing)

    abandoned = False

    def join(self, timeout=None):
        self.thread.join(timeout)
        return not self.thread.is_alive()

    def train(self):
        import numpy as np

        from cgtop.core.protocol import events as ev

        publish, total = self.sink.publish, self.config.steps
        publish(ev.Phase("building"))
        wait_for_file(self.building)
        if self.act == "reject":
            return publish(reject(self, ev))
        publish(ev.Setup("cpu", "script", "cpu tape", "fp32", total))
        if self.resume:
            saved = self.sink.folder / "saved"
            self.step = int(saved.read_text()) if saved.exists() else 0
            publish(ev.Rewound(self.step, self.step // 7, self.step))
        publish(ev.StatusChanged("running"))
        status = "running"
        while status != "stopped" and self.step != total:
            while status != "stopped" and (status == "paused" or not self.commands.empty()):
                status = self.obey(self.commands.get(), status, ev)
            if status == "stopped":
                break
            steps = np.arange(self.step, min(self.step + self.block, total or np.inf)) + 1
            rows = np.stack([1 / steps, steps * 0 + 256, steps * 0 + self.lr, steps % 7 == 0], 1)
            mode = ev.StepMode.GRAPH if self.mode == "graph" else ev.StepMode.EAGER
            publish(ev.Steps.of(self.step + 1, ev.STEP_COLUMNS, rows, bytes([mode]) * len(steps)))
            self.step += len(steps)
            if self.act and (ending := globals()[self.act](self, ev)):
                return publish(ending)
            self.act = None
            time.sleep(self.pause)
        self.checkpoint(ev)
        return publish(ev.StatusChanged("stopped" if status == "stopped" else "finished"))

    def obey(self, command, status, ev):
        if command.action in ("eager", "graph"):
            self.mode = command.action
            self.sink.publish(ev.ModeChanged(self.step, self.mode))
        elif command.action == "checkpoint":
            self.checkpoint(ev)
        elif command.action == "lr":
            self.lr = command.value
            self.sink.publish(ev.Message(f"lr is now {self.lr}"))
        elif command.action == "verify":
            self.sink.publish(ev.Message("nothing to verify", "warning"))
        elif command.action in ("pause", "resume"):
            status = "paused" if command.action == "pause" else "running"
            self.sink.publish(ev.StatusChanged(status))
        return "stopped" if command.action == "stop" else status

    def checkpoint(self, ev):
        self.sink.flush()
        if self.sink.folder:
            (self.sink.folder / "saved").write_text(str(self.step))
            self.sink.publish(ev.Checkpointed(self.step, "saved"))


def chatter(driver, ev):
    import atexit

    print("from python \x1b]0;title\x07 [/x] \udcff")
    print("to stderr", file=sys.stderr)
    print("USDT:2026-01-02 03:04:05 7:8 SyncActivityProfilerHandler.cpp:52] profiler_start", file=sys.stderr)
    print("ERROR: External init callback must run in same thread as registerClient (1 != 2)", file=sys.stderr)
    print("10%\r50%\r100%")
    # PyDLL keeps the GIL, and this is more than a pipe holds by default.
    ctypes.PyDLL(None).puts(b"from c\n" + b"filler\n" * 12_000 + b"c is done")
    subprocess.run(["echo", "from a child"])
    if (worker := os.fork()) == 0:
        print("from a fork")
        os._exit(0)
    os.waitpid(worker, 0)
    atexit.register(print, "at exit")
    print("no newline", end="")


def flood(driver, ev):
    for _ in range(8):
        print("\n".join(["line"] * 15_000))
        driver.sink.flush()


def fork_worker(driver, ev):
    if os.fork() == 0:
        print(f"worker {os.getpid()}")
        time.sleep(60)
        os._exit(0)


def crash(driver, ev):
    driver.sink.flush()
    ctypes.string_at(0)


def troubles(driver, ev):
    """In steps 11 to 14: a loss that is not finite, a loss scale that collapses, and a stall."""
    nan = float("nan")
    rows = [[1, 4096, 1, 0], [nan, 4096, 1, 1], [nan, 2048, 1, 1], [1, 2, 1, 1]]
    driver.sink.publish(ev.Steps.of(11, ev.STEP_COLUMNS, rows, bytes([ev.StepMode.GRAPH]) * 4))
    driver.step = 14
    for seconds, over in ((30.0, False), (60.0, False), (61.0, True)):
        driver.sink.publish(ev.Stalled(14, seconds, over=over))
    driver.sink.flush()


def hang(driver, ev):
    time.sleep(600)


def fail(driver, ev):
    return ev.StatusChanged("failed", "model.py:3: \x1b[2Jboom", "Traceback (most recent call last):\n  here")


def reject(driver, ev):
    return ev.StatusChanged("failed", "a.yaml:2: no such class", bad_config=True)


def launch(config, sink, *, resume=False):
    return Scripted(config, sink, resume, **config.model.init_args)


sys.modules["cgtop.core.launch.from_config"] = types.SimpleNamespace(launch=launch)
