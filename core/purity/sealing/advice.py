"""Puts what a watched call did into words, at the user's line."""

from collections.abc import Iterable, Iterator
from types import CodeType

from ._torch import SCHEDULER_STATE
from .facts import Change
from .impurity import Impurity, Path, SourceLine
from .reach import Obstacle
from .tracing import CallTrace

_MOVE = "Do this outside the step."
_PASS = "Do this outside the step, and pass the result in as a tensor."
# By the start of a function's or class's name: what using it does, and the way out.
_KINDS = (
    (("time.", "datetime."), "reads the clock", _PASS),
    (
        ("Random.", "random.", "numpy.random.", "posix.urandom"),
        "draws a random number on the host",
        "Draw it on the device with torch.rand, and choose with torch.where.",
    ),
    (("print", "TextIOWrapper.", "StringIO."), "prints", "Return the value, and print it outside the step."),
    (("warnings.",), "warns", "Mend what it warns of, or warn once outside the step."),
    (("io.", "open", "posix.", "Buffered", "FileIO."), "uses a file or the operating system", _MOVE),
    (("lock.", "RLock.", "thread.", "queue.", "SimpleQueue."), "uses a lock, queue or thread", _MOVE),
    (("Generator.",), "seeds a generator or takes its state", "Seed once, before the loop."),
    (("id", "hash", "Tensor.data_ptr"), "depends on an address", "Tell objects apart by a name or an index."),
    (
        ("Tensor.numpy", "Tensor.tolist"),
        "reads a tensor on the host",
        "Return the tensor, and read it outside.",
    ),
)


class Advice:
    def __init__(self, trace: CallTrace, fallback: SourceLine) -> None:
        self._trace, self._fallback = trace, fallback
        self._lines = [(line.names(), line, place) for line, place in trace.lines]

    def on_events(self) -> Iterator[Impurity]:
        for name, place in self._trace.calls:
            does, fix = _explained(name) or ("is not known to be harmless", _PASS)
            yield Impurity("calls", f"`{name}` {does}", fix, *place)
        for name, place in self._trace.reads:
            fix = "Compute the value on every call instead of caching it."
            yield Impurity("reads", f"`{name}` can differ on each call, and cannot be guarded", fix, *place)

    def on_parameters(self, varying: Iterable[tuple[CodeType, str]]) -> Iterator[Impurity]:
        for code, name in varying:
            if place := self._trace.variables.get((code, name)):
                fix = "Count in a tensor on the device, or use it outside the step."
                yield Impurity("reads", f"`{name}` is different on each call", fix, *place)

    def on_change(self, change: Change) -> Impurity:
        if change.path.name in SCHEDULER_STATE:
            fix = "Call scheduler.step() outside the step."
        elif change.how.startswith("grew"):
            fix = "Return the value from the step, and collect it outside."
        elif change.how.startswith("changed"):
            fix = "Update it outside the step, or keep it in a tensor on the device and update that in place."
        else:
            fix = (
                "If later steps use it, update one tensor in place, with `copy_`, `lerp_` or `+=`. "
                "If it is only to be looked at, return it from the step."
            )
        return Impurity("changes", f"{change} during the call", fix, *self._place(change.path, writes=True))

    def on_obstacle(self, obstacle: Obstacle) -> Impurity:
        kind, path, what = obstacle
        place = self._place(path, writes=False)
        if kind == "too-large":
            fix = "Keep it in a tensor on the device, or pass in only the part that the step needs."
            return Impurity("too-large", f"`{path}` is too large to guard: it has {what}", fix, *place)
        known = _explained(what.lstrip("_")) or _explained(str(path).replace("np.", "numpy.", 1) + ".")
        if kind == "function" or known:
            does, fix = known or ("is not known to be harmless", _PASS)
            return Impurity("calls", f"`{path}` {does}", fix, *place)
        what = what.removeprefix("builtins.")
        return Impurity("reads", f"`{path}` is a {what}, whose state cannot be guarded", _PASS, *place)

    def _place(self, path: Path, *, writes: bool) -> SourceLine:
        """The first line that names most of the path's end; for a change, one that also writes."""
        names = [step.name for step in path.steps() if step.name]
        best, found = (False, False, [False] * len(names)), self._fallback
        for named, line, place in self._lines:
            hits = [name in named for name in names]
            if any(hits):
                stores = writes and hits[0] and names[0] in line.stored
                if (score := (stores, writes and line.mutates and hits[0], hits)) > best:
                    best, found = score, place
        return found if any(best[2][:1]) else next(iter(self._trace.wide.values()), found)


def _explained(name: str) -> tuple[str, str] | None:
    for starts, does, fix in _KINDS:
        if any(
            name.startswith(start) if start[-1] == "." or start[0] == "B" else name == start
            for start in starts
        ):
            return does, fix
    return None
