"""The private torch names that following needs. Checked against torch 2.11 to 2.16."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import repeat
from operator import attrgetter, call, is_
from typing import Any

import torch
from torch import Tensor

from ..graphs._torch import private

_C: Any = torch._C

no_function_modes: Callable[[], AbstractContextManager[object]] = private("torch._C", "DisableTorchFunction")
no_subclasses: Callable[[], AbstractContextManager[object]] = private(
    "torch._C", "DisableTorchFunctionSubclass"
)
set_grad_enabled = private("torch._C", "_set_grad_enabled")
dispatch_modes = private("torch._C", "_len_torch_dispatch_stack")
saved_tensor_hooks = private("torch._C._autograd", "_top_saved_tensors_default_hooks")
in_functorch = private("torch._C", "_are_functorch_transforms_active")
# False in the forward of a custom Function, whose results C++ gives a history, and in inference mode.
outside_function = private("torch._C", "_is_fwd_grad_enabled")
is_tracing = private("torch._C", "_is_tracing")
# With `record_shapes` it keeps a weak reference to each input of an op, which then cannot be swapped.
is_profiling = private("torch._C._autograd", "_profiler_enabled")
keeps_graph = private("torch._C._autograd", "_get_current_graph_task_keep_graph")
backward_id = private("torch._C", "_current_graph_task_id")
will_run = private("torch._C", "_will_engine_execute_node")  # a node, in the backward that is running
modes_enabled = private("torch._C", "_is_torch_function_mode_enabled")
ASSERT = private("torch", "_assert")
DTYPE_SETTERS = ((_C, "_set_default_dtype"), (_C, "_set_default_tensor_type"))
MAKE_SUBCLASS = "_make_subclass"
MODULE_CALL = "_compiled_call_impl"  # a module calls this attribute, if it has one, in place of `plain_call`
FUNCTIONS = private("torch._C", "_VariableFunctions")
# Between autograd.Function and its C++ base, so that an `apply` which was bound earlier passes through it.
FUNCTION_BASE = private("torch.autograd.function", "_SingleLevelFunction")
_FORWARD_AD: Any = sys.modules["torch.autograd.forward_ad"]
_DEVICE: Any = __import__("torch.utils._device", fromlist=["CURRENT_DEVICE"])
_pop_mode, _push_mode = _C._pop_torch_function_stack, _C._push_on_torch_function_stack
_modes, _mode_at = _C._len_torch_function_stack, _C._get_function_stack_at
_run_backward = private("torch.autograd.graph", "_engine_run_backward")
use_count = _C.TensorBase._use_count  # 1 if only Python holds it
# Memory, shape and autograd history. Nothing but Python may hold either tensor.
swap_contents = private("torch._C", "_swap_tensor_impl")
_HOOKS, _LATER_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")
_GRAD_DTYPE = attrgetter("grad_dtype")

PASSED_THROUGH = (
    set_grad_enabled,
    private("torch._C._nn", "_parse_to"),
    *(
        form
        for name in ("_record_function_enter_new", "_record_function_exit")
        for packet in [getattr(torch.ops.profiler, name)]
        for form in (packet, *(getattr(packet, overload) for overload in packet.overloads()))
    ),
)


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Its hooks and its forward."""
    return module._call_impl


# Below 0 outside forward-mode differentiation.
forward_ad_level: Callable[[], int] = partial(getattr, _FORWARD_AD, "_current_level")


def default_device() -> torch.device | None:
    return _DEVICE.CURRENT_DEVICE


_KERNEL_SETTINGS: tuple[Callable[[], object], ...] = (
    torch.get_default_dtype,
    partial(_C._get_fp32_precision_getter, "cuda", "matmul"),
    partial(_C._get_fp32_precision_getter, "cuda", "conv"),
    _C._get_cudnn_enabled,
    _C._get_cudnn_deterministic,
    _C._get_cudnn_benchmark,
    _C._get_mkldnn_enabled,
    _C._get_deterministic_algorithms,
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    torch.is_anomaly_enabled,
)


def kernel_settings() -> tuple[object, ...]:
    """The process-wide settings that choose a kernel, a dtype or a check."""
    return tuple(map(call, _KERNEL_SETTINGS))


@contextmanager
def outside_functorch() -> Iterator[None]:
    with private("torch._functorch.pyfunctorch", "temporarily_clear_interpreter_stack")():
        yield


def without_memory(kind: type[Tensor], like: Any, device: torch.device) -> Tensor:
    return Tensor._make_wrapper_subclass(
        kind,
        like.shape,
        strides=like.stride,
        storage_offset=like.offset,
        dtype=like.dtype,
        device=device,
        requires_grad=like.requires_grad,
    )


def held_only_by_python(*tensors: Tensor) -> bool:
    """A leaf's node in autograd's graph holds it too, so such a leaf has no node."""
    return sum(map(use_count, tensors)) == len(tensors)


