"""The backward of a captured stretch, as a graph of its own."""

from collections.abc import Callable, Sequence

from torch import Tensor, UntypedStorage

from ...graphs._torch import identity, storage_users
from ...graphs.buffers import StaticBuffers
from ...graphs.undo import storage_id
from .._torch import copies_of
from .store import GraphStore

Gradients = Sequence[Tensor | None]
Differentiate = Callable[[Gradients], Gradients]


class BackwardGraph:
    """With `lends`, its results are handed out as they are, as long as nobody holds the last ones."""

    def __init__(
        self,
        differentiate: Differentiate,
        grads: Gradients,
        store: GraphStore,
        lends: bool,
    ) -> None:
        self._store, self.lends = store, lends
        given = [each for each in grads if each is not None]
        self._buffers = StaticBuffers(given)
        self._buffers.fill(given)  # the tape runs the ops as it records them
        static = iter(self._buffers.each)
        seeds = [None if each is None else next(static).tensor for each in grads]
        self.graph, found = store.capture(lambda: _each_its_own(differentiate(seeds), seeds))
        self.places = [at for at, each in enumerate(found) if each is not None]
        self.results, self._count = [each for each in found if each is not None], len(found)
        self._storages = [each.untyped_storage() for each in self.results]
        self._addresses = [identity(each) for each in self._storages]
        self._memory = [each.data_ptr() for each in self._storages]
        self._users: list[int] | None = None
        self._has_ones = False  # in its buffers
        store.lent.update(self._addresses if lends else ())

    @property
    def free(self) -> bool:
        """Never again, once someone has resized the memory of one."""
        if not self.lends:
            return True
        unheld = self._users in (None, list(map(storage_users, self._addresses)))
        return unheld and list(map(UntypedStorage.data_ptr, self._storages)) == self._memory

    def replay(self, seeds: Sequence[Tensor] | None) -> None:
        """None stands for ones."""
        if seeds is not None:
            self._buffers.fill(seeds)
        elif not self._has_ones:
            self._buffers.each[0].target.fill_(1)
        self._has_ones = seeds is None
        with self._store.around_launch:
            self.graph.replay()
        if self._users is None:
            self._users = list(map(storage_users, self._addresses))

    def own_results(self) -> Sequence[Tensor]:
        return list(map(Tensor.detach, self.results)) if self.lends else copies_of(self.results)

    def launch(self, grads: Gradients) -> Gradients:
        seeds = [each for each in grads if each is not None]
        self.replay(None if len(seeds) == 1 and seeds[0] is self._store.one else seeds)
        results = self.own_results()
        if len(results) == self._count:
            return results
        spread: list[Tensor | None] = [None] * self._count
        for at, each in zip(self.places, results, strict=True):
            spread[at] = each
        return spread


def _each_its_own(found: Gradients, seeds: Gradients) -> Gradients:
    """A gradient may become a `.grad` as it is, and then be changed in place."""
    taken = {storage_id(each) for each in seeds if each is not None}
    own = []
    for grad in found:
        own.append(grad.clone() if grad is not None and storage_id(grad) in taken else grad)
        taken |= set() if grad is None else {storage_id(grad)}
    return own
