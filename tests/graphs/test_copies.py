"""The one launch that takes tensors or numbers into a graph's memory, or out of it."""

import threading

import pytest
import torch

from cgtop.core.graphs import copier
from cgtop.core.graphs.buffers import StaticBuffers
from cgtop.core.graphs.copier import Copier, ScalarCopies
from cgtop.core.graphs.numbers import Numbers


def assorted(device):
    """Of odd sizes, at odd addresses, with gaps and with overlaps."""
    numbers = torch.randn(5_000_011, device=device)
    return [
        numbers,
        numbers[1:38],
        numbers[7],
        numbers[:1001].half()[1:],
        numbers[:77].gt(0)[3:],
        numbers[:60].double().view(3, 4, 5).permute(2, 0, 1),
        numbers[:600].mul(99).long().view(20, 30)[2:9, 5:11],
        numbers[:4].expand(3, 4),
    ]


@pytest.fixture
def by_torch(monkeypatch):
    calls, copy_all = [], copier.copy_all
    monkeypatch.setattr(copier, "copy_all", lambda *both: (calls.append(None), copy_all(*both)))
    return calls


def test_buffers_take_any_layout_and_dtype(device, by_torch):
    buffers = StaticBuffers(assorted(device))
    for _ in range(2):
        buffers.fill(tensors := assorted(device))
        assert all(torch.equal(own.tensor, each) for own, each in zip(buffers.each, tensors, strict=True))
    assert len(by_torch) == (2 if device == "cpu" else 0)


def test_a_copy_outward_leaves_the_neighbours_alone(device):
    own = [torch.arange(size, device=device, dtype=torch.uint8) for size in (37, 5, 64)]
    memory = torch.full((3, 96), 255, device=device, dtype=torch.uint8)
    expected, starts = memory.clone(), (16, 3, 4)
    for row, start, each in zip(expected, starts, own, strict=True):
        row[start : start + len(each)] = each
    targets = [row[start : start + len(each)] for row, start, each in zip(memory, starts, own, strict=True)]
    Copier(own, memory.device, inward=False)(targets)
    assert torch.equal(memory, expected)


ODD = {
    "negated": lambda x: [x.to(torch.cfloat).mul(1j).conj().imag],
    "conjugated": lambda x: [x.to(torch.cfloat).mul(1j).conj()],
    "mostly gaps": lambda x: [x.repeat(20_000)[::50_000]],
    "empty": lambda x: [x[:0].clone(), x],
    "many": lambda x: list(x.repeat(9).unbind()),
}


@pytest.mark.parametrize("kind", ODD)
def test_what_is_more_than_its_bytes_is_copied_by_torch(device, kind, by_torch):
    tensors = ODD[kind](torch.arange(1.0, 6, device=device))
    (buffers := StaticBuffers(tensors)).fill(tensors)
    assert [own.tensor.tolist() for own in buffers.each] == [each.tolist() for each in tensors]
    assert len(by_torch) == 1


@pytest.mark.gpu
def test_copies_follow_the_current_stream_and_work_on_a_new_thread():
    source, pinned = torch.zeros(3, device="cuda"), torch.zeros(3).pin_memory()
    copy = Copier([pinned], source.device, inward=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        copy([source.add_(1)])
    torch.cuda.synchronize()
    assert pinned.tolist() == [1, 1, 1]
    (thread := threading.Thread(target=copy, args=([source + 1],))).start()
    thread.join()
    torch.cuda.synchronize()
    assert pinned.tolist() == [2, 2, 2]


@pytest.mark.gpu
def test_each_copy_of_a_scalar_keeps_its_value():
    counter = torch.zeros((), device="cuda")
    copy = ScalarCopies(counter.device)
    copies = [copy(counter.add_(1)) for _ in range(100)]
    assert torch.stack(copies).tolist() == list(range(1, 101))


@pytest.mark.parametrize("count", [1, 50])
def test_numbers_round_as_fill_does(device, count):
    values = [0.1, -0.0, 1e-42, float("inf")] * count
    dtypes = [torch.float32, torch.float64, torch.float32] * count * 2
    tensors = [torch.ones((), dtype=dtype, device=device) for dtype in dtypes[: len(values)]]
    Numbers(tensors).set(values)
    expected = [torch.empty_like(each).fill_(value) for each, value in zip(tensors, values, strict=True)]
    assert [each.item().hex() for each in tensors] == [each.item().hex() for each in expected]
