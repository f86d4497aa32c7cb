"""A viewer's commands in a script, and what cgtop leaves behind."""

import copy
import pickle
import threading

import pytest
import torch
from in_process_script import plainly, under_cgtop
from torch import nn

from cgtop.core.follow.payoff import Payoff
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.commands import Command
from cgtop.core.script import followed_script, steps

LOOP = """
def loss_of(x, y):
    return F.mse_loss(model(x), y)
try:
    for i in range(40):
        x, y = batch()
        opt.zero_grad(); loss = loss_of(x, y); loss.backward(); opt.step()
        seen.append(loss.item())
finally:
    open(__file__ + ".done", "w").write(str(len(seen)))
"""


def test_switching_modes_keeps_every_loss(same_as_plain):
    heard = same_as_plain(LOOP, replayed=0.3, at={10: ["eager"], 16: ["graph"], 22: ["recapture"]})
    assert heard.modes[9:16] == "geeeeee"
    assert heard.modes[-1] == "g"
    assert list(heard.column("loss").values()) == pytest.approx(heard.scope["seen"])


def test_eager_mode_only_watches(script, device):
    path = script(LOOP)
    heard = under_cgtop(path, wants_graph=False, device=device)
    assert heard.scope["seen"] == plainly(path, device=device)["seen"]
    assert heard.modes == "e" * 40
    assert heard.of(ev.Captured) == []


def test_stop_raises_between_two_steps_so_that_the_scripts_clean_up_runs(script, device):
    path = script(LOOP)
    heard = under_cgtop(path, at={12: ["stop"]}, device=device)
    assert type(heard.error) is KeyboardInterrupt
    assert path.with_suffix(".py.done").read_text() == "12"
    assert (heard.state.status.status, heard.state.totals.step) == ("stopped", 12)


def test_a_paused_script_has_reported_its_steps_and_goes_on(script):
    def resume_soon():
        from cgtop.core.control.enclosing import Enclosing

        threading.Timer(0.1, Enclosing.script.control.commands.append, [Command("resume")]).start()

    heard = under_cgtop(script(LOOP), at={12: ["pause", resume_soon]}, device="cpu")
    (paused,) = (at for at, each in enumerate(heard.events) if getattr(each, "status", "") == "paused")
    assert [each.last for each in heard.events[:paused] if isinstance(each, ev.Steps)][-1] == 12
    assert heard.state.totals.step == 40


def test_the_lr_command(script, device):
    heard = under_cgtop(script(LOOP), at={12: [Command("lr", 0.0)]}, device=device)
    stopped = plainly(script(LOOP.replace("range(40)", "range(12)")), device=device)
    torch.testing.assert_close(
        heard.scope["model"].state_dict(), stopped["model"].state_dict(), atol=1e-3, rtol=0
    )
    assert heard.modes[-1] == "g"
    assert list(heard.column("lr").values()) == pytest.approx([1e-2] * 12 + [0] * 28)


def test_a_profile(script, device):
    heard = under_cgtop(script(LOOP.replace("range(40)", "range(90)")), at={30: ["profile"]}, device=device)
    (profile,) = heard.of(ev.Profiled)
    assert (profile.mode, bool(profile.top), heard.state.totals.step) == ("graph", True, 90)


def edit(path, old, new):
    return [lambda: path.write_text(path.read_text().replace(old, new)), "recapture"]


def test_an_edit_takes_effect_at_the_next_step(script, device):
    want = plainly(
        script(LOOP.replace("model(x), y)", "model(x), y * (3 if i >= 12 else 1))")), device=device
    )
    path = script(LOOP)
    heard = under_cgtop(path, at={12: edit(path, "model(x), y)", "model(x), y * 3)")}, device=device)
    assert heard.scope["seen"] == pytest.approx(want["seen"], rel=0 if device == "cpu" else 2e-3)
    assert heard.modes[-1] == "g"


