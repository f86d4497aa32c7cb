"""Which module each kernel works for.

A replay runs no Python, so one eager step is traced with its modules marked. A replayed kernel's time then
goes to the modules that launched a kernel of that name, as they shared it there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import DeviceType

from ..protocol.events import Kernel, ModuleTime
from .tree import ModuleTree

_MARK = "cgtop module "
_BACKWARD = "autograd::engine::evaluate_function"


class _Owner(NamedTuple):
    module: nn.Module
    backward: bool


class ModuleMarks:
    """Give `around` to an Interception, while the profiler traces the host too."""

    def __init__(self) -> None:
        self._modules: list[nn.Module] = []
        self.outermost: list[nn.Module] = []
        self._depth = 0

    def around(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._modules.append(module)
        self.outermost += [] if self._depth else [module]
        self._depth += 1
        try:
            with torch.profiler.record_function(f"{_MARK}{len(self._modules) - 1}"):
                return run(*args, **kwargs)
        finally:
            self._depth -= 1

    def times(
        self, events: Iterable[Any], kernels: Iterable[Kernel], tree: ModuleTree, cuda: bool
    ) -> tuple[tuple[ModuleTime, ...], float]:
        """`kernels` by module, and the seconds of the rest. `events` are the marked step's."""
        launched: dict[str, list[tuple[_Owner | None, float]]] = defaultdict(list)
        for event, owner in self._owned(events, tree):
            if cuda:
                for kernel in event.kernels:
                    launched[kernel.name].append((owner, kernel.duration))
            elif event.name.startswith("aten::"):
                launched[event.name].append((owner, event.self_cpu_time_total))
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        elsewhere = 0.0
        for kernel in kernels:
            launches = launched[kernel.name]
            whole = sum(time for _, time in launches)
            elsewhere += kernel.seconds
            for owner, time in launches if whole else ():
                if owner is not None:  # a graph may launch more of them, or fewer
                    seconds = kernel.seconds * min(len(launches) / kernel.count, 1) * time / whole
                    own = sums[tree.path_of(owner.module) or ""]
                    own[owner.backward] += seconds
                    own[2] += min(kernel.count / len(launches), 1)
                    elsewhere -= seconds
        return tuple(ModuleTime(path, *each) for path, each in sums.items()), max(elsewhere, 0.0)

    def _owned(self, events: Iterable[Any], tree: ModuleTree) -> Iterator[tuple[Any, _Owner | None]]:
        owners: dict[int, _Owner | None] = {}  # by the event's id
        makers: dict[
            tuple[int, int], _Owner | None
        ] = {}  # of autograd nodes: the last op that had the number
        on_host = [each for each in events if each.device_type == DeviceType.CPU]
        for event in sorted(on_host, key=lambda each: (each.time_range.start, -each.time_range.end)):
            owner = owners.get(id(event.cpu_parent))
            if event.name.startswith(_MARK):
                module = self._modules[int(event.name.removeprefix(_MARK))]
                if tree.place_of(module) is not None:
                    owner = _Owner(module, owner is not None and owner.backward)
            elif event.name.startswith(_BACKWARD):
                maker = makers.get((event.fwd_thread, event.sequence_nr))
                owner = maker and maker._replace(backward=True)
            elif event.sequence_nr >= 0 and not event.fwd_thread:
                makers[event.thread, event.sequence_nr] = owner
            owners[id(event)] = owner
            yield event, owner
