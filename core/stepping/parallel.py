"""DDP and FSDP models that someone else has built, inside a graphed step."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..graphs._torch import abandon_ddp_step, stop_ddp_timing
from ..protocol.codes import finding
from ._torch import rebuild_reducer

DDP_WARMUP = 11  # DDP rebuilds its buckets and times itself over its first ten steps

FSDP_ON_TAPE = finding(
    "unsupported",
    "FSDP frees and regrows its memory where the CPU tape cannot see it, so it runs eagerly.",
    fix="Use a GPU, or DDP.",
)

# `no_sync` turns the first off; each forward sets the second for the next.
_SWITCHES = ("require_backward_grad_sync", "require_forward_param_sync")
_BUCKETS_REBUILT = 2  # calls that reduce gradients
_MOST_UNSYNCED = 1024  # after these, the calls that reduce are taken to be outside any graphed step


@dataclass
class _Shared:
    """Between all the steps that use one DDP model."""

    stream: "torch.cuda.Stream | None"
    synced: int = 0


_models: WeakKeyDictionary[nn.Module, _Shared] = WeakKeyDictionary()


def is_sharded(parts: Sequence[nn.Module]) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(part, fsdp.FSDPModule) for part in parts)


def untimed_ddps(parts: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    ddps = [part for part in parts if isinstance(part, DistributedDataParallel)]
    for ddp in ddps:
        stop_ddp_timing(ddp)
    return ddps


class Parallel:
    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        parts = [part for module in modules for part in module.modules()]
        self.sharded = is_sharded(parts)
        self.ddps = [part for part in parts if isinstance(part, DistributedDataParallel)]
        self._switches = [(vars(ddp), name) for ddp in self.ddps for name in _SWITCHES]
        self._calls, self._has_synced, self._only_forward = 0, False, False
        self._stream = next((_models[ddp].stream for ddp in self.ddps if ddp in _models), None)
        if self._stream is None and self.ddps and device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
        for ddp in (ddp for ddp in self.ddps if ddp not in _models):
            _models[ddp] = _Shared(self._stream)
            if self._stream is not None:
                torch.cuda.synchronize(device)
                with self.on_stream():
                    rebuild_reducer(ddp)
                torch.cuda.synchronize(device)

    def on_stream(self) -> AbstractContextManager[object]:
        """A step that is made inside this captures on the stream of its DDP models."""
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def switches(self) -> tuple[bool, ...]:
        return tuple([state[name] for state, name in self._switches])

    def set_switches(self, values: Sequence[bool] | None) -> None:
        """None turns all on, which is how the doctor is to find them between calls."""
        for index, (state, name) in enumerate(self._switches):
            state[name] = values is None or values[index]

    def switched(self, values: Sequence[bool]) -> AbstractContextManager[None]:
        return self._switched(values) if self.ddps else nullcontext()

    @contextmanager
    def _switched(self, values: Sequence[bool]) -> Iterator[None]:
        self.set_switches(values)
        try:
            yield
        except Exception:
            for ddp in self.ddps:
                abandon_ddp_step(ddp)
            raise
        finally:
            self.set_switches(None)

    def warming(self, switches: Sequence[bool]) -> bool:
        """Whether a call must be eager for DDP's sake, which counts only calls that reduce gradients."""
        if not self.ddps or self._only_forward:
            return False
        needed = DDP_WARMUP if any(switches[::2]) else _BUCKETS_REBUILT if self._calls < _MOST_UNSYNCED else 0
        return any(_models[ddp].synced < needed for ddp in self.ddps)

    def count_call(self, switches: Sequence[bool]) -> None:
        """`switches` are those that the call began with."""
        if self.ddps:
            self._calls += 1
            self._has_synced |= any(self.switches()[1::2])
            self._only_forward = all(switches[::2]) and not self._has_synced
        for ddp in self.ddps:
            _models[ddp].synced += ddp.require_forward_param_sync
