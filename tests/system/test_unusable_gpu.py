"""A GPU that is there and cannot be used. What torch and NVML would say of each such machine is given."""

import os
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
from configs import DEMOS
from launched import Launched

from cgtop.core.control.devices import choose_device
from cgtop.core.control.gpu_problem import gpu_problem
from cgtop.core.protocol import events as ev
from cgtop.core.system import gpus

ROOT = Path(__file__).parents[2]
CARD = ev.Gpu(0, name="Tesla V100")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def describe(build="13.0", cards=(CARD,), driver=(13, 0), on_bus=False, capability=None, says=""):
        def is_available():
            if says:
                warnings.warn(says, stacklevel=1)
            return capability is not None

        (slot := tmp_path / "pci" / "0000:01:00.0").mkdir(parents=True)
        (slot / "vendor").write_text("0x10de\n" if on_bus else "0x8086\n")
        (slot / "class").write_text("0x030200\n")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(gpus, "PCI_DEVICES", slot.parent)
        monkeypatch.setattr(gpus, "all_gpus", lambda: (cards, "" if cards else "no NVIDIA driver"))
        monkeypatch.setattr(gpus, "driver_cuda", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        if capability:
            monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
            monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
            monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: CARD.name)
            monkeypatch.setattr(
                torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"]
            )

    return describe


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"build": None}, "is a CPU build. To use the Tesla V100"),
        ({"driver": (12, 4)}, "built for CUDA 13.0, and the driver runs CUDA 12.4 at most"),
        ({"cards": (), "on_bus": True}, r"driver does not answer \(no NVIDIA driver\)"),
        ({"capability": (7, 0)}, r"no kernels for the Tesla V100 \(sm_70\)"),
        ({"capability": (10, 0)}, "no kernels"),
        ({"says": "CUDA unknown error"}, "cannot start CUDA: CUDA unknown error"),
    ],
)
def test_auto_falls_back_and_cuda_is_refused_with_the_cause(machine, facts, cause):
    machine(**facts)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(ValueError, match=cause):
        choose_device("cuda")


@pytest.mark.parametrize("facts", [{"cards": ()}, {"capability": (8, 6)}, {"capability": (13, 0)}])
def test_no_gpu_or_a_usable_one_is_no_problem(machine, facts):
    machine(**facts)
    assert gpu_problem() == ""


def test_a_gpu_that_is_hidden_on_purpose_is_no_problem(machine, monkeypatch):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_problem() == ""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert "CUDA_VISIBLE_DEVICES=7" in gpu_problem()


@pytest.mark.parametrize(("asked", "told"), [("auto", 1), ("cpu", 0)])
def test_a_run_says_why_it_is_on_the_cpu(machine, asked, told):
    machine(build=None)
    run = Launched(DEMOS / "linear.yaml", "steps=5", f"device={asked}")
    assert ["CPU build" in each.cause for each in run.all(ev.GpuUnusable)] == [True] * told


@pytest.mark.gpu
def test_a_real_gpu_that_works_is_no_problem():
    assert gpu_problem() == "" and gpus.driver_cuda() >= (12, 0)


@pytest.mark.parametrize(
    ("answer", "torch_version"), [("echo 'GPU 0: H200'", "2.11.0"), ("exit 9", "2.13.0")]
)
def test_make_installs_the_torch_that_ran_on_cuda_where_there_is_a_gpu(tmp_path, answer, torch_version):
    (smi := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
    smi.chmod(0o755)
    environ = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    planned = subprocess.check_output(["make", "-nB", "demo", "test"], cwd=ROOT, env=environ, text=True)
    installs = [line for line in planned.splitlines() if "pip install" in line]
    assert len(installs) == 2 and all(f"torch=={torch_version}" in line for line in installs)
