"""Which operations a CUDA graph cannot hold. The rules are the same with and without a GPU."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graphs._torch import schema
from ..graphs.undo import tensors_in
from ._torch import CHECK_LINALG, INDEXING_OPS, PACK_SEQUENCE, PAD_SEQUENCE, TO_COPY, WAITING_OPS

IsHost = Callable[[Tensor], bool]

MAKERS = frozenset(("tensor", "as_tensor", "asarray", "new_tensor"))


class Verdict(NamedTuple):
    code: str
    cause: str  # completes a sentence whose subject is the call
    fix: str = ""

    @property
    def deed(self) -> str:
        """The cause without its consequence for a capture, which a followed step gets round."""
        return re.sub(", (so it|which) cannot be captured$", "", self.cause)


_SPOKEN = {
    "__bool__": "Testing a tensor",
    "__repr__": "Printing a tensor",
    "__format__": "Formatting a tensor",
    "__getitem__": "Indexing",
    "__setitem__": "Assigning to an index",
    "__array__": "Passing a tensor to numpy",
    "__index__": "Using a tensor as a size or an index",
    "__contains__": "`in`",
    "a call": "A call",
    "": "This line",
}
_READS = "reads a device tensor on the host, so it cannot be captured"
_SIZED = "has a size that depends on the data, so it cannot be captured"
_WAITS = "waits for the device inside its kernel, so it cannot be captured"
UPLOAD = Verdict(
    "host-to-device", "copies from the host to the device on every step, which cannot be captured"
)
DOWNLOAD = Verdict("device-to-host", "copies a device tensor to the host, which cannot be captured")
READ = Verdict("host-read", _READS)
WAIT = Verdict("hidden-sync", _WAITS)
_HOST_INDEX = Verdict(
    "host-to-device",
    "copies its index from the host on every step, which cannot be captured",
    "Keep the index in a buffer: self.register_buffer('index', torch.tensor([...])). Slices need no copy.",
)
_HOST_VALUE = Verdict(
    "host-to-device",
    "copies the assigned value from the host on every step, which cannot be captured",
    "Use `x[i].fill_(value)`, `x.index_fill_(dim, index, value)` or `x.scatter_(dim, index, value)`.",
)
_TEST = Verdict(
    "host-read",
    "makes Python branch on a device tensor, so it cannot be captured",
    "Choose with torch.where, or with `cond` from cgtop.core. To skip steps that overflow, set `loss_scale`.",
)
_PRINT = Verdict(
    "host-read",
    "reads a device tensor on the host to show it, so it cannot be captured",
    "Remove it, or return the value from the step as a metric.",
)

# Calls that no dispatch mode sees, or not on the CPU.
_CALLS = {"__repr__": _PRINT, "__format__": _PRINT, "__bool__": _TEST, "tolist": READ}
_CALLS |= dict.fromkeys(("numpy", "__array__", "__dlpack__"), DOWNLOAD)

# The sizes of their results are in their second argument, which they read without an op.
_HOST_ARGUMENTS = frozenset(
    (PACK_SEQUENCE, "tensor_split", PAD_SEQUENCE, "lstm", "gru", "rnn_tanh", "rnn_relu")
)

# The CPU kernels of these check their arguments' values. The CUDA ones do not.
_CHECKED_ON_CPU_ONLY = frozenset(("one_hot", "quantile", "nanquantile"))

_UNIQUE = "Count into a fixed number of classes: torch.zeros(n, device=...).index_add_(0, labels, ones)."
_SHAPE_FIXES = {
    "nonzero": "Use the mask itself, or torch.nonzero_static(mask, size=...).",
    "repeat_interleave": "Pass `output_size=`, if the total is the same on every step.",
    "bincount": _UNIQUE,
}
_UNCHECKED = "Use the `_ex` form, such as torch.linalg.cholesky_ex, inv_ex or solve_ex, which checks nothing."
_WAITING = dict.fromkeys(WAITING_OPS, WAIT)
_WAITING[CHECK_LINALG] = Verdict(
    "hidden-sync", "checks its result on the host, so it cannot be captured", _UNCHECKED
)

# Under a dispatch mode these take another path, so their reads cannot be observed.
_PRODUCT = "For positive values use x.log().sum(dim).exp(), or x.log().cumsum(dim).exp()."
_LOOKS_FOR_ZEROS = Verdict("hidden-sync", "looks for zeros on the host, so it cannot be captured", _PRODUCT)
_BACKWARD_NODES = {
    "ProdBackward0": _LOOKS_FOR_ZEROS,
    "ProdBackward1": _LOOKS_FOR_ZEROS,
    "CumprodBackward0": _LOOKS_FOR_ZEROS,
    "MaskedScatterBackward0": Verdict("dynamic-shape", _SIZED, "Use torch.where with a source of full size."),
}


def spoken(call: str) -> str:
    """A torch function's name, as the subject of a sentence."""
    return _SPOKEN.get(call) or f"`{call.strip('_')}`"


