"""The private torch names that the rules need. Checked against torch 2.11 to 2.16."""

from ..graphs._torch import private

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
