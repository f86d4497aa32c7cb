"""A script whose time goes to its DataLoader: many small tensor calls for each sample, and no workers."""

import json
import os
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

STEPS, BATCH = int(os.environ.get("STEPS", 60)), 128
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)


class Augmented(Dataset):
    def __init__(self):
        self.pictures = torch.randint(256, (1000, 3, 16, 16), dtype=torch.uint8)

    def __len__(self):
        return STEPS * BATCH

    def __getitem__(self, index):
        picture = F.pad(self.pictures[index % 1000].float() / 255, (2, 2, 2, 2))
        top, left = torch.randint(5, (2,)).tolist()
        picture = picture[:, top : top + 16, left : left + 16]
        if torch.rand(()) < 0.5:
            picture = picture.flip(-1)
        picture = (picture * (0.8 + 0.4 * torch.rand(3, 1, 1))).clamp(0, 1)
        return (picture - picture.mean()) / picture.std(), index % 10


model = nn.Sequential(nn.Flatten(), nn.Linear(768, 32), nn.ReLU(), nn.Linear(32, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
losses = []
for step, (pictures, labels) in enumerate(DataLoader(Augmented(), BATCH), 1):
    loss = F.cross_entropy(model(pictures.to(device)), labels.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step == STEPS // 2:
        half = time.perf_counter()
seconds = (time.perf_counter() - half) / (STEPS - STEPS // 2)
weights = sum(each.detach().double().abs().sum().item() for each in model.parameters())
print(json.dumps({"losses": losses[::10], "weights": weights, "seconds_per_step": seconds}))
