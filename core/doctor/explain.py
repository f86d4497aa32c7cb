"""Turns the exception of a failed capture into a finding."""

import re
import traceback
from collections.abc import Mapping

import torch

from ..graphs.conditional import CondError
from ..graphs.features import TorchLimit
from ..protocol.codes import finding
from ..protocol.findings import Finding
from ..purity.places import Site, site_of

# What CUDA says about every call after the one that broke the capture.
_AFTERMATH = re.compile("previous error during capture|CaptureInvalidated")
_CAUSES = (
    ("out of memory", "out-of-memory", "The capture ran out of memory: a graph keeps all that a step needs"),
    ("unjoined|legacy stream|non-default stream|capturing blocking stream|uncaptured work|same stream",
     "wrong-stream", "The step works on a stream that is not part of the capture"),
    ("capturable", "uncapturable-optimizer", "The optimizer cannot be captured"),
    ("not in capture mode|[Oo]ffset increment|Generator", "reseeded-generator",
     "The step makes, seeds or draws from a generator that the graph cannot follow"),
    ("Cannot copy between CPU and CUDA", "host-to-device", "The step copies between the host and the device"),
    ("synchronizing CUDA operation|not permitted when stream is capturing", "hidden-sync",
     "This call waits for the device, which a capture does not allow"),
)  # fmt: skip


def first_cause(error: BaseException) -> BaseException:
    """Of the exceptions that one capture raised on top of each other, the first."""
    seen = {id(error)}
    while (earlier := error.__cause__ or error.__context__) is not None and id(earlier) not in seen:
        # A context that was handled, such as a KeyError before a lookup's own error, is no cause.
        if error.__cause__ is None and not (
            _AFTERMATH.search(str(error)) or isinstance(earlier, RuntimeError)
        ):
            break
        seen.add(id(earlier))
        error = earlier
    return error


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}".rstrip(": .")


def site_of_error(error: BaseException, paths: Mapping[int, str]) -> Site:
    return site_of(list(traceback.walk_tb(error.__traceback__))[::-1], paths)


def explain(error: BaseException, paths: Mapping[int, str]) -> Finding:
    cause = first_cause(error)
    if limit := next((each for each in (error, cause) if isinstance(each, TorchLimit)), None):
        return finding("torch-limit", str(limit))
    site = site_of_error(cause, paths)
    if isinstance(cause, CondError):
        fix = "Give both branches of `cond` results of one shape and dtype that need no gradient."
        return site.finding("unsupported", f"This `cond` cannot be captured: {cause}", fix=fix)
    text = "out of memory" if isinstance(cause, torch.OutOfMemoryError | MemoryError) else str(cause)
    code, words = next(
        ((code, words) for pattern, code, words in _CAUSES if re.search(pattern, text)),
        ("capture-failed", "The capture failed"),
    )
    if code == "host-to-device" and _inside(cause, "_higher_order_ops/flex_attention.py"):
        message = "Uncompiled, `flex_attention` copies from the host, so it cannot be captured."
        return site.finding(code, message, fix="Call `torch.compile(flex_attention)`, or compile the model.")
    return site.finding(code, f"{words} ({summary(cause)}).")


def _inside(error: BaseException, file: str) -> bool:
    return any(frame.f_code.co_filename.endswith(file) for frame, _ in traceback.walk_tb(error.__traceback__))
