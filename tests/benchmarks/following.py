"""Followed steps against plain PyTorch and a hand-written graph. Each step reads its loss. Needs a GPU.

python tests/benchmarks/following.py [mlp] [gpt] [compute] [shapes] [memory] [flat]
"""

import gc
import itertools
import statistics
import sys
import time
from unittest.mock import patch

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cgtop.core import graphed
from cgtop.core.follow.modules import sealed_modules
from cgtop.core.workloads import GPT, MLP, token_cross_entropy

WARMUP = 130  # outlasts the first trial of whether following pays
WINDOWS, WINDOW_SECONDS = 9, 0.15


class Training:
    def __init__(self, name, **options):
        torch.manual_seed(0)
        with torch.device("cuda"):
            if name == "mlp":
                self.model, self.batch = MLP(), (torch.randn(128, 512), torch.randint(16, (128,)))
            elif name == "compute":
                self.model = MLP(4096, 4096, 4)
                self.batch = torch.randn(8192, 4096), torch.randint(16, (8192,))
            else:
                self.model, self.batch = GPT(), (torch.randint(256, (16, 128)), torch.randint(256, (16, 128)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True, **options)
        self.last = None

    def update(self, x, y):
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = token_cross_entropy(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss

    def step(self, x, y):
        self.last = self.update(x, y).item()


def hand_written_graph(training):
    """With its static batch and loss."""
    static, stream = [each.clone() for each in training.batch], torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            training.update(*static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        loss = training.update(*static)
    return graph, static, loss


def by_hand(name):
    training = Training(name, capturable=True)
    graph, static, loss = hand_written_graph(training)

    def step(*batch):
        for buffer, tensor in zip(static, batch, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        training.last = loss.item()

    return step, itertools.repeat(training.batch)


def written(name, wrap=lambda step: step):
    training = Training(name)
    batches = itertools.repeat(training.batch)
    if name == "shapes":
        sizes = ((rows, length) for length in range(128, 0, -1) for rows in range(13, 17))
        batches = ([each[:rows, :length].contiguous() for each in training.batch] for rows, length in sizes)
    return wrap(training.step), batches


def microseconds(*loops):
    """The windows take turns, so that a drift of the machine touches each loop alike."""
    for step, batches in loops:
        for batch in itertools.islice(batches, WARMUP):
            step(*batch)
    times = [[] for _ in loops]
    for _ in range(WINDOWS):
        for (step, batches), own in zip(loops, times, strict=True):
            start, steps = time.perf_counter(), 0
            while time.perf_counter() - start < WINDOW_SECONDS:
                step(*next(batches))
                steps += 1
            own.append((time.perf_counter() - start) / steps * 1e6)
    return map(statistics.median, times)


def speed(name):
    """The second followed loop has all its Python run: no module of it is sealed."""
    ours = written(name, graphed)
    with patch.object(sealed_modules, "FIRST_WATCH", 10**9):
        unsealed = written(name, graphed)
        unsealed[0](*next(unsealed[1]))
    plain, hand, *times = microseconds(written(name), by_hand(name), ours, unsealed)
    rows = (
        f"{label} {each:.0f} ({plain / each:.2f}x plain's speed, {each / hand:.2f}x the hand's time)"
        for label, each in zip(("followed", "with no module sealed"), times, strict=True)
    )
    return f"plain {plain:.0f} µs, by hand {hand:.0f}, {', '.join(rows)}; {ours[0].stats}"


@sdpa_kernel(SDPBackend.FLASH_ATTENTION)  # cuDNN's would spend most of each step on a plan for its shape
def shapes():
    """The first 100 steps hold what cgtop tries before it steps aside. The first run warms the libraries."""
    seconds = []
    for wrap in (lambda step: step, lambda step: step, graphed):
        step, batches = written("shapes", wrap)
        for count in (100, 100):
            start = time.perf_counter()
            for batch in itertools.islice(batches, count):
                step(*batch)
            seconds.append(time.perf_counter() - start)
    first, later = (ours / plain for plain, ours in zip(seconds[2:4], seconds[4:], strict=True))
    return f"{first:.2f}x plain's time in the first 100 steps, {later:.2f}x in the next 100; {step.stats}"


def memory():
    peaks = []
    for wrap in (lambda step: step, graphed):
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # or the second run would be charged with the first one's
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step, batches = written("gpt", wrap)
        for batch in itertools.islice(batches, WARMUP):
            step(*batch)
        peaks.append((torch.cuda.max_memory_allocated() / 2**20, torch.cuda.max_memory_reserved() / 2**20))
        del step, batches
    return ", ".join(
        f"{label} {plain:.0f} MiB plain and {ours:.0f} followed: {ours / plain:.2f}x"
        for label, plain, ours in zip(("allocated", "reserved"), *peaks, strict=True)
    )


def flat():
    step, batches = written("gpt", graphed)
    for count in (1000, 9000, *[10_000] * 9):
        for batch in itertools.islice(batches, count):
            step(*batch)
        device, host = torch.cuda.memory_reserved() / 2**20, psutil.Process().memory_info().rss / 2**20
        print(f"{step.stats.calls:,} steps: {device:.0f} MiB on the GPU, {host:.0f} on the host", flush=True)
    return step.stats


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for row in sys.argv[1:] or ["memory", "mlp", "gpt", "compute", "shapes"]:
        whole = {"shapes": shapes, "memory": memory, "flat": flat}.get(row)
        print(f"{row}: {whole() if whole else speed(row)}", flush=True)
