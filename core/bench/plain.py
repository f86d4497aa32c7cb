"""A training step in plain PyTorch: fused optimizer, GradScaler, pinned batches. None of the engine's."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from ..config.schema import Config
from ..engine.options import AUTOCAST_DTYPES
from ..graphs.nesting import Node, unflatten


@dataclass(frozen=True)
class Sample:
    """The batches of one step."""

    tensors: list[Tensor]
    nesting: Node
    signature: int  # samples with the same number can share a graph


def tuned(optimizer: optim.Optimizer, capturable: bool) -> optim.Optimizer:
    """The optimizer with its fastest kernels."""
    groups = optimizer.param_groups
    if type(optimizer) not in (optim.SGD, optim.Adam, optim.AdamW):
        for group in groups:
            if capturable and "capturable" in group:
                group.update(capturable=True, foreach=True)
        return optimizer
    flags = {"fused": True, "foreach": None} | (
        {"capturable": capturable} if "capturable" in groups[0] else {}
    )
    stock: Callable[..., optim.Optimizer] = type(optimizer)
    fused = stock([group | flags for group in groups], **flags)
    for group in fused.param_groups:
        # If the first step overflows, fused SGD leaves the buffer it makes uninitialized.
        if group.get("momentum") and not group["dampening"]:
            for parameter in group["params"]:
                fused.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return fused


class PlainStep:
    """Launches each kernel from Python, and reads the loss back every step."""

    autocast_cache = True

    def __init__(
        self,
        config: Config,
        device: torch.device,
        forward: Callable[[Any], Tensor],
        optimizer: optim.Optimizer,
    ) -> None:
        self.device, self.forward, self.optimizer = device, forward, optimizer
        self.capture_seconds = 0.0
        self._dtype, self._clip = AUTOCAST_DTYPES[config.precision], config.clip_grad_norm
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.scaler = torch.amp.GradScaler(device.type, enabled=False)
        if scale := config.loss_scale:
            # GradScaler refuses a factor of exactly 1; these round to it in float32.
            growth, backoff = max(scale.growth, 1 + 1e-9), min(scale.backoff, 1 - 1e-9)
            self.scaler = torch.amp.GradScaler(
                device.type, scale.init, growth, backoff, scale.growth_interval
            )

    def __call__(self, sample: Sample) -> float:
        tensors = [tensor.to(self.device, non_blocking=True) for tensor in sample.tensors]
        return self.train(unflatten(sample.nesting, tensors)).item()

    def train(self, batches: list[Any]) -> Tensor:
        self.optimizer.zero_grad()
        losses = []
        for batch in batches:
            with torch.autocast(self.device.type, self._dtype, self._dtype is not None, self.autocast_cache):
                loss = self.forward(batch)
            loss = loss / len(batches) if len(batches) > 1 else loss
            self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        if self._clip is not None:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters, self._clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return sum(losses[1:], losses[0])


class ReduceOverheadStep(PlainStep):
    def __call__(self, sample: Sample) -> float:
        torch.compiler.cudagraph_mark_step_begin()
        return super().__call__(sample)


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    loss: Tensor


class HandWrittenGraph(PlainStep):
    """Whole-step capture as PyTorch's manual teaches it, with a graph for each shape of batch.

    The caller makes a side stream current, for construction, warmup and capture alike.
    """

    autocast_cache = False
    _WARMUP = 3

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.graphs: dict[int, _Captured] = {}
        self._warm: list[int] = []
        self._pool = torch.cuda.graph_pool_handle()
        groups = self.optimizer.param_groups
        # The scheduler keeps its quick float arithmetic, and the kernels read these copies.
        self._lrs = [torch.zeros((), device=self.device) for _ in groups]
        self._pushed = [-1.0] * len(groups)

    def __call__(self, sample: Sample) -> float:
        for index, group in enumerate(self.optimizer.param_groups):
            if group["lr"] != self._pushed[index]:
                self._pushed[index] = float(group["lr"])
                self._lrs[index].fill_(self._pushed[index])
        captured = self.graphs.get(sample.signature)
        if captured is None:
            if len(self._warm) < self._WARMUP or sample.signature not in self._warm:
                self._warm.append(sample.signature)
                return super().__call__(sample)
            captured = self.graphs[sample.signature] = self._capture(sample)
        for static, tensor in zip(captured.inputs, sample.tensors, strict=True):
            static.copy_(tensor, non_blocking=True)
        captured.graph.replay()
        return captured.loss.item()

    def train(self, batches: list[Any]) -> Tensor:
        groups = self.optimizer.param_groups
        floats = [group["lr"] for group in groups]
        for group, lr in zip(groups, self._lrs, strict=True):
            group["lr"] = lr
        loss = super().train(batches)
        for group, lr in zip(groups, floats, strict=True):
            group["lr"] = lr
        return loss

    def _capture(self, sample: Sample) -> _Captured:
        inputs = [tensor.to(self.device, copy=True) for tensor in sample.tensors]
        graph = torch.cuda.CUDAGraph()
        self.optimizer.zero_grad()
        start = time.perf_counter()
        with torch.cuda.graph(graph, pool=self._pool, stream=torch.cuda.current_stream()):
            loss = self.train(unflatten(sample.nesting, inputs))
        self.capture_seconds += time.perf_counter() - start
        return _Captured(graph, inputs, loss)
