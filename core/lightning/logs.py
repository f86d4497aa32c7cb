"""`self.log` inside the step: its values leave the graph as outputs, and are logged after each call."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..control.guest import GuestStep
from ..stepping.overrides import overriding
from ._lightning import Internals
from .callers import may_catch
from .metrics import is_postponed
from .postponed import Postponed, default_dtype, uncompiled
from .stand_ins import stand_in
from .watching import unwatched

_READS = (
    "This line reads the Trainer's logged metrics, which change from step to step.",
    "Copy the value into a buffer in on_validation_end or on_train_batch_end, and read that.",
)
_LOGS_AT_ONCE = (
    "This line logs through Lightning's own code, which keeps its sums in Python.",
    "Call LightningModule's `self.log` itself, with a number, a tensor of one element or a stock metric.",
)
_TRIED = (
    "This line logs inside a `try`, in a way that Lightning has not accepted yet and may refuse.",
    "Log each name with the same options every time, or move the line out of the `try`.",
)


class _Entry(NamedTuple):
    """A call of `self.log`, but for its value and the batch's size."""

    key: tuple[str, str]  # the hook and the name
    options: dict[str, Any]
    dtype: torch.dtype  # of a number, and of the epoch's sums


class Logs:
    def __init__(self, trainer: Any, internals: Internals, guest: GuestStep) -> None:
        self._trainer, self._internals, self._guest = trainer, internals, guest
        self._accepted: dict[tuple[str, str], _Entry] = {}  # by Lightning
        self._parameters = [*inspect.signature(internals.package.LightningModule.log).parameters][3:]
        module, own = trainer.lightning_module, {"log": self._add, "log_dict": self._add_dict}
        self._log, self._log_dict = module.log, module.log_dict
        self._stand_ins = {name: stand_in(module, name, fn) for name, fn in own.items()}
        self._postponed = Postponed(guest)

    def postpone(self, postponed: Postponed, stack: ExitStack) -> None:
        """Until the stack is closed. A `log` or `log_dict` of the user's own runs where it is called."""
        self._postponed, module = postponed, self._trainer.lightning_module
        base, own = self._internals.package.LightningModule, self._stand_ins
        stock = {name: getattr(base, name).__get__(module) for name in own}
        for owner in (module, *self._trainer.callbacks):
            replaced = {name: own[name] for name in own if getattr(owner, name, None) == stock[name]}
            stack.enter_context(overriding(vars(owner), **replaced))
        self._log, self._log_dict = stock.values()
        self._internals.intercept_results(stack, self._store, partial(postponed.catch_up, *_READS))

    @uncompiled  # as Lightning's own is
    def _add(self, name: str, value: Any, *positional: Any, **options: Any) -> None:
        postponed, internals = self._postponed, self._internals
        if postponed.closed or postponed.catching_up:  # the step may have kept this method for later
            unwatched(self._log, name, value, *positional, **options)
            return
        if positional:
            options = dict(
                **dict(zip(self._parameters[: len(positional)], positional, strict=True)), **options
            )
        batch_size = options.pop("batch_size", None)
        dtype = torch.float64 if torch.get_default_dtype() is torch.float64 else torch.float32
        entry = _Entry((internals.hook, name), options, dtype)
        if why := self._why_at_once(entry, value):
            postponed.catch_up(*why)
            unwatched(self._log, name, value, batch_size=batch_size, **options)
            if not self._guest.is_rehearsal:
                self._accepted[entry.key] = entry
            return
        if isinstance(value, torch.nn.Module):
            postponed.add(partial(self._log_later, entry, value), batch_size)
            return
        if batch_size is None and _is_epoch_mean(options):
            unwatched(internals.fix_batch_size)
        if isinstance(value, Tensor):
            # Lightning widens these too. The copy keeps the value from later changes in place.
            wide = dtype if value.dtype in (torch.float16, torch.bfloat16) else value.dtype
            value = value.detach().to(wide, copy=True)
            value = value.squeeze() if value.dim() else value
        postponed.add(partial(self._deliver, entry), value, *(() if batch_size is None else (batch_size,)))

    def _why_at_once(self, entry: _Entry, value: object) -> tuple[str, str] | None:
        if not (_can_wait(value) and self._internals.has_results) or entry.options.get("enable_graph"):
            return _LOGS_AT_ONCE
        return _TRIED if self._accepted.get(entry.key) != entry and may_catch(sys._getframe(1)) else None

    @uncompiled
    def _add_dict(self, dictionary: Any, *positional: Any, **options: Any) -> None:
        if self._postponed.catching_up or not is_postponed(dictionary):
            self._log_dict(dictionary, *positional, **options)  # it comes back through `log`
            return
        hook = self._internals.hook

        def log_collection(**sized: Any) -> None:  # going through one rebinds its metrics' state
            with self._internals.in_hook(hook):
                self._log_dict(dictionary, *positional, **options, **sized)

        self._postponed.add(
            log_collection, **{key: options.pop(key) for key in options.keys() & {"batch_size"}}
        )

    def _store(self, store: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        """Lightning's own `log` has run inside the step."""
        postponed = self._postponed
        if not postponed.catching_up:
            postponed.catch_up(*_LOGS_AT_ONCE)
            if isinstance(value, Tensor):
                self._guest.defer(self._show, name, value.detach().clone())
        if not self._guest.is_rehearsal:
            unwatched(store, hook, name, value, **options)

    def _show(self, name: str, value: Any) -> None:
        rows = self._guest.run.rows
        rows.row[name] = rows.owned(value) if isinstance(value, Tensor) else float(value)

    def _deliver(self, entry: _Entry, value: Tensor | float, batch_size: Any = None) -> None:
        device, (hook, name) = self._guest.subject.device, entry.key
        if self._postponed.catching_up:  # a row reads a CPU tensor, which would split the graph
            self._guest.defer(self._show, name, value)
        else:
            self._show(name, value)
        if not isinstance(value, Tensor):  # Lightning would copy it to the device, which waits for it
            value = torch.full((), float(value), device=device, dtype=entry.dtype)
        known = (
            value.dtype is torch.float32 and value.device == device and self._accepted.get(entry.key) == entry
        )
        if not (known and self._internals.log_again(hook, name, value, batch_size)):
            self._log_later(entry, value, batch_size)

    def _log_later(self, entry: _Entry, value: object, batch_size: Any) -> None:
        hook, name = entry.key
        with self._internals.in_hook(hook), default_dtype(entry.dtype):
            self._log(name, value, batch_size=batch_size, **entry.options)
        self._accepted[entry.key] = entry


def _is_epoch_mean(options: dict[str, Any]) -> bool:
    reduction = options.get("reduce_fx", "mean")
    is_mean = reduction.lower() in ("mean", "avg") if isinstance(reduction, str) else reduction is torch.mean
    return is_mean and bool(options.get("on_epoch"))


def _can_wait(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, int | float) or is_postponed(value)
