"""What a watched step's guard must not see: Lightning's own reads of values that decide nothing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..control.guest import GuestStep
from ..protocol.codes import finding
from ..purity._torch import has_forward_hooks
from ..purity.places import Site
from ..stepping.overrides import overriding
from ._lightning import UPDATE_HOOKS, Internals
from .stand_ins import is_stock, stand_in
from .uses import first_use

_USES_INDEX = "This line uses `batch_idx`, which is different on each call."
_INDEX_FIX = "Move what depends on it to on_train_batch_start or on_train_batch_end."
_STAYS_TOGGLED = "An optimizer stays toggled from one step to the next."


class _Unused(int):
    """The watcher holds a plain number that changes against any function that passes it on."""


def prepare_watch(
    trainer: Any, internals: Internals, guest: GuestStep, batch_idx: int, stack: ExitStack
) -> int:
    """Until the stack is closed. Gives the index to call Lightning with."""
    module, plugin, package = trainer.lightning_module, trainer.precision_plugin, internals.package
    hooks = unwatched(lambda: [getattr(module, name) for name in UPDATE_HOOKS])
    hooks = hooks if module.automatic_optimization else []
    uses_epoch = unwatched(lambda: any(first_use(hook, 0) for hook in hooks))
    epoch = trainer.current_epoch if uses_epoch else _Unused(unwatched(lambda: trainer.current_epoch))
    internals.answer_ahead(stack, epoch, unwatched(internals.accumulating))

    # These walk `param_groups`, whose lrs change. The parameters in them are guarded anyway.
    for name in ("toggle_optimizer", "untoggle_optimizer"):
        if is_stock(module, package.LightningModule, name):
            hidden = stand_in(module, name, unwatched, getattr(module, name))
            stack.enter_context(overriding(vars(module), **{name: hidden}))
    if is_stock(plugin, package.plugins.Precision, "main_params"):
        stack.enter_context(overriding(vars(plugin), main_params=partial(_listed, plugin.main_params)))

    def require_untoggled() -> None:
        if internals.toggled:
            fix = "Call `untoggle_optimizer` before the step ends."
            guest.object_to_sealing(finding("host-state", _STAYS_TOGGLED, fix=fix))

    require_untoggled()
    stack.callback(require_untoggled)
    if use := unwatched(lambda: next(filter(None, _index_uses(trainer, internals, hooks)), None)):
        guest.object_to_sealing(use.finding("host-state", _USES_INDEX, fix=_INDEX_FIX))
        # Or the watcher would also blame each of Lightning's functions that passes the index on.
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(None)
    return batch_idx if use else _Unused(batch_idx)


def _index_uses(trainer: Any, internals: Internals, hooks: list[Any]) -> Iterator[Site | None]:
    module, strategy = trainer.lightning_module, trainer.strategy
    if internals.takes_batch_idx():
        yield first_use(module.training_step, 1)
        if not is_stock(strategy, internals.package.strategies.Strategy, "training_step"):
            yield first_use(strategy.training_step, 1)
        for each in (module, strategy.model) if strategy.model is not module else ():  # DDP calls these
            if has_forward_hooks(each):
                yield Site()
    yield from (first_use(hook, 1) for hook in hooks)


def _listed(parameters: Callable[..., Iterator[Any]], optimizer: Any) -> Iterator[Any]:
    return iter(unwatched(list, parameters(optimizer)))


def unwatched(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`trusted` goes by whole files, and the files of these also hold what the guard must see."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        return fn(*args, **kwargs)
    finally:
        sys.settrace(tracer)
