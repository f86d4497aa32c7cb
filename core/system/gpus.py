"""GPU readings from NVML. Whatever the driver does not support is None, field by field."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..protocol.events import Gpu

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


@cache
def _nvml() -> tuple[Any, str]:
    """The initialised library, or why there is none."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except ImportError:
        return None, "no GPU readings: pip install nvidia-ml-py"
    except Exception as error:  # NVMLError, or whatever loading a broken library raises
        missing = type(error).__name__ in ("NVMLError_LibraryNotFound", "NVMLError_DriverNotLoaded")
        return None, "no NVIDIA driver" if missing else f"NVML: {error}"
    return pynvml, ""


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _read(nvml: Any, handle: Any) -> Gpu:
    def field(read: Callable[[], Any], default: Any = None) -> Any:
        try:
            return read()
        except (nvml.NVMLError, UnicodeDecodeError):
            return default

    memory = field(lambda: nvml.nvmlDeviceGetMemoryInfo(handle))
    return Gpu(
        index=field(lambda: nvml.nvmlDeviceGetIndex(handle), 0),
        uuid=field(lambda: _text(nvml.nvmlDeviceGetUUID(handle)), ""),
        name=field(lambda: _text(nvml.nvmlDeviceGetName(handle)), ""),
        utilization=field(lambda: float(nvml.nvmlDeviceGetUtilizationRates(handle).gpu)),
        memory_used=memory.used if memory else None,
        memory_total=memory.total if memory else None,
        temperature=field(lambda: float(nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU))),
        power=field(lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000),
        power_limit=field(lambda: nvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000),
    )


def gpu_by_uuid(uuid: str) -> tuple[tuple[Gpu, ...], str]:
    """That GPU, or why it cannot be read. CUDA's order of devices is not NVML's, so an index will not do."""
    nvml, problem = _nvml()
    if nvml is None:
        return (), problem
    bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
    for prefix in ("GPU-", "MIG-"):  # CUDA does not say which it is
        try:
            return (_read(nvml, nvml.nvmlDeviceGetHandleByUUID(prefix + bare)),), ""
        except nvml.NVMLError as error:
            problem = problem or f"NVML: {error}"
    return (), problem


def driver_reserve(uuid: str) -> int:
    """Bytes of a reading's `memory_used` that no process holds. 0 if unknown."""
    nvml, _ = _nvml()
    if nvml is not None:
        with suppress(nvml.NVMLError, AttributeError, TypeError):  # an old binding has no second version
            handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
            return nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2).reserved
    return 0


def memory_by_process(uuid: str) -> dict[int, int]:
    """Bytes on that GPU, by the pids of the host, which inside a container are not ours. Empty if unknown."""
    nvml, _ = _nvml()
    if nvml is not None:
        with suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
            running = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
            running += nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
            return {each.pid: each.usedGpuMemory for each in running if each.usedGpuMemory}
    return {}


def all_gpus() -> tuple[tuple[Gpu, ...], str]:
    """Every GPU that can be read, and why there are none."""
    nvml, problem = _nvml()
    if nvml is None:
        return (), problem
    try:
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        return (), f"NVML: {error}"
    gpus, problem = [], "no GPU"
    for index in range(count):
        try:
            gpus.append(_read(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
        except nvml.NVMLError as error:
            problem = f"NVML: {error}"
    return tuple(gpus), "" if gpus else problem


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs."""
    nvml, _ = _nvml()
    if nvml is not None:
        with suppress(nvml.NVMLError):
            major, rest = divmod(nvml.nvmlSystemGetCudaDriverVersion(), 1000)
            return major, rest // 10
    return None


def driver_version() -> str:
    nvml, _ = _nvml()
    if nvml is not None:
        with suppress(nvml.NVMLError):
            return _text(nvml.nvmlSystemGetDriverVersion())
    return ""


def card_on_bus() -> bool:
    """Whether there is an NVIDIA card, whatever state its driver is in."""
    with suppress(OSError):
        return any(
            (each / "vendor").read_text().strip() == _NVIDIA
            and (each / "class").read_text().startswith(_DISPLAY_CLASS)
            for each in PCI_DEVICES.iterdir()
        )
    return False
