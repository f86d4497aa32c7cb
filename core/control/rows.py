"""One row of metrics a step, from device scalars and host numbers, sent off a few rows at a time."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler

from ..graphs.copier import ScalarCopies
from ..protocol.driver import Publish
from ..protocol.events import STEP_COLUMNS, StepMode
from ..protocol.state import Totals
from ..stepping._torch import scale_of
from ..stepping.optimizers import GraphedOptimizer
from .reporter import EARLY_BLOCK, EARLY_STEPS, Reporter

# A copy to the host costs more than a small step's launch, so rows share one, within these limits.
BLOCK_ROWS = 64
BLOCK_SECONDS = 0.01
FEW_ROWS, LONGEST_SECONDS = 16, 0.1  # a smaller block may wait that long, once its mode has been timed

Value = Tensor | float  # a tensor is a float32 scalar that nothing will change


class Caller(Protocol):
    """How a call of a step, or a stretch of a script, has run."""

    @property
    def mode(self) -> StepMode: ...

    @property
    def followed(self) -> bool: ...

    @property
    def interrupted(self) -> bool: ...

    @property
    def input_size(self) -> int: ...

    @property
    def optimizers(self) -> Sequence[GraphedOptimizer]: ...


class Rows:
    """A driver that makes whole blocks of rows on the device gives those to `reporter` itself."""

    def __init__(self, publish: Publish, rank: int) -> None:
        self._publish, self.rank = publish, rank
        self._device = torch.device("cpu")
        self.reporter = Reporter(self._device, publish, rank=rank)
        self._copies: ScalarCopies | None = None
        self.row: dict[str, Value] = {}  # the open step's
        self.callers: list[Caller] = []  # called in it
        self.scaler: tuple[GradScaler, torch.device] | None = None  # the first that they use
        self.updated: set[int] = set()  # optimizers, by id
        self.updates = 0  # calls, in all steps, that made one
        self.gap = 0  # steps before the open one that will have no row
        self._block_gap, self._block_ended = 0, 0.0
        self._mode: StepMode | None = None
        self._followed = self._block_followed = False  # any of a step's calls was
        self._timed = self._block_timed = True
        self._input_size = self._block_input_size = 0
        self._block: list[dict[str, Value]] = []
        self._block_mode = StepMode.EAGER
        self._in_mode = 0  # steps in a row
        self._layout: object = None
        self._sent = time.perf_counter()

    def use(self, device: torch.device) -> None:
        """The first GPU that is named carries the rows from then on."""
        if device.type == "cuda" and self._device.type != "cuda":
            self.finish()
            self._device, self._copies = device, ScalarCopies(device)
            self.reporter = Reporter(device, self._publish, self.reporter.totals, self.rank)

    def called(self, step: Caller, updated: frozenset[int]) -> None:
        self._mode = step.mode if self._mode is None else min(self._mode, step.mode)
        self._followed |= step.followed
        self._timed &= not step.interrupted
        self._input_size += step.input_size
        self.updated |= updated
        self.updates += bool(updated)
        if step not in self.callers:
            self.callers.append(step)
        if step.optimizers and "lr" not in self.row:
            first = step.optimizers[0]
            groups = first.optimizer.param_groups  # Lightning's stand-in for no optimizer has none
            if isinstance(lr := groups[0].get("lr") if groups else None, Tensor):
                self.row["lr"] = self.scalar(lr)
            elif lr is not None:
                self.row["lr"] = lr * first.factor

    def note(self, metrics: Mapping[str, Tensor]) -> None:
        """A guest's own: the step's first scale counts, and any of its skips."""
        row = self.row
        for name, value in metrics.items():
            if name not in row:
                row[name] = value
            elif name == "skipped":
                row[name] = value.clamp(min=row[name])

    def owned(self, tensor: Tensor) -> Value:
        """As `scalar`, for a tensor that nothing will change."""
        fits = tensor.dtype == torch.float32 and tensor.device == self._device and not tensor.dim()
        return tensor if fits else self.scalar(tensor)

    def scalar(self, tensor: Tensor) -> Value:
        """A copy of a tensor of one element, fit for a row."""
        if tensor.is_cpu:
            return float(tensor.detach())
        if self._copies is None:
            self.use(tensor.device)
        if (
            self._copies
            and not tensor.dim()
            and tensor.dtype is torch.float32
            and tensor.device == self._device
        ):
            return self._copies(tensor)
        return tensor.detach().to(self._device, torch.float32, non_blocking=True, copy=True).reshape(())

    def close(self, ended: float | None = None) -> None:
        """The open step is over: now, or since the time `ended`."""
        ended = ended or time.time()
        row, mode = self.row, StepMode.EAGER if self._mode is None else self._mode
        if "loss_scale" in row and "skipped" not in row:
            self._infer_skip(row)
        followed, self._followed = self._followed and mode == StepMode.GRAPH, False
        layout = (mode, followed, tuple(row), tuple(map(type, row.values())))
        if layout != self._layout or self.gap or ended - self._block_ended > LONGEST_SECONDS:
            self._layout = layout
            if self._block:
                # A block is timed up to its sending, so this step's time falls to the block before it.
                self._timed &= mode == self._block_mode
                self._block_timed &= self._timed
                self._send()
        self._block.append(row)
        self._in_mode = self._in_mode + 1 if mode == self._block_mode else 1
        self._block_gap, self._block_ended, self.gap = self._block_gap + self.gap, ended, 0
        self._block_timed &= self._timed
        self._block_input_size, self._input_size = self._block_input_size + self._input_size, 0
        self.row, self.callers, self.updated, self._mode, self._timed = {}, [], set(), None, True
        self.scaler, self._block_mode, self._block_followed = None, mode, followed
        # Device time counts too, or commands would wait for a long queue of slow steps.
        count = len(self._block)
        queued = count * (self.reporter.step_seconds or LONGEST_SECONDS)
        waited = max(queued, time.perf_counter() - self._sent)
        patient = count < FEW_ROWS < self._in_mode
        most = EARLY_BLOCK if self.reporter.submitted < EARLY_STEPS else BLOCK_ROWS
        if count >= most or waited >= (LONGEST_SECONDS if patient else BLOCK_SECONDS):
            self._send()
        elif count == 2:
            self.reporter.poll()

    def interrupt(self) -> None:
        """The open step takes time that is not its own."""
        self._timed = False

    def finish(self) -> None:
        """Wait until every closed step has been published."""
        self._send()
        self.reporter.finish()

    @property
    def steps(self) -> int:
        """Those before the open one."""
        return self.reporter.submitted + self._block_gap + len(self._block) + self.gap

    @property
    def mode(self) -> StepMode:
        """Of the last closed step."""
        return self._block_mode if self._block else self.reporter.mode

    @property
    def totals(self) -> Totals:
        return self.reporter.totals

    def restart(self, totals: Totals) -> None:
        self.reporter = Reporter(self._device, self._publish, totals, self.rank)

    def _infer_skip(self, row: dict[str, Value]) -> None:
        """The update was made outside any graph, and a scaler backs off exactly when it skips one."""
        if self.scaler is not None:
            row["skipped"] = (scale_of(*self.scaler) < row["loss_scale"]).float()

    def _send(self) -> None:
        block, self._block, self._sent = self._block, [], time.perf_counter()
        if not block:
            return
        first = block[0]
        names = (*(n for n in STEP_COLUMNS if n in first), *(n for n in first if n not in STEP_COLUMNS))
        names = names or ("skipped",)  # a step with no metrics still counts
        timed, self._block_timed = self._block_timed, True
        size, self._block_input_size = self._block_input_size, 0
        gap, self._block_gap, ended = self._block_gap, 0, self._block_ended
        on_device = [name for name in names if isinstance(first.get(name), Tensor)]
        known = {name: [row.get(name, 0.0) for row in block] for name in names if name not in on_device}
        # Events go to the current GPU, which the script need not have set.
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            self.reporter.submit(
                self._stacked([row[name] for row in block for name in on_device]).view(
                    len(block), len(on_device)
                ),
                names,
                self._block_mode,
                known=known,
                followed=self._block_followed,
                timed=timed,
                input_size=size,
                gap=gap,
                ended=ended,
            )

    def _stacked(self, values: list[Any]) -> Tensor:
        device = self._device
        moved = [each if each.device == device else each.to(device, non_blocking=True) for each in values]
        return torch.stack(moved) if moved else torch.empty(0, device="cpu")
