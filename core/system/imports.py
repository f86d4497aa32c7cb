"""Calls back once a module has been imported, without importing it."""

import sys
import threading
from collections.abc import Callable, Container, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImports:
    """A finder that finds nothing by itself. A callback runs once, on the thread that imports."""

    def __init__(self, outside: Container[str] = ()) -> None:
        """A callback that falls due while a package named in `outside` is being imported waits for it."""
        self._outside = outside
        self._waiting: dict[str, list[Callable[[ModuleType], object]]] = {}
        self._imports = threading.local()

    def when(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        if (module := sys.modules.get(name)) is not None:
            callback(module)
            return
        self._waiting.setdefault(name, []).append(callback)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting and not (self._waiting and self._holds_back(name)):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Announcing(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _holds_back(self, name: str) -> bool:
        return name.partition(".")[0] in self._outside and not hasattr(self._imports, "due")

    def _execute(self, name: str, execute: Callable[[], None]) -> None:
        if hasattr(self._imports, "due"):
            execute()
            self._imports.due.append(name)
            return
        due: list[str] = []
        if self._holds_back(name):
            self._imports.due = due
        try:
            execute()
            due.append(name)
        finally:
            vars(self._imports).pop("due", None)
            for each in due:
                for callback in self._waiting.pop(each, ()):
                    callback(sys.modules[each])


class _Announcing:
    """Stands in for a loader until the module runs, which sees its own."""

    def __init__(self, loader: Any, execute: Callable[[str, Callable[[], None]], None]) -> None:
        self._loader, self._execute = loader, execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(module.__spec__.name, partial(self._loader.exec_module, module))
