"""Each ATen op of one real step is run again on shadows, so none of the user's Python is."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..doctor._torch import TO_COPY
from ..graphs._torch import (
    TorchDispatchMode,
    in_fake_mode,
    is_higher_order,
    never_compile,
    tree_leaves,
    tree_map_only,
    without_dispatch_modes,
)
from ..graphs.backend import capturing
from ..graphs.undo import is_wrapper, run_counting, set_generator_state, storage_id, tensors_in, written_by
from ..purity._torch import without_function_modes
from ._torch import (
    add_dispatch_mode,
    after_backward,
    backward_rounds_otherwise,
    gives_tensors,
    in_backward,
    in_compiled_call,
    is_rnn,
    remove_dispatch_mode,
)
from .shadows import Shadows, can_be_shadowed
from .spare_weights import WeightsCopy
from .values import Extents, named_tensors

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_UNFILLED = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
# They assert on the device that their values are in range, and a failed assert would end the run.
_ASSERTING = frozenset(("binary_cross_entropy", "multinomial", "bernoulli", "poisson", "normal", "binomial"))
# As do pointwise ops, these take any integers and masks. The others get the real ones, which fit the sizes.
_NOT_INDEXING = frozenset(
    (TO_COPY, "copy", "clone", "cat", "stack", "sum", "any", "all", "where", "masked_fill")
)


@cache
def _name(op: Any) -> str:
    return op.overloadpacket.__name__.removesuffix("_")


@cache
def _can_run_twice(op: Any) -> bool:
    """An op from elsewhere may be the user's Python, or a collective."""
    return op.namespace == "aten" and _name(op) not in _UNFILLED | _ASSERTING


@cache
def _takes_any_integers(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or _name(op) in _NOT_INDEXING


def _written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """An RNN's backward writes to its workspace without declaring it."""
    workspaces = [each for each in tensors_in(args) if each.dtype == torch.uint8] if is_rnn(_name(op)) else []
    return [*written_by(op, args, kwargs), *workspaces]


def _generators(op: Any, arguments: _Arguments) -> list[torch.Generator]:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return []
    given = [each for each in tree_leaves(arguments) if isinstance(each, torch.Generator)]
    device = arguments[1].get("device") or tensors_in(arguments)[0].device
    if given or device.type != "cuda":
        return given or [torch.default_generator]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.cuda.default_generators[index]]


