"""The demos are sized for a GPU. These overrides make each last about a minute on a CPU."""

import os

from ...core.system.gpus import all_gpus

_FP32 = "precision=fp32"  # most CPUs have no 16-bit matrix products, and are ten times slower at them
_GPT = (
    *("model.init_args={width: 32, depth: 2, heads: 2, context: 32}", "data.init_args.context=32"),
    *("optimizer.init_args.lr=1e-3", _FP32),
)
_PATTERN = ("model.init_args.shape=[4, 32, 256]", "data.init_args.width=256", "steps=10_000")


def _annealed(steps: int) -> tuple[str, str]:
    return f"steps={steps}", f"scheduler.init_args.T_max={steps}"


# By the start of the demo's name.
_ON_A_CPU = {
    "linear": ("steps=12_000",),
    "mlp": (_FP32, *_annealed(2000)),
    "gpt": (*_GPT, *_annealed(2000)),
    "compute_bound": (*_GPT, *_annealed(2000)),
    "float8_fsdp": (*_GPT, *_annealed(600)),
    "lightning": (_FP32, "steps=1500", "validate.every=250"),
    "finetune": (_FP32, "steps=10", "validate.batches=2", "scheduler.init_args.num_warmup_steps=2"),
    "fusion_": _PATTERN,
    "overflow": ("model.init_args.loud_from=1000", "steps=null"),
    "broken": ("steps=null",),  # it waits to be fixed
}


def cut_down(demo: str, overrides: tuple[str, ...]) -> tuple[str, ...]:
    """Nothing on a GPU, or if the user's `overrides` say how long to train."""
    given = {key.strip(): value.strip() for key, _, value in (each.partition("=") for each in overrides)}
    if given.keys() & {"steps", "epochs"}:
        return ()
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if given.get("device", "").lower() != "cpu" and not hidden and all_gpus()[0]:
        return ()
    return next((smaller for start, smaller in _ON_A_CPU.items() if demo.startswith(start)), ())
