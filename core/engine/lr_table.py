"""A schedule in device tables, indexed by applied updates, so that a skip need not reach the host."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..graphs._torch import mark_stepped
from ..graphs.pinned import PinnedPool

TABLE_ROWS = 16384  # more than the reporter lets the host run ahead, plus a launch and a chunk
_CHUNK = 512
# Beside the lr, the tables hold these: the columns of each in a group's row.
_COLUMNS = {"momentum": slice(0, 1), "betas": slice(0, 2), "weight_decay": slice(2, 3)}
SCHEDULED_KEYS = frozenset(_COLUMNS)


def _plain(value: object) -> bool:
    """Whether a `weights_only` load can read it back."""
    if type(value) in (dict, Counter):
        return all(_plain(key) and _plain(each) for key, each in value.items())  # type: ignore[attr-defined]
    if type(value) in (list, tuple):
        return all(map(_plain, value))  # type: ignore[call-overload]
    return type(value) in (type(None), bool, int, float, str, torch.Tensor)


def _bare(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {key: each for key, each in group.items() if key != "params" and _plain(each)} for group in groups
    ]


class LrTable:
    """The scheduler steps on shadow groups: ahead of training if `per_step`, else when told to `advance`."""

    def __init__(self, optimizer: Optimizer, scheduler: Any, per_step: bool, device: torch.device) -> None:
        self._optimizer, self._scheduler, self._device = optimizer, scheduler, device
        self.on_plateau = isinstance(scheduler, ReduceLROnPlateau)
        self.per_step = per_step and scheduler is not None and not self.on_plateau
        self.per_epoch = scheduler is not None and not self.per_step and not self.on_plateau
        name = "no scheduler" if scheduler is None else type(scheduler).__name__
        self.kind = name + (" by epoch" if self.per_epoch else "")
        self._shadow = [group | {"lr": float(group.get("lr") or 0)} for group in optimizer.param_groups]
        self._baseline = [dict(group) for group in self._shadow]
        self.origin = repr((_bare(self._shadow), self._scheduler_state()))  # the settings it began with
        self._pairs = list(zip(self._shadow, self._baseline, strict=True))
        self._rows: dict[int, list[float]] = {}  # lrs by applied updates, from the oldest still needed
        self._others: dict[int, list[dict[str, Any]]] = {}  # the rest, where the scheduler has changed it
        self._advances = 0
        self._failure: Exception | None = None
        self._factor = 1.0
        self._drives_lr = scheduler is not None
        self.moved_keys: set[str] = set()
        self._pinned = PinnedPool()
        self.moved = ""  # says which other hyperparameter the scheduler changes, once that is known
        groups = len(self._shadow)
        self.table = torch.zeros(
            TABLE_ROWS if self.per_step else 1, groups, dtype=torch.float32, device=device
        )
        self.lrs = torch.zeros(groups, dtype=torch.float32, device=device)
        # NaN stands for the group's own value, which the scheduler has left alone.
        self.settings_table = self.table.new_full((*self.table.shape, 3), math.nan, dtype=torch.float64)
        self.settings = self.settings_table[0].clone()
        self.multiplier = torch.ones((), dtype=torch.float32, device=device)
        self.applied = torch.zeros((), dtype=torch.int64, device=device)
        mark_stepped(optimizer)
        self._note_row()
        self._upload(0, 1)
        self.look_up()

    def look_up(self) -> None:
        index = (self.applied % len(self.table)).view(1)
        torch.mul(self.table.index_select(0, index)[0], self.multiplier, out=self.lrs)
        self.settings.copy_(self.settings_table.index_select(0, index)[0])

    def cover(self, least: int, most: int, steps: int) -> int:
        """Between `least` and `most` updates are applied: fill the table for `steps` more.

        Gives how many of them have an lr, which is fewer once the scheduler has run out.
        """
        if not self.per_step:
            return steps
        if self._advances < most + steps and self._failure is None:
            for old in range(next(iter(self._rows)), least):
                del self._rows[old]
                self._others.pop(old, None)
            first = self._advances + 1
            try:
                self._step_scheduler(most + steps + _CHUNK - self._advances)
            except Exception as error:  # it is a fault only if training gets that far
                self._failure = error
            self._upload(first, self._advances + 1)
            self.look_up()  # the last step may have looked before its row was there
        if self._failure is not None and least > self._advances:
            raise self._failure
        return max(0, min(steps, self._advances + 1 - most))

    def advance(self, *metric: float) -> None:
        """Step a per-epoch or plateau scheduler."""
        self._rows, self._others = {}, {}
        self._step_scheduler(1, *metric)
        self._upload(self._advances, self._advances + 1)
        self.look_up()
        self.show(0)

    def show(self, applied: int) -> None:
        """Put the scheduled values for the next update into the optimizer's own groups.

        Nothing else is touched: some optimizers keep their running state there.
        """
        index = self._index(applied)
        others = self._others.get(index, self._baseline)
        for group, lr, rest in zip(self._optimizer.param_groups, self._rows[index], others, strict=True):
            group.update({key: rest[key] for key in self.moved_keys if key in rest})
            if self._drives_lr and group.get("lr") is not None:
                group["lr"] = lr * self._factor

    def show_settings(self) -> None:
        """As `show`, without the lr, and by reading the device."""
        for group, row in zip(self._optimizer.param_groups, self.settings.tolist(), strict=True):
            for key in self.moved_keys & group.keys():
                if not math.isnan((values := row[_COLUMNS[key]])[0]):
                    group[key] = tuple(values) if key == "betas" else values[0]

    def set_lr(self, lr: float, applied: int) -> bool:
        """Scale the whole schedule so that the first group's next lr is `lr`. False if that lr is now 0."""
        scheduled = self._rows[self._index(applied)][0]
        if scheduled:
            self._set_factor(lr / scheduled)
            self.show(applied)
        return bool(scheduled)

    def state_dict(self, applied: int) -> dict[str, Any]:
        first = self._index(applied)
        return {
            "kind": self.kind,
            "origin": self.origin,
            "applied": applied,
            "factor": self._factor,
            "advances": self._advances,
            "scheduler": self._scheduler_state(),
            "shadow": _bare(self._shadow),
            "rows": {index: row for index, row in self._rows.items() if index >= first},
            "others": {index: _bare(groups) for index, groups in self._others.items() if index >= first},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["scheduler"] is not None and self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])
        elif self._scheduler is not None and not self.on_plateau:
            while self._advances < state["advances"]:  # its state could not be stored, so live it again
                self._rows = {}
                self._step_scheduler(1)
        for group, saved in zip(self._shadow, state["shadow"], strict=True):
            group.update(saved)
        self.origin = state["origin"]
        self._advances, self._rows, self._others = (
            state["advances"],
            dict(state["rows"]),
            dict(state["others"]),
        )
        self.applied.fill_(state["applied"])
        for groups in self._others.values():
            self._notice_moved(groups)
        self._upload(self._index(state["applied"]), self._advances + 1)
        self._set_factor(state["factor"])
        self.show(state["applied"])

    def _scheduler_state(self) -> object:
        state = self._scheduler.state_dict() if hasattr(self._scheduler, "state_dict") else None
        return state if _plain(state) else None

    def _index(self, applied: int) -> int:
        return min(applied, self._advances) if self.per_step else self._advances

    def _set_factor(self, factor: float) -> None:
        self._drives_lr |= factor != self._factor
        self._factor = factor
        self.multiplier.fill_(factor)
        self.look_up()

    def _step_scheduler(self, times: int, *metric: float) -> None:
        own, self._optimizer.param_groups = self._optimizer.param_groups, self._shadow
        try:
            for _ in range(times):
                self._scheduler.step(*metric)
                self._advances += 1
                self._note_row()
        finally:
            self._optimizer.param_groups = own

    def _note_row(self) -> None:
        row = self._rows[self._advances] = []
        for group, baseline in self._pairs:
            baseline["lr"] = lr = group["lr"]
            row.append(float(lr))
        if self._shadow != self._baseline:
            self._others[self._advances] = [dict(group) for group in self._shadow]
            self._notice_moved(self._shadow)

    def _notice_moved(self, groups: list[dict[str, Any]]) -> None:
        for group, baseline in zip(groups, self._baseline, strict=True):
            for key in group.keys() & baseline.keys() - self.moved_keys - {"lr", "params"}:
                if group[key] is not baseline[key] and group[key] != baseline[key]:
                    self.moved_keys.add(key)
                    self.moved = self.moved or f"`{key}` (from {baseline[key]} to {group[key]})"

    def _upload(self, first: int, end: int) -> None:
        while first < end:
            at = first % len(self.table)
            count = min(end - first, len(self.table) - at)
            rows = range(first, first + count)
            self._fill(self.table[at : at + count], np.array([self._rows[row] for row in rows], np.float32))
            if self.per_step and self.moved_keys:
                self._fill(self.settings_table[at : at + count], self._settings_in(rows))
            first += count

    def _settings_in(self, rows: range) -> np.ndarray:
        values = np.full((len(rows), len(self._shadow), 3), math.nan)
        for at, row in enumerate(rows):
            for index, group in enumerate(self._others.get(row, self._baseline)):
                for key in self.moved_keys & SCHEDULED_KEYS & group.keys():
                    with suppress(TypeError, ValueError):  # an optimizer of another kind, which reads none
                        values[at, index, _COLUMNS[key]] = group[key]
        return values

    def _fill(self, target: torch.Tensor, values: np.ndarray) -> None:
        if self._device.type == "cuda":
            self._pinned.upload(torch.from_numpy(values), target)
        else:
            target.copy_(torch.from_numpy(values))
