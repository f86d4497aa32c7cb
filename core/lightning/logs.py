"""`self.log` inside the step: its values leave the graph as outputs, and are logged after each call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..control.guest import GuestStep
from ..stepping.overrides import overriding
from ._lightning import Internals
from .refusal import refusal

_READS_METRICS = "This line reads the Trainer's logged metrics, which a replay would not see change."


class Logs:
    def __init__(self, trainer: Any, internals: Internals, guest: GuestStep) -> None:
        self._trainer, self._internals, self._guest = trainer, internals, guest
        module = trainer.lightning_module
        self._log, self._log_dict = module.log, module.log_dict
        self._stock = getattr(self._log, "__func__", None) is internals.package.LightningModule.log
        self._options: dict[tuple[str, str], object] = {}  # those that Lightning has accepted

    @contextmanager
    def deferred(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner in (self._trainer.lightning_module, *self._trainer.callbacks):
                stack.enter_context(overriding(vars(owner), log=self._defer, log_dict=self._defer_dict))
            stack.enter_context(self._internals.results_replaced(self._defer_storing, self._refuse))
            yield

    @torch.compiler.disable  # as Lightning's own is
    def _defer(self, name: str, value: Any, *positional: Any, **options: Any) -> None:
        batch_size = options.pop("batch_size", None)
        log = partial(self._deliver, self._internals.hook, name, (positional, options))
        if isinstance(value, Tensor):
            # Lightning widens these too. The copy keeps the value from later changes in place.
            wide = torch.float32 if value.dtype in (torch.float16, torch.bfloat16) else value.dtype
            value = value.detach().to(wide, copy=True).squeeze()
        if isinstance(value, torch.nn.Module):  # a torchmetrics Metric
            self._guest.defer(partial(log, value), batch_size)
        else:
            self._guest.defer(log, value, batch_size)

    @torch.compiler.disable
    def _defer_dict(self, dictionary: Any, *positional: Any, **options: Any) -> None:
        if not isinstance(dictionary, torch.nn.Module):
            self._log_dict(dictionary, *positional, **options)  # it comes back through `log`
            return
        hook = self._internals.hook

        def log_collection() -> None:  # going through a MetricCollection rebinds its metrics' state
            with self._internals.in_hook(hook):
                self._log_dict(dictionary, *positional, **options)

        self._guest.defer(log_collection)

    def _defer_storing(
        self, store: Callable[..., None], hook: str, name: str, value: Any, **options: Any
    ) -> None:
        """For a `self.log` that was looked up before the step, and so could not be replaced."""
        self._guest.defer(partial(store, hook, name, **options), value)

    def _refuse(self) -> None:
        fix = "Copy the value into a buffer in on_validation_end, and read that."
        self._guest.refuse(refusal(_READS_METRICS, fix))

    def _deliver(self, hook: str, name: str, given: Any, value: Any, batch_size: Any) -> None:
        rows, device, plain = self._guest.run.rows, self._guest.subject.device, False
        if isinstance(value, Tensor):
            plain = value.dtype == torch.float32 and value.device == device and value.dim() == 0
            if value.dim() == 0:
                rows.row[name] = rows.owned(value)
        elif isinstance(value, int | float):
            rows.row[name] = float(value)
            # Lightning would copy the number to the device, which waits for it.
            value, plain = torch.full((), float(value), device=device), True
        known = plain and self._stock and self._options.get((hook, name)) == given
        if not (known and self._internals.log_again(hook, name, value, batch_size)):
            positional, options = given
            sized = {} if batch_size is None else {"batch_size": batch_size}
            with self._internals.in_hook(hook):
                self._log(name, value, *positional, **options, **sized)
            self._options[hook, name] = given
