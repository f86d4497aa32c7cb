"""The event that tells viewers where and what a driver trains."""

import platform
from collections.abc import Iterable

import torch
from torch import nn

from ..protocol.events import Setup


def setup_event(
    device: torch.device,
    precision: str,
    modules: Iterable[nn.Module],
    total_steps: int | None,
    ranks: int = 1,
) -> Setup:
    parameters = {
        each for module in modules for each in module.parameters() if not nn.parameter.is_lazy(each)
    }
    count = sum(each.numel() for each in parameters)
    if device.type != "cuda":
        return Setup("cpu", f"{platform.machine()} CPU", "cpu tape", precision, total_steps, count, "", ranks)
    card = torch.cuda.get_device_properties(device)
    return Setup(str(device), card.name, "cuda", precision, total_steps, count, f"GPU-{card.uuid}", ranks)
