"""A quick check that nobody has touched an optimizer, arranged so that C loops do all the work."""

from collections.abc import Callable
from itertools import chain
from operator import call, is_, itemgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..purity._torch import dict_version

_IMMUTABLE = frozenset((bool, int, float, str, type(None)))


def untouched_check(optimizer: Optimizer, ignores_lr: bool) -> Callable[[], bool]:
    """It never passes if a setting is of a kind that can change in place."""
    groups, state = optimizer.param_groups, optimizer.state
    own = list(groups)
    floating = [group for group in own if ignores_lr and type(group.get("lr")) is float]
    names = [
        [key for key in group if key != "lr" or not any(group is each for each in floating)] for group in own
    ]
    settings = [group[key] for group, keys in zip(own, names, strict=True) for key in keys if key != "params"]
    entries = list(state.values())
    held = list(chain.from_iterable(map(dict.values, entries)))
    dense = [each for each in held if type(each) is Tensor and not each.is_sparse]
    is_usual = isinstance(state, dict) and all(type(group["params"]) is list for group in own)
    if not (is_usual and all(map(_is_immutable, settings))):
        return lambda: False
    getters = [itemgetter("params", *keys) for keys in names]
    views: list[Any] = [groups, *(group["params"] for group in own)]
    tables = [state, *entries]
    versions = list(map(dict_version, tables))
    # An empty dict can be filled with no new version.
    sized, get_lr = [*views, *own, *(each for each in tables if not each)], itemgetter("lr")
    sizes, addresses = list(map(len, sized)), list(map(Tensor.data_ptr, dense))
    objects = list(chain(*views, *map(call, getters, own)))

    def passes() -> bool:
        try:
            return (
                optimizer.param_groups is groups
                and optimizer.state is state
                and list(map(len, sized)) == sizes
                and list(map(dict_version, tables)) == versions
                and all(map(is_, chain(*views, *map(call, getters, own)), objects))
                and _IMMUTABLE.issuperset(map(type, map(get_lr, floating)))
                and list(map(Tensor.data_ptr, dense)) == addresses
            )
        except (KeyError, RuntimeError):  # a setting has gone, or a tensor's storage has
            return False

    return passes


def _is_immutable(value: object) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and all(map(_is_immutable, value)))
