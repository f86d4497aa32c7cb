"""A small LightningModule, and a fit that records all that a user could see of it."""

import linecache
from dataclasses import dataclass, field

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from own_loops import assert_same, batches, network, state_of

from cgtop.core.lightning import GraphCallback


class Steps:
    """For either package's LightningModule."""

    def __init__(self):
        super().__init__()
        self.network = network("cpu")

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self.network(x), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Regressor(Steps, pl.LightningModule):
    pass


def loader(count=10, short=False, change=lambda index, batch: batch):
    data = batches("cpu", count)
    if short:
        data[-1] = tuple(each[:3] for each in data[-1])
    data = [change(index, batch) for index, batch in enumerate(data)]
    return torch.utils.data.DataLoader(data, batch_size=None, collate_fn=lambda batch: batch)


@dataclass
class Seen:
    logged: list = field(default_factory=list)  # by the logger
    batches: list = field(default_factory=list)  # by a callback
    final: dict = field(default_factory=dict)
    trainer: object = None


def fit(module, device, data=None, callbacks=(), package=pl, validation=None, ckpt_path=None, **options):
    seen = Seen()

    class Logger(package.loggers.Logger):
        name = version = "test"

        def log_hyperparams(self, *args, **kwargs):
            pass

        def log_metrics(self, metrics, step=None):
            seen.logged.append({"at": step, **metrics})

    class Witness(package.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            seen.batches.append((trainer.global_step, outputs, dict(trainer.callback_metrics)))

    settings = {
        "max_epochs": 2,
        "log_every_n_steps": 1,
        "logger": Logger(),
        "limit_val_batches": None if validation else 0,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "devices": 1,
    }
    trainer = package.Trainer(accelerator=device, callbacks=[*callbacks, Witness()], **settings | options)
    torch.manual_seed(7)
    trainer.fit(module, data or loader(), validation, ckpt_path=ckpt_path)
    seen.trainer = trainer
    seen.final = {
        "weights": module.state_dict(),
        "global_step": trainer.global_step,
        "progress": trainer.fit_loop.state_dict()["epoch_loop.automatic_optimization.optim_progress"],
        "callback": dict(trainer.callback_metrics),
        "bar": dict(trainer.progress_bar_metrics),
    }
    return seen


def assert_alike(actual, expected, device, loose=False):
    for part in ("logged", "batches", "final"):
        assert_same(getattr(actual, part), getattr(expected, part), device, loose)


def compare(make_module, device, data=None, more=dict, callback=None, loose=False, **options):
    """Fit with and without the callback. `more` makes options that a fit uses up. Gives the run's state."""
    expected = fit(make_module(), device, **{"data": data} | more(), **options)
    own, callback = more(), callback or GraphCallback("run")
    own["callbacks"] = [callback, *own.get("callbacks", ())]
    assert_alike(fit(make_module(), device, **{"data": data} | own, **options), expected, device, loose)
    return state_of(callback.run_name)


def is_sealed(state):
    print(*state.findings, sep="\n")  # pytest shows them if the test fails
    sealed = state.totals.graph_steps > state.totals.followed_steps
    return sealed and not any(each.effect == "python" for each in state.findings)


def followed_for(state):
    """The lines and the words of the findings of a fit whose Python kept running."""
    assert not state.mode.fallback
    assert state.totals.graph_steps >= state.totals.step // 3
    found = [each for each in state.findings if each.effect]
    assert found
    return " ".join(linecache.getline(each.file, each.line) + each.message for each in found)
