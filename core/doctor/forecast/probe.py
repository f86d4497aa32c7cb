"""Runs the step once without any effect, from a chosen host state, and records what it does."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ...graphs._torch import abandon_ddp_step, identity, without_dispatch_modes
from ...graphs.conditional import all_branches
from ...graphs.undo import storage_id, tensors_in
from ...protocol.findings import Finding
from ...purity._torch import without_function_modes
from ...purity.inventory import MOST_ITEMS
from ...purity.places import Site, author_of_file, fenced
from ...purity.snapshot import Snapshot
from ...purity.subject import Subject
from ...purity.variables import Attribute, Entry, HostValues, RandomState, Variable
from .. import rules
from ..patches import Patches
from ..rules import Verdict
from ._torch import RUN_BACKWARD, compiler_is_loaded
from .collector import FindingCollector
from .later_steps import plain
from .lines import Abandoned, Atlas, Lines
from .observer import Calls, Luck, Ops, Scene
from .placement import Placement, is_plain
from .sandbox import mute
from .standins import Clock, Muted, Rehearsal, is_writer, iterator_in
from .statements import only_reports, waits_on_cuda_only
from .streams import Streams
from .trace import Trace

State = Mapping[Variable, Any]  # the variables that differ from the snapshot

_SYNC = Verdict("explicit-sync", "waits for the device, so it cannot be captured")
_COND = Verdict("torch-cond", "reads its predicate on the host, so it cannot be captured")
_UNSEEN_WRITE = (
    "`{}` is changed past torch's dispatcher, as by a C++ extension. The doctor cannot see whether that "
    "code is given a number that changes, such as a count of steps."
)
_GENERATOR = (
    "A graph would keep one item of `{}`, and the doctor cannot look ahead in it to see whether that matters."
)


@dataclass
class ProbeResult:
    trace: Trace
    lines: Lines
    findings: dict[tuple[str, int, str], tuple[Site, Finding]]
    state: dict[Variable, Any] = field(default_factory=dict)  # after the step
    writes: dict[Variable, Site] = field(default_factory=dict)
    generators: list[tuple[torch.Generator, Site]] = field(default_factory=list)
    ops: int = 0
    sketched: bool = False  # some values were not computed
    error: BaseException | None = None


class Prober:
    def __init__(
        self,
        subject: Subject,
        placement: Placement,
        call: Callable[[], object],
        inputs: Sequence[Tensor],
        user_names: set[str],
    ) -> None:
        self.snapshot = Snapshot(subject)
        self.placement = placement
        self.atlas = Atlas(subject.paths(self.snapshot.inventory), user_names)
        self.groups = [group for optimizer in subject.optimizers for group in optimizer.param_groups]
        self.probes = 0
        # Values play no part until the host reads one, and a CPU spends most of a step on matrix products.
        self.sketch = placement.simulated
        self.spoiled = False  # later probes could not be compared with the first
        self.clock = Clock()
        self.luck: Luck = 0
        self.luck_variable = Attribute(self, "luck", "a torch generator")
        self.start: dict[Variable, Any] = {self.clock.variable: 0.0, self.luck_variable: 0}
        self._subject, self._call = subject, call
        self._report: FindingCollector
        self._limits = math.inf, math.inf  # ops and lines
        held = self.snapshot.inventory.tensors.values()
        self._older = {storage_id(one.tensor): one for one in held if is_plain(one.tensor)}
        self._precious = subject.precious(self.snapshot.inventory)
        self._bindings = list(self.snapshot.bindings())
        self._rehearsals: dict[int, Rehearsal] = {}
        self._standins = self._make_standins()
        for tensor in inputs:
            placement.promote(tensor)

    def _make_standins(self) -> dict[Variable, Any]:
        pairs = (
            (variable, value, self._standin(value, variable.label)) for variable, value in self._bindings
        )
        return {variable: standin for variable, value, standin in pairs if standin is not value}

    def _standin(self, value: Any, label: str) -> Any:
        """The value itself, unless it is or holds something that a probe must not touch."""
        if (iterator := iterator_in(value)) is not None:
            if id(iterator) not in self._rehearsals:
                self._rehearsals[id(iterator)] = Rehearsal(iterator, label, self._stuck)
            rehearsal = self._rehearsals[id(iterator)]
            self.start[rehearsal.variable] = 0
            return rehearsal if value is iterator else rehearsal.__next__
        if type(value) is tuple and len(value) <= MOST_ITEMS:
            items = tuple(self._standin(item, label) for item in value)
            return value if all(map(is_, items, value)) else items
        if type(value) is partial and (arguments := self._standin(value.args, label)) is not value.args:
            return partial(value.func, *arguments, **value.keywords)
        return Muted(value, self._written) if is_writer(value) else value

    def _stuck(self, label: str) -> None:
        if not only_reports(site := self._report.here()):
            self._report.add(site, "host-iterator", _GENERATOR.format(label))
            raise Abandoned

    def _written(self, arguments: object) -> None:
        with without_function_modes():
            if not all(map(self.placement.is_host, tensors_in(arguments))):
                self._report.block(rules.READ, "")
        self._report.effect("writes to a file or a logger")

    def limit_by(self, outcome: ProbeResult) -> None:
        """A value from the far future may make a loop run for ever."""
        self._limits = 8 * outcome.ops + 5_000, 20 * len(outcome.lines.log) + 100_000

    def run(self, state: State, watched: Iterable[Variable] = (), length: Any = None) -> ProbeResult:
        """`watched` variables get the line that writes them. `length` takes the place of the user's `len`."""
        self.probes += 1
        kept = {variable: variable.get() for variable in state if isinstance(variable, HostValues)}
        own = {variable: variable.get() for variable in self.start if variable.holder is self}
        try:
            for variable, value in state.items():
                variable.put(value)
            return self._observe(state, [one for one in watched if not isinstance(one, HostValues)], length)
        finally:
            for variable, value in (kept | own).items():
                variable.put(value)
            self.clock.ahead = 0.0
            for rehearsal in self._rehearsals.values():
                rehearsal.position = 0
            self.snapshot.restore()
            self.placement.tidy()

    def _observe(self, state: State, watched: list[Variable], length: Any) -> ProbeResult:
        lines = Lines(self.atlas, watched, self._limits[1])
        report = self._report = FindingCollector(self.atlas, lines, set(self._older))
        patches = Patches()
        streams = Streams(self._subject.device, patches)
        scene = Scene(
            self.placement, report, streams, self._generators(), self.luck, self._limits[0], self.sketch
        )
        ops = Ops(scene, self._precious)
        outcome = ProbeResult(ops.trace, lines, report.findings)
        try:
            with patches:
                self._patch(patches, scene, outcome, length)
                result = self._step(scene, ops, outcome)
            if outcome.error is None:
                ops.trace.finish([*tensors_in(result), *self._kept_results()], len(lines.log))
                for site, verdict in streams.unjoined():
                    report.block(verdict, "", site=site)
            if not state and (name := ops.written_unseen()):
                report.add(Site(), "unexamined", _UNSEEN_WRITE.format(name))
            written = self._host_tensors(ops, outcome)
        finally:
            ops.restore()
        for site in dict.fromkeys(lines.log) if self.placement.simulated else ():
            for line in waits_on_cuda_only(site):
                report.add_unrun(site, line, _SYNC, "synchronize")
        for variable in written:
            if variable not in state:
                self.start.setdefault(variable, variable.get())
        self._collect(state, ops, outcome)
        return outcome

    def _step(self, scene: Scene, ops: Ops, outcome: ProbeResult) -> object:
        try:
            with ExitStack() as stack:
                # One call under a dispatch mode would leave a compiled model uncompiled.
                if self.snapshot.inventory.compiled or compiler_is_loaded():
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                following = outcome.lines.following(scene.streams.begin, scene.report.called)
                for context in (all_branches(), ops, Calls(scene), following):
                    stack.enter_context(context)
                return fenced(self._call)
        except (Exception, Abandoned, SystemExit) as error:
            outcome.error = error
            return None

    def _abandon_backward(self) -> None:
        """DDP refuses a forward until it has forgotten the backward. It then lays its buckets out anew."""
        for module in self.snapshot.inventory.modules:
            if isinstance(module, DistributedDataParallel):
                abandon_ddp_step(module)
                self.spoiled = True

    def _generators(self) -> dict[int, tuple[torch.Generator, Tensor]]:
        """The device's default one comes first."""
        variables = (*reversed(self.snapshot.defaults), *self.snapshot.inventory.variables)
        found = (one.holder for one in variables if isinstance(one, RandomState))
        return {identity(one): (one, one.get_state()) for one in found if isinstance(one, torch.Generator)}

    def _kept_results(self) -> list[Tensor]:
        """What the step leaves for later: gradients and buffers."""
        inventory = self.snapshot.inventory
        grads = [held.tensor.grad for held in inventory.tensors.values() if held.tensor.is_leaf]
        buffers = [buffer for module in inventory.modules for buffer in module.buffers(recurse=False)]
        return [tensor for tensor in (*grads, *buffers) if tensor is not None]

    def _host_tensors(self, ops: Ops, outcome: ProbeResult) -> list[Variable]:
        """Call before the tensors are put back."""
        written: list[Variable] = []
        for memory, site in ops.host_writes.items():
            if (held := self._older.get(memory)) is not None and self.placement.is_host(held.tensor):
                written.append(variable := HostValues(held.tensor, None, held.label))
                outcome.state[variable], outcome.writes[variable] = variable.get(), site
        return written

    def _collect(self, state: State, ops: Ops, outcome: ProbeResult) -> None:
        for variable, before, private in self.snapshot.changes():
            if not private and not (isinstance(variable.holder, Tensor) and variable.key == "grad"):
                self.start.setdefault(variable, before)
                outcome.state[variable] = plain(variable.get())
        for rehearsal in self._rehearsals.values():
            if plain(rehearsal.position):
                outcome.state[rehearsal.variable] = plain(rehearsal.position)
        if ops.host_draw is not None:
            outcome.state[self.luck_variable] = self.luck + 1 if isinstance(self.luck, int) else 1
            outcome.writes[self.luck_variable] = ops.host_draw
        if self.clock.variable in outcome.writes:
            outcome.state[self.clock.variable] = plain(self.clock.ahead) + Clock.STEP
        outcome.writes |= outcome.lines.writes
        outcome.generators = list(ops.own_generators.values())
        outcome.ops, outcome.sketched = ops.count, ops.sketched

    def _patch(self, patches: Patches, scene: Scene, outcome: ProbeResult, length: Any) -> None:
        report = scene.report

        def wait(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
            if author_of_file(sys._getframe(2).f_code.co_filename) != "cgtop":
                report.block(_SYNC, name)
            return original(*args, **kwargs) if name != "synchronize" else None

        def capturing(original: Any) -> bool:
            file = sys._getframe(2).f_code.co_filename
            return author_of_file(file) != "cgtop" and "/torch/optim/" not in file

        def cond(original: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
            with without_function_modes(), without_dispatch_modes():
                if isinstance(pred, Tensor) and not self.placement.is_host(pred):
                    report.block(_COND, "torch.cond")
                taken = true_fn if pred else false_fn
            return taken(*operands)

        def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                with Calls(scene):  # the mode stepped aside for `backward`, and hooks are the user's code too
                    return fenced(original, *args, **kwargs)
            except BaseException:
                self._abandon_backward()
                raise

        def clock_read() -> None:
            outcome.writes[self.clock.variable] = report.here()

        mute(patches, report.effect)
        self.clock.install(patches, clock_read)
        for owner in (torch.cuda, torch.cpu, torch.accelerator, torch.cpu.Event):
            patches.wrap(owner, "synchronize", partial(wait, "synchronize"))
        for kind in (torch.cuda.Stream, torch.cuda.Event):
            for name in ("synchronize", "query", "elapsed_time"):
                patches.wrap(kind, name, partial(_real_wait, report, name))
        patches.wrap(torch.cuda, "is_current_stream_capturing", capturing)
        patches.wrap(torch, "cond", cond)
        patches.wrap(torch, "save", lambda original, thing, *args, **kwargs: self._written(thing))
        patches.wrap(torch.autograd, RUN_BACKWARD, backward)
        swaps = {
            one: patches.replacements[id(v)] for one, v in self._bindings if id(v) in patches.replacements
        }
        if length is not None:
            spaces = (table.container for table in self.snapshot.inventory.tables if table.only is not None)
            swaps |= {Entry(space, "len", "len"): length for space in spaces if "len" not in space}
        for variable, standin in (self._standins | swaps).items():
            patches.callback(_swap_back, variable, variable.get(), standin)
            variable.put(standin)


def _real_wait(report: FindingCollector, name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    report.block(_SYNC, name)
    if name == "elapsed_time":
        args[1].synchronize()  # the user's own wait was left out
    return original(*args, **kwargs)


def _swap_back(variable: Variable, value: Any, standin: Any) -> None:
    if variable.get() is standin:  # otherwise the step rebound it, which is a change like any other
        variable.put(value)
