"""What goes into and comes out of each module in one real step, forward and backward. It only reads."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..follow._torch import insert_mode, is_on_stack, is_tracing, remove_mode
from ..follow.calls.patched import unpatched
from ..graphs._torch import never_compile, rounds_otherwise, without_dispatch_modes
from ..purity._torch import without_function_modes
from ..purity.places import author_of_file
from ._torch import after_backward, has_compiled, hook_count
from .intercepting import intercepted_frame, is_interception
from .shadowing import Shadowing
from .values import Extents, named_tensors

MOST_EXTENTS = 200_000
_TORCH = os.path.dirname(torch.__file__) + "/"
# Under any function mode, these leave the path that they take in eval mode, and give other bits.
_HAVE_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class CodeLine(NamedTuple):
    file: str
    number: int
    function: str


@dataclass(eq=False)
class ModuleCall:
    """Tensors stand here as indices of their extents."""

    module: nn.Module
    parent: "ModuleCall | None"
    line: CodeLine | None  # that calls it, unless that is torch's
    given: list[int] = field(default_factory=list)
    state: dict[str, int] = field(default_factory=dict)  # parameters and buffers
    ops: list[tuple[CodeLine, str, list[int]]] = field(default_factory=list)  # of its own code, with results
    result: list[int] = field(default_factory=list)
    has_parts: bool = False  # it has called other modules


@dataclass(eq=False)
class GradientStep:
    """A node of the autograd graph."""

    name: str
    call: ModuleCall  # that made it
    line: CodeLine | None
    leaf: Tensor | None = None  # whose `.grad` it adds to
    onward: list["GradientStep | None"] = field(default_factory=list)
    hooks: int = 0
    hooked_by: ModuleCall | None = None  # the last that put a hook on its tensor


class GradientPass(NamedTuple):
    """One run of a node. `passed` has an entry for each of its `onward` edges."""

    step: GradientStep
    given: list[int]
    passed: list[int | None]


def _calling_line(frame: FrameType | None, outermost: bool) -> CodeLine | None:
    """The first that is neither torch's nor cgtop's, inside the module that makes the call."""
    while frame is not None and not is_interception(frame):
        code = frame.f_code
        author = "cgtop" if code.co_filename.startswith(_TORCH) else author_of_file(code.co_filename)
        if author == "user" or (author == "library" and not outermost and code.co_name != "__call__"):
            return CodeLine(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return None


class _OpListener(TorchFunctionMode):
    def __init__(self, heard: Callable[[str, object, FrameType], None], shadowed: bool) -> None:
        super().__init__()
        self._heard, self._shadowed = heard, shadowed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        func = unpatched(func, sys._getframe(1))
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        unseen = self._shadowed and rounds_otherwise(name, args, kwargs)
        with without_dispatch_modes() if unseen else nullcontext():
            result = func(*args, **kwargs)
        if isinstance(result, Tensor | tuple) and name != "__get__":
            self._heard(name, result, sys._getframe(1))
        return result


class Look:
    """Give `around` to an Interception. Unless it is `deep`, it only finds the weights that get gradients."""

    def __init__(
        self, deep: bool, on_gradients: Callable[[list[Tensor]], None], shadowing: Shadowing | None = None
    ) -> None:
        """`on_gradients` is called at the end of each backward, with the leaves that it has reached.

        With `shadowing`, it measures each tensor's shadow.
        """
        self._deep, self._on_gradients, self.shadowing = deep, on_gradients, shadowing
        self.extents = Extents() if shadowing is None else Extents(shadowing.of)
        self.calls: list[ModuleCall] = []  # in the order in which they returned
        self.passes: list[GradientPass] = []
        self.failure: Exception | None = None  # which has ended the look, and not the step
        self._inside: dict[int, ModuleCall | None] = {}  # by thread
        self._handles: list[Any] = []
        self._listener = _OpListener(self._op, shadowing is not None)
        self._reached: list[Tensor] = []
        self._mark = object()  # its key in a node's metadata

    @property
    def full(self) -> bool:
        return self.failure is not None or len(self.extents) + len(self.calls) > MOST_EXTENTS

    def around(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        thread = threading.get_ident()
        parent = self._inside.get(thread)
        if self.full or (parent and not self._deep) or is_tracing():
            return run(*args, **kwargs)
        line = _calling_line(intercepted_frame(), parent is None) if self._deep else None
        call = ModuleCall(module, parent, line)
        shadowing = self.shadowing if parent is None else None
        if shadowing is not None:
            shadowing.before_model()
        with self._reading():
            self._enter(call, (args, kwargs))
        self._inside[thread] = call
        try:
            with self._listening(module, parent is None):
                result = run(*args, **kwargs)
        finally:
            self._inside[thread] = parent
        with self._reading():
            self._leave(call, (args, kwargs), result)
            if shadowing is not None:
                shadowing.after_model(result)
        return result

    @property
    def outermost(self) -> list[nn.Module]:
        return list(dict.fromkeys(each.module for each in self.calls if each.parent is None))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []
        if self.shadowing is not None:
            self.shadowing.close()

    @contextmanager
    def _listening(self, module: nn.Module, outermost: bool) -> Iterator[None]:
        listener = self._listener
        if isinstance(module, _HAVE_FAST_PATHS) and not module.training:
            place = remove_mode(listener) if is_on_stack(listener) else None
            try:
                yield
            finally:
                if place is not None:
                    insert_mode(listener, place)
        else:
            with listener if self._deep and outermost and not has_compiled() else nullcontext():
                yield

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with without_function_modes(), without_dispatch_modes():
                yield
        except Exception as error:
            self.failure = self.failure or error

    def _enter(self, call: ModuleCall, given: object) -> None:
        if not self._deep:
            return
        module = call.module
        call.given = self.extents.add_all(given)
        self._measure_state(
            call, [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        )
        if call.parent is not None:
            call.parent.has_parts = True
            self._claim(given, call.parent, call.line)
        elif any(each.grad_fn for _, each in named_tensors(given)):  # made between two models' calls
            self._claim(given, ModuleCall(_OUTSIDE, None, call.line), call.line)

    def _leave(self, call: ModuleCall, given: object, result: object) -> None:
        self.calls.append(call)
        self._claim((result, given), call, None)
        if self._deep:
            call.result = self.extents.add_all(result)
            if not call.has_parts:  # it may use its parts' weights without calling them
                self._measure_state(call, list(call.module.named_parameters()))

    def _measure_state(self, call: ModuleCall, named: list[tuple[str, Tensor]]) -> None:
        for name, tensor in named:
            if name not in call.state and (at := self.extents.add(tensor)) is not None:
                call.state[name] = at

    def _op(self, name: str, result: object, frame: FrameType) -> None:
        call = self._inside.get(threading.get_ident())
        if call is None or self.full or (line := _calling_line(frame, outermost=False)) is None:
            return
        with self._reading():
            call.ops.append((line, name, self.extents.add_all(result)))
            self._claim(result, call, line)

    def _claim(self, tensors: object, call: ModuleCall, line: CodeLine | None) -> None:
        """The nodes behind them that have no owner yet are `call`'s."""
        for _, tensor in named_tensors(tensors):
            if (first := tensor.grad_fn) is None:
                continue
            waiting: list[tuple[Any, GradientStep]] = []
            step = self._step_of(first, call, line, waiting)
            if (hooks := hook_count(tensor)) > step.hooks:
                step.hooks, step.hooked_by = hooks, call
            while waiting:
                node, step = waiting.pop()
                step.onward = [
                    each and self._step_of(each, call, line, waiting) for each, _ in node.next_functions
                ]

    def _step_of(
        self, node: Any, call: ModuleCall, line: CodeLine | None, waiting: list[tuple[Any, GradientStep]]
    ) -> GradientStep:
        if (known := node.metadata.get(__name__)) is not None and known[0] is self._mark:
            return known[1]
        is_leaf = node.name() == "torch::autograd::AccumulateGrad"
        step = GradientStep(node.name(), call, line, node.variable if is_leaf else None)
        node.metadata[__name__] = self._mark, step
        waiting.append((node, step))
        if is_leaf:  # its hook comes first, since DDP's changes the gradient
            self._handles += [node.register_prehook(partial(self._accumulates, step)), _Unmarker(node)]
        elif self._deep:
            self._handles.append(node.register_hook(partial(self._passes, step)))
        return step

    @never_compile
    def _passes(self, step: GradientStep, passed: tuple[Tensor | None, ...], given: object) -> None:
        if not self.full:
            with self._reading():
                self.passes.append(
                    GradientPass(
                        step, self.extents.add_all(given), [self.extents.add(each) for each in passed]
                    )
                )

    @never_compile
    def _accumulates(self, step: GradientStep, given: object) -> None:
        if self._deep:
            self._passes(step, (), given)
        if not self._reached:
            after_backward(self._backward_ended)
        assert step.leaf is not None
        self._reached.append(step.leaf)

    @never_compile
    def _backward_ended(self) -> None:
        reached, self._reached = self._reached, []
        with self._reading():
            self._on_gradients(reached)


class _Unmarker:
    """DDP keeps its leaves' nodes for good."""

    def __init__(self, node: Any) -> None:
        self._metadata = node.metadata

    def remove(self) -> None:
        self._metadata.pop(__name__, None)


_OUTSIDE = nn.Module()
