"""What the command says, and exits with, once the dashboard has closed."""

import pytest
import scripted_run

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.state import RunState
from cgtop.core.runs.feed import Link
from cgtop.tui.cli.attach import show_dashboard
from cgtop.tui.dashboard import app

RUNNING, FAILED = ev.StatusChanged("running"), ev.StatusChanged("failed", "boom", "Traceback")


@pytest.mark.parametrize(
    ("status", "link", "stopping", "exit_status", "said"),
    [
        (RUNNING, Link("live"), False, 0, "cgtop ctl 'my run' stop"),
        (RUNNING, Link("live"), True, 0, "The run is stopping"),
        (RUNNING, Link("ended", "box: there is no run"), False, 1, "box: there is no run"),
        (FAILED, Link("ended"), False, 1, "Details: cgtop logs 'my run'"),
        (FAILED, Link("ended", host="box"), True, 1, "Details, on box: cgtop logs"),
    ],
)
def test_the_last_word_is_true(monkeypatch, capsys, status, link, stopping, exit_status, said):
    state = RunState(
        started=ev.Started("my run", "box", 1), status=status, checkpoint=ev.Checkpointed(1200, "")
    )
    monkeypatch.setattr(app, "run_dashboard", lambda feed: app.Departure(state, link, stopping))
    assert show_dashboard(scripted_run.Script(), "my run") == exit_status
    output = "".join(capsys.readouterr())
    assert ("checkpoint is of step 1,200" in output) == (status is FAILED)
    assert said in output and ("goes on" in output) == ("ctl" in said)


def test_a_far_run_that_has_not_been_heard_is_not_said_to_go_on(monkeypatch, capsys):
    departure = app.Departure(RunState(), Link(host="box"), False)
    monkeypatch.setattr(app, "run_dashboard", lambda feed: departure)
    assert show_dashboard(scripted_run.Script(), "box:a") == 0
    assert capsys.readouterr().out == "Nothing has come from box yet.\n  Watch it: cgtop attach box:a\n"
