"""Save all that a run needs to go on bit for bit, and load it again."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints import files, saving, shards, soundness
from ..checkpoints.files import CheckpointError
from ..checkpoints.settings import Settings
from ..checkpoints.weights import mismatch
from ..config.schema import Checkpoint
from ..data import randomness
from ..data.feeder import Feeder
from ..protocol.driver import Sink
from ..protocol.events import Message
from ..protocol.state import Totals
from ..stepping.peers import Peers
from .lr_table import LrTable
from .parts import Parts
from .scaler import Scaler

_OTHER_SETTINGS = (
    "The optimizer's or scheduler's settings differ from the checkpoint's, and the checkpoint's are used. "
    "To change them, use `cgtop ctl RUN lr VALUE`, or start a new run with `init_from`."
)
_OTHER_DATA = "An epoch has another number of batches than it had at the checkpoint, so this one starts over."


def export_weights(
    run_folder: Path, output: Path, warn: files.Warn = files.to_stderr, *, best: bool = False
) -> int:
    """Write the latest readable checkpoint's state dict, which loads into the plain model. Gives its step."""
    path = files.best_checkpoint(run_folder) if best else None
    if best and path is None:
        raise FileNotFoundError(
            f"{run_folder.name} has no best checkpoint. That takes `checkpoint.best`, and a validation."
        )
    if not best and not files.listed_checkpoints(run_folder):
        raise FileNotFoundError(f"{run_folder.name} has no checkpoint yet.")
    try:
        step, weights = files.weights_and_step(path, warn) if path else files.latest_weights(run_folder, warn)
    except CheckpointError as error:
        raise FileNotFoundError(str(error)) from error
    files.write_in_place_of(weights, output)
    return step


class LastValidation(NamedTuple):
    step: int = 0  # of the last whole validation
    owed: bool = False  # a later one has begun


class Checkpoints:
    """With several ranks, all call together, and the run folder must be on a disk that all can reach."""

    def __init__(
        self,
        parts: Parts,
        scaler: Scaler,
        lr_table: LrTable,
        feeder: Feeder,
        wanted: Checkpoint,
        sink: Sink,
        peers: Peers,
        settings: Settings,
    ) -> None:
        self._parts, self._scaler, self._lr_table, self._feeder = parts, scaler, lr_table, feeder
        self._sink, self._peers = sink, peers
        self._keeper = saving.Keeper(sink, wanted.keep, peers, settings, wanted.best)
        self.folder = self._keeper.folder
        if self.folder is not None:
            self._keeper.by_design = soundness.census(parts.objective, peers)

    def is_best(self, step: int, metrics: dict[str, float]) -> bool:
        """Whether to `save` this validation's step `best_with` its metrics."""
        if self._keeper.best is None or self.folder is None:
            return False
        return self._peers.gather(self._peers.rank == 0 and self._keeper.best.beaten(step, metrics))[0]

    def save(
        self, totals: Totals, validated: LastValidation, best_with: dict[str, float] | None = None
    ) -> None:
        """A checkpoint that cannot be written is a warning: training goes on."""
        parts, applied = self._parts, totals.step - totals.skipped
        self._lr_table.show(applied)
        own = {"data": self._feeder.state_dict(), "rng": randomness.get_states(parts.device)}
        content = {
            "validated": validated.step,
            "validation_owed": validated.owed,
            "optimizer_kind": type(parts.optimizer).__name__,
            "scaler": {"scale": self._scaler.scale.item(), "streak": self._scaler.streak.item()},
            "schedule": self._lr_table.state_dict(applied),
            "ranks": self._peers.gather(own),
        }
        write = partial(self._write, content)
        self._keeper.save(
            write, totals, parts.objective, [parts.optimizer], sharded=parts.sharded, best_with=best_with
        )

    def require(self, step: int) -> None:
        """After the last `save`: raises if the run would end without its last step on disk."""
        if self.folder is not None and step and (problem := self._keeper.unsaved(step)):
            raise CheckpointError(problem)

    def resume(self) -> tuple[Totals, LastValidation]:
        """Load the latest checkpoint that can be read, if there is any."""
        if (latest := self._keeper.latest()) is None:
            return Totals(), LastValidation()
        path, content = latest
        if "ranks" not in content:
            raise CheckpointError(f"{path} is from a run of a LightningModule, and this model is none.")
        if (ranks := len(content["ranks"])) != self._peers.size or path.is_dir() != self._parts.sharded:
            raise CheckpointError(
                f"{path} was written by {ranks} {'sharded ' * path.is_dir()}rank{'s' * (ranks > 1)}. "
                "Resume it the same way, or start a new run with `init_from`."
            )
        saved_kinds = content["optimizer_kind"], content["schedule"]["kind"]
        for old, new in zip(
            saved_kinds, (type(self._parts.optimizer).__name__, self._lr_table.kind), strict=True
        ):
            if old != new:
                raise CheckpointError(
                    f"{path} was trained with {old}, and this run has {new}. "
                    "To keep only the weights, start a new run with `init_from`."
                )
        if self._parts.sharded:
            shards.load(self._parts.objective, self._parts.optimizer, path, self._peers)
        else:
            self._load_whole(path, content)
        if self._scaler.enabled:
            self._scaler.scale.fill_(content["scaler"]["scale"])
            self._scaler.streak.fill_(content["scaler"]["streak"])
        if content["schedule"]["origin"] != self._lr_table.origin:
            self._sink.publish(Message(_OTHER_SETTINGS, "warning"))
        self._lr_table.load_state_dict(content["schedule"])
        own = content["ranks"][self._peers.rank]
        if not self._feeder.load_state_dict(own["data"]):
            self._sink.publish(Message(_OTHER_DATA, "warning"))
        randomness.set_states(own["rng"], self._parts.device)
        totals = saving.totals_in(content)
        self._keeper.resumed(path, content)
        return totals, LastValidation(content["validated"], content.get("validation_owed", False))

    def _write(self, content: dict[str, Any], record: dict[str, Any], path: Path) -> None:
        parts, content = self._parts, record | content
        if parts.sharded:
            shards.save(parts.objective, parts.optimizer, path, self._peers)
        else:
            content |= parts.objective.weights()
            content["optimizer"] = files.without_numpy(parts.optimizer.state_dict())
        if self._peers.rank == 0:
            files.write_durably(content, path / files.RUN_FILE if parts.sharded else path)

    def _load_whole(self, path: Path, content: dict[str, Any]) -> None:
        for name, expected in self._parts.objective.weights().items():
            if problem := mismatch(expected, content[name]):
                raise CheckpointError(f"{path} does not fit the {name}: {problem}.")
        self._parts.objective.load_weights(content)
        try:
            self._parts.optimizer.load_state_dict(content["optimizer"])
        except ValueError as error:
            raise CheckpointError(f"{path} does not fit the optimizer: {error}.") from error