class Shadowing(TorchDispatchMode):
    """It is on from a model's first call until `close`. Real tensors and generators are left as they were."""

    supports_higher_order_operators = True

    def __init__(self, spare: WeightsCopy, boost: float) -> None:
        """The shadows' backward has a loss scale that is `boost` times the step's."""
        super().__init__()
        self.spare, self.boost = spare, boost
        # No shadows: for want of memory, or since this step will end where the last did, in a compiled call.
        self.failed = in_compiled_call()
        self.losses = Extents(self.of)  # those that a backward has begun from
        self._shadows, self._process = Shadows(), os.getpid()
        self._device = spare.weights[0].device
        self._begun = self._closed = self._in_pass = False
        self._follows = False  # not between a backward and the next model's call, where the update is
        self._to_hide: list[Tensor] = []  # results that have yet to get their nodes, which must go unseen
        self._handles: list[Any] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or a compiled function would run uncompiled, and stay so."""
        return True

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.failed else self._shadows.of(tensor)

    def before_model(self) -> None:
        if in_backward() or self.failed:
            return
        self._follows = True
        if not self._begun and in_compiled_call():
            self._give_up()
        elif not self._begun:
            self._begun = True
            self._guarded(partial(self._shadows.begin, self.spare))
            add_dispatch_mode(self)

    def after_model(self, result: object) -> None:
        self._hide_nodes()
        for _, each in named_tensors(result):
            self._expect_backward(each)

    def close(self) -> None:
        self._closed = True
        if not in_compiled_call():  # else it stays, and only passes ops on
            remove_dispatch_mode(self)
        for handle in self._handles:
            handle.remove()
        self._handles, self._to_hide = [], []
        self._shadows.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if in_fake_mode() or is_higher_order(func):
            return func(*args, **kwargs)
        if any(map(is_wrapper, types)):
            return NotImplemented  # the subclass turns the op into plain ones, which come back here
        with without_function_modes():
            if self._closed or os.getpid() != self._process:
                return run_counting(func, args, kwargs)
            if capturing(self._device):  # a graph would keep the shadows' ops
                self._give_up()
            self._hide_nodes()
            if _name(func) == "ones_like":  # backward's first gradient
                self._expect_backward(args[0])
            try:
                result = self._run(func, args, kwargs)
            except torch.OutOfMemoryError:
                if self.failed:
                    raise
                self._give_up()
            else:
                if backward_rounds_otherwise(_name(func), args):
                    self._to_hide.append(result)
                return result
            return run_counting(func, args, kwargs)  # the error's frames have let go of the last shadows

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _name(op) == "lift_fresh":  # from the user's own numbers
            self._shadows.note(args[0], None)
        if self.failed or op.is_view or torch.Tag.inplace_view in op.tags:
            return run_counting(op, args, kwargs)
        written, shadows, followed = _written(op, args, kwargs), None, False
        if (self._follows or in_backward()) and _can_run_twice(op) and all(map(can_be_shadowed, written)):
            try:
                shadows, followed = self._run_on_shadows(op, (args, kwargs), written), True
            except torch.OutOfMemoryError:
                raise
            except Exception:  # such as a matrix that is singular only there
                pass
        for each in () if followed else written:
            self._shadows.forget(each)
        result = run_counting(op, args, kwargs)
        made = tensors_in(result) if followed else []
        if shadows is None or len(shadows) == len(made):
            given = {storage_id(each) for each in tensors_in((args, kwargs)) if can_be_shadowed(each)}
            for at, each in enumerate(made):
                if can_be_shadowed(each) and storage_id(each) not in given:
                    self._shadows.note(each, None if shadows is None else shadows[at])
        return result

    def _run_on_shadows(self, op: Any, arguments: _Arguments, written: list[Tensor]) -> list[Tensor] | None:
        """What it makes there. None if nothing that it is given has a shadow."""
        if not (written or gives_tensors(op)):  # a read or a check
            return None

        def shadow(tensor: Tensor) -> Tensor:
            may_index = not (tensor.is_floating_point() or tensor.is_complex() or _takes_any_integers(op))
            if may_index and all(tensor is not each for each in written):
                return tensor
            return self._shadows.of(tensor)

        if all(shadow(each) is each for each in tensors_in(arguments)):
            for each in () if "out" in arguments[1] else written:  # compiled code uses its `out`s again
                self._shadows.note(each, None)
            return None
        for each in written:
            self._shadows.own(each)
        args, kwargs = tree_map_only(Tensor, shadow, arguments)
        states = [(each, each.get_state()) for each in _generators(op, arguments)]
        try:
            return tensors_in(op(*args, **kwargs))
        finally:
            for generator, state in states:
                set_generator_state(generator, state)

    def _expect_backward(self, tensor: Tensor) -> None:
        if tensor.grad_fn is not None and tensor.numel() == 1 and can_be_shadowed(tensor):
            with without_dispatch_modes():
                loss = tensor.detach()
            self._handles.append(tensor.grad_fn.register_prehook(partial(self._backward_reaches, loss)))

    @never_compile
    def _backward_reaches(self, loss: Tensor, gradients: tuple[Tensor | None, ...]) -> None:
        """The first loss that it reaches is the one that it began from."""
        if self._in_pass or self.failed or torch.is_grad_enabled():  # a gradient penalty is part of forward
            return
        self._in_pass = True
        after_backward(self._backward_ended)

        def begin() -> None:
            self.losses.add(loss)
            for each in gradients if self.boost != 1 else ():
                if each is not None and can_be_shadowed(each):
                    self._shadows.own(each).copy_(each * self.boost)

        self._guarded(begin)

    @never_compile
    def _backward_ended(self) -> None:
        self._in_pass = self._follows = False

    def _hide_nodes(self) -> None:
        """Their backward goes unseen, or it would give other bits. Autograd then puts the mode back."""
        while self._to_hide:
            if (node := self._to_hide.pop().grad_fn) is not None:
                self._handles.append(node.register_prehook(self._step_out))

    @never_compile
    def _step_out(self, gradients: object) -> None:
        remove_dispatch_mode(self)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            with without_function_modes(), without_dispatch_modes():
                work()
        except Exception:
            self._give_up()

    def _give_up(self) -> None:
        self.failed = True
        self._shadows.clear()
