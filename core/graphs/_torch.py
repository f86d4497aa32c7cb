"""The private torch names that cgtop uses. Checked against torch 2.11 to 2.16."""

import ctypes
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from .features import TorchLimit

_Function = TypeVar("_Function", bound=Callable[..., Any])

NEWEST_READ = (2, 16)
_CHEAPER_WITHOUT_GRADIENTS = frozenset(
    ("embedding_bag", "linalg_svdvals", "linalg_eigvalsh", "linalg_cond", "linalg_matrix_norm")
)


class MissingInternal(TorchLimit):
    @classmethod
    def named(cls, name: str) -> "MissingInternal":
        return cls(f"cgtop needs {name}, which torch {torch.__version__} does not have.")


@cache
def private(module: str, name: str) -> Any:
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise MissingInternal.named(f"{module}.{name}") from error


TorchDispatchMode: Any = private("torch.utils._python_dispatch", "TorchDispatchMode")
tree_leaves = private("torch.utils._pytree", "tree_leaves")
tree_map_only = private("torch.utils._pytree", "tree_map_only")


def without_dispatch_modes() -> AbstractContextManager[object]:
    return private("torch.utils._python_dispatch", "_disable_current_modes")()


def never_compile(function: _Function, callees: str = "SKIP") -> _Function:
    """Nor what it calls. Dynamo takes every frame that starts inside a compiled call, a hook's too."""
    frames = partial(private, "torch._C._dynamo.eval_frame")
    action = frames("_FrameAction")
    strategy = frames("_FrameExecStrategy")(action.SKIP, getattr(action, callees))
    frames("set_code_exec_strategy")(function.__code__, strategy)
    return function


# None unless Dynamo would compile the next Python frame. It is C's, so it makes none itself.
dynamo_callback: Callable[[], object] = private("torch._C._dynamo.eval_frame", "get_eval_frame_callback")


def unseen_by_dynamo(wrapper: _Function) -> _Function:
    """What it wraps is compiled, or not, as if it were called directly."""
    return never_compile(wrapper, "DEFAULT")


def in_dispatch_mode() -> bool:
    return private("torch._C", "_len_torch_dispatch_stack")() > 0


def dispatch_mode() -> object:
    """The one that would get an op now."""
    return private("torch.utils._python_dispatch", "_get_current_dispatch_mode")()


