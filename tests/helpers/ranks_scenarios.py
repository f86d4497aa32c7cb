"""Runs under torchrun: trains each scenario on two gloo ranks, and saves what each rank saw."""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from planting import plant
from torch import nn
from torch.utils.data import TensorDataset, default_collate
from training_tools import Record

from cgtop.core.config.loader import load_config
from cgtop.core.graphs.backend import capturing
from cgtop.core.launch.from_config import launch

CONFIG = """
model: {class_path: ranks_scenarios.Model}
data: {class_path: ranks_scenarios.samples, batch_size: 8}
optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.01}}
scheduler: {class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.98}}
loss_scale: {init: 1024, growth_interval: 5}
clip_grad_norm: 1.0
graph: {unroll: 2}
device: cpu
steps: 24
"""


MEDDLING = [0]


def collate_and_meddle(samples, calls=itertools.count()):  # noqa: B008
    """Changes what the step reads, on the second rank alone."""
    if next(calls) == 14 and dist.get_rank() == 1:
        MEDDLING[0] = 1
    return default_collate(samples)


class Model(nn.Module):
    def __init__(self, breaks_on_rank=None, reads_on_rank=None):
        super().__init__()
        block = nn.Sequential(nn.Linear(8, 16), nn.Tanh())
        self.net = nn.Sequential(block, nn.Linear(16, 2))
        self.breaks = breaks_on_rank is not None and dist.get_rank() == breaks_on_rank
        self.reads = reads_on_rank is not None and dist.get_rank() == reads_on_rank
        self.largest = []

    def forward(self, x, y):
        if self.breaks and capturing(x.device):
            raise ArithmeticError("not on this rank")
        out = self.net(x)
        if self.reads:
            self.largest.append(out.max().item())
        return nn.functional.mse_loss(out, y) + MEDDLING[0] * 0


def overflowing():
    """Only on the second rank."""
    return plant(Model(), "net.0.0", "gradient", torch.inf if dist.get_rank() else 1.0, start=14)


def samples():
    """Five joint batches of 16 and one of 6. Only the second rank's part of the fifth overflows."""
    x = torch.randn(86, 8, generator=torch.Generator().manual_seed(0))
    y = x[:, :2] * 2
    y[4 * 16 + 12] = torch.inf
    return TensorDataset(x, y)


BEST = [
    "validate={data: {class_path: ranks_scenarios.samples, batch_size: 32}, every: 2, batches: 2}",
    "checkpoint={best: loss, every: 2, keep: 9}",
]
OVERFLOW = ["model.class_path=ranks_scenarios.overflowing", "steps=40"]
SCENARIOS = {
    "ddp": (["parallel=ddp"], {}),
    "switching": (
        ["parallel=ddp"],
        {13: ["eager"], 15: ["pause"], 16: ["graph"], 18: ["recapture", "verify"]},
    ),
    "failing": (["parallel=ddp", "model.init_args.breaks_on_rank=1", "graph.force=true"], {}),
    "followed": (["parallel=ddp", "model.init_args.reads_on_rank=1"], {}),
    "fsdp reading": (["parallel=fsdp", "model.init_args.reads_on_rank=1"], {}),
    "stale": (["parallel=ddp", "data.collate_fn=ranks_scenarios.collate_and_meddle"], {}),
    "overflow": (["parallel=ddp", *OVERFLOW], {}),
    "fsdp overflow": (["parallel=fsdp", *OVERFLOW], {}),
    "stopped": (["parallel=ddp"], {6: ["stop"]}),
    "resumed": (["parallel=ddp"], {}),
    "fsdp stopped": (["parallel=fsdp"], {6: ["stop"]}),
    "fsdp resumed": (["parallel=fsdp"], {}),
    "best stopped": (["parallel=fsdp", *BEST], {3: ["stop"]}),
    "best resumed": (["parallel=fsdp", "steps=8", *BEST], {}),
}


def main(out):
    dist.init_process_group("gloo")
    rank, seen = dist.get_rank(), {}
    for name, (overrides, script) in SCENARIOS.items():
        folder = out / name.replace("resumed", "stopped")
        folder.mkdir(exist_ok=True)
        record = Record(dict(script), folder if rank == 0 else None)
        driver = launch(load_config(out / "ranks.yaml", overrides), record, resume="resumed" in name)
        record.run(driver, "stopped" if "stopped" in name else "finished")
        seen[name] = record.events
    torch.save(seen, out / f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
