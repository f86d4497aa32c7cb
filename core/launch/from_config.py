"""From a config to a driver."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ..checkpoints import settings
from ..config.errors import ConfigError
from ..config.schema import Config
from ..control.background import Background, Inbox
from ..control.devices import choose_device, working_on
from ..control.gpu_problem import report_unusable_gpu
from ..control.ranks import joined, local_rank
from ..data.randomness import derived_seed, seed_all
from ..engine.loop import Loop
from ..engine.options import Options
from ..engine.parts import Parts, Validation
from ..protocol.driver import Sink
from ..protocol.events import Message, Phase, Status
from ..stepping.peers import Peers
from . import transforms
from .building import build_model, build_objective, build_optimizer, build_source


def launch(config: Config, sink: Sink, *, resume: bool = False) -> Background:
    """Not started yet. Everything is built in the driver's own thread."""

    def job() -> Status:
        device, model = begin(config, sink)
        with working_on(device):
            if is_lightning(model):
                from .lightning.fit import fit

                return fit(config, model, device, sink, driver.inbox.take, driver.abandon, resume=resume)
            with assembled(config, model, device, sink, driver.inbox, driver.abandon, resume) as loop:
                return loop.run()

    driver = Background(job, sink)
    return driver


def begin(config: Config, sink: Sink) -> tuple[torch.device, nn.Module]:
    sink.publish(Phase("building", "the model"))
    try:
        device = choose_device(config.device, local_rank())
    except ValueError as error:
        raise ConfigError(config.place("device"), str(error)) from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if config.device == "auto":
        report_unusable_gpu(device, sink.publish, local_rank())
    return device, build_model(config, lambda text: sink.publish(Message(text, "warning")))


def is_lightning(model: nn.Module) -> bool:
    packages = (sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning"))
    return any(package and isinstance(model, package.LightningModule) for package in packages)


@contextmanager
def assembled(
    config: Config,
    model: nn.Module,
    device: torch.device,
    sink: Sink,
    inbox: Inbox,
    on_lost: Callable[[str], None],
    resume: bool = False,
) -> Iterator[Loop]:
    """Inside `working_on(device)`."""
    parallel = config.parallel or ("ddp" if int(os.environ.get("WORLD_SIZE", 1)) > 1 else None)
    with ExitStack() as stack:
        peers = Peers()
        if parallel:
            sink.publish(Phase("building", "joining the other ranks"))
            peers, sink = stack.enter_context(joined(device, sink, on_lost))
        objective = build_objective(config, model, device)
        if config.float8:
            transforms.use_float8(objective, device, config.place("float8"), sink.publish)
        if config.compile:
            transforms.use_compile(objective, device, sink.publish)
        if parallel == "fsdp":
            transforms.use_fsdp(objective, device)
        trained = transforms.use_ddp(objective) if parallel == "ddp" else objective

        sink.publish(Phase("building", "the data"))
        source, validation = build_source(config.data, config.seed, peers.rank, peers.size), None
        if config.validate is not None:
            held_out = build_source(config.validate.data, config.seed)
            validation = Validation(held_out, config.validate.every, config.validate.batches)
        sink.publish(Phase("building", "the optimizer"))
        optimizer, scheduler = build_optimizer(config, objective)
        if peers.rank:  # dropout and augmentation differ by rank; the order of the data has its own seed
            seed_all(derived_seed(config.seed, peers.rank))
        per_step = config.scheduler is None or config.scheduler.interval == "step"
        parts = Parts(
            device, objective, trained, optimizer, source, scheduler, per_step, validation,
            distributed=parallel is not None, sharded=parallel == "fsdp",
        )  # fmt: skip
        yield Loop(
            parts,
            Options.of(config),
            sink,
            inbox,
            peers,
            on_lost,
            resume=resume,
            settings=settings.of_config(config),
        )
