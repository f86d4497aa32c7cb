"""Every demo config trains. On the CPU the large ones are cut down, with their structure kept."""

import numpy as np
import pytest
from configs import DEMOS
from launched import Launched

TINY_GPT = ["model.init_args={width: 32, depth: 1, heads: 2, context: 16}", "data.init_args.context=16"]
TINY_PATTERN = ["model.init_args.shape=[4, 8, 16]", "data.init_args.width=16"]
ON_CPU = {
    "mlp": ["model.init_args.width=16", "data.init_args.samples=512", "optimizer.init_args.lr=0.01"],
    "gpt": TINY_GPT,
    "compute_bound": [*TINY_GPT, "optimizer.init_args.lr=0.001"],
    **{path.stem: TINY_PATTERN for path in DEMOS.glob("fusion_*.yaml")},
}


@pytest.mark.parametrize("name", ON_CPU)
def test_the_loss_falls_under_replay(name, device):
    on_gpu = ["optimizer.init_args.lr=30"] if name.startswith("fusion") else []  # to show in 40 steps
    overrides = ON_CPU[name] if device == "cpu" else on_gpu
    run = Launched(DEMOS / f"{name}.yaml", f"device={device}", "steps=40", *overrides)
    run.assert_sealed(0.8)
    assert np.isfinite(run["loss"]).all()
    assert run["loss"][-10:].mean() < run["loss"][:10].mean()


def test_float8_fsdp_trains_on_the_cpu():
    pytest.importorskip("torchao")
    overrides = ["device=cpu", "steps=10", "optimizer.init_args.lr=0.01", *TINY_GPT]
    losses = Launched(DEMOS / "float8_fsdp.yaml", *overrides)["loss"]
    assert losses[-1] < 0.9 * losses[0]


def test_linear_learns_and_overflows_within_5000_steps(device):
    steps = 5000 if device == "cuda" else 3200
    run = Launched(DEMOS / "linear.yaml", f"device={device}", f"steps={steps}")
    assert run["loss"][0] > 1
    assert run["loss"][-200:].mean() == pytest.approx(0.1**2, rel=0.1)  # the noise in the targets
    assert run["loss_scale"][0] == 256
    assert 0 < run["skipped"].sum() < 50
    assert run["lr"][-1] == pytest.approx(
        0.1 * 0.99999 ** (steps - 1 - int(run["skipped"][:-1].sum())), rel=1e-6
    )


def test_finetune_with_a_local_model(tmp_path, device):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "a": 2, "is": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"vocab_size": 4, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path)
    names = ("model.init_args.pretrained_model_name_or_path", "data.init_args.tokenizer")
    run = Launched(
        DEMOS / "finetune.yaml",
        *(f"{name}={tmp_path}" for name in (*names, "validate.data.init_args.tokenizer")),
        *(f"device={device}", "steps=30", "validate.every=30", "optimizer.init_args.lr=0.01"),
        *(["precision=fp32", "data.batch_size=2"] if device == "cpu" else []),
    )
    run.assert_sealed(0.7)
    assert run["loss"][-5:].mean() < run["loss"][:5].mean()
