"""Runs a call that no recording has, for real, and adds it to the tree if a graph could do its work."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...doctor import rules
from ...doctor.explain import summary
from ...doctor.rules import Verdict
from ...graphs._torch import rounds_otherwise, version
from ...graphs.undo import storage_id
from .._torch import default_device, no_function_modes, op_namespace
from .arguments import Template, Unrecordable, template_of
from .changing_numbers import Formula, formula_for
from .context import GRAD, Context
from .handles import Handle, TensorLayout, new_handle
from .kinds import name_of
from .matching import MISS, PLAIN, test_for
from .observing import OWN_NAMESPACES, UNKNOWN_OP, CallObserver, is_dense
from .recording import Outside, RecordedCall, Source
from .stretch import Stretch

MOST_VALUES = 8  # of a number that cannot be a graph's input, at one place
MOST_INDICES = 3  # likewise in an index before any weight, where a cut costs little
MOST_SIBLINGS = 64  # calls of one function at one place, which mostly differ in their shapes

HOST_EFFECT = Verdict("unsupported", "does something on the host that a graph cannot repeat")
_CHANGING = Verdict(
    "frozen-value",
    "is given a number that keeps changing, and that cannot be a graph's input there",
    "Multiply by the number in a call of its own, or keep it in a device tensor.",
)
_SHAPES = Verdict("dynamic-shape", f"has come in over {MOST_SIBLINGS} shapes", "Pad to fewer lengths.")
_ODD_TENSOR = Verdict(
    "unsupported",
    "is given a tensor that is sparse, complex, of a subclass, or in memory of numpy's or a file's",
)
_ODD_RESULT = Verdict("unsupported", "gives something other than dense tensors on the device")
_HISTORY_IN_PLACE = Verdict(
    "unsupported",
    "writes a value that needs a gradient into a tensor from before the graph",
    "If no gradient is wanted, detach the value first.",
)
_BEYOND = Verdict("unsupported", "may reach memory beside its tensor, of which a graph has no copy")
_ON_TAPE = Verdict("unsupported", "would round otherwise on the CPU tape")
_INDEXING = frozenset((Tensor.__getitem__, Tensor.__setitem__))
_FROM_DATA = frozenset((torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor))


class NewCall(NamedTuple):
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    template: Template
    tensors: list[Tensor]
    numbers: list[Any]
    context: Context

    @property
    def key(self) -> Hashable:
        """What a refusal holds for."""
        with no_function_modes():
            return self.func, self.template, tuple(each.dtype for each in self.tensors)


def describe(func: Any, args: Any, kwargs: Any, context: Context, device: torch.device) -> NewCall | Verdict:
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    if func in _FROM_DATA and not isinstance((*args, *kwargs.values())[func is Tensor.new_tensor], Tensor):
        return rules.UPLOAD
    owner = getattr(func, "__module__", None) or "torch"
    if owner.partition(".")[0] != "torch" or owner.startswith("torch.distributed"):
        return HOST_EFFECT
    if op_namespace(func) not in (None, *OWN_NAMESPACES):  # one that is Python shows only the ops it calls
        return UNKNOWN_OP
    try:
        template = template_of((tuple(args), kwargs), tensors, numbers)
    except Unrecordable as kind:
        return Verdict("host-to-device", f"is given a {kind}, which a graph cannot take")
    for tensor in (each for each in tensors if type(each) is not Handle):
        if type(tensor) not in PLAIN or not is_dense(tensor) or tensor.is_complex():
            return _ODD_TENSOR
        if tensor.device != device:
            return rules.UPLOAD
        if tensor.is_cpu and not tensor.untyped_storage().resizable():
            return _ODD_TENSOR
    if device.type == "cpu" and _rounds_otherwise(func, args, kwargs):
        return _ON_TAPE
    return NewCall(func, args, kwargs, template, tensors, numbers, context)


def _rounds_otherwise(func: Any, args: Any, kwargs: Any) -> bool:
    with no_function_modes():
        return rounds_otherwise(name_of(func), args, kwargs)


def refusal(stretch: Stretch, new: NewCall) -> Verdict | None:
    """What is known against it here, before it runs."""
    if len(stretch.call.children.get(new.func, ())) >= MOST_SIBLINGS:
        return _SHAPES
    return stretch.call.refused.get(new.key)


def record(stretch: Stretch, new: NewCall) -> tuple[Any, Verdict | None]:
    """The call's result, and why it was not recorded. The stretch must be real, or empty."""
    try:
        recording = _Recording(stretch, new)
    except Exception as error:
        return new.func(*new.args, **new.kwargs), _fault(error)
    with CallObserver(stretch.device, name_of(new.func), stretch.draws) as observer:
        result = new.func(*new.args, **new.kwargs)
    try:
        verdict = recording.finish(result, observer)
    except Exception as error:
        verdict = _fault(error)
    if verdict is not None:
        recording.parent.refused[new.key] = verdict
    return result, verdict


