"""Runs a script's text in this process, plainly or as `cgtop SCRIPT` does once torch is imported."""

import runpy
from collections import deque

import torch

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.commands import Command
from cgtop.core.protocol.state import RunState
from cgtop.core.script.training import ScriptTraining


class Heard:
    """A sink, and what the script left behind."""

    def __init__(self, folder):
        self.folder, self.events, self.state = folder, [], RunState()
        self.scope, self.error = {}, None

    def publish(self, event):
        self.events.append(event)
        self.state.apply(event)

    def flush(self):
        pass

    def of(self, kind):
        return [each for each in self.events if isinstance(each, kind)]

    def column(self, name):
        """By step, where it has a value."""
        blocks = [each for each in self.of(ev.Steps) if name in each.names]
        pairs = (enumerate(each.rows[:, each.names.index(name)].tolist(), each.first) for each in blocks)
        return {step: value for pair in pairs for step, value in pair if value == value}

    @property
    def modes(self):
        """A letter a step: warmup, eager or graph."""
        return "".join(ev.StepMode(mode).name[0].lower() for each in self.of(ev.Steps) for mode in each.modes)

    def messages(self, level=None):
        return [each.text for each in self.of(ev.Message) if level in (None, each.level)]


def plainly(path, **names):
    try:
        return runpy.run_path(str(path), names, "__main__")
    finally:
        torch.set_grad_enabled(True)


def under_cgtop(path, *, at=None, wants_graph=True, **names):
    """`at` gives, for a step, the command to send after it, or a function to call."""
    heard, commands, at = Heard(path.parent), deque(), dict(at or {})

    def after_step(step):
        for each in at.pop(step, ()):
            each() if callable(each) else commands.append(Command(each) if isinstance(each, str) else each)

    training = ScriptTraining(heard, commands, wants_graph=wants_graph, after_step=after_step)
    training.start()
    try:
        heard.scope = runpy.run_path(str(path), names, "__main__")
    except BaseException as error:
        heard.error = error
    finally:
        heard.publish(training.finish(heard.error))
        torch.set_grad_enabled(True)
    return heard
