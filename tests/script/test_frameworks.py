"""The manual's examples, each against its plain run."""

import re
import sys
from pathlib import Path

import pytest
import torch
from in_process_script import plainly, under_cgtop

from cgtop.core.protocol import events as ev

PAGE = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text()
SECTIONS = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.gpu] * GPU  # each example takes a GPU if there is one


@pytest.fixture
def compare(tmp_path, monkeypatch):
    def run(text):
        (path := tmp_path / "train.py").write_text(text)
        monkeypatch.chdir(tmp_path)
        want = plainly(path)["model"].state_dict()
        torch.compiler.reset()
        heard = under_cgtop(path)
        assert (heard.error, heard.messages("error")) == (None, [])
        torch.testing.assert_close(heard.scope["model"].state_dict(), want, rtol=0, atol=2e-3 * GPU)
        assert heard.state.totals.step == 40
        assert heard.state.totals.graph_steps >= 30
        return heard

    yield run
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(True)
        state.GradientState._reset_state()


def example(heading):
    return re.search(r"^```python\n(.*?)^```", SECTIONS[heading], re.M | re.S)[1]


def test_the_trainer(compare):
    heard = compare(example("Hugging Face Trainer"))
    losses, logged = list(heard.column("loss").values()), heard.column("logged/loss")
    means = {step: sum(losses[step - 10 : step]) / 10 for step in (10, 20, 30, 40)}
    assert logged == pytest.approx(means, rel=1e-3)
    assert [each.step for each in heard.of(ev.Validated) if "loss" in each.metrics] == [20, 40]
    assert heard.state.setup.total_steps == 40


def test_accelerate(compare):
    assert len(compare(example("Accelerate")).column("grad_norm")) == 40


def test_lightning(compare):
    heard = compare(example("Lightning"))
    assert heard.column("rmse") == pytest.approx({k: v**0.5 for k, v in heard.column("loss").items()})
    assert heard.state.totals.followed_steps < 10


def test_lightning_cli(compare, monkeypatch):
    pytest.importorskip("jsonargparse")
    arguments = re.search(r"cgtop (train.py .*)", SECTIONS["LightningCLI"])[1]
    monkeypatch.setattr(sys, "argv", arguments.split())
    heard = compare("".join(example("Lightning").splitlines(True)[:-3]) + example("LightningCLI"))
    assert heard.scope["model"].net[0].out_features == 64


@pytest.mark.slow
def test_compile(compare):
    compare(example("torch.compile"))
