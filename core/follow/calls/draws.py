"""The default generator moves on when a call is made, so it can be seeded or saved before the launch."""

from collections.abc import Callable
from typing import Any

import torch

# On CUDA, how far a call moves the generator; on the CPU, its random ops, to be run on scratch tensors.
Draw = int | tuple[Callable[[], object], ...]


class Draws:
    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        # A twin that shares the state: setting the generator itself makes cuDNN's RNN reseed its dropout.
        self._generator = (
            torch.cuda.default_generators[device.index].graphsafe_get_state()
            if self._cuda
            else torch.default_generator
        )
        self.first: Any = None  # the state before the pending calls' first draw
        self._last: Any = None
        # cuDNN's RNN keeps its dropout's state apart, and makes a new one after each seeding.
        self.seeding_is_seen = False  # by someone who will then have the follower record anew
        self.met_rnn_dropout = False

    def state(self) -> Any:
        generator = self._generator
        if self._cuda:
            return generator.initial_seed(), generator.get_offset()
        return generator.get_state().numpy().tobytes()

    def restore(self, state: Any) -> None:
        generator = self._generator
        if not self._cuda:
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            return
        if generator.initial_seed() != state[0]:
            generator.manual_seed(state[0])
        generator.set_offset(state[1])

    def broken(self) -> bool:
        """Something else has moved the generator since a pending call's draw, so one graph cannot draw on."""
        return self.first is not None and self.state() != self._last

    def take(self, draw: Draw) -> bool:
        before = self.state()
        if self.first is None:
            self.first = before
        elif before != self._last:
            return False
        if isinstance(draw, int):
            self._last = before[0], before[1] + draw
            self._generator.set_offset(self._last[1])
            return True
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op in draw:
                op()
        self._last = self.state()
        return True

    def rewind(self) -> Any:
        """Before the pending calls run. Gives the state to restore after them, or None."""
        if self.first is None:
            return None
        now, first, self.first = self.state(), self.first, None
        self.restore(first)
        return now
