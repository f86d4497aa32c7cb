"""No NaN, failed write, damaged file or command costs a sound checkpoint, with or without Lightning."""

import errno
import os
import resource
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import checkpoint_project as project
import lightning.pytorch as pl
import pytest
import torch
from checkpoint_runs import COMMON, CONFIGS, Runs
from lightning_modules import fit
from own_loops import state_of
from paths import HELPERS
from torch import nn
from training_tools import assert_identical, regression, small_net, train

from cgtop.core.config.schema import Checkpoint
from cgtop.core.engine.checkpoints import export_weights
from cgtop.core.lightning import GraphCallback
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.commands import Command

TOO_LARGE = os.strerror(errno.EFBIG)


@pytest.fixture(params=CONFIGS)
def run(request, tmp_path):
    return Runs(request.param, tmp_path)


def steps(*numbers):
    return {f"step-{number}.pt" for number in numbers}


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def zero_inside_a_tensor(path):
    with zipfile.ZipFile(path) as archive:
        record = next(
            each for each in archive.infolist() if "/data/" in each.filename and each.file_size > 4000
        )
    with path.open("r+b") as file:
        file.seek(record.header_offset + 1000)
        file.write(bytes(2048))
    torch.load(path)  # torch notices nothing


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def test_infinities_by_design_are_saved_and_weights_gone_bad_are_not(run):
    keys = ("model.init_args.masked=true", "checkpoint={every: 2, keep: 1}")
    assert not run(*keys, "steps=2").messages and not run(*keys, "steps=4").messages
    assert run.weights(4)["trained"][3] == -torch.inf
    record = run(*keys, "steps=8", "data.init_args.weight=.nan", expect="failed")
    assert run.files == steps(4) and "No checkpoint at step 6: the weights are not finite" in record.messages
    assert "ended at step 8 without a checkpoint" in record.state.status.cause
    assert "from step 4" in record.state.status.cause


def test_a_callbacks_checkpoint_takes_a_mask_and_refuses_weights_gone_bad():
    class Ask(pl.Callback):
        def on_train_batch_start(self, trainer, *args):
            callback._fit.run.commands.append(Command("checkpoint"))

    callback, data = GraphCallback("run", mode="eager"), project.batches(6, weight=torch.nan, weight_from=4)
    fit(project.Lit(masked=True), "cpu", iter(data), [Ask(), callback], max_epochs=1)
    assert {path.name for path in Path(state_of("run").checkpoint.path).parent.iterdir()} == steps(2, 3)


def test_running_statistics_gone_bad_leave_the_last_sound_checkpoint_across_a_resume(run):
    keys = ("precision=fp16", "loss_scale.init=8", "data.init_args.huge_input=5", "checkpoint.every=2")
    for last in (10, 14):
        record = run(*keys, f"steps={last}")
        assert run.files == steps(4, last - 2, last)
        assert "running_mean" in record.messages and "of step 4, stays" in record.messages
    assert all(each.isfinite().all() for each in run.weights(4).values())
    assert run.weights(14)["layers.1.running_mean"].isnan().any()
    export_weights(run.folder, run.root / "weights.pt", (warnings := []).append)
    assert "running_mean" in warnings[0] and "step 4" in warnings[0]


def test_optimizer_state_gone_bad_leaves_the_last_sound_checkpoint(run):
    record = run(
        "data.init_args={weight: 1.0e+25, weight_from: 3}", "checkpoint={every: 2, keep: 1}", "steps=6"
    )
    assert run.files == steps(2, 6) and "exp_avg_sq" in record.messages


def test_the_last_checkpoint_from_before_every_step_was_skipped_stays(run):
    keys = ("precision=fp16", "loss_scale.init=8", "checkpoint.every=2")
    keys += ("data.init_args={weight: .inf, weight_from: 5}",)
    for last in (10, 10, 14):
        record = run(*keys, f"steps={last}")
        assert run.files == steps(4, last - 2, last)
    assert record.messages.count("of step 4, stays") == 1


@pytest.mark.parametrize(("script", "width"), [({}, 64), ({5: ["stop"]}, 8192)])
def test_a_run_fails_with_the_systems_reason_if_its_last_checkpoint_cannot_be_written(run, script, width):
    keys = ("checkpoint={every: 2, keep: 1}", f"model.init_args.width={width}")
    run(*keys, "steps=2")
    with files_limited_to(10_000):
        record = run(*keys, "steps=null" if script else "steps=7", script=script, expect="failed")
    assert f"No checkpoint at step 4: {TOO_LARGE}." in record.messages and record.state.totals.step > 4
    assert TOO_LARGE in record.state.status.cause and not record.state.status.traceback
    assert run.files == steps(2)


