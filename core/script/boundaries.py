"""Between two steps of a script: the follower is left, the step is reported, commands are obeyed."""

import gc
import threading
import traceback
from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from ..control.rows import Value
from ..control.run_control import RunControl
from ..protocol import events as ev
from ..stepping.following import launch_pending, unfollowed
from ..stepping.peers import Peers, world_size
from .followed_script import FollowedScript
from .letting_go import LettingGo
from .ranks import Relay
from .steps import Ran, ScriptSteps
from .stopping import Stopper

SHORTEST_PHASE = 8  # steps of one optimizer, for its successor to be taken for a new phase

_ALONE = Peers()
_ANYWHERE = ("stop", "pause", "resume", "lr")  # also where the follower cannot be left


class _Safely:
    def __init__(self, fault: Callable[[], None]) -> None:
        self._fault = fault

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> bool:
        if isinstance(error, Exception):
            self._fault()
        return isinstance(error, Exception)


class Boundaries:
    """One thread trains at a time. Only the main one is followed: another could end with calls pending."""

    def __init__(self, control: RunControl, after_step: Callable[[int], None]) -> None:
        self.control, self.steps, self._after_step = control, ScriptSteps(control), after_step
        self.stopper = Stopper(control, lambda: self.steps.between and not self.depth)
        self.safely = _Safely(self.fault)  # round work that the script does not depend on
        self.followed: FollowedScript | None = None
        self.follows = True  # False once the script graphs its own steps
        self.depth = 0  # of backward passes and updates, one inside another
        self.peers: Peers | None = None  # of a graphed step whose ranks vote
        self.obeys_after_steps = True  # and not only where `attend_if_asked` is called
        self.broken = False
        self.total: int | None = None
        self.total_is_known = False  # and not worked out from a progress bar
        self.in_guest = False  # a graphed step is being called
        self._thread: threading.Thread | None = None
        self._ident = threading.main_thread().ident
        self._shown: tuple[torch.device, list[nn.Module]] | None = None
        self._relay: Relay | None = None
        self._due = self._lets_go = False
        self._letting_go = LettingGo()

    def is_here(self) -> bool:
        """Whether this is the thread that trains, or may yet."""
        return threading.get_ident() == self._ident

    def claim(self) -> bool:
        """As `is_here`, for a thread that is training now."""
        ident = threading.get_ident()
        if self._thread is None or (ident != self._ident and not self._thread.is_alive()):
            self._thread, self._ident = threading.current_thread(), ident
        return ident == self._ident

    def fault(self) -> None:
        if not self.broken:
            self.broken = True
            text = f"cgtop has a fault, and the script goes on eagerly.\n{traceback.format_exc().rstrip()}"
            self.control.publish(ev.Message(text, "error"))
            if self.followed is not None:
                self.followed.only_watch("cgtop has met a fault of its own. The log has it.")

    # From the stand-ins

    def script_on(self, device: torch.device) -> FollowedScript | None:
        if self.followed is None and self.follows and not self.broken:
            if self._shown is not None:
                gc.collect()  # or a model that only an earlier follower holds would be found again
            self.followed = script = FollowedScript(self.control, device)
            self.show(device, script.models)
            self.control.adopt(script)
            if threading.current_thread() is not threading.main_thread():
                script.only_watch("The script trains on another thread than its main one.")
        elif self._shown is None:
            self.show(device, [])
        return self.followed

    def backward_done(self, loss: Value | None, device: torch.device) -> None:
        """Until an optimizer has updated, the follower takes each backward for a step."""
        script = self.script_on(device)
        if self.steps.counts_updates or self.depth or not self._can_end():
            self._due |= self.steps.backward(loss)
            return
        ran = script.end() if script is not None else None
        self._due |= self.steps.backward(loss, ran)
        if script is not None and not self._due:
            script.begin()

    def update_done(self, optimizer: Optimizer, metrics: Mapping[str, Value]) -> None:
        lead = self.steps.lead
        reign, turn = lead.reign, lead.takes_turn(optimizer)
        if lead.reign < reign >= SHORTEST_PHASE and self._letting_go.takes_turn():  # such as the next fold
            self._lets_go = self.followed is not None
        graphed = None if self.followed is None else self.followed.known(optimizer)
        self.steps.update(optimizer, turn, metrics, graphed.factor if graphed else 1.0)
        if not turn:
            self._due = True
            if self.followed is not None:
                self.followed.put_first(optimizer)

    def step_by_hand(self) -> None:
        """For a loop that only logs."""
        self.steps.end_by_hand()
        self._due = True
        if self._shown is None:
            self.show(torch.device("cpu"), [])

    def pass_if_due(self) -> None:
        """After any backward or update. What is pending must have been launched."""
        if self.depth or not self._due:
            return
        self._due = False
        if self._can_end():
            self._leave(ends_step=True)
            self._after_step(self.steps.count)
            self._attend(obeys=self.obeys_after_steps or world_size() > 1)
            self._enter()
            self._letting_go.step_ended(self.followed.models if self.followed is not None else ())
        else:
            self.steps.ran(Ran(ev.StepMode.EAGER))
            self._after_step(self.steps.count)
            if world_size() == 1 and all(each.action in _ANYWHERE for each in tuple(self.control.commands)):
                self._attend()

    def attend_if_asked(self) -> None:
        """Anywhere outside a step, so that a long evaluation keeps nobody waiting."""
        if self.depth or not self.steps.between or not self._can_end():
            return
        if self.control.commands and world_size() == 1:
            launch_pending()
            self._leave(ends_step=False)
            self._attend()
            self._enter()

    def let_go(self) -> None:
        """The script may be done with its model, and want the memory."""
        if self.followed is not None and self._letting_go.seems_dropped(self.followed.models):
            self.dismiss()
            self._letting_go.collected()

    def dismiss(self) -> None:
        """Free the graphs and forget the models, now or at the end of the step."""
        self._lets_go = self.followed is not None
        if self._lets_go and not self.depth and self._can_end():
            launch_pending()
            self._leave(ends_step=False)
            gc.collect()  # recordings hold the models, and each other

    def show(self, device: torch.device, models: list[nn.Module]) -> None:
        if self._shown is None:
            self.control.notice_unusable_gpu(device)
        self._shown = device, models
        self.control.rows.use(device)
        self.control.show_setup(device, "", models, self.total, world_size())

    def set_total(self, total: int | None) -> None:
        if total != self.total:
            self.total = total
            if self._shown is not None:
                with unfollowed(ops=0):
                    self.show(*self._shown)

    def finish(self) -> None:
        self.stopper.disarm()
        if self.followed is not None and threading.current_thread() is threading.main_thread():
            self.followed.finish()
        self.steps.finish()

    def _can_end(self) -> bool:
        return self.followed is None or self.followed.can_end

    def _leave(self, ends_step: bool) -> None:
        with self.safely:
            ran = self.followed.end() if self.followed is not None and self.followed.begun else None
            self.steps.ran(ran if ends_step else None)
            if self.followed is not None and self._lets_go:
                self._forget(self.followed)
                self._lets_go, self.followed = False, None

    def _enter(self) -> None:
        if self.followed is not None:
            with self.safely:
                self.followed.begin()

    def _forget(self, script: FollowedScript) -> None:
        script.edits.stop_waiting()
        self.control.dismiss(script)
        self.control.layers.forget()
        self._shown = self._shown and (self._shown[0], [])

    def _has_commands(self) -> bool:
        if self.peers is not None:
            return self.control.summoned
        if self._relay is None and world_size() > 1:
            self._relay = Relay()
        is_due = self._relay is not None and self._relay.has_commands(self.steps.count)
        return is_due or bool(self.control.commands)

    def _attend(self, obeys: bool = True) -> None:
        control = self.control
        with self.safely:
            asked = obeys and self._has_commands()
            if asked or control.profiling:
                self.steps.close()
            control.attend(self.peers or self._relay or _ALONE, between_steps=obeys, done=self.steps.count)
            if asked and self._relay is not None and self.peers is None:
                control.obey(self._relay)
        if control.stopping:
            self.stopper.arm(self._shown[1] if self._shown else [])
