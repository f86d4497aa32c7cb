import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from configs import meaning, write_fixture  # noqa: F401

from cgtop.core.config.errors import ConfigError
from cgtop.core.config.loader import load_config
from cgtop.core.config.schema import Checkpoint, Graph, LossScale, Pad

BASE = """\
model:
  class_path: torch.nn.Linear
  init_args: {in_features: 16, out_features: 4}
data:
  class_path: data.py:Samples
  batch_size: 32
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.1}
"""


@pytest.fixture
def load(write):
    return lambda extra="", *overrides, base=BASE: load_config(write("c.yaml", base + extra), overrides)


def test_every_key_reaches_its_field(load, tmp_path):
    config = load("""\
step: steps.py:train
scheduler: {class_path: a.B, init_args: {of: [{class_path: c.D}, {ref: e.f}]}, interval: epoch}
loss_scale: {init: 256, growth: 4, backoff: 0.25, growth_interval: 7, min: 2, max: 512}
steps: 10
epochs: 2
seed: 5
device: cuda
mode: eager
precision: bf16
graph: {warmup: 1, unroll: 4, max_graphs: 2, force: true, nsight: true}
validate:
  data: {class_path: g.H, batch_size: 3, shuffle: true, num_workers: 2, drop_last: true,
         collate_fn: g.collate, pad: {multiple: 8, dim: 2, value: {0: 7, labels: -1}}}
  every: 6
  batches: 9
checkpoint: {every: 4, keep: 3}
journal: {max_mb: 0.5}
init_from: weights/start.pt
clip_grad_norm: 1
accumulate: 2
tf32: true
channels_last: true
compile: true
float8: true
parallel: fsdp
devices: 2
""")
    assert config.model.init_args == {"in_features": 16, "out_features": 4}
    assert (config.step.ref, config.step.folder) == ("steps.py:train", tmp_path)
    nested, named = config.scheduler.source.init_args["of"]
    assert (nested.class_path, named.ref, config.scheduler.interval) == ("c.D", "e.f", "epoch")
    assert config.loss_scale == LossScale(256, 4, 0.25, 7, 2, 512)
    assert (config.steps, config.epochs, config.seed, config.accumulate) == (10, 2, 5, 2)
    assert (config.device, config.mode, config.precision) == ("cuda", "eager", "bf16")
    assert config.graph == Graph(1, 4, 2, True, True)
    data = config.validate.data
    assert (data.batch_size, data.shuffle, data.num_workers, data.drop_last) == (3, True, 2, True)
    assert (data.collate_fn.ref, data.pad) == ("g.collate", Pad(8, 2, {"0": 7, "labels": -1}))
    assert (config.validate.every, config.validate.batches, config.checkpoint) == (6, 9, Checkpoint(4, 3))
    assert (config.journal.max_mb, config.clip_grad_norm) == (0.5, 1.0)
    assert config.init_from == tmp_path / "weights/start.pt"
    assert config.tf32 and config.channels_last and config.compile and config.float8
    assert (config.parallel, config.devices) == ("fsdp", 2)
    assert str(config.place("validate.every")) == f"{tmp_path}/c.yaml:23"


@pytest.mark.parametrize(
    ("extra", "scale"),
    [
        ("", None),
        ("precision: bf16", None),
        ("precision: fp16", LossScale()),
        ("precision: fp16\nloss_scale: null", LossScale()),
        ("precision: fp16\nloss_scale: false", None),
        ("loss_scale: yes", LossScale()),
        ("loss_scale: {init: 1e30}", LossScale(init=1e30, max=1e30)),
        ("loss_scale: {init: 1e-9}", LossScale(init=1e-9, min=1e-9)),
    ],
)
def test_loss_scaling_is_on_for_fp16_or_when_asked(load, extra, scale):
    assert load(extra).loss_scale == scale


