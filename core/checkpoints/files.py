"""Checkpoints on disk: `checkpoints/step-N.pt`, or a folder `step-N` with `run.pt` beside the shards.

`best.pt` is one more, of either kind, which is never listed, pruned or resumed from.
"""

import errno
import os
import pickle
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ..runs.replacing import replacing
from ..stepping.failure import TrainingError
from .integrity import check_archive, check_shards

FORMAT = 1
FOLDER = "checkpoints"
RUN_FILE = "run.pt"
BEST = "best.pt"
PARTIAL = ".partial"
_REPLACED = ".old"  # a folder's name while a new one of the same step takes its place

T = TypeVar("T")
Warn = Callable[[str], None]


class CheckpointError(TrainingError):
    pass


class Unreadable(CheckpointError):
    """The fault is in this checkpoint's content, so an older one may do."""


def to_stderr(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def listed_checkpoints(run_folder: Path) -> list[tuple[int, Path]]:
    """Oldest first."""
    folder = run_folder / FOLDER
    names = os.listdir(folder) if folder.is_dir() else []
    matches = (re.fullmatch(r"step-(\d+)(\.pt|\.old)?", name) for name in names)
    found = sorted((int(match[1]), match[2] != _REPLACED, match[0]) for match in matches if match)
    return [(step, folder / name) for step, _, name in found]


def best_checkpoint(run_folder: Path) -> Path | None:
    path = run_folder / FOLDER / BEST
    return next((each for each in (path, path.with_suffix(_REPLACED)) if each.exists()), None)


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


def write_in_place_of(content: object, path: Path) -> None:
    """A file that is there stays until the new one is whole. Raises OSError, with the system's reason."""
    try:
        with replacing(path) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        if (refusal := _refusal(error)) is None:
            raise
        raise OSError(refusal.errno, refusal.strerror, str(path)) from error


def reason(error: BaseException) -> str:
    text = getattr(_refusal(error), "strerror", None) or str(error).strip().partition("\n")[0]
    return text.rstrip(".") or type(error).__name__


def _refusal(error: BaseException | None) -> OSError | None:
    """torch buries a failed write under errors of its own, about positions in the archive."""
    while error is not None and not (isinstance(error, OSError) and error.strerror):
        error = error.__cause__ or error.__context__
    return error


def commit(partial: Path, path: Path) -> None:
    """Give a complete checkpoint its name. One of the same step is listed until then."""
    replaced = path.with_suffix(_REPLACED)
    if path.is_dir() or (path.exists() and partial.is_dir()):  # a rename replaces only a file, by a file
        remove(replaced)
        path.rename(replaced)
    partial.replace(path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    remove(replaced)


def prune(run_folder: Path, keep: int, spare: Container[int | None]) -> list[int]:
    """Drop all but the newest `keep`. Gives the steps that stay only for being in `spare`."""
    older = listed_checkpoints(run_folder)[:-keep]
    for step, path in older:
        if step not in spare:
            remove(path)
    return [step for step, _ in older if step in spare]


def set_aside_after(path: Path) -> list[Path]:
    """Rename the checkpoints that are newer than `path`, so that they are neither listed nor pruned."""
    paths, moved = [each for _, each in listed_checkpoints(path.parents[1])], []
    for each in paths[paths.index(path) + 1 :]:
        names = (each.with_name(f"{each.name}.unreadable{number or ''}") for number in count())
        try:
            moved.append(each.rename(next(name for name in names if not name.exists())))
        except OSError as error:
            raise CheckpointError(f"cannot move {each} aside: {reason(error)}.") from error
    return moved


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _load(path: Path, *, checked: bool = True) -> Any:
    """Of a sharded checkpoint, all but the model and the optimizer."""
    file = path / RUN_FILE if path.is_dir() else path
    try:
        if checked and zipfile.is_zipfile(file):  # torch's older format has no checksums
            check_archive(file)
        if checked and path.is_dir():
            check_shards(path)
        return torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise CheckpointError(f"cannot read {path}: {reason(error)}.") from error
    except FileNotFoundError as error:
        raise Unreadable(f"cannot read {error.filename or path}: {reason(error)}.") from error
    except Exception as error:
        problem = "it is damaged, or not from torch.save"
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # EINVAL: a seek that damage led to
            problem = reason(error)
        elif isinstance(error, pickle.UnpicklingError) and _holds_objects(file):
            problem = "it holds objects other than tensors and plain values"
        raise Unreadable(f"cannot read {path}: {problem}.") from error


def _holds_objects(file: Path) -> bool:
    """Of a file that `weights_only` refused. Of torch's older format, only the start is checked."""
    with suppress(Exception), file.open("rb") as stream:  # a damaged pickle may raise anything
        if zipfile.is_zipfile(file):
            return bool(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        start = pickle.dumps(torch.serialization.MAGIC_NUMBER, torch.serialization.DEFAULT_PROTOCOL)
        return stream.read(len(start)) == start
    return False


def newest_readable(run_folder: Path, reader: Callable[[Path], T], warn: Warn) -> tuple[Path, T]:
    """Of a run that has checkpoints. It changes no file."""
    problems: list[str] = []
    for step, path in reversed(listed_checkpoints(run_folder)):
        try:
            content = reader(path)
        except Unreadable as error:
            problems.append(str(error))
            continue
        for problem in problems:
            warn(f"{problem} The checkpoint of step {step:,} is used instead.")
        return path, content
    way_out = (
        f"No checkpoint is left to use. Restore one, or move {run_folder / FOLDER} away to start afresh."
    )
    raise CheckpointError("\n  ".join([*problems, way_out]))


def read(path: Path, *, checked: bool = True) -> dict[str, Any]:
    """All of a checkpoint; of a sharded one, all but the model and the optimizer."""
    content = _load(path, checked=checked)
    version = content.get("cgtop_format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise Unreadable(f"{path} is not a cgtop checkpoint.")
    if version > FORMAT:
        raise CheckpointError(
            f"{path} has format {version}, and this cgtop reads up to {FORMAT}. Update cgtop."
        )
    return content


def read_weights(path: Path, warn: Warn = to_stderr) -> Mapping[str, Any]:
    """From a run folder's latest checkpoint, a checkpoint, a Lightning checkpoint or a saved state dict."""
    if listed_checkpoints(path):
        return latest_weights(path, warn)[1]
    if path.is_dir() and not (path / RUN_FILE).is_file():
        raise CheckpointError(f"{path} holds no checkpoint.")
    return _weights_in(path, _load(path), warn)


def latest_weights(run_folder: Path, warn: Warn) -> tuple[int, Mapping[str, Any]]:
    """With their step."""
    path, content = newest_readable(run_folder, _load, warn)
    return int(path.stem.removeprefix("step-")), _weights_in(path, content, warn)


def weights_and_step(path: Path, warn: Warn) -> tuple[int, Mapping[str, Any]]:
    content = read(path)
    return content["step"], _weights_in(path, content, warn)


def _weights_in(path: Path, content: Any, warn: Warn) -> Mapping[str, Any]:
    if not isinstance(content, Mapping):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not weights by name.")
    if "cgtop_format" in content and content.get("flaw"):
        sound = "".join(f" The last sound checkpoint is of step {step:,}." for step in content["sound"][:1])
        warn(f"In {path}, {content['flaw']}.{sound}")
    if path.is_dir():
        return _joined_shards(path)
    nested = (content.get(key) for key in ("model", "state_dict"))
    return next((each for each in nested if isinstance(each, Mapping)), content)


def _joined_shards(path: Path) -> Mapping[str, Any]:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.TemporaryDirectory() as folder:
        dcp_to_torch_save(path, Path(folder, "whole.pt"))
        return _load(Path(folder, "whole.pt"), checked=False)["model"]
