"""Turns a script's backward passes, updates and logged values into one row for each step."""

import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ..control.rows import Value
from ..control.run_control import RunControl
from ..protocol import events as ev
from .lead import Lead

MOST_NAMES = 256  # in a run
MOST_WAITING = 256  # backward passes, before an optimizer that has never updated is taken to be unused

_OWN_NAMES = frozenset((*ev.STEP_COLUMNS, "grad_norm"))
_VALIDATION = re.compile(r"^(?:val|valid|validation|eval)[/_]|[/_](?:val|valid|validation|eval)$", re.I)


class Ran(NamedTuple):
    """How a stretch of the script has run, in the form that `Rows.called` takes."""

    mode: ev.StepMode
    interrupted: bool = False
    input_size: int = 0
    optimizers: tuple[()] = ()

    @property
    def followed(self) -> bool:
        return self.mode == ev.StepMode.GRAPH


class ScriptSteps:
    """A row stays open after its update, since a script logs a step's values after that.

    Call it with no follower on.
    """

    def __init__(self, control: RunControl) -> None:
        self._control, self.lead = control, Lead()
        self._ended: float | None = None  # when the open row's step did
        self._loss: Value | None = None  # summed since the last update
        self._norm: Value | None = None
        # Until an optimizer updates, each backward may yet turn out to be a step.
        self._waiting: list[tuple[Value | None, Ran | None]] = []
        self._by_backward = False
        self._logged: set[str] = set()  # in the open row
        self._names: set[str] = set()
        self._validation: dict[str, float] = {}
        self._validated_at = 0

    @property
    def count(self) -> int:
        return self._control.rows.steps + (self._ended is not None)

    @property
    def between(self) -> bool:
        """All of a step's updates are made, and the next one has had no backward."""
        return self._loss is None and not self.lead.awaits_others

    @property
    def shows_no_steps(self) -> bool:
        return not (self.lead.any_made or self._by_backward)

    @property
    def counts_updates(self) -> bool:
        return self.lead.updates > 0

    def backward(self, loss: Value | None, ran: Ran | None = None) -> bool:
        """Whether that has ended a step. `ran` is given until `counts_updates`."""
        if not self.lead.awaits_others:
            self.close()
        if self.counts_updates:
            self._add(loss)
            return False
        self._waiting.append((loss, ran))
        self._by_backward |= not self.lead.any_made or len(self._waiting) > MOST_WAITING
        if self._by_backward:
            self._count_waiting()
        return self._by_backward

    def clipped(self, norm: Value) -> None:
        if self.counts_updates or not self._by_backward:
            self._norm = norm
        else:
            self._control.rows.row["grad_norm"] = norm

    def update(self, optimizer: Optimizer, turn: int, metrics: Mapping[str, Value], factor: float) -> None:
        """`turn` is what `lead` has said of it. `factor` is what the `lr` command has put on its rate."""
        rows = self._control.rows
        if not turn:
            self.close()
            rows.gap, self.lead.missed = rows.gap + self.lead.missed, 0
        for loss, ran in self._waiting:
            self._add(loss)
            self.ran(ran)
        self._waiting = []
        suffix = f"_{turn + 1}" if turn else ""
        for name, value in (("loss", self._loss), ("grad_norm", self._norm)):
            if value is not None and self._has_room(name + suffix):
                rows.row.setdefault(name + suffix, value)
        self._loss = self._norm = None
        if not turn:
            lr = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
            if isinstance(lr, Tensor | float | int):
                rows.row.setdefault("lr", rows.scalar(lr) if isinstance(lr, Tensor) else float(lr) * factor)
            rows.row.update(metrics)
            self._ended = time.time()

    def ran(self, how: Ran | None) -> None:
        if how is not None:
            self._control.rows.called(how, frozenset())

    def log(self, values: Mapping[str, Value], *, replaces: bool = False) -> None:
        """Unless it `replaces` them, a value does not take the name of one of cgtop's own."""
        if not self._logged.isdisjoint(values):
            self.close()
        self._control.rows.row |= self.with_room(values, replaces)
        self._logged |= values.keys() & self._names | values.keys() & _OWN_NAMES

    def with_room(self, values: Mapping[str, Value], replaces: bool = False) -> dict[str, Value]:
        """By the names that they are charted under."""
        names = (f"logged/{name}" if name in _OWN_NAMES and not replaces else name for name in values)
        return {
            name: value for name, value in zip(names, values.values(), strict=True) if self._has_room(name)
        }

    def end_by_hand(self) -> None:
        """For a loop that shows no backward and no update."""
        self._ended = time.time()

    def log_validation(self, values: Mapping[str, float]) -> None:
        """A logger takes one value at a time, so those of one step are sent together."""
        if self._validated_at != self.count or not self._validation.keys().isdisjoint(values):
            self._send_validation()
        self._validated_at = self.count
        self._validation |= {name: value for name, value in values.items() if self._has_room(f"val/{name}")}
        self._control.rows.interrupt()

    def close(self) -> None:
        """The open row, if its step has ended."""
        if self._ended is not None:
            ended, self._ended, self._logged = self._ended, None, set()
            self._control.rows.close(ended)
        self._send_validation()

    def finish(self) -> None:
        self._count_waiting()
        self.close()

    def _add(self, loss: Value | None) -> None:
        if loss is not None:
            self._loss = loss if self._loss is None else self._loss + loss

    def _count_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for loss, ran in waiting:
            self.close()
            if loss is not None:
                self._control.rows.row.setdefault("loss", loss)
            self.ran(ran)
            self._ended = time.time()

    def _has_room(self, name: str) -> bool:
        if name not in self._names and len(self._names) <= MOST_NAMES:
            if len(self._names) == MOST_NAMES:
                text = f"A run charts {MOST_NAMES} names at most, so `{name}` and later ones are left out."
                self._control.publish(ev.Message(text, "warning"))
                name = ""
            self._names.add(name)
            return bool(name)
        return name in self._names

    def _send_validation(self) -> None:
        if self._validation:
            values, self._validation = self._validation, {}
            ordered = {name: values[name] for name in sorted(values, key=lambda name: name != "loss")}
            self._control.publish(ev.Validated(self._validated_at, ordered))


def validation_name(name: str) -> str | None:
    """`loss` for `val/loss`, `eval_loss` or `Loss/val`; None for a metric of the training."""
    rest = _VALIDATION.sub("", name, count=1)
    return None if rest == name or not rest else "loss" if rest.lower() == "loss" else rest
