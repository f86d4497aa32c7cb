import textwrap

import pytest
import torch
from in_process_script import plainly, under_cgtop

HEAD = """
import numpy as np, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0); np.random.seed(0)
def net():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 4))
def batch(n=12): return torch.randn(n, 8, device=device), torch.randn(n, 4, device=device)
model = net().to(device)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
seen = []
"""


@pytest.fixture
def script(tmp_path):
    """Writes `HEAD` and the given text to a file."""

    def write(text):
        (path := tmp_path / "train.py").write_text(HEAD + textwrap.dedent(text))
        return path

    return write


@pytest.fixture
def same_as_plain(script, device):
    """Runs a text both ways, and compares its `seen` and its model. Gives what cgtop's run said."""

    def compare(text, replayed=0.6, **options):
        path = script(text)
        plain = plainly(path, device=device)
        if "torch.compile" in text:
            torch.compiler.reset()
        heard = under_cgtop(path, device=device, **options)
        if heard.error is not None:
            raise heard.error
        assert heard.messages("error") == []
        tolerance = 0 if device == "cpu" else 2e-3
        got, want = ((each["seen"], each["model"].state_dict()) for each in (heard.scope, plain))
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        totals = heard.state.totals
        assert replayed is None or totals.graph_steps >= replayed * totals.step > 0
        return heard

    return compare


@pytest.fixture
def fresh_dynamo():
    yield
    torch.compiler.reset()
