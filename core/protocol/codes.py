"""Every code that a finding can have, with its usual fix and the severity that `cgtop check` gives it."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from .findings import Finding, Severity


class Code(NamedTuple):
    severity: Severity
    fix: str


_COUNT_ON_DEVICE = (
    "Keep the value in a buffer and change it in place: `self.register_buffer('step', torch.zeros(()))`, "
    "then `self.step += 1`."
)

OUTSIDE_THE_STEP = "Call scheduler.step(), or assign group['lr'], outside the graphed function."

CODES = {
    # Will not capture.
    "host-read": Code(
        "error",
        "Keep the value a tensor: choose with torch.where, and return what you want to see as a metric.",
    ),
    "dynamic-shape": Code(
        "error", "Keep the full shape and mask it: torch.where(mask, x, 0), then divide by mask.sum()."
    ),
    "host-to-device": Code(
        "error",
        "Make the tensor once, with register_buffer. For one number, use it as it is, or "
        "torch.full((), value, device=...).",
    ),
    "device-to-host": Code("error", "Keep the tensor on the device, and copy it outside the step."),
    "explicit-sync": Code("error", "Remove the wait. The dashboard times the step, and `p` profiles it."),
    "hidden-sync": Code(
        "error", "Use an operation that does not wait for the device, or do it outside the step."
    ),
    "torch-cond": Code(
        "error",
        "Use `cond` from cgtop.core: cond(pred, true_fn, false_fn). If the result needs a gradient, "
        "compute both sides and choose with torch.where.",
    ),
    "unregistered-generator": Code(
        "error",
        "Leave out `generator=`. To keep it in a graph of your own, call "
        "graph.register_generator_state(generator) before the capture.",
    ),
    "reseeded-generator": Code(
        "error",
        "Make and seed the generator once, outside the step. For the same noise on every step, keep the "
        "noise in a buffer.",
    ),
    "wrong-stream": Code(
        "error",
        "Stay on the current stream, or fork and join: side.wait_stream(current) before the work, "
        "current.wait_stream(side) after it.",
    ),
    "out-of-memory": Code(
        "error", "Use a smaller batch with `accumulate`, or lower `graph.max_graphs` and `graph.unroll`."
    ),
    "uncapturable-optimizer": Code(
        "error", "Use an optimizer that takes `capturable=True`, or keep its step count in a device tensor."
    ),
    "unsupported": Code("error", ""),
    "torch-limit": Code(
        "error", "Your code is not at fault. Use torch 2.11 with a current driver, or update cgtop."
    ),
    "capture-failed": Code("error", "Move this call out of the step."),
    # Would replay wrongly.
    "frozen-value": Code("error", _COUNT_ON_DEVICE),
    "frozen-branch": Code(
        "error",
        f"{_COUNT_ON_DEVICE} Compute both sides and choose with torch.where, or use `cond` from cgtop.core.",
    ),
    "host-state": Code("error", _COUNT_ON_DEVICE),
    "host-random": Code(
        "error", "Draw on the device, with torch.rand((), device=x.device), and choose with torch.where."
    ),
    "host-iterator": Code(
        "error", "Take the item outside the step, and pass it in as a tensor of the batch."
    ),
    "rebound-tensor": Code(
        "error", "Write into the tensor instead: `old.copy_(new)`, or `+=`, `mul_`, `lerp_`."
    ),
    "frozen-hyperparameter": Code(
        "error", "Keep it constant, or make it a device tensor that is filled in place."
    ),
    "changed-outside": Code("error", "Keep the value in a device tensor, and change it with `fill_`."),
    "replay-differs": Code("error", "Look for a Python value that changes and reaches that tensor."),
    "unexamined": Code("error", "Set `graph.force: true` to capture all the same, then verify the replay."),
    # Notes.
    "side-effect": Code("note", "Do it outside the step, or return the value as a metric."),
    "cured": Code("note", ""),
    "not-graphed": Code("note", ""),
    "overflow": Code("note", ""),
}


def finding(code: str, message: str, *, fix: str = "", **details: Any) -> Finding:
    """`details` are Finding's other fields. Without `fix`, the code's usual one is given."""
    severity, usual_fix = CODES[code]
    return Finding(severity, code, message, fix or usual_fix, **details)


def as_written(found: Finding) -> Finding:
    """What the finding is without the help that a run gives, such as registering the user's generators."""
    return replace(found, severity="error", code=found.cures, cures="") if found.cures else found
