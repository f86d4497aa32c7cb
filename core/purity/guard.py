"""Notices when code outside the step changes something that a captured graph has frozen."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from ..graphs._torch import version
from ..graphs.undo import storage_id
from ..protocol.findings import Finding
from ._torch import GRADIENT_HOOKS, MODULE_HOOKS, MODULE_TABLES
from .inventory import Inventory, Reads, Table
from .places import Site, first_mention
from .subject import Subject
from .variables import (
    MISSING,
    NUMBERS,
    ArrayValues,
    Attribute,
    Contents,
    Entry,
    Memory,
    Variable,
    same_value,
    show,
)

MOST_ITEMS = 256  # of one container; a longer one is guarded by its length
_MOST_ARRAY_BYTES = 4096
_PLAIN = (bool, int, float, str)


class _Column:
    """Values of one kind. Reading and comparing them all runs no Python code for each."""

    def __init__(self, read: Callable[..., Any], rows: Iterable[Sequence[Any]], shown: bool = True) -> None:
        """Each row is a label, then the arguments of `read`."""
        self.labels, *self.arguments = list(zip(*rows, strict=True)) or [(), ()]
        self.read, self.shown = read, shown
        self.values = list(map(read, *self.arguments))

    def change(self) -> tuple[str, str] | None:
        try:
            now = list(map(self.read, *self.arguments))
        except (ValueError, AttributeError, IndexError):
            return "a variable of the step", "was deleted"
        if all(map(is_, now, self.values)) or (not self.shown and now == self.values):
            return None
        for label, old, new in zip(self.labels, self.values, now, strict=True):
            if not same_value(old, new):
                if not self.shown:
                    return label, "changed"
                if show(old) == show(new):
                    return label, "was replaced"
                return label, f"changed from {show(old)} to {show(new)}"
        self.values = now  # equal numbers in new objects
        return None


class _NewNames:
    """An attribute, global or key that the step asks for may be set for the first time."""

    def __init__(self, tables: list[Table], reads: Reads) -> None:
        dicts = (table for table in tables if isinstance(table.container, dict))
        self._tables = [
            one for one in dicts if one.named or not _is_about_hooks(one.label.rpartition(".")[2])
        ]
        self._dicts = [table.container for table in self._tables]
        self._sizes = list(map(len, self._dicts))
        self._known = [set(container) for container in self._dicts]
        self._reads = reads

    def change(self) -> tuple[str, str] | None:
        sizes = list(map(len, self._dicts))
        if sizes == self._sizes:
            return None
        for table, known in zip(self._tables, self._known, strict=True):
            asked = (
                table.keys_read(self._reads)
                if table.named
                else self._reads.user_names & table.container.keys()
            )
            for key in asked:
                if key not in known and Entry(table.container, key, "") not in self._reads.changed:
                    return table.label_of(key), f"was set to {show(table.container[key])}"
        self._sizes = sizes
        return None


class Guard:
    """The containers and tensors that the step itself changes are left out: they have been judged."""

    def __init__(self, subject: Subject, reads: Reads, sites: Sequence[Site]) -> None:
        self._sites = sites
        groups = [group for optimizer in subject.optimizers for group in optimizer.param_groups]
        inventory = Inventory(subject.roots, reads, skipped=(*subject.optimizers, *groups))
        tables = [one for one in inventory.tables if Contents(one.container, None, "") not in reads.changed]
        found = [*inventory.variables, *(one for table in tables for one in _entries(table, reads))]
        variables = [one for one in found if one not in reads.changed]
        properties = (one for one in reads.properties if one.key not in subject.followed)
        variables += [one for one in properties if isinstance(one.get(), _PLAIN)]
        columns = (
            _Column(len, _sized(tables, inventory), shown=False),
            *_value_columns(variables),
            *_tensor_columns(variables, reads),
            _Column(bytes, _arrays(variables), shown=False),
        )
        bound = (one for one in reads.changed if isinstance(one, (Entry, Attribute)))
        counters = _value_columns([one for one in bound if isinstance(one.get(), (*NUMBERS, str))])
        self._columns: list[_Column | _NewNames] = [column for column in columns if column.labels]
        self._columns.append(_NewNames(tables, reads))
        self._with_counters = [*self._columns, *(column for column in counters if column.labels)]

    def changed(self, after_step: bool = False) -> Finding | None:
        """`after_step`: the step's Python has run since the guard was taken, and its counters have moved."""
        for column in self._columns if after_step else self._with_counters:
            if (change := column.change()) is not None:
                label, how = change
                where = "in an eager step" if after_step else "outside the step"
                message = f"`{label}` {how} {where}. A graph keeps what it was at the capture."
                return first_mention(self._sites, label).finding("changed-outside", message)
        return None


