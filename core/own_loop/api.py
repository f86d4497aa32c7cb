"""`graphed` and `watch`: replay, the doctor and the dashboard for a loop that the user wrote."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar, overload

from torch.optim import Optimizer

from ..config.schema import Branches, Graph
from ..control.enclosing import Enclosing
from ..control.guest import checked_settings
from .run import Run, Stop
from .step import OwnStep

P = ParamSpec("P")
R = TypeVar("R")
Optimizers = Optimizer | Iterable[Optimizer] | None


@overload
def graphed(
    fn: Callable[P, R],
    optimizers: Optimizers = None,
    *,
    warmup: int = 3,
    max_graphs: int = 8,
    force: bool = False,
    timeout: float | None = 600,
    branches: Branches = "auto",
) -> Callable[P, R]: ...


@overload
def graphed(
    *,
    optimizers: Optimizers = None,
    warmup: int = 3,
    max_graphs: int = 8,
    force: bool = False,
    timeout: float | None = 600,
    branches: Branches = "auto",
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def graphed(
    fn: Callable[..., Any] | None = None,
    optimizers: Optimizers = None,
    *,
    warmup: int = Graph.warmup,
    max_graphs: int = Graph.max_graphs,
    force: bool = False,
    timeout: float | None = Graph.timeout,
    branches: Branches = Graph.branches,
) -> Callable[..., Any]:
    """`fn`, run by graphs after `warmup` calls. Its Python is skipped only if it is pure, or with `force`.

    Its results are detached copies. Optimizers that it reaches are found even if they are not listed.
    Its `stats` counts the calls that were sealed, followed and eager.
    """
    if fn is None:
        return functools.partial(
            graphed, optimizers=optimizers, warmup=warmup, max_graphs=max_graphs, force=force,
            timeout=timeout, branches=branches,
        )  # fmt: skip
    if not callable(fn):
        raise TypeError(f"graphed needs the step function first, not a {type(fn).__name__}")
    listed = (
        [] if optimizers is None else list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    )
    for each in listed:
        if not isinstance(each, Optimizer):
            raise TypeError(f"`optimizers` holds a {type(each).__name__}, which is no torch.optim.Optimizer")
    step = OwnStep(fn, listed, checked_settings(warmup, max_graphs, force, timeout, branches))

    # A real function, so that it binds as a method and the doctor can follow `__wrapped__`.
    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return step(args, kwargs)

    call.stats = step.stats  # type: ignore[attr-defined]
    return call


@contextmanager
def watch(
    name: str | None = None,
    *,
    steps: float | None = None,
    checkpoint: Callable[[], object] | None = None,
    config: Mapping[Any, Any] | None = None,
) -> Iterator[Run]:
    """Publish the training inside as a run to attach to. `stop` leaves the block between two steps.

    `steps` is the total, for the progress bar. `checkpoint` is called when a viewer asks for one.
    `config` is recorded, for `cgtop show` and to tell this run from others.
    """
    run = (Run if Enclosing.script is None else Enclosing.script.watch)(name, steps, checkpoint, config)
    try:
        yield run
    except BaseException as error:
        run.close(error)
        if not isinstance(error, Stop):
            raise
    else:
        run.close(None)
