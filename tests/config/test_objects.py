import pickle
import sys

import pytest
import torch
from configs import write_fixture  # noqa: F401

from cgtop.core.config.errors import ConfigError
from cgtop.core.config.loader import load_config
from cgtop.core.config.objects import build, resolve


@pytest.fixture
def spec(write):
    """The Spec of a `model:` (or another key) that starts on line 2."""

    def spec(text, key="model", file="c.yaml"):
        others = "data: a.B" if key == "model" else "<<: {data: a.B, model: a.B}"
        return getattr(load_config(write(file, f"{others}\n{key}: {text}")), key)

    return spec


def test_specs_and_refs_nest_in_lists_and_mappings(spec):
    linear = "{class_path: torch.nn.Linear, init_args: [2, 3, true, cpu, {ref: torch.half}]}"
    for arguments in (
        f"[{linear}, {{class_path: torch.nn.ReLU}}]",
        f"{{args: [{linear}, {{class_path: torch.nn.ReLU}}]}}",
    ):
        first, second = build(spec(f"{{class_path: torch.nn.Sequential, init_args: {arguments}}}"))
        assert (first.weight.shape, first.weight.dtype, type(second)) == ((3, 2), torch.half, torch.nn.ReLU)
    modules = build(spec(f"{{class_path: torch.nn.ModuleDict, init_args: {{modules: {{head: {linear}}}}}}}"))
    assert modules["head"].out_features == 3


def test_an_offer_reaches_nested_specs_that_want_it(spec):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = spec("""
      class_path: torch.optim.lr_scheduler.SequentialLR
      init_args:
        milestones: [1]
        schedulers:
          - {class_path: torch.optim.lr_scheduler.ConstantLR, init_args: {factor: 0.25}}
          - {class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.5}}""")
    assert build(scheduler, optimizer, offer={"optimizer": optimizer, "model": None}).get_last_lr() == [0.25]


def test_the_parameters_type_settles_what_a_value_meant(spec, write):
    write(
        "typed.py",
        """
        from __future__ import annotations
        def make(size: int, lr: float | Tensor, on: bool, language: str, version: str | None,
                 either: str | int, plain, betas: tuple[float, float], eps=1e-8):
            return locals()
        """,
    )
    arguments = (
        "{size: 1e3, lr: '1e-3', on: 'no', language: no, version: 1.10, either: '3', plain: '4',"
        " betas: ['0.9', 0.99], eps: '1e-6'}"
    )
    made = build(spec(f"{{class_path: 'typed.py:make', init_args: {arguments}}}"))
    expected = {"size": 1000, "lr": 0.001, "on": False, "language": "no", "version": "1.10", "either": "3"}
    assert repr(made) == repr(expected | {"plain": "4", "betas": (0.9, 0.99), "eps": 1e-6})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("torch.nn.L1Loss", 2.0),
        ("{class_path: torch.nn.L1Loss, init_args: {reduction: sum}}", 4.0),
        ("torch.nn.functional.l1_loss", 2.0),
        ("{ref: 'torch.nn.functional:l1_loss'}", 2.0),
        ("{class_path: torch.nn.functional.l1_loss}", 2.0),
        ("{class_path: torch.nn.functional.l1_loss, init_args: {reduction: sum}}", 4.0),
    ],
)
def test_a_loss_is_a_class_or_a_function_however_it_is_named(spec, text, value):
    assert build(spec(text, "loss"))(torch.tensor([1.0, 3.0]), torch.zeros(2)) == value


def test_a_file_is_one_module_for_the_config_and_its_siblings(spec, write):
    write("my_net.py", "class Net: pass")
    write("my_parts.py", "from my_net import Net\ndef make(): return Net()")
    made = build(spec("my_parts.py:make"))
    assert type(made) is resolve(spec("my_net.py:Net")) is resolve(spec("my_net.Net"))
    assert type(pickle.loads(pickle.dumps(made))) is type(made)


def test_a_project_may_have_its_own_core_and_tui(spec, write):
    write("é p/core/__init__.py", "")
    write("é p/core/sizes.py", "WIDTH = 7")
    write("é p/core/net.py", "from .sizes import WIDTH\nimport tui\ndef make(): return WIDTH, tui.NAME")
    write("é p/tui.py", "NAME = 'theirs'")
    assert build(spec("core/net.py:make", file="é p/c.yaml")) == (7, "theirs")
    assert build(spec("core.net.make", file="é p/c.yaml")) == (7, "theirs")


