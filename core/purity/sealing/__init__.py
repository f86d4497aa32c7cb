"""Whether a call's Python may be skipped: the same state and deterministic Python make the same calls."""

from .guard import Guard
from .impurity import Impurity
from .watcher import Watcher

__all__ = ["Guard", "Impurity", "Watcher"]
