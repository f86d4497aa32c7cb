"""The run's modules, their paths and their parameters."""

from collections import Counter
from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..protocol.events import Layers
from ._torch import uncompiled

_MOST_MODELS = 16


def _unwrapped(module: nn.Module) -> nn.Module:
    """Wrappers leave no mark in a path."""
    inner = module.module if isinstance(module, DistributedDataParallel) else uncompiled(module)
    return module if inner is module else _unwrapped(inner)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _trained(models: list[nn.Module], optimizers: Iterable[Optimizer]) -> list[nn.Module]:
    updated = {id(each) for one in optimizers for group in one.param_groups for each in group["params"]}
    signs: list[Callable[[Tensor], bool]] = [
        lambda each: id(each) in updated,
        lambda each: each.grad is not None,
        lambda each: each.requires_grad,
    ]
    found = ([model for model in models if any(map(sign, model.parameters()))] for sign in signs)
    return next(filter(None, found), [])


class ModuleTree:
    """Paths start with their model's class name, but for those of the only model that is trained."""

    def __init__(self, candidates: Iterable[nn.Module] = (), optimizers: Iterable[Optimizer] = ()) -> None:
        models = list({id(each): each for each in map(_unwrapped, candidates)}.values())
        inner = {id(part) for model in models for part in model.modules() if part is not model}
        self.models = [each for each in models if id(each) not in inner and _has_parameters(each)]
        trained = _trained(self.models, optimizers)
        self.trained: list[Tensor] = list(
            dict.fromkeys(each for model in trained for each in model.parameters())
        )
        self.models = [*trained, *(each for each in self.models if each not in trained)][:_MOST_MODELS]
        self.modules: list[nn.Module] = []
        self.paths: list[str] = []
        self.parameters: list[Tensor] = []
        self.owners: list[int] = []  # of each parameter: the first module that holds it
        self.sizes: list[int] = []  # of each module's own parameters
        self._lazy: list[Tensor] = []
        self._names: list[str] = []
        self._parents: list[int] = []
        self._places: dict[int, int] = {}  # of modules and of parameters, by id
        kinds: Counter[str] = Counter()
        for model in self.models:
            kinds[kind := type(model).__name__] += 1
            name = f"{kind}#{kinds[kind]}" if kinds[kind] > 1 else kind
            self._add(model, "" if model is self.models[0] and len(trained) < 2 else name, -1)

    @property
    def has_grown(self) -> bool:
        """Whether a parameter that had no size has one now."""
        return not all(map(is_lazy, self._lazy))

    def place_of(self, thing: nn.Module | Tensor) -> int | None:
        """Its index in `modules`, or in `parameters`."""
        return self._places.get(id(thing))

    def path_of(self, module: nn.Module) -> str | None:
        return None if (place := self.place_of(module)) is None else self.paths[place]

    def with_models(self, called: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> "ModuleTree":
        """Itself, unless some of `called` have nothing in common with it."""
        new = [
            module
            for module in called
            if _has_parameters(module) and all(self.place_of(each) is None for each in module.parameters())
        ]
        return (
            ModuleTree([*self.models, *new], optimizers) if new and len(self.models) < _MOST_MODELS else self
        )

    def event(self) -> Layers:
        kinds = tuple(type(each).__name__ for each in self.modules)
        return Layers(tuple(self._names), tuple(self._parents), kinds, tuple(self.sizes))

    def _add(self, module: nn.Module, name: str, parent: int) -> None:
        if id(module) in self._places:
            return
        place = self._places[id(module)] = len(self.modules)
        above = self.paths[parent] if parent >= 0 else ""
        self.modules.append(module)
        self.paths.append(f"{above}.{name}" if above else name)
        self.sizes.append(0)
        self._names.append(name)
        self._parents.append(parent)
        for parameter in module.parameters(recurse=False):
            if id(parameter) not in self._places:
                self._places[id(parameter)] = len(self.parameters)
                self.parameters.append(parameter)
                self.owners.append(place)
                self._lazy += [parameter] if is_lazy(parameter) else []
                self.sizes[place] += 0 if is_lazy(parameter) else parameter.numel()
        for child_name, child in module.named_children():
            self._add(_unwrapped(child), child_name, place)
