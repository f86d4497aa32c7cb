"""A metric, and its value at a step."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ....core.protocol import events as ev
from ....core.protocol.history import Series


class Metric(NamedTuple):
    name: str
    validated: bool = False  # validation's curve by itself, as when runs are compared


class Readout(NamedTuple):
    value: float  # NaN stands for an infinity too
    step: int  # of the report, which for a metric that is logged now and then is an earlier one
    exact: bool  # else the mean of a bucket
    placed: bool  # else `step` is the first of a bucket


def validation_series(validations: Iterable[ev.Validated], name: str) -> Series:
    points = sorted({each.step: each.metrics[name] for each in validations if name in each.metrics}.items())
    if not points:
        return Series.empty()
    steps, values = zip(*points, strict=True)
    with np.errstate(over="ignore"):
        block = ev.Steps.of(1, (name,), values, bytes(len(steps)))
    return Series.reduced(block, np.arange(len(steps)), np.array(steps))


def last_report(series: Series, name: str) -> Readout | None:
    if not len(records := series.only(name).records):
        return None
    bucket = records[-1]
    exact = not bucket["finite"][0] or (bucket["low"][0] == bucket["high"][0] and not bucket["bad"][0])
    return Readout(float(bucket["mean"][0]), int(bucket["first"]), bool(exact), bool(bucket["count"] == 1))
