"""The engine names the layer in which a planted fault is."""

import linecache
import math

import numpy as np
import pytest
import torch
from planting import START, named, nested_net, plant, small_gpt, token_batches, trained
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from training_tools import assert_identical, regression, train

from cgtop.core.config.schema import Graph, LossScale
from cgtop.core.layers.watching import LayerWatch
from cgtop.core.protocol import events as ev
from cgtop.core.workloads import GPT, token_cross_entropy

PHASES = ["forward", "backward", "gradient"]


@pytest.fixture
def steps(device):
    """A GPU is many steps on before the host hears of one."""
    return START + (24 if device == "cpu" else 120)


@pytest.mark.parametrize("phase", PHASES)
def test_an_overflow_in_a_block_of_the_gpt(device, steps, phase):
    record = trained(plant(small_gpt(), "blocks.1.mlp.2", phase), token_batches(), device, steps=steps)
    event = named(record.events)
    assert (event.module, event.phase, event.cause, event.since) == (
        "blocks.1.mlp.2",
        phase,
        "overflow",
        START,
    )
    assert event.dtype == "float16" and 0 < event.largest_in < 1e4
    assert event.file.endswith(("planting.py", "models.py")) and event.fix
    assert record.modes[START - 1] == record.modes[-1] == ev.StepMode.GRAPH
    assert record.modes.count(ev.StepMode.EAGER) <= 2
    (finding,) = (each for each in record.state.findings if each.code == "overflow")
    assert (finding.module, finding.line) == (event.module, event.line)
    assert linecache.getline(event.file, event.line) in finding.source


@pytest.mark.parametrize("phase", PHASES)
def test_an_overflow_in_a_block_of_a_transformers_model(device, steps, phase):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes))
    path = "model.layers.1.mlp.down_proj"
    data = [{"input_ids": tokens, "labels": tokens} for tokens, _ in token_batches()]
    event = named(trained(plant(model, path, phase, 1e12), data, device, steps=steps, loss=None).events)
    assert (event.module, event.phase) == (path, phase)


@pytest.mark.gpu
@pytest.mark.parametrize("phase", PHASES)
def test_a_late_overflow_in_the_demos_gpt_at_its_full_pace(phase):
    data = [(each[:, :-1].clone(), each[:, 1:].clone()) for each in torch.randint(256, (8, 16, 129))]
    model = plant(GPT(), "blocks.1.mlp.2", phase, 1e12, 1100)
    event = named(trained(model, data, "cuda", steps=1200, graph=Graph()).events, 1100)
    assert (event.module, event.phase) == ("blocks.1.mlp.2", phase)


@pytest.mark.parametrize("phase", ["backward", "gradient"])
def test_a_gradient_that_fits_again_at_the_lower_scale_is_still_named(device, steps, phase):
    record = trained(plant(nested_net(), "1.3", phase, 3e4), regression(), device, steps=steps)
    event = named(record.events)
    assert (event.module, event.phase) == ("1.3", phase)
    assert not record.rows[-3:, 3].any()


@pytest.mark.parametrize("phase", PHASES)
def test_a_nan_with_no_loss_scale_is_traced_though_it_has_ruined_every_weight(device, steps, phase):
    model = plant(nested_net(), "1.3", phase, math.nan)
    event = named(trained(model, regression(), device, "bf16", steps).events)
    assert (event.module, event.phase, event.cause) == ("1.3", phase, "overflow")
    assert all(each.isnan().any() for each in model.parameters())


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_nan_in_one_batch_is_told_with_its_position(device, steps, precision):
    data = regression(steps)
    data[START - 1][0][5, 3] = math.nan
    record = trained(nested_net(), data, device, precision, steps)
    event = named(record.events)
    assert (event.cause, event.step, event.module) == ("batch", START, "")
    assert f"step {START} of epoch 1" in event.message
    assert "`batch[0]` has NaN in sample 5, at index [5, 3]" in event.message
    assert ev.StepMode.EAGER not in record.modes[START:]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_bad_sample_of_a_shuffled_dataset_is_told_with_its_row(device, accumulate):
    x = torch.randn(200, 8)
    x[137, 3] = math.inf
    options = {"batch_size": 5, "shuffle": True, "accumulate": accumulate}
    record = trained(
        nested_net(), TensorDataset(x, torch.zeros(200, 2)), device, steps=40 // accumulate, **options
    )
    (event,) = record.of(ev.Overflow)
    assert "row 137 of the dataset" in event.message and record.rows[event.step - 1, 3]


@pytest.mark.parametrize(("phase", "gain"), [("gradient", 1e13), ("backward", 1e9)])
def test_a_look_that_comes_after_the_scale_has_sunk_goes_back_to_sound_weights(
    device, monkeypatch, phase, gain
):
    def run():
        model = plant(small_gpt(), "blocks.1.mlp.2", phase, gain)
        loss = lambda *pair: token_cross_entropy(*pair) / 64  # noqa: E731 (as small gradients as a large batch's)
        return trained(
            model, token_batches(), device, steps=START + 44, loss=loss, graph=Graph(unroll=1)
        ), model.state_dict()

    tend = LayerWatch.tend
    monkeypatch.setattr(LayerWatch, "tend", lambda self, done: done < START + 36 or tend(self, done))
    on, state = run()
    event = on.of(ev.Overflow)[0]
    assert (event.module, event.phase) == ("blocks.1.mlp.2", phase)
    assert phase == "backward" or "weights of step 0" in event.message
    monkeypatch.setenv("CGTOP_LAYERS", "0")
    off, expected = run()
    np.testing.assert_array_equal(on.rows, off.rows)
    assert_identical(state, expected)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_bad_weights_are_not_called_an_overflow(device, precision):
    model = nested_net()
    model[1][3].weight.data[2, 2] = math.nan
    event = named(trained(model, regression(), device, precision, 12).events, 1)
    assert (event.module, event.cause) == ("1.3", "weights") and "`weight` has NaN" in event.message


