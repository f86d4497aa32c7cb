"""`self.log` inside the step: its values leave the graph as outputs, and are logged after each call."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..control.guest import GuestStep
from ..stepping.overrides import overriding
from ._lightning import Internals
from .metrics import is_postponed
from .postponed import Postponed, uncompiled
from .watching import unwatched

_READS = (
    "This line reads the Trainer's logged metrics, which change from step to step.",
    "Copy the value into a buffer in on_validation_end or on_train_batch_end, and read that.",
)
_LOGS_AT_ONCE = (
    "This line logs through Lightning's own code, which keeps its sums in Python.",
    "Call LightningModule's `self.log` itself, with a number, a tensor of one element or a stock metric.",
)


class Logs:
    def __init__(self, trainer: Any, internals: Internals, guest: GuestStep) -> None:
        self._trainer, self._internals, self._guest = trainer, internals, guest
        self._options: dict[tuple[str, str], object] = {}  # those that Lightning has accepted
        self._log, self._log_dict = trainer.lightning_module.log, trainer.lightning_module.log_dict
        self._postponed = Postponed(guest)

    def postpone(self, postponed: Postponed, stack: ExitStack) -> None:
        """Until the stack is closed. A `log` or `log_dict` of the user's own runs where it is called."""
        self._postponed, module = postponed, self._trainer.lightning_module
        base, own = self._internals.package.LightningModule, {"log": self._add, "log_dict": self._add_dict}
        stock = {name: getattr(base, name).__get__(module) for name in own}
        for owner in (module, *self._trainer.callbacks):
            replaced = {name: own[name] for name in own if getattr(owner, name, None) == stock[name]}
            stack.enter_context(overriding(vars(owner), **replaced))
        self._log, self._log_dict = stock.values()
        self._internals.intercept_results(stack, self._store, partial(postponed.catch_up, *_READS))

    @uncompiled  # as Lightning's own is
    def _add(self, name: str, value: Any, *positional: Any, **options: Any) -> None:
        postponed = self._postponed
        can_wait = _can_wait(value) and self._internals.has_results and not options.get("enable_graph")
        if postponed.catching_up or not can_wait:
            postponed.catch_up(*_LOGS_AT_ONCE)
            unwatched(self._log, name, value, *positional, **options)
            return
        batch_size = options.pop("batch_size", None)
        log = partial(self._deliver, self._internals.hook, name, (positional, options))
        if isinstance(value, torch.nn.Module):
            postponed.add(partial(log, value), batch_size)
            return
        if isinstance(value, Tensor):
            # Lightning widens these too. The copy keeps the value from later changes in place.
            wide = torch.float32 if value.dtype in (torch.float16, torch.bfloat16) else value.dtype
            value = value.detach().to(wide, copy=True)
            value = value.squeeze() if value.dim() else value
        postponed.add(log, value, batch_size)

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

    def _deliver(self, hook: str, name: str, given: Any, value: Any, batch_size: Any) -> None:
        device = self._guest.subject.device
        if not isinstance(value, torch.nn.Module):
            if self._postponed.catching_up:  # a row reads a CPU tensor, which would split the graph
                self._guest.defer(self._show, name, value)
            else:
                self._show(name, value)
        if isinstance(value, int | float):  # Lightning would copy it to the device, which waits for it
            wide = torch.promote_types(torch.get_default_dtype(), torch.float32)
            value = torch.full((), float(value), device=device, dtype=wide)
        plain = isinstance(value, Tensor) and value.dtype == torch.float32 and value.device == device
        known = plain and self._options.get((hook, name)) == given
        if not (known and self._internals.log_again(hook, name, value, batch_size)):
            positional, options = given
            sized = {} if batch_size is None else {"batch_size": batch_size}
            with self._internals.in_hook(hook):
                self._log(name, value, *positional, **options, **sized)
            self._options[hook, name] = given


def _can_wait(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, int | float) or is_postponed(value)
