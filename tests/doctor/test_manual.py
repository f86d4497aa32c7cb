"""docs/findings.md names every code, and its examples do what it says."""

import re
import textwrap
from pathlib import Path

import pytest
from case_base import batches
from doctoring import Patient, errors, load

from cgtop.core.protocol.codes import CODES, as_written

PAGE = (Path(__file__).parents[2] / "docs" / "findings.md").read_text()
EXAMPLES = re.findall(
    r"^### `([a-z-]+)`$[^#]*?# before\n(.*?)# after\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL
)
MODEL = """\
import random
import torch
from case_base import Base
from cgtop.core import cond

class Model(Base):
    def setup(self):
        self.register_buffer("step", torch.zeros(()))
        self.register_buffer("centre", torch.zeros(8))
        self.register_buffer("columns", torch.arange(8).flip(0))
        self.generator, self.side = torch.Generator(), torch.cpu.Stream()
        self.weights = (1 / count for count in range(1, 100))

    def forward(self, x, y):
{}
        return self.loss(x, y)
"""


def test_every_code_is_on_the_page():
    assert set(re.findall(r"^(?:### |\| )`([a-z-]+)`", PAGE, re.MULTILINE)) == set(CODES)
    assert len(EXAMPLES) == PAGE.count("# before")


@pytest.mark.parametrize(("code", "before", "after"), EXAMPLES, ids=[example[0] for example in EXAMPLES])
def test_an_example_has_its_finding_before_and_none_after(code, before, after, tmp_path):
    def codes(name, body):
        (path := tmp_path / name).write_text(MODEL.format(textwrap.indent(body, " " * 8)))
        findings = Patient(load(path).Model(), batches(), "cpu").diagnose()
        return {found.code for found in errors(map(as_written, findings))}

    assert codes("before.py", before) - {"host-state"} == {code}
    assert not codes("after.py", after)
