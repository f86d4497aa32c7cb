"""Models, optimizers and data with habits that an engine could get wrong, against a plain loop."""

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, DistributedSampler
from training_tools import assert_same_rows, plain_loop, regression, small_net, train

from cgtop.core.config.schema import Checkpoint, Graph, LossScale
from cgtop.core.data.randomness import seed_all
from cgtop.core.data.source import Loading
from cgtop.core.data.sources import source_of


def agree(device, make_model, make_optimizer=None, batches=None, steps=24, **options):
    def built():
        torch.manual_seed(0)
        model = make_model().to(device)
        return model.train(), (make_optimizer or sgd)(model.parameters())

    batches = batches or regression()
    expected = plain_loop(*built(), batches, steps, device)
    torch.manual_seed(0)
    model = make_model()
    optimizer = (make_optimizer or sgd)(model.parameters())
    record = train(model, optimizer, batches, loss=nn.MSELoss(), steps=steps, device=device, **options)
    assert_same_rows(record.rows, expected)
    return record


def sgd(parameters):
    return optim.SGD(parameters, lr=0.05, momentum=0.9)


class CountsInItsGroups(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.2, "k": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for parameter in group["params"]:
                parameter -= group["lr"] / group["k"] * parameter.grad


def test_a_checkpoint_leaves_the_state_in_an_optimizers_groups_alone(device, tmp_path):
    agree(device, small_net, CountsInItsGroups, folder=tmp_path, checkpoint=Checkpoint(every=5))


class MergesForEval(nn.Linear):
    merged = False

    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * (0.5 if self.merged else 1)


def test_validation_goes_back_through_the_models_own_train(device):
    agree(device, lambda: MergesForEval(8, 2), validation_data=regression(2), validate_every=7)


class FrozenNorm(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(8), nn.Linear(8, 2))

    def train(self, mode=True):
        super().train(mode)[0].eval()
        return self


def test_an_override_of_train_runs_before_the_first_step(device):
    assert agree(device, FrozenNorm).replayed


class Rescales(nn.Linear):
    longest, factor = 16, 1.0

    def forward(self, x):
        if len(x) > self.longest:
            self.longest, self.factor = len(x), 0.5
        return super().forward(x) * self.factor


def test_what_an_eager_step_changes_reaches_the_older_graphs(device):
    batches = regression(9, last=20)
    assert agree(device, lambda: Rescales(8, 2), batches=batches).replayed > 8


class LateHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Linear(8, 2), nn.Linear(8, 2)

    def forward(self, x):
        return self.usual(x) + (self.rare(x) if len(x) < 16 else 0)


def test_a_parameter_may_get_its_first_gradient_late(device):
    assert agree(device, LateHead, batches=regression(6, last=5)).replayed > 15


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, x, y):
        return self.offset + y.mean()


def test_a_gradient_never_aliases_the_loss_scale(device):
    model = Offset()
    options = {"loss_scale": LossScale(init=8), "steps": 8, "device": device}
    record = train(model, optim.SGD(model.parameters(), lr=0.5), regression(), **options)
    assert record.rows[:, 1].tolist() == [8] * 8 and model.offset.item() == -4


class Slope(nn.Linear):
    def forward(self, x):
        (slope,) = torch.autograd.grad(super().forward(x).tanh().sum(), x, create_graph=True)
        return slope[:, :2]


def test_a_batch_tensor_may_need_a_gradient(device):
    batches = [(x.requires_grad_(), y.detach()) for x, y in regression()]
    assert agree(device, lambda: Slope(8, 2), batches=batches).replayed


def test_a_curriculum_takes_effect_at_the_start_of_its_epoch(device):
    def losses(**options):
        torch.manual_seed(0)
        model = Rescales(8, 2)
        model.factor = 1.0

        def epoch():
            model.factor *= 0.8
            yield from regression(14)

        options |= {"loss": nn.MSELoss(), "steps": 40, "device": device}
        return train(model, sgd(model.parameters()), epoch, **options)

    record = losses(graph=Graph(unroll=4))
    np.testing.assert_array_equal(record.rows, losses(mode="eager").rows)
    assert record.replayed > 25


def test_a_mask_that_was_all_ones_at_the_capture_still_counts(device):
    transformers = pytest.importorskip("transformers")
    ids = torch.randint(20, (4, 8), generator=torch.Generator().manual_seed(0))
    masks = [torch.ones_like(ids)] * 6 + [(torch.arange(8) < 3).long().repeat(4, 1)] * 3
    batches = [{"input_ids": ids, "attention_mask": mask, "labels": ids} for mask in masks]

    def run(mode):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
        settings = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.5}
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=20, **sizes, **settings))
        return train(model, sgd(model.parameters()), batches, steps=9, mode=mode, device=device)

    record = run("graph")
    assert record.replayed >= 4 and record.sealed, record.state.findings
    assert_same_rows(record.rows, run("eager").rows, 1e-3)


def test_a_generator_may_refill_one_buffer(device):
    def refilled():
        x, y = torch.empty(16, 8), torch.empty(16, 2)
        return ((x.copy_(a), y.copy_(b)) for a, b in regression())

    def losses(data):
        model = small_net()
        options = {"loss": nn.MSELoss(), "accumulate": 3, "steps": 8, "device": device}
        return train(model, sgd(model.parameters()), data, **options).rows

    np.testing.assert_array_equal(losses(refilled), losses(regression()))


@pytest.mark.parametrize("loader", [{"generator": True}, {"num_workers": 1, "persistent_workers": True}])
def test_a_loaders_own_randomness_resumes(loader, tmp_path):
    def rows(steps, **options):
        own = {"generator": torch.Generator().manual_seed(3)} if "generator" in loader else loader
        model = small_net()
        optimizer = optim.SGD([{"params": model.parameters(), "lr": 0.1, "initial_lr": np.float64(0.1)}])
        data = DataLoader(regression(5), None, shuffle=True, **own)
        record = train(model, optimizer, data, loss=nn.MSELoss(), steps=steps, device="cpu", **options)
        data._iterator = None  # ends its workers now; the garbage collector would wait 5 s for them
        return record.rows

    parts = rows(7, folder=tmp_path), rows(16, folder=tmp_path, resume=True)
    np.testing.assert_array_equal(np.concatenate(parts), rows(16))


def test_resuming_with_other_settings_says_so(tmp_path):
    def run(lr, batches, **options):
        model = small_net()
        options |= {"loss": nn.MSELoss(), "folder": tmp_path, "device": "cpu"}
        return train(model, optim.SGD(model.parameters(), lr=lr), regression(batches), **options)

    run(0.125, 12, steps=2)
    assert not run(0.125, 12, steps=4, resume=True).messages
    record = run(0.5, 10, steps=6, resume=True)
    assert "the checkpoint's are used" in record.messages and "starts over" in record.messages
    assert record.rows[0, 2] == 0.125


@pytest.mark.parametrize("own_sampler", [False, True])
def test_ranks_with_different_seeds_still_split_a_shuffled_loader(own_sampler):
    def epoch(rank, number):
        seed_all(rank)
        sampler = DistributedSampler(range(32), 2, rank) if own_sampler else None
        source = source_of(DataLoader(range(32), 4, not own_sampler, sampler), Loading(rank=rank, ranks=2))
        source.open(number)
        return torch.cat(list(source)).tolist()

    assert sorted(epoch(0, 1) + epoch(1, 1)) == list(range(32))
    assert epoch(0, 0) != epoch(0, 1)
