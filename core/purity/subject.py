"""What the doctor looks at."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ._torch import plain_parts
from .inventory import Inventory
from .leaves import tensors

_MOST_BUFFER_BYTES = 1 << 20  # larger ones are tables, masks or quantized weights


@dataclass(frozen=True, eq=False)
class Subject:
    """`roots` are the user's modules and functions; closures, globals and a bound `self` are followed.

    `placed_by_user` says that the user's own script put the tensors where they are. On the CPU, those
    in globals and closures then count as device tensors.
    """

    device: torch.device
    roots: tuple[object, ...]
    optimizers: tuple[Optimizer, ...] = ()
    placed_by_user: bool = False
    opaque: tuple[object, ...] = ()  # objects whose state the driver answers for, in a sealed call

    def inventory(self, *, glance: bool = False) -> Inventory:
        return Inventory((*self.roots, *self.optimizers), glance=glance)

    def modules(self) -> list[nn.Module]:
        """The modules that can be reached from the roots and are part of no other."""
        return _outermost(self.inventory(glance=True).modules)

    def precious(self, inventory: Inventory) -> list[tuple[str, Tensor]]:
        """What an extension may change, with names: small buffers, and what a custom optimizer updates."""
        custom = [each for each in self.optimizers if not type(each).__module__.startswith("torch.optim.")]
        groups = (group["params"] for optimizer in custom for group in optimizer.param_groups)
        found = [parameter for parameter in tensors(*groups) if parameter.requires_grad]
        found += tensors(*(state for optimizer in custom for state in optimizer.state.values()))
        for buffer in (buffer for module in inventory.modules for buffer in module.buffers(recurse=False)):
            if not is_lazy(buffer) and buffer.numel() * buffer.element_size() <= _MOST_BUFFER_BYTES:
                found.append(buffer)
        named = []
        for tensor in (tensor for tensor in found if not (is_lazy(tensor) or tensor.is_meta)):
            held = inventory.tensors.get(id(tensor))
            named += [(held.label if held else "optimizer.state", part) for part in plain_parts(tensor)]
        return named

    @staticmethod
    def paths(inventory: Inventory) -> dict[int, str]:
        """Each module's path inside its model, by id."""
        models = _outermost(inventory.modules)
        return {id(module): path for model in reversed(models) for path, module in model.named_modules()}


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]
