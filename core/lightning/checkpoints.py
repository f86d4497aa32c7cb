"""Lightning checkpoints in a run's folder, with what the run needs beside them to go on."""

import io
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..checkpoints import files, saving, soundness
from ..control.guest import GuestStep
from ..control.run_control import RunControl
from ..data import randomness
from ..protocol.driver import Sink
from ..stepping.peers import Peers

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_keepers: "WeakKeyDictionary[RunControl, saving.Keeper]" = WeakKeyDictionary()


def save(content: dict[str, Any], guest: GuestStep, sink: Sink | None, keep: int) -> None:
    """For a fit that saves only on request. All ranks call together."""
    modules = list(guest.subject.modules())
    module = max(modules, key=lambda each: sum(1 for _ in each.modules()))  # the one that holds the others
    if sink is not None and guest.run not in _keepers:
        keeper = _keepers[guest.run] = saving.Keeper(sink, keep, Peers())
        # The first checkpoint replaces none, so its infinities can pass as meant.
        keeper.by_design = {
            name: (0, count) for name, (_, count) in soundness.census(module, Peers()).items()
        }
    save_with(_keepers.get(guest.run), content, guest, module)


def save_with(
    keeper: saving.Keeper | None,
    content: dict[str, Any],
    guest: GuestStep,
    module: nn.Module,
    best_with: dict[str, float] | None = None,
) -> None:
    """All ranks call together. Only the first has a folder, and it has all weights."""
    generators = guest.peers.gather(randomness.get_states(guest.subject.device))
    if keeper is None or keeper.folder is None:
        return
    for key in (key for key in _HYPERPARAMETERS if key in content and not _readable(content[key])):
        del content[key]
    content |= {"lr_factors": [each.factor for each in guest.optimizers], "generators": generators}

    def write(record: dict[str, Any], path: Path) -> None:
        files.write_durably(files.without_numpy(content) | record, path)

    keeper.save(write, guest.run.rows.totals, module, guest.subject.optimizers, best_with=best_with)


class Saved:
    """The run's own part of a checkpoint."""

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        if "lr_factors" not in content:
            raise files.CheckpointError(f"{path} is not from a run of a LightningModule.")
        self.path = path
        self.totals = saving.totals_in(content)
        self.epochs_done: int | None = content["epochs_done"]
        self.epoch: int = content["epoch"] if self.epochs_done is None else self.epochs_done
        self.validation_owed: bool = content.get("validation_owed", False)
        self.record = {key: content[key] for key in saving.RECORD if key in content}
        self.lr_factors: list[float] = content["lr_factors"]
        self.generators: list[dict[str, Any]] = content["generators"]  # by rank


def _readable(value: object) -> bool:
    """Checkpoints are read without running any pickled code, and one odd object would spoil the file."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception:
        return False
    return True
