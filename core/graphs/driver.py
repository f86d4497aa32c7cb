"""The CUDA driver and NVRTC, through cuda-bindings, which comes with CUDA builds of torch."""

import ctypes
from functools import cache, partial
from typing import Any

import torch

from ._torch import current_stream_of


class DriverError(RuntimeError):
    pass


@cache
def cu() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DriverError("cuda-bindings is not installed: pip install cuda-bindings") from error
    return driver


def checked(result: tuple[Any, ...]) -> Any:
    """The values that follow a call's status code: one, or a tuple of them."""
    if int(result[0]) != 0:
        raise DriverError(f"the CUDA driver answered {result[0]!r}")
    return result[1] if len(result) == 2 else result[1:]


@cache
def _module(source: str, device: int) -> Any:
    driver = cu()
    from cuda.bindings import nvrtc

    major, minor = torch.cuda.get_device_capability(device)
    try:
        program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"cgtop.cu", 0, [], []))
    except RuntimeError as error:
        raise DriverError(f"NVRTC cannot be loaded: {error}") from error
    # With no contraction, two paths through a kernel round alike.
    options = [f"--gpu-architecture=sm_{major}{minor}".encode(), b"--fmad=false"]
    if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
        log = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
        nvrtc.nvrtcGetProgramLog(program, log)
        raise DriverError(f"NVRTC failed: {log.decode(errors='replace')}")
    cubin = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    nvrtc.nvrtcDestroyProgram(program)
    torch.empty(1, device=torch.device("cuda", device)).zero_()  # gives this thread a current context
    return checked(driver.cuModuleLoadData(cubin))


class CompiledKernel:
    """A kernel that takes one struct by value."""

    def __init__(self, source: str, name: str, device: int) -> None:
        self.function = checked(cu().cuModuleGetFunction(_module(source, device), name.encode()))
        self.current_stream = current_stream_of(torch.device("cuda", device))

    @property
    def handle(self) -> int:
        return int(self.function)

    def launch(self, blocks: int, threads: int, struct: bytes) -> None:
        checked((RepeatedLaunch(self, (blocks, 1), threads, struct)(),))


class RepeatedLaunch:
    """On the current stream. `argument` may be rewritten between two launches."""

    def __init__(self, kernel: CompiledKernel, grid: tuple[int, int], threads: int, argument: bytes) -> None:
        self.argument = ctypes.create_string_buffer(argument, len(argument))
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.argument))
        self._address, self._current_stream = ctypes.addressof(self._pointers), kernel.current_stream
        self._launch = partial(cu().cuLaunchKernel, kernel.function, *grid, 1, threads, 1, 1, 0)

    def __call__(self) -> Any:
        """Gives the driver's status, which is 0 if all is well."""
        return self._launch(self._current_stream(), self._address, 0)[0]
