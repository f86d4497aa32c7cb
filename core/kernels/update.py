"""The update of SGD, Adam and AdamW in one kernel that fills the GPU. The state keeps torch's layout."""

import struct
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from .launching import DeclaredKernel, address
from .slots import SOURCE, TENSORS, THREADS, WeightSlot, fits_a_slot, laid_out_like, last_first, launches

KINDS = (optim.SGD, optim.Adam, optim.AdamW)
_ADAM, _DECOUPLED, _MAXIMIZE, _NESTEROV, _WRITE_BACK = 1, 2, 4, 8, 16
_NAMES = ("check_gradients", "gradient_norm", "update_weights", "count_updates")

Group = dict[str, Any]
Work = list[list[WeightSlot]]  # for each group, its weights that have a gradient


class Clipping(NamedTuple):
    norm: Tensor
    most: float


def settings_of(group: Group) -> tuple[Any, Any, Any]:
    """Those that a schedule may replace on the device."""
    first, second = group["betas"] if "betas" in group else (group["momentum"], 0.0)
    return first, second, group["weight_decay"]


class UpdateKernel:
    """For an optimizer whose type is in KINDS. Raises DriverError where it cannot be built."""

    def __init__(self, optimizer: optim.Optimizer, device: torch.device) -> None:
        self._optimizer, self._device, self._is_adam = optimizer, device, type(optimizer) is not optim.SGD
        self._check, self._norm, self._update, self._count = (
            DeclaredKernel(SOURCE, name, device) for name in _NAMES
        )
        self.keeps_momentum = False  # even at 0, since the device may have another

    def step(self, otherwise: Callable[[], object]) -> None:
        """As the fused optimizer's `step`, with its lrs in tensors and whatever GradScaler has left on it."""
        attributes, lrs = vars(self._optimizer), [group["lr"] for group in self._optimizer.param_groups]
        scale, found_inf = attributes.get("grad_scale"), attributes.get("found_inf")
        scalars = [*lrs, *(each for each in (scale, found_inf) if each is not None)]
        with torch.no_grad():
            if all(map(self._is_scalar, scalars)) and (work := self.work()) is not None:
                self.apply(work, lrs, scale=scale, found_inf=found_inf, write_back=scale is not None)
                return
        otherwise()

    def work(self) -> Work | None:
        """None if torch must make this update. State that is missing is made, as torch would."""
        groups = self._optimizer.param_groups
        weights = [[each for each in group["params"] if each.grad is not None] for group in groups]
        if not all(map(self._covers, groups, weights)):
            return None
        addresses = [each.data_ptr() for some in weights for each in some if each.numel()]
        if len(set(addresses)) < len(addresses):  # two blocks would update the same memory at once
            return None
        return [
            [self._slot(group, each) for each in some] for group, some in zip(groups, weights, strict=True)
        ]

    def check(self, work: Work, scale: Tensor | None, found_inf: Tensor | None, norm: Tensor | None) -> None:
        """Set `found_inf` if a gradient is not finite, and `norm` to that of all, divided by `scale`."""
        slots, squares, done = [each for group in work for each in group], None, 0
        if norm is not None:
            squares = norm.new_empty(sum(each.blocks for each in slots))
        for some, blocks, packed in launches(slots):
            own = None if squares is None else squares[done:]
            packed += struct.pack("3P", *map(address, (scale, found_inf, own)))
            self._check.launch(blocks, THREADS, packed, [scale, *(s.grad for s in some)], [found_inf, own])
            done += blocks
        if norm is not None:
            self._norm.launch(
                1, THREADS, struct.pack("2Pq", address(squares), address(norm), done), [squares], [norm]
            )

    def apply(
        self,
        work: Work,
        lrs: Sequence[Tensor],
        *,
        scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        clipping: Clipping | None = None,
        scheduled: Tensor | None = None,
        write_back: bool = False,
    ) -> None:
        """The tensors are float32 scalars, but `scheduled`: float64 [groups, 3], NaN for a group's own value.

        `write_back` leaves the gradients unscaled and clipped. Otherwise they stay as they are.
        """
        norm, most = clipping or (None, 0.0)
        for index, (group, slots) in enumerate(zip(self._optimizer.param_groups, work, strict=True)):
            scalars = (lrs[index], scale, found_inf, norm, None if scheduled is None else scheduled[index])
            numbers = (*settings_of(group), group.get("eps", 0), 1 - group.get("dampening", 0), most)
            flags = self._flags(group) | _WRITE_BACK * write_back
            rest = struct.pack("5P3d3fi", *map(address, scalars), *numbers, flags)
            # With nothing that depends on all gradients, a graph can update the first during backward.
            parts = last_first(slots) if found_inf is None and norm is None else [slots]
            for some, blocks, packed in chain.from_iterable(map(launches, parts)):
                grads, counts = [each.grad for each in some], [each.updates for each in some]
                writes = [one for s in some for one in (s.weight, s.first, s.second, s.peak, s.copy)]
                writes += grads if write_back else []
                self._update.launch(blocks, THREADS, packed + rest, [*scalars, *grads, *counts], writes)
                if self._is_adam:
                    pointers = [*map(address, counts), *[0] * (TENSORS - len(some)), address(found_inf)]
                    self._count.launch(
                        1, TENSORS, struct.pack(f"{TENSORS + 1}P", *pointers), [found_inf], counts
                    )
        torch.autograd.graph.increment_version([each.weight for group in work for each in group])

    def _is_scalar(self, value: object) -> bool:
        return isinstance(value, Tensor) and fits_a_slot(value, self._device) and value.numel() == 1

    def _flags(self, group: Group) -> int:
        decoupled = self._is_adam and group["decoupled_weight_decay"]
        flags = _ADAM * self._is_adam | _DECOUPLED * bool(decoupled) | _MAXIMIZE * bool(group["maximize"])
        return flags | _NESTEROV * bool(not self._is_adam and group["nesterov"])

    def _names(self, group: Group) -> tuple[str, ...]:
        if not self._is_adam:
            return ("momentum_buffer",) if group["momentum"] or self.keeps_momentum else ()
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")

    def _covers(self, group: Group, weights: list[Tensor]) -> bool:
        numbers = (*settings_of(group), group.get("eps", 0), group.get("dampening", 0))
        if group["differentiable"] or not all(isinstance(each, int | float) for each in numbers):
            return False
        if ("betas" in group) != self._is_adam:
            return False
        names = self._names(group)
        for weight in weights:
            if not (fits_a_slot(weight, self._device) and laid_out_like(weight.grad, weight)):
                return False
            if not (state := self._optimizer.state.get(weight)):
                if names and group.get("dampening"):  # its first update starts the momentum undamped
                    return False
            elif not all(laid_out_like(state.get(name), weight) for name in names) or (
                self._is_adam and not (type(state.get("step")) is Tensor and state["step"].numel() == 1)
            ):
                return False
        return True

    def _slot(self, group: Group, weight: Tensor) -> WeightSlot:
        if not (names := self._names(group)):
            return WeightSlot(weight, weight.grad)
        state = self._optimizer.state[weight]
        if not state:
            state.update({"step": weight.new_zeros(())} if self._is_adam else {})
            state.update({name: torch.zeros_like(weight) for name in names})
        if self._is_adam and (state["step"].device != self._device or state["step"].dtype != torch.float32):
            state["step"] = state["step"].to(self._device, torch.float32)  # as a checkpoint has it
        first, second, peak = (*(state[name] for name in names), None, None)[:3]
        return WeightSlot(weight, weight.grad, first, second, peak, state["step"] if self._is_adam else None)
