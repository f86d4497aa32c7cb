"""When following steps aside, by a clock that the test moves."""

import pytest
import torch
from own_loops import batches, both_ways, network, update

from cgtop.core.follow import followed_step
from cgtop.core.follow.payoff import FIRST_REST, FRUITLESS, MOST_TIMED, SETTLING, TIMED, Payoff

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


@pytest.mark.parametrize(("lasts", "aside"), [(False, False), (True, True)])
def test_a_small_loss_counts_only_if_it_shows_twice(lasts, aside):
    calls = Calls(followed=1.2, eager=1)
    calls.make(TRIAL)
    calls.seconds[True] = 1.2 if lasts else 0.8
    assert all(calls.make(TIMED))
    assert (calls.make(1), calls.payoff.aside) == ([not aside], aside)


def test_following_comes_back_when_it_pays_again():
    calls = Calls(followed=2, eager=1)
    calls.make(TRIAL + 1)
    calls.seconds[True] = 0.25
    calls.make(FIRST_REST + TRIAL)
    assert all(calls.make(1000))
    assert not calls.payoff.aside


def test_a_rare_pause_between_two_calls_decides_nothing():
    calls = Calls(followed=0.9, eager=1)
    assert False in calls.make(TRIAL + MOST_TIMED, lambda call: 1000 * (call == SETTLING + 3))
    assert not calls.payoff.aside


@pytest.mark.parametrize(("rollout", "aside"), [(100, True), (20, False)])
def test_rollouts_count_as_often_as_they_come(rollout, aside):
    payoff = Payoff(lambda: now)
    now = 0.0
    for call in range(200):
        step, long = (0.5, rollout) if payoff.follows() else (1, 50)
        now += step + long * (call % 12 == 0)
    assert payoff.aside is aside


@pytest.mark.parametrize(("captures_until", "aside"), [(SETTLING + 30, False), (1000, True)])
def test_captures_count_only_if_they_never_end(captures_until, aside):
    payoff = Payoff(lambda: now)
    now = 0.0
    for call in range(200):
        follows = payoff.follows()
        if follows:
            payoff.followed(interrupted=call < captures_until, replayed=True)
        now += 1 if not follows else 2 if call < captures_until else 0.5
    assert payoff.aside is aside


def test_calls_that_keep_changing_step_aside_untimed():
    payoff = Payoff(lambda: 0)
    for fruitless in [True] * (FRUITLESS - 1) + [False] + [True] * FRUITLESS:
        assert payoff.follows()
        payoff.followed(interrupted=True, replayed=not fruitless)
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