class Masked(nn.Module):
    """Healthy, though a part gives NaN and its batch has some."""

    def __init__(self):
        super().__init__()
        self.log, self.net = Cleaned(), nested_net()

    def forward(self, x, unused):
        return checkpoint(self.net, x + self.log(x), use_reentrant=False)


class Log(nn.Module):
    def forward(self, x):
        return x.log()


class Cleaned(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = Log()

    def forward(self, x):
        return self.log(x).nan_to_num()


@pytest.mark.parametrize("phase", PHASES)
def test_nans_that_a_model_has_by_design_get_no_blame(device, steps, phase):
    model = Masked()
    plant(model, "net.3", phase, start=2 * START - 1)  # a checkpoint calls it twice
    data = [(x, torch.full((3,), math.nan), y) for x, y in regression()]
    event = named(trained(model, data, device, steps=steps).events)
    assert (event.module, event.phase) == ("net.3", phase)


def test_an_overflow_in_a_modules_own_code_has_its_line_and_op(device):
    class Squaring(nn.Module):
        def forward(self, x):
            large = x * 3000
            return (large * large).tanh() + large * large

    model = nested_net()
    model[1][1] = Squaring()
    event = named(trained(model, regression(), device, steps=8).events, 1)
    assert event.module == "1.1" and "`mul`" in event.message
    assert "large * large" in linecache.getline(event.file, event.line)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_hook_that_spoils_one_weights_gradient(device, steps, precision):
    model = nested_net()
    model[1][0].bias.register_hook(lambda gradient: gradient * math.inf)
    event = named(trained(model, regression(), device, precision, steps).events, 1)
    assert (event.module, event.phase) == ("1.0", "gradient") and "`bias`" in event.message


def test_an_overflow_that_does_not_come_again_is_traced_to_the_op_nearest_the_limit(device):
    class Squaring(nn.Module):
        def forward(self, x):
            squares = x * x
            return x * (squares / (squares + 1))

    model = nn.Sequential(nn.Linear(1, 1, bias=False), Squaring(), nn.Linear(1, 1))
    model[0].weight.data.fill_(1)
    data = [
        (torch.full((2, 1), 300.0 if step == START else 200.0), torch.zeros(2, 1)) for step in range(1, 60)
    ]
    event = named(trained(model, data, device, steps=59, loss=lambda out, y: out.mean() / 1e6).events)
    assert (event.module, event.since, event.largest_out) == ("1", START, pytest.approx(40_000, 0.01))
    assert "most likely" in event.message and "x * x" in linecache.getline(event.file, event.line)


def test_a_loss_that_fails_by_itself_blames_no_module(device):
    record = trained(nested_net(), regression(), device, steps=8, loss=lambda out, y: (out - y).log().mean())
    event = named(record.events, 1)
    assert event.module == "" and "log" in linecache.getline(event.file, event.line)


def test_a_run_that_diverges_is_told_to_lower_its_learning_rate(device):
    model = nested_net()
    optimizer = torch.optim.SGD(model.parameters(), lr=50)
    record = train(
        model, optimizer, regression(), loss=nn.MSELoss(), steps=60, device=device, graph=Graph(unroll=1)
    )
    assert "learning rate" in named(record.events, 1).fix


def test_a_bad_batch_in_each_epoch_is_told_ever_more_rarely_and_pauses_no_graph(device):
    data = regression()
    data[5][0][0, 0] = math.nan
    record = trained(nested_net(), data, device, steps=130)
    assert {(each.cause, each.step % 12) for each in record.of(ev.Overflow)} == {("batch", 6)}
    assert len(record.of(ev.Overflow)) <= 2 and ev.StepMode.EAGER not in record.modes[6:]


def test_the_skips_of_a_growing_scale_raise_nothing(device):
    scale = LossScale(init=2.0**20, growth_interval=5)
    record = trained(nn.Linear(8, 2), regression(), device, steps=150, loss_scale=scale)
    assert record.rows[:, 3].sum() > 15
    assert not record.of(ev.Overflow) and ev.StepMode.EAGER not in record.modes[20:]


@pytest.mark.parametrize(
    ("precision", "phase", "gain"), [("fp16", "backward", 3e4), ("bf16", "forward", math.nan)]
)
def test_results_are_the_same_with_it_on_and_off(device, steps, monkeypatch, precision, phase, gain):
    def run():
        model = plant(nested_net(), "1.3", phase, gain)
        record = trained(model, regression(), device, precision, steps, script={6: ["layers", "profile"]})
        return record, (model.state_dict(), torch.rand(1, device=device))

    on, state = run()
    monkeypatch.setenv("CGTOP_LAYERS", "0")
    off, expected = run()
    assert on.of(ev.Overflow) and on.of(ev.LayerSample) and on.replayed > steps / 2
    assert not off.of(ev.Overflow | ev.LayerSample | ev.MemorySplit)
    np.testing.assert_array_equal(on.rows, off.rows)
    assert_identical(state, expected)
    assert nn.Module.__call__.__module__ == nn.Module.__module__
