"""An ordinary PyTorch script, which knows nothing of cgtop. A small transformer learns to sort digits.

python script.py
cgtop script.py
"""

import argparse
import math
import time

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
parser = argparse.ArgumentParser(description="Teach a small transformer to sort digits.")
parser.add_argument("--steps", type=int, default=20_000 if device == "cuda" else 2000)
parser.add_argument("--lr", type=float, default=2e-3)
parser.add_argument("--width", type=int, default=128 if device == "cuda" else 32)
parser.add_argument("--length", type=int, default=32 if device == "cuda" else 8)
parser.add_argument("--batch", type=int, default=32)
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Sorter(nn.Module):
    def __init__(self, width, length):
        super().__init__()
        self.digits = nn.Embedding(10, width)
        self.places = nn.Parameter(torch.randn(length, width))
        self.layers = nn.Sequential(Block(width), Block(width), nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, digits):
        return self.layers(self.digits(digits) + self.places)


def get_batch():
    digits = torch.randint(10, (args.batch, args.length), device=device)
    return digits, digits.sort().values


torch.manual_seed(0)
model = Sorter(args.width, args.length).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
began = time.perf_counter()
for step in range(1, args.steps + 1):
    for group in optimizer.param_groups:
        group["lr"] = args.lr * min(step / 50, (1 + math.cos(math.pi * step / args.steps)) / 2)
    digits, answer = get_batch()
    loss = F.cross_entropy(model(digits).flatten(0, 1), answer.flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step % max(args.steps // 20, 1) == 0:
        with torch.no_grad():
            digits, answer = get_batch()
            right = (model(digits).argmax(-1) == answer).float().mean().item()
        print(f"step {step}: loss {loss.item():.4f}, {right:.1%} in their place")
print(f"{args.steps} steps in {time.perf_counter() - began:.1f} s")
