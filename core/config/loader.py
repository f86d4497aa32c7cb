"""A YAML file and its overrides to a Config. Nothing that the file names is imported here."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .document import YamlNode, parse
from .errors import ConfigError, closest, quote
from .keys import DEVICE_PATTERN, IGNORED_PREFIXES, settings
from .overrides import apply_override
from .scalars import read_scalar
from .schema import Config, Data, LossScale, Place
from .sections import SectionReader
from .specs import describe
from .text import read_text

_NEEDED = "A config needs `model`, `data` and `optimizer`."
_LIGHTNING_CLI_KEYS = ("trainer", "fit", "ckpt_path")


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    path = Path(os.path.expanduser(path))
    root = _read_root(path)
    for override in overrides:
        root = apply_override(root, override)
    entries = dict(root.value)
    scaling = _take_scaling_switch(entries)
    reader = SectionReader(path.absolute().parent)
    config = reader.read(Config, YamlNode(entries, root.place), path=path.absolute(), places=reader.places)
    _check_combinations(config)
    return replace(config, device=_device(config), loss_scale=_loss_scale(config, scaling))


def _read_root(path: Path) -> YamlNode:
    whole_file = Place(str(path))
    if path.suffix in (".py", ".ipynb", ".toml", ".ini"):
        raise ConfigError(whole_file, f"a config is a YAML file, not a {path.suffix} file.")
    root = parse(read_text(path), lambda line: Place(str(path), line))
    if root is None:
        raise ConfigError(whole_file, f"the file is empty. {_NEEDED}")
    if not isinstance(root.value, dict):
        raise ConfigError(root.place, f"expected `key: value` lines, not {describe(root)}. {_NEEDED}")
    _refuse_lightning_cli(root)
    entries = {key: node for key, node in root.value.items() if not _only_holds_anchors(key, node)}
    return YamlNode(entries, root.place)


def _refuse_lightning_cli(root: YamlNode) -> None:
    for key in _LIGHTNING_CLI_KEYS:
        if key in root.value and not root.value[key].anchored:
            raise ConfigError(
                root.value[key].place,
                f"`{key}` belongs to a LightningCLI file, which cgtop does not read. Use `cgtop` for "
                "`python`, as in `cgtop main.py fit --config FILE`. Or start the script as before, with "
                "this among the file's `trainer.callbacks`, then `cgtop attach`:\n"
                "  - class_path: cgtop.core.lightning.GraphCallback",
            )


def _only_holds_anchors(key: object, node: YamlNode) -> bool:
    if key in settings(Config):
        return False
    return str(key).startswith(IGNORED_PREFIXES) or (node.anchored and not closest(key, settings(Config)))


def _take_scaling_switch(entries: dict[str, YamlNode]) -> bool | None:
    """Remove `loss_scale: true` or `false`, and return it."""
    node = entries.get("loss_scale")
    if node is None or isinstance(node.value, dict) or node.value is None:
        return None
    switch = read_scalar(node.text)
    if not isinstance(switch, bool):
        raise ConfigError(
            node.place,
            f"`loss_scale` must be true, false or a mapping such as `{{init: 256}}`, not {describe(node)}.",
        )
    entries["loss_scale"] = YamlNode({} if switch else None, node.place)
    return switch


def _loss_scale(config: Config, switch: bool | None) -> LossScale | None:
    scale = config.loss_scale
    if scale is None:
        return LossScale() if switch is None and config.precision == "fp16" else None
    if scale.min > scale.max and {"loss_scale.min", "loss_scale.max"} <= config.places.keys():
        raise ConfigError(config.place("loss_scale.min"), "`loss_scale.min` is above `loss_scale.max`.")
    return replace(scale, min=min(scale.min, scale.init), max=max(scale.max, scale.init))


def _device(config: Config) -> str:
    device = config.device.lower()
    if not re.fullmatch(DEVICE_PATTERN, device):
        meant = f"cuda:{device}" if device.isdigit() else re.sub("^gpu", "cuda", device)
        hint = f" Did you mean {quote(meant)}?" if meant != device else ""
        raise ConfigError(
            config.place("device"),
            f"`device` must be `auto`, `cpu`, `cuda` or `cuda:N`, not {quote(config.device)}.{hint}",
        )
    if config.devices > 1 and ":" in device:
        raise ConfigError(
            config.place("device"),
            f"{config.devices} ranks cannot share `{device}`. Use `cuda` and CUDA_VISIBLE_DEVICES.",
        )
    return device


def _check_combinations(config: Config) -> None:
    if config.step and config.loss:
        raise ConfigError(
            config.place("loss"), "`step` computes the loss itself, so `loss` would not be used. Remove one."
        )
    if (best := config.checkpoint.best) is not None and not _is_criterion(best):
        raise ConfigError(
            config.place("checkpoint.best"),
            f"`checkpoint.best` names a validation metric, as `loss` or `max:accuracy`, not {quote(best)}.",
        )
    _check_loader_options(config, config.data, "data")
    if config.validate:
        _check_loader_options(config, config.validate.data, "validate.data")


def _is_criterion(text: str) -> bool:
    metric = re.sub("^(max|min):", "", text)
    return metric == metric.strip() and isinstance(read_scalar(metric), str)


def _check_loader_options(config: Config, data: Data, name: str) -> None:
    if data.batch_size is not None:
        return
    for option in ("shuffle", "collate_fn", "drop_last"):
        if getattr(data, option):
            raise ConfigError(
                config.place(f"{name}.{option}"),
                f"`{option}` needs `{name}.batch_size`: without it the data is taken as ready batches.",
            )
