"""The ATen ops of one whole call: whether a graph could hold them, and a capture launched the same."""

import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ..doctor import rules
from ..doctor._torch import INDEXING_OPS, running_node
from ..doctor.rules import Verdict
from ..graphs._torch import TorchDispatchMode, in_fake_mode, is_higher_order, tree_leaves
from ..graphs.opaque import in_opaque
from ..graphs.undo import is_wrapper, run_counting, storage_id, written_by
from ..protocol.findings import Finding
from ..purity.places import author_of_file, frames_inside, site_of
from ..purity.sealing.trust import is_torch

_HOST_DRAW = Verdict("host-random", "draws on the host, where a graph would keep one value")
_SPARSE = Verdict("dynamic-shape", "works on a sparse or nested tensor, whose size depends on the data")
# It reads a mask to find a shortcut, except in a capture, and is built to be equivalent either way.
_EITHER_WAY: tuple[str, ...] = ("/transformers/masking_utils.py", "/transformers/modeling_attn_mask_utils.py")
_EITHER_WAY += ("/transformers/integrations/sdpa_attention.py", "/transformers/modeling_utils.py")
_NO_WORK = frozenset(
    ("detach", "alias", "lift_fresh", "empty", "empty_like", "empty_strided", "record_stream")
)


class OpLog(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device, around_op: Callable[[], Any] = nullcontext) -> None:
        super().__init__()
        self._device, self._around_op = device, around_op
        self.ops: list[Hashable] = []
        self.obstacles: dict[tuple[str, int], Finding] = {}  # by place
        self.read: set[int] = set()  # storages
        self.written: set[int] = set()
        self.restrided: set[int] = set()  # by `as_strided`, which sees where a tensor lies in its memory
        self.generators: dict[int, torch.Generator] = {}
        self.ran_backward = False
        self.comparable = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or a compiled function would run uncompiled, and stay so."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)) and not in_fake_mode():
            return NotImplemented  # the subclass turns the op into plain ones, which come back here
        if not (in_fake_mode() or is_higher_order(func) or func.namespace == "profiler"):
            self._note(func, args, kwargs)
        with self._around_op():
            plain = not (in_fake_mode() or is_higher_order(func))
            return run_counting(func, args, kwargs) if plain else func(*args, **kwargs)

    def note_use(self, tensors: Sequence[Tensor]) -> None:
        self.read.update(map(storage_id, tensors))

    def difference(self, other: "OpLog") -> str:
        """Empty if both launched the same, or if there is no telling."""
        if not (self.comparable and other.comparable) or self.ops == other.ops:
            return ""
        one, two = next(pair for pair in zip_longest(self.ops, other.ops) if pair[0] != pair[1])
        return f"{_shown(two)} in place of {_shown(one)}"

    def _note(self, func: Any, args: Any, kwargs: Any) -> None:
        leaves = tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        dense = all(each.layout == torch.strided and not each.is_nested for each in tensors)
        if dense and not func.is_view:
            self.read.update(map(storage_id, tensors))
            self.written.update(map(storage_id, written_by(func, args, kwargs)))
        if in_opaque():
            return
        name, node = rules.short_name(func), running_node()
        self.ran_backward |= node is not None
        if dense and node is None and name.startswith("as_strided"):
            self.restrided.add(storage_id(args[0]))
        target = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        if target.type != self._device.type and all(map(self._is_host, tensors)):
            if torch.Tag.nondeterministic_seeded in func.tags:
                self._hinder(_HOST_DRAW, name)
            return
        verdict = rules.judge_op(func, args, kwargs, self._is_host, "") if dense else _SPARSE
        if node is not None and dense:
            verdict = rules.judge_backward(node[0], name, verdict)
        if name == "lift_fresh" and args[0].dim() and args[0].numel():
            verdict = rules.UPLOAD
        if verdict is not None and func.namespace == "aten":
            self._hinder(verdict, name)
        self.generators |= {id(each): each for each in leaves if isinstance(each, torch.Generator)}
        if dense and func.namespace == "aten" and not func.is_view and name not in _NO_WORK:
            self.ops.append(
                (name, *(each.shape if isinstance(each, Tensor) else _plain(each) for each in leaves))
            )

    def _is_host(self, tensor: Tensor) -> bool:
        return tensor.device.type != self._device.type

    def _hinder(self, verdict: Verdict, name: str) -> None:
        frames = list(frames_inside(sys._getframe(1)))
        files = [frame.f_code.co_filename for frame in frames]
        inner = next((each for each in files if author_of_file(each) != "cgtop" and not is_torch(each)), "")
        if inner.endswith(_EITHER_WAY):
            self.comparable = False
            return
        site = site_of([(frame, frame.f_lineno) for frame in frames], {})
        if site.place not in self.obstacles:
            subject = "Indexing" if name in INDEXING_OPS else "This line"
            self.obstacles[site.place] = site.finding(
                verdict.code, f"{subject} {verdict.deed}.", fix=verdict.fix, op=name
            )


def _plain(value: object) -> Hashable:
    return repr(value) if isinstance(value, bool | int | float | str | torch.dtype) else None


def _shown(op: Any) -> str:
    if op is None:
        return "nothing"
    parts = (str(list(each)) if isinstance(each, torch.Size) else each for each in op[1:] if each is not None)
    return f"{op[0]}({', '.join(parts)})"
