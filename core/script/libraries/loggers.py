"""What a script gives to TensorBoard, wandb and the Hugging Face Trainer's logs, which still get it."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from ...control.rows import Value
from ...stepping.following import unfollowed
from ...system.imports import AfterImports
from ..boundaries import Boundaries
from ..guests import Guests
from ..standins import StandIns
from ..steps import validation_name

Original = Callable[..., Any]
Values = Callable[..., Mapping[Any, Any]]  # from a logger's arguments

_DEEPEST = 4  # of dicts inside a logged dict


def _scalar(writer: Any, tag: Any = "", scalar_value: Any = None, *_: Any, **__: Any) -> Mapping[Any, Any]:
    return {tag: scalar_value}


def _scalars(
    writer: Any, main_tag: Any = "", tag_scalar_dict: Any = None, *_: Any, **__: Any
) -> Mapping[Any, Any]:
    return {main_tag: tag_scalar_dict}


def _data(data: Any = None, *_: Any, **__: Any) -> Mapping[Any, Any]:
    return data if isinstance(data, Mapping) else {}


def _logs(handler: Any, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> Mapping[Any, Any]:
    return logs


class Loggers:
    def __init__(self, boundaries: Boundaries, guests: Guests, stand_ins: StandIns) -> None:
        self._at, self._guests, self._stand_ins = boundaries, guests, stand_ins
        self._inside = False  # of a logger, which may hand its values on to another
        self.reported: set[str] = set()  # a fit's validation metrics, which its logger is given too

    def install(self, imports: AfterImports) -> None:
        for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
            imports.when(name, self._tap_tensorboard)
        imports.when("wandb", self._tap_wandb)
        imports.when("transformers.trainer_callback", self._tap_trainer)

    def tap(self, owner: Any, name: str, values: Values, *, in_guests: bool = True) -> None:
        """Not `in_guests` if a graphed step charts what it gives this logger by itself."""

        def call(original: Original, *args: Any, **kwargs: Any) -> Any:
            if self._inside or not self._at.is_here() or (self._at.in_guest and not in_guests):
                return original(*args, **kwargs)
            self._inside = True
            try:
                result = original(*args, **kwargs)
            finally:
                self._inside = False
            with self._at.safely:
                if self._at.in_guest:
                    self._guests.after_call(self._chart, dict(_numbers(values(*args, **kwargs), "", 0)))
                else:
                    with unfollowed(ops=0):
                        self._chart(dict(_numbers(values(*args, **kwargs), "", 0)))
            return result

        self._stand_ins.put(owner, name, call)

    def _chart(self, numbers: Mapping[str, Any]) -> None:
        """Call it with no follower on."""
        steps, rows = self._at.steps, self._at.control.rows
        training: dict[str, Value] = {}
        for name, value in numbers.items():
            if (short := validation_name(name)) is None:
                training[name] = rows.scalar(value) if isinstance(value, Tensor) else float(value)
            elif not (self._guests.in_fit and name.startswith(tuple(self.reported))):  # as `NAME_epoch` too
                steps.log_validation({short: float(value.detach() if isinstance(value, Tensor) else value)})
        if self._guests.in_fit:
            steps.close()  # sends the validation, ahead of the fit's own
            rows.row |= {
                name: value for name, value in steps.with_room(training).items() if name not in rows.row
            }
        elif training:
            steps.log(training)

    def _tap_tensorboard(self, module: ModuleType) -> None:
        self.tap(module.SummaryWriter, "add_scalar", _scalar)
        self.tap(module.SummaryWriter, "add_scalars", _scalars)

    def _tap_wandb(self, wandb: ModuleType) -> None:
        def init(original: Original, *args: Any, **kwargs: Any) -> Any:
            """It binds `wandb.log` anew, and a disabled run has a `log` of its own."""
            run = original(*args, **kwargs)
            with self._at.safely:
                self.tap(wandb, "log", _data)
                if "log" in getattr(run, "__dict__", ()):
                    self.tap(run, "log", _data)
                else:
                    self.tap(type(run), "log", lambda run, *args, **kwargs: _data(*args, **kwargs))
            return run

        self.tap(wandb, "log", _data)
        self._stand_ins.put(wandb, "init", init)

    def _tap_trainer(self, module: ModuleType) -> None:
        def begin(original: Original, handler: Any, args: Any, state: Any, *rest: Any, **named: Any) -> Any:
            with self._at.safely:
                self._at.total_is_known = True
                self._at.set_total(self._at.steps.count + int(state.max_steps - state.global_step))
            return original(handler, args, state, *rest, **named)

        handler = getattr(module, "CallbackHandler", None)
        self.tap(handler, "on_log", _logs)
        self._stand_ins.put(handler, "on_train_begin", begin)


def _numbers(given: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in given.items():
        if isinstance(value, Mapping) and depth < _DEEPEST:
            yield from _numbers(value, f"{prefix}{key}/", depth + 1)
        elif isinstance(value, Tensor):
            if value.numel() == 1 and not value.is_complex() and not value.is_meta:
                yield f"{prefix}{key}", value
        elif isinstance(value, np.ndarray):
            if value.size == 1 and value.dtype.kind in "biuf":
                yield f"{prefix}{key}", value.item()
        elif isinstance(value, Real | np.bool_) and not (isinstance(value, int) and value.bit_length() > 127):
            yield f"{prefix}{key}", value