def _fault(error: Exception) -> Verdict:
    return Verdict("unsupported", f"could not be recorded ({summary(error)})", "Please report this.")


class _Recording:
    """Of one call. Make it before the call runs."""

    def __init__(self, stretch: Stretch, new: NewCall) -> None:
        self._stretch, self._new, self.parent = stretch, new, stretch.call
        sources, self._fresh = _sources(stretch, new.tensors)
        self._call = call = RecordedCall(
            self.parent, new.func, new.template, new.context, stretch.clears, sources, tuple(new.numbers),
            tuple(map(Outside.of, self._fresh)), None if sources else default_device(),
        )  # fmt: skip
        self._twins = _twins(self.parent, call)
        self._shadows = self._twins or ([] if stretch.shadow is None else _twins(stretch.shadow, call))
        call.formula = _formula(new, self._shadows)
        self._before, self._drawn = [_state_of(each) for each in new.tensors], stretch.draws.state()

    def finish(self, result: Any, observer: CallObserver) -> Verdict | None:
        call, new, device = self._call, self._new, self._stretch.device
        verdict = rules.judge_call(
            name_of(new.func), new.args, new.kwargs, lambda each: each.device != device
        )
        verdict = verdict or observer.verdict or _note_writes(call, new, self._before, observer)
        if isinstance(made := verdict or _note_results(call, new, result, device), Verdict):
            return made
        if name_of(new.func).startswith("as_strided") and self.parent.memory_of(call.sources[0]) < 0:
            return _BEYOND
        if not (observer.ops or call.results):
            return HOST_EFFECT
        if call.formula is None and self._keeps_changing():
            if self._twins and not self.parent.depth:  # nothing is pending, so it can always run at once
                for twin in self._twins:
                    twin.test = test_for(twin, device, alone=True, any_numbers=True)
            return _CHANGING
        self._add(made, observer)
        return None

    def _keeps_changing(self) -> bool:
        call = self._call
        if call.func not in _INDEXING or self._has_weights():
            return len(self._twins) >= MOST_VALUES
        alike = (each for each in self.parent.children.get(call.func, ()) if each.template == call.template)
        return len({each.numbers for each in alike} - {call.numbers}) >= MOST_INDICES

    def _has_weights(self) -> bool:
        weighty = (type(each) is nn.Parameter or each.requires_grad for each in self._fresh)
        return self.parent.has_met_weights or any(weighty)

    def _add(self, made: list[Tensor], observer: CallObserver) -> None:
        stretch, call, parent, fresh = self._stretch, self._call, self.parent, self._fresh
        if stretch.device.type == "cuda":
            call.draw = stretch.draws.state()[1] - self._drawn[1]
        elif stretch.draws.state() != self._drawn:
            call.draw = tuple(observer.draws)
        call.ops, call.depth, call.outside = observer.ops, parent.depth + 1, parent.outside + len(fresh)
        call.eager_ops = parent.eager_ops + call.ops * (3 if call.learns else 1)
        call.held = parent.held + sum(
            _bytes_held(stretch, call, each) for each in fresh if type(each) is Tensor
        )
        call.has_met_weights = self._has_weights()
        used = zip(call.sources, self._new.tensors, strict=True) if call.caches_casts else ()
        call.cast = tuple(source for source, each in used if storage_id(each) not in observer.uncast)
        call.test = partial(_first_test, call, stretch.device)
        replaced = () if call.formula is None else self._twins
        others = [each for each in parent.children.get(call.func, ()) if each not in replaced]
        parent.children[call.func] = [call, *others]
        stretch.call, stretch.real, stretch.shadow = call, True, next(iter(self._shadows), None)
        stretch.outside += fresh
        stretch.known.update(map(id, fresh))
        for slot, tensor in enumerate(made, parent.made):
            stretch.note_result(tensor, slot)


def _bytes_held(stretch: Stretch, call: RecordedCall, tensor: Tensor) -> int:
    """A slice keeps all its memory alive. With grad mode on, it does in plain PyTorch too."""
    whole = tensor.untyped_storage().nbytes()
    if call.context[GRAD] or whole < tensor.nbytes + (1 << 20):
        return tensor.nbytes
    return tensor.nbytes if storage_id(tensor) in map(storage_id, stretch.outside) else whole


