import os
import sys

import pytest

pytest_plugins = ["run_helpers"]

# Tests run side by side, on tiny tensors; subprocesses inherit this too.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def no_timed_spot_checks(monkeypatch):
    """On a slow machine one would fall among the steps that a test counts."""
    if module := sys.modules.get("cgtop.core.stepping.sealed_step"):
        monkeypatch.setattr(module, "SPOT_CHECK_SECONDS", (3600.0, 3600.0))


@pytest.fixture(autouse=True)
def cgtop_home(tmp_path, monkeypatch):
    home = tmp_path / "cgtop-home"
    monkeypatch.setenv("CGTOP_HOME", str(home))
    monkeypatch.delenv("CGTOP_INVOCATION", raising=False)  # a command that ran in this process leaves it
    return home
