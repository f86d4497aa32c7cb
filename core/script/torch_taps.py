"""The functions of torch's that mark a script's steps, or that a follower should not look into."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..control.rows import Value
from ..follow.calls.handles import Handle
from ..follow.calls.kinds import KINDS, CallKind
from ..graphs._torch import TAKES_FOUND_INF
from ..purity._torch import without_function_modes
from ..stepping._torch import runs_only_torch
from ..stepping.following import active, launch_pending, unfollowed
from ..stepping.memory import backward_on_this_thread
from ..stepping.optimizers import GraphedOptimizer, takes_device_lr
from ..stepping.overrides import overriding
from . import _torch
from .boundaries import Boundaries
from .edits import TrialOver
from .guests import Guests
from .standins import StandIns

Original = Callable[..., Any]
_COMPILED_STEP = "The script's backward or update is inside a compiled function, where no follower can go."


class TorchTaps:
    def __init__(self, boundaries: Boundaries, guests: Guests) -> None:
        self._at, self._guests, self._rows = boundaries, guests, boundaries.control.rows
        self._scaler: GradScaler | None = None  # that has scaled the next backward's loss
        self._in_backward = False
        self._norm: Tensor | None = None  # of the gradients; it may be pending until the update
        self._updating: list[Optimizer] = []  # the outermost first
        self._scaling: Optimizer | None = None  # whose update a GradScaler is making

    def install(self, stand_ins: StandIns) -> None:
        self._stand_ins, put = stand_ins, stand_ins.put
        KINDS[put(Tensor, "backward", self._backward)] = CallKind.BACKWARD
        KINDS[put(torch.autograd, "backward", self._backward, self._compiled_backward)] = CallKind.BACKWARD
        put(Optimizer, _torch.OPTIMIZER_MADE, self._optimizer_made)
        put(GradScaler, "scale", self._scale)
        put(GradScaler, "step", self._scaled_update)
        put(GradScaler, _torch.UNSCALE_GRADS, self._unscale)
        clip = put(nn.utils.clip_grad, "clip_grad_norm_", self._clip)
        stand_ins.alias(nn.utils, "clip_grad_norm_", clip)
        put(nn.utils, "clip_grads_with_norm_", self._clip_by)
        put(Optimizer, "zero_grad", self._zero_grad)
        put(nn.Module, "zero_grad", self._zero_grad)
        put(DataLoader, "__iter__", self._aside)
        put(_torch.LOADER_ITERATOR, "__next__", self._fetch)
        put(torch.cuda, "empty_cache", self._empty_cache)
        for name in ("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state"):
            stand_ins.alias(torch.cuda, name, put(torch.cuda.random, name, self._seed))

    def _applies(self) -> bool:
        return self._at.claim() and not self._guests.has_the_steps

    def _is_trial(self) -> bool:
        return self._at.followed is not None and self._at.followed.edits.trying

    # Backward

    def _backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        at = self._at
        if self._in_backward or not at.claim() or self._is_trial():
            return original(*args, **kwargs)
        if at.stopper.armed:
            at.stopper.stop_if_between()
        self._in_backward, at.depth = True, at.depth + 1
        aside = at.followed is not None and at.followed.stands_aside
        try:
            with backward_on_this_thread() if aside else nullcontext():
                result = original(*args, **kwargs)
        finally:
            self._in_backward, at.depth = False, at.depth - 1
        self._after_backward(*args, **kwargs)
        return result

    def _compiled_backward(self, *args: Any, **kwargs: Any) -> None:
        if not self._in_backward and self._applies():
            self._in_compiled_code(_loss_in(args, kwargs))
            self._after_backward(*args, **kwargs)

    def _after_backward(self, *args: Any, **kwargs: Any) -> None:
        at, loss, scaler, self._scaler = self._at, _loss_in(args, kwargs), self._scaler, None
        if loss is None:
            return
        try:
            scale = None if scaler is None else _torch.loss_scale(scaler)
            if self._guests.has_the_steps:
                self._guests.backward_done(loss, scale)
                return
            with without_function_modes():
                value, device = self._loss_value(loss, scale), loss.device
            with self._own_work():
                at.backward_done(value, device)
        except Exception:
            at.fault()
        at.pass_if_due()

    def _loss_value(self, loss: Tensor, scale: Tensor | None) -> Value | None:
        if loss.numel() != 1 or loss.is_complex() or type(loss) is not Tensor:
            return None
        if scale is None:
            return self._rows.scalar(loss)
        return self._rows.owned(loss.detach() / scale.to(loss.device, non_blocking=True))

    def _own_work(self) -> Any:
        """Until there are updates, it enters and leaves the follower, which must then be on its stack."""
        return without_function_modes() if self._at.steps.counts_updates or self._at.depth else nullcontext()

    def _scale(self, original: Original, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled() and self._at.claim():
            self._scaler = scaler
        return original(scaler, *args, **kwargs)

    # Updates

    def _optimizer_made(self, original: Original, optimizer: Optimizer) -> None:
        original(optimizer)
        self._stand_ins.put(type(optimizer), "step", self._update, self._compiled_update)
        with self._at.safely:
            self._at.steps.lead.made(optimizer)
        if self._at.is_here() and not self._guests.has_the_steps:
            self._at.let_go()

    def _update(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        at, updating = self._at, self._updating
        # Hooks that update each weight may run on autograd's thread.
        if not (self._applies() or self._in_backward) or self._guests.has_the_steps or optimizer in updating:
            return original(optimizer, *args, **kwargs)
        if self._is_trial():
            raise TrialOver
        counts = not updating and self._scaling is None
        graphed = None if self._in_backward or len(args) > 1 else self._graphed(optimizer)
        updating.append(optimizer)
        at.depth += 1
        try:
            if graphed is None:
                result = original(optimizer, *args, **kwargs)
            else:
                graphed.begin_call()
                result = graphed.step(original.__get__(optimizer), *args, **kwargs)
        finally:
            at.depth -= 1
            updating.pop()
        if counts:
            self._after_update(optimizer)
        return result

    def _compiled_update(self, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        if self._applies() and not self._updating and self._scaling is None:
            self._in_compiled_code(_first_weight(optimizer))
            self._after_update(optimizer)

    def _in_compiled_code(self, tensor: Tensor | None) -> None:
        with self._at.safely:
            if tensor is not None and (script := self._at.script_on(tensor.device)) is not None:
                script.only_watch(_COMPILED_STEP, "Compile the model alone.")

    def _graphed(self, optimizer: Optimizer) -> GraphedOptimizer | None:
        """Only torch's own: any other's `step` is followed like the rest of the script."""
        try:
            with without_function_modes():
                script = self._at.followed
                if script is None and (weight := _first_weight(optimizer)) is not None:
                    script = self._at.script_on(weight.device)
                is_stock = type(optimizer).__module__.startswith("torch.optim.")
                return script.graphed(optimizer) if script is not None and is_stock else None
        except Exception:
            self._at.fault()
            return None

    def _after_update(self, optimizer: Optimizer, scaler: GradScaler | None = None) -> None:
        launch_pending()
        with without_function_modes():
            try:
                norm, self._norm = self._norm, None
                if norm is not None:
                    self._at.steps.clipped(self._rows.owned(norm.detach()))
                self._at.update_done(optimizer, {} if scaler is None else self._scaling_of(scaler, optimizer))
            except Exception:
                self._at.fault()
        self._at.pass_if_due()

    def _scaling_of(self, scaler: GradScaler, optimizer: Optimizer) -> dict[str, Value]:
        scale, (first, *others) = _torch.loss_scale(scaler), _torch.overflows_of(scaler, optimizer)
        assert scale is not None
        for other in others:
            first = torch.maximum(first, other.to(first.device, non_blocking=True))
        return {"loss_scale": self._rows.scalar(scale), "skipped": self._rows.scalar(first)}

    def _scaled_update(
        self, original: Original, scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if not scaler.is_enabled() or self._updating or not self._applies() or self._is_trial():
            return original(scaler, optimizer, *args, **kwargs)
        # Only the scaler is told: Lightning neither unscales nor clips for such an optimizer.
        skips_on_device = (
            not args
            and self._graphed(optimizer) is not None
            and takes_device_lr(optimizer)
            and runs_only_torch(optimizer, optimizer.step)
        )
        self._scaling = optimizer
        try:
            with overriding(vars(optimizer), **{TAKES_FOUND_INF: True}) if skips_on_device else nullcontext():
                result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._scaling = None
        self._after_update(optimizer, scaler)
        return result

    # Helpers that make a call or more for each weight

    def _clip(self, original: Original, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        at = self._at
        if not at.claim() or self._is_trial():
            return original(parameters, *args, **kwargs)
        if self._guests.has_the_steps:
            self._guests.clipped((norm := original(parameters, *args, **kwargs)).detach().clone())
            return norm
        if at.followed is None or not at.followed.is_following:
            norm = original(parameters, *args, **kwargs)
        elif weights := [parameters] if isinstance(parameters, Tensor) else list(parameters):
            norm = at.followed.clip(original, weights, *args, **kwargs)
        else:
            return original(parameters, *args, **kwargs)
        try:
            with without_function_modes():
                if type(norm) is Tensor:
                    at.steps.clipped(self._rows.scalar(norm))
        except Exception:
            at.fault()
        return norm

    def _clip_by(
        self, original: Original, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(parameters, max_norm, total_norm, *args, **kwargs)
        if self._at.claim() and type(total_norm) in (Tensor, Handle) and not self._is_trial():
            if self._guests.has_the_steps:
                self._guests.clipped(total_norm.detach().clone())
            else:
                self._norm = total_norm.clone()

    def _zero_grad(self, original: Original, owner: Any, set_to_none: bool = True) -> Any:
        if not set_to_none or active.follower is None:
            return original(owner, set_to_none)
        with without_function_modes():
            if isinstance(owner, Optimizer):  # its own labels the work for a profiler, which takes longer
                for group in owner.param_groups:
                    for parameter in group["params"]:
                        parameter.grad = None
                return None
            return original(owner, True)

    def _unscale(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with unfollowed(ops=1) if self._is_followed() else nullcontext():
            return original(*args, **kwargs)

    def _is_followed(self) -> bool:
        return active.follower is not None and not self._guests.has_the_steps

    # Between steps

    def _aside(self, original: Original, *args: Any) -> Any:
        """Any mode doubles the time of a dataset's small calls, and forked workers would inherit it."""
        with unfollowed(ops=0) if self._is_followed() else nullcontext():
            return original(*args)

    def _fetch(self, original: Original, iterator: Any) -> Any:
        at = self._at
        if not at.is_here() or self._guests.has_the_steps or self._is_trial():
            return original(iterator)
        if at.control.commands:
            at.attend_if_asked()
        at.stopper.stop_if_between()
        batch, batches = self._aside(original, iterator), at.control.layers.batches
        if torch.is_grad_enabled():
            batches.may_come_early = True
            batches.note(at.steps.count + 1, batch)
        return batch

    def _seed(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if (script := self._at.followed) is not None:
            script.before_seeding()
        return original(*args, **kwargs)

    def _empty_cache(self, original: Original) -> None:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if self._at.is_here() and not caller.startswith(("cgtop.", "torch.")):
            self._at.let_go()
        original()


def _loss_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    given = args[0] if args else kwargs.get("tensors")
    first = given[0] if isinstance(given, tuple | list) and given else given
    return first if isinstance(first, Tensor) else None


def _first_weight(optimizer: Optimizer) -> Tensor | None:
    return next((each for group in optimizer.param_groups for each in group["params"]), None)
