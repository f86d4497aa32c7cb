import pytest
from configs import DEMOS

from cgtop.core.config.loader import load_config
from cgtop.core.protocol.events import Gpu
from cgtop.tui.cli import demo_sizes


@pytest.fixture
def gpus(monkeypatch):
    found = []
    monkeypatch.setattr(demo_sizes, "all_gpus", lambda: (tuple(found), ""))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return found


@pytest.mark.parametrize("path", sorted(DEMOS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_demo_is_short_without_a_gpu_and_whole_with_one(gpus, path):
    steps = load_config(path, demo_sizes.cut_down(path.stem, ())).steps
    assert steps is None if path.stem in ("broken", "overflow") else steps <= load_config(path).steps / 2
    gpus.append(Gpu(0))
    assert demo_sizes.cut_down(path.stem, ()) == ()


def test_the_users_own_length_and_device_count(gpus, monkeypatch):
    assert not demo_sizes.cut_down("gpt", ("steps=null",)) and not demo_sizes.cut_down("gpt", ("epochs=1",))
    gpus.append(Gpu(0))
    assert demo_sizes.cut_down("gpt", ("device=cpu",))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert demo_sizes.cut_down("gpt", ())