def test_a_dotted_name_is_also_found_where_the_shell_stands(spec, write, tmp_path, monkeypatch):
    write("my_project/nets.py", "def make(): return 3")
    monkeypatch.chdir(tmp_path)
    assert build(spec("my_project.nets.make", file="configs/c.yaml")) == 3


def test_files_that_share_a_name_stay_apart(spec, write):
    for folder in "ab":
        write(f"{folder}/twin.py", f"def make(): return '{folder}'")
    write("random.py", "def make(): return 'mine'")
    assert [build(spec(f"{file}.py:make")) for file in ("a/twin", "b/twin", "a/twin", "random")] == [
        *"aba",
        "mine",
    ]
    assert hasattr(sys.modules["random"], "shuffle")


LINEAR = "\n  class_path: torch.nn.Linear\n  init_args:\n    in_features: 2\n"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("torch.nn.Liner", 2, "`torch.nn` has no `Liner`. Did you mean `Linear`?"),
        ("torch.optim.adamW", 2, "Did you mean `AdamW`?"),
        ("torch.optimm.SGD", 2, "Did you mean `optim`?"),
        ("troch.nn.Linear", 2, "there is no module `troch`. Did you mean `torch`?"),
        ("nn.Linear", 2, "Did you mean `torch.nn.Linear`?"),
        ("Linear", 2, "Did you mean `torch.nn.Linear`?"),
        ("no_such_library.Net", 2, "Install it"),
        ("my_net.py:Net", 2, "Did you mean `my_nets.py`?"),
        ("my_nets.py:Nte", 2, "It defines `Network`"),
        ("torch.nn", 2, "It is a module"),
        ("torch.half", 2, "`{ref: torch.half}`"),
        (LINEAR, 3, "needs `out_features`"),
        (LINEAR + "    out_feature: 3", 6, "no argument `out_feature`. Did you mean `out_features`?"),
        (LINEAR + "    out_features: many", 6, "must be a whole number, not `many`"),
        (LINEAR + "    out_features: 2.5", 6, "must be a whole number, not `2.5`"),
        (LINEAR + "    out_features: [3]", 6, "not a list"),
        (LINEAR + "    out_features: -3", 6, "negative dimension"),
        (LINEAR + "    out_features: 3\n    bias: maybe", 7, "true or false"),
        (LINEAR + "    out_features: 3\n    dtype: torch.half", 7, "write `{ref: torch.half}`"),
        ("{class_path: 'my_nets.py:Network', init_args: {width: '3'}}", None, "`width` is in quotes"),
    ],
)
def test_a_wrong_name_or_argument_is_named_at_its_line(spec, write, text, line, words):
    write("my_nets.py", "class Network:\n    def __init__(self, width): width + 1")
    with pytest.raises(ConfigError) as caught:
        build(spec(text))
    assert words in str(caught.value)
    assert line is None or str(caught.value.place).endswith(f"c.yaml:{line}")


def test_an_argument_that_cgtop_passes_is_refused(spec):
    with pytest.raises(ConfigError, match="cgtop passes `params`"):
        build(spec("{class_path: torch.optim.SGD, init_args: {params: []}}"), [torch.zeros(1)])


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("x = 1\ndef make(:\n", 2, "SyntaxError"),
        ("x = 1\nimport no_such_library\n", 2, "No module named 'no_such_library'"),
        ("import sys\nsys.exit(2)\n", 2, "__main__"),
        ("import torch\ndef make():\n    return torch.nn.Dropout(7)\n", 3, "ValueError: dropout probability"),
        ("def size():\n    return {}['n']\ndef make():\n    return size()\n", 2, "KeyError: 'n'"),
    ],
)
def test_an_exception_names_the_users_line(spec, write, source, line, words):
    path = write("faulty.py", source)
    with pytest.raises(ConfigError) as caught:
        build(spec("faulty.py:make"))
    assert str(caught.value).startswith(f"{path}:{line}: ")
    assert words in str(caught.value)
    assert "c.yaml:2" in str(caught.value)
