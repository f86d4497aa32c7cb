import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    """In a process that has compiled anything, a look names no op."""
    if utils := sys.modules.get("torch._dynamo.utils"):
        torch.compiler.reset()
        monkeypatch.setitem(utils.counters["stats"], "unique_graphs", 0)
