import threading

import pytest
import torch

from cgtop.core.data import gathering


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_two_threads_gather_what_indexing_gives(steps, monkeypatch):
    monkeypatch.setattr(gathering, "_SPARE_CORES", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    source, rows = torch.randn(500, 1024, requires_grad=True), torch.randint(500, (steps, 256))
    target, gather = torch.zeros(steps, 257, 1024)[:, 1:], gathering.Gatherer()
    gather(source, rows, target)
    helped = any(each.name.startswith("cgtop-gather") for each in threading.enumerate())
    gather.close()
    assert torch.equal(target, source[rows]) and helped == (steps > 1)
