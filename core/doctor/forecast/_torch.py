"""The private torch names that only the probes use. Checked against torch 2.11 to 2.16."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...graphs._torch import private

# The updates of fused optimizers, which return nothing.
FUSED_UPDATES = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_")
# Where `backward` and `grad` enter the autograd engine.
RUN_BACKWARD = "_engine_run_backward"
private("torch.autograd", RUN_BACKWARD)
TO_COPY = "_to_copy"
PACK_SEQUENCE = "_pack_padded_sequence"
PAD_SEQUENCE = "_pad_packed_sequence"
CHECK_LINALG = "_linalg_check_errors"
INDEXING_OPS = frozenset(("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"))
# Their kernels wait for the device.
WAITING_OPS = (
    "_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_eigvals", "linalg_pinv",
    "linalg_lstsq", "linalg_matrix_exp", "_ctc_loss", "_cudnn_ctc_loss", "_use_cudnn_ctc_loss", "_coalesce",
    "_to_sparse", "_to_sparse_csr",
)  # fmt: skip


def running_node() -> tuple[str, int] | None:
    """The name and number of the autograd node that backward is in."""
    node = private("torch._C", "_current_autograd_node")()
    return None if node is None else (node.name(), node._sequence_nr())


def newest_node() -> int:
    return private("torch._C._autograd", "_get_sequence_nr")() - 1


def in_plain_ops(op: Any) -> Callable[..., Any] | None:
    """A higher-order op written in ordinary ones. The forms of all but these refuse a dispatch mode."""
    if op.name() not in ("flex_attention", "flex_attention_backward"):
        return None
    return op.py_kernels[private("torch._C", "DispatchKey").CompositeExplicitAutograd]


def has_storage(tensor: Tensor) -> bool:
    wrapped = private("torch._C._functorch", "is_functorch_wrapped_tensor")
    return not wrapped(tensor) and private("torch._C", "_has_storage")(tensor)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules
