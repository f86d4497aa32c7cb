"""Tell values that went bad in training from those that are not finite by design, as a mask's are."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..graphs._torch import local_part
from ..protocol.state import Totals
from ..stepping.peers import Peers
from .weights import some

Census = dict[str, tuple[int, int]]  # how many NaNs and infinities each tensor has, if it has any


class Soundness(NamedTuple):
    flaw: str = ""
    ruined: bool = False  # no training can go on from this state


def census(module: nn.Module, peers: Peers) -> Census:
    """Summed over `peers`, who call together. It waits for the device."""
    return _counted([*module.named_parameters(), *module.named_buffers()], peers)


def judge(module: nn.Module, optimizers: Iterable[Optimizer], by_design: Census, peers: Peers) -> Soundness:
    """`by_design` is the module's census from before training."""
    parameters = dict(module.named_parameters())
    nans, infinities = set[str](), set[str]()
    saved = {id(each) for each in module.state_dict(keep_vars=True).values()}
    buffers = [(name, each) for name, each in module.named_buffers() if id(each) in saved]
    for name, counts in _counted([*parameters.items(), *buffers], peers).items():
        for found, count, allowed in zip(
            (nans, infinities), counts, by_design.get(name, (0, 0)), strict=True
        ):
            if count > allowed:
                found.add(name)
    if ruined := [
        n for n, each in parameters.items() if n in nans or (n in infinities and each.requires_grad)
    ]:
        return Soundness(f"the weights are not finite ({some(ruined)})", ruined=True)
    if spoiled := sorted(nans | infinities):
        return Soundness(f"{some(spoiled)} {'are' if spoiled[1:] else 'is'} no longer finite")
    if spoiled := sorted(_counted(_optimizer_state(optimizers), peers)):
        return Soundness(f"the optimizer's state is not finite ({some(spoiled)})")
    return Soundness()


def last_step_lost(totals: Totals) -> bool:
    return totals.last_skip == totals.step or not math.isfinite(totals.latest.get("loss", 0))


def _optimizer_state(optimizers: Iterable[Optimizer]) -> Iterator[tuple[str, Tensor]]:
    for state in (state for optimizer in optimizers for state in optimizer.state.values()):
        if isinstance(state, Mapping):
            yield from ((str(key), each) for key, each in state.items() if isinstance(each, Tensor))


def _counted(tensors: Iterable[tuple[str, Tensor]], peers: Peers) -> Census:
    own = [(name, counts) for name, tensor in tensors if any(counts := _count(tensor))]
    total: Census = {}
    for name, (nans, infinities) in (each for theirs in peers.gather(own) for each in theirs):
        before = total.get(name, (0, 0))
        total[name] = before[0] + nans, before[1] + infinities
    return total


@torch.no_grad()
def _count(tensor: Tensor) -> tuple[int, int]:
    if (
        nn.parameter.is_lazy(tensor)
        or tensor.is_meta
        or not (tensor.is_floating_point() or tensor.is_complex())
    ):
        return 0, 0
    values = local_part(tensor)
    try:
        if values.layout != torch.strided:
            values = (values.coalesce() if values.is_sparse else values).values()
        if values.dtype.itemsize == 1:  # float8 has no `isfinite`
            values = values.half()
        return (0, 0) if values.isfinite().all() else (int(values.isnan().sum()), int(values.isinf().sum()))
    except NotImplementedError:  # a packed type, such as a quantized optimizer's state
        return 0, 0
