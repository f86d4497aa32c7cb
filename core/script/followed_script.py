"""A script under one follower, which is left and entered again between two steps."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.optim import Optimizer

from ..control.run_control import RunControl
from ..follow._torch import compile_entry, insert_mode, is_on_stack, modes_in_blocks, remove_mode
from ..follow.calls import wrappers
from ..follow.calls.context import UNUSUAL
from ..follow.followed_step import FollowedStep
from ..graphs.backend import capturing
from ..protocol import events as ev
from ..protocol.codes import finding
from ..protocol.findings import Finding, dearest_first
from ..purity.subject import Subject
from ..stepping.following import active
from ..stepping.optimizer_set import MOST_OPTIMIZERS
from ..stepping.optimizers import GraphedOptimizer
from ..stepping.parallel import is_sharded
from ..stepping.peers import Peers
from .clipping import Clips
from .compiled.calls import CompiledCalls
from .edits import ScriptEdits
from .finding_models import outermost_modules, running_functions
from .steps import Ran

_NOT_VERIFIED = (
    "Not verified: a script's steps cannot be run twice. `cgtop bench SCRIPT` compares the losses."
)


class FollowedScript:
    """Make it after the first step: what comes before runs once, and is not worth recording."""

    def __init__(self, control: RunControl, device: torch.device) -> None:
        self._control, self.device = control, device
        self.models = outermost_modules()
        if _obstacle(device, self.models):  # it may be a model that the script has dropped
            self.models = []
            gc.collect()
            self.models = outermost_modules()
        self.subject = Subject(device, (*self.models, *running_functions()), placed_by_user=True)
        self.peers = Peers()
        self.optimizers: list[GraphedOptimizer] = []
        self.edits = ScriptEdits(self.subject, control.publish)
        self.findings: tuple[Finding, ...] = ()
        self.fallback = ""
        self.verifying, self._first = False, True
        self.begun = True  # a step is running; the first began before this was made
        self._resumes = self._wants_graph = self._held = self._updates_graphed = False
        self._obstacle = _obstacle(device, self.models)
        self._entered = False  # the running step is followed, or watched
        self._wrapped: bool | None = None  # whether Dynamo was there when the wrappers were put in place
        self._drawn: Any = None  # the generator's state at the last step
        self._new_follower()

    # What the run asks of it, between two steps

    def set_mode(self, wants_graph: bool) -> None:
        if not wants_graph:
            self.release()
        self._wants_graph = wants_graph
        self._updates_graphed |= wants_graph and self._obstacle is None
        self._sum_up()

    def hold(self, held: bool) -> None:
        self._held = held

    def recapture(self) -> bool:
        edited = self.edits.load()
        self.release()
        self._new_follower()
        self.set_mode(True)
        return edited

    def release(self) -> None:
        self._followed.release()
        self.compiled.release()
        self._keep_wrappers(None)

    # The steps

    def begin(self) -> None:
        self.begun = True
        if self.verifying:
            self.verifying = False
            self._control.publish(ev.Verified(self._control.position, False, _NOT_VERIFIED, False))
        self._look_for_seeding()
        payoff = self._followed.payoff
        if not self._wants_graph or self._held or self._obstacle is not None:
            if payoff is not None:
                payoff.skip()
        elif payoff is None or payoff.follows():
            self._keep_wrappers(compile_entry() is not None)
            self._followed.enter(self._resumes)
            self._entered = True
        else:
            self._followed.make_room()
            if payoff.aside and not self.fallback:
                self._announce()

    def end(self) -> Ran:
        """What is pending must have been launched."""
        self._resumes, self._entered, self.begun = self._entered, False, False
        if not self._resumes:
            first, self._first = self._first and self._wants_graph, False
            return Ran(ev.StepMode.WARMUP if first else ev.StepMode.EAGER)
        followed = self._followed
        followed.leave()
        if followed.has_new_graphs:
            self._control.publish(followed.take_captured(self._control.position))
        if followed.news:
            self._announce()
        mode = ev.StepMode.GRAPH if followed.replayed else ev.StepMode.EAGER
        return Ran(mode, followed.follower.interrupted)

    def finish(self) -> None:
        """Launch what is pending, and give the last findings."""
        self.edits.stop_waiting()
        self.end()
        self._keep_wrappers(None)
        self._followed.findings = self._followed.follower.costs.findings() + self._followed.modules.findings
        self._announce()

    @property
    def stands_aside(self) -> bool:
        """Graphs are wanted, and this step runs eagerly to be timed, or since they do not pay."""
        return self._wants_graph and not self._entered and self._obstacle is None and not self._first

    @property
    def is_following(self) -> bool:
        return active.follower is self._followed.follower

    @property
    def is_aside(self) -> bool:
        """The step is followed, and this is a part of it that the follower does not look into."""
        watched = self._followed.modules.watching is not None
        followed = self._entered and self._obstacle is None
        return followed and active.follower is None and not (watched or capturing(self.device))

    @contextmanager
    def following_again(self) -> Iterator[None]:
        """Only while it `is_aside`."""
        follower = active.follower = self._followed.follower
        insert_mode(follower, modes_in_blocks())
        try:
            yield
        finally:
            try:
                follower.launch_pending()
            finally:
                remove_mode(follower)
                active.follower = None

    @property
    def can_end(self) -> bool:
        """Not from inside something that the follower has stepped aside for."""
        follower, modules = self._followed.follower, self._followed.modules
        if not self._entered or modules.watching is not None:
            return not modules.inside
        return active.follower is follower and is_on_stack(follower) and not modules.inside

    def only_watch(self, why: str, fix: str = "") -> None:
        if self._obstacle is None:
            self._obstacle = _eager(why, fix)
            self._announce()

    def known(self, optimizer: Optimizer) -> GraphedOptimizer | None:
        for each in self.optimizers:
            if each.optimizer is optimizer:
                return each
        return None

    def graphed(self, optimizer: Optimizer) -> GraphedOptimizer | None:
        """None for one that is to update as it would under `python`."""
        if (known := self.known(optimizer)) is not None:
            return known if self._updates_graphed else None
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        if not weights or any(each.device != self.device for each in weights):
            return None
        if len(self.optimizers) >= MOST_OPTIMIZERS:  # the script makes one for each step, or for each weight
            return None
        self.optimizers.append(GraphedOptimizer(optimizer, self.device))
        return self.graphed(optimizer)

    def put_first(self, optimizer: Optimizer) -> None:
        """The lead, whose rate the `lr` command sets. One that it has replaced is let go."""
        if self.optimizers and self.optimizers[0].optimizer is not optimizer:
            self.optimizers[:] = sorted(self.optimizers[1:], key=lambda each: each.optimizer is not optimizer)

    def clip(self, clip: Callable[..., Tensor], weights: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        follower = self._followed.follower
        as_graph = self.device.type == "cuda" and not follower.context()[UNUSUAL]
        graphs = follower.store.graphs
        with follower.aside(ops=2):
            norm = self._clips(clip, weights, *args, **kwargs) if as_graph else clip(weights, *args, **kwargs)
        follower.keep_early_reads()
        follower.interrupted |= graphs != follower.store.graphs
        return norm

    def before_seeding(self) -> None:
        """Of a GPU's generator. A graph that holds cuDNN's dropout state would go on with the old one."""
        follower = self._followed.follower
        draws = follower.stretch.draws
        if draws.met_rnn_dropout:
            draws.met_rnn_dropout = draws.seeding_is_seen = False
            follower.record_anew()

    def _look_for_seeding(self) -> None:
        """By the generator's own methods, which can have no stand-in."""
        draws = self._followed.follower.stretch.draws
        if draws.met_rnn_dropout:
            (seed, offset), self._drawn = self._drawn or draws.state(), draws.state()
            if seed != self._drawn[0] or offset > self._drawn[1]:
                self.before_seeding()

    def leave_in_fork(self) -> None:
        if active.follower is (follower := self._followed.follower):
            active.follower = None
            if is_on_stack(follower):
                remove_mode(follower)

    def _keep_wrappers(self, state: bool | None) -> None:
        """The follower would put them in place anew for each step."""
        if state != self._wrapped:
            if self._wrapped is not None:
                wrappers.uninstall()
            if state is not None:
                wrappers.install()
            self._wrapped = state

    def _new_follower(self) -> None:
        self._followed = FollowedStep(self.device, None, self.models)
        self._followed.follower.stretch.draws.seeding_is_seen = True
        self.compiled = CompiledCalls(self._followed.follower)
        self._clips = Clips(self._followed.follower.store)

    def _sum_up(self) -> None:
        cause = self._obstacle or self._followed.fallback
        # A script has much code that runs once, and costs no step anything.
        costly = (each for each in self._followed.findings if each.seconds or each.effect != "splits")
        found = [*costly, *([cause] if cause else [])]
        self.findings = dearest_first(list(dict.fromkeys(found)))
        self.fallback = "" if cause is None else cause.headline

    def _announce(self) -> None:
        self._sum_up()
        self._control.announce()


def _eager(why: str, fix: str = "") -> Finding:
    return replace(finding("not-graphed", why, fix=fix), effect="eager")


def _obstacle(device: torch.device, models: list[nn.Module]) -> Finding | None:
    if device.type not in ("cuda", "cpu"):
        return _eager(f"The script trains on {device.type}, and graphs need CUDA.")
    parts = [part for model in models for part in model.modules()]
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if is_sharded(parts) or (fsdp and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in parts)):
        return _eager(
            "FSDP frees and gathers its weights around each module, where no graph can follow.",
            "With `fully_shard`, wrap the step in `graphed`, which can seal it whole.",
        )
    return None
