"""Lightning checkpoints in a run's folder, with what the run needs beside them to go on."""

import io
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..protocol.driver import Sink
from ..stepping.guest import GuestStep
from ..stepping.peers import Peers
from ..training import checkpoint_files as files
from ..training import randomness, saving

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


def save(content: dict[str, Any], guest: GuestStep, sink: Sink | None, keep: int) -> None:
    """All ranks call together. A checkpoint that cannot be written is a warning: training goes on."""
    totals, alone = guest.run.rows.totals, Peers()  # only the first rank has a folder, and it has all weights
    generators = guest.peers.gather(randomness.get_states(guest.subject.device))
    if sink is None or sink.folder is None:
        return
    weights = (each for module in guest.subject.modules() for each in module.parameters())
    if not saving.worth_saving(weights, totals.step, sink, alone):
        return
    for key in (key for key in _HYPERPARAMETERS if key in content and not _readable(content[key])):
        del content[key]
    content |= saving.header(totals)
    content |= {"lr_factors": [each.factor for each in guest.optimizers], "generators": generators}
    path = sink.folder / files.FOLDER / f"step-{totals.step}.pt"
    saving.store(partial(files.write_durably, content), path, totals.step, keep, sink, alone)


class Saved:
    """The run's own part of a checkpoint."""

    def __init__(self, path: Path) -> None:
        content = files.read(path)
        if "lr_factors" not in content:
            raise files.CheckpointError(f"{path} is not from a run of a LightningModule.")
        self.path = path
        self.totals = saving.totals_in(content)
        self.epochs_done: int | None = content["epochs_done"]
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
