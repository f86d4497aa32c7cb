"""What is told of a trouble, and the words for those that no module is to blame for."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from ..protocol.events import Overflow
from ..protocol.findings import Finding, StackFrame
from ..purity.places import Site
from ._torch import has_compiled
from .batches import BadValue
from .look import ModuleCall
from .trouble import StepRow, Trouble
from .values import Extent

DOMAIN = "Look there for a log, root, power or division of 0 or less, or a softmax over a row all masked."
LOST_WEIGHTS = "The weights are NaN by now, so resume from a checkpoint."
CLEAN_DATA = "Mend or drop that sample, or pass the batch through torch.nan_to_num."


class Diagnosis(NamedTuple):
    event: Overflow
    finding: Finding
    certain: bool  # seen in a step that was lost, on this rank's own tensors


def figure(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def diagnosis_of(
    event: Overflow, certain: bool, stack: tuple[StackFrame, ...] = (), op: str = ""
) -> Diagnosis:
    site = Site(event.file, event.line, event.module, stack)
    return Diagnosis(event, site.finding("overflow", event.message, fix=event.fix, op=op), certain)


def of_batch(bad: BadValue, steps_an_epoch: int | None, scaled: bool) -> Diagnosis:
    epoch, within = divmod(bad.step - 1, steps_an_epoch or 1)
    position = f" (step {within + 1:,} of epoch {epoch + 1:,})" if steps_an_epoch else ""
    message = f"The input batch of step {bad.step:,}{position} is bad: `{bad.field}` has {figure(bad.value)}"
    message += f" in sample {bad.position[0]}" if bad.position else ""
    message += f", at index {list(bad.position)}" if len(bad.position) > 1 else ""
    message += "" if bad.row is None else f". That is row {bad.row:,} of the dataset"
    message, fix = f"{message}.", CLEAN_DATA
    if math.isfinite(bad.value):
        message, fix = (
            f"{message} The value is too large for float16.",
            "Normalise the data, or drop that sample.",
        )
    fix += " The step was skipped." if scaled else f" No loss scale skipped the step. {LOST_WEIGHTS}"
    event = Overflow(bad.step, "", "forward", message, fix, "batch", bad.step)
    return diagnosis_of(replace(event, dtype=bad.dtype, largest_in=bad.value), True)


def of_loss(row: StepRow, trouble: Trouble, last: ModuleCall, largest: Extent | None) -> Diagnosis:
    """Every module was finite, and the loss was not."""
    size = f", and reaches {figure(largest.largest)} in {largest.dtype_name} at the end" if largest else ""
    message = f"The loss is not finite at step {row.step:,}, though every module's output is{size}."
    fix = f"The cause is in the targets or the loss's own code. Compute it in fp32. {DOMAIN}"
    file, number = last.line[:2] if last.line else ("", 0)
    event = Overflow(row.step, "", "forward", message, fix, "overflow", trouble.since, file, number)
    return diagnosis_of(event, True)


def of_spread(trouble: Trouble, copied_at: int | None, steps: int) -> Diagnosis:
    """The weights are NaN, and nothing tells where that began."""
    message = f"The loss is not finite since step {trouble.since:,}, and the weights are full of NaN."
    if copied_at is not None and has_compiled():
        fix = "Check that step's batch and the learning rate. Compiled code may hide the layer: run without "
        fix += f"torch.compile to find it. {LOST_WEIGHTS}"
    elif copied_at is None or not steps:
        fix = (
            "That hides where it began. Resume from a checkpoint with a loss scale, which skips such a step."
        )
    else:
        message += f" With those of step {copied_at:,}, every module was finite on {steps} later batches."
        fix = f"Check that step's batch, the learning rate, and the loss's own code. {LOST_WEIGHTS}"
    return diagnosis_of(Overflow(trouble.since, "", "forward", message, fix, "weights", trouble.since), False)


def of_passing(trouble: Trouble, steps: int, lost: int) -> Diagnosis:
    """No module was at fault in the `steps` that were looked at, of which some were `lost` too."""
    what = "The loss scale fell" if trouble.scale else "The loss was not finite"
    if not steps:
        seen, fix = "the run ended before a step could be looked at", "Run it for more steps."
    elif lost:
        seen = f"no module showed why in the {steps} steps that were looked at"
        fix = "The cause is outside the modules: in the loss's own code, a hook, or on another rank."
    else:
        seen = f"the {steps} later steps that were looked at were sound"
        fix = "Look at that step's batch: a rare sample, or targets that are all ignored, can do this."
    step, message = trouble.since, f"{what} at step {trouble.since:,}, and {seen}."
    event = Overflow(step, "", "gradient" if trouble.scale else "forward", message, fix, since=step)
    return diagnosis_of(event, False)


def on_rank(diagnosis: Diagnosis, rank: int) -> Diagnosis:
    event = replace(diagnosis.event, message=f"On rank {rank}: {diagnosis.event.message}")
    return diagnosis._replace(event=event, finding=replace(diagnosis.finding, rank=rank))
