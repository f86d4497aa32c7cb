"""Kernels that torch does not dispatch: they run once a step, on tensors that have their values."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from doctoring import load
from own_loops import batches, network, state_of
from paths import HELPERS

from cgtop.core import graphed, watch

STEPS = 12


@pytest.fixture(scope="module")
def add_scaled():
    return load(HELPERS / "triton_kernels.py").add_scaled


def unseen_add_scaled(out, x, y, scale):
    """As a C++ extension does it: through the addresses."""
    result = x + scale * y
    if out.is_cuda:
        from cuda.bindings import driver

        stream = torch.cuda.current_stream().cuda_stream
        driver.cuMemcpyDtoDAsync(out.data_ptr(), result.data_ptr(), out.nbytes, stream)
    else:
        ctypes.memmove(out.data_ptr(), result.data_ptr(), out.nbytes)


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, kernel, decays=False):
        super().__init__(parameters, {"lr": 0.05})
        self.kernel, self.decays, self.count = kernel, decays, 1

    @torch.no_grad()
    def step(self):
        if self.decays:
            self.count += 1
        for parameter in self.param_groups[0]["params"]:
            if not (state := self.state[parameter]):
                state["velocity"] = torch.zeros_like(parameter)
            self.kernel(state["velocity"], parameter.grad, state["velocity"], 0.9)
            self.kernel(parameter, parameter, state["velocity"], -0.05 / self.count)


def compare(device, optimizer_for, after=lambda output: output, **options):
    def train(wrap):
        model = network(device)
        optimizer = optimizer_for(model.parameters())

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            loss = F.mse_loss(after(model(x)), y)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [step(x, y) for x, y in batches(device, STEPS)], model.state_dict()

    expected = train(lambda fn: fn)
    with watch("run"):
        torch.testing.assert_close(train(graphed(**options)), expected, rtol=0, atol=0)
    return state_of("run")


def test_an_extension_may_write_the_weights(device):
    state = compare(device, lambda parameters: Momentum(parameters, unseen_add_scaled, decays=True))
    assert (__file__, "splits") in {(each.file, each.effect) for each in state.findings}


@pytest.mark.gpu
def test_a_forced_extension_is_replayed():
    state = compare("cuda", lambda parameters: Momentum(parameters, unseen_add_scaled), force=True)
    assert state.totals.graph_steps >= STEPS - 4


@pytest.mark.gpu
def test_triton_kernels_run_once_in_each_step(add_scaled):
    totals = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            add_scaled(totals[-1], totals[-1], x, 1.0)  # in no module or optimizer
            return add_scaled(torch.empty_like(x), x, x, 1.0)

        @staticmethod
        def backward(context, grad):
            return add_scaled(torch.empty_like(grad), grad, grad, 1.0)

    def optimizer_for(parameters):
        totals.append(torch.zeros(4, 2, device="cuda"))
        return Momentum(parameters, add_scaled)

    compare("cuda", optimizer_for, Double.apply)
    assert torch.equal(*totals)


@pytest.mark.gpu
def test_a_changing_number_reaches_a_triton_kernel(add_scaled):
    state = compare("cuda", lambda parameters: Momentum(parameters, add_scaled, decays=True))
    assert "python" in {each.effect for each in state.findings}
