"""`checkpoint.best`, with and without Lightning."""

import pytest
import torch
from checkpoint_runs import Runs
from run_helpers import invoke
from training_tools import assert_identical

from cgtop.core.config.errors import ConfigError
from cgtop.core.config.loader import load_config
from cgtop.core.engine.checkpoints import export_weights
from cgtop.core.protocol import events as ev
from cgtop.core.runs.serving.host import RunHost


@pytest.fixture(params=["engine", "lightning"])
def run(request, tmp_path):
    return Runs(request.param, tmp_path)


def validating(*weights):
    """A validation every second step. Each one's loss is about in proportion to its weight."""
    data = f"{{class_path: checkpoint_project.weighted, init_args: [{list(weights)}]}}"
    return f"validate={{data: {data}, every: 2}}".replace("nan", ".nan"), "checkpoint.keep=1"


def best(run):
    return torch.load(run.folder / "checkpoints" / "best.pt")


def test_the_best_outlives_pruning_and_resumes_and_changes_no_number(run):
    run(*validating(100, 1), "steps=4", name="short")
    run(*validating(100, 1, float("nan"), 10, 10), "steps=10", name="plain")
    record = run(*validating(100, 1, float("nan")), "checkpoint.best=loss", "steps=6")
    assert "validation of step 6: `loss` is nan" in record.messages
    assert [each.step for each in record.of(ev.Checkpointed)] == [6]
    run(*validating(10, 10), "checkpoint.best=loss", "steps=10")
    assert run.files == {"best.pt", "step-10.pt"}
    assert_identical(run.weights(10), run.weights(10, "plain"))

    assert export_weights(run.folder, run.root / "out.pt", best=True) == 4
    assert_identical(torch.load(run.root / "out.pt"), run.weights(4, "short"))
    run(f"init_from={run.folder}/checkpoints/best.pt", *validating(1), "steps=2", name="from best")
    run(f"init_from={run.root}/short", *validating(1), "steps=2", name="from short")
    assert_identical(run.weights(2, "from best"), run.weights(2, "from short"))


def test_max_keeps_the_highest_and_a_new_criterion_or_damage_is_told(run):
    name = "loss" if run.kind == "engine" else "val_loss"
    run(*validating(1, 100, 10), f"checkpoint.best=max:{name}", "steps=6")
    assert best(run)["step"] == 4
    record = run(*validating(10, 50), f"checkpoint.best={name}", "steps=10")
    assert f"changed from `max:{name}` to `{name}`" in record.messages and best(run)["step"] == 8
    (run.folder / "checkpoints" / "best.pt").write_bytes(b"torn")
    record = run(*validating(1000), f"checkpoint.best={name}", "steps=12")
    assert "The next validation replaces it" in record.messages and best(run)["step"] == 12


def test_an_unknown_metric_is_told_once_and_training_goes_on(run):
    record = run(*validating(1, 1), "checkpoint.best=los", "steps=4")
    assert record.messages.count("it has no `los`, and reports `loss`. Did you mean `loss`?") == 1
    assert run.files == {"step-4.pt"}


def test_a_config_without_validation_is_refused_before_it_trains(run):
    record = run("checkpoint.best=loss", "steps=2", expect="failed")
    assert record.state.status.bad_config and "`validate:`" in record.state.status.cause
    assert not record.of(ev.Steps)


@pytest.mark.parametrize("text", ["true", "3", "max:", "''", "max: loss"])
def test_best_takes_a_name(tmp_path, text):
    Runs("engine", tmp_path)
    with pytest.raises(ConfigError, match="names a validation metric"):
        load_config(tmp_path / "config.yaml", [f"checkpoint.best={text}"])


def test_export_says_what_best_takes(tmp_path):
    RunHost.create("a").close()
    assert "no best checkpoint" in invoke("export", "a", "--best", "-o", tmp_path / "a.pt").stderr
    assert invoke("export", "a", "--best", "--format", "csv").exit_code == 2