def source_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What one of the MAKERS or MOVERS is given."""
    given = args[1:] if name == "new_tensor" else args
    return given[0] if given else kwargs.get("data")


def short_name(op: Any) -> str:
    return schema(op).name.partition("::")[2]


def judge_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_host: IsHost) -> Verdict | None:
    """For a torch function, as the user calls it."""
    if name in _CALLS and not is_host(args[0]):
        return _CALLS[name]
    given = (*args, None, None)[1] if name in _HOST_ARGUMENTS else None
    if isinstance(given, Tensor) and not (given.is_floating_point() or is_host(given)):  # sizes, not a state
        return Verdict("dynamic-shape", _SIZED, "Pad to a fixed size, and mask.")
    if name in MAKERS:
        source = source_of(name, args, kwargs)
        if isinstance(source, (list, tuple)) and not all(map(is_host, tensors_in(source))):
            return Verdict("host-read", _READS, "Join tensors with torch.stack.")
    return None


def reads_on_cpu_only(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "one_hot":
        return kwargs.get("num_classes", (*args, -1)[1]) != -1
    return name in _CHECKED_ON_CPU_ONLY


def takes_host_tensors(name: str) -> bool:
    """Whether the op accepts host tensors of any size beside device tensors."""
    return name in INDEXING_OPS or name == "copy_" or "pack" in name or "ctc" in name


def judge_op(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_host: IsHost, call: str
) -> Verdict | None:
    """For an ATen op that works on the device. `call` is the torch function that it is part of."""
    name = short_name(op)
    if name in _WAITING:
        return _WAITING[name]
    if name in INDEXING_OPS:
        return _judge_indexing(name, args, kwargs, is_host)
    if name in ("copy_", TO_COPY) and not args[0].numel():
        return None
    if name == "copy_":
        return _judge_copy(args, kwargs, is_host, call)
    if name == TO_COPY and (target := kwargs.get("device")) is not None:
        if args[0].is_cpu and target.type != "cpu":
            return None if kwargs.get("non_blocking") and args[0].is_pinned() else UPLOAD
        return DOWNLOAD if target.type == "cpu" and not args[0].is_cpu else None
    if torch.Tag.data_dependent_output in op.tags or name in ("is_nonzero", "equal", "allclose"):
        if call == "one_hot":
            return Verdict("dynamic-shape", _SIZED, "Pass `num_classes=`.")
        return READ
    if torch.Tag.dynamic_output_shape in op.tags or "unique" in name:
        if name == "repeat_interleave" and kwargs.get("output_size") is not None:
            return None
        return Verdict("dynamic-shape", _SIZED, _UNIQUE if "unique" in name else _SHAPE_FIXES.get(name, ""))
    return _judge_arguments(name, args, kwargs, is_host)


def judge_backward(node: str, name: str, verdict: Verdict | None) -> Verdict | None:
    """For an op that the autograd node runs, given its own verdict."""
    if node in _BACKWARD_NODES:
        return _BACKWARD_NODES[node]
    return None if name in INDEXING_OPS else verdict  # the same indices were judged on the way forward


def _judge_arguments(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_host: IsHost
) -> Verdict | None:
    """Ops that wait for the device only with some arguments."""
    name = name.removesuffix("_")
    if name in ("masked_fill", "index_fill") and isinstance(args[-1], Tensor) and not is_host(args[-1]):
        return Verdict("host-read", _READS, "Use torch.where(mask, value, x), or pass the value as a number.")
    if name == "normal" and len(args) > 1 and isinstance(args[1], Tensor):
        fix = "Use mean + std * torch.randn_like(std), or a distribution's `rsample`."
        return Verdict("hidden-sync", "checks `std` on the host, so it cannot be captured", fix)
    if name == "histc" and not any(args[2:4]):
        return Verdict(
            "hidden-sync", "finds its range on the host, so it cannot be captured", "Pass `min` and `max`."
        )
    if name == "linspace" and any(isinstance(end, Tensor) and not is_host(end) for end in args[:2]):
        return Verdict(
            "host-read", _READS, "Use start + (end - start) * torch.linspace(0, 1, n, device=...)."
        )
    if name == "isin" and all(isinstance(one, Tensor) for one in args[:2]):
        sorts = args[1].numel() >= int(10 * args[0].numel() ** 0.145)  # torch's own rule
        if sorts and not kwargs.get("assume_unique"):
            return Verdict("dynamic-shape", _SIZED, "Use (x[..., None] == values).any(-1).")
    return None


def _judge_indexing(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_host: IsHost
) -> Verdict | None:
    indices = [index for index in args[1] if index is not None]
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    writes = "put" in name
    if any(map(is_host, indices)):
        return _HOST_INDEX
    if writes and is_host(args[2]):
        accumulates = kwargs.get("accumulate", (*args, False)[3])
        if len(masks) == len(indices) == 1 and args[2].numel() == 1 and not accumulates:
            return None  # it becomes masked_fill_
        return Verdict("dynamic-shape", _SIZED) if masks else _HOST_VALUE
    if masks:
        fix = "Use x = torch.where(mask, new, x), with `new` at its full shape." if writes else ""
        return Verdict("dynamic-shape", f"with a boolean mask {_SIZED}", fix)
    return None


def _judge_copy(args: tuple[Any, ...], kwargs: dict[str, Any], is_host: IsHost, call: str) -> Verdict | None:
    target, source = args[:2]
    if not isinstance(source, Tensor) or is_host(target) == is_host(source):
        return None
    on_host = target if is_host(target) else source
    if kwargs.get("non_blocking", (*args, False)[2]) and on_host.is_pinned():
        return None
    if on_host is target:
        return DOWNLOAD
    return _HOST_VALUE if call == "__setitem__" and source.dim() == 0 else UPLOAD
