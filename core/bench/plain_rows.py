"""The rows of plain PyTorch. They share the building of model, optimizer and data with the engine."""

import time
from collections.abc import Hashable, Iterator
from itertools import count, cycle, islice
from typing import Any

import torch
from torch import Tensor

from ..config.schema import Config
from ..control.profile import KernelProfile
from ..data.feeder import with_tensors
from ..data.randomness import device_state
from ..graphs._torch import mark_stepped
from ..launch import transforms
from ..launch.building import build_model, build_objective, build_optimizer, build_source
from ..launch.from_config import is_lightning
from .plain import HandWrittenGraph, PlainStep, ReduceOverheadStep, Sample, tuned
from .results import CHECKED_STEPS, CannotRun, Prepared, RowTotals
from .rows import ROWS

_STEPS = {"graph": HandWrittenGraph, "reduce-overhead": ReduceOverheadStep}
_MOST_SAMPLES = 64
_MOST_SAMPLE_BYTES = 256 << 20
_WARM_CALLS = 4  # for each shape: enough to compile, warm up and record it
_PROFILED_STEPS = 8


class PlainRows:
    """Timed steps cycle through batches that are collated and pinned already, so no loader slows them."""

    def __init__(self, name: str, config: Config, device: torch.device) -> None:
        self._name, self._config, self._device = name, config, device
        if name == "graph":
            torch.cuda.set_stream(torch.cuda.Stream(device))
        model = build_model(config)
        if is_lightning(model):
            raise CannotRun("a LightningModule has no plain loop. Compare --rows cgtop-eager,cgtop.")
        objective = build_objective(config, model, device)
        if config.float8:
            transforms.use_float8(objective, device, config.place("float8"), lambda event: None)
        if ROWS[name].compiled:
            objective.compile(dynamic=False, mode="reduce-overhead" if name == "reduce-overhead" else None)
        self._source = build_source(config.data, config.seed)
        optimizer, self._scheduler = build_optimizer(config, objective)
        # The scheduler keeps the first optimizer, so both share one list of groups.
        fast = tuned(optimizer, capturable=name == "graph")
        optimizer.param_groups = fast.param_groups
        mark_stepped(optimizer)
        self._step = _STEPS.get(name, PlainStep)(config, device, lambda batch: objective(batch)["loss"], fast)
        self._samples: list[Sample] = []
        self._compile_seconds = 0.0

    def prepare(self) -> Prepared:
        fresh, losses, durations, draws_random = self._fresh_samples(), [], [], False
        for sample in islice(fresh, CHECKED_STEPS):
            self._samples.append(sample)
            state, scale = device_state(self._device), self._step.scaler.get_scale()
            start = time.perf_counter()
            losses.append(self._step(sample))
            durations.append(time.perf_counter() - start)
            draws_random |= not torch.equal(state, device_state(self._device))
            # As in the engine, a skip does not advance the schedule. Timed steps save this second sync.
            if self._scheduler is not None and self._step.scaler.get_scale() >= scale:
                self._scheduler.step()
        if len(losses) < CHECKED_STEPS:
            raise CannotRun(f"the data ran out after {len(losses)} steps")
        step_bytes = max(1, sum(tensor.nbytes for tensor in self._samples[0].tensors))
        self._samples += islice(
            fresh, max(0, min(_MOST_SAMPLES, _MOST_SAMPLE_BYTES // step_bytes) - len(losses))
        )
        self._source.close()
        seen = [sample.signature for sample in self._samples[:CHECKED_STEPS]]
        for signature, sample in {sample.signature: sample for sample in self._samples}.items():
            for _ in range(_WARM_CALLS - seen.count(signature)):
                start = time.perf_counter()
                self._step(sample)
                durations.append(time.perf_counter() - start)
        self._compile_seconds = sum(durations) - len(durations) * min(durations)
        self._next_samples = cycle(self._samples)
        return Prepared(tuple(losses), draws_random)

    def time(self, row: str, settle: float, seconds: float) -> float:
        done, spent = 1, self._run(row, 1)
        while spent < settle:
            steps = max(1, min(4 * done, round((settle - spent) * done / spent)))
            done, spent = done + steps, spent + steps * self._run(row, steps)
        return self._run(row, max(2, round(seconds * done / spent)))

    def totals(self) -> RowTotals:
        return RowTotals(
            capture_seconds=self._step.capture_seconds or None,
            compile_seconds=self._compile_seconds if ROWS[self._name].compiled else None,
        )

    def kernels(self, rows: list[str]) -> dict[str, float]:
        counts = {}
        for row in rows:
            profile = KernelProfile(self._device, 0)
            self._run(row, _PROFILED_STEPS)
            counts[row] = profile.finish(_PROFILED_STEPS, None).kernels_per_step
        return counts

    def _run(self, row: str, steps: int) -> float:
        """Seconds a step."""
        step, scheduler, samples = self._step, self._scheduler, list(islice(self._next_samples, steps))
        if row == "bare":
            assert isinstance(step, HandWrittenGraph)
            replays = [step.graphs[sample.signature].graph.replay for sample in samples]
            start = self._now()
            for replay in replays:
                replay()
        else:
            start = self._now()
            for sample in samples:
                step(sample)
                if scheduler is not None:
                    scheduler.step()
        return (self._now() - start) / steps

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def _fresh_samples(self) -> Iterator[Sample]:
        signatures: dict[Hashable, int] = {}
        for batches in self._steps_of_data():
            tensors, nesting = with_tensors(batches)
            key = (nesting, *((tensor.shape, tensor.dtype) for tensor in tensors))
            yield Sample(
                list(map(self._staged, tensors)), nesting, signatures.setdefault(key, len(signatures))
            )

    def _steps_of_data(self) -> Iterator[list[Any]]:
        for epoch in count() if self._source.repeats else [0]:
            self._source.open(epoch)
            empty = True
            while batches := list(islice(self._source, self._config.accumulate)):
                empty = False
                yield batches
            if empty:
                return

    def _staged(self, tensor: Tensor) -> Tensor:
        """A copy, since a loader may reuse its memory."""
        images = self._config.channels_last and tensor.dim() == 4
        tensor = tensor.detach().clone(
            memory_format=torch.channels_last if images else torch.contiguous_format
        )
        return tensor.pin_memory() if self._device.type == "cuda" and tensor.is_cpu else tensor
