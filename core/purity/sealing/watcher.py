"""Watches real calls of a function, and says whether its Python may be skipped."""

import gc
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from . import _torch
from .advice import Advice
from .guard import Guard, Settings
from .impurity import Impurity, SourceLine
from .reach import Reach
from .tracing import CallTrace, Tracer, hook_holder

MOST_UNSETTLED = 3

Roots = list[tuple[str, object]]


class Watcher:
    """Which state matters is known only after a call, and its values are needed from before.

    So each call is judged with the names that the one before it used, and the first is always `unsettled`.

    `roots` are objects that only ignored code leads to. The methods of `opaque` objects are ignored, as are
    frames in files that start with one of `trusted`; the caller answers for what those do.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        device: torch.device | str,
        roots: Iterable[object] = (),
        opaque: Iterable[object] = (),
        trusted: Iterable[str] = (),
    ) -> None:
        self._fn, self._device, self._trusted = fn, torch.device(device), tuple(trusted)
        self._opaque = {id(one): one for one in opaque}
        owner = getattr(fn, "__self__", None)
        named = (*(() if owner is None else (owner,)), *roots, fn)
        self._roots: Roots = [(getattr(one, "__name__", type(one).__name__), one) for one in named]
        self._last: CallTrace | None = None
        self.type_check: SourceLine | None = None  # see CallTrace
        self.updates: Counter[int] = Counter()  # in the last call
        self._found: Roots = []
        self._last_of_kind: dict[Hashable, CallTrace] = {}
        self._unsettled: Counter[Hashable] = Counter()

    def __call__(
        self, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, kind: Hashable = None
    ) -> tuple[Any, Guard | list[Impurity]]:
        """Calls the function once. The guard leaves out the arguments' tensors, tuples, lists and dicts.

        Calls of different `kind`s may take turns, each on its own path.
        """
        kwargs = dict(kwargs or {})
        if holder := hook_holder():
            return self._fn(*args, **kwargs), [self._blinded(holder)]
        given: Roots = [*((f"args[{at}]", one) for at, one in enumerate(args)), *kwargs.items()]
        last = self._last_of_kind.get(kind, self._last)
        fault = ""
        try:
            before = self._reach(last, [*given, *self._found, *last.handed.objects()]) if last else None
            settings = Settings(_torch.SETTINGS | _modes(self._device))
            # Were it freed, a tensor that is given new memory twice could be back at its old address.
            memory = _memory_of(before.tensors if before else ())
        except Exception as error:
            fault = repr(error)
        if fault:
            return self._fn(*args, **kwargs), [self._failed(fault)]
        tracer = Tracer(self._trusted, self._opaque, before.callbacks if before else ())
        result = tracer.run(self._fn, args, kwargs)
        del memory
        self.updates = tracer.trace.updates
        self.type_check = self.type_check or tracer.trace.type_check
        if tracer.trace.fault:
            return result, [self._failed(tracer.trace.fault)]
        trace = self._last = self._last_of_kind[kind] = tracer.trace
        if trace.displaced:
            return result, [self._blinded("debugger or profiler")]
        try:
            return result, self._verdict(trace, last, before, settings, given, kind)
        except Exception as error:
            return result, [self._failed(repr(error))]

    def _verdict(
        self,
        trace: CallTrace,
        last: CallTrace | None,
        before: Reach | None,
        settings: Settings,
        given: Roots,
        kind: Hashable,
    ) -> Guard | list[Impurity]:
        kept = trace.handed.also_in(last.handed) if last else []
        after = self._reach(trace, [*_objects_in(given), *self._found, *kept])
        strays = [] if after.cut_short else _stray_closures(trace, after)
        self._found += strays
        settled = last is not None and last.covers(trace) and not strays
        self._unsettled[kind] = 0 if settled else self._unsettled[kind] + 1
        if not settled and self._unsettled[kind] < MOST_UNSETTLED:
            return [Impurity("unsettled", "it ran code that it had not run before", "", *self._place())]

        impurities = self._judge(trace, last, before, after, settings)
        if not impurities and before is not None and before.cut_short:  # it may have missed a change
            return [Impurity("unsettled", "the call before it was not pure", "", *self._place())]
        if not impurities and not settled:
            message = f"it took a new path on each of {MOST_UNSETTLED} calls"
            impurities = [
                Impurity("reads", message, "Make the step do the same on each call.", *self._place())
            ]
        stance = {"compiler stance": _torch.compiler_stance} if trace.compiled else {}
        return impurities or Guard(after, Settings(_torch.SETTINGS | stance))

    def _reach(self, trace: CallTrace, roots: Roots) -> Reach:
        reach = Reach(trace, self._device, self._opaque)
        reach.walk([*self._roots, *roots])
        return reach

    def _judge(
        self, trace: CallTrace, last: CallTrace | None, before: Reach | None, after: Reach, settings: Settings
    ) -> list[Impurity]:
        advice = Advice(trace, self._place())
        found = list(advice.on_events())
        found += advice.on_parameters(trace.handed.varying(last.handed) if last else ())
        with _torch.without_function_modes():
            changes = [change for fact in (before.facts if before else ()) if (change := fact.change())]
        found += map(advice.on_change, changes)
        if setting := settings.changed():
            found.append(
                Impurity("changes", f"{setting} during the call", "Set it before the loop.", *self._place())
            )
        found += map(advice.on_obstacle, after.obstacles)
        # One library call can do many things, and its line needs only the first.
        first: dict[tuple[str, int], Impurity] = {}
        for one in found:
            first.setdefault((one.file, one.line), one)
        return list(first.values())

    def _place(self) -> SourceLine:
        code = getattr(inspect.unwrap(self._fn), "__code__", None)
        return SourceLine(code.co_filename, code.co_firstlineno) if code else SourceLine()

    def _failed(self, fault: str) -> Impurity:
        message = f"cgtop could not watch the call ({fault})"
        return Impurity("calls", message, "Training is not affected. Please report this.", *self._place())

    def _blinded(self, holder: str) -> Impurity:
        message = f"a {holder} has Python's tracing hook, so the call cannot be watched"
        return Impurity("calls", message, f"Run without the {holder}.", *self._place())


def _modes(device: torch.device) -> dict[str, Callable[[], object]]:
    """The caller guards these, but the call must leave them as it found them."""
    return {
        "grad mode": torch.is_grad_enabled,
        "inference mode": torch.is_inference_mode_enabled,
        "autocast": partial(torch.is_autocast_enabled, device.type),
        "autocast dtype": partial(torch.get_autocast_dtype, device.type),
    }


def _memory_of(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    with _torch.without_function_modes():
        dense = (each for each in tensors if each.layout is torch.strided and not each.is_nested)
        return [each.untyped_storage() for each in dense]


def _objects_in(given: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, object]]:
    for name, value in given:
        if type(value) in (tuple, list, dict):
            items = value.items() if type(value) is dict else enumerate(value)
            yield from _objects_in((f"{name}[{key!r}]", item) for key, item in items)
        elif not isinstance(value, Tensor):
            yield name, value


def _stray_closures(trace: CallTrace, reach: Reach) -> Roots:
    """Closures that ran, but that only C++ or ignored code holds, such as a hook on an autograd node."""
    codes = [code for code in trace.codes - reach.codes - trace.made if set(code.co_freevars) - {"__class__"}]
    holders = gc.get_referrers(*codes) if codes else []
    return [(one.__name__, one) for one in holders if type(one) is FunctionType and id(one) not in reach.seen]
