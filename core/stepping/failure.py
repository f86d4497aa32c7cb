"""An exception from a training step, in words that name the user's line."""

import traceback

import torch

from ..purity.places import author_of_file

_ASSERT = (
    "A kernel failed a check, most often an index or class label out of range. CUDA reports it late, so the "
    "line may not be the cause: run with device=cpu, or with mode=eager and CUDA_LAUNCH_BLOCKING=1."
)
_MEMORY = "Use a smaller batch with `accumulate`, or a lower precision."


class TrainingError(RuntimeError):
    """Training cannot go on, for a reason that the message gives in full."""


def describe_failure(error: BaseException) -> str:
    if isinstance(error, TrainingError):
        return str(error)
    try:
        said = str(error)
    except Exception:  # the user's class has a faulty __str__; its name and line still say much
        said = ""
    lines = said.strip().splitlines() or [""]
    # A DataLoader worker's error arrives as text, with the real cause last.
    cause = f"{lines[0]} {lines[-1]}" if lines[0].startswith("Caught ") else lines[0]
    text = f"{type(error).__name__}: {cause}" if cause else type(error).__name__
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if author_of_file(each.filename) == "user"
    ]
    if frames:
        text = f"{frames[-1].filename}:{frames[-1].lineno}: {text}"
    if "device-side assert" in said:
        return f"{text}\n  {_ASSERT}"
    return f"{text}\n  {_MEMORY}" if isinstance(error, torch.OutOfMemoryError) else text
