"""Runs a random program in plain PyTorch and under `graphed`, and compares all that it observes."""

import copy
import io
import linecache
import random
import warnings
from collections import defaultdict
from contextlib import redirect_stderr
from functools import partial
from typing import NamedTuple

import torch
from programs import program
from torch import nn

from cgtop.core import graphed


class Skipped(Exception):
    """A program's own."""


class _Unsealable:
    """As an argument, it has a call followed at once."""


class Comparison(NamedTuple):
    difference: str  # empty if there is none
    way: str  # how most calls after the warm-up ran


def compare(seed, device):
    made = program(seed, smooth=device != "cpu")
    file = f"/random_programs/seed_{seed}.py"
    linecache.cache[file] = len(made.source), None, made.source.splitlines(True), file
    code = compile(made.source, file, "exec")
    warmup = 2 if made.watched else 1
    with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        expected, _ = _observe(code, made, device, lambda step: step)
        actual, step = _observe(code, made, device, partial(graphed, warmup=warmup))
    del linecache.cache[file]
    tolerance = 0 if device == "cpu" else 5e-2 if made.autocast else 1e-3
    labels = dict.fromkeys([*expected, *actual])
    differences = (_difference(actual[each], expected[each], tolerance, repr(each)) for each in labels)
    stats = step.stats
    replayed = "sealed" if stats.sealed > stats.followed else "followed"
    mostly = 2 * (stats.sealed + stats.followed) > stats.calls - warmup
    return Comparison(next(filter(None, differences), ""), replayed if mostly else "eager")


def _observe(code, made, device, wrap):
    """What `see` is given is kept as it is, so a tensor that loses its value later shows."""
    seen, after = defaultdict(list), {}
    names = {"torch": torch, "nn": nn, "F": nn.functional, "random": random, "copy": copy, "Skipped": Skipped}
    names |= {"__name__": "random_program", "device": device, "see": lambda at, value: seen[at].append(value)}
    exec(code, names)
    step, data = wrap(names["step"]), torch.Generator().manual_seed(0)
    tag = None if made.watched else _Unsealable()
    for call, count in enumerate(made.rows):
        x, y = torch.randn(2, count, 4, generator=data).to(device)
        try:
            result = [each.clone() for each in step(x, y, tag)]
        except (Skipped, RuntimeError) as error:
            result = type(error).__name__, str(error)[:30]
            if isinstance(error, RuntimeError):  # how far a failed backward gets is not defined
                names["optimizer"].zero_grad()
        held = [*names["weights"], *names["net"].buffers(), names["total"], names["table"]]
        after[f"call {call}"] = {
            "result": result,
            "gradients": [None if each.grad is None else each.grad.clone() for each in names["weights"]],
            "tensors": torch.cat([each.detach().flatten() for each in [*held, names["state"]["carried"], x]]),
            "numbers": [names["state"]["calls"], float(names["optimizer"].param_groups[0]["lr"])],
        }
        names["between"](call, x)
    seen["draws"] = [torch.rand(2), torch.rand(2, device=device), names["host"].random()]
    seen["draws"].append(torch.rand(2, device=device, generator=names["own"]))
    return defaultdict(list, after | seen), step


def _difference(actual, expected, tolerance, place):
    if type(actual) is not type(expected):
        return f"{place}: {actual!r}, not {expected!r}"
    if isinstance(expected, dict):
        parts = (_difference(actual[key], expected[key], tolerance, f"{place} {key}") for key in expected)
        return next(filter(None, parts), "")
    if isinstance(expected, list | tuple):
        if len(actual) != len(expected):
            return f"{place}: {len(actual)} items, not {len(expected)}"
        pairs = enumerate(zip(actual, expected, strict=True))
        return next(filter(None, (_difference(*pair, tolerance, f"{place}[{at}]") for at, pair in pairs)), "")
    if isinstance(expected, float):
        actual, expected = torch.tensor([actual, expected], dtype=torch.float64)
    if not isinstance(expected, torch.Tensor):
        return "" if actual == expected else f"{place}: {actual!r}, not {expected!r}"
    kinds = [(each.shape, each.dtype, each.device, each.requires_grad) for each in (actual, expected)]
    if kinds[0] != kinds[1]:
        return f"{place}: {kinds[0]}, not {kinds[1]}"
    if torch.equal(actual, expected) or torch.allclose(
        actual, expected, tolerance, tolerance, equal_nan=True
    ):
        return ""
    return f"{place}: off by {(actual - expected).abs().max().item():.2g}"
