"""Runs of checkpoint_project in this process, each going on from its folder's checkpoints."""

import checkpoint_project as project
import torch
from training_tools import Record

from cgtop.core.config.loader import load_config
from cgtop.core.launch.from_config import launch
from cgtop.core.protocol.commands import Command

COMMON = "data: {class_path: checkpoint_project.batches}\ndevice: cpu\nmode: eager\n"
CONFIGS = {
    "engine": """model: {class_path: checkpoint_project.Net}
optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.01}}
scheduler: {class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.5}, interval: epoch}
""",
    "lightning": "model: {class_path: checkpoint_project.Lit}\n",
}


class Runs:
    def __init__(self, kind, root):
        self.kind, self.root, self.folder = kind, root, root / "run"
        (root / "config.yaml").write_text(CONFIGS[kind] + COMMON)

    def __call__(self, *overrides, name="run", expect="finished", script=(), in_validation=()):
        """Goes on from the folder's checkpoints, if it has any."""
        (self.root / name).mkdir(exist_ok=True)
        record = Record(dict(script), self.root / name)
        driver = launch(load_config(self.root / "config.yaml", overrides), record, resume=True)
        project.VALIDATED.clear()
        project.HOOKS = {
            batch: lambda action=action: driver.send(Command(action))
            for batch, action in dict(in_validation).items()
        }
        return record.run(driver, expect)

    def path(self, step, name="run"):
        return self.root / name / "checkpoints" / f"step-{step}.pt"

    def weights(self, step, name="run"):
        return torch.load(self.path(step, name))["model" if self.kind == "engine" else "state_dict"]

    @property
    def files(self):
        return {path.name for path in (self.folder / "checkpoints").iterdir()}
