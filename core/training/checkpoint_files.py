"""Checkpoints on disk: `checkpoints/step-N.pt`, or a folder `step-N` with `run.pt` beside the shards."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..stepping.failure import TrainingError

FORMAT = 1
FOLDER = "checkpoints"
RUN_FILE = "run.pt"
PARTIAL = ".partial"


class CheckpointError(TrainingError):
    pass


def listed_checkpoints(run_folder: Path) -> list[tuple[int, Path]]:
    """Oldest first."""
    folder = run_folder / FOLDER
    names = os.listdir(folder) if folder.is_dir() else []
    matches = (re.fullmatch(r"step-(\d+)(\.pt)?", name) for name in names)
    return sorted((int(match[1]), folder / match[0]) for match in matches if match)


def without_numpy(value: Any) -> Any:
    """A `weights_only` load refuses numpy's numbers, which layer-wise lrs often are."""
    if type(value) is dict:
        return {key: without_numpy(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value


def unloadable(path: Path) -> list[str]:
    """The classes in a checkpoint that a `weights_only` load refuses."""
    return torch.serialization.get_unsafe_globals_in_checkpoint(path / RUN_FILE if path.is_dir() else path)


def write_durably(content: object, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())


def commit(partial: Path, path: Path, keep: int) -> None:
    """Give a complete checkpoint its name, and only then drop older ones."""
    if path.is_dir():
        remove(path)
    partial.replace(path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    older = [each for _, each in listed_checkpoints(path.parents[1]) if each != path]
    for old in older[: max(0, len(older) - keep + 1)]:
        remove(old)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _load(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        problem = "it holds objects other than tensors and plain values" if "GLOBAL" in str(error) else ""
        raise CheckpointError(
            f"cannot read {path}: {problem or 'it is damaged, or not from torch.save'}."
        ) from error


def read(path: Path) -> dict[str, Any]:
    """All of a checkpoint; of a sharded one, all but the model and the optimizer."""
    content = _load(path / RUN_FILE if path.is_dir() else path)
    version = content.get("cgtop_format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise CheckpointError(f"{path} is not a cgtop checkpoint.")
    if version > FORMAT:
        raise CheckpointError(
            f"{path} has format {version}, and this cgtop reads up to {FORMAT}. Update cgtop."
        )
    return content


def read_weights(path: Path) -> Mapping[str, Any]:
    """From a run folder's latest checkpoint, a checkpoint, a Lightning checkpoint or a saved state dict."""
    if saved := listed_checkpoints(path):
        path = saved[-1][1]
    if (path / RUN_FILE).is_file():
        return _joined_shards(path)
    if path.is_dir():
        raise CheckpointError(f"{path} holds no checkpoint.")
    content = _load(path)
    if not isinstance(content, Mapping):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not weights by name.")
    nested = (content.get(key) for key in ("model", "state_dict"))
    return next((each for each in nested if isinstance(each, Mapping)), content)


def _joined_shards(path: Path) -> Mapping[str, Any]:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.TemporaryDirectory() as folder:
        dcp_to_torch_save(path, Path(folder, "whole.pt"))
        return _load(Path(folder, "whole.pt"))["model"]
