"""`checkpoint.best`: whether a validation beats the one that `best.pt` was saved with."""

import math
from pathlib import Path

from ..config.errors import did_you_mean, listed, quote
from ..protocol.driver import Sink
from ..protocol.events import Message
from ..protocol.ranking import Criterion
from . import files

_NAMES_SHOWN = 12


class Best:
    """The first rank's counts. Among equals the earliest stays, and what is not finite never wins."""

    def __init__(self, criterion: str, sink: Sink) -> None:
        self.criterion, self._sink = Criterion.parse(criterion), sink
        self._to_beat = math.inf
        self._told: set[str] = set()

    def resume(self, run_folder: Path, step: int) -> None:
        """The file has its own validation, so that no crash can leave the two at odds."""
        if (path := files.best_checkpoint(run_folder)) is None:
            return
        try:
            content = files.read(path)
        except files.CheckpointError as error:
            self._warn(f"{error} The next validation replaces it.")
            return
        self._to_beat = self._cost(content.get("validation", {}))
        if Criterion.parse(before := content.get("best", "")) != self.criterion:
            fate = "the next validation" if self._to_beat == math.inf else "the first that beats it"
            self._warn(
                f"`checkpoint.best` changed from {quote(before)} to {quote(self.criterion)}. "
                f"{files.BEST}, of step {content['step']:,}, stays until {fate}."
            )
        elif content["step"] > step:
            text = (
                f"{files.BEST} is of step {content['step']:,}, which is trained again. It stays until beaten."
            )
            self._sink.publish(Message(text))

    def beaten(self, step: int, metrics: dict[str, float]) -> bool:
        name = self.criterion.metric
        if name not in metrics:
            more = " among others" if len(metrics) > _NAMES_SHOWN else ""
            known = f"{listed(list(metrics)[:_NAMES_SHOWN])}{more}" if metrics else "no metrics"
            hint = did_you_mean(name, metrics)
            self._refuse("missing", step, f"it has no {quote(name)}, and reports {known}.{hint}")
        elif not math.isfinite(metrics[name]):
            self._refuse("not finite", step, f"{quote(name)} is {metrics[name]}.")
        return self._cost(metrics) < self._to_beat

    def kept(self, step: int, metrics: dict[str, float], path: Path) -> None:
        self._to_beat, name = self._cost(metrics), self.criterion.metric
        self._sink.publish(
            Message(f"Best {quote(name)} so far, {metrics[name]:.4g} at step {step:,}: {path}")
        )

    def _cost(self, metrics: dict[str, float]) -> float:
        return self.criterion.cost(metrics.get(self.criterion.metric))

    def _refuse(self, topic: str, step: int, why: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._warn(f"`checkpoint.best` cannot keep the validation of step {step:,}: {why}")

    def _warn(self, text: str) -> None:
        self._sink.publish(Message(text, "warning"))
