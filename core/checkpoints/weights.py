"""`init_from`: start from saved weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..config.errors import ConfigError, listed
from ..config.schema import Place
from .files import CheckpointError, Warn, read_weights, to_stderr


def load_initial_weights(model: nn.Module, path: Path, place: Place, warn: Warn = to_stderr) -> None:
    try:
        weights = read_weights(path, warn)
    except CheckpointError as error:
        raise ConfigError(place, str(error)) from None
    if problem := mismatch(model.state_dict(), weights):
        raise ConfigError(place, f"{path} does not fit the model: {problem}.")
    model.load_state_dict(weights)


def mismatch(expected: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    if missing := [key for key in expected if key not in given]:
        return f"it lacks {some(missing)}"
    if extra := [key for key in given if key not in expected]:
        return f"the model has no {some(extra)}"
    for key, tensor in expected.items():
        sized = isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
        if sized and tensor.shape != given[key].shape:
            return f"`{key}` is {list(given[key].shape)} there and {list(tensor.shape)} in the model"
    return ""


def some(keys: list[str]) -> str:
    return listed(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
