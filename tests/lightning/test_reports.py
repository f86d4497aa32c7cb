"""What a fit with several validation loaders, or one that resumes, reports."""

import pytest
import torch
from checkpoint_project import Lit, batches
from lightning_modules import fit
from own_loops import rows_of, state_of
from run_helpers import invoke
from torch.utils.data import DataLoader

from cgtop.core.lightning import GraphCallback


def loader(count, **options):
    return DataLoader(batches(count, **options), batch_size=None)


class Plain(Lit):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Several(Plain):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", self(*batch))
        self.log(f"own_{dataloader_idx}", batch[0].mean(), add_dataloader_idx=False)

    def on_validation_epoch_end(self):
        self.log("epoch_number", float(self.current_epoch))


class Manual(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(loss := self(*batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.01) for part in (self.layers, self.head)]


def test_every_validation_loader_is_reported():
    held_out = [loader(2), loader(3, weight=5.0)]
    seen = fit(Several(), "cpu", loader(3), [GraphCallback("run", mode="eager")], validation=held_out)
    expected = {name: float(value) for name, value in seen.final["callback"].items()}
    assert len(expected) == 5
    validations = state_of("run").validations
    assert [each.step for each in validations] == [3, 6]
    assert validations[-1].metrics == {"loss": expected["val_loss/dataloader_idx_0"], **expected}


@pytest.mark.parametrize("module", [Plain, Manual])
def test_a_fit_from_ckpt_path_goes_on_counting_and_lacks_nothing(tmp_path, module):
    fit(module(), "cpu", loader(3), max_epochs=1).trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    fit(module(), "cpu", loader(3), [GraphCallback("run", mode="eager")], ckpt_path=path)
    assert [row["step"] for row in rows_of("run")] == [4, 5, 6]
    assert not invoke("export", "run").stderr
