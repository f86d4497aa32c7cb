"""Saves the Python state that a step can reach, tells what changed, and puts it back."""

from collections.abc import Iterator
from typing import Any

import torch

from .inventory import Table
from .subject import Subject
from .variables import MISSING, Attribute, Contents, Entry, RandomState, Variable, same_value

# More changed items than this, and a list or dict counts as one variable.
_MOST_ENTRIES = 8


class Snapshot:
    """Attributes, containers, closures, globals, tensor bindings and generators. Not what is in tensors."""

    def __init__(self, subject: Subject, *, glance: bool = False) -> None:
        self.inventory = subject.inventory(glance=glance)
        self._tables = [(table, _read(table)) for table in self.inventory.tables]
        self.defaults = [RandomState(torch.default_generator, None, "torch's generator")]
        if subject.device.type == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if subject.device.index is None else subject.device.index
            self.defaults.append(RandomState(torch.cuda.default_generators[index], None, "CUDA's generator"))
        self._variables = {
            variable: variable.get() for variable in (*self.inventory.variables, *self.defaults)
        }

    def changes(self) -> Iterator[tuple[Variable, Any, bool]]:
        """Each variable that differs now, its saved value, and whether it is private to torch."""
        for table, saved in self._tables:
            if saved or table.container:
                for variable, value in _changes_in(table, saved):
                    yield variable, value, table.torchs
        for variable, value in self._variables.items():
            if not variable.same(variable.get(), value):
                yield variable, value, False

    def restore(self) -> None:
        """Writes only what differs, so that it disturbs no other thread without need."""
        for variable, value, _ in list(self.changes()):
            variable.put(value)

    def bindings(self) -> Iterator[tuple[Variable, Any]]:
        """Each attribute, global, closure cell and item, with its saved value."""
        for table, saved in self._tables:
            if saved and not table.library and isinstance(table.container, (dict, list)):
                for key, value in saved.items() if isinstance(saved, dict) else enumerate(saved):
                    yield Entry(table.container, key, table.label_of(key)), value
        yield from ((one, value) for one, value in self._variables.items() if isinstance(one, Attribute))


def _read(table: Table) -> Any:
    if table.only is not None:
        return {name: table.container[name] for name in table.only & table.container.keys()}
    return Contents(table.container, None, "").get()


def _changes_in(table: Table, saved: Any) -> list[tuple[Variable, Any]]:
    now = _read(table)
    whole = Contents(table.container, None, table.label)
    if whole.same(now, saved):
        return []
    if table.named:
        keys = [k for k in {**saved, **now} if not same_value(now.get(k, MISSING), saved.get(k, MISSING))]
        return [(Entry(table.container, k, table.label_of(k)), saved.get(k, MISSING)) for k in keys]
    keys = []
    if isinstance(saved, dict) and same_value(tuple(saved), tuple(now)):
        keys = [key for key in saved if not same_value(now[key], saved[key])]
    elif isinstance(table.container, list) and len(saved) == len(now):
        keys = [index for index, value in enumerate(saved) if not same_value(now[index], value)]
    if 0 < len(keys) <= _MOST_ENTRIES:
        return [(Entry(table.container, key, table.label_of(key)), saved[key]) for key in keys]
    return [(whole, saved)]
