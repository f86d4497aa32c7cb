import sys

from cgtop.core.config.objects import build
from cgtop.core.config.schema import Place, Spec

SOURCE = """
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from decimal import Decimal

def make(width: int, scale: Decimal | None = None):
    return width
"""


def test_an_annotation_may_name_what_only_a_type_checker_imports(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    future = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    (tmp_path / "lazily_annotated.py").write_text(future + SOURCE)
    spec = Spec("lazily_annotated.py:make", init_args={"width": "3"}, folder=tmp_path, place=Place("a.yaml"))
    assert build(spec) == 3
