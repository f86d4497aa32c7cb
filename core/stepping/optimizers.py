"""Make an optimizer's update capturable, and skippable on the device, without leaving a trace in it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, optim
from torch.amp import grad_scaler

from ..graphs._torch import (
    TAKES_FOUND_INF,
    FusedSgdOnShards,
    has_step_hooks,
    known_to_schedulers,
    local_part,
    mark_stepped,
)
from ..graphs.backend import capturing
from ..graphs.conditional import when
from ..graphs.driver import DriverError
from ..graphs.numbers import Numbers
from ..graphs.opaque import opaque, own_ops
from ..graphs.tape import recording
from ..kernels.update import KINDS, UpdateKernel
from ..protocol.codes import finding
from ..protocol.findings import Finding
from ..purity._torch import without_function_modes
from ._torch import has_foreign_hooks, inside_hooks, is_torchs_own
from .following import active, unfollowed
from .overrides import override, overriding, put_back
from .untouched import untouched_check

_Pairs = list[tuple[Tensor, Any]]  # tensors, each with its `.grad`

_FUSED = (optim.SGD, optim.Adam, optim.AdamW)
_CAPTURABLE = (
    *(optim.Adam, optim.AdamW, optim.Adadelta, optim.Adamax, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)
_PLAIN = frozenset((bool, int, float, type(None)))
_UNCAPTURABLE = {
    optim.Adafactor: "reads its step size on the host",
    optim.Adagrad: "counts its steps on the host",
    optim.LBFGS: "decides on the host how often to run the model",
    optim.SparseAdam: "works on sparse gradients, whose size depends on the data",
}


def _flags(optimizer: optim.Optimizer) -> dict[str, object] | None:
    """What makes a stock optimizer capturable with a tensor lr; None for any other."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if type(optimizer) in _FUSED and all(parameter.is_floating_point() for parameter in parameters):
        return {"fused": True, "foreach": None, "capturable": True}
    if type(optimizer) in _CAPTURABLE:
        return {"foreach": True, "capturable": True}
    return None


def takes_device_lr(optimizer: optim.Optimizer) -> bool:
    return _flags(optimizer) is not None


class _SkipsOnDevice:
    """What GradScaler alone is told: Lightning neither unscales nor clips for such an optimizer.

    Hooks, and Accelerate's stand-in for `step`, must see real skips.
    """

    def __init__(self, optimizer: optim.Optimizer, step: object) -> None:
        self._optimizer, self._step = optimizer, step
        self._own = bool(getattr(optimizer, TAKES_FOUND_INF, False))

    def __bool__(self) -> bool:
        optimizer = self._optimizer
        if self._own or sys._getframe(1).f_globals is not vars(grad_scaler):
            return self._own
        return vars(optimizer).get("step") is self._step and not has_step_hooks(optimizer)