def test_a_failed_write_is_no_failure_if_that_step_is_saved_already(run):
    run("steps=2")
    before = run.path(2).read_bytes()
    with files_limited_to(10_000):
        run("steps=2")
    assert run.path(2).read_bytes() == before


@pytest.mark.parametrize("extra", [Path("here"), lambda: None])
def test_a_checkpoint_that_cannot_be_resumed_or_pickled_prunes_none_that_can(extra, tmp_path):
    def go(**options):
        model = small_net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        script = {3: [lambda: optimizer.param_groups[0].update(extra=extra)]} if "expect" in options else {}
        options |= {"loss": nn.MSELoss(), "device": "cpu", "mode": "eager", "checkpoint": Checkpoint(2, 1)}
        return train(model, optimizer, regression(), steps=8, script=script, folder=tmp_path, **options)

    assert go(expect="failed" if callable(extra) else "finished").state.totals.step == 8
    assert go(resume=True).of(ev.Rewound)[0].step == 2


@pytest.mark.parametrize("damage", [zero_inside_a_tensor, truncate])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, damage):
    run("checkpoint.every=4", "steps=8")
    run("steps=5", name="whole")
    damage(run.path(8))
    damaged = run.path(8).read_bytes()

    assert export_weights(run.folder, run.root / "weights.pt", (warnings := []).append) == 4
    assert_identical(torch.load(run.root / "weights.pt"), run.weights(4))
    assert "step-8.pt: it is damaged" in warnings[0]
    assert "step-8.pt: it is damaged" in run(f"init_from={run.folder}", "steps=1", name="new").messages
    assert run(f"init_from={run.path(8)}", name="none", expect="failed").state.status.bad_config

    record = run("steps=5")
    assert "step-8.pt: it is damaged" in record.messages and record.of(ev.Rewound)[0].step == 4
    assert_identical(run.weights(5), run.weights(5, "whole"))
    assert run.files == {*steps(4, 5), "step-8.pt.unreadable"}
    assert run.path(8).with_suffix(".pt.unreadable").read_bytes() == damaged


def test_if_every_checkpoint_is_damaged_nothing_is_touched(run):
    run("checkpoint.every=2", "steps=4")
    zero_inside_a_tensor(run.path(2))
    truncate(run.path(4))
    record = run("steps=8", expect="failed")
    assert "step-2.pt" in record.state.status.cause and "step-4.pt" in record.state.status.cause
    assert run.files == steps(2, 4) and not record.of(ev.Rewound)
    with pytest.raises(FileNotFoundError, match="damaged"):
        export_weights(run.folder, run.root / "weights.pt")


def test_a_failed_export_leaves_the_old_file(run):
    run("steps=1")
    (output := run.root / "out" / "weights.pt").parent.mkdir()
    output.write_text("old")
    with files_limited_to(2000), pytest.raises(OSError, match=TOO_LARGE):
        export_weights(run.folder, output)
    assert output.read_text() == "old" and list(output.parent.iterdir()) == [output]


def test_sharded_checkpoints_survive_damage_a_failed_write_and_a_failed_rename(tmp_path, monkeypatch):
    run, folder = Runs("engine", tmp_path), tmp_path / "run" / "checkpoints"
    keys = ("parallel=fsdp", "checkpoint.every=2", "model.init_args.width=512")
    run(*keys, "steps=4")
    with files_limited_to(10_000):
        assert TOO_LARGE in run(*keys, "steps=5", expect="failed").state.status.cause

    def refuse(self, target):
        raise OSError(errno.EIO, "no renaming")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refuse)
        assert "no renaming" in run(*keys, "steps=4").messages
    assert run(*keys, "steps=4").of(ev.Rewound)[0].step == 4 and run.files == {"step-2", "step-4"}

    with next((folder / "step-4").glob("*.distcp")).open("r+b") as file:
        file.seek(20_000)
        file.write(bytes(2048))
    assert export_weights(run.folder, tmp_path / "weights.pt", print) == 2
    record = run(*keys, "steps=3")
    assert record.of(ev.Rewound)[0].step == 2 and "step-4: it is damaged" in record.messages
    assert run.files == {"step-2", "step-3", "step-4.unreadable"}