def _first_test(call: RecordedCall, device: torch.device, *live: Any) -> Any:
    """Many calls never come again, so each gets its test and its handles only when one does."""
    try:
        call.handles = [new_handle(layout, device) for layout in call.layouts]
        call.test = test_for(call, device)
    except Exception:  # such as a template too deep to compile: it is recorded anew, and in the end refused
        call.test = lambda *_: MISS
    return call.test(*live)


def _sources(stretch: Stretch, tensors: list[Tensor]) -> tuple[tuple[Source, ...], list[Tensor]]:
    """Each tensor's source, and those that are new to the stretch."""
    places, fresh = {id(each): at for at, each in enumerate(stretch.outside)}, []
    sources = []
    for tensor in tensors:
        if (slot := stretch.slot_of(tensor)) is None and id(tensor) not in places:
            places[id(tensor)] = len(places)
            fresh.append(tensor)
        sources.append(~places[id(tensor)] if slot is None else slot)
    return tuple(sources), fresh


def _twins(parent: RecordedCall, call: RecordedCall) -> list[RecordedCall]:
    return [each for each in parent.children.get(call.func, ()) if each.shape_key == call.shape_key]


def _formula(new: NewCall, twins: list[RecordedCall]) -> Formula | None:
    changes = any(
        each.formula is not None or repr(each.numbers) != repr(tuple(new.numbers)) for each in twins
    )
    return formula_for(new.func, new.args, new.kwargs) if changes and len(new.numbers) == 1 else None


def _state_of(tensor: Tensor) -> tuple[Any, int, bool]:
    place = tensor.shape, tensor.stride(), tensor.data_ptr()
    return place, 0 if tensor.is_inference() else version(tensor), tensor.requires_grad


def _note_writes(
    call: RecordedCall, new: NewCall, before: list[Any], observer: CallObserver
) -> Verdict | None:
    assert call.parent is not None
    call.hides_requires_grad = call.parent.hides_requires_grad
    for source, tensor, (place, count, learned) in zip(call.sources, new.tensors, before, strict=True):
        new_place, new_count, learns = _state_of(tensor)
        if new_place != place:
            return HOST_EFFECT
        if new_count != count or storage_id(tensor) in observer.written:
            memory = call.parent.memory_of(source)
            call.writes[memory] = max(call.writes.get(memory, 0), new_count - count)
            if memory < 0 and learns and new.context[GRAD]:
                return _HISTORY_IN_PLACE
        call.hides_requires_grad |= learns != learned
    written = {~memory for memory in call.writes if memory < 0}
    call.written_outside = call.parent.written_outside | written if written else call.parent.written_outside
    return None


def _note_results(
    call: RecordedCall, new: NewCall, result: Any, device: torch.device
) -> list[Tensor] | Verdict:
    """Gives the results that are new."""
    assert call.parent is not None
    tensors: list[Tensor] = []
    try:
        call.returns = template_of(result, tensors, [])
    except Unrecordable:
        return _ODD_RESULT
    if not _only_tensors(call.returns):
        return HOST_EFFECT
    known = dict(zip(map(id, new.tensors), call.sources, strict=True))
    given = reversed(list(zip(new.tensors, call.sources, strict=True)))
    memories = {storage_id(tensor): source for tensor, source in given}
    made: list[Tensor] = []
    for tensor in (each for each in tensors if id(each) not in known):
        if (
            type(tensor) is not Tensor
            or tensor.device != device
            or not is_dense(tensor)
            or tensor.is_complex()
        ):
            return rules.DOWNLOAD if tensor.device != device else _ODD_RESULT
        if tensor.requires_grad and tensor.is_leaf and storage_id(tensor) not in memories:
            return HOST_EFFECT  # backward will set its `.grad`
        slot = known[id(tensor)] = call.parent.made + len(made)
        memory = memories.setdefault(storage_id(tensor), slot)
        call.memories += (memory if memory >= call.parent.made else call.parent.memory_of(memory),)
        made.append(tensor)
    call.results, call.layouts = tuple(known[id(each)] for each in tensors), tuple(map(TensorLayout.of, made))
    call.made = call.parent.made + len(made)
    return made


def _only_tensors(template: Template) -> bool:
    if template.parts is None:
        return template.kind in (Tensor, type(None))
    return template.kind not in (dict, slice, torch.Size) and all(map(_only_tensors, template.parts))
