"""Live edits in a script. There is no step to try out, so each edited function is tried at its next call."""

import gc
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

from ..graphs.nesting import map_tensors
from ..protocol.driver import Publish
from ..protocol.events import Message
from ..purity.places import author_of_file
from ..purity.subject import Subject
from ..stepping.edits import Edits
from ..stepping.following import unfollowed
from ._torch import never_compiled

_STUB = """
def around({cells}):
    def stub(*args, cgtop_trial, **kwargs):
        return cgtop_trial(args, kwargs)
        {cells}
    return stub
"""


class TrialOver(BaseException):
    """An edited function has come as far as an update. It may hold a whole epoch."""


class ScriptEdits:
    def __init__(self, subject: Subject, publish: Publish) -> None:
        self._edits, self._publish = Edits(subject, publish), publish
        self._waiting: dict[FunctionType, tuple[CodeType, CodeType, Any]] = {}  # stub, code, keyword defaults
        self.trying = False

    def load(self) -> bool:
        """Whether any code changed."""
        self.stop_waiting()
        self._edits.keep()
        functions = [each for each in gc.get_objects() if type(each) is FunctionType]
        before = {
            each: each.__code__ for each in functions if author_of_file(each.__code__.co_filename) == "user"
        }
        if not self._edits.load():
            return False
        running = {id(frame.f_code) for frame, _ in traceback.walk_stack(sys._getframe())}
        for function, old in before.items():
            if (old.co_code, old.co_consts, old.co_names) == _body(function):
                continue
            if id(old) in running:
                text = f"`{old.co_qualname}` is running, so its edit takes effect at its next call."
                self._publish(Message(text, "warning"))
            self._wait_for(function)
        return True

    def stop_waiting(self) -> None:
        for function in list(self._waiting):
            self._restore(function)

    def _wait_for(self, function: FunctionType) -> None:
        code, scope = function.__code__, dict[str, Any]()
        exec(compile(_STUB.format(cells=", ".join(code.co_freevars)), __file__, "exec"), scope)
        stub = scope["around"](*code.co_freevars).__code__
        self._waiting[function] = stub, code, function.__kwdefaults__
        trial: Callable[..., Any] = never_compiled(lambda args, kwargs: self._call(function, args, kwargs))
        function.__code__, function.__kwdefaults__ = stub, {"cgtop_trial": trial}

    def _restore(self, function: FunctionType) -> None:
        stub, code, defaults = self._waiting.pop(function)
        if function.__code__ is stub:  # otherwise the edit was taken back
            function.__code__ = code
        if "cgtop_trial" in (function.__kwdefaults__ or ()):
            function.__kwdefaults__ = defaults

    def _call(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._restore(function)
        if not self.trying:
            self.trying = True
            try:
                with unfollowed(ops=1), suppress(TrialOver):
                    copies = map_tensors(_copy, (args, kwargs))
                    self._edits.try_out(lambda: function(*copies[0], **copies[1]))
            finally:
                self.trying = False
            if any(each.__code__ is not stub for each, (stub, _, _) in self._waiting.items()):
                self.stop_waiting()
        return function(*args, **kwargs)


def _body(function: FunctionType) -> tuple[Any, ...]:
    code = function.__code__
    return code.co_code, code.co_consts, code.co_names


def _copy(tensor: Tensor) -> Tensor:
    """A backward in the trial must not free the real one's history."""
    return tensor.detach().requires_grad_().clone() if tensor.grad_fn is not None else tensor
