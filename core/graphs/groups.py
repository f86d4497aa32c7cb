"""NCCL waits for ever to destroy a process group that a graph still uses, so the graphs go first."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch.distributed as dist


def before_group_shutdown(free_graphs: Callable[[], None]) -> None:
    """Whoever calls `destroy_process_group`: cgtop, a script's last line, or Lightning at exit."""
    if dist.is_available() and dist.is_initialized():
        _wrap_shutdown(free_graphs)


@cache
def _wrap_shutdown(free_graphs: Callable[[], None]) -> None:
    shutdown = dist.ProcessGroup.shutdown

    @wraps(shutdown)
    def after_graphs(group: Any) -> None:
        free_graphs()
        shutdown(group)

    dist.ProcessGroup.shutdown = after_graphs  # type: ignore[method-assign,assignment]
