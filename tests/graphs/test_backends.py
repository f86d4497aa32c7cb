"""A captured step, replayed, against the same step run eagerly on a twin."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from cgtop.core.graphs.backend import backend_for


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh())
        self.second = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 8))

    def forward(self, x):
        return self.second(checkpoint(self.first, x, use_reentrant=False))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class ChangesShapesInPlace(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).sum(0) * 2
        doubled = hidden + hidden
        return doubled.sum() + hidden.t_().unsqueeze_(0)


MODELS = {
    "batch norm": lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Dropout(0.3)),
    "checkpointing": Checkpointed,
    "lstm": lambda: Recurrent(8, 8),
    "in-place views": lambda: ChangesShapesInPlace(8, 8),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16),
}


def descend(model, x):
    loss = model(x).square().mean()
    grads = torch.autograd.grad(loss, list(model.parameters()))
    with torch.no_grad():
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter -= 0.1 * grad
    return loss.detach()


@pytest.mark.parametrize("name", MODELS)
def test_replay_equals_eager(name, device):
    torch.manual_seed(0)
    model = MODELS[name]()
    twin, model = copy.deepcopy(model).to(device), model.to(device)
    batches = torch.randn(5, 3, 4, 8, device=device)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        torch.manual_seed(1)
        expected = [descend(twin, x.clone()) for x in batches]

        torch.manual_seed(1)
        backend, static = backend_for(batches.device), batches[0].clone()
        with backend.on_own_stream():
            losses = [descend(model, static)]
        graph, loss = backend.capture(lambda: descend(model, static))
    for x in batches[1:]:
        static.copy_(x)
        graph.replay()
        losses.append(loss.clone())
    torch.testing.assert_close(losses, expected, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert graph.nodes > 3


def test_the_tape_resets_constants_that_the_step_changes():
    x = torch.ones(2)
    graph, total = backend_for(x.device).capture(lambda: torch.tensor([1.0, 2.0]).add_(x))
    graph.replay()
    graph.replay()
    assert total.tolist() == [2, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [lambda loss: loss.item(), lambda loss: torch.cuda.synchronize()])
@pytest.mark.parametrize("beside_a_graph", [False, True])
def test_twenty_failed_captures_break_nothing_and_leak_nothing(fault, beside_a_graph):
    model = nn.Sequential(nn.Linear(1024, 4096), nn.Dropout(0.1), nn.Linear(4096, 4)).cuda()
    x = torch.randn(2048, 1024, device="cuda")
    backend = backend_for(x.device)

    def forward():
        return model(x).square().mean().detach()

    with backend.on_own_stream():
        forward()
    kept = backend.capture(forward) if beside_a_graph else None
    reserved = []
    for _ in range(20):
        with pytest.raises(RuntimeError):
            backend.capture(lambda: fault(forward()))
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[10:]) <= max(reserved[:10])

    torch.manual_seed(0)
    expected = forward()
    graph, loss = kept or backend.capture(forward)
    torch.manual_seed(0)
    graph.replay()
    assert loss == expected
    assert torch.zeros(999).pin_memory().is_pinned()
