"""The modes of a probe: they apply the rules to each call and op, and trace the device's work."""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from ...graphs._torch import identity, is_higher_order, without_dispatch_modes
from ...graphs._triton import KernelLaunch
from ...graphs.opaque import in_opaque
from ...graphs.undo import Undo, storage_id, written_by
from ...purity._torch import without_function_modes
from ...purity.leaves import tensors
from ...purity.places import Site, frames_inside
from .. import rules
from .._torch import running_node
from ..rules import MAKERS, Verdict, source_of
from . import extreme_draws
from ._torch import FUSED_UPDATES, in_plain_ops, newest_node
from .collector import FindingCollector
from .lines import Abandoned
from .placement import MOVERS, Placement, Tracking
from .statements import last_seeding
from .streams import Streams
from .trace import Trace

Luck = int | Literal["low", "high"]  # of torch's draws on the host: 0 is as they come, more is a seed

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)
_LARGE_PRODUCT = 1 << 22  # multiplications

_RESEEDED = Verdict(
    "reseeded-generator", "makes or seeds a device generator inside the step, which a graph cannot repeat"
)
_UNSEEN = Verdict("unexamined", "runs its functions where the doctor cannot follow them")


@dataclass
class RunningCall:
    """The torch function that is running."""

    name: str = ""
    host: bool = False  # its result is a host tensor
    judged: bool = False  # nothing inside it needs another finding


@dataclass
class Scene:
    """What the two modes share."""

    placement: Placement
    report: FindingCollector
    streams: Streams
    generators: dict[int, tuple[torch.Generator, Tensor]]  # those that outlive a step, and their last state
    luck: Luck
    limit: float  # ops
    sketch: bool  # large matrix products give zeros
    call: RunningCall = field(default_factory=RunningCall)


