"""Wrap this torch's real CUDA calls so that they act as a later version's source says that it does."""

import warnings

import torch
from torch.nn import functional

from cgtop.core.graphs import _torch, trials


def _sync():
    if torch.cuda.get_sync_debug_mode() == 2:
        raise RuntimeError("called a synchronizing CUDA operation")


class LaterTorch:
    """`releases` counts how often a pool of a broken capture was let go of."""

    def __init__(self, version, monkeypatch):
        self.release = tuple(map(int, version.split(".")[:2]))
        self.capturing, self.broken, self.releases = {}, {}, []
        self._patch = monkeypatch
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        trials.failure_of.cache_clear()
        graph = torch.cuda.CUDAGraph
        self._wrap(graph, "capture_begin", self._begin)
        self._wrap(graph, "capture_end", self._end)
        self._wrap(torch._C, "_cuda_releasePool", self._release_pool)
        monkeypatch.setattr(_torch, "private", _torch.private.__wrapped__)  # it would remember the real call
        for owner, name in ((torch, "rand"), (torch, "rand_like"), (functional, "dropout")):
            self._wrap(owner, name, self._draw)
        if self.release >= (2, 14):
            self._wrap(graph, "reset", self._reset)
            self._wrap(graph, "register_generator_state", self._register)
            self._wrap(torch.cuda, "use_mem_pool", self._use_pool)

    def _wrap(self, owner, name, wrapper):
        real = getattr(owner, name)
        self._patch.setattr(owner, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))

    def _in_unknown_capture(self):
        return torch.cuda.is_current_stream_capturing() and torch.cuda.current_stream() not in self.capturing

    def _begin(self, real, graph, pool=None, **kwargs):
        real(graph, pool, **kwargs)
        self.capturing[torch.cuda.current_stream()] = pool
        if self.release < (2, 14):
            _sync()

    def _end(self, real, graph):
        pool = self.capturing.pop(torch.cuda.current_stream())
        try:
            real(graph)
        except RuntimeError:
            self.broken[id(graph)] = pool
            if self.release >= (2, 13):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            raise

    def _release_pool(self, real, device, pool):
        self.releases += [pool] if pool in self.broken.values() else []
        real(device, pool)

    def _draw(self, real, *args, **kwargs):
        if self._in_unknown_capture():
            raise RuntimeError("RNG op during graph capture but could not find the CUDAGraph object.")
        if self.release >= (2, 14) and torch.cuda.is_current_stream_capturing():
            _sync()
        return real(*args, **kwargs)

    def _reset(self, real, graph):
        self.releases += [self.broken[id(graph)]] if id(graph) in self.broken else []
        real(graph)

    def _register(self, real, graph, generator):
        warnings.warn("register_generator_state is deprecated", FutureWarning, stacklevel=2)

    def _use_pool(self, real, pool, device=None):
        if self._in_unknown_capture():
            raise RuntimeError(
                "get_currently_capturing_graph() can be used only between capture_begin() and end"
            )
        return real(pool, device)
