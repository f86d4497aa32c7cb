"""Unchanged models from other libraries replay, and train as they do eagerly."""

from pathlib import Path

import numpy as np
import pytest
import torch
from launched import Launched

from cgtop.core.protocol import events as ev

PROJECT = Path(__file__).parent / "project"


def both_modes(config, *overrides):
    graph, eager = (Launched(PROJECT / config, *overrides, f"mode={mode}") for mode in ("graph", "eager"))
    graph.assert_sealed(0.9)
    assert graph["loss"][-10:].mean() < graph["loss"][:10].mean()
    return graph, eager


@pytest.mark.gpu
def test_torchvision_resnet18(monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    graph, eager = both_modes("resnet18.yaml", "device=cuda")
    np.testing.assert_array_equal(graph["loss"], eager["loss"])


def test_transformers_gpt2_with_variable_lengths(device):
    pytest.importorskip("transformers")
    small = ["data.batch_size=1", "data.init_args.longest=64", "precision=fp32", "steps=60"]
    small += [f"model.init_args.config.init_args.{size}" for size in ("n_embd=16", "n_layer=1")]
    small += ["optimizer.init_args.lr=0.01"]
    graph, eager = both_modes("gpt2.yaml", f"device={device}", *(small if device == "cpu" else []))
    assert max(capture.graphs for capture in graph.all(ev.Captured)) > 1
    # On a GPU, attention's backward adds in no fixed order.
    np.testing.assert_allclose(graph["loss"], eager["loss"], rtol=0.02 if device == "cuda" else 1e-5)
