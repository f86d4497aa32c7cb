"""When following steps aside, by a clock that the test moves."""

import torch
from own_loops import batches, both_ways, network, update

from cgtop.core.follow import followed_step
from cgtop.core.follow.payoff import FIRST_REST, FRUITLESS, SETTLING, TIMED, Payoff

TRIAL = SETTLING + 2 * TIMED


class Calls:
    def __init__(self, followed, eager):
        self.now, self.seconds = 0.0, {True: followed, False: eager}
        self.payoff = Payoff(lambda: self.now)

    def make(self, count, pause=lambda call: 0):
        ways = []
        for call in range(count):
            ways.append(self.payoff.follows())
            self.now += self.seconds[ways[-1]] + pause(call)
        return ways


def test_a_clear_gain_is_timed_once():
    calls = Calls(followed=1, eager=5)
    assert calls.make(20_000).count(False) == TIMED
    assert not calls.payoff.aside


def test_a_loss_steps_aside_and_later_trials_cost_under_three_percent():
    calls = Calls(followed=2, eager=1)
    assert calls.make(TRIAL + 1)[-1] is False
    assert (calls.payoff.aside, calls.payoff.ratio) == (True, 2)
    calls.make(20_000)
    assert calls.now < 1.03 * (20_000 + TRIAL)


def test_following_comes_back_when_it_pays_again():
    calls = Calls(followed=2, eager=1)
    calls.make(TRIAL + 1)
    calls.seconds[True] = 0.25
    calls.make(FIRST_REST + TRIAL)
    assert all(calls.make(1000))
    assert not calls.payoff.aside


def test_a_rare_pause_between_two_calls_decides_nothing():
    calls = Calls(followed=0.9, eager=1)
    calls.make(TRIAL + 10, lambda call: 1000 * (call == SETTLING + 3))
    assert not calls.payoff.aside


def test_calls_that_keep_changing_step_aside_untimed():
    payoff = Payoff(lambda: 0)
    for fruitless in [True] * (FRUITLESS - 1) + [False] + [True] * FRUITLESS:
        assert payoff.follows()
        payoff.followed(fruitless)
    assert (payoff.follows(), payoff.aside, payoff.ratio) == (False, True, None)


def test_a_step_that_steps_aside_says_so_and_trains_the_same(monkeypatch, capsys):
    now, start = [0.0], followed_step.FollowedStep.__init__

    def with_a_clock(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.payoff = Payoff(lambda: now[0])

    monkeypatch.setattr(followed_step.FollowedStep, "__init__", with_a_clock)

    def script(wrap):
        model = network("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        step, losses = wrap(lambda x, y: update(model, optimizer, x, y).item()), []
        for x, y in batches("cpu", TRIAL + 20):
            before = getattr(step, "stats", None) and step.stats.followed
            losses.append(step(x, y))
            now[0] += 3 if before is not None and step.stats.followed > before else 1
        return losses

    assert SETTLING <= both_ways(script, "cpu").followed <= SETTLING + TIMED
    assert "does not pay: it took 3.00 times as long" in capsys.readouterr().err
