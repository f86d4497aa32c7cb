"""Which tensors live on the host. Without a GPU: which would, if the model were moved to one."""

import ast
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...graphs.opaque import in_opaque
from ...graphs.undo import storage_id
from ...purity._torch import plain_parts
from ...purity.leaves import tensors
from ...purity.places import is_user, statement_at
from ...purity.subject import Subject
from .._torch import PACK_SEQUENCE, PAD_SEQUENCE
from ..rules import MAKERS, source_of
from ._torch import has_storage

# These take a tensor or a list, and give a tensor that may live somewhere else.
MOVERS = frozenset(("to", "cpu", "cuda", "type", "type_as"))


def is_plain(tensor: Tensor) -> bool:
    """Whether it has memory of its own. The tensors that torch.func passes around have none."""
    if is_lazy(tensor) or hasattr(tensor, "__tensor_flatten__"):
        return False
    return tensor.layout == torch.strided and has_storage(tensor)


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


class Placement:
    def __init__(self, subject: Subject) -> None:
        self.simulated = subject.device.type == "cpu"
        self.promotions = 0
        self._host: dict[int, StorageWeakRef] = {}  # the weak reference keeps the id from being reused
        self._byproducts: dict[int, StorageWeakRef] = {}
        self._host_devices: dict[int, torch.device] = {}
        # On the CPU, a copy to the device shares the host tensor's memory.
        self._moved = WeakIdKeyDictionary()
        if self.simulated:
            self._take_stock(subject)

    def _take_stock(self, subject: Subject) -> None:
        moved = {"device", "script"} if subject.placed_by_user else {"device"}
        held = subject.inventory().tensors.values()
        for one in held:
            self.put_on_host(one.tensor)
        for one in held:
            if one.homes & moved or not one.tensor.is_leaf:
                self.promote(one.tensor)

    def is_host(self, tensor: Tensor) -> bool:
        if not self.simulated:
            return tensor.is_cpu and not (is_plain(tensor) and storage_id(tensor) in self._byproducts)
        if not self._host or not is_plain(tensor) or storage_id(tensor) not in self._host:
            return False
        return tensor not in self._moved

    def put_on_host(self, tensor: Tensor) -> None:
        if self.simulated and is_plain(tensor):
            self._host[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage())

    def promote(self, tensor: Tensor) -> None:
        """It is on the device after all."""
        for part in plain_parts(tensor):
            self.promotions += self._host.pop(storage_id(part), None) is not None

    def came_with_result(self, tensor: Tensor) -> None:
        """Attention returns its seed on the host, but under a capture on the device."""
        if not self.simulated and tensor.is_cpu and tensor.dim() == 0 and is_plain(tensor):
            self._byproducts[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage())

    def moved(self, tensor: Tensor) -> Tensor:
        """A tensor for the same memory that counts as on the device."""
        alias = tensor.view_as(tensor)
        self._moved[alias] = None
        return alias

    def tidy(self) -> None:
        """After a step. What it moved to the device and kept is there for good."""
        for tensor in list(self._moved):
            self.promote(tensor)
        self._moved.clear()
        self._host = {key: reference for key, reference in self._host.items() if not reference.expired()}
        self._host_devices.clear()
        self._byproducts.clear()

    def saw_device(self, tensor: Tensor, device: torch.device, frame: FrameType) -> None:
        """Each `tensor.device` is a new object, which tells the two kinds of "cpu" apart."""
        if not self.is_host(tensor):
            return
        statement = statement_at(frame.f_code.co_filename, frame.f_lineno) if is_user(frame) else None
        if isinstance(statement, ast.If):  # `if self.mask.device != x.device:` moves it on a GPU
            self.promote(tensor)
        else:
            self._host_devices[id(device)] = device

    def lands_on_host(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> bool:
        """Whether the result of this torch function is a host tensor."""
        if name in ("cpu", "cuda"):
            return name == "cpu"
        target = kwargs.get("device")
        if name in ("to", "type_as") and target is None:
            target = next((one for one in args[1:] if isinstance(one, (str, torch.device, Tensor))), None)
        if isinstance(target, Tensor):
            return self.is_host(target)
        if target is not None:
            return self._means_host(target, frame)
        if name == "type" and isinstance(kind := (*args, None)[1], type):  # `.type(torch.FloatTensor)`
            return kind.__name__ in frame.f_code.co_names or self.is_host(args[0])
        if name.startswith("new_"):
            return self.is_host(args[0])
        if name in MAKERS and not isinstance(source_of(name, args, kwargs), Tensor):
            return True
        return all(map(self.is_host, tensors(args, kwargs)))

    def _means_host(self, device: Any, frame: FrameType) -> bool:
        if isinstance(device, int) or torch.device(device).type != "cpu":
            return False
        if not self.simulated or id(device) in self._host_devices:
            return True
        # A variable that holds "cpu" would hold "cuda" where there is one. Only the word itself stays.
        if "cpu" not in frame.f_code.co_consts:
            return False
        statement = statement_at(frame.f_code.co_filename, frame.f_lineno)
        words = {node.value for node in ast.walk(statement or ast.Pass()) if isinstance(node, ast.Constant)}
        return "cpu" in words and "cuda" not in words


class Tracking(TorchFunctionMode):
    """Keeps a Placement up to date, and changes nothing. Override `call` to do more."""

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self.placement = placement

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        getter = getattr(func, "__name__", "") in ("__get__", "__set__")
        if in_opaque() or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name, frame = name_of(func), sys._getframe(1)
        if getter:
            result = func(*args, **kwargs)
            if name == "device" and self.placement.simulated:
                self.placement.saw_device(args[0], result, frame)
            return result
        host = self.placement.lands_on_host(name, args, kwargs, frame)
        result = self.call(name, host, func, args, kwargs)
        if host and self.placement.simulated:
            given = {storage_id(t) for t in tensors(args, kwargs) if is_plain(t)}
            for tensor in tensors(result):
                if is_plain(tensor) and storage_id(tensor) not in given:
                    self.placement.put_on_host(tensor)
        elif name in (PACK_SEQUENCE, PAD_SEQUENCE):  # the lengths stay on the host
            self.placement.put_on_host(result[1])
        return result

    def call(
        self, name: str, host: bool, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result = func(*args, **kwargs)
        if host or not isinstance(result, Tensor) or not self.placement.is_host(result):
            return result
        moves = name in MOVERS or name in MAKERS or all(result is not one for one in tensors(args, kwargs))
        return self.placement.moved(result) if moves else result
