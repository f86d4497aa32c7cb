"""What every driver does to save a checkpoint, to drop older ones, and to find the one to resume from."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..protocol.driver import Sink
from ..protocol.events import Checkpointed, Message
from ..protocol.state import Totals
from ..stepping.peers import PeerLost, Peers
from . import files, soundness
from .best import Best
from .files import CheckpointError
from .settings import Settings, changes

CHECKPOINT_SECONDS = 600  # between two checkpoints, unless `checkpoint.every` is set
RECORD = ("step", "settings", "by_design", "flaw", "sound")  # what `resumed` reads

Write = Callable[[dict[str, Any], Path], None]


def totals_in(content: dict[str, Any]) -> Totals:
    followed = content.get("followed_steps", 0)  # version 0.1.0 followed none
    return Totals(content["step"], content["skipped"], content["graph_steps"], followed_steps=followed)


def nothing_left(step: int) -> Message:
    return Message(
        f"Nothing to train: the run is at step {step:,}, past the end that the config asks for. "
        "Raise `steps` or `epochs` to go on.",
        "warning",
    )


class Keeper:
    """One run's checkpoints. All of `peers` call together, and the first one's `folder` counts.

    A checkpoint is sound if nothing in it has stopped being finite, its last step trained, and it loads.
    The last sound one stays, whatever `keep` is, until there is another.
    """

    def __init__(
        self, sink: Sink, keep: int, peers: Peers, settings: Settings | None = None, best: str | None = None
    ) -> None:
        """`best` is as `checkpoint.best` spells it."""
        self._sink, self._keep, self._peers, self._settings = sink, keep, peers, settings or {}
        self.folder = peers.gather(sink.folder)[0]
        self.best = None if best is None else Best(best, sink)
        self.by_design: soundness.Census = {}
        self._sound: list[int] = []  # steps; several if it is not known which of them is the sound one
        self._resumable: int | None = None  # the step of the latest that loads
        self._stored: int | None = None
        self._problem = ""  # of the last attempt
        self._told: set[str] = set()  # since the last sound one

    def latest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that can be read, and its content. Call `resumed` once it is loaded."""
        found, problem, content = None, "", None
        if self._peers.rank == 0 and self.folder and files.listed_checkpoints(self.folder):
            try:
                found, content = files.newest_readable(self.folder, files.read, self._warn)
            except CheckpointError as error:
                problem = str(error)
        found, problem = self._peers.gather((found, problem))[0]
        if problem:
            raise CheckpointError(problem)
        return None if found is None else (found, content or files.read(found, checked=False))

    def resumed(self, path: Path, content: dict[str, Any]) -> None:
        assert self.folder is not None
        self._stored = self._resumable = content["step"]
        self.by_design |= content.get("by_design", {})
        if self._peers.rank == 0:
            for moved in files.set_aside_after(
                path
            ):  # or they would count as the newest, and prune good ones
                self._warn(f"The checkpoint that cannot be read is now {moved}.")
            if self.best:
                self.best.resume(self.folder, content["step"])
        self._sound = content.get("sound", [step for step, _ in files.listed_checkpoints(self.folder)])
        if flaw := content.get("flaw"):
            self._warn(f"In the checkpoint of step {content['step']:,}, {flaw}.{self._last_sound()}")
        if changed := changes(content.get("settings", {}), self._settings):
            self._warn(f"Since the checkpoint of step {content['step']:,}, {'; '.join(changed)}.")

    def save(
        self,
        write: Write,
        totals: Totals,
        module: nn.Module,
        optimizers: Iterable[Optimizer],
        *,
        sharded: bool = False,
        best_with: dict[str, float] | None = None,
    ) -> None:
        """`write` puts the given keys and its own at the given path. A failure is a warning.

        `best_with` is a validation that `best` has found better, and makes this the best checkpoint.
        """
        assert self.folder is not None
        step = totals.step
        flaw, ruined = soundness.judge(module, optimizers, self.by_design, self._peers)
        if best_with and flaw:
            return self._warn(f"Step {step:,} is not kept as the best: {flaw}.")
        if ruined or (flaw and self._sound == [step]):
            return self._failed(step, flaw)
        # Just after a resume no step has been seen, and the checkpoint's own verdict holds.
        lost = soundness.last_step_lost(totals) if totals.latest else step not in self._sound
        sound = not any(self._peers.gather(lost)) and not flaw
        record = {
            "cgtop_format": files.FORMAT,
            "step": step,
            "skipped": totals.skipped,
            "graph_steps": totals.graph_steps,
            "followed_steps": totals.followed_steps,
            "settings": self._settings,
            "by_design": self.by_design,
            "flaw": flaw,
            "sound": [step] if sound else self._sound,
        }
        if best_with:
            return self._save_best(write, record, best_with)
        path = self.folder / files.FOLDER / f"step-{step}{'' if sharded else '.pt'}"
        try:
            foreign = self._store(lambda partial: write(record, partial), path, self._resumable == step)
        except CheckpointError as error:
            return self._failed(step, str(error))
        self._stored = step
        self._sink.publish(Checkpointed(step, str(path)))
        if foreign:
            self._warn(
                f"This checkpoint cannot be resumed: it holds {foreign}. "
                "Keep only tensors and plain values in the state dicts."
            )
        else:
            self._resumable = step
            if sound:
                self._sound, self._told = [step], set()
        if flaw:
            self._warn_once(flaw, f"At step {step:,}, {flaw}. It is saved as it is.{self._last_sound()}")
        if self._peers.rank == 0:
            spared = files.prune(self.folder, self._keep, {step, self._resumable, *self._sound})
            if not (flaw or foreign) and set(spared) & set(self._sound):
                why = f"Step {step:,} was skipped, or its loss was not finite."
                self._warn_once("lost", why + self._last_sound())
        return None

    def unsaved(self, step: int) -> str:
        """Why a run that ends at `step` has failed, if its last `save` left it without that step."""
        if self._stored == step:
            return ""
        left = "It has none." if self._stored is None else f"Its latest is from step {self._stored:,}."
        return f"The run ended at step {step:,} without a checkpoint: {self._problem}. {left}"

    def _save_best(self, write: Write, record: dict[str, Any], metrics: dict[str, float]) -> None:
        assert self.folder is not None and self.best is not None
        step, path = record["step"], self.folder / files.FOLDER / files.BEST
        record |= {"best": str(self.best.criterion), "validation": metrics}
        try:
            self._store(lambda partial: write(record, partial), path, must_load=True)
        except CheckpointError as error:
            self._warn(f"Step {step:,} is not kept as the best: {error}.")
        else:
            self.best.kept(step, metrics, path)

    def _store(self, write: Callable[[Path], None], path: Path, must_load: bool) -> str:
        """Gives the classes in the checkpoint that would keep it from loading."""
        self._sink.flush()  # a resumed run reports only later steps, so the journal must hold these
        partial, first, foreign = path.with_name(files.PARTIAL), self._peers.rank == 0, []

        def clear() -> None:
            partial.parent.mkdir(exist_ok=True)
            files.remove(partial)

        def commit() -> None:
            foreign.extend(files.unloadable(partial))
            if foreign and must_load:
                raise CheckpointError(f"it holds {', '.join(foreign)}, and could not be resumed")
            files.commit(partial, path)

        try:
            self._together(clear if first else None)
            self._together(lambda: write(partial))
            self._together(commit if first else None)
        finally:
            if first:
                files.remove(partial)
        return ", ".join(self._peers.gather(foreign)[0])

    def _together(self, work: Callable[[], None] | None) -> None:
        """If it fails on one rank, all raise."""
        problem = ""
        try:
            if work is not None:
                work()
        except PeerLost:
            raise
        except Exception as error:  # pickling the user's state may raise anything
            problem = files.reason(error)
        if problem := next(filter(None, self._peers.gather(problem)), ""):
            raise CheckpointError(problem)

    def _last_sound(self) -> str:
        if len(self._sound) != 1:
            return " The checkpoints from before the resume stay." if self._sound else ""
        return f" The last sound checkpoint, of step {self._sound[0]:,}, stays."

    def _failed(self, step: int, why: str) -> None:
        self._problem = why
        self._warn(f"No checkpoint at step {step:,}: {why}.")

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._warn(text)

    def _warn(self, text: str) -> None:
        self._sink.publish(Message(text, "warning"))