class GraphedOptimizer:
    """Stands in for `optimizer.step` while a graphed function runs, in both modes.

    Outside the update, the groups keep their own flags and float lrs. Inside it a stock optimizer reads
    its lrs from the device: from `lrs`, if someone else keeps those current, or else copied from the groups.
    """

    def __init__(self, optimizer: optim.Optimizer, device: torch.device, lrs: Tensor | None = None) -> None:
        self.optimizer = optimizer
        self._device = device
        self._flags = _flags(optimizer)
        self._follows_groups = lrs is None
        self._lrs = [] if lrs is None else list(lrs.unbind())
        self._numbers = Numbers([])
        self._pushed: list[float] = []
        self._state: object = None
        self._states = 0
        self._primed: set[int] = set()  # parameters that have had an update, and so have their state
        self.factor = 1.0  # multiplies the groups' float lrs, where `takes_factor`
        self.attempts: list[Tensor | None] = []  # each update of the last call: GradScaler's `found_inf`
        self.ready = True  # False after a call whose skip left some state unmade
        self.after_update: Callable[[], None] = lambda: None
        self.bystanders: Sequence[Tensor] = ()  # whose `.grad` a hook may use, beside its own parameters'
        self._rebinds = False  # the last update's hooks have changed some `.grad`
        self._stood_for: object = None
        self._stand_ins: dict[str, object] = {}
        self._replaced: list[dict[str, object]] = []
        self._stock_step: object = None  # the last one that was found to be torch's own
        self._kernel: UpdateKernel | None = None
        self.no_kernel = ""  # why it could not be built
        # In a loop of the user's, one that asks for torch's fused kernel keeps it, and so its bits.
        asks = self._follows_groups and any(group.get("fused") for group in optimizer.param_groups)
        if device.type == "cuda" and type(optimizer) in KINDS and not asks:
            try:
                self._kernel = UpdateKernel(optimizer, device)
            except DriverError as error:
                self.no_kernel = str(error)
        self.findings = self._first_findings()
        mark_stepped(optimizer)

    def begin_call(self) -> None:
        self.ready, self.attempts = True, []

    def forget_lrs(self) -> None:
        """Those on the device may have been rolled back."""
        self._pushed = []

    def attach(self) -> None:
        """Until `detach`."""
        optimizer, follows = self.optimizer, active.follower is not None
        self.ready, self.attempts, attributes = True, [], vars(optimizer)
        if not follows:
            self.forget_lrs()
        own_step, takes = optimizer.step, getattr(optimizer, TAKES_FOUND_INF, False)
        if self._stood_for != (own_step, takes):
            step, self._stood_for = known_to_schedulers(partial(self.step, own_step)), (own_step, takes)
            self._stand_ins = {"step": step, TAKES_FOUND_INF: _SkipsOnDevice(optimizer, step)}
        own = self._stand_ins
        if follows and type(optimizer).zero_grad is optim.Optimizer.zero_grad:
            own = {**own, "zero_grad": partial(self._zero_grad, optimizer.zero_grad)}
        self._replaced.append(override(attributes, own))

    def detach(self) -> None:
        put_back(vars(self.optimizer), self._replaced.pop())
        if active.follower is None:
            self.forget_lrs()

    def _zero_grad(self, zero_grad: Callable[..., None], set_to_none: bool = True) -> None:
        """A follower would be asked about each `.grad`, twice."""
        if not set_to_none:
            return zero_grad(set_to_none)
        with without_function_modes():
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        return None

    def state_tensors(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self.optimizer.state.values())))

    def members(self) -> list[object]:
        """What a graph holds by its address."""
        groups = self.optimizer.param_groups
        return [*chain.from_iterable([group["params"] for group in groups]), *self.state_tensors()]

    def members_check(self) -> Callable[[], bool]:
        """Tells whether they are still today's, with the state in today's memory."""
        members = self.members()
        dense = [each for each in self.state_tensors() if type(each) is Tensor and not each.is_sparse]
        addresses = list(map(Tensor.data_ptr, dense))

        def passes() -> bool:
            now = self.members()
            if len(now) != len(members) or not all(map(is_, now, members)):
                return False
            try:
                return list(map(Tensor.data_ptr, dense)) == addresses
            except RuntimeError:  # one has been swapped for a tensor with no storage
                return False

        return passes

    def untouched_check(self) -> Callable[[], bool]:
        """If it passes, so would `members_check`, and `frozen` is as today. It is quicker."""
        return untouched_check(self.optimizer, ignores_lr=self._flags is not None)

    def is_primed(self, parameters: list[Tensor]) -> bool:
        return self._primed.issuperset(map(id, parameters))

    @property
    def takes_factor(self) -> bool:
        lrs = (group.get("lr") for group in self.optimizer.param_groups)
        return bool(self._primed) and self._flags is not None and not any(map(self._on_device, lrs))

    def push_lrs(self) -> None:
        """Copy the groups' lrs to the device, if they changed."""
        if not self._follows_groups or self._flags is None:
            return
        factor, lrs = self.factor, []
        for group in self.optimizer.param_groups:
            if type(lr := group.get("lr")) is not float:
                lr = 0.0 if lr is None or self._on_device(lr) else float(lr)
            lrs.append(lr * factor)
        if lrs != self._pushed:
            if len(lrs) > len(self._lrs):
                wide = torch.get_default_dtype() is torch.float64 and not self._fused()
                dtype = torch.float64 if wide else torch.float32
                with torch.inference_mode(False):
                    self._lrs += [
                        torch.zeros((), dtype=dtype, device=self._device) for _ in lrs[len(self._lrs) :]
                    ]
                    self._numbers = Numbers(self._lrs)
            self._numbers.set(lrs + [0.0] * (len(self._lrs) - len(lrs)))
            self._pushed = lrs

    def frozen(self) -> dict[Any, object]:
        """The settings that a graph freezes. Device tensors count by identity."""
        values: dict[Any, object] = {}
        for index, group in enumerate(self.optimizer.param_groups):
            for key, value in group.items():
                if type(value) in _PLAIN and key != "lr":  # most are, and this runs before every replay
                    pass
                elif isinstance(value, Tensor) and value.device == self._device:
                    value = id(value)
                elif (key == "lr" and self._flags is not None) or key == "params":
                    continue
                elif isinstance(value, Tensor):
                    value = value.tolist()
                elif isinstance(value, list | tuple):
                    value = [id(each) if isinstance(each, Tensor) else each for each in value]
                values[index, key] = value
        return values

    def _on_device(self, lr: object) -> bool:
        return isinstance(lr, Tensor) and lr.device == self._device

    def step(
        self, step: Callable[..., object], closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> Any:
        """In place of `step`, the optimizer's own."""
        optimizer, follower, loss = self.optimizer, active.follower, None
        self.attempts.append(vars(optimizer).get("found_inf"))
        if closure is not None:
            if (self._flags is None or has_step_hooks(optimizer)) and "found_inf" not in vars(optimizer):
                return step(closure, **kwargs)  # it may call the closure more than once, or between its hooks
            with torch.enable_grad():
                loss = closure()
            follower = active.follower
        if follower is not None and self._flags and not kwargs and self._runs_only_torch(step):
            follower.update(self, partial(self._attempt, step, kwargs))
        else:
            is_stock = self._flags is not None or type(optimizer) in _UNCAPTURABLE
            with unfollowed(ops=2) if is_stock else nullcontext():  # a fused update and its count
                self._attempt(step, kwargs)
        self.after_update()
        if active.follower is not None:
            torch.clear_autocast_cache()
        return loss

    def _runs_only_torch(self, step: Callable[..., object]) -> bool:
        if step != self._stock_step:
            if not is_torchs_own(step):
                return False
            self._stock_step = step
        return not has_foreign_hooks(self.optimizer)

    def _attempt(self, step: Callable[..., object], kwargs: dict[str, Any]) -> None:
        groups, attributes = self.optimizer.param_groups, vars(self.optimizer)
        grads = [(p, p.grad) for group in groups for p in group["params"] if p.grad is not None]
        self._notice_new_state()
        self._notice_sparse(grads)
        if not capturing(self._device):
            opaque(self.push_lrs)
        run: Callable[[], object] = partial(step, **kwargs)
        alone = self._runs_only_torch(step)
        if self._kernel is not None and self._follows_groups and not kwargs and alone:
            run = partial(self._kernel.step, run)
        if self._rebinds and not alone and recording() is not None:  # it would run the hook only in replays
            raise RuntimeError("an optimizer's hook sets `.grad`, which the CPU tape cannot repeat")
        seen = [] if alone or self._device.type != "cpu" else [(p, p.grad) for p in self.bystanders]
        update = partial(self._update, run, grads, alone, seen)
        if self._flags is not None and not (self._device.type == "cuda" and has_step_hooks(self.optimizer)):
            update = partial(
                opaque, update, [each for pair in grads + seen if pair[1] is not None for each in pair]
            )

        found_inf, scale = attributes.get("found_inf"), attributes.get("grad_scale")
        primed = all(id(parameter) in self._primed for parameter, _ in grads)
        # A skipped first update leaves fused SGD's momentum as garbage, so until then skip on the host.
        if not isinstance(found_inf, Tensor) or (primed and self._fused()):
            update()
            return
        if scale is not None:
            inverse = scale.double().reciprocal().float()
            for _, grad in grads:
                grad.mul_(inverse)
        when(found_inf == 0, partial(self._unguarded, update))
        self.ready &= capturing(self._device) or all(id(parameter) in self._primed for parameter, _ in grads)

    def _unguarded(self, update: Callable[[], None]) -> None:
        with overriding(vars(self.optimizer), found_inf=None, grad_scale=None):
            update()

    def _fused(self) -> bool:
        return self._device.type == "cuda" and self._flags is not None and "fused" in self._flags

    def _update(self, step: Callable[[], object], grads: _Pairs, alone: bool, seen: _Pairs) -> None:
        """Unless it is `alone`, `step` has hooks or a wrapper, which must meet the groups as they are."""
        sharded = self._fused() and any(local_part(grad) is not grad for _, grad in grads[:1])
        with ExitStack() as stack, ExitStack() as configured:

            def enter() -> None:
                if not alone and not capturing(self._device):
                    with own_ops():
                        self.push_lrs()
                configured.callback(self._put_back, [dict(group) for group in self.optimizer.param_groups])
                self._configure(self._flags or {})

            if self._device.type == "cpu":
                self._rebind(grads + seen, stack)
            if self._flags is not None and alone:
                enter()
            elif self._flags is not None:
                stack.enter_context(inside_hooks(self.optimizer, enter, configured.close))
            with FusedSgdOnShards() if sharded else nullcontext():
                step()
            self._rebinds = not alone and any(parameter.grad is not grad for parameter, grad in grads + seen)
        self._primed.update(id(parameter) for parameter, _ in grads)
        if self._fused() and grads:  # unlike the others, the fused kernels leave the versions as they were
            torch.autograd.graph.increment_version([parameter for parameter, _ in grads])

    def _rebind(self, grads: _Pairs, stack: ExitStack) -> None:
        """The tape updates again long after the step's Python has dropped or rebound the gradients."""
        wanted = {id(parameter): grad for parameter, grad in grads}
        own = (each for group in self.optimizer.param_groups for each in group["params"])
        for parameter in chain(own, (parameter for parameter, _ in grads)):
            if parameter.grad is not wanted.get(id(parameter)):
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = wanted.get(id(parameter))

    def _put_back(self, saved: list[dict[str, Any]]) -> None:
        for group, original in zip(self.optimizer.param_groups, saved, strict=False):
            group.clear()
            group.update(original)

    def _configure(self, flags: dict[str, object]) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            if self._device.type == "cpu":  # the tape runs the optimizer's own Python, which needs no flags
                group["lr"] = group["lr"] * self.factor if self._follows_groups else self._lrs[index].item()
            else:
                own = self._follows_groups and self._on_device(group["lr"])
                group.update(flags, lr=group["lr"].float() if own else self._lrs[index])
                if self._momentum_starts_late(group):
                    group.update(fused=False, lr=float(group["lr"]))

    def _momentum_starts_late(self, group: dict[str, Any]) -> bool:
        """Fused SGD refuses a group in which only some parameters have had their first update."""
        if type(self.optimizer) is not optim.SGD or not group["momentum"]:
            return False
        states = (self.optimizer.state.get(each, {}) for each in group["params"] if each.grad is not None)
        return len({state.get("momentum_buffer") is None for state in states}) > 1

    def _notice_new_state(self) -> None:
        """State from before, or from a checkpoint, keeps its step counts on the host."""
        if self._state is self.optimizer.state and len(self.optimizer.state) >= self._states:
            self._states = len(self.optimizer.state)
            return
        self._state, self._states, self._primed = self.optimizer.state, len(self.optimizer.state), set()
        if self._flags and self._device.type == "cuda":
            for state in self.optimizer.state.values():
                for key, value in state.items():
                    if isinstance(value, Tensor) and value.device.type == "cpu":
                        state[key] = value.to(self._device, torch.float32)

    def _notice_sparse(self, grads: list[tuple[Tensor, Tensor]]) -> None:
        if any(grad.layout != torch.strided for _, grad in grads):
            if self._flags:
                self._flags = {}  # the fused kernels refuse it
            self._report(
                "uncapturable-optimizer",
                "a gradient is sparse, and its size depends on the data.",
                "Build the embedding with sparse=False.",
            )

    def _first_findings(self) -> list[Finding]:
        name = type(self.optimizer).__name__
        if why := _UNCAPTURABLE.get(type(self.optimizer)):
            fix = "Use SGD, Adam, AdamW, or another optimizer that has a `capturable` option."
            return [finding("uncapturable-optimizer", f"{name} {why}, so it cannot be captured.", fix=fix)]
        if not self._flags:
            return []
        how = "fused" if "fused" in self._flags else "capturable"
        return [finding("cured", f"On a GPU, cgtop runs {name} {how}, with its learning rate in a tensor.")]

    def _report(self, code: str, message: str, fix: str) -> None:
        if all(known.code != code for known in self.findings):
            self.findings.append(finding(code, message, fix=fix))
