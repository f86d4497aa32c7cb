"""A schedule in device tables, indexed by applied updates, so that a skip need not reach the host."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..graphs._torch import mark_stepped, version
from ..graphs.pinned import PinnedPool
from ..stepping.following import launch_pending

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


def _storable(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A schedule that is kept in an array gives numpy's numbers."""
    return _bare([{key: _unboxed(each) for key, each in group.items()} for group in groups])


def _unboxed(value: object) -> object:
    if type(value) is tuple:
        return tuple(map(_unboxed, value))
    return value.item() if isinstance(value, np.generic) else value


def _copies(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [group | {"lr": _lr_of(group)} for group in groups]


def _lr_of(group: dict[str, Any]) -> float:
    return 0.0 if (lr := group.get("lr")) is None else float(lr)


def _stamp(lr: object) -> object:
    """It differs once the lr does. Reading one on a GPU would wait."""
    if not isinstance(lr, torch.Tensor):
        return lr
    launch_pending()
    return float(lr) if lr.is_cpu else (id(lr), version(lr))


class LrTable:
    """The device has the groups' lrs, whoever wrote them. Only while a per-step scheduler runs `ahead` of
    training does it have a row for each update to come, and the groups then lag until `show`."""

    def __init__(self, optimizer: Optimizer, scheduler: Any, per_step: bool, device: torch.device) -> None:
        self._optimizer, self._scheduler, self._device = optimizer, scheduler, device
        self.on_plateau = isinstance(scheduler, ReduceLROnPlateau)
        self.ahead = self.per_step = per_step and scheduler is not None and not self.on_plateau
        self.per_epoch = scheduler is not None and not self.per_step and not self.on_plateau
        self.why_in_step = ""  # if a per-step scheduler is not ahead
        name = "no scheduler" if scheduler is None else type(scheduler).__name__
        self.kind = name + (" by epoch" if self.per_epoch else "")
        self._shadow = _copies(optimizer.param_groups)  # as the scheduler left them, when it ran ahead
        self._baseline = _copies(optimizer.param_groups)
        self.origin = repr((_bare(self._shadow), self._scheduler_state()))  # the settings it began with
        self._rows: dict[int, list[float]] = {}  # lrs by applied updates, from the oldest still needed
        self._others: dict[int, list[dict[str, Any]]] = {}  # the rest, where the scheduler has changed it
        self._pasts: dict[int, tuple[Any, list[dict[str, Any]]]] = {}  # its state and groups, now and then
        self._advances = self._shown = 0
        self._failure: Exception | None = None
        self._factor = 1.0
        self.moved_keys: set[str] = set()
        self._pinned = PinnedPool()
        self.moved = ""  # says which other hyperparameter the scheduler changes, once that is known
        self.multiplier = torch.ones((), dtype=torch.float64, device=device)
        if device.type == "cuda":  # the kernels' precision
            self.multiplier = self.multiplier.float()
        self.applied = torch.zeros((), dtype=torch.int64, device=device)
        mark_stepped(optimizer)
        self._make_tables()
        self._take_from_groups()

    @property
    def in_step(self) -> bool:
        """Whether the scheduler must be told of each update, by `show`, before anything else runs."""
        return self.per_step and not self.ahead

    def edited(self) -> bool:
        return self._stamps() != self._seen

    def notice(self) -> None:
        """Take up any lr or group that someone else has written."""
        if not self.edited():
            return
        groups = self._optimizer.param_groups
        if self.per_step and (self.ahead or self._shown < self._advances):
            pairs = zip(groups, self._stamps(), self._seen, strict=False)
            written = [(group, _lr_of(group)) for group, new, old in pairs if new != old]
            self.keep_in_step("something else has changed the optimizer's groups")
            self.rewind(int(self.applied))
            for group, lr in written:
                group["lr"] = lr
        if len(groups) != len(self.lrs):
            self._make_tables()
        self._take_from_groups()

    def keep_in_step(self, why: str) -> None:
        """From now on. The rows that the scheduler has made are used first."""
        if self.ahead:
            self.ahead, self.why_in_step = False, why
            self.settings_table.fill_(math.nan)
            self.look_up()
            if self._advances and not self.edited():
                self._put(self._index(int(self.applied)))

    def rewind(self, applied: int) -> None:
        """Leave the scheduler and the groups as a plain loop would have."""
        applied = self._index(applied)
        has_moved = applied < self._advances or self._failure is not None  # a step that raised counts too
        if earlier := [index for index in self._pasts if index <= applied and has_moved]:
            self._advances, self._failure = earlier[-1], None
            state, self._shadow = self._pasts[self._advances]
            self._scheduler.load_state_dict(state)
            self._run_ahead(applied - self._advances)
        self._pasts = {}
        self._put(applied)

    def look_up(self) -> None:
        index = (self.applied % len(self.table)).view(1)
        torch.mul(self.table.index_select(0, index)[0], self.multiplier, out=self.lrs)
        self.settings.copy_(self.settings_table.index_select(0, index)[0])

    def cover(self, least: int, most: int, steps: int) -> int:
        """Between `least` and `most` updates are applied: fill the table for `steps` more.

        Gives how many of them have an lr, which is fewer once the scheduler has run out.
        """
        if self._advances < most + steps and self._failure is None:
            for old in [index for index in self._pasts if index <= least][:-1]:
                del self._pasts[old]
            for old in range(next(iter(self._rows)), least):
                del self._rows[old]
                self._others.pop(old, None)
            first = self._advances + 1
            try:
                self._pasts[self._advances] = self._snapshot(), self._shadow
                self._run_ahead(most + steps + _CHUNK - self._advances)
            except Exception as error:  # it is a fault only if training gets that far
                self._failure = error
            self._upload(first, self._advances + 1)
            self.look_up()  # the last step may have looked before its row was there
        if self._failure is not None and least > self._advances:
            raise self._failure
        return max(0, min(steps, self._advances + 1 - most))

    def advance(self, *metric: float) -> None:
        """Step the scheduler as a plain loop does. It never sees the factor."""
        self.notice()
        self._put_lrs(self._rows[self._shown], 1.0)
        self._scheduler.step(*metric)
        self._shown = self._advances = self._advances + 1
        lrs = list(map(_lr_of, self._optimizer.param_groups))
        self._rows, self._others = {self._shown: lrs}, {}
        self._put_lrs(lrs, self._factor)
        self._upload(self._shown, self._shown + 1)
        self.look_up()

    def show(self, applied: int) -> None:
        """Bring the optimizer's own groups to the values for the next update."""
        self.notice()
        if (index := self._index(applied)) != self._shown:
            self._put(index)
        while self.in_step and self._advances < applied:
            if self._failure is not None:
                raise self._failure
            self.advance()

    def show_settings(self) -> None:
        """As `show`, without the lr, and by reading the device."""
        for group, row in zip(self._optimizer.param_groups, self.settings.tolist(), strict=True):
            for key in self.moved_keys & group.keys():
                if not math.isnan((values := row[_COLUMNS[key]])[0]):
                    group[key] = tuple(values) if key == "betas" else values[0]

    def set_lr(self, lr: float, applied: int) -> bool:
        """Scale the whole schedule so that the first group's next lr is `lr`. False if that lr is now 0."""
        self.show(applied)
        if scheduled := self._rows[self._shown][0]:
            self._set_factor(lr / scheduled)
            self._put_lrs(self._rows[self._shown], self._factor)
        return bool(scheduled)

    def state_dict(self, applied: int) -> dict[str, Any]:
        """After `show`."""
        first = self._index(applied)
        if first == self._advances:
            pairs = zip(self._optimizer.param_groups, self._rows[first], strict=True)
            self._shadow = [group | {"lr": lr} for group, lr in pairs]
        return {
            "kind": self.kind,
            "origin": self.origin,
            "applied": applied,
            "factor": self._factor,
            "advances": self._advances,
            "scheduler": self._scheduler_state(),
            "shadow": _storable(self._shadow),
            "rows": {index: row for index, row in self._rows.items() if index >= first},
            "others": {index: _storable(groups) for index, groups in self._others.items() if index >= first},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """After the optimizer's."""
        if state["scheduler"] is not None and self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])
        elif self._scheduler is not None and not self.on_plateau:
            while self._advances < state["advances"]:  # its state could not be stored, so live it again
                self._rows = {}
                self._run_ahead(1)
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
        self._put(self._index(state["applied"]))

    def _scheduler_state(self) -> object:
        state = self._scheduler.state_dict() if hasattr(self._scheduler, "state_dict") else None
        return state if _plain(state) else None

    def _index(self, applied: int) -> int:
        return min(applied, self._advances) if self.per_step else self._advances

    def _set_factor(self, factor: float) -> None:
        self._factor = factor
        self.multiplier.fill_(factor)
        self.look_up()

    def _make_tables(self) -> None:
        self.table = self.multiplier.new_zeros(
            TABLE_ROWS if self.per_step else 1, len(self._optimizer.param_groups)
        )
        self.lrs = self.table[0].clone()
        # NaN stands for the group's own value, which the scheduler has left alone.
        self.settings_table = self.table.new_full((*self.table.shape, 3), math.nan, dtype=torch.float64)
        self.settings = self.settings_table[0].clone()

    def _stamps(self) -> list[object]:
        groups = self._optimizer.param_groups
        return [lr if type(lr := group.get("lr")) is float else _stamp(lr) for group in groups]

    def _take_from_groups(self) -> None:
        if not self._factor:
            self._set_factor(1.0)
        self._rows[self._shown] = [_lr_of(group) / self._factor for group in self._optimizer.param_groups]
        self._seen = self._stamps()
        self._upload(self._shown, self._shown + 1)
        self.look_up()

    def _put(self, index: int) -> None:
        """Only what the scheduler changes: some optimizers keep their running state in the groups."""
        others = self._others.get(index, self._baseline) if self.per_step and index != self._shown else ()
        for group, rest in zip(self._optimizer.param_groups, others, strict=False):
            group.update({key: rest[key] for key in self.moved_keys if key in rest})
        self._shown = index
        self._put_lrs(self._rows[index], self._factor)

    def _put_lrs(self, lrs: list[float], factor: float) -> None:
        for group, lr in zip(self._optimizer.param_groups, lrs, strict=False):
            if isinstance(own := group.get("lr"), torch.Tensor):
                own.detach().fill_(lr * factor)
            elif own is not None and own != lr * factor:
                group["lr"] = lr * factor
        self._seen = self._stamps()

    def _snapshot(self) -> Any:
        groups = self._optimizer.param_groups
        kept = {id(each): each for each in (self._optimizer, groups, *groups)}
        return deepcopy(self._scheduler.state_dict(), kept)

    def _run_ahead(self, times: int) -> None:
        """On the real groups, since the scheduler may hold them. They are left as they were found."""
        groups = self._optimizer.param_groups[: len(self._shadow)]
        found, pairs = [dict(group) for group in groups], list(zip(groups, self._baseline, strict=True))
        for (group, baseline), shadow in zip(pairs, self._shadow, strict=True):
            baseline.update({key: each for key, each in group.items() if key not in self.moved_keys})
            group.update({key: shadow[key] for key in (*self.moved_keys, "lr") if key in shadow})
        try:
            for _ in range(times):
                self._scheduler.step()
                self._advances += 1
                row = self._rows[self._advances] = []
                for group, baseline in pairs:
                    baseline["lr"] = lr = group["lr"]
                    row.append(float(lr))
                if groups != self._baseline:
                    self._others[self._advances] = [dict(group) for group in groups]
                    self._notice_moved(groups)
        finally:
            self._shadow = _copies(groups)
            for group, old in zip(groups, found, strict=True):
                group.update(old)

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
            self._fill(self.table[at : at + count], np.array([self._rows[row] for row in rows]))
            if self.ahead and self.moved_keys:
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
            self._pinned.upload(torch.from_numpy(values).to(target.dtype), target)
        else:
            target.copy_(torch.from_numpy(values))
