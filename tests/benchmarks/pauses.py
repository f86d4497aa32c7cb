"""What the warm-up, a recapture and a kernel profile cost a running config.

python tests/benchmarks/pauses.py demo_configs/gpt.yaml
"""

import statistics
import sys
from pathlib import Path

from cgtop.core.config.loader import load_config
from cgtop.core.engine.engine import EventQueue
from cgtop.core.launch.from_config import launch
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.commands import Command

SPELL = 0.8  # seconds of training around each command


class Watched:
    def __init__(self, config):
        self.sink, self.seen = EventQueue(), []
        self.driver = launch(config, self.sink).start()

    def until(self, wanted):
        while True:
            self.seen.append(event := self.sink.events.get())
            if isinstance(event, ev.StatusChanged) and event.status in ev.ENDED:
                sys.exit(f"the run ended: {event.cause}")
            if wanted(event):
                return event

    def spell(self, action=None):
        """Seconds and steps from one report of steps to a later one, with `action` in between."""
        first = self.until(lambda event: isinstance(event, ev.Steps))
        if action:
            self.driver.send(Command(action))
        last = self.until(lambda event: isinstance(event, ev.Steps) and event.time > first.time + SPELL)
        return last.time - first.time, last.last - first.last

    def step_seconds(self):
        seconds, steps = self.spell()
        return seconds / steps


def main(path, *overrides):
    run = Watched(load_config(Path(path), overrides))
    captured = run.until(lambda event: isinstance(event, ev.Captured))
    phases = {event.name: event.time for event in reversed(run.seen) if isinstance(event, ev.Phase)}
    print(next(event.device_name for event in run.seen if isinstance(event, ev.Setup)))
    print(f"warmup, watched: {phases['capturing'] - phases['warmup']:.2f} s")
    print(f"first capture: {captured.seconds * 1e3:.0f} ms")
    run.spell()
    usual = run.step_seconds()
    lost = [seconds - steps * usual for seconds, steps in (run.spell("recapture") for _ in range(5))]
    print(f"a step: {usual * 1e6:.1f} µs")
    print(
        f"training lost to a recapture: {statistics.median(lost) * 1e3:.0f} ms, {max(lost) * 1e3:.0f} at most"
    )
    for _ in range(2):
        run.driver.send(Command("profile"))
        profile = run.until(lambda event: isinstance(event, ev.Profiled))
        run.spell()
        after = run.step_seconds() / usual
        print(f"a step after a profile of {profile.kernels_per_step:.0f} kernels: {after:.3f}x")
    run.driver.send(Command("stop"))
    run.driver.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
