"""The CPU tape: one step's ATen calls, recorded once and run again on the same tensors."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._torch import is_zero_tensor, tree_map_only, wait_for_work, without_dispatch_modes
from .undo import Undo, is_collective, storage_id, tensors_in, written_by

T = TypeVar("T")
Action = Callable[[], object]

_thread = threading.local()


def recording() -> "TapeRecorder | None":
    return getattr(_thread, "recorder", None)


def _run(calls: list[Action]) -> None:
    for call in calls:
        call()


def _with_grad(call: Action) -> None:
    with torch.enable_grad():
        call()


def _refill(op: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
    result = op(*args, **kwargs)
    results = [result] if isinstance(result, Tensor) else tensors_in(result)
    for output, new in zip(outputs, results, strict=True):
        if output.shape != new.shape:
            raise RuntimeError(f"{op} gave shape {list(new.shape)} on replay, not {list(output.shape)}")
        output.copy_(new)


def _communicate(op: Any, args: Any, kwargs: Any) -> None:
    result = op(*args, **kwargs)
    wait_for_work(result[-1] if isinstance(result, tuple) else result)


class _Rewinds:
    """Follows `set_rng_state` calls, which no dispatch mode sees. Activation checkpointing makes them."""

    def __init__(self) -> None:
        self._seen: list[Tensor] = []
        self._replayed: dict[int, Tensor | None] = {}  # the states that some rewind goes back to

    def mark(self) -> Action:
        self._seen.append(self._state())
        return partial(self._keep, len(self._seen) - 1)

    def since_mark(self) -> list[Action]:
        state = self._state()
        with without_dispatch_modes():
            matches = [index for index, seen in enumerate(self._seen) if torch.equal(seen, state)]
        if not matches:
            return [partial(torch.set_rng_state, state)]
        if matches[-1] == len(self._seen) - 1:
            return []
        self._replayed[matches[0]] = None
        return [partial(self._go_back, matches[0])]

    def _state(self) -> Tensor:
        with without_dispatch_modes():
            return torch.get_rng_state()

    def _keep(self, index: int) -> None:
        if index in self._replayed:
            self._replayed[index] = torch.get_rng_state()

    def _go_back(self, index: int) -> None:
        state = self._replayed[index]
        assert state is not None
        torch.set_rng_state(state)


class TapeRecorder(Undo):
    def __init__(self) -> None:
        super().__init__()
        self._rewinds = _Rewinds()
        self.calls: list[Action] = [self._rewinds.mark()]
        self._draws = False
        self.nodes = 0
        self.memory = 0

    def add(self, call: Action) -> None:
        if torch.is_inference_mode_enabled():  # what is made there can be refilled only there
            call = torch.inference_mode()(call)
        elif torch.is_grad_enabled():  # only then does mkldnn's RNN make a workspace
            call = partial(_with_grad, call)
        self.calls.append(call)
        self.nodes += 1

    @contextmanager
    def branch(self, predicate: Tensor, side: bool) -> Iterator[None]:
        """What is recorded inside replays only when `predicate` equals `side`."""
        outer, inner = self.calls, []  # type: list[Action], list[Action]
        self.add(lambda: _run(inner) if bool(predicate) == side else None)
        self.calls = inner
        try:
            yield
        finally:
            self.calls = outer

    def finish(self) -> list[Action]:
        return self.calls + self._rewinds.since_mark() if self._draws else self.calls

    def restore(self) -> None:
        """Another thread may be drawing meanwhile, so a generator that no op has used is left alone."""
        if not self._draws:
            self._generators.clear()
        super().restore()

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        draws = torch.Tag.nondeterministic_seeded in func.tags
        if draws:
            self._draws = True
            self.calls += self._rewinds.since_mark()
        result = super().run(func, args, kwargs)
        if func.namespace != "profiler" and torch.Tag.inplace_view not in func.tags:
            self._record(func, args, kwargs, tensors_in(result))
        if draws:
            self.calls.append(self._rewinds.mark())
        return result

    def run_higher_order(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Without Dynamo, the tensors that its functions close over would get no gradient.
        raise NotImplementedError(f"the CPU tape cannot record `{func.name()}`")

    def _record(self, op: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        # Aliases keep today's shapes: `t_` and `unsqueeze_` may change the tensors' own later.
        args, kwargs, outputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs, results))
        given = {storage_id(tensor) for tensor in tensors_in((args, kwargs))}
        fresh = [output for output in outputs if storage_id(output) not in given]
        if is_collective(op):
            self.add(partial(_communicate, op, args, kwargs))
        elif op is torch.ops.aten.lift_fresh.default:  # a constant, which the step may go on to change
            self.add(partial(outputs[0].copy_, outputs[0].clone()))
        elif fresh and not any(map(is_zero_tensor, fresh)):
            self.memory += sum(output.numel() * output.element_size() for output in fresh)
            self.add(partial(_refill, op, args, kwargs, outputs))
        elif any(True for _ in written_by(op, args, kwargs)) or (
            not outputs and torch.Tag.data_dependent_output not in op.tags
        ):
            self.add(partial(op, *args, **kwargs))


class Tape:
    def __init__(self, recorder: TapeRecorder) -> None:
        self._calls = recorder.finish()
        self.nodes = recorder.nodes
        self.closed = False

    def replay(self) -> None:
        with torch.autocast("cpu", enabled=False), torch.no_grad():  # the calls were recorded below autocast
            _run(self._calls)


@contextmanager
def _as_if_capturing() -> Iterator[None]:
    """Libraries ask before a shortcut that reads the data, such as dropping a mask of all ones."""
    asks = torch.cuda.is_current_stream_capturing
    torch.cuda.is_current_stream_capturing = lambda: recording() is not None or asks()
    try:
        with torch.compiler.set_stance("force_eager"):  # a compiled model would stay uncompiled afterwards
            yield
    finally:
        torch.cuda.is_current_stream_capturing = asks


class TapeBackend:
    stream = None
    gave_up_lanes = False

    def __init__(self, runs_user_code: bool = True) -> None:
        self.memory, self._runs_user_code = 0, runs_user_code

    def capture(self, fn: Callable[[], T], generators: Sequence[torch.Generator] = ()) -> tuple[Tape, T]:
        recorder = _thread.recorder = TapeRecorder()  # it executes, unlike a CUDA capture
        try:
            with _as_if_capturing() if self._runs_user_code else nullcontext(), recorder:
                outputs = fn()
            tape = Tape(recorder)
        finally:
            _thread.recorder = None
            recorder.restore()
        self.memory += recorder.memory
        return tape, outputs

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        yield

    def in_order(self) -> Callable[[], AbstractContextManager[None]]:
        return nullcontext

    def release(self) -> None:
        self.memory = 0
