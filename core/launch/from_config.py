"""From a config to a driver."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..checkpoints import settings
from ..config.errors import ConfigError
from ..config.schema import Config
from ..control.background import Background
from ..control.devices import working_on
from ..control.run_control import RunControl
from ..engine.loop import Loop
from ..engine.options import Options
from ..engine.parts import Parts, Validation
from ..protocol.driver import Sink
from ..protocol.events import Phase, Status
from . import transforms
from .assembly import among_ranks, begin, compiles, parallelism, seed_rank
from .building import build_objective, build_optimizer, build_source


def launch(config: Config, sink: Sink, *, resume: bool = False) -> Background:
    """Not started yet. Everything is built in the driver's own thread."""

    def job() -> Status:
        control = driver.new_control(wants_graph=config.mode == "graph")
        device, model = begin(config, control)
        with working_on(device):
            if is_lightning(model):
                from .lightning.fit import fit

                return fit(config, model, device, control, resume=resume)
            with assembled(config, model, device, control, resume) as loop:
                return loop.run()

    driver = Background(job, sink)
    return driver


def is_lightning(model: nn.Module) -> bool:
    packages = (sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning"))
    return any(package and isinstance(model, package.LightningModule) for package in packages)


@contextmanager
def assembled(
    config: Config, model: nn.Module, device: torch.device, control: RunControl, resume: bool = False
) -> Iterator[Loop]:
    """Inside `working_on(device)`."""
    if config.checkpoint.best is not None and config.validate is None:
        raise ConfigError(
            config.place("checkpoint.best"), "`checkpoint.best` follows a validation metric. Add `validate:`."
        )
    parallel = parallelism(config)
    with among_ranks(config, device, control) as peers:
        objective = build_objective(config, model, device)
        if config.float8:
            transforms.use_float8(objective, device, config.place("float8"), control.publish)
        if compiles(config, device, control):
            objective.compile(dynamic=False)  # each shape has its own graph anyway
        if parallel == "fsdp":
            transforms.use_fsdp(objective, device)
        trained = transforms.use_ddp(objective) if parallel == "ddp" else objective

        control.publish(Phase("building", "the data"))
        source, validation = build_source(config.data, config.seed, peers.rank, peers.size), None
        if config.validate is not None:
            held_out = build_source(config.validate.data, config.seed)
            validation = Validation(held_out, config.validate.every, config.validate.batches)
        control.publish(Phase("building", "the optimizer"))
        optimizer, scheduler = build_optimizer(config, objective)
        seed_rank(config, peers)
        per_step = config.scheduler is None or config.scheduler.interval == "step"
        parts = Parts(
            device, objective, trained, optimizer, source, scheduler, per_step, validation,
            distributed=parallel is not None, sharded=parallel == "fsdp",
        )  # fmt: skip
        yield Loop(
            parts, Options.of(config), control, peers, resume=resume, settings=settings.of_config(config)
        )
