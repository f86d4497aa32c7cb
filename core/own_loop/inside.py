"""What a graphed function asks of its run is done when the call returns, so it splits no graph."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch

from ..control.guest import GuestStep
from ..graphs.nesting import own_copy
from ..purity.places import frames_inside, site_of
from ..stepping.route import Way

P = ParamSpec("P")
Owner = TypeVar("Owner")


class _Running(threading.local):
    guest: GuestStep | None = None  # whose function this thread is in


running = _Running()


def after_the_call(method: Callable[Concatenate[Owner, P], None]) -> Callable[Concatenate[Owner, P], None]:
    @functools.wraps(method)
    def call(owner: Owner, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if (guest := running.guest) is None:
            method(owner, *args, **kwargs)
            return
        if guest.step.route.way is Way.WATCHED:
            site = site_of([(each, each.f_lineno) for each in frames_inside(sys._getframe(1))], {})
            message = f"`run.{method.__name__}` is called inside the step."
            fix = "Return the values, and log them after the call."
            guest.object_to_sealing(site.finding("side-effect", message, fix=fix))
        with torch.no_grad():
            args, kwargs = own_copy((args, kwargs))  # the rest of the step may write to them
        guest.defer(functools.partial(method, owner), *args, **kwargs)

    return call
