"""Tells the C functions that could touch a tensor, a stream or another thread behind a function mode's back."""

from functools import lru_cache
from typing import Any

from torch import Tensor

from .._torch import FUNCTIONS

_SEEN_MODULES = frozenset(
    f"torch._C._{name}" for name in ("nn", "fft", "linalg", "special", "nested", "sparse")
)
_HOST_ONLY_MODULES = frozenset(
    "builtins math cmath sys time datetime posix numpy itertools collections _operator _functools _collections "  # noqa: SIM905
    "_abc _weakref _contextvars _random _bisect _heapq _sre re _io _json _struct _string _warnings _codecs _imp gc "
    "_typing _stat unicodedata marshal _hashlib _sha2 _sha512".split()
)
_UNSEEN_METHODS = frozenset(("as_subclass", "_make_subclass", "_make_wrapper_subclass"))
_ASKING = ("is_", "_is_", "get_", "_get_", "_has_", "_len_", "_are_", "_cuda_get", "_cuda_is", "_log_api")
# Settings of the thread, which the follower reads at each call.
_FOLLOWED = ("autocast_", "set_autocast_", "clear_autocast_", "_set_grad_enabled", "_push_on_", "_pop_torch_")
_ALONE = frozenset(
    (
        "get_ident",
        "allocate_lock",
        "unwrap_if_dead",  # by a custom Function, which the follower sees next
        "_autocast_supported_devices",
        "_autograd",
        "set_eval_frame",  # by `torch.compiler.disable`; compiled calls are noticed in `wrappers`
        "_group_tensors_by_device_and_dtype",
    )
)


def is_unseen(function: Any) -> bool:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, Tensor):
        return name in _UNSEEN_METHODS
    module = getattr(function, "__module__", None)
    if not isinstance(module, str):
        kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
        module = next((each for each in reversed(kinds) if name in vars(each)), type).__module__
    return _is_unseen(module, name, getattr(FUNCTIONS, name, None) is function)


@lru_cache(maxsize=4096)
def _is_unseen(module: str, name: str, is_op: bool) -> bool:
    if name in _UNSEEN_METHODS:
        return True
    if is_op or module in _SEEN_MODULES or module.partition(".")[0] in _HOST_ONLY_MODULES or name in _ALONE:
        return False
    return not (module.partition(".")[0] == "torch" and name.startswith((*_ASKING, *_FOLLOWED)))
