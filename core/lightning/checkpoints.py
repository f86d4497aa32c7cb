"""Lightning checkpoints in a run's folder, with what the run needs beside them to go on."""

import io
from pathlib import Path
from typing import Any

import torch

from ..protocol.driver import Sink
from ..protocol.events import Checkpointed, Message
from ..protocol.state import Totals
from ..stepping.guest import GuestStep
from ..training import checkpoint_files as files
from ..training import randomness

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


def save(content: dict[str, Any], guest: GuestStep, sink: Sink | None, keep: int) -> None:
    """All ranks call together. A checkpoint that cannot be written is a warning: training goes on."""
    totals, publish = guest.run.rows.totals, guest.run.publish
    generators = guest.peers.gather(randomness.get_states(guest.subject.device))
    if sink is None or sink.folder is None:
        return
    weights = (each for module in guest.subject.modules() for each in module.parameters())
    if not all(bool(each.isfinite().all()) for each in weights):
        why = "the weights are not finite, and it would replace a sound one"
        publish(Message(f"No checkpoint at step {totals.step:,}: {why}.", "warning"))
        return
    for key in (key for key in _HYPERPARAMETERS if key in content and not _readable(content[key])):
        del content[key]
    content |= {
        "cgtop_format": files.FORMAT,
        "step": totals.step,
        "skipped": totals.skipped,
        "graph_steps": totals.graph_steps,
        "lr_factors": [each.factor for each in guest.optimizers],
        "generators": generators,
    }
    sink.flush()  # a resumed run reports only later steps, so the journal must hold these
    path = sink.folder / files.FOLDER / f"step-{totals.step}.pt"
    partial = path.with_name(files.PARTIAL)
    try:
        path.parent.mkdir(exist_ok=True)
        files.write_durably(content, partial)
        files.commit(partial, path, keep)
    except (OSError, RuntimeError) as error:
        files.remove(partial)
        why = str(error.__context__ or error).splitlines()[0]
        publish(Message(f"No checkpoint at step {totals.step:,}: {why}.", "warning"))
    else:
        publish(Checkpointed(totals.step, str(path)))


class Saved:
    """The run's own part of a checkpoint."""

    def __init__(self, path: Path) -> None:
        content = files.read(path)
        if "lr_factors" not in content:
            raise files.CheckpointError(f"{path} is not from a run of a LightningModule.")
        self.path = path
        self.totals = Totals(content["step"], content["skipped"], content["graph_steps"])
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
