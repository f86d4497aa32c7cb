"""Why a follower ends a stretch or runs one eagerly, in the words of its findings."""

from ..doctor.rules import Verdict
from ._torch import DDP_FUNCTIONS
from .costs import CUSTOM_FUNCTION

UNUSUAL_CONTEXT = Verdict(
    "unsupported",
    "runs under saved-tensor hooks, a dispatch mode or a transform, and so eagerly",
    "Activation checkpointing does that. If memory allows, go without it.",
)
UNSEEN = Verdict("unsupported", "is out of torch's sight, and may use a tensor, a stream or another thread")
_DDP = Verdict(
    "unsupported", "does its own work round the model, between two graphs", "Nothing needs to change."
)
PROFILED = "cannot be recorded while a profiler has Python's hook"
TOO_MANY_NEW = "comes after too many new torch calls in one step to record any more"
HOOK = Verdict(
    "unsupported",
    "needs the tensor's real history",
    "If it only serves to look at the gradient, do it on a few steps, not on each.",
)
ASIDE = {
    "function": CUSTOM_FUNCTION,
    "script": Verdict("unsupported", "is TorchScript, which runs eagerly", "Call the plain Python function."),
    "compiled": Verdict(
        "unsupported",
        "makes code that cannot be followed inside",
        "Mend the other findings, so that the step is sealed with it, or leave it uncompiled.",
    ),
    "fast path": Verdict(
        "unsupported",
        "may take torch's fast path for inference",
        "Call torch.backends.mha.set_fastpath_enabled(False).",
    ),
}
HISTORY_WANTED = "makes a tensor whose own gradient is asked for"
HISTORY_KEPT = "leaves tensors with a history that other code may differentiate"
OTHER_SETTINGS = "ends under other settings of torch than it began with"


def unseen(name: str) -> tuple[str, Verdict]:
    """For a C function, with the name to give it."""
    return ("DistributedDataParallel", _DDP) if name in DDP_FUNCTIONS else (name, UNSEEN)
