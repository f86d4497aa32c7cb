"""A culprit in words, with advice that fits it."""

import inspect
import linecache
import math
from typing import Literal

import torch

from ..protocol.events import Overflow
from ..protocol.findings import StackFrame
from ..purity._torch import is_compiled
from ..purity.places import author_of_file
from ._torch import has_compiled
from .blame import Culprit
from .diagnosis import CLEAN_DATA, DOMAIN, LOST_WEIGHTS, Diagnosis, diagnosis_of, figure
from .look import CodeLine, ModuleCall
from .tree import ModuleTree
from .trouble import StepRow, Trouble
from .values import HALF_MAX, Extent

_IN_FP32 = "run it in fp32, on `x.float()` under `torch.autocast(..., enabled=False)`"
_STEEP = "Look there for a large factor, or a root, norm, log or division near 0, which needs an epsilon."
_DIVERGED = 1e12
_COMPILED = "Compiled code is seen only as a whole: run without torch.compile to find the layer inside."
_SPREAD = (
    "An update spreads NaN to every layer, so there may be more. Resume from a checkpoint, with a lower "
    "learning rate or gradient clipping."
)


class CulpritWords:
    def __init__(self, culprit: Culprit, tree: ModuleTree, row: StepRow, trouble: Trouble) -> None:
        self._culprit, self._tree, self._row, self._trouble = culprit, tree, row, trouble
        self._module = self._known(culprit.call).module
        if culprit.weight is not None and (place := tree.place_of(culprit.weight)) is not None:
            own = any(each is culprit.weight for each in self._module.parameters(recurse=False))
            self._module = self._module if own else tree.modules[tree.owners[place]]

    def diagnosis(self, copied_at: int | None = None) -> Diagnosis:
        """`copied_at` is the step whose weights stood in for the run's, if any did."""
        culprit, (file, number) = self._culprit, self._place()
        path = self._tree.path_of(self._module) or ""
        if culprit.handed_to is not None and not path:  # the model's own code has no path to name
            path = self._tree.path_of(culprit.handed_to.module) or ""
        words = {"forward": self._forward, "backward": self._backward, "gradient": self._gradient}
        message, fix = words[culprit.phase]()
        if _is_compiled(culprit.call.module) and culprit.phase != "gradient":
            fix += f" {_COMPILED}"
        if copied_at is not None:
            message += f" This was found with the weights of step {copied_at:,}."
            fix += "" if self._trouble.scale else f" {LOST_WEIGHTS}"
        event = Overflow(
            step=self._row.step,
            module=path,
            phase=culprit.phase,
            message=message[:1].upper() + message[1:],
            fix=fix,
            cause=self._cause(),
            since=self._trouble.since,
            file=file,
            line=number,
            dtype=culprit.made.dtype_name,
            largest_in=culprit.given.largest if culprit.given else None,
            largest_out=culprit.made.largest,
        )
        return diagnosis_of(event, self._row.lost or not culprit.predicted, self._stack(), culprit.op)

    def _cause(self) -> Literal["overflow", "batch", "weights"]:
        culprit = self._culprit
        if culprit.phase == "forward" and culprit.outside and not (culprit.given and culprit.given.learns):
            return "batch"
        return "weights" if culprit.bad_state else "overflow"

    def _forward(self) -> tuple[str, str]:
        culprit, name, made, when = self._culprit, self._name(), self._culprit.made, self._when()
        if culprit.outside:
            return self._from_outside()
        if culprit.bad_state:
            return self._bad_state(*culprit.bad_state)
        value = "the result" if culprit.op or culprit.handed_to else "its output"
        sizes = f"{self._given('its input')}{value} {_reaches(made)}"
        if culprit.predicted:
            message = f"{name} most likely overflowed in forward at step {self._trouble.since:,}{self._op()}."
            message += f" At step {self._row.step:,} {sizes}, close to the limit of {figure(HALF_MAX)}."
        elif culprit.handed_to is not None:
            message = f"The input of {self._name(culprit.handed_to)} is not finite in forward {when}"
            message += f", as {name} computes it{self._op()}: {sizes}."
        else:
            message = f"{name} {_fails(made)} in forward {when}{self._op()}: {sizes}."
        if culprit.source is not None:
            message += f" The values grow that large in {self._name(culprit.source)}."
        large = culprit.given is not None and culprit.given.largest * 64 > made.limit
        if (
            culprit.given is not None
            and _DIVERGED < culprit.given.largest < math.inf
            and culprit.given.learns
        ):
            return (
                message,
                "Values that large mean that training has diverged. Lower the learning rate, or clip.",
            )
        if math.isnan(made.largest) and not large:
            return message, DOMAIN
        if made.dtype != torch.float16:
            return message, "Clamp or normalise what it computes, and look for an exp, or a division by 0."
        fix = f"{'Scale or normalise its input' if large else 'Keep its values smaller'}, {_IN_FP32}"
        return message, f"{fix}, or use bf16. A lower loss scale does not help in forward."

    def _from_outside(self) -> tuple[str, str]:
        given, name, when = self._culprit.given, self._name(), self._when()
        assert given is not None
        if given.learns:
            message = f"The input of {name} is not finite in forward {when}, and comes from no module."
            return message, f"The cause is in the code before this call. {DOMAIN}"
        message = f"The input batch is bad {when}: {name} is given {figure(given.largest)} from outside."
        return message, f"Check the data, and the code before this call. {CLEAN_DATA}"

    def _bad_state(self, label: str, extent: Extent) -> tuple[str, str]:
        is_weight = extent.learns or label in dict(self._culprit.call.module.named_parameters())
        what = f"has {figure(extent.largest)}"
        what += f", which {self._culprit.made.dtype_name} cannot hold" if extent.finite else ""
        kind = "bad weights" if is_weight else "a bad buffer"
        message = f"{self._name()} has {kind} {self._when()}: `{label}` {what}."
        if extent.finite:
            return message, "Check how they are initialised or loaded, add weight decay, or use bf16."
        if not is_weight:
            return message, "A skipped step does not take back what it wrote to a buffer: check that write."
        return message, "Check how they are initialised or loaded." if self._trouble.since <= 1 else _SPREAD

    def _backward(self) -> tuple[str, str]:
        culprit, made, name, when = self._culprit, self._culprit.made, self._name(), self._when()
        if culprit.outside:
            message = (
                f"The gradient from the loss overflows {when}: entering {name}, it {self._scaled(made)}."
            )
            return message, f"Average the loss and do not sum it, and normalise the targets. {_STEEP}"
        message = f"{name} {_fails(made)} in backward {when}{self._op()}: "
        message += (
            f"{self._given('the gradient that it gets')}the one that it passes on {self._scaled(made)}."
        )
        half = made.dtype == torch.float16 or made.finite
        return message, _STEEP + (f" Or {_IN_FP32}, or use bf16." if half else "")

    def _gradient(self) -> tuple[str, str]:
        culprit, made = self._culprit, self._culprit.made
        names = (f"`{name}`" for name, each in self._module.named_parameters() if each is culprit.weight)
        verb = "is NaN" if math.isnan(made.largest) else "overflows"
        message = f"The gradient of {next(names, 'a weight')} in {self._name()} {verb} {self._when()}: "
        message += f"{self._given('the gradient that comes in')}the weight's {self._scaled(made)}."
        if culprit.others:
            message += f" So do those of {culprit.others:,} more."
        if culprit.source is not None:
            message += f" The gradient grows that large in {self._name(culprit.source)}."
        if made.dtype != torch.float16 and not made.finite:
            return message, f"Check how the weight is used, and any hook on it. {_STEEP}"
        why = "It is a sum over the batch of input times gradient."
        return message, f"{why} Normalise the layer's input, {_IN_FP32}, or use bf16."

    def _when(self) -> str:
        step, since = self._row.step, self._trouble.since
        return f"at step {step:,}" + (f" (the trouble began at step {since:,})" if since < step else "")

    def _given(self, what: str) -> str:
        given = self._culprit.given
        return f"{what} reaches {figure(given.largest)}, and " if given else ""

    def _scaled(self, extent: Extent) -> str:
        text, scale = _reaches(extent), self._row.scale
        if self._culprit.predicted and self._row.lost:
            text += ", which float16 cannot hold"
        elif self._culprit.predicted and self._trouble.scale:
            return f"{text} at a loss scale of {scale:g}, which is why that fell from {self._trouble.scale:g}"
        return text if scale == 1 else f"{text}, at a loss scale of {scale:g}"

    def _op(self) -> str:
        return f", in `{self._culprit.op}`" if self._culprit.op else ""

    def _known(self, call: ModuleCall) -> ModuleCall:
        """A module that was made on the spot counts as its caller's code."""
        known: ModuleCall | None = call
        while known is not None and self._tree.path_of(known.module) is None:
            known = known.parent
        return known or call

    def _name(self, call: ModuleCall | None = None) -> str:
        module = self._module if call is None else self._known(call).module
        path, kind = self._tree.path_of(module), type(module).__name__
        if path:
            return f"`{path}` ({kind})"
        if path is not None:
            return f"the model ({kind})"
        holds_model = any(each is model for each in module.modules() for model in self._tree.models)
        if _is_compiled(module):
            return "compiled code"
        return "the loss's code" if holds_model or type(module) is torch.nn.Module else f"the {kind}"

    def _lines(self) -> list[CodeLine]:
        """Innermost first."""
        culprit = self._culprit
        lines = [culprit.line or (culprit.handed_to.line if culprit.handed_to else None)]
        call: ModuleCall | None = culprit.call
        while call is not None:
            lines.append(call.line)
            call = call.parent
        return [each for each in lines if each is not None]

    def _place(self) -> tuple[str, int]:
        if lines := self._lines():
            return lines[0].file, lines[0].number
        code = getattr(inspect.unwrap(type(self._module).forward), "__code__", None)
        known = code is not None and author_of_file(code.co_filename) != "cgtop"
        return (code.co_filename, code.co_firstlineno) if code is not None and known else ("", 0)

    def _stack(self) -> tuple[StackFrame, ...]:
        return tuple(
            StackFrame(*line, linecache.getline(*line[:2]).strip()) for line in reversed(self._lines())
        )


def _is_compiled(module: torch.nn.Module) -> bool:
    return is_compiled(module) or (isinstance(module, torch.fx.GraphModule) and has_compiled())


def _reaches(extent: Extent) -> str:
    verb = "has" if math.isnan(extent.largest) else "reaches"
    return f"{verb} {figure(extent.largest)} in {extent.dtype_name}"


def _fails(extent: Extent) -> str:
    return "gives NaN" if math.isnan(extent.largest) else "overflows"
