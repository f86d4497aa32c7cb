"""The private Lightning names that are needed before Lightning is imported. Checked against 2.6."""

from typing import Any


def trainer_of(module: Any) -> Any:
    """None where the public name would raise."""
    return getattr(module, "_trainer", None)


def trains_in_children(trainer: Any) -> bool:
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"
