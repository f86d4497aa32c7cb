"""What the doctor looks at."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from .inventory import Inventory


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
    followed: frozenset[str] = frozenset()  # libraries' properties that the driver guards by itself

    def inventory(self) -> Inventory:
        return Inventory((*self.roots, *self.optimizers))

    def modules(self) -> list[nn.Module]:
        """The modules that can be reached from the roots and are part of no other."""
        return _outermost(self.inventory().modules)

    @staticmethod
    def paths(inventory: Inventory) -> dict[int, str]:
        """Each module's path inside its model, by id."""
        models = _outermost(inventory.modules)
        return {id(module): path for model in reversed(models) for path, module in model.named_modules()}


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]
