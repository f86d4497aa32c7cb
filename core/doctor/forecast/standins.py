"""Take the place of what a probe could not put back: iterators, the clock, files and loggers."""

import datetime
import io
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from types import MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any

from ...purity.places import author_of_class, is_user
from ...purity.variables import Attribute, same_value, show
from ..patches import Patches
from .later_steps import Tracked, plain

MOST_ITEMS_AHEAD = 100_000
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_WRITERS = frozenset(("_csv", "mlflow", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"))


class Clock:
    """Stands still between probes, so that moving it is the only thing that differs."""

    STEP = 1.0137219  # seconds; not round, so that every digit of a reading changes

    def __init__(self) -> None:
        self.ahead = 0.0
        self.variable = Attribute(self, "ahead", "the clock")
        self._starts = {name: getattr(time, name)() for name in _CLOCKS}
        self._readings = 0
        self._told: Callable[[], None] = lambda: None

    def install(self, patches: Patches, told: Callable[[], None]) -> None:
        self._readings, self._told = 0, told
        for name in _CLOCKS:
            patches.wrap(time, name, self._reader(name, whole=False))
            patches.wrap(time, f"{name}_ns", self._reader(name, whole=True))
        clock = self

        class Moment(datetime.datetime):
            @classmethod
            def now(cls, tz: Any = None) -> Any:
                return datetime.datetime.fromtimestamp(clock._read("time"), tz)

        patches.replacements[id(datetime.datetime)] = Moment
        patches.replacements[id(datetime)] = SimpleNamespace(**vars(datetime) | {"datetime": Moment})

    def _reader(self, name: str, whole: bool) -> Callable[..., float]:
        def read(original: Callable[[], float]) -> float:
            if not is_user(sys._getframe(2)):
                return original()
            return int(self._read(name) * 1e9) + round(self.ahead) if whole else self._read(name)

        return read

    def _read(self, name: str) -> float:
        self._told()
        self._readings += 1  # what happens between two readings takes longer in a later step, too
        return self._starts[name] + self.ahead * (1 + self._readings / 1024) + self._readings / 1024


class Rehearsal:
    """Yields what an iterator will, and leaves the iterator where it is.

    One that cannot be copied calls `stuck`, which raises if the item matters.
    """

    def __init__(self, iterator: Any, label: str, stuck: Callable[[str], None]) -> None:
        self.position = 0
        self.variable = _Position(self, "position", label)
        self._stuck = stuck
        self._items: list[Any] = []
        self._line: tuple[Any, Any] | None = None
        try:
            with warnings.catch_warnings(action="ignore"):  # Python 3.12 deprecates copying itertools
                self._copy: Any = _copy_iterator(iterator)
        except TypeError:
            self._copy = None
        if type(iterator) is itertools.count and self._copy is not None:
            first = next(self._copy)
            self._line = first, next(self._copy) - first

    def __iter__(self) -> "Rehearsal":
        return self

    def __next__(self) -> Any:
        if self._copy is None:
            self._stuck(self.variable.label)
            return 0
        position = self.position
        item = self.item(position)
        self.position += 1
        if isinstance(position, Tracked) and self._line is None:
            position.ask(lambda steps: same_value(self.item(position.at(steps)), item), sys._getframe(1))
        return item

    def send(self, value: object) -> Any:
        return next(self)

    def item(self, position: Any) -> Any:
        if self._line is not None:
            return position * self._line[1] + self._line[0]
        position = plain(position)
        wanted = min(position, MOST_ITEMS_AHEAD) + 1 - len(self._items)
        self._items += itertools.islice(self._copy, max(wanted, 0))
        if position < len(self._items):
            return self._items[position]
        if len(self._items) > MOST_ITEMS_AHEAD:
            raise IndexError("too far ahead")
        raise StopIteration


class _Position(Attribute):
    def show(self, value: Any) -> str:
        try:
            return show(self.holder.item(value))
        except (StopIteration, IndexError):
            return "nothing"


def _copy_iterator(thing: Any) -> Any:
    """Iterators are copied all the way down, and their items are shared. A generator raises TypeError."""
    if type(thing) in (tuple, list):
        return type(thing)(map(_copy_iterator, thing)) if len(thing) <= MOST_ITEMS_AHEAD else thing
    if not issubclass(type(thing), Iterator):
        return thing
    if type(thing).__module__ not in ("builtins", "itertools", "collections", "_collections"):
        raise TypeError
    make, arguments, *state = thing.__reduce__()
    copy = make(*_copy_iterator(arguments))
    if state and state[0] is not None:
        copy.__setstate__(_copy_iterator(state[0]))
    return copy


def iterator_in(value: Any) -> Any:
    """The iterator that this is, or whose `__next__` this is. A snapshot covers the user's own classes."""
    if type(value) is MethodWrapperType and value.__name__ == "__next__":
        value = value.__self__
    kind = type(value)
    found = issubclass(kind, Iterator) and not issubclass(kind, io.IOBase) and author_of_class(kind) != "user"
    return value if found else None


def is_writer(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, io.IOBase):
        return not value.closed and value.writable()
    package = str(vars(value).get("__name__") if issubclass(kind, ModuleType) else kind.__module__)
    return package.partition(".")[0] in _WRITERS or package.startswith("torch.utils.tensorboard")


class Muted:
    """A file, progress bar or experiment logger, whose methods do nothing but tell `called`."""

    def __init__(self, writer: Any, called: Callable[[object], None]) -> None:
        self._writer, self._called = writer, called

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._writer, name)
        return (lambda *args, **kwargs: self._called((args, kwargs))) if callable(member) else member
