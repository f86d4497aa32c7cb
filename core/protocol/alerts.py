"""When a run needs its user: the one rule behind the terminal's bell and `--on-alert`."""

from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from . import events as ev
from .history import Buckets, Series
from .state import Reset, Standing, Totals

AlertKind = Literal["nan", "overflow", "stalled", "failed", "finished"]

# Trouble that comes back sooner than both of these is the same trouble.
CALM_STEPS, CALM_SECONDS = 100, 60.0
COLLAPSE = 1024  # times below the highest loss scale that has worked
LAYER_SECONDS = 3.0  # that a falling loss scale waits to be told with its layer
SKIPS_IN_A_ROW = 50  # a fresh loss scale halves its way down in fewer


class Alert(Struct, frozen=True):
    kind: AlertKind
    step: int  # from Buckets, the first step of the bucket
    message: str  # may hold the run's own text, control characters included


def loss_names(names: tuple[str, ...]) -> list[str]:
    """A script may call its loss `train/loss` or `d_loss`."""
    if "loss" in names:
        return ["loss"]
    return [name for name in names if "loss" in name.lower() and name != "loss_scale"]


class AlertRule:
    """Takes a run's events in order, as the run publishes them or as a feed delivers them.

    The history that comes first raises nothing. A later one, as after a reconnection or a crash, raises
    what it adds.
    """

    def __init__(self) -> None:
        self._step = 0
        self._begun = self._in_history = self._silent = self._ended = self._stalled = False
        self._trouble: dict[AlertKind, tuple[int, float]] = {}  # the step and time at which each last showed
        self._best_scale, self._skips = 0.0, 0
        self._names_layers = False
        self._waiting: tuple[Alert, float] | None = None  # for its layer, since that time
        self._named: tuple[object, int, float] | None = None  # the last cause, with its step and time

    def see(self, event: ev.Event) -> list[Alert]:
        if isinstance(event, Reset):
            self._in_history, self._silent = True, not self._begun
        self._begun = True
        alerts = self._with_layers(event, self._alerts(event))
        alerts = [] if self._silent else alerts
        if isinstance(event, Standing):
            self._in_history = self._silent = False
        return alerts

    def _with_layers(self, event: ev.Event, alerts: list[Alert]) -> list[Alert]:
        """One alert for one trouble, and that names its layer if it can."""
        if isinstance(event, ev.Layers | Standing):
            self._names_layers = isinstance(event, ev.Layers) or event.layers is not None
        if isinstance(event, ev.Overflow) and not self._silent:
            return self._of_overflow(event)
        if self._names_layers and not self._in_history:
            for alert in [each for each in alerts if each.kind == "overflow"]:
                alerts.remove(alert)
                self._waiting = self._waiting or (alert, event.time)
        if self._waiting and (self._ended or event.time - self._waiting[1] > LAYER_SECONDS):
            alerts, self._waiting = [self._waiting[0], *alerts], None
        return alerts

    def _of_overflow(self, event: ev.Overflow) -> list[Alert]:
        before, cause = self._named, (event.module, event.phase, event.cause)
        if self._in_history and event.step <= self._step:  # told before the link was lost
            return []
        self._named, self._waiting = (cause, event.step, event.time), None
        self._trouble["overflow"] = event.step, event.time
        soon = before and (event.step - before[1] <= CALM_STEPS or event.time - before[2] <= CALM_SECONDS)
        return (
            [] if before and soon and before[0] == cause else [Alert("overflow", event.step, event.message)]
        )

    def _alerts(self, event: ev.Event) -> list[Alert]:
        match event:
            case ev.Steps() | Buckets():
                return self._of_steps(Series.of(event), event.time)
            case Standing():
                self._step = event.totals.step
                return [*self._of_stall(event.stalled), *self._of_status(event.status)]
            case _ if self._in_history:  # its log holds the ends and stalls of long ago
                pass
            case Totals():
                self._step = event.step
            case ev.Started():
                self._ended = self._stalled = False
            case ev.Rewound():
                self._step, self._trouble, self._best_scale, self._skips = event.step, {}, 0.0, 0
            case ev.Stalled():
                return self._of_stall(event)
            case ev.StatusChanged():
                return self._of_status(event)
        return []

    def _of_stall(self, stalled: ev.Stalled | None) -> list[Alert]:
        known, self._stalled = self._stalled, stalled is not None and not stalled.over
        if stalled is None or known or not self._stalled:
            return []
        text = f"Stalled after step {stalled.step:,}: no replay has finished for {stalled.seconds:.3g} s."
        return [Alert("stalled", stalled.step, text)]

    def _of_status(self, status: ev.StatusChanged) -> list[Alert]:
        known, self._ended = self._ended, status.status in ev.ENDED
        if known or not self._ended:
            return []
        text = f"{status.status.capitalize()} after step {self._step:,}"
        kind: AlertKind = "failed" if status.status == "failed" else "finished"
        return [Alert(kind, self._step, f"{text}: {status.cause}" if status.cause else f"{text}.")]

    def _of_steps(self, series: Series, time: float) -> list[Alert]:
        if self._in_history:
            series = Series(series.names, series.records[series.records["first"] > self._step])
        if not len(series):
            return []
        self._step, names, records = series.last, series.names, series.records
        losses = [names.index(name) for name in loss_names(names)]
        alerts = []
        if (at := self._begins("nan", series, records["bad"][:, losses].any(axis=1), time)) is not None:
            name, step = next(names[n] for n in losses if records["bad"][at, n]), int(records["first"][at])
            alerts.append(Alert("nan", step, f"`{name}` is not finite at step {step:,}."))
        if "loss_scale" in names and "skipped" in names:
            alerts += self._of_scale(series, time)
        return alerts

    def _of_scale(self, series: Series, time: float) -> list[Alert]:
        records = series.records
        scale, skipped = (series.names.index(name) for name in ("loss_scale", "skipped"))
        scales, worked = records["low"][:, scale], records["low"][:, skipped] == 0
        best = np.fmax.accumulate(np.r_[self._best_scale, np.where(worked, scales, 0)])[1:]
        skips = self._skips + np.cumsum(records["count"], dtype="i8")
        skips -= np.maximum.accumulate(np.where(worked, skips, 0))
        self._best_scale, self._skips = float(best[-1]), int(skips[-1])
        fallen = (scales <= best / COLLAPSE) | (scales < 1) | (skips >= SKIPS_IN_A_ROW)
        at = self._begins("overflow", series, fallen & (records["high"][:, skipped] > 0), time)
        if at is None:
            return []
        step, before = int(records["first"][at]), f", down from {best[at]:g}" if best[at] > scales[at] else ""
        text = f"Gradients keep overflowing: the loss scale is {scales[at]:g} at step {step:,}{before}."
        self._best_scale = 0.0  # a run that settles at the lower scale is not in trouble for ever
        return [Alert("overflow", step, text)]

    def _begins(self, kind: AlertKind, series: Series, troubled: ArrayLike, time: float) -> int | None:
        """The bucket in which new trouble begins."""
        if not len(found := np.flatnonzero(troubled)):
            return None
        first, final = series.records[found[0]], series.records[found[-1]]
        before = self._trouble.get(kind)
        self._trouble[kind] = int(final["first"]) + int(final["count"]) - 1, time
        if before and (first["first"] - before[0] <= CALM_STEPS or time - before[1] <= CALM_SECONDS):
            return None
        return int(found[0])
