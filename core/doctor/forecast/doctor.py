"""The doctor: why a step will not capture, or would replay wrongly."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

from msgspec.structs import replace
from torch import Tensor

from ...protocol.codes import CODES
from ...protocol.findings import Finding
from ...purity.places import Site, fenced
from ...purity.subject import Subject
from ...purity.variables import Entry, Variable
from ..explain import explain, site_of_error, summary
from .exploring import Exploration
from .placement import Placement, Tracking
from .probe import Prober, ProbeResult
from .statements import readers

T = TypeVar("T")

_REGISTERED = (
    "This line draws from a generator of its own, which a CUDA graph refuses unless it is registered. "
    "A cgtop run registers it."
)


class _Examined(NamedTuple):
    """For one kind of batch: the lines that ran, and the variables that they change."""

    lines: set[Site]
    writes: dict[Variable, Site | None]


class Doctor:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._placement: Placement | None = None
        self._compiled = False
        self._user_names: set[str] = set()
        self._examined: list[_Examined] = []

    def watch(self, call: Callable[[], T]) -> T:
        """Run one real step. Without a GPU, learn which of the tensors that it keeps would be on the host."""
        placement = self._placed()
        if not placement.simulated or self._compiled:  # torch.compile would trace the mode, and guard on it
            return call()
        try:
            with Tracking(placement):
                return fenced(call)
        finally:
            placement.tidy()

    def examine(self, call: Callable[[], object], inputs: Sequence[Tensor]) -> tuple[Finding, ...]:
        """Probe `call`, which runs one whole step on `inputs`. Errors come first. Nothing is left changed."""
        try:
            return self._examine(call, inputs)
        except Exception as error:  # the user's objects may raise when they are merely looked at
            return (self._unexamined(error),)

    def _examine(self, call: Callable[[], object], inputs: Sequence[Tensor]) -> tuple[Finding, ...]:
        placement = self._placed()
        prober = Prober(self._subject, placement, call, inputs, self._user_names)
        promotions = placement.promotions
        base = prober.run({})
        if base.error is not None or any(found.severity == "error" for _, found in base.findings.values()):
            prober.sketch = False
        # It may have begun with a wrong idea of where a tensor lives.
        if placement.promotions != promotions or (base.sketched and not prober.sketch):
            base = prober.run({})
        findings = [found for _, found in base.findings.values()]
        if base.error is None:
            prober.limit_by(base)
            exploration = Exploration(prober, base)
            blocked = {found.place for found in findings if found.severity == "error"}
            findings += [found for found in exploration.run() if found.place not in blocked]
            writes = {variable: suspect.site for variable, suspect in exploration.suspects.items()}
            examined = _Examined(set(base.lines.log), writes)
            for earlier in self._examined:
                findings += (*_across_batches(earlier, examined), *_across_batches(examined, earlier))
            self._examined.append(examined)
        elif not any(found.severity == "error" for found in findings):
            findings.append(self._unexamined(base.error))
        findings += _registered(base)
        return _in_order(findings)

    def _placed(self) -> Placement:
        if self._placement is None:
            self._placement = Placement(self._subject)
            self._compiled = self._subject.inventory().compiled
        return self._placement

    def _unexamined(self, error: BaseException) -> Finding:
        paths = self._subject.paths(self._subject.inventory())
        if (found := explain(error, paths)).code != "capture-failed":
            return found
        site = site_of_error(error, paths)
        return site.finding("unexamined", f"The step raised while the doctor probed it ({summary(error)}).")


def _across_batches(writer: _Examined, reader: _Examined) -> Iterator[Finding]:
    """State that one kind of batch changes, and that only another kind reads."""
    places = {site.place for site in writer.lines}
    lines = sorted((site for site in reader.lines if site.place not in places), key=lambda site: site.place)
    for variable, site in writer.writes.items():
        if site is not None and isinstance(variable, Entry) and variable not in reader.writes:
            for use in islice(readers(lines, variable.label), 1):
                message = f"This line reads `{variable.label}`, which {site} changes for other batches."
                yield use.finding("frozen-value", f"{message} A graph would keep one value.")


def _registered(outcome: ProbeResult) -> list[Finding]:
    code = "unregistered-generator"
    notes = (site.finding("cured", _REGISTERED, fix=CODES[code].fix) for _, site in outcome.generators)
    return [replace(note, cures=code) for note in notes]


def _in_order(findings: list[Finding]) -> tuple[Finding, ...]:
    """A note on a line that has an error says nothing new."""
    errors = [found for found in findings if found.severity == "error"]
    places = {found.place for found in errors}
    notes = [found for found in findings if found.severity == "note"]
    return (*errors, *(note for note in notes if note.code != "side-effect" or note.place not in places))
