"""Watches the ATen ops of one real call, to learn whether a graph could do its work."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...doctor import rules
from ...doctor._torch import TO_COPY, running_node
from ...doctor.rules import Verdict
from ...graphs._torch import TorchDispatchMode, is_higher_order, tree_map_only
from ...graphs.undo import run_counting, storage_id, written_by
from .._torch import CUDNN_RNN
from .arguments import tensors_of
from .draws import Draws

OWN_NAMESPACES = ("aten", "prim", "profiler")
UNKNOWN_OP = Verdict("unsupported", "is not one of torch's own ops, and may do more than a graph can repeat")
_NOT_DENSE = Verdict("dynamic-shape", "works on a sparse or nested tensor, whose size depends on the data")
_HOST_WORK = Verdict("host-to-device", "works on a host tensor, whose value a graph would freeze")
_OWN_DRAWS = Verdict("unsupported", "draws random numbers in a way that cannot be put off until the launch")
# On the CPU these take more or fewer numbers from the generator, depending on the data.
_REJECTION_SAMPLERS = ("poisson", "gamma", "dirichlet", "binomial", "rrelu")


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


class CallObserver(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device, call: str, draws: Draws | None = None) -> None:
        super().__init__()
        self._device, self._call, self._draws = device, call, draws
        self.ops = 0  # that do work on the device
        self.verdict: Verdict | None = None
        self.written: set[int] = set()  # storages
        self.uncast: set[int] = set()  # likewise, those that some op has used as they are
        self.draws: list[Callable[[], object]] = []  # on the CPU

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_higher_order(func) or func.namespace not in OWN_NAMESPACES:
            self.ops += 1
            self.verdict = self.verdict or UNKNOWN_OP
            return func(*args, **kwargs)
        given = tensors_of(args, kwargs)
        if self.verdict is None and func.namespace == "aten":
            self.verdict = self._judge(func, args, kwargs, given)
        result = run_counting(func, args, kwargs)
        made = tensors_of(result)
        if not all(map(is_dense, made)):
            self.verdict = self.verdict or _NOT_DENSE
        self.ops += not func.is_view and any(each.device == self._device for each in (*given, *made))
        return result

    def _is_host(self, tensor: Tensor) -> bool:
        return tensor.device != self._device

    def _judge(self, func: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Verdict | None:
        if not all(map(is_dense, given)):
            return _NOT_DENSE
        name = rules.short_name(func)
        if given and all(map(self._is_host, given)) and name not in (TO_COPY, "copy_"):
            # The call's own arithmetic on its constants is the same each time, unless it draws.
            return _HOST_WORK if torch.Tag.nondeterministic_seeded in func.tags else None
        verdict = rules.judge_op(func, args, kwargs, self._is_host, self._call)
        if (node := running_node()) is not None and not self._call:
            verdict = rules.judge_backward(node[0], name, verdict)
        if name == "lift_fresh" and args[0].numel() and (args[0].dim() or args[0].is_cuda):
            verdict = rules.UPLOAD
        self.uncast.update(map(storage_id, given) if name != TO_COPY else ())
        self.written.update(map(storage_id, written_by(func, args, kwargs)))
        if verdict is None and torch.Tag.nondeterministic_seeded in func.tags:
            return self._note_draw(func, name, args, kwargs)
        return verdict

    def _note_draw(self, func: Any, name: str, args: Any, kwargs: Any) -> Verdict | None:
        if self._device.type == "cuda":
            seeds_itself = name == CUDNN_RNN and args[-1] is not None and args[-1].numel()
            if seeds_itself and self._draws is not None and self._draws.seeding_is_seen:
                self._draws.met_rnn_dropout = True
                return None
            return _OWN_DRAWS if seeds_itself else None
        if any(part in name for part in _REJECTION_SAMPLERS):
            return _OWN_DRAWS
        if "attention" not in name and "rnn" not in name:  # the CPU's own kernels for these have no dropout
            args, kwargs = tree_map_only(Tensor, lambda each: each.detach().clone(), (args, kwargs))
            self.draws.append(partial(func, *args, **kwargs))
        return None
