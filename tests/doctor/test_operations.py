"""One expression at a time. On a GPU, a real capture checks each expectation."""

import linecache

import numpy as np
import pytest
import torch
from case_base import batches
from doctoring import Patient, errors
from torch import nn

from cgtop.core.graphs.backend import backend_for

# `h` is float32[16, 8] and needs a gradient, `mask` is h > 0, and `labels` are 16 classes below 8.
BLOCKERS = {
    "host-read": [
        "h.sum().item()",
        "int(labels[0])",
        "h[0].tolist()",
        "f'{h.sum():.2f}'",
        "str(h)",
        "max(h.sum(), h.mean())",
        "torch.equal(h, h + 1)",
        "torch.allclose(h, h + 1)",
        "3 in labels",
        "h[labels[0]]",
        "h[: labels[0] + 1]",
        "torch.arange(labels.max(), device=device)",
        "torch.full((3,), h.detach().sum(), device=device)",
        "torch.tensor([h[0, 0].detach(), h[0, 1].detach()])",
        "h.masked_fill(mask, h.detach().min())",
        "h.index_fill(1, labels, h.detach().min())",
        "F.gaussian_nll_loss(h, h + 1, h.exp())",
        "torch.distributions.Categorical(logits=h).entropy()",
        "torch.cov(h)",
    ],
    "dynamic-shape": [
        "h[mask]",
        "h[mask[:, 0], 1:]",
        "h.masked_select(mask)",
        "mask.nonzero()",
        "torch.where(mask)",
        "torch.argwhere(mask)",
        "labels.unique()",
        "labels.unique_consecutive()",
        "torch.unique(mask.long(), dim=0)",
        "labels.bincount(minlength=8)",
        "F.one_hot(labels)",
        "h.repeat_interleave(labels, 0)",
        "torch.isin(labels, torch.arange(100, device=device))",
        "h.clone().masked_scatter(mask, h.exp())",
        "put(h, mask, h.sum())",
        "put(h, (mask[:, 0], 2), h.sum())",
    ],
    "host-to-device": [
        "torch.tensor(1.0, device=device)",
        "torch.as_tensor([1, 2], device=device)",
        "h.new_tensor([1.0])",
        "torch.tensor(np.ones(3), device=device)",
        "torch.ones(3).to(device)",
        "torch.ones(()).to(h)",
        "torch.Tensor([1.0]).to(device)",
        "torch.empty(3, device=device).copy_(torch.ones(3))",
        "h[[0, 2]]",
        "h[range(16), labels]",
        "h[torch.arange(16), labels]",
        "h[np.array([1, 2])]",
        "put(h, labels, 1.0)",
        "put(h, (0, 0), 1.0)",
        "torch.distributions.Normal(h, 1.0, validate_args=False).rsample()",
    ],
    "device-to-host": [
        "h.cpu().sum().item()",
        "h.detach().cpu().numpy()",
        "h.detach().to('cpu')",
        "torch.empty(16, 8).copy_(h.detach())",
        "h.detach().type(torch.FloatTensor)",
    ],
    "hidden-sync": [
        "h.prod()",
        "h.cumprod(1)",
        "torch.linalg.inv(square)",
        "torch.linalg.cholesky(square)",
        "torch.linalg.solve(square, h.T)",
        "torch.linalg.svdvals(h)",
        "torch.linalg.matrix_norm(h, 2)",
        "torch.linalg.eigvalsh(square)",
        "torch.linalg.pinv(h)",
        "torch.linalg.matrix_exp(square / 100)",
        "torch.normal(h.detach(), h.detach().exp())",
        "h.detach().histc(4)",
        "F.ctc_loss(h[:, None].log_softmax(2), labels[None, :2] % 7 + 1, [16], [2])",
    ],
    "explicit-sync": ["torch.get_device_module(device).synchronize()"],
}

