"""One stretch as a graph. What Python keeps of it is copied out, so it stays valid like any tensor."""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...graphs.buffers import StaticBuffers
from ...graphs.numbers import Numbers
from ...graphs.undo import storage_id
from ...stepping._torch import increment_versions
from .._torch import any_hooks, has_hooks, set_grad_enabled, uncounted_alias
from ..calls.changing_numbers import dtype_for
from ..calls.handles import TensorLayout
from ..calls.recording import RecordedCall
from ..calls.stretch import Stretch, run_calls
from .bridge import Launch
from .delivery import Delivery, Unfit
from .history import Leaf, SegmentHistory
from .saved import SavedTensors
from .store import GraphStore


class Segment:
    """`fixed` says which tensors from outside the graph reads where they are. The others are copied in."""

    def __init__(
        self, stretch: Stretch, live: tuple[int, ...], fixed: Sequence[bool], store: GraphStore
    ) -> None:
        last, outside = stretch.call, stretch.outside
        self._store, self._generation = store, store.generation
        self._fixed = [at for at, stays in enumerate(fixed) if stays]
        self._addresses = [outside[at].data_ptr() for at in self._fixed]
        self._copied = [at for at, stays in enumerate(fixed) if not stays]
        self._buffers = StaticBuffers([outside[at] for at in self._copied])
        # A backward lends its gradients only while nothing uses their memory, and a graph must not count.
        borrowed: dict[int, Any] = {}
        inputs = {
            at: uncounted_alias(real, borrowed) if storage_id(real) in store.lent else real.data
            for at, real in ((at, outside[at]) for at in self._fixed)
        }
        inputs |= {at: buffer.tensor for at, buffer in zip(self._copied, self._buffers.each, strict=True)}
        self._note_writes(last, outside)
        self._numbers: list[Tensor] = []
        self.ops = sum(call.ops for call in last.path())
        self.last_launch: weakref.ref[Launch] | None = None

        saved = SavedTensors()
        leaves = _Leaves(inputs, outside, saved.places)
        self._prepare_numbers(stretch)
        self._copy_inputs(stretch)  # the tape runs the calls as it records them
        draws = any(call.draw for call in last.path())
        self.graph, inner = store.capture(lambda: self._run(stretch, live, leaves, saved), draws)
        if saved.overwritten():
            raise Unfit("changes a tensor in place that backward needs")
        self.delivery = Delivery(last, inner, inputs, store.device)
        self._touchy = {at for at in leaves.made if not outside[at].is_leaf or has_hooks(outside[at])}
        in_backward_order = list(reversed(leaves.made.values()))
        self.history = SegmentHistory(self.delivery, in_backward_order, self._touchy, saved, store)
        self.history.borrowed = borrowed
        storages = saved.storages()
        self.history.saved_inputs = {at: own for at, own in inputs.items() if storage_id(own) in storages}
        self.history.saved_copies = [at for at in self._copied if at in self.history.saved_inputs]

    @property
    def usable(self) -> bool:
        return self._generation == self._store.generation and not self.graph.closed

    def fits(self, outside: list[Tensor]) -> bool:
        absent = self.history.absent  # a hook that has come since the capture would be given None
        if absent and any_hooks(list(map(outside.__getitem__, absent - self._touchy))):
            return False
        return list(map(Tensor.data_ptr, map(outside.__getitem__, self._fixed))) == self._addresses

    @property
    def busy(self) -> bool:
        """A backward may still need what the last launch saved."""
        launch = self.last_launch() if self.last_launch else None
        return launch is not None and launch.unspent != 0

    def loses_a_write(self, outside: list[Tensor]) -> bool:
        """A copy does not see a write through another view of its memory, nor pass its own on."""
        if not (self._copied and self._written):
            return False
        memories = _memories(map(outside.__getitem__, self._copied))
        if not self._written_memories.isdisjoint(memories):
            return True
        for at, _ in self._copied_back:
            if (
                memories.count(each := outside[at].untyped_storage().data_ptr()) > 1
                or each in self._fixed_memories
            ):
                return True
        return False

    def launch(self, stretch: Stretch, spent: bool = False) -> dict[int, Tensor]:
        """With function modes off. Gives what the live handles became. `spent`: its backward comes next."""
        outside, store, grad = stretch.outside, self._store, torch.is_grad_enabled()
        try:
            if self._copied or self._numbers:
                self._copy_inputs(stretch)
            after = None if stretch.draws.first is None else stretch.draws.rewind()
            if spent:
                self.graph.replay()
            else:
                with store.around_launch:
                    self.graph.replay()
            if after is not None:
                stretch.draws.restore(after)
            for at, buffer in self._copied_back:
                with torch.inference_mode(outside[at].is_inference()), torch.no_grad():
                    buffer.copyable(outside[at].data).copy_(buffer.target)
            if self._counted:
                increment_versions([outside[at] for at in self._counted])
            store.replayed_ops += self.ops
            store.events += 1
            store.reading_events += not self._written
            if not grad:
                set_grad_enabled(True)
            owners = self.delivery.copy_out(spent)
            if self.last_launch is not None:
                if (old := self.last_launch()) is not None:
                    old.overwritten = True
                self.last_launch = None
            if self.history.groups and not spent:
                self._attach_history(outside, owners)
            return self.delivery.hand_over(stretch, owners, self.history)
        finally:
            if not grad:
                set_grad_enabled(False)

    def _attach_history(self, outside: list[Tensor], owners: list[Tensor]) -> None:
        launch = Launch(self.history, outside)
        launch.attach(owners)
        self.last_launch = weakref.ref(launch)

    def _note_writes(self, last: RecordedCall, outside: list[Tensor]) -> None:
        self._written = last.written_outside
        counts: Counter[int] = Counter()
        for call in last.path():
            counts.update({~memory: count for memory, count in call.writes.items() if memory < 0})
        self._counted = list(counts.elements())
        pairs = zip(self._copied, self._buffers.each, strict=True)
        self._copied_back = [(at, buffer) for at, buffer in pairs if at in self._written]
        memories = {at: outside[at].untyped_storage().data_ptr() for at in self._fixed}
        self._fixed_memories = set(memories.values())
        self._written_memories = {memory for at, memory in memories.items() if at in self._written}

    def _prepare_numbers(self, stretch: Stretch) -> None:
        for call in (each for each in stretch.call.path() if each.formula):
            first = call.sources[0]
            maker = stretch.call.maker(first) if first >= 0 else None
            dtype = maker.layouts[first - maker.made].dtype if maker else stretch.outside[~first].dtype
            self._numbers.append(torch.zeros((), dtype=dtype_for(dtype), device=stretch.device))
        self._sender, self._sent = Numbers(self._numbers), list[float]()

    def _copy_inputs(self, stretch: Stretch) -> None:
        self._buffers.fill(list(map(stretch.outside.__getitem__, self._copied)))
        if self._numbers:
            numbers = list(map(float, stretch.numbers))
            if numbers != self._sent or not all(numbers):  # 0.0 equals -0.0
                self._sender.set(numbers)
                self._sent = numbers

    def _run(
        self, stretch: Stretch, live: tuple[int, ...], leaves: "_Leaves", saved: SavedTensors
    ) -> dict[int, Tensor]:
        numbers = iter(self._numbers)

        def run(call: RecordedCall, tensors: list[Tensor]) -> Any:
            args, kwargs = call.arguments(tensors, None, stretch.device)
            return call.formula(next(numbers), *args) if call.formula else call.func(*args, **kwargs)

        def made(slot: int, layout: TensorLayout, tensor: Tensor) -> Tensor:
            if TensorLayout.of(tensor)._replace(offset=layout.offset) != layout:
                raise Unfit("gives another shape or dtype in a capture")
            return tensor

        with saved.collecting():
            return run_calls(stretch.call, stretch.clears, live, stretch.device, leaves.for_use, run, made)


def _memories(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(torch.UntypedStorage.data_ptr, map(Tensor.untyped_storage, tensors)))


class _Leaves:
    """Stand-ins for the tensors from outside, so that the captured history touches none of theirs."""

    def __init__(self, inputs: dict[int, Tensor], outside: list[Tensor], places: dict[int, int]) -> None:
        self._inputs, self._outside, self._places = inputs, outside, places
        places.update((id(each), at) for at, each in inputs.items())
        self.made: dict[int, Leaf] = {}

    def for_use(self, at: int) -> Tensor:
        real = self._outside[at]
        if not real.requires_grad:
            return self._inputs[at]
        if at not in self.made:
            with torch.inference_mode(False), torch.enable_grad():
                leaf = self._inputs[at].detach().requires_grad_()
                # Autocast keeps its casts of leaves only.
                self.made[at] = Leaf(at, leaf, leaf if real.is_leaf else leaf[...])
            self._places[id(self.made[at].stand_in)] = at
        return self.made[at].stand_in