@pytest.mark.parametrize(
    ("extra", "line", "words"),
    [
        ("optimiser: {}", 10, "unknown key `optimiser`. Did you mean `optimizer`?"),
        ("graph:\n  warmpu: 1", 11, "in `graph`. Did you mean `warmup`?"),
        ("batch_size: 3", 10, "belongs under `data`"),
        ("graph:\n  steps: 3", 11, "belongs at the top level"),
        ("max_steps: 3", 10, "Did you mean `steps`?"),
        ("graph.unroll: 3", 10, "nest them"),
        ("graph: {zzz: 1}", 10, "The keys are `warmup`"),
        ("graph: {warmup:1}", 10, "space after the colon"),
        ("graph: 3", 10, "`graph` must be a mapping"),
        ("  momentum: 0.9", 10, "Arguments go under `optimizer.init_args`"),
        ("loss: {classpath: a.B}", 10, "Did you mean `class_path`?"),
        ("loss: {init_args: {}}", 10, "needs `class_path`"),
        ("loss: {class_path: 3}", 10, "dotted name or file.py:Name"),
        ("loss: losses.py", 10, "Write `losses.py:Name`"),
        ("loss: torch.nn.MSELoss()", 10, "Arguments go under `init_args`"),
        ("loss: {class_path: a.B, init_args: {p: 0,5}}", 10, "a point for decimals"),
        ("loss: {class_path: a.B, init_args: 3}", 10, "mapping or a list"),
        ("loss: {ref: a.b, init_args: {}}", 10, "alone"),
        ("scheduler: {class_path: a.B, intervall: step}", 10, "Did you mean `interval`?"),
        ("steps: many", 10, "`steps` must be a whole number, not `many`"),
        ("steps: 2.5", 10, "whole number"),
        ("steps: true", 10, "whole number"),
        ("steps: 10,000", 10, "`_` between thousands"),
        ("steps: 10k", 10, "no units"),
        ("steps: 0", 10, "at least 1"),
        ("steps: 1e30", 10, "at most"),
        ("seed: -1", 10, "at least 0"),
        ("clip_grad_norm: .nan", 10, "must be a number"),
        ("clip_grad_norm: 0", 10, "above 0"),
        ("loss_scale: {backoff: 2}", 10, "at most 1"),
        ("loss_scale: {init: 1e39}", 10, "at most"),
        ("loss_scale: {min: 4, max: 2}", 10, "above `loss_scale.max`"),
        ("loss_scale: 128", 10, "true, false or a mapping"),
        ("precision: fp61", 10, "`fp32`, `bf16` or `fp16`"),
        ("mode: graphs", 10, "Did you mean `graph`?"),
        ("graph: {unroll: fast}", 10, "a whole number or `auto`"),
        ("tf32: maybe", 10, "true or false"),
        ("device: gpu", 10, "Did you mean `cuda`?"),
        ("device: cuda:1\ndevices: 2", 10, "cannot share"),
        ("validate: {every: 3}", 10, "`validate.data` is missing"),
        ("validate:\n  data: {class_path: a.B, shuffle: true}", 11, "needs `validate.data.batch_size`"),
        ("step: a.b\nloss: c.d", 11, "Remove one"),
        ('"\\e[2J": 1', 10, "`\\x1b[2J`"),
    ],
)
def test_a_mistake_is_named_at_its_line(load, tmp_path, extra, line, words):
    with pytest.raises(ConfigError) as caught:
        load(extra)
    assert str(caught.value).startswith(f"{tmp_path}/c.yaml:{line}: ")
    assert words in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_missing_section_is_named(load):
    with pytest.raises(ConfigError, match=r"c\.yaml:1: `data` is missing"):
        load(base="model: a.B")


@pytest.mark.parametrize(
    ("extra", "overrides", "same_as"),
    [
        ("steps: 5", ["steps=1e3"], "steps: 1000"),
        ("steps: 5", ["steps=null"], ""),
        ("", ["steps=1", "steps=2"], "steps: 2"),
        ("", ["graph.unroll=4", "device=cuda:1"], "graph: {unroll: 4}\ndevice: cuda:1"),
        ("", ["graph={warmup: 1, force: yes}"], "graph: {warmup: 1, force: true}"),
        ("loss_scale: true", ["loss_scale.init=4"], "loss_scale: {init: 4}"),
        ("loss: a.B", ["loss.init_args.c=x #1"], "loss: {class_path: a.B, init_args: {c: 'x #1'}}"),
        (
            "loss: {class_path: a.B, init_args: {c: &c [1, 2], d: *c}}",
            ["loss.init_args.c.1=5", "loss.init_args.d[0]=6"],
            "loss: {class_path: a.B, init_args: {c: [1, 5], d: [6, 2]}}",
        ),
    ],
)
def test_an_override_equals_an_edit(load, extra, overrides, same_as):
    assert meaning(load(extra, *overrides)) == meaning(load(same_as))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("steps", "expected KEY=VALUE"),
        ("graph..unroll=1", "expected KEY=VALUE"),
        ("steps=", "the value is missing"),
        ("epoch=3", "Did you mean `epochs`?"),
        ("steps.x=3", "whole number, not a mapping"),
        ("optimizer.lr=3", "under `optimizer.init_args`"),
        ("lr=3", "`optimizer.init_args.lr`"),
        ("graph={warmup: 1", "bracket"),
        ("loss.init_args.c.2=1", "list of 2"),
        ("a." * 80 + "a=1", "64 deep"),
    ],
)
def test_a_wrong_override_is_named(load, override, words):
    with pytest.raises(ConfigError) as caught:
        load("loss: {class_path: a.B, init_args: {c: [1, 2]}}", override)
    assert str(caught.value).startswith(f"override `{override}`: ")
    assert words in str(caught.value)


def test_a_path_in_an_override_is_relative_to_the_shell(load):
    assert load("", "init_from=w.pt").init_from == Path.cwd() / "w.pt"


def test_loading_imports_neither_torch_nor_numpy(write):
    script = (
        "import sys; from cgtop.core.config.loader import load_config; load_config(sys.argv[1]);"
        "sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, write("c.yaml", BASE)], check=True)