@pytest.mark.parametrize("broken", ["model(x), y[:, :2].T)", "model(x), y"])
def test_a_broken_edit_is_taken_back(script, broken):
    path = script(LOOP)
    want = plainly(path, device="cpu")
    heard = under_cgtop(path, at={12: edit(path, "model(x), y)", broken)}, device="cpu")
    assert heard.scope["seen"] == want["seen"]
    assert any("train.py" in text for text in heard.messages())


def test_it_steps_aside_where_following_does_not_pay(script, monkeypatch):
    now, new_follower = [0.0], followed_script.FollowedScript._new_follower

    def with_slow_follower(self):
        def clock():
            now[0] += 2 if self.was_followed else 1
            return now[0]

        new_follower(self)
        self.was_followed, self._followed.payoff, end = False, Payoff(clock), self.end

        def noting_end():
            self.was_followed = self._entered
            return end()

        self.end = noting_end

    monkeypatch.setattr(followed_script.FollowedScript, "_new_follower", with_slow_follower)
    heard = under_cgtop(script(LOOP.replace("range(40)", "range(110)")), device="cpu")
    assert "g" in heard.modes and heard.modes.endswith("e" * 20)
    assert "does not pay" in heard.state.mode.fallback
    assert list(heard.column("loss").values()) == pytest.approx(heard.scope["seen"])


def test_a_fault_of_cgtops_own_does_not_end_the_training(script, monkeypatch):
    update = steps.ScriptSteps.update

    def failing(self, *args):
        if self.count >= 10:
            raise KeyError("planted")
        update(self, *args)

    monkeypatch.setattr(steps.ScriptSteps, "update", failing)
    path = script(LOOP)
    heard = under_cgtop(path, device="cpu")
    assert heard.scope["seen"] == plainly(path, device="cpu")["seen"]
    (said,) = heard.messages("error")
    assert "planted" in said


def test_a_script_that_trains_on_another_thread_is_only_watched(same_as_plain):
    text = """
        import threading
        def train():
            for i in range(10):
                x, y = batch()
                opt.zero_grad(); loss = F.mse_loss(model(x), y); loss.backward(); opt.step()
                seen.append(loss.item())
        thread = threading.Thread(target=train); thread.start(); thread.join()
    """
    heard = same_as_plain(text, replayed=None)
    assert list(heard.column("loss").values()) == pytest.approx(heard.scope["seen"])
    assert "another thread" in heard.state.mode.fallback


def test_what_a_script_saves_in_mid_run_holds_nothing_of_cgtops(same_as_plain):
    text = LOOP.replace("range(40)", "range(60)").replace(
        "        seen.append(",
        "        if i % 10 == 9: saved = dumps((model, opt, copy.deepcopy(model)))\n        seen.append(",
    )
    heard = same_as_plain(f"import copy\nfrom pickle import dumps\n{text}")
    assert b"cgtop" not in heard.scope["saved"]
    model, optimizer, _ = copy.copy(pickle.loads(heard.scope["saved"]))
    assert optimizer.param_groups[0]["lr"] == 1e-2 and not optimizer.param_groups[0]["fused"]
    torch.testing.assert_close(model.state_dict(), heard.scope["model"].state_dict())


def test_torch_is_left_as_it_was(script):
    def names():
        owners = (
            nn.Parameter,
            torch.Tensor,
            torch.autograd,
            nn.Module,
            nn.utils,
            torch.optim.AdamW,
            torch.amp.GradScaler,
        )
        return [dict(vars(each)) for each in (*owners, torch.utils.data.DataLoader, torch.amp.GradScaler)]

    path = script(LOOP + "raise ValueError('of its own')")
    with pytest.raises(ValueError, match="of its own"):
        plainly(path, device="cpu")
    before = names()
    heard = under_cgtop(path, device="cpu")
    assert (heard.state.status.status, heard.state.totals.step) == ("failed", 40)
    assert names() == before
    assert not torch.overrides.has_torch_function((torch.ones(1),))
