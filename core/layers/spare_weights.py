"""Sound weights, kept on the host, for when the run's own steps can no longer tell where a trouble began.

With no loss scale, the first NaN reaches every weight in one update. With one, the scale may have fallen
so far that all gradients are 0, or that the huge ones fit and have wrecked the weights.
"""

import io
import time
from collections import deque
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.parallel import DistributedDataParallel

from ..graphs._torch import copy_all, tree_map_only
from ..graphs.undo import Undo
from ..purity._torch import without_function_modes
from ..purity.snapshot import Snapshot
from ..purity.subject import Subject
from ._torch import in_backward
from .look import Look
from .values import Arrival, measurable, named_tensors

MOST_BYTES = (512 << 20, 128 << 20)  # with no loss scale, and with one: a slow step is looked at in time
_SECONDS, _SECONDS_A_BYTE = 5.0, 1e-7  # between two copies, which then take under 0.1% of the time


class WeightsCopy(NamedTuple):
    step: int
    weights: list[Tensor]
    copies: list[Tensor]


class SpareWeights:
    """Two copies take turns, since a copy is made before its step is known to be sound."""

    def __init__(self) -> None:
        self._copies: deque[WeightsCopy] = deque()
        self.due, self.step = 0.0, -1  # when the next may be made, and the last one's step

    def keep(self, parameters: list[Tensor], step: int, scaled: bool) -> None:
        weights = [each for each in parameters if each.requires_grad and measurable(each) is each]
        size = sum(each.nbytes for each in weights)
        self.due = time.monotonic() + max(_SECONDS, size * _SECONDS_A_BYTE)
        self.step = step
        if not 0 < size <= MOST_BYTES[scaled]:
            self.drop()
            return
        old = self._copies.popleft() if len(self._copies) == 2 else None
        if old is not None and list(map(_form, old.copies)) == list(map(_form, weights)):
            copies = old.copies
        else:
            copies = [torch.empty_like(each, device="cpu", pin_memory=each.is_cuda) for each in weights]
        with torch.no_grad():
            copy_all(copies, weights)
        self._copies.append(WeightsCopy(step, weights, copies))

    def expect(self, parameters: list[Tensor]) -> None:
        """If some of them are new, a copy is due."""
        kept = {id(each) for each in self._copies[-1].weights} if self._copies else set()
        if any(each.requires_grad and id(each) not in kept for each in parameters):
            self.due = 0.0

    def drop(self) -> None:
        self._copies.clear()

    @staticmethod
    def are_ruined(parameters: list[Tensor]) -> bool:
        """Whether NaN is in more than one module's weights. This waits for the device."""
        weights = [
            plain for each in parameters if each.requires_grad and (plain := measurable(each)) is not None
        ]
        spoilt = Arrival([each.isnan().any() for each in weights]).values().sum()
        return bool(spoilt > 2 or spoilt == len(weights) > 0)

    def before(self, step: int) -> WeightsCopy | None:
        """The last sound copy from before that step, or else the first. This waits for the device."""
        if self._copies:
            Arrival([self._copies[-1].weights[0].new_zeros(())]).values()
        earlier = [each for each in self._copies if each.step < step]
        sound = [each for each in earlier if not any(copy.isnan().any() for copy in each.copies)]
        return sound[-1] if sound else next(iter(earlier), None)


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype


class SideRun:
    """Before each model's real call, runs it forward and backward with spare weights, and takes that back.

    Give `around` to an Interception. `look` sees the side runs, and `real` the calls themselves.
    """

    def __init__(self, spare: WeightsCopy, real: Look, scale: float) -> None:
        """Its backward has the loss scale `scale`."""
        self._scale = scale
        self.spare, self.look, self._real = spare, Look(deep=True), real
        self._aside = self._inside = False
        self._made: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a model's real result, and the one aside

    def around(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._aside:
            return self.look.around(module, run, args, kwargs)
        recomputed = in_backward()  # for activation checkpointing
        if (
            self._inside
            or recomputed
            or isinstance(module, DistributedDataParallel)
            or not torch.is_grad_enabled()
        ):
            return self._real.around(module, run, args, kwargs)
        self._aside, self._inside, aside = True, True, []
        try:
            with saved_tensors_hooks(
                Tensor.detach, lambda saved: saved
            ):  # hidden from any checkpoint around it
                aside = self._run_aside(module, args, kwargs)
        except Exception as error:  # such as a reentrant checkpoint's refusal; the forward still counts
            self.look.failure = error
            self.look.close()
        finally:
            self._aside = False
        try:
            result = self._real.around(module, run, args, kwargs)
        finally:
            self._inside = False
        for (_, real), other in zip(named_tensors(result), aside, strict=False):
            self._made[id(real)] = real, other
        return result

    def _run_aside(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        def detached(tensor: Tensor) -> Tensor:
            tensor = self._made.get(id(tensor), (tensor, tensor))[1]
            if not tensor.requires_grad:
                return tensor
            # The ruined weights have made it, in code outside any module: a harmless value stands in.
            filler = torch.linspace(0.25, 0.75, tensor.numel(), device=tensor.device).view(tensor.shape)
            return (
                torch.where(tensor.isnan(), filler.to(tensor.dtype), tensor.detach()).requires_grad_().clone()
            )

        subject = Subject(self.spare.weights[0].device, (module, args, kwargs))
        with without_function_modes():
            snapshot = Snapshot(subject)
            undo = Undo(subject.precious(snapshot.inventory))
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with torch.compiler.set_stance("force_eager"), redirect_stdout(io.StringIO()), undo:
                for weight, copy in zip(self.spare.weights, self.spare.copies, strict=True):
                    weight.data.copy_(copy, non_blocking=True)
                args, kwargs = tree_map_only(Tensor, detached, (args, kwargs))
                results = dict(named_tensors(module(*args, **kwargs)))
                learning = {name: each for name, each in results.items() if each.grad_fn is not None}
                losses = [each for name, each in learning.items() if name == "['loss']"]
                if outputs := losses or list(learning.values()):
                    seeds = [self._seed(each) for each in outputs]
                    weights = self.spare.weights
                    found = torch.autograd.grad(outputs, weights, seeds, retain_graph=True, allow_unused=True)
                    self.look.note_gradients(zip(weights, found, strict=True))
                return [each.detach().requires_grad_(each.requires_grad) for each in results.values()]
        finally:
            self.look.close()  # the real backward shares the weights' nodes
            with without_function_modes():
                undo.restore()
                snapshot.restore()
            torch.set_autocast_cache_enabled(cached)

    def _seed(self, output: Tensor) -> Tensor:
        """A gradient that is the same everywhere would vanish in a norm layer."""
        count = output.numel()
        seed = torch.arange(count, device=output.device).float().cos() * min(
            self._scale / max(count, 1), 2**15
        )
        return seed.view(output.shape).to(output.dtype)
