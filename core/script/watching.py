"""`watch` in a script that cgtop runs: it adds to the script's run, and opens none of its own."""

from typing import Any

from torch import Tensor

from ..own_loop.inside import after_the_call
from ..own_loop.run import Run, Stop
from ..protocol import events as ev
from ..runs.plain_values import plain_config
from ..stepping.following import unfollowed
from .boundaries import Boundaries


class JoinedRun(Run):
    """A checkpoint is the script's own function, so commands wait for one of its `log` calls, or a batch."""

    def __init__(self, boundaries: Boundaries, *args: Any) -> None:
        self._at = boundaries
        super().__init__(*args)

    def _open(self, name: str | None, config: object) -> None:
        at = self._at
        self.control = at.control
        self.folder = None if at.control.sink is None else at.control.sink.folder
        self.name = name if self.folder is None else self.folder.name
        if config is not None:
            at.control.publish(ev.Provenance(config=plain_config(config)))
        at.stopper.error, at.obeys_after_steps = Stop, self._save is None
        if self._steps is not None:
            at.total_is_known = True
            at.set_total(at.steps.count + self._steps)

    @after_the_call
    def log(self, metrics: dict[str, Any] | None = None, /, **named: Any) -> None:
        self._check(metrics := named if metrics is None else {**metrics, **named})
        at, rows = self._at, self.control.rows
        with unfollowed(ops=0):
            values = {k: rows.scalar(v) if isinstance(v, Tensor) else float(v) for k, v in metrics.items()}
            by_hand = at.steps.shows_no_steps
            at.steps.log(values, replaces=True)
            if by_hand:
                at.step_by_hand()
        if not at.in_guest:
            at.pass_if_due()
            at.attend_if_asked()
            if by_hand:
                at.stopper.stop_if_between()

    @after_the_call
    def log_validation(self, metrics: dict[str, Any] | None = None, /, **named: Any) -> None:
        self._check(metrics := {**(metrics or {}), **named})
        values = {
            name: float(value) for name, value in metrics.items() if name != "step" or "step" not in named
        }
        self._at.steps.log_validation(values)

    def close(self, error: BaseException | None) -> None:
        Run.current, self.control.checkpoint = None, None
        self._at.stopper.error, self._at.obeys_after_steps = KeyboardInterrupt, True
