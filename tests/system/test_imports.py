"""Callbacks that wait for an import."""

import importlib
import importlib.util
import sys

import pytest

from cgtop.core.system.imports import AfterImports


@pytest.fixture
def imports(tmp_path, monkeypatch):
    (tmp_path / "inner_one.py").write_text("LOADER = type(__loader__).__name__")
    (tmp_path / "outer_one.py").write_text("import inner_one\nWHOLE = True")
    (tmp_path / "faulty_one.py").write_text("import inner_one\n1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    imports = AfterImports({"outer_one", "faulty_one"})
    yield imports
    imports.cancel()
    for name in ("inner_one", "outer_one"):
        sys.modules.pop(name, None)


def test_a_callback_comes_once_after_the_import_and_not_for_a_search(imports):
    seen = []
    imports.when("inner_one", lambda module: seen.append(module.LOADER))
    assert importlib.util.find_spec("inner_one").origin.endswith("inner_one.py") and not seen
    importlib.reload(importlib.import_module("inner_one"))
    assert seen == ["SourceFileLoader"]


def test_it_waits_for_a_listed_package_that_is_half_imported(imports):
    seen = []
    imports.when("inner_one", lambda _: seen.append(sys.modules["outer_one"].WHOLE))
    importlib.import_module("outer_one")
    assert seen == [True]


def test_it_comes_even_if_that_package_fails(imports):
    seen = []
    imports.when("inner_one", seen.append)
    with pytest.raises(ZeroDivisionError):
        importlib.import_module("faulty_one")
    assert seen == [sys.modules["inner_one"]]
