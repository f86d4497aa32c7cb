"""A layer is named, and sampled, wherever the loop is."""

import json
import math
import warnings

import pytest
import torch
from in_process_script import plainly, under_cgtop
from own_loops import assert_same, state_of
from planting import START, named, nested_net, plant
from run_helpers import invoke
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_tools import regression

from cgtop.core import graphed, watch
from cgtop.core.layers.watching import LayerWatch
from cgtop.core.protocol import events as ev

FAULTS = [("fp16", "forward"), ("fp16", "backward"), ("fp16", "gradient"), ("bf16", "forward"), ("fp16", "")]
SCRIPT = """
import torch
loader = torch.utils.data.DataLoader(data, batch_size=None)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler(device, 1024, enabled=dtype == torch.float16)
for x, y in loader:
    with torch.autocast(device, dtype):
        loss = torch.nn.functional.mse_loss(model(x.to(device)), y.to(device))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""


class Case:
    """With no `phase`, the fault is in a batch."""

    def __init__(self, device, precision, phase):
        self.phase, self.dtype = phase, torch.float16 if precision == "fp16" else torch.bfloat16
        self.data, self.model = regression(START + (20 if device == "cpu" else 100)), nested_net()
        if phase:
            plant(self.model, "3", phase, 1e9 if precision == "fp16" else math.nan)
        else:
            self.data[START - 1][1][2, 1] = math.nan
        self.model.to(device)

    def check(self, state, prefix=""):
        event = named(state.log)
        assert (event.module, event.phase, event.since) == (
            self.phase and f"{prefix}3",
            self.phase or "forward",
            START,
        )
        assert self.phase or "`batch[1]` has NaN in sample 2" in event.message
        assert state.totals.graph_steps > state.totals.step / 2
        assert not [each for each in state.log if isinstance(each, ev.Message) and "layers" in each.text]
        assert state.layers.kinds.count("Tanh") == 2 and state.layer_samples
        assert nn.Module.__call__.__module__ == nn.Module.__module__


@pytest.mark.parametrize(("precision", "phase"), FAULTS)
def test_in_a_graphed_step(device, precision, phase):
    case = Case(device, precision, phase)
    model, dtype = case.model, case.dtype
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device, 1024, enabled=precision == "fp16")

    @graphed
    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            loss = nn.functional.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    with watch("own") as run:
        for x, y in case.data:
            run.log(loss=step(x.to(device), y.to(device)))
    case.check(state_of("own"))
    assert invoke("logs", "own").stdout.count(" overflow: ") == 1


@pytest.mark.parametrize(("precision", "phase"), FAULTS)
def test_in_a_script(device, tmp_path, precision, phase):
    (path := tmp_path / "train.py").write_text(SCRIPT)
    plain = Case(device, precision, phase)
    plainly(path, device=device, **vars(plain))
    expected = plain.model.state_dict()
    del plain
    case = Case(device, precision, phase)
    heard = under_cgtop(path, device=device, **vars(case))
    assert heard.error is None
    event = named(heard.events)
    assert (event.module, event.phase, event.since) == (phase and "3", phase or "forward", START)
    assert heard.state.totals.graph_steps > len(case.data) / 2
    assert any(not math.isnan(each.figures["gradient"][0]) for each in heard.state.layer_samples)
    assert_same(case.model.state_dict(), expected, device, loose=True)


@pytest.mark.parametrize(("phase", "late"), [("backward", 21), ("gradient", 22)])
def test_weights_that_a_named_overflow_goes_on_to_wreck_are_no_news(tmp_path, monkeypatch, phase, late):
    """The look comes on the one step at which the huge gradient fits, and the weights are still sound."""
    tend = LayerWatch.tend
    monkeypatch.setattr(
        LayerWatch, "tend", lambda layers, done: START <= done < START + late or tend(layers, done)
    )
    (path := tmp_path / "train.py").write_text(SCRIPT)
    case = Case("cpu", "fp16", phase)
    event = named(under_cgtop(path, device="cpu", **vars(case) | {"data": regression(START + 40)}).events)
    assert (event.module, event.phase) == ("3", phase)
    assert max(each.abs().max() for each in case.model.parameters()) > 65504


@pytest.mark.parametrize(("precision", "phase"), [*FAULTS[1:2], *FAULTS[3:]])
def test_in_lightning(device, precision, phase):
    lightning = pytest.importorskip("lightning.pytorch")
    from cgtop.core.lightning import GraphCallback

    class Module(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.stem, self.net = nn.Linear(8, 8), net

        def training_step(self, batch):
            return nn.functional.mse_loss(self.net(self.stem(batch[0]).relu()), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    case = Case(device, precision, phase)
    scaler = torch.amp.GradScaler(device, 1024) if precision == "fp16" else None
    plugin = lightning.plugins.MixedPrecision("16-mixed" if scaler else "bf16-mixed", device, scaler)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=1,
            plugins=plugin,
            callbacks=[GraphCallback("fit")],
            **quiet,
        )
        trainer.fit(Module(case.model), torch.utils.data.DataLoader(case.data, batch_size=None))
    case.check(state_of("fit"), "net.")


def test_a_loop_that_only_logs_has_its_model_found(device):
    case = Case(device, "bf16", "forward")
    optimizer = torch.optim.SGD(case.model.parameters(), lr=0.01)
    with watch("plain") as run:
        for x, y in case.data:
            loss = nn.functional.mse_loss(case.model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
    assert named(state_of("plain").log).module == "3"


@pytest.mark.slow
def test_the_demo_is_named_in_json_and_in_one_alert(tmp_path, capfd):
    heard = tmp_path / "alerts"
    overrides = (
        "steps=120",
        "device=cpu",
        "model.init_args.loud_from=40",
        "--on-alert",
        f"cat >> {heard}; echo >> {heard}",
    )
    invoke("demo", "overflow", "--json", *overrides)
    lines = [json.loads(each) for each in capfd.readouterr().out.splitlines()]
    (event,) = (each for each in lines if each["type"] == "overflow")
    assert (event["module"], event["phase"]) == ("blocks.1.norm", "forward")
    alerts = [json.loads(each) for each in heard.read_text().splitlines() if each]
    assert [each["message"] for each in alerts if each["kind"] == "overflow"] == [event["message"]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_ruined_weights_are_traced_through_activation_checkpointing(reentrant):
    model = plant(nested_net(), "3", "backward", math.nan, 1 + 2 * START)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch("recomputed") as run:
        for x, y in regression(2 * START + 8):
            loss = nn.functional.mse_loss(checkpoint(model, x.requires_grad_(), use_reentrant=reentrant), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
    event = named(state_of("recomputed").log)
    assert (event.module, event.cause) == ("3", "overflow")
