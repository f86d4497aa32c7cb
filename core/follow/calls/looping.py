"""A loop with no read and no backward in it, such as an evaluation, would be one stretch with no end.

It is cut where it comes back to its first weight, so that the stretches after that are all the same.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .context import GRAD
from .recorder import NewCall
from .stretch import Stretch

LONG = 256  # calls
HEAVY = 16 << 20  # bytes of batches, which a stretch keeps alive and its graph copies
TOO_HEAVY = 256 << 20  # even with grad mode on, or with no weight to go by


def _is_overgrown(stretch: Stretch, grad_mode: bool) -> bool:
    last = stretch.call
    return last.held >= TOO_HEAVY if grad_mode else last.depth >= LONG or last.held >= HEAVY


def _comes_back_to(stretch: Stretch, weights: Iterable[Tensor]) -> bool:
    first = next((each for each in stretch.outside if type(each) is nn.Parameter), None)
    return any(each is first for each in weights)


def comes_round_to(stretch: Stretch, module: nn.Module) -> bool:
    return _is_overgrown(stretch, torch.is_grad_enabled()) and _comes_back_to(stretch, module.parameters())


def starts_another_round(stretch: Stretch, new: NewCall) -> bool:
    last = stretch.call
    if not last.has_met_weights:
        batches = (each for each in new.tensors if type(each) is Tensor and stretch.slot_of(each) is None)
        return last.held >= TOO_HEAVY and any(id(each) not in stretch.known for each in batches)
    if not (_is_overgrown(stretch, new.context[GRAD]) and _comes_back_to(stretch, new.tensors)):
        return False
    return next(call for call in last.path() if call.has_met_weights).func == new.func  # not a tied head
