import os
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from cgtop.core.protocol.events import Gpu
from cgtop.core.system import gpus
from cgtop.core.system.sampler import Sampler


def refuse(code):
    def call(*arguments):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture(autouse=True)
def fresh_library():
    gpus._nvml.cache_clear()
    yield
    gpus._nvml.cache_clear()


def test_no_driver_is_a_reason_and_not_an_error(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", refuse(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert gpus.all_gpus() == ((), "no NVIDIA driver")
    machine = Sampler("GPU-1").sample()
    assert (machine.gpus, machine.gpu_problem) == ((), "no NVIDIA driver")
    assert machine.rss == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)


def test_an_unsupported_field_leaves_the_others(monkeypatch):
    unsupported = refuse(pynvml.NVML_ERROR_NOT_SUPPORTED)
    for name, call in {
        "Init": lambda: None,
        "DeviceGetHandleByUUID": lambda uuid: 3 if uuid == "MIG-1" else unsupported(),
        "DeviceGetIndex": lambda handle: handle,
        "DeviceGetUUID": lambda handle: b"MIG-1",
        "DeviceGetName": lambda handle: "A100",
        "DeviceGetUtilizationRates": unsupported,
        "DeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=1, total=2),
        "DeviceGetTemperature": unsupported,
        "DeviceGetPowerUsage": lambda handle: 212_500,
        "DeviceGetEnforcedPowerLimit": unsupported,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    assert Sampler("GPU-1").sample().gpus == (Gpu(3, "MIG-1", "A100", None, 1, 2, None, 212.5, None),)
    assert Sampler("GPU-2").sample().gpu_problem == "NVML: Not Supported"


def test_a_hidden_proc_file_leaves_the_other_fields(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: os.stat("/no/such/file"))
    sampler = Sampler(rank=2)
    assert sampler.sample().cpu is None
    machine = sampler.sample()
    assert (machine.memory_total, machine.rank) == (None, 2)
    assert machine.cpu >= 0 and machine.rss > 0


@pytest.mark.gpu
def test_the_gpu_that_torch_uses_is_found_by_uuid():
    import torch

    properties = torch.cuda.get_device_properties(0)
    (gpu,) = Sampler(f"GPU-{properties.uuid}").sample().gpus
    assert gpu.name == properties.name
    assert gpu.memory_total == pytest.approx(properties.total_memory, rel=0.05)
    assert gpu.uuid in [each.uuid for each in gpus.all_gpus()[0]]