def test_changed_settings_are_named_on_resume(run):
    run("steps=2", "data.init_args.count=40")
    record = run("steps=3", "seed=7", "precision=bf16", "data.init_args={count: 40, weight: 2}")
    assert record.messages == (
        "Since the checkpoint of step 2, `data.init_args.weight` changed from unset to 2; "
        "`precision` changed from fp32 to bf16; `seed` changed from 0 to 7."
    )
    content = torch.load(run.path(3))
    for key in ("settings", "sound", "flaw", "by_design", "validation_owed"):
        del content[key]
    torch.save(content, run.path(3))
    assert not run("steps=4").messages


def test_an_engine_names_a_changed_loss(tmp_path):
    for last, loss in enumerate((nn.MSELoss(), nn.functional.l1_loss), 1):
        model, options = small_net(), {"folder": tmp_path, "resume": True, "device": "cpu"}
        record = train(
            model, torch.optim.SGD(model.parameters()), regression(), loss=loss, steps=last, **options
        )
    assert "`loss` changed from MSELoss to l1_loss" in record.messages


@pytest.mark.parametrize("fewer", ["steps=3", "epochs=1"])
def test_resuming_past_the_end_shows_the_steps_that_were_done(run, fewer):
    run("data.init_args.count=4", "steps=10")
    record = run("data.init_args.count=4", fewer)
    assert (record.state.totals.step, record.state.setup.total_steps) == (10, 10)
    assert "Nothing to train" in record.messages


def test_commands_act_during_an_endless_validation(run):
    commands = {3: "pause", 6: "checkpoint", 12: "stop"}
    record = run(
        "validate={data: checkpoint_project.held_out, every: 3}", in_validation=commands, expect="stopped"
    )
    assert [each.status for each in record.of(ev.StatusChanged)] == [
        "running",
        "paused",
        "running",
        "stopped",
    ]
    assert [each.step for each in record.of(ev.Checkpointed)] == [3, 3] and not record.of(ev.Validated)
    assert len(project.VALIDATED) < 16


@pytest.mark.parametrize(
    ("every", "batch", "plateau"), [(3, 8, False), ("null", 8, False), ("null", 8, True), (7, 8, False)]
)
def test_a_validation_cut_short_is_repeated_on_resume(run, every, batch, plateau):
    """In the middle of an epoch, at its end, and after the last step."""
    keys = ["data.init_args.count=4", "steps=14", f"validate.every={every}"]
    keys += ["validate.data={class_path: checkpoint_project.held_out, init_args: {count: 6}}"]
    if plateau and run.kind == "engine":
        keys += ["scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau"]
        keys += ["scheduler.init_args={patience: 0, threshold: 0.9}"]
    elif plateau:
        keys += ["model.init_args.plateau=true"]
    whole = run(*keys, name="whole")
    run(*keys, name="saving", in_validation={batch: "checkpoint"})
    parts = [run(*keys, in_validation={at: "stop"}, expect="stopped") for at in (batch, 2)] + [run(*keys)]
    assert [len(part.of(ev.Validated)) for part in parts[:2]] == [1, 0]
    assert [(each.step, each.metrics) for part in parts for each in part.of(ev.Validated)] == [
        (each.step, each.metrics) for each in whole.of(ev.Validated)
    ]
    for name in ("run", "saving"):
        assert_identical(run.weights(14, name), run.weights(14, "whole"))


@pytest.mark.slow
def test_two_ranks_obey_during_validation_and_pass_over_damage_together(tmp_path):
    configs = [tmp_path / kind / "config.yaml" for kind in CONFIGS]
    for path in configs:
        path.parent.mkdir()
        path.write_text(CONFIGS[path.parent.name] + COMMON)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "checkpoint_ranks", *configs]
    environment = os.environ | {"PYTHONPATH": str(HELPERS), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-6000:]
    for path in configs:
        assert torch.load(path.parent / "seen.pt") == {"saved": [3, 3], "validated": [[], [3]], "rewound": 3}


def test_a_callback_obeys_during_an_endless_validation():
    callback = GraphCallback("run", mode="eager")
    project.VALIDATED.clear()
    project.HOOKS = {
        batch: lambda action=action: callback._fit.run.commands.append(Command(action))
        for batch, action in ((3, "checkpoint"), (8, "stop"))
    }
    module, options = project.Lit(), {"validation": project.held_out(), "num_sanity_val_steps": 0}
    fit(module, "cpu", iter(project.batches(3)), [callback], **options)
    state = state_of("run")
    assert (state.status.status, state.checkpoint.step, state.validations) == ("stopped", 3, [])
    assert module.training