def _value_columns(variables: list[Variable]) -> Iterable[_Column]:
    def rows(kind: type, holder: type) -> Iterable[tuple[str, Any, Any]]:
        chosen = (one for one in variables if isinstance(one, kind) and isinstance(one.holder, holder))
        return ((one.label, one.holder, one.key) for one in chosen if _is_data(one))

    yield _Column(dict.get, rows(Entry, dict))
    yield _Column(list.__getitem__, rows(Entry, list))
    yield _Column(getattr, (row for row in rows(Attribute, object) if not isinstance(row[1], Tensor)))


def _tensor_columns(variables: list[Variable], reads: Reads) -> Iterable[_Column]:
    leaves = [
        (one.label, one.holder)
        for one in variables
        if one.key == "requires_grad" and isinstance(one.holder, Tensor)
    ]
    yield _Column(attrgetter("requires_grad"), leaves)
    for name in GRADIENT_HOOKS:  # None until the first is registered
        hooks = ((f"{label.removesuffix('.requires_grad')}.{name}", tensor) for label, tensor in leaves)
        yield _Column(attrgetter(name), hooks, shown=False)
    tensors = [(one.label, one.holder) for one in variables if isinstance(one, Memory)]
    yield _Column(Tensor.data_ptr, (row for row in tensors if row[1].untyped_storage().nbytes()), shown=False)
    yield _Column(version, (row for row in tensors if storage_id(row[1]) in reads.host_tensors), shown=False)


def _is_about_hooks(name: str) -> bool:
    """A module has seven such dicts. The sizes of four tell of every change."""
    return name.startswith(MODULE_HOOKS)


def _is_data(variable: Variable) -> bool:
    """Asking a class for one of its methods gives a new object each time."""
    value = variable.get()
    return value is not MISSING and not (
        isinstance(variable.holder, type) and hasattr(type(value), "__get__")
    )


def _entries(table: Table, reads: Reads) -> Iterable[Variable]:
    container = table.container
    keys: list[Any]
    if table.named:
        keys = [
            key for key in table.keys_read(reads) if key not in MODULE_TABLES and not _is_about_hooks(key)
        ]
    elif table.library or len(container) > MOST_ITEMS or not isinstance(container, (dict, list)):
        keys = []
    elif isinstance(container, dict):
        # A dict whose keys the code spells out may hold other things too, such as the loop's statistics.
        keys = [key for key in container if key in reads.user_names] or list(container)
    else:
        keys = list(range(len(container)))
    return (Entry(container, key, table.label_of(key)) for key in keys)


def _sized(tables: list[Table], inventory: Inventory) -> Iterable[tuple[str, Any]]:
    hooks = {id(vars(module).get(name)) for module in inventory.modules for name in MODULE_HOOKS}
    hooks |= {
        id(getattr(held.tensor, name)) for held in inventory.tensors.values() for name in GRADIENT_HOOKS
    }
    for table in tables:
        children = table.members and isinstance(next(iter(table.container.values()), None), nn.Module)
        if (
            children
            or id(table.container) in hooks
            or not (table.library or isinstance(table.container, dict))
        ):
            yield table.label, table.container


def _arrays(variables: list[Variable]) -> Iterable[tuple[str, Any]]:
    for one in variables:
        array = one.holder
        if isinstance(one, ArrayValues) and array.nbytes <= _MOST_ARRAY_BYTES and array.dtype.kind in "biuf":
            yield one.label, memoryview(array)
