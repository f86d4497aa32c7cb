"""This machine's hardware, and the versions that decide how a run behaves. No library is imported for it."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from .gpus import all_gpus, driver_version

_PACKAGES = {
    **{name: name for name in ("cgtop", "torch", "numpy", "lightning", "triton", "torchao", "transformers")},
    "nvidia-cuda-runtime-cu12": "cuda",
    "nvidia-cuda-runtime": "cuda",
}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package, name in _PACKAGES.items():
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(package)
    return {name: version for name, version in (found | {"driver": driver_version()}).items() if version}


def hardware() -> dict[str, Any]:
    system = os.uname()
    return {
        "platform": f"{system.sysname} {system.release} {system.machine}",
        "cpu": _cpu_name() or system.machine,
        "cores": os.cpu_count(),
        "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "gpus": [{"name": gpu.name, "memory": gpu.memory_total} for gpu in all_gpus()[0]],
    }


def _cpu_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as file:
        if name := re.search(r"^model name\s*: (.+)", file.read(4096), re.MULTILINE):
            return name[1]
    return ""
