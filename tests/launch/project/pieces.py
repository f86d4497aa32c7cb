"""A user's code, as the configs beside it name it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 2))


def samples(count=44, seed=1):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :2] * x[:, 2:4] + x[:, 4:])


class OneByOne(Dataset):
    def __init__(self):
        self.samples = samples()

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


def collate_doubled(pairs):
    x, y = zip(*pairs, strict=True)
    return 2 * torch.stack(x), torch.stack(y)


def batches(device="cpu", count=44, seed=1):
    x, y = samples(count, seed).tensors
    return list(zip(x.to(device).split(8), y.to(device).split(8), strict=True))


def generated():
    yield from batches()


def step_with_metrics(model, batch):
    out = model(batch[0])
    return {"loss": F.mse_loss(out, batch[1]), "mae": F.l1_loss(out, batch[1]), "out": out}


def step_with_ids(model, batch):
    """Tells which samples a batch held: each has its own first feature."""
    return {
        "loss": F.mse_loss(model(batch[0]), batch[1]),
        "first": batch[0][0, 0],
        "sum": batch[0][:, 0].sum(),
    }


def step_with_settings(model, batch):
    """Tells the memory format that the model saw, and whether TensorFloat-32 was allowed."""
    loss = F.cross_entropy(model(batch[0]), batch[1])
    flags = {
        "images": batch[0].is_contiguous(memory_format=torch.channels_last),
        "weights": model[0].weight.is_contiguous(memory_format=torch.channels_last),
        "tf32": torch.get_float32_matmul_precision() == "high",
    }
    return {"loss": loss} | {name: torch.full_like(loss, flag) for name, flag in flags.items()}


def grouped_adamw(model, lr):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "weight_decay": 0, "lr": lr / 8}]
    return torch.optim.AdamW(groups, lr=lr, eps=1e-3)


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 4 * 4, 3))


def images(count=32, size=6, classes=3):
    generator = torch.Generator().manual_seed(2)
    labels = torch.randint(classes, (count,), generator=generator)
    looks = torch.randn(classes, 3, size, size, generator=generator)
    return TensorDataset(torch.randn(count, 3, size, size, generator=generator) + looks[labels] / 4, labels)


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, 16)

    def forward(self, input_ids, attention_mask, labels):
        loss = F.cross_entropy(self.table(input_ids[:, :-1]).flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss}


def sequences(count=120, shortest=2, longest=16, vocabulary=16):
    """Runs of consecutive tokens."""
    generator = torch.Generator().manual_seed(3)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=generator).tolist()
    starts = torch.randint(vocabulary, (count,), generator=generator).tolist()
    return [torch.arange(start, start + n) % vocabulary for start, n in zip(starts, lengths, strict=True)]


def collate_sequences(runs):
    return {
        "input_ids": pad_sequence(runs, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(run) for run in runs], batch_first=True),
        "labels": pad_sequence(runs, batch_first=True, padding_value=-100),
    }
