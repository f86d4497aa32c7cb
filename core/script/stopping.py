"""`stop` raises where the next step begins, so that the script has counted and logged the last one."""

from collections.abc import Callable, Iterable

from torch import nn
from torch.jit import ScriptModule
from torch.utils.hooks import RemovableHandle

from ..control.run_control import RunControl
from ._torch import never_compiled


class Stopper:
    """A step begins with a batch from a loader, a call of a module, or else a backward."""

    def __init__(self, control: RunControl, between_steps: Callable[[], bool]) -> None:
        self._control, self._between_steps = control, between_steps
        self.error: type[BaseException] = KeyboardInterrupt
        self.armed = False
        self._hooks: list[RemovableHandle] = []

    def arm(self, models: Iterable[nn.Module]) -> None:
        if self.armed:  # a whole step has passed with no such place in it
            self.stop()
        self.armed = True
        hook = never_compiled(lambda *_: self.stop_if_between())
        plain = (part for model in models for part in model.modules() if not isinstance(part, ScriptModule))
        self._hooks = [part.register_forward_pre_hook(hook, prepend=True) for part in plain]

    def stop_if_between(self) -> None:
        if self.armed and self._between_steps():
            self.stop()

    def stop(self) -> None:
        """Once: the script may catch it, and train on."""
        self.disarm()
        self._control.stopping = self._control.paused = False
        raise self.error

    def disarm(self) -> None:
        self.armed = False
        while self._hooks:
            self._hooks.pop().remove()
