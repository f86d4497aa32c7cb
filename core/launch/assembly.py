"""What a config's run needs before any driver takes it, be that the engine or a Lightning Trainer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import nn

from ..config.errors import ConfigError
from ..config.schema import Config
from ..control.devices import choose_device
from ..control.ranks import joined, local_rank
from ..control.run_control import RunControl
from ..data.randomness import derived_seed, seed_all
from ..protocol.events import Message, Phase
from ..stepping.peers import Peers
from .building import build_model


def begin(config: Config, control: RunControl) -> tuple[torch.device, nn.Module]:
    control.publish(Phase("building", "the model"))
    try:
        device = choose_device(config.device, local_rank())
    except ValueError as error:
        raise ConfigError(config.place("device"), str(error)) from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if config.device == "auto":
        control.notice_unusable_gpu(device, local_rank())
    return device, build_model(config, lambda text: control.publish(Message(text, "warning")))


def parallelism(config: Config) -> Literal["ddp", "fsdp"] | None:
    return config.parallel or ("ddp" if int(os.environ.get("WORLD_SIZE", 1)) > 1 else None)


@contextmanager
def among_ranks(config: Config, device: torch.device, control: RunControl) -> Iterator[Peers]:
    if parallelism(config) is None:
        yield Peers()
        return
    control.publish(Phase("building", "joining the other ranks"))
    assert control.sink is not None
    with joined(device, control.sink, control.give_up) as (peers, sink):
        control.join(peers, sink)
        yield peers


def compiles(config: Config, device: torch.device, control: RunControl) -> bool:
    """Says so, if the config asks for it in vain."""
    if config.compile and device.type != "cuda":
        control.publish(Message("The CPU tape ignores `compile`."))
    return config.compile and device.type == "cuda"


def seed_rank(config: Config, peers: Peers) -> None:
    """Once all is built. Dropout and augmentation differ by rank; the order of the data has its own seed."""
    if peers.rank:
        seed_all(derived_seed(config.seed, peers.rank))
