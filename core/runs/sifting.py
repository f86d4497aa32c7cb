"""A list of runs made readable: what sets each apart, a filter, and an order."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..protocol.ranking import Criterion
from ..protocol.settings import differing_flat, setting_text, short_keys, value_text
from .listing import RunEntry


def distinctions(runs: Sequence[RunEntry]) -> list[dict[str, Any]]:
    """Each run's settings that differ from those of a run of the same file or the same model class.

    Unrelated runs differ in everything, which would bury a sweep's one setting.
    """
    families: dict[Hashable, list[int]] = defaultdict(list)
    for index, run in enumerate(runs):
        if run.settings is not None:
            families["file", run.source.rpartition("/")[2]].append(index)
            if isinstance(model := run.settings.get("model.class_path"), str):
                families["model", model].append(index)
    found: list[dict[str, Any]] = [{} for _ in runs]
    for members in dict.fromkeys(map(tuple, families.values())):
        for key, values in differing_flat([runs[index].settings for index in members]).items():
            for index, value in zip(members, values, strict=True):
                if value is not None:
                    found[index][key] = value
    return found


def distinction_texts(found: Sequence[dict[str, Any]]) -> list[str]:
    """`lr=0.1 seed=2`. They may hold control characters."""
    names = short_keys({key: None for each in found for key in each})
    return [" ".join(f"{names[k]}={setting_text(k, value)}" for k, value in each.items()) for each in found]


def _matches(run: RunEntry, distinction: str, query: str) -> bool:
    """Every word must be in the name, status, host or `distinction`, or be a KEY=VALUE of the config."""
    said = f"{run.name} {run.status} {run.remote or run.host} {distinction}".casefold()
    return all(
        _has_setting(run, *word.split("=", 1))
        if "=" in word and word not in run.name.casefold()
        else word in said
        for word in query.casefold().split()
    )


def _has_setting(run: RunEntry, name: str, wanted: str) -> bool:
    for key, value in (run.settings or {}).items():
        whole = f".{key}".casefold()
        short = whole.replace(".init_args", "").removesuffix(".class_path")
        if whole.endswith(f".{name}") or short.endswith(f".{name}"):
            if wanted in ("", value_text(value).casefold(), setting_text(key, value).casefold()):
                return True
            with suppress(ValueError):
                if isinstance(value, int | float) and float(wanted) == value:
                    return True
    return False


def _cost(run: RunEntry, value: float | None) -> float:
    return Criterion.parse(run.criterion).cost(value)


# Lower comes first, and infinity is a run that has no such figure.
_ORDERS: dict[str, Callable[[RunEntry], Any]] = {
    "best": lambda run: _cost(run, run.best_validation),
    "last": lambda run: _cost(run, run.last_validation),
    "loss": lambda run: Criterion().cost(run.loss),
    "speed": lambda run: Criterion(highest=True).cost(run.steps_per_second),
    "step": lambda run: -run.step,
    "name": lambda run: (run.name.casefold(), run.remote),
    "updated": lambda run: -run.updated,
}
ORDERS = tuple(_ORDERS)


@dataclass(frozen=True)
class Sieve:
    query: str = ""
    order: str | None = None  # one of ORDERS; None keeps the order that the runs come in
    reverse: bool = False

    @property
    def column(self) -> str:
        """The head of the column that it sorts by."""
        return {"last": "val", "speed": "steps/s"}.get(self.order or "", self.order or "")

    def sift(self, runs: Sequence[RunEntry], texts: Sequence[str]) -> list[int]:
        """The indices of the matching runs, the best first. Those without the figure are always last."""
        keys = {
            index: _ORDERS[self.order](run) if self.order else index
            for index, run in enumerate(runs)
            if not self.query or _matches(run, texts[index], self.query)
        }
        ranked = sorted((i for i in keys if keys[i] != math.inf), key=keys.__getitem__, reverse=self.reverse)
        return ranked + [index for index in keys if keys[index] == math.inf]
