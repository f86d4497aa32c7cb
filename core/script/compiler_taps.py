"""Where a compiler's output is called: Inductor's, `aot_eager`'s and `eager`'s. Any other runs as it is."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ..system.imports import AfterImports
from .boundaries import Boundaries
from .compiled import _compilers
from .followed_script import FollowedScript
from .standins import StandIns

Original = Callable[..., Any]


class CompilerTaps:
    def __init__(self, boundaries: Boundaries, stand_ins: StandIns) -> None:
        self._at, self._stand_ins = boundaries, stand_ins

    def install(self, imports: AfterImports) -> None:
        for (module, *path), tap in (
            (_compilers.INDUCTOR, self._inductor),
            (_compilers.AOT_EAGER, self._aot_eager),
            (_compilers.ANY_BACKEND, self._any_backend),
        ):
            imports.when(module, partial(self._put, path, tap))

    def _put(self, path: list[str], tap: Original, module: ModuleType) -> None:
        self._stand_ins.put(getattr(module, path[0], None) if path[1:] else module, path[-1], tap)

    def _script(self) -> FollowedScript | None:
        at = self._at
        applies = self._stand_ins.on and at.is_here() and not at.in_guest and not at.broken
        return at.followed if applies and at.followed is not None and at.followed.is_aside else None

    def _inductor(self, original: Original, graph: Any, inputs: Any) -> Any:
        if (script := self._script()) is None or type(inputs) is not list:
            return original(graph, inputs)
        return script.compiled(
            graph, partial(_compilers.inductor_piece, graph), partial(original, graph), inputs
        )

    def _aot_eager(self, original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
        run = original(module, *args, **kwargs)

        def call(inputs: list[Any]) -> Any:
            if (script := self._script()) is None:
                return run(inputs)
            return script.compiled(module, partial(_compilers.aten_piece, module), run, inputs)

        return _compilers.boxed(call) if type(run) is type(call) else run

    def _any_backend(self, original: Original, output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        run = original(output, module, *args, **kwargs)

        def call(*inputs: Any) -> Any:
            """It makes plain torch calls, which can be followed like any."""
            if (script := self._script()) is None:
                return run(*inputs)
            with script.following_again():
                return run(*inputs)

        return call if getattr(run, "__self__", None) is module else run
