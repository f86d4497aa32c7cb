"""The callback against plain Lightning: bf16-mixed, one `self.log`, no logger or bar, pinned batches.

python tests/benchmarks/lightning_speedup.py [--host]

`--host` uses a tiny model, so that the times are those of the loop alone.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings

import lightning
import torch
from following import Training, hand_written_graph

from cgtop.core.lightning import GraphCallback
from cgtop.core.runs.folder import find_run
from cgtop.core.runs.journal_reader import read_state
from cgtop.core.workloads import GPT, MLP, token_cross_entropy

LEAST_MLP_SPEEDUP, MOST_GPT_TO_BARE = 9, 1.1
ROUNDS = 3  # of fits that take turns, since the host's speed drifts
WARMUP, WINDOWS, WINDOW_SECONDS = 40, 3, 0.25
CUDA = torch.cuda.is_available()


def workload(name):
    torch.manual_seed(0)
    if name == "gpt":
        return GPT(), (torch.randint(256, (16, 128)), torch.randint(256, (16, 128)))
    if name == "mlp":
        return MLP(), (torch.randn(128, 512), torch.randint(16, (128,)))
    return MLP(4, 4, 0, 2), (torch.randn(4, 4), torch.randint(2, (4,)))


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        loss = token_cross_entropy(self.model(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-4, fused=CUDA)


class TimedBatches:
    """One batch, over and over. It times the loop that asks for it, so no callback has to."""

    def __init__(self, batch):
        self.batch = tuple(each.pin_memory() if CUDA else each for each in batch)
        self.seconds = []

    def __iter__(self):
        yield from [self.batch] * WARMUP
        for _ in range(WINDOWS):
            start, steps = self.now(), 0
            while time.perf_counter() - start < WINDOW_SECONDS:
                yield self.batch
                steps += 1
            self.seconds.append((self.now() - start) / steps)

    def now(self):
        if CUDA:
            torch.cuda.synchronize()
        return time.perf_counter()


def seconds_a_step(name, callbacks):
    model, batch = workload(name)
    data = TimedBatches(batch)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(devices=1, precision="bf16-mixed", max_epochs=1, callbacks=callbacks, **quiet)
    trainer.fit(Module(model), data)
    return statistics.median(data.seconds)


def bare_replay_seconds(name):
    training = Training(name, capturable=True)
    graph, *_kept = hand_written_graph(training)
    data = TimedBatches(())
    for _ in data:
        graph.replay()
    return statistics.median(data.seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", action="store_true")
    names = ["host"] if parser.parse_args().host else ["mlp", "gpt"]
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print(torch.cuda.get_device_name() if CUDA else "CPU tape: the targets are for a GPU")
    missed = False
    for name in names:
        callbacks = [GraphCallback(f"{name}-{turn}") for turn in range(ROUNDS)]
        rounds = [(seconds_a_step(name, []), seconds_a_step(name, [each])) for each in callbacks]
        plain, graphed = map(statistics.median, zip(*rounds, strict=True))
        totals = read_state(find_run(callbacks[-1].run_name))[0].totals
        print(
            f"{name}: plain {plain * 1e6:.0f} µs, callback {graphed * 1e6:.0f} µs, {plain / graphed:.1f}x, "
            f"{totals.graph_steps / totals.step:.1%} replayed"
        )
        if CUDA and name != "host":
            bare = bare_replay_seconds(name)
            print(f"  bare replay {bare * 1e6:.0f} µs; the callback takes {graphed / bare:.2f}x its time")
            missed |= (
                graphed / bare > MOST_GPT_TO_BARE if name == "gpt" else plain / graphed < LEAST_MLP_SPEEDUP
            )
    return missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CGTOP_HOME"]:
        sys.exit(main())
