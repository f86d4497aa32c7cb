"""The run that `watch` gives: it tells one step of the user's loop from the next."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..control.guest import GuestStep
from ..control.hosting import Hosting
from ..control.run_control import RunControl
from ..protocol import events as ev
from ..runs.plain_values import is_config
from ..stepping.peers import Peers
from .inside import after_the_call

MOST_METRICS = 256  # in one step
_LONGEST_STEP = 256  # graphed calls that a command waits for the end of a step
_LAST_STEP = 2**53
_ALONE = Peers()


class Stop(SystemExit):
    """A viewer stopped the run. `watch` catches it; a rank that is inside none exits quietly."""


class Steering:
    """A step ends when something is about to happen in it for the second time: a name is logged again,
    or a graphed function is called again after an update. The function that began the step also ends it
    after a `log`, for the update may be out of sight. Another, such as an evaluation, stays in the step."""

    def __init__(self, control: RunControl) -> None:
        self.control = control
        self.logged: set[str] = set()
        self._calls = 0  # in the open step
        self._updates_at: dict[object, int] = {}  # `rows.updates` before each function's last call in it
        self._leader: object = None  # the function that began it
        self._named = False  # `log` has given it its number, and will give the next one its own
        self._active = 0.0  # when it last logged or called

    def before(self, guest: GuestStep) -> None:
        control, rows = self.control, self.control.rows
        if guest.run is not control:
            guest.move_to(control)
        trained = rows.updates > self._updates_at.get(guest, rows.updates)
        if trained or (guest is self._leader and self.logged and not self._named):
            self._close_step()
        if not rows.callers and not self.logged:
            self._leader = guest
        self._updates_at[guest] = rows.updates
        self._calls = self._calls + 1 if rows.callers else 0
        between_steps = not rows.callers or not rows.steps or self._calls > _LONGEST_STEP
        if guest.peers.size > 1:
            self._attend(guest.peers, between_steps)
        elif between_steps:
            self._attend_alone()
        self._active = time.time()

    def _complete(self) -> bool:
        return bool(self.logged or self.control.rows.updated)

    def _close_step(self) -> None:
        self.control.rows.close(self._active)
        self.logged.clear()
        self._updates_at.clear()
        self._leader, self._named = None, False

    def _attend_alone(self) -> None:
        if self.control.alone:
            self._attend(_ALONE, True)

    def _attend(self, peers: Peers, between_steps: bool) -> None:
        self.control.attend(peers, between_steps=between_steps)
        if self.control.stopping:
            raise Stop


def _checked_total(steps: object) -> int | None:
    """`1e3` and NumPy's integers are whole numbers too."""
    if steps is None:
        return None
    if isinstance(steps, bool) or not isinstance(steps, int | float | np.integer | np.floating):
        raise TypeError(f"`steps` is a whole number or None, not a {type(steps).__name__}")
    if not 0 <= steps < 2**63 or steps % 1:
        raise ValueError(f"`steps` is a whole number from 0 up, or None if it is unknown, not {steps}")
    return int(steps)


def _step_number(value: Any) -> int | None:
    """None if `value` can name no step. Reading a tensor that is on a GPU would wait for it."""
    if isinstance(value, Tensor) and not value.is_cpu:
        return None
    number = value.item() if isinstance(value, Tensor | np.ndarray | np.generic) else value
    return int(number) if 0 <= number < _LAST_STEP and not number % 1 else None


