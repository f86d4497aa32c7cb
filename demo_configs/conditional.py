"""Loss scaling and SGD written by hand, with the branch on overflow decided on the device.

python demo_configs/conditional.py         # then, in another terminal: cgtop attach conditional
"""

import argparse

import torch
import torch.nn.functional as F

from cgtop.core import cond, graphed, watch
from cgtop.core.workloads import RandomRegression

parser = argparse.ArgumentParser(description="Fit a linear map, with a branch inside the graph.")
parser.add_argument("--steps", type=int, default=500_000)
parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()
device = torch.device(args.device)

torch.manual_seed(0)
inputs, targets = (each.to(device).split(32) for each in RandomRegression(16, 4).tensors)
model = torch.nn.Linear(16, 4).to(device)
lr = torch.full((), 0.1, device=device)
scale = torch.full((), 256.0, device=device)


@torch.no_grad()
def update():
    lr.mul_(0.99999)
    for parameter in model.parameters():
        parameter.sub_(parameter.grad * (lr / scale))
    scale.mul_(2).clamp_(max=2.0**32)  # inf * 0.5 is inf: an unclamped scale would never recover


def back_off():
    scale.mul_(0.5).clamp_(min=2.0**-14)  # and 0 * 2 is 0


@graphed
def train_step(x, y):
    model.zero_grad()
    with torch.autocast(device.type, torch.float16, enabled=args.precision == "fp16"):
        loss = F.mse_loss(model(x), y)
    (loss * scale).backward()
    finite = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).isfinite().all()
    used = scale.clone()
    cond(finite, update, back_off)
    return {"loss": loss, "loss_scale": used, "lr": lr, "skipped": (~finite).float()}


with watch("conditional", steps=args.steps) as run:
    for step in range(args.steps):
        metrics = train_step(inputs[step % len(inputs)], targets[step % len(targets)])
        run.log(**metrics)
print(f"loss {metrics['loss'].item():.4f}, scale {scale.item():g}, lr {lr.item():.4g}")
