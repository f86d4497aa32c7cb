"""The torch calls that are never recorded, by what the follower does with them."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from .._torch import ASSERT, PASSED_THROUGH


class CallKind(Enum):
    QUERY = auto()  # needs only what a handle knows too
    AUTOGRAD_QUERY = auto()  # likewise, but for some handles
    GRAD = auto()  # gets or sets `.grad`, which no pending call touches
    READ = auto()
    BACKWARD = auto()
    HOOK = auto()
    HOST_EFFECT = auto()  # does more than a graph could repeat


def _methods(names: str) -> list[Any]:
    found = (getattr(owner, name, None) for name in names.split() for owner in (Tensor, torch))
    return [each for each in found if callable(each) and not isinstance(each, type)]


def _getters(names: str) -> list[Any]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


_BY_KIND = {
    CallKind.QUERY: (
        *_methods("size dim ndimension numel nelement __len__ __hash__ stride element_size get_device"),
        *_methods("is_floating_point is_complex is_contiguous is_signed is_conj is_neg is_same_size"),
        *_getters("shape dtype device ndim layout itemsize nbytes is_cuda is_cpu is_meta is_nested"),
        *_getters("is_sparse is_sparse_csr is_quantized is_mkldnn is_mps is_xpu is_xla"),
        torch.result_type,
        *PASSED_THROUGH,
    ),
    CallKind.AUTOGRAD_QUERY: _getters("requires_grad"),
    CallKind.GRAD: (Tensor.grad.__get__, Tensor.grad.__set__),  # type: ignore[union-attr]
    CallKind.READ: (
        *_methods("item tolist __bool__ __float__ __int__ __index__ __complex__ __format__ __repr__"),
        *_methods("__contains__ is_nonzero equal allclose"),
        ASSERT,
    ),
    CallKind.BACKWARD: (Tensor.backward, torch.autograd.backward, torch.autograd.grad),
    CallKind.HOOK: (Tensor.register_hook, Tensor.retain_grad),
    CallKind.HOST_EFFECT: (
        *_methods("requires_grad_ detach_ set_ resize_ resize_as_ share_memory_ record_stream pin_memory"),
        *_methods("numpy __array__ __dlpack__ __deepcopy__ __reduce_ex__ __setstate__ module_load"),
        *_methods("data_ptr untyped_storage storage apply_ map_ map2_ register_post_accumulate_grad_hook"),
        *_getters("grad_fn is_leaf _version _base retains_grad"),
        *(getattr(Tensor, name).__set__ for name in ("data", "requires_grad")),
    ),
}
KINDS: dict[Callable[..., Any], CallKind] = {func: kind for kind, funcs in _BY_KIND.items() for func in funcs}

NUMBER_READS = frozenset((Tensor.item, Tensor.__float__))
HOST_USES = frozenset(_methods("pin_memory numpy"))  # of a host tensor, they are nothing to a GPU's graphs
FLAG_SETTERS = frozenset((Tensor.requires_grad_, Tensor.requires_grad.__set__))  # type: ignore[attr-defined]
DATA = Tensor.data.__get__  # type: ignore[attr-defined]
# These touch no memory of their base. Run at once, they let a graph take another slice each time.
VIEWS = frozenset(
    (
        *_methods("view view_as t transpose permute unsqueeze squeeze expand expand_as narrow select detach"),
        *_methods("unbind split chunk unflatten as_strided"),
        *_getters("data T mT"),
    )
)
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
DETACHING = frozenset((DATA, *_methods("detach")))
# These write to none of their arguments, whatever those are.
READ_ONLY = frozenset(
    (
        *_BY_KIND[CallKind.READ],
        *_methods("tensor as_tensor asarray new_tensor to cuda cpu __getitem__ nonzero unique masked_select"),
        *_methods("rand randn randint randperm multinomial normal bernoulli"),
    )
)


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return (
        getattr(getattr(func, "__self__", None), "__name__", name) if name in ("__get__", "__set__") else name
    )


def is_slicing(func: Any, args: tuple[Any, ...]) -> bool:
    if func is not Tensor.__getitem__:
        return False
    for index in args[1] if type(args[1]) is tuple else (args[1],):
        parts = (index.start, index.stop, index.step) if type(index) is slice else (index,)
        if not all(part is None or part is ... or type(part) is int for part in parts):
            return False
    return True
