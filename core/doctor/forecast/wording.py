"""Says in plain words what an exploration found."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor

from ...graphs.undo import storage_id, tensors_in
from ...protocol.codes import CODES, OUTSIDE_THE_STEP
from ...protocol.findings import Finding
from ...purity.places import Site, author_of_file, statement_at
from ...purity.variables import Contents, Entry, HostValues, Memory, RandomState, Variable
from ..explain import site_of_error
from .lines import Abandoned
from .probe import Prober, ProbeResult, State
from .standins import Rehearsal
from .statements import readers
from .trace import Difference, Operand

_CLOCK_FIX = "Count steps in a device buffer, and keep the clock out of the maths."
_HOST_TENSOR_FIX = "Register it as a buffer, so that it moves to the device with the model."
_QUEUE_FIX = (
    "Keep a fixed-size buffer, and write into it in place: `index_copy_` at a device index, or `copy_`."
)
_UNKNOWN_FIX = "Compute the value on the device, or pass it in as a tensor of the batch."


@dataclass
class Suspect:
    """A variable that the step changes."""

    variable: Variable
    values: list[Any]  # before this step, and after each of the next
    origin: State  # the state in which a probe first changed it
    steady: bool  # it changes from the very next step on
    site: Site | None  # the line that changes it
    located: bool  # `site` is all that can be learnt
    trigger: Site | None = None  # the branch that leads to `site`, if the coming step does not take it


class When(NamedTuple):
    steps: int | None  # from now
    rare: bool = False
    exact: bool = True  # otherwise it may happen sooner

    def within(self, steps: int) -> bool:
        return self.steps is not None and self.steps <= steps

    def __str__(self) -> str:
        if self.steps is None:
            return "after a rare draw" if self.rare else "later"
        if not self.exact:
            return f"within {self.steps:,} steps"
        return "on the next step" if self.steps <= 1 else f"{self.steps:,} steps later"


class Wording:
    def __init__(self, prober: Prober, base: ProbeResult) -> None:
        self._prober, self._base = prober, base

    def frozen(
        self, suspect: Suspect | None, value: Any, difference: Difference, decision: Site | None, when: When
    ) -> Iterator[Finding]:
        """One finding where the value is used and, if that is another line, one where it changes."""
        use = decision or difference.site
        variable = suspect and suspect.variable
        if suspect is not None and suspect.trigger is not None:
            message = (
                f"This line goes another way later and changes `{suspect.variable.label}`, which {use} needs."
            )
            yield suspect.trigger.finding("frozen-branch", f"{message} A graph would not follow.")
        if variable is self._prober.clock.variable:
            when = When(None)
        code, effect = "frozen-branch", f"This line goes another way {when}, and a graph would not follow."
        if decision is None and difference.values is not None:
            code, (now, then) = "frozen-value", difference.values
            op = difference.op.removeprefix("aten.").partition(".")[0]
            effect = f"`{op}` gets {now} now and {then} {when}; a graph would keep the first."
        if suspect is None:
            cause = "The cause is on the host, out of the doctor's sight."
            yield use.finding(code, f"{effect} {cause}", fix=_UNKNOWN_FIX, op=difference.op)
            return
        if self._holds_device_tensors(suspect) and not isinstance(variable, Contents) and suspect.site:
            yield from self.rebound(suspect, use)
            return
        cause, fix = self._cause(suspect, value, when), self._fix(suspect)
        source = "host-random" if self._is_random(suspect.variable) else "host-state"
        yield use.finding(
            source if source == "host-random" else code, f"{effect} {cause}", fix=fix, op=difference.op
        )
        if suspect.site is not None and suspect.site.place != use.place:
            yield suspect.site.finding(
                source, f"{cause} Replay does not run this line, and {use} needs it.", fix=fix
            )

    def passed_on(self, suspect: Suspect, log: list[Site], use: Site) -> Iterator[Finding]:
        """For the line that computes something from the variable, when the op that gets it is on another."""
        name = suspect.variable.label
        reader = next(readers(reversed(log), name), None) if isinstance(suspect.variable, Entry) else None
        if reader is not None and suspect.site and reader.place not in (use.place, suspect.site.place):
            message = (
                f"This line computes a value from `{name}`, which changes on the host, and {use} uses it."
            )
            yield reader.finding(
                "frozen-value", f"{message} A graph would keep the first.", fix=self._fix(suspect)
            )

    def rebound(self, suspect: Suspect, use: Site | None = None) -> Iterator[Finding]:
        old = {storage_id(tensor) for tensor in tensors_in(suspect.values[0])}
        readers = (
            op.site
            for op in self._base.trace.ops
            if any(isinstance(one, Operand) and one.memory in old for one in op.arguments)
        )
        site = suspect.site or use or next(readers, Site())
        name = suspect.variable.label
        fix = "Write into the tensor instead: `with torch.no_grad(): p.copy_(new)`, or `clamp_`, `mul_`."
        yield site.finding(
            "rebound-tensor",
            f"The step reads `{name}` and binds it to a new tensor. A graph would read the old one for ever.",
            fix=fix if isinstance(suspect.variable, Memory) else "",
        )

    def awaited(self, suspect: Suspect, site: Site) -> Iterator[Finding]:
        message = (
            f"This line waits for one value from {self._name(suspect.variable)}, and replay makes no draws."
        )
        yield site.finding("host-random", message)

    def hyperparameter(self, suspect: Suspect) -> Iterator[Finding]:
        message = f"{self._history(suspect)} Replay does not run this line."
        yield (suspect.site or Site()).finding("frozen-hyperparameter", message, fix=OUTSIDE_THE_STEP)

    def raised(self, error: BaseException, when: When) -> Iterator[Finding]:
        """Only for a `raise` or an `assert`: any other error may come from a value that never occurs."""
        site = site_of_error(error, self._prober.atlas.paths)
        if isinstance(error, Abandoned) or not isinstance(statement_at(*site.place), (ast.Raise, ast.Assert)):
            return
        message = f"This line raises {type(error).__name__} {when}, which it does not during replay."
        yield site.finding("side-effect", message, fix="Make the check outside the step.")

    def unfinished(self) -> Iterator[Finding]:
        message = (
            f"The step changes more Python state than {self._prober.probes} probes could follow to its end."
        )
        found = Site().finding("side-effect", message, fix="Verify the replay now and then.")
        yield replace(found, keeps_state=True)

    def gated(self, found: Finding, when: When, harmless: bool) -> Finding:
        """For a finding in a branch that the coming step does not take."""
        if found.severity == "note":
            return found
        if not harmless:
            return replace(found, message=f"{found.message} The line runs {when}.")
        message = f"This line reports a value from the device {when}, which stops during replay."
        return replace(
            found, severity="note", code="side-effect", message=message, fix=CODES["side-effect"].fix
        )

    def harmless(self, suspect: Suspect) -> Iterator[Finding]:
        variable, site = suspect.variable, suspect.site
        old, new = (tensors_in(value) for value in suspect.values[:2])
        if (
            old
            and list(map(storage_id, old)) == list(map(storage_id, new))
            and not isinstance(variable, Contents)
        ):
            return
        draws, reads_clock = self._is_random(variable), variable is self._prober.clock.variable
        if draws:
            message = (
                f"This line draws from {self._name(variable)}. No draw changed the maths; replay makes none."
            )
        elif reads_clock:
            message = "This line reads the clock, which stops during replay."
        elif site is None or author_of_file(site.file) != "user" or self._is_torchs(suspect):
            return
        elif isinstance(suspect.values[1], Tensor) and not isinstance(variable, HostValues):
            message = f"`{variable.label}` is bound to a new tensor here, which stops during replay."
        else:
            message = (
                f"{self._history(suspect)} It does not reach the maths, and stops changing during replay."
            )
        yield replace(
            (site or Site()).finding("side-effect", message), keeps_state=not (draws or reads_clock)
        )

    def _is_torchs(self, suspect: Suspect) -> bool:
        """Bookkeeping inside a library's module, which the user's line only sets off."""
        key = suspect.variable.key
        return (
            isinstance(key, str)
            and key not in self._prober.atlas.user_names
            and not (isinstance(suspect.variable.holder, Rehearsal) or key == "cell_contents")
        )

    def _is_random(self, variable: Variable) -> bool:
        return isinstance(variable, RandomState) or variable is self._prober.luck_variable

    def _name(self, variable: Variable) -> str:
        return variable.label if " " in variable.label else f"`{variable.label}`"

    def _holds_device_tensors(self, suspect: Suspect) -> bool:
        if isinstance(suspect.variable, (HostValues, RandomState)):
            return False
        return not all(map(self._prober.placement.is_host, tensors_in(suspect.values[:2])))

    def _history(self, suspect: Suspect) -> str:
        variable = suspect.variable
        values = [variable.show(value) for value in suspect.values[:4]]
        if values[0] == values[1]:
            return f"{self._name(variable)} changes on the host."
        if not suspect.steady:
            return f"{self._name(variable)} changes on the host, from {values[0]} to {values[1]}."
        return f"{self._name(variable)} changes on the host with each step: {', '.join(values)}, ..."

    def _cause(self, suspect: Suspect, value: Any, when: When) -> str:
        variable = suspect.variable
        if self._is_random(variable):
            return f"The value is drawn on the host, from {self._name(variable)}."
        if variable is self._prober.clock.variable:
            return "The value comes from the clock."
        shown = variable.show(value)
        later = f" By then: {shown}." if not when.within(1) and suspect.steady else ""
        return self._history(suspect) + later

    def _fix(self, suspect: Suspect) -> str:
        variable = suspect.variable
        if variable is self._prober.clock.variable:
            return _CLOCK_FIX
        if isinstance(variable, HostValues):
            return _HOST_TENSOR_FIX
        return _QUEUE_FIX if isinstance(variable, Contents) and self._holds_device_tensors(suspect) else ""
