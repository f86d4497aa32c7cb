"""Train a config in this process, and keep what it reports."""

import numpy as np

from cgtop.core.config.loader import load_config
from cgtop.core.launch.from_config import launch
from cgtop.core.protocol import events as ev


class Launched:
    folder = None

    def __init__(self, path, *overrides):
        self.events = []
        driver = launch(load_config(path, overrides), self)
        driver.start()
        assert driver.join(280)
        end = self.all(ev.StatusChanged)[-1]
        assert end.status == "finished", f"{end.cause}\n{end.traceback}"

    def publish(self, event):
        self.events.append(event)

    def flush(self):
        pass

    def all(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def __getitem__(self, name):
        return np.concatenate([steps.rows[:, steps.names.index(name)] for steps in self.all(ev.Steps)])

    def assert_sealed(self, share):
        assert not [each for event in self.all(ev.Findings) for each in event.findings if each.effect]
        modes = b"".join(steps.modes for steps in self.all(ev.Steps))
        assert modes.count(ev.StepMode.GRAPH) > share * len(modes), (modes, self.all(ev.Findings)[-1:])
