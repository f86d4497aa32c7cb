"""The engine as a library object."""

import atexit
import inspect
import queue
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

from torch import nn
from torch.optim import Optimizer

from ..checkpoints.settings import described, name_of
from ..config.schema import LossScale
from ..control.background import Background
from ..control.devices import choose_device, working_on
from ..data.source import Loading, Source
from ..data.sources import source_of
from ..protocol.commands import Command
from ..protocol.driver import Sink
from ..protocol.events import ENDED, Event, Status, StatusChanged
from ..stepping.peers import Peers
from .loop import Loop
from .objective import Objective
from .options import Options
from .parts import Parts, Validation, placed

_EXIT_SECONDS = 30


class EventQueue:
    """A Sink in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def publish(self, event: Event) -> None:
        self.events.put(event)

    def flush(self) -> None:
        pass


def _source(data: Any, loading: Loading) -> Source:
    again = data if inspect.isroutine(data) or (callable(data) and not hasattr(data, "__iter__")) else None
    return source_of(data if again is None else again(), loading, again)


def _stop(reference: "weakref.ref[Engine]") -> None:
    if (engine := reference()) is not None:
        engine.send(Command("stop"))
        engine.join(_EXIT_SECONDS)


class Engine(Background):
    """Trains `model` in a background thread, sealing its step or following it.

    `data` is any iterable of batches, a function that gives one for each epoch, or, with `batch_size`, a
    Dataset. Further keywords are the config's: steps, epochs, mode, precision, loss_scale, graph,
    checkpoint, clip_grad_norm, accumulate and channels_last. Leave the model alone until the engine is
    paused or has ended. Checkpoints go under `folder`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        data: Any,
        *,
        loss: Callable[..., Any] | None = None,
        step: Callable[..., Any] | None = None,
        scheduler: Any = None,
        interval: Literal["step", "epoch"] = "step",
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        validation_data: Any = None,
        validate_every: int | None = None,
        device: str = "auto",
        folder: Path | None = None,
        resume: bool = False,
        sink: Sink | None = None,
        **options: Any,
    ) -> None:
        if options.get("precision") == "fp16":
            options.setdefault("loss_scale", LossScale())
        settings, where = Options(**options), choose_device(str(device))
        source = _source(data, Loading(batch_size, shuffle, seed=seed))
        validation = None
        if validation_data is not None:
            validation = Validation(_source(validation_data, Loading(batch_size)), validate_every)
        if settings.checkpoint.best is not None and validation is None:
            raise ValueError("checkpoint.best follows a validation metric, so it needs `validation_data`")
        recorded = described(
            {"model": name_of(model), "loss": name_of(loss), "step": name_of(step), "data": name_of(data)}
            | {"batch_size": batch_size, "shuffle": shuffle, "seed": seed}
            | {
                key: getattr(settings, key)
                for key in ("precision", "loss_scale", "accumulate", "clip_grad_norm")
            }
        )

        def job() -> Status:
            control = self.new_control(wants_graph=settings.mode == "graph")
            if device == "auto":
                control.notice_unusable_gpu(where)
            with working_on(where):
                objective = placed(Objective(model, loss, step), where, settings.channels_last)
                if optimizer.state:
                    optimizer.load_state_dict(optimizer.state_dict())  # moves it to the parameters' device
                parts = Parts(
                    where, objective, objective, optimizer, source, scheduler, interval == "step", validation
                )
                return Loop(parts, settings, control, Peers(), resume=resume, settings=recorded).run()

        super().__init__(job, sink or EventQueue(folder))

    def start(self) -> Self:
        atexit.register(_stop, weakref.ref(self))  # torch aborts if Python ends under a running thread
        return super().start()

    def events(self) -> Iterator[Event]:
        """Each event as it comes, up to the status that ends the run. Only without a `sink` of your own."""
        if not isinstance(self.sink, EventQueue):
            raise RuntimeError("this engine's events go to the sink that it was given")
        while self.outcome is None or not self.sink.events.empty():
            yield (event := self.sink.events.get())
            if isinstance(event, StatusChanged) and event.status in ENDED:
                self.join()
                return
