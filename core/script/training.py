"""A script's training, as a run: its steps, their metrics, and a viewer's commands."""

from collections import deque
from collections.abc import Callable

from torch.optim.optimizer import register_optimizer_step_post_hook

from ..control.run_control import RunControl
from ..protocol import events as ev
from ..protocol.commands import Command
from ..protocol.driver import Sink
from ..stepping.peers import Peers


class ScriptTraining:
    """Make it once the script has imported torch. `stop` raises KeyboardInterrupt between two steps."""

    def __init__(
        self,
        sink: Sink | None,
        commands: deque[Command],
        *,
        wants_graph: bool = True,
        after_step: Callable[[int], None] = lambda steps: None,
    ) -> None:
        """Only the first rank has a `sink`. `after_step` is given the count, on the training thread."""
        self.control = RunControl(sink, wants_graph=wants_graph, commands=commands)
        self._after_step = after_step

    def start(self) -> None:
        self._hook = register_optimizer_step_post_hook(lambda *_: self._step_ended())
        self.control.start()

    def finish(self, error: BaseException | None) -> ev.StatusChanged:
        """Leave torch as it was. Gives the status of a run that ends in `error`, to be published."""
        self._hook.remove()
        return self.control.finish(error)

    def _step_ended(self) -> None:
        control = self.control
        control.rows.close()
        self._after_step(control.position)
        control.attend(Peers())
        if control.stopping:
            raise KeyboardInterrupt
