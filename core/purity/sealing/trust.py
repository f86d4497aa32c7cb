"""Library code that is taken on trust, and why. Code that it calls back is watched again."""

import os
import sysconfig
from functools import cache
from typing import Literal, NamedTuple

import torch

from ..places import author_of_file
from ._torch import DISABLED_WRAPPER

# watched: always. follows: when watched code calls it. ignored: never. hidden: nor is anything that it calls.
# wrapper: never, but what it calls counts as called by its own caller.
Treatment = Literal["watched", "follows", "ignored", "hidden", "wrapper"]


class Trust(NamedTuple):
    where: str  # the start of a path under site-packages or the standard library
    reason: str
    functions: str = ""  # all of them, if empty
    guards: str = ""  # the settings that it reads, guarded on every object whose class is defined there
    allows: str = ""  # if given, the code is watched, but may use these names
    treatment: Treatment = "ignored"


_COLLECTIVES = (
    "all_reduce all_gather all_gather_into_tensor all_gather_single reduce_scatter_tensor "
    "reduce_scatter_single all_to_all_single broadcast "
    "get_rank get_world_size get_backend is_initialized _get_default_group WORLD"
)

TRUSTED = (
    Trust("torch/optim/lr_scheduler.py", "Notes that the optimizer has stepped.", "wrapper"),
    Trust("torch/optim/lr_scheduler.py", "No trust: a scheduler is ordinary Python.", treatment="watched"),
    Trust("torch/optim/swa_utils.py", "No trust: so is weight averaging.", treatment="watched"),
    Trust(
        "torch/optim/",
        "The caller guards a stock optimizer's groups and state. Any other's are guarded whole.",
        "step zero_grad wrapper _use_grad",
    ),
    Trust(
        "torch/amp/grad_scaler.py",
        "The caller guards a GradScaler, whose state is on the device.",
        "scale unscale_ step update",
        guards="_scale _growth_tracker _enabled _growth_factor _backoff_factor _growth_interval",
    ),
    Trust(
        "torch/amp/autocast_mode.py",
        "Sets thread-local flags, which are compared after the call.",
        "__init__ __enter__ __exit__",
        guards="device fast_dtype _enabled _cache_enabled",
    ),
    Trust(
        "torch/autograd/grad_mode.py",
        "Sets thread-local flags, which are compared after the call.",
        guards="mode",
    ),
    Trust("torch/autograd/__init__.py", "Hands its arguments to the engine.", "backward grad"),
    Trust("torch/autograd/function.py", "Hands its arguments to the Function, which is watched.", "apply"),
    Trust(
        "torch/autograd/profiler.py", "Labels for a profiler change no result.", "__init__ __enter__ __exit__"
    ),
    Trust(
        "torch/nn/modules/module.py",
        "Looks up the given name in tables that are always guarded.",
        "__getattr__ __setattr__ __delattr__",
    ),
    Trust(
        "torch/utils/checkpoint.py",
        "Puts back the generators' state that it takes, and keeps nothing after backward.",
    ),
    Trust("torch/utils/hooks.py", "Numbers its handles from a counter, which only has to give new numbers."),
    Trust("torch/utils/_pytree.py", "Takes apart containers, which are guarded whole."),
    Trust("torch/utils/_device.py", "The default device is guarded as a setting."),
    Trust("torch/overrides.py", "Passes a call on to a mode or subclass, which is watched."),
    Trust("torch/_ops.py", "Calls the dispatcher, where the caller judges the op."),
    Trust("torch/_library/", "Calls a custom op's Python, which is watched.", guards="_init_fn _backend_fns"),
    Trust("torch/_VF.py", "Forwards a name to torch's C functions."),
    Trust("torch/_compile.py", "Turns Dynamo off round a function.", treatment="wrapper"),
    Trust(
        "torch/_dynamo/eval_frame.py",
        "Turns Dynamo off round a function.",
        DISABLED_WRAPPER,
        treatment="wrapper",
    ),
    Trust("torch/_dynamo/decorators.py", "Makes that wrapper, once.", "disable"),
    Trust(
        "torch/cuda/__init__.py",
        "Facts about the hardware do not change.",
        "is_available is_initialized device_count current_device get_device_capability "
        "get_device_properties get_device_name is_bf16_supported _lazy_init",
    ),
    Trust(
        "torch/_dynamo/convert_frame.py",
        "Compiles. What it makes is watched when it runs.",
        treatment="hidden",
    ),
    Trust(
        "torch/_dynamo/eval_frame.py",
        "Chooses compiled code by Dynamo's guards, and all that those name is guarded.",
    ),
    Trust("torch/_functorch/_aot_autograd/", "Runs a compiled graph on the tensors that it is given."),
    Trust("torch/_functorch/aot_autograd.py", "Starts that graph."),
    Trust("torch/_inductor/compile_fx.py", "Compiles a backward graph.", treatment="hidden"),
    Trust("torch/_inductor/", "Launches compiled kernels on the tensors that it is given."),
    Trust(
        "triton/",
        "Launches a kernel chosen by its arguments, and refuses to if the kernel's globals changed.",
        guards="fn pre_run_hooks",
    ),
    Trust(
        "torch/nn/parallel/distributed.py",
        "DDP's counters and timers decide nothing once its buckets are built.",
        guards="require_backward_grad_sync require_forward_param_sync broadcast_buffers _comm_hooks",
    ),
    Trust(
        "torch/distributed/fsdp/_fully_shard/",
        "FSDP2's bookkeeping goes round the same cycle on each step.",
        guards="_state_ctx _fsdp_param_group _fsdp_param_groups is_last_backward reduce_grads "
        "all_reduce_grads reshard_after_backward unshard_in_backward gradient_divide_factor _training_state",
    ),
    Trust("torch/distributed/tensor/", "DTensor's caches hold what follows from shapes and placements."),
    Trust("torch/distributed/distributed_c10d.py", "Collectives on tensors are ops.", _COLLECTIVES),
    Trust("torch/", "Uses addresses only to tell objects apart.", allows="id hash data_ptr"),
    Trust(
        "transformers/utils/import_utils.py",
        "Asks what is installed, and whether a capture is on; its masks are equivalent either way.",
    ),
    Trust(
        "<frozen importlib._bootstrap>", "Finds a module that is already loaded.", "_handle_fromlist parent"
    ),
    Trust("kernels/", "Uses addresses only to tell layers apart.", allows="id"),
    Trust("<frozen abc>", "Caches the answers of isinstance."),
    Trust("typing.py", "Caches type expressions."),
    Trust("inspect.py", "A signature follows from a function, which is guarded.", "signature"),
    Trust("weakref.py", "The collector may call these at any time.", "remove"),
    Trust("_weakrefset.py", "The collector may call these at any time.", "_remove"),
    Trust("torch/utils/weak.py", "The collector may call these at any time.", "remove"),
)

