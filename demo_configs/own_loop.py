"""A hand-written training loop in the style of nanoGPT. Only the lines marked `cgtop` know of cgtop.

python demo_configs/own_loop.py            # then, in another terminal: cgtop attach own-loop
"""

import argparse
import math

import torch

from cgtop.core import graphed, watch  # cgtop
from cgtop.core.workloads import GPT, LibrarySource, token_cross_entropy

parser = argparse.ArgumentParser(description="Train a small GPT on the bytes of Python's library.")
sizes = {"steps": 20_000, "width": 256, "depth": 4, "context": 128, "batch": 16, "accumulate": 2}
for option, default in sizes.items():
    parser.add_argument(f"--{option}", type=int, default=default)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()
device = torch.device(args.device)

torch.manual_seed(0)
inputs, targets = LibrarySource(args.context).tensors
sampler = torch.Generator().manual_seed(0)
model = GPT(args.width, args.depth, context=args.context).to(device)
groups = [
    {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
scaler = torch.amp.GradScaler(device.type, growth_interval=200)


def get_batch():
    rows = torch.randint(len(inputs), (args.batch,), generator=sampler)
    batch = inputs[rows], targets[rows]
    if device.type == "cuda":
        return [each.pin_memory().to(device, non_blocking=True) for each in batch]
    return batch


def get_lr(step, highest=1e-3, lowest=1e-4):
    warmup = args.steps // 50 + 1
    if step < warmup:
        return highest * (step + 1) / warmup
    return lowest + (highest - lowest) * (1 + math.cos(math.pi * (step - warmup) / args.steps)) / 2


@graphed(optimizers=[optimizer])  # cgtop
def train_step(batches):
    total = 0
    for x, y in batches:
        with torch.autocast(device.type, torch.float16):
            loss = token_cross_entropy(model(x), y) / len(batches)
        scaler.scale(loss).backward()
        total += loss.detach()
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    return total, norm


with watch("own-loop", steps=args.steps) as run:  # cgtop
    for step in range(args.steps):
        for group in optimizer.param_groups:
            group["lr"] = get_lr(step)
        loss, norm = train_step([get_batch() for _ in range(args.accumulate)])
        run.log(loss=loss, grad_norm=norm)  # cgtop
        if step % 1000 == 0 or step == args.steps - 1:
            print(f"step {step + 1}: loss {loss.item():.4f}")
