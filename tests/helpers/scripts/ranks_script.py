"""Under torchrun: trains with and without cgtop, checks that both agree, and writes how each step ran."""

import json
import os
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning_modules import Regressor, assert_alike, fit, loader
from own_loops import assert_same, batches, network
from torch.autograd.graph import get_gradient_edge
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from cgtop.core import graphed, watch
from cgtop.core.lightning import GraphCallback
from cgtop.core.protocol.commands import Command
from cgtop.core.stepping._torch import rebuild_reducer

device, folder = sys.argv[1], Path(sys.argv[2])
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
COMMANDS = {16: Command("eager"), 18: Command("graph"), 20: Command("recapture"), 29: Command("stop")}


def own_loop(kind, wrap, losses, run=None):
    model = network(device, dropout=0)
    model[2] = torch.nn.BatchNorm1d(8).to(device)
    model = DistributedDataParallel(model) if kind == "ddp" else fully_shard(model, mesh=mesh)
    if kind == "ddp" and run is not None and device == "cpu":
        weight = model.module[0].weight
        old = get_gradient_edge(weight).node
        rebuild_reducer(model)  # as `graphed` does on a GPU, where the old node has the wrong stream
        assert get_gradient_edge(weight).node is not old
    optimizer = torch.optim.AdamW(model.parameters(), 0.005)
    gain = [1.0]

    @wrap
    def backward(x, y):
        (loss := F.mse_loss(model(x), y) * gain[0]).backward()
        return loss

    @wrap
    def update(x, y):
        loss = backward(x, y)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    data = batches(device, 60 * ranks)[rank::ranks]
    for step in range(30 if run is None else 60):
        if run is not None and rank == 0 and step in COMMANDS:
            run.control.commands.append(COMMANDS[step])
        gain[0] = 0.5 if step >= 24 and rank == ranks - 1 else 1.0  # one rank's graph goes stale
        first, second = data[step], [each[: 3 if step == 14 and rank == 0 else 4] for each in data[-step]]
        with model.no_sync() if kind == "ddp" else nullcontext():
            backward(*first)
        losses.append(update(*second).detach())


def lightning(*callbacks):
    class Steer(pl.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            if callbacks and rank == 0 and batch_idx % 2 == 0 and trainer.global_step in COMMANDS:
                callbacks[0]._fit.run.commands.append(COMMANDS[trainer.global_step])

    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("train_loss", loss, sync_dist=True)
            return loss * 2 if self.doubled else loss

        def on_train_batch_start(self, batch, batch_idx):
            self.doubled = rank == ranks - 1 and batch_idx == 50  # one rank leaves its path

    options = {
        "strategy": "ddp",
        "devices": ranks,
        "accumulate_grad_batches": 2,
        "use_distributed_sampler": False,
    }
    data = loader(70, change=lambda index, batch: (batch[0] + rank, batch[1]))
    return fit(Module(), device, data, [Steer(), *callbacks], max_steps=-1 if callbacks else 30, **options)


def compare_own_loop(kind):
    expected, losses = [], []
    own_loop(kind, lambda fn: fn, expected)
    with watch(kind) as run:
        own_loop(kind, graphed, losses, run)
    assert 29 <= len(losses) <= 30
    assert_same(losses, expected[: len(losses)], device)
    (folder / f"{kind}-{rank}").write_text(json.dumps(len(losses)))


def one_rank_falls_back():
    with watch("one-sided"):
        model, gain = DistributedDataParallel(network(device)), [1.0]
        step = graphed(lambda x: (model(x).sum() * gain[0]).backward())
        for x, _ in batches(device, 24):
            gain[0] += rank == ranks - 1
            step(x)


if device == "cuda":
    torch.cuda.set_device(0)
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (ranks,))
failed = False
for scenario in (
    lambda: compare_own_loop("ddp"),
    lambda: assert_alike(lightning(GraphCallback("lightning")), lightning(), device),
    one_rank_falls_back,
    lambda: compare_own_loop("fsdp"),
):
    try:
        scenario()
    except Exception:
        if ranks > 1:  # the other rank would wait for this one
            raise
        traceback.print_exc()
        failed = True
dist.destroy_process_group()
sys.exit(failed)