class Run(Steering):
    current: ClassVar["Run | None"] = None

    def __init__(
        self,
        name: str | None,
        steps: float | None,
        checkpoint: Callable[[], object] | None,
        config: object = None,
    ) -> None:
        self._pid = os.getpid()
        if Run.current is not None and Run.current._pid == self._pid:
            raise RuntimeError(f"`watch` cannot be nested, and `{Run.current.name}` is still open")
        if not isinstance(name, str | None):
            raise TypeError(f"a run's name is a string, not a {type(name).__name__}")
        if checkpoint is not None and not callable(checkpoint):
            raise TypeError(f"`checkpoint` is a function that saves one, not a {type(checkpoint).__name__}")
        if config is not None and not is_config(config):
            raise TypeError(f"`config` is a mapping, such as vars(args), not a {type(config).__name__}")
        self._steps, self._save = _checked_total(steps), checkpoint
        self._open(name, config)
        if checkpoint is not None:
            self.control.checkpoint, self.control.ranks_save_together = self._checkpoint, False
        Run.current = self

    def _open(self, name: str | None, config: object) -> None:
        self._hosting = hosting = Hosting(name, lambda: self.close(None), config=config)
        super().__init__(hosting.control)
        host, self._termination = hosting.host, hosting.termination
        self.name: str | None = name if host is None else host.name
        self.folder: Path | None = None if host is None else host.folder
        self._shown_guests = -1
        self._offset: int | None = None  # 1 if the script counts its steps from 0
        self._warned: set[str] = set()
        self.control.start()

    @after_the_call
    def log(self, metrics: dict[str, Any] | None = None, /, **named: Any) -> None:
        """Add numbers, or tensors of one element, to the current step. It never waits for the device.

        The keyword `step` names that step, and is kept as a metric too.
        """
        metrics = named if metrics is None else {**metrics, **named}
        self._check(metrics)
        rows = self.control.rows
        values = {k: rows.scalar(v) if isinstance(v, Tensor) else float(v) for k, v in metrics.items()}
        repeats = not self.logged.isdisjoint(values.keys() - {"step"} if "step" in named else values)
        if not ("step" in named and self._go_to(named["step"], repeats)) and repeats:
            self._close_step()
            self._attend_alone()
        if len(self.logged | values.keys()) > MOST_METRICS:
            raise ValueError(f"run.log takes {MOST_METRICS} names in one step at most")
        if self._shown_guests < 0:
            self._show_setup(next((v.device for v in values.values() if isinstance(v, Tensor)), None))
        rows.row.update(values)
        self.logged.update(values)
        self._active = time.time()
        self._termination.obey()

    @after_the_call
    def log_validation(self, metrics: dict[str, Any] | None = None, /, **named: Any) -> None:
        """Report a validation, whose `loss` is drawn over the training loss. This reads its tensors."""
        self._check(metrics := {**(metrics or {}), **named})
        step = self.control.rows.steps + self._complete()
        if "step" in named and (number := _step_number(named["step"])) is not None:
            step = number + (self._offset or 0)
            del metrics["step"]
        values = {name: float(metrics[name]) for name in sorted(metrics, key=lambda name: name != "loss")}
        self.control.rows.interrupt()
        self.control.publish(ev.Validated(step, values))
        self._termination.obey()

    def before(self, guest: GuestStep) -> None:
        super().before(guest)
        if len(self.control.steps) != self._shown_guests:
            self._show_setup(guest.subject.device)

    def close(self, error: BaseException | None) -> None:
        Run.current = None
        try:
            if self._complete():
                with suppress(RuntimeError):  # the device may be lost
                    self._close_step()
            if self._termination.received and (self._steps or 0) > self.control.rows.steps:
                self.control.stopping = True  # the script's own handler left the loop early
            self._hosting.report_end(error)
        finally:
            self._hosting.close()

    def _go_to(self, given: Any, repeats: bool) -> bool:
        """Make `given` the open step, if it can be. `repeats`: the open one has some of these names."""
        rows = self.control.rows
        current = rows.steps + 1
        if (number := _step_number(given)) is None:
            self._warn_once("kind", "`step=` names a step only as a whole number from 0 up, on the CPU.")
            return False
        if self._offset is None:
            self._offset = int(number == current - 1)
            if self._offset:
                self.control.publish(ev.Message("`step=` counts from 0 and the run from 1: N is step N + 1."))
        if (step := number + self._offset) < current:
            self._warn_once("back", f"`step={number}` is over, so its values go to step {current:,}.")
            return False
        if step == current and repeats:
            self._warn_once("again", f"`step={number}` was given a name twice, and keeps the last value.")
            self._attend_alone()  # the number may stay the same for a whole epoch
        if step > current and (repeats or self._named or (step == current + 1 and self._complete())):
            self._close_step()
            self._attend_alone()
        rows.gap += step - rows.steps - 1
        self._named = True
        return True

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.control.publish(ev.Message(f"run.log: {text}", "warning"))

    def _check(self, metrics: dict[str, Any]) -> None:
        if Run.current is not self:
            raise RuntimeError("this run has ended: log inside its `with watch(...)` block")
        for name, value in metrics.items():
            if not isinstance(name, str):
                raise TypeError(f"a metric's name is a string, not {name!r}")
            if isinstance(value, Tensor | np.ndarray):
                if value.shape and math.prod(value.shape) != 1:
                    raise ValueError(f"`{name}` has shape {list(value.shape)}, and a metric is one number")
            elif not isinstance(value, float | Real | np.bool_):
                raise TypeError(f"`{name}` is a {type(value).__name__}, and a metric is a number or a tensor")

    def _show_setup(self, device: torch.device | None) -> None:
        guests, device = self.control.steps, device or torch.device("cpu")
        if self._shown_guests < 0:
            self.control.notice_unusable_gpu(device)
        self._shown_guests = len(guests)
        modules = [module for guest in guests for module in guest.subject.modules()]
        ranks = max((guest.peers.size for guest in guests), default=1)
        self.control.show_setup(device, "", modules, self._steps, ranks)

    def _checkpoint(self) -> None:
        assert self._save is not None
        path = self._save()
        shown = str(path) if isinstance(path, str | Path) else ""
        self.control.publish(ev.Checkpointed(self.control.position, shown))
