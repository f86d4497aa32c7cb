"""The whole step, as the engine runs or captures it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..checkpoints.weights import some
from ..data.blocks import Layout
from ..graphs._torch import dispatch_mode, local_part, version
from ..graphs.backend import capturing
from ..graphs.nesting import flatten
from ..graphs.opaque import own_ops
from ..graphs.undo import storage_id
from ..protocol.events import STEP_COLUMNS
from ..purity._torch import without_function_modes
from ..purity.sealing.readers import leaves_behind
from ..stepping.failure import TrainingError
from ..stepping.following import active, unfollowed
from ..stepping.memory import backward_on_this_thread
from ..stepping.op_log import OpLog
from .lr_table import LrTable
from .optimizing import EngineOptimizer
from .options import Options
from .parts import Parts
from .scaler import Scaler


class Update:
    """Forward, backward, unscale, overflow check, clipping, update, and the next scale and lr."""

    def __init__(self, parts: Parts, options: Options, scaler: Scaler, lr_table: LrTable) -> None:
        self._parts, self._options, self._scaler, self._lr_table = parts, options, scaler, lr_table
        self.optimizer = EngineOptimizer(parts.optimizer, parts.device, options, scaler, lr_table)
        zero_grad = getattr(parts.optimizer.zero_grad, "__func__", None)
        self.has_own_zero_grad = zero_grad is not torch.optim.Optimizer.zero_grad
        known = [*parts.objective.parameters(), *self.optimizer.updated]
        self._scalars = {each for each in known if not nn.parameter.is_lazy(each) and each.numel() == 1}
        self._is_first, self._size = True, len(self.optimizer.updated)
        self._needs_closure = isinstance(parts.optimizer, torch.optim.LBFGS)
        if self._needs_closure and (scaler.enabled or options.clip_grad_norm or parts.distributed):
            raise TrainingError("LBFGS works with neither loss scaling, nor clipping, nor several ranks.")
        self.edited_its_batch = False  # the last packed one that its Python was run on
        self.rearranged_its_batch = False  # by changing one of its containers
        self.gradients = self.optimizer.gradients
        self.gradients.wanted = not self.has_own_zero_grad
        self._drop_gradients()

    def __call__(self, row: Tensor | list[Tensor], layout: Layout) -> tuple[Tensor, tuple[str, ...]]:
        """The step's metrics, on the device, and their names. `row` is packed, or the batch's own tensors."""
        device = self._parts.device
        self.gradients.forget()
        if (size := len(self.optimizer.updated)) != self._size:
            self._size = size
            self._drop_gradients()  # a new parameter's has been adding up
        with unfollowed(ops=0):
            with own_ops():
                if isinstance(row, Tensor) and row.is_cuda and not (layout.on_device or capturing(device)):
                    row = row.clone()  # the stage is reused, and the model may keep its batch
                if self.optimizer.copies is not None:
                    self.optimizer.copies.begin_step()
            leaves = layout.leaves(row) if isinstance(row, Tensor) else row
            batches = layout.batches(leaves, device)
            given = flatten(batches)
        try:
            scalars = self._search(batches) if self._needs_closure else self._descend(batches)
        finally:  # the step that follows a failed capture must not add to its gradients
            self._drop_gradients()  # so none outlives a graph, and graphs can share their memory

        loss = scalars.pop("loss")
        with unfollowed(ops=1):
            out = torch.empty(len(STEP_COLUMNS) + len(scalars), dtype=torch.float32, device=device)
            self._scaler.finish(loss, self._lr_table, out)
            if scalars:
                torch.stack(list(scalars.values()), out=out[len(STEP_COLUMNS) :])
            self.edited_its_batch = leaves is not row and any(map(version, leaves))
            tensors, node = flatten(batches)
            same = (layout.foreign or node == given[1]) and list(map(id, tensors)) == list(map(id, given[0]))
            self.rearranged_its_batch = not same
        return out, (*STEP_COLUMNS, *scalars)

    def _descend(self, batches: tuple[Any, ...]) -> dict[str, Tensor]:
        scalars = self._backward(batches)
        if isinstance(self._parts.trained, DistributedDataParallel):
            self._require_all_used()
        return self.optimizer.descend(scalars, self._agreed if self._parts.distributed else None)

    def _search(self, batches: tuple[Any, ...]) -> dict[str, Tensor]:
        results = []

        def closure() -> Any:
            self._drop_gradients()
            results.append(self._backward(batches))
            return results[-1]["loss"]

        self._parts.optimizer.step(closure)
        return results[0]

    def _backward(self, batches: tuple[Any, ...]) -> dict[str, Tensor]:
        """The means over the micro-batches."""
        trained, device, results = self._parts.trained, self._parts.device, []
        # As backward's first gradient, the scale costs no kernel.
        weight = self._scaler.scale if len(batches) == 1 else self._scaler.scale / len(batches)
        for number, batch in enumerate(batches, 1):
            holds_back = number < len(batches) and isinstance(trained, DistributedDataParallel)
            with trained.no_sync() if holds_back else nullcontext():  # type: ignore[operator]
                with self._learning_casts(), self._options.autocast(device):
                    scalars = trained(batch)
                # Another thread would need its own cuBLAS workspace for each branch.
                followed = active.follower is not None
                with nullcontext() if followed else backward_on_this_thread():
                    scalars["loss"].backward(weight)
            if self._is_first:
                self._is_first = False
                self._scalars.update(each for each in leaves_behind(scalars["loss"]) if each.numel() == 1)
            for parameter in self._scalars:  # one that is simply added to the loss is given `weight` itself
                if parameter.grad is not None and storage_id(local_part(parameter.grad)) == storage_id(
                    weight
                ):
                    parameter.grad = parameter.grad.clone()
            results.append(scalars | {"loss": scalars["loss"].detach()})
        if len(results) == 1:
            return results[0]
        names = dict.fromkeys(name for each in results for name in each)
        return {name: torch.stack([each[name] for each in results if name in each]).mean() for name in names}

    def _learning_casts(self) -> AbstractContextManager[None]:
        """In a call that is watched, since a capture may follow it."""
        copies = self.optimizer.copies
        if copies is None or active.follower is not None or not isinstance(dispatch_mode(), OpLog):
            return nullcontext()
        return (
            nullcontext() if self._parts.distributed or capturing(self._parts.device) else copies.learning()
        )

    def _require_all_used(self) -> None:
        named = self._parts.objective.model.named_parameters()
        if unused := [name for name, each in named if each.requires_grad and each.grad is None]:
            raise TrainingError(
                f"DDP needs a gradient for every parameter, and the loss does not depend on {some(unused)}. "
                "Freeze them with requires_grad_(False), or use `parallel: fsdp`."
            )

    def _agreed(self, scalars: dict[str, Tensor]) -> dict[str, Tensor]:
        """One collective gives the mean metrics, and makes any rank's overflow everyone's."""
        with unfollowed(ops=4):
            packed = torch.stack([*scalars.values(), self._scaler.found_inf])
            dist.all_reduce(packed)
            self._scaler.found_inf.copy_(packed[-1] > 0)
            return dict(zip(scalars, packed[:-1] / dist.get_world_size(), strict=True))

    def _drop_gradients(self) -> None:
        """Those of other tensors are the user's affair, as in a plain loop."""
        if self.has_own_zero_grad:
            self._parts.optimizer.zero_grad()
            return
        with without_function_modes():
            for parameter in self.optimizer.updated:
                parameter.grad = None
