"""The ops that touch nothing but their arguments, their results and memory of their own stream.

Checked against torch 2.11 to 2.13.
"""

from enum import Enum, auto
from functools import cache
from typing import Any

import torch

from .._torch import FOREACH_PREFIX, schema

aten = torch.ops.aten
CAST = aten._to_copy.default


class OpKind(Enum):
    NO_KERNEL = auto()
    ALLOCATES = auto()  # and launches nothing
    ANY_LANE = auto()
    OWN = auto()  # cgtop's kernels have a further lane, on which they need not queue behind backward
    MATRIX = auto()  # cuBLAS keeps a workspace of up to 32 MB for each stream that it is used on
    FIRST_LANE = auto()  # a capture's random state is set up on the stream of its first draw
    BARRIER = auto()  # it may keep state of its own, as cuDNN's RNN and cuFFT do
    FOREIGN = auto()  # it may do anything


_NO_KERNEL = "_unsafe_view unsafe_split unsafe_split_with_sizes"
_ALLOCATES = "empty empty_like empty_strided new_empty new_empty_strided"
_MATRIX = "mm addmm bmm baddbmm mv addmv dot _addmm_activation"
_KNOWN = """
    _to_copy copy clone fill zero zeros zeros_like ones ones_like full full_like new_zeros new_ones new_full
    scalar_tensor arange cat stack repeat flip roll tril triu constant_pad_nd masked_fill where cumsum
    slice_backward select_backward index index_select gather scatter scatter_add index_add
    embedding embedding_dense_backward convolution convolution_backward
    _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward mse_loss mse_loss_backward
    smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward binary_cross_entropy
    binary_cross_entropy_backward binary_cross_entropy_with_logits
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    native_batch_norm native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
    _fused_rms_norm _fused_rms_norm_backward
    gelu elu elu_backward leaky_relu leaky_relu_backward hardtanh hardtanh_backward hardswish
    hardswish_backward hardsigmoid hardsigmoid_backward softplus softplus_backward glu glu_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward upsample_nearest2d upsample_nearest2d_backward
    upsample_bilinear2d upsample_bilinear2d_backward
    native_dropout bernoulli normal uniform rand rand_like randn randn_like randint
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
"""


@cache
def kind_of(op: Any) -> OpKind:
    if op.namespace != "aten":
        return {"cgtop": OpKind.OWN, "profiler": OpKind.NO_KERNEL}.get(op.namespace, OpKind.FOREIGN)
    name = schema(op).name.partition("::")[2].removesuffix("_")
    if op.is_view or name in _NO_KERNEL.split():
        return OpKind.NO_KERNEL
    if name in _ALLOCATES.split():
        return OpKind.ALLOCATES
    if name in _MATRIX.split():
        return OpKind.MATRIX
    tagged = torch.Tag.pointwise in op.tags or torch.Tag.reduction in op.tags
    if not (tagged or name in _KNOWN.split() or name.startswith(FOREACH_PREFIX)):
        return OpKind.BARRIER
    return OpKind.FIRST_LANE if torch.Tag.nondeterministic_seeded in op.tags else OpKind.ANY_LANE


def halves(op: Any, args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Arguments for two calls, where the input's gradient and the weight's come from kernels of their own."""
    if op not in (aten.convolution_backward.default, aten.native_layer_norm_backward.default):
        return []
    *rest, (of_input, *of_weights) = args
    if not (of_input and any(of_weights)):
        return []
    return [(*rest, [True, False, False]), (*rest, [False, *of_weights])]
