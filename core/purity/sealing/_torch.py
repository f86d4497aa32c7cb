"""The private torch names that sealing uses, and one of numpy's. Checked against torch 2.11 to 2.16."""

import re
import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
from torch.nn.modules import module as _module
from torch.optim import optimizer as _optimizer
from torch.utils import _pytree
from torch.utils._device import DeviceContext

_C: Any = torch._C

TensorBase: Any = _C.TensorBase
without_function_modes = _C.DisableTorchFunction

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_FIELDS = (*MODULE_TABLES, *MODULE_HOOKS, "_compiled_call_impl", "_call_impl", "forward", "training")
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
TENSOR_HOOKS = {
    "'s hooks": attrgetter("_backward_hooks"),
    "'s accumulation hooks": attrgetter("_post_accumulate_grad_hooks"),
}
GLOBAL_HOOKS = (
    *((vars(_module), f"_global{name}") for name in MODULE_HOOKS),
    (vars(_optimizer), "_global_optimizer_pre_hooks"),
    (vars(_optimizer), "_global_optimizer_post_hooks"),
)
ADDRESSES = frozenset({"_version", "_cdata"})
SCHEDULER_STATE = ("last_epoch", "_step_count", "_last_lr")
STEPPED_FLAG = "_opt_called"  # a scheduler sets it on its optimizer
DISABLED_WRAPPER = "_fn"  # what `torch.compiler.disable` puts round a function

# What is written in C.
FUNCTIONS = _C._VariableFunctions
FUNCTIONS_CLASS = "_VariableFunctionsClass"
FUNCTION_BASE_CLASS = "_FunctionBase"
NUMPY_DISPATCHER = "_ArrayFunctionDispatcher"
REGISTER_HOOKS = "_register_hook_dict"
WRAPPER_MAKERS = ("_dtensor__new__", "_make_wrapper_subclass")
OP_MODULES = {f"torch._C._{name}" for name in ("nn", "linalg", "fft", "special", "sparse", "nested")}
HARMLESS_FUNCTIONS = re.compile(
    r"_?(is|has|get|len|are|check)_.*|_(set_grad_enabled|set_fwd_grad_enabled|log_api_usage_once|infer_size)"
    r"|_(add_docstr|parse_to|disabled_torch_function_impl|remove_batch_dim|add_batch_dim|unwrap_for_grad)"
    r"|_set_sdp_.*|_set_(cudnn_(enabled|benchmark|deterministic)|deterministic_algorithms)"
    r"|_set_(cublas_allow_tf32|cudnn_allow_tf32|float32_matmul_precision|fp32_precision_setter)"
    r"|set_autocast_.*|clear_autocast_cache|_(push|pop)_saved_tensors_default_hooks|unwrap_if_dead"
    r"|_(vmap|grad|jvp)_(in|de)crement_nesting|_wrap_for_grad|_cuda_isInBadFork|_autocast_supported_devices"
    r"|peek_interpreter_stack|maybe_current_level|_group_tensors_by_device_and_dtype"
)
READS = frozenset(
    {
        *("numpy", "tolist", "data_ptr", "const_data_ptr", "untyped_storage", "apply_", "map_", "map2_"),
        *("from_file", "frombuffer", "_use_count", "_get_sequence_nr", "_get_current_stream"),
        *("get_num_threads", "get_num_interop_threads"),
        "tensor_split",  # it reads a tensor of indices with no op to show for it
    }
)


def function_modes() -> list[object]:
    """The default device is one of them."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return [
        mode.device if isinstance(mode, DeviceContext) else mode
        for mode in modes
        if not type(mode).__module__.startswith("cgtop.")
    ]


SETTINGS: dict[str, Callable[[], object]] = {
    "default dtype": torch.get_default_dtype,
    "default tensor type": _C._get_default_device,
    "default device or function mode": function_modes,
    "saved tensors hooks": partial(_C._autograd._top_saved_tensors_default_hooks, True),
    "anomaly mode": torch.is_anomaly_enabled,
    "deterministic algorithms": _C._get_deterministic_algorithms,
    "deterministic warn_only": _C._get_deterministic_algorithms_warn_only,
    "fill_uninitialized_memory": _C._get_deterministic_fill_uninitialized_memory,
    # The older allow_tf32 getters raise once these have been set, and their setters set these too.
    "matmul precision (tf32)": partial(_C._get_fp32_precision_getter, "cuda", "matmul"),
    "convolution precision (tf32)": partial(_C._get_fp32_precision_getter, "cuda", "conv"),
    "RNN precision (tf32)": partial(_C._get_fp32_precision_getter, "cuda", "rnn"),
    "fp16 reduction": _C._get_cublas_allow_fp16_reduced_precision_reduction,
    "bf16 reduction": _C._get_cublas_allow_bf16_reduced_precision_reduction,
    "fp16 accumulation": _C._get_cublas_allow_fp16_accumulation,
    "cudnn.enabled": _C._get_cudnn_enabled,
    "cudnn.benchmark": _C._get_cudnn_benchmark,
    "cudnn.deterministic": _C._get_cudnn_deterministic,
    "mkldnn.enabled": _C._get_mkldnn_enabled,
    "flash attention": _C._get_flash_sdp_enabled,
    "efficient attention": _C._get_mem_efficient_sdp_enabled,
    "math attention": _C._get_math_sdp_enabled,
    "cudnn attention": _C._get_cudnn_sdp_enabled,
    "math attention's reduction": _C._get_math_sdp_allow_fp16_bf16_reduction,
}


def is_pytree(kind: type) -> bool:
    """Whether torch's own code may take it apart, by attributes that no line names."""
    return kind in _pytree.SUPPORTED_NODES


def original_of(code: CodeType) -> CodeType | None:
    """The code that Dynamo rewrote into this, if it did."""
    return getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", {}).get(code)


def is_dynamo_guard(frame: FrameType) -> bool:
    return frame.f_code.co_qualname.startswith("___make_guard_fn.")


def dynamo_guards(original: CodeType) -> str:
    """Python expressions for all that makes Dynamo choose or recompile this code."""
    entries = _C._dynamo.eval_frame._debug_get_cache_entry_list(original)
    return "\n".join(str(entry.guard_manager) for entry in entries)


def compiler_stance() -> str:
    return sys.modules["torch._dynamo.eval_frame"]._stance.stance