def uncounted_alias(tensor: Tensor, storages: dict[int, Any]) -> Tensor:
    """It does not count as a user of the memory. Keep `storages`, which holds that, for as long as it."""
    real = tensor.untyped_storage()
    if id(real) not in storages:
        made = _C._construct_storage_from_data_pointer(real.data_ptr(), real.device, real.nbytes())
        storages[id(real)] = made, real
    return tensor.new_empty(0).set_(
        storages[id(real)][0], tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or getattr(tensor, "_post_accumulate_grad_hooks", None))


def any_hooks(leaves: Sequence[Tensor]) -> bool:
    return any(map(_HOOKS, leaves)) or any(map(_LATER_HOOKS, leaves))


def grad_dtypes(leaves: Sequence[Tensor]) -> list[torch.dtype | None]:
    return list(map(_GRAD_DTYPE, leaves))


def run_backward(loss: Tensor, seed: Tensor) -> None:
    """What `loss.backward(seed)` comes to."""
    _run_backward((loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def name_backward(function: Any, name: str) -> None:
    function._backward_cls.__name__ = name


def number_of(node: Any) -> int:
    return node._sequence_nr()


def add_all(targets: list[Tensor], others: list[Tensor]) -> None:
    torch._foreach_add_(targets, others)


def copies_of(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Floating-point tensors, in one launch."""
    return torch._foreach_mul(list(tensors), 1)


def remove_mode(mode: object) -> int:
    """Take a function mode out from under any others. Gives its place, for `insert_mode`."""
    if (top := _pop_mode()) is mode:
        return 0
    place = remove_mode(mode) + 1
    _push_mode(top)
    return place


def insert_mode(mode: object, under: int) -> None:
    if under and _modes():
        top = _pop_mode()
        insert_mode(mode, under - 1)
        mode = top
    _push_mode(mode)


def modes_in_blocks() -> int:
    """How many function modes a `with` has pushed. That of `set_default_device` lies under them all."""
    if not (count := _modes()):
        return 0
    return count - (_mode_at(0) is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None))


def is_on_stack(mode: object) -> bool:
    """False inside its own `__torch_function__`."""
    return any(map(is_, map(_mode_at, range(_modes())), repeat(mode)))


def op_namespace(func: object) -> str | None:
    """Of a function from `torch.ops`."""
    package, _, namespace = (getattr(func, "__module__", None) or "").rpartition(".")
    return namespace if package == "torch._ops" else None


def _present(*places: tuple[str, str]) -> list[tuple[Any, str]]:
    """TorchScript is deprecated, so any of its names may go."""
    return [(sys.modules[module], name) for module, name in places if hasattr(sys.modules.get(module), name)]


UNSCRIPTED_ATTRIBUTES = _present(("torch.jit._recursive", "ignored_attributes"))
TRACERS = [(getattr(*each), "forward") for each in _present(("torch.jit", "ONNXTracedModule"))]
TRACERS += _present(("torch.jit._trace", "_trace_impl"), ("torch.jit", "trace_module"))


def compile_entry() -> tuple[Any, str] | None:
    """The function through which every compiled call turns Dynamo on, and off again."""
    module = sys.modules.get("torch._dynamo.eval_frame")
    if module is None:
        return None
    private(module.__name__, "_maybe_set_eval_frame")
    return module, "_maybe_set_eval_frame"


FUNCTION_PRELUDE = "unwrap_if_dead"  # the C function that a custom Function's `apply` calls first
DDP_FUNCTIONS = frozenset(
    ("set_runtime_stats_and_log", "prepare_for_forward", "_rebuild_buckets", "prepare_for_backward")
)
CUDNN_RNN = "_cudnn_rnn"

# C functions, by whether a function mode sees them or needs to.
SEEN_MODULES = frozenset(
    f"torch._C._{name}" for name in ("nn", "fft", "linalg", "special", "nested", "sparse")
)
UNSEEN_METHODS = frozenset(("as_subclass", "set_", "_make_subclass", "_make_wrapper_subclass"))
ASKING_PREFIXES = (
    "is_",
    "_is_",
    "get_",
    "_get_",
    "_has_",
    "_len_",
    "_are_",
    "_cuda_get",
    "_cuda_is",
    "_log_api",
)
# Settings of the thread, which the follower reads at each call.
FOLLOWED_PREFIXES = (
    "autocast_",
    "set_autocast_",
    "clear_autocast_",
    "_set_grad_enabled",
    "_push_on_",
    "_pop_torch_",
)
HARMLESS_FUNCTIONS = frozenset(
    (
        "get_ident",
        "numel",  # of a Size
        "allocate_lock",
        "unwrap_if_dead",  # by a custom Function, which the follower sees next
        "_autocast_supported_devices",
        "_autograd",
        "set_eval_frame",  # by `torch.compiler.disable`; compiled calls are noticed in `wrappers`
        "set_skip_guard_eval_unsafe",
        "set_eval_frame_isolate_recompiles_id",
        "_group_tensors_by_device_and_dtype",
    )
)
