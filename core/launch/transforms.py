"""What a config does to the model before it trains: float8, DDP and FSDP."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..config.errors import ConfigError
from ..config.failures import install_hint
from ..config.schema import Place
from ..engine.objective import Objective
from ..protocol.driver import Publish
from ..protocol.events import Message

FLOAT8_MULTIPLE = 16
FLOAT8_CAPABILITY = (8, 9)


def use_float8(objective: Objective, device: torch.device, place: Place, publish: Publish) -> None:
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise ConfigError(place, f"float8 needs torchao.{install_hint('torchao')}") from error
    left: list[str] = []
    converted: list[str] = []

    def eligible(module: nn.Module, name: str) -> bool:
        if not isinstance(module, nn.Linear):
            return False
        sizes = (module.in_features, module.out_features)
        # A subclass has a forward of its own, or an owner that reads its weight directly.
        fits = type(module) is nn.Linear and not any(size % FLOAT8_MULTIPLE for size in sizes)
        (converted if fits else left).append(f"{name or 'the model'} ({sizes[0]}×{sizes[1]})")
        return fits

    emulate = device.type != "cuda" or torch.cuda.get_device_capability(device) < FLOAT8_CAPABILITY
    settings = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)  # a short batch need not fit either
    objective.model = convert_to_float8_training(objective.model, module_filter_fn=eligible, config=settings)
    publish(Message(f"float8: converted {len(converted)} of {len(converted) + len(left)} Linear layers."))
    if left:
        why = f"only a plain Linear with both sizes divisible by {FLOAT8_MULTIPLE} qualifies"
        publish(Message(f"float8: left {', '.join(left)}; {why}."))
    if emulate:
        publish(
            Message(
                "float8 is emulated, since this device lacks it: it rounds alike, but is slower.", "warning"
            )
        )


def use_ddp(objective: Objective) -> nn.Module:
    return DistributedDataParallel(objective, gradient_as_bucket_view=True)


def use_fsdp(objective: Objective, device: torch.device) -> None:
    """One group for each block in a ModuleList or Sequential, and one for the rest."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    stacks = (each for each in objective.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
    blocks = dict.fromkeys(
        block
        for stack in stacks
        for block in stack
        if list(block.children())
        and _has_parameters(block)
        and not isinstance(block, nn.ModuleList | nn.ModuleDict)
    )
    # Gathering again for backward frees memory in the middle of a capture, which is reported to fail.
    for module in (*reversed(blocks), objective):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