# What a model is made of: watched even when trusted code calls it. The rest of torch is plumbing.
_TORCH_MODELS = ("torch/nn/", "torch/distributions/", "torch/ao/")
_PLUMBING = ("torch/", "numpy/", "sympy/", "cuda/", "typing_extensions.py", "<")
_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib")) + "/"
_TORCH = os.path.dirname(torch.__file__) + "/"


@cache
def _short(file: str) -> str:
    if file.startswith(_TORCH):
        return "torch/" + file.removeprefix(_TORCH)
    if file.startswith("<"):
        return file
    path = os.path.realpath(file).replace("/dist-packages/", "/site-packages/")
    return path.rpartition("/site-packages/")[2].removeprefix(_STANDARD_LIBRARY)


def is_torch(file: str) -> bool:
    return file.startswith(_TORCH)


def is_installed(file: str) -> bool:
    """Such functions may be replaced, which is guarded, but are not edited in place."""
    return author_of_file(file) == "library" and not file.startswith("<")


def _entries(file: str) -> list[Trust]:
    if author_of_file(file) != "library":
        return []
    return [entry for entry in TRUSTED if _short(file).startswith(entry.where)]


@cache
def treatment(file: str, function: str) -> Treatment:
    author = author_of_file(file)
    if author == "cgtop" and os.path.basename(os.path.dirname(file)) == "script":
        return "wrapper"  # it stands in for functions of torch's and of loggers
    if author != "library":
        return "watched" if author == "user" else "ignored"
    if "/torchinductor_" in file:
        return "ignored"
    for entry in _entries(file):
        if not entry.allows and (not entry.functions or function in entry.functions.split()):
            return entry.treatment
    short = _short(file)
    if short.startswith((*_TORCH_MODELS, "<eval_with_key>")):
        return "watched"
    installed = "-packages/" in os.path.realpath(file)
    return "watched" if installed and not short.startswith(_PLUMBING) else "follows"


@cache
def allowed_in(file: str) -> frozenset[str]:
    return frozenset(name for entry in _entries(file) for name in entry.allows.split())


@cache
def settings_in(file: str) -> frozenset[str]:
    return frozenset(name for entry in _entries(file) for name in entry.guards.split())
