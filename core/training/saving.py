"""What every driver does when it saves a checkpoint. One that cannot be saved is only a warning."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from ..graphs._torch import local_part
from ..protocol.driver import Sink
from ..protocol.events import Checkpointed, Message
from ..protocol.state import Totals
from ..stepping.peers import Peers
from . import checkpoint_files as files

CHECKPOINT_SECONDS = 600  # between two checkpoints, unless `checkpoint.every` is set


def header(totals: Totals) -> dict[str, Any]:
    return {
        "cgtop_format": files.FORMAT,
        "step": totals.step,
        "skipped": totals.skipped,
        "graph_steps": totals.graph_steps,
    }


def totals_in(content: dict[str, Any]) -> Totals:
    return Totals(content["step"], content["skipped"], content["graph_steps"])


def worth_saving(weights: Iterable[Tensor], step: int, sink: Sink, peers: Peers) -> bool:
    """All of `peers` call together."""
    sound = all(peers.gather(all(bool(local_part(each).isfinite().all()) for each in weights)))
    if not sound:
        _warn(sink, step, "the weights are not finite, and it would replace a sound one")
    return sound


def store(write: Callable[[Path], None], path: Path, step: int, keep: int, sink: Sink, peers: Peers) -> None:
    """`write` fills the path that it is given, which the first of `peers` then renames to `path`."""
    sink.flush()  # a resumed run reports only later steps, so the journal must hold these
    partial, first = path.with_name(files.PARTIAL), peers.rank == 0
    try:
        if first:
            partial.parent.mkdir(exist_ok=True)
            files.remove(partial)
        write(partial)
        if first:
            files.commit(partial, path, keep)
    except (OSError, RuntimeError) as error:
        files.remove(partial)
        _warn(sink, step, str(error.__context__ or error).splitlines()[0])
        return
    sink.publish(Checkpointed(step, str(path)))
    if first and (names := files.unloadable(path)):
        problem = f"This checkpoint cannot be resumed: it holds {', '.join(names)}."
        sink.publish(Message(f"{problem} Keep only tensors and plain values in the state dicts.", "warning"))


def _warn(sink: Sink, step: int, why: str) -> None:
    sink.publish(Message(f"No checkpoint at step {step:,}: {why}.", "warning"))
