"""Run tensor code, then take back all that it did to tensors and generators that existed before."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from ._torch import (
    FOREACH_PREFIX,
    TorchDispatchMode,
    dispatch_mode,
    finished_work,
    identity,
    in_fake_mode,
    is_functional_all_reduce,
    is_higher_order,
    schema,
    tree_leaves,
    version,
    without_dispatch_modes,
)
from ._triton import KernelLaunch, launches_through

# Batch norm and cuDNN's RNN write these without declaring it.
_UNDECLARED_WRITES = ("running_mean", "running_var", "dropout_state")


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory."""
    return identity(tensor.untyped_storage()) if tensor.layout == torch.strided else id(tensor)


@cache
def _written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(schema(op).arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (argument.name in _UNDECLARED_WRITES and "backward" not in schema(op).name)
    )


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for position, name in _written_arguments(op):
        yield from tensors_in(args[position] if position < len(args) else kwargs.get(name))


def run_counting(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a dispatch mode, under which a foreach op may leave the versions of what it writes as they were."""
    if not op.__name__.startswith(FOREACH_PREFIX):
        return op(*args, **kwargs)
    written = [(each, version(each)) for each in written_by(op, args, kwargs) if not each.is_inference()]
    result = op(*args, **kwargs)
    torch.autograd.graph.increment_version([each for each, before in written if version(each) == before])
    return result


def is_collective(op: Any) -> bool:
    return op.namespace == "c10d"


def set_generator_state(generator: torch.Generator, state: Tensor) -> None:
    """Setting a CUDA generator itself would make cuDNN's RNN seed its dropout again, with a sync."""
    (generator.graphsafe_get_state() if generator.device.type == "cuda" else generator).set_state(state)


def is_wrapper(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _same_bytes(one: torch.UntypedStorage, other: torch.UntypedStorage) -> bool:
    return torch.equal(*(torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in (one, other)))


class Undo(TorchDispatchMode):
    """Saves each older storage before its first write, and each generator before its first draw.

    Collectives are muted, so that one rank may run this alone. Override `run` to watch the ops.
    """

    supports_higher_order_operators = True

    def __init__(self, precious: Iterable[tuple[str, Tensor]] = ()) -> None:
        """`precious` tensors are saved on entry, since an extension may write to them unseen."""
        super().__init__()
        self._precious = iter(precious)  # the first entry uses it up
        self._unwritten: dict[int, str] = {}  # precious storages that no op has written
        self._entered: list[ExitStack] = []
        self._needs_no_copy: set[int] = set()
        self._storages: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._keep_generator(torch.default_generator)
        if torch.cuda.is_initialized():
            self._keep_generator(torch.cuda.default_generators[torch.cuda.current_device()])

    def __enter__(self) -> Self:
        for name, tensor in self._precious:
            if not is_wrapper(type(tensor)):
                self._keep_storage(tensor)
                self._unwritten[storage_id(tensor)] = name
        self._entered.append(stack := ExitStack())
        stack.enter_context(launches_through(self._on_launch))
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        with self._entered.pop():
            super().__exit__(*exception)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if in_fake_mode():  # flex_attention derives its backward that way
            return func(*args, **kwargs)
        if any(map(is_wrapper, types)):
            return NotImplemented  # the subclass turns the op into plain ones, which come back here
        if is_higher_order(func):
            return self.run_higher_order(func, args, kwargs)
        if self.skip(func, args, kwargs):
            return None
        for tensor in written_by(func, args, kwargs):
            self._keep_storage(tensor)
            self._unwritten.pop(storage_id(tensor), None)
        given = set()
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor):
                given.add(storage_id(leaf))
            elif isinstance(leaf, torch.Generator):
                self._keep_generator(leaf)
            elif isinstance(leaf, torch.UntypedStorage):
                given.add(identity(leaf))
        result = self.run(func, args, kwargs)
        self._needs_no_copy.update({storage_id(tensor) for tensor in tensors_in(result)} - given)
        return result

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_collective(func):
            work = finished_work(tensors_in(args[0]))
            return (args[0], work) if len(schema(func).returns) == 2 else work
        if is_functional_all_reduce(func):
            return args[0].clone()
        return func(*args, **kwargs)

    def skip(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """True leaves out an op that returns nothing, so that what it would write needs no copy."""
        return False

    def run_higher_order(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Such an op writes to no older tensor."""
        return func(*args, **kwargs)

    def run_launch(self, launch: KernelLaunch) -> object:
        """A Triton kernel does not say what it writes, and a copy of all it reads could fill the device."""
        given = {storage_id(tensor): tensor.untyped_storage() for tensor in tensors_in(launch.arguments)}
        copies = {key: storage.clone() for key, storage in given.items() if key not in self._needs_no_copy}
        result = launch.run()
        for key, storage in given.items():
            self._unwritten.pop(key, None)
            if key in copies and not _same_bytes(storage, copies[key]):
                self._needs_no_copy.add(key)
                self._storages.append((storage, copies[key]))
        return result

    def written_unseen(self) -> str | None:
        """The name of a precious tensor that has changed, though no op wrote it. Call before `restore`."""
        with without_dispatch_modes():
            for storage, saved in self._storages:
                if identity(storage) in self._unwritten and not _same_bytes(storage, saved):
                    return self._unwritten[identity(storage)]
        return None

    def restore(self) -> None:
        with without_dispatch_modes():
            for storage, saved in self._storages:
                if storage.nbytes() == saved.nbytes():  # FSDP frees what it gathered
                    storage.copy_(saved)
            for generator, state in self._generators.values():
                set_generator_state(generator, state)

    def _on_launch(self, launch: KernelLaunch) -> object:
        if dispatch_mode() is not self:  # it is another thread's, or part of an op
            return launch.run()
        with without_dispatch_modes():
            return self.run_launch(launch)

    def _keep_storage(self, tensor: Tensor) -> None:
        if tensor.layout == torch.strided and storage_id(tensor) not in self._needs_no_copy:
            storage = tensor.untyped_storage()
            self._needs_no_copy.add(identity(storage))
            with without_dispatch_modes():
                self._storages.append((storage, storage.clone()))

    def _keep_generator(self, generator: torch.Generator) -> None:
        if identity(generator) not in self._generators:
            with without_dispatch_modes():
                self._generators[identity(generator)] = generator, generator.get_state()
