"""Helpers for tests of runs and of the command line."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from paths import SCRIPTS

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.state import RunState
from cgtop.core.runs.listing import list_runs
from cgtop.tui.cli import main

CGTOP = [sys.executable, "-m", "cgtop.tui"]
SCRIPTED = SCRIPTS / "scripted"


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def steps(first, last, mode=ev.StepMode.GRAPH, sign=1):
    """Loss 1/step, and every seventh step skipped."""
    numbers = np.arange(first, last + 1)
    rows = np.stack([sign / numbers, numbers * 0 + 256, numbers * 0 + 0.5, numbers % 7 == 0], 1)
    return ev.Steps.of(first, ev.STEP_COLUMNS, rows, bytes([mode]) * len(numbers))


def strict_json(lines):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in lines.splitlines()]


def invoke(*arguments):
    """A command that needs no process of its own."""
    return CliRunner().invoke(main, list(map(str, arguments)), prog_name="cgtop", catch_exceptions=False)


def entry(name):
    return next((each for each in list_runs() if each.name == name), None)


def wait_for_steps(name):
    wait_for(lambda: (found := entry(name)) and found.status == "running" and found.step)


class Viewer:
    def __init__(self, feed):
        self.feed, self.state, self.events = feed, RunState(), []

    def until(self, condition):
        def caught_up():
            for event in self.feed.poll():
                self.events.append(event)
                self.state.apply(event)
            return condition(self.state)

        wait_for(caught_up)
        return self.state

    def until_link(self, state):
        self.until(lambda _: self.feed.link.state == state)
        return self.until(lambda _: True)


class Shell:
    """Starts cgtop's processes in a folder, and can find every one of them again."""

    def __init__(self, folder):
        self.folder = folder
        self.env = os.environ | {"CGTOP_TEST": str(folder)}

    def scripted(self, name="a.yaml", steps=None, **script):
        """A config for the scripted driver, which this shell's processes use from now on."""
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SCRIPTED), os.getenv("PYTHONPATH")]))
        config = {"model": {"class_path": "a.Model", "init_args": script}, "data": "a.Data"}
        config |= {"optimizer": "a.Optimizer"} | ({"steps": steps} if steps else {})
        (self.folder / name).write_text(json.dumps(config))
        return name

    def start(self, *arguments, command=CGTOP, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*command, *map(str, arguments)], cwd=self.folder, env=self.env, text=True, **pipes | options
        )

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options))

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("CGTOP_TEST") == str(self.folder):
                    found.append(process)
        return found

    def assert_no_process_left(self):
        wait_for(lambda: not self.processes(), 20)


def finish(process):
    out, err = process.communicate(timeout=200)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


@pytest.fixture
def shell(tmp_path, cgtop_home):
    shell = Shell(tmp_path)
    yield shell
    for process in shell.processes():
        with suppress(psutil.Error):
            process.kill()