SOUND = [
    "h * torch.tensor(2.0)",
    "torch.cat([torch.tensor([], device=device), h])",
    "h * torch.ones(3).sum().item()",
    "h + torch.full((), 2.0, device=device) + h.new_ones(8) + torch.eye(8, device=device)[0]",
    "2**h + 1 / h.exp() + (1 - h)",
    "h.to(device).to(torch.float64).type_as(h).to(h)",
    "torch.as_tensor(h, device=device)",
    "h[torch.arange(16, device=device), labels]",
    "h[labels][1:, None, ::2]",
    "put(h, mask, 0.0)",
    "put(h, (slice(None), 0), 1.0)",
    "put(h, labels, h)",
    "h.masked_fill(mask, -1e9).softmax(1)",
    "torch.where(mask, h, 0.0) + torch.where(mask, 1.0, 0.0)",
    "F.one_hot(labels, 8) * h",
    "h.repeat_interleave(2, 0)",
    "h.repeat_interleave(torch.ones_like(labels), 0, output_size=16)",
    "torch.vmap(torch.sin)(h) + torch.func.grad(lambda v: v.square().sum())(h)",
    "nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_padded_sequence(h.view(4, 4, 8), [4, 3, 2, 2]))[0]",
    "h.topk(2).values.sum() + h.sort().values + h.max() + h.amax(1, keepdim=True)",
    "h.median() + h.median(1).values + h.kthvalue(2).values",
    "h.quantile(0.5)",
    "h.cumsum(1) + h.logcumsumexp(1) + h.cummax(1).values",
    "h.gather(1, labels[:, None]) + h.scatter(1, labels[:, None], 1.0)",
    "torch.zeros(8, 8, device=device).index_add(0, labels, h)",
    "h.index_select(0, labels).index_fill(1, labels, 0.0)",
    "F.embedding(labels, h)",
    "F.cross_entropy(h, labels, ignore_index=0, label_smoothing=0.1)",
    "F.binary_cross_entropy(h.sigmoid(), mask.float())",
    "torch.multinomial(h.detach().softmax(1), 1)",
    "torch.multinomial(h.detach().softmax(1), 2, replacement=True)",
    "h[torch.randperm(16, device=device)]",
    "torch.bernoulli(h.detach().sigmoid()) * F.gumbel_softmax(h, hard=True)",
    "torch.normal(h.detach(), 1.0)",
    "torch.randint(8, (3,), device=device)",
    "torch.bucketize(h.detach(), torch.linspace(-1, 1, 5, device=device))",
    "torch.isin(labels, labels[:2])",
    "h.detach().histc(4, -1, 1)",
    "torch.cdist(h, h + 1) + F.normalize(h) @ h.T",
    "torch.linalg.cholesky_ex(square.detach()).L",
    "torch.linalg.solve_triangular(square, h.T, upper=True)",
    "torch.fft.rfft(h).abs()",
    "F.interpolate(h[None, None], scale_factor=2, mode='bilinear')",
    "F.pad(h[None], (1, 1), 'reflect').roll(1, 1).flip(2).triu()",
    "F.scaled_dot_product_attention(h[None, None], h[None, None], h[None, None], dropout_p=0.1)",
    "torch.nonzero_static(mask, size=4)",
    "h.std() + h.nan_to_num().clamp(h.min(), h.max()).nanmean()",
    "torch.count_nonzero(mask) + len(h) + h.numel()",
]


def put(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


class Model(nn.Module):
    def __init__(self, expression):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        source = f"lambda h, mask, labels, square, device: {expression}\n"
        self.file = f"<ipython-input-{abs(hash(expression))}>"
        linecache.cache[self.file] = len(source), None, [source], self.file
        names = {"torch": torch, "nn": nn, "F": nn.functional, "np": np, "put": put}
        self.expression = eval(compile(source, self.file, "eval"), names)

    def forward(self, x, y):
        h = self.linear(x)
        square = h.T @ h + torch.eye(8, device=h.device)
        result = self.expression(h, h > 0, h.argmax(1), square, h.device)
        counts = isinstance(result, torch.Tensor) and result.requires_grad
        return h.square().mean() + (1e-6 * result.sum() if counts else 0)


EXPECTED = [(one, code) for code, group in BLOCKERS.items() for one in group] + [(one, None) for one in SOUND]
# From torch 2.14 it is built on nonzero_static, in place of masked_select.
EXPECTED.append(("torch.combinations(h[0])", "dynamic-shape" if torch.__version__ < "2.14" else None))


@pytest.mark.parametrize(("expression", "code"), EXPECTED)
def test_the_doctor_judges_an_expression(expression, code, device):
    patient = Patient(Model(expression), batches(), device).train(1, watched=True)
    found = errors(patient.examine())
    assert [one.code for one in found][:1] == ([code] if code else []), found
    for one in found:
        assert patient.model.file in [frame.file for frame in one.stack]


# A failed capture can leave cuSOLVER broken for the rest of the process.
CAPTURED = [(expression, code) for expression, code in EXPECTED if not (code and "linalg" in expression)]


@pytest.mark.gpu
@pytest.mark.parametrize(("expression", "code"), CAPTURED)
def test_a_real_capture_agrees(expression, code):
    backend = backend_for(torch.device("cuda", 0))
    with backend.on_own_stream():
        patient = Patient(Model(expression), batches(), "cuda").train(2)
    try:
        backend.capture(patient.step, ())
    except RuntimeError as error:
        assert code is not None, error
    else:
        assert code is None
    finally:
        backend.release()
