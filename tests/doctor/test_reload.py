"""Edited code is loaded into live objects, or the reason why not is given."""

import pytest
import torch
from doctoring import load

from cgtop.core.doctor.reload import Reloader
from cgtop.core.purity.subject import Subject

SOURCE = """\
import torch
from torch import nn

GAIN = 2
TABLE = torch.ones(3)


def helper(x, shift=1):
    return x + shift


def make_closure(offset):
    unused = 0
    return lambda x: x + offset


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.closure = make_closure(10)
        self.size = 1

    @property
    def factor(self):
        return 3

    @torch.no_grad()
    def forward(self, x):
        return self.closure(helper(x)) * GAIN * self.factor
"""
BEFORE = (1 + 1 + 10) * 2 * 3


@pytest.fixture
def edit(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(SOURCE)
    model = load(path).Model()
    reloader = Reloader(Subject(torch.device("cpu"), (model,)))

    def edit(*replacements):
        source = path.read_text()
        for old, new in replacements:
            assert old in source
            source = source.replace(old, new)
        path.write_text(source)
        return reloader.reload()

    edit.model = model
    return edit


@pytest.mark.parametrize(
    ("replacements", "changed", "value"),
    [
        ([("* GAIN", "/ GAIN")], "Model.forward", 18),
        ([("x + shift", "x - shift")], "helper", 60),
        ([("shift=1", "shift=2")], "helper", 78),
        ([("return 3", "return 1")], "Model.factor", 24),
        ([("x + offset", "x * offset")], "make_closure.<locals>.<lambda>", 120),
        ([("GAIN = 2", "GAIN = 1")], "GAIN", 36),
        ([("GAIN = 2", "GAIN = 2\nimport math"), ("return 3", "return math.floor(1.5)")], "math", 24),
        (
            [("    @property", "    def one(self): return 1\n    @property"), ("n 3", "n self.one()")],
            "Model.one",
            24,
        ),
    ],
)
def test_an_edit_takes_effect_and_can_be_undone(edit, replacements, changed, value):
    reloaded = edit(*replacements)
    assert (changed in reloaded.changed, reloaded.problems, edit.model(1)) == (True, [], value)
    reloaded.undo()
    assert edit.model(1) == BEFORE
    assert changed in edit().changed
    assert not edit().changed


def test_moved_lines_are_no_change_but_are_followed(edit):
    line = type(edit.model).factor.fget.__code__.co_firstlineno
    assert not edit(("GAIN = 2\n", "# A comment.\nGAIN = 2\n")).changed
    assert type(edit.model).factor.fget.__code__.co_firstlineno == line + 1
    assert edit(("return 3", "return 1")).changed == ["Model.factor"]


@pytest.mark.parametrize(
    ("replacements", "words"),
    [
        ([("return 3", "return (3"), ("GAIN = 2", "GAIN = 1")], "edited.py:25: '(' was never closed"),
        ([("GAIN = 2", "GAIN = 1\nimport no_such_package")], "edited.py:5: ModuleNotFoundError"),
        ([("self.size = 1", "self.size = 2")], "`Model.__init__` has run already"),
        ([("torch.ones(3)", "torch.zeros(3)")], "edited.py:5: this statement ran when the file was loaded"),
        ([("x + offset", "x + offset + unused")], "other variables from around it"),
        ([("@torch.no_grad()", "@torch.enable_grad()")], "the decorators of `forward` changed"),
        ([("def factor", "def renamed")], "`Model.factor` was removed or renamed"),
    ],
)
def test_an_edit_that_cannot_apply_says_so_and_the_old_code_runs(edit, replacements, words):
    (problem,) = edit(*replacements).problems
    assert words in problem
    assert edit.model(1) == BEFORE
