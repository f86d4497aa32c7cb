"""Configs written for LightningCLI or Hydra either work, or are told where and why not."""

from functools import partial

import pytest
import torch
from configs import write_fixture  # noqa: F401
from run_helpers import invoke

from cgtop.core.config.errors import ConfigError
from cgtop.core.config.loader import load_config
from cgtop.core.engine.objective import Objective
from cgtop.core.launch.building import build_model
from cgtop.core.stepping.failure import TrainingError

SGD = "{class_path: torch.optim.SGD, init_args: {lr: 0.05}}"
GELU = "{class_path: torch.nn.GELU, init_args: {approximate: tanh}}"
SOURCE = """
from collections.abc import Callable
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

OptimizerCallable = Callable[..., Optimizer]

class Net(nn.Module):
    def __init__(self, value{}):
        super().__init__()
        self.held = [value]
"""


@pytest.fixture(params=["", "from __future__ import annotations"], ids=["objects", "strings"])
def given(request, write):
    """What a parameter that is declared so gets for a value on line 5, and the warnings."""

    def given(declared, value):
        write("net.py", request.param + SOURCE.format(declared))
        text = f"data: a.B\nmodel:\n  class_path: net.py:Net\n  init_args:\n    value: {value}"
        warnings = []
        return build_model(load_config(write("c.yaml", text)), warnings.append).held[0], warnings

    return given


@pytest.mark.parametrize(
    "declared", [": OptimizerCallable", ": Callable[[list], Optimizer] | None", "=torch.optim.Adam", ""]
)
def test_an_optimizer_is_left_for_the_module_to_make(given, declared):
    optimizer = given(declared, SGD)[0]([torch.zeros(1)])
    assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.SGD, 0.05)


def test_schedulers_in_a_list_are_left_too(given):
    spec = "[{class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 3}}]"
    (make,), _ = given(": list[Callable]", spec)
    assert make(torch.optim.SGD([torch.zeros(1)])).step_size == 3


@pytest.mark.parametrize(
    ("declared", "kind"),
    [
        (": Callable[[], nn.Module]", partial),
        (": type[nn.Module]", partial),
        (": Callable[[Tensor], Tensor]", torch.nn.GELU),
        (": nn.Module", torch.nn.GELU),
        ("", torch.nn.GELU),
    ],
)
def test_a_module_is_built_unless_a_maker_of_modules_is_wanted(given, declared, kind):
    value, _ = given(declared, GELU)
    assert type(value) is kind and (value() if kind is partial else value).approximate == "tanh"


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (": OptimizerCallable", torch.optim.SGD),
        (": Callable | str", "torch.optim.SGD"),
        ("", "torch.optim.SGD"),
    ],
)
def test_a_dotted_name_is_the_object_where_text_would_not_do(given, declared, expected):
    assert given(declared, "torch.optim.SGD")[0] == expected


@pytest.mark.parametrize(
    ("declared", "value", "cause"),
    [
        (": Optimizer", SGD, "needs `params`"),
        (": Callable[[Tensor], Tensor]", "{class_path: torch.nn.Linear}", "needs `in_features`"),
        (": OptimizerCallable", "{class_path: torch.optim.SGD, init_args: {lrr: 1}}", "Did you mean `lr`"),
        (": OptimizerCallable", "{_target_: torch.optim.SGD, _partial_: true}", "`_target_` is Hydra's"),
        (": nn.Module", "{_target_: torch.nn.GELU}", "`_target_` is Hydra's"),
        (": int", "${width}", "does not fill in `${width}`"),
    ],
)
def test_what_cannot_work_names_its_line(given, declared, value, cause):
    with pytest.raises(ConfigError) as caught:
        given(declared, value)
    assert caught.value.place.line == 5 and cause in caught.value.cause


@pytest.mark.parametrize(
    ("declared", "value", "expected", "cause"),
    [
        (": str", "run_${seed}", "run_${seed}", "`${seed}`"),
        ("", "{a: ['${oc.env:HOME}']}", {"a": ["${oc.env:HOME}"]}, "value.a.0"),
        ("", "???", "???", "missing value"),
        (": dict", "{_target_: a.B}", {"_target_": "a.B"}, "`_target_` is Hydra's"),
    ],
)
def test_what_the_code_may_want_as_it_is_gets_there_with_a_warning(given, declared, value, expected, cause):
    got, (warning,) = given(declared, value)
    assert got == expected and "c.yaml:5: " in warning and cause in warning


def test_check_gives_the_warning_too(write):
    path = write("c.yaml", "data: a.B\nmodel: {class_path: torch.nn.Identity, init_args: {tag: '${seed}'}}")
    assert "c.yaml:2: `model.init_args.tag` is passed on as the text" in invoke("check", path).stderr


@pytest.mark.parametrize("line", ["steps: ${n}", "init_from: ${root}/a.pt", "loss: ${loss}", "graph: ${g}"])
def test_an_interpolation_in_a_setting_is_refused(write, line):
    with pytest.raises(ConfigError, match=r"c\.yaml:3: .* does not fill in"):
        load_config(write("c.yaml", f"model: a.B\ndata: a.B\n{line}"))


@pytest.mark.parametrize(
    "text", ["seed_everything: 1\ntrainer: {max_epochs: 1}", "# a\nfit: {model: {a: 1}}"]
)
def test_a_lightning_cli_file_is_pointed_to_the_callback(write, text):
    with pytest.raises(ConfigError, match=r"(?s)c\.yaml:2: .*cgtop\.core\.lightning\.GraphCallback"):
        load_config(write("c.yaml", text))


@pytest.mark.parametrize("loss", [None, torch.nn.MSELoss(), torch.nn.CrossEntropyLoss()])
def test_a_model_that_returns_a_tuple_is_pointed_to_step(loss):
    batch = (torch.zeros(3, 2),) * (2 if loss else 1)
    with pytest.raises(TrainingError, match=r"a tuple.*`step: file\.py:fn`"):
        Objective(torch.nn.GRU(2, 2), loss)(batch)