class Calls(Tracking):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene.placement)
        self._scene = scene

    def call(
        self, name: str, host: bool, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        scene, is_host = self._scene, self.placement.is_host
        verdict = rules.judge_call(name, args, kwargs, is_host)
        source: Any = source_of(name, args, kwargs) if name in MAKERS or name in MOVERS else None
        crosses = self.placement.simulated and isinstance(source, Tensor) and is_host(source) != host
        if crosses and source.numel():
            verdict = rules.DOWNLOAD if host else rules.UPLOAD
        if verdict is not None:
            scene.report.block(verdict, name)
        judged = verdict is not None or rules.reads_on_cpu_only(name, args, kwargs)
        # Backward is no one call: its ops stand for themselves.
        outer, scene.call = (
            scene.call,
            RunningCall() if name in ("backward", "grad") else RunningCall(name, host, judged),
        )
        try:
            result = func(*args, **kwargs)
            # On the CPU the copy is the same tensor, which cannot be in two places.
            return Tensor.clone(result) if crosses and result is source else result
        finally:
            scene.call = outer


class Ops(Undo):
    def __init__(self, scene: Scene, precious: Iterable[tuple[str, Tensor]] = ()) -> None:
        super().__init__(precious)
        self.trace = Trace(scene.placement.is_host)
        self.count = 0
        self.sketched = False
        self.host_writes: dict[int, Site] = {}
        self.host_draw: Site | None = None
        self.own_generators: dict[int, tuple[torch.Generator, Site]] = {}
        self._scene = scene
        self._draws = 0
        self._seeded: set[int] = set()  # host generators that the step seeds itself: luck plays no part

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with nullcontext() if is_higher_order(func) else without_function_modes():
            return super().__torch_dispatch__(func, types, args, kwargs)

    def skip(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Taking cgtop's own update back would cost a copy of the weights and of the optimizer's state."""
        if not (in_opaque() and rules.short_name(func) in FUSED_UPDATES):
            return False
        report, arguments = self._scene.report, self.trace.arguments(args, kwargs)
        self.trace.add(func, (args, kwargs), arguments, None, report.here(), report.moment)
        return True

    def run_higher_order(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scene = self._scene
        if (plain := in_plain_ops(func)) is None:
            scene.report.block(_UNSEEN, func.name())
            result = super().run_higher_order(func, args, kwargs)
            for tensor in tensors(result):
                self.trace.made(tensor)
            return result
        # These ops are traced but not judged: torch.compile puts one kernel in their place.
        outer, scene.call = scene.call, RunningCall(func.name(), judged=True)
        try:
            with self:
                return plain(*args, **kwargs)
        finally:
            scene.call = outer

    def run_launch(self, launch: KernelLaunch) -> object:
        report = self._scene.report
        with without_function_modes():
            self.trace.add_launch(launch.name, launch.arguments, report.here(), report.moment)
            return super().run_launch(launch)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scene = self._scene
        self.count += 1
        if self.count > scene.limit:
            raise Abandoned
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        trusted = in_opaque() or func.namespace == "cgtop"
        name, given, site = rules.short_name(func), tensors(args, kwargs), scene.report.here()
        if self._on_host(name, given, kwargs, trusted):
            return self._run_on_host(func, name, args, kwargs, site)
        if not trusted:
            self._judge(func, name, args, kwargs, given, site)
        draws = torch.Tag.nondeterministic_seeded in func.tags
        generator = self._check_generator(args, kwargs, given, site) if draws else None
        arguments = self.trace.arguments(args, kwargs)
        if scene.sketch and func in _PRODUCTS and args[-2].numel() * args[-1].shape[-1] >= _LARGE_PRODUCT:
            self.sketched = True
            result = args[-1].new_zeros(*args[-2].shape[:-1], args[-1].shape[-1])
        else:
            result = super().run(func, args, kwargs)
        if generator is not None:
            self._remember(generator)
        if name == "lift_fresh":
            self.trace.made(result)
        for tensor in result if isinstance(result, (tuple, list)) else ():
            if isinstance(tensor, Tensor):
                scene.placement.came_with_result(tensor)
        scene.report.made_by(newest_node(), site)
        self.trace.add(func, (args, kwargs), arguments, result, site, scene.report.moment)
        return result

    def _on_host(self, name: str, given: list[Tensor], kwargs: dict[str, Any], trusted: bool) -> bool:
        placement, call = self._scene.placement, self._scene.call
        if not placement.simulated:
            target = kwargs.get("device")
            return all(t.is_cpu for t in given) and (target is None or target.type == "cpu")
        if trusted:
            return False
        # `torch.from_numpy` and `torch.FloatTensor` are no calls that a function mode sees.
        unseen = not call.name and running_node() is None
        if name == "lift_fresh":
            return call.host or unseen or call.name in ("__getitem__", "__setitem__")
        if not given:
            return call.host or unseen
        stays = call.host or not (call.name in MOVERS or call.name in MAKERS or kwargs.get("device"))
        return stays and all(map(placement.is_host, given))

    def _run_on_host(self, func: Any, name: str, args: Any, kwargs: Any, site: Site) -> Any:
        scene = self._scene
        draws = torch.Tag.nondeterministic_seeded in func.tags
        generator = _generator_in(args, kwargs) or torch.default_generator if draws else None
        if generator is not None and self._reseeded(generator):
            self._seeded.add(identity(generator))
        luck = 0 if generator is None or identity(generator) in self._seeded else scene.luck
        if generator is not None and isinstance(luck, int) and luck:
            self._draws += 1
            generator.manual_seed(luck * 1000 + self._draws)
        result = super().run(func, args, kwargs)
        if generator is not None:
            self.host_draw = self.host_draw or site
            self._remember(generator)
            if isinstance(luck, str):
                extreme_draws.rig(name, args, result, luck == "high")
        for tensor in tensors(result):
            scene.placement.put_on_host(tensor)
        for tensor in () if in_opaque() else written_by(func, args, kwargs):
            self.host_writes.setdefault(storage_id(tensor), site)
        return result

    def _judge(self, func: Any, name: str, args: Any, kwargs: Any, given: list[Tensor], site: Site) -> None:
        scene, placement = self._scene, self._scene.placement
        on_host = [tensor for tensor in given if placement.is_host(tensor)]
        if on_host and placement.simulated and not scene.call.judged and not rules.takes_host_tensors(name):
            # On a GPU this op would raise. So the tensor is on the device there, or the model is for the CPU.
            written = {storage_id(tensor) for tensor in written_by(func, args, kwargs)}
            for tensor in on_host:
                older = storage_id(tensor) in scene.report.older
                if storage_id(tensor) in written or (tensor.dim() > 0 and older):
                    placement.promote(tensor)
        node = running_node()
        verdict = rules.judge_op(func, args, kwargs, placement.is_host, scene.call.name)
        if name == "lift_fresh" and args[0].numel():
            verdict = rules.UPLOAD
        elif node is not None and not scene.call.name:
            verdict = rules.judge_backward(node[0], name, verdict)
        if verdict is None and node is None and not func.is_view:
            verdict = scene.streams.work(site, _outside_distributed)
        if verdict is not None and not scene.call.judged:
            scene.report.block(verdict, scene.call.name, str(func))

    def _check_generator(
        self, args: Any, kwargs: Any, given: list[Tensor], site: Site
    ) -> torch.Generator | None:
        scene = self._scene
        if running_node() is not None:
            return None  # activation checkpointing rewinds the generator there, and a graph can follow that
        default = next(iter(scene.generators.values()))[0]
        generator = _generator_in(args, kwargs) or default
        if self._reseeded(generator):
            scene.report.block(_RESEEDED, "", site=last_seeding(scene.report.lines.log) or site)
        elif identity(generator) != identity(default):
            self.own_generators.setdefault(
                identity(generator), (scene.generators[identity(generator)][0], site)
            )
        return generator

    def _reseeded(self, generator: torch.Generator) -> bool:
        known = self._scene.generators.get(identity(generator))
        with without_dispatch_modes():
            return known is None or not torch.equal(known[1], generator.get_state())

    def _remember(self, generator: torch.Generator) -> None:
        if (known := self._scene.generators.get(identity(generator))) is not None:
            self._scene.generators[identity(generator)] = known[0], generator.get_state()


def _generator_in(args: Any, kwargs: Any) -> torch.Generator | None:
    return next((one for one in (*args, *kwargs.values()) if isinstance(one, torch.Generator)), None)


def _outside_distributed() -> bool:
    """FSDP forks and joins its streams in ways that cannot be seen from Python."""
    for frame in frames_inside(sys._getframe(1)):
        if "/torch/distributed/" in frame.f_code.co_filename:
            return False
    return True