def rounds_otherwise(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of a torch function takes another path under any dispatch mode."""
    given = (*args, *kwargs.values())
    tensors = [each for each in given if isinstance(each, Tensor) and not each.is_nested]
    if name in ("matmul", "__matmul__", "scaled_dot_product_attention"):
        batches = {each.shape[0]: each for each in tensors[:3] if each.dim() == 3}
        return len(batches) == 2 and 1 in batches and not batches[1].requires_grad
    if name == "cross_entropy":
        return kwargs.get("weight") is not None and bool(kwargs.get("label_smoothing"))
    orders = [each for each in (*args[1:2], kwargs.get("ord"), kwargs.get("p")) if type(each) in (str, int)]
    spectral = (
        name == "linalg_norm" and any(each.dim() > 1 for each in tensors) and (2 in orders or -2 in orders)
    )
    spectral = spectral or (name == "svd" and kwargs.get("compute_uv") is False)
    if spectral or (name.endswith("norm") and "nuc" in orders) or name in _CHEAPER_WITHOUT_GRADIENTS:
        return not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
    return False


def in_fake_mode() -> bool:
    """Whether torch is tracing with tensors that have no data."""
    key = private("torch._C", "_TorchDispatchModeKey").FAKE
    return private("torch._C", "_get_dispatch_mode")(key) is not None


def current_stream_of(device: torch.device) -> Callable[[], int]:
    """Gives its handle, which is quicker to get than the stream."""
    if device.type != "cuda":
        return int
    return partial(private("torch._C", "_cuda_getCurrentRawStream"), device.index)


def current_device() -> int:
    """Once CUDA is in use."""
    return torch._C._cuda_getDevice()


def identity(handle: torch.UntypedStorage | torch.Generator) -> int:
    """The C++ object's address: Python wrappers of one storage or generator come and go."""
    return handle._cdata  # type: ignore[union-attr]


# How many tensors and wrappers hold the storage with this `identity`.
storage_users = private("torch._C", "_storage_Use_Count")


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


class FusedSgdOnShards(torch.overrides.TorchFunctionMode):
    """DTensor has no rule for the fused SGD kernel, which is elementwise and needs none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is private("torch", "_fused_sgd_"):
            args, kwargs = tree_map_only(Tensor, local_part, (args, kwargs))
        return func(*args, **(kwargs or {}))


version: Callable[[Tensor], int] = attrgetter("_version")


def sparse_values(tensor: Tensor) -> Tensor:
    """Without coalescing, so that writing to them writes to the tensor."""
    return tensor._values()


def is_zero_tensor(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def schema(op: Any) -> Any:
    return op._schema


def is_functional_all_reduce(op: Any) -> bool:
    return op.namespace == "_c10d_functional" and schema(op).name.endswith("::all_reduce")


def is_higher_order(op: Any) -> bool:
    """Whether it takes functions as arguments, as flex_attention and torch.cond do."""
    return isinstance(op, private("torch._ops", "HigherOrderOperator"))


def finished_work(result: object) -> object:
    """What a collective returns, already complete."""
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return private("torch._C._distributed_c10d", "_create_work_from_future")(future).boxed()


def wait_for_work(boxed: object) -> None:
    work = private("torch._C._distributed_c10d", "Work").unbox(boxed)
    if work is not None:
        work.wait()


def _release() -> tuple[int, ...]:
    """Nightlies and vendors' builds count as the release that they lead up to."""
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def new_graph(generators: Sequence[torch.Generator]) -> torch.cuda.CUDAGraph:
    """One that may draw from `generators` as well as from the default one."""
    kind: Any = torch.cuda.CUDAGraph
    if room := inspect.signature(kind.__new__).parameters.get("num_rng_states"):  # from 2.16
        return kind(keep_graph=True, num_rng_states=room.default + len(generators))
    graph = kind(keep_graph=True)
    for generator in generators if _release() < (2, 14) else ():  # later ones do it at the first draw
        graph.register_generator_state(generator)
    return graph


def abandon_capture(graph: torch.cuda.CUDAGraph, device: int, pool: object) -> None:
    """Clean up after a capture that broke.

    The graph must never be destroyed: 2.11's pinned allocator keeps a pointer to it, and from 2.14 that would
    release the pool again, and free a cuBLAS workspace that other graphs use.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))
    with suppress(RuntimeError):  # from 2.13 it has been ended
        private("torch._C", "_cuda_endAllocateToPool")(device, pool)
    if _release() <= NEWEST_READ:  # a leak is safer than a second release
        private("torch._C", "_cuda_releasePool")(device, pool)


def check_and_unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    private("torch", "_amp_foreach_non_finite_check_and_unscale_")(list(grads), found_inf, inverse)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    private("torch", "_foreach_copy_")(list(targets), list(sources), non_blocking=True)


def compilations() -> int:
    """How many graphs torch.compile has built in this process."""
    return private("torch._dynamo.utils", "counters")["stats"].get("unique_graphs", 0)


# An optimizer attribute that makes GradScaler pass `found_inf` on instead of reading it.
FOREACH_PREFIX = "_foreach_"
TAKES_FOUND_INF = "_step_supports_amp_scaling"


def known_to_schedulers(step: Any) -> Any:
    """Or a scheduler would warn about this stand-in for `optimizer.step`, and a new one fail to wrap it."""
    step._wrapped_by_lr_sched = True
    return step


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Silence two warnings: a scheduler stepping first, and `capturable` outside a capture."""
    vars(optimizer).update(_opt_called=True, _warned_capturable_if_run_uncaptured=True)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def stop_ddp_timing(module: torch.nn.parallel.DistributedDataParallel) -> None:
    """DDP waits on CUDA events every hundredth forward, which would break a capture."""
    module._set_ddp_runtime_logging_sample_rate(2**31 - 1)


def abandon_ddp_step(module: torch.nn.parallel.DistributedDataParallel) -> None:
    """Make DDP forget a forward whose backward never finished."""
    module.reducer._reset_state()
